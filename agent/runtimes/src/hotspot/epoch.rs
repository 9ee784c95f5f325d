//! Whether what lies at an address now also lay there at the time of a sample.
//!
//! HotSpot reuses the memory of unloaded classes and of discarded code. But what a thread is running can be freed only
//! by a collection of the old generation, or a sweep of the code, that begins later. So there are two proofs: the same
//! thing was read both before and after the sample, or none of the counters of those events has moved since before it.

use super::tables::Field;
use crate::Sample;
use sojourn_abi::now;
use sojourn_model::Registers;
use std::cell::OnceCell;

/// So much of a stack is compared, and no less.
const COMPARED: std::ops::RangeInclusive<usize> = 256..=16 << 10;

#[derive(Clone, Copy)]
pub struct Counter {
    pub address: u64,
    pub kind: &'static str,
    /// Its value before the first event.
    pub initial: u64,
    /// What was running can't be freed until it has grown by 2.
    pub takes_two_steps: bool,
}

/// A time during which some counters stood still, or moved too little to matter.
pub struct Epoch {
    /// Each with its value, and when that was first seen.
    counters: Vec<(Counter, Option<u64>, u64)>,
    /// It began no later, which also tells it from any other.
    pub since: u64,
    /// It still lasted then.
    until: u64,
}

impl Epoch {
    pub fn new(counters: impl IntoIterator<Item = Counter>) -> Self {
        Self { counters: counters.into_iter().map(|it| (it, Some(it.initial), 0)).collect(), since: 0, until: 0 }
    }

    fn observe(&mut self, sample: &Sample<'_>) {
        self.until = now();
        for (counter, known, seen_at) in &mut self.counters {
            let value = Field::new(0, counter.kind).read(sample.memory, counter.address);
            if value.is_none() || value != *known {
                let is_one_step = known.is_some_and(|known| value == Some(known.wrapping_add(1)));
                let time = now();
                self.since = self.since.max(if counter.takes_two_steps && is_one_step { *seen_at } else { time });
                (*known, *seen_at) = (value, time);
            }
        }
    }

    /// The epoch that lasted at some time after the sample.
    pub fn after(&mut self, sample: &Sample<'_>) -> u64 {
        if self.until < sample.time {
            self.observe(sample);
        }
        self.since
    }

    /// Call it after reading something that the sample's thread was running. Gives since when that is proved to be what
    /// any thread ran at its address.
    pub fn vouch(&mut self, moment: &Moment<'_>) -> Option<u64> {
        self.observe(moment.sample);
        let time = moment.sample.time;
        (self.since <= time || moment.thread_stands_still()).then_some(self.since.min(time))
    }
}

/// A sample that is being walked.
pub struct Moment<'a> {
    pub sample: &'a Sample<'a>,
    stands_still: OnceCell<bool>,
}

impl<'a> Moment<'a> {
    /// `may_sleep` is false for a thread that ran Java code, which can change its registers alone.
    pub fn new(sample: &'a Sample<'a>, may_sleep: bool) -> Self {
        Self { sample, stands_still: if may_sleep { OnceCell::new() } else { false.into() } }
    }

    pub fn may_sleep(&self) -> bool {
        self.stands_still.get() != Some(&false)
    }

    /// Frames that are still on their stack can't have been freed.
    pub fn thread_stands_still(&self) -> bool {
        let Sample { stack, memory, .. } = self.sample;
        let compare = || {
            let sp = stack.registers.0[Registers::STACK_POINTER];
            let then = stack.copies.iter().find_map(|copy| copy.bytes.get(sp.checked_sub(copy.base.0)? as usize..))?;
            let used = stack.top.map_or(usize::MAX, |top| top.0.saturating_sub(sp) as usize);
            let length = then.len().min(used).min(*COMPARED.end());
            Some(COMPARED.contains(&length) && memory.bytes(sp, length)? == then[..length])
        };
        *self.stands_still.get_or_init(|| compare() == Some(true))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use sojourn_model::{ProcessAddress, StackCopy, UserStack};
    use sojourn_process::Memory;
    use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

    #[test]
    fn after_a_collection_only_later_samples_and_sleepers_are_vouched_for() {
        let (count, frames) = (AtomicU64::new(0), [const { AtomicU64::new(0) }; 64]);
        let mut epoch =
            Epoch::new([Counter { address: count.as_ptr() as u64, kind: "long", initial: 0, takes_two_steps: true }]);
        let copy = StackCopy { base: ProcessAddress(frames.as_ptr() as u64), bytes: vec![0; 512].into(), holes: 0 };
        let mut stack = UserStack::default();
        stack.registers.0[Registers::STACK_POINTER] = copy.base.0;
        stack.copies.push(copy);
        let memory = &Memory::of(std::process::id());
        let mut vouches = |time, may_sleep| {
            let sample = Sample {
                stack: &stack,
                memory,
                locate: &|_| None,
                is_main_thread: true,
                time,
                now: now(),
                fell_short: false.into(),
            };
            epoch.vouch(&Moment::new(&sample, may_sleep)).is_some_and(|since| since <= time)
        };
        let before = now();
        count.store(1, SeqCst);
        assert!(vouches(before, false));
        count.store(2, SeqCst);
        assert_eq!([vouches(before, false), vouches(before, true), vouches(now(), false)], [false, true, true]);
        frames[40].store(1, SeqCst);
        assert!(!vouches(before, true));
    }
}
