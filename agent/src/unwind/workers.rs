//! The threads that unwind. There is one until jobs back up, or it hangs on a process's memory or files.

use super::frame::UserFrames;
use super::runtimes::ProcessRuntimes;
use super::walk::{Request, Settings, Walker};
use parking_lot::{Condvar, Mutex, MutexGuard};
use sojourn_process::AddressSpace;
use sojourn_unwind::Unwinder;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// Not counting those that hang. Each has a cache of unwind rules.
const MAX_ACTIVE: usize = 4;
const MAX_THREADS: usize = 256;
/// A job that has waited this long for a worker gets another.
const BACKLOG_DELAY: Duration = Duration::from_millis(150);
/// Further workers end once no job has waited so long for this time. Their caches stay longer.
const CALM: Duration = Duration::from_secs(2);
const CACHE_TIMEOUT: Duration = Duration::from_secs(15);

/// Stacks of one process.
pub struct Job {
    /// The process's id.
    pub process: u64,
    pub requests: Vec<Request>,
    /// To search for runtimes in, even without a request.
    pub search: Option<Arc<AddressSpace>>,
    /// How many requests have been served.
    pub progress: AtomicU64,
}

pub struct Assignment {
    pub job: Arc<Job>,
    pub runtimes: Option<ProcessRuntimes>,
    /// It stands in for a job that hangs, so it does nothing that could hang too.
    pub is_fallback: bool,
}

pub struct Outcome {
    pub assignment: Assignment,
    /// One for each request.
    pub stacks: Vec<Option<UserFrames>>,
}

#[derive(Default)]
struct State {
    queue: VecDeque<(Instant, Assignment)>,
    outcomes: Vec<Outcome>,
    /// Those not in use. The last has the warmest cache.
    unwinders: Vec<Unwinder>,
    threads: usize,
    running: usize,
    /// How many workers may run at once, and when that was last raised.
    parallelism: usize,
    last_backlog: Option<Instant>,
    /// The waiting aggregator is woken at so many outcomes.
    awaited: usize,
    is_closed: bool,
}

struct Shared {
    settings: Settings,
    state: Mutex<State>,
    work_arrived: Condvar,
    work_done: Condvar,
    cpu_nanos: AtomicU64,
}

pub struct Workers {
    shared: Arc<Shared>,
    max_active: usize,
}

impl Workers {
    pub fn new(settings: Settings) -> Self {
        let (state, work_arrived, work_done, cpu_nanos) = Default::default();
        let max_active = std::thread::available_parallelism().map_or(1, usize::from).clamp(2, MAX_ACTIVE);
        Self { shared: Arc::new(Shared { settings, state, work_arrived, work_done, cpu_nanos }), max_active }
    }

    pub fn settings(&self) -> &Settings {
        &self.shared.settings
    }

    /// The CPU time that sampled stacks have taken since the last call.
    pub fn take_cpu_nanos(&self) -> u64 {
        self.shared.cpu_nanos.swap(0, Relaxed)
    }

    /// Drops the unwind rules of the workers that are idle.
    pub fn drop_caches(&self) {
        self.shared.state.lock().unwinders.clear();
    }

    /// Queues `new`, and waits for as many outcomes, but at least one, until `timeout`. `stalled` jobs make no progress.
    pub fn exchange(&self, new: Vec<Assignment>, stalled: usize, timeout: Duration) -> Vec<Outcome> {
        let (mut state, now) = (self.shared.state.lock(), Instant::now());
        state.awaited = (state.outcomes.len() + new.len()).max(1);
        state.queue.extend(new.into_iter().map(|assignment| (now, assignment)));
        if state.queue.front().is_some_and(|(since, _)| now - *since >= BACKLOG_DELAY) {
            state.parallelism = (state.parallelism + 1).min(self.max_active + stalled).min(MAX_THREADS);
            state.last_backlog = Some(now);
        } else if state.last_backlog.is_none_or(|last| now - last >= CALM) {
            state.parallelism = 1 + stalled.min(state.running);
        }
        if state.last_backlog.take_if(|last| now - *last >= CACHE_TIMEOUT).is_some() {
            state.unwinders = state.unwinders.pop().into_iter().collect();
        }
        for nth in 0..state.parallelism.saturating_sub(state.running).min(state.queue.len()) {
            if state.running + nth < state.threads {
                self.shared.work_arrived.notify_one();
                continue;
            }
            let shared = self.shared.clone();
            match std::thread::Builder::new().name("sojourn-unwind".into()).spawn(move || shared.serve()) {
                Ok(_) => state.threads += 1,
                Err(error) => tracing::warn!("cannot start a thread to unwind stacks: {error}"),
            }
        }
        self.shared.work_done.wait_while_for(&mut state, |state| state.outcomes.len() < state.awaited, timeout);
        state.awaited = usize::MAX;
        std::mem::take(&mut state.outcomes)
    }

    /// Whether a worker has begun this job.
    pub fn has_started(&self, job: &Arc<Job>) -> bool {
        self.shared.state.lock().queue.iter().all(|(_, queued)| !Arc::ptr_eq(&queued.job, job))
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        let mut state = self.shared.state.lock();
        (state.is_closed, state.queue, state.outcomes) = (true, VecDeque::new(), Vec::new());
        self.shared.work_arrived.notify_all();
    }
}

impl Shared {
    fn serve(&self) {
        let (mut state, mut cpu_clock) = (self.state.lock(), 0);
        while !state.is_closed && (state.threads <= state.parallelism || !state.queue.is_empty()) {
            let Some((_, assignment)) = state.queue.pop_front() else {
                self.work_arrived.wait(&mut state);
                continue;
            };
            let mut unwinder = state.unwinders.pop().unwrap_or_default();
            state.running += 1;
            let outcome = MutexGuard::unlocked(&mut state, || self.run(assignment, &mut unwinder, &mut cpu_clock));
            state.running -= 1;
            state.unwinders.push(unwinder);
            state.outcomes.push(outcome);
            if state.outcomes.len() >= state.awaited {
                self.work_done.notify_one();
            }
        }
        state.threads -= 1;
    }

    /// `cpu_clock` is this thread's, as of its last job's end.
    fn run(&self, mut assignment: Assignment, unwinder: &mut Unwinder, cpu_clock: &mut u64) -> Outcome {
        let job = &assignment.job;
        sojourn_binary::set_thread_may_hang(!assignment.is_fallback);
        let mut walker = Walker { settings: &self.settings, unwinder, runtimes: assignment.runtimes.as_mut() };
        job.search.iter().for_each(|space| walker.search_runtimes(space, space.pid));
        let serve = |request| {
            // A parser's panic costs that stack its frames and nothing more.
            let user = catch_unwind(AssertUnwindSafe(|| walker.serve(request)));
            job.progress.fetch_add(1, Relaxed);
            user.ok().flatten()
        };
        let stacks = job.requests.iter().map(serve).collect();
        let start = std::mem::replace(cpu_clock, sojourn_capture::thread_cpu_nanos());
        if job.requests.iter().any(|request| request.unread.is_none()) {
            self.cpu_nanos.fetch_add(*cpu_clock - start, Relaxed);
        }
        Outcome { assignment, stacks }
    }
}
