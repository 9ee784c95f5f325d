//! Reads V8's objects. A pointer to one is odd, and a small integer is the upper half of its word.

use super::layout::{Layout, STRING_LENGTH};
use bytemuck::Pod;
use sojourn_abi::v8::*;
use sojourn_model::text;
use sojourn_process::Memory;
use std::{ops::Range, sync::Arc};

const MAX_TABLE: u64 = 1 << 20;
/// How many of a string's parts are followed.
const MAX_PARTS: usize = 256;

/// The bits of a string's type.
pub const STRING_TYPES_END: u32 = 128;
pub const FORM: u32 = 7;
pub const INDIRECT: u32 = 1;
pub const ONE_BYTE: u32 = 8;
const UNCACHED: u32 = 16;
pub const SEQUENTIAL: u32 = 0;
pub const CONCATENATED: u32 = 1;
const EXTERNAL: u32 = 2;
const SLICED: u32 = 3;
const THIN: u32 = 5;

#[derive(Clone, Copy)]
pub struct Heap<'a> {
    pub memory: &'a Memory,
    pub layout: &'a Layout,
}

pub fn is_object(word: u64) -> bool {
    word & 7 == 1 && word >> sojourn_model::Registers::ADDRESS_BITS == 0
}

/// Some characters of a string.
pub enum Characters {
    Latin1(Vec<u8>),
    Utf16(Vec<u16>),
}

impl Heap<'_> {
    pub fn read<T: Pod>(&self, object: u64, offset: impl Into<u64>) -> Option<T> {
        self.memory.read(is_object(object).then(|| object - 1)?.checked_add(offset.into())?)
    }

    pub fn field(&self, object: u64, offset: impl Into<u64>) -> Option<u64> {
        self.read(object, offset)
    }

    pub fn integer(&self, object: u64, offset: impl Into<u64>) -> Option<u32> {
        self.field(object, offset).filter(|&word| word as u32 == 0).map(|word| (word >> 32) as u32)
    }

    /// The type that an object's first word gives. Once it has moved, that word leads to its new place.
    pub fn type_by_map(&self, map: u64) -> Option<u32> {
        let map = if map & 1 == 0 { self.field(map + 1, 0u64)? } else { map };
        self.read::<u16>(map, V8_MAP_TYPE).map(u32::from)
    }

    pub fn type_of(&self, object: u64) -> Option<u32> {
        self.type_by_map(self.field(object, 0u64)?)
    }

    /// The bytes of an object that has their count as its first field.
    pub fn bytes(&self, object: u64, offset: u64) -> Option<Vec<u8>> {
        let length = self.integer(object, 8u64).filter(|&length| u64::from(length) <= MAX_TABLE)?;
        self.memory.bytes(object - 1 + offset, length as usize)
    }

    pub fn byte_array(&self, object: u64) -> Option<Vec<u8>> {
        self.layout.byte_array_types.contains(&self.type_of(object)?).then(|| self.bytes(object, V8_ARRAY_DATA))?
    }

    /// `None` for anything but a string.
    pub fn length(&self, string: u64) -> Option<u32> {
        (self.type_of(string)? < STRING_TYPES_END).then(|| self.read(string, STRING_LENGTH))?
    }

    /// Visits these characters of a string in order. They must all exist.
    pub fn characters(&self, string: u64, range: Range<u32>, mut visit: impl FnMut(Characters)) -> Option<()> {
        let mut parts = vec![(string, range)];
        for _ in 0..MAX_PARTS {
            let Some((string, Range { start, end })) = parts.pop() else { return Some(()) };
            if start >= end {
                continue;
            }
            let [map, header, first] = self.read(string, 0u64)?;
            let kind =
                self.type_by_map(map).filter(|&kind| kind < STRING_TYPES_END && u64::from(end) <= header >> 32)?;
            let data = match kind & FORM {
                SEQUENTIAL => string - 1 + V8_STRING_DATA,
                // The object has no room for the pointer, so its resource keeps it.
                EXTERNAL if kind & UNCACHED != 0 => self.memory.pointer(first, 8)?,
                EXTERNAL => self.field(string, 24u64)?,
                form => {
                    match form {
                        THIN => parts.push((first, start..end)),
                        SLICED => {
                            let offset = self.integer(string, 24u64)?;
                            parts.push((first, start.checked_add(offset)?..end.checked_add(offset)?));
                        }
                        CONCATENATED => {
                            let (split, second) = (self.length(first)?, self.field(string, 24u64)?);
                            parts.push((second, start.saturating_sub(split)..end.saturating_sub(split)));
                            parts.push((first, start..end.min(split)));
                        }
                        _ => return None,
                    }
                    continue;
                }
            };
            let width = if kind & ONE_BYTE == 0 { 2 } else { 1 };
            let bytes = self
                .memory
                .bytes(data.checked_add(width * u64::from(start))?, (width * u64::from(end - start)) as usize)?;
            visit(match width {
                1 => Characters::Latin1(bytes),
                _ => Characters::Utf16(bytes.as_chunks().0.iter().map(|&unit| u16::from_le_bytes(unit)).collect()),
            });
        }
        None
    }

    pub fn text(&self, string: u64) -> Option<Arc<str>> {
        let (length, mut units) = (self.length(string)?.min(text::MAX_NAME as u32 + 1), Vec::new());
        self.characters(string, 0..length, |part| match part {
            Characters::Latin1(bytes) => units.extend(bytes.into_iter().map(u16::from)),
            Characters::Utf16(part) => units.extend(part),
        })?;
        Some(text::clean(String::from_utf16_lossy(&units).as_bytes(), text::MAX_NAME))
    }
}
