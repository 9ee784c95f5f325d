//! A file's bytes. Reading them may hang, so they are lent only to jobs on the pool.

use crate::claim::Claim;
use foldhash::HashMap;
use sha2::{Digest, Sha256};
use sojourn_model::text;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::{cell::RefCell, fs::File, io, ops::Range, rc::Rc, sync::Arc};

/// A file's size and time of change.
type Stamp = (u64, i64, i64);

#[derive(Debug)]
enum Source {
    File(File, Stamp),
    Memory(Vec<u8>),
}

#[derive(Debug)]
pub struct Content {
    source: Source,
    /// Unpacked bytes count against a budget for as long as they exist.
    pub(crate) claim: Option<Claim>,
    /// It is on no filesystem that waits for a server or a daemon.
    pub(crate) is_local: bool,
}

/// The magic numbers of ext4, XFS, Btrfs, ZFS, F2FS, tmpfs, overlayfs, SquashFS and EROFS.
const LOCAL_FILESYSTEMS: [u32; 9] =
    [0xef53, 0x5846_5342, 0x9123_683e, 0x2fc1_2fc1, 0xf2f5_2010, 0x0102_1994, 0x794c_7630, 0x7371_7368, 0xe0f5_e1e2];

fn stamp(file: &File) -> Option<Stamp> {
    file.metadata().ok().map(|facts| (facts.size(), facts.mtime(), facts.mtime_nsec()))
}

impl Content {
    pub(crate) fn of_file(file: File) -> Option<Self> {
        let stamp = stamp(&file)?;
        let is_local = rustix::fs::fstatfs(&file).is_ok_and(|it| LOCAL_FILESYSTEMS.contains(&(it.f_type as u32)));
        Some(Self { source: Source::File(file, stamp), claim: None, is_local })
    }

    pub(crate) fn of_bytes(bytes: Vec<u8>) -> Self {
        Self { source: Source::Memory(bytes), claim: None, is_local: true }
    }

    pub fn size(&self) -> u64 {
        match &self.source {
            Source::File(_, (size, ..)) => *size,
            Source::Memory(bytes) => bytes.len() as u64,
        }
    }

    /// Exactly `length` bytes, which the caller has bounded.
    pub fn read(&self, offset: u64, length: usize) -> Option<Vec<u8>> {
        offset.checked_add(length as u64).filter(|&end| end <= self.size())?;
        let mut bytes = vec![0; length];
        self.fill(offset, &mut bytes).map(|()| bytes)
    }

    fn fill(&self, offset: u64, buffer: &mut [u8]) -> Option<()> {
        let end = offset.checked_add(buffer.len() as u64).filter(|&end| end <= self.size())?;
        match &self.source {
            Source::File(file, _) => file.read_exact_at(buffer, offset).ok()?,
            Source::Memory(bytes) => buffer.copy_from_slice(&bytes[offset as usize..end as usize]),
        }
        Some(())
    }

    /// Visits a table's rows of `width` bytes, many at a time, until `visit` finds something.
    pub fn scan<T>(&self, table: Range<u64>, width: u64, mut visit: impl FnMut(u64, &[u8]) -> Option<T>) -> Option<T> {
        let step = (96 << 10) / width * width;
        let mut buffer = vec![0; table.end.saturating_sub(table.start).min(step) as usize];
        for start in table.clone().step_by(step as usize) {
            let bytes = &mut buffer[..((table.end - start).min(step) / width * width) as usize];
            self.fill(start, bytes)?;
            if let Some(found) = visit(start, bytes) {
                return Some(found);
            }
        }
        None
    }

    /// Another descriptor of its file, by which the kernel can be told of that.
    pub fn duplicate(&self) -> Option<File> {
        if let Source::File(file, _) = &self.source { file.try_clone().ok() } else { None }
    }

    pub(crate) fn stream(&self, range: Range<u64>) -> impl io::BufRead {
        io::BufReader::with_capacity(64 << 10, Stream(self, range))
    }

    pub(crate) fn stamp(&self) -> Option<Stamp> {
        if let Source::File(_, stamp) = self.source { Some(stamp) } else { None }
    }

    pub(crate) fn is_unchanged(&self) -> bool {
        match &self.source {
            Source::File(file, first) => stamp(file) == Some(*first),
            Source::Memory(_) => true,
        }
    }

    /// OpenTelemetry's `htlhash`.
    pub(crate) fn hash(&self) -> Option<String> {
        let part = self.size().min(4096);
        let (head, tail) = (self.read(0, part as usize)?, self.read(self.size() - part, part as usize)?);
        let digest = Sha256::new().chain_update(head).chain_update(tail).chain_update(self.size().to_be_bytes());
        Some(text::hex(&digest.finalize()[..16]))
    }
}

struct Stream<'a>(&'a Content, Range<u64>);

impl io::Read for Stream<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(content, rest) = self;
        let length = rest.end.saturating_sub(rest.start).min(buffer.len() as u64) as usize;
        content.fill(rest.start, &mut buffer[..length]).ok_or(io::ErrorKind::UnexpectedEof)?;
        rest.start += length as u64;
        Ok(length)
    }
}

/// A section's bytes, in its file or unpacked, for many small reads in one job. Offsets count from its start.
#[derive(Debug)]
pub struct Pages {
    content: Arc<Content>,
    range: Range<u64>,
    recent: RefCell<HashMap<u64, Rc<[u8]>>>,
}

impl Pages {
    pub const PAGE: u64 = 4096;
    const MAX_PAGES: usize = 128;

    pub(crate) fn new(content: Arc<Content>, range: Range<u64>) -> Self {
        let end = range.end.min(content.size());
        Self { content, range: range.start.min(end)..end, recent: RefCell::default() }
    }

    pub fn empty() -> Self {
        Self::new(Content::of_bytes(Vec::new()).into(), 0..0)
    }

    pub fn size(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// The page that holds `offset`. The last one may be short.
    pub fn page(&self, offset: u64) -> Option<Rc<[u8]>> {
        let start = (offset < self.size()).then_some(offset - offset % Self::PAGE)?;
        let mut recent = self.recent.borrow_mut();
        if let Some(page) = recent.get(&start) {
            return Some(page.clone());
        }
        let length = (self.size() - start).min(Self::PAGE) as usize;
        let mut page: Rc<[u8]> = Rc::from(&[0; Self::PAGE as usize][..length]);
        self.content.fill(self.range.start + start, Rc::get_mut(&mut page)?)?;
        if recent.len() >= Self::MAX_PAGES {
            recent.clear();
        }
        recent.insert(start, page.clone());
        Some(page)
    }

    /// The bytes from `offset`, until the end or a failed read.
    pub fn bytes(&self, offset: u64) -> impl Iterator<Item = u8> {
        let (mut at, mut page) = (offset, None);
        std::iter::from_fn(move || {
            if page.is_none() || at % Self::PAGE == 0 {
                page = self.page(at);
            }
            let byte = *page.as_ref()?.get((at % Self::PAGE) as usize)?;
            at += 1;
            Some(byte)
        })
    }

    pub fn array<const N: usize>(&self, offset: u64) -> Option<[u8; N]> {
        if let Some(array) = self.page(offset)?[(offset % Self::PAGE) as usize..].first_chunk() {
            return Some(*array);
        }
        let (mut array, mut bytes) = ([0; N], self.bytes(offset));
        for slot in &mut array {
            *slot = bytes.next()?;
        }
        Some(array)
    }

    pub fn u32(&self, offset: u64) -> Option<u32> {
        self.array(offset).map(u32::from_le_bytes)
    }

    pub fn u64(&self, offset: u64) -> Option<u64> {
        self.array(offset).map(u64::from_le_bytes)
    }

    /// A C string that isn't empty, cut at a length that no real name has.
    pub fn string(&self, offset: u64) -> Option<Vec<u8>> {
        let rest = &self.page(offset)?[(offset % Self::PAGE) as usize..];
        let string = match text::until_nul(rest) {
            whole if whole.len() < rest.len() => whole.to_vec(),
            _ => self.bytes(offset).take(8 << 10).take_while(|&byte| byte != 0).collect(),
        };
        (!string.is_empty()).then_some(string)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn pages_give_the_sections_bytes_and_no_others(start in 0..9000u64, length in 0..9000u64, at in 0..9000u64) {
            let all: Vec<u8> = (0..12_000u32).map(|at| (at % 251) as u8).collect();
            let pages = Pages::new(Content::of_bytes(all.clone()).into(), start..start + length);
            let expected: Vec<u8> = all.into_iter().skip(start as usize).take(length as usize).skip(at as usize).collect();
            prop_assert_eq!(pages.bytes(at).collect::<Vec<_>>(), expected);
        }
    }
}
