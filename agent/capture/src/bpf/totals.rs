//! Reads the totals that the programs keep: each thread's, and the histograms of system calls and of probes.

use super::{Bpf, Error, estimates::Stretch, records};
use crate::event::Event;
use crate::handover::{Handover, in_step};
use crate::probes::Tables;
use sojourn_abi::{self as abi, Control, Report};
use std::io::{BufRead, BufReader, Read};
use std::{fs::File, mem::offset_of, time::Duration};

/// More than the kernel's own buffer, so that each read takes whole reports and leaves none behind.
const ITERATOR_BYTES: usize = 64 << 10;

/// Why the kernel's totals are read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trigger {
    /// The budget has changed the time slices.
    NewShare,
    Window,
    /// Nothing of it may be left for a later one.
    LastWindow,
}

/// A pass of the task iterator that is under way.
pub struct ThreadPass {
    trigger: Trigger,
    output: Result<BufReader<File>, Error>,
    /// How long the scheduler's programs had been detached, unless they run in time slices.
    waits_closed: Option<u64>,
}

impl ThreadPass {
    pub fn error(&self) -> Option<&Error> {
        self.output.as_ref().err()
    }
}

/// The moment at which the histograms were sealed.
#[derive(Clone, Copy)]
pub struct Sealed {
    pub at: u64,
    time: u64,
    closed: u64,
    is_sliced: bool,
    trigger: Trigger,
}

impl Bpf {
    pub fn histograms_are_filling(&self) -> bool {
        self.histograms.are_filling(&self.control) || self.probes.as_ref().is_some_and(Tables::are_filling)
    }

    /// Gives the time at which the programs turned to the other halves.
    fn seal(&mut self, handover: Option<&Handover>) -> u64 {
        let (calls, probes) = (self.histograms.seal(self.control.clone()), self.probes.as_mut().map(Tables::seal));
        let time = in_step(handover, move || {
            calls();
            probes.into_iter().for_each(|seal| seal());
        });
        self.grace_period.iter().for_each(|it| it.start());
        time
    }

    pub fn awaits_slice(&self) -> bool {
        let (hooks, now) = (self.hooks.lock(), crate::now());
        self.stretch.as_ref().is_some_and(|it| !it.has_had_a_slice(now, hooks.calls.closed_nanos(now)))
    }

    pub fn has_new_share(&self) -> bool {
        self.hooks.try_lock().is_some_and(|hooks| hooks.wants_totals)
    }

    /// Ends the current epoch of histograms. It can be collected once no program writes to it, and the processes in it are known.
    pub fn seal_histograms(&mut self) {
        self.seal(None);
    }

    pub fn writers_end_within(&self, timeout: Duration) -> bool {
        self.grace_period.as_ref().is_none_or(|it| it.ends_within(timeout))
    }

    pub fn collect_histograms(&mut self, deliver: &mut impl FnMut(Event)) {
        if self.grace_period.is_none() {
            return;
        }
        self.histograms.collect(|calls, group| match (&mut self.stretch, group) {
            // The budget's own probe.
            _ if calls.image.pid == 0 => {}
            (Some(stretch), Some(group)) => stretch.hold(calls, group),
            (stretch, _) => {
                stretch.iter_mut().for_each(|stretch| stretch.note_exact(&calls));
                deliver(Event::Calls(calls.into()));
            }
        });
        if let Some(probes) = &mut self.probes {
            probes.collect(|hits| deliver(Event::ProbeHits(hits.into())));
            probes.take_lost_stacks().for_each(|(nth, hits)| deliver(Event::LostProbeStacks { nth, hits }));
        }
    }

    /// Starts to read every thread's totals. [`read_threads`](Self::read_threads), [`seal_totals`](Self::seal_totals) and
    /// [`finish_totals`](Self::finish_totals) must follow.
    pub fn begin_totals(&mut self, trigger: Trigger) -> ThreadPass {
        let mut hooks = self.hooks.lock();
        // A thread's calls and its CPU time must be those of the same slices.
        if self.stretch.is_some() {
            hooks.pause_calls();
        }
        let waits_are_whole = !hooks.waits.is_sliced() && hooks.waits.is_open();
        let waits_closed = waits_are_whole.then(|| hooks.waits.closed_nanos(crate::now()));
        drop(hooks);
        let claim_nanos = match trigger {
            Trigger::NewShare => u64::MAX,
            Trigger::Window => self.governor.start_claims(),
            Trigger::LastWindow => 0,
        };
        let output = self.iterate(claim_nanos).map(|file| BufReader::with_capacity(ITERATOR_BYTES, file));
        ThreadPass { trigger, output, waits_closed }
    }

    /// Reports some more threads, and gives whether any are left.
    pub fn read_threads(&mut self, pass: &mut ThreadPass, deliver: &mut impl FnMut(Event)) -> bool {
        let Ok(output) = &mut pass.output else { return false };
        self.report_threads(output, deliver).map_err(|error| pass.output = Err(error)).unwrap_or(false)
    }

    pub fn seal_totals(&mut self, pass: ThreadPass, handover: Option<&Handover>) -> Sealed {
        let at = self.seal(handover);
        let (mut hooks, now) = (self.hooks.lock(), crate::now());
        // The iterator has now caught up with every thread.
        if pass.waits_closed == Some(hooks.waits.closed_nanos(now)) && pass.output.is_ok() {
            self.control.set(offset_of!(Control, waits_sliced), 0);
        }
        self.threads.forget_silent_threads(now);
        let closed = hooks.calls.closed_nanos(now);
        Sealed { at, time: now, closed, is_sliced: hooks.resume_calls(), trigger: pass.trigger }
    }

    /// Delivers the calls, once the processes that made them are known.
    pub fn finish_totals(&mut self, sealed: Sealed, deliver: &mut impl FnMut(Event)) {
        self.collect_histograms(deliver);
        let Sealed { time, closed, is_sliced, trigger, .. } = sealed;
        let goes_on = |it: &Stretch| is_sliced && trigger != Trigger::LastWindow && !it.has_had_a_slice(time, closed);
        if let Some(stretch) = self.stretch.take_if(|stretch| !goes_on(stretch)) {
            self.stretch = (is_sliced && trigger != Trigger::LastWindow).then(|| stretch.next(time, closed));
            let added_nanos = self.hooks.lock().added.nanos();
            stretch
                .end(time, closed, added_nanos, !self.threads.is_sliced)
                .for_each(|calls| deliver(Event::Calls(calls.into())));
        }
        if is_sliced {
            self.stretch.get_or_insert_with(|| Stretch::new(time, closed));
        }
    }

    fn report_threads(&mut self, output: &mut BufReader<File>, deliver: &mut impl FnMut(Event)) -> Result<bool, Error> {
        let has_more = !output.fill_buf()?.is_empty();
        let (mut report, mut context): (Report, abi::Context) = bytemuck::Zeroable::zeroed();
        while !output.buffer().is_empty() {
            output.read_exact(bytemuck::bytes_of_mut(&mut report))?;
            self.threads.is_sliced = self.control.get(offset_of!(Control, waits_sliced)) != 0;
            self.governor.note_open_wait(report.open_until_ns.saturating_sub(report.open_since_ns));
            deliver(Self::activity(&mut self.stretch, self.threads.advance(&report)));
            if report.claimed != 0 {
                output.read_exact(bytemuck::bytes_of_mut(&mut context))?;
                deliver(Event::OpenWait(records::open_wait(&report, &context).into()));
            }
        }
        Ok(has_more)
    }
}
