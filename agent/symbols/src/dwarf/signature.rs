//! The parameters and the result of a function, as its source declares them.

use super::text::{Names, Place};
use super::{File, Index, SplitUnit, unit};
use gimli::{AttributeValue, constants as dw};
use sojourn_binary::Elf;
use std::{collections::BTreeMap, sync::Arc, time::Instant};

const MAX_PARAMETERS: usize = 32;
/// No real type is wrapped in more typedefs and qualifiers.
const MAX_WRAPPERS: usize = 16;

/// As much of a type as decides how it is passed and shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Void,
    /// With its size in bytes.
    Signed(u8),
    Unsigned(u8),
    Pointer,
    Float,
    /// A struct, or anything else that need not fit one register.
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Signature {
    pub parameters: Vec<(Option<Arc<str>>, Class)>,
    pub result: Class,
}

fn number(value: Option<AttributeValue<super::Reader>>) -> Option<u64> {
    value?.udata_value()
}

/// Of the entry that has a type, such as a parameter.
fn class_of(names: &mut Names<'_>, mut place: Place) -> Option<Class> {
    for _ in 0..MAX_WRAPPERS {
        let Some(inner) = names.reference(place, dw::DW_AT_type)? else { return Some(Class::Void) };
        place = inner;
        let (_, entry) = names.entry(place)?;
        let size = number(entry.attr_value(dw::DW_AT_byte_size)).filter(|size| [1, 2, 4, 8].contains(size));
        let (size, encoding) = (size.map(|size| size as u8), entry.attr_value(dw::DW_AT_encoding));
        return Some(match (entry.tag(), size, encoding) {
            (dw::DW_TAG_typedef | dw::DW_TAG_const_type | dw::DW_TAG_volatile_type | dw::DW_TAG_restrict_type, ..) => {
                continue;
            }
            (dw::DW_TAG_enumeration_type, ..) if entry.has_attr(dw::DW_AT_type) => continue,
            (dw::DW_TAG_enumeration_type, Some(size), _) => Class::Signed(size),
            (dw::DW_TAG_pointer_type | dw::DW_TAG_reference_type | dw::DW_TAG_rvalue_reference_type, ..) => {
                Class::Pointer
            }
            (dw::DW_TAG_base_type, Some(size), Some(AttributeValue::Encoding(encoding))) => match encoding {
                dw::DW_ATE_signed | dw::DW_ATE_signed_char => Class::Signed(size),
                dw::DW_ATE_unsigned | dw::DW_ATE_unsigned_char | dw::DW_ATE_boolean | dw::DW_ATE_UTF => {
                    Class::Unsigned(size)
                }
                dw::DW_ATE_float => Class::Float,
                _ => Class::Other,
            },
            _ => Class::Other,
        });
    }
    None
}

fn signature(names: &mut Names<'_>, function: Place) -> Option<Signature> {
    // Where a function is also inlined, its own code may list fewer parameters than it takes.
    let (start, entry) = names.entry(function)?;
    let origin =
        entry.attr_value(dw::DW_AT_abstract_origin).map_or(Some(function), |it| function.follow(start, &it))?;
    let places = names.children(origin, dw::DW_TAG_formal_parameter, MAX_PARAMETERS)?;
    let parameter = |place| Some((names.of(place).0, class_of(names, place)?));
    let parameters: Vec<_> = places.into_iter().map(parameter).collect::<Option<_>>()?;
    let result = class_of(names, origin)?;
    // That is also all that an assembler says, or a compiler that was asked only for lines.
    (result != Class::Void || !parameters.is_empty()).then_some(Signature { parameters, result })
}

/// For the functions that start at the sorted `addresses`, as far as the file tells by `due`.
pub fn signatures(elf: &Elf, addresses: &[u64], due: Instant) -> BTreeMap<u64, Signature> {
    let (mut found, mut index) = (BTreeMap::new(), Index::default());
    let Some(file) = File::open(elf, due).filter(|file| index.complete(file).is_some()) else { return found };
    let mut names = Names::new(&file, &index);
    for own in addresses.chunk_by(|&a, &b| index.unit_of_address(a) == index.unit_of_address(b)) {
        let Some(offset) = index.unit_of_address(own[0]) else { continue };
        let mut read = |offset, names: &mut Names<'_>| {
            for (&address, function) in own.iter().zip(unit::functions(offset, own, names).into_iter().flatten()) {
                let signature = function.and_then(|function| signature(names, function));
                found.extend(signature.filter(|_| !file.allowance.is_late()).map(|signature| (address, signature)));
            }
        };
        match names.unit(false, offset).and_then(|unit| SplitUnit::find(elf, &file, &unit).ok()) {
            Some(split) => read(split.offset, &mut Names::new(&split.file, &split.index)),
            None => read(offset, &mut names),
        }
    }
    found
}
