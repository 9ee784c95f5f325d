//! Runs instructions, and keeps each register as a function of the registers at the outset.

use super::Instruction;
use super::operation::{Operation, Transfer, ZERO};
use crate::rule::{FP, Recovery, Rule, SP, Value};
use crate::{Origin, Slot};
use sojourn_model::Registers;

pub(super) const LINK: usize = 30;
/// `mov x8, #139; svc #0`
pub const SIGNAL_RETURNS: &[&[u8]] = &[b"\x68\x11\x80\xd2\x01\0\0\xd4"];

/// A register at the outset, plus an offset.
type Sum = (usize, i64);

#[derive(Clone, Copy, PartialEq, Eq)]
enum RegisterValue {
    Unknown,
    Number(i64),
    Is(Sum),
    LoadedFrom(Sum),
}

fn value((base, offset): Sum) -> Value {
    Value::Register(base as u16, offset)
}

fn slot((base, offset): Sum) -> Option<Slot> {
    let offset = offset.try_into().ok()?;
    [(SP, Slot::Sp(offset)), (FP, Slot::Fp(offset))].into_iter().find(|it| it.0 == base).map(|it| it.1)
}

fn kept() -> impl Iterator<Item = usize> + Clone {
    Registers::CALLEE_SAVED.iter().copied().chain([LINK])
}

#[derive(Clone, Copy)]
pub struct Machine {
    /// The last place takes what is written to the zero register.
    held: [RegisterValue; ZERO + 1],
    /// Where each register's first value was stored, from the first stack pointer.
    stored: [Option<i32>; ZERO],
}

impl Machine {
    pub const fn new() -> Self {
        let (mut held, mut register) = ([RegisterValue::Unknown; _], 0);
        while register < ZERO {
            held[register] = RegisterValue::Is((register, 0));
            register += 1;
        }
        Self { held, stored: [None; _] }
    }

    /// Where a call has just returned.
    pub fn after_call() -> Self {
        let mut machine = Self::new();
        machine.set(LINK, None);
        machine
    }

    fn sum(&self, register: usize, plus: i64) -> Option<Sum> {
        let RegisterValue::Is((first, offset)) = self.held[register] else { return None };
        Some((first, offset.checked_add(plus)?)).filter(|_| register != ZERO)
    }

    fn set(&mut self, register: usize, sum: Option<Sum>) {
        self.held[register] = sum.map_or(RegisterValue::Unknown, RegisterValue::Is);
    }

    fn loaded_from(&self, slot: Sum) -> RegisterValue {
        match kept().find(|&register| self.stored[register].map(|offset| (SP, offset.into())) == Some(slot)) {
            Some(register) => RegisterValue::Is((register, 0)),
            // A call that never returns leads on into the next function, which then loads what it has stored itself.
            None if slot.0 == SP && slot.1 < 0 => RegisterValue::Unknown,
            None => RegisterValue::LoadedFrom(slot),
        }
    }

    fn transfer(&mut self, Transfer { registers, base, offset, step }: Transfer, is_load: bool) {
        let slots = [offset, offset + 8].map(|offset| self.sum(base, offset));
        self.advance(base, step);
        for (register, slot) in registers.into_iter().zip(slots) {
            match (self.sum(register, 0), slot) {
                _ if is_load => {
                    self.held[register] = slot.map_or(RegisterValue::Unknown, |slot| self.loaded_from(slot))
                }
                (Some((first, 0)), Some((SP, offset))) if first < ZERO => {
                    self.stored[first] = self.stored[first].or(offset.try_into().ok())
                }
                _ => {}
            }
        }
    }

    fn advance(&mut self, base: usize, step: i64) {
        if step != 0 {
            self.set(base, self.sum(base, step));
        }
    }

    pub(super) fn execute(&mut self, instruction: Operation) {
        match instruction {
            Operation::Call(_) => {
                (0..=18).chain([LINK]).for_each(|register| self.held[register] = RegisterValue::Unknown);
            }
            Operation::Set { to, value } => self.held[to] = RegisterValue::Number(value as i64),
            Operation::Add { to, from, amount: 0 } if from != ZERO => self.held[to] = self.held[from],
            Operation::Add { to, from, amount } => self.set(to, self.sum(from, amount)),
            Operation::AddRegister { to, from, other, sign } => match self.held[other] {
                RegisterValue::Number(amount) if other != ZERO => {
                    self.set(to, self.sum(from, amount.wrapping_mul(sign)))
                }
                _ => self.set(to, None),
            },
            Operation::Load(transfer) => self.transfer(transfer, true),
            Operation::Store(transfer) => self.transfer(transfer, false),
            Operation::Other { sets, base, step } => {
                self.advance(base, step);
                sets.into_iter().for_each(|register| self.set(register, None));
            }
            _ => {}
        }
    }

    /// Where the value that a register has here was at the outset.
    pub(super) fn origin(&self, register: usize) -> Option<Origin> {
        match self.held[register] {
            RegisterValue::Is((first, 0)) => Some(Origin::Register(first as u8)),
            RegisterValue::LoadedFrom(sum) => slot(sum).map(Origin::Saved),
            _ => None,
        }
    }

    pub(super) fn stack_pointer(&self) -> Option<Slot> {
        slot(self.sum(SP, 0)?)
    }

    /// Loads the frame pointer and the link register from this far above the stack pointer, and pops up to their end.
    pub(super) fn pop_links(&mut self, offset: i64) {
        self.transfer(Transfer { registers: [FP, LINK], base: SP, offset, step: offset + 16 }, true);
    }

    /// The rule at the outset if this is a return, and whether nothing speaks against it.
    pub fn rule_until_return(&self) -> Option<(Rule, bool)> {
        let frame = self.sum(SP, 0).filter(|&(base, offset)| base != SP || offset >= 0)?;
        let recovery = |register: usize| match self.held[register] {
            RegisterValue::LoadedFrom(slot) => Recovery::SavedAt(value(slot)),
            RegisterValue::Is(sum) => Recovery::Is(value(sum)),
            RegisterValue::Unknown | RegisterValue::Number(_) => Recovery::Undefined,
        };
        let is_known = |register| recovery(register) != Recovery::Undefined;
        let rule = || Rule::linked(Some(value(frame)), kept().map(|register| (register, recovery(register))), LINK);
        is_known(LINK).then(|| (rule(), kept().all(is_known)))
    }

    /// No instruction of i386 is decoded here, so nothing changes.
    pub fn on_i386(self) -> Self {
        self
    }

    pub fn has_no_frame(&self) -> bool {
        self.sum(SP, 0) == Some((SP, 0))
    }

    /// The rule here, if the outset was the function's start.
    pub fn rule_since_start(&self) -> Option<Rule> {
        let below_start = |base| self.sum(base, 0).filter(|&(first, offset)| first == SP && offset <= 0);
        let (base, offset) = [SP, FP].into_iter().find_map(|base| Some((base, below_start(base)?.1)))?;
        let recovery = |register: usize| match self.stored[register] {
            Some(slot) => Recovery::SavedAt(Value::Frame(slot.into())),
            None if self.sum(register, 0) == Some((register, 0)) => Recovery::Unchanged,
            None => Recovery::Undefined,
        };
        let (frame, saved) = (value((base, offset.checked_neg()?)), kept().map(|it| (it, recovery(it))));
        (recovery(LINK) != Recovery::Undefined).then(|| Rule::linked(Some(frame), saved, LINK))
    }
}

pub struct Stepper;

impl Stepper {
    pub fn new() -> Self {
        Self
    }

    pub fn run(&mut self, machine: &mut Machine, it: &Instruction) {
        machine.execute(it.operation);
    }
}

/// Every C library's ends with a jump or a trap.
pub fn ends_entry_code(_: &Instruction) -> bool {
    false
}

/// Only the new thread goes on from `clone` to a call through a register.
pub fn starts_a_thread(code: &[Instruction]) -> bool {
    const CLONE: Operation = Operation::Set { to: 8, value: 220 };
    let recent = Vec::from_iter(code.iter().rev().take(10).map(|it| it.operation));
    recent.first() == Some(&Operation::Call(None)) && recent.windows(2).any(|pair| pair == [Operation::Syscall, CLONE])
}
