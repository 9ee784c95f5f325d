//! Estimates the fast system calls from those that were seen in time slices, and the error of that.
//!
//! Scaling by time alone would be noisy and biased: a quiet process is seldom seen, and the programs slow a loop of
//! short calls to a third of its speed. So each process is scaled by the best thing that is known of it at all times.

use crate::{Activity, CallResult, Calls, Image, syscalls};
use foldhash::HashMap;
use sojourn_model::{Estimate, Histogram};
use std::borrow::Cow;

/// What a process is scaled by must be expected so often within the slices. To go by how often it was seen would
/// correct only the counts that are too high.
const ENOUGH: f64 = 5.0;
/// A read or a write can't stand for more calls than this, which are likely another thread's.
const CALLS_PER_TRANSFER: u64 = 10;
/// Nor can a wakeup, as such a turn on a CPU outlasts a slice.
const CALLS_PER_BLOCK: u64 = 100;
/// With fewer calls tallied, a process's CPU time there is too little to go by, and the programs hardly slow it.
const BUSY_CALLS: u64 = 1000;
/// However the measurements fall, tallying isn't taken to be more of that time than this.
const MOST_ADDED: f64 = 0.7;
/// Timing a call adds about this many times what tallying it does.
const TIMING: f64 = 4.0;

/// For each of the two groups of slices.
type Seen = [u64; 2];

fn sum(seen: Seen) -> u64 {
    seen[0] + seen[1]
}

/// What a process did in a stretch.
#[derive(Clone, Copy, Default)]
struct Work {
    cpu_nanos: u64,
    tallied_nanos: u64,
    tallied_calls: u64,
    seen_calls: Seen,
    /// The kernel's count of its reads and writes, and those of them that need no estimate.
    transfers: u64,
    exact_transfers: u64,
    seen_transfers: Seen,
    blocks: u64,
    seen_blocks: Seen,
    /// Whether any of this is of the present stretch.
    is_recent: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Scale {
    factor: f64,
    /// How much each group saw of what the factor comes from.
    seen: Seen,
    is_by_cpu_time: bool,
}

impl Scale {
    /// For what happened `total` times, if the slices took `share` of the time.
    fn by_count(total: u64, seen: Seen, share: f64) -> Option<Self> {
        let is_usable = total as f64 * share >= ENOUGH && (1..=total).contains(&sum(seen));
        is_usable.then(|| Self { factor: total as f64 / sum(seen) as f64, seen, is_by_cpu_time: false })
    }

    /// The standard error of a scaled sum. It comes from how far the two groups disagree, and is at least that of
    /// independent calls, whose parts of the sum have these `squares`.
    fn error(&self, sums: Seen, squares: f64) -> u64 {
        let expected = sum(sums) as f64 * self.seen[0] as f64 / sum(self.seen).max(1) as f64;
        let variance = (2.0 * (sums[0] as f64 - expected)).powi(2).max(squares);
        (variance * self.factor * (self.factor - 1.0)).sqrt().ceil() as u64
    }
}

/// What holds for all processes in a stretch.
#[derive(Clone, Copy)]
struct Slices {
    share: f64,
    /// What a tally adds to a call.
    added_nanos: f64,
    sees_every_block: bool,
}

impl Work {
    /// Whether it did so much that the slices only missed it by chance, as they can where they are few.
    fn was_missed(&self, share: f64) -> bool {
        let most = self.transfers.saturating_sub(self.exact_transfers).max(self.blocks);
        let is_busy = most as f64 * share >= ENOUGH || self.tallied_calls >= BUSY_CALLS;
        self.is_recent && is_busy && sum(self.seen_calls) + sum(self.seen_blocks) == 0
    }

    /// It has made as many calls as its CPU time holds at the tallies' rate, without what counting added.
    fn scale_by_cpu_time(&self, added_nanos: f64) -> Option<Scale> {
        if self.tallied_calls.min(sum(self.seen_calls) * 10) < BUSY_CALLS || self.tallied_nanos == 0 {
            return None;
        }
        let (timed, tallied) = (sum(self.seen_calls) as f64, self.tallied_calls as f64);
        let each = self.tallied_nanos as f64 / tallied;
        let added = added_nanos.min(each * MOST_ADDED);
        let calls = (self.cpu_nanos as f64 - added * (tallied + TIMING * timed)) / (each - added);
        Some(Scale { factor: (calls / timed).max(1.0), seen: self.seen_calls, is_by_cpu_time: true })
    }

    fn scale(&self, is_transfer: bool, Slices { share, added_nanos, sees_every_block }: Slices) -> Scale {
        let stand_for_all = |seen: Seen, each: u64| sum(self.seen_calls) <= sum(seen) * each;
        let by_transfers =
            Scale::by_count(self.transfers.saturating_sub(self.exact_transfers), self.seen_transfers, share)
                .filter(|_| is_transfer || stand_for_all(self.seen_transfers, CALLS_PER_TRANSFER));
        let by_blocks = Scale::by_count(self.blocks, self.seen_blocks, share)
            .filter(|_| sees_every_block && stand_for_all(self.seen_blocks, CALLS_PER_BLOCK));
        let by_time = Scale { factor: share.recip(), seen: [1, 1], is_by_cpu_time: false };
        by_transfers.or(by_blocks).or_else(|| self.scale_by_cpu_time(added_nanos)).unwrap_or(by_time)
    }
}

/// The calls of one process with one name and result.
#[derive(Default)]
struct SeenCalls {
    durations: Histogram<3>,
    untimed: u64,
    calls: Seen,
    nanos: Seen,
}

/// What is held back until a stretch of time slices ends.
pub struct Stretch {
    since: u64,
    closed_before: u64,
    held: HashMap<(Image, Cow<'static, str>, CallResult), SeenCalls>,
    work: HashMap<Image, Work>,
}

/// How often the kernel counts one such call as a read or a write. It doesn't if it refuses it before the file.
fn transfers_of(name: &str, result: &CallResult) -> u64 {
    match result {
        CallResult::Failed(errno) if matches!(&**errno, "EBADF" | "ESPIPE" | "ENOSYS") => 0,
        _ => syscalls::transfers(name),
    }
}

impl Stretch {
    /// `closed` is how long the programs have been detached so far.
    pub fn new(now: u64, closed: u64) -> Self {
        Self { since: now, closed_before: closed, held: HashMap::default(), work: HashMap::default() }
    }

    pub fn hold(&mut self, Calls { image, name, result, durations, untimed, .. }: Calls, group: usize) {
        let (work, count) = (self.work.entry(image).or_default(), durations.count() + untimed);
        work.seen_calls[group] += count;
        work.seen_transfers[group] += count * transfers_of(&name, &result);
        let held = self.held.entry((image, name, result)).or_default();
        held.durations.merge(&durations);
        held.untimed += untimed;
        held.calls[group] += count;
        held.nanos[group] += durations.sum_nanos;
    }

    pub fn note_exact(&mut self, calls: &Calls) {
        if let transfers @ 1.. = calls.durations.count() * transfers_of(&calls.name, &calls.result) {
            self.work.entry(calls.image).or_default().exact_transfers += transfers;
        }
    }

    pub fn note(&mut self, activity: &Activity) {
        let work = self.work.entry(activity.thread.image).or_default();
        work.is_recent = true;
        work.cpu_nanos += activity.cpu_nanos;
        work.tallied_nanos += activity.tallied_nanos;
        work.tallied_calls += activity.tallied_calls;
        work.transfers += activity.transfers;
        work.blocks += activity.blocks;
        work.seen_blocks = [0, 1].map(|group| work.seen_blocks[group] + activity.blocks_in_slices[group]);
    }

    pub fn has_had_a_slice(&self, now: u64, closed: u64) -> bool {
        now - self.since > closed - self.closed_before
    }

    fn share(&self, now: u64, closed: u64) -> f64 {
        let nanos = (now - self.since).max(1);
        nanos.saturating_sub(closed - self.closed_before).max(1) as f64 / nanos as f64
    }

    /// The stretch after this one. The calls of a process that was missed count there, and not as none.
    pub fn next(&self, now: u64, closed: u64) -> Self {
        let missed = self.work.iter().filter(|(_, work)| work.was_missed(self.share(now, closed)));
        let work = missed.map(|(&image, &work)| (image, Work { is_recent: false, ..work })).collect();
        Self { work, ..Self::new(now, closed) }
    }

    pub fn end(self, now: u64, closed: u64, added_nanos: f64, sees_every_block: bool) -> impl Iterator<Item = Calls> {
        let share = self.share(now, closed);
        self.held.into_iter().map(move |((image, name, result), held)| {
            let work = self.work.get(&image).copied().unwrap_or_default();
            let scale = work.scale(transfers_of(&name, &result) > 0, Slices { share, added_nanos, sees_every_block });
            let durations = held.durations.scaled(scale.factor, fastrand::f64());
            let untimed = (held.untimed as f64 * scale.factor + fastrand::f64()) as u64;
            let calls = durations.count() + untimed;
            let estimate = Estimate {
                calls,
                calls_by_cpu_time: if scale.is_by_cpu_time { calls } else { 0 },
                calls_error: scale.error(held.calls, sum(held.calls) as f64),
                nanos_error: scale.error(held.nanos, held.durations.sum_of_squared_nanos()),
            };
            Calls { image, name, result, durations, untimed, estimate }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLICES: Slices = Slices { share: 0.01, added_nanos: 25.0, sees_every_block: true };

    #[test]
    fn a_loop_that_the_programs_slow_gets_its_true_count_and_a_timer_is_scaled_by_time() {
        // A call takes 100 ns. For 1% of a second it takes 125, and for another 200.
        let (tallied_calls, timed, unseen) = (10_000_000 / 125, 10_000_000 / 200, 980_000_000 / 100);
        let (cpu_nanos, seen_calls) = (1_000_000_000, [timed / 2; 2]);
        let storm = Work { cpu_nanos, seen_calls, tallied_nanos: 10_000_000, tallied_calls, ..Work::default() };
        assert_eq!((timed as f64 * storm.scale(false, SLICES).factor).round() as u64, tallied_calls + timed + unseen);
        let timer = Work { cpu_nanos: 5000, seen_calls: [1, 0], blocks: 10, seen_blocks: [1, 0], ..Work::default() };
        assert_eq!(timer.scale(false, SLICES).factor, 100.0);
    }

    #[test]
    fn reads_and_writes_scale_themselves_and_a_like_number_of_other_calls_and_else_wakeups_do() {
        let server = Work { seen_calls: [150; 2], seen_transfers: [50; 2], transfers: 25_000, ..Work::default() };
        for (work, factors) in [
            (server, [250.0; 2]),
            (Work { exact_transfers: 5000, ..server }, [200.0; 2]),
            (Work { seen_calls: [2500; 2], ..server }, [250.0, 100.0]),
            (Work { transfers: 400, ..server }, [100.0; 2]),
            (Work { transfers: 0, blocks: 700, seen_blocks: [6, 4], ..server }, [70.0; 2]),
        ] {
            assert_eq!([true, false].map(|is_transfer| work.scale(is_transfer, SLICES).factor), factors);
        }
    }

    #[test]
    fn the_work_of_a_busy_process_that_no_slice_saw_counts_in_the_next_stretch() {
        let mut stretch = Stretch::new(0, 0);
        for (pid, transfers, seen_calls) in [(1, 900, [0, 0]), (2, 900, [0, 1]), (3, 90, [0, 0])] {
            stretch
                .work
                .insert(Image { pid, time: 0 }, Work { transfers, seen_calls, is_recent: true, ..Work::default() });
        }
        let next = stretch.next(1000, 990);
        assert_eq!(Vec::from_iter(next.work.iter().map(|(image, work)| (image.pid, work.transfers))), [(1, 900)]);
        assert!(next.next(2000, 1980).work.is_empty());
    }

    #[test]
    fn the_margin_holds_the_truth_of_nineteen_minutes_in_twenty_also_for_calls_in_bursts() {
        let (mut random, image) = (fastrand::Rng::with_seed(1), Image { pid: 1, time: 0 });
        for (bursts, burst) in [(3000, 1), (400, 50)] {
            let covers = |_: &i32| {
                let (mut estimate, truth) = (Estimate::default(), 6 * bursts * burst);
                for _window in 0..6 {
                    let mut stretch = Stretch::new(0, 0);
                    for group in (0..bursts).map(|_| random.usize(..200)).filter(|&place| place < 2) {
                        let (name, result, (durations, estimate)) = ("stat".into(), CallResult::Ok, Default::default());
                        stretch.hold(Calls { image, name, result, durations, untimed: burst, estimate }, group);
                    }
                    stretch.end(1000, 990, 0.0, true).for_each(|calls| estimate.merge(&calls.estimate));
                }
                assert!(estimate.calls_margin() < 3 * truth / 2);
                estimate.calls.abs_diff(truth) <= estimate.calls_margin()
            };
            let covered = (0..300).filter(covers).count();
            assert!(covered >= 279, "{covered} of 300");
        }
    }
}
