//! The kernel side. A [`Capture`] opens perf events and BPF programs for a [`Target`], and yields [`Event`]s in
//! time order. It knows nothing of files, names or windows.
//!
//! [`Host`] holds the facts that explain a refusal.

mod activity;
mod arch;
mod bpf;
mod btf;
mod cpus;
mod event;
mod eventfd;
pub mod extra_events;
mod handover;
pub mod host;
pub mod method;
mod perf;
pub mod probes;
mod start;
mod syscalls;
mod target;
mod thread;

pub use activity::{Activity, ProcessMemory, WaitTime};
pub use bpf::{OBJECT as BPF_OBJECT, ProcessMaps};
pub use cpus::online_cpus;
pub use event::{
    Basis, Blocked, CallResult, Calls, Cause, Event, EventTotal, KernelCode, OpenWait, Predecessor, ProbeHits,
    RecentSites, SiteId, Slow, Snapshot, UnreadableSpan, Weight,
};
pub use eventfd::EventFd;
pub use handover::{Calibration, Handover};
pub use host::Host;
pub use method::Method;
pub use perf::try_hardware_counters;
pub use target::{Cgroup, Target, TargetError};
pub use thread::{Image, Thread};

use bpf::{Bpf, Trigger};
use cpus::Cpus;
use extra_events::SampledEvent;
use handover::in_step;
use rustix::time::{ClockId, clock_gettime};
use sojourn_abi::{self as abi, now};
use sojourn_config::{PerfEvent, UserMemory};
use sojourn_model::{Change, Health, Loss, Overhead, Signal, Signals, Status};
use start::Sources;
use std::collections::HashMap;
use std::{collections::VecDeque, io, os::fd::BorrowedFd, sync::Arc, time::Duration};

/// While the totals are read, the rings are drained this often.
const DRAIN_INTERVAL: Duration = Duration::from_millis(25);

#[derive(Clone, Debug)]
pub struct Options {
    pub target: Target,
    pub signals: Signals,
    /// The CPU time between two samples.
    pub period_nanos: u64,
    /// The CPUs to sample, if not all.
    pub cpus: Option<Vec<u32>>,
    pub user_memory: UserMemory,
    pub wait_stacks_per_second: u32,
    pub wakers: bool,
    /// Whether the slowest waits and calls name their file or peer.
    pub subjects: bool,
    /// Extra events to take stacks on.
    pub events: Vec<PerfEvent>,
    /// Groups of events to count.
    pub counters: Vec<Vec<PerfEvent>>,
    /// The share of the host, and of each CPU, that capture may take.
    pub budget: Option<f64>,
    /// Whether [`ProcessMaps::exclude`] is to work, which costs each event a little.
    pub may_exclude: bool,
    /// Whether stacks are followed by their frame pointers alone.
    pub frame_pointers_only: bool,
    pub probes: probes::Wanted,
    /// That of a running capture from which this one is to take over.
    pub replaces: Option<Calibration>,
}

impl Options {
    /// Whether system calls may be seen in time slices. The scheduler's hook then times the slow ones.
    fn slices_calls(&self) -> bool {
        self.budget.is_some() && self.signals.contains(Signal::Syscalls)
    }
}

/// What only capture knows of a window.
#[derive(Default)]
pub struct Closing {
    /// What was lost in it.
    pub health: Health,
    pub overhead: Overhead,
    /// There were too many slow events to keep, so those shorter than this may be missing from the tail.
    pub raised_floor_nanos: Option<u64>,
    /// The exact time of each site whose stacks were delivered in this window.
    pub site_nanos: HashMap<SiteId, u64>,
    /// One for each sampled event.
    pub event_totals: Vec<EventTotal>,
}

fn read_clock(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// The CPU time of the calling thread.
pub fn thread_cpu_nanos() -> u64 {
    read_clock(ClockId::ThreadCPUTime)
}

pub struct Capture {
    sources: Sources,
    /// Those that the sources were opened for.
    cpus: Cpus,
    /// perf's records, until their turn comes.
    pending: VecDeque<(u64, Event)>,
    health: Health,
    /// With the time and our threads' CPU time at the last window's end, in place of their growth.
    overhead: Overhead,
}

impl Capture {
    /// A signal that can't start is no error here: see [`statuses`](Self::statuses).
    pub fn start(options: &Options) -> io::Result<Self> {
        let cpus = Cpus::read()?;
        let online = cpus.numbers();
        let sources = start::start(options, &Host::read(), &online);
        let overhead = Overhead {
            nanos: now(),
            cpus: online.len() as u32,
            budget: options.budget.filter(|_| sources.bpf.is_some()),
            thread_nanos: read_clock(ClockId::ProcessCPUTime),
            ..Overhead::default()
        };
        Ok(Self { sources, cpus, pending: VecDeque::new(), health: Health::default(), overhead })
    }

    /// One for each signal, in the order of `Signal::ALL`.
    pub fn statuses(&self) -> &[Status] {
        &self.sources.statuses
    }

    /// Those of wakers, counters, each extra event and the budget.
    pub fn features(&self) -> &[Status] {
        &self.sources.features
    }

    /// One for each extra event.
    pub fn event_statuses(&self) -> impl Iterator<Item = &Status> {
        self.sources.events.iter().map(|event| &event.status)
    }

    /// Once, if there are probes: what attaches them, or why nothing can.
    pub fn take_probes(&mut self) -> Option<Result<probes::Started, String>> {
        self.sources.probes.take()
    }

    /// Has the probes count from now on. Attaching them takes a while, which is no part of the first window.
    pub fn open_probes(&self) {
        self.sources.bpf.iter().flat_map(|bpf| &bpf.probes).for_each(probes::Tables::open);
    }

    /// The names of [`Activity::counts`].
    pub fn counted_events(&self) -> Vec<Arc<str>> {
        extra_events::ALWAYS_COUNTED
            .into_iter()
            .map(Arc::from)
            .chain(self.sources.counters.names.iter().cloned())
            .collect()
    }

    pub fn calibration(&self) -> Calibration {
        self.sources.calibration
    }

    /// About how much of the kernel's memory its maps and programs hold.
    pub fn kernel_bytes(&self) -> u64 {
        self.sources.bpf.as_ref().map_or(0, Bpf::kernel_bytes)
    }

    /// Whether system calls are seen in time slices, of which this window has had none yet to estimate them from.
    pub fn awaits_slice(&self) -> bool {
        self.sources.bpf.as_ref().is_some_and(Bpf::awaits_slice)
    }

    pub fn method(&self) -> Method {
        self.sources.method
    }

    /// These signal an edge when a [`drain`](Self::drain) is urgent. Drain a few times a second without one, too.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.descriptors_without_changes().chain(self.sources.side_band.iter().flat_map(perf::Rings::descriptors))
    }

    /// The same without those that signal each fork, exit and mapping. With BPF, one still signals each `exec`.
    pub fn descriptors_without_changes(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let rings = self.sources.samples.iter().chain(self.sources.events.iter().filter_map(SampledEvent::rings));
        rings.flat_map(perf::Rings::descriptors).chain(self.sources.bpf.iter().flat_map(Bpf::descriptors))
    }

    /// The events that the last drain saw, and that had to wait for the next.
    pub fn pending(&self) -> impl Iterator<Item = &Event> {
        self.pending.iter().map(|(_, event)| event)
    }

    /// Once. Later calls give one without maps.
    pub fn take_process_maps(&mut self) -> ProcessMaps {
        let maps = self.sources.bpf.as_mut().map(|bpf| std::mem::take(&mut bpf.process_maps)).unwrap_or_default();
        if self.sources.method.sampler == method::Sampler::Bpf { maps } else { maps.without_recipes() }
    }

    /// The size of the ring that holds stacks.
    pub fn ring_bytes(&self) -> usize {
        self.sources.ring_bytes as usize
    }

    /// Whether a descriptor signals for all that is urgent, once [`set_idle`](Self::set_idle) has asked for that.
    pub fn needs_no_timer(&self) -> bool {
        let Sources { bpf, samples, events, .. } = &self.sources;
        bpf.as_ref().is_some_and(|bpf| bpf.probes.is_none()) && samples.is_none() && events.is_empty()
    }

    /// Has a descriptor signal at the next on-CPU sample, or at the next stack with a runtime's notes.
    pub fn set_idle(&self, is_idle: bool) {
        self.sources.bpf.iter().for_each(|bpf| bpf.set_reader_idle(is_idle));
    }

    /// Tells the budget how much CPU time the events since the last call have taken to unwind and add up.
    pub fn charge_unwinding(&mut self, nanos: u64) {
        self.sources.bpf.iter_mut().for_each(|bpf| bpf.charge_unwinding(nanos));
    }

    /// Delivers what happened up to now. A stack comes after the mappings that it needs.
    pub fn drain(&mut self, deliver: &mut impl FnMut(Event)) {
        match &self.sources.bpf {
            Some(bpf) if bpf.has_new_share() => _ = self.read_totals(Trigger::NewShare, None, deliver),
            Some(bpf) if bpf.histograms_are_filling() => self.drain_with_histograms(deliver),
            _ => self.drain_rings(deliver),
        }
    }

    /// The same without any totals, which would belong to a later window.
    pub fn drain_rings(&mut self, deliver: &mut impl FnMut(Event)) {
        self.drain_until(now(), deliver);
    }

    /// A record older than `horizon` is in its ring by the time that we look, whichever CPU wrote it.
    fn drain_until(&mut self, horizon: u64, deliver: &mut impl FnMut(Event)) {
        let gaps =
            self.sources.side_band.as_mut().map(|rings| rings.drain(horizon, &mut self.pending, &mut self.health));
        for start in gaps.unwrap_or_default() {
            self.announce(start, Change::Gap);
            self.announce(now(), Change::GapEnd);
        }
        let of_events = self.sources.events.iter_mut().filter_map(SampledEvent::rings_mut);
        for rings in self.sources.samples.iter_mut().chain(of_events) {
            rings.drain(horizon, &mut self.pending, &mut self.health);
        }
        self.pending.shrink_to(1024.max(4 * self.pending.len()));
        self.pending.make_contiguous().sort_by_key(|&(time, _)| time);

        let mut deliver_in_order = |time: u64, event: Option<Event>| {
            while let Some((_, earlier)) = self.pending.pop_front_if(|(its, _)| *its <= time) {
                deliver(earlier);
            }
            event.into_iter().for_each(&mut *deliver);
        };
        if let Some(bpf) = &mut self.sources.bpf {
            bpf.drain(horizon, |time, event| deliver_in_order(time, Some(event)));
        }
        deliver_in_order(horizon, None);
    }

    fn drain_with_histograms(&mut self, deliver: &mut impl FnMut(Event)) {
        self.sources.bpf.iter_mut().for_each(Bpf::seal_histograms);
        self.drain_until_writers_end(deliver);
        self.sources.bpf.iter_mut().for_each(|bpf| bpf.collect_histograms(deliver));
    }

    fn drain_until_writers_end(&mut self, deliver: &mut impl FnMut(Event)) {
        while self.sources.bpf.as_ref().is_some_and(|bpf| !bpf.writers_end_within(DRAIN_INTERVAL)) {
            self.drain_rings(deliver);
        }
        self.drain_rings(deliver);
    }

    fn read_totals(&mut self, trigger: Trigger, handover: Option<&Handover>, deliver: &mut impl FnMut(Event)) -> u64 {
        self.drain_rings(deliver);
        let mut drained_at = in_step(handover, || ());
        let Some(mut pass) = self.sources.bpf.as_mut().map(|bpf| bpf.begin_totals(trigger)) else {
            return in_step(handover, || ());
        };
        while self.sources.bpf.as_mut().is_some_and(|bpf| bpf.read_threads(&mut pass, deliver)) {
            if Duration::from_nanos(now() - drained_at) >= DRAIN_INTERVAL {
                self.drain_rings(deliver);
                drained_at = now();
            }
        }
        if let Some(error) = pass.error() {
            // The totals run on, so the next window makes up for this one.
            tracing::warn!("cannot read the threads' CPU and off-CPU totals: {error}");
            self.health.lose(Loss::ThreadTotals, 1);
        }
        let Some(sealed) = self.sources.bpf.as_mut().map(|bpf| bpf.seal_totals(pass, handover)) else { return now() };
        self.drain_until_writers_end(deliver);
        self.sources.bpf.iter_mut().for_each(|bpf| bpf.finish_totals(sealed, deliver));
        sealed.at
    }

    /// Delivers the totals that the kernel has kept, to end a window, and gives the time that they are of. `last` says
    /// that no window follows.
    pub fn collect(&mut self, last: bool, deliver: &mut impl FnMut(Event)) -> u64 {
        self.read_totals(if last { Trigger::LastWindow } else { Trigger::Window }, None, deliver)
    }

    /// The same for the old capture's last window and for the new one's window before its first, which end together.
    pub fn collect_in_step(&mut self, handover: &Handover, deliver: &mut impl FnMut(Event)) -> u64 {
        self.read_totals(Trigger::LastWindow, Some(handover), deliver)
    }

    /// The last drain of those two windows.
    pub fn drain_in_step(&mut self, handover: &Handover, deliver: &mut impl FnMut(Event)) {
        self.drain_until(in_step(Some(handover), || ()), deliver);
    }

    /// For the time since the last call.
    pub fn close(&mut self) -> Closing {
        // First, since a site's stack from between the last drain and this is too late for its window.
        let (site_nanos, raised_floor_nanos) = self.sources.bpf.as_mut().map(Bpf::next_window).unwrap_or_default();
        self.look_at_cpus();
        let since = |last: &mut u64, now: u64| now - std::mem::replace(last, now);
        let mut overhead = Overhead {
            nanos: since(&mut self.overhead.nanos, now()),
            thread_nanos: since(&mut self.overhead.thread_nanos, read_clock(ClockId::ProcessCPUTime)),
            ..self.overhead.clone()
        };
        self.sources.bpf.iter_mut().for_each(|bpf| bpf.measure(&mut overhead));
        Closing {
            health: self.take_losses(),
            overhead,
            raised_floor_nanos,
            site_nanos,
            event_totals: self.sources.events.iter_mut().map(SampledEvent::next_total).collect(),
        }
    }

    fn look_at_cpus(&mut self) {
        // It was readable at the start, and the next window tries again.
        let Ok(present) = Cpus::read() else { return };
        self.overhead.cpus = present.numbers().len() as u32;
        let unwatched = present.newer_than(&self.cpus);
        self.health.lose(Loss::UnwatchedCpu, unwatched as u64);
        if unwatched > 0 && self.sources.side_band.is_some() {
            // Nothing has told of the forks and mappings there.
            self.announce(now(), Change::Gap);
        }
    }

    fn announce(&mut self, time: u64, change: Change) {
        self.pending.push_back((time, Event::Change { time, change }));
    }

    fn take_losses(&mut self) -> Health {
        self.sources.bpf.iter_mut().for_each(|bpf| bpf.count_losses(&mut self.health));
        let samplers =
            self.sources.bpf_clock.iter_mut().chain(self.sources.events.iter_mut().filter_map(SampledEvent::sampler));
        samplers.for_each(|sampler| sampler.count_throttling(&mut self.health));
        std::mem::take(&mut self.health)
    }
}
