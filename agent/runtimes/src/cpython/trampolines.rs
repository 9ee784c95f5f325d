//! With `-X perf`, CPython calls each function through a few instructions of its own, so that perf can name it. We have
//! the function's own frame, so the walk passes over these.

use crate::{Cache, Cursor, Run, Sample};
use sojourn_machine::{Exit, cpython};

const CACHE_BYTES: usize = 256 << 10;

/// By return address. CPython never frees a trampoline.
pub struct Trampolines(Cache<u64, Option<Exit>>);

impl Default for Trampolines {
    fn default() -> Self {
        Self(Cache::new(CACHE_BYTES))
    }
}

fn exit_of(sample: &Sample<'_>, pc: u64) -> Option<Exit> {
    cpython::trampoline_exit(&sample.memory.read(pc.checked_sub(cpython::BYTES_BEFORE as u64)?)?)
}

impl Trampolines {
    pub fn unwind(&mut self, sample: &Sample<'_>, from: Cursor) -> Option<Run> {
        if from.was_interrupted {
            return None;
        }
        let exit =
            self.0.get(&from.pc).copied().unwrap_or_else(|| *self.0.insert(from.pc, exit_of(sample, from.pc), 0));
        Some(Run { frames: Vec::new(), caller: from.follow(exit?, sample.stack) })
    }

    pub fn weight(&self) -> usize {
        self.0.weight()
    }

    pub fn age(&mut self) {
        self.0.age();
    }
}
