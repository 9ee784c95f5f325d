//! Reads `/proc/PID/maps`: the executable mappings, and the files that each could be a copy of.

use crate::mapped_file::MappedFile;
use crate::moved_code::Anchor;
use rustix::fs::{major, minor, stat};
use sojourn_binary::VDSO;
use sojourn_model::{FileOffset, Inode, ProcessAddress, Region};
use std::io::{BufRead, BufReader, Read};
use std::{fs, ops::Range, os::unix::ffi::OsStringExt, sync::Arc};

pub(crate) const MAX_MAPPINGS: usize = 1 << 16;
const MAX_MAPS_BYTES: u64 = 64 << 20;

fn lines(task: u32) -> impl Iterator<Item = Vec<u8>> {
    let file = fs::File::open(format!("/proc/{task}/maps")).into_iter();
    file.flat_map(|file| BufReader::new(file.take(MAX_MAPS_BYTES)).split(b'\n').map_while(Result::ok))
}

/// The region, and its permissions such as `r-xp`.
fn parse(line: &[u8]) -> Option<(Region, [u8; 4])> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut field = || str::from_utf8(fields.next()?).ok();
    let hex = |text: &str| u64::from_str_radix(text, 16).ok();
    let (start, end) = field()?.split_once('-')?;
    let permissions = field()?.as_bytes().try_into().ok()?;
    let offset = FileOffset(hex(field()?)?);
    let (major, minor) = field()?.split_once(':')?;
    let inode = Inode { device: (hex(major)? as u32, hex(minor)? as u32), number: field()?.parse().ok()? };
    let path = fields.next().unwrap_or_default().trim_ascii_start().to_vec();
    Some((Region { range: ProcessAddress(hex(start)?)..ProcessAddress(hex(end)?), offset, inode, path }, permissions))
}

fn context_at(region: &Region) -> Option<u64> {
    let names = ["/memfd:OTEL_CTX", "[anon:OTEL_CTX]", "[anon_shmem:OTEL_CTX]"];
    names.iter().any(|it| region.path.starts_with(it.as_bytes())).then_some(region.range.start.0)
}

/// The address of the OpenTelemetry process context of a thread's process. It reads all mappings, and can hang.
pub fn find_context(tid: u32) -> Option<u64> {
    lines(tid).find_map(|line| context_at(&parse(&line)?.0))
}

/// Whether no path leads to its bytes, as with anonymous memory, a memfd, or a file that was deleted.
pub(crate) fn is_nameless(region: &Region) -> bool {
    (region.inode.number == 0 && region.path != VDSO.as_bytes()) || region.path.ends_with(b" (deleted)")
}

/// The executable ones among those regions.
pub(crate) fn nameless_code(pid: u32) -> Vec<Region> {
    Maps::parse(lines(pid)).code.into_iter().map(|(region, _)| region).filter(is_nameless).collect()
}

#[derive(Default)]
pub(crate) struct Maps {
    pub code: Vec<(Region, Vec<Anchor>)>,
    /// The address of its OpenTelemetry process context.
    pub context: Option<u64>,
}

impl Maps {
    /// `program_code` is where the kernel loaded the program's code.
    pub fn read(task: u32, program_code: Range<u64>) -> Self {
        let mut maps = Self::parse(lines(task));
        maps.anchor_program(task, program_code);
        maps
    }

    pub fn parse(lines: impl Iterator<Item = Vec<u8>>) -> Self {
        // The last mapping of a file's data, with whether it is writable, and how much code came before it.
        let (mut maps, mut before, mut done) = (Self::default(), None, 0);
        for (region, permissions) in lines.filter_map(|line| parse(&line)) {
            maps.context = maps.context.or_else(|| context_at(&region));
            match permissions {
                [_, _, b'x', _] if maps.code.len() < MAX_MAPPINGS => maps.code.push((region, Vec::new())),
                [b'r', writable, b'-', _] if region.inode.number != 0 => {
                    anchor_between(before.take(), &mut maps.code[done..], Some(&region));
                    (before, done) = (Some((region, writable == b'w')), maps.code.len());
                }
                _ => {}
            }
        }
        anchor_between(before, &mut maps.code[done..], None);
        maps
    }

    /// A loader may have moved all of the program's segments, so that no mapping names its file.
    fn anchor_program(&mut self, task: u32, code: Range<u64>) -> Option<()> {
        let link = format!("/proc/{task}/exe");
        let path = fs::read_link(&link).ok()?.into_os_string().into_vec();
        let is_copy = |it: &Region| it.range.start.0 < code.end && code.start < it.range.end.0 && it.path != path;
        let copies = Vec::from_iter(self.code.iter_mut().filter(|(region, _)| is_copy(region)));
        let facts = (!copies.is_empty()).then(|| stat(&link).ok())??;
        let inode = Inode { device: (major(facts.st_dev), minor(facts.st_dev)), number: facts.st_ino };
        let range = ProcessAddress(code.start)..ProcessAddress(code.end);
        let program = Anchor::Program(MappedFile::new(Region { range, offset: FileOffset(0), inode, path }).into());
        copies.into_iter().for_each(|(_, anchors)| anchors.insert(0, program.clone()));
        Some(())
    }
}

/// A loaded ELF file begins with its first byte and ends with writable data. Where the mappings on either side of some
/// code show a file that lacks its end or its beginning, that code may be the missing part.
fn anchor_between(before: Option<(Region, bool)>, code: &mut [(Region, Vec<Anchor>)], after: Option<&Region>) {
    let neighbours = [before.as_ref().map(|it| it.0.inode), after.map(|it| it.inode)];
    let is_foreign = |it: &Region| !neighbours.contains(&Some(it.inode)) && it.path != VDSO.as_bytes();
    if !code.iter().any(|(region, _)| is_foreign(region)) {
        return;
    }
    let before = before.filter(|(_, is_writable)| !is_writable).map(|it| it.0);
    let cut_files = before.into_iter().chain(after.filter(|it| it.offset.0 != 0).cloned());
    let found = Vec::from_iter(cut_files.map(|region| Anchor::Mapping(Arc::new(MappedFile::new(region)))));
    code.iter_mut().filter(|(region, _)| is_foreign(region)).for_each(|(_, anchors)| anchors.clone_from(&found));
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn only_code_in_a_gap_of_a_loaded_file_has_anchors() {
        let lines = [
            "1000-2000 r--p 0000 08:01 1 /intact",
            "2000-3000 r-xp 1000 08:01 1 /intact",
            "3000-4000 rw-p 2000 08:01 1 /intact",
            "4000-5000 rwxp 0000 00:00 0",
            "5000-6000 r--p 0000 08:01 2 /cut",
            "6000-7000 r-xp 0000 00:00 0",
            "7000-8000 rw-p 2000 08:01 2 /cut",
            "8000-9000 r-xs 0000 00:01 9 /memfd:text (deleted)",
            "9000-a000 rw-p 1000 08:01 3 /headless",
        ];
        let maps = Maps::parse(lines.into_iter().map(Vec::from));
        let starts = |anchors: &[Anchor]| Vec::from_iter(anchors.iter().map(|it| it.file().region.range.start.0));
        let found = Vec::from_iter(maps.code.iter().map(|(_, anchors)| starts(anchors)));
        assert_eq!(found, [vec![], vec![], vec![0x5000, 0x7000], vec![0x9000]]);
    }

    #[test]
    fn the_process_context_has_one_of_three_names() {
        let names = ["/memfd:OTEL_CTX (deleted)", "[anon:OTEL_CTX]", "[anon_shmem:OTEL_CTX]", "/a /memfd:OTEL_CTX", ""];
        let found =
            names.map(|name| context_at(&parse(format!("7f10-7f20 rw-p 00000000 00:01 9      {name}").as_bytes())?.0));
        assert_eq!(found, [Some(0x7f10), Some(0x7f10), Some(0x7f10), None, None]);
    }

    proptest! {
        #[test]
        fn a_maps_line_reads_back_whatever_its_path(start: u64, end: u64, offset: u64, number: u64, device: (u32, u32), name: Vec<u8>) {
            let path = [b"/", &name[..]].concat();
            let head = format!("{start:x}-{end:x} r-xp {offset:08x} {:02x}:{:02x} {number}      ", device.0, device.1);
            let range = ProcessAddress(start)..ProcessAddress(end);
            let expected = Region { range, offset: FileOffset(offset), inode: Inode { device, number }, path: path.clone() };
            prop_assert_eq!(parse(&[head.as_bytes(), &path].concat()), Some((expected, *b"r-xp")));
            prop_assert!(Maps::parse([head.replace("r-xp", "rw-p").into_bytes()].into_iter()).code.is_empty());
        }
    }
}
