//! Reads the source lines that frames name. Their paths come from a binary, which may name any file.

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use sojourn_model::{Frame, TimeRange, text};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{fs::File, io::Read, path::Path};

const EXTENSIONS: [&str; 16] =
    ["c", "cc", "cpp", "cxx", "h", "hh", "hpp", "hxx", "inl", "tcc", "rs", "go", "s", "S", "zig", "swift"];
const MAX_FILE_BYTES: u64 = 4 << 20;
const MAX_LINES: usize = 50_000;
const MAX_LINE_BYTES: usize = 200;
/// For all files together, as one may lie on a filesystem that hangs.
const TIMEOUT: Duration = Duration::from_secs(3);

type Lines = BTreeMap<u32, Arc<str>>;

/// A file that was changed after `unchanged_since`, in Unix nanoseconds, may hold other lines and is left out.
pub fn read<'a>(frames: impl Iterator<Item = &'a Frame>, unchanged_since: u64) -> BTreeMap<Arc<str>, Lines> {
    let mut wanted = BTreeMap::<Arc<str>, BTreeSet<u32>>::new();
    for (file, line) in frames.filter_map(|frame| Some((frame.file.clone()?, frame.line))).take(MAX_LINES) {
        wanted.entry(file).or_default().insert(line);
    }
    let ((outbox, inbox), due) = (mpsc::channel(), Instant::now() + TIMEOUT);
    // If it can't start, the channel closes and no line has its text.
    let _ = std::thread::Builder::new().spawn(move || {
        let lines = |(file, numbers): (Arc<str>, _)| Some((file.clone(), lines_of(&file, &numbers, unchanged_since)?));
        wanted.into_iter().filter_map(lines).try_for_each(|found| outbox.send(found))
    });
    std::iter::from_fn(|| inbox.recv_timeout(due.saturating_duration_since(Instant::now())).ok()).collect()
}

fn lines_of(path: &str, numbers: &BTreeSet<u32>, unchanged_since: u64) -> Option<Lines> {
    let path = Path::new(path);
    if !path.is_absolute() || !EXTENSIONS.contains(&path.extension()?.to_str()?) || !path.is_file() {
        return None;
    }
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let file = File::from(openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS).ok()?);
    let facts = file.metadata().ok().filter(|facts| facts.is_file() && facts.len() <= MAX_FILE_BYTES)?;
    if TimeRange::nanos(facts.modified().ok()?) > unchanged_since {
        return None;
    }
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok()?;
    let clean = |line: &str| text::clean(line.trim().replace('\t', " ").as_bytes(), MAX_LINE_BYTES);
    let content = text::decode_file(&bytes);
    Some(
        (1..)
            .zip(content.lines())
            .filter(|(number, _)| numbers.contains(number))
            .map(|(at, line)| (at, clean(line)))
            .collect(),
    )
}
