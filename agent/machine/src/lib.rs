//! Reads machine code: where it leads, and what it says of its own stack frame. The code is hostile, so every search is
//! bounded. The crate does no I/O.
//!
//! The folders `x86_64` and `arm64` have the same files with the same items, and a build has only its own. All else is
//! written against those. Registers have DWARF's numbers.

#[cfg(target_arch = "aarch64")]
mod arm64;
mod code;
pub mod cpython;
mod disassembly;
pub mod dotnet;
mod exit;
pub mod frames;
pub mod functions;
pub mod hotspot;
pub mod rule;
pub mod v8;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
use arm64 as native;
#[cfg(target_arch = "x86_64")]
use x86_64 as native;

pub use code::{Code, Read};
pub use disassembly::disassemble;
pub use exit::{Caller, Exit, Origin, Slot};
pub use native::{CALL_BYTES, Instruction, ends_with_call, fields, go, linking};

/// A place in memory that code reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    /// From a pointer that is known only at run time.
    Offset(u64),
    Address(u64),
}

/// Where an instruction leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Next,
    /// To this address, or through a pointer.
    Call(Option<u64>),
    Return,
    Jump(u64),
    /// Through a pointer.
    JumpVia,
    /// On a condition.
    Branch(u64),
    Trap,
}

impl Flow {
    pub fn ends_a_path(self) -> bool {
        matches!(self, Self::Return | Self::Jump(_) | Self::JumpVia | Self::Trap)
    }
}

/// The instructions of `bytes`, which lie at `address`, up to the first that is invalid.
pub fn instructions(bytes: &[u8], address: u64) -> impl Iterator<Item = Instruction> {
    let decode = move |at: u64| Instruction::decode(bytes.get(at.wrapping_sub(address) as usize..)?, at);
    std::iter::successors(decode(address), move |last| decode(last.next()))
}
