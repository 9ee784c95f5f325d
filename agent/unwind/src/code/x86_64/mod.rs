//! Reads x86-64's code.

pub(super) mod machine;

pub(super) use iced_x86::Instruction;

use super::{Code, Landing, MAX_ENTRY_CODE, MAX_LOOK_BACK, MAX_STARTS};
use iced_x86::{Decoder, DecoderOptions, FlowControl, Mnemonic, Register};
use sojourn_binary::{Elf, Pages};
use std::ops::Range;

const MAX_INSTRUCTION_BYTES: usize = 15;

impl Code {
    pub(super) fn decode(&self, address: u64) -> Option<Instruction> {
        let decode = |bytes: &[u8]| {
            Some(Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).decode()).filter(|it| !it.is_invalid())
        };
        let at = address.checked_sub(self.segment.address)?;
        let across_pages = || decode(&self.pages.bytes(at).take(MAX_INSTRUCTION_BYTES).collect::<Vec<_>>());
        decode(self.pages.page(at)?.get((at % Pages::PAGE) as usize..)?).or_else(across_pages)
    }

    fn in_a_row(&self, address: u64) -> impl Iterator<Item = Instruction> {
        std::iter::successors(self.decode(address), |last| self.decode(last.next_ip()))
    }

    /// The instructions before `address`. Decoding from anywhere soon falls into step with the true ones.
    fn before(&self, address: u64) -> Vec<Instruction> {
        let (mut at, mut found) = (address.saturating_sub(MAX_LOOK_BACK).max(self.segment.address), Vec::new());
        while at < address {
            let instruction = self.decode(at).filter(|it| it.next_ip() > at && it.next_ip() <= address);
            at = instruction.map_or(at + 1, |it| it.next_ip());
            found.extend(instruction);
        }
        found
    }
}

pub(crate) fn landing(elf: &Elf, address: u64) -> Landing {
    /// `mov $15, %rax; syscall`, and the same with `%eax`.
    const SIGNAL_RETURNS: [&[u8]; 2] = [b"\x48\xc7\xc0\x0f\0\0\0\x0f\x05", b"\xb8\x0f\0\0\0\x0f\x05"];
    let Some(code) = Code::around(elf, address.wrapping_sub(1)) else { return Landing::Elsewhere };
    let after: Vec<u8> = code.pages.bytes(address.wrapping_sub(code.segment.address)).take(9).collect();
    let ending_here = |length| code.decode(address.checked_sub(length)?).filter(|it| it.next_ip() == address);
    if SIGNAL_RETURNS.iter().any(|bytes| after.starts_with(bytes)) {
        Landing::SignalReturn
    } else if ending_here(5).is_some_and(|it| it.is_call_near() && elf.layout.code_at(it.near_branch64()).is_some()) {
        Landing::AfterDirectCall
    } else if (2..=7).filter_map(ending_here).any(|it| it.is_call_near_indirect()) {
        Landing::AfterIndirectCall
    } else {
        Landing::Elsewhere
    }
}

/// It runs straight from the entry point until it leaves for good.
pub(crate) fn entry_code(elf: &Elf) -> Range<u64> {
    let entry = elf.layout.entry;
    let end = Code::around(elf, entry).and_then(|code| {
        let is_last = |it: &Instruction| match it.flow_control() {
            // musl's calls the function that follows it.
            FlowControl::Call => it.is_call_near() && it.near_branch64().wrapping_sub(it.next_ip()) < 16,
            _ => machine::ends_a_path(it),
        };
        let last = code.in_a_row(entry).take_while(|it| it.ip().wrapping_sub(entry) < MAX_ENTRY_CODE).find(is_last);
        last.map(|it| it.next_ip())
    });
    entry..end.unwrap_or(entry)
}

/// Where the function may start, the nearest first, and whether the code before `address` starts a thread.
pub(super) fn look_back(code: &Code, address: u64) -> (Vec<u64>, bool) {
    let before = code.before(address);
    let is_padding = |it: &Instruction| matches!(it.mnemonic(), Mnemonic::Nop | Mnemonic::Int3);
    let may_end = |it: &Instruction| is_padding(it) || it.mnemonic() == Mnemonic::Call || machine::ends_a_path(it);
    let starts = before.iter().rev().filter(|it| may_end(it)).map(Instruction::next_ip).take(MAX_STARTS);

    let recent = before.iter().rev().take(8).take_while(|it| !machine::ends_a_path(it));
    let clears_chain = |it: &Instruction| {
        it.mnemonic() == Mnemonic::Xor
            && [it.op0_register(), it.op1_register()].map(Register::full_register) == [Register::RBP; 2]
    };
    (starts.collect(), recent.skip_while(|it| !clears_chain(it)).any(|it| it.mnemonic() == Mnemonic::Syscall))
}
