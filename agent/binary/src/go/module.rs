//! Finds the function table of Go 1.18 and later, and the runtime's `moduledata`, which says what its offsets count
//! from. No symbol is needed, and no section header.

use crate::{Content, Layout, Pages, Section};
use object::{LittleEndian as LE, elf::Rela64, pod};
use std::sync::Arc;

/// The size of the smallest instruction, in which the table counts distances.
pub const QUANTUM: u8 = if sojourn_model::IS_ARM64 { 4 } else { 1 };
/// The magic number, padding, and that size. The size of a pointer follows.
const HEADER_1_18: [u8; 7] = [0xf0, 0xff, 0xff, 0xff, 0, 0, QUANTUM];
const HEADER_1_20: [u8; 7] = [0xf1, 0xff, 0xff, 0xff, 0, 0, QUANTUM];
/// How much of a file is searched for either.
const MAX_SEARCH: u64 = 256 << 20;
const MAX_CANDIDATES: usize = 4;

/// Words of `moduledata`. Releases have added fields after `text`, so `gofunc` is found by the slice that follows it.
const FUNCTION_NAMES: usize = 1;
const TEXT: usize = 22;
const AFTER_GOFUNC: std::ops::Range<usize> = 39..52;
const WORDS: usize = AFTER_GOFUNC.end + 2;

#[derive(Clone, Copy)]
struct File<'a> {
    content: &'a Content,
    layout: &'a Layout,
}

impl File<'_> {
    fn word(self, pages: &Pages, start: u64, index: u64) -> Option<u64> {
        let at = start.checked_add(index * u64::from(self.layout.word_bytes()))?;
        if self.layout.is_32_bit { pages.u32(at).map(u64::from) } else { pages.u64(at) }
    }
}

/// All but `text` are offsets in the file.
pub(crate) struct Module {
    pub is_before_1_20: bool,
    /// The address that functions' entries count from.
    pub text: u64,
    pub count: u64,
    pub names: u64,
    pub units: u64,
    pub files: u64,
    pub values: u64,
    pub functions: u64,
    /// What the offsets of inline trees count from.
    pub function_data: Option<u64>,
}

/// The offset of each aligned word in `parts` that is one of `wanted`, until `test` makes something of one.
fn search<T>(
    elf: File<'_>,
    parts: impl Iterator<Item = Section>,
    wanted: [[u8; 8]; 2],
    mut test: impl FnMut(u64) -> Option<T>,
) -> Option<T> {
    let (mut room, mut tries) = (MAX_SEARCH, 0..MAX_CANDIDATES);
    parts.into_iter().find_map(|part| {
        let size = part.size.min(room);
        room -= size;
        let width = u64::from(elf.layout.word_bytes());
        let range = part.offset.checked_next_multiple_of(width)?..part.offset.checked_add(size)?;
        elf.content.scan(range, width, |start, bytes| match elf.layout.is_32_bit {
            true => places::<4>(start, bytes, wanted).zip(&mut tries).find_map(|(at, _)| test(at)),
            false => places::<8>(start, bytes, wanted).zip(&mut tries).find_map(|(at, _)| test(at)),
        })
    })
}

/// The offsets of the words of `N` bytes that equal the start of one of `wanted`.
fn places<const N: usize>(start: u64, bytes: &[u8], wanted: [[u8; 8]; 2]) -> impl Iterator<Item = u64> {
    let wanted = wanted.map(|word| std::array::from_fn::<_, N, _>(|at| word[at]));
    (start..).step_by(N).zip(bytes.as_chunks().0).filter(move |(_, word)| wanted.contains(word)).map(|(at, _)| at)
}

impl Module {
    pub fn find(content: &Arc<Content>, layout: &Layout) -> Option<Self> {
        let (elf, pages) = (File { content, layout }, Pages::new(content.clone(), 0..u64::MAX));
        // Outside its own section, the table is most often among the relocated data at the file's end.
        let others = layout.segments.iter().rev().map(|segment| segment.bytes);
        let whole = |start: [u8; 7]| std::array::from_fn(|at| start.get(at).copied().unwrap_or(layout.word_bytes()));
        let headers = [HEADER_1_18, HEADER_1_20].map(whole);
        search(elf, layout.section(".gopclntab").into_iter().chain(others), headers, |at| Self::at(elf, &pages, at))
    }

    fn at(elf: File<'_>, pages: &Pages, header: u64) -> Option<Self> {
        let field = |index: u64| elf.word(pages, header + 8, index - 1);
        let table = |index| header.checked_add(field(index)?).filter(|&at| at < pages.size());
        let (count, names, functions) = (field(1)?, table(4)?, table(8)?);
        if count > (pages.size() - functions) / 8 || names > functions {
            return None;
        }
        let address = elf.layout.address_of(sojourn_model::FileOffset(header))?;
        let names_address = address.checked_add(names - header)?;
        let data =
            in_place(elf, pages, address, names_address).or_else(|| relocated(elf, pages, address, names_address))?;

        // `textsectmap` has one entry. From Go 1.26, `gofunc` is in this table, and the table's end comes between.
        let slice = AFTER_GOFUNC.into_iter().find(|&at| data[at] > 1 && data[at + 1..at + 3] == [1, 1]);
        let gofunc = slice.map(|at| if data[at - 2] > address { data[at - 2] } else { data[at - 1] });
        Some(Self {
            is_before_1_20: pages.array(header)? == HEADER_1_18,
            text: data[TEXT],
            count,
            names,
            units: table(5)?,
            files: table(6)?,
            values: table(7)?,
            functions,
            function_data: gofunc.and_then(|address| Some(elf.layout.offset_of(address)?.0)),
        })
    }
}

fn words(elf: File<'_>, pages: &Pages, offset: u64) -> Option<[u64; WORDS]> {
    let mut words = [0; WORDS];
    for (index, word) in (0..).zip(&mut words) {
        *word = elf.word(pages, offset, index)?;
    }
    Some(words)
}

/// `moduledata` begins with the addresses of the header and of the names.
fn in_place(elf: File<'_>, pages: &Pages, header: u64, names: u64) -> Option<[u64; WORDS]> {
    let writable = elf.layout.segments.iter().rev().filter(|segment| segment.is_writable).map(|segment| segment.bytes);
    let places = elf.layout.section(".go.module").into_iter().chain(writable);
    let test = |at| words(elf, pages, at).filter(|words| words[FUNCTION_NAMES] == names);
    search(elf, places, [header.to_le_bytes(); 2], test)
}

/// Some linkers leave a position-independent file's pointers zero, and keep their values in the relocations.
fn relocated(elf: File<'_>, pages: &Pages, header: u64, names: u64) -> Option<[u64; WORDS]> {
    let table = elf.layout.section(".rela.dyn").filter(|table| table.size <= MAX_SEARCH)?;
    let each = |visit: &mut dyn FnMut(u64, u64)| {
        elf.content.scan(table.range(), size_of::<Rela64<LE>>() as u64, |_, bytes| {
            let rows = pod::slice_from_all_bytes::<Rela64<LE>>(bytes).unwrap_or_default();
            rows.iter().for_each(|row| visit(row.r_offset.get(LE), row.r_addend.get(LE) as u64));
            None::<()>
        });
    };
    let mut start = None;
    each(&mut |place, value| start = start.or((value == header).then_some(place)));
    let start = start?;
    let mut words = words(elf, pages, elf.layout.offset_of(start)?.0)?;
    each(&mut |place, value| {
        if let Some(word) = place.checked_sub(start).and_then(|into| words.get_mut(into as usize / 8)) {
            *word = value;
        }
    });
    (words[FUNCTION_NAMES] == names).then_some(words)
}
