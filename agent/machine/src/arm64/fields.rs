//! What compiled C tells of the layout of its structs.

use super::operation::{Operation, ZERO};
use crate::rule::{FP, SP};
use crate::{Operand, instructions};

/// What the code at `address` reads from memory outside its stack, in order.
pub fn read_by(code: &[u8], address: u64) -> Vec<Operand> {
    let mut known = [None; ZERO + 1];
    let operand = |it: super::Instruction| match it.operation {
        Operation::Set { to, value } => {
            known[to] = Some(value);
            None
        }
        Operation::Add { to, from, amount } => {
            known[to] = known[from].map(|it: u64| it.wrapping_add_signed(amount));
            None
        }
        Operation::Load(load) => {
            let whole = known[load.base].map(|base| base.wrapping_add_signed(load.offset));
            load.registers.into_iter().for_each(|register| known[register] = None);
            (![SP, FP].contains(&load.base))
                .then_some(whole.map_or(Operand::Offset(load.offset as u64), Operand::Address))
        }
        _ => None,
    };
    instructions(code, address).filter_map(operand).collect()
}
