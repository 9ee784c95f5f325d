//! One instruction.

use crate::Flow;
use iced_x86::{Decoder, DecoderOptions, FlowControl, Mnemonic, OpKind, Register};
use std::ops::RangeInclusive;

pub const CALL_LENGTHS: RangeInclusive<u64> = 2..=CALL_BYTES as u64;
pub const CALL_BYTES: usize = 7;

#[derive(Clone, Copy)]
pub struct Instruction(pub(super) iced_x86::Instruction);

/// DWARF's number for the general register that holds it.
pub(super) fn number(register: Register) -> Option<usize> {
    use Register::*;
    let all = [RAX, RDX, RCX, RBX, RSI, RDI, RBP, RSP, R8, R9, R10, R11, R12, R13, R14, R15];
    all.iter().position(|&it| it == register.full_register())
}

impl Instruction {
    /// The first in `bytes`, if that is valid.
    pub fn decode(bytes: &[u8], address: u64) -> Option<Self> {
        Self::decode_as(64, bytes, address)
    }

    pub(crate) fn decode_i386(bytes: &[u8], address: u64) -> Option<Self> {
        Self::decode_as(32, bytes, address)
    }

    fn decode_as(bits: u32, bytes: &[u8], address: u64) -> Option<Self> {
        Some(Self(Decoder::with_ip(bits, bytes, address, DecoderOptions::NONE).decode()))
            .filter(|it| !it.0.is_invalid())
    }

    pub(super) fn is_system_call(&self) -> bool {
        self.0.mnemonic() == Mnemonic::Syscall || (self.0.mnemonic() == Mnemonic::Int && self.0.immediate8() == 0x80)
    }

    pub fn address(&self) -> u64 {
        self.0.ip()
    }

    pub fn next(&self) -> u64 {
        self.0.next_ip()
    }

    pub fn flow(&self) -> Flow {
        let it = &self.0;
        match it.flow_control() {
            _ if it.is_call_near() => Flow::Call(Some(it.near_branch_target())),
            _ if it.is_call_near_indirect() => Flow::Call(None),
            FlowControl::Return => Flow::Return,
            FlowControl::UnconditionalBranch => Flow::Jump(it.near_branch_target()),
            FlowControl::IndirectBranch => Flow::JumpVia,
            FlowControl::ConditionalBranch => Flow::Branch(it.near_branch_target()),
            FlowControl::Interrupt if self.is_system_call() => Flow::Next,
            FlowControl::Exception | FlowControl::Interrupt => Flow::Trap,
            _ if it.mnemonic() == Mnemonic::Hlt => Flow::Trap,
            _ => Flow::Next,
        }
    }

    pub(crate) fn is_padding(&self) -> bool {
        matches!(self.0.mnemonic(), Mnemonic::Nop | Mnemonic::Int3)
    }

    /// For a jump through a pointer: whether that surely leads to another function, as one in the GOT does.
    pub(crate) fn is_tail_call(&self) -> bool {
        self.0.is_ip_rel_memory_operand()
    }

    /// Or whether it goes through a table: of addresses, or of distances that the instruction before it adds to a base.
    pub(crate) fn is_switch(&self, before: Option<&Self>) -> bool {
        match self.0.op0_kind() {
            OpKind::Register => before
                .is_some_and(|it| it.0.mnemonic() == Mnemonic::Add && it.0.op0_register() == self.0.op0_register()),
            _ => self.0.memory_index_scale() == 8,
        }
    }
}

/// In any of the forms that runtimes emit: to an offset, through a register, or through memory at a register.
pub fn ends_with_call(bytes: [u8; CALL_BYTES]) -> bool {
    matches!(
        bytes,
        [_, _, 0xe8, ..] | [.., 0xff, 0x10..=0x17 | 0xd0..=0xd7] | [.., 0xff, 0x50..=0x57, _] | [_, 0xff, 0x90..=0x97, ..]
    )
}
