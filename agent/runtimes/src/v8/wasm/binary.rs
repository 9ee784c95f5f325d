//! Reads a module's binary format for its functions' numbers and names.

use std::ops::Range;

pub const MAGIC: [u8; 4] = *b"\0asm";
const HEADER_BYTES: u64 = 8;
const MAX_SECTIONS: usize = 256;
const MAX_SECTION_BYTES: u64 = 16 << 20;
/// The functions with the highest numbers then go by those.
const MAX_NAMES: usize = 200_000;

const CUSTOM: u8 = 0;
const IMPORTS: u8 = 2;
const FUNCTIONS: u8 = 3;
const EXPORTS: u8 = 7;
/// The kind of an import or an export.
const FUNCTION: u8 = 0;

/// Places are offsets in the module's bytes.
#[derive(Debug, Default, PartialEq)]
pub struct Contents {
    /// The numbers of the module's own functions, which follow those of the imported ones.
    pub functions: Range<u32>,
    pub name: Option<Range<u32>>,
    /// In the order of the functions' numbers.
    names: Vec<(u32, Range<u32>)>,
}

struct Reader<'a> {
    rest: &'a [u8],
    /// The offset at which `rest` ends.
    end: u64,
}

impl<'a> Reader<'a> {
    fn new(bytes: &'a [u8], start: u64) -> Self {
        Self { rest: bytes, end: start + bytes.len() as u64 }
    }

    fn offset(&self) -> u64 {
        self.end - self.rest.len() as u64
    }

    fn byte(&mut self) -> Option<u8> {
        self.rest.split_off_first().copied()
    }

    /// LEB128.
    fn number(&mut self) -> Option<u64> {
        let length = 1 + self.rest.iter().take(10).position(|byte| byte & 0x80 == 0)?;
        Some(self.rest.split_off(..length)?.iter().rfold(0, |sum, byte| sum << 7 | u64::from(byte & 0x7f)))
    }

    /// What has its length before it.
    fn part(&mut self) -> Option<Self> {
        let (length, start) = (self.number()?, self.offset());
        Some(Self::new(self.rest.split_off(..usize::try_from(length).ok()?)?, start))
    }

    fn text(&mut self) -> Option<Range<u32>> {
        let part = self.part()?;
        Some(part.offset().try_into().ok()?..part.end.try_into().ok()?)
    }

    fn skip_type(&mut self) -> Option<()> {
        const REFERENCES: [u8; 2] = [0x63, 0x64];
        if REFERENCES.contains(&self.byte()?) { self.number().map(drop) } else { Some(()) }
    }

    /// The flags tell of a maximum and of a page size.
    fn skip_limits(&mut self) -> Option<()> {
        (0..=(self.byte()? & 0b1001).count_ones()).try_for_each(|_| self.number().map(drop))
    }

    fn imported_functions(&mut self) -> Option<u32> {
        let mut functions = 0;
        for _ in 0..self.number()? {
            let (_module, _name) = (self.part()?, self.part()?);
            match self.byte()? {
                FUNCTION => functions += self.number().map(|_| 1)?,
                // A table, a memory, a global and a tag.
                1 => self.skip_type().and(self.skip_limits())?,
                2 => self.skip_limits()?,
                3 => self.skip_type().and(self.byte().map(drop))?,
                4 => self.byte().and(self.number()).map(drop)?,
                _ => return None,
            }
        }
        Some(functions)
    }
}

impl Contents {
    /// `read` gives so many bytes at an offset, of the `length` that the module has.
    pub fn read(length: u64, read: impl Fn(u64, usize) -> Option<Vec<u8>>) -> Option<Self> {
        let (mut contents, mut exports, mut next) = (Self::default(), Vec::new(), HEADER_BYTES);
        let (mut imported, mut declared) = (0, 0);
        for _ in 0..MAX_SECTIONS {
            if next >= length {
                break;
            }
            let head = read(next, (length - next).min(32) as usize)?;
            let mut head = Reader::new(&head, next);
            let (kind, size, start) = (head.byte()?, head.number()?, head.offset());
            next = start.checked_add(size).filter(|&end| end <= length)?;
            let whole = || read(start, size.min(MAX_SECTION_BYTES) as usize);
            match kind {
                IMPORTS => imported = Reader::new(&whole()?, start).imported_functions()?,
                FUNCTIONS => declared = head.number()?.try_into().ok()?,
                EXPORTS => exports = exported(Reader::new(&whole()?, start)),
                CUSTOM if head.part().is_some_and(|name| name.rest == b"name") => {
                    // V8 runs a module whose names are damaged, so what came before the damage serves.
                    contents.add_names(Reader::new(&whole()?, start));
                }
                _ => {}
            }
        }
        contents.functions = imported..imported.checked_add(declared)?;
        contents.names.extend(exports);
        contents.names.sort_by_key(|name| name.0);
        contents.names.dedup_by_key(|name| name.0);
        contents.names.truncate(MAX_NAMES);
        contents.names.shrink_to_fit();
        Some(contents)
    }

    fn add_names(&mut self, mut section: Reader<'_>) -> Option<()> {
        section.part()?;
        loop {
            match (section.byte()?, section.part()?) {
                (0, mut of_module) => self.name = of_module.text(),
                (1, mut of_functions) => {
                    for _ in 0..of_functions.number()?.min(MAX_NAMES.saturating_sub(self.names.len()) as u64) {
                        self.names.push((of_functions.number()?.try_into().ok()?, of_functions.text()?));
                    }
                }
                _ => {}
            }
        }
    }

    /// From the name section, or else the first name under which the function is exported.
    pub fn name_of(&self, function: u32) -> Option<Range<u32>> {
        let at = self.names.binary_search_by_key(&function, |name| name.0).ok()?;
        Some(self.names[at].1.clone()).filter(|name| !name.is_empty())
    }

    pub fn weight(&self) -> usize {
        size_of_val(&*self.names)
    }
}

fn exported(mut section: Reader<'_>) -> Vec<(u32, Range<u32>)> {
    let count = section.number().unwrap_or(0).min(MAX_NAMES as u64);
    let all = (0..count).map_while(|_| Some((section.text()?, section.byte()?, section.number()?.try_into().ok()?)));
    all.filter(|export| export.1 == FUNCTION).map(|(name, _, number)| (number, name)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{prelude::*, sample::Index};

    fn module() -> Vec<u8> {
        let section = |kind: u8, body: &[u8]| [&[kind, body.len() as u8], body].concat();
        // A memory with a maximum, a table of typed references, a global, and a function.
        let imports =
            b"\x04\x01e\x01m\x02\x01\x01\x80\x02\x01e\x01t\x01\x63\x00\x00\x01\x01e\x01g\x03\x7f\x00\x01e\x01f\x00\x00";
        let names = [&b"\x04name"[..], &section(0, b"\x03lib"), &section(1, b"\x01\x01\x05inner")].concat();
        let exports = b"\x03\x01a\x00\x01\x01b\x00\x02\x01c\x02\x03";
        let sections = [section(IMPORTS, imports), section(FUNCTIONS, b"\x03\0\0\0"), section(EXPORTS, exports)];
        [&b"\0asm\x01\0\0\0"[..], &sections.concat(), &section(CUSTOM, &names)].concat()
    }

    fn read(bytes: &[u8]) -> Option<Contents> {
        Contents::read(bytes.len() as u64, |at, length| Some(bytes[at as usize..][..length].into()))
    }

    #[test]
    fn a_function_has_its_own_name_or_else_its_exports() {
        let (bytes, contents) = (module(), read(&module()).unwrap());
        let text = |name: Range<u32>| str::from_utf8(&bytes[name.start as usize..name.end as usize]).unwrap();
        assert_eq!([1, 2, 3].map(|number| contents.name_of(number).map(text)), [Some("inner"), Some("b"), None]);
        assert_eq!((contents.functions, contents.name.map(text)), (1..4, Some("lib")));
    }

    proptest! {
        #[test]
        fn a_damaged_module_is_read_only_within_its_bounds(changes in prop::collection::vec(any::<(Index, u8)>(), 1..6)) {
            let mut bytes = module();
            changes.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
            prop_assert!(read(&bytes).iter().flat_map(|it| &it.names).all(|name| name.1.end as usize <= bytes.len()));
        }
    }
}
