//! Names such as `write@plt` for the linker's stubs, which have no symbols.

use crate::demangle::demangle;
use crate::table::{self, Address};
use foldhash::HashMap;
use object::elf::{R_386_IRELATIVE, R_AARCH64_IRELATIVE, R_X86_64_IRELATIVE, Rel32, Rela64};
use object::{LittleEndian as LE, pod};
use sojourn_binary::{Elf, Section};
use sojourn_machine::linking;
use sojourn_model::IS_ARM64;
use std::sync::Arc;

const MAX_RELOCATION_BYTES: u64 = 64 << 20;
/// Each of these costs a pass over the symbols.
const MAX_CHOSEN_AT_LOAD: usize = 32;

/// The place in the global offset table through which the stub at `address` jumps.
fn slot(elf: &Elf, address: u64) -> Option<u64> {
    let holding = |name| elf.layout.section(name).filter(|it| it.offset_of(address).is_some()).map(|it| (name, it));
    let (name, stubs) = [".plt", ".plt.sec", ".plt.got"].into_iter().find_map(holding)?;
    linking::slot_of_stub(&elf.code(stubs, 3)?, name, elf.layout.plt_got, address)
}

/// What the loader puts into a slot.
#[derive(Clone, Copy)]
enum Target {
    /// By its index among the dynamic symbols.
    Symbol(u32),
    /// What the function at this address chooses. On i386 the address lies in the slot itself.
    ChosenBy(Option<u64>),
}

/// Visits each slot that the loader fills.
fn for_each_relocation(elf: &Elf, table: Section, mut visit: impl FnMut(u64, Target)) {
    let table = Section { size: table.size.min(MAX_RELOCATION_BYTES), ..table };
    let width = if elf.layout.is_32_bit { size_of::<Rel32<LE>>() } else { size_of::<Rela64<LE>>() };
    elf.content.scan(table.range(), width as u64, |_, bytes| {
        if elf.layout.is_32_bit {
            for row in pod::slice_from_all_bytes::<Rel32<LE>>(bytes).unwrap_or_default() {
                let is_chosen = row.r_type(LE) == R_386_IRELATIVE;
                let target = if is_chosen { Target::ChosenBy(None) } else { Target::Symbol(row.r_sym(LE)) };
                visit(row.r_offset.get(LE).into(), target);
            }
        } else {
            for row in pod::slice_from_all_bytes::<Rela64<LE>>(bytes).unwrap_or_default() {
                let is_chosen =
                    row.r_type(LE, false) == if IS_ARM64 { R_AARCH64_IRELATIVE } else { R_X86_64_IRELATIVE };
                let chooser = Target::ChosenBy(Some(row.r_addend.get(LE) as u64));
                visit(row.r_offset.get(LE), if is_chosen { chooser } else { Target::Symbol(row.r_sym(LE, false)) });
            }
        }
        None::<()>
    });
}

/// One for each address.
pub(crate) fn names(elf: &Elf, addresses: &[Address]) -> Vec<Option<Arc<str>>> {
    let slots: Vec<_> = addresses.iter().map(|wanted| slot(elf, wanted.address)).collect();
    let mut targets: HashMap<u64, Option<Target>> = slots.iter().flatten().map(|&slot| (slot, None)).collect();
    let tables = if elf.layout.is_32_bit { [".rel.plt", ".rel.dyn"] } else { [".rela.plt", ".rela.dyn"] };
    for table in tables.into_iter().filter_map(|name| elf.layout.section(name)) {
        if targets.values().any(Option::is_none) {
            for_each_relocation(elf, table, |slot, target| {
                targets.entry(slot).and_modify(|known| *known = Some(target));
            });
        }
    }
    let mut passes = 0..MAX_CHOSEN_AT_LOAD;
    let mut name = |slot: u64, target: Target| match target {
        // A function that is chosen when the file is loaded has its symbol on the code that chooses.
        Target::ChosenBy(address) => {
            let in_slot = || elf.all_pages().u32(elf.layout.offset_of(slot)?.0).map(u64::from);
            let address = passes.next().and_then(|_| address.or_else(in_slot))?;
            Some(table::symbols(elf, &[Address { address, function: Some(address) }]).pop()??.name)
        }
        Target::Symbol(index) => {
            let table = elf.layout.dynamic_symbols?;
            let name = elf.pages(table.symbols).u32(u64::from(index) * table::symbol_bytes(elf))?;
            Some(demangle(&elf.pages(table.names).string(name.into())?))
        }
    };
    let names: HashMap<u64, Arc<str>> = targets
        .into_iter()
        .filter_map(|(slot, target)| Some((slot, format!("{}@plt", name(slot, target?)?).into())))
        .collect();
    slots.into_iter().map(|slot| names.get(&slot?).cloned()).collect()
}
