//! What the code of Go's runtime tells.

use crate::instructions;
use iced_x86::{Mnemonic, OpKind, Register};

/// Go's own code keeps the current goroutine there.
pub const GOROUTINE_REGISTER: usize = 14;
/// How far below its stack pointer a parked goroutine's chain of frame pointers may begin.
pub const CHAIN_BELOW_STACK: u64 = 0;

/// The data that the code at `address` refers to, in their order.
pub fn references(code: &[u8], address: u64) -> Vec<u64> {
    let all = instructions(code, address).map(|it| it.0);
    all.filter(|it| it.is_ip_rel_memory_operand()).map(|it| it.ip_rel_memory_address()).collect()
}

/// The offsets of the fields that the code stores a whole register in, outside its stack.
pub fn stored_fields(code: &[u8]) -> Vec<u64> {
    let stores = instructions(code, 0).map(|it| it.0).filter(|it| {
        let is_store =
            it.mnemonic() == Mnemonic::Mov && it.op0_kind() == OpKind::Memory && it.op1_register().is_gpr64();
        is_store && it.memory_base().is_gpr64() && ![Register::RSP, Register::RBP].contains(&it.memory_base())
    });
    stores.map(|it| it.memory_displacement64()).collect()
}

/// Where the function at `address` has passed the check of its stack, if it has one.
pub fn after_stack_check(code: &[u8], address: u64) -> Option<u64> {
    let first = Vec::from_iter(instructions(code, address).map(|it| it.0).take(6));
    let is_check = |[compare, branch]: &&[iced_x86::Instruction; 2]| {
        let compares = compare.mnemonic() == Mnemonic::Cmp && compare.memory_base() == Register::R14;
        compares && compare.memory_displacement64() == 16 && branch.mnemonic() == Mnemonic::Jbe
    };
    first.array_windows().find(is_check).map(|[_, branch]| branch.next_ip())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_store_to_the_stack_is_to_no_field() {
        // mov [rsp+0x100], rax; mov [r11], rax; mov [r14+0x168], rax
        assert_eq!(stored_fields(b"\x48\x89\x84\x24\0\x01\0\0\x49\x89\x03\x49\x89\x86\x68\x01\0\0"), [0, 0x168]);
    }
}
