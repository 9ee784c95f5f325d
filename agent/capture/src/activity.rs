//! What threads did between two of their reports. It holds no allocation, as thousands of threads may end each second.

use crate::{Thread, syscalls};
use sojourn_abi::{OCTAVE_BIAS, RUNQUEUE_FIRST_OCTAVE, RUNQUEUE_OCTAVES, WAIT_KINDS};
use sojourn_config::{MAX_COUNTED_EVENTS, MAX_SAMPLED_EVENTS};
use sojourn_model::{Histogram, Resident, Wait};

fn add<const N: usize>(sums: &mut [u64; N], more: &[u64; N]) {
    sums.iter_mut().zip(more).for_each(|(sum, more)| *sum += more);
}

/// The time in one kind of wait.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WaitTime {
    pub nanos: u64,
    /// The part for which only sampled stacks stand.
    pub sampled_nanos: u64,
    /// The part that passed between time slices, and that the stacks within them must stand for too.
    pub unobserved_nanos: u64,
    /// The weight of the sampled stacks that were lost.
    pub lost_nanos: u64,
}

/// The lengths of waits in the run queue, by their power of two.
#[derive(Clone, Copy, Debug, Default)]
pub struct RunQueueWaits {
    pub(crate) counts: [u32; RUNQUEUE_OCTAVES],
    pub(crate) sum_nanos: u64,
}

impl RunQueueWaits {
    pub fn add_to(&self, histogram: &mut Histogram<0>) {
        let first = RUNQUEUE_FIRST_OCTAVE as i32 - OCTAVE_BIAS as i32 + 1;
        histogram.counts.extend((first..).zip(self.counts.map(u64::from)));
        histogram.sum_nanos += self.sum_nanos;
    }

    /// Rounding carries over from a random start, so that it favours no bucket.
    pub(crate) fn scale(&mut self, factor: f64) {
        let mut carry = fastrand::f64();
        for count in &mut self.counts {
            let exact = f64::from(*count) * factor + carry;
            (*count, carry) = (exact as u32, exact.fract());
        }
        self.sum_nanos = (self.sum_nanos as f64 * factor) as u64;
    }
}

/// What a thread tells of its process's memory, in bytes.
#[derive(Clone, Copy, Debug)]
pub enum ProcessMemory {
    Resident(Resident),
    /// More than one report may say so.
    OomKilled {
        peak: u64,
        limit: Option<u64>,
    },
}

#[derive(Clone, Debug, Default)]
pub struct Activity {
    /// Its `tid` is 0 for the sum of several short-lived threads of one name.
    pub thread: Thread,
    /// The thread was there at the end of a window, and isn't reporting its `exec` or its exit.
    pub lives_on: bool,
    pub cpu_nanos: u64,
    pub steal_nanos: u64,
    pub interrupt_nanos: u64,
    /// Its time on a CPU within the budget's tallies, and its system calls there.
    pub tallied_nanos: u64,
    pub tallied_calls: u64,
    /// The kernel's own count of its calls that read or write. 0 on a kernel that keeps none.
    pub transfers: u64,
    /// How often it blocked: in all, and within each group of the calls' time slices.
    pub blocks: u64,
    pub blocks_in_slices: [u64; 2],
    /// By the BPF programs' kind of wait. [`waits`](Self::waits) names them.
    pub wait_times: [WaitTime; WAIT_KINDS],
    pub runqueue: RunQueueWaits,
    pub lost_samples: u64,
    /// The bytes that lost stacks of growth stood for.
    pub lost_growth: u64,
    pub lost_events: [u64; MAX_SAMPLED_EVENTS],
    /// The exact count of each sampled event that has `EventTotal::ByThread`.
    pub events: [u64; MAX_SAMPLED_EVENTS],
    /// The number and the time of calls that found no room.
    pub lost_calls: [u64; 2],
    /// In the order of `Capture::counted_events`.
    pub counts: [Option<u64>; 2 + MAX_COUNTED_EVENTS],
    pub memory: Option<ProcessMemory>,
}

impl Activity {
    /// Those that have any time.
    pub fn waits(&self) -> impl Iterator<Item = (Wait, WaitTime)> {
        let used = self.wait_times.iter().enumerate().filter(|(_, time)| **time != WaitTime::default());
        used.map(|(kind, &time)| (syscalls::wait(kind), time))
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        self.cpu_nanos += other.cpu_nanos;
        self.steal_nanos += other.steal_nanos;
        self.interrupt_nanos += other.interrupt_nanos;
        self.tallied_nanos += other.tallied_nanos;
        self.tallied_calls += other.tallied_calls;
        self.transfers += other.transfers;
        self.blocks += other.blocks;
        self.memory = self.memory.or(other.memory);
        self.lost_samples += other.lost_samples;
        self.lost_growth += other.lost_growth;
        add(&mut self.blocks_in_slices, &other.blocks_in_slices);
        add(&mut self.lost_events, &other.lost_events);
        add(&mut self.events, &other.events);
        add(&mut self.lost_calls, &other.lost_calls);
        for (sum, more) in self.wait_times.iter_mut().zip(&other.wait_times) {
            sum.nanos += more.nanos;
            sum.sampled_nanos += more.sampled_nanos;
            sum.unobserved_nanos += more.unobserved_nanos;
            sum.lost_nanos += more.lost_nanos;
        }
        for (sum, more) in self.runqueue.counts.iter_mut().zip(other.runqueue.counts) {
            *sum = sum.saturating_add(more);
        }
        self.runqueue.sum_nanos += other.runqueue.sum_nanos;
        for (sum, more) in self.counts.iter_mut().zip(other.counts) {
            *sum = more.map(|more| more + sum.unwrap_or(0)).or(*sum);
        }
    }
}
