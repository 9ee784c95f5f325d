//! The totals of one workload. They are exact, unless the budget has a signal run in time slices.

use crate::{Estimate, Exemplar, Histogram, Labels, TimeRange, Wait, labels, probe::ProbeUsage};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, sync::Arc};

/// The calls of one system call.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SyscallUsage {
    pub ok: Histogram<3>,
    pub failed: Histogram<3>,
    /// Slow calls that the scheduler's hook timed, and didn't see return.
    pub unknown: Histogram<3>,
    pub estimate: Estimate,
    /// Calls whose entry wasn't seen. They have no length, and are in no histogram.
    pub untimed: u64,
    /// The failures by errno name, timed or not.
    pub errors: BTreeMap<Arc<str>, u64>,
    /// The slowest few within spans, slowest first. Those of sampled traces come before all others.
    pub exemplars: Vec<Exemplar>,
}

impl SyscallUsage {
    const MAX_EXEMPLARS: usize = 16;

    pub fn add_exemplars(&mut self, more: &[Exemplar]) {
        self.exemplars.extend(more);
        self.exemplars.sort_by_key(|exemplar| std::cmp::Reverse((exemplar.is_sampled, exemplar.nanos)));
        self.exemplars.truncate(Self::MAX_EXEMPLARS);
    }

    pub fn histograms(&self) -> impl Iterator<Item = &Histogram<3>> {
        [&self.ok, &self.failed, &self.unknown].into_iter()
    }

    /// With any result.
    pub fn timed(&self) -> Histogram<3> {
        let mut timed = Histogram::default();
        self.histograms().for_each(|histogram| timed.merge(histogram));
        timed
    }

    pub fn calls(&self) -> u64 {
        self.histograms().map(Histogram::count).fold(self.untimed, u64::saturating_add)
    }

    pub fn nanos(&self) -> u64 {
        self.histograms().map(|histogram| histogram.sum_nanos).fold(0, u64::saturating_add)
    }

    pub fn merge(&mut self, other: &Self) {
        self.ok.merge(&other.ok);
        self.failed.merge(&other.failed);
        self.unknown.merge(&other.unknown);
        self.estimate.merge(&other.estimate);
        self.untimed = self.untimed.saturating_add(other.untimed);
        add_counts(&mut self.errors, &other.errors);
        self.add_exemplars(&other.exemplars);
    }
}

fn add_counts<K: Ord + Clone>(sums: &mut BTreeMap<K, u64>, more: &BTreeMap<K, u64>) {
    for (key, &count) in more {
        let sum = sums.entry(key.clone()).or_default();
        *sum = sum.saturating_add(count);
    }
}

/// Resident memory, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resident {
    pub anonymous: u64,
    pub files: u64,
    pub shared: u64,
    /// The tightest of its cgroup and those above that.
    pub limit: Option<u64>,
}

impl Resident {
    pub fn total(self) -> u64 {
        self.anonymous + self.files + self.shared
    }

    /// With another process of the same workload. Those mostly map the same files and shared memory, which count once.
    pub fn beside(self, other: Self) -> Self {
        Self {
            anonymous: self.anonymous + other.anonymous,
            files: self.files.max(other.files),
            shared: self.shared.max(other.shared),
            limit: self.limit.zip(other.limit).map(|(ours, theirs)| ours.max(theirs)),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub cpu_nanos: u64,
    /// Time on a CPU that the kernel keeps out of the threads' CPU clocks.
    pub steal_nanos: u64,
    pub interrupt_nanos: u64,
    pub wait_nanos: BTreeMap<Wait, u64>,
    pub runqueue: Histogram<0>,
    /// Boxed, as the map has room for eleven even if it holds one.
    pub syscalls: BTreeMap<Arc<str>, Box<SyscallUsage>>,
    /// By perf's name of the event. One that wasn't counted is absent.
    pub events: BTreeMap<Arc<str>, u64>,
    /// By the probe's name.
    pub probes: BTreeMap<Arc<str>, ProbeUsage>,
    pub task_nanos: BTreeMap<Wait, u64>,
    /// At the window's end.
    pub resident: Option<Resident>,
    pub oom_kills: u64,
}

impl Usage {
    pub fn merge(&mut self, other: &Self) {
        self.cpu_nanos += other.cpu_nanos;
        self.steal_nanos += other.steal_nanos;
        self.interrupt_nanos += other.interrupt_nanos;
        add_counts(&mut self.wait_nanos, &other.wait_nanos);
        self.runqueue.merge(&other.runqueue);
        for (name, calls) in &other.syscalls {
            self.syscalls.entry(name.clone()).or_default().merge(calls);
        }
        add_counts(&mut self.events, &other.events);
        add_counts(&mut self.task_nanos, &other.task_nanos);
        self.resident = self.resident.into_iter().chain(other.resident).reduce(Resident::beside);
        self.oom_kills += other.oom_kills;
        for (name, hits) in &other.probes {
            self.probes.entry(name.clone()).or_default().merge(hits);
        }
    }
}

/// Every system call of some time, by workload and name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Syscalls {
    pub span: TimeRange,
    /// The time that the budget kept from being seen. The calls are scaled to make up for it.
    pub unobserved_nanos: u64,
    /// The part of that in which not even the slow calls were seen.
    pub slow_unobserved_nanos: u64,
    /// The part of `span` that no window covers.
    pub gap_nanos: u64,
    pub notes: Vec<Arc<str>>,
    pub rows: BTreeMap<(Labels, Arc<str>), SyscallUsage>,
}

impl Syscalls {
    /// Adds the rows of `other` whose labels, with `syscall`, `select` accepts.
    pub fn merge_with(&mut self, other: &Self, select: impl Fn(&Labels) -> bool) {
        self.span = self.span.union(other.span);
        self.unobserved_nanos = self.unobserved_nanos.saturating_add(other.unobserved_nanos);
        self.slow_unobserved_nanos = self.slow_unobserved_nanos.saturating_add(other.slow_unobserved_nanos);
        self.gap_nanos = self.gap_nanos.saturating_add(other.gap_nanos);
        self.notes.extend(other.notes.iter().cloned());
        for (key, calls) in
            other.rows.iter().filter(|((workload, name), _)| select(&workload.with(labels::SYSCALL, name.clone())))
        {
            self.rows.entry(key.clone()).or_default().merge(calls);
        }
    }
}
