//! What the programs note of a runtime's frames at each snapshot, and how they are told to.

use super::{cpython::Python, v8::V8};

shared! {
    const NOTE_PAGES: usize = 4;
    const NOTE_WORDS: usize = NOTE_PAGES * super::STACK_PAGE / 8 - 2;
    const RUNTIME_CPYTHON: u64 = 1;
    const RUNTIME_V8: u64 = 2;

    ---

    /// Where the runtime of one process keeps things. Only the part that `runtime` names counts.
    struct Recipe {
        serial: u64,
        runtime: u64,
        python: Python,
        v8: V8,
    }

    /// Reserved memory isn't zeroed, so only the first `count` words hold anything.
    struct Notes {
        recipe: u64,
        count: u32,
        is_cut: u32,
        words: [u64; NOTE_WORDS],
    }
}
