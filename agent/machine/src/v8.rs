//! Tells whether the frame pointer is that of V8's code at an address, by reading on to where that code leaves.
//!
//! Many builtins build no frame, and any function is without one at its start and its end. A look at the stack can't
//! tell, as unused slots hold old return addresses.

use crate::code::{Order, Then};
use crate::native::v8::{self as native, Path};
use crate::{Code, Exit, Flow, Read};

const MAX_INSTRUCTIONS: usize = 400;

/// Under a bytecode's handler, these have the array of bytecodes and the present offset in that.
pub const BYTECODE_REGISTER: usize = native::BYTECODE_REGISTER;
pub const OFFSET_REGISTER: usize = native::OFFSET_REGISTER;
pub const CODE_ALIGNMENT: u64 = native::CODE_ALIGNMENT;
/// The offset in baseline code of the call that builds its frame, unless the code does that itself.
pub const BASELINE_PROLOGUE: Option<u32> = native::BASELINE_PROLOGUE;
/// From the frame pointer of the frame through which native code calls V8's, to that caller's stack pointer.
pub const ENTRY_FRAME_TOP: u64 = native::ENTRY_FRAME_TOP;

/// What an instruction that doesn't branch shows.
pub(crate) enum Sign {
    Nothing,
    /// It drops a frame, so there is one.
    Framed,
    /// It makes a frame, whose links are these.
    Links(Option<Exit>),
}

/// `None` for code that has its frame.
pub fn without_frame(code: &Code<impl Read>, address: u64) -> Option<Exit> {
    let (mut by_jump, mut stepper) = (None, native::Stepper::new());
    let found = code.search(address, Path::new(), Order::DepthFirst, MAX_INSTRUCTIONS, |_, it, path| {
        let Some(it) = it else { return Then::EndPath };
        let exit = match it.flow() {
            Flow::Branch(_) | Flow::Jump(_) => return Then::GoOn,
            Flow::Return => path.exit(),
            Flow::JumpVia if native::is_tail_call(it) => {
                by_jump = by_jump.or(path.exit());
                None
            }
            Flow::Next => match stepper.run(path, it) {
                Sign::Nothing => return Then::GoOn,
                Sign::Framed => return Then::Stop(None),
                Sign::Links(exit) => exit,
            },
            _ => None,
        };
        if exit.is_some() { Then::Stop(exit) } else { Then::EndPath }
    });
    found.unwrap_or(by_jump)
}
