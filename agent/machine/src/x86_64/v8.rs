//! V8's frames and registers.

use super::instruction::number;
use crate::v8::Sign;
use crate::{Exit, Origin, Slot};
use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

pub const BYTECODE_REGISTER: usize = 12;
pub const OFFSET_REGISTER: usize = 9;
pub const CODE_ALIGNMENT: u64 = 64;
pub const BASELINE_PROLOGUE: Option<u32> = Some(15);
pub const ENTRY_FRAME_TOP: u64 = 16;
/// Stands for a stack pointer that was moved by an unknown amount.
const ELSEWHERE: i64 = 1 << 40;
const RBP: Place = Place::Register(Register::RBP);
const RSP: Place = Place::Register(Register::RSP);

/// Where a value was when the thread stood at the first address.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Register(Register),
    /// From the stack pointer.
    Stack(i64),
}

impl Place {
    fn origin(self) -> Option<Origin> {
        Some(match self {
            Self::Register(register) => Origin::Register(number(register)? as u8),
            Self::Stack(offset) => Origin::Saved(Slot::Sp(offset.try_into().ok()?)),
        })
    }
}

/// V8 calls through this register. A `switch` jumps through another.
pub fn is_tail_call(jump: &super::Instruction) -> bool {
    jump.0.op0_register() == Register::RCX
}

pub struct Stepper(InstructionInfoFactory);

impl Stepper {
    pub fn new() -> Self {
        Self(InstructionInfoFactory::new())
    }

    pub fn run(&mut self, path: &mut Path, it: &super::Instruction) -> Sign {
        path.execute(&it.0, &mut self.0)
    }
}

#[derive(Clone)]
pub struct Path {
    sp: i64,
    /// What was written since, the latest last.
    written: Vec<(Place, Option<Place>)>,
}

impl Path {
    pub fn new() -> Self {
        Self { sp: 0, written: Vec::new() }
    }

    fn get(&self, place: Place) -> Option<Place> {
        let untouched = !matches!(place, Place::Stack(offset) if !(0..ELSEWHERE / 2).contains(&offset));
        self.written.iter().rfind(|entry| entry.0 == place).map_or(untouched.then_some(place), |entry| entry.1)
    }

    fn operand(&self, instruction: &Instruction, index: u32) -> Option<Place> {
        match instruction.op_kind(index) {
            OpKind::Register => Some(instruction.op_register(index)).filter(|it| it.is_gpr64()).map(Place::Register),
            OpKind::Memory
                if instruction.memory_base() == Register::RSP && instruction.memory_index() == Register::None =>
            {
                Some(Place::Stack(self.sp.wrapping_add(instruction.memory_displacement64() as i64)))
            }
            _ => None,
        }
    }

    fn exit_with(&self, return_slot: i64, frame_pointer: Place) -> Option<Exit> {
        let return_address = self.get(Place::Stack(self.sp.wrapping_add(return_slot)))?;
        let above = if let Place::Stack(offset) = return_address { (offset + 8).try_into().ok()? } else { 0 };
        let frame_pointer = self.get(frame_pointer)?.origin()?;
        Some(Exit { frame_pointer, ..Exit::frameless(return_address.origin()?, Slot::Sp(above)) })
    }

    /// If it returned here.
    pub fn exit(&self) -> Option<Exit> {
        self.exit_with(0, RBP)
    }

    fn execute(&mut self, instruction: &Instruction, info: &mut InstructionInfoFactory) -> Sign {
        let [target, source] =
            [0, 1].map(|index| (index < instruction.op_count()).then(|| self.operand(instruction, index)).flatten());
        let immediate = instruction.try_immediate(1).ok().map(|value| value as i64);
        match (instruction.mnemonic(), target, source, immediate) {
            (Mnemonic::Leave, ..) | (Mnemonic::Pop, Some(RBP), ..) | (Mnemonic::Mov, Some(RSP), Some(RBP), _) => {
                return Sign::Framed;
            }
            (Mnemonic::Mov, Some(RBP), Some(RSP), _) => return Sign::Links(self.exit_with(8, Place::Stack(self.sp))),
            (Mnemonic::Push, ..) => {
                let value = target.and_then(|place| self.get(place));
                self.sp = self.sp.wrapping_sub(8);
                self.written.push((Place::Stack(self.sp), value));
            }
            (Mnemonic::Pop, ..) => {
                let value = self.get(Place::Stack(self.sp));
                self.sp = self.sp.wrapping_add(8);
                self.written.extend(self.operand(instruction, 0).map(|place| (place, value)));
            }
            (Mnemonic::Add, Some(RSP), _, Some(bytes)) => self.sp = self.sp.wrapping_add(bytes),
            (Mnemonic::Sub, Some(RSP), _, Some(bytes)) => self.sp = self.sp.wrapping_sub(bytes),
            (Mnemonic::Lea, Some(RSP), Some(Place::Stack(offset)), _) => self.sp = offset,
            (Mnemonic::Mov, Some(place), ..) if place != RSP => {
                self.written.push((place, source.and_then(|place| self.get(place))));
            }
            _ => {
                let used = info.info(instruction).used_registers().iter();
                for register in used.filter(|it| !matches!(it.access(), OpAccess::Read | OpAccess::CondRead)) {
                    match register.register().full_register() {
                        Register::RSP => self.sp = self.sp.wrapping_add(ELSEWHERE),
                        register => self.written.push((Place::Register(register), None)),
                    }
                }
            }
        }
        Sign::Nothing
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn analyse(code: &[u8], at: u64) -> Option<(Origin, Origin)> {
        crate::v8::without_frame(&crate::code::of(code), at).map(|it| (it.return_address, it.frame_pointer))
    }

    fn stack(offset: i32) -> Origin {
        Origin::Saved(Slot::Sp(offset))
    }

    #[test]
    fn each_instruction_of_a_function_finds_its_caller() {
        // push rbp; mov rbp,rsp; push rsi; call; leave; pop rcx; lea rsp,[rsp+rbx*8]; push rcx; ret
        let code = [0x55, 0x48, 0x89, 0xe5, 0x56, 0xff, 0xd1, 0xc9, 0x59, 0x48, 0x8d, 0x24, 0xdc, 0x51, 0xc3];
        let [rbp, rcx] = [6, 2].map(Origin::Register);
        let (top, in_rcx) = (Some((stack(0), rbp)), Some((rcx, rbp)));
        let expected = [top, Some((stack(8), stack(0))), None, None, None, top, in_rcx, in_rcx, top];
        assert_eq!([0, 1, 4, 5, 7, 8, 9, 13, 14].map(|at| analyse(&code, at)), expected);
    }

    #[test]
    fn a_tail_call_counts_and_a_switch_does_not() {
        // pop rax; jmp rcx; jmp r10
        let code = [0x58, 0xff, 0xe1, 0x41, 0xff, 0xe2];
        assert_eq!([0, 3].map(|at| analyse(&code, at).map(|it| it.0)), [Some(stack(8)), None]);
    }
}
