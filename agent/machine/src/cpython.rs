//! The trampolines that CPython generates for perf.

use crate::{CALL_BYTES, Code, Exit, Flow, hotspot, instructions};

/// Of the loop, which is the trampoline's fourth argument: `call rcx`, or `blr x3`.
const CALL: &[u8] = if sojourn_model::IS_ARM64 { &0xd63f_0060u32.to_le_bytes() } else { &[0xff, 0xd1] };
/// After its call, a trampoline only drops its frame and returns.
const MAX_INSTRUCTIONS: usize = 4;
/// So many bytes around a return address tell whether it is a trampoline's.
pub const BYTES_BEFORE: usize = CALL_BYTES;
pub const BYTES_AFTER: usize = 16;

/// `None` for any other code.
pub fn trampoline_exit(bytes: &[u8; BYTES_BEFORE + BYTES_AFTER]) -> Option<Exit> {
    let (before, after) = bytes.split_at(BYTES_BEFORE);
    let end = instructions(after, 0).take(MAX_INSTRUCTIONS).map(|it| it.flow()).find(|&flow| flow != Flow::Next);
    let code = Code::new(0..BYTES_AFTER as u64, 1, |_, _| Some(after.into()));
    (before.ends_with(CALL) && end == Some(Flow::Return)).then(|| hotspot::exit(&code, 0, false))?
}
