//! HotSpot's frames, and the registers of its interpreter.

use super::Instruction;
use super::frames::{LINK, Machine};
use super::operation::{Operation, Transfer};
use crate::hotspot::Stage;
use crate::rule::{FP, SP};
use crate::{Exit, Origin, Slot};

/// These have the caller's stack pointer on the way into the interpreter: before Java 20, and since.
const SENDER_SP: [Slot; 2] = [Slot::In(13), Slot::In(19)];
const EXPRESSION_STACK: Slot = Slot::In(20);
const THREAD: usize = 28;
const IN_LINK: Origin = Origin::Register(LINK as u8);
/// `add x29, sp, #80`, with which a method's entry sets its frame pointer.
pub const BEGINS_FRAME: &[u8] = &0x9101_43fdu32.to_le_bytes();
/// Within so many bytes of code from there, the last of the frame's fixed words are written.
const LINKING_BYTES: i64 = 48;

pub const METHOD_REGISTER: usize = 12;
pub const BYTECODE_REGISTER: usize = 22;
pub const POOL_CACHE: i64 = -56;
pub const BYTECODE: i64 = -72;
pub const FIXED_BYTES: u64 = 80;
pub const FRAMES_OVERLAP: bool = true;

pub const OF_STUBS: &[Exit] = &[Exit::AT_ENTRY, Exit::PERHAPS_CHAIN];
pub const OF_ADAPTERS: &[Exit] =
    &[Exit::frameless(IN_LINK, SENDER_SP[0]), Exit::frameless(IN_LINK, SENDER_SP[1]), Exit::AT_ENTRY];
/// They keep the return address in a register that is unknown outside the innermost frame.
pub const OF_INTRINSICS: &[Exit] = &[];
pub const WHILE_LINKING: &[Exit] = &[
    Exit { stack_pointer: SENDER_SP[0], ..Exit::CHAIN },
    Exit { stack_pointer: SENDER_SP[1], ..Exit::CHAIN },
    Exit::CHAIN,
];
pub const WHILE_RETURNING: &[Exit] = &[Exit::frameless(IN_LINK, EXPRESSION_STACK)];

pub fn stage(distance: i64) -> Stage {
    match distance {
        LINKING_BYTES.. => Stage::Running,
        0.. => Stage::Linking,
        _ => Stage::Entering,
    }
}

/// `ldr wzr, [xN]`
pub fn is_poll(it: &Instruction) -> bool {
    it.word & 0xffff_fc1f == 0xb940_001f
}

/// None sets the flags by a vector. Long searches and comparisons call stubs here.
pub fn tests_vector(_: &Instruction) -> bool {
    false
}

/// The offset of the field of the current `JavaThread` that it loads.
pub fn load_from_thread(it: &Instruction) -> Option<u32> {
    match it.operation {
        Operation::Load(Transfer { base: THREAD, offset, .. }) => offset.try_into().ok(),
        _ => None,
    }
}

/// Whether it takes back what was pushed.
pub fn pops(it: &Instruction) -> bool {
    matches!(
        it.operation,
        Operation::Add { to: SP, from: SP, amount: 1.. }
            | Operation::Load(Transfer { base: SP, step: 1.., .. })
            | Operation::Other { base: SP, step: 1.., .. }
    )
}

#[derive(Clone, Copy)]
pub struct State(Machine);

impl State {
    pub const START: Self = Self(Machine::new());

    pub fn execute(&mut self, it: &Instruction) {
        self.0.execute(it.operation);
    }

    /// If it returned here.
    pub fn exit(&self) -> Option<Exit> {
        let (return_address, frame_pointer) = (self.0.origin(LINK)?, self.0.origin(FP)?);
        Some(Exit { return_address, frame_pointer, stack_pointer: self.0.stack_pointer()?, may_skip: false })
    }

    /// If it had a whole frame of this size here.
    pub fn with_frame(mut self, bytes: u64) -> Option<Exit> {
        self.0.pop_links(i32::try_from(bytes.checked_sub(16)?).ok()?.into());
        self.exit()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{arm64::bytes_of, code, hotspot};

    #[test]
    fn a_compiled_method_is_left_from_each_of_its_instructions() {
        let (whole, unsaved) = (Exit::of_frame(48).unwrap(), Exit::frameless(IN_LINK, Slot::Sp(48)));
        let method = [
            (0xd100c3ff, Exit::AT_ENTRY),              // sub sp, sp, #48
            (0xa9027bfd, unsaved),                     // stp x29, x30, [sp, #32]
            (0xaa0103fd, whole),                       // mov x29, x1
            (0xa9bf27ff, whole),                       // stp xzr, x9, [sp, #-16]!
            (0xd63f0100, Exit::of_frame(64).unwrap()), // blr x8
            (0x910043ff, Exit::of_frame(64).unwrap()), // add sp, sp, #16
            (0xa9427bfd, whole),                       // ldp x29, x30, [sp, #32]
            (0x9100c3ff, unsaved),                     // add sp, sp, #48
            (0xd65f03c0, Exit::AT_ENTRY),              // ret
        ];
        let bytes = bytes_of(method.map(|it| it.0));
        for (address, (_, expected)) in (0..).step_by(4).zip(method) {
            assert_eq!(hotspot::exit(&code::of(&bytes), address, false), Some(expected), "at {address}");
        }
        let by_frame = [0, 4, 8, 20].map(|address| hotspot::exit_by_frame(&code::of(&bytes), address, 8, 48));
        assert_eq!(by_frame, [0, 1, 2, 5].map(|nth| Some(method[nth].1)));
    }
}
