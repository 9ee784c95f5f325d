//! The names of functions, which an entry may borrow from another unit or file, and the paths of source files.

use super::{File, Index, Reader};
use crate::demangle::demangle;
use foldhash::HashMap;
use gimli::{AttributeValue, DebuggingInformationEntry, DwAt, DwTag, Reader as _, Unit, UnitOffset, UnitRef};
use sojourn_model::text;
use std::{rc::Rc, sync::Arc};

const MAX_KEPT_UNITS: usize = 8;
/// From an inlined call to its function, to that one's declaration, and a few more.
const MAX_REFERENCES: usize = 8;

/// An entry's place in `.debug_info`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Place {
    in_supplement: bool,
    offset: usize,
}

impl Place {
    pub fn own(unit: usize, UnitOffset(offset): UnitOffset) -> Self {
        Self { in_supplement: false, offset: unit.wrapping_add(offset) }
    }

    /// What a reference leads to, from this place in the unit at `unit`.
    pub fn follow(self, unit: usize, reference: &AttributeValue<Reader>) -> Option<Self> {
        match *reference {
            AttributeValue::UnitRef(UnitOffset(offset)) => Some(Self { offset: unit.checked_add(offset)?, ..self }),
            AttributeValue::DebugInfoRef(offset) => Some(Self { offset: offset.0, ..self }),
            AttributeValue::DebugInfoRefSup(offset) => Some(Self { in_supplement: true, offset: offset.0 }),
            _ => None,
        }
    }
}

fn string(unit: UnitRef<'_, Reader>, value: AttributeValue<Reader>) -> Option<Vec<u8>> {
    Some(unit.attr_string(value).ok()?.to_slice().ok()?.into_owned()).filter(|bytes| !bytes.is_empty())
}

pub(super) struct Names<'a> {
    pub file: &'a File,
    index: &'a Index,
    units: Vec<(Place, Rc<Unit<Reader>>)>,
    known: HashMap<Place, (Option<Arc<str>>, u32)>,
}

impl<'a> Names<'a> {
    pub fn new(file: &'a File, index: &'a Index) -> Self {
        Self { file, index, units: Vec::new(), known: HashMap::default() }
    }

    pub fn unit(&mut self, in_supplement: bool, offset: usize) -> Option<Rc<Unit<Reader>>> {
        let start = Place { in_supplement, offset };
        let unit = match self.units.iter().position(|(known, _)| *known == start) {
            Some(at) => self.units.remove(at).1,
            None => self.file.unit(in_supplement, offset)?.into(),
        };
        self.units.truncate(MAX_KEPT_UNITS - 1);
        self.units.insert(0, (start, unit.clone()));
        Some(unit)
    }

    /// With the start of its unit.
    pub fn entry(&mut self, place: Place) -> Option<(usize, DebuggingInformationEntry<Reader>)> {
        let start = self.index.unit_of_entry(place.in_supplement, place.offset)?;
        Some((start, self.unit(place.in_supplement, start)?.entry(UnitOffset(place.offset - start)).ok()?))
    }

    /// What an attribute of an entry refers to, or that of its origin or its declaration. `None` if they can't be read.
    pub fn reference(&mut self, mut place: Place, name: DwAt) -> Option<Option<Place>> {
        for _ in 0..MAX_REFERENCES {
            let (start, entry) = self.entry(place)?;
            if let Some(reference) = entry.attr_value(name) {
                return place.follow(start, &reference).map(Some);
            }
            match entry.attr_value(gimli::DW_AT_abstract_origin).or(entry.attr_value(gimli::DW_AT_specification)) {
                Some(origin) => place = place.follow(start, &origin)?,
                None => return Some(None),
            }
        }
        None
    }

    /// The first `most` entries with that tag that lie directly below `parent`.
    pub fn children(&mut self, parent: Place, tag: DwTag, most: usize) -> Option<Vec<Place>> {
        let start = self.index.unit_of_entry(parent.in_supplement, parent.offset)?;
        let unit = self.unit(parent.in_supplement, start)?;
        let mut tree = unit.entries_tree(Some(UnitOffset(parent.offset - start))).ok()?;
        let (mut children, mut found) = (tree.root().ok()?.children(), Vec::new());
        while let Some(child) = children.next().ok()?.filter(|_| found.len() < most) {
            let place = Place { offset: start + child.entry().offset().0, ..parent };
            found.extend((child.entry().tag() == tag).then_some(place));
        }
        Some(found)
    }

    /// A function's name, and the line of its definition or 0.
    pub fn of(&mut self, entry: Place) -> (Option<Arc<str>>, u32) {
        if let Some(name) = self.known.get(&entry) {
            return name.clone();
        }
        let (mut plain, mut line) = (None, None);
        let name = self.linkage_name(entry, &mut plain, &mut line).map(|name| demangle(&name));
        let name =
            name.or_else(|| Some(text::clean(&plain?, text::MAX_NAME))).and_then(|name| self.file.room.admit(name));
        self.known.entry(entry).or_insert((name, line.unwrap_or(0))).clone()
    }

    /// That has the namespaces too. The first plain name on the way goes to `plain`, and the first line to `line`.
    fn linkage_name(
        &mut self,
        mut place: Place,
        plain: &mut Option<Vec<u8>>,
        line: &mut Option<u32>,
    ) -> Option<Vec<u8>> {
        for _ in 0..MAX_REFERENCES {
            let start = self.index.unit_of_entry(place.in_supplement, place.offset)?;
            let unit = self.unit(place.in_supplement, start)?;
            let entry = unit.entry(UnitOffset(place.offset - start)).ok()?;
            let unit = unit.unit_ref(self.file.part(place.in_supplement)?);
            let text = |name| string(unit, entry.attr_value(name)?);
            let linkage = text(gimli::DW_AT_linkage_name).or_else(|| text(gimli::DW_AT_MIPS_linkage_name));
            *plain = plain.take().or_else(|| text(gimli::DW_AT_name));
            *line = line.or_else(|| entry.attr_value(gimli::DW_AT_decl_line)?.udata_value()?.try_into().ok());
            // In C it is only an alias for the linker, such as `__GI_memcpy`.
            if let Some(name) =
                linkage.filter(|name| plain.is_none() || name.starts_with(b"_Z") || name.starts_with(b"_R"))
            {
                return Some(name);
            }
            let origin =
                entry.attr_value(gimli::DW_AT_abstract_origin).or(entry.attr_value(gimli::DW_AT_specification));
            place = place.follow(start, &origin?)?;
        }
        None
    }
}

pub(super) fn path(unit: UnitRef<'_, Reader>, file: u64) -> Option<Arc<str>> {
    let header = unit.line_program.as_ref()?.header();
    let file = header.file(file)?;
    let mut path = string(unit, file.path_name())?;
    // The first folder is the one that the compiler ran in.
    let folder = file.directory(header).filter(|_| file.directory_index() != 0).and_then(|it| string(unit, it));
    let ran_in = unit.comp_dir.as_ref().and_then(|it| Some(it.to_slice().ok()?.into_owned()));
    for outer in folder.into_iter().chain(ran_in) {
        if !path.starts_with(b"/") {
            path = [&outer[..], b"/", &path].concat();
        }
    }
    Some(text::clean(&path, text::MAX_NAME))
}
