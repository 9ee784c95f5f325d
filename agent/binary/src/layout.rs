//! Finds the parts of an ELF file that unwinding and naming need. Every count and size is bounded before it is used.

use crate::Content;
use object::elf::{self, Dyn64, FileHeader64, ProgramHeader64, SectionHeader64};
use object::read::elf::{FileHeader, NoteIterator};
use object::{LittleEndian as LE, Pod, pod};
use sojourn_model::{FileOffset, text};
use std::ops::Range;
use std::sync::Arc;

const MAX_SEGMENTS: usize = 256;
const MAX_SECTIONS: u64 = 1 << 16;
const MAX_NOTES: usize = 16;
const MAX_NOTE_BYTES: u64 = 16 << 10;
const MAX_BUILD_ID: usize = 64;
const MAX_SECTION_NAMES: u64 = 1 << 20;
const MAX_DYNAMIC_ENTRIES: usize = 1024;
const MAX_LINK_BYTES: u64 = 4096;

/// The sections that we look for. One that begins with `.debug_` is also found as `.zdebug_`.
const NAMES: [&str; 30] = [
    ".text",
    ".rodata",
    ".data",
    ".data.rel.ro",
    ".eh_frame",
    ".plt",
    ".plt.sec",
    ".plt.got",
    ".rela.plt",
    ".rela.dyn",
    ".gopclntab",
    ".go.buildinfo",
    ".go.module",
    ".AsyncioDebug",
    ".note.stapsdt",
    ".stapsdt.base",
    ".gnu_debuglink",
    ".gnu_debugaltlink",
    ".gnu_debugdata",
    ".debug_frame",
    ".debug_info",
    ".debug_abbrev",
    ".debug_addr",
    ".debug_aranges",
    ".debug_line",
    ".debug_line_str",
    ".debug_str",
    ".debug_str_offsets",
    ".debug_ranges",
    ".debug_rnglists",
];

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

#[derive(Clone, Copy, Debug)]
pub(crate) struct Segment {
    pub bytes: Section,
    pub is_code: bool,
    pub is_writable: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Named {
    name: &'static str,
    pub bytes: Section,
    /// A debug file has the headers of the program's sections, without their bytes.
    pub is_present: bool,
    pub is_packed: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct SymbolTable {
    pub symbols: Section,
    pub names: Section,
}

/// The name of a separate file, and what proves a file to be it.
#[derive(Clone, Debug)]
pub(crate) struct Link<Proof> {
    pub name: Vec<u8>,
    pub proof: Proof,
}

#[derive(Debug, Default)]
pub struct Layout {
    pub(crate) segments: Vec<Segment>,
    sections: Vec<Named>,
    pub entry: u64,
    pub build_id: Option<String>,
    pub go_build_id: Option<Arc<str>>,
    pub is_go: bool,
    /// It is no library, so no other program can load it.
    pub is_program: bool,
    pub eh_frame_hdr: Option<Section>,
    pub symbols: Option<SymbolTable>,
    pub dynamic_symbols: Option<SymbolTable>,
    /// With the debug file's CRC.
    pub(crate) debug_link: Option<Link<u32>>,
    /// With the build id of the file into which `dwz` moved what several debug files share.
    pub(crate) supplement_link: Option<Link<String>>,
}

fn read_table<T: Pod>(content: &Content, offset: u64, count: usize) -> Option<Vec<T>> {
    Some(pod::slice_from_all_bytes(&content.read(offset, count * size_of::<T>())?).ok()?.to_vec())
}

fn bytes_of(section: &SectionHeader64<LE>) -> Section {
    Section { offset: section.sh_offset.get(LE), size: section.sh_size.get(LE), address: section.sh_addr.get(LE) }
}

fn read_at_most(content: &Content, section: Section, most: u64) -> Option<Vec<u8>> {
    content.read(section.offset, section.size.min(most) as usize)
}

fn loaders_entries(content: &Content, dynamic: Section) -> Option<Vec<Dyn64<LE>>> {
    read_table(content, dynamic.offset, (dynamic.size as usize / size_of::<Dyn64<LE>>()).min(MAX_DYNAMIC_ENTRIES))
}

fn loaders_value(entries: &[Dyn64<LE>], tag: elf::DynamicTag) -> Option<u64> {
    entries.iter().find(|entry| entry.d_tag.get(LE) == tag).map(|entry| entry.d_val.get(LE))
}

impl Layout {
    /// `None` for anything but 64-bit ELF of this machine. A damaged part is left out, and the rest serves.
    pub(crate) fn parse(content: &Content) -> Option<Self> {
        let bytes = content.read(0, size_of::<FileHeader64<LE>>())?;
        let header = FileHeader64::<LE>::parse(&*bytes).ok()?;
        let ours = if sojourn_model::IS_ARM64 { elf::EM_AARCH64 } else { elf::EM_X86_64 };
        if header.endian().is_err() || header.e_machine.get(LE) != ours {
            return None;
        }
        let mut layout = Self { entry: header.e_entry.get(LE), ..Self::default() };
        let (mut notes, mut dynamic) = (Vec::new(), None);
        let count = usize::from(header.e_phnum.get(LE)).min(MAX_SEGMENTS);
        for segment in read_table::<ProgramHeader64<LE>>(content, header.e_phoff.get(LE), count)? {
            let [offset, size, address] = [segment.p_offset, segment.p_filesz, segment.p_vaddr].map(|at| at.get(LE));
            let (bytes, flags) = (Section { offset, size, address }, segment.p_flags.get(LE));
            match segment.p_type.get(LE) {
                elf::PT_LOAD => layout.segments.push(Segment {
                    bytes,
                    is_code: flags.contains(elf::PF_X),
                    is_writable: flags.contains(elf::PF_W),
                }),
                elf::PT_GNU_EH_FRAME => layout.eh_frame_hdr = Some(bytes),
                elf::PT_DYNAMIC => dynamic = Some(bytes),
                elf::PT_NOTE => notes.push((bytes, segment.p_align.get(LE))),
                _ => {}
            }
        }
        // Two segments may load the same bytes.
        layout.segments.sort_by_key(|segment| !segment.is_code);
        let mut section_notes = Vec::new();
        layout.read_sections(content, header, &mut section_notes);
        // A debug file's segments may point anywhere, so its sections have the first word.
        for (bytes, alignment) in section_notes.into_iter().take(MAX_NOTES).chain(notes.into_iter().take(MAX_NOTES)) {
            layout.read_notes(content, bytes, alignment);
        }
        if layout.sections.is_empty() && layout.dynamic_symbols.is_none() {
            layout.dynamic_symbols = dynamic.and_then(|dynamic| layout.loaders_symbols(content, dynamic));
        }
        let flags = dynamic.and_then(|dynamic| loaders_value(&loaders_entries(content, dynamic)?, elf::DT_FLAGS_1));
        layout.is_program = header.e_type.get(LE) == elf::ET_EXEC || flags.is_some_and(|it| it & elf::DF_1_PIE.0 != 0);
        layout.is_go |= layout.section(".go.buildinfo").or(layout.section(".gopclntab")).is_some();
        layout.debug_link =
            layout.link(content, ".gnu_debuglink", |rest| rest.last_chunk().copied().map(u32::from_le_bytes));
        layout.supplement_link = layout.link(content, ".gnu_debugaltlink", |id| Some(text::hex(id)));
        Some(layout)
    }

    fn read_sections(
        &mut self,
        content: &Content,
        header: &FileHeader64<LE>,
        notes: &mut Vec<(Section, u64)>,
    ) -> Option<()> {
        let table = Some(header.e_shoff.get(LE)).filter(|&offset| offset != 0)?;
        // The first entry holds what doesn't fit into the header.
        let first = *read_table::<SectionHeader64<LE>>(content, table, 1)?.first()?;
        let count = Some(header.e_shnum.get(LE).into()).filter(|&count| count != 0).unwrap_or(first.sh_size.get(LE));
        let sections: Vec<SectionHeader64<LE>> = read_table(content, table, count.min(MAX_SECTIONS) as usize)?;
        let is_present = |section: &SectionHeader64<LE>| section.sh_type.get(LE) != elf::SHT_NOBITS;
        let bytes = |index: u32| sections.get(index as usize).filter(|section| is_present(section)).map(bytes_of);
        [self.symbols, self.dynamic_symbols] = [elf::SHT_SYMTAB, elf::SHT_DYNSYM].map(|kind| {
            let table = sections.iter().find(|section| section.sh_type.get(LE) == kind)?;
            Some(SymbolTable { symbols: bytes_of(table), names: bytes(table.sh_link.get(LE))? })
        });
        let own_notes = sections.iter().filter(|section| section.sh_type.get(LE) == elf::SHT_NOTE);
        notes.extend(own_notes.map(|section| (bytes_of(section), section.sh_addralign.get(LE))));

        let names = match header.e_shstrndx.get(LE) {
            elf::SHN_XINDEX => first.sh_link.get(LE),
            index => index.0.into(),
        };
        let names = read_at_most(content, bytes(names)?, MAX_SECTION_NAMES)?;
        for section in &sections {
            let rest = names.get(section.sh_name.get(LE) as usize..).unwrap_or_default();
            let name = text::until_nul(&rest[..rest.len().min(32)]);
            let old_style = name.strip_prefix(b".zdebug_");
            let is_it = |known: &&str| match old_style {
                Some(rest) => known.strip_prefix(".debug_").map(str::as_bytes) == Some(rest),
                None => known.as_bytes() == name,
            };
            if let Some(name) = NAMES.into_iter().find(is_it).filter(|name| self.header(name).is_none()) {
                let is_packed = old_style.is_some() || section.sh_flags.get(LE).contains(elf::SHF_COMPRESSED);
                self.sections.push(Named {
                    name,
                    bytes: bytes_of(section),
                    is_present: is_present(section),
                    is_packed,
                });
            }
        }
        Some(())
    }

    fn read_notes(&mut self, content: &Content, notes: Section, alignment: u64) -> Option<()> {
        let bytes = read_at_most(content, notes, MAX_NOTE_BYTES)?;
        let mut notes = NoteIterator::<FileHeader64<LE>>::new(LE, alignment, &bytes).ok()?;
        while let Some(note) = notes.next().ok()? {
            self.is_go |= note.name() == elf::ELF_NOTE_GO;
            if note.name() == elf::ELF_NOTE_GO && note.n_type(LE) == elf::NT_GO_BUILD_ID {
                self.go_build_id = Some(text::clean(note.desc(), text::MAX_LABEL)).filter(|id| !id.is_empty());
            }
            let is_id = note.name() == elf::ELF_NOTE_GNU && note.n_type(LE) == elf::NT_GNU_BUILD_ID;
            if is_id && self.build_id.is_none() && (1..=MAX_BUILD_ID).contains(&note.desc().len()) {
                self.build_id = Some(text::hex(note.desc()));
            }
        }
        Some(())
    }

    /// The dynamic symbols of a file with no section headers. Their table ends where the loader's next one begins.
    fn loaders_symbols(&self, content: &Content, dynamic: Section) -> Option<SymbolTable> {
        let entries = loaders_entries(content, dynamic)?;
        let value = |tag| loaders_value(&entries, tag);
        let section = |address, size| Some(Section { offset: self.offset_of(address)?.0, size, address });
        let start = value(elf::DT_SYMTAB)?;
        let others = [elf::DT_STRTAB, elf::DT_HASH, elf::DT_GNU_HASH, elf::DT_VERSYM, elf::DT_VERNEED, elf::DT_RELA];
        let end = others.into_iter().filter_map(value).filter(|&other| other > start).min()?;
        let names = section(value(elf::DT_STRTAB)?, value(elf::DT_STRSZ)?)?;
        Some(SymbolTable { symbols: section(start, end - start)?, names })
    }

    fn link<T>(&self, content: &Content, section: &str, proof: fn(&[u8]) -> Option<T>) -> Option<Link<T>> {
        let bytes = read_at_most(content, self.section(section)?, MAX_LINK_BYTES)?;
        let name = text::until_nul(&bytes);
        Some(Link { name: name.into(), proof: proof(bytes.get(name.len() + 1..)?)? })
    }

    pub(crate) fn header(&self, name: &str) -> Option<&Named> {
        self.sections.iter().find(|section| section.name == name)
    }

    /// A section that has bytes in this file. They may be compressed.
    pub fn section(&self, name: &str) -> Option<Section> {
        self.header(name).filter(|section| section.is_present).map(|section| section.bytes)
    }

    /// Of a file that is our own, and so can be read on any thread.
    pub fn of_file(file: std::fs::File) -> Option<Self> {
        Self::parse(&Content::of_file(file)?)
    }

    /// The build id of the file that holds the DWARF which this one shares with others.
    pub fn supplement_id(&self) -> Option<&str> {
        self.supplement_link.as_ref().map(|link| &*link.proof).filter(|id| (1..=2 * MAX_BUILD_ID).contains(&id.len()))
    }

    pub fn has_dwarf(&self) -> bool {
        self.section(".debug_info").is_some()
    }

    /// The address that the file's own tables use for a byte.
    pub fn address_of(&self, FileOffset(offset): FileOffset) -> Option<u64> {
        self.segments.iter().find_map(|segment| segment.bytes.address_of(offset))
    }

    pub fn offset_of(&self, address: u64) -> Option<FileOffset> {
        self.segments.iter().find_map(|segment| segment.bytes.offset_of(address)).map(FileOffset)
    }

    /// The writable segment that holds `address`.
    pub fn data_at(&self, address: u64) -> Option<Section> {
        let data = self.segments.iter().filter(|segment| segment.is_writable);
        data.map(|segment| segment.bytes).find(|bytes| bytes.offset_of(address).is_some())
    }

    /// An executable segment that has some of these bytes of the file.
    pub fn code_within(&self, offsets: Range<u64>) -> Option<Section> {
        let code = self.segments.iter().filter(|segment| segment.is_code).map(|segment| segment.bytes);
        code.max_by_key(|bytes| bytes.range().end.min(offsets.end).saturating_sub(bytes.offset.max(offsets.start)))
            .filter(|bytes| bytes.offset < offsets.end && offsets.start < bytes.range().end)
    }

    /// The executable segment that holds `address`.
    pub fn code_at(&self, address: u64) -> Option<Section> {
        let code = self.segments.iter().filter(|segment| segment.is_code);
        code.map(|segment| segment.bytes).find(|bytes| bytes.offset_of(address).is_some())
    }
}
