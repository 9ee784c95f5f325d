//! Inlined calls, files and lines from DWARF. A compilation unit is read once, into an index of its functions and lines.

mod index;
mod reader;
pub(crate) mod signature;
mod text;
mod unit;

use crate::{Line, room::Room};
use gimli::{DebugInfoOffset, Dwarf, SectionId, Unit};
use index::Index;
use reader::{Allowance, Reader};
use sojourn_binary::{Elf, Pages, Weigh};
use std::time::{Duration, Instant};
use std::{collections::BTreeMap, rc::Rc};

/// The reads that a unit's abbreviations and list of files may take.
const UNIT_FUEL: u64 = 200_000;
/// A unit that isn't done after this long would take every later job too.
const HOPELESS: Duration = Duration::from_secs(2);

/// What is kept of one file between jobs.
#[derive(Default)]
pub(crate) struct Indexes {
    of_file: Index,
    of_units: unit::IndexedUnits,
}

impl Weigh for Indexes {
    fn weight(&self) -> usize {
        self.of_file.weight() + self.of_units.bytes
    }
}

struct File {
    dwarf: Dwarf<Reader>,
    allowance: Rc<Allowance>,
    room: Room,
}

impl File {
    fn open(elf: &Elf, due: Instant) -> Option<Self> {
        let allowance = Allowance::until(due);
        // The sections that we have no use for aren't found, and so aren't unpacked.
        let section = |elf: Option<&Elf>, id: SectionId| {
            let pages = elf.map_or(Some(Pages::empty()), |elf| elf.section(id.name(), u64::MAX));
            pages.map(|pages| Reader::new(pages, &allowance)).ok_or(())
        };
        let mut dwarf = Dwarf::load(|id| section(Some(elf), id)).ok()?;
        dwarf.load_sup(|id| section(elf.supplement(), id)).ok()?;
        Some(Self { dwarf, allowance, room: Room::default() })
    }

    fn part(&self, supplement: bool) -> Option<&Dwarf<Reader>> {
        if supplement { self.dwarf.sup() } else { Some(&self.dwarf) }
    }

    fn unit(&self, supplement: bool, offset: usize) -> Option<Unit<Reader>> {
        let dwarf = self.part(supplement)?;
        self.allowance.with_fuel(UNIT_FUEL, || dwarf.unit(dwarf.unit_header(DebugInfoOffset(offset)).ok()?).ok())
    }
}

/// The inlined calls, innermost first, and then their function. `None` if time ran out before it.
type Lines = Option<Vec<Line>>;

/// One for each of the sorted `addresses`, and how many of them lie in units that can't be read. `None` if the sections
/// can't be unpacked.
pub(crate) fn lines(elf: &Elf, indexes: &mut Indexes, addresses: &[u64], due: Instant) -> Option<(Vec<Lines>, u64)> {
    let Indexes { of_file: index, of_units: indexed } = indexes;
    let (file, mut answers) = (File::open(elf, due)?, vec![None; addresses.len()]);
    if index.complete(&file).is_none() {
        return Some((answers, 0));
    }
    let mut by_unit = BTreeMap::<usize, Vec<usize>>::new();
    for (nth, &address) in addresses.iter().enumerate() {
        match index.unit_of_address(address) {
            Some(unit) => by_unit.entry(unit).or_default().push(nth),
            None => answers[nth] = Some(Vec::new()),
        }
    }
    let mut names = text::Names::new(&file, index);
    let mut abandoned = 0;
    for (offset, members) in by_unit {
        let (own, start): (Vec<u64>, _) = (members.iter().map(|&nth| addresses[nth]).collect(), Instant::now());
        let found = indexed.get(elf, &file, offset, &mut names).and_then(|unit| unit.lines(&file, &own, &mut names));
        let found = found.filter(|_| !file.allowance.is_late() && !file.room.is_full());
        if file.allowance.is_late() && start.elapsed() < HOPELESS {
            break;
        }
        abandoned += if found.is_none() { members.len() as u64 } else { 0 };
        let mut found = found.into_iter().flatten();
        members.into_iter().for_each(|nth| answers[nth] = Some(found.next().unwrap_or_default()));
    }
    Some((answers, abandoned))
}
