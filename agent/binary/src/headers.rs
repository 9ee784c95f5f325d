//! Reads the headers of a 64-bit or a 32-bit ELF file, and gives both in one form.

use crate::Content;
use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::{Dyn, FileHeader, ProgramHeader, SectionHeader};
use object::{LittleEndian as LE, Pod, pod};
use sojourn_model::IS_ARM64;
use std::ops::Range;

const MAX_SEGMENTS: usize = 256;
const MAX_SECTIONS: u64 = 1 << 16;
const MAX_DYNAMIC_ENTRIES: u64 = 1024;

/// A run of bytes that the file holds, and where it is loaded.
#[derive(Clone, Copy, Debug)]
pub struct Section {
    pub offset: u64,
    pub size: u64,
    /// In the file's own address space, as its symbols and unwind tables use.
    pub address: u64,
}

impl Section {
    /// In the file.
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset.saturating_add(self.size)
    }

    pub fn offset_of(&self, address: u64) -> Option<u64> {
        self.offset.checked_add(address.checked_sub(self.address).filter(|&into| into < self.size)?)
    }

    pub fn address_of(&self, offset: u64) -> Option<u64> {
        self.address.checked_add(offset.checked_sub(self.offset).filter(|&into| into < self.size)?)
    }
}

pub(crate) struct SegmentHeader {
    pub kind: elf::ProgramType,
    pub flags: elf::ProgramFlags,
    pub bytes: Section,
    pub alignment: u64,
}

pub(crate) struct SectionEntry {
    pub name: u32,
    pub kind: elf::SectionType,
    pub link: u32,
    pub is_compressed: bool,
    pub bytes: Section,
    pub alignment: u64,
}

pub(crate) struct Headers {
    pub is_32_bit: bool,
    /// It must be loaded at its own addresses.
    pub is_fixed: bool,
    pub entry: u64,
    pub segments: Vec<SegmentHeader>,
    /// Empty if their table is missing or damaged.
    pub sections: Vec<SectionEntry>,
    /// Which section holds the names of all.
    pub names: u32,
    dynamic: Vec<(elf::DynamicTag, u64)>,
}

fn read_table<T: Pod>(content: &Content, offset: u64, count: usize) -> Option<Vec<T>> {
    Some(pod::slice_from_all_bytes(&content.read(offset, count * size_of::<T>())?).ok()?.to_vec())
}

fn read_sections<H: FileHeader<Endian = LE>>(content: &Content, header: &H) -> Option<Vec<SectionEntry>> {
    let table = Some(header.e_shoff(LE).into()).filter(|&offset| offset != 0)?;
    // The first entry holds what doesn't fit into the header.
    let first = *read_table::<H::SectionHeader>(content, table, 1)?.first()?;
    let count = Some(header.e_shnum(LE).into()).filter(|&count| count != 0).unwrap_or(first.sh_size(LE).into());
    let entry = |it: &H::SectionHeader| SectionEntry {
        name: it.sh_name(LE),
        kind: it.sh_type(LE),
        link: it.sh_link(LE),
        is_compressed: it.sh_flags(LE).contains(elf::SHF_COMPRESSED),
        bytes: Section { offset: it.sh_offset(LE).into(), size: it.sh_size(LE).into(), address: it.sh_addr(LE).into() },
        alignment: it.sh_addralign(LE).into(),
    };
    Some(read_table(content, table, count.min(MAX_SECTIONS) as usize)?.iter().map(entry).collect())
}

impl Headers {
    /// `None` for anything but ELF that this machine runs: its own, and on x86-64 also i386.
    pub fn read(content: &Content) -> Option<Self> {
        let own = Self::read_as::<FileHeader64<LE>>(content, if IS_ARM64 { elf::EM_AARCH64 } else { elf::EM_X86_64 });
        own.or_else(|| (!IS_ARM64).then(|| Self::read_as::<FileHeader32<LE>>(content, elf::EM_386))?)
    }

    fn read_as<H: FileHeader<Endian = LE>>(content: &Content, machine: elf::Machine) -> Option<Self> {
        let bytes = content.read(0, size_of::<H>())?;
        let header = H::parse(&*bytes).ok().filter(|it| it.endian().is_ok() && it.e_machine(LE) == machine)?;
        let segment = |it: &H::ProgramHeader| {
            let [offset, size, address] = [it.p_offset(LE), it.p_filesz(LE), it.p_vaddr(LE)].map(Into::into);
            let bytes = Section { offset, size, address };
            SegmentHeader { kind: it.p_type(LE), flags: it.p_flags(LE), bytes, alignment: it.p_align(LE).into() }
        };
        let count = usize::from(header.e_phnum(LE)).min(MAX_SEGMENTS);
        let segments = Vec::from_iter(read_table(content, header.e_phoff(LE).into(), count)?.iter().map(segment));
        let dynamic = segments.iter().rfind(|it| it.kind == elf::PT_DYNAMIC).and_then(|it| {
            let count = (it.bytes.size / size_of::<H::Dyn>() as u64).min(MAX_DYNAMIC_ENTRIES);
            read_table::<H::Dyn>(content, it.bytes.offset, count as usize)
        });
        let sections = read_sections(content, header).unwrap_or_default();
        Some(Self {
            is_32_bit: !header.is_class_64(),
            is_fixed: header.e_type(LE) == elf::ET_EXEC,
            entry: header.e_entry(LE).into(),
            names: match header.e_shstrndx(LE) {
                elf::SHN_XINDEX => sections.first().map_or(0, |first| first.link),
                index => index.0.into(),
            },
            dynamic: dynamic.into_iter().flatten().map(|it| (it.d_tag(LE), it.d_val(LE).into())).collect(),
            segments,
            sections,
        })
    }

    /// What the dynamic section tells the loader.
    pub fn dynamic(&self, tag: elf::DynamicTag) -> Option<u64> {
        self.dynamic.iter().find(|entry| entry.0 == tag).map(|entry| entry.1)
    }
}
