//! What the programs note of a runtime's frames at each snapshot, and how they are told to.

use bytemuck::{Pod, Zeroable};

shared! {
    const NOTE_PAGES: usize = 4;
    const NOTE_WORDS: usize = NOTE_PAGES * super::STACK_PAGE / 8 - 2;
    const RECIPE_WORDS: usize = 30;
    /// For the fingerprints in notes.
    const PRINT_MIXER: u64 = 0x9e37_79b9_7f4a_7c15;
    const RUNTIME_CPYTHON: u64 = 1;
    const RUNTIME_V8: u64 = 2;
    const RUNTIME_PHP: u64 = 3;
    const RUNTIME_RUBY: u64 = 4;
    const RUNTIME_HOTSPOT: u64 = 5;

    ---

    /// Where the runtime of one process keeps things. `body` holds a struct that only the reader of `runtime` knows.
    struct Recipe {
        /// Of `runtime` and `body`. A forked process has its parent's, so its notes hold before the agent has seen it.
        fingerprint: u64,
        runtime: u64,
        /// The programs set these: it is a copy of the parent's, or the process has run `exec` since it was made.
        is_inherited: u32,
        is_outdated: u32,
        body: [u64; RECIPE_WORDS],
    }

    /// Reserved memory isn't zeroed, so only the first `count` words hold anything.
    struct Notes {
        recipe: u64,
        count: u32,
        is_cut: u32,
        words: [u64; NOTE_WORDS],
    }
}

impl Recipe {
    pub fn new<T: Pod>(runtime: u64, body: T) -> Self {
        const { assert!(size_of::<T>() <= 8 * RECIPE_WORDS) };
        let mut recipe = Self { runtime, ..Self::zeroed() };
        bytemuck::bytes_of_mut(&mut recipe.body)[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&body));
        Self { fingerprint: recipe.body.into_iter().fold(mix(0, runtime), mix), ..recipe }
    }
}

/// Adds a word to a fingerprint, as `mix_print` of `bpf/notes.h` does.
pub fn mix(print: u64, word: u64) -> u64 {
    let print = (print ^ word).wrapping_mul(PRINT_MIXER);
    print ^ print >> 32
}
