//! Inlined calls, files and lines from DWARF. A compilation unit is read once, into an index of its functions and lines.

mod index;
mod reader;
pub(crate) mod signature;
mod split;
mod text;
mod unit;

use crate::{Line, room::Room};
use gimli::{DebugInfoOffset, Dwarf, SectionId, Unit};
use index::Index;
use reader::{Allowance, Reader};
use sojourn_binary::{Elf, Pages, Weigh};
use split::{Missing, SplitUnit};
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
    /// Units whose split DWARF comes from another build. The caller takes this count.
    pub refused: u64,
}

impl Weigh for Indexes {
    fn weight(&self) -> usize {
        self.of_file.weight() + self.of_units.bytes
    }
}

struct File {
    dwarf: Dwarf<Reader>,
    allowance: Rc<Allowance>,
    room: Rc<Room>,
    /// For a file of split DWARF: the unit in the binary, which tells where its addresses are.
    skeleton: Option<Rc<Unit<Reader>>>,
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
        Some(Self { dwarf, allowance, room: Rc::default(), skeleton: None })
    }

    fn part(&self, supplement: bool) -> Option<&Dwarf<Reader>> {
        if supplement { self.dwarf.sup() } else { Some(&self.dwarf) }
    }

    fn unit(&self, supplement: bool, offset: usize) -> Option<Unit<Reader>> {
        let dwarf = self.part(supplement)?;
        let parse = || dwarf.unit(dwarf.unit_header(DebugInfoOffset(offset)).ok()?).ok();
        let mut unit = self.allowance.with_fuel(UNIT_FUEL, parse)?;
        self.skeleton.iter().for_each(|skeleton| unit.copy_relocated_attributes(skeleton));
        Some(unit)
    }
}

/// The inlined calls, innermost first, and then their function. `None` if time ran out before it.
type Lines = Option<Vec<Line>>;

/// For the sorted `addresses` in the unit at `offset`.
fn unit_lines(
    elf: &Elf,
    indexed: &mut unit::IndexedUnits,
    refused: &mut u64,
    names: &mut text::Names<'_>,
    offset: usize,
    addresses: &[u64],
) -> Option<Vec<Vec<Line>>> {
    let (file, own) = (names.file, names.unit(false, offset)?);
    let lines = own.unit_ref(&file.dwarf);
    match SplitUnit::find(elf, file, &own) {
        Ok(split) => {
            let names = &mut text::Names::new(&split.file, &split.index);
            let found = indexed.get(elf, lines, split.offset, names)?.lines(lines, addresses, names);
            found.filter(|_| split.is_unchanged())
        }
        // The search may have failed only for lack of time.
        Err(_) if file.allowance.is_late() => None,
        Err(missing) => {
            *refused += u64::from(missing == Missing::WrongId && !indexed.has(lines, names));
            indexed.get(elf, lines, offset, names)?.lines(lines, addresses, names)
        }
    }
}

/// One for each of the sorted `addresses`, and how many of them lie in units that can't be read. `None` if the sections
/// can't be unpacked.
pub(crate) fn lines(elf: &Elf, indexes: &mut Indexes, addresses: &[u64], due: Instant) -> Option<(Vec<Lines>, u64)> {
    let Indexes { of_file: index, of_units: indexed, refused } = indexes;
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
        let found = unit_lines(elf, indexed, refused, &mut names, offset, &own);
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
