//! The language runtimes of one process: finds them, and lets them take part in each walk.

use super::catalog::Catalog;
use super::frame::{RawFrame, UserFrames};
use super::search::Search;
use super::statuses::{RuntimeStatuses, StatusKey};
use sojourn_capture::Snapshot;
use sojourn_model::{Frame, Notes, StackEnd, State, UserStack};
use sojourn_process::{AddressSpace, Memory};
use sojourn_runtimes::{CodeFiles, Recipe, Runtime, Sample, Splice, Spot};
use sojourn_unwind::{Guest, MAX_FRAMES, Unwound};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// A hostile stack could make a runtime's run of every frame.
const MAX_RUNS: usize = 256;
/// A run without frames passes over one call, and reads only the first time.
const MAX_EMPTY_RUNS: usize = MAX_FRAMES;
const PANICKED: &str =
    "some stacks have only native frames: the agent failed while reading them, which is a bug in the agent";

struct Attached {
    runtime: Box<dyn Runtime>,
    status: StatusKey,
    /// The fingerprint of its recipe, if it has one.
    recipe: Option<u64>,
    recipe_is_late: bool,
    /// For the stack that is being walked: whether it was asked, and whether it fell short.
    outcome: Option<bool>,
    has_panicked: bool,
}

impl Attached {
    fn new(runtime: Box<dyn Runtime>, status: StatusKey, recipe: Option<u64>) -> Self {
        Self { runtime, status, recipe, recipe_is_late: false, outcome: None, has_panicked: false }
    }

    fn needs_notes(&self) -> bool {
        self.recipe.is_some() && !self.recipe_is_late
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
    search: Search,
    attached: Vec<Attached>,
    /// The process's count of mapped files at the last search for a jitdump file, and whether there was one.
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
        self.attached.iter().any(|attached| !attached.needs_notes() && !attached.status.1.is_empty())
    }

    /// Whether all of so many mapped files have been looked at.
    pub fn is_settled(&self, files_mapped: u64) -> bool {
        self.search.is_settled(files_mapped)
    }

    /// The kernel has refused the recipe.
    pub fn mark_degraded(&mut self, statuses: &RuntimeStatuses, why: &'static str) {
        for attached in self.attached.iter_mut().filter(|attached| attached.needs_notes()) {
            attached.status = statuses.mark_degraded(&attached.status, why);
        }
    }

    /// Attaches whatever runtimes the process has loaded since the last call.
    pub fn search(&mut self, catalog: &Catalog, space: &AddressSpace, tid: u32) {
        let age = sojourn_abi::now().saturating_sub(self.first_seen);
        for (family, runtime) in self.search.run(catalog, space, tid, age) {
            self.attach(catalog, family, runtime);
        }
    }

    pub(super) fn attach(&mut self, catalog: &Catalog, family: &'static str, runtime: Box<dyn Runtime>) {
        let recipe = runtime.recipe();
        self.attached.iter_mut().filter(|it| it.recipe_is_late && recipe.is_some()).for_each(|it| it.recipe = None);
        let obstacle = (recipe.is_some() && self.has_recipe()).then_some("another runtime shares its process");
        let status = catalog.statuses.add_process(family, &runtime.version(), obstacle);
        if obstacle.is_none() {
            self.attached.push(Attached::new(runtime, status, recipe.map(|recipe| recipe.fingerprint)));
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
        let (mut runs, mut empty_runs) = (0, 0);
        let (mut user, mut spots) = UserFrames::new(unwind(&mut |cursor, is_in_elf| {
            let address = cursor.pc.wrapping_sub((!cursor.was_interrupted).into());
            self.attached.iter_mut().filter(|it| it.runtime.claims(address, is_in_elf)).find_map(|attached| {
                (runs < MAX_RUNS && empty_runs < MAX_EMPTY_RUNS).then_some(())?;
                let run = attached.ask(space, snapshot, stack, |it, sample| it.unwind(sample, cursor)).flatten();
                *if run.as_ref().is_some_and(|run| run.frames.is_empty()) { &mut empty_runs } else { &mut runs } += 1;
                run
            })
        }));
        self.search.examine(catalog, &user.frames);
        if spots.iter().any(CodeFiles::could_name) {
            self.search_code_files(space);
        }
        for attached in &mut self.attached {
            if attached.runtime.weaves(stack, &spots) {
                let splices = attached.ask(space, snapshot, stack, |runtime, sample| runtime.weave(sample, &spots));
                user.splice(&mut spots, splices.unwrap_or_default());
            }
        }
        if self.has_recipe() {
            user.end_at_greenlets_entry();
        } else if let Some((recipe, attached)) =
            self.attached.iter_mut().find_map(|it| Some((it.runtime.late_recipe()?, it)))
        {
            (attached.recipe, attached.recipe_is_late, self.new_recipe) =
                (Some(recipe.fingerprint), true, Some(recipe.into()));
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
        if let Some((family, version, _)) = self.attached.iter().find(|it| it.has_panicked).map(|it| &it.status) {
            catalog.statuses.add_remark(family, State::Degraded, version, PANICKED);
            *self = Self { search: self.search.anew(), ..Self::new(self.first_seen) };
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
