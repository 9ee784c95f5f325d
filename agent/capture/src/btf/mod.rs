//! Reads BTF. aya does too, but keeps the types to itself.

mod subset;

use sojourn_model::text;

pub const MAGIC: u32 = 0xeb9f;
pub const INT: u32 = 1;
pub const POINTER: u32 = 2;
pub const ARRAY: u32 = 3;
pub const STRUCT: u32 = 4;
pub const UNION: u32 = 5;
pub const ENUM: u32 = 6;
pub const FORWARD: u32 = 7;
pub const TYPEDEF: u32 = 8;
pub const VOLATILE: u32 = 9;
pub const CONST: u32 = 10;
pub const RESTRICT: u32 = 11;
pub const FUNCTION: u32 = 12;
pub const PROTOTYPE: u32 = 13;
pub const VARIABLE: u32 = 14;
pub const SECTION: u32 = 15;
pub const FLOAT: u32 = 16;
pub const DECLARATION_TAG: u32 = 17;
pub const TYPE_TAG: u32 = 18;
pub const ENUM64: u32 = 19;

#[derive(Clone, Copy)]
pub struct Entry {
    pub name: u32,
    pub kind: u32,
    pub members: usize,
    pub flag: bool,
    /// Its size, or the type that it refers to.
    pub link: u32,
    /// Where what follows it begins.
    pub rest: usize,
}

pub struct Types {
    bytes: Vec<u8>,
    strings: usize,
    /// The first has the id 1.
    pub(crate) entries: Vec<Entry>,
}

/// How many words follow a type's first three.
fn trailing_words(kind: u32, members: usize) -> Option<usize> {
    match kind {
        INT | VARIABLE | DECLARATION_TAG => Some(1),
        ARRAY => Some(3),
        STRUCT | UNION | SECTION | ENUM64 => Some(3 * members),
        ENUM | PROTOTYPE => Some(2 * members),
        POINTER | FORWARD..=FUNCTION | FLOAT | TYPE_TAG => Some(0),
        _ => None,
    }
}

impl Types {
    pub fn read() -> Option<Self> {
        Self::parse(std::fs::read(crate::host::BTF_PATH).ok()?)
    }

    pub(crate) fn word(&self, at: usize) -> Option<u32> {
        self.bytes.get(at..)?.first_chunk().copied().map(u32::from_ne_bytes)
    }

    pub(crate) fn parse(bytes: Vec<u8>) -> Option<Self> {
        let mut types = Self { bytes, strings: 0, entries: Vec::new() };
        types.word(0).filter(|word| word & 0xffff == MAGIC)?;
        let [header, start, length, strings] = [4, 8, 12, 16].map(|at| types.word(at).unwrap_or(0) as usize);
        types.strings = header + strings;
        let mut at = header + start;
        while at < header + start + length {
            let (name, info, link) = (types.word(at)?, types.word(at + 4)?, types.word(at + 8)?);
            let (kind, members) = (info >> 24 & 0x7f, (info & 0xff_ffff) as usize);
            types.entries.push(Entry { name, kind, members, flag: info >> 31 != 0, link, rest: at + 12 });
            // Without its length, the types after it are unknown too.
            let Some(words) = trailing_words(kind, members) else { break };
            at += 12 + 4 * words;
        }
        Some(types)
    }

    pub(crate) fn text(&self, offset: u32) -> &str {
        let bytes = self.strings().get(offset as usize..).unwrap_or_default();
        str::from_utf8(text::until_nul(bytes)).unwrap_or_default()
    }

    /// `None` for `void`.
    pub(crate) fn entry(&self, id: u32) -> Option<Entry> {
        self.entries.get((id as usize).checked_sub(1)?).copied()
    }

    pub(crate) fn strings(&self) -> &[u8] {
        self.bytes.get(self.strings..).unwrap_or_default()
    }
}
