//! Finds the instructions by which a function returns, by following its machine code.
//!
//! A breakpoint on each of those times a call without touching the stack. The kernel's return probe replaces the return
//! address instead, which ends a program that throws an exception through it or moves its stack.

use sojourn_binary::Elf;
use sojourn_machine::functions::{self, Exits, Part};
use sojourn_machine::go;
use std::ops::Range;

const MAX_FUNCTION_BYTES: u64 = 1 << 20;

/// Of the code around `address`, by Go's table or by the usual form of `.eh_frame_hdr`.
fn extent(elf: &Elf, address: u64) -> Option<Range<u64>> {
    if let Some(function) = elf.go_functions().as_ref().and_then(|table| table.find(address)) {
        return Some(function.start..function.end);
    }
    let header = elf.layout.eh_frame_hdr?;
    let table = elf.pages(header);
    table.array(0).filter(|form| *form == [1, 0x1b, 0x03, 0x3b])?;
    let word = |at: u64| Some(header.address.wrapping_add_signed((table.u32(12 + at)? as i32).into()));
    let (mut low, mut high) = (0, u64::from(table.u32(8)?));
    while high - low > 1 {
        let middle = low + (high - low) / 2;
        if word(8 * middle)? <= address { low = middle } else { high = middle }
    }
    // After an entry's length and its link come its start, as a distance, and the length of its code.
    let (start, field) = (word(8 * low)?, word(8 * low + 4)?.wrapping_add(8));
    let (pages, at) = (elf.all_pages(), elf.layout.offset_of(field)?.0);
    (field.wrapping_add_signed((pages.u32(at)? as i32).into()) == start).then_some(())?;
    Some(start..start.checked_add(pages.u32(at + 4)?.into())?).filter(|extent| extent.contains(&address))
}

fn bytes(elf: &Elf, extent: &Range<u64>) -> Option<Vec<u8>> {
    let (segment, length) = (elf.layout.code_at(extent.start)?, extent.end - extent.start);
    segment.offset_of(extent.end - 1).filter(|_| length <= MAX_FUNCTION_BYTES)?;
    elf.content.read(segment.offset_of(extent.start)?, length as usize)
}

/// Of the function at `start`, whose symbol has that `size` or 0.
pub fn exits(elf: &Elf, start: u64, size: u64) -> Exits {
    let own = start..start.saturating_add(size);
    functions::exits(start, |address| {
        let extent = if own.contains(&address) { own.clone() } else { extent(elf, address)? };
        Some(Part::new(extent.start, bytes(elf, &extent)?))
    })
}

/// Where a Go function has passed the check of its stack. If that fails, the stack grows and the function starts again,
/// so a probe on its first instruction would count the call twice.
pub fn go_entry(elf: &Elf, start: u64, size: u64) -> u64 {
    let head = (size > 0).then(|| bytes(elf, &(start..start.saturating_add(size.min(48))))).flatten();
    head.and_then(|code| go::after_stack_check(&code, start)).unwrap_or(start)
}
