//! What compiled C tells of the layout of its structs.

use crate::{Operand, instructions};
use iced_x86::{OpKind, Register};

/// What the code at `address` reads from memory outside its stack, in order.
pub fn read_by(code: &[u8], address: u64) -> Vec<Operand> {
    let reads = instructions(code, address).map(|it| it.0).filter(|it| it.op_kinds().any(|it| it == OpKind::Memory));
    let operand = |it: iced_x86::Instruction| match it.memory_base() {
        Register::RSP | Register::RBP => None,
        Register::RIP | Register::None => Some(Operand::Address(it.memory_displacement64())),
        _ => Some(Operand::Offset(it.memory_displacement64())),
    };
    reads.filter_map(operand).collect()
}
