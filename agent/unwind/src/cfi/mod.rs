//! Finds a function's entry in a binary's call frame information.

mod entry;

pub(crate) use entry::{Bytes, Entry, Form};

use sojourn_binary::{Elf, Pages};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

const MAX_FDE_BYTES: usize = 256 << 10;
/// It is read again for each of its functions.
const MAX_CIE_BYTES: usize = 256;
/// The most that we index ourselves, for lack of an `.eh_frame_hdr`.
const MAX_INDEXED_BYTES: u64 = 64 << 20;
const MAX_INDEXED_RECORDS: usize = 400_000;

/// Each function's start, counted from the first's, and the offset of its FDE in the section.
#[derive(Default)]
struct Rows {
    first: u64,
    sorted: Box<[(u32, u32)]>,
}

/// Shared with the job that fills it, whose work then counts even if it was late.
#[derive(Clone, Default)]
pub(crate) struct Index(Arc<OnceLock<Rows>>);

impl Index {
    pub fn weight(&self) -> usize {
        self.0.get().map_or(0, |rows| size_of_val(&*rows.sorted))
    }
}

/// A section of records. Positions in it are offsets from `address`.
struct Records {
    form: Form,
    pages: Pages,
    address: u64,
    is_32_bit: bool,
}

impl Records {
    fn of_section(elf: &Elf, form: Form) -> Option<Self> {
        let name = if form == Form::EhFrame { ".eh_frame" } else { ".debug_frame" };
        let (address, pages) = (elf.layout.section(name)?.address, elf.section(name, MAX_INDEXED_BYTES)?);
        Some(Self { form, pages, address, is_32_bit: elf.layout.is_32_bit })
    }

    fn record(&self, at: u64, most: usize) -> Option<Vec<u8>> {
        let length = Some(self.pages.u32(at)? as usize).filter(|length| (4..=most).contains(length))?;
        Some(self.pages.bytes(at).take(4 + length).collect::<Vec<_>>()).filter(|bytes| bytes.len() == 4 + length)
    }

    /// `None` for a CIE too.
    fn entry(&self, at: u64, address: u64) -> Option<Entry> {
        let pointer = self.pages.u32(at.checked_add(4)?)?;
        let cie = match self.form {
            Form::EhFrame => (pointer != 0).then(|| (at + 4).checked_sub(pointer.into()))??,
            Form::DebugFrame => (pointer != u32::MAX).then_some(pointer.into())?,
        };
        let (cie, fde) = (self.record(cie, MAX_CIE_BYTES)?, self.record(at, MAX_FDE_BYTES)?);
        Entry::new(self.form, self.is_32_bit, &cie, &fde, address)
    }

    fn entry_at(&self, at: u64) -> Option<Entry> {
        self.entry(at, self.address.wrapping_add(at))
    }

    fn index(&self) -> Rows {
        let next = |&at: &u64| Some(at + 4 + u64::from(self.pages.u32(at)?)).filter(|&at| at < MAX_INDEXED_BYTES);
        let records = std::iter::successors(Some(0), next).take(MAX_INDEXED_RECORDS);
        let starts = records.filter_map(|at| Some((self.entry_at(at)?.range()?.start, at as u32)));
        // A linker leaves the functions that it dropped at address 0.
        let mut rows: Vec<_> = starts.filter(|&(start, _)| start != 0).collect();
        rows.sort_unstable();
        let first = rows.first().map_or(0, |row| row.0);
        Rows {
            first,
            sorted: rows.iter().map_while(|&(start, at)| Some(((start - first).try_into().ok()?, at))).collect(),
        }
    }
}

#[derive(Default)]
struct Neighbours {
    /// The entry of the last function that starts at or before the address, if there is such a function.
    before: Option<Option<Entry>>,
    next_start: Option<u64>,
}

fn search(
    count: usize,
    row: impl Fn(usize) -> Option<(u64, u64)>,
    entry: impl FnOnce(u64) -> Option<Entry>,
    address: u64,
) -> Option<Neighbours> {
    let (mut before, mut next_start, mut low, mut high) = (None, None, 0, count);
    while low < high {
        let middle = low + (high - low) / 2;
        match row(middle)? {
            (start, fde) if start <= address => (before, low) = (Some(fde), middle + 1),
            (start, _) => (next_start, high) = (Some(start), middle),
        }
    }
    Some(Neighbours { before: before.map(entry), next_start })
}

/// Searches the linker's table in place, as gimli would need all of it in memory.
fn search_header(elf: &Elf, address: u64) -> Option<Neighbours> {
    /// Version 1, a relative pointer, a 4-byte count, and rows of two 4-byte offsets: what every linker writes.
    const USUAL_FORM: [u8; 4] = [1, 0x1b, 0x03, 0x3b];
    let header = elf.layout.eh_frame_hdr?;
    let records = Records { form: Form::EhFrame, pages: elf.all_pages(), address: 0, is_32_bit: elf.layout.is_32_bit };
    let count = (records.pages.array(header.offset)? == USUAL_FORM).then(|| records.pages.u32(header.offset + 8))??;
    let field = |at: u64| Some(header.address.wrapping_add_signed((records.pages.u32(at)? as i32).into()));
    let row = |at: usize| {
        let at = header.offset + 12 + 8 * at as u64;
        field(at).zip(field(at + 4))
    };
    search(count as usize, row, |fde| records.entry(elf.layout.offset_of(fde)?.0, fde), address)
}

fn search_index(elf: &Elf, form: Form, index: &Index, address: u64) -> Option<Neighbours> {
    let records = Records::of_section(elf, form)?;
    let Rows { first, sorted } = index.0.get_or_init(|| records.index());
    let row = |at: usize| Some((first + u64::from(sorted[at].0), sorted[at].1.into()));
    search(sorted.len(), row, |at| records.entry_at(at), address)
}

/// The entry that covers `address`, or else the gap around it.
pub(crate) fn find(elf: &Elf, form: Form, index: &Index, address: u64) -> (Range<u64>, Option<Entry>) {
    let by_header = if form == Form::EhFrame { search_header(elf, address) } else { None };
    let neighbours = by_header.or_else(|| search_index(elf, form, index, address)).unwrap_or_default();
    let gap_end = neighbours.next_start.unwrap_or(u64::MAX);
    match neighbours.before.map(|entry| entry.and_then(|entry| Some((entry.range()?, entry)))) {
        None => (0..gap_end, None),
        Some(Some((range, entry))) if range.contains(&address) => (range, Some(entry)),
        Some(Some((range, _))) if range.end <= address => (range.end..gap_end, None),
        Some(_) => (address..address.saturating_add(1), None),
    }
}
