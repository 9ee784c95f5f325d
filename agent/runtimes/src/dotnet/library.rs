//! The constant data of `libcoreclr.so`, or of a single-file program that holds the runtime, as the loader would leave it.

use object::elf::{R_AARCH64_RELATIVE, R_X86_64_RELATIVE, Rela64, Sym64};
use object::{LittleEndian as LE, pod};
use sojourn_binary::{Elf, Pages, Section};
use sojourn_model::IS_ARM64;

const MAX_SECTION_BYTES: u64 = 4 << 20;
const VERSION_MARK: &[u8] = b"@(#)Version ";

/// All addresses are the file's own.
pub struct Library<'a> {
    pub elf: &'a Elf,
    pages: Pages,
    /// Each pointer's address and value, in order. A file with packed relocations has the values in place instead.
    relocations: Vec<(u64, u64)>,
}

impl<'a> Library<'a> {
    pub fn new(elf: &'a Elf) -> Self {
        let (mut relocations, relative) = (Vec::new(), if IS_ARM64 { R_AARCH64_RELATIVE } else { R_X86_64_RELATIVE });
        if let Some(table) = Self::section(elf, ".rela.dyn") {
            elf.content.scan(table.range(), size_of::<Rela64<LE>>() as u64, |_, bytes| {
                let rows = pod::slice_from_all_bytes::<Rela64<LE>>(bytes).unwrap_or_default().iter();
                let rows = rows.filter(|row| row.r_type(LE, false) == relative);
                relocations.extend(rows.map(|row| (row.r_offset.get(LE), row.r_addend.get(LE) as u64)));
                None::<()>
            });
        }
        relocations.sort_unstable();
        Self { elf, pages: elf.all_pages(), relocations }
    }

    pub fn section(elf: &Elf, name: &str) -> Option<Section> {
        elf.layout.section(name).map(|section| Section { size: section.size.min(MAX_SECTION_BYTES), ..section })
    }

    pub fn word(&self, address: u64) -> Option<u64> {
        match self.relocations.binary_search_by_key(&address, |relocation| relocation.0) {
            Ok(at) => Some(self.relocations[at].1),
            Err(_) => self.pages.u64(self.elf.layout.offset_of(address)?.0),
        }
    }

    pub fn bytes(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        self.elf.content.read(self.elf.layout.offset_of(address)?.0, length)
    }

    /// A C string that is an identifier, or several with dots between them.
    pub fn identifier(&self, address: u64) -> Option<String> {
        let bytes = self.pages.bytes(self.elf.layout.section(".rodata")?.offset_of(address)?);
        let name = String::from_utf8(bytes.take(129).take_while(|&byte| byte != 0).collect()).ok()?;
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.".contains(&byte));
        (is_plain && (1..=128).contains(&name.len())).then_some(name)
    }

    /// The slot through which the linker's stub calls this function of another library.
    pub fn import(&self, name: &str) -> Option<u64> {
        let (table, rows) = (self.elf.layout.dynamic_symbols?, Self::section(self.elf, ".rela.plt")?);
        let (symbols, names) = (self.elf.pages(table.symbols), self.elf.pages(table.names));
        let is_it = |row: &&Rela64<LE>| {
            let start = symbols.u32(u64::from(row.r_sym(LE, false)) * size_of::<Sym64<LE>>() as u64);
            start.is_some_and(|start| names.bytes(start.into()).take(name.len() + 1).eq(name.bytes().chain([0])))
        };
        self.elf.content.scan(rows.range(), size_of::<Rela64<LE>>() as u64, |_, bytes| {
            Some(pod::slice_from_all_bytes(bytes).ok()?.iter().find(is_it)?.r_offset.get(LE))
        })
    }

    /// The major release, unless the build has no version stamp. A developer's build calls itself 42.
    pub fn release(&self) -> Option<u32> {
        let in_section = |name| {
            let section = Self::section(self.elf, name)?;
            let bytes = self.elf.content.read(section.offset, section.size as usize)?;
            let rest = &bytes[memchr::memmem::find(&bytes, VERSION_MARK)? + VERSION_MARK.len()..];
            str::from_utf8(rest.split(|&byte| byte == b'.').next()?).ok()?.parse().ok()
        };
        [".data", ".rodata"].into_iter().find_map(in_section).filter(|&release| release != 42)
    }
}
