//! The kernel side. A [`Capture`] opens perf events and BPF programs for a [`Target`], and yields [`Event`]s in
//! time order. It knows nothing of files, names or windows.
//!
//! [`Host`] holds the facts that explain a refusal.

mod abi;
mod arch;
mod bpf;
mod cpus;
mod event;
pub mod further;
mod handover;
pub mod host;
mod perf;
pub mod probes;
mod start;
mod syscalls;
mod target;

pub use abi::{cpython, runtimes, spans, v8};
pub use bpf::OBJECT as BPF_OBJECT;
pub use cpus::online_cpus;
pub use event::{
    Activity, Basis, Blocked, CallResult, Calls, Cause, Event, EventTotal, Image, KernelCode, OpenWait, Predecessor,
    ProbeHits, RecentSites, SiteId, Slow, Snapshot, Thread, UnreadableSpan, Weight,
};
pub use handover::{Calibration, Handover};
pub use host::Host;
pub use perf::try_hardware_counters;
pub use target::{Cgroup, Target, TargetError};

use bpf::Occasion;
use cpus::Cpus;
use further::SampledEvent;
use handover::in_step;
use rustix::time::{ClockId, clock_gettime};
use sojourn_config::{PerfEvent, UserMemory};
use sojourn_model::{Change, Health, Loss, Overhead, Signal, Signals, Status};
use start::Sources;
use std::collections::HashMap;
use std::{collections::VecDeque, io, os::fd::BorrowedFd, sync::Arc};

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
    /// Further events to take stacks on.
    pub events: Vec<PerfEvent>,
    /// Groups of events to count.
    pub counters: Vec<Vec<PerfEvent>>,
    /// The share of the host, and of each CPU, that capture may take.
    pub budget: Option<f64>,
    /// Whether [`Capture::exclude`] is to work, which costs each event a little.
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

/// The means that this host allowed, as far as they change what the events mean.
#[derive(Clone, Copy, Debug, Default)]
pub struct Method {
    /// On-CPU stacks come from perf's ring, not from BPF.
    pub perf_ring: bool,
    /// That ring also gets samples of tasks that are no targets.
    pub samples_strangers: bool,
    /// No task is a stranger.
    pub all_are_targets: bool,
    pub has_wakers: bool,
    /// Threads' totals come as [`Activity`].
    pub reports_activity: bool,
    /// Their CPU time is what was asked for. Otherwise only the samples tell it.
    pub exact_cpu_time: bool,
    /// Forks, execs and mappings are reported.
    pub follows_processes: bool,
    /// They are reported for targets alone.
    pub only_targets_are_followed: bool,
}

/// What only capture knows of a window.
pub struct Closing {
    /// What was lost in it.
    pub health: Health,
    pub overhead: Overhead,
    /// So much was slow that nothing shorter than this was looked at.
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

/// The clock of all events, in nanoseconds.
pub fn now() -> u64 {
    read_clock(ClockId::Monotonic)
}

pub struct Capture {
    sources: Sources,
    /// Those that the sources were opened for.
    cpus: Cpus,
    /// perf's records, until their turn comes.
    pending: VecDeque<(u64, Event<'static>)>,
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

    /// Those of wakers, counters, each further event and the budget.
    pub fn features(&self) -> &[Status] {
        &self.sources.features
    }

    /// One for each further event.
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
        further::ALWAYS_COUNTED.into_iter().map(Arc::from).chain(self.sources.counters.names.iter().cloned()).collect()
    }

    pub fn calibration(&self) -> Calibration {
        self.sources.calibration
    }

    /// About how much of the kernel's memory its maps and programs hold.
    pub fn kernel_bytes(&self) -> u64 {
        self.sources.bpf.as_ref().map_or(0, bpf::Bpf::kernel_bytes)
    }

    /// Whether system calls are seen in time slices, of which this window has had none yet to estimate them from.
    pub fn awaits_slice(&self) -> bool {
        self.sources.bpf.as_ref().is_some_and(bpf::Bpf::awaits_slice)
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
        rings.flat_map(perf::Rings::descriptors).chain(self.sources.bpf.iter().flat_map(bpf::Bpf::descriptors))
    }

    /// Whether the last drain saw events that had to wait for the next.
    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Stops capturing the threads of `image` that are in `cgroups`, and those that they start. Each is captured again
    /// once it moves to other cgroups, or unless `outlasts_exec`, once it runs another program.
    pub fn exclude(&mut self, image: Image, cgroups: u64, outlasts_exec: bool) {
        if let Some(Err(error)) = self.sources.bpf.as_mut().map(|bpf| bpf.exclude(image, cgroups, outlasts_exec)) {
            tracing::warn!("cannot exclude process {} in the kernel: {error}", image.pid);
        }
    }

    /// Has every excluded thread reported again, so that it can be judged anew.
    pub fn revoke_exclusions(&mut self) {
        if let Some(Err(error)) = self.sources.bpf.as_mut().map(|bpf| bpf.revoke_exclusions()) {
            tracing::warn!("cannot end the exclusions in the kernel: {error}");
        }
    }

    /// Has each snapshot of process `pid` come with notes, or with `None` no longer. Gives the cause if it can't.
    pub fn take_notes(&mut self, pid: u32, recipe: Option<&runtimes::Recipe>) -> Result<(), &'static str> {
        match &mut self.sources.bpf {
            Some(bpf) if !self.sources.method.perf_ring => bpf.take_notes(pid, recipe),
            _ => Err("that takes BPF programs which may read user memory"),
        }
    }

    /// The same for the span that each of its snapshots is in.
    pub fn read_spans(&mut self, pid: u32, recipe: Option<&spans::SpanRecipe>) -> Result<(), &'static str> {
        match &mut self.sources.bpf {
            Some(bpf) if !self.sources.method.perf_ring => bpf.read_spans(pid, recipe),
            _ => recipe.map_or(Ok(()), |_| Err("that takes BPF programs which may read user memory")),
        }
    }

    /// Delivers what happened up to now. A stack comes after the mappings that it needs.
    pub fn drain(&mut self, deliver: &mut impl FnMut(Event<'_>)) {
        match &self.sources.bpf {
            Some(bpf) if bpf.has_new_share() => _ = self.take_stock(Occasion::NewShare, None, deliver),
            Some(bpf) if bpf.histograms_are_filling() => self.drain_with_histograms(deliver),
            _ => self.drain_rings(deliver),
        }
    }

    fn drain_rings(&mut self, deliver: &mut impl FnMut(Event<'_>)) {
        self.drain_until(now(), deliver);
    }

    /// A record older than `horizon` is in its ring by the time that we look, whichever CPU wrote it.
    fn drain_until(&mut self, horizon: u64, deliver: &mut impl FnMut(Event<'_>)) {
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

        let mut deliver_in_order = |time: u64, event: Option<Event<'_>>| {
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

    fn drain_with_histograms(&mut self, deliver: &mut impl FnMut(Event<'_>)) {
        self.sources.bpf.iter_mut().for_each(bpf::Bpf::seal_histograms);
        self.drain_rings(deliver);
        self.sources.bpf.iter_mut().for_each(|bpf| bpf.collect_histograms(deliver));
    }

    fn take_stock(
        &mut self,
        occasion: Occasion,
        handover: Option<&Handover>,
        deliver: &mut impl FnMut(Event<'_>),
    ) -> u64 {
        self.drain_rings(deliver);
        in_step(handover, || ());
        let Some(bpf) = &mut self.sources.bpf else { return in_step(handover, || ()) };
        let (stock, reported) = bpf.begin_stock(occasion, handover, deliver);
        if let Err(error) = reported {
            // The totals run on, so the next window makes up for this one.
            tracing::warn!("cannot read the threads' totals: {error}");
            self.health.lose(Loss::ThreadTotals, 1);
        }
        self.drain_rings(deliver);
        self.sources.bpf.iter_mut().for_each(|bpf| bpf.finish_stock(&stock, deliver));
        stock.sealed_at
    }

    /// Delivers the totals that the kernel has kept, to end a window, and gives the time that they are of. `last` says
    /// that no window follows.
    pub fn collect(&mut self, last: bool, deliver: &mut impl FnMut(Event<'_>)) -> u64 {
        self.take_stock(if last { Occasion::LastWindow } else { Occasion::Window }, None, deliver)
    }

    /// The same for the old capture's last window and for the new one's window before its first, which end together.
    pub fn collect_in_step(&mut self, handover: &Handover, deliver: &mut impl FnMut(Event<'_>)) -> u64 {
        self.take_stock(Occasion::LastWindow, Some(handover), deliver)
    }

    /// The last drain of those two windows.
    pub fn drain_in_step(&mut self, handover: &Handover, deliver: &mut impl FnMut(Event<'_>)) {
        self.drain_until(in_step(Some(handover), || ()), deliver);
    }

    /// For the time since the last call.
    pub fn close(&mut self) -> Closing {
        // First, since a site's stack from between the last drain and this is too late for its window.
        let (site_nanos, raised_floor_nanos) = self.sources.bpf.as_mut().map(bpf::Bpf::next_window).unwrap_or_default();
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
