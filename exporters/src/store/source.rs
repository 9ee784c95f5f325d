//! Reads one type's data over some time, from whichever files have it. The agent may be running.

use super::block::{BlockFile, Contents, Section};
use super::catalog::{self, Block, Catalog, Detail, V1File};
use super::codec::{Decoder, ProfileSection};
use crate::files::{self, Error};
use sojourn_model::{Profile, ProfileKind, Syscalls, TimeRange};
use std::collections::BTreeSet;
use std::{cell::Cell, path::Path, time::Duration};

/// Their union, as ranges that are in order and apart.
fn union(ranges: impl IntoIterator<Item = TimeRange>) -> Vec<TimeRange> {
    let mut ranges = Vec::from_iter(ranges);
    ranges.sort_unstable();
    ranges.dedup_by(|next, last| (next.start <= last.end).then(|| last.end = last.end.max(next.end)).is_some());
    ranges
}

/// From the first to the last of such ranges, and the nanoseconds between them.
fn span_and_gap(covered: &[TimeRange]) -> (TimeRange, u64) {
    let span = covered.iter().copied().reduce(TimeRange::union).unwrap_or_default();
    (span, span.duration().saturating_sub(covered.iter().map(|range| range.duration()).sum()).as_nanos() as u64)
}

fn has_expired(error: &Error) -> bool {
    matches!(error, Error::Io { cause, .. } if cause.kind() == std::io::ErrorKind::NotFound)
}

/// Empty for a file that is gone or damaged. It fails only where another try may succeed.
pub(super) fn contents(folder: &Path, block: &Block) -> Result<Contents, Error> {
    match BlockFile::open(&block.path(folder)).and_then(|file| file.contents()) {
        Err(error) if error.is_shortage() => Err(error),
        outcome => Ok(outcome.unwrap_or_default()),
    }
}

/// What a store holds.
#[derive(Default)]
pub struct Extent {
    pub span: Option<TimeRange>,
    pub types: BTreeSet<String>,
}

pub fn extent(folder: &Path) -> Result<Extent, Error> {
    let (mut types, mut spans) = (BTreeSet::new(), Vec::new());
    for V1File { span, name, .. } in catalog::v1_files(folder, |_, _| true)? {
        types.insert(files::type_of(&name).into());
        spans.push(span);
    }
    for block in Catalog::read(folder)?.roots() {
        let found = contents(folder, &block)?;
        types.extend(found.sections.into_iter().map(|section| section.name));
        spans.extend(found.spans);
    }
    Ok(Extent { span: spans.into_iter().reduce(TimeRange::union), types })
}

/// The windows that are still kept one by one, in the order in which they were stored.
pub fn windows(folder: &Path) -> Result<Vec<TimeRange>, Error> {
    let mut spans: Vec<_> = catalog::v1_files(folder, |_, _| true)?.into_iter().map(|file| file.span).collect();
    spans.dedup();
    for segment in Catalog::read(folder)?.blocks().iter().filter(|block| block.level == 0) {
        spans.extend(contents(folder, segment)?.spans);
    }
    Ok(spans)
}

/// A block's sections of one type, each with whether it is wanted. The others may hold what those refer to.
struct Selected {
    block: Block,
    sections: Vec<(Section, bool)>,
}

/// The data of one type that overlaps a span, before any is read.
pub struct Files<'a> {
    folder: &'a Path,
    name: String,
    span: TimeRange,
    v1: Vec<V1File>,
    blocks: Vec<Selected>,
    /// What is wrong with those whose headers can't all be read.
    damage: Vec<String>,
    /// A file was left out because descriptors or memory ran out.
    shortage: Cell<Option<Error>>,
}

impl<'a> Files<'a> {
    pub fn of(folder: &'a Path, kind: &ProfileKind, span: TimeRange, detail: Detail) -> Result<Self, Error> {
        Self::named(folder, &files::profile_name(kind), span, detail).map(|files| files.narrowed_for(kind))
    }

    /// Of a level, only the last window or summary.
    pub(super) fn narrowed_for(mut self, kind: &ProfileKind) -> Self {
        if let Some(last) = kind.is_level().then(|| self.spans().max_by_key(|span| span.end)).flatten() {
            self.retain(|span| !span.ends_before(last));
        }
        self
    }

    pub fn of_syscalls(folder: &'a Path, span: TimeRange) -> Result<Self, Error> {
        Self::named(folder, &files::syscalls_name(), span, Detail::Stacks)
    }

    fn named(folder: &'a Path, v1_name: &str, span: TimeRange, detail: Detail) -> Result<Self, Error> {
        catalog::check_version(folder)?;
        let (catalog, v1) =
            (Catalog::read(folder)?, catalog::v1_files(folder, |its, name| name == v1_name && its.overlaps(span))?);
        let open = catalog.blocks().last().filter(|block| block.level == 0);
        Ok(Self { v1, ..Self::in_blocks(folder, files::type_of(v1_name), span, &catalog.plan(span, detail), open) })
    }

    /// A record may be being written to the segment `open`.
    pub(super) fn in_blocks(
        folder: &'a Path,
        name: &str,
        span: TimeRange,
        blocks: &[Block],
        open: Option<&Block>,
    ) -> Self {
        let (v1, damage, shortage) = Default::default();
        let mut files = Self { folder, name: name.into(), span, v1, blocks: Vec::new(), damage, shortage };
        for &block in blocks {
            match BlockFile::open(&block.path(folder)).and_then(|file| Ok((file.contents()?, file))) {
                Ok((Contents { sections, is_torn, .. }, file)) => {
                    let is_cut = is_torn && open != Some(&block);
                    files.damage.extend(is_cut.then(|| file.damage("the file is truncated").to_string()));
                    let wanted = |section: Section| {
                        let is_wanted = section.covered.iter().any(|range| range.overlaps(span));
                        (section, is_wanted)
                    };
                    let sections = sections.into_iter().filter(|section| section.name == name).map(wanted).collect();
                    files.blocks.push(Selected { block, sections });
                }
                Err(error) => files.damage.extend(files.note_failure(error)),
            }
        }
        files
    }

    /// Gives what a reader must be told of it.
    fn note_failure(&self, error: Error) -> Option<String> {
        let text = (!has_expired(&error)).then(|| error.to_string());
        if error.is_shortage() {
            self.shortage.set(Some(error));
        }
        text
    }

    /// Fails if what was read lacks a file that another try may get.
    pub(super) fn check_shortage(&self) -> Result<(), Error> {
        self.shortage.take().map_or(Ok(()), Err)
    }

    fn wanted(&self) -> impl Iterator<Item = &Section> {
        self.blocks
            .iter()
            .flat_map(|block| &block.sections)
            .filter_map(|(section, is_wanted)| is_wanted.then_some(section))
    }

    /// Of each window or summary. The parts of a window that came late have its start.
    pub fn spans(&self) -> impl Iterator<Item = TimeRange> {
        self.v1.iter().map(|file| file.span).chain(self.wanted().map(|section| span_and_gap(&section.covered).0))
    }

    /// What the files of version 1 among them take. Those have no summaries, so nothing else bounds the work.
    pub fn unsummarized_bytes(&self) -> u64 {
        self.v1.iter().map(|file| file.bytes).sum()
    }

    pub(super) fn covered_ranges(&self) -> Vec<TimeRange> {
        union(self.v1.iter().map(|file| file.span).chain(self.wanted().flat_map(|section| section.covered.clone())))
    }

    /// The time that they cover.
    pub fn covered(&self) -> Duration {
        self.covered_ranges().iter().map(|range| range.duration()).sum()
    }

    /// An answer lasts from its first window to its last, also where the agent didn't run between them.
    pub(super) fn gap_nanos(&self) -> u64 {
        span_and_gap(&self.covered_ranges()).1
    }

    pub(super) fn note_on_gaps(&self) -> Option<String> {
        let (gaps, covered) = (self.gap_nanos() as f64 / 1e9, self.covered().as_secs_f64());
        (gaps >= 0.1).then(|| format!("the agent has no data for {gaps:.1} s of these {:.0} s", gaps + covered))
    }

    /// If a summary reaches outside the span.
    fn note_on_edges(&self) -> Option<String> {
        let summaries =
            self.blocks.iter().filter(|it| it.block.level > 0 && it.sections.iter().any(|section| section.1));
        let whole = summaries.map(|it| it.block.span).reduce(TimeRange::union)?;
        let [before, after] = [self.span.start.saturating_sub(whole.start), whole.end.saturating_sub(self.span.end)]
            .map(|it| it / 1_000_000_000);
        (before + after > 0).then(|| {
            format!(
                "older data is merged into longer periods, so this result starts {before} s earlier and ends \
             {after} s later than requested"
            )
        })
    }

    pub fn retain(&mut self, keep: impl Fn(TimeRange) -> bool) {
        self.v1.retain(|file| keep(file.span));
        for (section, is_wanted) in self.blocks.iter_mut().flat_map(|block| &mut block.sections) {
            *is_wanted &= keep(span_and_gap(&section.covered).0);
        }
    }

    /// Hands over all that can be read, until `take` fails. `read` adds what one block holds to its last argument. Gives
    /// what a reader must know of what was missing.
    fn visit<T, E>(
        &self,
        read_v1: fn(&Path) -> Result<T, Error>,
        read: impl Fn(&BlockFile, &[(Section, bool)], &mut dyn FnMut(T)) -> Result<(), Error>,
        mut take: impl FnMut(T) -> Result<(), E>,
    ) -> Result<Vec<String>, E> {
        let (mut found, mut damage) = (false, self.damage.clone());
        let mut note = |error: Error| damage.extend(self.note_failure(error));
        for file in &self.v1 {
            match read_v1(&file.path(self.folder)) {
                Ok(content) => take(content).map(|()| found = true)?,
                Err(error) => note(error),
            }
        }
        for Selected { block, sections } in &self.blocks {
            let Some(last) = sections.iter().rposition(|(_, is_wanted)| *is_wanted) else { continue };
            let mut taken = Ok(());
            let mut offer = |content| {
                found = true;
                if taken.is_ok() {
                    taken = take(content);
                }
            };
            let outcome =
                BlockFile::open(&block.path(self.folder)).and_then(|file| read(&file, &sections[..=last], &mut offer));
            outcome.unwrap_or_else(&mut note);
            taken?;
        }
        let missing = match damage.first() {
            Some(first) => Some(format!("damaged windows are left out ({}): {first}", damage.len())),
            None => (!found).then(|| format!("the agent has no {} data for this time range", self.name)),
        };
        Ok(missing.into_iter().chain(self.note_on_edges()).collect())
    }

    fn profiles<E>(&self, joins: bool, take: impl FnMut(Profile) -> Result<(), E>) -> Result<Vec<String>, E> {
        let kind = self.name.parse().unwrap_or(ProfileKind::Foreign);
        let read = |file: &BlockFile, sections: &[(Section, bool)], take: &mut dyn FnMut(Profile)| {
            let (mut decoder, mut joined, mut covered) = (Decoder::default(), ProfileSection::default(), Vec::new());
            let mut hand_over = |decoder: &Decoder, joined: &mut ProfileSection, covered: &mut Vec<TimeRange>| {
                if !covered.is_empty() {
                    let mut profile =
                        decoder.to_profile(&kind, std::mem::take(joined)).map_err(|it| file.damage(it))?;
                    (profile.span, profile.gap_nanos) = span_and_gap(&union(covered.drain(..)));
                    take(profile);
                }
                Ok::<_, Error>(())
            };
            let outcome = sections.iter().try_for_each(|(section, is_wanted)| {
                let read = decoder.profile(&file.body(section)?).map_err(|problem| file.damage(problem))?;
                if *is_wanted {
                    joined.append(read);
                    covered.extend(&section.covered);
                }
                if joins { Ok(()) } else { hand_over(&decoder, &mut joined, &mut covered) }
            });
            hand_over(&decoder, &mut joined, &mut covered).and(outcome)
        };
        self.visit(files::read_profile, read, take)
    }

    /// Hands over each window's or summary's profile until `take` fails. Gives notes on what is damaged or missing.
    pub fn each_profile<E>(&self, take: impl FnMut(Profile) -> Result<(), E>) -> Result<Vec<String>, E> {
        self.profiles(false, take)
    }

    /// The same, with the windows of one file merged, which is quicker.
    pub fn each_merged<E>(&self, take: impl FnMut(Profile) -> Result<(), E>) -> Result<Vec<String>, E> {
        self.profiles(true, take)
    }

    pub(super) fn each_syscalls<E>(&self, take: impl FnMut(Syscalls) -> Result<(), E>) -> Result<Vec<String>, E> {
        let read = |file: &BlockFile, sections: &[(Section, bool)], take: &mut dyn FnMut(Syscalls)| {
            let mut decoder = Decoder::default();
            sections.iter().try_for_each(|(section, is_wanted)| {
                let read = decoder.syscalls(&file.body(section)?).map_err(|problem| file.damage(problem))?;
                if *is_wanted {
                    take(Syscalls { span: span_and_gap(&section.covered).0, ..read });
                }
                Ok(())
            })
        };
        self.visit(files::read_syscalls, read, take)
    }
}
