//! Reads arm64's code.

pub(super) mod machine;

pub(super) use sojourn_binary::arm64::Instruction;

use super::{Code, Landing, MAX_ENTRY_CODE, MAX_LOOK_BACK, MAX_STARTS};
use sojourn_binary::Elf;
use std::ops::Range;

impl Code {
    fn word(&self, address: u64) -> Option<u32> {
        self.pages.u32(address.checked_sub(self.segment.address).filter(|_| address.is_multiple_of(4))?)
    }

    pub(super) fn decode(&self, address: u64) -> Option<Instruction> {
        Some(Instruction::decode(self.word(address)?, address))
    }

    /// The instructions before `address`, the nearest first, each with the address after it.
    fn before(&self, address: u64) -> impl Iterator<Item = (Instruction, u64)> {
        let ends = (0..MAX_LOOK_BACK).step_by(4).map_while(move |back| address.checked_sub(back));
        ends.map_while(|end| Some((self.decode(end.checked_sub(4)?)?, end)))
    }
}

pub(crate) fn landing(elf: &Elf, address: u64) -> Landing {
    /// `mov x8, #139; svc #0`
    const SIGNAL_RETURN: [Option<u32>; 2] = [Some(0xd280_1168), Some(0xd400_0001)];
    let Some(code) = Code::around(elf, address.wrapping_sub(1)) else { return Landing::Elsewhere };
    match code.decode(address.wrapping_sub(4)) {
        _ if [address, address.wrapping_add(4)].map(|at| code.word(at)) == SIGNAL_RETURN => Landing::SignalReturn,
        Some(Instruction::Call(Some(target))) if elf.layout.code_at(target).is_some() => Landing::AfterDirectCall,
        Some(Instruction::Call(None)) => Landing::AfterIndirectCall,
        _ => Landing::Elsewhere,
    }
}

/// It runs straight from the entry point until it leaves for good.
pub(crate) fn entry_code(elf: &Elf) -> Range<u64> {
    let entry = elf.layout.entry;
    let last = Code::around(elf, entry).and_then(|code| {
        let mut addresses = (entry..entry.saturating_add(MAX_ENTRY_CODE)).step_by(4);
        addresses.find(|&at| code.decode(at).is_some_and(Instruction::ends_a_path))
    });
    entry..last.map_or(entry, |last| last.saturating_add(4))
}

/// Where the function may start, the nearest first, and whether the code before `address` starts a thread.
pub(super) fn look_back(code: &Code, address: u64) -> (Vec<u64>, bool) {
    let may_end = |it: Instruction| matches!(it, Instruction::Nop | Instruction::Call(_)) || it.ends_a_path();
    let starts = code.before(address).filter(|&(it, _)| may_end(it)).map(|(_, end)| end).take(MAX_STARTS);
    (starts.collect(), follows_clone(code, address))
}

/// Only the new thread goes on from `clone` to a call through a register.
fn follows_clone(code: &Code, address: u64) -> bool {
    const CLONE: Instruction = Instruction::Set { to: 8, value: 220 };
    let recent: Vec<_> = code.before(address).take(10).map(|(it, _)| it).collect();
    recent.first() == Some(&Instruction::Call(None))
        && recent.windows(2).any(|pair| pair == [Instruction::Syscall, CLONE])
}
