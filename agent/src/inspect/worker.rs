//! The thread that reads runtimes' tasks and heaps: a round about once a second, and one as each window closes.
//!
//! A process's memory can hang it. Another thread then takes over, and leaves that process out.

use super::subject::{Allowance, Subject};
use crate::unwind::RuntimeStatuses;
use foldhash::HashMap;
use parking_lot::{Condvar, Mutex, MutexGuard};
use sojourn_binary::Unavailable;
use sojourn_model::Signals;
use sojourn_process::AddressSpace;
use sojourn_runtimes::inspect::Finder;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The CPU seconds for the first readings of all processes. They come back at a quarter of the share.
const BURST: f64 = 3.0;
const WHILE_CATCHING_UP: Duration = Duration::from_millis(50);
/// A window's end has a process read unless that has overspent by the income of so many seconds.
const DEBT_SECONDS: f64 = 30.0;
/// For all processes together. Past it, the largest is given up.
const MAX_BYTES: usize = 24 << 20;

#[derive(Clone)]
pub struct Settings {
    pub signals: Signals,
    /// The share of one CPU that it may take.
    pub share: f64,
    pub is_budgeted: bool,
    /// The mean time between two rounds.
    pub interval: Duration,
    pub long_wait: Duration,
    pub statuses: RuntimeStatuses,
}

/// A process that may have such a runtime.
pub struct Candidate {
    pub id: u64,
    pub space: Arc<AddressSpace>,
    /// It began while the agent ran.
    pub is_new: bool,
    /// When it was noticed.
    pub since: Instant,
}

#[derive(Default)]
pub struct State {
    pub candidates: VecDeque<Candidate>,
    /// Those whose files couldn't be read this time.
    pub postponed: Vec<u64>,
    /// By the process's id.
    pub subjects: HashMap<u64, Arc<Mutex<Subject>>>,
    pub wants_closing_round: bool,
    /// A thread of an earlier one ends as soon as it can.
    pub generation: u64,
    /// When the thread turned to the process that it is reading.
    pub busy_since: Option<Instant>,
}

pub struct Shared {
    pub settings: Settings,
    pub state: Mutex<State>,
    pub work_arrived: Condvar,
    pub round_ended: Condvar,
}

pub struct Worker {
    shared: Arc<Shared>,
    generation: u64,
    finder: Finder,
    last_round: Instant,
    next_round: Instant,
    burst: f64,
    /// The income that the last round's subjects had no use for, and how many had use for more.
    unused: (f64, usize),
}

impl Worker {
    pub fn new(shared: Arc<Shared>, generation: u64) -> Self {
        let (finder, now) = (Finder::new(shared.settings.long_wait), Instant::now());
        Self { shared, generation, finder, last_round: now, next_round: now, burst: BURST, unused: (0.0, 0) }
    }

    pub fn run(mut self) {
        sojourn_binary::set_thread_may_hang(true);
        let shared = self.shared.clone();
        let mut state = shared.state.lock();
        while state.generation == self.generation {
            if state.wants_closing_round || (!state.subjects.is_empty() && Instant::now() >= self.next_round) {
                self.round(&mut state);
            } else if let Some(candidate) = state.candidates.pop_front() {
                if !state.subjects.contains_key(&candidate.id) {
                    self.consider(&mut state, candidate);
                }
            } else if state.subjects.is_empty() {
                shared.work_arrived.wait(&mut state);
            } else {
                shared.work_arrived.wait_until(&mut state, self.next_round);
            }
        }
    }

    /// `None` if it panicked, or another thread has taken over meanwhile.
    fn unlocked<T>(generation: u64, state: &mut MutexGuard<'_, State>, work: impl FnOnce() -> T) -> Option<T> {
        if state.generation != generation {
            return None;
        }
        state.busy_since = Some(Instant::now());
        let result = MutexGuard::unlocked(state, || catch_unwind(AssertUnwindSafe(work)).ok());
        (state.generation == generation).then(|| state.busy_since = None).and(result)
    }

    fn consider(&mut self, state: &mut MutexGuard<'_, State>, Candidate { id, space, is_new, since }: Candidate) {
        let Settings { signals, statuses, .. } = &self.shared.settings;
        let finder = &mut self.finder;
        let find = move || {
            Ok(finder.find(&space, is_new)?.and_then(|found| Subject::new(space.pid, since, found, *signals, statuses)))
        };
        match Self::unlocked(self.generation, state, find) {
            Some(Ok(Some(subject))) => {
                // Time without a subject earns nothing.
                self.last_round = if state.subjects.is_empty() { Instant::now() } else { self.last_round };
                self.next_round = self.next_round.min(Instant::now() + WHILE_CATCHING_UP);
                state.subjects.insert(id, Arc::new(subject.into()));
            }
            Some(Err(Unavailable)) => state.postponed.push(id),
            Some(Ok(None)) | None => {}
        }
    }

    /// Every subject gets an equal share of the time, and what some don't use goes to the others.
    fn round(&mut self, state: &mut MutexGuard<'_, State>) {
        let (&Settings { share, interval, is_budgeted, .. }, now) = (&self.shared.settings, Instant::now());
        let (subjects, closes) = (Vec::from_iter(state.subjects.values().cloned()), state.wants_closing_round);
        let (earned, count) =
            (share * (now - std::mem::replace(&mut self.last_round, now)).as_secs_f64(), subjects.len().max(1) as f64);
        let bonus = self.unused.0 / self.unused.1.max(1) as f64;
        let debt = closes.then_some(DEBT_SECONDS * share / count);
        let mut allowance = Allowance {
            income: earned / count + bonus,
            debt,
            burst: BURST.min(self.burst + earned / 4.0),
            is_budgeted,
        };
        let (mut weights, mut is_behind) = (Vec::new(), false);
        self.unused = (0.0, 0);
        for subject in &subjects {
            let turn = || {
                let mut subject = subject.try_lock()?;
                let unused = catch_unwind(AssertUnwindSafe(|| subject.pass(&mut allowance)));
                let unused = unused.map_err(|_| subject.give_up("reading its tasks failed")).ok()?;
                Some((unused, subject.weight(), subject.is_catching_up()))
            };
            let Some((unused, weight, is_catching_up)) = Self::unlocked(self.generation, state, turn).flatten() else {
                continue;
            };
            self.unused = (self.unused.0 + (unused - bonus).max(0.0), self.unused.1 + usize::from(unused == 0.0));
            is_behind |= is_catching_up;
            weights.push((weight, subject));
        }
        if weights.iter().map(|(weight, _)| weight).sum::<usize>() > MAX_BYTES {
            let largest = weights.into_iter().max_by_key(|&(weight, _)| weight).and_then(|(_, it)| it.try_lock());
            largest
                .into_iter()
                .for_each(|mut it| it.give_up("its tasks and heap would take too much of the agent's memory"));
        }
        self.burst = allowance.burst;
        // At random, so that it falls in step with no timer of the program's.
        let pause =
            if is_behind && self.burst > 0.0 { WHILE_CATCHING_UP } else { interval.mul_f64(0.5 + fastrand::f64()) };
        self.next_round = Instant::now() + pause;
        if closes && state.generation == self.generation {
            state.wants_closing_round = false;
            self.shared.round_ended.notify_all();
        }
    }
}
