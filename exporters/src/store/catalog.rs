//! Which files a store has, as their names tell, and which of them a query reads.

use crate::files::{self, BLOCK, Error, failed};
use sojourn_model::TimeRange;
use std::path::{Path, PathBuf};
use std::{fs, io::ErrorKind};

pub(super) const FORMAT_VERSION: u32 = 2;
pub(super) const MARKER: &str = "store.json";
pub(super) const HISTORY: &str = "history";
/// Version 1 has a file for each window and type there. Those are read as they are, until they expire.
const V1_FOLDER: &str = "windows";

/// What a query may read, in the bytes of summaries. One of a segment's takes as long as several of those.
const READ_BUDGET: u64 = 8 << 20;
const SEGMENT_FACTOR: u64 = 2;
/// What it may read besides, to begin and end where it was asked to.
const EDGE_BUDGET: u64 = 6 << 20;

pub fn is_store(folder: &Path) -> bool {
    folder.join(MARKER).exists()
}

/// Refuses a store of a later release.
pub(super) fn check_version(folder: &Path) -> Result<(), Error> {
    match files::read_json(&folder.join(MARKER)) {
        Ok(found) => crate::version::is_version(&found, FORMAT_VERSION)
            .map_err(|problem| Error::Unusable(folder.into(), problem)),
        // A damaged marker costs no window, as each is checked when it is read.
        Err(Error::Unusable(..)) => Ok(()),
        Err(error) => Err(error),
    }
}

/// A segment, or a summary of some.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Block {
    /// 0 for a segment. A summary is of blocks one level below it.
    pub level: u8,
    /// The numbers of its first and its last segment. Unlike times, they only grow.
    pub first: u64,
    pub last: u64,
    /// A segment's windows may end before this does.
    pub span: TimeRange,
    pub bytes: u64,
}

fn parse_pair(text: &str) -> Option<(u64, u64)> {
    let (first, second) = text.split_once('-')?;
    first.parse().ok().zip(second.parse().ok())
}

impl Block {
    pub fn path(&self, folder: &Path) -> PathBuf {
        let Self { level, first, last, span, .. } = self;
        folder.join(HISTORY).join(format!("{}-{}.{first}-{last}.{level}", span.start, span.end))
    }

    pub fn summarizes(&self, other: &Self) -> bool {
        self.level > other.level && self.first <= other.first && other.last <= self.last
    }

    fn cost(&self) -> u64 {
        self.bytes * if self.level == 0 { SEGMENT_FACTOR } else { 1 }
    }
}

pub(super) struct V1File {
    pub span: TimeRange,
    pub name: String,
    pub bytes: u64,
}

impl V1File {
    pub fn path(&self, folder: &Path) -> PathBuf {
        folder.join(V1_FOLDER).join(format!("{}-{}.{}", self.span.start, self.span.end, self.name))
    }
}

/// The files whose name begins with a span, each with the rest of its name and its size on the disk.
fn scan(folder: &Path, wanted: impl Fn(TimeRange, &str) -> bool) -> Result<Vec<(TimeRange, String, u64)>, Error> {
    let parse = |file: fs::DirEntry| {
        let name = file.file_name().into_string().ok()?;
        let (span, rest) = name.split_once('.')?;
        let span = parse_pair(span).map(|(start, end)| TimeRange { start, end }).filter(|&span| wanted(span, rest))?;
        Some((span, rest.into(), file.metadata().ok()?.len().next_multiple_of(BLOCK)))
    };
    match fs::read_dir(folder) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        listing => Ok(listing.map_err(failed("read", folder))?.filter_map(|file| parse(file.ok()?)).collect()),
    }
}

/// Oldest first.
pub(super) fn v1_files(folder: &Path, wanted: impl Fn(TimeRange, &str) -> bool) -> Result<Vec<V1File>, Error> {
    let is_ours = |name: &str| name.ends_with(files::PROFILE_ENDING) || *name == files::syscalls_name();
    let mut found = scan(&folder.join(V1_FOLDER), |span, name| is_ours(name) && wanted(span, name))?;
    found.sort_unstable();
    Ok(found.into_iter().map(|(span, name, bytes)| V1File { span, name, bytes }).collect())
}

/// How fine an answer is to be.
#[derive(Clone, Copy)]
pub enum Detail {
    /// For a merge of all stacks.
    Stacks,
    /// For totals over time, which take less work and need more blocks.
    Timeline,
}

/// In the order of their first segments, and the coarser first. So each precedes all that it summarizes.
#[derive(Default)]
pub(super) struct Catalog(Vec<Block>);

impl Catalog {
    pub fn read(folder: &Path) -> Result<Self, Error> {
        let parse = |(span, rest, bytes): (TimeRange, String, u64)| {
            let (numbers, level) = rest.split_once('.')?;
            let (first, last) = parse_pair(numbers).filter(|(first, last)| first <= last && *last < u64::MAX)?;
            Some(Block { level: level.parse().ok()?, first, last, span, bytes })
        };
        let mut blocks: Vec<_> = scan(&folder.join(HISTORY), |_, _| true)?.into_iter().filter_map(parse).collect();
        blocks.sort_unstable_by_key(Self::order);
        Ok(Self(blocks))
    }

    fn order(block: &Block) -> (u64, u8) {
        (block.first, u8::MAX - block.level)
    }

    pub fn blocks(&self) -> &[Block] {
        &self.0
    }

    /// Adds it, or updates its size.
    pub fn put(&mut self, block: Block) {
        match self.0.binary_search_by_key(&Self::order(&block), Self::order) {
            Ok(index) => self.0[index] = block,
            Err(index) => self.0.insert(index, block),
        }
    }

    pub fn remove(&mut self, block: &Block) {
        self.0.retain(|other| other != block);
    }

    /// Those of `blocks` that none of the others summarizes.
    fn tops<'a>(blocks: impl Iterator<Item = &'a Block>) -> Vec<Block> {
        let mut tops = Vec::from_iter(blocks.copied());
        tops.dedup_by(|next, top| top.summarizes(next));
        tops
    }

    /// Together they have all the data, once.
    pub fn roots(&self) -> Vec<Block> {
        Self::tops(self.0.iter())
    }

    /// The finer blocks that have all of `block`'s data within `span`, if they are still there.
    fn refine(&self, block: &Block, span: TimeRange) -> Option<Vec<Block>> {
        let after = &self.0[self.0.partition_point(|other| Self::order(other) <= Self::order(block))..];
        let mut finer = Self::tops(after.iter().take_while(|other| block.summarizes(other)));
        let (first, last) = (finer.first()?, finer.last()?);
        // The oldest go first, and those don't matter if they ended before the span.
        let has_start =
            first.first == block.first || (block.span.start < first.span.start && first.span.start <= span.start);
        let is_whole =
            has_start && last.last == block.last && finer.windows(2).all(|pair| pair[0].last + 1 == pair[1].first);
        finer.retain(|block| block.span.overlaps(span));
        is_whole.then_some(finer)
    }

    /// The finest blocks over `span` that fit the budget. It is the same for each type, so that their times agree.
    pub fn plan(&self, span: TimeRange, detail: Detail) -> Vec<Block> {
        let budget = READ_BUDGET * if matches!(detail, Detail::Timeline) { 6 } else { 1 };
        let (mut open, mut chosen) = (self.roots(), Vec::new());
        open.retain(|block| block.span.overlaps(span));
        let mut cost: u64 = open.iter().map(Block::cost).sum();
        let straddles = |block: &Block| block.span.start < span.start || span.end < block.span.end;
        let urgency = |(_, block): &(usize, &Block)| (straddles(block), block.level, block.last);
        while let Some((index, _)) = open.iter().enumerate().max_by_key(urgency) {
            let block = open.swap_remove(index);
            let allowed = budget + if straddles(&block) { EDGE_BUDGET } else { 0 };
            let cost_with = |finer: &[Block]| cost - block.cost() + finer.iter().map(Block::cost).sum::<u64>();
            match self.refine(&block, span).filter(|finer| cost_with(finer) <= allowed.max(cost)) {
                Some(finer) => {
                    cost = cost_with(&finer);
                    open.extend(finer);
                }
                None => chosen.push(block),
            }
        }
        chosen.sort_unstable_by_key(Self::order);
        chosen
    }
}
