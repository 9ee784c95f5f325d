//! How far a function reaches whose symbol has no size, as is usual in assembly.

use sojourn_binary::Elf;
use sojourn_machine::{Code, functions};

const MAX_BYTES: u64 = 2048;

pub(crate) fn end_of_code(elf: &Elf, start: u64) -> Option<u64> {
    let segment = elf.layout.code_at(start)?;
    let end = segment.address.saturating_add(segment.size).min(start.saturating_add(MAX_BYTES));
    functions::end_of(&Code::new(start..end, 3, |at, length| elf.content.read(segment.offset_of(at)?, length)), start)
}
