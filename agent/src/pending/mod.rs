//! Keeps back the data of processes whose pod or container isn't known yet, and lets it go once it is.

mod spill;

use crate::filter::{Decision, ProcessFacts, ProcessFilter, UNDECIDED, Undecided};
use foldhash::{HashMap, HashSet};
use sojourn_model::{Frame, Labels, Loss, State, Usage, Window, labels};
use spill::Spilled;
use std::time::{Duration, Instant};
use std::{collections::VecDeque, mem::take, path::PathBuf, sync::Arc};

/// Data is lost once the API server has been up for this long without telling of its pod.
const LONGEST: Duration = Duration::from_secs(600);
/// Past so many in memory, the oldest windows go to the disk. Stacks, workloads, system calls and probes' groups count
/// as one each.
const MAX_ENTRIES: usize = 20_000;
/// About so many come back from there with one window.
const ENTRIES_AT_ONCE: usize = 10_000;
/// Past either bound, the oldest is lost. Each window on disk holds a descriptor.
const MAX_DISK_BYTES: u64 = 128 << 20;
const MAX_WINDOWS: usize = 4096;
/// How long the last window waits for its answers.
const LAST_WAIT: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(50);

/// The part of a window whose processes are undecided.
struct PendingWindow {
    /// Empty while its data is on disk.
    window: Window,
    spilled: Option<Spilled>,
    entries: usize,
    /// Its [`Undecided`], without those that have had their decision.
    processes: Vec<Option<Arc<ProcessFacts>>>,
    since: Instant,
    /// How many parts of it have gone.
    parts: u64,
}

/// All that is held. It passes from one run of capture to the next.
#[derive(Default)]
pub struct Backlog {
    /// Oldest first.
    held: VecDeque<PendingWindow>,
    /// The windows of a long outage share them.
    processes: HashSet<Arc<ProcessFacts>>,
}

fn entries(window: &Window) -> usize {
    let groups = |usage: &Usage| usage.probes.values().map(|probe| probe.groups().count()).sum::<usize>();
    let stacks = window.profiles.iter().map(|profile| profile.stacks().len());
    stacks.chain(window.usage.values().map(|usage| 1 + usage.syscalls.len() + groups(usage))).sum()
}

/// The labels of a stack that had placeholders, now that its process has `its`.
fn completed(stack: &Labels, its: &Labels) -> Labels {
    match stack.get(labels::SERVICE_NAME) {
        Some(Frame::INTERRUPT) => crate::assemble::interrupt_of(its),
        _ => its.and(&stack.filter(|name| labels::RESERVED.contains(&name))),
    }
}

impl PendingWindow {
    /// Takes out all that has a decision.
    fn release(&mut self, filter: &ProcessFilter, matched: &mut [bool]) -> Window {
        let mut decisions = HashMap::<Labels, Decision>::default();
        let mut pending = vec![None; self.processes.len()];
        let mut decide = |found: &Labels| {
            let facts_at = |nth: usize| Some((nth, self.processes.get(nth)?.as_ref()?));
            let Some((nth, facts)) = found.get(UNDECIDED).and_then(|nth| facts_at(nth.parse().ok()?)) else {
                return Decision::Include(found.clone());
            };
            let pid = found.get(labels::PROCESS_PID).unwrap_or_default();
            let decision = decisions
                .entry(found.filter(|name| [UNDECIDED, labels::PROCESS_PID].contains(&name)))
                .or_insert_with(|| {
                    let mut facts = ProcessFacts::clone(facts);
                    facts.labels = facts.labels.with(labels::PROCESS_PID, pid);
                    filter.decide(&facts, matched)
                });
            match decision {
                Decision::Include(its) => Decision::Include(completed(found, its)),
                Decision::Exclude => Decision::Exclude,
                Decision::Pending => {
                    pending[nth] = Some(facts.clone());
                    Decision::Pending
                }
            }
        };
        let (mut ready, mut kept) = (self.window.emptied(), self.window.emptied());
        for (nth, profile) in take(&mut self.window.profiles).into_iter().enumerate() {
            let (mut going, mut staying) = (Vec::new(), Vec::new());
            for (stack, value) in profile.stacks() {
                match decide(&stack.labels) {
                    Decision::Include(labels) => going.push((labels, &*stack.frames, value)),
                    Decision::Pending => staying.push((stack.labels.clone(), &*stack.frames, value)),
                    Decision::Exclude => {}
                }
            }
            ready.profiles[nth].copy_from(&profile, going);
            kept.profiles[nth].copy_from(&profile, staying);
        }
        for (workload, usage) in take(&mut self.window.usage) {
            match decide(&workload) {
                Decision::Include(labels) => ready.usage.entry(labels.workload()).or_default().merge(&usage),
                Decision::Pending => drop(kept.usage.insert(workload, usage)),
                Decision::Exclude => {}
            }
        }
        (self.entries, self.window, self.processes) = (entries(&kept), kept, pending);
        ready
    }

    /// The same, as a window that can stand beside the one that it came from.
    fn release_late(&mut self, filter: &ProcessFilter, matched: &mut [bool]) -> Option<Window> {
        let mut part = Some(self.release(filter, matched)).filter(|part| entries(part) > 0)?;
        self.parts += 1;
        part.part = self.parts;
        part.span.end = part.span.end.saturating_sub(self.parts);
        part.profiles.retain(|profile| !profile.is_empty());
        part.has_syscalls &= part.usage.values().any(|usage| !usage.syscalls.is_empty());
        Some(part)
    }
}

pub struct PendingMetadata {
    filter: Arc<ProcessFilter>,
    pub backlog: Backlog,
    /// Where what doesn't fit in memory waits.
    folder: Option<PathBuf>,
    /// The rules that have matched here.
    matched: Vec<bool>,
}

impl PendingMetadata {
    pub fn new(filter: Arc<ProcessFilter>, folder: Option<PathBuf>) -> Self {
        Self { matched: vec![false; filter.rules.names().len()], filter, folder, backlog: Backlog::default() }
    }

    /// Takes out of `window` what must be held, and adds what no longer must.
    pub fn pass(&mut self, window: &mut Window, undecided: Undecided, is_last: bool) {
        let processes = undecided.0.into_iter().map(|facts| {
            let shared = self.backlog.processes.get(&facts).cloned().unwrap_or_else(|| facts.into());
            self.backlog.processes.insert(shared.clone());
            Some(shared)
        });
        let processes: Vec<_> = processes.collect();
        if is_last {
            self.await_answers();
        }
        self.release_backlog(window);
        if !processes.is_empty() {
            let blank = window.emptied();
            let all = Window { profiles: take(&mut window.profiles), usage: take(&mut window.usage), ..blank };
            let mut held =
                PendingWindow { window: all, spilled: None, entries: 0, processes, since: Instant::now(), parts: 0 };
            Window { profiles: window.profiles, usage: window.usage, .. } =
                held.release(&self.filter, &mut self.matched);
            self.backlog.held.push_back(held);
        }
        window.rules.matched.iter_mut().zip(&self.matched).for_each(|(there, here)| *there |= *here);
        window.health.lose(Loss::UnknownPod, self.keep_bounds(is_last) as u64);
    }

    fn release_backlog(&mut self, window: &mut Window) {
        let Backlog { held, processes } = &mut self.backlog;
        let answered = processes.iter().filter(|facts| self.filter.verdict(facts, &mut []).is_some());
        let answered: HashSet<_> = answered.map(Arc::as_ptr).collect();
        let mut read = 0;
        for held in
            held.iter_mut().filter(|held| held.processes.iter().flatten().any(|it| answered.contains(&Arc::as_ptr(it))))
        {
            held.since = Instant::now();
            if let Some(spilled) = held.spilled.take_if(|_| read < ENTRIES_AT_ONCE) {
                read += held.entries;
                if let Err(error) = spilled.put_into(&mut held.window) {
                    tracing::warn!("cannot read back the data that was held on disk until its pod was known: {error}");
                    window.health.lose(Loss::UnknownPod, held.entries as u64);
                }
            }
            if held.spilled.is_none() {
                window.late.extend(held.release_late(&self.filter, &mut self.matched));
            }
        }
    }

    /// Gives how many entries are lost.
    fn keep_bounds(&mut self, is_last: bool) -> usize {
        let Backlog { held: all, processes } = &mut self.backlog;
        let is_down = self.filter.directory.status().is_some_and(|watch| watch.state != State::Ok);
        let (mut lost, mut windows, mut in_memory, mut on_disk) = (0, 0, 0, 0);
        for held in all.iter_mut().rev().filter(|held| held.entries > 0) {
            held.since = if is_down { Instant::now() } else { held.since };
            let mut is_kept = !is_last && windows < MAX_WINDOWS && held.since.elapsed() <= LONGEST;
            if is_kept && held.spilled.is_none() && in_memory + held.entries > MAX_ENTRIES {
                // If the disk fails, the store says so.
                held.spilled = self.folder.as_ref().and_then(|it| Spilled::take_from(&mut held.window, it).ok());
                is_kept = held.spilled.is_some();
            }
            match &held.spilled {
                Some(spilled) => on_disk += spilled.bytes,
                None => in_memory += held.entries,
            }
            windows += 1;
            lost += if is_kept && on_disk <= MAX_DISK_BYTES { 0 } else { take(&mut held.entries) };
        }
        all.retain(|held| held.entries > 0);
        processes.retain(|facts| Arc::strong_count(facts) > 1);
        lost
    }

    fn await_answers(&self) {
        let start = Instant::now();
        let is_pending = |facts: &Arc<ProcessFacts>| self.filter.verdict(facts, &mut []).is_none();
        while start.elapsed() < LAST_WAIT && self.backlog.processes.iter().any(is_pending) {
            std::thread::sleep(POLL);
        }
        self.filter.directory.stop_waiting();
    }
}
