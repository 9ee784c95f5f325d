//! Follows the code that HotSpot generates, to learn where its return address lies while its frame is in flux. Each list
//! of exits has the likeliest first, and the caller checks them against the stack.

use crate::code::{Order, Then};
use crate::native::hotspot::{self as native, State};
use crate::{Code, Exit, Flow, Instruction, Read};
use foldhash::{HashMap, HashSet};
use std::{collections::VecDeque, ops::Range};

const MAX_INSTRUCTIONS: usize = 400;
/// How far a safepoint is looked for, and how many calls are tried for one.
const MAX_SEARCHED: usize = 256;
const MAX_TRIED: usize = 8;
/// A failed check calls the runtime within so many instructions.
const MAX_SLOW_PATH: usize = 32;
const MAX_LOOP: usize = 24;

/// The interpreter has its method there while it enters it, and the address of its bytecode there while it runs.
pub const METHOD_REGISTER: usize = native::METHOD_REGISTER;
pub const BYTECODE_REGISTER: usize = native::BYTECODE_REGISTER;
/// Some of an interpreted frame's fixed words, from its frame pointer, and the size of them all.
pub const CALLERS_SP: i64 = -8;
pub const LOCALS: i64 = native::POOL_CACHE - 8;
pub const POOL_CACHE: i64 = native::POOL_CACHE;
pub const BYTECODE: i64 = native::BYTECODE;
pub const FIXED_BYTES: u64 = native::FIXED_BYTES;
/// Whether an interpreted frame may lie above its interpreted caller's stack pointer, in the room that this doesn't use.
pub const FRAMES_OVERLAP: bool = native::FRAMES_OVERLAP;

/// For a stub whose code doesn't tell.
pub const OF_STUBS: &[Exit] = native::OF_STUBS;
/// For code that rearranges a call's arguments.
pub const OF_ADAPTERS: &[Exit] = native::OF_ADAPTERS;
/// For the interpreter's entry of a method that gets no frame, while that calls the runtime.
pub const OF_INTRINSICS: &[Exit] = native::OF_INTRINSICS;
pub const WHILE_LINKING: &[Exit] = native::WHILE_LINKING;
/// For an interpreted method that has dropped its frame.
pub const WHILE_RETURNING: &[Exit] = native::WHILE_RETURNING;

/// How far the interpreter is with a method's frame.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// The method has no frame yet. That of an intrinsic never has one.
    Entering,
    /// It has saved its caller's frame pointer, and not yet that one's stack pointer.
    Linking,
    /// It has set its own frame pointer, and may not have written all of its frame.
    Filling,
    Running,
}

/// The offset in the code of a method's entry at which it has set its frame pointer.
pub fn frame_link(entry: &[u8]) -> Option<usize> {
    let length = native::BEGINS_FRAME.len();
    Some(entry.windows(length).position(|it| it == native::BEGINS_FRAME)? + length)
}

/// At this distance from the [`frame_link`].
pub fn stage(distance: i64) -> Stage {
    native::stage(distance)
}

/// A read of the page that stops threads.
pub fn is_poll(it: &Instruction) -> bool {
    native::is_poll(it)
}

/// By the first path that leaves the code. In a stub, a jump through a register does so; in a method it is a `switch`.
pub fn exit(code: &Code<impl Read>, from: u64, is_stub: bool) -> Option<Exit> {
    code.search(from, (State::START, false), Order::DepthFirst, MAX_INSTRUCTIONS, |_, it, (state, has_called)| {
        let Some(it) = it else { return Then::EndPath };
        let leaves = match it.flow() {
            Flow::Return => true,
            // What follows a call that never returns is other code, with another frame.
            Flow::JumpVia => is_stub && !*has_called,
            Flow::Jump(target) if !code.range.contains(&target) => !*has_called,
            flow => {
                *has_called |= matches!(flow, Flow::Call(_));
                state.execute(it);
                return Then::GoOn;
            }
        };
        state.exit().filter(|_| leaves).map_or(Then::EndPath, Then::Stop)
    })
}

/// For a method whose return is out of reach. Its frame, of so many bytes, is whole once it is past its prologue and has
/// taken back what it had pushed.
pub fn exit_by_frame(code: &Code<impl Read>, from: u64, prologue_end: u64, frame_bytes: u64) -> Option<Exit> {
    let mut state = State::START;
    for it in code.in_a_row(from).take(MAX_INSTRUCTIONS) {
        if it.address() >= prologue_end && !native::pops(&it) {
            return state.with_frame(frame_bytes);
        }
        state.execute(&it);
    }
    None
}

/// What `noted` says of the fewest instructions ahead, on any path. It is asked where a call ends or a poll begins.
pub fn nearest_safepoint<T>(code: &Code<impl Read>, from: u64, mut noted: impl FnMut(u64) -> Option<T>) -> Option<T> {
    let mut tries = 0..MAX_TRIED;
    code.search(from, (), Order::Shortest, MAX_SEARCHED, |address, it, ()| {
        let Some(it) = it.filter(|it| is_poll(it) || matches!(it.flow(), Flow::Call(_))) else { return Then::GoOn };
        match tries.next().map(|_| noted(if is_poll(it) { address } else { it.next() })) {
            Some(None) => Then::GoOn,
            found => Then::Stop(found.flatten()),
        }
    })?
}

/// Whether it lies in or just before a loop that searches or compares with vectors. Only intrinsics have those.
pub fn is_in_vector_search(code: &Code<impl Read>, from: u64) -> bool {
    let found = code.search(from, (), Order::Shortest, MAX_LOOP, |_, it, ()| match it {
        Some(it) if native::tests_vector(it) => Then::Stop(()),
        Some(it) if !is_poll(it) && !matches!(it.flow(), Flow::Call(_)) => Then::GoOn,
        _ => Then::EndPath,
    });
    found.is_some()
}

/// What `noted` says of the slow paths of the checks that lead to `address`, or to the call that ends there, the nearest
/// first. It is asked where the first call of each such path ends. `window` must start with an instruction.
pub fn guards<T>(
    code: &Code<impl Read>,
    window: Range<u64>,
    address: u64,
    mut noted: impl FnMut(u64) -> Option<T>,
) -> Vec<T> {
    let mut leading_to: HashMap<u64, Vec<Instruction>> = HashMap::default();
    for it in code.in_a_row(window.start).take_while(|it| it.address() < window.end) {
        let target = if let Flow::Jump(target) | Flow::Branch(target) = it.flow() { Some(target) } else { None };
        for successor in target.into_iter().chain((!it.flow().ends_a_path()).then_some(it.next())) {
            leading_to.entry(successor).or_default().push(it);
        }
    }
    let before = |address| leading_to.get(&address).into_iter().flatten();
    let call = before(address).find(|it| matches!(it.flow(), Flow::Call(_)));
    let (mut open, mut seen) = (VecDeque::from([call.map_or(address, Instruction::address)]), HashSet::default());
    let mut found = Vec::new();
    while let Some(address) = open.pop_front().filter(|_| seen.len() < MAX_SEARCHED && found.len() < MAX_TRIED) {
        // The checks before another call are that one's.
        for it in before(address).filter(|it| !matches!(it.flow(), Flow::Call(_)) && seen.insert(it.address())) {
            if let Flow::Branch(target) = it.flow() {
                found.extend(first_call(code, if target == address { it.next() } else { target }).and_then(&mut noted));
            }
            open.push_back(it.address());
        }
    }
    found
}

/// The end of the call that the code from `start` leads to without a branch.
fn first_call(code: &Code<impl Read>, start: u64) -> Option<u64> {
    code.search(start, (), Order::DepthFirst, MAX_SLOW_PATH, |_, it, ()| match it.map(|it| (it.flow(), it.next())) {
        Some((Flow::Call(_), end)) => Then::Stop(end),
        Some((Flow::Next | Flow::Jump(_), _)) => Then::GoOn,
        _ => Then::EndPath,
    })
}

/// Where a `JavaThread` points to its `ContinuationEntry`, by the code of the return barrier, which first loads that.
pub fn entry_in_thread(barrier: &[u8]) -> Option<u32> {
    crate::instructions(barrier, 0).find_map(|it| native::load_from_thread(&it))
}
