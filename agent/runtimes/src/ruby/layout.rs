//! Which release a file is, and where that keeps things.

use sojourn_binary::Elf;
use sojourn_spans::tls;
use sojourn_symbols::exported;
use std::ops::Range;

pub const MARKER: &str = "ruby_api_version";
const OBJECT: &str = "rb_cObject";
const VM: &str = "ruby_current_vm_ptr";
const OLDEST: (u32, u32) = (3, 1);
const MAX_NAME_BYTES: u64 = 4 << 20;

/// Addresses are the file's own.
pub struct Layout {
    pub release: (u32, u32),
    pub tls: tls::Block,
    pub is_glibc: bool,
    /// All of the interpreter's machine code, and its initialized variables.
    pub code: Range<u64>,
    pub data: Range<u64>,
    /// The variable that holds the class `Object`, and up to 3.2 the one that holds the VM.
    pub object_class: u64,
    pub vm: Option<u64>,
}

impl Layout {
    /// A release that is newer than any known is taken to be like the newest. Each frame that is read checks that.
    pub fn of(elf: &Elf) -> Result<Self, String> {
        let symbols = exported::starting_with(elf, &[MARKER, OBJECT, VM]);
        let address = |name: &str| Some(symbols.get(name)?.address);
        let numbers = address(MARKER).and_then(|at| elf.all_pages().u64(elf.layout.offset_of(at)?.0));
        let release @ (major, minor) =
            numbers.map(|it| (it as u32, (it >> 32) as u32)).ok_or("an unusual build of Ruby")?;
        if release < OLDEST {
            return Err(format!("Ruby {major}.{minor}"));
        }
        let range = |name| elf.layout.section(name).and_then(|it| Some(it.address..it.address.checked_add(it.size)?));
        let names = elf.layout.dynamic_symbols.map(|table| table.names);
        let names = names.and_then(|it| elf.content.read(it.offset, it.size.min(MAX_NAME_BYTES) as usize));
        let is_glibc = names.is_some_and(|names| memchr::memmem::find(&names, b"GLIBC_2").is_some());
        let read = || {
            let (tls, code, data) = (tls::block_of(elf)?, range(".text")?, range(".data")?);
            Some(Self { release, tls, is_glibc, code, data, object_class: address(OBJECT)?, vm: address(VM) })
        };
        read().ok_or_else(|| format!("an unusual build of Ruby {major}.{minor}"))
    }

    pub fn frame_size(&self) -> u32 {
        if self.release < (3, 3) { 64 } else { 56 }
    }

    /// The index of `insns_info` among the words of an instruction sequence's body.
    pub fn line_table(&self) -> usize {
        if self.release < (3, 2) { 15 } else { 14 }
    }
}
