//! Ends a window: scales its stacks to the kernel's totals, and accounts for what was lost.

use super::keys::{Owner, StackId, StackKind, Threads};
use super::sums::WindowSums;
use super::window::{EventScale, RawWindow};
use super::{Aggregator, weights};
use crate::drain::queue::{Fate, WindowEnd};
use sojourn_capture::EventTotal;
use sojourn_capture::method::{Sampler, Totals};
use sojourn_model::{Frame, Labels, Loss, ProfileKind, Shed, Value, Window, labels};

impl Aggregator {
    pub(super) fn close(&mut self, end: WindowEnd) -> RawWindow {
        let WindowEnd { mut window, events, site_nanos, clock_offset, next_shed, fate } = end;
        self.add_late(fate != Fate::Delivered);
        self.add_open_waits();
        self.add_runtimes(&mut window);
        self.memory.close_window(&mut self.sums);
        let scale = |(nth, (kind, total))| match total {
            EventTotal::Sampled { running_share: share } => {
                (kind, EventScale::Factor(if share > 0.0 { share.recip() } else { 1.0 }))
            }
            EventTotal::ByThread => (kind, EventScale::ByThread),
            EventTotal::Counted { count, includes_others } => (kind, self.scale_to_count(nth, count, includes_others)),
        };
        let events = events.into_iter().enumerate().map(scale).collect();
        let unattributed_nanos = self.add_lost_samples(&mut window);
        let WindowSums { mut stacks, health, times, labels, by_workload } = self.sums.close();
        weights::scale(&mut stacks, &site_nanos, &times, self.method.wakers);
        let undecided;
        (window.usage, (window.rules, undecided)) = (by_workload, self.sums.selection.end_window());
        if let Some(nanos) = unattributed_nanos {
            window.usage.entry(Labels::from_iter([(labels::SERVICE_NAME, Frame::UNKNOWN)])).or_default().cpu_nanos +=
                nanos;
        }
        let notes = std::mem::take(&mut self.thread_names).notes();
        window.profiles.iter_mut().for_each(|profile| profile.notes.extend(notes.clone().map(Into::into)));
        window.probes.clone_from(&self.probe_names);
        window.health.merge(&health);
        for profile in window.profiles.iter_mut().filter(|it| it.kind == ProfileKind::Alloc) {
            let note = "stacks of Java's allocations were lost, so the total is too low";
            profile.notes.extend((health.lost(Loss::AllocationSample) > 0).then(|| note.into()));
        }
        self.table.count_losses(&mut window.health);
        self.spans.count_losses(&mut window.health);

        self.table.check_unconfirmed();
        self.maps.expire_exclusions();
        (self.sheds_syscalls, self.sheds_wait_stacks) = (next_shed >= Shed::Syscalls, next_shed >= Shed::WaitStacks);
        let sheds_caches = std::mem::take(&mut self.drops_caches) || next_shed >= Shed::Caches;
        if sheds_caches {
            self.scheduler.drop_unwind_rules();
            self.scheduler.keep_runtime_caches_within(0);
        }
        RawWindow {
            window,
            stacks,
            times,
            labels,
            events,
            clock_offset,
            undecided,
            is_last: fate == Fate::Last,
            sheds_caches,
        }
    }

    /// BPF says which thread lost a sample, but perf's ring only says how many were lost. Gives the CPU time that only
    /// those stand for.
    fn add_lost_samples(&mut self, window: &mut Window) -> Option<u64> {
        match (window.health.lost(Loss::CpuSample), self.method.sampler) {
            (0, _) | (_, Sampler::Bpf) => None,
            (_, Sampler::UnfilteredPerfRing) => {
                for profile in window.profiles.iter_mut().filter(|profile| profile.kind == ProfileKind::Cpu) {
                    profile.notes.push(
                        "perf's ring buffer dropped samples, some of which may be the target's, so the \
                             total may be too low; lower -F"
                            .into(),
                    );
                }
                None
            }
            (samples, Sampler::PerfRing) => {
                let (owner, weight) =
                    (Owner { threads: Threads::NOBODY, kind: StackKind::Cpu }, samples * self.period_nanos);
                self.sums.add_without_process(owner, StackId::LOST, None, Value { samples, weight });
                Some(if self.method.totals == Totals::Exact { 0 } else { weight })
            }
        }
    }

    /// `count` is of all that was sampled, by the kernel's counter.
    fn scale_to_count(&mut self, nth: usize, count: u64, includes_others: bool) -> EventScale {
        match std::mem::take(&mut self.sampled_events[nth]) {
            0 if !includes_others && count > 0 => {
                let owner = Owner { threads: Threads::NOBODY, kind: StackKind::Event(nth) };
                self.sums.add_without_process(owner, StackId::UNSAMPLED, None, Value { samples: 0, weight: count });
                EventScale::Factor(1.0)
            }
            sampled => EventScale::Factor(count as f64 / sampled.max(1) as f64),
        }
    }
}
