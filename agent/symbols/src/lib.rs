//! Names for addresses. An address that no symbol covers gets none: the nearest name would be a guess.
//!
//! [`ElfSymbolizer`] serves binaries, and [`KernelSymbolizer`] the kernel. [`points`] and [`exported`] go the other way.

mod demangle;
mod dwarf;
pub mod exported;
mod extent;
mod kallsyms;
mod kernel;
mod line;
mod names;
mod plt;
pub mod points;
mod room;
mod table;

pub use demangle::demangle;
pub use kernel::{KernelSymbolizer, RuntimeCode};
pub use line::Line;
pub use names::{ElfSymbolizer, Query};

/// Reads `bytes` as the kernel's symbols, and as one mangled name.
#[cfg(fuzzing)]
pub fn fuzz(bytes: &[u8]) {
    kallsyms::Table::parse(bytes, &Default::default()).name(u64::MAX);
    demangle::demangle(bytes);
}
