//! A process's executable memory.

use crate::mapped_file::MappedFile;
use crate::moved_code::{Anchor, MovedCode};
use sojourn_binary::{Binary, Files, Place};
use sojourn_model::{FileOffset, ProcessAddress, Region, text};
use std::collections::BTreeMap;
use std::{ops::Range, sync::Arc};

/// A loader moves code in a few steps. A JIT compiler that took over the addresses of an unloaded library maps without end.
const MAX_REPLACEMENTS: u32 = 128;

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
    moved: Option<Arc<MovedCode>>,
}

#[derive(Clone, Default)]
pub(crate) struct Mappings {
    /// Disjoint ranges.
    by_start: BTreeMap<u64, Mapping>,
    /// How many mappings may have been copies of what they replaced.
    replacements: u32,
}

impl Mappings {
    /// There is no record of unmapping, so a new mapping replaces whatever it overlaps. If it may be a copy of the code
    /// that it replaces, or of the files of `anchors`, that is returned.
    pub fn insert(
        &mut self,
        range: Range<ProcessAddress>,
        file: Option<Arc<MappedFile>>,
        mut anchors: Vec<Anchor>,
    ) -> Option<Arc<MovedCode>> {
        let (start, end) = (range.start.0, range.end.0);
        if start >= end {
            return None;
        }
        let overlapped: Vec<u64> =
            self.by_start.range(..end).rev().take_while(|(_, old)| old.end > start).map(|(&at, _)| at).collect();
        for &old_start in &overlapped {
            let Some(old) = self.by_start.remove(&old_start) else { continue };
            if self.replacements < MAX_REPLACEMENTS {
                anchors.extend(old.moved.iter().flat_map(|moved| moved.anchors()));
                anchors.extend(old.file.clone().map(Anchor::Mapping));
            }
            if old_start < start {
                self.by_start.insert(old_start, Mapping { end: start, ..old.clone() });
            }
            if old.end > end {
                self.by_start.insert(end, old);
            }
        }
        let moved = MovedCode::new(start..end, file.as_ref(), anchors);
        self.replacements += u32::from(moved.is_some() && !overlapped.is_empty());
        self.by_start.insert(start, Mapping { end, file, moved: moved.clone() });
        moved
    }

    /// Whether just this part of this file is mapped there.
    pub fn has(&self, region: &Region) -> bool {
        let mapping = self.by_start.get(&region.range.start.0).filter(|mapping| mapping.end == region.range.end.0);
        let known = mapping.and_then(|mapping| Some(&mapping.file.as_ref()?.region));
        known.is_some_and(|it| (&it.range, it.offset, it.inode) == (&region.range, region.offset, region.inode))
    }

    /// Whether the region overlaps a mapping of another file that was taken to be intact.
    pub fn is_contradicted_by(&self, region: &Region) -> bool {
        let before_end = self.by_start.range(..region.range.end.0).rev().map(|(_, mapping)| mapping);
        let mut overlapped = before_end.take_while(|mapping| mapping.end > region.range.start.0);
        overlapped.any(|it| it.moved.is_none() && it.file.as_ref().is_some_and(|it| it.region.inode != region.inode))
    }

    pub fn len(&self) -> usize {
        self.by_start.len()
    }

    pub fn regions(&self) -> impl Iterator<Item = &Region> {
        self.by_start.values().filter_map(|mapping| Some(&mapping.file.as_ref()?.region))
    }

    /// The mappings that may be copies of a file whose path `wants` accepts.
    pub fn copies_of(&self, wants: impl Fn(&[u8]) -> bool) -> impl Iterator<Item = &MovedCode> {
        let copies = self.by_start.values().filter_map(|mapping| mapping.moved.as_deref());
        copies.filter(move |moved| moved.anchors().iter().any(|anchor| wants(anchor.file().path())))
    }

    /// The first `most` files whose path `wants` accepts. Each comes once, with its largest mapping, as a runtime may map
    /// a part of its code a second time.
    pub fn loaded(&self, wants: impl Fn(&[u8]) -> bool, most: usize, files: &Files, pid: u32) -> Vec<Loaded> {
        let length = |file: &MappedFile| file.region.range.end.0.wrapping_sub(file.region.range.start.0);
        let mut chosen: Vec<&MappedFile> = Vec::new();
        for file in self.by_start.values().filter_map(|mapping| mapping.file.as_deref()) {
            match chosen.iter().position(|known| known.region.inode == file.region.inode) {
                Some(at) if length(file) > length(chosen[at]) => chosen[at] = file,
                None if chosen.len() < most && file.region.inode.number != 0 && wants(file.path()) => chosen.push(file),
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
        let mut loaded = Vec::from_iter(chosen.into_iter().filter_map(load));
        for original in self.copies_of(&wants).flat_map(|moved| moved.proven(files, pid)) {
            if loaded.len() < most && loaded.iter().all(|known| known.binary.id != original.binary.id) {
                loaded.push(Loaded { binary: original.binary.clone(), bias: original.bias });
            }
        }
        loaded
    }

    pub fn locate(&self, address: ProcessAddress, files: &Files, pid: u32) -> Option<Place> {
        let (_, mapping) =
            self.by_start.range(..=address.0).next_back().filter(|(_, mapping)| address.0 < mapping.end)?;
        if let Some(place) = mapping.moved.as_ref().and_then(|moved| moved.locate(address.0, files, pid)) {
            return Some(place);
        }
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
                mappings.insert(ProcessAddress(start)..ProcessAddress(end), Some(file.into()), Vec::new());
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
