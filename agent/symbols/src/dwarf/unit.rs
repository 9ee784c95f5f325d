//! Indexes a compilation unit's functions and lines. An address then takes a read of its own function's entries only.

use super::text::{self, Names, Place};
use super::{File, Reader};
use crate::Line;
use foldhash::{HashMap, fast::RandomState};
use gimli::{AttributeValue, DebuggingInformationEntry, UnitOffset, UnitRef};
use indexmap::IndexSet;
use sojourn_binary::{Elf, SortedTable};
use std::{collections::BTreeMap, ops::Range};

const MAX_INLINED: usize = 64;
/// The reads that one row of lines may take, and the files that all rows together may add.
const ROW_FUEL: u64 = 50_000;
const MAX_FILES: usize = 100_000;

/// Of one unit. An address past them goes without its line, or its inlined calls.
const MAX_ROWS: usize = 1 << 20;
/// For the indexes of one file's units.
const MAX_INDEX_BYTES: usize = 1 << 20;
/// How many ranges may lie between an address and one that holds it.
const MAX_OVERLAP: usize = 16;

/// A file's number in its unit, and a line.
type Source = (u64, u32);

/// A function, or a call that was inlined into the scope before it.
#[derive(Clone, Copy)]
struct Scope {
    entry: Place,
    depth: isize,
    called_at: Option<Source>,
}

/// Those of the sorted `addresses` that lie in a range. A linker leaves the functions that it dropped at address 0.
fn within(addresses: &[u64], range: Range<u64>) -> Range<usize> {
    let [first, end] = [range.start, range.end].map(|bound| addresses.partition_point(|&address| address < bound));
    if range.start == 0 { 0..0 } else { first..end.max(first) }
}

fn call_site(entry: &DebuggingInformationEntry<Reader>) -> Option<Source> {
    let AttributeValue::FileIndex(file) = entry.attr_value(gimli::DW_AT_call_file)? else { return None };
    let line = entry.attr_value(gimli::DW_AT_call_line).and_then(|line| line.udata_value()?.try_into().ok());
    Some((file, line.unwrap_or(0)))
}

fn has_code(abbreviation: &gimli::Abbreviation) -> bool {
    abbreviation.attributes().iter().any(|it| matches!(it.name(), gimli::DW_AT_low_pc | gimli::DW_AT_ranges))
}

/// Each address's scopes, outermost first. The search begins at the entry `from`.
fn scopes(
    unit: UnitRef<'_, Reader>,
    offset: usize,
    from: Option<UnitOffset>,
    addresses: &[u64],
) -> gimli::Result<Vec<Vec<Scope>>> {
    let (mut found, mut unplaced) = (vec![Vec::<Scope>::new(); addresses.len()], addresses.len());
    // The function around the current entry, if it holds any of the addresses.
    let mut function: Option<Scope> = None;
    let (mut entries, mut entry) = (unit.entries_raw(from)?, DebuggingInformationEntry::null());
    while !entries.is_empty() && (unplaced > 0 || function.is_some()) {
        let (depth, at) = (entries.next_depth(), entries.next_offset());
        function = function.filter(|function| function.depth < depth);
        let Some(abbreviation) = entries.read_abbreviation()? else { continue };
        let is_function = abbreviation.tag() == gimli::DW_TAG_subprogram;
        let is_inlined = abbreviation.tag() == gimli::DW_TAG_inlined_subroutine && function.is_some();
        if !((is_function || is_inlined) && has_code(abbreviation)) {
            entries.skip_attributes(abbreviation.attributes())?;
            continue;
        }
        entries.read_attributes(abbreviation.attributes(), &mut entry.attrs)?;
        let scope = Scope { entry: Place::own(offset, at), depth, called_at: call_site(&entry) };
        let Ok(mut ranges) = unit.die_ranges(&entry) else { continue };
        while let Ok(Some(range)) = ranges.next() {
            for chain in &mut found[within(addresses, range.begin..range.end)] {
                if is_function && chain.is_empty() {
                    unplaced -= 1;
                    function = function.or(Some(scope));
                    chain.push(scope);
                } else if is_inlined && chain.len() < MAX_INLINED && chain.last().is_some_and(|last| last.depth < depth)
                {
                    // Where the linker folded equal functions into one, only the first's calls count.
                    let is_ours = function.is_some_and(|function| chain[0].entry >= function.entry);
                    chain.extend(is_ours.then_some(scope));
                }
            }
        }
    }
    Ok(found)
}

/// Code from `start`, and what it is: a function's entry in its unit, or a line.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Row {
    start: u64,
    length: u32,
    /// An entry's offset, or a line's lower 16 bits beneath an index into [`IndexedUnit::line_blocks`].
    target: u32,
}

impl Row {
    /// A linker leaves the functions that it dropped at address 0.
    fn new(code: Range<u64>, target: usize) -> Option<Self> {
        let length = code.end.checked_sub(code.start).filter(|&length| length > 0 && code.start != 0)?;
        Some(Self { start: code.start, length: length.try_into().ok()?, target: target.try_into().ok()? })
    }
}

fn function_rows(unit: UnitRef<'_, Reader>) -> gimli::Result<Vec<Row>> {
    let (mut entries, mut entry, mut rows) = (unit.entries_raw(None)?, DebuggingInformationEntry::null(), Vec::new());
    while !entries.is_empty() && rows.len() < MAX_ROWS {
        let UnitOffset(at) = entries.next_offset();
        let Some(abbreviation) = entries.read_abbreviation()? else { continue };
        if abbreviation.tag() != gimli::DW_TAG_subprogram || !has_code(abbreviation) {
            entries.skip_attributes(abbreviation.attributes())?;
            continue;
        }
        entries.read_attributes(abbreviation.attributes(), &mut entry.attrs)?;
        let Ok(mut ranges) = unit.die_ranges(&entry) else { continue };
        while let Ok(Some(gimli::Range { begin, end })) = ranges.next()
            && rows.len() < MAX_ROWS
        {
            rows.extend(Row::new(begin..end, at));
        }
    }
    Ok(rows)
}

/// With the blocks that they refer to.
fn line_rows(file: &File, unit: UnitRef<'_, Reader>) -> (Vec<Row>, Box<[Source]>) {
    let (mut found, mut blocks) = (Vec::new(), IndexSet::<Source, RandomState>::default());
    let Some(mut rows) = unit.line_program.clone().map(|program| program.rows()) else { return Default::default() };
    let (mut last, mut is_dropped) = (None::<(u64, Source)>, false);
    while found.len() < MAX_ROWS && blocks.len() <= u16::MAX.into() && rows.header().file_names().len() < MAX_FILES {
        let row = file.allowance.with_fuel(ROW_FUEL, || rows.next_row().map(|row| row.map(|(_, row)| *row)));
        let Ok(Some(row)) = row else { break };
        let source = (row.file_index(), row.line().and_then(|line| line.get().try_into().ok()).unwrap_or(0));
        match last {
            None => is_dropped = row.address() == 0,
            Some((_, same)) if same == source && !row.end_sequence() => continue,
            Some((start, (file, line))) if !is_dropped => {
                let block = blocks.insert_full((file, line & !0xffff)).0;
                found.extend(Row::new(start..row.address(), block << 16 | usize::from(line as u16)));
            }
            Some(_) => {}
        }
        last = (!row.end_sequence()).then_some((row.address(), source));
    }
    (found, blocks.into_iter().collect())
}

pub(super) struct IndexedUnit {
    offset: usize,
    functions: SortedTable<Row>,
    lines: SortedTable<Row>,
    /// Each a file, and the first of 65,536 lines.
    line_blocks: Box<[Source]>,
}

/// A unit's offset in the binary, and whether its entries come from split DWARF.
type Key = (usize, bool);

fn key(own: UnitRef<'_, Reader>, names: &Names<'_>) -> Key {
    (own.header.offset().0, names.file.skeleton.is_some())
}

#[derive(Default)]
pub(super) struct IndexedUnits {
    units: HashMap<Key, IndexedUnit>,
    pub bytes: usize,
}

impl IndexedUnits {
    pub fn has(&self, own: UnitRef<'_, Reader>, names: &Names<'_>) -> bool {
        self.units.contains_key(&key(own, names))
    }

    /// `own` is the unit in the binary, which has the lines. Its entries are those at `offset` in the file of `names`.
    pub fn get(
        &mut self,
        elf: &Elf,
        own: UnitRef<'_, Reader>,
        offset: usize,
        names: &mut Names<'_>,
    ) -> Option<&IndexedUnit> {
        let (file, key) = (names.file, key(own, names));
        if self.units.get(&key).is_none_or(|known| known.offset != offset) {
            let unit = names.unit(false, offset)?;
            let unit = unit.unit_ref(&file.dwarf);
            let functions = elf.sorted_table(function_rows(unit).ok()?)?;
            let (lines, line_blocks) = line_rows(file, own);
            let lines = elf.sorted_table(lines).filter(|_| !file.allowance.is_late())?;
            if self.bytes > MAX_INDEX_BYTES {
                *self = Self::default();
            }
            self.bytes += functions.weight() + lines.weight() + size_of_val(&*line_blocks);
            self.units.insert(key, IndexedUnit { offset, functions, lines, line_blocks });
        }
        self.units.get(&key)
    }
}

/// For each of the sorted `addresses`, the entry of the function that it lies in.
pub(super) fn functions(offset: usize, addresses: &[u64], names: &mut Names<'_>) -> Option<Vec<Option<Place>>> {
    let unit = names.unit(false, offset)?;
    let found = scopes(unit.unit_ref(&names.file.dwarf), offset, None, addresses).ok()?;
    Some(found.iter().map(|scopes| Some(scopes.first()?.entry)).collect())
}

impl IndexedUnit {
    /// Each address's scopes and line. Where the linker folded equal functions into one, the first counts.
    fn look_up(&self, unit: UnitRef<'_, Reader>, addresses: &[u64]) -> Option<Vec<(Vec<Scope>, Option<Source>)>> {
        let (functions, lines) = (self.functions.rows(), self.lines.rows());
        let (mut found, mut by_function) = (Vec::new(), BTreeMap::<u32, Vec<usize>>::new());
        for (nth, &address) in addresses.iter().enumerate() {
            let holds = |(_, row): &(usize, Row)| address - row.start < row.length.into();
            let entries = functions.back_from(address).take(MAX_OVERLAP).filter(holds).map(|(_, row)| row.target);
            entries.min().into_iter().for_each(|entry| by_function.entry(entry).or_default().push(nth));
            let line = lines.back_from(address).take(MAX_OVERLAP).filter(holds).last();
            let source = |(_, row): (usize, Row)| {
                let (file, first) = self.line_blocks.get(row.target as usize >> 16)?;
                Some((*file, first | row.target & 0xffff))
            };
            found.push((Vec::new(), line.and_then(source)));
        }
        for (entry, members) in by_function {
            let own: Vec<_> = members.iter().map(|&nth| addresses[nth]).collect();
            let chains = scopes(unit, self.offset, Some(UnitOffset(entry as usize)), &own).ok()?;
            members.into_iter().zip(chains).for_each(|(nth, chain)| found[nth].0 = chain);
        }
        Some(found)
    }

    /// For each of the sorted `addresses`, the inlined calls, innermost first, and then their function.
    pub fn lines(&self, own: UnitRef<'_, Reader>, addresses: &[u64], names: &mut Names<'_>) -> Option<Vec<Vec<Line>>> {
        let (file, unit) = (names.file, names.unit(false, self.offset)?);
        let unit = unit.unit_ref(&file.dwarf);
        let mut paths = HashMap::default();
        let mut line = |(name, start_line), source: Option<Source>| Line {
            is_go: false,
            name,
            start_line,
            file: source.and_then(|(nth, _)| {
                paths.entry(nth).or_insert_with(|| file.room.admit(text::path(own, nth)?)).clone()
            }),
            line: source.map_or(0, |source| source.1),
        };
        let chain = |(scopes, mut source): (Vec<Scope>, Option<Source>)| {
            let mut lines = Vec::new();
            for (nth, scope) in scopes.iter().enumerate().rev() {
                let (function, source) = (names.of(scope.entry), std::mem::replace(&mut source, scope.called_at));
                // A nameless inlined call counts as part of its caller.
                lines.extend((function.0.is_some() || nth == 0).then(|| line(function, source)));
            }
            if lines.is_empty() { vec![line((None, 0), source)] } else { lines }
        };
        Some(self.look_up(unit, addresses)?.into_iter().map(chain).collect())
    }
}
