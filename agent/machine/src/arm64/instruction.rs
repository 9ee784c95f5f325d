//! One instruction.

use super::operation::Operation;
use crate::Flow;
use std::ops::RangeInclusive;

pub const CALL_LENGTHS: RangeInclusive<u64> = 4..=4;
pub const CALL_BYTES: usize = 4;
/// Stubs and tail calls jump through these registers.
const FOR_TAIL_CALLS: [usize; 2] = [16, 17];

#[derive(Clone, Copy)]
pub struct Instruction {
    address: u64,
    pub(super) word: u32,
    pub(super) operation: Operation,
}

impl Instruction {
    /// The first in `bytes`.
    pub fn decode(bytes: &[u8], address: u64) -> Option<Self> {
        let word = u32::from_le_bytes(*bytes.first_chunk().filter(|_| address.is_multiple_of(4))?);
        Some(Self { address, word, operation: Operation::decode(word, address) })
    }

    /// This machine runs no such code.
    pub(crate) fn decode_i386(_: &[u8], _: u64) -> Option<Self> {
        None
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn next(&self) -> u64 {
        self.address.wrapping_add(4)
    }

    pub fn flow(&self) -> Flow {
        match self.operation {
            Operation::Call(target) => Flow::Call(target),
            Operation::Return => Flow::Return,
            Operation::Jump(target) => Flow::Jump(target),
            Operation::JumpVia(_) => Flow::JumpVia,
            Operation::Branch(target) => Flow::Branch(target),
            Operation::Trap => Flow::Trap,
            _ => Flow::Next,
        }
    }

    pub(crate) fn is_padding(&self) -> bool {
        self.operation == Operation::Nop
    }

    /// For a jump through a pointer: whether that surely leads to another function.
    pub(crate) fn is_tail_call(&self) -> bool {
        matches!(self.operation, Operation::JumpVia(register) if FOR_TAIL_CALLS.contains(&register))
    }

    /// Or whether it goes through a table, as the instruction before it has then computed its target.
    pub(crate) fn is_switch(&self, before: Option<&Self>) -> bool {
        let computed = match before.map(|it| it.operation) {
            Some(Operation::Other { sets: [to, _], .. } | Operation::AddRegister { to, .. }) => to,
            _ => return false,
        };
        self.operation == Operation::JumpVia(computed) && !self.is_tail_call()
    }
}

pub fn ends_with_call(bytes: [u8; CALL_BYTES]) -> bool {
    matches!(Operation::decode(u32::from_le_bytes(bytes), 0), Operation::Call(_))
}
