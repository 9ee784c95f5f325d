//! Names such as `write@plt` for the linker's stubs, which have no symbols.

use crate::demangle::demangle;
use crate::table::{self, Address};
use foldhash::HashMap;
use object::elf::{R_AARCH64_IRELATIVE, R_X86_64_IRELATIVE, Rela64, Sym64};
use object::{LittleEndian as LE, pod};
use sojourn_binary::{Elf, Section};
use sojourn_machine::{Code, linking};
use sojourn_model::IS_ARM64;
use std::sync::Arc;

const MAX_RELOCATION_BYTES: u64 = 64 << 20;
/// Each of these costs a pass over the symbols.
const MAX_CHOSEN_AT_LOAD: usize = 32;

/// The place in the global offset table through which the stub at `address` jumps.
fn slot(elf: &Elf, address: u64) -> Option<u64> {
    let holding = |name| elf.layout.section(name).filter(|it| it.offset_of(address).is_some()).map(|it| (name, it));
    let (name, stubs) = [".plt", ".plt.sec", ".plt.got"].into_iter().find_map(holding)?;
    let read = |at, length| elf.content.read(stubs.offset_of(at)?, length);
    linking::slot_of_stub(&Code::new(stubs.address..stubs.address.checked_add(stubs.size)?, 3, read), name, address)
}

/// One for each address.
pub(crate) fn names(elf: &Elf, addresses: &[Address]) -> Vec<Option<Arc<str>>> {
    let slots: Vec<_> = addresses.iter().map(|wanted| slot(elf, wanted.address)).collect();
    let mut targets: HashMap<u64, Option<Rela64<LE>>> = slots.iter().flatten().map(|&slot| (slot, None)).collect();
    for table in [".rela.plt", ".rela.dyn"].into_iter().filter_map(|name| elf.layout.section(name)) {
        let table = Section { size: table.size.min(MAX_RELOCATION_BYTES), ..table };
        if targets.values().any(Option::is_none) {
            elf.content.scan(table.range(), size_of::<Rela64<LE>>() as u64, |_, bytes| {
                for row in pod::slice_from_all_bytes::<Rela64<LE>>(bytes).unwrap_or_default() {
                    targets.entry(row.r_offset.get(LE)).and_modify(|target| *target = Some(*row));
                }
                None::<()>
            });
        }
    }
    let mut passes = 0..MAX_CHOSEN_AT_LOAD;
    let mut name = |row: Rela64<LE>| {
        // A function that is chosen when the file is loaded has its symbol on the code that chooses.
        if row.r_type(LE, false) == if IS_ARM64 { R_AARCH64_IRELATIVE } else { R_X86_64_IRELATIVE } {
            let address = passes.next().map(|_| row.r_addend.get(LE) as u64)?;
            return Some(table::symbols(elf, &[Address { address, function: Some(address) }]).pop()??.name);
        }
        let table = elf.layout.dynamic_symbols?;
        let name = elf.pages(table.symbols).u32(u64::from(row.r_sym(LE, false)) * size_of::<Sym64<LE>>() as u64)?;
        Some(demangle(&elf.pages(table.names).string(name.into())?))
    };
    let names: HashMap<u64, Arc<str>> =
        targets.into_iter().filter_map(|(slot, row)| Some((slot, format!("{}@plt", name(row?)?).into()))).collect();
    slots.into_iter().map(|slot| names.get(&slot?).cloned()).collect()
}
