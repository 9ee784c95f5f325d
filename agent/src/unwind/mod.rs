//! Unwinds user stacks on worker threads, for the aggregator.
//!
//! The [`Scheduler`] gathers each process's stacks into a job, and lends it that process's runtimes. A process has one
//! job at a time, so one that hangs holds one worker. Its stacks then go to another, which gives them native frames only.

mod builds;
mod catalog;
mod frame;
mod greenlets;
mod runtimes;
mod search;
mod statuses;
#[cfg(test)]
mod tests;
mod walk;
mod workers;

pub use builds::is_likely as is_likely_runtime;
pub use catalog::Catalog;
pub use frame::{FrameKey, RawFrame, UserFrames};
pub use statuses::RuntimeStatuses;
pub use walk::{Request, Settings};

use foldhash::{HashMap, HashSet};
use runtimes::ProcessRuntimes;
use sojourn_capture::ProcessMaps;
use sojourn_model::{Change, text};
use sojourn_process::Process;
use std::cell::Cell;
use std::mem::take;
use std::rc::{Rc, Weak};
use std::sync::{Arc, atomic::Ordering::Relaxed};
use std::time::{Duration, Instant};
use workers::{Assignment, Job, Outcome, Workers};

const SECOND: u64 = 1_000_000_000;
/// For the runtimes' caches of all processes together.
const CACHE_BYTES: usize = 24 << 20;
/// What lies unused in such a cache goes after one or two of these. Else dead code would take an hour to fill it.
const GENERATION: u64 = 120 * SECOND;
/// For so long after it was first seen, a process shows new functions all the time, and may well end soon.
const YOUTH: u64 = 3 * SECOND;
/// A job hangs if so many checks find it at the same stack. They are counted, as the whole agent may have been stopped.
const STALLED_CHECKS: u32 = 20;
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Where a request's frames arrive.
#[derive(Default)]
pub struct Slot {
    is_done: Cell<bool>,
    frames: Cell<Option<UserFrames>>,
}

impl Slot {
    pub fn is_done(&self) -> bool {
        self.is_done.get()
    }

    /// `None` if they are late, or the walk panicked.
    pub fn take(&self) -> Option<UserFrames> {
        self.frames.take()
    }
}

struct Running {
    job: Arc<Job>,
    slots: Vec<Rc<Slot>>,
    progress: u64,
    stalled_checks: u32,
    is_fallback: bool,
}

struct ProcessState {
    process: Weak<Process>,
    pid: u32,
    /// Absent while a job has them.
    runtimes: Option<ProcessRuntimes>,
    has_recipe: bool,
    /// It probably has a runtime. That is searched for without a stack, so that its first one has notes.
    expects_runtime: bool,
    /// Its runtimes have had a part in a stack.
    has_used_runtimes: bool,
    requests: Vec<Request>,
    slots: Vec<Rc<Slot>>,
    running: Option<Running>,
}

pub struct Scheduler {
    workers: Workers,
    /// All three by the process's id.
    processes: HashMap<u64, Box<ProcessState>>,
    /// Those with requests, a job or an expected runtime.
    active: HashSet<u64>,
    /// The process whose recipe the kernel has for each pid.
    recipes: HashMap<u32, u64>,
    pending_bytes: usize,
    last_check: Instant,
    /// When a runtime last had a part in a stack, and when that of a young process did.
    last_used: u64,
    last_young: u64,
    last_aged: u64,
    needs_polling: bool,
}

fn request_bytes(request: &Request) -> usize {
    // About as much again waits in the aggregator.
    2 * size_of::<Request>() + request.snapshot.heap_bytes()
}

impl Scheduler {
    pub fn new(settings: Settings) -> Self {
        Self {
            workers: Workers::new(settings),
            processes: HashMap::default(),
            active: HashSet::default(),
            recipes: HashMap::default(),
            pending_bytes: 0,
            last_check: Instant::now(),
            last_used: 0,
            last_young: 0,
            last_aged: 0,
            needs_polling: false,
        }
    }

    fn activate(&mut self, process: &Rc<Process>) -> &mut ProcessState {
        self.active.insert(process.id);
        self.processes.entry(process.id).or_insert_with(|| {
            Box::new(ProcessState {
                process: Rc::downgrade(process),
                pid: process.pid,
                runtimes: Some(ProcessRuntimes::new(sojourn_abi::now())),
                has_recipe: false,
                expects_runtime: false,
                has_used_runtimes: false,
                requests: Vec::new(),
                slots: Vec::new(),
                running: None,
            })
        })
    }

    /// It starts at the next [`run`](Self::run).
    pub fn submit(&mut self, process: &Rc<Process>, request: Request) -> Rc<Slot> {
        self.pending_bytes += request_bytes(&request);
        let (state, slot) = (self.activate(process), Rc::<Slot>::default());
        state.requests.push(request);
        state.slots.push(slot.clone());
        slot
    }

    pub fn expect_runtime(&mut self, process: &Rc<Process>) {
        if self.workers.settings().catalog.is_some() {
            self.activate(process).expects_runtime = true;
        }
    }

    fn has_or_expects_recipe(&self, pid: u32) -> bool {
        let mut active = self.active.iter().filter_map(|id| self.processes.get(id));
        self.recipes.contains_key(&pid) || active.any(|state| state.pid == pid && state.expects_runtime)
    }

    /// The process that probably has a runtime after this change.
    pub fn expected_after(&self, change: &Change) -> Option<u32> {
        match change {
            Change::Fork { pid, parent, .. } if pid != parent && self.has_or_expects_recipe(*parent) => Some(*pid),
            Change::Map { pid, region } if builds::is_likely(text::file_name(&region.path)) => Some(*pid),
            _ => None,
        }
    }

    /// Of the requests that aren't served yet.
    pub fn pending_bytes(&self) -> usize {
        self.pending_bytes
    }

    /// Whether [`run`](Self::run) has anything to do.
    pub fn is_active(&self) -> bool {
        !self.active.is_empty()
    }

    /// Whether a job has been at one stack for the last two checks.
    pub fn is_stalled(&self) -> bool {
        let mut running = self.active.iter().filter_map(|id| self.processes.get(id)?.running.as_ref());
        running.any(|running| running.stalled_checks > 1)
    }

    pub fn take_cpu_nanos(&self) -> u64 {
        self.workers.take_cpu_nanos()
    }

    /// Starts the jobs that can start, waits for them until `timeout`, and fills the slots of all that are done.
    pub fn run(&mut self, maps: &mut ProcessMaps, timeout: Duration) {
        let is_check_due = self.last_check.elapsed() >= CHECK_INTERVAL;
        if is_check_due {
            self.last_check = Instant::now();
        }
        let (mut new, mut stalled) = (Vec::new(), 0);
        self.active.retain(|&id| {
            let Some(state) = self.processes.get_mut(&id) else { return false };
            match &mut state.running {
                Some(running) if is_check_due && self.workers.has_started(&running.job) => new.extend(running.check()),
                Some(_) => {}
                None => new.extend(state.start_job(id)),
            }
            let hangs = |it: &Running| usize::from(it.stalled_checks > 0) + usize::from(it.is_fallback);
            stalled += state.running.as_ref().map_or(0, hangs);
            state.running.is_some()
        });
        if self.is_active() {
            self.workers.exchange(new, stalled, timeout).into_iter().for_each(|outcome| self.finish(outcome, maps));
        }
    }

    fn finish(&mut self, Outcome { assignment, stacks }: Outcome, maps: &mut ProcessMaps) {
        let (id, now) = (assignment.job.process, sojourn_abi::now());
        let Some(state) = self.processes.get_mut(&id) else { return };
        // A job that hung and its fallback both get here, and the first one counts.
        if let Some(running) = state.running.take_if(|running| Arc::ptr_eq(&running.job, &assignment.job)) {
            self.pending_bytes -= running.job.requests.iter().map(request_bytes).sum::<usize>();
            for (slot, mut user) in running.slots.iter().zip(stacks) {
                user.iter_mut().for_each(|it| it.is_incomplete |= assignment.is_fallback && state.has_used_runtimes);
                slot.frames.set(user);
                slot.is_done.set(true);
            }
        }
        if let Some(mut runtimes) = assignment.runtimes {
            // A process that was read from `/proc` just after its `exec` seems to have that runtime in its former life too.
            let is_outlived = self.recipes.get(&state.pid).is_some_and(|&holder| holder > id);
            if let Some(recipe) = runtimes.new_recipe.take().filter(|_| !is_outlived) {
                let outcome = maps.set_runtime_recipe(state.pid, Some(&recipe));
                state.has_recipe = outcome.is_ok();
                self.recipes.extend(state.has_recipe.then_some((state.pid, id)));
                let refusal = outcome.err().zip(self.workers.settings().catalog.as_ref());
                refusal.inspect(|(why, catalog)| runtimes.mark_degraded(&catalog.statuses, why));
            }
            let is_young = now.saturating_sub(runtimes.first_seen) < YOUTH;
            let is_settled = state.process.upgrade().is_none_or(|process| runtimes.is_settled(process.files_mapped()));
            state.expects_runtime &= is_young && !is_settled;
            state.has_used_runtimes |= runtimes.last_used > 0;
            self.last_used = self.last_used.max(runtimes.last_used);
            self.last_young = self.last_young.max(if is_young { runtimes.last_used } else { 0 });
            self.needs_polling |= runtimes.needs_polling();
            state.runtimes = Some(runtimes);
        }
        if state.running.is_none() && state.requests.is_empty() && !state.expects_runtime {
            self.active.remove(&id);
        }
    }

    /// How soon the rings must be drained again. Names are read from a process's memory, which changes, and ends with it.
    pub fn drain_interval(&self) -> Option<Duration> {
        let is_recent = |time: u64| time > 0 && sojourn_abi::now().saturating_sub(time) < SECOND;
        let millis = match () {
            () if is_recent(self.last_young) => Some(20),
            () if is_recent(self.last_used) => Some(250),
            () => self.needs_polling.then_some(500),
        };
        millis.map(Duration::from_millis)
    }

    /// Call it about once a second.
    pub fn sweep(&mut self, maps: &mut ProcessMaps, now: u64) {
        let has_ended = |state: &ProcessState| state.process.upgrade().is_none_or(|process| process.has_ended());
        for (id, state) in self.processes.extract_if(|id, state| has_ended(state) && !self.active.contains(id)) {
            if state.has_recipe && self.recipes.get(&state.pid) == Some(&id) {
                self.recipes.remove(&state.pid);
                let _always_succeeds = maps.set_runtime_recipe(state.pid, None);
            }
        }
        self.processes.shrink_to(4 * self.processes.len());
        self.needs_polling = self.processes.values().flat_map(|it| &it.runtimes).any(ProcessRuntimes::needs_polling);
        if now.saturating_sub(self.last_aged) >= GENERATION {
            self.last_aged = now;
            self.workers.settings().catalog.iter().for_each(|catalog| catalog.builds.age());
            let all = self.processes.values_mut().flat_map(|state| &mut state.runtimes);
            all.flat_map(ProcessRuntimes::each).for_each(|runtime| runtime.age());
        }
        self.keep_runtime_caches_within(CACHE_BYTES);
    }

    pub fn drop_unwind_rules(&mut self) {
        self.workers.drop_caches();
    }

    /// Those that were used longest ago are emptied first.
    pub fn keep_runtime_caches_within(&mut self, mut bytes: usize) {
        let all = self.processes.values_mut().flat_map(|state| &mut state.runtimes);
        let mut used: Vec<_> = all.filter(|runtimes| runtimes.last_used > 0).collect();
        used.sort_unstable_by_key(|runtimes| std::cmp::Reverse(runtimes.last_used));
        for runtime in used.into_iter().flat_map(ProcessRuntimes::each) {
            match bytes.checked_sub(runtime.weight()) {
                Some(rest) => bytes = rest,
                None => runtime.forget(),
            }
        }
    }
}

impl Running {
    /// Gives its fallback, once it hangs.
    fn check(&mut self) -> Option<Assignment> {
        let progress = self.job.progress.load(Relaxed);
        self.stalled_checks = if progress == self.progress { self.stalled_checks + 1 } else { 0 };
        self.progress = progress;
        (self.stalled_checks >= STALLED_CHECKS && !self.is_fallback).then(|| {
            self.is_fallback = true;
            Assignment { job: self.job.clone(), runtimes: None, is_fallback: true }
        })
    }
}

impl ProcessState {
    fn start_job(&mut self, id: u64) -> Option<Assignment> {
        let living = self.process.upgrade().filter(|process| !process.has_ended());
        self.expects_runtime &= living.is_some() && self.runtimes.is_some();
        let search = living.filter(|_| self.expects_runtime).map(|process| process.address_space());
        if self.requests.is_empty() && search.is_none() {
            return None;
        }
        let job = Arc::new(Job { process: id, requests: take(&mut self.requests), search, progress: 0.into() });
        let (runtimes, slots) = (self.runtimes.take(), take(&mut self.slots));
        let is_fallback = runtimes.is_none();
        self.running = Some(Running { job: job.clone(), slots, progress: u64::MAX, stalled_checks: 0, is_fallback });
        Some(Assignment { job, runtimes, is_fallback })
    }
}
