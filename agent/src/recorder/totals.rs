//! Adds what the kernel has summed up: threads' time, system calls and probes' hits.

use super::{Recorder, time};
use crate::raw::{Entry, Spent, What};
use crate::sums::LOST;
use sojourn_capture::{Activity, CallResult, Calls, ProbeHits};
use sojourn_model::{Frame, Shed, Usage, Value};
use std::sync::Arc;

impl Recorder {
    pub(super) fn record_activity(&mut self, mut activity: Activity) {
        let thread = &activity.thread;
        let process = self.process(thread);
        if self.selection().excludes(&process, thread) {
            return;
        }
        if thread.tid == thread.image.pid {
            process.check_cgroups(thread.cgroups);
        }
        if activity.lives_on {
            self.spans.notice(&process, thread);
            self.sums.keep_labels_of(&process);
        }
        let samples = activity.lost_samples;
        self.add(&process, thread, What::Cpu, LOST, Value { samples, weight: samples * self.period_nanos });
        for (nth, count) in activity.lost_events.into_iter().enumerate() {
            self.add(&process, thread, What::Event(nth), LOST, Value { samples: 0, weight: count });
        }
        for &(wait, nanos) in &activity.lost_waits {
            self.add(&process, thread, What::Wait(wait.into()), LOST, time(nanos));
        }
        let threads = Self::threads(&process, thread);
        for (nth, count) in activity.events.into_iter().enumerate() {
            self.sums.enter(&process, &threads, Spent::Event(nth), Entry::of(count));
        }
        self.sums.stacks.log.add_cpu_time((process.id, thread.tid), activity.cpu_nanos);
        if !self.method.exact_cpu_time {
            self.sums.usage(&process, 0).cpu_nanos += samples * self.period_nanos;
            return;
        }
        if self.shed >= Shed::Syscalls {
            activity.lost_calls = Default::default();
        }
        add_to_usage(self.sums.usage(&process, 0), &activity, &self.counted_events);
        let on_cpu = [
            (Spent::Cpu, activity.cpu_nanos),
            (Spent::Steal, activity.steal_nanos),
            (Spent::Interrupt, activity.interrupt_nanos),
        ];
        for (spent, nanos) in on_cpu {
            self.sums.enter(&process, &threads, spent, Entry::of(nanos));
        }
        let parts = [&activity.waits, &activity.sampled_waits, &activity.unobserved_waits];
        let ended_earlier = parts[1].iter().filter(|(wait, _)| parts[0].iter().all(|(other, _)| other != wait));
        for &(wait, _) in parts[0].iter().chain(ended_earlier) {
            let [nanos, sampled_nanos, unobserved_nanos] =
                parts.map(|part| part.iter().find(|(its, _)| *its == wait).map_or(0, |&(_, nanos)| nanos));
            self.sums.enter(&process, &threads, Spent::Wait(wait), Entry { nanos, sampled_nanos, unobserved_nanos });
        }
    }

    pub(super) fn record_calls(&mut self, calls: Calls) {
        let process = self.table.find(calls.image.pid, calls.image.time);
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

    pub(super) fn record_hits(&mut self, ProbeHits { image, nth, group, hits }: &ProbeHits) {
        let usage = match image.pid {
            0 => &mut self.sums.idle,
            pid => self.sums.usage(&self.table.find(pid, image.time), 1),
        };
        usage.probes.entry(self.probe_names[*nth].clone()).or_default().add(group, hits);
    }
}

fn add_to_usage(usage: &mut Usage, activity: &Activity, counted_events: &[Arc<str>]) {
    usage.cpu_nanos += activity.cpu_nanos;
    usage.steal_nanos += activity.steal_nanos;
    usage.interrupt_nanos += activity.interrupt_nanos;
    usage.runqueue.merge(&activity.runqueue);
    for &(wait, nanos) in &activity.waits {
        *usage.wait_nanos.entry(wait).or_default() += nanos;
    }
    for (name, count) in counted_events.iter().zip(activity.counts) {
        count.into_iter().for_each(|count| *usage.events.entry(name.clone()).or_default() += count);
    }
    if let (calls @ 1.., nanos) = activity.lost_calls {
        let lost = usage.syscalls.entry(Frame::LOST.into()).or_default();
        lost.untimed += calls;
        lost.ok.sum_nanos += nanos;
    }
}
