//! Finds a file's symbols by how their names begin.

use crate::table::for_each_symbol;
use foldhash::{HashMap, HashSet};
use memchr::memmem::Finder;
use object::LittleEndian as LE;
use object::elf::{SHN_UNDEF, STT_TLS};
use sojourn_binary::{Elf, SymbolTable};

const MAX_NAME_BYTES: u64 = 64 << 20;
const MAX_FOUND: usize = 8192;
const CHUNK: u64 = 256 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Symbol {
    /// In the file's own address space. For a thread-local one, its offset in the file's block.
    pub address: u64,
    pub size: u64,
    pub is_thread_local: bool,
}

/// The symbols that the file defines. Where it exports none with some prefix, as when a runtime was linked into it
/// statically, those come from its own symbol table or from its debug file's.
pub fn starting_with(elf: &Elf, prefixes: &[&str]) -> HashMap<String, Symbol> {
    let mut found = dynamic(elf, prefixes);
    let is_missing = |prefix: &&str| !found.keys().any(|name| name.starts_with(prefix));
    let missing = Vec::from_iter(prefixes.iter().copied().filter(is_missing));
    if !missing.is_empty() {
        found.extend(unexported(elf, &missing));
    }
    found
}

/// Those of the file's whole symbol table, or else of its debug file's.
pub fn unexported(elf: &Elf, prefixes: &[&str]) -> HashMap<String, Symbol> {
    let of = |elf: &Elf| Some(in_table(elf, elf.layout.symbols?, prefixes));
    of(elf).or_else(|| of(elf.debug_file()?)).unwrap_or_default()
}

/// Only the dynamic symbols, which are few. In a file without any, such as a static program, its other symbols.
pub fn dynamic(elf: &Elf, prefixes: &[&str]) -> HashMap<String, Symbol> {
    let has_some = |table: &SymbolTable| table.names.size > 1;
    let table = elf.layout.dynamic_symbols.filter(has_some).or(elf.layout.symbols);
    table.map(|table| in_table(elf, table, prefixes)).unwrap_or_default()
}

pub fn in_table(elf: &Elf, table: SymbolTable, prefixes: &[&str]) -> HashMap<String, Symbol> {
    let (starts, mut found) = (places_of(elf, table, prefixes), HashMap::default());
    if starts.is_empty() {
        return found;
    }
    let names = elf.pages(table.names);
    for_each_symbol(elf, table.symbols, |symbol| {
        let start = symbol.st_name.get(LE).into();
        if symbol.st_shndx.get(LE) != SHN_UNDEF && found.len() < MAX_FOUND && starts.contains(&start) {
            let [address, size] = [symbol.st_value, symbol.st_size].map(|field| field.get(LE));
            let name = names.string(start).and_then(|name| String::from_utf8(name).ok());
            found.extend(
                name.map(|name| (name, Symbol { address, size, is_thread_local: symbol.st_type() == STT_TLS })),
            );
        }
    });
    found
}

/// A name may be the tail of another, so any place counts.
fn places_of(elf: &Elf, table: SymbolTable, prefixes: &[&str]) -> HashSet<u64> {
    let finders: Vec<_> = prefixes.iter().map(Finder::new).collect();
    let overlap = prefixes.iter().map(|prefix| prefix.len() as u64).max().unwrap_or(0);
    let (size, mut places) = (table.names.size.min(MAX_NAME_BYTES), HashSet::default());
    for start in (0..size).step_by(CHUNK as usize) {
        let length = (size - start).min(CHUNK + overlap) as usize;
        let Some(bytes) = elf.content.read(table.names.offset.saturating_add(start), length) else { break };
        let here = finders.iter().flat_map(|finder| finder.find_iter(&bytes)).map(|at| start + at as u64);
        places.extend(here.take((4 * MAX_FOUND).saturating_sub(places.len())));
    }
    places
}
