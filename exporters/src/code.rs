//! A recording's machine code and source lines, as gzipped JSON.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::{Deserialize, Serialize};
use sojourn_model::{Architecture, Build, Code, FunctionCode, text};
use std::{collections::BTreeMap, sync::Arc};

pub(crate) const FILE: &str = "code.json.gz";
const FORMAT_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct File {
    format_version: u32,
    binaries: Vec<Binary>,
    source: BTreeMap<Arc<str>, BTreeMap<u32, Arc<str>>>,
}

#[derive(Serialize, Deserialize)]
struct Binary {
    path: Arc<str>,
    size: u64,
    build_id: Option<Arc<str>>,
    functions: Vec<Function>,
}

#[derive(Serialize, Deserialize)]
struct Function {
    offset: u64,
    address: u64,
    base64: String,
    #[serde(default)]
    architecture: Architecture,
}

pub(crate) fn encode(code: &Code) -> Vec<u8> {
    let function = |(&offset, it): (&u64, &FunctionCode)| Function {
        offset,
        address: it.address,
        architecture: it.architecture,
        base64: STANDARD.encode(&it.bytes),
    };
    let binaries = code.functions.iter().map(|(build, functions)| {
        let Build { path, size, build_id } = build.clone();
        Binary { path, size, build_id, functions: functions.iter().map(function).collect() }
    });
    let file = File { format_version: FORMAT_VERSION, binaries: binaries.collect(), source: code.source.clone() };
    crate::gzip(&serde_json::to_vec(&file).expect("all of its keys can be strings"))
}

pub(crate) fn decode(bytes: &[u8]) -> Result<Code, String> {
    let json = crate::pprof::unpack(bytes).map_err(|error| error.to_string())?;
    crate::version::is_version(&serde_json::from_slice(&json).map_err(|error| error.to_string())?, FORMAT_VERSION)?;
    let File { binaries, mut source, .. } = serde_json::from_slice(&json).map_err(|error| error.to_string())?;
    for line in source.values_mut().flat_map(BTreeMap::values_mut) {
        *line = text::clean(line.as_bytes(), text::MAX_LABEL);
    }
    let mut code = Code { source, ..Code::default() };
    for Binary { path, size, build_id, functions } in binaries {
        let known = code.functions.entry(Build { path, size, build_id }).or_default();
        for Function { offset, address, base64, architecture } in functions {
            known.insert(
                offset,
                FunctionCode {
                    architecture,
                    address,
                    bytes: STANDARD.decode(base64).map_err(|error| error.to_string())?,
                },
            );
        }
    }
    Ok(code)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn code_comes_back_whole_or_not_at_all(functions: BTreeMap<u64, (u64, Vec<u8>)>, line in "[ -~]{0,40}", cut: prop::sample::Index) {
            let functions = functions.into_iter().map(|(at, (address, bytes))| (at, FunctionCode { architecture: Architecture::Arm64, address, bytes }));
            let code = Code {
                functions: [(Build { path: "/a".into(), size: 1, build_id: None }, functions.collect())].into(),
                source: [("/a.c".into(), [(7, line.into())].into())].into(),
            };
            let bytes = encode(&code);
            prop_assert_eq!(decode(&bytes), Ok(code));
            prop_assert!(decode(&bytes[..cut.index(bytes.len())]).is_err());
        }
    }
}
