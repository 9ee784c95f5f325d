//! A process's executable memory.

use parking_lot::Mutex;
use sojourn_binary::{Binary, Files, Pending, Place};
use sojourn_model::{FileOffset, ProcessAddress, Region, text};
use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

enum Opening {
    NotYet,
    /// With the process through which it is being opened.
    Started(Box<Pending<Option<Arc<Binary>>>>, u32),
    /// Another process that shares the mapping may still lead to the file.
    Failed(Arc<Binary>, u32),
}

/// The file behind a mapping, shared by the parts that it is split into and by forked children.
pub(crate) struct MappedFile {
    region: Region,
    open: OnceLock<Arc<Binary>>,
    opening: Mutex<Opening>,
}

impl MappedFile {
    pub fn new(region: Region) -> Self {
        Self { region, open: OnceLock::new(), opening: Opening::NotYet.into() }
    }

    pub fn of(region: Region, binary: Arc<Binary>) -> Self {
        Self { open: binary.into(), ..Self::new(region) }
    }

    pub fn start_opening(&self, files: &Files, pid: u32) {
        *self.opening.lock() = Opening::Started(files.open(pid, &self.region).into(), pid);
    }

    fn binary(&self, files: &Files, pid: u32) -> Arc<Binary> {
        self.open.get().cloned().unwrap_or_else(|| self.finish_opening(files, pid))
    }

    fn finish_opening(&self, files: &Files, pid: u32) -> Arc<Binary> {
        let (unreadable, mut opening) =
            (|| Arc::new(Binary::unreadable(files, &self.region.path)), self.opening.lock());
        loop {
            match (self.open.get(), &*opening) {
                (Some(binary), _) => return binary.clone(),
                (_, Opening::Failed(binary, tried)) if *tried == pid => return binary.clone(),
                _ => {}
            }
            match std::mem::replace(&mut *opening, Opening::NotYet) {
                Opening::Started(pending, tried) => match pending.wait() {
                    Some(Some(binary)) => drop(self.open.set(binary)),
                    Some(None) => *opening = Opening::Failed(unreadable(), tried),
                    // Its filesystem is slow or hung. The next stack tries again.
                    None => return unreadable(),
                },
                _ => *opening = Opening::Started(files.open(pid, &self.region).into(), pid),
            }
        }
    }
}

/// A process's code at one moment. Any thread may use it, and it keeps the files open.
pub struct AddressSpace {
    pub pid: u32,
    /// Changes whenever the process maps a file of code.
    pub files_mapped: u64,
    pub(crate) mappings: Arc<Mappings>,
    pub(crate) program: Option<Arc<str>>,
    pub(crate) files: Arc<Files>,
}

impl AddressSpace {
    /// The code at an address, if there is any.
    pub fn locate(&self, address: ProcessAddress) -> Option<Place> {
        self.mappings.locate(address, &self.files, self.pid)
    }

    pub fn region_named(&self, wants: impl Fn(&[u8]) -> bool) -> Option<Region> {
        self.mappings.regions().find(|region| wants(text::file_name(&region.path))).cloned()
    }

    /// The program, and the libraries whose file name `wants` accepts, up to `most` in all.
    pub fn loaded(&self, wants: impl Fn(&[u8]) -> bool, most: usize) -> Vec<Loaded> {
        let program = self.program.as_deref().map(str::as_bytes);
        let wants = |path: &[u8]| Some(path) == program || wants(text::file_name(path));
        self.mappings.loaded(wants, most, &self.files, self.pid)
    }
}

/// A file of code in one process.
#[derive(Clone)]
pub struct Loaded {
    pub binary: Arc<Binary>,
    /// From the file's own addresses to the process's.
    pub bias: u64,
}

#[derive(Clone)]
struct Mapping {
    end: u64,
    file: Option<Arc<MappedFile>>,
}

/// Disjoint ranges, by their start.
#[derive(Clone, Default)]
pub(crate) struct Mappings(BTreeMap<u64, Mapping>);

impl Mappings {
    /// There is no record of unmapping, so a new mapping replaces whatever it overlaps.
    pub fn insert(&mut self, start: ProcessAddress, end: ProcessAddress, file: Option<Arc<MappedFile>>) {
        let (start, end) = (start.0, end.0);
        if start >= end {
            return;
        }
        let overlapped: Vec<u64> =
            self.0.range(..end).rev().take_while(|(_, old)| old.end > start).map(|(&at, _)| at).collect();
        for old_start in overlapped {
            let Some(old) = self.0.remove(&old_start) else { continue };
            if old_start < start {
                self.0.insert(old_start, Mapping { end: start, file: old.file.clone() });
            }
            if old.end > end {
                self.0.insert(end, old);
            }
        }
        self.0.insert(start, Mapping { end, file });
    }

    /// Whether just this part of this file is mapped there.
    pub fn has(&self, region: &Region) -> bool {
        let mapping = self.0.get(&region.range.start.0).filter(|mapping| mapping.end == region.range.end.0);
        let known = mapping.and_then(|mapping| Some(&mapping.file.as_ref()?.region));
        known.is_some_and(|it| (&it.range, it.offset, it.inode) == (&region.range, region.offset, region.inode))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn regions(&self) -> impl Iterator<Item = &Region> {
        self.0.values().filter_map(|mapping| Some(&mapping.file.as_ref()?.region))
    }

    /// The first `most` files whose path `wants` accepts. Each comes once, with its largest mapping, as a runtime may map
    /// a part of its code a second time.
    pub fn loaded(&self, wants: impl Fn(&[u8]) -> bool, most: usize, files: &Files, pid: u32) -> Vec<Loaded> {
        let length = |file: &MappedFile| file.region.range.end.0.wrapping_sub(file.region.range.start.0);
        let mut chosen: Vec<&MappedFile> = Vec::new();
        for file in self.0.values().filter_map(|mapping| mapping.file.as_deref()) {
            let path = file.region.path.strip_suffix(b" (deleted)").unwrap_or(&file.region.path);
            match chosen.iter().position(|known| known.region.inode == file.region.inode) {
                Some(at) if length(file) > length(chosen[at]) => chosen[at] = file,
                None if chosen.len() < most && file.region.inode.number != 0 && wants(path) => chosen.push(file),
                _ => {}
            }
        }
        let load = |file: &MappedFile| {
            let (binary, region) = (file.binary(files, pid), &file.region);
            let offsets = region.offset.0..region.offset.0.saturating_add(length(file));
            let code = binary.layout()?.code_within(offsets)?;
            let start = region.range.start.0.wrapping_add(code.offset.wrapping_sub(region.offset.0));
            Some(Loaded { bias: start.wrapping_sub(code.address), binary })
        };
        chosen.into_iter().filter_map(load).collect()
    }

    pub fn locate(&self, address: ProcessAddress, files: &Files, pid: u32) -> Option<Place> {
        let (_, mapping) = self.0.range(..=address.0).next_back().filter(|(_, mapping)| address.0 < mapping.end)?;
        let Some(file) = &mapping.file else { return Some(Place::Anonymous) };
        let offset = file.region.offset.0.wrapping_add(address.0 - file.region.range.start.0);
        Some(Place::InFile(file.binary(files, pid), FileOffset(offset)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn each_address_belongs_to_the_last_mapping_over_it(ranges in proptest::collection::vec((0..40u64, 0..40u64), 0..12)) {
            let (files, mut mappings, mut expected) = (Files::default(), Mappings::default(), [None; 40]);
            for (nth, (start, end)) in (0..).zip(ranges) {
                let range = ProcessAddress(start)..ProcessAddress(end);
                let region = Region { range, offset: FileOffset(nth * 100), inode: Default::default(), path: Vec::new() };
                let file = MappedFile::of(region, Binary::unreadable(&files, b"").into());
                mappings.insert(ProcessAddress(start), ProcessAddress(end), Some(file.into()));
                (start..end).for_each(|address| expected[address as usize] = Some(nth * 100 + address - start));
            }
            for (address, expected) in (0..).zip(expected) {
                let offset = match mappings.locate(ProcessAddress(address), &files, 0) {
                    Some(Place::InFile(_, offset)) => Some(offset.0),
                    _ => None,
                };
                prop_assert_eq!(offset, expected);
            }
        }
    }
}
