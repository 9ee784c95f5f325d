//! A thread's user-mode state at one instant: the unwinder's only input.

use crate::{ProcessAddress, Registers};
use std::{borrow::Cow, fmt, ops::Range};

/// The used part of one stack.
#[derive(Clone, Default)]
pub struct StackCopy<'a> {
    /// The address of the first byte.
    pub base: ProcessAddress,
    pub bytes: Cow<'a, [u8]>,
    /// Bit `n` says that page `n` of `bytes` was unreadable, and holds leftovers.
    pub holes: u64,
}

impl StackCopy<'_> {
    pub const PAGE: usize = 4096;
    /// As many as `holes` has bits.
    pub const MAX_PAGES: usize = 64;

    #[inline]
    fn read(&self, address: u64, length: usize) -> Option<&[u8]> {
        let start = usize::try_from(address.checked_sub(self.base.0)?).ok()?;
        let bytes = self.bytes.get(start..start.checked_add(length)?)?;
        let is_hole = |at: usize| self.holes.checked_shr((at / Self::PAGE) as u32).is_some_and(|bits| bits & 1 == 1);
        (!is_hole(start) && !is_hole(start + length.saturating_sub(1))).then_some(bytes)
    }
}

/// What Go's runtime keeps of the goroutine that a thread runs.
#[derive(Clone, Default)]
pub struct Goroutine {
    /// Empty if the thread has none at present.
    pub stack: Range<u64>,
    /// Where it last stopped, to run something on the thread's own stack.
    pub stack_pointer: u64,
    pub program_counter: u64,
    /// On arm64, the link register there.
    pub link: u64,
    /// Where the thread's own stack goes on.
    pub system_stack_pointer: u64,
}

/// What was read of a runtime's frames at the instant of a snapshot. Each runtime has its own form for the words.
#[derive(Clone, Default)]
pub struct Notes<'a> {
    /// The fingerprint of the recipe that was followed.
    pub recipe: u64,
    /// There are further frames, outward of these.
    pub is_cut: bool,
    pub words: Cow<'a, [u64]>,
}

/// Registers, and copies of the stacks that the thread's frames lie on.
#[derive(Clone, Default)]
pub struct UserStack<'a> {
    pub registers: Registers,
    /// The thread runs i386 code. Its registers have their x86-64 numbers, and its words have four bytes.
    pub is_32_bit: bool,
    /// A signal's own stack, or a call between Go and C, makes two.
    pub copies: Vec<StackCopy<'a>>,
    /// The chain of frame pointers from the register's, which may reach past the copies. See [`link`](Self::link).
    pub links: Cow<'a, [[u64; 2]]>,
    /// The stack pointer that the thread was born with, if that was seen.
    pub top: Option<ProcessAddress>,
    pub goroutine: Option<Goroutine>,
    /// The base of its thread-local storage, or 0 if unknown.
    pub tls: u64,
    pub notes: Option<Notes<'a>>,
}

impl UserStack<'_> {
    pub fn to_owned(&self) -> UserStack<'static> {
        let copy = |copy: &StackCopy<'_>| StackCopy { bytes: copy.bytes.to_vec().into(), ..*copy };
        let notes = self.notes.as_ref().map(|notes| Notes { words: notes.words.to_vec().into(), ..*notes });
        let (copies, links) = (self.copies.iter().map(copy).collect(), self.links.to_vec().into());
        UserStack { copies, links, notes, goroutine: self.goroutine.clone(), ..*self }
    }

    /// The same stack, without a copy of its bytes.
    pub fn borrowed(&self) -> UserStack<'_> {
        let copies = self.copies.iter().map(|copy| StackCopy { bytes: copy.bytes[..].into(), ..*copy }).collect();
        let notes = self.notes.as_ref().map(|notes| Notes { words: notes.words[..].into(), ..*notes });
        UserStack { copies, links: self.links[..].into(), notes, goroutine: self.goroutine.clone(), ..*self }
    }

    #[inline]
    pub fn word(&self, address: u64) -> Option<u64> {
        Some(u64::from_le_bytes(*self.read(address, 8)?.first_chunk()?))
    }

    /// The `length` bytes at `address`, if all of them were copied. `length` is at most a page.
    #[inline]
    pub fn read(&self, address: u64, length: usize) -> Option<&[u8]> {
        self.copies.iter().find_map(|copy| copy.read(address, length))
    }

    /// The two words that a frame pointer points to: the caller's frame pointer and the return address.
    pub fn link(&self, frame: u64) -> Option<[u64; 2]> {
        if let Some(([next, return_address], _)) = self.read(frame, 16).map(<[u8]>::as_chunks) {
            return Some([*next, *return_address].map(u64::from_le_bytes));
        }
        let frames =
            [self.registers.0[Registers::FRAME_POINTER]].into_iter().chain(self.links.iter().map(|link| link[0]));
        frames.zip(&*self.links).find(|&(at, _)| at == frame).map(|(_, link)| *link)
    }
}

/// Stacks hold secrets, so no format prints their content.
impl fmt::Debug for UserStack<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "UserStack({} bytes)", self.copies.iter().map(|copy| copy.bytes.len()).sum::<usize>())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hole_is_unreadable_and_is_not_the_end() {
        let copy = StackCopy { base: ProcessAddress(0x1000), bytes: vec![7; 0x3000].into(), holes: 0b10 };
        let stack = UserStack { copies: vec![copy], ..Default::default() };
        let readable =
            [0xfff, 0x1000, 0x1ffc, 0x2000, 0x3000, 0x3ff8, 0x3ff9, u64::MAX].map(|at| stack.read(at, 8).is_some());
        assert_eq!(readable, [false, true, false, false, true, true, false, false]);
    }
}
