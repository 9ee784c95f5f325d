//! The ledger: each thread's exact time, divided as its stacks are among reasons, idle waits, interrupts and spans.

use super::{Assembly, scaled};
use crate::aggregate::{EventScale, ThreadTimes, Threads, TimeKind, TimeSum};
use foldhash::HashMap;
use sojourn_capture::Basis;
use sojourn_model::{Frame, Labels, Link, ProfileKind, Wait, link};

/// The weight of some threads' stacks for one entry of the ledger.
#[derive(Default)]
pub struct Tally {
    all: u64,
    /// The part that can stand for the time between slices too. A wait that is known exactly can't.
    pub scalable: u64,
    has_samples: bool,
    /// By what their names say that the time was, and by their span.
    parts: HashMap<(TimeKind, Option<Link>), u64>,
    /// Of an event's stacks, the weight that has had its share of the count.
    shared_out: u64,
}

impl Tally {
    /// `basis` is that of a wait's weight.
    pub fn note(&mut self, basis: Option<Basis>, weight: u64) {
        self.all += weight;
        self.scalable += if basis == Some(Basis::Exact) { 0 } else { weight };
        self.has_samples |= basis == Some(Basis::Sampled) && weight > 0;
    }

    pub fn add(&mut self, part: TimeKind, span: Option<Link>, weight: u64) {
        *self.parts.entry((part, span)).or_default() += weight;
    }
}

type Parts = Vec<((TimeKind, Option<Link>), u64)>;

#[derive(Default)]
struct Division {
    /// A short wait earns a stack only in some windows, and must count as the same thing in the others.
    parts: Parts,
    /// Time that counted as idle while its waits were open, and that a later window must make up for.
    owed_nanos: u64,
}

/// How each kind of wait was last divided, where the names overruled the kernel.
#[derive(Default)]
pub struct Divisions(HashMap<(Threads, TimeKind), Division>);

/// Has the parts that hold work up get only the time that stacks stand for, and gives what they are still owed. The
/// rest of `nanos` is of waits that are open and have no stack yet, and so counts as idle if any may be.
fn settle(parts: &mut Parts, guess: Wait, nanos: u64, explained_nanos: u64, owed_nanos: u64) -> u64 {
    let is_idle = |part: &TimeKind| matches!(part, TimeKind::Wait(wait) if wait.idle);
    let sum = |idle: bool| parts.iter().filter(|((part, _), _)| is_idle(part) == idle).map(|it| it.1).sum::<u64>();
    let (busy, idle) = (sum(false), sum(true));
    let due = scaled(explained_nanos, busy, busy + idle) + owed_nanos;
    if busy == 0 || (idle == 0 && !guess.idle) {
        return 0;
    }
    let paid = due.min(nanos);
    if nanos > 0 {
        for ((part, _), weight) in parts.iter_mut() {
            *weight = if is_idle(part) { scaled(nanos - paid, *weight, idle) } else { scaled(paid, *weight, busy) };
        }
        parts.extend((idle == 0).then_some(((TimeKind::Wait(guess), None), nanos - paid)));
    }
    due - paid
}

impl Assembly<'_> {
    /// What a stack of this weight gets of an event's count. The stacks' shares add up to the count exactly.
    pub(super) fn share_of_count(&mut self, times: &ThreadTimes, key: (Threads, TimeKind), weight: u64) -> u64 {
        let count = times.get(&key).map_or(0, |entry| entry.nanos);
        let tally = self.tallies.entry(key).or_default();
        let before = scaled(count, tally.shared_out, tally.all);
        tally.shared_out += weight;
        scaled(count, tally.shared_out, tally.all) - before
    }

    pub(super) fn add_ledger(
        &mut self,
        times: &ThreadTimes,
        events: &[(ProfileKind, EventScale)],
        last: &mut Divisions,
    ) {
        let mut earlier = std::mem::take(&mut last.0);
        for (key @ (threads, spent), entry) in times {
            let (labels, tally) = (self.labels(threads), self.tallies.remove(key).unwrap_or_default());
            let mut parts = Parts::from_iter(tally.parts);
            let unexplained = TimeSum {
                sampled_nanos: if tally.has_samples { 0 } else { entry.sampled_nanos },
                unobserved_nanos: if tally.scalable > 0 { 0 } else { entry.unobserved_nanos },
                ..*entry
            };
            match *spent {
                TimeKind::Event(nth) => {
                    let profile = events.get(nth).filter(|_| tally.all == 0).and_then(|(kind, _)| self.profile(kind));
                    profile.into_iter().for_each(|it| it.add_marked(labels.clone(), Frame::UNSAMPLED, entry.nanos));
                    continue;
                }
                // Where the kernel keeps interrupts out of the CPU clocks, they already have their own entry.
                TimeKind::Cpu if times.contains_key(&(threads.clone(), TimeKind::Interrupt)) => {
                    parts.retain(|((part, _), _)| *part == TimeKind::Cpu);
                }
                TimeKind::Wait(guess) => {
                    let before = earlier.remove(key).unwrap_or_default();
                    parts = if parts.is_empty() { before.parts } else { parts };
                    if parts.iter().any(|((part, _), _)| part != spent) {
                        let (kept, explained) =
                            (without_spans(&parts), tally.all + unexplained.sampled_nanos + entry.unobserved_nanos);
                        let owed_nanos = settle(&mut parts, guess, entry.nanos, explained, before.owed_nanos);
                        last.0.insert(key.clone(), Division { parts: kept, owed_nanos });
                    }
                }
                _ => {}
            }
            if parts.iter().all(|part| part.1 == 0) {
                parts.push(((*spent, None), 1));
            }
            self.add_entry(&labels, *spent, &unexplained, &parts);
        }
    }

    /// No stack stands for the sampled and the unobserved time of `entry`.
    fn add_entry(&mut self, labels: &Labels, spent: TimeKind, entry: &TimeSum, parts: &Parts) {
        let (all, mut so_far) = (parts.iter().map(|part| part.1).sum(), 0);
        for &((part, span), weight) in parts {
            let share = |amount| scaled(amount, so_far + weight, all) - scaled(amount, so_far, all);
            let [nanos, unsampled, unobserved] = [entry.nanos, entry.sampled_nanos, entry.unobserved_nanos].map(share);
            so_far += weight;
            let (its, name) = match (spent, part) {
                (TimeKind::Wait(guess), TimeKind::Wait(wait)) => {
                    self.move_usage(labels, guess, wait, nanos);
                    let its = wait.label(labels);
                    if let Some(off_cpu) = self.profile(&ProfileKind::OffCpu).filter(|_| unsampled + unobserved > 0) {
                        off_cpu.add_marked(its.clone(), Frame::UNSAMPLED, unsampled);
                        off_cpu.add_marked(its.clone(), Frame::UNOBSERVED, unobserved);
                    }
                    (its, Frame::OFF_CPU)
                }
                (_, TimeKind::Steal) => (labels.clone(), Frame::STEAL),
                (_, TimeKind::Interrupt) => (labels.clone(), Frame::INTERRUPT),
                _ => (labels.clone(), Frame::ON_CPU),
            };
            if let Some(ledger) = self.profile(&ProfileKind::Ledger) {
                ledger.add_marked(link::with(&its, span), name, nanos);
            }
        }
    }

    fn move_usage(&mut self, labels: &Labels, from: Wait, to: Wait, nanos: u64) {
        if nanos == 0 || from == to {
            return;
        }
        let Some(usage) = self.window.usage.get_mut(&labels.workload()) else { return };
        let held = usage.wait_nanos.remove(&from).unwrap_or(0);
        usage.wait_nanos.extend((held > nanos).then(|| (from, held - nanos)));
        *usage.wait_nanos.entry(to).or_default() += nanos.min(held);
    }
}

fn without_spans(parts: &Parts) -> Parts {
    let mut sums = Tally::default();
    parts.iter().for_each(|&((part, _), weight)| sums.add(part, None, weight));
    sums.parts.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use sojourn_model::Reason;

    #[test]
    fn waits_that_are_open_without_a_stack_never_swell_those_that_hold_work_up() {
        let (busy, guess) = (Wait::new(Reason::Lock), Wait { reason: Reason::Lock, idle: true });
        let mut owed = 0;
        // The ledger's time, that of the busy and the idle stacks, and what the busy get.
        for (nanos, stacks, expected) in
            [(250, [50, 0], 50), (250, [50, 400], 50), (50, [20, 0], 20), (50, [70, 0], 50), (50, [25, 0], 45)]
        {
            let parts = [busy, guess].map(|wait| (TimeKind::Wait(wait), None)).into_iter().zip(stacks);
            let mut parts: Parts = parts.filter(|part| part.1 > 0).collect();
            owed = settle(&mut parts, guess, nanos, stacks.iter().sum(), owed);
            assert_eq!(Vec::from_iter(parts.iter().map(|part| part.1)), [expected, nanos - expected]);
        }
    }
}
