//! Adds a snapshot, by what caused it.

use super::{Marked, Recorder, time};
use crate::idle::{Ending, SampledWait, SampledWaker};
use crate::raw::{Owner, RawFrame, Threads, Waited, What};
use crate::{links::Mark, wakers::Waker};
use sojourn_capture::{Basis, Blocked, Cause, Predecessor, Slow, Snapshot, Thread, Weight};
use sojourn_model::{Count, Frame, Loss, Reason, Signal, Value, Wait};
use sojourn_process::Process;
use std::rc::Rc;

impl Recorder {
    fn is_stranger(&self, pid: u32) -> bool {
        !self.target.admits(pid) && (sojourn_process::is_alive(pid) || !self.table.is_leaving(pid))
    }

    fn hold_stranger(&mut self, woken_tid: u32, snapshot: &Snapshot<'_>, time: u64) {
        self.wakers.hold(woken_tid, Waker { frames: self.walker.kernel_frames(snapshot), time, ..Waker::default() });
    }

    pub(super) fn record_stack(&mut self, cause: Cause, snapshot: &Snapshot<'_>) {
        let thread = &snapshot.thread;
        let (signal, may_be_stranger) = match cause {
            Cause::Cpu { .. } => (Signal::Cpu, self.method.samples_strangers),
            Cause::Event { nth, count, may_be_stranger } => {
                self.sampled_events.get_mut(nth).into_iter().for_each(|sum| *sum += count);
                (Signal::Cpu, may_be_stranger && !self.method.all_are_targets)
            }
            Cause::Waker { woken_tid, time, .. } if thread.image.pid == 0 => {
                return self.hold_stranger(woken_tid, snapshot, time);
            }
            Cause::Probe { nth, hits } if thread.image.pid == 0 => {
                let (owner, frames) =
                    (Owner { threads: Threads::IDLE, what: What::Probe(nth) }, self.walker.kernel_frames(snapshot));
                return self.sums.add_without_process(owner, &frames, Value { samples: 1, weight: hits });
            }
            // As with a wait, its first address is one that a call returns to.
            Cause::Wait { .. } | Cause::Waker { .. } | Cause::Probe { .. } => (Signal::OffCpu, false),
            Cause::SlowCall(_) => (Signal::Syscalls, false),
        };
        if may_be_stranger && self.is_stranger(thread.image.pid) {
            return;
        }
        let process = self.process(thread);
        if self.selection().excludes(&process, thread) {
            self.selection().used.discarded_stacks += 1;
            if let Cause::Waker { woken_tid, time, .. } = cause {
                self.hold_stranger(woken_tid, snapshot, time);
            }
            return;
        }
        let (frames, end) = self.walker.frames(signal, &process, snapshot);
        self.sums.health.add(Count::Stacks(signal, end), 1);
        self.spans.notice(&process, thread);
        self.sums.health.lose(Loss::SpanLink, snapshot.span.is_err().into());
        let mark = snapshot.span.ok().flatten().map(Mark::from);
        match cause {
            Cause::Cpu { samples } => {
                let value = Value { samples, weight: samples * self.period_nanos };
                self.add_marked(&process, thread, What::Cpu, (&frames, mark), value);
                if !self.method.exact_cpu_time {
                    self.sums.usage(&process, 0).cpu_nanos += samples * self.period_nanos;
                }
            }
            Cause::Event { nth, count, .. } => {
                self.add(&process, thread, What::Event(nth), &frames, Value { samples: 1, weight: count });
            }
            Cause::Probe { nth, hits } => {
                self.add(&process, thread, What::Probe(nth), &frames, Value { samples: 1, weight: hits });
            }
            Cause::Wait { blocked, woken_from, queued: in_queue, throttled, predecessor, slow } => {
                blocked.into_iter().for_each(|blocked| self.record_blocked(&process, thread, blocked, (&frames, mark)));
                let after = woken_from.map(|(wait, awaited, nanos)| self.waited(wait, awaited, nanos));
                let queued = (&frames[..], mark.map(|mark| Mark { after, ..mark }));
                if let Some(Weight { nanos, basis }) = in_queue {
                    let what = self.queued_behind(predecessor, basis);
                    self.add_marked(&process, thread, what, queued, time(nanos));
                }
                if let Some(Weight { nanos, basis }) = throttled {
                    let what = What::Wait(Waited { basis, ..Wait::new(Reason::Throttled).into() });
                    self.add_marked(&process, thread, what, queued, time(nanos));
                }
                slow.into_iter().for_each(|slow| self.record_slow(&process, thread, slow, queued));
            }
            Cause::Waker { woken_tid, time, recent_sites } => {
                let name = Self::threads(&process, thread).name;
                self.wakers
                    .hold(woken_tid, Waker { thread: Some((process, thread.tid, name)), frames, time, recent_sites });
            }
            Cause::SlowCall(slow) => {
                // Its kernel stack is only the way out.
                let user = frames.get(snapshot.kernel.len()..).filter(|user| !user.is_empty());
                self.record_slow(&process, thread, slow, (user.unwrap_or(&[RawFrame::Marker(Frame::TRUNCATED)]), mark));
            }
        }
    }

    fn queued_behind(&mut self, predecessor: Predecessor, basis: Basis) -> What {
        match predecessor {
            Predecessor::None => What::Wait(Waited { basis, ..Wait::new(Reason::RunQueue).into() }),
            Predecessor::NotProfiled => What::QueuedBehind(Threads::NOBODY.process, basis),
            Predecessor::Target(image) => {
                let process = self.table.find(image.pid, image.time);
                self.sums.keep_labels_of(&process);
                What::QueuedBehind(process.id, basis)
            }
        }
    }

    fn record_waker(
        &mut self,
        (process, thread): (&Rc<Process>, &Thread),
        (blocked, waited): (Blocked, Waited),
        (frames, mark): Marked<'_>,
    ) -> Option<SampledWaker> {
        let Waker { thread: waker, frames: mut joined, recent_sites, .. } =
            self.wakers.take(thread.tid, blocked.start).unwrap_or_default();
        waker.iter().for_each(|(process, ..)| self.sums.keep_labels_of(process));
        let (id, waker) = waker.map(|(it, tid, name)| ((it.id, tid), Threads { process: it.id, name })).unzip();
        let waker_frames = joined.len();
        joined.extend_from_slice(frames);
        let what = What::Wakeup { waited, waker, waker_frames };
        let nanos = if waited.basis == Basis::Exact { blocked.nanos } else { blocked.waker_weight_nanos };
        self.add_marked(process, thread, what, (&joined, mark), time(nanos));
        let stack = self.sums.stacks.log_stack(&joined[..waker_frames]).filter(|_| waker_frames > 0)?;
        let waits_here_too =
            matches!(waited.basis, Basis::Site(_)) && recent_sites.include_latest(blocked.recent_sites);
        Some(SampledWaker { thread: id, stack, waits_here_too })
    }

    fn record_blocked(&mut self, process: &Rc<Process>, thread: &Thread, blocked: Blocked, stack: Marked<'_>) {
        let waited =
            Waited { basis: blocked.weight.basis, ..self.waited(blocked.wait, blocked.awaited, blocked.nanos) };
        let nanos = blocked.weight.nanos + self.open_waits.end(thread.tid, blocked.since);
        self.add_marked(process, thread, What::Wait(waited), stack, time(nanos));
        let has_waker = blocked.waker_weight_nanos > 0;
        let waker = has_waker.then(|| self.record_waker((process, thread), (blocked, waited), stack)).flatten();
        if let Some(stack) = self.sums.stacks.log_stack(stack.0) {
            let ending = Ending::Ended { nanos: blocked.nanos, weight_nanos: nanos.max(blocked.nanos) };
            let thread = (process.id, thread.tid);
            self.sums.stacks.log.waits.push(SampledWait { thread, waited, ending, stack, waker });
        }
    }

    fn record_slow(&mut self, process: &Rc<Process>, thread: &Thread, slow: Slow, (frames, mark): Marked<'_>) {
        let (is_long, length) = (self.waited(slow.wait, slow.awaited, slow.nanos).is_long, time(slow.nanos));
        self.add(process, thread, What::Slow { tid: thread.tid, slow: slow.into(), is_long, mark }, frames, length);
    }
}
