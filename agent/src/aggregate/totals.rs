//! Adds what the kernel has summed up: threads' time, system calls and probes' hits.

use super::keys::{StackId, StackKind, TimeKind, TimeSum};
use super::{Aggregator, time};
use sojourn_capture::{Activity, CallResult, Calls, ProbeHits, WaitTime, method::Totals};
use sojourn_model::{Frame, ProfileKind, Usage, Value, Wait};
use std::sync::Arc;

impl Aggregator {
    pub(super) fn add_activity(&mut self, activity: &Activity) {
        let thread = &activity.thread;
        let process = self.process(thread);
        if activity.lives_on {
            self.table.confirm(process.pid);
        }
        if self.sums.selection.excludes(&process, thread) {
            return;
        }
        if thread.tid == thread.image.pid {
            process.check_cgroups(thread.cgroups);
        }
        if activity.lives_on {
            self.spans.notice(&process, thread);
            self.inspector.notice(&process);
            self.sums.keep_labels_of(&process);
        }
        activity.memory.into_iter().for_each(|memory| self.memory.note(&process, memory));
        let lost_cpu = Value { samples: activity.lost_samples, weight: activity.lost_samples * self.period_nanos };
        self.add(&process, thread, StackKind::Cpu, StackId::LOST, None, lost_cpu);
        let lost_growth = Value { samples: 0, weight: activity.lost_growth };
        self.add(&process, thread, StackKind::Memory(ProfileKind::Growth), StackId::LOST, None, lost_growth);
        for (nth, count) in activity.lost_events.into_iter().enumerate() {
            self.add(&process, thread, StackKind::Event(nth), StackId::LOST, None, time(count));
        }
        let threads = self.threads(&process, thread);
        for (nth, count) in activity.events.into_iter().enumerate() {
            self.sums.add_time(&process, &threads, TimeKind::Event(nth), TimeSum::of(count));
        }
        self.sums
            .stacks
            .log
            .add_cpu_time((process.id, thread.tid), if thread.tid == 0 { 0 } else { activity.cpu_nanos });
        let is_exact = self.method.totals == Totals::Exact;
        for (mut wait, WaitTime { nanos, mut sampled_nanos, mut unobserved_nanos, lost_nanos }) in activity.waits() {
            // The agent's own waits take no stacks. All that it blocks for is work to come.
            if process.pid == self.own_pid {
                wait = Wait { idle: wait.idle || !wait.reason.is_never_idle(), ..wait };
                (sampled_nanos, unobserved_nanos) = (nanos, 0);
            }
            self.add(&process, thread, StackKind::Wait(wait.into()), StackId::LOST, None, time(lost_nanos));
            if is_exact {
                self.sums.add_time(
                    &process,
                    &threads,
                    TimeKind::Wait(wait),
                    TimeSum { nanos, sampled_nanos, unobserved_nanos },
                );
            }
            if is_exact && nanos > 0 {
                *self.sums.usage(&process, 0).wait_nanos.entry(wait).or_default() += nanos;
            }
        }
        let usage = self.sums.usage(&process, 0);
        if !is_exact {
            usage.cpu_nanos += lost_cpu.weight;
            return;
        }
        add_to_usage(usage, activity, &self.counted_events);
        if let ([calls @ (1..), nanos], false) = (activity.lost_calls, self.sheds_syscalls) {
            let lost = usage.syscalls.entry(Frame::LOST.into()).or_default();
            lost.untimed += calls;
            lost.ok.sum_nanos += nanos;
        }
        let on_cpu = [
            (TimeKind::Cpu, activity.cpu_nanos),
            (TimeKind::Steal, activity.steal_nanos),
            (TimeKind::Interrupt, activity.interrupt_nanos),
        ];
        for (kind, nanos) in on_cpu {
            self.sums.add_time(&process, &threads, kind, TimeSum::of(nanos));
        }
    }

    pub(super) fn add_calls(&mut self, calls: Calls) {
        let process = self.table.find_for_labels(calls.image.pid, calls.image.time);
        let usage = self.sums.usage(&process, 1).syscalls.entry(Arc::from(calls.name)).or_default();
        usage.untimed += calls.untimed;
        usage.estimate.merge(&calls.estimate);
        match calls.result {
            CallResult::Ok => usage.ok.merge(&calls.durations),
            CallResult::Unknown => usage.unknown.merge(&calls.durations),
            CallResult::Failed(errno) => {
                usage.failed.merge(&calls.durations);
                *usage.errors.entry(errno.into()).or_default() += calls.durations.count() + calls.untimed;
            }
        }
    }

    pub(super) fn add_hits(&mut self, ProbeHits { image, nth, group, hits }: &ProbeHits) {
        let usage = match image.pid {
            0 => &mut self.sums.idle,
            pid => self.sums.usage(&self.table.find_for_labels(pid, image.time), 1),
        };
        usage.probes.entry(self.probe_names[*nth].clone()).or_default().add(group, hits);
    }
}

fn add_to_usage(usage: &mut Usage, activity: &Activity, counted_events: &[Arc<str>]) {
    usage.cpu_nanos += activity.cpu_nanos;
    usage.steal_nanos += activity.steal_nanos;
    usage.interrupt_nanos += activity.interrupt_nanos;
    activity.runqueue.add_to(&mut usage.runqueue);
    for (name, count) in counted_events.iter().zip(activity.counts) {
        count.into_iter().for_each(|count| *usage.events.entry(name.clone()).or_default() += count);
    }
}
