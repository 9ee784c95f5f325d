//! Names for the runtime's functions that managed code calls. The runtime is shipped stripped, and the JIT inlines the
//! managed callers, so a sleep and a lock would otherwise look like the same wait.

use super::library::Library;
use foldhash::HashMap;
use sojourn_model::{Frame, FrameKind, SharedFrame};

/// Of each kind of table.
const MAX_ENTRIES: usize = 2048;
/// In the flags of an `ECFunc`.
const END_OF_ARRAY: u64 = 1;
const HAS_SIGNATURE: u64 = 2;

/// By their address in the file. The runtime finds them by name, in two tables.
pub fn read(library: &Library<'_>) -> HashMap<u64, SharedFrame> {
    let Some(data) = Library::section(library.elf, ".data.rel.ro") else { return HashMap::default() };
    let words: Vec<u64> =
        (0..data.size / 8).map_while(|nth| library.word(data.address.checked_add(8 * nth)?)).collect();
    let mut names: HashMap<u64, Option<String>> = HashMap::default();
    for (address, name) in qcalls(library, &words).into_iter().chain(fcalls(library, &words, data.address)) {
        // The linker has merged functions with the same code.
        names.entry(address).and_modify(|name| *name = None).or_insert(Some(name));
    }
    let frame = |name| Frame { file: Some("libcoreclr.so".into()), ..Frame::named(name, FrameKind::DotNet) }.into();
    names.into_iter().filter_map(|(address, name)| Some((address, frame(name?)))).collect()
}

fn is_in(library: &Library<'_>, section: &str, address: u64) -> bool {
    library.elf.layout.section(section).is_some_and(|section| section.offset_of(address).is_some())
}

/// One table has rows of a name and a function.
fn qcalls(library: &Library<'_>, words: &[u64]) -> Vec<(u64, String)> {
    let is_row = |row: &[u64; 2]| is_in(library, ".rodata", row[0]) && is_in(library, ".text", row[1]);
    let is_known =
        |row: &[u64; 2]| is_row(row) && library.identifier(row[0]).is_some_and(|it| it == "GCInterface_Collect");
    let Some(known) = words.array_windows().position(is_known) else { return Vec::new() };
    let before = words[..known].as_rchunks().1.iter().rev().take_while(|row| is_row(row));
    let rows = before.chain(words[known..].as_chunks().0.iter().take_while(|row| is_row(row))).take(MAX_ENTRIES);
    rows.filter_map(|&[name, function]| Some((function, library.identifier(name)?))).collect()
}

/// The other has rows of a class, its namespace, and a list. That has rows of flags, a function and its method's name.
fn fcalls(library: &Library<'_>, words: &[u64], start: u64) -> Vec<(u64, String)> {
    let of_class = |&[class, namespace, list]: &[u64; 3]| {
        let mut rest = words.get(list.checked_sub(start)? as usize / 8..)?;
        let namespace = library.identifier(namespace).filter(|it| it.starts_with("System"))?;
        let class = library.identifier(class)?;
        Some(std::iter::from_fn(move || {
            let &[flags, function, name] = rest.first_chunk().filter(|row| row[0] & END_OF_ARRAY == 0)?;
            rest = rest.get(if flags & HAS_SIGNATURE == 0 { 3 } else { 4 }..)?;
            let is_row = flags & 0xff00 == 0 && (function == 0 || is_in(library, ".text", function));
            Some((function, format!("{namespace}.{class}.{}", library.identifier(name).filter(|_| is_row)?)))
        }))
    };
    words.array_windows().filter_map(of_class).flatten().take(MAX_ENTRIES).collect()
}
