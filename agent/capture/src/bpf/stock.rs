//! Reads the totals that the programs keep: each thread's, and the histograms of system calls and of probes.

use super::{Bpf, Error, estimates::Stretch, lock, records};
use crate::abi::{self, Control, Report};
use crate::event::Event;
use crate::handover::{Handover, in_step};
use crate::probes::Tables;
use std::io::{BufRead, BufReader, Read};
use std::mem::offset_of;

/// Why the kernel's totals are read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Occasion {
    /// The budget has changed the time slices.
    NewShare,
    Window,
    /// Nothing of it may be left for a later one.
    LastWindow,
}

/// The moment at which the totals were read.
#[derive(Clone, Copy)]
pub struct Stock {
    pub sealed_at: u64,
    time: u64,
    closed: u64,
    is_sliced: bool,
    occasion: Occasion,
}

impl Bpf {
    pub fn histograms_are_filling(&self) -> bool {
        self.histograms.are_filling(&self.control) || self.probes.as_ref().is_some_and(Tables::are_filling)
    }

    /// Gives the time at which the programs turned to the other halves.
    fn seal(&mut self, handover: Option<&Handover>) -> u64 {
        let (calls, probes) = (self.histograms.seal(self.control.clone()), self.probes.as_mut().map(Tables::seal));
        in_step(handover, move || {
            calls();
            probes.into_iter().for_each(|seal| seal());
        })
    }

    pub fn awaits_slice(&self) -> bool {
        let (hooks, now) = (lock(&self.hooks), crate::now());
        self.stretch.as_ref().is_some_and(|it| !it.has_had_a_slice(now, hooks.calls.closed_nanos(now)))
    }

    pub fn has_new_share(&self) -> bool {
        lock(&self.hooks).wants_stock
    }

    /// Ends the current epoch of histograms. It can be collected once the processes in it are known.
    pub fn seal_histograms(&mut self) {
        self.seal(None);
        self.histograms.await_writers();
    }

    pub fn collect_histograms(&mut self, deliver: &mut impl FnMut(Event<'_>)) {
        self.histograms.collect(|calls, group| match (&mut self.stretch, group) {
            // The budget's own probe.
            _ if calls.image.pid == 0 => {}
            (Some(stretch), Some(group)) => stretch.hold(calls, group),
            (stretch, _) => {
                stretch.iter_mut().for_each(|stretch| stretch.note_exact(&calls));
                deliver(Event::Calls(calls));
            }
        });
        if let Some(probes) = &mut self.probes {
            probes.collect(|hits| deliver(Event::ProbeHits(hits)));
            probes.take_lost_stacks().for_each(|(nth, hits)| deliver(Event::LostProbeStacks { nth, hits }));
        }
    }

    /// Reports every thread's totals, and seals the histograms. [`finish_stock`](Self::finish_stock) must follow.
    pub fn begin_stock(
        &mut self,
        occasion: Occasion,
        handover: Option<&Handover>,
        deliver: &mut impl FnMut(Event<'_>),
    ) -> (Stock, Result<(), Error>) {
        let mut hooks = lock(&self.hooks);
        // A thread's calls and its CPU time must be those of the same slices.
        if self.stretch.is_some() {
            hooks.pause_calls();
        }
        let waits_are_whole = !hooks.waits.is_sliced() && hooks.waits.is_open();
        let waits_closed = hooks.waits.closed_nanos(crate::now());
        drop(hooks);

        let reported = self.report_threads(occasion, deliver);
        let sealed_at = self.seal(handover);

        let mut hooks = lock(&self.hooks);
        let now = crate::now();
        // The iterator has now caught up with every thread.
        if waits_are_whole && hooks.waits.closed_nanos(now) == waits_closed && reported.is_ok() {
            self.control.set(offset_of!(Control, waits_sliced), 0);
        }
        let stock = Stock {
            time: now,
            sealed_at,
            closed: hooks.calls.closed_nanos(now),
            is_sliced: hooks.resume_calls(),
            occasion,
        };
        drop(hooks);
        self.histograms.await_writers();
        (stock, reported)
    }

    /// Delivers the calls, once the processes that made them are known.
    pub fn finish_stock(&mut self, stock: &Stock, deliver: &mut impl FnMut(Event<'_>)) {
        self.collect_histograms(deliver);
        let Stock { time, closed, is_sliced, occasion, .. } = *stock;
        let goes_on = |it: &Stretch| is_sliced && occasion != Occasion::LastWindow && !it.has_had_a_slice(time, closed);
        if let Some(stretch) = self.stretch.take_if(|stretch| !goes_on(stretch)) {
            self.stretch = (is_sliced && occasion != Occasion::LastWindow).then(|| stretch.next(time, closed));
            let added_nanos = lock(&self.hooks).added.nanos();
            stretch
                .end(time, closed, added_nanos, !self.ledger.is_sliced)
                .for_each(|calls| deliver(Event::Calls(calls)));
        }
        if is_sliced {
            self.stretch.get_or_insert_with(|| Stretch::new(time, closed));
        }
    }

    fn report_threads(&mut self, occasion: Occasion, deliver: &mut impl FnMut(Event<'_>)) -> Result<(), Error> {
        let claim_nanos = match occasion {
            Occasion::NewShare => u64::MAX,
            Occasion::Window => self.governor.period(),
            Occasion::LastWindow => 0,
        };
        let mut output = BufReader::with_capacity(64 << 10, self.iterate(claim_nanos)?);
        let (mut report, mut context): (Report, abi::Context) = bytemuck::Zeroable::zeroed();
        while !output.fill_buf()?.is_empty() {
            output.read_exact(bytemuck::bytes_of_mut(&mut report))?;
            self.ledger.is_sliced = self.control.get(offset_of!(Control, waits_sliced)) != 0;
            deliver(Self::activity(&mut self.ledger, &mut self.stretch, &report));
            if report.claimed != 0 {
                output.read_exact(bytemuck::bytes_of_mut(&mut context))?;
                deliver(Event::OpenWait(records::open_wait(&report, &context)));
            }
        }
        self.ledger.forget_silent_threads(crate::now());
        Ok(())
    }
}
