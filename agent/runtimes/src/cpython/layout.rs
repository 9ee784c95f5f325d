//! Which release a file is, and where that keeps things.

use super::{fields::Offsets, offsets};
use crate::weave::cold_part;
use sojourn_abi::cpython::Python;
use sojourn_binary::Elf;
use sojourn_symbols::exported::{self, Symbol};
use std::ops::Range;

const LOOP: &str = "_PyEval_EvalFrameDefault";
/// An interpreter's state is the largest of these structures.
const MAX_OFFSET: u64 = 1 << 20;

/// Addresses are the file's own.
pub struct Layout {
    pub minor: u8,
    pub is_free_threaded: bool,
    pub offsets: Offsets,
    pub runtime: u64,
    /// All of the interpreter's machine code.
    pub code: Range<u64>,
    /// Its loop, and for 3.9 the part of that which the compiler has moved away as cold.
    pub main_loop: Range<u64>,
    pub cold_loop: Range<u64>,
}

fn word(elf: &Elf, address: u64) -> Option<u64> {
    elf.all_pages().u64(elf.layout.offset_of(address)?.0)
}

impl Layout {
    pub fn of(elf: &Elf) -> Result<Self, String> {
        let symbols = exported::starting_with(elf, &["_PyRuntime", "Py_Version", "PyIter_Send", "PyCMethod_New", LOOP]);
        let minor = match symbols.get("Py_Version").and_then(|symbol| word(elf, symbol.address)) {
            Some(version) if (version >> 24) as u8 == 3 => (version >> 16) as u8,
            Some(version) => return Err(format!("CPython {}", (version >> 24) as u8)),
            None if symbols.contains_key("PyIter_Send") => 10,
            None if symbols.contains_key("PyCMethod_New") => 9,
            None => return Err("CPython before 3.9".into()),
        };
        let offsets = offsets::of(minor).ok_or_else(|| format!("CPython 3.{minor}"))?;
        let read = || Self::read(elf, minor, offsets, symbols.get("_PyRuntime")?.address, *symbols.get(LOOP)?);
        read().ok_or_else(|| format!("an unusual build of CPython 3.{minor}"))
    }

    fn read(elf: &Elf, minor: u8, mut offsets: Offsets, runtime: u64, main_loop: Symbol) -> Option<Self> {
        let published = |at| word(elf, runtime.checked_add(at)?);
        if minor >= 13 {
            // Before its first release candidate, the table itself still changes.
            let (cookie, version) = (published(0)?, published(8)?);
            if cookie.to_le_bytes() != *b"xdebugpy" || (version >> 16) as u8 != minor || version & 0xf0 < 0xc0 {
                return None;
            }
            offsets = offsets.look_up(|at| published(at).filter(|&offset| offset < MAX_OFFSET))?;
        }
        let code = elf.layout.code_at(main_loop.address)?;
        Some(Self {
            minor,
            is_free_threaded: minor >= 13 && published(16)? != 0,
            offsets,
            runtime,
            code: code.address..code.address.checked_add(code.size)?,
            main_loop: main_loop.address..main_loop.address.checked_add(main_loop.size)?,
            cold_loop: (minor == 9).then(|| cold_part(elf, main_loop)).flatten().unwrap_or_default(),
        })
    }

    pub fn recipe(&self, bias: u64) -> Python {
        let of = &self.offsets;
        macro_rules! with {
            ($($field:ident)*) => {
                Python {
                    interpreters: self.runtime.wrapping_add(bias).wrapping_add(of.interpreters),
                    $($field: of.$field as u32,)*
                    unused: 0,
                }
            };
        }
        with!(
            interpreter_next interpreter_threads thread_next thread_id thread_frame thread_cframe cframe_frame
            frame_previous frame_code frame_instruction frame_mark code_name code_file code_lines code_first_line
            text_length text_data
        )
    }
}
