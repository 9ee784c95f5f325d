//! Adds each snapshot to the window, by what caused it.
//!
//! All that depends on the order of events is settled as a snapshot arrives. The rest waits until it is unwound.

use super::keys::{Owner, SlowEvent, SpanLink, StackId, StackKind, Threads, Waited};
use super::wait_log::{Ending, SampledWait, SampledWaker};
use super::wakers::{Waker, WakerFrames};
use super::{Aggregator, thread_names, time};
use crate::unwind::{RawFrame, Request, Slot};
use sojourn_capture::method::{Coverage, Sampler, Totals};
use sojourn_capture::{Basis, Blocked, Cause, Predecessor, RecentSites, Slow, Snapshot, Thread, Weight};
use sojourn_model::{Count, Frame, Loss, ProcessAddress, ProfileKind, Reason, Signal, StackEnd, Value, Wait};
use sojourn_process::Process;
use std::rc::Rc;

/// Java's largest array.
const MAX_ALLOCATION: u64 = 16 << 30;

/// A stack whose user-mode part, if it has one, is with a worker.
pub struct Unwinding {
    kernel: Vec<RawFrame>,
    /// The slot for that part, or how the stack ends without it.
    user: Result<Rc<Slot>, StackEnd>,
}

impl Unwinding {
    pub fn is_done(&self) -> bool {
        self.user.as_ref().map_or(true, |slot| slot.is_done())
    }
}

/// What the snapshot of a wait's end needs from other events.
#[derive(Default)]
struct WaitContext {
    /// The wait's time before the last window's end, which that window didn't get.
    unreported_nanos: u64,
    waker: Option<Waker>,
    predecessor: Option<Rc<Process>>,
}

struct Sample {
    process: Rc<Process>,
    thread: Thread,
    span: Option<SpanLink>,
    context: WaitContext,
}

pub struct PendingSample {
    sample: Sample,
    cause: Cause,
    stack: Unwinding,
    /// Where a waker's frames go.
    as_waker: Option<WakerFrames>,
}

fn signal_of(cause: &Cause) -> Signal {
    match cause {
        Cause::Cpu { .. } | Cause::Event { .. } => Signal::Cpu,
        // As with a wait, a probe's first address is one that a call returns to.
        Cause::Wait { .. } | Cause::Waker { .. } | Cause::Probe { .. } => Signal::OffCpu,
        Cause::SlowCall(_) => Signal::Syscalls,
        Cause::Growth { .. } | Cause::Allocation { .. } => Signal::Memory,
    }
}

/// From the arguments of HotSpot's function, which are in `rdi` and `rdx`.
fn allocation(snapshot: &Snapshot, hits: u64) -> Cause {
    let [class, bytes] = [5, 1].map(|register| snapshot.user.as_ref().map_or(0, |user| user.registers.0[register]));
    Cause::Allocation { bytes: bytes.min(MAX_ALLOCATION).saturating_mul(hits), class }
}

impl Aggregator {
    fn kernel_frames(&self, signal: Signal, snapshot: &Snapshot) -> Vec<RawFrame> {
        // All but a sample's first address are return addresses, which may lie past their function's end.
        let exact = usize::from(signal == Signal::Cpu);
        let frame = |(depth, address): (usize, &u64)| {
            let address = address.wrapping_sub(u64::from(depth >= exact));
            self.kernel_code.name(address).map_or(RawFrame::Kernel(address), RawFrame::KernelCode)
        };
        snapshot.kernel.iter().enumerate().map(frame).collect()
    }

    fn kernel_stack(&self, snapshot: &Snapshot) -> Vec<RawFrame> {
        let mut frames = self.kernel_frames(Signal::OffCpu, snapshot);
        frames.extend((snapshot.kernel_cut || frames.is_empty()).then_some(RawFrame::Marker(Frame::TRUNCATED)));
        frames
    }

    /// `unread` and `class` are as in a [`Request`].
    pub(super) fn start_unwinding(
        &mut self,
        signal: Signal,
        process: &Rc<Process>,
        snapshot: Snapshot,
        unread: Option<(ProcessAddress, usize)>,
        class: Option<u64>,
    ) -> Unwinding {
        let kernel = self.kernel_frames(signal, &snapshot);
        let user = match snapshot.user {
            _ if snapshot.kernel_cut => Err(StackEnd::CopyEnded),
            Some(_) => {
                Ok(self.scheduler.submit(process, Request { space: process.address_space(), snapshot, unread, class }))
            }
            None if kernel.is_empty() => Err(StackEnd::NoRule),
            None => Err(StackEnd::Root),
        };
        Unwinding { kernel, user }
    }

    /// Leaf first. A user-mode part that hasn't come is cut off.
    pub(super) fn finish_unwinding(&mut self, signal: Signal, stack: Unwinding) -> Vec<RawFrame> {
        let (mut frames, health) = (stack.kernel, &mut self.sums.health);
        let end = match stack.user.map(|slot| slot.take()) {
            Ok(Some(mut user)) => {
                health.lose(Loss::RuntimeFrames, user.is_incomplete.into());
                frames.append(&mut user.frames);
                user.end
            }
            Ok(None) => {
                health.lose(Loss::FileRead, 1);
                StackEnd::CopyEnded
            }
            Err(end) => end,
        };
        health.add(Count::Stacks(signal, end), 1);
        frames.extend((!end.is_whole()).then_some(RawFrame::Marker(Frame::TRUNCATED)));
        frames
    }

    fn is_unprofiled(&self, pid: u32) -> bool {
        !self.target.admits(pid) && (sojourn_process::is_alive(pid) || !self.table.is_leaving(pid))
    }

    fn hold_unprofiled_waker(&mut self, cause: &Cause, snapshot: &Snapshot) {
        if let &Cause::Waker { woken_tid, time, .. } = cause {
            let frames = Rc::new(self.kernel_stack(snapshot).into());
            self.wakers.hold(woken_tid, Waker { thread: None, frames, time, recent_sites: RecentSites::default() });
        }
    }

    pub(super) fn accept_stack(&mut self, cause: Cause, snapshot: Snapshot) {
        let mut thread = snapshot.thread;
        let cause = match cause {
            Cause::Probe { nth, hits } if nth < self.allocation_probes => allocation(&snapshot, hits),
            other => other,
        };
        let may_be_unprofiled = match cause {
            Cause::Cpu { .. } => self.method.sampler == Sampler::UnfilteredPerfRing,
            Cause::Event { nth, count, may_be_unprofiled } => {
                self.sampled_events.get_mut(nth).into_iter().for_each(|sum| *sum += count);
                may_be_unprofiled && self.method.coverage != Coverage::AllTasks
            }
            Cause::Wait { blocked: Some(blocked), .. } if self.sheds_wait_stacks => {
                self.open_waits.end(thread.tid, blocked.since);
                return;
            }
            Cause::Wait { .. } | Cause::Waker { .. } | Cause::SlowCall(_) if self.sheds_wait_stacks => return,
            Cause::Waker { .. } if thread.image.pid == 0 => return self.hold_unprofiled_waker(&cause, &snapshot),
            Cause::Probe { nth, hits } if thread.image.pid == 0 => {
                let stack = self.sums.intern(&self.kernel_stack(&snapshot));
                let owner = Owner { threads: Threads::IDLE, kind: StackKind::Probe(nth) };
                return self.sums.add_without_process(owner, stack, None, Value { samples: 1, weight: hits });
            }
            _ => false,
        };
        if may_be_unprofiled && self.is_unprofiled(thread.image.pid) {
            return;
        }
        let process = self.process_with_mappings(&thread);
        if self.sums.selection.excludes(&process, &thread) {
            self.sums.selection.used.discarded_stacks += 1;
            return self.hold_unprofiled_waker(&cause, &snapshot);
        }
        // Now, as the table forgets a thread's name at its exit.
        thread.name = thread.name.or_else(|| process.thread_name(thread.tid).map(|name| thread_names::padded(&name)));
        self.spans.notice(&process, &thread);
        self.inspector.notice(&process);
        self.sums.health.lose(Loss::SpanLink, snapshot.span.is_err().into());
        let (mut context, mut as_waker) = (WaitContext::default(), None);
        match cause {
            Cause::Wait { blocked, predecessor, queued, .. } => {
                if let Some(blocked) = blocked {
                    context.unreported_nanos = self.open_waits.end(thread.tid, blocked.since);
                    let has_waker = blocked.waker_weight_nanos > 0;
                    context.waker = has_waker.then(|| self.wakers.take(thread.tid, blocked.start)).flatten();
                }
                if let (Predecessor::Target(image), Some(_)) = (predecessor, queued) {
                    context.predecessor = Some(self.table.find_for_labels(image.pid, image.time));
                }
            }
            Cause::Waker { woken_tid, time, recent_sites } => {
                let (name, frames) =
                    (self.threads(&process, &thread).name, as_waker.insert(WakerFrames::default()).clone());
                let thread = Some((process.clone(), thread.tid, name));
                self.wakers.hold(woken_tid, Waker { thread, frames, time, recent_sites });
            }
            _ => {}
        }
        let span = snapshot.span.ok().flatten().map(SpanLink::from);
        let class = if let Cause::Allocation { class, .. } = cause { Some(class) } else { None };
        let stack = self.start_unwinding(signal_of(&cause), &process, snapshot, None, class);
        self.pending.push(PendingSample { sample: Sample { process, thread, span, context }, cause, stack, as_waker });
    }

    /// Adds the samples that are unwound, in their order.
    pub(super) fn add_unwound(&mut self) {
        self.add_pending(|pending| {
            let waker = pending.sample.context.waker.as_ref();
            pending.stack.is_done() && waker.is_none_or(|waker| waker.frames.get().is_some())
        });
    }

    /// Adds the rest without their user-mode frames. Only an on-CPU sample can wait for the next window, if there is one.
    pub(super) fn add_late(&mut self, is_last: bool) {
        self.add_pending(|pending| is_last || !matches!(pending.cause, Cause::Cpu { .. }));
    }

    fn add_pending(&mut self, is_ready: impl Fn(&PendingSample) -> bool) {
        let mut all = std::mem::take(&mut self.pending);
        for PendingSample { sample, cause, stack, as_waker } in all.extract_if(.., |pending| is_ready(pending)) {
            let kernel_frames = stack.kernel.len();
            let frames = self.finish_unwinding(signal_of(&cause), stack);
            // Their kernel stacks are only the way out, or the way to our hook.
            let skips_kernel = matches!(cause, Cause::SlowCall(_) | Cause::Growth { .. } | Cause::Allocation { .. });
            match as_waker {
                Some(slot) => drop(slot.set(frames)),
                None if skips_kernel && frames.len() == kernel_frames => {
                    self.add_sample(&sample, cause, StackId::TRUNCATED)
                }
                None => {
                    let stack = self.sums.intern(&frames[if skips_kernel { kernel_frames } else { 0 }..]);
                    self.add_sample(&sample, cause, stack);
                }
            }
        }
        all.shrink_to(256.max(2 * all.len()));
        self.pending = all;
    }

    fn add_sample(&mut self, sample: &Sample, cause: Cause, stack: StackId) {
        let &Sample { ref process, ref thread, span, .. } = sample;
        match cause {
            Cause::Cpu { samples } => {
                let value = Value { samples, weight: samples * self.period_nanos };
                self.add(process, thread, StackKind::Cpu, stack, span, value);
                if self.method.totals != Totals::Exact {
                    self.sums.usage(process, 0).cpu_nanos += value.weight;
                }
            }
            Cause::Event { nth, count, .. } => {
                self.add(process, thread, StackKind::Event(nth), stack, None, Value { samples: 1, weight: count });
            }
            Cause::Probe { nth, hits } => {
                self.add(process, thread, StackKind::Probe(nth), stack, None, Value { samples: 1, weight: hits });
            }
            Cause::Growth { bytes } | Cause::Allocation { bytes, .. } => {
                let is_growth = matches!(cause, Cause::Growth { .. });
                let kind = StackKind::Memory(if is_growth { ProfileKind::Growth } else { ProfileKind::Alloc });
                self.add(process, thread, kind, stack, None, Value { samples: 0, weight: bytes });
            }
            Cause::Wait { blocked, woken_from, queued, throttled, predecessor, slow } => {
                blocked.into_iter().for_each(|blocked| self.add_blocked(sample, blocked, stack));
                let after = woken_from.map(|(wait, awaited, nanos)| self.waited(wait, awaited, nanos));
                let span = span.map(|span| SpanLink { after, ..span });
                let wait = |reason, basis| StackKind::Wait(Waited { basis, ..Wait::new(reason).into() });
                if let Some(Weight { nanos, basis }) = queued {
                    sample.context.predecessor.iter().for_each(|process| self.sums.keep_labels_of(process));
                    let id = sample.context.predecessor.as_ref().map_or(Threads::NOBODY.process, |process| process.id);
                    let kind = match predecessor {
                        Predecessor::None => wait(Reason::RunQueue, basis),
                        _ => StackKind::QueuedBehind(id, basis),
                    };
                    self.add(process, thread, kind, stack, span, time(nanos));
                }
                if let Some(Weight { nanos, basis }) = throttled {
                    self.add(process, thread, wait(Reason::Throttled, basis), stack, span, time(nanos));
                }
                slow.into_iter().for_each(|slow| self.add_slow(sample, slow, stack, span));
            }
            Cause::SlowCall(slow) => self.add_slow(sample, slow, stack, span),
            // It is added with the wait that it ended.
            Cause::Waker { .. } => {}
        }
    }

    fn add_wakeup(
        &mut self,
        sample: &Sample,
        blocked: Blocked,
        waited: Waited,
        stack: StackId,
    ) -> Option<SampledWaker> {
        let waker = sample.context.waker.as_ref();
        let thread = waker.and_then(|waker| waker.thread.as_ref());
        thread.iter().for_each(|(process, ..)| self.sums.keep_labels_of(process));
        let frames = waker.and_then(|waker| waker.frames.get());
        let waker_stack = frames.and_then(|frames| self.sums.stacks.intern(frames)).unwrap_or(StackId::EMPTY);
        let (id, threads) =
            thread.map(|(it, tid, name)| ((it.id, *tid), Threads { process: it.id, name: name.clone() })).unzip();
        let nanos = if waited.basis == Basis::Exact { blocked.nanos } else { blocked.waker_weight_nanos };
        let kind = StackKind::Wakeup { waited, waker: threads, waker_stack };
        self.add(&sample.process, &sample.thread, kind, stack, sample.span, time(nanos));
        let stack = (waker_stack != StackId::EMPTY).then_some(waker_stack)?;
        let waits_here_too =
            matches!(waited.basis, Basis::Site(_)) && waker?.recent_sites.include_latest(blocked.recent_sites);
        Some(SampledWaker { thread: id, stack, waits_here_too })
    }

    fn add_blocked(&mut self, sample: &Sample, blocked: Blocked, stack: StackId) {
        let waited =
            Waited { basis: blocked.weight.basis, ..self.waited(blocked.wait, blocked.awaited, blocked.nanos) };
        let nanos = blocked.weight.nanos + sample.context.unreported_nanos;
        self.add(&sample.process, &sample.thread, StackKind::Wait(waited), stack, sample.span, time(nanos));
        let waker = (blocked.waker_weight_nanos > 0).then(|| self.add_wakeup(sample, blocked, waited, stack)).flatten();
        let ending = Ending::Ended { nanos: blocked.nanos, weight_nanos: nanos.max(blocked.nanos) };
        let thread = (sample.process.id, sample.thread.tid);
        self.sums.stacks.log.add(SampledWait { thread, waited, ending, stack, waker });
    }

    fn add_slow(&mut self, sample: &Sample, slow: Slow, stack: StackId, span: Option<SpanLink>) {
        if slow.nanos > 0 && !self.sheds_wait_stacks {
            let (threads, tid) = (self.threads(&sample.process, &sample.thread), sample.thread.tid);
            let is_long = self.waited(slow.wait, slow.awaited, slow.nanos).is_long;
            self.sums.add_slow(&sample.process, SlowEvent { threads, tid, slow, is_long, span, stack });
        }
    }
}
