//! Unpacks compressed sections, once each, into nameless files. The kernel can then evict what isn't being read.

use crate::{Content, Section, claim::Claim};
use object::{LittleEndian as LE, elf, pod};
use rustix::fs::{Mode, OFlags, fstatvfs, open};
use std::io::{self, BufRead, Read, Write};
use std::sync::atomic::AtomicU64;
use std::{fs::File, path::PathBuf, sync::Arc};

/// For all binaries together.
const MAX_ON_DISK: u64 = 512 << 20;
/// The same, where no folder can be written.
const MAX_IN_MEMORY: u64 = 16 << 20;
/// What a decoder may take for its history. `xz -9` asks for 64 MiB, and touches only as much as it unpacks.
const MAX_WINDOW: u64 = 72 << 20;
const MAX_MINI_DEBUG_INFO: u64 = 32 << 20;

/// Where unpacked bytes go.
#[derive(Clone, Default)]
pub(crate) struct Scratch {
    /// The first that can be written serves.
    pub folders: Arc<[PathBuf]>,
    on_disk: Arc<AtomicU64>,
    in_memory: Arc<AtomicU64>,
}

impl Scratch {
    pub fn new(folders: Vec<PathBuf>) -> Self {
        Self { folders: folders.into(), ..Self::default() }
    }

    /// A file that leaves a tenth of its filesystem free, or at least 1 GiB.
    fn file(&self, bytes: u64) -> Option<File> {
        self.folders.iter().find_map(|folder| {
            let file = open(folder, OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR).ok()?;
            let disk = fstatvfs(&file).ok()?;
            let [free, size] = [disk.f_bavail, disk.f_blocks].map(|blocks| blocks.saturating_mul(disk.f_frsize));
            (free.checked_sub(bytes)? > (size / 10).min(1 << 30)).then(|| file.into())
        })
    }

    /// Keeps what `fill` writes, which it is told the most of.
    fn keep(&self, most: u64, fill: impl FnOnce(&mut dyn Write, u64) -> Option<()>) -> Option<Content> {
        let (mut content, mut claim);
        if let Some(mut file) = self.file(most) {
            claim = Claim::take(&self.on_disk, most, MAX_ON_DISK)?;
            fill(&mut file, most)?;
            content = Content::of_file(file)?;
        } else {
            let (mut bytes, most) = (Vec::new(), most.min(MAX_IN_MEMORY / 2));
            claim = Claim::take(&self.in_memory, most, MAX_IN_MEMORY)?;
            fill(&mut bytes, most)?;
            bytes.shrink_to_fit();
            content = Content::of_bytes(bytes);
        }
        claim.shrink_to(content.size());
        content.claim = Some(claim);
        Some(content)
    }

    pub fn store(&self, bytes: &[u8]) -> Option<Content> {
        let length = bytes.len() as u64;
        self.keep(length, |out, room| (length <= room).then(|| out.write_all(bytes).ok())?)
    }

    /// A section with ELF's compression header, or with the older one of the `.zdebug` sections.
    pub fn section(&self, content: &Content, section: Section, is_32_bit: bool, most: u64) -> Option<Content> {
        let head = content.read(section.offset, if is_32_bit { 12 } else { 24 })?;
        let (method, size, skip) = match head.strip_prefix(b"ZLIB") {
            Some(rest) => (elf::ELFCOMPRESS_ZLIB, u64::from_be_bytes(*rest.first_chunk()?), 12),
            None if is_32_bit => {
                let (header, _) = pod::from_bytes::<elf::CompressionHeader32<LE>>(&head).ok()?;
                (header.ch_type.get(LE), header.ch_size.get(LE).into(), head.len() as u64)
            }
            None => {
                let (header, _) = pod::from_bytes::<elf::CompressionHeader64<LE>>(&head).ok()?;
                (header.ch_type.get(LE), header.ch_size.get(LE), head.len() as u64)
            }
        };
        let mut packed = content.stream(section.offset + skip..section.range().end);
        let fill = |out: &mut dyn Write, room: u64| {
            let mut left = (size <= room).then_some(size)?;
            if method == elf::ELFCOMPRESS_ZLIB {
                left -= io::copy(&mut flate2::bufread::ZlibDecoder::new(&mut packed).take(left), out).ok()?;
            }
            // Linkers that compress in parallel write several frames.
            while method == elf::ELFCOMPRESS_ZSTD && left > 0 && !packed.fill_buf().ok()?.is_empty() {
                let frame = ruzstd::decoding::StreamingDecoder::new_with_max_window_size(&mut packed, MAX_WINDOW);
                left -= io::copy(&mut frame.ok()?.take(left), out).ok().filter(|&copied| copied > 0)?;
            }
            (left == 0).then_some(())
        };
        (size <= most).then(|| self.keep(size, fill))?
    }

    /// The xz file in `.gnu_debugdata`.
    pub fn mini_debug_info(&self, content: &Content, section: Section) -> Option<Content> {
        let file =
            lzma_rust2::XzReader::new_mem_limit(content.stream(section.range()), false, (MAX_WINDOW >> 10) as u32);
        self.keep(MAX_MINI_DEBUG_INFO, |out, room| (io::copy(&mut file.take(room), out).ok()? < room).then_some(()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::atomic::Ordering::Relaxed;

    fn packed(bytes: &[u8], claimed: u64) -> (Content, Section) {
        let head = [&b"ZLIB"[..], &claimed.to_be_bytes()].concat();
        let mut encoder = flate2::write::ZlibEncoder::new(head, flate2::Compression::fast());
        encoder.write_all(bytes).unwrap();
        let content = Content::of_bytes(encoder.finish().unwrap());
        let section = Section { offset: 0, size: content.size(), address: 0 };
        (content, section)
    }

    #[test]
    fn a_section_is_unpacked_with_or_without_a_folder_and_its_room_returns() {
        let folder = tempfile::tempdir().unwrap();
        let (content, section) = packed(&[7; 100_000], 100_000);
        for scratch in [Scratch::new(vec![folder.path().into()]), Scratch::new(vec!["/no/such/folder".into()])] {
            let used = || scratch.on_disk.load(Relaxed) + scratch.in_memory.load(Relaxed);
            let unpacked = scratch.section(&content, section, false, u64::MAX).unwrap();
            assert_eq!((unpacked.read(99_998, 2), used()), (Some(vec![7, 7]), 100_000));
            drop(unpacked);
            assert_eq!(used(), 0);
        }
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }

    #[test]
    fn a_size_that_is_false_or_past_the_budget_is_refused() {
        for claimed in [100_001, MAX_ON_DISK + 1, u64::MAX] {
            let (content, section) = packed(&[7; 100_000], claimed);
            assert!(Scratch::new(vec![std::env::temp_dir()]).section(&content, section, false, u64::MAX).is_none());
        }
    }
}
