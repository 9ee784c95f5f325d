//! The writing end: appends windows, has summaries made, and keeps to the bounds on size and age.

use super::block::RecordBuilder;
use super::catalog::{self, Block, Catalog, FORMAT_VERSION, HISTORY, MARKER, V1File};
use super::{codec::Encoder, rollup, source::contents};
use crate::files::{self, BLOCK, Error, failed};
use crate::{DataDir, Progress, syscalls};
use foldhash::HashMap;
use rustix::fs::OFlags;
use sojourn_config::Retention;
use sojourn_model::{State, Status, TimeRange, Window};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::time::{Duration, SystemTime};
use std::{collections::VecDeque, fs::OpenOptions, path::Path, sync::Arc};

const NAME: &str = "store";
/// A segment ends at either bound. They limit its tables in memory, and what a query reads to get one window.
const SEGMENT_TIME: Duration = Duration::from_secs(300);
const SEGMENT_BYTES: u64 = 1 << 20;
/// On a large node it may be so many times its first window, which has filled the tables, but no larger than this.
const SEGMENT_WINDOWS: u64 = 3;
const MAX_SEGMENT_BYTES: u64 = 6 << 20;
/// A file expires as a whole, so it has no more than one part in so many of `store.max_age` and of `store.max_size`.
const PARTS: u32 = 16;
/// After each window. More are due only after a failure.
const SUMMARIES_AT_ONCE: usize = 3;

struct Segment {
    block: Block,
    length: u64,
    /// It takes no more windows once it is this long.
    full_length: u64,
    /// By the type's name.
    encoders: HashMap<String, Encoder>,
}

impl Segment {
    fn encode(&mut self, window: &Window) -> Vec<u8> {
        let mut record = RecordBuilder::new(window.span, false);
        for profile in &window.profiles {
            let name = profile.kind.name();
            record.add(name, vec![window.span], self.encoders.entry(name.into()).or_default().profile(profile));
        }
        if let Some(calls) = window.syscalls() {
            let body = self.encoders.entry(syscalls::TYPE.into()).or_default().syscalls(&calls);
            record.add(syscalls::TYPE, vec![window.span], body);
        }
        record.finish()
    }

    /// If it fails, the file is as it was.
    fn append(&self, folder: &Path, record: &[u8]) -> Result<(), Error> {
        let path = self.block.path(folder);
        if self.length == 0 {
            return files::write(&path, record);
        }
        let file = OpenOptions::new().write(true).custom_flags(OFlags::NOFOLLOW.bits() as i32).open(&path);
        let append = |file: std::fs::File| {
            file.write_all_at(record, self.length).inspect_err(|_| drop(file.set_len(self.length)))
        };
        file.and_then(append).map_err(failed("write", &path))
    }
}

/// What the folder holds.
struct Inventory {
    catalog: Catalog,
    /// Oldest first.
    v1: VecDeque<V1File>,
    v1_bytes: u64,
    last_end: Option<u64>,
}

impl Inventory {
    fn read(data: &DataDir) -> Result<Self, Error> {
        data.prepare(MARKER, FORMAT_VERSION, HISTORY)?;
        let (catalog, v1) = (Catalog::read(data.path())?, catalog::v1_files(data.path(), |_, _| true)?);
        let newest = catalog.blocks().last().map(|block| contents(data.path(), block)).transpose()?;
        let newest = newest.and_then(|mut found| found.spans.pop());
        let last_end = newest.or(v1.last().map(|file| file.span)).map(|span| span.end);
        Ok(Self { catalog, v1_bytes: v1.iter().map(|file| file.bytes).sum(), v1: v1.into(), last_end })
    }

    /// The oldest block of the level that takes most room, among those that have a summary. With that room.
    fn dispensable(&self) -> Option<(u64, Block)> {
        let (roots, mut levels) = (self.catalog.roots(), HashMap::<u8, (u64, Block)>::default());
        let is_root =
            |block: &Block| roots.binary_search_by_key(&block.first, |it| it.first).is_ok_and(|at| roots[at] == *block);
        for block in self.catalog.blocks().iter().filter(|block| !is_root(block)) {
            levels.entry(block.level).or_insert((0, *block)).0 += block.bytes;
        }
        levels.into_values().max_by_key(|&(bytes, block)| (bytes, u8::MAX - block.level))
    }

    /// Never removes `open`.
    fn make_room(
        &mut self,
        folder: &Path,
        retention: Retention,
        needed: u64,
        now: u64,
        open: Option<Block>,
    ) -> Result<(), Error> {
        let oldest_kept = now.saturating_sub(retention.max_age.as_nanos() as u64);
        loop {
            let mut closed = self.catalog.blocks().iter().copied().filter(|&block| Some(block) != open);
            let (oldest, expired) = (closed.clone().next(), closed.find(|block| block.span.end < oldest_kept));
            let is_full = self.v1_bytes + self.catalog.blocks().iter().map(|it| it.bytes).sum::<u64>() + needed
                > retention.max_bytes;
            let dispensable = is_full.then(|| self.dispensable()).flatten().filter(|(bytes, _)| *bytes > self.v1_bytes);
            if let Some(file) =
                self.v1.front().filter(|it| it.span.end < oldest_kept || (is_full && dispensable.is_none()))
            {
                files::remove(&file.path(folder))?;
                self.v1_bytes -= file.bytes;
                self.v1.pop_front();
            } else if let Some(block) = expired.or(dispensable.map(|(_, block)| block)).or(oldest.filter(|_| is_full)) {
                files::remove(&block.path(folder))?;
                self.catalog.remove(&block);
            } else {
                self.v1.shrink_to(2 * self.v1.len());
                return Ok(());
            }
        }
    }
}

pub struct Store {
    data: Arc<DataDir>,
    pub retention: Retention,
    /// Unknown until the folder can be used.
    inventory: Option<Inventory>,
    segment: Option<Segment>,
    progress: Progress,
}

impl Store {
    /// Fails only for a store of a later version. A folder that can't be written shows in [`progress`](Self::progress).
    pub fn open(data: Arc<DataDir>, retention: Retention) -> Result<Self, Error> {
        let (mut progress, mut inventory) =
            (Progress::new(Status::new(NAME, State::Ok, "the first profiling window has not ended yet")), None);
        let now = TimeRange::nanos(SystemTime::now());
        let opened =
            Inventory::read(&data).and_then(|it| inventory.insert(it).make_room(data.path(), retention, 0, now, None));
        if let Some(error) = files::unless_io(opened)? {
            progress.set_status(failure(&error));
        }
        Ok(Self { data, retention, inventory, segment: None, progress })
    }

    /// A failure costs this window alone, and shows in [`progress`](Self::progress).
    pub fn add(&mut self, window: &Window) {
        // The file or its folder may have been removed, or replaced by a mount.
        if self.segment.as_ref().is_none_or(|segment| !segment.block.path(self.data.path()).exists()) {
            (self.segment, self.inventory) = (None, None);
        }
        let status = match self.append(window) {
            Ok(()) => Status::new(NAME, State::Ok, "the last window was stored"),
            Err(error) => failure(&error),
        };
        *(if status.works() { &mut self.progress.succeeded } else { &mut self.progress.rejected }) += 1;
        self.progress.set_status(status);
    }

    /// When the window that was added last ended, also by an earlier agent.
    pub fn last_end(&self) -> Option<u64> {
        self.inventory.as_ref()?.last_end
    }

    pub fn progress(&self) -> Progress {
        self.progress.clone()
    }

    fn append(&mut self, window: &Window) -> Result<(), Error> {
        let (folder, retention, span) = (self.data.path(), self.retention, window.span);
        let inventory = match &mut self.inventory {
            Some(inventory) => inventory,
            None => self.inventory.insert(Inventory::read(&self.data)?),
        };
        let has_room = |segment: &Segment| {
            segment.block.span.union(span) == segment.block.span
                && segment.length < segment.full_length.min(retention.max_bytes / u64::from(PARTS))
        };
        // After a failure its tables would have what its file lacks, so it is put back only at the end.
        let mut segment = self.segment.take().filter(has_room).unwrap_or_else(|| {
            let number = inventory.catalog.blocks().iter().map(|block| block.last + 1).max().unwrap_or(0);
            // Data that was held comes late, between current windows.
            let from = if window.part > 0 { inventory.last_end.unwrap_or(0).max(span.start) } else { span.start };
            let end = from.saturating_add(SEGMENT_TIME.min(retention.max_age / PARTS).as_nanos() as u64).max(span.end);
            let block = Block { level: 0, first: number, last: number, span: TimeRange { end, ..span }, bytes: 0 };
            Segment { block, length: 0, full_length: 0, encoders: HashMap::default() }
        });
        let record = segment.encode(window);
        let bytes = (segment.length + record.len() as u64).next_multiple_of(BLOCK);
        if bytes > retention.max_bytes {
            return Err(Error::Unusable(folder.into(), "a single window is larger than store.max_size".into()));
        }
        inventory.make_room(folder, retention, bytes - segment.block.bytes, span.end, Some(segment.block))?;
        segment.append(folder, &record)?;
        if segment.length == 0 {
            segment.full_length = (SEGMENT_WINDOWS * record.len() as u64).clamp(SEGMENT_BYTES, MAX_SEGMENT_BYTES);
        }
        (segment.length, segment.block.bytes) = (segment.length + record.len() as u64, bytes);
        inventory.catalog.put(segment.block);
        inventory.last_end = if window.part > 0 { inventory.last_end } else { Some(span.end) };
        let open = self.segment.insert(segment).block;

        for _ in 0..SUMMARIES_AT_ONCE {
            let roots = inventory.catalog.roots();
            let Some(due) = rollup::due(&roots[..roots.len() - 1], retention.max_age / PARTS) else { break };
            let write =
                |(block, content): (Block, Vec<u8>)| files::write(&block.path(folder), &content).map(|()| block);
            match rollup::summarize(folder, due).and_then(write) {
                Ok(summary) => inventory.catalog.put(summary),
                Err(error) => {
                    tracing::debug!("cannot merge old windows, and will try again after the next one: {error}");
                    break;
                }
            }
            inventory.make_room(folder, retention, 0, span.end, Some(open))?;
        }
        Ok(())
    }
}

fn failure(error: &Error) -> Status {
    Status::new(NAME, State::Failed, format!("profiles are not being stored: {}", error.in_general()))
        .with_cure("make room on that disk, make the folder writable, or choose another folder with --data-dir")
}
