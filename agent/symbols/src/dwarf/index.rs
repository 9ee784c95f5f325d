//! Which compilation unit holds an address, or an entry that another refers to.

use super::{File, Reader};
use gimli::{DebugInfoOffset, Dwarf, UnitType};
use sojourn_binary::Weigh;

const MAX_UNITS: usize = 200_000;
const MAX_RANGES: usize = 300_000;
/// Ranges of one unit that lie this close have only padding between them.
const PADDING: u64 = 32;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Range {
    start: u64,
    length: u32,
    unit: u32,
}

/// It is built once for a file, over as many jobs as that takes.
#[derive(Default)]
pub(super) struct Index {
    /// The offsets of the units, in the file and in its supplement.
    units: [Vec<usize>; 2],
    ranges: Vec<Range>,
    /// The units whose own entry must yet be asked, as `.debug_aranges` leaves them out. `None` before that is read.
    unasked: Option<Vec<u32>>,
}

impl Weigh for Index {
    fn weight(&self) -> usize {
        size_of_val(&*self.ranges) + 12 * (self.units[0].len() + self.units[1].len())
    }
}

fn list_units(dwarf: &Dwarf<Reader>, known: &mut Vec<usize>) {
    let after = |at: usize| at.checked_add(dwarf.unit_header(DebugInfoOffset(at)).ok()?.length_including_self());
    let mut at = known.pop().unwrap_or(0);
    known.push(at);
    while let Some(next) = after(at).filter(|_| known.len() < MAX_UNITS) {
        at = next;
        known.push(at);
    }
}

impl Index {
    /// One that knows where the units begin, and no addresses.
    pub(super) fn of_units(file: &File) -> Self {
        let mut index = Self::default();
        list_units(&file.dwarf, &mut index.units[0]);
        index
    }

    pub(super) fn units(&self) -> impl Iterator<Item = usize> {
        self.units[0].iter().copied()
    }

    fn add(&mut self, unit: u32, gimli::Range { begin, end }: gimli::Range) {
        let length = |start: u64| end.checked_sub(start).and_then(|length| u32::try_from(length).ok());
        let follows = |last: &&mut Range| {
            last.unit == unit && begin.wrapping_sub(last.start).wrapping_sub(last.length.into()) < PADDING
        };
        if let Some(last) = self.ranges.last_mut().filter(follows) {
            last.length = length(last.start).unwrap_or(0).max(last.length);
        // A linker leaves the functions that it dropped at address 0.
        } else if let Some(length) = length(begin).filter(|_| begin != 0 && self.ranges.len() < MAX_RANGES) {
            self.ranges.push(Range { start: begin, length, unit });
        }
    }

    /// Returns the units that the table leaves out.
    fn read_aranges(&mut self, dwarf: &Dwarf<Reader>) -> Vec<u32> {
        let (mut is_listed, mut headers) = (vec![false; self.units[0].len()], dwarf.debug_aranges.headers());
        self.ranges.clear();
        while let Ok(Some(header)) = headers.next() {
            let Ok(unit) = self.units[0].binary_search(&header.debug_info_offset().0) else { continue };
            let mut entries = header.entries();
            while let Ok(Some(entry)) = entries.next() {
                self.add(unit as u32, entry.range());
                is_listed[unit] = true;
            }
        }
        (0..).zip(is_listed).filter(|(_, is_listed)| !is_listed).map(|(unit, _)| unit).collect()
    }

    fn ask(&mut self, file: &File, nth: u32) -> Option<()> {
        let offset = self.units[0][nth as usize];
        let kind = file.dwarf.unit_header(DebugInfoOffset(offset)).ok()?.type_();
        let unit =
            matches!(kind, UnitType::Compilation | UnitType::Skeleton(_)).then(|| file.unit(false, offset))??;
        let mut ranges = file.dwarf.unit_ranges(&unit).ok()?;
        while let Some(range) = ranges.next().ok()? {
            self.add(nth, range);
        }
        Some(())
    }

    /// Goes on where the last call ran out of time. `None` if this one does too.
    pub(super) fn complete(&mut self, file: &File) -> Option<()> {
        let in_time = || (!file.allowance.is_late()).then_some(());
        if self.unasked.is_none() {
            let files = [Some(&file.dwarf), file.dwarf.sup()];
            files.into_iter().flatten().zip(&mut self.units).for_each(|(dwarf, known)| list_units(dwarf, known));
            let unasked = self.read_aranges(&file.dwarf);
            self.unasked = Some(in_time().map(|()| unasked)?);
        }
        while let Some(&unit) = self.unasked.as_ref()?.last() {
            self.ask(file, unit);
            in_time()?;
            self.unasked.as_mut()?.pop();
        }
        self.ranges.sort_unstable();
        self.ranges.shrink_to_fit();
        Some(())
    }

    pub(super) fn unit_of_address(&self, address: u64) -> Option<usize> {
        let before = &self.ranges[..self.ranges.partition_point(|range| range.start <= address)];
        let range = before.iter().rev().take(16).find(|range| address - range.start < range.length.into())?;
        Some(self.units[0][range.unit as usize])
    }

    pub(super) fn unit_of_entry(&self, in_supplement: bool, offset: usize) -> Option<usize> {
        let units = &self.units[usize::from(in_supplement)];
        units[..units.partition_point(|&start| start <= offset)].last().copied()
    }
}
