//! How the kernel and perf lay out the registers.

use sojourn_abi::REGISTER_WORDS;
use sojourn_model::{IS_ARM64, Registers};
use std::array::from_fn;

/// perf's bits for x0 to pc; or for ax to ip, and r8 to r15.
pub const PERF_REGISTER_MASK: u64 = if IS_ARM64 { (1 << 33) - 1 } else { 0x00ff_01ff };

/// For each DWARF register of x86-64, its place in the kernel's `pt_regs`.
const IN_PT_REGS: &[usize] = &[10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0, 16];
/// The same among those of [`PERF_REGISTER_MASK`].
const IN_PERF: &[usize] = &[0, 3, 2, 1, 4, 5, 6, 7, 9, 10, 11, 12, 13, 14, 15, 16, 8];

/// arm64 has DWARF's order everywhere.
fn reordered(words: &[u64], places: &[usize]) -> Registers {
    Registers(from_fn(|register| words[if IS_ARM64 { register } else { places[register] }]))
}

pub fn from_pt_regs(words: &[u64; REGISTER_WORDS]) -> Registers {
    reordered(words, IN_PT_REGS)
}

/// Whether the thread runs i386 code, as its code segment shows.
pub fn is_32_bit(words: &[u64; REGISTER_WORDS]) -> bool {
    const CODE_SEGMENT: usize = 17;
    const USER32_CS: u16 = 0x23;
    !IS_ARM64 && words[CODE_SEGMENT] as u16 == USER32_CS
}

pub fn from_perf(words: &[u64]) -> Option<Registers> {
    (words.len() == Registers::COUNT).then(|| reordered(words, IN_PERF))
}
