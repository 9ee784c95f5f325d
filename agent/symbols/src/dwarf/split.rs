//! Split DWARF. The binary then has only a skeleton of each unit, with its lines. Its functions and inlined calls lie in a
//! `.dwo` file or a `.dwp` package, under the same id.

use super::{File, Index, Reader, UNIT_FUEL};
use gimli::{DebugCuIndex, Dwarf, DwoId, Reader as _, SectionId, Unit, UnitType};
use sojourn_binary::{Elf, Pages};
use std::rc::Rc;

/// Link-time optimization can put several units into one `.dwo` file.
const MAX_UNITS_TRIED: usize = 4096;

/// The other half of a skeleton, in a file of its own.
pub(super) struct SplitUnit {
    pub file: File,
    pub index: Index,
    pub offset: usize,
    /// Absent for a package, which stays open.
    object: Option<Elf>,
}

/// Why a unit has no other half.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Missing {
    /// It is no skeleton, or no file was found.
    NoFile,
    /// The files that were found come from another build.
    WrongId,
}

impl SplitUnit {
    pub fn find(elf: &Elf, parent: &File, skeleton: &Rc<Unit<Reader>>) -> Result<Self, Missing> {
        let (id, mut missing) = (skeleton.dwo_id.ok_or(Missing::NoFile)?, Missing::NoFile);
        let mut look_in = |file: &Elf| {
            file.layout.section(".debug_info.dwo")?;
            missing = Missing::WrongId;
            Self::in_file(file, parent, skeleton, id).filter(|_| file.is_unchanged())
        };
        // A linker may have kept the sections of `-gsplit-dwarf=single`.
        let mut open = [elf].into_iter().chain(elf.split_files().into_iter().flat_map(|files| files.packages()));
        let found = open.find_map(&mut look_in).or_else(|| {
            let bytes = |text: Reader| Some(text.to_slice().ok()?.into_owned());
            let name = bytes(parent.dwarf.attr_string(skeleton, skeleton.dwo_name().ok()??).ok()?)?;
            let built_in = skeleton.comp_dir.clone().and_then(bytes).unwrap_or_default();
            let mut objects = elf.split_files()?.objects(elf, &built_in, &name);
            objects.find_map(|object| look_in(&object).map(|unit| Self { object: Some(object), ..unit }))
        });
        found.ok_or(missing)
    }

    fn in_file(elf: &Elf, parent: &File, skeleton: &Rc<Unit<Reader>>, id: DwoId) -> Option<Self> {
        let mut parts = Vec::new();
        let reader = |pages| Reader::new(pages, &parent.allowance);
        if let Some(index) = elf.layout.section(".debug_cu_index") {
            let index = DebugCuIndex::from(reader(elf.pages(index))).index().ok()?;
            parts.extend(index.sections(parent.allowance.with_fuel(UNIT_FUEL, || index.find(id.0))?).ok()?);
        }
        // The sections that we have no use for aren't found. In a package, the unit has a part of each.
        let section = |id: SectionId| {
            let pages = id.dwo_name().map_or(Some(Pages::empty()), |name| elf.section(name, u64::MAX));
            let mut section = reader(pages.ok_or(gimli::Error::Io)?);
            if let Some(part) = parts.iter().find(|part| part.section.section_id() == id && !section.is_empty()) {
                section.skip(part.offset as usize)?;
                section.truncate(part.size as usize)?;
            }
            gimli::Result::Ok(section)
        };
        let mut dwarf = Dwarf::load(section).ok()?;
        dwarf.make_dwo(&parent.dwarf);
        let (allowance, room) = (parent.allowance.clone(), parent.room.clone());
        let file = File { dwarf, allowance, room, skeleton: Some(skeleton.clone()) };
        let index = Index::of_units(&file);
        // Before DWARF 5, the id is an attribute of the unit's first entry.
        let may_be_it = |offset: &usize| {
            let header = file.dwarf.unit_header(gimli::DebugInfoOffset(*offset));
            header.is_ok_and(|it| [UnitType::Compilation, UnitType::SplitCompilation(id)].contains(&it.type_()))
        };
        let has_id = |offset: &usize| file.unit(false, *offset).is_some_and(|unit| unit.dwo_id == Some(id));
        let offset = index.units().filter(may_be_it).take(MAX_UNITS_TRIED).find(has_id)?;
        Some(Self { file, index, offset, object: None })
    }

    /// A compiler may have written the file anew while it was read.
    pub fn is_unchanged(&self) -> bool {
        self.object.as_ref().is_none_or(Elf::is_unchanged)
    }
}
