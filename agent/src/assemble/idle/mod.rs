//! Tells whether a thread waits for work to arrive, or for something that holds work up.
//!
//! The kernel gives a first guess. [`clues`] adds what one stack says, by the [`rules`] of its runtime, and where that
//! leaves it open, the [`history`] of that place in the program decides. [`tasks`] does the same for
//! goroutines and async tasks.

mod clues;
mod history;
mod rules;
mod tasks;
#[cfg(test)]
mod tests;

use crate::aggregate::{Ending, SampledWait, SampledWaker, StackId, Stacks, Waited};
use crate::symbolize::{Location, kernel_stack};
use clues::{Clues, Traits};
use foldhash::{HashMap, fast::FixedState};
use history::{History, SiteId, Waker};
use sojourn_capture::Basis;
use sojourn_config::IdleRules;
use sojourn_model::{Frame, HoldsUp, Labels, Wait, labels};
use sojourn_runtimes::TaskState;
use std::{hash::BuildHasher, rc::Rc, time::Duration};
use tasks::TaskClassifier;

/// Past so many frames, their traits are worked out anew.
const MAX_TRAITS: usize = 3000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub wait: Wait,
    pub holds_up: HoldsUp,
}

impl Verdict {
    pub fn label(self, labels: &Labels) -> Labels {
        let labels = self.wait.label(labels);
        if self.wait.reason.is_queued() { labels } else { self.holds_up.label(&labels) }
    }
}

/// What lasts from window to window.
pub struct Classifier {
    rules: IdleRules,
    history: History,
    /// By the frame's fingerprint.
    traits: HashMap<u64, Traits>,
    tasks: TaskClassifier,
}

/// Judges the waits of one window.
pub struct WindowClassifier<'a> {
    lasting: &'a mut Classifier,
    frames: &'a [Location],
    stacks: &'a Stacks,
    length: Duration,
    /// By the process's id. The processes of one program in one workload teach each other.
    programs: HashMap<u64, u64>,
    clues: HashMap<(Waited, StackId), Rc<Clues>>,
}

impl Classifier {
    pub fn new(rules: IdleRules) -> Self {
        Self { rules, history: History::default(), traits: HashMap::default(), tasks: TaskClassifier::default() }
    }

    pub fn start_window<'a>(
        &'a mut self,
        frames: &'a [Location],
        stacks: &'a Stacks,
        processes: &HashMap<u64, Labels>,
        length: Duration,
    ) -> WindowClassifier<'a> {
        let program = |its: &Labels| {
            let names = [labels::SERVICE_NAME, labels::CONTAINER_ID, labels::EXECUTABLE_NAME];
            FixedState::default().hash_one(names.map(|name| its.get(name)))
        };
        let programs = processes.iter().map(|(&id, its)| (id, program(its))).collect();
        self.history.start_window(length, &programs);
        if self.traits.len() > MAX_TRAITS {
            self.traits = HashMap::default();
        }
        WindowClassifier { lasting: self, frames, stacks, length, programs, clues: HashMap::default() }
    }
}

impl<'a> WindowClassifier<'a> {
    fn resolve(&mut self, stack: StackId) -> Vec<(&'a Frame, Traits)> {
        let stack = self.stacks.get(stack);
        let (frames, mut resolved) = (self.frames, Vec::with_capacity(2 * stack.len()));
        for frame in stack.iter().flat_map(|&at| &*frames[at as usize].frames) {
            resolved
                .push((&**frame, *self.lasting.traits.entry(frame.fingerprint()).or_insert_with(|| Traits::of(frame))));
        }
        resolved
    }

    fn program(&self, process: u64) -> u64 {
        self.programs.get(&process).copied().unwrap_or(process)
    }

    fn site(&mut self, process: u64, waited: Waited, stack: StackId) -> (SiteId, Rc<Clues>) {
        // How a wait was weighed is no clue, and differs for each process.
        let key = (Waited { basis: Basis::Exact, ..waited }, stack);
        let clues = self.clues.get(&key).cloned().unwrap_or_else(|| {
            let resolved = self.resolve(stack);
            let clues = Rc::new(Clues::of(&self.lasting.rules, waited, &resolved));
            self.clues.insert(key, clues.clone());
            clues
        });
        (self.program(process) ^ clues.site, clues)
    }

    /// Threads of the process were blocked at this stack for `nanos`. Tell of all such stacks before [`Self::learn`].
    pub fn note_stack(&mut self, process: u64, waited: Waited, stack: StackId, nanos: u64) {
        let ((site, clues), program) = (self.site(process, waited, stack), self.program(process));
        self.lasting.history.note_site(site, program, &clues, Duration::from_nanos(nanos).as_secs_f32(), self.length);
    }

    fn waker(&mut self, wait: &SampledWait, clues: &Clues) -> Option<Waker> {
        let SampledWaker { thread, stack, waits_here_too } = wait.waker?;
        let frames = self.stacks.get(stack);
        let calls = |functions: &[&str]| kernel_stack::calls_any(functions, frames, self.frames);
        Some(match thread {
            _ if calls(&["hrtimer_wakeup", "process_timeout"]) => Waker::Timeout,
            _ if calls(&["io_complete_rw"]) => Waker::Disk,
            _ if kernel_stack::interrupt(frames, self.frames).is_some() => Waker::Outside,
            Some(thread) if self.program(thread.0) == self.program(wait.thread.0) => {
                let (resolved, waiting) = (self.resolve(stack), clues.path.own);
                match clues::own_calls(&resolved).find(|own| waiting.is_some_and(|its| its.0 == own.0)) {
                    same @ Some(_) if same == waiting => Waker::Relay,
                    same_function => Waker::Sibling(thread, same_function.is_some() || waits_here_too),
                }
            }
            _ => Waker::Outside,
        })
    }

    pub fn learn(&mut self) {
        let log = &self.stacks.log;
        let mut sites = Vec::with_capacity(log.waits.len());
        for (&thread, &nanos) in &log.cpu_nanos {
            self.lasting.history.note_cpu_time(thread, Duration::from_nanos(nanos).as_secs_f32());
        }
        for wait in &log.waits {
            // A wait may have earned only its waker a stack.
            self.note_stack(wait.thread.0, wait.waited, wait.stack, 0);
            let (site, clues) = self.site(wait.thread.0, wait.waited, wait.stack);
            match wait.ending {
                Ending::Open => self.lasting.history.note_open_wait(wait.thread, site),
                Ending::Ended { nanos, weight_nanos } => {
                    let [length, weight] = [nanos, weight_nanos].map(Duration::from_nanos);
                    let ran = Duration::from_nanos(log.cpu_nanos.get(&wait.thread).copied().unwrap_or_default());
                    self.lasting.history.note_wait(
                        wait.thread,
                        site,
                        length,
                        weight,
                        ran.div_duration_f32(self.length),
                    );
                }
            }
            sites.push((site, clues));
        }
        for (wait, (site, clues)) in log.waits.iter().zip(sites) {
            if let Some(waker) = self.waker(wait, &clues) {
                self.lasting.history.note_wakeup(site, &waker);
            }
        }
    }

    pub fn judge_task(&mut self, state: TaskState, stack: StackId) -> Verdict {
        let frames = self.stacks.get(stack).iter().flat_map(|&at| &*self.frames[at as usize].frames);
        let (reason, holds_up) = self.lasting.tasks.judge(&self.lasting.rules, state, frames);
        Verdict { wait: Wait { reason, idle: holds_up == HoldsUp::Nothing }, holds_up }
    }

    pub fn judge(&mut self, process: u64, waited: Waited, stack: StackId, is_in_span: bool) -> Verdict {
        if waited.wait.reason.is_queued() {
            return Verdict { wait: waited.wait, holds_up: HoldsUp::Work };
        }
        let (site, clues) = self.site(process, waited, stack);
        let (reason, holds_up) = self.lasting.history.judge(site, &clues, waited.is_long, is_in_span);
        Verdict { wait: Wait { reason, idle: holds_up == HoldsUp::Nothing }, holds_up }
    }
}
