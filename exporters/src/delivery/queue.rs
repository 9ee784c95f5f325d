//! One destination's requests, bounded, each in a file of its own: `queue/NAME/WINDOW-NUMBER`.
//!
//! A file is the mark `SJQ1`, the CRC-32 of the request, and the request. While the disk takes none they wait in memory.

use crate::files::{self, BLOCK, Error};
use crate::{DataDir, Progress};
use bytes::Bytes;
use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;
use std::{fs, path::PathBuf, sync::Arc};

const FORMAT_VERSION: u32 = 1;
const MARKER: &str = "queue.json";
const FOLDER: &str = "queue";
const MARK: &[u8; 4] = b"SJQ1";
/// The mark and the checksum.
const HEAD_BYTES: usize = MARK.len() + size_of::<u32>();
const MAX_REQUEST_BYTES: usize = 64 << 20;
const MAX_MEMORY_BYTES: u64 = 8 << 20;

/// Both numbers only grow, whatever the clock does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub window: u64,
    pub number: u64,
}

struct Entry {
    /// What it counts for against the bound.
    bytes: u64,
    in_memory: Option<Bytes>,
}

pub struct Queue {
    data: Arc<DataDir>,
    name: &'static str,
    /// Whether the folder is there and its files are known.
    is_prepared: bool,
    entries: BTreeMap<Key, Entry>,
    next: Key,
    /// The last windows, which go before all others, each with the time of its turn.
    fresh: VecDeque<(u64, Instant)>,
    max_bytes: u64,
    bytes: u64,
    memory_bytes: u64,
    dropped: u64,
    corrupt: u64,
    is_overflowing: bool,
    disk_problem: Option<String>,
}

impl Queue {
    pub fn open(data: Arc<DataDir>, name: &'static str) -> Result<Self, Error> {
        let (entries, next, fresh, is_prepared, is_overflowing, disk_problem) = Default::default();
        let ([bytes, memory_bytes, dropped, corrupt], max_bytes) = ([0; 4], u64::MAX);
        #[rustfmt::skip]
        let mut queue = Self {
            data, name, is_prepared, entries, next, fresh, max_bytes, bytes, memory_bytes, dropped, corrupt,
            is_overflowing, disk_problem,
        };
        let problem = files::unless_io(queue.prepare())?;
        queue.note_disk(problem);
        Ok(queue)
    }

    fn folder(&self) -> PathBuf {
        self.data.path().join(FOLDER).join(self.name)
    }

    fn path(&self, key: Key) -> PathBuf {
        self.folder().join(format!("{:010}-{:010}", key.window, key.number))
    }

    fn prepare(&mut self) -> Result<(), Error> {
        if self.is_prepared {
            return Ok(());
        }
        self.data.prepare(MARKER, FORMAT_VERSION, FOLDER)?;
        let folder = self.folder();
        files::create_folder(&folder)?;
        for file in fs::read_dir(&folder).map_err(files::failed("read", &folder))?.flatten() {
            let parse = |name: &str| {
                let (window, number) = name.split_once('-')?;
                let [window, number] = [window, number].map(|text| text.parse::<i64>().ok().map(i64::unsigned_abs));
                Some(Key { window: window?, number: number? }).filter(|&key| self.path(key) == file.path())
            };
            let found =
                file.file_name().to_str().and_then(parse).zip(file.metadata().ok().filter(fs::Metadata::is_file));
            let Some((key, metadata)) = found else { continue };
            // What came while the folder couldn't be read may have taken its key.
            if let Some(Entry { in_memory: Some(_), .. }) = self.entries.get(&key) {
                continue;
            }
            self.next =
                Key { window: self.next.window.max(key.window + 1), number: self.next.number.max(key.number + 1) };
            self.insert(key, Entry { bytes: metadata.len().next_multiple_of(BLOCK), in_memory: None });
        }
        self.is_prepared = true;
        Ok(())
    }

    fn insert(&mut self, key: Key, entry: Entry) {
        self.forget(key);
        self.bytes += entry.bytes;
        self.memory_bytes += entry.in_memory.as_ref().map_or(0, |_| entry.bytes);
        self.entries.insert(key, entry);
    }

    fn forget(&mut self, key: Key) -> Option<Entry> {
        let entry = self.entries.remove(&key)?;
        self.bytes -= entry.bytes;
        self.memory_bytes -= entry.in_memory.as_ref().map_or(0, |_| entry.bytes);
        Some(entry)
    }

    fn note_disk(&mut self, problem: Option<Error>) {
        let problem = problem.as_ref().map(Error::in_general);
        match &problem {
            _ if problem == self.disk_problem => {}
            Some(problem) => tracing::warn!(
                "{}: {problem}; until the disk works again, up to {} MiB are queued in memory",
                self.name,
                MAX_MEMORY_BYTES >> 20
            ),
            None => tracing::info!("{}: the queue is on disk again", self.name),
        }
        self.disk_problem = problem;
    }

    fn write(&mut self, key: Key, body: &[u8]) -> Result<(), Error> {
        let written = files::write(&self.path(key), &[MARK, &crc32fast::hash(body).to_le_bytes(), body].concat());
        self.is_prepared &= written.is_ok() || self.folder().exists();
        written
    }

    fn add(&mut self, window: u64, body: Vec<u8>) {
        let key = Key { window, number: self.next.number };
        self.next.number += 1;
        let bytes = ((HEAD_BYTES + body.len()) as u64).next_multiple_of(BLOCK);
        let problem = self.prepare().and_then(|()| self.write(key, &body)).err();
        self.insert(key, Entry { bytes, in_memory: problem.is_some().then(|| body.into_boxed_slice().into()) });
        self.note_disk(problem);
    }

    /// Moves what waits in memory to the disk, for as long as that takes it.
    fn save(&mut self) {
        let waiting =
            self.entries.iter().filter_map(|(&key, entry)| Some((key, entry.bytes, entry.in_memory.clone()?)));
        for (key, bytes, body) in waiting.collect::<Vec<_>>() {
            if self.write(key, &body).is_err() {
                return;
            }
            self.insert(key, Entry { bytes, in_memory: None });
        }
    }

    /// Adds a window's requests, which are to be sent at `turn`.
    pub fn push(&mut self, bodies: Vec<Vec<u8>>, turn: Instant) {
        // If it fails, so does each write.
        let _ = self.prepare();
        let window = self.next.window;
        self.next.window += 1;
        bodies.into_iter().for_each(|body| self.add(window, body));
        if self.memory_bytes > 0 && self.disk_problem.is_none() {
            self.save();
        }
        // Two, as one may still wait for its turn when the next closes.
        self.fresh.push_back((window, turn));
        self.keep_fresh(2);
        self.trim();
    }

    /// All but that many of the last windows become part of the backlog.
    pub fn keep_fresh(&mut self, windows: usize) {
        self.fresh.drain(..self.fresh.len().saturating_sub(windows));
    }

    pub fn set_bound(&mut self, max_bytes: u64) {
        self.max_bytes = max_bytes;
        self.trim();
    }

    fn trim(&mut self) {
        let before = self.dropped;
        while self.bytes > self.max_bytes || self.memory_bytes > MAX_MEMORY_BYTES {
            let helps = |entry: &Entry| self.bytes > self.max_bytes || entry.in_memory.is_some();
            let Some((&oldest, _)) = self.entries.iter().find(|(_, entry)| helps(entry)) else { break };
            self.remove(oldest);
            self.dropped += 1;
        }
        if self.dropped > before && !std::mem::replace(&mut self.is_overflowing, true) {
            tracing::warn!(
                "{}: the queue is full, so its oldest requests are dropped; see delivery.max_size",
                self.name
            );
        }
    }

    pub fn remove(&mut self, key: Key) {
        if self.forget(key).is_some_and(|entry| entry.in_memory.is_none())
            && let Err(error) = files::remove(&self.path(key))
        {
            self.note_disk(Some(error));
        }
        self.is_overflowing &= !self.entries.is_empty();
    }

    /// Puts `parts` in a request's place. A crash in between leaves both.
    pub fn replace(&mut self, key: Key, parts: Vec<Vec<u8>>) {
        if self.entries.contains_key(&key) {
            parts.into_iter().for_each(|part| self.add(key.window, part));
            self.remove(key);
            self.trim();
        }
    }

    fn first_of(&self, window: u64) -> Option<Key> {
        self.entries.range(Key { window, number: 0 }..).next().map(|(&key, _)| key).filter(|key| key.window == window)
    }

    /// The next fresh request, with its turn.
    pub fn next_fresh(&self) -> Option<(Key, Instant)> {
        self.fresh.iter().find_map(|&(window, turn)| Some((self.first_of(window)?, turn)))
    }

    /// The oldest request of the backlog from `start` on, or else of all.
    pub fn next_old(&self, start: Key) -> Option<Key> {
        let end = Key { window: self.fresh.front().map_or(u64::MAX, |&(window, _)| window), number: 0 };
        self.entries.range(start.min(end)..end).chain(self.entries.range(..end)).next().map(|(&key, _)| key)
    }

    /// A request that can't be read is counted and removed. It fails, and the request stays, if the cause is a shortage.
    pub fn read(&mut self, key: Key) -> Result<Option<Bytes>, Error> {
        let Some(entry) = self.entries.get(&key) else { return Ok(None) };
        match &entry.in_memory {
            Some(body) => Ok(Some(body.clone())),
            None => self.body_in(key, files::read(&self.path(key), MAX_REQUEST_BYTES)),
        }
    }

    fn body_in(&mut self, key: Key, file: Result<Vec<u8>, Error>) -> Result<Option<Bytes>, Error> {
        let content = file.and_then(|content| {
            let parts = content.strip_prefix(MARK).and_then(<[u8]>::split_first_chunk);
            let is_whole = parts.is_some_and(|(sum, body)| *sum == crc32fast::hash(body).to_le_bytes());
            is_whole.then_some(content).ok_or_else(|| Error::Unusable(self.path(key), "the file is corrupt".into()))
        });
        match content {
            Ok(content) => Ok(Some(Bytes::from(content).slice(HEAD_BYTES..))),
            Err(error) if error.is_shortage() => Err(error),
            Err(error) => {
                tracing::warn!("{}: {error}; the request that it held is lost", self.name);
                self.corrupt += 1;
                self.remove(key);
                Ok(None)
            }
        }
    }

    pub fn report(&self, progress: &mut Progress) {
        (progress.queued_bytes, progress.dropped, progress.corrupt) = (self.bytes, self.dropped, self.corrupt);
        progress.disk_problem.clone_from(&self.disk_problem);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{collection::vec, prelude::*};
    use std::path::Path;

    fn open(folder: &Path) -> Result<Queue, Error> {
        Queue::open(DataDir::open(folder)?.into(), "test")
    }

    fn drain(queue: &mut Queue) -> Vec<Vec<u8>> {
        let mut bodies = Vec::new();
        while let Some(key) = queue.next_fresh().map(|(key, _)| key).or(queue.next_old(Key::default())) {
            bodies.extend(queue.read(key).unwrap().map(Vec::from));
            queue.remove(key);
        }
        bodies
    }

    #[test]
    fn a_full_queue_drops_its_oldest_and_the_last_windows_go_first() {
        let folder = tempfile::tempdir().unwrap();
        let mut queue = open(folder.path()).unwrap();
        queue.set_bound(5 * BLOCK);
        (0..8).for_each(|nth| queue.push(vec![vec![nth]], Instant::now()));
        assert_eq!((queue.dropped, queue.folder().read_dir().unwrap().count()), (3, 5));
        assert_eq!(drain(&mut queue).concat(), [6, 7, 3, 4, 5]);
    }

    #[test]
    fn without_a_disk_a_bounded_part_waits_in_memory_and_is_saved_later() {
        let folder = tempfile::tempdir().unwrap();
        let (obstacle, data) = (folder.path().join("file"), folder.path().join("file/data"));
        fs::write(&obstacle, "").unwrap();
        let mut queue = open(&data).unwrap();
        (0..10).for_each(|nth| queue.push(vec![vec![nth; (1 << 20) - HEAD_BYTES]], Instant::now()));
        assert_eq!((queue.dropped, queue.memory_bytes, queue.disk_problem.is_some()), (2, MAX_MEMORY_BYTES, true));
        fs::remove_file(obstacle).unwrap();
        queue.push(vec![vec![10]], Instant::now());
        drop(queue);
        assert_eq!(
            drain(&mut open(&data).unwrap()).iter().map(|body| body[0]).collect::<Vec<_>>(),
            Vec::from_iter(2..=10)
        );
    }

    #[test]
    fn a_request_outlasts_a_lack_of_descriptors() {
        let folder = tempfile::tempdir().unwrap();
        let mut queue = open(folder.path()).unwrap();
        queue.push(vec![vec![7]], Instant::now());
        let shortage = files::failed("read", folder.path())(rustix::io::Errno::MFILE.into());
        assert!(queue.body_in(Key::default(), Err(shortage)).is_err());
        assert_eq!((drain(&mut queue), queue.corrupt), (vec![vec![7]], 0));
    }

    #[test]
    fn version_1_is_read_and_a_later_one_refused() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir_all(folder.path().join("queue/test")).unwrap();
        fs::write(folder.path().join("queue/test/0000000007-0000000009"), b"SJQ1\x26\x39\xf4\xcb123456789").unwrap();
        fs::write(folder.path().join(MARKER), r#"{"format_version": 1}"#).unwrap();
        assert_eq!(drain(&mut open(folder.path()).unwrap()), [b"123456789"]);
        fs::write(folder.path().join(MARKER), r#"{"format_version": 2}"#).unwrap();
        assert!(
            open(folder.path())
                .err()
                .unwrap()
                .to_string()
                .ends_with("its format version is 2, and this release reads 1")
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(64))]
        #[test]
        fn a_restart_finds_all_but_the_damaged_request(
            mut bodies in vec(vec(any::<u8>(), 0..40), 1..9),
            (victim, place, is_cut) in any::<(prop::sample::Index, prop::sample::Index, bool)>(),
        ) {
            let folder = tempfile::tempdir().unwrap();
            let mut queue = open(folder.path()).unwrap();
            bodies.iter().for_each(|body| queue.push(vec![body.clone()], Instant::now()));
            let nth = victim.index(bodies.len());
            let path = queue.path(Key { window: nth as u64, number: nth as u64 });
            drop(queue);
            let mut content = fs::read(&path).unwrap();
            if is_cut { content.truncate(place.index(content.len())) } else { *place.get_mut(&mut content) ^= 0x10 }
            fs::write(path, content).unwrap();
            fs::write(folder.path().join(MARKER), "{").unwrap();

            let mut queue = open(folder.path()).unwrap();
            bodies.remove(nth);
            prop_assert_eq!((drain(&mut queue), queue.corrupt, queue.bytes), (bodies, 1, 0));
        }
    }
}
