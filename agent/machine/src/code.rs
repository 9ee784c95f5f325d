//! A stretch of machine code that is read as it is needed, and the search of the paths through it.

use crate::{Flow, Instruction};
use foldhash::{HashMap, HashSet};
use std::{cell::RefCell, collections::VecDeque, ops::Range};

const PIECE: u64 = 1024;
const MAX_INSTRUCTION_BYTES: u64 = 15;

/// Gives up to so many bytes from an address.
pub trait Read: Fn(u64, usize) -> Option<Vec<u8>> {}

impl<R: Fn(u64, usize) -> Option<Vec<u8>>> Read for R {}

pub struct Code<R> {
    pub range: Range<u64>,
    read: R,
    /// By their first address.
    pieces: RefCell<HashMap<u64, Vec<u8>>>,
    max_pieces: usize,
    pub(crate) is_32_bit: bool,
}

/// Which path a search takes next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Order {
    DepthFirst,
    /// The same, but paths with fewer calls go first.
    FewestCalls,
    Shortest,
}

/// What a search does after it has visited an instruction.
pub(crate) enum Then<T> {
    GoOn,
    EndPath,
    Stop(T),
}

impl<R: Read> Code<R> {
    /// It reads at most about `max_kib`.
    pub fn new(range: Range<u64>, max_kib: usize, read: R) -> Self {
        Self { range, read, pieces: RefCell::default(), max_pieces: max_kib, is_32_bit: false }
    }

    /// The same bytes as 32-bit x86 code.
    pub fn of_i386(self) -> Self {
        Self { is_32_bit: true, ..self }
    }

    /// `take` gets the bytes from `address` on: those of any one instruction, unless the code ends before.
    pub(crate) fn with_bytes<T>(&self, address: u64, take: impl FnOnce(&[u8]) -> Option<T>) -> Option<T> {
        let aligned = self.range.contains(&address).then_some(address - address % PIECE)?;
        let (start, mut pieces) = (aligned.max(self.range.start), self.pieces.borrow_mut());
        if pieces.len() < self.max_pieces {
            let end = aligned.saturating_add(PIECE + MAX_INSTRUCTION_BYTES).min(self.range.end);
            pieces.entry(start).or_insert_with(|| (self.read)(start, (end - start) as usize).unwrap_or_default());
        }
        take(pieces.get(&start)?.get((address - start) as usize..)?)
    }

    pub fn decode(&self, address: u64) -> Option<Instruction> {
        let decode = if self.is_32_bit { Instruction::decode_i386 } else { Instruction::decode };
        self.with_bytes(address, |bytes| decode(bytes, address))
    }

    /// From `address` on, up to the first that is invalid.
    pub fn in_a_row(&self, address: u64) -> impl Iterator<Item = Instruction> {
        std::iter::successors(self.decode(address), |last| self.decode(last.next()))
    }

    /// Visits each address that a path from `start` reaches once, and at most `limit` of them. Each path has a state of
    /// its own, on which `visit` runs the instruction. A path goes on after a call.
    pub(crate) fn search<S: Clone, T>(
        &self,
        start: u64,
        state: S,
        order: Order,
        limit: usize,
        mut visit: impl FnMut(u64, Option<&Instruction>, &mut S) -> Then<T>,
    ) -> Option<T> {
        // A state can be large, and is moved at each instruction.
        let (mut paths, mut seen) = (VecDeque::from([(start, Box::new(state))]), HashSet::default());
        while seen.len() < limit {
            let (address, mut state) = paths.pop_front()?;
            if !seen.insert(address) {
                continue;
            }
            let decoded = self.decode(address);
            let instruction = match (visit(address, decoded.as_ref(), &mut state), decoded) {
                (Then::Stop(found), _) => return Some(found),
                (Then::GoOn, Some(instruction)) => instruction,
                _ => continue,
            };
            let flow = instruction.flow();
            let target =
                if let Flow::Jump(target) | Flow::Branch(target) = flow { Some((target, state.clone())) } else { None };
            let next = (!flow.ends_a_path()).then_some((instruction.next(), state));
            if order == Order::Shortest || (order == Order::FewestCalls && matches!(flow, Flow::Call(_))) {
                paths.extend(next.into_iter().chain(target));
            } else {
                target.into_iter().chain(next).for_each(|path| paths.push_front(path));
            }
        }
        None
    }
}

/// All of `bytes`, from address 0.
#[cfg(test)]
pub(crate) fn of(bytes: &[u8]) -> Code<impl Read> {
    Code::new(0..bytes.len() as u64, 8, |at, length| bytes.get(at as usize..)?.get(..length).map(Vec::from))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn any_code_is_read_only_within_its_bounds(bytes in prop::collection::vec(any::<u8>(), 1..6000), base: u64, from: u8) {
            let (reads, base) = (RefCell::new(Vec::new()), base.min(u64::MAX - 6000));
            let code = Code::new(base..base + bytes.len() as u64, 3, |at, length| {
                reads.borrow_mut().push((at - base) as usize + length);
                bytes.get((at - base) as usize..)?.get(..length).map(Vec::from)
            });
            let from = base + u64::from(from);
            crate::hotspot::exit(&code, from, true);
            crate::hotspot::nearest_safepoint(&code, from, |_| None::<()>);
            crate::hotspot::is_in_vector_search(&code, from);
            crate::hotspot::guards(&code, base..u64::MAX, from, Some);
            crate::hotspot::exit_by_frame(&code, from, u64::MAX, 32);
            crate::v8::without_frame(&code, from);
            crate::frames::read(&code, from, false);
            crate::functions::end_of(&code, from);
            crate::frames::read(&code.of_i386(), from, false);
            prop_assert!(reads.borrow().len() <= 3 && reads.borrow().iter().all(|&end| end <= bytes.len()));
        }
    }
}
