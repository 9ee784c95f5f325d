//! Reads Ruby's strings and arrays.

use sojourn_abi::ruby::{RUBY_FL_USER1, RUBY_T_ARRAY, RUBY_T_MASK, RUBY_T_STRING};
use sojourn_model::text;
use sojourn_process::Memory;
use std::sync::Arc;

#[derive(Clone, Copy)]
pub struct Objects<'a> {
    pub memory: &'a Memory,
    /// In 3.1, a string that holds its bytes itself has its length among its flags.
    pub has_length_in_flags: bool,
}

impl Objects<'_> {
    pub fn word(self, object: u64, index: usize) -> Option<u64> {
        self.memory.pointer(object, 8 * index as u64)
    }

    /// The smallest object has so many words. What isn't aligned is an immediate value.
    fn head(self, object: u64, kind: u64) -> Option<[u64; 5]> {
        let head: [u64; 5] = self.memory.read(Some(object).filter(|it| *it != 0 && it.is_multiple_of(8))?)?;
        (head[0] & RUBY_T_MASK == kind).then_some(head)
    }

    /// Where a string's bytes begin, and how many they are.
    pub fn bytes_of(self, string: u64) -> Option<(u64, u64)> {
        let [flags, _, length, pointer, _] = self.head(string, RUBY_T_STRING)?;
        Some(match () {
            () if flags & RUBY_FL_USER1 != 0 => (pointer, length),
            () if self.has_length_in_flags => (string + 16, flags >> 14 & 0x1f),
            () => (string + 24, length),
        })
    }

    pub fn text(self, string: u64) -> Option<Arc<str>> {
        let (start, length) = self.bytes_of(string)?;
        Some(text::clean(&self.memory.bytes(start, length.min(text::MAX_NAME as u64 + 1) as usize)?, text::MAX_NAME))
    }

    pub fn element(self, array: u64, index: u64) -> Option<u64> {
        let [flags, _, length, _, pointer] = self.head(array, RUBY_T_ARRAY)?;
        let length_bits = if self.has_length_in_flags { 0x3 } else { 0x7f };
        let (start, length) =
            if flags & RUBY_FL_USER1 == 0 { (pointer, length) } else { (array + 16, flags >> 15 & length_bits) };
        self.memory.pointer(start, (index < length).then_some(index)?.checked_mul(8)?)
    }

    /// A source's path is a string, or an array of that and the real path.
    pub fn path(self, path: u64) -> u64 {
        self.element(path, 0).unwrap_or(path)
    }
}
