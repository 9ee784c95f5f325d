//! Hands a file's machine code to the reader of frames.

use sojourn_binary::Elf;
use sojourn_machine::frames::{self, Landing, Reading};
use sojourn_machine::{Code, Read};
use std::ops::Range;

const MAX_KIB: usize = 256;

/// The executable segment that holds `address`.
fn around(elf: &Elf, address: u64) -> Option<Code<impl Read>> {
    elf.code(elf.layout.code_at(address)?, MAX_KIB)
}

fn landing_in(code: &Code<impl Read>, elf: &Elf, address: u64) -> Landing {
    frames::landing(code, address, |target| elf.layout.code_at(target).is_some())
}

pub(crate) fn landing(elf: &Elf, address: u64) -> Landing {
    around(elf, address.wrapping_sub(1)).map_or(Landing::Elsewhere, |code| landing_in(&code, elf, address))
}

pub(crate) fn entry_code(elf: &Elf) -> Range<u64> {
    let entry = elf.layout.entry;
    around(elf, entry).map_or(entry..entry, |code| frames::entry_code(&code, entry))
}

/// Of the frame whose next instruction is at `address`.
pub(crate) fn read(elf: &Elf, address: u64) -> Reading {
    let code = around(elf, address.wrapping_sub(1)).or_else(|| around(elf, address));
    code.map(|code| frames::read(&code, address, landing_in(&code, elf, address).follows_call())).unwrap_or_default()
}
