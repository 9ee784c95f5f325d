//! Measures what programs add to a system call, most of which lies outside them, where they can't time it.

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use std::collections::VecDeque;

/// Several, as on some CPUs a call's time moves in steps of 50 ns. Two go through the C library, as a workload's do.
const CALLS: [fn(); 6] = [
    || _ = std::os::unix::process::parent_id(),
    || _ = std::process::id(),
    || _ = rustix::process::getpriority_process(None),
    || _ = rustix::process::getrlimit(rustix::process::Resource::Stack),
    || _ = rustix::process::getuid(),
    || _ = rustix::thread::gettid(),
];
const REPEATS: usize = 10;
const BATCHES: usize = 4;
const REMEMBERED: usize = 48;
/// In nanoseconds. A longer visit was held up by a thread of higher priority, and drew its tally out.
const LONGEST_VISIT: u64 = 100_000_000;
const AFTER_A_LONG_VISIT: u64 = 600_000_000_000;

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(0.0)
}

/// The nanoseconds that a call that does nothing takes this thread at present.
pub fn time_call() -> f64 {
    let batch = |_| {
        let start = crate::now();
        for call in std::hint::black_box(CALLS) {
            (0..REPEATS).for_each(|_| call());
        }
        (crate::now() - start) as f64 / (REPEATS * CALLS.len()) as f64
    };
    // The first have cold caches, and a loop of calls hasn't.
    (0..BATCHES).map(batch).fold(f64::MAX, f64::min)
}

/// Times calls on the CPU where the programs cost most, as CPUs differ in speed with their clocks and siblings' work.
pub struct Probe {
    pub cpu: usize,
    /// Until then it stays where it is.
    next_visit: u64,
}

impl Default for Probe {
    fn default() -> Self {
        // Without this limit, a real-time thread could keep ours from ever leaving that CPU.
        let limit = std::fs::read_to_string("/proc/sys/kernel/sched_rt_runtime_us");
        let is_safe = limit.is_ok_and(|micros| micros.trim() != "-1");
        Self { cpu: 0, next_visit: if is_safe { 0 } else { u64::MAX } }
    }
}

impl Probe {
    pub fn time_call(&mut self) -> f64 {
        let start = crate::now();
        let may_visit =
            |allowed: &CpuSet| start >= self.next_visit && self.cpu < CpuSet::MAX_CPU && allowed.is_set(self.cpu);
        let Some(allowed) = sched_getaffinity(None).ok().filter(may_visit) else { return time_call() };
        let mut only = CpuSet::new();
        only.set(self.cpu);
        // If either fails, the thread runs where it is.
        let _ = sched_setaffinity(None, &only);
        let nanos = time_call();
        let _ = sched_setaffinity(None, &allowed);
        if crate::now() - start > LONGEST_VISIT {
            self.next_visit = start + AFTER_A_LONG_VISIT;
        }
        nanos
    }
}

/// The last few differences between a call within a tally and one without.
#[derive(Default)]
pub struct Added(VecDeque<f64>);

impl Added {
    pub fn note(&mut self, bare: f64, tallied: f64) {
        self.0.truncate(REMEMBERED - 1);
        self.0.push_front(tallied - bare);
    }

    /// The mean, as a CPU's speed varies and calls were made at each. One that was interrupted is cut back.
    pub fn nanos(&self) -> f64 {
        let usual = median(self.0.iter().copied().collect()).max(0.0);
        self.0.iter().map(|added| added.clamp(0.0, 2.0 * usual)).sum::<f64>() / self.0.len().max(1) as f64
    }
}
