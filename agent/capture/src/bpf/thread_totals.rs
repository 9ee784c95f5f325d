//! Turns each thread's running totals into what is new since its last report.

use super::records;
use crate::activity::{Activity, RunQueueWaits, WaitTime};
use bytemuck::{Pod, Zeroable};
use foldhash::HashMap;
use sojourn_abi::*;

const _: () = assert!(MAX_EVENTS == sojourn_config::MAX_SAMPLED_EVENTS);
const _: () = assert!(MAX_COUNTERS == sojourn_config::MAX_COUNTED_EVENTS);

/// Longer than the longest window, in which a live thread reports at least once.
const SILENCE: u64 = 2 * 3600 * 1_000_000_000;
/// Far longer than a record can stay behind in the ring.
const OVERTAKING: u64 = 60 * 1_000_000_000;
const QUEUED: usize = WAIT_RUNQUEUE as usize;
const THROTTLED: usize = WAIT_THROTTLED as usize;

type Waits = [u64; WAIT_KINDS];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Seen {
    time: u64,
    totals: Totals,
    counts: KernelCounts,
    /// With the open wait so far.
    waits: Waits,
    /// By how much its time so far passes its wall time, as a running thread's CPU clock moves only at each tick.
    excess: u64,
}

const SEEN_WORDS: usize = size_of::<Seen>() / size_of::<u64>();

/// A [`Seen`] without its words of zero, which are most of them.
struct Packed {
    time: u64,
    /// A bit for each word that is kept.
    present: [u64; SEEN_WORDS.div_ceil(64)],
    words: Box<[u64]>,
}

impl Packed {
    fn new(seen: &Seen) -> Self {
        let (mut present, mut kept, mut count) = ([0; SEEN_WORDS.div_ceil(64)], [0; SEEN_WORDS], 0);
        for (at, &word) in bytemuck::cast_ref::<_, [u64; SEEN_WORDS]>(seen).iter().enumerate() {
            present[at / 64] |= u64::from(word != 0) << (at % 64);
            kept[count] = word;
            count += usize::from(word != 0);
        }
        Self { time: seen.time, present, words: kept[..count].into() }
    }

    fn unpack(&self) -> Seen {
        let (mut all, mut words) = ([0; SEEN_WORDS], self.words.iter());
        for (first, mut bits) in (0..).step_by(64).zip(self.present) {
            while bits != 0 {
                all[first + bits.trailing_zeros() as usize] = words.next().copied().unwrap_or(0);
                bits &= bits - 1;
            }
        }
        bytemuck::cast(all)
    }
}

#[derive(Default)]
pub struct ThreadTotals {
    threads: HashMap<(u64, u64), Packed>,
    /// Threads whose last report may have overtaken an earlier one, with its time.
    ended: HashMap<(u64, u64), u64>,
    /// Whether the scheduler's programs run in time slices. If not, time that they didn't see is lost.
    pub is_sliced: bool,
}

/// Reports from the ring and the iterator can overtake each other, so a total that fell is an old one.
fn growth(seen: &mut u64, total: u64) -> u64 {
    let grown = total.saturating_sub(*seen);
    *seen += grown;
    grown
}

fn wrapping_growth(seen: &mut u32, total: u32) -> u64 {
    let grown = total.wrapping_sub(*seen).cast_signed().max(0).cast_unsigned();
    *seen = seen.wrapping_add(grown);
    grown.into()
}

fn growths<const N: usize>(seen: &mut [u64; N], totals: [u64; N]) -> [u64; N] {
    std::array::from_fn(|at| growth(&mut seen[at], totals[at]))
}

/// Shares `nanos` out in the proportions of `like`, or gives it to `otherwise` if that has none.
fn share_out(nanos: u64, like: &[u64], shares: &mut [u64], otherwise: usize) {
    let whole: u64 = like.iter().sum();
    if whole == 0 {
        shares[otherwise.min(shares.len() - 1)] = nanos;
        return;
    }
    for (share, &part) in shares.iter_mut().zip(like) {
        *share = (u128::from(nanos) * u128::from(part) / u128::from(whole)) as u64;
    }
}

fn with_open_wait(report: &Report) -> Waits {
    let mut waits = report.totals.waits.map(|ended| ended.all_ns);
    if let Some(open) = waits.get_mut(usize::from(report.open_kind)) {
        *open += report.open_until_ns.saturating_sub(report.open_since_ns);
    }
    waits[QUEUED] += report.open_queued_ns.saturating_sub(report.open_throttled_ns);
    waits[THROTTLED] += report.open_throttled_ns;
    waits
}

/// A counter's growth, scaled up to the time that it should have counted: while it was enabled, or else `nanos`.
fn scaled_count(seen: &mut Reading, total: Reading, nanos: Option<u64>) -> Option<u64> {
    // If the CPU had no room for it, its time is made up for when it next counts.
    if total.running_ns <= seen.running_ns {
        return None;
    }
    let (count, running) = (growth(&mut seen.count, total.count), growth(&mut seen.running_ns, total.running_ns));
    let enabled = growth(&mut seen.enabled_ns, total.enabled_ns);
    Some((u128::from(count) * u128::from(nanos.unwrap_or(enabled)) / u128::from(running)) as u64)
}

impl ThreadTotals {
    pub fn advance(&mut self, report: &Report) -> Activity {
        let totals = &report.totals;
        let key = (totals.born_ns, totals.born_tid);
        let mut seen = self.threads.remove(&key).map_or_else(Seen::zeroed, |packed| packed.unpack());
        if seen.totals.since_ns < totals.since_ns {
            (seen.totals.since_ns, seen.time, seen.counts) = (totals.since_ns, totals.since_ns, report.first_counts);
        }
        let wall = growth(&mut seen.time, report.time_ns);
        let (old, counts) = (&mut seen.totals, &mut seen.counts);
        let cpu_nanos = growth(&mut old.cpu_ns, totals.cpu_ns);
        let mut steal_nanos = growth(&mut old.steal_ns, totals.steal_ns);
        let interrupt_nanos = growth(&mut old.interrupt_ns, totals.interrupt_ns);
        let ended: Waits = std::array::from_fn(|kind| growth(&mut old.waits[kind].all_ns, totals.waits[kind].all_ns));
        let sampled: Waits =
            std::array::from_fn(|kind| growth(&mut old.waits[kind].sampled_ns, totals.waits[kind].sampled_ns));
        let observed = growths(&mut seen.waits, with_open_wait(report));
        let queued_in_all = growth(&mut counts.queued_ns, report.counts.queued_ns);
        let blocks = growth(&mut counts.voluntary_switches, report.counts.voluntary_switches);

        // Wall time, the CPU clock and the kernel's own count of queued time are exact, and give what we didn't see.
        let mut unseen: Waits = [0; WAIT_KINDS];
        let has_gaps = growth(&mut old.gaps, totals.gaps) > 0 && report.record != RECORD_LAST_TOTALS;
        if has_gaps {
            let known = seen.excess + cpu_nanos + steal_nanos + interrupt_nanos + observed.iter().sum::<u64>();
            seen.excess = known.saturating_sub(wall);
            let rest = wall.saturating_sub(known);
            let queued = queued_in_all.saturating_sub(observed[QUEUED] + observed[THROTTLED]).min(rest);
            let (in_queue, blocked) = unseen.split_at_mut(THROTTLED + 1);
            share_out(queued, &observed[..=THROTTLED], in_queue, QUEUED);
            if blocks == 0 && observed[THROTTLED + 1..].iter().all(|&nanos| nanos == 0) {
                // The rest passed while it had a CPU, unless it is the wait that it still is in.
                steal_nanos += if report.open_since_ns + report.open_queued_ns == 0 && cpu_nanos > rest - queued {
                    rest - queued
                } else {
                    0
                };
            } else if self.is_sliced {
                let last = usize::from(report.open_kind).checked_sub(THROTTLED + 1);
                let last = last.unwrap_or(usize::from(WAIT_OTHER) - THROTTLED - 1);
                share_out(rest - queued, &ended[THROTTLED + 1..], blocked, last);
            } else {
                unseen[usize::from(WAIT_OTHER)] = rest - queued;
            }
        }
        let (unobserved, lost) = if self.is_sliced { (unseen, [0; WAIT_KINDS]) } else { ([0; WAIT_KINDS], unseen) };

        let lost_stacks = growths(&mut old.lost_wait_ns, totals.lost_wait_ns);

        let in_queue = |at: usize| wrapping_growth(&mut old.runqueue[at], totals.runqueue[at]) as u32;
        let mut runqueue = RunQueueWaits { counts: std::array::from_fn(in_queue), sum_nanos: ended[QUEUED] };
        if unobserved[QUEUED] > 0 && ended[QUEUED] > 0 {
            runqueue.scale(1.0 + unobserved[QUEUED] as f64 / ended[QUEUED] as f64);
        }
        let to_count = (has_gaps && self.is_sliced).then_some(cpu_nanos + steal_nanos + interrupt_nanos);
        let activity = Activity {
            thread: records::thread(&totals.who),
            lives_on: report.record == RECORD_TOTALS,
            memory: records::memory(&report.memory),
            cpu_nanos,
            steal_nanos,
            interrupt_nanos,
            tallied_nanos: growth(&mut old.tallied_ns, totals.tallied_ns),
            tallied_calls: growth(&mut old.tallied_calls, totals.tallied_calls),
            transfers: growth(&mut counts.transfers, report.counts.transfers),
            blocks,
            blocks_in_slices: [0, 1]
                .map(|at| wrapping_growth(&mut old.blocks_in_slices[at], totals.blocks_in_slices[at])),
            wait_times: std::array::from_fn(|kind| WaitTime {
                nanos: observed[kind] + unseen[kind],
                sampled_nanos: sampled[kind] + lost[kind],
                unobserved_nanos: unobserved[kind],
                lost_nanos: lost_stacks[kind] + lost[kind],
            }),
            runqueue,
            lost_samples: growth(&mut old.lost_samples, totals.lost_samples),
            lost_growth: records::bytes_of_pages(growth(&mut old.lost_growth_pages, totals.lost_growth_pages)),
            lost_events: growths(&mut old.lost_events, totals.lost_events),
            events: growths(&mut old.events, totals.events),
            lost_calls: [
                growth(&mut old.lost_calls, totals.lost_calls),
                growth(&mut old.lost_call_ns, totals.lost_call_ns),
            ],
            counts: std::array::from_fn(|at| match at {
                0 => Some(growth(&mut counts.faults, report.counts.faults)),
                1 => Some(growth(&mut counts.switches, report.counts.switches)),
                _ => scaled_count(&mut old.counters[at - 2], totals.counters[at - 2], to_count),
            }),
        };
        if report.record != RECORD_LAST_TOTALS {
            self.threads.insert(key, Packed::new(&seen));
        }
        activity
    }

    pub fn threads(&self) -> usize {
        self.threads.len()
    }

    /// Has [`is_outdated`](Self::is_outdated) know of a report.
    pub fn remember(&mut self, Report { record, time_ns, totals, .. }: &Report) {
        self.ended.extend((*record == RECORD_LAST_TOTALS).then_some(((totals.born_ns, totals.born_tid), *time_ns)));
    }

    /// Whether its thread's last report has been counted already.
    pub fn is_outdated(&self, Report { totals, .. }: &Report) -> bool {
        self.ended.contains_key(&(totals.born_ns, totals.born_tid))
    }

    /// Drops threads whose last report was lost.
    pub fn forget_silent_threads(&mut self, now: u64) {
        self.threads.retain(|_, seen| now.saturating_sub(seen.time) < SILENCE);
        self.threads.shrink_to(4 * self.threads.len());
        self.ended.retain(|_, time| now.saturating_sub(*time) < OVERTAKING);
        self.ended.shrink_to(4 * self.ended.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use sojourn_model::{Reason, Wait};

    fn slept(threads: &mut ThreadTotals, time_ns: u64, ended: u64, open_since_ns: u64) -> u64 {
        let open_until_ns = if open_since_ns == 0 { 0 } else { time_ns };
        let mut report =
            Report { time_ns, open_since_ns, open_until_ns, open_kind: WAIT_SLEEP.into(), ..Report::zeroed() };
        report.totals.waits[usize::from(WAIT_SLEEP)].all_ns = ended;
        threads.advance(&report).waits().map(|(_, time)| time.nanos).sum()
    }

    #[test]
    fn a_wait_over_several_windows_counts_once_even_if_a_report_is_late() {
        let mut threads = ThreadTotals::default();
        assert_eq!(slept(&mut threads, 100, 0, 70), 30);
        assert_eq!(slept(&mut threads, 200, 0, 70), 100);
        assert_eq!(slept(&mut threads, 60, 0, 0), 0);
        assert_eq!(slept(&mut threads, 300, 150, 0), 20);
    }

    /// In 1,000 ns it ran for 200 and was queued for 100. We saw 10 of those, 30 on a lock and 10 on a pipe.
    fn seen_in_part(is_sliced: bool) -> Activity {
        let mut report = Report { time_ns: 1000, ..Report::zeroed() };
        (report.totals.gaps, report.totals.cpu_ns) = (1, 200);
        (report.counts.queued_ns, report.counts.voluntary_switches) = (100, 9);
        for (kind, nanos) in [(WAIT_RUNQUEUE, 10), (WAIT_LOCK, 30), (WAIT_PIPE, 10)] {
            report.totals.waits[usize::from(kind)].all_ns = nanos;
        }
        ThreadTotals { is_sliced, ..ThreadTotals::default() }.advance(&report)
    }

    #[test]
    fn time_between_slices_is_shared_out_and_time_that_was_missed_is_lost() {
        let [queued, lock, pipe, other] = [Reason::RunQueue, Reason::Lock, Reason::Pipe, Reason::Other].map(Wait::new);
        let part = |is_sliced, of: fn(WaitTime) -> u64| {
            let activity = seen_in_part(is_sliced);
            Vec::from_iter(activity.waits().map(|(wait, time)| (wait, of(time))).filter(|it| it.1 > 0))
        };
        assert_eq!(part(true, |it| it.nanos), [(queued, 100), (lock, 525), (pipe, 175)]);
        assert_eq!(part(false, |it| it.lost_nanos), [(queued, 90), (other, 660)]);
        assert_eq!([part(true, |it| it.lost_nanos), part(false, |it| it.unobserved_nanos)], [[], []]);
    }

    proptest::proptest! {
        #[test]
        fn packing_keeps_every_word(words in proptest::collection::vec(proptest::option::of(1..u64::MAX), SEEN_WORDS)) {
            let words: [u64; SEEN_WORDS] = std::array::from_fn(|at| words[at].unwrap_or(0));
            proptest::prop_assert_eq!(bytemuck::cast::<_, [u64; SEEN_WORDS]>(Packed::new(&bytemuck::cast(words)).unpack()), words);
        }
    }

    #[test]
    fn a_multiplexed_counter_is_scaled_and_one_that_never_ran_is_no_zero() {
        let mut seen = Reading::zeroed();
        let mut read =
            |count, enabled_ns, running_ns| scaled_count(&mut seen, Reading { count, enabled_ns, running_ns }, None);
        assert_eq!([read(50, 100, 25), read(50, 200, 25), read(60, 300, 45)], [Some(200), None, Some(100)]);
    }
}
