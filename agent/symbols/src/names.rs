//! Joins the sources of a binary's names, and remembers the answers.
//!
//! Each source is asked once for all of a window's new addresses. Large indexes lie in scratch files, so memory follows
//! the code that ran, and not the size of the binary.

use crate::room::{self, Room};
use crate::table::{self, Address, Symbol};
use crate::{Line, dwarf, extent::end_of_code, plt};
use foldhash::{HashMap, HashSet};
use sojourn_binary::{Binary, BinaryId, Elf, GoLine, PerAddress, PerBinary, SLOW, Weigh};
use sojourn_model::{FileOffset, Health, Loss, text};
use std::sync::Arc;
use std::time::{Duration, Instant};

const ANSWER_BYTES: usize = 8 << 20;
const INDEX_BYTES: usize = 8 << 20;
const DEBUG_FILE_TIMEOUT: Duration = Duration::from_secs(1);
/// A job gives up after this long, well before it would count as hung.
const JOB_TIME: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug)]
pub struct Query {
    pub offset: FileOffset,
    /// Where the unwind tables say that its function begins. That lets a symbol with no size name it.
    pub function: Option<FileOffset>,
}

#[derive(PartialEq, Eq, Hash)]
struct AddressLines {
    /// The inlined calls, innermost first, and then the function that they lie in. Never empty.
    lines: Arc<[Line]>,
    /// Whether DWARF has nothing to add.
    is_complete: bool,
}

#[derive(Default)]
struct BinaryLines {
    by_offset: PerAddress<AddressLines>,
    texts: HashSet<Arc<str>>,
    bytes: usize,
    debug_file: Option<BinaryId>,
}

fn text_weight(text: &str) -> usize {
    48 + text.len()
}

fn lines_weight(lines: &[Line]) -> usize {
    32 + size_of_val(lines)
}

impl Weigh for BinaryLines {
    fn weight(&self) -> usize {
        self.by_offset.weight() + self.bytes
    }

    fn age(&mut self) {
        self.by_offset.age();
        self.texts.retain(|text| Arc::strong_count(text) > 1);
        self.texts.shrink_to_fit();
        let of_lines = self.by_offset.answers().map(|answer| lines_weight(&answer.lines));
        self.bytes = of_lines.chain(self.texts.iter().map(|text| text_weight(text))).sum();
    }
}

impl BinaryLines {
    fn remember(&mut self, offset: FileOffset, mut lines: Vec<Line>, is_complete: bool) {
        for text in lines.iter_mut().flat_map(|line| [&mut line.name, &mut line.file]).flatten() {
            match self.texts.get(text) {
                Some(known) => *text = known.clone(),
                None => self.bytes += usize::from(self.texts.insert(text.clone())) * text_weight(text),
            }
        }
        let bytes = lines_weight(&lines);
        if self.by_offset.insert(offset.0, AddressLines { lines: lines.into(), is_complete }) {
            self.bytes += bytes;
        }
    }

    /// Go's function table and the symbol tables, which are quick to read.
    fn read_tables(&mut self, binary: &Arc<Binary>, debug: Option<&Arc<Binary>>, wanted: Vec<(FileOffset, Address)>) {
        let (offsets, addresses): (Vec<_>, Vec<_>) = wanted.into_iter().unzip();
        let addresses: Arc<[Address]> = addresses.into();
        let theirs = addresses.clone();
        let separate = debug.map(|debug| debug.read(SLOW, move |elf| table::symbols(elf, &theirs)));
        let Ok(separate) = separate.transpose().map(Option::unwrap_or_default) else { return };
        let read = binary.read(SLOW, move |elf| {
            let go = go_lines(elf, &addresses);
            let is_all_go = go.iter().all(|lines| lines.first().is_some_and(|first| first.line != 0));
            let names = if is_all_go { vec![None; go.len()] } else { symbol_names(elf, &addresses, separate) };
            (go, names)
        });
        let Ok((go, names)) = read else { return };
        for ((offset, go), name) in offsets.into_iter().zip(go).zip(names) {
            match go.first() {
                // C code that Go's linker took in has only its name there.
                Some(Line { line: 0, name: go_name, .. }) => {
                    self.remember(offset, vec![Line { name: name.or(go_name.clone()), ..Line::default() }], false)
                }
                Some(_) => self.remember(offset, go, true),
                None => self.remember(offset, vec![Line { name, ..Line::default() }], false),
            }
        }
    }

    fn add_dwarf(&mut self, offset: FileOffset, mut lines: Vec<Line>) {
        let symbol = self.by_offset.get(offset.0).and_then(|answer| answer.lines.last()?.name.clone());
        // The symbol has the name that callers know, where DWARF has that of the definition.
        let outermost = lines.pop().unwrap_or_default();
        lines.push(Line { name: symbol.or(outermost.name), ..outermost });
        self.remember(offset, lines, true);
    }
}

/// As many as there is time and room for.
fn go_lines(elf: &Elf, addresses: &[Address]) -> Vec<Vec<Line>> {
    let (table, due, room) = (elf.go_functions(), Instant::now() + JOB_TIME, Room::default());
    let clean = |bytes: Vec<u8>| room.admit(text::clean(&bytes, text::MAX_NAME));
    let convert = |GoLine { name, file, line, start_line }| Line {
        name: clean(name),
        file: file.and_then(clean),
        line,
        start_line,
        is_go: true,
    };
    let lines = |&Address { address, .. }: &Address| {
        let function = table.as_ref().and_then(|table| table.find(address));
        function.map(|function| function.lines(address)).unwrap_or_default().into_iter().map(convert).collect()
    };
    addresses.iter().take_while(|_| table.is_none() || (Instant::now() < due && !room.is_full())).map(lines).collect()
}

/// The first name that any table has. Those of the `separate` debug file go first, as they are the most complete.
fn symbol_names(elf: &Elf, addresses: &[Address], separate: Vec<Option<Symbol>>) -> Vec<Option<Arc<str>>> {
    let (mut names, mut ends) = (vec![None; addresses.len()], HashMap::default());
    let stubs = || plt::names(elf, addresses).into_iter().map(|name| Some(Symbol { name: name?, unsized_from: None }));
    let sources: [Box<dyn FnOnce() -> Vec<Option<Symbol>>>; 4] = [
        Box::new(|| stubs().collect()),
        Box::new(|| separate),
        Box::new(|| table::symbols(elf, addresses)),
        Box::new(|| elf.mini_debug_info().map(|mini| table::symbols(mini, addresses)).unwrap_or_default()),
    ];
    for source in sources {
        let symbols = if names.contains(&None) { source() } else { break };
        for ((name, wanted), symbol) in
            names.iter_mut().zip(addresses).zip(symbols).filter(|((name, _), _)| name.is_none())
        {
            let reaches = |start| *ends.entry(start).or_insert_with(|| end_of_code(elf, start)) > Some(wanted.address);
            *name = symbol.filter(|symbol| symbol.unsized_from.is_none_or(reaches)).map(|symbol| symbol.name);
        }
    }
    names
}

pub struct ElfSymbolizer {
    answers: PerBinary<BinaryLines>,
    indexes: PerBinary<dwarf::Indexes>,
    shortfall: u64,
    refused: u64,
}

impl Default for ElfSymbolizer {
    fn default() -> Self {
        Self { answers: PerBinary::new(ANSWER_BYTES), indexes: PerBinary::new(INDEX_BYTES), shortfall: 0, refused: 0 }
    }
}

impl ElfSymbolizer {
    /// For each query, the inlined calls, innermost first, and then the function that they lie in. Reading DWARF takes
    /// from `dwarf_time`. An address for which none is left has its symbol alone, until it is asked for again.
    pub fn names(&mut self, binary: &Arc<Binary>, queries: &[Query], dwarf_time: &mut Duration) -> Vec<Arc<[Line]>> {
        let answers = self.answers.entry(binary.id);
        let debug = binary.debug_file(DEBUG_FILE_TIMEOUT);
        if let Some(debug) = debug.as_ref().filter(|debug| answers.debug_file != Some(debug.id)) {
            *answers = BinaryLines { debug_file: Some(debug.id), ..BinaryLines::default() };
        }
        let locate = |query: &Query| {
            let layout = binary.layout()?;
            let function = query.function.and_then(|start| layout.address_of(start));
            Some((query.offset, Address { address: layout.address_of(query.offset)?, function }))
        };
        let mut wanted: Vec<_> = queries.iter().filter_map(locate).collect();
        wanted.sort_unstable_by_key(|(_, wanted)| wanted.address);
        let new: Vec<_> =
            wanted.iter().copied().filter(|(offset, _)| answers.by_offset.get(offset.0).is_none()).collect();
        if !new.is_empty() {
            answers.read_tables(binary, debug.as_ref(), new);
        }

        let has_dwarf = |file: &&Arc<Binary>| file.layout().is_some_and(|layout| layout.has_dwarf());
        if let Some(file) = [binary].into_iter().chain(&debug).find(has_dwarf) {
            wanted.retain(|(offset, _)| answers.by_offset.get(offset.0).is_some_and(|answer| !answer.is_complete));
            let index = self.indexes.entry(file.id);
            while !wanted.is_empty() && !dwarf_time.is_zero() && answers.bytes < room::MAX_BYTES {
                let (start, mut lent) = (Instant::now(), std::mem::take(index));
                let due = start + JOB_TIME.min(*dwarf_time);
                let addresses: Vec<u64> = wanted.iter().map(|(_, wanted)| wanted.address).collect();
                let read = file.read_dwarf(move |elf| (dwarf::lines(elf, &mut lent, &addresses, due), lent));
                *dwarf_time = dwarf_time.saturating_sub(start.elapsed());
                let Ok((Some((found, abandoned)), returned)) = read else { break };
                self.shortfall += abandoned;
                *index = returned;
                self.refused += std::mem::take(&mut index.refused);
                let mut found = found.into_iter();
                wanted.retain(|&(offset, _)| {
                    found.next().flatten().map(|lines| answers.add_dwarf(offset, lines)).is_none()
                });
            }
            self.shortfall += wanted.len() as u64;
        }
        let nothing: Arc<[Line]> = [Line::default()].into();
        let answer = |query: &Query| answers.by_offset.get(query.offset.0).map_or(&nothing, |it| &it.lines).clone();
        queries.iter().map(answer).collect()
    }

    /// Returns to the memory budget.
    pub fn trim(&mut self) {
        self.answers.trim();
        self.indexes.trim();
    }

    /// Adds what fell short since the last call: addresses without their DWARF, and units with another build's split DWARF.
    pub fn count_losses(&mut self, health: &mut Health) {
        health.lose(Loss::DebugInfo, std::mem::take(&mut self.shortfall));
        health.lose(Loss::WrongDebugFile, std::mem::take(&mut self.refused));
    }
}
