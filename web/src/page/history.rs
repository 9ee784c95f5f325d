//! Reads a store for the page and for findings, with a bound on the work and on the memory of each answer.

use crate::refusal::{Refusal, bad, unreadable};
use crate::work::unless_cancelled;
use sojourn_analysis::findings::{Evidence, Findings};
use sojourn_analysis::page::{Merger, Timeline, TimelineBuilder};
use sojourn_analysis::{parts_of, put_together};
use sojourn_exporters::store::{self, Detail, Files};
use sojourn_model::{Labels, Profile, ProfileKind, Syscalls, TimeRange};
use std::{collections::BTreeSet, path::Path, time::Duration};
use tokio_util::sync::CancellationToken;

/// A view of more bytes of a version 1 store's windows, which have no summaries, is refused before any is read.
const MAX_READ: u64 = 32 << 20;
/// Past so many of those, a timeline reads one window for each column.
const MAX_READ_FOR_TIMELINE: u64 = 4 << 20;
/// For the stacks of one answer. Making its graph and table can take twice as much again.
pub(crate) const MAX_MEMORY: usize = 24 << 20;

pub(crate) struct History<'a> {
    pub folder: &'a Path,
    pub span: TimeRange,
    pub cancel: &'a CancellationToken,
    pub select: &'a dyn Fn(&Labels) -> bool,
}

fn within_reach(files: &[Files<'_>]) -> Result<(), Refusal> {
    match files.iter().map(Files::unsummarized_bytes).sum::<u64>() {
        ..=MAX_READ => Ok(()),
        bytes => Err(bad(format!(
            "this time range has {} MiB of windows, and the page reads at most {} MiB; select a shorter range",
            bytes.div_ceil(1 << 20),
            MAX_READ >> 20
        ))),
    }
}

impl History<'_> {
    fn files(&self, kind: &ProfileKind) -> Result<Files<'_>, Refusal> {
        Files::of(self.folder, kind, self.span, Detail::Stacks).map_err(unreadable)
    }

    fn limits(&self, room: usize) -> store::Limits {
        store::Limits { room, cancel: self.cancel.clone() }
    }

    fn parts(&self, kind: &ProfileKind) -> Result<Vec<Files<'_>>, Refusal> {
        let files = parts_of(kind).iter().map(|part| self.files(part)).collect::<Result<Vec<_>, _>>()?;
        within_reach(&files).map(|()| files)
    }

    /// With every label and instruction. Wall time has two parts with stacks, which share the room.
    pub fn whole(&self, kind: &ProfileKind) -> Result<Profile, Refusal> {
        let room = 2 * MAX_MEMORY / self.parts(kind)?.len().min(2);
        let query = |part| store::query_within(self.folder, &part, self.span, self.select, &self.limits(room));
        let mut parts = parts_of(kind).into_iter().map(query).collect::<Result<Vec<_>, _>>().map_err(unreadable)?;
        Ok(put_together(kind, parts.remove(0), &parts))
    }

    /// By function, in about `room` bytes, and the time that its windows cover.
    pub fn profile(&self, kind: &ProfileKind, room: usize) -> Result<(Profile, Duration), Refusal> {
        self.merged(kind, room, |part| Merger::new(part, *kind == ProfileKind::Wall), |_, _| true)
    }

    /// `needs` may leave out more of a part's stacks.
    fn merged(
        &self,
        kind: &ProfileKind,
        mut room: usize,
        merger: impl Fn(ProfileKind) -> Merger,
        needs: impl Fn(&ProfileKind, &Labels) -> bool,
    ) -> Result<(Profile, Duration), Refusal> {
        let files = self.parts(kind)?;
        // It keeps only the slowest, so it is small already.
        if *kind == ProfileKind::Tail {
            return Ok((self.whole(kind)?, files[0].covered()));
        }
        let mut parts = Vec::new();
        for (part, files) in parts_of(kind).into_iter().zip(&files) {
            let mut merger = merger(part.clone());
            let notes = files.each_merged(|window| {
                merger.add(&window, |labels| (self.select)(labels) && needs(&part, labels));
                merger.fold_to_fit(room / (parts_of(kind).len() - parts.len()));
                let too_much =
                    "this time range has too many processes and threads to load; choose a service, or a shorter range";
                if merger.bytes() <= room { unless_cancelled(self.cancel) } else { Err(bad(too_much)) }
            })?;
            room -= merger.bytes();
            let mut profile = merger.finish();
            profile.notes.extend(notes.into_iter().map(Into::into));
            parts.push(profile);
        }
        Ok((put_together(kind, parts.remove(0), &parts), files[0].covered()))
    }

    pub fn findings(&self, room: usize) -> Result<Findings, Refusal> {
        let mut covered = Duration::ZERO;
        let mut evidence = Evidence::read(|kind| {
            if self.files(&parts_of(kind)[0])?.spans().next().is_none() {
                return Ok::<_, Refusal>(None);
            }
            let (profile, its) = self.merged(kind, room, Merger::for_findings, Evidence::needs)?;
            covered = covered.max(its);
            Ok(Some(profile))
        })?;
        let (calls, its) = self.syscalls()?;
        (evidence.syscalls, evidence.covered) = ((!its.is_zero()).then_some(calls), Some(covered.max(its)));
        Ok(Findings::new(&evidence))
    }

    /// Shows `select` the labels of every process.
    pub fn visit_labels(&self) -> Result<(), Refusal> {
        let kinds = [ProfileKind::Ledger, ProfileKind::Cpu];
        let files = kinds.iter().map(|kind| self.files(kind)).collect::<Result<Vec<_>, _>>()?;
        within_reach(&files)?;
        for files in files {
            files.each_merged(|window| {
                window.stacks().for_each(|(stack, _)| _ = (self.select)(&stack.labels));
                unless_cancelled(self.cancel)
            })?;
        }
        Ok(())
    }

    pub fn syscalls(&self) -> Result<(Syscalls, Duration), Refusal> {
        let files = [Files::of_syscalls(self.folder, self.span).map_err(unreadable)?];
        within_reach(&files)?;
        let found = store::query_syscalls_within(self.folder, self.span, self.select, &self.limits(2 * MAX_MEMORY));
        Ok((found.map_err(unreadable)?, files[0].covered()))
    }

    pub fn timeline(&self, service: Option<&str>) -> Result<Timeline, Refusal> {
        let files = |kind| Files::of(self.folder, &kind, self.span, Detail::Timeline).map_err(unreadable);
        let (ledgers, mut samples) = (files(ProfileKind::Ledger)?, files(ProfileKind::Cpu)?);
        let has_ledger: BTreeSet<_> = ledgers.spans().map(|span| span.start).collect();
        samples.retain(|span| !has_ledger.contains(&span.start));
        let mut sources = [ledgers, samples];
        let count = |sources: &[Files<'_>]| sources.iter().flat_map(Files::spans).count();
        let mut timeline = TimelineBuilder::new(sources.iter().flat_map(Files::spans).collect());

        let all = count(&sources);
        if sources.iter().map(Files::unsummarized_bytes).sum::<u64>() > MAX_READ_FOR_TIMELINE {
            sources.iter_mut().for_each(|files| files.retain(|span| timeline.leads_a_column(span)));
        }
        let read = count(&sources);
        if read < all {
            let note =
                format!("each column shows only its first window ({read} of {all} were read); zoom in to see all");
            timeline.notes.push(note.into());
        }
        for files in sources.iter().filter(|files| files.spans().next().is_some()) {
            let notes = files.each_profile(|window| {
                timeline.add(&window, self.select, service);
                unless_cancelled(self.cancel)
            })?;
            timeline.notes.extend(notes.into_iter().map(Into::into));
        }
        files(ProfileKind::OomKills)?.each_merged(|kills| {
            timeline.add_oom_kills(&kills, self.select, service);
            unless_cancelled(self.cancel)
        })?;
        Ok(timeline.finish())
    }
}
