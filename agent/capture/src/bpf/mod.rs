//! The BPF side: its programs, and the readers of what they produce.

mod batch;
mod budget;
mod control;
mod costs;
mod error;
mod estimates;
mod governor;
mod grace_period;
mod histograms;
mod hooks;
mod overflow;
pub mod perf_links;
mod process_maps;
pub mod programs;
mod records;
mod sites;
mod subject;
mod thread_totals;
mod totals;
mod verify;

pub use budget::time_call;
pub use control::SharedWords;
pub use error::Error;
pub use process_maps::ProcessMaps;
pub use programs::{OBJECT, Programs};
pub use totals::Trigger;

use crate::probes::Tables;
use crate::{Activity, Basis, Cause, Event, EventFd, Options, SiteId, Thread, Weight};
use aya::maps::{MapData, RingBuf};
use budget::Budget;
use control::SharedControl;
use costs::Costs;
use estimates::Stretch;
use governor::{Floor, Governor};
use grace_period::GracePeriod;
use histograms::Histograms;
use hooks::Hooks;
use overflow::Overflow;
use parking_lot::Mutex;
use rustix::time::ClockId;
use sites::Sites;
use sojourn_abi::{Control, Report, SLOW_WAIT_NS};
use sojourn_model::{Health, Loss, Overhead, Signal};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{io, mem::offset_of, sync::Arc};
use thread_totals::ThreadTotals;

const LOSSES: [(usize, Loss); 10] = [
    (offset_of!(Control, lost_cpu_samples), Loss::CpuSample),
    (offset_of!(Control, lost_event_samples), Loss::EventSample),
    (offset_of!(Control, lost_wait_stacks), Loss::WaitStack),
    (offset_of!(Control, lost_slow_stacks), Loss::SlowCall),
    (offset_of!(Control, lost_totals), Loss::ThreadTotals),
    (offset_of!(Control, lost_syscalls), Loss::Syscall),
    (offset_of!(Control, untracked_threads), Loss::UntrackedThread),
    (offset_of!(Control, missed_events), Loss::MissedEvent),
    (offset_of!(Control, reversed_times), Loss::ReversedTime),
    (offset_of!(Control, lost_growth_samples), Loss::GrowthSample),
];
/// A wakeup takes two stacks, so its period is this many times a wait's.
const WAKER_PERIODS: u64 = 4;
/// While the budget has fewer stacks taken, a site's first waits up to this time in a window are left to the samples.
const SITE_FLOOR: u64 = 20_000_000;
/// The storage that the kernel keeps for each.
const BYTES_PER_THREAD: u64 = 2304;
/// An ending thread that ran for less is added to the others of its name, before its totals are handed on.
const BRIEF_CPU_NANOS: u64 = 10_000_000;

/// The budget's last known decisions. Its thread holds the lock while it attaches programs, which a drain can't wait for.
#[derive(Clone, Copy)]
struct Shares {
    wakers: f64,
    stacks: f64,
    calls_are_sliced: bool,
}

/// What starting the programs has found out.
#[derive(Default)]
pub struct Probed {
    pub has_wakers: bool,
    pub counters: usize,
    /// What it costs to call a program.
    pub dispatch_nanos: f64,
}

/// Programs that run, and know their targets.
pub struct Bpf {
    /// First, so that it stops before the rest goes.
    _budget: Option<Budget>,
    hooks: Arc<Mutex<Hooks>>,
    control: Arc<SharedControl>,
    ring: RingBuf<MapData>,
    overflow: Overflow,
    /// What the maps and programs took at the start.
    loaded_bytes: u64,
    /// The budget signals it when it wants the totals read.
    wakeup: EventFd,
    histograms: Histograms,
    /// Absent if neither system calls nor probes fill histograms.
    grace_period: Option<GracePeriod>,
    pub probes: Option<Tables>,
    pub process_maps: ProcessMaps,
    shares: Shares,
    /// The records since the pipeline last told its cost: samples, other stacks, and all.
    drained: [u64; 3],
    /// What the first two have cost in user space.
    unwinding_nanos: Arc<[AtomicU64; 2]>,
    /// Present while calls are seen in time slices.
    stretch: Option<Stretch>,
    threads: ThreadTotals,
    sites: Sites,
    governor: Governor,
    floor: Floor,
    has_wakers: bool,
    costs: Costs,
    skipped_runs: u64,
}

impl Bpf {
    /// Finds the threads that are older than the agent, and so starts the capture.
    pub fn start(mut programs: Programs, options: &Options, found: &Probed, cpus: &[u32]) -> Result<Self, Error> {
        let loaded_bytes = programs.locked_bytes();
        let control = Arc::new(SharedControl::map(programs.take_map("control")?, size_of::<Control>())?);
        let ring = RingBuf::try_from(programs.take_map("records")?)?;
        let overflow = Overflow::new(programs.take_map("overflowed")?)?;
        let alarms = RingBuf::try_from(programs.take_map("alarms")?)?;
        let histograms =
            Histograms::new(programs.take_map("histograms")?, programs.take_map("first_octaves")?, cpus.len())?;
        let sites = Sites::new(programs.take_map("wait_sites")?)?;
        let process_maps = ProcessMaps::new(&mut programs, control.clone())?;
        let has_histograms = options.signals.contains(Signal::Syscalls) || !options.probes.specs.is_empty();
        let mut budget = options.budget.map(|_| Budget::spawn()).transpose()?;
        let (now, rate) = (crate::now(), options.wait_stacks_per_second);
        for (field, value) in [
            (offset_of!(Control, started_ns), now),
            (offset_of!(Control, wait_period_ns), governor::USUAL_MAX_PERIOD),
            (offset_of!(Control, fast_period_bits), governor::fast_period_bits(governor::USUAL_MAX_PERIOD)),
            (offset_of!(Control, fast_below_ns), Floor::LOWEST),
            (offset_of!(Control, waker_period_ns), if found.has_wakers { governor::USUAL_MAX_PERIOD } else { 0 }),
            (offset_of!(Control, slow_floor_ns), Floor::LOWEST),
            (offset_of!(Control, counters), found.counters as u64),
            (offset_of!(Control, dispatch_ns), found.dispatch_nanos as u64),
            (offset_of!(Control, probe_tid), budget.as_ref().map_or(0, |budget| budget.tid.into())),
            (offset_of!(Control, seeding), 1),
        ] {
            control.set(field, value);
        }
        let hooks = Arc::new(Mutex::new(Hooks::new(programs, control.clone(), cpus)?));
        let mut bpf = Self {
            _budget: None,
            costs: Costs::default(),
            hooks,
            control,
            ring,
            overflow,
            loaded_bytes,
            wakeup: EventFd::new()?,
            grace_period: has_histograms.then(GracePeriod::new).transpose()?,
            histograms,
            probes: None,
            process_maps,
            shares: Shares { wakers: 1.0, stacks: 1.0, calls_are_sliced: false },
            drained: [0; 3],
            unwinding_nanos: Arc::default(),
            stretch: None,
            threads: ThreadTotals::default(),
            sites,
            governor: Governor::new(rate, now),
            floor: Floor::new(rate.div_ceil(4), now),
            has_wakers: found.has_wakers,
            skipped_runs: 0,
        };
        if options.replaces.is_some() {
            bpf.control.set(offset_of!(Control, adopts_calls), 1);
            bpf.control.set(offset_of!(Control, calls_since_ns), 1);
        }
        // The second pass finds children that a target forked just before the first pass reached it.
        io::copy(&mut bpf.iterate(u64::MAX)?, &mut io::sink())?;
        let bytes = io::copy(&mut bpf.iterate(u64::MAX)?, &mut io::sink())?;
        bpf.control.set(offset_of!(Control, seeding), 0);
        bpf.control.set(offset_of!(Control, adopts_calls), 0);
        bpf.governor.expect(bytes / size_of::<Report>() as u64);
        bpf.set_periods(bpf.governor.period());
        bpf.control.set(offset_of!(Control, sites_left), bpf.governor.sites_for_next_window(now));

        if let Some((budget, limit)) = budget.as_mut().zip(options.budget) {
            budget.begin(budget::Setting {
                limit,
                cpus: cpus.len(),
                hooks: bpf.hooks.clone(),
                control: bpf.control.clone(),
                alarms,
                unwinding_nanos: bpf.unwinding_nanos.clone(),
                drain_wakeup: bpf.wakeup.clone(),
            });
        }
        Ok(Self { _budget: budget, ..bpf })
    }

    /// The iterator runs as its output is read, and claims the open waits that have lasted `claim_nanos`.
    fn iterate(&self, claim_nanos: u64) -> Result<std::fs::File, Error> {
        let output = self.hooks.lock().programs.iterate()?;
        self.control.set(offset_of!(Control, claim_ns), claim_nanos);
        self.control.set(offset_of!(Control, lock_claims), self.governor.lock_claims());
        self.control.set(offset_of!(Control, wants_clock_offset), 1);
        // Asking for our own CPU time brings this CPU's scheduler clock up to date.
        crate::read_clock(ClockId::ThreadCPUTime);
        Ok(output)
    }

    fn set_periods(&self, period: u64) {
        self.control.set(offset_of!(Control, wait_period_ns), period);
        self.control.set(offset_of!(Control, fast_period_bits), governor::fast_period_bits(period));
        let for_wakers = if self.has_wakers { (period * WAKER_PERIODS).min(self.governor.max_period()) } else { 0 };
        self.control.set(offset_of!(Control, waker_period_ns), for_wakers);
    }

    pub fn kernel_bytes(&self) -> u64 {
        self.loaded_bytes + self.threads.threads() as u64 * BYTES_PER_THREAD
    }

    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.ring.as_fd(), self.wakeup.as_fd()]
    }

    /// Whether the programs are to wake the reader for the next urgent record.
    pub fn set_reader_idle(&self, is_idle: bool) {
        self.control.set(offset_of!(Control, reader_is_idle), is_idle.into());
    }

    fn activity(stretch: &mut Option<Stretch>, activity: Activity) -> Event {
        stretch.iter_mut().for_each(|stretch| stretch.note(&activity));
        Event::Activity(activity.into())
    }

    /// Hands over the ring's records up to `horizon`, each with its time.
    pub fn drain(&mut self, horizon: u64, mut deliver: impl FnMut(u64, Event)) {
        self.threads.is_sliced = self.control.get(offset_of!(Control, waits_sliced)) != 0;
        if let Some(hooks) = self.hooks.try_lock() {
            let calls_are_sliced = hooks.calls.is_sliced();
            self.shares = Shares { wakers: hooks.wakers_share(), stacks: hooks.stack_share, calls_are_sliced };
        }
        let mut brief = foldhash::HashMap::<Thread, Activity>::default();
        let mut take_report = |threads: &mut ThreadTotals, stretch: &mut _, report: &Report| {
            let activity = threads.advance(report);
            if activity.thread.tid == activity.thread.image.pid || activity.cpu_nanos >= BRIEF_CPU_NANOS {
                return Some(Self::activity(stretch, activity));
            }
            let thread = Thread { tid: 0, ..activity.thread };
            brief.entry(thread).or_insert_with(|| Activity { thread, ..Activity::default() }).merge(&activity);
            None
        };
        self.overflow.fetch(&self.control);
        while let Some(item) = self.ring.next() {
            let Some(time) = records::time(&item) else { continue };
            if time > horizon {
                // Dropping the item is what consumes it. This one must wait for the mappings that precede it.
                std::mem::forget(item);
                break;
            }
            self.drained[2] += 1;
            while let Some(report) = self.overflow.next_until(time) {
                let event = take_report(&mut self.threads, &mut self.stretch, &report);
                event.into_iter().for_each(|event| deliver(report.time_ns, event));
            }
            let mut stack = match records::decode(&item) {
                Some(records::Record::Stack(stack)) => stack,
                Some(records::Record::Totals(report)) if !self.threads.is_outdated(report) => {
                    take_report(&mut self.threads, &mut self.stretch, report)
                        .into_iter()
                        .for_each(|it| deliver(time, it));
                    continue;
                }
                Some(records::Record::LongerCall(call)) => {
                    deliver(time, Event::LongerCall { tid: call.tid, since: call.since_ns, nanos: call.length_ns });
                    continue;
                }
                _ => continue,
            };
            match stack.0 {
                Cause::Cpu { .. } | Cause::Event { .. } => self.drained[0] += 1,
                Cause::Growth { .. } => {}
                _ => self.drained[1] += 1,
            }
            // Only the wakeups within the time slices are seen.
            let scale = |weight: &mut u64| *weight = (*weight as f64 / self.shares.wakers) as u64;
            match &mut stack.0 {
                Cause::Cpu { .. }
                | Cause::Event { .. }
                | Cause::Probe { .. }
                | Cause::Growth { .. }
                | Cause::Allocation { .. } => {}
                Cause::SlowCall(_) => self.floor.count(),
                Cause::Wait { blocked: None, queued: None, throttled: None, .. } => self.floor.count(),
                Cause::Wait { blocked, .. } => {
                    self.governor.count();
                    for blocked in blocked.iter_mut() {
                        scale(&mut blocked.waker_weight_nanos);
                        // The last window has had its time, unless this was to be its site's first stack.
                        if matches!(blocked.weight.basis, Basis::Site(site) if !self.sites.is_current(site)) {
                            let nanos = if blocked.weight.nanos == 1 { blocked.nanos } else { 0 };
                            blocked.weight = Weight { nanos, basis: Basis::Exact };
                            blocked.waker_weight_nanos = blocked.waker_weight_nanos.min(nanos);
                        }
                    }
                }
                Cause::Waker { .. } => self.governor.count(),
            }
            deliver(time, Event::Stack(stack));
        }
        while let Some(report) = self.overflow.next_until(horizon) {
            // The ring may still hold an earlier report of the thread, behind a record that is being written.
            let event = take_report(&mut self.threads, &mut self.stretch, &report);
            event.into_iter().for_each(|event| deliver(report.time_ns, event));
            self.threads.remember(&report);
        }
        brief.into_values().for_each(|sum| deliver(horizon, Self::activity(&mut self.stretch, sum)));
        self.adjust_rates(horizon);
    }

    fn adjust_rates(&mut self, now: u64) {
        let Shares { stacks, calls_are_sliced, .. } = self.shares;
        self.governor.share = stacks;
        let floor = self.floor.adjust(now, stacks);
        self.control.set(offset_of!(Control, slow_floor_ns), floor);
        let fast_below = if calls_are_sliced { SLOW_WAIT_NS } else { floor.min(SLOW_WAIT_NS) };
        self.control.set(offset_of!(Control, fast_below_ns), fast_below);
        self.control.set(offset_of!(Control, site_floor_ns), if stacks < 1.0 { SITE_FLOOR } else { 0 });
        let period = self.governor.adjust(now, self.threads.threads() as u64);
        self.set_periods(period);
    }

    /// Shares `nanos` out among the records since the last call.
    pub fn charge_unwinding(&mut self, nanos: u64) {
        let [samples, other_stacks, all] = std::mem::take(&mut self.drained);
        for (sum, count) in self.unwinding_nanos.iter().zip([samples, other_stacks]) {
            sum.fetch_add(nanos / all.max(1) * count, Relaxed);
        }
    }

    /// Starts the sites and the search for the slowest anew. Gives the time of each site, and the length below which the
    /// last window's search was left off, if that had to be raised.
    pub fn next_window(&mut self) -> (std::collections::HashMap<SiteId, u64>, Option<u64>) {
        let sites = self.sites.next_window(|| {
            self.control.set(offset_of!(Control, window), self.control.get(offset_of!(Control, window)) + 1);
            self.control.set(offset_of!(Control, growth_stacks), 0);
            self.control.set(offset_of!(Control, sites_left), self.governor.sites_for_next_window(crate::now()));
        });
        (sites, Some(self.floor.next_window()).filter(|&floor| floor > Floor::LOWEST))
    }

    /// Adds what the programs have cost since the last call.
    pub fn measure(&mut self, overhead: &mut Overhead) {
        if let Err(error) = self.costs.measure(&self.hooks.lock(), overhead) {
            tracing::warn!("cannot read the CPU time of the BPF programs: {error}");
        }
    }

    pub fn count_losses(&mut self, health: &mut Health) {
        for (counter, loss) in LOSSES {
            health.lose(loss, self.control.take(counter));
        }
        let skipped = self.hooks.lock().programs.skipped_runs();
        health.lose(Loss::MissedEvent, skipped.saturating_sub(std::mem::replace(&mut self.skipped_runs, skipped)));
    }
}
