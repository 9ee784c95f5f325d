//! Merges a store's windows into one answer, within a bound on its memory.

use super::{catalog::Detail, source::Files};
use crate::files::Error;
use foldhash::HashMap;
use sojourn_model::{Labels, Profile, ProfileKind, Syscalls, TimeRange, fold, link, slowest};
use std::path::Path;
use tokio_util::sync::CancellationToken;

/// Past so many stacks, an answer's rare ones are folded. It is refused if its label sets alone are as many.
const MAX_MERGED_STACKS: usize = 200_000;
const MAX_LABEL_SETS: usize = 30_000;
const USUAL_DEPTH: usize = 32;
/// About what holding and encoding take for each stack, for each step of its depth, and for each distinct frame.
const STACK_BYTES: usize = 600;
const DEPTH_BYTES: usize = 14;
const FRAME_BYTES: usize = 400;
/// What a linked stack takes besides: labels of its own, and frames at a usual depth.
const LINK_BYTES: usize = 1400;
/// What one system call of one workload takes, and each bucket of its histograms.
const ROW_BYTES: usize = 700;
const BUCKET_BYTES: usize = 50;

/// When a query is given up.
#[derive(Clone)]
pub struct Limits {
    /// About how many bytes holding the answer and encoding it may take.
    pub room: usize,
    pub cancel: CancellationToken,
}

impl Limits {
    pub fn of_room(room: usize) -> Self {
        Self { room, cancel: CancellationToken::new() }
    }

    fn check(&self, stacks: usize, bytes: impl FnOnce() -> usize) -> Result<(), Error> {
        if self.cancel.is_cancelled() {
            Err(Error::Cancelled)
        } else if self.room < usize::MAX && bytes() > self.room {
            Err(Error::TooLarge(self.room))
        } else if stacks > MAX_MERGED_STACKS {
            Err(Error::TooManyStacks(MAX_MERGED_STACKS))
        } else {
            Ok(())
        }
    }
}

/// Profiles of one kind, as one that keeps to some limits.
pub(super) struct Merged<'a> {
    pub profile: Profile,
    limits: &'a Limits,
    /// Each file has label sets of its own, which would take more memory than its frames. `None` for one left out.
    relabelled: HashMap<Labels, Option<Labels>>,
}

impl<'a> Merged<'a> {
    pub fn new(kind: &ProfileKind, limits: &'a Limits) -> Self {
        Self { profile: Profile::new(kind.clone()), limits, relabelled: HashMap::default() }
    }

    fn check(&self) -> Result<(), Error> {
        let (stacks, frames) = (self.profile.stacks().len(), self.profile.frames().len());
        let depths = || self.profile.stacks().map(|(stack, _)| stack.frames.len()).sum::<usize>();
        self.limits.check(stacks, || stacks * STACK_BYTES + depths() * DEPTH_BYTES + frames * FRAME_BYTES)
    }

    pub fn add(&mut self, more: Profile, relabel: impl Fn(&Labels) -> Option<Labels>) -> Result<(), Error> {
        self.profile.measure = more.measure.clone();
        self.profile.merge_with(&more, |labels| {
            self.relabelled.entry(labels.clone()).or_insert_with(|| relabel(labels)).clone()
        });
        drop(more);
        if self.profile.kind == ProfileKind::Tail {
            (self.profile, self.relabelled) = (slowest::keep(&self.profile, slowest::OVERALL), HashMap::default());
            return self.check();
        }
        // Links may take half the room, and then give way. The selector has already seen them.
        let links = link::MAX_MERGED.min(self.limits.room / 2 / (STACK_BYTES + LINK_BYTES));
        if link::thin(std::slice::from_mut(&mut self.profile), links) > 0 || self.relabelled.len() > MAX_LABEL_SETS {
            self.relabelled.clear();
        }
        if matches!(self.check(), Err(Error::TooLarge(_) | Error::TooManyStacks(_)))
            && self.profile.kind != ProfileKind::Ledger
        {
            // That leaves about half the room for what follows.
            let most = (self.limits.room / 2 / (STACK_BYTES + FRAME_BYTES + USUAL_DEPTH * DEPTH_BYTES))
                .min(MAX_MERGED_STACKS / 4);
            self.profile = fold::to_at_most(&self.profile, most);
        }
        self.check()
    }
}

/// Merges the windows that overlap `span`, with the stacks whose labels `select` accepts. The agent may be running.
pub fn query(
    folder: &Path,
    kind: &ProfileKind,
    span: TimeRange,
    select: impl Fn(&Labels) -> bool,
) -> Result<Profile, Error> {
    query_within(folder, kind, span, select, &Limits::of_room(usize::MAX))
}

pub fn query_within(
    folder: &Path,
    kind: &ProfileKind,
    span: TimeRange,
    select: impl Fn(&Labels) -> bool,
    limits: &Limits,
) -> Result<Profile, Error> {
    let (files, mut merged) = (Files::of(folder, kind, span, Detail::Stacks)?, Merged::new(kind, limits));
    let notes = files.each_merged(|profile| merged.add(profile, |labels| select(labels).then(|| labels.clone())))?;
    let mut merged = merged.profile;
    merged.gap_nanos = files.gap_nanos();
    merged.notes.extend(notes.into_iter().chain(files.note_on_gaps()).map(Into::into));
    Ok(merged)
}

/// The same for system calls.
pub fn query_syscalls(folder: &Path, span: TimeRange, select: impl Fn(&Labels) -> bool) -> Result<Syscalls, Error> {
    query_syscalls_within(folder, span, select, &Limits::of_room(usize::MAX))
}

pub fn query_syscalls_within(
    folder: &Path,
    span: TimeRange,
    select: impl Fn(&Labels) -> bool,
    limits: &Limits,
) -> Result<Syscalls, Error> {
    let (mut merged, windows) = (Syscalls::default(), Files::of_syscalls(folder, span)?);
    let notes = windows.each_syscalls(|calls| {
        merged.merge_with(&calls, &select);
        let buckets = merged.rows.values().map(|row| row.histograms().map(|it| it.buckets().count()).sum::<usize>());
        limits.check(merged.rows.len(), || buckets.map(|count| ROW_BYTES + count * BUCKET_BYTES).sum())
    })?;
    merged.gap_nanos = windows.gap_nanos();
    merged.notes.extend(notes.into_iter().chain(windows.note_on_gaps()).map(Into::into));
    Ok(merged)
}
