//! Finds the parts of an ELF file that unwinding and naming need. Every count and size is bounded before it is used.

use crate::Content;
use crate::headers::{Headers, Section, SectionEntry, SegmentHeader};
use object::elf::{self, FileHeader64};
use object::{LittleEndian as LE, read::elf::NoteIterator};
use sojourn_model::{FileOffset, text};
use std::ops::Range;
use std::sync::Arc;

const MAX_NOTES: usize = 16;
const MAX_NOTE_BYTES: u64 = 16 << 10;
const MAX_BUILD_ID: usize = 64;
const MAX_SECTION_NAMES: u64 = 1 << 20;
const MAX_LINK_BYTES: u64 = 4096;

/// The sections that we look for. One that begins with `.debug_` is also found as `.zdebug_`.
const NAMES: &[&str] = &[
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
    ".rel.plt",
    ".rel.dyn",
    ".gopclntab",
    ".go.buildinfo",
    ".go.module",
    ".AsyncioDebug",
    ".PyRuntime",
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
    ".debug_info.dwo",
    ".debug_abbrev.dwo",
    ".debug_str.dwo",
    ".debug_str_offsets.dwo",
    ".debug_rnglists.dwo",
    ".debug_cu_index",
];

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
    /// It is for i386. Only stacks and names are read from such a file.
    pub is_32_bit: bool,
    pub entry: u64,
    /// The address of the global offset table, which the linker's stubs count from on i386.
    pub plt_got: Option<u64>,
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

fn read_at_most(content: &Content, section: Section, most: u64) -> Option<Vec<u8>> {
    content.read(section.offset, section.size.min(most) as usize)
}

impl Layout {
    /// `None` for anything but ELF that this machine runs. A damaged part is left out, and the rest serves.
    pub(crate) fn parse(content: &Content) -> Option<Self> {
        let headers = Headers::read(content)?;
        let mut layout = Self { entry: headers.entry, is_32_bit: headers.is_32_bit, ..Self::default() };
        for &SegmentHeader { kind, flags, bytes, .. } in &headers.segments {
            match kind {
                elf::PT_LOAD => layout.segments.push(Segment {
                    bytes,
                    is_code: flags.contains(elf::PF_X),
                    is_writable: flags.contains(elf::PF_W),
                }),
                elf::PT_GNU_EH_FRAME => layout.eh_frame_hdr = Some(bytes),
                _ => {}
            }
        }
        // Two segments may load the same bytes.
        layout.segments.sort_by_key(|segment| !segment.is_code);
        layout.read_sections(content, &headers);
        // A debug file's segments may point anywhere, so its sections have the first word.
        let in_sections =
            headers.sections.iter().filter(|it| it.kind == elf::SHT_NOTE).map(|it| (it.bytes, it.alignment));
        let in_segments =
            headers.segments.iter().filter(|it| it.kind == elf::PT_NOTE).map(|it| (it.bytes, it.alignment));
        for (bytes, alignment) in in_sections.take(MAX_NOTES).chain(in_segments.take(MAX_NOTES)) {
            layout.read_notes(content, bytes, alignment);
        }
        if layout.sections.is_empty() && layout.dynamic_symbols.is_none() {
            layout.dynamic_symbols = layout.loaders_symbols(&headers);
        }
        layout.plt_got = headers.dynamic(elf::DT_PLTGOT);
        layout.is_program =
            headers.is_fixed || headers.dynamic(elf::DT_FLAGS_1).is_some_and(|it| it & elf::DF_1_PIE.0 != 0);
        layout.is_go |= layout.section(".go.buildinfo").or(layout.section(".gopclntab")).is_some();
        layout.debug_link =
            layout.link(content, ".gnu_debuglink", |rest| rest.last_chunk().copied().map(u32::from_le_bytes));
        layout.supplement_link = layout.link(content, ".gnu_debugaltlink", |id| Some(text::hex(id)));
        Some(layout)
    }

    fn read_sections(&mut self, content: &Content, headers: &Headers) -> Option<()> {
        let is_present = |section: &SectionEntry| section.kind != elf::SHT_NOBITS;
        let bytes = |index: u32| headers.sections.get(index as usize).filter(|it| is_present(it)).map(|it| it.bytes);
        [self.symbols, self.dynamic_symbols] = [elf::SHT_SYMTAB, elf::SHT_DYNSYM].map(|kind| {
            let table = headers.sections.iter().find(|section| section.kind == kind)?;
            Some(SymbolTable { symbols: table.bytes, names: bytes(table.link)? })
        });
        let names = read_at_most(content, bytes(headers.names)?, MAX_SECTION_NAMES)?;
        for section in &headers.sections {
            let rest = names.get(section.name as usize..).unwrap_or_default();
            let name = text::until_nul(&rest[..rest.len().min(32)]);
            let old_style = name.strip_prefix(b".zdebug_");
            let is_it = |known: &&str| match old_style {
                Some(rest) => known.strip_prefix(".debug_").map(str::as_bytes) == Some(rest),
                None => known.as_bytes() == name,
            };
            let Some(name) = NAMES.iter().copied().find(is_it) else { continue };
            // GCC gives each type unit a section of this name, and puts the compilation unit in the last.
            self.sections.retain(|known| name != ".debug_info.dwo" || known.name != name);
            if self.header(name).is_none() {
                let is_packed = old_style.is_some() || section.is_compressed;
                self.sections.push(Named { name, bytes: section.bytes, is_present: is_present(section), is_packed });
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
    fn loaders_symbols(&self, headers: &Headers) -> Option<SymbolTable> {
        let value = |tag| headers.dynamic(tag);
        let section = |address, size| Some(Section { offset: self.offset_of(address)?.0, size, address });
        let start = value(elf::DT_SYMTAB)?;
        let others = [
            elf::DT_STRTAB,
            elf::DT_HASH,
            elf::DT_GNU_HASH,
            elf::DT_VERSYM,
            elf::DT_VERNEED,
            elf::DT_RELA,
            elf::DT_REL,
        ];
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

    /// The size of a pointer.
    pub fn word_bytes(&self) -> u8 {
        if self.is_32_bit { 4 } else { 8 }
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

    /// The writable segments.
    pub fn data(&self) -> impl Iterator<Item = Section> {
        self.segments.iter().filter(|segment| segment.is_writable).map(|segment| segment.bytes)
    }

    /// The one that holds `address`.
    pub fn data_at(&self, address: u64) -> Option<Section> {
        self.data().find(|bytes| bytes.offset_of(address).is_some())
    }

    /// All that are loaded.
    pub fn segments(&self) -> impl Iterator<Item = Section> {
        self.segments.iter().map(|segment| segment.bytes)
    }

    /// The executable segments, in the order of the file's headers.
    pub fn code(&self) -> impl Iterator<Item = Section> {
        self.segments.iter().filter(|segment| segment.is_code).map(|segment| segment.bytes)
    }

    /// An executable segment that has some of these bytes of the file.
    pub fn code_within(&self, offsets: Range<u64>) -> Option<Section> {
        self.code()
            .max_by_key(|bytes| bytes.range().end.min(offsets.end).saturating_sub(bytes.offset.max(offsets.start)))
            .filter(|bytes| bytes.offset < offsets.end && offsets.start < bytes.range().end)
    }

    /// The executable segment that holds `address`.
    pub fn code_at(&self, address: u64) -> Option<Section> {
        self.code().find(|bytes| bytes.offset_of(address).is_some())
    }
}
