//! The language runtimes of one process: finds them, and lets them take part in each walk.

use super::builds::{self, Builds};
use super::frame::{RawFrame, UserFrames};
use super::statuses::{RuntimeStatuses, StatusKey};
use sojourn_binary::BinaryId;
use sojourn_capture::Snapshot;
use sojourn_model::{Frame, Notes, StackEnd, UserStack};
use sojourn_process::{AddressSpace, Memory};
use sojourn_runtimes::{CodeFiles, Recipe, Refusal, Runtime, Sample, Splice, Spot};
use sojourn_unwind::{Guest, MAX_FRAMES, Unwound};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const SECOND: u64 = 1_000_000_000;
/// Of one process, the files that are looked at.
const MAX_FILES: usize = 8;
/// A hostile stack could make a runtime's run of every frame.
const MAX_RUNS: usize = 256;
const UNSUPPORTED: &str = "it is not supported";

/// What the runtimes of all processes share.
#[derive(Default)]
pub struct Catalog {
    pub statuses: RuntimeStatuses,
    pub(super) builds: Builds,
    last_serial: AtomicU64,
}

impl Catalog {
    pub fn new(statuses: RuntimeStatuses) -> Self {
        Self { statuses, ..Self::default() }
    }
}

struct Attached {
    runtime: Box<dyn Runtime>,
    status: StatusKey,
    /// The serial number of its recipe, if it has one.
    recipe: Option<u64>,
    /// For the stack that is being walked: whether it was asked, and whether it fell short.
    outcome: Option<bool>,
    has_panicked: bool,
}

impl Attached {
    fn new(runtime: Box<dyn Runtime>, status: StatusKey, recipe: Option<u64>) -> Self {
        Self { runtime, status, recipe, outcome: None, has_panicked: false }
    }

    fn ask<T>(
        &mut self,
        space: &AddressSpace,
        snapshot: &Snapshot,
        stack: &UserStack<'_>,
        work: impl FnOnce(&mut dyn Runtime, &Sample<'_>) -> T,
    ) -> Option<T> {
        let has_others_notes = stack.notes.as_ref().is_some_and(|notes| Some(notes.recipe) != self.recipe);
        let without_notes = has_others_notes.then(|| UserStack { notes: None, ..stack.borrowed() });
        let sample = Sample {
            stack: without_notes.as_ref().unwrap_or(stack),
            memory: &Memory::of(snapshot.thread.image.pid).or(snapshot.thread.tid),
            locate: &|address| space.locate(address),
            is_main_thread: snapshot.thread.tid == snapshot.thread.image.pid,
            time: snapshot.time,
            now: sojourn_abi::now(),
            fell_short: false.into(),
        };
        let result =
            (!self.has_panicked).then(|| catch_unwind(AssertUnwindSafe(|| work(&mut *self.runtime, &sample))).ok())?;
        self.has_panicked = result.is_none();
        self.outcome = Some(self.outcome == Some(true) || self.has_panicked || sample.fell_short.get());
        result
    }
}

#[derive(Default)]
pub struct ProcessRuntimes {
    pub first_seen: u64,
    /// When one of them last had a part in a stack.
    pub last_used: u64,
    /// One that the kernel hasn't been given yet.
    pub new_recipe: Option<Box<Recipe>>,
    /// The process's count of mapped files at the last search, unless that left something to do.
    files_seen: Option<u64>,
    next_search: u64,
    /// The files whose runtimes are attached or refused.
    settled: Vec<BinaryId>,
    attached: Vec<Attached>,
    /// The same count at the last search for a jitdump file, and whether there was one.
    code_files: Option<(u64, bool)>,
}

impl ProcessRuntimes {
    pub fn new(now: u64) -> Self {
        Self { first_seen: now, ..Self::default() }
    }

    pub fn each(&mut self) -> impl Iterator<Item = &mut dyn Runtime> {
        self.attached.iter_mut().map(|attached| &mut *attached.runtime as &mut dyn Runtime)
    }

    pub fn has_recipe(&self) -> bool {
        self.attached.iter().any(|attached| attached.recipe.is_some())
    }

    /// Whether a runtime's stacks come without notes, by which the kernel would know them as urgent.
    pub fn needs_polling(&self) -> bool {
        self.attached.iter().any(|attached| attached.recipe.is_none() && !attached.status.1.is_empty())
    }

    /// Whether all of so many mapped files have been looked at.
    pub fn is_settled(&self, files_mapped: u64) -> bool {
        self.files_seen == Some(files_mapped)
    }

    /// The kernel has refused the recipe.
    pub fn mark_degraded(&mut self, statuses: &RuntimeStatuses, why: &'static str) {
        for attached in self.attached.iter_mut().filter(|attached| attached.recipe.is_some()) {
            attached.status = statuses.mark_degraded(&attached.status, why);
        }
    }

    /// Attaches whatever runtimes the process has loaded since the last call.
    pub fn search(&mut self, catalog: &Catalog, space: &AddressSpace, tid: u32) {
        let now = sojourn_abi::now();
        if self.is_settled(space.files_mapped) || now < self.next_search {
            return;
        }
        // Often at first, when a runtime is about to start, and less as the process ages.
        self.next_search = now + (now.saturating_sub(self.first_seen) / 8).min(5 * SECOND);
        self.files_seen = Some(space.files_mapped);
        for loaded in space.loaded(builds::is_library, MAX_FILES) {
            if self.settled.contains(&loaded.binary.id) || self.settled.len() >= 2 * MAX_FILES {
                continue;
            }
            let attach = |(family, build): builds::Found| {
                let attach =
                    || build.map_err(Refusal::Unsupported)?.attach(&Memory::of(space.pid).or(tid), loaded.bias);
                match catch_unwind(AssertUnwindSafe(attach)).ok()? {
                    Ok(runtime) => Some((family, Ok(runtime))),
                    Err(Refusal::Unsupported(version)) => Some((family, Err(version))),
                    Err(Refusal::NotYet) => None,
                }
            };
            let builds = catalog.builds.of(&loaded.binary).ok();
            let Some(all) = builds.and_then(|builds| builds.into_iter().map(attach).collect::<Option<Vec<_>>>()) else {
                self.files_seen = None;
                continue;
            };
            self.settled.extend((!all.is_empty()).then_some(loaded.binary.id));
            for (family, outcome) in all {
                match outcome {
                    Ok(runtime) => self.attach(catalog, family, runtime),
                    Err(version) => drop(catalog.statuses.add_process(family, &version, Some(UNSUPPORTED))),
                }
            }
        }
    }

    pub(super) fn attach(&mut self, catalog: &Catalog, family: &'static str, runtime: Box<dyn Runtime>) {
        let recipe =
            runtime.recipe().map(|recipe| Recipe { serial: catalog.last_serial.fetch_add(1, Relaxed) + 1, ..recipe });
        let obstacle = (recipe.is_some() && self.has_recipe()).then_some("another runtime shares its process");
        let status = catalog.statuses.add_process(family, &runtime.version(), obstacle);
        if obstacle.is_none() {
            self.attached.push(Attached::new(runtime, status, recipe.map(|recipe| recipe.serial)));
            self.new_recipe = recipe.map(Box::new).or(self.new_recipe.take());
        }
    }

    fn search_code_files(&mut self, space: &AddressSpace) {
        if self.code_files.is_some_and(|(seen, has_dump)| has_dump || seen == space.files_mapped) {
            return;
        }
        let dump = space.region_named(CodeFiles::is_dump);
        if self.code_files.replace((space.files_mapped, dump.is_some())).is_none() || dump.is_some() {
            let status = (CodeFiles::FAMILY, "".into(), None);
            self.attached.retain(|attached| attached.status.0 != CodeFiles::FAMILY);
            self.attached.push(Attached::new(Box::new(CodeFiles::new(space.pid, dump)), status, None));
        }
    }

    /// `unwind` is the native walk.
    pub fn walk(
        &mut self,
        catalog: &Catalog,
        space: &AddressSpace,
        snapshot: &Snapshot,
        stack: &UserStack<'_>,
        unwind: impl FnOnce(Guest<'_>) -> Unwound,
    ) -> UserFrames {
        let mut runs = 0;
        let (mut user, mut spots) = UserFrames::new(unwind(&mut |cursor, is_in_elf| {
            let address = cursor.pc.wrapping_sub((!cursor.was_interrupted).into());
            self.attached.iter_mut().filter(|it| it.runtime.claims(address, is_in_elf)).find_map(|attached| {
                runs += 1;
                (runs <= MAX_RUNS)
                    .then(|| attached.ask(space, snapshot, stack, |it, sample| it.unwind(sample, cursor)))??
            })
        }));
        if spots.iter().any(CodeFiles::could_name) {
            self.search_code_files(space);
        }
        for attached in &mut self.attached {
            if attached.runtime.weaves(stack, &spots) {
                let splices = attached.ask(space, snapshot, stack, |runtime, sample| runtime.weave(sample, &spots));
                user.splice(&mut spots, splices.unwrap_or_default());
            }
        }
        for attached in &mut self.attached {
            // Only a version shows that there is a runtime at all.
            if attached.status.1.is_empty() {
                match attached.runtime.version() {
                    version if version.is_empty() => attached.outcome = None,
                    version => attached.status = catalog.statuses.add_process(attached.status.0, &version, None),
                }
            }
            let Some(fell_short) = attached.outcome.take() else { continue };
            catalog.statuses.add_stack(&attached.status, fell_short);
            user.is_incomplete |= fell_short;
            self.last_used = sojourn_abi::now();
        }
        if self.attached.iter().any(|attached| attached.has_panicked) {
            *self = Self { next_search: self.next_search, ..Self::new(self.first_seen) };
        }
        user
    }

    /// Gives a sleeping thread's stack the notes that BPF can take only of a running one.
    pub fn note_sleeper(&mut self, memory: &Memory, stack: &mut UserStack<'_>) {
        if let Some((recipe, attached)) = self.attached.iter_mut().find_map(|it| Some((it.recipe?, it))) {
            let noted = attached.runtime.note_sleeper(stack, memory);
            stack.notes = noted.map(|(words, is_cut)| Notes { recipe, is_cut, words: words.into() });
        }
    }
}

impl UserFrames {
    pub(super) fn new(unwound: Unwound) -> (Self, Vec<Spot>) {
        let mut frames: Vec<_> = unwound.calls.into_iter().map(RawFrame::User).collect();
        unwound.named.into_iter().for_each(|(at, frame)| frames[at] = RawFrame::Named(frame));
        (Self { frames, end: unwound.end, is_incomplete: false }, unwound.spots)
    }

    fn splice(&mut self, spots: &mut Vec<Spot>, splices: Vec<Splice>) {
        let mut untouched = spots.len();
        for Splice { replaces, frames } in splices.into_iter().rev() {
            if replaces.start <= replaces.end && replaces.end <= untouched {
                untouched = replaces.start;
                spots.splice(replaces.clone(), frames.iter().map(|_| Spot::default()));
                self.frames.splice(replaces, frames.into_iter().map(RawFrame::Named));
            }
        }
        // A runtime that couldn't note all its frames ends with this marker, and what lies outward of it is misleading.
        let is_marker = |frame: &RawFrame| matches!(frame, RawFrame::Named(it) if &*it.name == Frame::TRUNCATED);
        let length = self.frames.iter().position(is_marker).unwrap_or(usize::MAX).min(MAX_FRAMES);
        if length < self.frames.len() {
            self.frames.truncate(length);
            spots.truncate(length);
            self.end = StackEnd::CopyEnded;
        }
    }
}
