//! An open ELF file, as a job on the pool sees it.

mod split;

pub use split::SplitFiles;

use crate::go::{GoFunctions, Module};
use crate::{Content, Layout, Pages, Section, SortedTable, unpack::Scratch};
use parking_lot::Mutex;
use sojourn_machine::{Code, Read};
use std::sync::{Arc, OnceLock, atomic::AtomicU32};

/// Filled by the first job that needs it. So a job that misses its deadline still serves the next one.
type Lazy<T> = OnceLock<Option<T>>;
type Unpacked = Arc<Lazy<Arc<Content>>>;

pub struct Elf {
    pub content: Arc<Content>,
    pub layout: Layout,
    /// For `sojourn-symbols`: how often the symbol tables were scanned, and the index that replaces further scans.
    pub symbol_scans: AtomicU32,
    pub symbol_index: Lazy<SortedTable<[u64; 4]>>,
    pub(crate) scratch: Scratch,
    /// By their offset in the file.
    unpacked: Mutex<Vec<(u64, Unpacked)>>,
    mini_debug_info: Lazy<Box<Elf>>,
    debug_file: Lazy<Box<Elf>>,
    go: Lazy<Module>,
    pub(crate) supplement: OnceLock<Box<Elf>>,
    pub(crate) split_files: OnceLock<Box<SplitFiles>>,
}

impl Elf {
    pub(crate) fn new(content: impl Into<Arc<Content>>, scratch: &Scratch) -> Option<Self> {
        let content = content.into();
        let (unpacked, mini_debug_info, go, supplement, symbol_scans, symbol_index) = Default::default();
        let (layout, scratch) = (Layout::parse(&content)?, scratch.clone());
        Some(Self {
            content,
            layout,
            symbol_scans,
            symbol_index,
            scratch,
            unpacked,
            mini_debug_info,
            debug_file: OnceLock::new(),
            go,
            supplement,
            split_files: OnceLock::new(),
        })
    }

    pub fn pages(&self, section: Section) -> Pages {
        Pages::new(self.content.clone(), section.range())
    }

    /// The machine code of a segment or a section. At most about `max_kib` of it are read.
    pub fn code(&self, part: Section, max_kib: usize) -> Option<Code<impl Read>> {
        let read = move |at, length| self.content.read(part.offset_of(at)?, length);
        let code = Code::new(part.address..part.address.checked_add(part.size)?, max_kib, read);
        Some(if self.layout.is_32_bit { code.of_i386() } else { code })
    }

    pub fn all_pages(&self) -> Pages {
        Pages::new(self.content.clone(), 0..u64::MAX)
    }

    /// A section's bytes, unpacked if need be, and empty if there is no such section. `None` if it can't be unpacked
    /// into `most` bytes.
    pub fn section(&self, name: &str, most: u64) -> Option<Pages> {
        let Some(section) = self.layout.header(name).filter(|section| section.is_present) else {
            return Some(Pages::empty());
        };
        if !section.is_packed {
            return Some(self.pages(section.bytes));
        }
        let mut known = self.unpacked.lock();
        let at = known.iter().position(|(offset, _)| *offset == section.bytes.offset).unwrap_or_else(|| {
            known.push((section.bytes.offset, Arc::default()));
            known.len() - 1
        });
        let slot = known[at].1.clone();
        drop(known);
        let unpack = || self.scratch.section(&self.content, section.bytes, self.layout.is_32_bit, most).map(Arc::new);
        let unpacked = slot.get_or_init(unpack);
        Some(Pages::new(unpacked.clone()?, 0..u64::MAX))
    }

    /// Rows with one address keep their order. `None` if there is no room for the table.
    pub fn sorted_table<T: bytemuck::Pod>(&self, rows: Vec<T>) -> Option<SortedTable<T>> {
        SortedTable::new(&self.scratch, rows)
    }

    /// The file of further symbols that Fedora and its relatives embed.
    pub fn mini_debug_info(&self) -> Option<&Self> {
        let unpack = || {
            let content = self.scratch.mini_debug_info(&self.content, self.layout.section(".gnu_debugdata")?)?;
            Self::new(content, &self.scratch).map(Box::new)
        };
        self.mini_debug_info.get_or_init(unpack).as_deref()
    }

    pub(crate) fn link_debug_file(&self, debug: &Self) {
        let share = || Self::new(debug.content.clone(), &self.scratch).map(Box::new);
        self.debug_file.get_or_init(|| self.layout.symbols.is_none().then(share).flatten());
    }

    /// If it has no symbol table: its separate debug file, once that is found.
    pub fn debug_file(&self) -> Option<&Self> {
        self.debug_file.get()?.as_deref()
    }

    pub fn go_functions(&self) -> Option<GoFunctions<'_>> {
        let module = self.go.get_or_init(|| self.layout.is_go.then(|| Module::find(&self.content, &self.layout))?);
        Some(GoFunctions::new(module.as_ref()?, self.all_pages()))
    }

    /// The file that holds the DWARF which this one shares with others.
    pub fn supplement(&self) -> Option<&Self> {
        self.supplement.get().map(|supplement| &**supplement)
    }

    /// Where its split DWARF may be.
    pub fn split_files(&self) -> Option<&SplitFiles> {
        self.split_files.get().map(|files| &**files)
    }

    /// Whether nobody has written to the file since it was opened.
    pub fn is_unchanged(&self) -> bool {
        self.content.is_unchanged()
    }
}
