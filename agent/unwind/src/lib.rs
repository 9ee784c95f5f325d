//! Walks a copied stack. It needs no privilege and touches no process.
//!
//! An [`Unwinder`] reads a function's rules from its file when a stack first passes through it: from Go's function
//! table, `.eh_frame` or `.debug_frame`. Where there are none, it reads the function's machine code.

mod budget;
mod cfi;
mod chain;
mod code;
mod go;
mod guest;
mod step;
mod tables;
mod walk;

pub use chain::walk_chain;
pub use guest::{Cursor, Found, Guest, Run, Spot};

use budget::Budget;
use sojourn_binary::{Binary, PerBinary, Place};
use sojourn_model::{FileOffset, ProcessAddress, SharedFrame, StackEnd, UserStack};
use std::{ops::Range, sync::Arc, time::Instant};
use tables::Tables;

/// A deeper stack is cut.
pub const MAX_FRAMES: usize = 2048;

const CACHE_BYTES: usize = 8 << 20;

/// A frame without its name.
#[derive(Clone)]
pub struct Call {
    /// The instruction that ran, or the last byte of the call.
    pub place: Place,
    /// Where the function begins, if the unwind tables tell.
    pub function: Option<FileOffset>,
}

pub struct Unwound {
    /// Leaf first.
    pub calls: Vec<Call>,
    /// One for each call.
    pub spots: Vec<Spot>,
    /// The calls that a runtime has named, by their place.
    pub named: Vec<(usize, SharedFrame)>,
    pub end: StackEnd,
    /// The last address that the walk wanted and the copy lacked.
    pub missing: Option<ProcessAddress>,
}

pub struct Unwinder {
    tables: PerBinary<Tables>,
    budget: Budget,
}

impl Default for Unwinder {
    fn default() -> Self {
        Self { tables: PerBinary::new(CACHE_BYTES), budget: Budget::default() }
    }
}

impl Unwinder {
    /// Drops all the rules that it has read.
    pub fn forget(&mut self) {
        self.tables = PerBinary::new(CACHE_BYTES);
    }

    /// About how many bytes those hold.
    pub fn weight(&self) -> usize {
        self.tables.weight()
    }

    /// The addresses of the function that holds this one, if the tables tell.
    pub fn function(&mut self, binary: &Arc<Binary>, address: u64) -> Option<Range<u64>> {
        Some(self.tables.entry(binary.id).guide(binary, address, &mut self.budget)?.function.clone())
    }

    /// `locate` knows the process's code.
    pub fn walk(&mut self, stack: &UserStack<'_>, locate: impl Fn(ProcessAddress) -> Option<Place>) -> Unwound {
        self.walk_with(stack, locate, &mut |_, _| None)
    }

    /// The same for a process that has a runtime.
    pub fn walk_with(
        &mut self,
        stack: &UserStack<'_>,
        locate: impl Fn(ProcessAddress) -> Option<Place>,
        guest: Guest<'_>,
    ) -> Unwound {
        if self.budget.misses > 64 {
            self.tables.trim();
            self.budget.misses = 0;
        }
        self.budget.start_walk(Instant::now());
        walk::walk(self, stack, &locate, guest)
    }
}
