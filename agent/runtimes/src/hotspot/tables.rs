//! The tables in which HotSpot describes its own structures to debuggers.

use foldhash::HashMap;
use sojourn_process::Memory;

const PAGE: u64 = 4096;
const MAX_ROWS: u64 = 8192;
const MAX_PAGES: usize = 1024;
const MAX_WORD: u64 = 128;
/// No structure that we read is larger.
const MAX_OFFSET: u64 = 4096;

/// For many small reads that lie close together.
pub struct Pages<'a> {
    memory: &'a Memory,
    pages: HashMap<u64, Option<Vec<u8>>>,
}

impl<'a> Pages<'a> {
    pub fn new(memory: &'a Memory) -> Self {
        Self { memory, pages: HashMap::default() }
    }

    /// From `address` to the end of its page.
    fn rest(&mut self, address: u64) -> Option<&[u8]> {
        if self.pages.len() >= MAX_PAGES {
            self.pages.clear();
        }
        let start = address - address % PAGE;
        let page = self.pages.entry(start).or_insert_with(|| self.memory.bytes(start, PAGE as usize));
        page.as_ref()?.get((address % PAGE) as usize..)
    }

    fn array<const N: usize>(&mut self, address: u64) -> Option<[u8; N]> {
        self.rest(address)?.first_chunk().copied()
    }

    fn word(&mut self, address: u64) -> Option<u64> {
        self.array(address).map(u64::from_le_bytes)
    }

    /// The start of the C string that the word at `address` points to.
    pub fn text_at(&mut self, address: u64) -> Option<String> {
        let (start, mut text) = (self.word(address).filter(|&start| start != 0)?, Vec::new());
        while (text.len() as u64) < MAX_WORD {
            let rest = self.rest(start.checked_add(text.len() as u64)?)?;
            let (available, before) = (rest.len(), text.len());
            text.extend(rest.iter().take(MAX_WORD as usize).take_while(|&&byte| byte != 0));
            if text.len() - before < available {
                break;
            }
        }
        String::from_utf8(text).ok()
    }
}

/// An integer or a pointer in a structure.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    pub offset: u64,
    width: usize,
    is_signed: bool,
}

impl Field {
    pub fn new(offset: u64, type_name: &str) -> Self {
        let (width, is_signed) = match type_name {
            "bool" | "u1" | "uint8_t" => (1, false),
            "u2" | "unsigned short" | "uint16_t" => (2, false),
            "int16_t" | "short" => (2, true),
            "u4" | "unsigned int" | "uint" | "uint32_t" | "juint" => (4, false),
            "int" | "jint" | "int32_t" => (4, true),
            _ => (8, false),
        };
        Self { offset, width, is_signed }
    }

    /// A negative value wraps, so that it can be added to an address.
    pub fn of(self, structure: &[u8]) -> Option<u64> {
        let (mut word, unused) = ([0; 8], 64 - 8 * self.width);
        word[..self.width].copy_from_slice(structure.get(self.offset as usize..)?.get(..self.width)?);
        let word = u64::from_le_bytes(word);
        Some(if self.is_signed { ((word << unused) as i64 >> unused) as u64 } else { word })
    }

    pub fn read(self, memory: &Memory, structure: u64) -> Option<u64> {
        let mut word = [0; 8];
        let read = memory.read_some(structure.checked_add(self.offset)?, &mut word[..self.width]);
        Self { offset: 0, ..self }.of(&word[..read])
    }
}

/// Members are named as in C++: `Type::_member`.
#[derive(Default)]
pub struct Tables {
    pub fields: HashMap<String, Field>,
    statics: HashMap<String, u64>,
    sizes: HashMap<String, u64>,
    constants: HashMap<String, i32>,
}

impl Tables {
    /// `exported` gives the address of a symbol, by the part of its name after `gHotSpotVM`.
    pub fn read(memory: &Memory, exported: impl Fn(&str) -> Option<u64>) -> Option<Self> {
        let (mut pages, mut tables) = (Pages::new(memory), Self::default());
        let mut value = |name: &str| pages.word(exported(name)?);
        let [structs, types] = [value("Structs")?, value("Types")?];
        let [stride, owner, member, kind, is_static, offset, address] = [
            "ArrayStride",
            "TypeNameOffset",
            "FieldNameOffset",
            "TypeStringOffset",
            "IsStaticOffset",
            "OffsetOffset",
            "AddressOffset",
        ]
        .map(|name| value(&format!("StructEntry{name}")));
        let [type_stride, type_name, size] =
            ["ArrayStride", "TypeNameOffset", "SizeOffset"].map(|name| value(&format!("TypeEntry{name}")));
        let [constants, constant_stride, constant_name, constant] =
            ["s", "EntryArrayStride", "EntryNameOffset", "EntryValueOffset"]
                .map(|it| value(&format!("IntConstant{it}")));

        for row in rows(structs, stride?) {
            let cell = |column: Option<u64>| row.checked_add(column?);
            let Some(owner) = pages.text_at(cell(owner)?) else { break };
            let name = format!("{owner}::{}", pages.text_at(cell(member)?)?);
            if pages.array(cell(is_static)?)? != [0; 4] {
                tables.statics.insert(name, pages.word(cell(address)?)?);
            } else if let offset @ ..MAX_OFFSET = pages.word(cell(offset)?)? {
                tables.fields.insert(name, Field::new(offset, &pages.text_at(cell(kind)?).unwrap_or_default()));
            }
        }
        for row in rows(types, type_stride?) {
            let Some(name) = pages.text_at(row.checked_add(type_name?)?) else { break };
            tables.sizes.insert(name, pages.word(row.checked_add(size?)?)?);
        }
        for row in rows(constants?, constant_stride?) {
            let Some(name) = pages.text_at(row.checked_add(constant_name?)?) else { break };
            tables.constants.insert(name, i32::from_le_bytes(pages.array(row.checked_add(constant?)?)?));
        }
        Some(tables)
    }

    pub fn field(&self, name: &str) -> Option<Field> {
        self.fields.get(name).copied()
    }

    pub fn address(&self, name: &str) -> Option<u64> {
        self.statics.get(name).copied()
    }

    pub fn constant(&self, name: &str) -> Option<i32> {
        self.constants.get(name).copied()
    }

    pub fn size(&self, name: &str) -> Option<u64> {
        self.sizes.get(name).copied().filter(|&size| size <= MAX_OFFSET)
    }
}

fn rows(table: u64, stride: u64) -> impl Iterator<Item = u64> {
    (0..MAX_ROWS).map_while(move |row| table.checked_add(row.checked_mul(stride)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_has_its_types_width_and_sign() {
        let bytes = [0, 0xfe, 0xff, 1, 0];
        let values = ["u1", "u2", "int16_t", "int", "address"].map(|kind| Field::new(1, kind).of(&bytes));
        assert_eq!(values, [Some(0xfe), Some(0xfffe), Some(-2i64 as u64), Some(0x1fffe), None]);
    }
}
