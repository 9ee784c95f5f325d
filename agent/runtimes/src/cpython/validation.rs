//! Tries the offsets that were inferred for an unknown release on a living process.

use super::{code::Code, layout::Layout, notes};
use sojourn_process::Memory;

const MAX_THREAD_ID: u64 = 1 << 22;
const MAX_CHECKED: usize = 64;

/// Whether the offsets lead from a thread of the living process to a code object with its name and the present line.
pub fn offsets_lead_to_a_frame(layout: &Layout, memory: &Memory, bias: u64) -> bool {
    let (of, python) = (&layout.offsets, layout.recipe(bias));
    let list = |first, next| std::iter::successors(first, move |&it| memory.pointer(it, next)).take(MAX_CHECKED);
    let has_ids = |&thread: &u64| {
        let ids = memory.read::<[u64; 2]>(thread.wrapping_add(of.thread_id));
        ids.is_some_and(|[pthread, tid]| pthread > MAX_THREAD_ID && (1..=MAX_THREAD_ID).contains(&tid))
    };
    let line = |frame: u64| {
        let address = memory.pointer(frame, of.frame_code)? & notes::ADDRESS;
        let code = Code::read(layout, memory, address, notes::print_of(&python, memory, address)?)?;
        let found = code.frame(layout, memory.pointer(frame, of.frame_instruction)?.wrapping_sub(address) as i32);
        (found.line >= found.start_line && found.start_line > 0).then_some(())
    };
    list(memory.pointer(python.interpreters, 0), of.interpreter_next)
        .flat_map(|interpreter| list(memory.pointer(interpreter, of.interpreter_threads), of.thread_next))
        .filter(has_ids)
        .flat_map(|thread| list(memory.pointer(thread, of.thread_frame), of.frame_previous))
        .any(|frame| line(frame).is_some())
}
