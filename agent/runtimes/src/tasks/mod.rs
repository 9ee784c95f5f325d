//! Measures where a process's tasks wait, at a cost that hardly grows with their number.
//!
//! A [`Census`] remembers where each task was last seen, and counts it there until it is seen elsewhere. Each pass looks
//! at the tasks that moved lately, and at the next part of all others. So a few busy ones among a hundred thousand that
//! are parked are sampled as often as if they were alone.

mod groups;
#[cfg(test)]
mod tests;

pub use groups::{TaskGroup, TaskState, TaskWait};

pub(crate) use groups::Waiting;

use groups::{GroupId, Groups};
use sojourn_process::Memory;
use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

/// The rest count as `[unsampled]`.
const MAX_TASKS: usize = 1 << 20;
/// A pass scans at least one block.
const BLOCK: usize = 256;
/// A scan of all tasks takes at least so many passes.
const LEAST_PASSES: usize = 5;
/// And so many, once no scan has found a change for this long.
const PASSES_WHILE_QUIET: usize = 150;
const QUIET: Duration = Duration::from_secs(10);
/// A task that wasn't looked at for this long counts as not read on time.
const OVERDUE: Duration = Duration::from_secs(30);
/// So many tasks are looked at in every pass. Half of that room is for those at a rare stack.
const MAX_WATCHED: usize = 512;
const RARE: u32 = 256;
/// Of the tasks that the first scan finds at one stack, so many are watched.
const RARE_AT_FIRST: u32 = 8;
/// A longer time between two passes, as when the agent was stopped, isn't made up for.
const LONGEST_STEP: Duration = Duration::from_secs(120);

/// What a task is doing, as far as that can change. It is never zero.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Print(u32);

impl Print {
    /// `task` tells it from the next one in its slot, and is `None` if the slot is free.
    pub fn new(task: Option<u64>, state: u64) -> Self {
        Self(task.map_or(0, |id| (id % 255 + 1) << 24) as u32 | (state as u32 & 0xff_ffff) | 1)
    }

    /// Whether both are of one task, as far as they can tell.
    pub fn is_of_same_task(self, other: Self) -> bool {
        self.0 >> 24 == other.0 >> 24
    }
}

pub(crate) struct Sighting {
    pub slot: usize,
    pub print: Print,
    /// `None` for one that runs or has ended.
    pub waiting: Option<Waiting>,
    /// How long it is known to have waited.
    pub waited: Duration,
}

pub(crate) struct Listing {
    /// How many slots there are now.
    pub length: usize,
    /// There are more tasks, which have no slot and weren't counted.
    pub is_cut: bool,
}

/// A runtime's tasks. Each keeps its slot while it lives.
pub(crate) trait TaskList: Send {
    /// `None` if the list can't be read.
    fn refresh(&mut self, memory: &Memory) -> Option<Listing>;

    /// Those of these slots that no longer have this print.
    fn look(&mut self, memory: &Memory, slots: &[(usize, Print)]) -> Vec<Sighting>;

    /// Drops its caches, at a window's end.
    fn forget(&mut self);

    /// About how many bytes it holds.
    fn weight(&self) -> usize;
}

#[derive(Clone, Copy)]
struct Slot {
    print: Print,
    group: GroupId,
    /// When its wait began, in seconds on the census's clock. It wraps, long after the wait counts as long.
    since: u16,
}

pub struct Census {
    list: Box<dyn TaskList>,
    slots: Vec<Slot>,
    /// When each block was last scanned.
    scanned: Vec<Duration>,
    next_block: usize,
    /// The slots that each pass looks at, with whether they have changed since their block's last scan.
    watched: BTreeMap<usize, bool>,
    groups: Groups,
    /// The sum of the passes' steps.
    clock: Duration,
    /// When a scan last found a change.
    last_change: Duration,
    long_seconds: u16,
    /// Whether every slot has been seen once.
    is_complete: bool,
    /// How many slots the last pass had no time to add.
    unseen: usize,
    /// Whether a listing was cut in this window.
    is_cut: bool,
}

impl Census {
    /// A wait that has lasted `long` is marked so.
    pub(crate) fn new(list: Box<dyn TaskList>, long: Duration) -> Self {
        let (slots, scanned, watched, groups, clock, last_change) = Default::default();
        let long_seconds = long.as_secs().clamp(1, (u16::MAX / 2).into()) as u16;
        Self {
            list,
            slots,
            scanned,
            next_block: 0,
            watched,
            groups,
            clock,
            last_change,
            long_seconds,
            is_complete: false,
            unseen: 0,
            is_cut: false,
        }
    }

    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    /// Whether tasks were missing from a list since the last call.
    pub fn take_cut(&mut self) -> bool {
        std::mem::take(&mut self.is_cut)
    }

    /// The share of the tasks that were last seen long ago, and may have moved since.
    pub fn overdue_share(&self) -> f64 {
        let overdue = self.scanned.iter().filter(|&&time| self.clock - time > OVERDUE).count();
        overdue as f64 / self.scanned.len().max(1) as f64
    }

    pub fn has_unseen(&self) -> bool {
        !self.is_complete || self.unseen > 0 && self.slots.len() < MAX_TASKS
    }

    /// Accounts for the `step` without a look: each task counts where it was last seen.
    pub fn coast(&mut self, step: Duration) {
        self.clock += step.min(LONGEST_STEP);
        self.groups.advance(step.min(LONGEST_STEP), self.unseen);
    }

    /// Accounts for the `step` since the last pass. It scans further blocks while `has_time`. Gives whether the tasks could
    /// be read.
    pub fn pass(&mut self, memory: &Memory, step: Duration, mut has_time: impl FnMut() -> bool) -> bool {
        let Some(Listing { length, is_cut }) = self.list.refresh(memory) else { return false };
        self.is_cut |= is_cut;
        let (step, known) = (step.min(LONGEST_STEP), self.slots.len());
        self.clock += step;
        self.look(memory, Vec::from_iter(self.watched.keys().copied()), step, step);

        let new =
            (known..length.min(MAX_TASKS)).step_by(BLOCK).map(|start| start..length.min(MAX_TASKS).min(start + BLOCK));
        for (nth, range) in new.enumerate() {
            if nth > 0 && (memory.is_nearly_spent() || !has_time()) {
                break;
            }
            self.add_slots(memory, range, step);
        }
        self.is_complete |= self.slots.len() >= length.min(MAX_TASKS);

        let passes = if self.clock - self.last_change < QUIET { LEAST_PASSES } else { PASSES_WHILE_QUIET };
        for nth in 0..known.div_ceil(BLOCK * passes) {
            if nth > 0 && (memory.is_nearly_spent() || !has_time()) {
                break;
            }
            self.next_block = (self.next_block + 1) % known.div_ceil(BLOCK);
            self.scan(memory, self.next_block * BLOCK..known.min((self.next_block + 1) * BLOCK), step);
        }
        self.unseen = length.saturating_sub(self.slots.len());
        self.groups.advance(step, self.unseen);
        true
    }

    fn add_slots(&mut self, memory: &Memory, range: Range<usize>, step: Duration) {
        self.slots.resize(range.end, Slot { print: Print::default(), group: GroupId::NONE, since: 0 });
        self.scanned.resize(range.end.div_ceil(BLOCK), self.clock);
        self.look(memory, range.collect(), step, step);
    }

    fn scan(&mut self, memory: &Memory, range: Range<usize>, step: Duration) {
        let age = self.clock - std::mem::replace(&mut self.scanned[range.start / BLOCK], self.clock);
        let others = range.clone().filter(|slot| !self.watched.contains_key(slot)).collect();
        self.watched.extract_if(range, |_, has_changed| !std::mem::take(has_changed)).for_each(drop);
        if self.look(memory, others, age, step) {
            self.last_change = self.clock;
        }
    }

    /// They were last seen `age` ago. Gives whether any has changed.
    fn look(&mut self, memory: &Memory, slots: Vec<usize>, age: Duration, step: Duration) -> bool {
        let known = Vec::from_iter(slots.iter().map(|&slot| (slot, self.slots[slot].print)));
        let sightings = self.list.look(memory, &known);
        let has_changed = !sightings.is_empty();
        sightings.into_iter().for_each(|sighting| self.note(sighting, age, step));
        let now = self.clock.as_secs() as u16;
        for slot in slots {
            let Slot { group, since, .. } = &mut self.slots[slot];
            if now.wrapping_sub(*since) >= self.long_seconds {
                *group = self.groups.lengthen(*group);
            }
        }
        has_changed
    }

    fn note(&mut self, Sighting { slot, print, waiting, waited }: Sighting, age: Duration, step: Duration) {
        let since = (self.clock.as_secs() as u16).wrapping_sub(waited.as_secs().min(self.long_seconds.into()) as u16);
        let group = self.groups.enter(waiting);
        let old = std::mem::replace(&mut self.slots[slot], Slot { print, group, since });
        self.groups.leave(old.group, !old.print.is_of_same_task(print));
        let alike = self.groups.count(group).unwrap_or(u32::MAX);
        let room = if alike <= RARE { MAX_WATCHED } else { MAX_WATCHED / 2 };
        if let Some(has_changed) = self.watched.get_mut(&slot) {
            *has_changed = true;
        } else if (self.is_complete || alike <= RARE_AT_FIRST) && self.watched.len() < room {
            // An unwatched task counts where it was seen until the next scan. This one won't, so it counts there since
            // the last scan. Else short waits of tasks that seldom run would get too little time.
            self.watched.insert(slot, true);
            self.groups.transfer(old.group, group, age.saturating_sub(step));
        }
    }

    /// The time since the last call, and where the tasks are now.
    pub fn take(&mut self) -> Vec<TaskGroup> {
        self.list.forget();
        self.groups.take()
    }

    /// About how many bytes it holds.
    pub fn weight(&self) -> usize {
        self.slots.capacity() * size_of::<Slot>() + self.groups.weight() + self.list.weight()
    }
}
