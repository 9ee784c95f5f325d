//! Reads what runtimes keep of their tasks and their heap, on a thread of its own. It only reads, and stops nothing.
//!
//! The [`Inspector`] is the aggregator's end: it says which processes to look at, and takes their [`Report`]s.

mod subject;
mod trend;
mod worker;

pub use subject::{Coverage, Report};
pub use trend::{Rise, Trend};

use crate::unwind::RuntimeStatuses;
use foldhash::HashMap;
use sojourn_capture::Options;
use sojourn_model::Signal;
use sojourn_process::Process;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, Instant};
use worker::{Candidate, Settings, Shared, State, Worker};

/// The part of the budget that it may take, and the mean time between two rounds.
const BUDGET_SHARE: f64 = 0.04;
const INTERVAL: Duration = Duration::from_secs(1);
/// The same without a budget, as a share of one CPU.
const FREE_SHARE: f64 = 0.05;
const FREE_INTERVAL: Duration = Duration::from_millis(100);
/// By then a runtime has started, and most short processes have ended.
const SETTLING: Duration = Duration::from_millis(200);
/// A window waits no longer for its last round.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// A thread that has been at one process for this long hangs. So many may.
const STALLED: Duration = Duration::from_secs(5);
const MAX_THREADS: usize = 16;

struct Watch {
    process: Rc<Process>,
    /// The process's count of mapped files when it was last looked at.
    files_seen: Option<u64>,
}

pub struct Inspector {
    /// Absent if neither signal is asked for.
    shared: Option<Arc<Shared>>,
    /// Both by the process's id.
    watches: HashMap<u64, Watch>,
    settling: HashMap<u64, (Instant, Weak<Process>)>,
    /// Processes up to this id were there before the agent.
    pub last_old_process: u64,
}

impl Inspector {
    pub fn new(options: &Options, cpus: usize, long_wait: Duration, statuses: RuntimeStatuses) -> Self {
        let (share, interval) =
            options.budget.map_or((FREE_SHARE, FREE_INTERVAL), |it| (it * cpus as f64 * BUDGET_SHARE, INTERVAL));
        let settings = Settings {
            signals: options.signals,
            share,
            is_budgeted: options.budget.is_some(),
            interval,
            long_wait,
            statuses,
        };
        let (state, work_arrived, round_ended, watches, settling) = Default::default();
        let is_wanted = [Signal::Tasks, Signal::Memory].into_iter().any(|signal| options.signals.contains(signal));
        let shared = is_wanted.then(|| Arc::new(Shared { settings, state, work_arrived, round_ended }));
        Self { shared, watches, settling, last_old_process: 0 }
    }

    /// Call it whenever a selected process shows itself. It is looked at if it has new code.
    pub fn notice(&mut self, process: &Rc<Process>) {
        let seen = self.watches.get(&process.id).map_or(Some(0), |watch| watch.files_seen);
        if self.shared.is_some() && seen != Some(process.files_mapped()) {
            self.settling.entry(process.id).or_insert_with(|| (Instant::now(), Rc::downgrade(process)));
        }
    }

    /// How soon [`advance`](Self::advance) has more to do.
    pub fn timeout(&self) -> Option<Duration> {
        (!self.settling.is_empty()).then_some(SETTLING / 2)
    }

    /// Hands the processes that have settled to the thread. `may_read` has the last word on each.
    pub fn advance(&mut self, mut may_read: impl FnMut(&Process) -> bool) {
        let Some(shared) = self.shared.as_ref().filter(|_| !self.settling.is_empty()) else { return };
        let (now, mut state) = (Instant::now(), shared.state.lock());
        let settled = self
            .settling
            .extract_if(|_, (since, _)| now - *since >= SETTLING)
            .filter_map(|(_, (since, process))| Some((since, process.upgrade()?)));
        let before = state.candidates.len();
        for (since, process) in settled.filter(|(_, process)| !process.has_ended() && may_read(process)) {
            let (id, files_seen) = (process.id, Some(process.files_mapped()));
            if !state.subjects.contains_key(&id) && state.candidates.iter().take(before).all(|other| other.id != id) {
                state.candidates.push_back(Candidate {
                    id,
                    space: process.address_space(),
                    is_new: id > self.last_old_process,
                    since,
                });
            }
            self.watches.insert(id, Watch { process, files_seen });
        }
        if state.candidates.len() > before {
            wake(shared, &mut state);
        }
    }

    /// Gives the last reports of the processes that have ended, and lets go of their files. Call it about once a second.
    pub fn sweep(&mut self) -> Vec<(Rc<Process>, Report)> {
        let Some(shared) = &self.shared else { return Vec::new() };
        let (mut state, mut reports) = (shared.state.lock(), Vec::new());
        for (id, Watch { process, .. }) in self.watches.extract_if(|_, watch| watch.process.has_ended()) {
            let report =
                state.subjects.remove(&id).and_then(|subject| Some(subject.try_lock_for(FREE_INTERVAL)?.take(true)));
            reports.extend(report.map(|report| (process, report)));
        }
        state.subjects.retain(|id, _| self.watches.contains_key(id));
        state.candidates.retain(|candidate| self.watches.contains_key(&candidate.id));
        state.candidates.shrink_to(64);
        self.watches.shrink_to(4 * self.watches.len());
        self.settling.shrink_to(64.max(4 * self.settling.len()));
        reports
    }

    /// Stops reading a process that is no longer selected.
    pub fn forget(&mut self, process: &Process) {
        self.watches.remove(&process.id);
        self.shared.iter().for_each(|shared| drop(shared.state.lock().subjects.remove(&process.id)));
    }

    /// Has all processes read once more. Gives their reports, and how many were being read for too long to have one.
    pub fn close_window(&mut self) -> (Vec<(Rc<Process>, Report)>, u64) {
        let Some(shared) = &self.shared else { return Default::default() };
        let (mut state, mut reports, mut missing) = (shared.state.lock(), Vec::new(), 0);
        for id in std::mem::take(&mut state.postponed) {
            self.watches.entry(id).and_modify(|watch| watch.files_seen = None);
        }
        if !state.subjects.is_empty() {
            state.wants_closing_round = true;
            wake(shared, &mut state);
            shared.round_ended.wait_while_for(&mut state, |state| state.wants_closing_round, CLOSE_TIMEOUT);
        }
        for (watch, subject) in state.subjects.iter().filter_map(|(id, subject)| Some((self.watches.get(id)?, subject)))
        {
            match subject.try_lock() {
                Some(mut subject) => reports.push((watch.process.clone(), subject.take(false))),
                None => missing += 1,
            }
        }
        (reports, missing)
    }
}

/// Starts a thread if there is none, or if the last one hangs.
fn wake(shared: &Arc<Shared>, state: &mut State) {
    let hangs =
        state.busy_since.is_some_and(|since| since.elapsed() > STALLED) && Arc::strong_count(shared) <= 2 * MAX_THREADS;
    if state.generation == 0 || hangs {
        let worker = Worker::new(shared.clone(), state.generation + 1);
        match std::thread::Builder::new().name("sojourn-inspect".into()).spawn(move || worker.run()) {
            Ok(_) => (state.generation, state.busy_since) = (state.generation + 1, None),
            Err(error) => tracing::warn!("cannot start a thread to read tasks and heaps: {error}"),
        }
    }
    shared.work_arrived.notify_all();
}

impl Drop for Inspector {
    fn drop(&mut self) {
        if let Some(shared) = &self.shared {
            *shared.state.lock() = State { generation: u64::MAX, ..State::default() };
            shared.work_arrived.notify_all();
        }
    }
}
