//! The two variables that we keep of a process's environment. The rest may be secret, and is dropped at once.

use crate::Memory;
use percent_encoding::percent_decode;
use sojourn_model::text;
use std::sync::Arc;

const PREFIX: &[u8; 5] = b"OTEL_";
const MAX_VARIABLES: u64 = 4096;
const MAX_VARIABLE_BYTES: usize = 64 << 10;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Service {
    pub name: Option<Arc<str>>,
    pub version: Option<Arc<str>>,
    pub namespace: Option<Arc<str>>,
    pub instance: Option<Arc<str>>,
}

fn label(value: &[u8]) -> Option<Arc<str>> {
    (!value.trim_ascii().is_empty()).then(|| text::clean(value.trim_ascii(), text::MAX_LABEL))
}

impl Service {
    /// From the array of strings that the variable at `environ` points to.
    pub fn read(memory: &Memory, environ: u64) -> Option<Self> {
        let array = memory.pointer(environ, 0)?;
        let entries = (0..MAX_VARIABLES).map_while(|nth| memory.pointer(array, nth * 8));
        let ours = entries.filter(|&entry| memory.read(entry) == Some(*PREFIX));
        Some(Self::parse(
            &ours.filter_map(|entry| memory.string(entry, MAX_VARIABLE_BYTES)).collect::<Vec<_>>().join(&0),
        ))
    }

    pub fn parse(environ: &[u8]) -> Self {
        let variable = |prefix: &[u8]| environ.split(|&byte| byte == 0).find_map(|entry| entry.strip_prefix(prefix));
        let attribute = |key: &[u8]| {
            let pairs = variable(b"OTEL_RESOURCE_ATTRIBUTES=")?.split(|&byte| byte == b',');
            let value = pairs
                .filter_map(|pair| pair.trim_ascii().strip_prefix(key)?.trim_ascii().strip_prefix(b"="))
                .next_back()?;
            label(&percent_decode(value).collect::<Vec<u8>>())
        };
        Self {
            name: variable(b"OTEL_SERVICE_NAME=").and_then(label).or_else(|| attribute(b"service.name")),
            version: attribute(b"service.version"),
            namespace: attribute(b"service.namespace"),
            instance: attribute(b"service.instance.id"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn the_variable_beats_the_attribute() {
        let attributes = "OTEL_RESOURCE_ATTRIBUTES=a=b, service.name = my%20shop,service.version=1.2\0";
        let service = Service::parse(attributes.as_bytes());
        assert_eq!((service.name.as_deref(), service.version.as_deref()), (Some("my shop"), Some("1.2")));
        let both = format!("X_OTEL_SERVICE_NAME=no\0{attributes}OTEL_SERVICE_NAME=cart\0");
        assert_eq!(Service::parse(both.as_bytes()).name.as_deref(), Some("cart"));
    }

    proptest! {
        #[test]
        fn any_value_becomes_a_harmless_label(value in proptest::collection::vec(any::<u8>(), 0..600)) {
            let name = Service::parse(&[b"OTEL_SERVICE_NAME=x", &value[..]].concat()).name.unwrap();
            prop_assert!(name.len() <= text::MAX_LABEL && !name.contains(char::is_control));
        }
    }
}
