//! A window's stacks. Each frame and each stack is kept once, and the sums refer to them by index.

use super::keys::{Owner, SlowEvent, SpanLink, StackId};
use super::{links::Links, wait_log::WaitLog};
use crate::unwind::{FrameKey, RawFrame};
use foldhash::{HashMap, fast::RandomState};
use indexmap::{IndexMap, map::Entry};
use sojourn_binary::Binary;
use sojourn_model::{Frame, Value, fingerprint};
use std::sync::{Arc, Weak};

/// Past any of these bounds, a new stack's time goes to `[lost]`.
const MAX_SUMS: usize = 1 << 16;
const MAX_FRAMES: usize = 1 << 18;
const MAX_STACK_ENTRIES: usize = 2 << 20;

/// Every window has these, in this order.
const MARKERS: [&str; 4] = [Frame::LOST, Frame::UNSAMPLED, Frame::UNOBSERVED, Frame::TRUNCATED];

impl StackId {
    pub const LOST: Self = Self(0);
    pub const UNSAMPLED: Self = Self(1);
    pub const UNOBSERVED: Self = Self(2);
    pub const TRUNCATED: Self = Self(3);
    pub const EMPTY: Self = Self(4);
}

pub struct Stacks {
    /// A frame keeps its binary open until it is named. It is `None` if that was done early.
    pub frames: IndexMap<FrameKey, Option<RawFrame>, RandomState>,
    /// Indices into `frames`, leaf first.
    stacks: Vec<Box<[u32]>>,
    /// By the fingerprint of the stack's frames, so that a known one takes one lookup.
    ids: HashMap<u64, StackId>,
    pub sums: HashMap<(Owner, StackId), Value>,
    /// Wakeups of the sites for which no waker's stack was taken. They are added as the window closes.
    pub without_waker: Vec<((Owner, StackId), Value)>,
    pub slow: Vec<SlowEvent>,
    pub links: Links,
    pub log: WaitLog,
    /// The lengths of calls that went on after they had entered the tail, by their thread and `Slow::open_since`.
    pub longer_calls: HashMap<(u32, u64), u64>,
    /// The indices of the frames that hold each binary, by its address.
    holders: HashMap<usize, (Weak<Binary>, Vec<usize>)>,
    /// Binaries that have come into the window and that debuginfod hasn't been told of.
    pub arrivals: Vec<Weak<Binary>>,
    entries: usize,
}

impl Default for Stacks {
    fn default() -> Self {
        let (frames, stacks, ids, sums, without_waker, slow, links, log) = Default::default();
        let (longer_calls, holders, arrivals, entries) = Default::default();
        let mut this = Self {
            frames,
            stacks,
            ids,
            sums,
            without_waker,
            slow,
            links,
            log,
            longer_calls,
            holders,
            arrivals,
            entries,
        };
        MARKERS.into_iter().for_each(|name| _ = this.intern(&[RawFrame::Marker(name)]));
        this.intern(&[]);
        this
    }
}

impl Stacks {
    /// `None` if the window has no room for it.
    pub fn intern(&mut self, frames: &[RawFrame]) -> Option<StackId> {
        let key = fingerprint(&frames);
        if let Some(&known) = self.ids.get(&key) {
            return Some(known);
        }
        if self.sums.len() >= MAX_SUMS || self.frames.len() >= MAX_FRAMES || self.entries >= MAX_STACK_ENTRIES {
            return None;
        }
        let (id, stack) = (StackId(self.stacks.len() as u32), frames.iter().map(|it| self.intern_frame(it)).collect());
        self.stacks.push(stack);
        self.ids.insert(key, id);
        self.entries += frames.len();
        Some(id)
    }

    fn intern_frame(&mut self, frame: &RawFrame) -> u32 {
        let entry = self.frames.entry(frame.key());
        let index = entry.index();
        if let Entry::Vacant(entry) = entry {
            if let Some(binary) = frame.binary() {
                let arrive = || {
                    self.arrivals.push(Arc::downgrade(binary));
                    (Arc::downgrade(binary), Vec::new())
                };
                self.holders.entry(Arc::as_ptr(binary).addr()).or_insert_with(arrive).1.push(index);
            }
            entry.insert(Some(frame.clone()));
        }
        index as u32
    }

    /// Indices into `frames`, leaf first.
    pub fn get(&self, id: StackId) -> &[u32] {
        &self.stacks[id.0 as usize]
    }

    /// Returns false if the window has no room for the sum. One of `[lost]` always fits, so that no time is lost.
    #[must_use]
    pub fn add(&mut self, owner: Owner, stack: StackId, span: Option<SpanLink>, value: Value) -> bool {
        let key = (owner, stack);
        if self.sums.len() >= MAX_SUMS && stack != StackId::LOST && !self.sums.contains_key(&key) {
            return false;
        }
        if let Some(span) = span {
            self.links.add(key.clone(), self.get(stack).len(), span, value);
        }
        *self.sums.entry(key).or_default() += value;
        true
    }

    pub fn all_sums(&self) -> impl Iterator<Item = (&(Owner, StackId), &Value)> {
        self.sums.iter().chain(self.without_waker.iter().map(|(key, value)| (key, value)))
    }

    /// Gives up the frames that alone keep a file open, and with it a mount.
    pub fn take_orphans(&mut self) -> Vec<RawFrame> {
        let orphans = self.holders.extract_if(|_, (binary, indices)| binary.strong_count() == indices.len());
        orphans.flat_map(|(_, (_, indices))| indices).filter_map(|index| self.frames[index].take()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::aggregate::{StackKind, Threads};

    #[test]
    fn a_full_window_still_adds_to_known_stacks_and_to_lost() {
        let mut stacks = Stacks::default();
        let mut add = |frame| {
            let owner = Owner { threads: Threads::NOBODY, kind: StackKind::Cpu };
            stacks.intern(&[frame]).is_some_and(|stack| stacks.add(owner, stack, None, Value::default()))
        };
        assert!((0..MAX_SUMS as u64).all(|address| add(RawFrame::Kernel(address))));
        assert!(!add(RawFrame::Kernel(u64::MAX)));
        assert!(add(RawFrame::Kernel(0)) && add(RawFrame::Marker(Frame::LOST)));
    }
}
