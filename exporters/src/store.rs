//! A running agent's recent windows, bounded by size and age.
//!
//! The folder has `store.json`, with the format version, and `windows/START-END.NAME`: the files that a recording
//! would have, each behind its span in Unix nanoseconds.

use crate::files::{self, BLOCK, Error, failed, type_of};
use crate::{DataDir, Progress};
use sojourn_config::Retention;
use sojourn_model::{Labels, Profile, ProfileKind, State, Status, Syscalls, TimeRange, Window, link, slowest};
use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fs, sync::Arc};
use tokio_util::sync::CancellationToken;

const FORMAT_VERSION: u32 = 1;
const MARKER: &str = "store.json";
const WINDOWS: &str = "windows";
const NAME: &str = "store";
/// A query is refused once its answer has this many stacks, to bound the agent's memory.
const MAX_MERGED_STACKS: usize = 200_000;
/// About what holding and encoding take for each stack, for each step of its depth, and for each distinct frame.
const STACK_BYTES: usize = 600;
const DEPTH_BYTES: usize = 14;
const FRAME_BYTES: usize = 400;
/// What a linked stack takes besides: labels of its own, and frames at a usual depth.
const LINK_BYTES: usize = 1400;
/// What one system call of one workload takes, and each bucket of its histograms.
const ROW_BYTES: usize = 700;
const BUCKET_BYTES: usize = 50;
/// A window's files appear one by one. After this long without a new one, all are taken to be there.
const WRITING_TIME: Duration = Duration::from_millis(250);
/// A window has fewer files.
const RECENT_FILES: usize = 32;

struct Entry {
    span: TimeRange,
    name: Arc<str>,
    bytes: u64,
}

impl Entry {
    fn path(&self, folder: &Path) -> PathBuf {
        folder.join(WINDOWS).join(format!("{}-{}.{}", self.span.start, self.span.end, self.name))
    }
}

/// Each of our files, in no order, with its span and the rest of its name.
fn scan(folder: &Path) -> Result<impl Iterator<Item = (TimeRange, String, fs::DirEntry)>, Error> {
    let parse = |file: fs::DirEntry| {
        let name = file.file_name().into_string().ok()?;
        let is_ours =
            |(_, name): &(&str, &str)| name.ends_with(files::PROFILE_ENDING) || *name == files::syscalls_name();
        let (span, name) = name.split_once('.').filter(is_ours)?;
        let (start, end) = span.split_once('-')?;
        Some((TimeRange { start: start.parse().ok()?, end: end.parse().ok()? }, name.into(), file))
    };
    let windows = folder.join(WINDOWS);
    Ok(fs::read_dir(&windows).map_err(failed("read", &windows))?.filter_map(move |file| parse(file.ok()?)))
}

/// Oldest first.
fn list(folder: &Path, wanted: impl Fn(TimeRange, &str) -> bool) -> Result<Vec<Entry>, Error> {
    let sized = |(span, name, file): (_, String, fs::DirEntry)| {
        Some(Entry { span, name: name.into(), bytes: file.metadata().ok()?.len().next_multiple_of(BLOCK) })
    };
    let mut entries: Vec<_> = scan(folder)?.filter(|(span, name, _)| wanted(*span, name)).filter_map(sized).collect();
    entries.sort_by_key(|entry| entry.span);
    Ok(entries)
}

pub fn is_store(folder: &Path) -> bool {
    folder.join(MARKER).exists()
}

/// What a store holds, as the names of its files tell.
#[derive(Default)]
pub struct Extent {
    /// From its oldest window to the newest that has all its files.
    pub span: Option<TimeRange>,
    pub types: BTreeSet<String>,
}

pub fn extent(folder: &Path) -> Result<Extent, Error> {
    let (mut types, mut ends) = (BTreeSet::new(), BTreeMap::<u64, u64>::new());
    for (span, name, _) in scan(folder)? {
        types.insert(type_of(&name).into());
        ends.entry(span.start).and_modify(|end| *end = span.end.max(*end)).or_insert(span.end);
    }
    let changed = fs::metadata(folder.join(WINDOWS)).and_then(|windows| windows.modified());
    if changed.is_ok_and(|time| time.elapsed().is_ok_and(|since| since < WRITING_TIME)) {
        ends.pop_last();
    }
    let span = ends.into_iter().map(|(start, end)| TimeRange { start, end }).reduce(TimeRange::union);
    Ok(Extent { span, types })
}

/// The files of one type that overlap a span, before any is read. The agent may be running.
pub struct Files<'a> {
    folder: &'a Path,
    name: String,
    entries: Vec<Entry>,
}

impl<'a> Files<'a> {
    pub fn of(folder: &'a Path, kind: &ProfileKind, span: TimeRange) -> Result<Self, Error> {
        Self::named(folder, files::profile_name(kind), span)
    }

    pub fn of_syscalls(folder: &'a Path, span: TimeRange) -> Result<Self, Error> {
        Self::named(folder, files::syscalls_name(), span)
    }

    fn named(folder: &'a Path, name: String, span: TimeRange) -> Result<Self, Error> {
        match files::read_json(&folder.join(MARKER)) {
            Ok(found) => {
                files::is_version(&found, FORMAT_VERSION).map_err(|problem| Error::Unusable(folder.into(), problem))?
            }
            // A damaged marker costs no window, as each is checked when it is read.
            Err(Error::Unusable(..)) => {}
            Err(error) => return Err(error),
        }
        let entries = list(folder, |its, its_name| its_name == name && its.overlaps(span))?;
        Ok(Self { folder, name, entries })
    }

    /// Oldest first. The parts of a window that came late have its start.
    pub fn spans(&self) -> impl Iterator<Item = TimeRange> {
        self.entries.iter().map(|entry| entry.span)
    }

    /// What they take on the disk, which is a measure of the work to read them.
    pub fn bytes(&self) -> u64 {
        self.entries.iter().map(|entry| entry.bytes).sum()
    }

    /// The time that they cover. The parts of a window that came late count once.
    pub fn covered(&self) -> Duration {
        self.spans().map(|span| (span.start, span.duration())).collect::<BTreeMap<_, _>>().values().sum()
    }

    /// An answer lasts from its first window to its last, also where the agent didn't run between them.
    fn gaps(&self) -> Duration {
        self.spans().reduce(TimeRange::union).unwrap_or_default().duration().saturating_sub(self.covered())
    }

    fn note_on_gaps(&self) -> Option<String> {
        let [gaps, whole] = [self.gaps(), self.gaps() + self.covered()].map(|time| time.as_secs_f64());
        (gaps >= 0.1).then(|| format!("no window covers {gaps:.1} s of these {whole:.0} s"))
    }

    pub fn retain(&mut self, keep: impl Fn(TimeRange) -> bool) {
        self.entries.retain(|entry| keep(entry.span));
    }

    /// Hands over each file until `take` fails. Gives what the reader must know of the files that were missing.
    fn visit<T, E>(
        &self,
        read: fn(&Path) -> Result<T, Error>,
        mut take: impl FnMut(T) -> Result<(), E>,
    ) -> Result<Option<String>, E> {
        let (mut found, mut unreadable) = (false, Vec::new());
        for entry in &self.entries {
            match read(&entry.path(self.folder)) {
                Ok(content) => take(content).map(|()| found = true)?,
                // It has just expired.
                Err(Error::Io { cause, .. }) if cause.kind() == std::io::ErrorKind::NotFound => {}
                Err(error) => unreadable.push(error),
            }
        }
        Ok(match unreadable.first() {
            Some(first) => Some(format!("damaged windows are left out ({}): {first}", unreadable.len())),
            None => (!found).then(|| format!("no {} window covers this time", type_of(&self.name))),
        })
    }

    /// Hands over each profile until `take` fails. Gives a note if any is damaged, or if there is none.
    pub fn each_profile<E>(&self, take: impl FnMut(Profile) -> Result<(), E>) -> Result<Option<String>, E> {
        self.visit(files::read_profile, take)
    }
}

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
    let (mut merged, mut depths) = (Profile::new(kind.clone()), 0);
    // Each stack is read with labels of its own, which would take more memory than its frames.
    let mut shared = HashSet::<Labels>::new();
    let files = Files::of(folder, kind, span)?;
    let note = files.each_profile(|profile| {
        let known = merged.stacks().len();
        merged.merge_with(&profile, |labels| {
            let new = || select(labels).then(|| labels.clone());
            shared.get(labels).cloned().or_else(new).inspect(|labels| _ = shared.insert(labels.clone()))
        });
        if *kind == ProfileKind::Tail {
            merged = slowest::keep(&merged, slowest::OVERALL);
            shared.clear();
        }
        depths += merged.stacks().skip(known).map(|(stack, _)| stack.frames.len()).sum::<usize>();
        // Links may take half the room, and then give way. The selector has already seen them.
        let links = link::MAX_MERGED.min(limits.room / 2 / (STACK_BYTES + LINK_BYTES));
        if link::thin(std::slice::from_mut(&mut merged), links) > 0 {
            depths = merged.stacks().map(|(stack, _)| stack.frames.len()).sum();
            shared.clear();
        }
        let bytes = merged.stacks().len() * STACK_BYTES + depths * DEPTH_BYTES + merged.frames().len() * FRAME_BYTES;
        limits.check(merged.stacks().len(), || bytes)
    })?;
    merged.gap_nanos = files.gaps().as_nanos() as u64;
    merged.notes.extend(note.into_iter().chain(files.note_on_gaps()).map(Into::into));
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
    let note = windows.visit(files::read_syscalls, |calls| {
        merged.merge_with(&calls, &select);
        let buckets = merged.rows.values().map(|row| row.histograms().map(|it| it.buckets().count()).sum::<usize>());
        limits.check(merged.rows.len(), || buckets.map(|count| ROW_BYTES + count * BUCKET_BYTES).sum())
    })?;
    merged.gap_nanos = windows.gaps().as_nanos() as u64;
    merged.notes.extend(note.into_iter().chain(windows.note_on_gaps()).map(Into::into));
    Ok(merged)
}

/// The writing end.
pub struct Store {
    data: Arc<DataDir>,
    pub retention: Retention,
    /// Unknown until the folder can be used.
    entries: Option<VecDeque<Entry>>,
    bytes: u64,
    progress: Progress,
}

impl Store {
    /// Fails only for a store of another version. A folder that can't be written shows in [`progress`](Self::progress).
    pub fn open(data: Arc<DataDir>, retention: Retention) -> Result<Self, Error> {
        let progress = Progress::new(Status::new(NAME, State::Ok, "no window was closed yet"));
        let mut store = Self { data, retention, entries: None, bytes: 0, progress };
        if let Some(error) = files::unless_io(store.make_room(0, TimeRange::nanos(SystemTime::now())))? {
            store.progress.set_status(failure(&error));
        }
        Ok(store)
    }

    /// A failure costs this window alone, and shows in [`progress`](Self::progress).
    pub fn add(&mut self, window: &Window) {
        let results: Vec<_> =
            files::parts(window).map(|(name, bytes)| self.add_file(window.span, name, &bytes)).collect();
        let status = match results.into_iter().find_map(Result::err) {
            None => Status::new(NAME, State::Ok, "the last window was stored"),
            Some(error) => {
                // The folder may have been removed, or replaced by a mount.
                self.entries.take_if(|_| !self.data.path().join(WINDOWS).exists());
                failure(&error)
            }
        };
        *(if status.works() { &mut self.progress.succeeded } else { &mut self.progress.rejected }) += 1;
        self.progress.set_status(status);
    }

    /// When the window that was added last ended, also by an earlier agent.
    pub fn last_end(&self) -> Option<u64> {
        Some(self.entries.as_ref()?.back()?.span.end)
    }

    pub fn progress(&self) -> Progress {
        self.progress.clone()
    }

    fn add_file(&mut self, span: TimeRange, name: String, encoded: &[u8]) -> Result<(), Error> {
        // A name of its own would be made amid each window's short-lived blocks, and keep a page of the heap for good.
        let mut recent = self.entries.iter().flat_map(|entries| entries.iter().rev().take(RECENT_FILES));
        let name = recent.find(|entry| *entry.name == name).map_or_else(|| name.into(), |entry| entry.name.clone());
        let entry = Entry { span, name, bytes: (encoded.len() as u64).next_multiple_of(BLOCK) };
        if entry.bytes > self.retention.max_bytes {
            return Err(Error::Unusable(
                self.data.path().into(),
                "a single window is larger than store.max_size".into(),
            ));
        }
        self.make_room(entry.bytes, span.end)?;
        files::write(&entry.path(self.data.path()), encoded)?;
        self.bytes += entry.bytes;
        self.entries.get_or_insert_default().push_back(entry);
        Ok(())
    }

    fn make_room(&mut self, needed: u64, now: u64) -> Result<(), Error> {
        let entries = match &mut self.entries {
            Some(entries) => entries,
            None => {
                self.data.prepare(MARKER, FORMAT_VERSION, WINDOWS)?;
                let found = list(self.data.path(), |_, _| true)?;
                self.bytes = found.iter().map(|entry| entry.bytes).sum();
                self.entries.insert(found.into())
            }
        };
        let oldest_kept = now.saturating_sub(self.retention.max_age.as_nanos() as u64);
        while let Some(entry) = entries.front()
            && (entry.span.end < oldest_kept || self.bytes + needed > self.retention.max_bytes)
        {
            files::remove(&entry.path(self.data.path()))?;
            self.bytes -= entry.bytes;
            entries.pop_front();
        }
        Ok(())
    }
}

fn failure(error: &Error) -> Status {
    Status::new(NAME, State::Failed, format!("windows aren't kept: {}", error.in_general()))
        .with_cure("make room on that disk, make the folder writable, or choose another with --data-dir")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::one_stack;

    const ROOMY: Retention = Retention { max_bytes: 1 << 20, max_age: Duration::from_secs(3600) };

    fn open(folder: &Path, retention: Retention) -> Result<Store, Error> {
        Store::open(DataDir::open(folder)?.into(), retention)
    }

    fn filled(folder: &Path, retention: Retention, start: u64) -> Store {
        let mut store = open(folder, retention).unwrap();
        for (nth, name) in (0..).zip(["a", "b", "c", "d"]) {
            let profile = one_stack(start + nth * 10, name);
            store.add(&Window { span: profile.span, profiles: vec![profile], ..Window::default() });
        }
        store
    }

    fn names(folder: &Path, span: TimeRange) -> String {
        query(folder, &ProfileKind::Cpu, span, |_| true).unwrap().frames().map(|frame| &*frame.name).collect()
    }

    #[test]
    fn a_query_gets_the_windows_that_it_overlaps() {
        let folder = tempfile::tempdir().unwrap();
        filled(folder.path(), ROOMY, 100);
        assert_eq!(names(folder.path(), TimeRange { start: 110, end: 121 }), "bc");
    }

    #[test]
    fn a_time_in_which_no_agent_ran_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let mut store = open(folder.path(), ROOMY).unwrap();
        let seconds = |start: u64, end: u64| TimeRange { start: start * 1_000_000_000, end: end * 1_000_000_000 };
        for span in [seconds(100, 110), seconds(110, 120), seconds(150, 160)] {
            let mut profile = one_stack(0, "a");
            profile.span = span;
            store.add(&Window { span, profiles: vec![profile], ..Window::default() });
        }
        let notes = |span| query(folder.path(), &ProfileKind::Cpu, span, |_| true).unwrap().notes;
        assert!(notes(seconds(0, 130)).is_empty());
        assert_eq!(notes(TimeRange::ALWAYS), ["no window covers 30.0 s of these 60 s".into()]);
        let sent = crate::pprof::encode(&query(folder.path(), &ProfileKind::Cpu, TimeRange::ALWAYS, |_| true).unwrap());
        let received = crate::pprof::decode(&sent).unwrap();
        assert_eq!((received.covered().as_secs(), received.notes.len()), (30, 1));
    }

    #[test]
    fn a_query_that_outgrows_its_room_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        filled(folder.path(), ROOMY, 100);
        let within = |stacks: usize| {
            let room = stacks * (STACK_BYTES + DEPTH_BYTES + FRAME_BYTES);
            query_within(folder.path(), &ProfileKind::Cpu, TimeRange::ALWAYS, |_| true, &Limits::of_room(room))
        };
        assert!(within(4).is_ok());
        assert!(within(2).unwrap_err().to_string().starts_with("the answer would take more than 1 MiB of memory"));
    }

    #[test]
    fn system_calls_that_outgrow_their_room_are_refused() {
        let folder = tempfile::tempdir().unwrap();
        let mut store = open(folder.path(), ROOMY).unwrap();
        for (start, name) in [(100, "read"), (110, "write")] {
            let mut window =
                Window { span: TimeRange { start, end: start + 10 }, has_syscalls: true, ..Window::default() };
            window.usage.entry(Labels::default()).or_default().syscalls.entry(name.into()).or_default().ok.add(0, 1);
            store.add(&window);
        }
        let within = |rows: usize| {
            query_syscalls_within(
                folder.path(),
                TimeRange::ALWAYS,
                |_| true,
                &Limits::of_room(rows * (ROW_BYTES + BUCKET_BYTES)),
            )
        };
        assert!(within(2).is_ok() && matches!(within(1), Err(Error::TooLarge(_))));
    }

    #[test]
    fn the_extent_comes_from_the_names_of_the_files() {
        let folder = tempfile::tempdir().unwrap();
        filled(folder.path(), ROOMY, 100);
        fs::File::open(folder.path().join(WINDOWS)).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        let Extent { span, types } = extent(folder.path()).unwrap();
        assert_eq!((span, types), (Some(TimeRange { start: 100, end: 140 }), ["cpu".into()].into()));
    }

    #[test]
    fn the_oldest_windows_go_by_size_and_by_age() {
        for (retention, kept) in [
            (Retention { max_bytes: 2 * BLOCK, ..ROOMY }, "cd"),
            (Retention { max_age: Duration::from_nanos(25), ..ROOMY }, "bcd"),
        ] {
            let folder = tempfile::tempdir().unwrap();
            filled(folder.path(), retention, 100);
            assert_eq!(names(folder.path(), TimeRange::ALWAYS), kept);
        }
    }

    #[test]
    fn a_restart_keeps_the_windows_and_counts_them_against_the_bound() {
        let folder = tempfile::tempdir().unwrap();
        drop(filled(folder.path(), ROOMY, TimeRange::nanos(SystemTime::now())));
        open(folder.path(), Retention { max_bytes: 3 * BLOCK, ..ROOMY }).unwrap();
        assert_eq!(names(folder.path(), TimeRange::ALWAYS), "bcd");
    }

    #[test]
    fn a_damaged_window_is_named_and_the_others_are_read() {
        let folder = tempfile::tempdir().unwrap();
        filled(folder.path(), ROOMY, 100);
        fs::write(folder.path().join(MARKER), b"\0\0").unwrap();
        fs::write(folder.path().join("windows/110-120.cpu.pb.gz"), b"\x1f\x8b").unwrap();
        assert_eq!(names(folder.path(), TimeRange::ALWAYS), "acd");
        let notes = query(folder.path(), &ProfileKind::Cpu, TimeRange::ALWAYS, |_| true).unwrap().notes;
        assert!(notes[0].contains("110-120.cpu.pb.gz"), "{notes:?}");
    }

    #[test]
    fn a_second_agent_and_a_later_format_are_refused() {
        let folder = tempfile::tempdir().unwrap();
        let first = open(folder.path(), ROOMY).unwrap();
        let refusal = || open(folder.path(), ROOMY).err().unwrap().to_string();
        assert!(refusal().ends_with("another agent is using it"));
        drop(first);
        fs::write(folder.path().join(MARKER), r#"{"format_version": 2}"#).unwrap();
        assert!(refusal().ends_with("its format version is 2, and this release reads 1"));
    }
}
