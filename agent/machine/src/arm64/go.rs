//! What the code of Go's runtime tells.

use super::operation::{Operation, Transfer, ZERO};
use crate::rule::{FP, SP};
use crate::{Flow, instructions};

/// Go's own code keeps the current goroutine there.
pub const GOROUTINE_REGISTER: usize = 28;
/// How far below its stack pointer a parked goroutine's chain of frame pointers may begin.
pub const CHAIN_BELOW_STACK: u64 = 8;

/// The data that the code at `address` refers to, in their order. The instruction after an `adrp` adds to its page.
pub fn references(code: &[u8], address: u64) -> Vec<u64> {
    let all = Vec::from_iter(instructions(code, address));
    let reference = |[first, second]: &[super::Instruction; 2]| {
        let Operation::Set { to, value: page } = first.operation else { return None };
        let (base, offset) = match second.operation {
            Operation::Add { from, amount, .. } => (from, amount),
            Operation::Load(it) | Operation::Store(it) => (it.base, it.offset),
            _ => return None,
        };
        (base == to && first.word & 0x9f00_0000 == 0x9000_0000).then_some(page.wrapping_add_signed(offset))
    };
    all.array_windows().filter_map(reference).collect()
}

/// The offsets of the fields that the code stores a whole register in, outside its stack.
pub fn stored_fields(code: &[u8]) -> Vec<u64> {
    let field = |it: super::Instruction| match it.operation {
        Operation::Store(Transfer { registers: [_, ZERO], base, offset, .. }) if ![SP, FP].contains(&base) => {
            offset.try_into().ok()
        }
        _ => None,
    };
    instructions(code, 0).filter_map(field).collect()
}

/// Where the function at `address` has passed the check of its stack, if it has one.
pub fn after_stack_check(code: &[u8], address: u64) -> Option<u64> {
    /// `ldr x16, [x28, #16]`, and `b.ls` to anywhere.
    const LOADS_BOUND: u32 = 0xf940_0b90;
    let is_check = |it: &super::Instruction| it.word & 0xff00_001f == 0x5400_0009;
    let mut first = instructions(code, address).take(8).take_while(|it| !matches!(it.flow(), Flow::Call(_)));
    first.next().filter(|it| it.word == LOADS_BOUND)?;
    first.find(is_check).map(|it| it.next())
}
