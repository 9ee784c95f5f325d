//! Knows which processes have a runtime, and lets those take part in each walk.

mod attached;
mod board;
mod builds;
mod walk;

pub use board::Board;
pub use builds::is_likely;
pub use walk::Walked;

use attached::{Attached, attach};
use builds::Builds;
use foldhash::HashMap;
use sojourn_binary::{BinaryId, Pool};
use sojourn_capture::Capture;
use sojourn_model::{Change, text};
use sojourn_process::Process;
use sojourn_runtimes::Recipe;
use std::rc::{Rc, Weak};
use std::time::Duration;

const MILLISECOND: u64 = 1_000_000;
const SECOND: u64 = 1000 * MILLISECOND;
/// Of one process, the files that are looked at.
const MAX_FILES: usize = 8;
/// For the caches of all processes together.
const CACHE_BYTES: usize = 24 << 20;
/// What lies unused in a cache goes after one or two of these. Else dead code would take an hour to fill it.
const GENERATION: u64 = 120 * SECOND;
/// For so long after it was first seen, a process shows new functions all the time, and may well end soon.
const YOUTH: u64 = 3 * SECOND;
const UNSUPPORTED: &str = "it is not supported";

/// What we have of one process.
struct Hosted {
    process: Weak<Process>,
    first_seen: u64,
    last_used: u64,
    /// Its count of mapped files when we last looked, unless something was left to do; and when we may look again.
    files_seen: Option<u64>,
    next_look: u64,
    /// The files whose runtimes are attached or refused.
    settled: Vec<BinaryId>,
    attached: Vec<Attached>,
    /// The same count when we last looked for a jitdump file, and whether there was one.
    code_files: Option<(u64, bool)>,
}

#[derive(Default)]
pub struct Runtimes {
    is_on: bool,
    pool: Pool,
    builds: Builds,
    board: Board,
    /// By the process's id.
    hosted: HashMap<u64, Hosted>,
    /// Those to look at without waiting for a stack, so that their first one has notes.
    expected: HashMap<u64, Weak<Process>>,
    /// The serial number of the recipe that the kernel has for each pid, and its process's id.
    recipes: HashMap<u32, (u64, u64)>,
    untold: Vec<(u32, Option<Recipe>)>,
    serial: u64,
    /// When a runtime last had a stack, and when a young one was last seen.
    last_used: u64,
    last_young: u64,
    last_aged: u64,
    short_stacks: u64,
}

impl Runtimes {
    /// Without a board, it leaves all processes alone.
    pub fn new(pool: Pool, board: Option<Board>) -> Self {
        Self { pool, is_on: board.is_some(), board: board.unwrap_or_default(), ..Self::default() }
    }

    pub fn expect(&mut self, process: &Rc<Process>) {
        self.expected.insert(process.id, Rc::downgrade(process));
    }

    /// The process that probably has a runtime after this change.
    pub fn expected_after(&self, change: &Change) -> Option<u32> {
        match change {
            Change::Fork { pid, parent, .. } if pid != parent && self.recipes.contains_key(parent) => Some(*pid),
            Change::Map { pid, region } if is_likely(text::file_name(&region.path)) => Some(*pid),
            _ => None,
        }
    }

    /// Attaches whatever runtimes it has loaded since the last time. Gives whether that is done.
    fn look_at(&mut self, process: &Rc<Process>, tid: u32, now: u64) -> bool {
        if !self.is_on {
            return true;
        }
        let hosted = self.hosted.entry(process.id).or_insert_with(|| Hosted {
            process: Rc::downgrade(process),
            first_seen: now,
            last_used: now,
            files_seen: None,
            next_look: 0,
            settled: Vec::new(),
            attached: Vec::new(),
            code_files: None,
        });
        let files = process.files_mapped();
        if hosted.files_seen == Some(files) || now < hosted.next_look {
            return hosted.files_seen == Some(files);
        }
        // Often at first, when a runtime is about to start, and less as the process ages.
        hosted.next_look = now + (now.saturating_sub(hosted.first_seen) / 8).min(5 * SECOND);
        hosted.files_seen = Some(files);
        for loaded in process.loaded(builds::is_library, MAX_FILES) {
            if hosted.settled.contains(&loaded.binary.id) || hosted.settled.len() >= 2 * MAX_FILES {
                continue;
            }
            let pid = process.pid;
            let attach = |(family, build)| Some((family, attach(&self.pool, build, (pid, tid), loaded.bias)?));
            let all: Option<Vec<_>> =
                self.builds.of(&loaded.binary).ok().and_then(|builds| builds.into_iter().map(attach).collect());
            let Some(all) = all else {
                hosted.files_seen = None;
                continue;
            };
            hosted.settled.extend((!all.is_empty()).then_some(loaded.binary.id));
            for (family, outcome) in all {
                let runtime = match outcome {
                    Ok(runtime) => runtime,
                    Err(what) => {
                        self.board.add_process(family, &what, Some(UNSUPPORTED));
                        continue;
                    }
                };
                let recipe = runtime.recipe();
                if recipe.is_some() && hosted.attached.iter().any(|other| other.recipe.is_some()) {
                    self.board.add_process(family, &runtime.version(), Some("another runtime shares its process"));
                    continue;
                }
                let recipe = recipe.map(|recipe| {
                    self.serial += 1;
                    self.recipes.insert(pid, (self.serial, process.id));
                    self.untold.push((pid, Some(Recipe { serial: self.serial, ..recipe })));
                    self.serial
                });
                let line = self.board.add_process(family, &runtime.version(), None);
                hosted.attached.push(Attached { runtime: Some(runtime), line, recipe, outcome: None });
            }
        }
        hosted.files_seen.is_some()
    }

    /// Call it after each round.
    pub fn tell(&mut self, capture: &mut Capture) {
        let now = sojourn_capture::now();
        for (id, process) in std::mem::take(&mut self.expected) {
            let Some(process) = process.upgrade().filter(|process| !process.has_ended()) else { continue };
            if !self.look_at(&process, process.pid, now) && now - self.hosted[&id].first_seen < YOUTH {
                self.expect(&process);
            }
        }
        for (pid, recipe) in std::mem::take(&mut self.untold) {
            let (Err(why), Some(recipe)) = (capture.take_notes(pid, recipe.as_ref()), recipe) else { continue };
            let hosted = self.recipes.remove(&pid).and_then(|(_, id)| self.hosted.get_mut(&id));
            let mut all = hosted.into_iter().flat_map(|hosted| &mut hosted.attached);
            if let Some(attached) = all.find(|attached| attached.recipe == Some(recipe.serial)) {
                attached.line = self.board.hinder(&attached.line, why);
            }
        }
    }

    /// How soon the next round must be. Names are read from a process's memory, which changes, and ends with it.
    pub fn patience(&self) -> Option<Duration> {
        let is_recent = |time: u64| time > 0 && sojourn_capture::now().saturating_sub(time) < SECOND;
        match () {
            () if !self.expected.is_empty() || is_recent(self.last_young) => Some(Duration::from_millis(20)),
            () => is_recent(self.last_used).then_some(Duration::from_millis(100)),
        }
    }

    pub fn sweep(&mut self, now: u64) {
        self.hosted.retain(|_, hosted| hosted.process.upgrade().is_some_and(|process| !process.has_ended()));
        self.hosted.shrink_to(4 * self.hosted.len());
        let ended = self.recipes.extract_if(|_, (_, id)| !self.hosted.contains_key(id));
        self.untold.extend(ended.map(|(pid, _)| (pid, None)));
        if now.saturating_sub(self.last_aged) >= GENERATION {
            self.last_aged = now;
            let attached = self.hosted.values_mut().flat_map(|hosted| &mut hosted.attached);
            attached.filter_map(|it| it.runtime.as_mut()).for_each(|runtime| runtime.age());
        }
        self.keep_caches_within(CACHE_BYTES);
    }

    /// Those that were used longest ago are emptied first.
    pub fn keep_caches_within(&mut self, mut bytes: usize) {
        let mut all: Vec<_> = self.hosted.values_mut().filter(|hosted| !hosted.attached.is_empty()).collect();
        all.sort_unstable_by_key(|hosted| std::cmp::Reverse(hosted.last_used));
        for runtime in all.into_iter().flat_map(|hosted| &mut hosted.attached).filter_map(|it| it.runtime.as_mut()) {
            match bytes.checked_sub(runtime.weight()) {
                Some(rest) => bytes = rest,
                None => runtime.forget(),
            }
        }
    }

    /// How many stacks lacked some of a runtime's names since the last call.
    pub fn take_short_stacks(&mut self) -> u64 {
        std::mem::take(&mut self.short_stacks)
    }
}
