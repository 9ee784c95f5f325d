//! .NET's unwind codes, which describe only the prologue. An epilogue is recognised by its instructions.

use crate::dotnet::Position;
use crate::{Exit, Flow, Origin, Slot};
use iced_x86::{Mnemonic, Register};

/// A `RUNTIME_FUNCTION` has the function's start, its end, and its `UNWIND_INFO`.
pub const FUNCTION_BYTES: usize = 12;
pub const MAX_UNWIND_BYTES: usize = 4 + 2 * 255;
/// ReadyToRun's thunks push up to two words before they jump.
pub const OF_STUBS: &[Exit] = &[Exit::AT_ENTRY, after_pushes(8), after_pushes(16)];
/// The number of `rbp` in an unwind code.
const RBP: u8 = 5;

const fn after_pushes(bytes: i32) -> Exit {
    Exit::frameless(Origin::Saved(Slot::Sp(bytes)), Slot::Sp(bytes + 8))
}

/// Of the function with this `RUNTIME_FUNCTION` and this unwind data.
pub fn length(function: &[u32], _unwind: &[u8]) -> Option<u32> {
    function.get(1)?.checked_sub(function[0])
}

/// For a frame that has only pops left before it returns or makes a tail call.
fn in_epilogue(position: Position<'_>) -> Option<Exit> {
    let (mut popped, mut frame_pointer) = (0, Origin::FRAME_POINTER);
    for it in crate::instructions(position.ahead, position.offset.into()) {
        let has_rex_w = position.ahead[(it.address() - u64::from(position.offset)) as usize] & 0xf8 == 0x48;
        let leaves = match it.flow() {
            Flow::Next if it.0.mnemonic() == Mnemonic::Pop => {
                if it.0.op0_register() == Register::RBP {
                    frame_pointer = Origin::Saved(Slot::Sp(popped));
                }
                popped += 8;
                continue;
            }
            Flow::Return => true,
            Flow::Jump(target) => popped > 0 || target >= position.function_length.into(),
            // The prefix has no effect. It tells a tail call from a `switch`.
            Flow::JumpVia => popped > 0 || has_rex_w || it.is_tail_call(),
            _ => false,
        };
        return leaves.then_some(Exit { frame_pointer, ..after_pushes(popped) });
    }
    None
}

/// After on-stack replacement, the codes also undo the frame of the version that was replaced.
pub fn exit(unwind: &[u8], position: Position<'_>) -> Option<Exit> {
    let (&[version, _, count, frame_register], rest) = unwind.split_first_chunk()?;
    let mut codes = rest.as_chunks::<2>().0.get(..count.into()).filter(|_| version & 7 == 1)?;
    if let Some(exit) = in_epilogue(position) {
        return Some(exit);
    }
    let (mut base, mut top, mut frame_pointer) = (Slot::Sp as fn(i32) -> Slot, 0i32, Origin::FRAME_POINTER);
    while let Some(&[end, code]) = codes.split_off_first() {
        let (operation, detail) = (code & 15, code >> 4);
        let operands = match (operation, detail) {
            (0 | 2 | 3, _) => 0,
            (1, 0) | (4 | 8, _) => 1,
            (1 | 5 | 9 | 11, _) => 2,
            _ => return None,
        };
        let bytes = codes.split_off(..operands)?.as_flattened();
        let operand = i32::try_from(bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | u32::from(byte))).ok()?;
        if u32::from(end) > position.offset {
            continue;
        }
        top = match (operation, detail) {
            // UWOP_PUSH_NONVOL
            (0, register) => {
                frame_pointer = if register == RBP { Origin::Saved(base(top)) } else { frame_pointer };
                top.checked_add(8)?
            }
            // UWOP_ALLOC_LARGE and UWOP_ALLOC_SMALL
            (1, 0) => top.checked_add(8 * operand)?,
            (1, _) => top.checked_add(operand)?,
            (2, _) => top.checked_add(8 + 8 * i32::from(detail))?,
            // UWOP_SET_FPREG, and .NET's own UWOP_SET_FPREG_LARGE
            (3 | 11, _) if frame_register & 15 == RBP => {
                base = Slot::Fp;
                if operation == 3 { i32::from(frame_register >> 4) } else { operand }.checked_mul(-16)?
            }
            (3 | 11, _) | (4 | 5, RBP) => return None,
            _ => top,
        };
    }
    let (return_address, stack_pointer) = (Origin::Saved(base(top)), base(top.checked_add(8)?));
    Some(Exit { return_address, frame_pointer, stack_pointer, may_skip: false })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_is_left_from_its_prologue_its_body_and_its_epilogue() {
        // push rbp; push rbx; sub rsp, 24
        let unwind = [1, 6, 3, 0, 6, 0x22, 2, 0x30, 1, 0x50];
        let at = |offset, ahead| exit(&unwind, Position { offset, function_length: 64, ahead });
        assert_eq!([1, 2, 6].map(|offset| at(offset, &[])), [16, 24, 48].map(Exit::of_frame));
        // pop rbx; pop rbp; ret
        assert_eq!(at(40, &[0x5b, 0x5d, 0xc3]), Exit::of_frame(24));
        // A tail call, a `switch`, and a jump within the function.
        assert_eq!(at(40, &[0x48, 0xff, 0xe0]), Some(Exit::AT_ENTRY));
        assert_eq!([at(40, &[0xff, 0xe0]), at(40, &[0xeb, 0xf0])], [Exit::of_frame(48); 2]);
    }
}
