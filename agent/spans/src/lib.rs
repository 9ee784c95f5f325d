//! Finds where each process publishes its threads' spans, and tells BPF, which reads them at each snapshot.
//!
//! There are two sources: OpenTelemetry's thread context, behind a thread-local symbol, and Go's pprof labels. The
//! process context names the service. All of it is hostile, and is read only on the pool.

mod context;
mod files;
mod go;
mod sleeper;
pub mod tls;
mod watch;

pub use go::release_of as go_release;

use files::Inspector;
use foldhash::HashMap;
use sojourn_binary::{Pool, QUICK, Resource};
use sojourn_capture::{ProcessMaps, Snapshot, Thread};
use sojourn_model::{Change, Health, Link, Loss};
use sojourn_process::{Memory, Process};
use std::rc::{Rc, Weak};
use std::time::Duration;
use watch::Watch;

const MILLISECOND: u64 = 1_000_000;
const SECOND: u64 = 1000 * MILLISECOND;
/// By then a loader has bound what it mapped, and most short processes have ended.
const SETTLING: u64 = 20 * MILLISECOND;
/// How many processes' lists of mappings may be read between two sweeps.
const SEARCHES_PER_SWEEP: u32 = 100;
const MAX_WARNINGS: u64 = 10;

/// The span in a goroutine's pprof labels, which lie at `labels` in a program of this release.
pub fn of_goroutine(memory: &Memory, release: u32, labels: u64) -> Option<Link> {
    sleeper::from_labels(memory, go::form_in(release), labels)
}

/// What the watches of all processes share.
struct Shared {
    pool: Pool,
    inspector: Inspector,
    searches_left: u32,
}

/// A process that has mapped code, and that is looked at without waiting for a stack.
struct Expected {
    since: u64,
    process: Weak<Process>,
}

pub struct Spans {
    shared: Shared,
    /// Both by pid.
    watches: HashMap<u32, Box<Watch>>,
    expected: HashMap<u32, Expected>,
    /// Pids whose recipe is not the kernel's.
    stale_recipes: Vec<u32>,
    unsupported: u64,
    warnings: u64,
}

impl Spans {
    pub fn new(pool: Pool) -> Self {
        let shared = Shared { pool, inspector: Inspector::default(), searches_left: SEARCHES_PER_SWEEP };
        let (watches, expected, stale_recipes) = Default::default();
        Self { shared, watches, expected, stale_recipes, unsupported: 0, warnings: 0 }
    }

    /// The process that may have a new source of spans after this change.
    pub fn expected_after(&self, change: &Change) -> Option<u32> {
        match change {
            Change::Fork { pid, parent, .. } if pid != parent => self.watches.get(parent)?.recipe.map(|_| *pid),
            Change::Map { pid, region } if region.inode.number != 0 => Some(*pid),
            _ => None,
        }
    }

    /// `since` is the time of the change.
    pub fn expect(&mut self, process: &Rc<Process>, since: u64) {
        let (pid, process) = (process.pid, Rc::downgrade(process));
        if self.expected.get(&pid).is_none_or(|known| !known.process.ptr_eq(&process)) {
            self.expected.insert(pid, Expected { since, process });
        }
    }

    /// Call it whenever a thread of a selected process shows itself. It does whatever is due, which is seldom anything.
    pub fn notice(&mut self, process: &Rc<Process>, thread: &Thread) {
        self.update(process, thread.tid, thread.image.time);
    }

    /// Gives whether all of its files have been looked at.
    fn update(&mut self, process: &Rc<Process>, tid: u32, began: u64) -> bool {
        if process.has_ended() || !process.has_file(|_| true) {
            return true;
        }
        let watch = self.watches.entry(process.pid).or_insert_with(|| Watch::new(process).into());
        let before = watch.recipe;
        if watch.id > process.id {
            return true;
        } else if watch.id < process.id {
            **watch = Watch::new(process);
        }
        let obstacle = watch.update(&mut self.shared, process, tid);
        // An `exec` maps its program before it ends, so we may have looked in its midst.
        watch.recipe.iter_mut().for_each(|recipe| recipe.made_ns = recipe.made_ns.max(began));
        let is_settled = watch.is_settled(process);
        self.stale_recipes.extend((watch.recipe != before).then_some(process.pid));
        obstacle.inspect(|why| self.complain(process.pid, why));
        is_settled
    }

    fn complain(&mut self, pid: u32, why: &str) {
        self.unsupported += 1;
        self.warnings += 1;
        if self.warnings <= MAX_WARNINGS {
            tracing::warn!("process {pid} publishes spans, but its samples can't be linked to them: {why}");
        }
    }

    /// Call it after each round. `is_leaving` says whether a thread of that process has just ended.
    pub fn update_recipes(&mut self, maps: &mut ProcessMaps, is_leaving: impl Fn(u32) -> bool) {
        let now = sojourn_abi::now();
        let due = Vec::from_iter(self.expected.extract_if(|_, it| now.saturating_sub(it.since) >= SETTLING));
        for (pid, expected) in due {
            let Some(process) = expected.process.upgrade() else { continue };
            // One that is new to us and has lost a thread has most likely ended. If not, its first stack brings it back.
            if is_leaving(pid) && process.survey_of_context().is_none() && !self.watches.contains_key(&pid) {
                continue;
            }
            if !self.update(&process, pid, 0) && now - expected.since < SECOND {
                self.expected.insert(pid, expected);
            }
        }
        for pid in std::mem::take(&mut self.stale_recipes) {
            let watch = self.watches.get_mut(&pid);
            let done = maps.set_span_recipe(pid, watch.as_ref().and_then(|watch| watch.recipe.as_ref()));
            if let Some(why) = done.err().filter(|_| watch.is_some_and(|it| it.minds_refusal())) {
                self.complain(pid, why);
            }
        }
    }

    /// How soon [`update_recipes`](Self::update_recipes) has more to do.
    pub fn timeout(&self) -> Option<Duration> {
        (!self.expected.is_empty()).then_some(Duration::from_nanos(SETTLING))
    }

    /// The span of a thread that sleeps, which BPF can't read. `None` if it is too early to tell, or the read was late.
    pub fn of_sleeper(&self, process: &Process, snapshot: &Snapshot) -> Option<Option<Link>> {
        let watch = self.watches.get(&process.pid).filter(|watch| watch.id == process.id);
        let Some((watch, user)) = watch.zip(snapshot.user.as_ref()) else { return Some(None) };
        let Some(recipe) = watch.recipe else { return watch.is_settled(process).then_some(None) };
        let (pid, tid, tls, registers) = (process.pid, snapshot.thread.tid, user.tls, user.registers);
        let read = move || sleeper::span(&Memory::of(pid).or(tid), &recipe, tls, &registers);
        self.shared.pool.start(Resource::Process(pid), QUICK, read).wait()
    }

    /// Call it about once a second.
    pub fn sweep(&mut self) {
        let ended = self.watches.extract_if(|_, watch| watch.has_ended());
        self.stale_recipes.extend(ended.filter_map(|(pid, watch)| watch.recipe.map(|_| pid)));
        self.watches.shrink_to(4 * self.watches.len());
        self.expected.shrink_to(4 * self.expected.len());
        self.shared.inspector.trim();
        self.shared.searches_left = SEARCHES_PER_SWEEP;
    }

    pub fn count_losses(&mut self, health: &mut Health) {
        health.lose(Loss::SpanSource, std::mem::take(&mut self.unsupported));
    }
}
