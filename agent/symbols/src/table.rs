//! Names from `.symtab` and `.dynsym`, which are streamed. A file that keeps showing new addresses gets an index.

use crate::{demangle::demangle, room::Room};
use foldhash::{HashMap, HashSet};
use object::elf::{SHN_UNDEF, STB_GLOBAL, STB_LOCAL, STT_FUNC, STT_GNU_IFUNC, STT_NOTYPE, Sym32, Sym64};
use object::{LittleEndian as LE, U64, pod};
use sojourn_binary::{Elf, Pages, Section, SortedTable, SymbolTable};
use sojourn_model::IS_ARM64;
use std::{cmp::Reverse, sync::Arc, sync::atomic::Ordering::Relaxed};

const MAX_SYMBOLS: u64 = 8 << 20;
const MAX_ALIASES: usize = 8;
/// How many matches of a symbol and an address one scan may weigh. Real symbols barely overlap.
const MAX_MATCHES: usize = 16 << 20;

/// Tables of so many symbols get an index at their second scan. Smaller ones are as quick to scan, and larger ones would
/// take too much memory to sort.
const INDEXED_SYMBOLS: std::ops::Range<u64> = 2048..256 << 10;

/// In the file's own address space.
#[derive(Clone, Copy)]
pub(crate) struct Address {
    pub address: u64,
    pub function: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Alias {
    table: usize,
    name: u32,
    /// Global before weak before local.
    rank: u8,
}

#[derive(Clone, Default)]
struct Match {
    /// The innermost symbol so far: its start, and its size if it has one.
    best: Option<(u64, bool, Reverse<u64>)>,
    aliases: Vec<Alias>,
}

impl Match {
    fn offer(&mut self, start: u64, size: u64, alias: Alias) {
        let fit = Some((start, size > 0, Reverse(size)));
        if fit > self.best {
            self.best = fit;
            self.aliases.clear();
        }
        if fit == self.best && self.aliases.len() < MAX_ALIASES {
            self.aliases.push(alias);
        }
    }
}

pub(crate) struct Symbol {
    pub name: Arc<str>,
    /// Its start, if it has no size and only the code can tell whether it reaches the address.
    pub unsized_from: Option<u64>,
}

/// Visits each symbol of code, with its start and its size.
fn for_each_function(elf: &Elf, tables: &[SymbolTable], mut visit: impl FnMut(u64, u64, Alias)) {
    for (nth, table) in tables.iter().enumerate() {
        for_each_symbol(elf, table.symbols, |symbol| {
            let (name, is_code) =
                (symbol.st_name.get(LE), matches!(symbol.st_type(), STT_FUNC | STT_GNU_IFUNC | STT_NOTYPE));
            if is_code && symbol.st_shndx.get(LE) != SHN_UNDEF && name != 0 {
                let rank = u8::from(symbol.st_bind() != STB_GLOBAL) + u8::from(symbol.st_bind() == STB_LOCAL);
                visit(symbol.st_value.get(LE), symbol.st_size.get(LE), Alias { table: nth, name, rank });
            }
        });
    }
}

/// A row has a symbol's start, its size, its alias, and the furthest end of all symbols up to it.
fn index<'a>(elf: &'a Elf, tables: &[SymbolTable]) -> Option<&'a SortedTable<[u64; 4]>> {
    let count = tables.iter().map(|table| table.symbols.size / symbol_bytes(elf)).sum();
    let build = || {
        let (mut rows, mut reach) = (Vec::with_capacity(count as usize), 0);
        for_each_function(elf, tables, |start, size, Alias { table, name, rank }| {
            rows.push([start, size, u64::from(name) << 32 | (table as u64) << 8 | u64::from(rank), 0]);
        });
        rows.sort_unstable_by_key(|row| row[0]);
        for [start, size, _, furthest] in &mut rows {
            reach = start.saturating_add(*size).max(reach);
            *furthest = reach;
        }
        elf.sorted_table(rows)
    };
    let is_worth_it = INDEXED_SYMBOLS.contains(&count) && elf.symbol_scans.fetch_add(1, Relaxed) >= 1;
    is_worth_it.then(|| elf.symbol_index.get_or_init(build).as_ref())?
}

/// The same for at least those that cover one of `addresses`, begin its function, or are the nearest below it.
fn for_each_candidate(
    elf: &Elf,
    tables: &[SymbolTable],
    addresses: &[Address],
    mut visit: impl FnMut(u64, u64, Alias),
) {
    let Some(index) = index(elf, tables) else { return for_each_function(elf, tables, visit) };
    let (rows, mut seen, mut room) = (index.rows(), HashSet::default(), MAX_MATCHES);
    for address in addresses.iter().flat_map(|wanted| [Some(wanted.address), wanted.function]).flatten() {
        let mut nearest = None;
        let matters =
            |(_, [start, .., reach]): &(usize, [u64; 4])| *nearest.get_or_insert(*start) == *start || *reach > address;
        for (nth, [start, size, alias, _]) in rows.back_from(address).take_while(matters).take(room) {
            room -= 1;
            if seen.insert(nth) {
                visit(
                    start,
                    size,
                    Alias { table: usize::from((alias >> 8) as u8), name: (alias >> 32) as u32, rank: alias as u8 },
                );
            }
        }
    }
}

/// One for each of the sorted `addresses`.
pub(crate) fn symbols(elf: &Elf, addresses: &[Address]) -> Vec<Option<Symbol>> {
    let tables: Vec<_> = [elf.layout.dynamic_symbols, elf.layout.symbols].into_iter().flatten().collect();
    let (mut matches, mut room) = (vec![Match::default(); addresses.len()], MAX_MATCHES);
    // The last symbol that begins after one address, and no later than the next.
    let mut nearest = matches.clone();
    for_each_candidate(elf, &tables, addresses, |start, size, alias| {
        let first = addresses.partition_point(|wanted| wanted.address < start);
        nearest.get_mut(first).into_iter().for_each(|found| found.offer(start, size, alias));
        let covers = |(wanted, _): &(&Address, _)| match size {
            0 => wanted.function == Some(start),
            _ => wanted.address - start < size,
        };
        for (_, found) in addresses[first..].iter().zip(&mut matches[first..]).take_while(covers).take(room) {
            found.offer(start, size, alias);
            room -= 1;
        }
    });

    let strings: Vec<Pages> = tables.iter().map(|table| elf.pages(table.names)).collect();
    let (mut chosen, mut last, text_room) = (HashMap::default(), Match::default(), Room::default());
    let symbol = |((wanted, found), near): ((&Address, Match), Match)| {
        if near.best.is_some() {
            last = near;
        }
        let (aliases, unsized_from) = match (last.best, found.best, wanted.function) {
            (Some((start, false, _)), None, None) => (last.aliases.clone(), Some(start)),
            _ => (found.aliases, None),
        };
        Some(Symbol {
            name: chosen.entry(aliases).or_insert_with_key(|all| text_room.admit(choose(&strings, all)?)).clone()?,
            unsized_from,
        })
    };
    addresses.iter().zip(matches).zip(nearest).map(symbol).collect()
}

pub(crate) fn symbol_bytes(elf: &Elf) -> u64 {
    (if elf.layout.is_32_bit { size_of::<Sym32<LE>>() } else { size_of::<Sym64<LE>>() }) as u64
}

fn widen(&Sym32 { st_name, st_value, st_size, st_info, st_other, st_shndx }: &Sym32<LE>) -> Sym64<LE> {
    let [st_value, st_size] = [st_value, st_size].map(|field| U64::new(LE, field.get(LE).into()));
    Sym64 { st_name, st_info, st_other, st_shndx, st_value, st_size }
}

/// Those of a 32-bit file come in the 64-bit form too.
pub(crate) fn for_each_symbol(elf: &Elf, table: Section, mut visit: impl FnMut(&Sym64<LE>)) {
    let width = symbol_bytes(elf);
    elf.content.scan(Section { size: table.size.min(MAX_SYMBOLS * width), ..table }.range(), width, |_, bytes| {
        match elf.layout.is_32_bit {
            true => pod::slice_from_all_bytes(bytes).unwrap_or_default().iter().for_each(|it| visit(&widen(it))),
            false => pod::slice_from_all_bytes(bytes).unwrap_or_default().iter().for_each(&mut visit),
        }
        None::<()>
    });
}

/// Of several names for one function, the one that its callers would write: `write`, not `__libc_write`.
fn choose(strings: &[Pages], aliases: &[Alias]) -> Option<Arc<str>> {
    let read = |alias: &Alias| {
        // On arm64, `$x` and `$d` only mark where code and data begin.
        let name =
            strings[alias.table].string(alias.name.into()).filter(|name| !IS_ARM64 || !name.starts_with(b"$"))?;
        Some((name.iter().take_while(|&&byte| byte == b'_').count(), alias.rank, name.len(), name))
    };
    aliases.iter().filter_map(read).min().map(|(.., name)| demangle(&name))
}

#[cfg(test)]
mod tests {
    use super::*;
    use sojourn_binary::{Files, SLOW};

    #[test]
    fn the_index_gives_the_names_that_a_scan_does() {
        let files = Files::new(vec![std::env::temp_dir()]);
        let (_, program) = files.open_own(std::env::current_exe().unwrap()).wait().flatten().unwrap();
        let names = |elf: &Elf| {
            let code = elf.layout.section(".text").unwrap();
            let addresses = (code.address..code.address + code.size).step_by(997);
            let wanted: Vec<_> = addresses.map(|address| Address { address, function: None }).collect();
            let found = symbols(elf, &wanted).into_iter().map(|symbol| symbol.map(|it| (it.name, it.unsized_from)));
            (Vec::from_iter(found), elf.symbol_index.get().is_some_and(Option::is_some))
        };
        let [(scanned, false), (indexed, true)] = [(); 2].map(|()| program.read(SLOW, names).unwrap()) else {
            panic!()
        };
        assert!(scanned.iter().flatten().count() > 500 && scanned == indexed);
    }
}
