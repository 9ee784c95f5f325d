//! Finds where compiled code returns to its interpreter, in a copied stack.

use crate::Sample;
use foldhash::HashMap;
use sojourn_machine::{CALL_BYTES, ends_with_call};
use sojourn_model::Registers;
use std::ops::Range;

/// An interpreter has few places that enter compiled code.
const MAX_KNOWN: usize = 512;

pub struct ReturnAddresses {
    /// The interpreter's machine code.
    code: Range<u64>,
    follows_call: HashMap<u64, bool>,
}

impl ReturnAddresses {
    pub fn within(code: &Range<u64>, bias: u64) -> Self {
        Self { code: code.start.wrapping_add(bias)..code.end.wrapping_add(bias), follows_call: HashMap::default() }
    }

    fn is_one(&mut self, sample: &Sample<'_>, address: u64) -> bool {
        if !self.code.contains(&address) {
            return false;
        }
        if let Some(&known) = self.follows_call.get(&address) {
            return known;
        }
        let follows = sample.memory.read(address.wrapping_sub(CALL_BYTES as u64)).map(ends_with_call);
        self.follows_call.extend(follows.filter(|_| self.follows_call.len() < MAX_KNOWN).map(|it| (address, it)));
        // Once the process has ended, an address in its code is all that can be checked.
        follows != Some(false)
    }

    /// The first among so many words from `start`: its slot, and the address.
    pub fn first(&mut self, sample: &Sample<'_>, start: u64, words: u64) -> Option<(u64, u64)> {
        let slots = (0..words).map(|word| start.wrapping_add(8 * word));
        let mut words = slots.map_while(|slot| Some((slot, Registers::return_address(sample.stack.word(slot)?))));
        words.find(|&(_, word)| self.is_one(sample, word))
    }
}
