//! The BPF side: its programs, and the readers of what they produce.

mod batch;
mod budget;
mod control;
mod costs;
mod estimates;
mod exclusions;
mod governor;
mod histograms;
mod hooks;
mod ledger;
mod overflow;
pub mod perf_links;
pub mod programs;
mod records;
mod sites;
mod stock;
mod subject;
mod verify;

pub use budget::time_call;
pub use control::SharedWords;
pub use programs::{Error, OBJECT, Programs};
pub use stock::Occasion;

use crate::Options;
use crate::abi::{Control, Report, SLOW_WAIT_NS, runtimes::Recipe, spans::SpanRecipe};
use crate::event::{Activity, Basis, Cause, Event, Image, SiteId, Weight};
use crate::probes::Tables;
use aya::maps::{HashMap, MapData, RingBuf};
use budget::Budget;
use control::SharedControl;
use costs::Costs;
use estimates::Stretch;
use exclusions::Exclusions;
use governor::{Floor, Governor};
use histograms::Histograms;
use hooks::Hooks;
use ledger::Ledger;
use overflow::Overflow;
use rustix::time::ClockId;
use sites::Sites;
use sojourn_model::{Health, Loss, Overhead};
use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

const LOSSES: [(usize, Loss); 9] = [
    (offset_of!(Control, lost_cpu_samples), Loss::CpuSample),
    (offset_of!(Control, lost_event_samples), Loss::EventSample),
    (offset_of!(Control, lost_wait_stacks), Loss::WaitStack),
    (offset_of!(Control, lost_slow_stacks), Loss::SlowCall),
    (offset_of!(Control, lost_totals), Loss::ThreadTotals),
    (offset_of!(Control, lost_syscalls), Loss::Syscall),
    (offset_of!(Control, untracked_threads), Loss::UntrackedThread),
    (offset_of!(Control, missed_events), Loss::MissedEvent),
    (offset_of!(Control, reversed_times), Loss::ReversedTime),
];
/// A wakeup takes two stacks, so its period is this many times a wait's.
const WAKER_PERIODS: u64 = 4;
/// While the budget has fewer stacks taken, a site's first waits up to this time in a window are left to the samples.
const SITE_FLOOR: u64 = 20_000_000;
/// The storage that the kernel keeps for each.
const BYTES_PER_THREAD: u64 = 2304;

fn lock(hooks: &Mutex<Hooks>) -> MutexGuard<'_, Hooks> {
    hooks.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What starting the programs has found out.
#[derive(Default)]
pub struct Findings {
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
    bell: Arc<OwnedFd>,
    histograms: Histograms,
    pub probes: Option<Tables>,
    exclusions: Exclusions,
    recipes: HashMap<MapData, u32, [u8; size_of::<Recipe>()]>,
    span_recipes: HashMap<MapData, u32, [u8; size_of::<SpanRecipe>()]>,
    /// Present while calls are seen in time slices.
    stretch: Option<Stretch>,
    ledger: Ledger,
    sites: Sites,
    governor: Governor,
    floor: Floor,
    has_wakers: bool,
    costs: Costs,
    skipped_runs: u64,
}

impl Bpf {
    /// Finds the threads that are older than the agent, and so starts the capture.
    pub fn start(mut programs: Programs, options: &Options, found: &Findings, cpus: &[u32]) -> Result<Self, Error> {
        let loaded_bytes = programs.locked_bytes();
        let control = Arc::new(SharedControl::map(programs.take_map("control")?, size_of::<Control>())?);
        let ring = RingBuf::try_from(programs.take_map("records")?)?;
        let overflow = Overflow::new(programs.take_map("overflowed")?)?;
        let alarms = RingBuf::try_from(programs.take_map("alarms")?)?;
        let histograms =
            Histograms::new(programs.take_map("histograms")?, programs.take_map("first_octaves")?, cpus.len())?;
        let exclusions = Exclusions::new(programs.take_map("exclusions")?)?;
        let sites = Sites::new(programs.take_map("wait_sites")?)?;
        let recipes = programs.take_map("recipes")?.try_into()?;
        let span_recipes = programs.take_map("span_recipes")?.try_into()?;
        let mut budget = options.budget.map(|_| Budget::spawn()).transpose()?;
        let (now, rate) = (crate::now(), options.wait_stacks_per_second);
        for (field, value) in [
            (offset_of!(Control, started_ns), now),
            (offset_of!(Control, wait_period_ns), governor::MAX_PERIOD),
            (offset_of!(Control, fast_period_bits), governor::fast_period_bits(governor::MAX_PERIOD)),
            (offset_of!(Control, fast_below_ns), Floor::LOWEST),
            (offset_of!(Control, waker_period_ns), if found.has_wakers { governor::MAX_PERIOD } else { 0 }),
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
            bell: budget::new_bell()?,
            histograms,
            probes: None,
            exclusions,
            recipes,
            span_recipes,
            stretch: None,
            ledger: Ledger::default(),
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
            let (hooks, control, bell) = (bpf.hooks.clone(), bpf.control.clone(), bpf.bell.clone());
            budget.begin(budget::Setting { limit, cpus: cpus.len(), hooks, control, alarms, bell });
        }
        Ok(Self { _budget: budget, ..bpf })
    }

    /// The iterator runs as its output is read, and claims the open waits that have lasted `claim_nanos`.
    fn iterate(&self, claim_nanos: u64) -> Result<std::fs::File, Error> {
        let output = lock(&self.hooks).programs.iterate()?;
        self.control.set(offset_of!(Control, claim_ns), claim_nanos);
        self.control.set(offset_of!(Control, wants_clock_offset), 1);
        // Asking for our own CPU time brings this CPU's scheduler clock up to date.
        crate::read_clock(ClockId::ThreadCPUTime);
        Ok(output)
    }

    fn set_periods(&self, period: u64) {
        self.control.set(offset_of!(Control, wait_period_ns), period);
        self.control.set(offset_of!(Control, fast_period_bits), governor::fast_period_bits(period));
        let for_wakers = if self.has_wakers { (period * WAKER_PERIODS).min(governor::MAX_PERIOD) } else { 0 };
        self.control.set(offset_of!(Control, waker_period_ns), for_wakers);
    }

    pub fn kernel_bytes(&self) -> u64 {
        self.loaded_bytes + self.ledger.threads() as u64 * BYTES_PER_THREAD
    }

    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.ring.as_fd(), self.bell.as_fd()]
    }

    fn activity(ledger: &mut Ledger, stretch: &mut Option<Stretch>, report: &Report) -> Event<'static> {
        let activity: Activity = ledger.advance(report);
        stretch.iter_mut().for_each(|stretch| stretch.note(&activity));
        Event::Activity(activity.into())
    }

    /// Hands over the ring's records up to `horizon`, each with its time.
    pub fn drain(&mut self, horizon: u64, mut deliver: impl FnMut(u64, Event<'_>)) {
        self.ledger.is_sliced = self.control.get(offset_of!(Control, waits_sliced)) != 0;
        let wakers_share = lock(&self.hooks).wakers_share();
        let started = crate::read_clock(ClockId::ThreadCPUTime);
        let (mut samples, mut other_stacks, mut records) = (0, 0, 0);
        self.overflow.fetch(&self.control);
        while let Some(item) = self.ring.next() {
            let Some((time, record)) = records::decode(&item) else { continue };
            if time > horizon {
                // Dropping the item is what consumes it. This one must wait for the mappings that precede it.
                std::mem::forget(item);
                break;
            }
            records += 1;
            while let Some(report) = self.overflow.next_until(time) {
                deliver(report.time_ns, Self::activity(&mut self.ledger, &mut self.stretch, &report));
            }
            let (mut cause, snapshot) = match record {
                records::Record::Stack(cause, snapshot) => (cause, snapshot),
                records::Record::Totals(report) if self.ledger.is_outdated(report) => continue,
                records::Record::Totals(report) => {
                    deliver(time, Self::activity(&mut self.ledger, &mut self.stretch, report));
                    continue;
                }
                records::Record::LongerCall(call) => {
                    deliver(time, Event::LongerCall { tid: call.tid, since: call.since_ns, nanos: call.length_ns });
                    continue;
                }
            };
            *(if let Cause::Cpu { .. } | Cause::Event { .. } = cause { &mut samples } else { &mut other_stacks }) += 1;
            // Only the wakeups within the time slices are seen.
            let scale = |weight: &mut u64| *weight = (*weight as f64 / wakers_share) as u64;
            match &mut cause {
                Cause::Cpu { .. } | Cause::Event { .. } | Cause::Probe { .. } => {}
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
            deliver(time, Event::Stack(cause, snapshot));
        }
        while let Some(report) = self.overflow.next_until(horizon) {
            // The ring may still hold an earlier report of the thread, behind a record that is being written.
            deliver(report.time_ns, Self::activity(&mut self.ledger, &mut self.stretch, &report));
            self.ledger.remember(&report);
        }
        let each = (crate::read_clock(ClockId::ThreadCPUTime) - started) / records.max(1);
        let mut hooks = lock(&self.hooks);
        hooks.unwinding_nanos[0] += each * samples;
        hooks.unwinding_nanos[1] += each * other_stacks;
        self.governor.share = hooks.stack_share;
        let floor = self.floor.adjust(horizon, hooks.stack_share);
        self.control.set(offset_of!(Control, slow_floor_ns), floor);
        let fast_below = if hooks.calls.is_sliced() { SLOW_WAIT_NS } else { floor.min(SLOW_WAIT_NS) };
        self.control.set(offset_of!(Control, fast_below_ns), fast_below);
        self.control.set(offset_of!(Control, site_floor_ns), if hooks.stack_share < 1.0 { SITE_FLOOR } else { 0 });
        let period = self.governor.adjust(horizon);
        self.set_periods(period);
    }

    pub fn exclude(&mut self, image: Image, cgroups: u64, outlasts_exec: bool) -> Result<(), Error> {
        self.exclusions.add(&self.control, image, cgroups, outlasts_exec)
    }

    pub fn take_notes(&mut self, pid: u32, recipe: Option<&Recipe>) -> Result<(), &'static str> {
        let done = match recipe.and_then(|recipe| bytemuck::bytes_of(recipe).first_chunk()) {
            Some(recipe) => self.recipes.insert(pid, recipe, 0),
            None => self.recipes.remove(&pid),
        };
        done.map_err(|_| "the kernel has no room for more such processes")
    }

    pub fn read_spans(&mut self, pid: u32, recipe: Option<&SpanRecipe>) -> Result<(), &'static str> {
        let done = match recipe.and_then(|recipe| bytemuck::bytes_of(recipe).first_chunk()) {
            Some(recipe) => self.span_recipes.insert(pid, recipe, 0),
            None => self.span_recipes.remove(&pid).or(Ok(())),
        };
        done.map_err(|_| "the kernel has no room for more such processes")
    }

    pub fn revoke_exclusions(&mut self) -> Result<(), Error> {
        self.exclusions.revoke(&self.control)
    }

    /// Starts the sites and the search for the slowest anew. Gives the time of each site, and the length below which the
    /// last window's search was left off, if that had to be raised.
    pub fn next_window(&mut self) -> (std::collections::HashMap<SiteId, u64>, Option<u64>) {
        let sites = self.sites.next_window(|| {
            self.control.set(offset_of!(Control, window), self.control.get(offset_of!(Control, window)) + 1);
            self.control.set(offset_of!(Control, sites_left), self.governor.sites_for_next_window(crate::now()));
        });
        if let Err(error) = self.exclusions.forget() {
            tracing::warn!("cannot remove old exclusions from the kernel: {error}");
        }
        (sites, Some(self.floor.next_window()).filter(|&floor| floor > Floor::LOWEST))
    }

    /// Adds what the programs have cost since the last call.
    pub fn measure(&mut self, overhead: &mut Overhead) {
        if let Err(error) = self.costs.measure(&lock(&self.hooks), overhead) {
            tracing::warn!("cannot read what the BPF programs cost: {error}");
        }
    }

    pub fn count_losses(&mut self, health: &mut Health) {
        for (counter, loss) in LOSSES {
            health.lose(loss, self.control.take(counter));
        }
        let skipped = lock(&self.hooks).programs.skipped_runs();
        health.lose(Loss::MissedEvent, skipped.saturating_sub(std::mem::replace(&mut self.skipped_runs, skipped)));
    }
}
