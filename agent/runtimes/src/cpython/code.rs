//! Reads a code object, if it still is the one that was noted.

use super::{layout::Layout, lines::Lines, notes::fingerprint};
use sojourn_model::{Frame, FrameKind, Registers, text};
use sojourn_process::Memory;
use std::sync::Arc;

const MAX_CHARACTERS: u64 = 16 << 10;
const MAX_TABLE_BYTES: u64 = 1 << 20;

pub struct Code {
    name: Arc<str>,
    file: Arc<str>,
    first_line: u32,
    lines: Lines,
}

struct Text {
    /// What the fingerprint is taken of.
    length: u64,
    as_if_ascii: Vec<u8>,
    text: Arc<str>,
}

fn read_text(layout: &Layout, memory: &Memory, object: u64) -> Option<Text> {
    let of = &layout.offsets;
    let length = memory.read::<u64>(object.checked_add(of.text_length)?).filter(|&it| it <= MAX_CHARACTERS)?;
    let state: u32 = memory.read(object.checked_add(of.text_state)?)?;
    // Whether it is interned comes first.
    let state = state >> if layout.is_free_threaded && layout.minor >= 14 { 8 } else { 2 };
    let (width, is_compact, is_ascii) = ((state & 7) as usize, state & 8 != 0, state & 16 != 0);
    if !is_compact || !matches!(width, 1 | 2 | 4) {
        return None;
    }
    let header = match (is_ascii, layout.minor) {
        (true, _) => 0,
        (false, ..=11) => 24,
        (false, _) => 16,
    };
    let mut bytes = memory.bytes(object.checked_add(of.text_data)?, header + length as usize * width)?;
    let character = |unit: &[u8]| char::from_u32(unit.iter().rfold(0, |code, &byte| code << 8 | u32::from(byte)));
    let text: String = bytes[header..].chunks(width).map(|unit| character(unit).unwrap_or('\u{fffd}')).collect();
    bytes.truncate(length as usize);
    Some(Text { length, as_if_ascii: bytes, text: text::clean(text.as_bytes(), text::MAX_NAME) })
}

/// A freed object keeps all but its first word, which then links it to other free ones.
fn is_alive(layout: &Layout, memory: &Memory, object: u64) -> bool {
    let is_count = |word: u64| word != 0 && !(1 << 32..1 << Registers::ADDRESS_BITS).contains(&word);
    layout.is_free_threaded || memory.read(object).is_some_and(is_count)
}

impl Code {
    pub fn read(layout: &Layout, memory: &Memory, object: u64, print: u32) -> Option<Self> {
        let of = &layout.offsets;
        let type_name = memory.pointer(memory.pointer(object, of.object_type)?, of.type_name)?;
        memory.read::<[u8; 5]>(type_name).filter(|name| name == b"code\0")?;
        let [name, file] =
            [of.code_name, of.code_file].map(|at| read_text(layout, memory, memory.pointer(object, at)?));
        let ((name, file), table) = (name.zip(file)?, memory.pointer(object, of.code_lines).unwrap_or(0));
        let first_line = memory.read(object.checked_add(of.code_first_line)?)?;
        if fingerprint(first_line, table, [&name, &file].map(|it| (it.length, &it.as_if_ascii[..]))) != print {
            return None;
        }
        let read_lines = || {
            let size = memory.read::<u64>(table.checked_add(of.bytes_size)?).filter(|&it| it <= MAX_TABLE_BYTES)?;
            let bytes = memory.bytes(table.checked_add(of.bytes_data)?, size as usize)?;
            is_alive(layout, memory, object).then(|| Lines::decode(layout.minor, &bytes, first_line))
        };
        Some(Self { name: name.text, file: file.text, first_line, lines: read_lines().unwrap_or_default() })
    }

    /// From 3.13 the interpreter puts a frame of its own under each `__init__`.
    pub fn is_interpreters_own(&self) -> bool {
        self.first_line == 0 && self.name == self.file
    }

    pub fn frame(&self, layout: &Layout, instruction: i32) -> Frame {
        let offset = match layout.minor {
            9 => i64::from(instruction),
            10 => 2 * i64::from(instruction),
            _ => i64::from(instruction) - layout.offsets.code_instructions as i64,
        };
        let line = match offset {
            // It has yet to begin.
            -2..0 => self.first_line,
            _ => u32::try_from(offset).map_or(0, |offset| self.lines.at(offset)),
        };
        Frame {
            file: Some(self.file.clone()),
            line,
            start_line: self.first_line,
            ..Frame::named(self.name.clone(), FrameKind::CPython)
        }
    }

    pub fn weight(&self) -> usize {
        self.name.len() + self.file.len() + self.lines.weight()
    }
}
