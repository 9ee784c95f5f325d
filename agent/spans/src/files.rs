//! Which files have a source of spans. Each is read once.

use crate::{go, tls};
use sojourn_binary::{Binary, PerBinary, Unavailable, Weigh};
use std::sync::Arc;

const CACHE_BYTES: usize = 1 << 20;

/// The inner `None` is a source that can't be read.
#[derive(Clone, Copy, Default)]
pub struct Sources {
    pub tls: Option<Option<tls::Access>>,
    pub go: Option<Option<go::Labels>>,
}

#[derive(Default)]
struct Inspected(Option<Sources>);

impl Weigh for Inspected {
    fn weight(&self) -> usize {
        0
    }
}

pub struct Inspector(PerBinary<Inspected>);

impl Default for Inspector {
    fn default() -> Self {
        Self(PerBinary::new(CACHE_BYTES))
    }
}

impl Inspector {
    pub fn trim(&mut self) {
        self.0.trim();
    }

    pub fn of(&mut self, binary: &Arc<Binary>) -> Result<Sources, Unavailable> {
        if binary.layout().is_some_and(|layout| layout.is_32_bit) {
            return Ok(Sources { tls: None, go: None });
        }
        let Inspected(known) = self.0.entry(binary.id);
        if let Some(known) = known {
            return Ok(*known);
        }
        let found = binary.prepare(|elf| Sources { tls: tls::inspect(elf), go: go::inspect(elf) })?;
        Ok(*known.insert(found))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use sojourn_binary::Files;
    use std::{process::Command, sync::LazyLock};

    static LIBRARY: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let source = "__thread void *otel_thread_ctx_v1; void *get(void) { return otel_thread_ctx_v1; }";
        let line = format!(
            "d=$(mktemp -d); echo '{source}' | cc -xc - -O2 -s -shared -fPIC -Wl,-z,noseparate-code -o $d/a; cat $d/a; rm -r $d"
        );
        Command::new("sh").args(["-c", &line]).output().unwrap().stdout
    });

    fn inspect(bytes: Vec<u8>) -> (Result<Sources, Unavailable>, bool) {
        let binary = Arc::new(Binary::from_bytes(&Files::default(), "a", bytes));
        // Without a deadline that a busy machine could miss.
        let found = binary
            .read(std::time::Duration::from_secs(60), |elf| Sources { tls: tls::inspect(elf), go: go::inspect(elf) });
        (found, binary.layout().is_some())
    }

    #[test]
    fn a_stripped_library_tells_where_its_loader_puts_the_module() {
        assert!(matches!(inspect(LIBRARY.clone()).0.unwrap().tls, Some(Some(tls::Access::Module { .. }))));
    }

    proptest! {
        #[test]
        fn no_damage_to_a_library_makes_its_reader_panic(damage in proptest::collection::vec((any::<prop::sample::Index>(), prop_oneof![Just(0xff), any::<u8>()]), 1..60)) {
            let mut bytes = LIBRARY.clone();
            damage.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
            let (found, is_elf) = inspect(bytes);
            prop_assert_eq!(found.is_ok(), is_elf);
        }
    }
}
