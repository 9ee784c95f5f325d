//! What machine code says of its own frame, for functions that have no unwind data.
//!
//! The surest way is forward, to a return: the instructions on the way undo the frame. A function that never returns
//! is followed from where it may start instead. Either gives only guesses, which the walk checks against the stack.

#[cfg(target_arch = "aarch64")]
mod arm64;
mod flow;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
use arm64 as arch;
#[cfg(target_arch = "x86_64")]
use x86_64 as arch;

pub(crate) use arch::{entry_code, landing};

use crate::rule::Rule;
use arch::machine::Machine;
use flow::Flow;
use sojourn_binary::{Elf, Pages, Section};

/// The code at a program's or a loader's entry point is shorter than this.
pub(crate) const MAX_ENTRY_CODE: u64 = 128;
/// How far back a function's start is looked for, and how many places are tried.
const MAX_LOOK_BACK: u64 = 4096;
const MAX_STARTS: usize = 64;
const MAX_GUESSES: usize = 6;

/// One executable segment.
struct Code {
    pages: Pages,
    segment: Section,
}

impl Code {
    fn around(elf: &Elf, address: u64) -> Option<Self> {
        elf.layout.code_at(address).map(|segment| Self { pages: elf.pages(segment), segment })
    }
}

/// What a return address leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Landing {
    AfterDirectCall,
    AfterIndirectCall,
    /// The `rt_sigreturn` that ends a signal's handler.
    SignalReturn,
    /// No call pushed it.
    Elsewhere,
}

impl Landing {
    pub fn follows_call(self) -> bool {
        matches!(self, Self::AfterDirectCall | Self::AfterIndirectCall)
    }
}

#[derive(Default)]
pub(crate) struct Reading {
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

/// Of the frame whose next instruction is at `address`.
pub(crate) fn read(elf: &Elf, address: u64) -> Reading {
    let mut reading = Reading::default();
    let Some(code) = Code::around(elf, address.wrapping_sub(1)).or_else(|| Code::around(elf, address)) else {
        return reading;
    };
    let mut flow = Flow::new(&code);
    let (clean, doubtful) = flow.until_returns(address, landing(elf, address).follows_call());
    reading.add(clean);
    reading.sure = reading.guesses.len();
    if reading.sure > 0 {
        return reading;
    }

    let (starts, starts_a_thread) = arch::look_back(&code, address);
    let arrivals: Vec<Machine> = starts.into_iter().filter_map(|start| flow.between(start, address)).collect();
    // Any block in the middle of a function looks like the start of one with no frame.
    let (frameless, framed): (Vec<_>, Vec<_>) = arrivals.iter().partition(|machine| machine.has_no_frame());
    reading.add(framed.into_iter().filter_map(Machine::rule_since_start).take(2));
    reading.add(doubtful);
    reading.add(frameless.into_iter().filter_map(Machine::rule_since_start));
    Reading { starts_a_thread, ..reading }
}
