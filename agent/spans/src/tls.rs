//! Where each thread has its copy of a thread-local variable, such as `otel_thread_ctx_v1`.

use object::elf::{self, FileHeader64, ProgramHeader64, Rela64, Sym64};
use object::{LittleEndian as LE, Pod, pod};
use sojourn_abi::spans::{SPAN_TLS_FIXED, SPAN_TLS_GLIBC, SPAN_TLS_MUSL};
use sojourn_binary::Elf;
use sojourn_machine::linking::{TLS_TABLE, is_tls_distance, tls_of_program};
use sojourn_process::Memory;
use sojourn_symbols::exported;

const SYMBOL: &str = "otel_thread_ctx_v1";
const MAX_SEGMENTS: u16 = 256;
const MAX_RELOCATION_BYTES: u64 = 64 << 20;
const MAX_NAMES_READ: usize = 4096;
/// No real block is larger, and no real process has more of them.
const MAX_OFFSET: u64 = 1 << 30;
const MAX_MODULE: u64 = 2048;

/// How a file's own code reaches the symbol. A `slot` is the address in the file of what the loader fills in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// In a program, at this distance from the thread pointer.
    Fixed(u64),
    /// Initial-exec: the slot has the distance from the thread pointer.
    Distance { slot: u64 },
    /// TLSDESC: a function, and then that distance, or a pointer to a module and an offset.
    Descriptor { slot: u64 },
    /// Global-dynamic: the module, and then the offset, unless the linker knew that.
    Module { slot: u64, offset: Option<u64> },
}

pub fn is_glibcs_loader(name: &[u8]) -> bool {
    name.starts_with(b"ld-linux") || name.starts_with(b"ld-2.")
}

fn record<T: Pod>(elf: &Elf, table: u64, index: u64) -> Option<T> {
    let bytes = elf.content.read(table.checked_add(index * size_of::<T>() as u64)?, size_of::<T>())?;
    Some(*pod::from_bytes(&bytes).ok()?.0)
}

fn tls_segment(elf: &Elf) -> Option<ProgramHeader64<LE>> {
    let header: FileHeader64<LE> = record(elf, 0, 0)?;
    let segment = |nth: u16| record::<ProgramHeader64<LE>>(elf, header.e_phoff.get(LE), nth.into());
    (0..header.e_phnum.get(LE).min(MAX_SEGMENTS)).map_while(segment).find(|it| it.p_type.get(LE) == elf::PT_TLS)
}

fn in_program(elf: &Elf, offset: u64) -> Option<Access> {
    let block = tls_segment(elf)?;
    let [address, size, alignment] = [block.p_vaddr, block.p_memsz, block.p_align].map(|field| field.get(LE));
    Some(tls_of_program(address, size, alignment)?.wrapping_add(offset))
        .filter(|&it| is_tls_distance(it))
        .map(Access::Fixed)
}

/// Visits the relocations of thread-local variables, each with its symbol's index and its addend, until one gives a result.
fn find_relocation<T>(elf: &Elf, mut visit: impl FnMut(Access, u32, u64) -> Option<T>) -> Option<T> {
    let mut visit_row = |row: &Rela64<LE>| {
        let slot = row.r_offset.get(LE);
        let access = match row.r_type(LE, false) {
            elf::R_X86_64_TPOFF64 | elf::R_AARCH64_TLS_TPREL => Access::Distance { slot },
            elf::R_X86_64_TLSDESC | elf::R_AARCH64_TLSDESC => Access::Descriptor { slot },
            elf::R_X86_64_DTPMOD64 | elf::R_AARCH64_TLS_DTPMOD => Access::Module { slot, offset: None },
            _ => return None,
        };
        visit(access, row.r_sym(LE, false), row.r_addend.get(LE) as u64)
    };
    let tables = [".rela.plt", ".rela.dyn"].into_iter().filter_map(|name| elf.layout.section(name));
    tables.filter(|table| table.size <= MAX_RELOCATION_BYTES).find_map(|table| {
        elf.content.scan(table.range(), size_of::<Rela64<LE>>() as u64, |_, bytes| {
            pod::slice_from_all_bytes(bytes).ok()?.iter().find_map(&mut visit_row)
        })
    })
}

fn in_library(elf: &Elf, offset: u64) -> Option<Access> {
    let table = elf.layout.dynamic_symbols?;
    let (names, mut reads) = (elf.pages(table.names), 0..MAX_NAMES_READ);
    let mut is_ours = |index: u32| {
        let symbol = reads.next().and_then(|_| record::<Sym64<LE>>(elf, table.symbols.offset, index.into()));
        symbol.and_then(|it| names.string(it.st_name.get(LE).into())).is_some_and(|name| name == SYMBOL.as_bytes())
    };
    // A relocation without a symbol is for the file's own block, as when the symbol is protected.
    let mut own_module = None;
    let found = find_relocation(elf, |access, index, addend| match (access, index) {
        (Access::Module { slot, .. }, 0) => {
            own_module = Some(Access::Module { slot, offset: Some(offset) });
            None
        }
        (_, 0) => (addend == offset).then_some(access),
        _ => is_ours(index).then_some(access),
    });
    found.or(own_module)
}

/// All of a file's thread-local variables.
#[derive(Clone, Copy)]
pub struct Block {
    /// It leads to the one at `offset`.
    pub access: Access,
    pub offset: u64,
    pub size: u64,
}

pub fn block_of(elf: &Elf) -> Option<Block> {
    let own = |access, index, addend| match access {
        _ if index != 0 => None,
        Access::Module { slot, .. } => Some((Access::Module { slot, offset: Some(0) }, 0)),
        _ => Some((access, addend)),
    };
    let (access, offset) = if elf.layout.is_program { (in_program(elf, 0)?, 0) } else { find_relocation(elf, own)? };
    Some(Block { access, offset, size: tls_segment(elf)?.p_memsz.get(LE) })
}

/// What the offset of [`Access::resolve`] counts from, on the thread with this TLS base. `bpf/tls.h` does the same.
pub fn base_in_thread(memory: &Memory, form: u32, module: u64, tls: u64) -> Option<u64> {
    let in_table = |pointer: i64, count_below: u64, width: u64| {
        let table = memory.pointer(tls.wrapping_add_signed(pointer), 0)?;
        memory.read::<u64>(table.wrapping_sub(count_below)).filter(|&count| module <= count)?;
        memory.pointer(table, module * width).filter(|&block| block != u64::MAX)
    };
    match form {
        SPAN_TLS_FIXED => Some(tls),
        SPAN_TLS_GLIBC => in_table(TLS_TABLE[0], 16, 16),
        SPAN_TLS_MUSL => in_table(TLS_TABLE[1], 0, 8),
        _ => None,
    }
}

/// `None` if the file doesn't define the symbol.
pub(crate) fn inspect(elf: &Elf) -> Option<Option<Access>> {
    // A static Go program has many symbols, and no C.
    if elf.layout.is_go && elf.layout.dynamic_symbols.is_none() {
        return None;
    }
    let symbol = exported::dynamic(elf, &[SYMBOL]).remove(SYMBOL).filter(|symbol| symbol.is_thread_local)?;
    Some(if elf.layout.is_program { in_program(elf, symbol.address) } else { in_library(elf, symbol.address) })
}

impl Access {
    /// The form, the module and the offset of a recipe. `None` until the loader has filled the slot in.
    pub fn resolve(self, memory: &Memory, bias: u64, is_glibc: bool) -> Option<(u32, u64, u64)> {
        let fixed = |distance: u64| is_tls_distance(distance).then_some((SPAN_TLS_FIXED, 0, distance));
        let dynamic = |[module, offset]: [u64; 2]| {
            let form = if is_glibc { SPAN_TLS_GLIBC } else { SPAN_TLS_MUSL };
            ((1..=MAX_MODULE).contains(&module) && offset < MAX_OFFSET).then_some((form, module, offset))
        };
        match self {
            Self::Fixed(distance) => fixed(distance),
            Self::Distance { slot } => fixed(memory.read(slot.wrapping_add(bias))?),
            Self::Descriptor { slot } => {
                let [_, argument]: [u64; 2] = memory.read(slot.wrapping_add(bias))?;
                fixed(argument).or_else(|| dynamic(memory.read(argument)?))
            }
            Self::Module { slot, offset } => {
                let [module, filled]: [u64; 2] = memory.read(slot.wrapping_add(bias))?;
                dynamic([module, offset.unwrap_or(filled)])
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn a_slot_that_is_not_filled_in_gives_no_place() {
        let (memory, pair) = (Memory::of(std::process::id()), [3u64, 16]);
        let resolve =
            |access: Access, slot: [u64; 2]| access.resolve(&memory, std::hint::black_box(&slot).as_ptr() as u64, true);
        let (descriptor, module) = (Access::Descriptor { slot: 0 }, Access::Module { slot: 0, offset: None });
        for access in [descriptor, module, Access::Distance { slot: 0 }] {
            assert_eq!(resolve(access, [0, 0]), None);
        }
        let distance = (24 * sojourn_machine::linking::TLS_DIRECTION) as u64;
        assert_eq!(resolve(descriptor, [1, distance]), Some((SPAN_TLS_FIXED, 0, distance)));
        assert_eq!(resolve(descriptor, [1, pair.as_ptr() as u64]), Some((SPAN_TLS_GLIBC, 3, 16)));
        assert_eq!(resolve(module, [MAX_MODULE + 1, 0]), None);
    }

    proptest! {
        #[test]
        fn a_block_keeps_its_alignment_and_leaves_less_than_that_unused(address in 0..1u64 << 40, size in 8..5000u64, power in 0..13u32) {
            let distance = tls_of_program(address, size, 1 << power).unwrap();
            let unused = (distance as i64).unsigned_abs() - if sojourn_model::IS_ARM64 { 16 } else { size };
            prop_assert!(address.wrapping_sub(distance).is_multiple_of(1 << power) && unused < 1 << power);
        }
    }
}
