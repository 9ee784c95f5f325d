//! Merges blocks into a summary. That keeps their totals, their tail and their heavy stacks, and folds the rest.

use super::block::RecordBuilder;
use super::catalog::Block;
use super::codec::Encoder;
use super::query::{Limits, Merged};
use super::source::{Files, contents};
use crate::files::{BLOCK, Error};
use crate::syscalls;
use foldhash::{HashMap, HashSet};
use sojourn_model::{Labels, Profile, ProfileKind, Syscalls, TimeRange, fold, labels, link, slowest};
use std::collections::BTreeSet;
use std::{cmp::Reverse, convert::Infallible, path::Path, time::Duration};

/// How many summaries make a coarser one.
const FAN_IN: usize = 8;
/// Of each type, besides one for each label set.
const MAX_STACKS: usize = 3000;
const MAX_LINKED_STACKS: usize = 500;
/// So many pairs of a process and a thread name keep their labels, and so many workloads.
const MAX_IDENTITIES: usize = 1500;
/// The memory of one type, as a query counts it.
const ROOM: usize = 48 << 20;
const NOTE: &str = "older data is merged to save space, so its least busy threads have no pid or thread name";

/// The next run of `roots` that is due for a summary, which may last for `longest`.
pub(super) fn due(roots: &[Block], longest: Duration) -> Option<&[Block]> {
    let run_at = |start: usize| {
        let (level, mut span) = (roots[start].level, roots[start].span);
        let alike = roots[start..].iter().take_while(|block| block.level == level).take(FAN_IN);
        let fits = |block: &&Block| {
            span = span.union(block.span);
            span.duration() <= longest
        };
        let (available, count) = (alike.clone().count(), alike.take_while(fits).count());
        let is_complete = count > 1 && (count == FAN_IN || count < available);
        if level == 0 { Some(&roots[start..=start]) } else { is_complete.then(|| &roots[start..start + count]) }
    };
    (0..roots.len()).find_map(run_at)
}

/// The heaviest keys of a stream.
#[derive(Default)]
struct Heaviest {
    weights: HashMap<Labels, u64>,
    has_dropped: bool,
}

impl Heaviest {
    fn add(&mut self, key: Labels, weight: u64) {
        let sum = self.weights.entry(key).or_default();
        *sum = sum.saturating_add(weight);
        if self.weights.len() > 8 * MAX_IDENTITIES {
            self.keep(2 * MAX_IDENTITIES);
        }
    }

    fn keep(&mut self, most: usize) {
        let mut all = Vec::from_iter(self.weights.drain());
        all.sort_unstable_by_key(|(_, weight)| Reverse(*weight));
        self.has_dropped |= all.len() > most;
        self.weights.extend(all.into_iter().take(most));
    }

    /// `None` if that is all of them.
    fn finish(mut self) -> Option<HashSet<Labels>> {
        self.keep(MAX_IDENTITIES);
        self.has_dropped.then(|| self.weights.into_keys().collect())
    }
}

fn thread_of(labels: &Labels) -> Labels {
    labels.filter(|name| matches!(name, labels::PROCESS_PID | labels::THREAD_NAME))
}

fn workload_of(labels: &Labels) -> Labels {
    labels.filter(|name| labels::WORKLOAD.contains(&name))
}

/// Which labels stay. It is one choice for all types, as wall time joins them by their labels.
struct Relabeling {
    threads: Option<HashSet<Labels>>,
    workloads: Option<HashSet<Labels>>,
}

impl Relabeling {
    fn of(files: &Files<'_>) -> Result<Self, Error> {
        let (mut threads, mut workloads) = (Heaviest::default(), Heaviest::default());
        let Ok(_notes) = files.each_merged(|profile| {
            let mut weights = HashMap::<&Labels, u64>::default();
            for (stack, value) in profile.stacks() {
                let sum = weights.entry(&stack.labels).or_default();
                *sum = sum.saturating_add(value.weight);
            }
            for (its, weight) in weights {
                let weight = if its.get(labels::IDLE) == Some("true") { 0 } else { weight };
                threads.add(thread_of(its), weight);
                workloads.add(workload_of(its), weight);
            }
            Ok::<_, Infallible>(())
        });
        files.check_shortage().map(|()| Self { threads: threads.finish(), workloads: workloads.finish() })
    }

    fn apply(&self, its: &Labels) -> Labels {
        let anonymous = || its.filter(|name| !matches!(name, labels::PROCESS_PID | labels::THREAD_NAME));
        if self.workloads.as_ref().is_some_and(|kept| !kept.contains(&workload_of(its))) {
            anonymous().filter(|name| labels::RESERVED.contains(&name)).with(labels::SERVICE_NAME, labels::OVERFLOW)
        } else if self.threads.as_ref().is_some_and(|kept| !kept.contains(&thread_of(its))) {
            anonymous()
        } else {
            its.clone()
        }
    }
}

fn merge_profiles(files: &Files<'_>, kind: &ProfileKind, relabeling: &Relabeling) -> Profile {
    let (limits, is_tail) = (Limits::of_room(ROOM), *kind == ProfileKind::Tail);
    let mut merged = Merged::new(kind, &limits);
    let Ok(notes) = files.each_merged(|profile| {
        // With bounded labels it can be only a little too large, and a summary must have all.
        let _over_its_room: Result<(), Error> =
            merged.add(profile, |its| Some(if is_tail { its.clone() } else { relabeling.apply(its) }));
        Ok::<_, Infallible>(())
    });
    let mut profile = merged.profile;
    profile.notes.extend(notes.into_iter().map(Into::into));
    if is_tail {
        for most in [slowest::PER_WINDOW, 1] {
            profile = if profile.stacks().len() > MAX_STACKS { slowest::keep(&profile, most) } else { profile };
        }
        return profile;
    }
    if relabeling.threads.is_some() && !profile.notes.contains(&NOTE.into()) {
        profile.notes.push(NOTE.into());
    }
    link::thin(std::slice::from_mut(&mut profile), MAX_LINKED_STACKS);
    // The ledger's few frames are no stacks, and tell what its time is.
    if profile.stacks().len() > MAX_STACKS && *kind != ProfileKind::Ledger {
        fold::to_at_most(&profile, MAX_STACKS)
    } else {
        profile
    }
}

fn merge_syscalls(files: &Files<'_>, relabeling: &Relabeling) -> Syscalls {
    let mut merged = Syscalls::default();
    let Ok(notes) = files.each_syscalls(|mut calls| {
        for ((workload, name), row) in std::mem::take(&mut calls.rows) {
            merged.rows.entry((relabeling.apply(&workload), name)).or_default().merge(&row);
        }
        merged.merge_with(&calls, |_| true);
        Ok::<_, Infallible>(())
    });
    merged.notes = merged
        .notes
        .into_iter()
        .chain(notes.into_iter().map(Into::into))
        .collect::<BTreeSet<_>>()
        .into_iter()
        .collect();
    merged
}

/// The summary of `blocks`, and its file's content. It replaces them, so it fails rather than lack what they still have.
pub(super) fn summarize(folder: &Path, blocks: &[Block]) -> Result<(Block, Vec<u8>), Error> {
    let (mut names, mut spans) = (BTreeSet::new(), Vec::new());
    for block in blocks {
        let found = contents(folder, block)?;
        names.extend(found.sections.into_iter().map(|section| section.name));
        spans.extend(found.spans);
    }
    let span = spans.into_iter().reduce(TimeRange::union).unwrap_or(blocks[0].span);
    let files_of = |name: &str| Files::in_blocks(folder, name, TimeRange::ALWAYS, blocks, None);
    let of_threads = if names.contains(ProfileKind::Ledger.name()) { ProfileKind::Ledger } else { ProfileKind::Cpu };
    let (relabeling, mut record) = (Relabeling::of(&files_of(of_threads.name()))?, RecordBuilder::new(span, true));
    for name in &names {
        let (files, kind, mut encoder) =
            (files_of(name), name.parse().unwrap_or(ProfileKind::Foreign), Encoder::default());
        let (covered, files) = (files.covered_ranges(), files.narrowed_for(&kind));
        let body = match name.as_str() {
            syscalls::TYPE => encoder.syscalls(&merge_syscalls(&files, &relabeling)),
            _ => encoder.profile(&merge_profiles(&files, &kind, &relabeling)),
        };
        files.check_shortage()?;
        record.add(name, covered, body);
    }
    let (first, last) = (blocks[0].first, blocks[blocks.len() - 1].last);
    let content = record.finish();
    let bytes = (content.len() as u64).next_multiple_of(BLOCK);
    Ok((Block { level: blocks[0].level.saturating_add(1), first, last, span, bytes }, content))
}
