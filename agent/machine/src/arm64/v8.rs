//! V8's frames and registers.

use super::Instruction;
use super::frames::{LINK, Machine};
use super::operation::{Operation, Transfer};
use crate::rule::{FP, SP};
use crate::v8::Sign;
use crate::{Exit, Slot};

pub const BYTECODE_REGISTER: usize = 20;
pub const OFFSET_REGISTER: usize = 19;
pub const CODE_ALIGNMENT: u64 = 32;
pub const BASELINE_PROLOGUE: Option<u32> = None;
/// Its links lie below the eighteen registers that it saves for its caller.
pub const ENTRY_FRAME_TOP: u64 = 160;

/// V8 calls through these registers. A `switch` jumps through another.
pub fn is_tail_call(jump: &Instruction) -> bool {
    matches!(jump.operation, Operation::JumpVia(2 | 17))
}

pub struct Stepper;

impl Stepper {
    pub fn new() -> Self {
        Self
    }

    pub fn run(&mut self, path: &mut Path, it: &Instruction) -> Sign {
        match it.operation {
            Operation::Add { to: SP, from: FP, .. } | Operation::Load(Transfer { registers: [FP, LINK], .. }) => {
                Sign::Framed
            }
            Operation::Add { to: FP, from: SP, amount } => {
                path.0.pop_links(amount);
                Sign::Links(path.exit())
            }
            operation => {
                path.0.execute(operation);
                Sign::Nothing
            }
        }
    }
}

#[derive(Clone)]
pub struct Path(Machine);

impl Path {
    pub fn new() -> Self {
        Self(Machine::new())
    }

    /// If it returned here. V8's callers go by their frame pointer, so any stack pointer that isn't too high will do.
    pub fn exit(&self) -> Option<Exit> {
        Some(Exit { frame_pointer: self.0.origin(FP)?, ..Exit::frameless(self.0.origin(LINK)?, Slot::Sp(0)) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Origin, arm64::bytes_of, code, v8};

    #[test]
    fn each_instruction_of_a_function_finds_its_caller() {
        let [link, frame] = [8, 0].map(|offset| Origin::Saved(Slot::Sp(offset)));
        let function = [
            (0xa9bf7bfd, Some(Exit::AT_ENTRY)), // stp x29, x30, [sp, #-16]!
            (0x910003fd, Some(Exit { frame_pointer: frame, ..Exit::frameless(link, Slot::Sp(0)) })), // mov x29, sp
            (0xd63f0040, None),                 // blr x2
            (0x910003bf, None),                 // mov sp, x29
            (0xa8c17bfd, None),                 // ldp x29, x30, [sp], #16
            (0x8b236fff, Some(Exit::AT_ENTRY)), // add sp, sp, x3, lsl #3
            (0xd61f0220, Some(Exit::AT_ENTRY)), // br x17
            (0xd61f0200, None),                 // br x16
        ];
        let bytes = bytes_of(function.map(|it| it.0));
        for (address, (_, expected)) in (0..).step_by(4).zip(function) {
            assert_eq!(v8::without_frame(&code::of(&bytes), address), expected, "at {address}");
        }
    }
}
