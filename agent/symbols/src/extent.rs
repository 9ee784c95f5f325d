//! How far a function reaches whose symbol has no size, as is usual in assembly.

use sojourn_binary::{Elf, Section};
use sojourn_machine::functions;

const MAX_BYTES: u64 = 2048;

pub(crate) fn end_of_code(elf: &Elf, start: u64) -> Option<u64> {
    let segment = elf.layout.code_at(start)?;
    let size = MAX_BYTES.min(segment.size - (start - segment.address));
    functions::end_of(&elf.code(Section { offset: segment.offset_of(start)?, size, address: start }, 3)?, start)
}
