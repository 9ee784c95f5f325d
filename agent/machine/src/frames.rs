//! What machine code says of its own frame, for functions that have no unwind data.
//!
//! The surest way is forward, to a return: the instructions on the way undo the frame. A function that never returns
//! is followed from where it may start instead. Either gives only guesses, which the walk checks against the stack.

use crate::code::{Order, Then};
use crate::native::{self, frames::Machine};
use crate::rule::Rule;
use crate::{Code, Flow, Instruction, Read};
use std::ops::Range;

/// The code at a program's or a loader's entry point is shorter than this.
pub const MAX_ENTRY_CODE: u64 = 128;
/// How far back a function's start is looked for, and how many places are tried.
const MAX_LOOK_BACK: u64 = 4096;
const MAX_STARTS: usize = 64;
const MAX_GUESSES: usize = 6;
/// For all the paths of one reading.
const MAX_INSTRUCTIONS: usize = 20_000;
const MAX_PER_SEARCH: usize = 3000;
/// How much longer other paths are followed, once one has led to a return.
const MAX_AFTER_RETURN: usize = 64;
/// How far past its goal a path from a function's start may stray.
const MAX_DETOUR: u64 = 4096;

/// The code of `sigreturn` and of `rt_sigreturn`, and how far above the stack pointer each finds the `sigcontext`.
const SIGNAL_RETURNS_ON_I386: [(&[u8], u8); 2] = [(b"\x58\xb8\x77\0\0\0\xcd\x80", 4), (b"\xb8\xad\0\0\0\xcd\x80", 160)];

/// What a return address leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Landing {
    AfterDirectCall,
    AfterIndirectCall,
    /// The `rt_sigreturn` that ends a signal's handler.
    SignalReturn,
    /// The same on i386, with the distance from the stack pointer to the saved registers.
    SignalReturnOnI386(u8),
    /// No call pushed it.
    Elsewhere,
}

impl Landing {
    pub fn follows_call(self) -> bool {
        matches!(self, Self::AfterDirectCall | Self::AfterIndirectCall)
    }
}

#[derive(Default)]
pub struct Reading {
    /// The likeliest first.
    pub guesses: Vec<Rule>,
    /// How many of them come from a clean path to a return.
    pub sure: usize,
    /// It follows a `clone` that clears the frame pointer, which is the ABI's mark of a thread's first frame.
    pub starts_a_thread: bool,
}

impl Reading {
    pub fn weight(&self) -> usize {
        64 + self.guesses.iter().map(|rule| size_of::<Rule>() + rule.weight()).sum::<usize>()
    }

    fn add(&mut self, rules: impl IntoIterator<Item = Rule>) {
        for rule in rules {
            let is_new = self.guesses.iter().all(|known| known.frame_address != rule.frame_address);
            if is_new && self.guesses.len() < MAX_GUESSES {
                self.guesses.push(rule);
            }
        }
    }
}

/// `is_code` tells whether a call may lead to an address.
pub fn landing(code: &Code<impl Read>, address: u64, is_code: impl Fn(u64) -> bool) -> Landing {
    let is_signal_return = |bytes: &[u8]| Some(native::frames::SIGNAL_RETURNS.iter().any(|it| bytes.starts_with(it)));
    let ending_here = |length| code.decode(address.checked_sub(length)?).filter(|it| it.next() == address);
    let calls = Vec::from_iter(native::CALL_LENGTHS.filter_map(ending_here).map(|it| it.flow()));
    let on_i386 = |bytes: &[u8]| Some(SIGNAL_RETURNS_ON_I386.iter().find(|it| bytes.starts_with(it.0))?.1);
    if !code.is_32_bit && code.with_bytes(address, is_signal_return) == Some(true) {
        Landing::SignalReturn
    } else if let Some(context) = code.with_bytes(address, on_i386).filter(|_| code.is_32_bit) {
        Landing::SignalReturnOnI386(context)
    } else if calls.iter().any(|flow| matches!(*flow, Flow::Call(Some(target)) if is_code(target))) {
        Landing::AfterDirectCall
    } else if calls.contains(&Flow::Call(None)) {
        Landing::AfterIndirectCall
    } else {
        Landing::Elsewhere
    }
}

/// It runs straight from the entry point until it leaves for good.
pub fn entry_code(code: &Code<impl Read>, entry: u64) -> Range<u64> {
    let mut near = code.in_a_row(entry).take_while(|it| it.address().wrapping_sub(entry) < MAX_ENTRY_CODE);
    entry..near.find(|it| it.flow().ends_a_path() || native::frames::ends_entry_code(it)).map_or(entry, |it| it.next())
}

/// The instructions before `address`. Decoding from anywhere soon falls into step with the true ones.
fn before(code: &Code<impl Read>, address: u64) -> Vec<Instruction> {
    let (mut at, mut found) = (address.saturating_sub(MAX_LOOK_BACK).max(code.range.start), Vec::new());
    while at < address {
        let instruction = code.decode(at).filter(|it| it.next() > at && it.next() <= address);
        at = instruction.map_or(at + 1, |it| it.next());
        found.extend(instruction);
    }
    found
}

struct Follower<'a, R> {
    code: &'a Code<R>,
    stepper: native::frames::Stepper,
    /// Instructions that may yet be followed.
    fuel: usize,
}

impl<R: Read> Follower<'_, R> {
    /// Visits each instruction before it runs.
    fn search<T>(
        &mut self,
        start: u64,
        outset: Machine,
        mut visit: impl FnMut(u64, Option<&Instruction>, &Machine) -> Then<T>,
    ) -> Option<T> {
        let outset = if self.code.is_32_bit { outset.on_i386() } else { outset };
        self.code.search(start, outset, Order::FewestCalls, self.fuel.min(MAX_PER_SEARCH), |address, it, machine| {
            self.fuel -= 1;
            let then = visit(address, it, machine);
            it.into_iter().for_each(|it| self.stepper.run(machine, it));
            then
        })
    }

    /// The rules that the paths from `address` to a return give: the clean ones, and the others.
    fn until_returns(&mut self, address: u64, follows_call: bool) -> (Vec<Rule>, Vec<Rule>) {
        let (mut clean, mut doubtful, mut after_first) = (Vec::new(), Vec::new(), 0);
        let outset = if follows_call { Machine::after_call() } else { Machine::new() };
        self.search(address, outset, |_, instruction, machine| {
            // A jump through a pointer may be a `switch`.
            if let Some(it) = instruction.filter(|it| matches!(it.flow(), Flow::Return | Flow::JumpVia))
                && let Some((rule, is_clean)) = machine.rule_until_return()
            {
                let is_exit = it.flow() == Flow::Return || it.is_tail_call();
                if is_exit && is_clean { clean.push(rule) } else { doubtful.push(rule) }
            }
            after_first += usize::from(!clean.is_empty());
            if after_first < MAX_AFTER_RETURN { Then::<()>::GoOn } else { Then::EndPath }
        });
        (clean, doubtful)
    }

    /// The registers at `goal`, if a path leads there from `start`.
    fn between(&mut self, start: u64, goal: u64) -> Option<Machine> {
        self.search(start, Machine::new(), |address, _, machine| match address {
            _ if address == goal => Then::Stop(*machine),
            _ if (start..goal.saturating_add(MAX_DETOUR)).contains(&address) => Then::GoOn,
            _ => Then::EndPath,
        })
    }
}

/// Of the frame whose next instruction is at `address`.
pub fn read(code: &Code<impl Read>, address: u64, follows_call: bool) -> Reading {
    let (mut reading, stepper) = (Reading::default(), native::frames::Stepper::new());
    let mut follower = Follower { code, stepper, fuel: MAX_INSTRUCTIONS };
    let (clean, doubtful) = follower.until_returns(address, follows_call);
    reading.add(clean);
    reading.sure = reading.guesses.len();
    if reading.sure > 0 {
        return reading;
    }

    let before = before(code, address);
    let may_end = |it: &&Instruction| it.is_padding() || matches!(it.flow(), Flow::Call(_)) || it.flow().ends_a_path();
    let starts = before.iter().rev().filter(may_end).map(Instruction::next).take(MAX_STARTS);
    let arrivals: Vec<Machine> = starts.filter_map(|start| follower.between(start, address)).collect();
    // Any block in the middle of a function looks like the start of one with no frame.
    let (frameless, framed): (Vec<_>, Vec<_>) = arrivals.iter().partition(|machine| machine.has_no_frame());
    reading.add(framed.into_iter().filter_map(Machine::rule_since_start).take(2));
    reading.add(doubtful);
    reading.add(frameless.into_iter().filter_map(Machine::rule_since_start));
    Reading { starts_a_thread: native::frames::starts_a_thread(&before), ..reading }
}
