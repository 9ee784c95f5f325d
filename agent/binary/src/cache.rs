//! What was learned of each binary, within a budget of bytes.

use crate::BinaryId;
use foldhash::HashMap;
use std::time::{Duration, Instant};

/// Otherwise a host that keeps building programs would fill the budget with those that are gone.
const IDLE_LIFE: Duration = Duration::from_secs(180);
/// Between two calls of [`Weigh::age`].
const GENERATION: Duration = Duration::from_secs(240);

pub trait Weigh: Default {
    /// About how many bytes it holds.
    fn weight(&self) -> usize;

    /// Drops the parts that weren't used since the last call. Otherwise a program that runs for days would fill the budget.
    fn age(&mut self) {}
}

struct Entry<T> {
    value: T,
    /// The cache's clock at its last use.
    used: u64,
    /// The first trim after that.
    idle_since: Instant,
    aged: Instant,
}

pub struct PerBinary<T> {
    entries: HashMap<BinaryId, Entry<T>>,
    clock: u64,
    budget: usize,
    /// The clock at the last trim.
    trimmed: u64,
}

impl<T: Weigh> PerBinary<T> {
    pub fn new(budget: usize) -> Self {
        Self { entries: HashMap::default(), clock: 0, budget, trimmed: 0 }
    }

    pub fn entry(&mut self, binary: BinaryId) -> &mut T {
        self.clock += 1;
        let new = || Entry { value: T::default(), used: 0, idle_since: Instant::now(), aged: Instant::now() };
        let entry = self.entries.entry(binary).or_insert_with(new);
        entry.used = self.clock;
        &mut entry.value
    }

    pub fn weight(&self) -> usize {
        self.entries.values().map(|entry| entry.value.weight()).sum()
    }

    /// Drops the binaries that have been idle for minutes, and then those used longest ago until the rest fits the budget.
    pub fn trim(&mut self) {
        self.trim_at(Instant::now());
    }

    fn trim_at(&mut self, now: Instant) {
        let trimmed = std::mem::replace(&mut self.trimmed, self.clock);
        self.entries.values_mut().filter(|entry| entry.used > trimmed).for_each(|entry| entry.idle_since = now);
        self.entries.retain(|_, entry| now - entry.idle_since < IDLE_LIFE);
        for entry in self.entries.values_mut().filter(|entry| now - entry.aged >= GENERATION) {
            entry.aged = now;
            entry.value.age();
        }
        self.entries.shrink_to(4 * self.entries.len());
        let weight = |entry: &Entry<T>| size_of::<Entry<T>>() + entry.value.weight();
        if self.entries.values().map(weight).sum::<usize>() <= self.budget {
            return;
        }
        let mut uses: Vec<_> = self.entries.iter().map(|(&id, entry)| (entry.used, id, weight(entry))).collect();
        uses.sort_unstable_by_key(|&(used, ..)| std::cmp::Reverse(used));
        let mut kept = 0;
        for (_, id, weight) in uses {
            if kept + weight > self.budget {
                self.entries.remove(&id);
            } else {
                kept += weight;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Weigh for usize {
        fn weight(&self) -> usize {
            *self
        }
    }

    #[test]
    fn the_least_recently_used_binary_goes_first() {
        let mut cache = PerBinary::<usize>::new(2 * (100 + size_of::<Entry<usize>>()));
        for id in [1, 2, 3, 1] {
            *cache.entry(BinaryId(id)) = 100;
        }
        cache.trim();
        assert_eq!([1, 2, 3].map(|id| *cache.entry(BinaryId(id))), [100, 0, 100]);
    }

    #[test]
    fn one_that_stays_idle_goes_though_there_is_room() {
        let mut cache = PerBinary::<usize>::new(1000);
        for (ids, sweep) in [(&[1, 2][..], 1), (&[2], 2)] {
            ids.iter().for_each(|&id| *cache.entry(BinaryId(id)) = 100);
            cache.trim_at(Instant::now() + sweep * IDLE_LIFE);
        }
        assert_eq!([1, 2].map(|id| *cache.entry(BinaryId(id))), [0, 100]);
    }
}
