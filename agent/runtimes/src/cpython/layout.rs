//! Which release a file is, and where that keeps things.

use super::release::{Release, word};
use super::{fields::Offsets, offsets, published};
use crate::weave::cold_part;
use sojourn_abi::cpython::Python;
use sojourn_binary::Elf;
use sojourn_symbols::exported::Symbol;
use std::ops::Range;

/// An interpreter's state is the largest of these structures.
const MAX_OFFSET: u64 = 1 << 20;

/// Addresses are the file's own.
pub struct Layout {
    pub minor: u8,
    pub is_free_threaded: bool,
    /// We don't know this release's table of offsets, so a process must show that it was read rightly.
    pub is_inferred: bool,
    pub offsets: Offsets,
    pub runtime: u64,
    /// All of the interpreter's machine code.
    pub code: Range<u64>,
    /// Its loop, and for 3.9 the part of that which the compiler has moved away as cold. Empty without a symbol.
    pub main_loop: Range<u64>,
    pub cold_loop: Range<u64>,
}

impl Layout {
    pub fn of(elf: &Elf) -> Result<Self, String> {
        let release = Release::of(elf)?;
        let minor = release.minor;
        Self::read(elf, release).ok_or_else(|| match offsets::of(minor) {
            Some(_) => format!("an unusual build of CPython 3.{minor}"),
            None => format!("CPython 3.{minor}"),
        })
    }

    fn read(elf: &Elf, Release { minor, runtime, main_loop, has_table, is_final }: Release) -> Option<Self> {
        let (runtime, known) = (runtime?, offsets::of(minor).filter(|_| is_final || !has_table));
        let published = |at| word(elf, runtime.checked_add(at)?).filter(|&offset| has_table && offset < MAX_OFFSET);
        let offsets = match known {
            Some(offsets) if minor < 13 => offsets,
            Some(places) => places.look_up(published)?,
            None => published::offsets(&std::array::from_fn(|nth| published(8 * nth as u64).unwrap_or(MAX_OFFSET)))?,
        };
        // In 3.9 only the loop's frames tell where Python's belong.
        let main_loop = main_loop.or((minor > 9).then_some(Symbol { address: 0, size: 0, is_thread_local: false }))?;
        let code = elf.layout.code_at(main_loop.address).filter(|_| main_loop.size > 0);
        let code = code.or_else(|| elf.layout.code_within(0..u64::MAX))?;
        Some(Self {
            minor,
            is_free_threaded: has_table && published(16)? != 0,
            is_inferred: known.is_none(),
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
