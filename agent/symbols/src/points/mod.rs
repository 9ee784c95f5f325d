//! The places in a binary that can be probed: its functions by name, their returns, and its USDT markers.
//!
//! Addresses are in the file's own address space. All of it reads the file, and so must run on the pool.

mod exits;
mod functions;
mod markers;

pub use crate::dwarf::signature::{Class, Signature, signatures};
pub use exits::{exits, go_entry};
pub use functions::{Symbol, SymbolKind, is_go_wrapper, symbols};
pub use markers::{Marker, markers};
pub use sojourn_machine::functions::Exits;

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{collection::vec, prelude::*};
    use sojourn_binary::{Binary, Files, SLOW};
    use std::{sync::Arc, time::Instant};

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(48))]

        #[test]
        fn in_a_damaged_file_every_return_that_is_found_lies_in_its_code(damage in vec((0..12_000usize, any::<u8>()), 0..40)) {
            let mut bytes = std::fs::read("/bin/sh").unwrap();
            let length = bytes.len();
            // Its headers and symbols come first, and the headers of its sections last.
            damage.into_iter().for_each(|(at, byte)| bytes[(length - 2000 + at) % length] = byte);
            let binary = Arc::new(Binary::from_bytes(&Files::default(), "sh", bytes));
            prop_assume!(binary.layout().is_some());
            let is_sound = binary.read(SLOW, |elf| {
                let found = symbols(elf, "", &|_| true, Instant::now() + SLOW).unwrap_or_default();
                let named = found.iter().take(100).map(|symbol| (symbol.address, symbol.size));
                let starts = named.chain((0..100).map(|nth| (elf.layout.entry.wrapping_add(nth * 128), 0)));
                let mut returns = starts.flat_map(|(start, size)| exits(elf, go_entry(elf, start, size), size).returns);
                markers(elf).is_none_or(|found| found.is_empty()) && returns.all(|it| elf.layout.code_at(it).is_some())
            });
            // A panic would give no answer.
            prop_assert_eq!(is_sound, Ok(true));
        }
    }
}
