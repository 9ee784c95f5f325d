//! The machine code of sampled functions, which a recording keeps so that it outlasts a rebuild.

use crate::{BinaryInfo, IS_ARM64};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::Arc;

/// What tells a binary from another that had its path, as far as a pprof file says.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Build {
    pub path: Arc<str>,
    pub size: u64,
    pub build_id: Option<Arc<str>>,
}

impl From<&BinaryInfo> for Build {
    fn from(info: &BinaryInfo) -> Self {
        Self { path: info.path.clone(), size: info.size, build_id: info.build_id.clone() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Architecture {
    #[default]
    X86_64,
    Arm64,
    I386,
}

impl Architecture {
    pub const NATIVE: Self = if IS_ARM64 { Self::Arm64 } else { Self::X86_64 };
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FunctionCode {
    pub architecture: Architecture,
    /// Of its first byte, as the file's headers give it.
    pub address: u64,
    pub bytes: Vec<u8>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Code {
    /// For each binary, by their offset in it.
    pub functions: BTreeMap<Build, BTreeMap<u64, FunctionCode>>,
    /// The text of source lines, by file and number.
    pub source: BTreeMap<Arc<str>, BTreeMap<u32, Arc<str>>>,
}

impl Code {
    /// The function that holds this offset, with its own.
    pub fn function_at(&self, build: &Build, offset: u64) -> Option<(u64, &FunctionCode)> {
        let (&start, function) = self.functions.get(build)?.range(..=offset).next_back()?;
        (offset - start < function.bytes.len() as u64).then_some((start, function))
    }
}
