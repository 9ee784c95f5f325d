//! Runs instructions, and keeps each register as a function of the registers at the outset.

use super::instruction::number;
use crate::Flow;
use crate::rule::{FP, Recovery, Rule, SP, Value};
use iced_x86::{Instruction, InstructionInfoFactory, InstructionInfoOptions};
use iced_x86::{Mnemonic, OpAccess, OpKind, Register};
use sojourn_model::Registers;

/// `mov $15, %rax; syscall`, and the same with `%eax`.
pub const SIGNAL_RETURNS: &[&[u8]] = &[b"\x48\xc7\xc0\x0f\0\0\0\x0f\x05", b"\xb8\x0f\0\0\0\x0f\x05"];

/// `ebx`, `esi`, `edi` and `ebp`.
const CALLEE_SAVED_ON_I386: &[usize] = &[3, 4, 5, 6];

/// A register at the outset, plus an offset.
type Sum = (usize, i64);

#[derive(Clone, Copy, PartialEq, Eq)]
enum RegisterValue {
    Unknown,
    Is(Sum),
    LoadedFrom(Sum),
}

#[derive(Clone, Copy)]
pub struct Machine {
    held: [RegisterValue; 16],
    /// Where each register's first value was pushed, from the first stack pointer.
    pushed: [Option<i32>; 16],
    /// The highest stack pointer at a call.
    at_call: Option<Sum>,
    is_32_bit: bool,
}

impl Machine {
    pub fn new() -> Self {
        Self {
            held: std::array::from_fn(|register| RegisterValue::Is((register, 0))),
            pushed: [None; 16],
            at_call: None,
            is_32_bit: false,
        }
    }

    /// Where a call has just returned.
    pub fn after_call() -> Self {
        Self { at_call: Some((SP, 0)), ..Self::new() }
    }

    pub fn on_i386(self) -> Self {
        Self { is_32_bit: true, ..self }
    }

    fn word(&self) -> i64 {
        if self.is_32_bit { 4 } else { 8 }
    }

    fn callee_saved(&self) -> &'static [usize] {
        if self.is_32_bit { CALLEE_SAVED_ON_I386 } else { Registers::CALLEE_SAVED }
    }

    /// An immediate or a displacement, which wraps at the size of a word.
    fn signed(&self, value: u64) -> i64 {
        if self.is_32_bit { (value as i32).into() } else { value as i64 }
    }

    /// Its number, unless it is only a part of a general register.
    fn whole(&self, register: Register) -> Option<usize> {
        number(register).filter(|_| if self.is_32_bit { register.is_gpr32() } else { register.is_gpr64() })
    }

    fn sum(&self, register: usize, plus: i64) -> Option<Sum> {
        let RegisterValue::Is((first, offset)) = self.held[register] else { return None };
        Some((first, offset.checked_add(plus)?))
    }

    fn memory_operand(&self, it: &Instruction) -> Option<Sum> {
        let is_plain = it.memory_index() == Register::None && !it.has_segment_prefix();
        self.sum(self.whole(it.memory_base()).filter(|_| is_plain)?, self.signed(it.memory_displacement64()))
    }

    fn execute(&mut self, it: &Instruction, factory: &mut InstructionInfoFactory) {
        let (is, loaded) =
            (|sum: Option<Sum>| sum.map_or(RegisterValue::Unknown, RegisterValue::Is), RegisterValue::LoadedFrom);
        let target = self.whole(it.op0_register());
        let immediate = it.try_immediate(1).ok().map(|value| self.signed(value));
        match (it.mnemonic(), target, immediate) {
            // This is how i386 code learns its own address.
            (Mnemonic::Call, ..) if self.is_32_bit && it.is_call_near() && it.near_branch_target() == it.next_ip() => {
                self.held[SP] = is(self.sum(SP, -4))
            }
            (Mnemonic::Call, ..) => {
                let here = self.sum(SP, 0);
                self.at_call = here.max(self.at_call.filter(|last| here.is_some_and(|here| here.0 == last.0)));
                let kept = self.callee_saved();
                let is_scratch = |register: &usize| *register != SP && !kept.contains(register);
                (0..16).filter(is_scratch).for_each(|register| self.held[register] = RegisterValue::Unknown);
            }
            (Mnemonic::Leave, ..) => {
                (self.held[SP], self.held[FP]) =
                    (is(self.sum(FP, self.word())), self.sum(FP, 0).map_or(RegisterValue::Unknown, loaded))
            }
            (
                Mnemonic::Push
                | Mnemonic::Pushfd
                | Mnemonic::Pushfq
                | Mnemonic::Pop
                | Mnemonic::Popfd
                | Mnemonic::Popfq,
                ..,
            ) => {
                let (top, next) = (self.sum(SP, 0), self.sum(SP, it.stack_pointer_increment().into()));
                self.held[SP] = is(next);
                match (it.mnemonic(), target, next) {
                    (Mnemonic::Pop, Some(register), _) => {
                        self.held[register] = top.map_or(RegisterValue::Unknown, loaded)
                    }
                    (_, Some(register), Some((SP, offset))) if self.sum(register, 0) == Some((register, 0)) => {
                        self.pushed[register] = self.pushed[register].or(offset.try_into().ok())
                    }
                    _ => {}
                }
            }
            (Mnemonic::Add, Some(register), Some(value)) => self.held[register] = is(self.sum(register, value)),
            (Mnemonic::Sub, Some(register), Some(value)) => {
                self.held[register] = is(self.sum(register, value.wrapping_neg()))
            }
            (Mnemonic::Lea, Some(register), _) => self.held[register] = is(self.memory_operand(it)),
            (Mnemonic::Mov, Some(register), None) => {
                self.held[register] = match it.op1_kind() {
                    OpKind::Memory => self.memory_operand(it).map_or(RegisterValue::Unknown, loaded),
                    _ => self.whole(it.op1_register()).map_or(RegisterValue::Unknown, |source| self.held[source]),
                }
            }
            _ => {
                for used in factory.info_options(it, InstructionInfoOptions::NO_MEMORY_USAGE).used_registers() {
                    let is_written = !matches!(used.access(), OpAccess::Read | OpAccess::CondRead | OpAccess::None);
                    if let Some(register) = number(used.register()).filter(|_| is_written) {
                        self.held[register] = RegisterValue::Unknown;
                    }
                }
            }
        }
    }

    /// The rule at the outset if this is a return, and whether nothing speaks against it.
    pub fn rule_until_return(&self) -> Option<(Rule, bool)> {
        let (base, offset) = self.sum(SP, 0).filter(|&(base, offset)| base != SP || offset >= 0)?;
        let saved = self.callee_saved().iter().map(|&register| match self.held[register] {
            RegisterValue::LoadedFrom((base, offset)) => {
                (register, Recovery::SavedAt(Value::Register(base as u16, offset)))
            }
            RegisterValue::Is((base, offset)) => (register, Recovery::Is(Value::Register(base as u16, offset))),
            RegisterValue::Unknown => (register, Recovery::Undefined),
        });
        // A call that never returns leads on into the next function, which then seems to have made it with no frame.
        let fell_through = self.at_call.is_some_and(|at_call| at_call.0 == base && at_call.1 >= offset);
        let is_clean = !fell_through && saved.clone().all(|(_, recovery)| recovery != Recovery::Undefined);
        Some((Rule { looks_ahead: true, ..Rule::returning_from(base, offset, self.word(), saved) }, is_clean))
    }

    pub fn has_no_frame(&self) -> bool {
        self.sum(SP, 0) == Some((SP, 0))
    }

    /// The rule here, if the outset was the function's start.
    pub fn rule_since_start(&self) -> Option<Rule> {
        let below_start = |base| self.sum(base, 0).filter(|&(first, offset)| first == SP && offset <= 0);
        let (base, offset) = [SP, FP].into_iter().find_map(|base| Some((base, below_start(base)?.1)))?;
        let saved = self.callee_saved().iter().map(|&register| match self.pushed[register] {
            Some(slot) => (register, Recovery::SavedAt(Value::Frame(i64::from(slot) - self.word()))),
            None if self.sum(register, 0) == Some((register, 0)) => (register, Recovery::Unchanged),
            None => (register, Recovery::Undefined),
        });
        Some(Rule::returning_from(base, offset.checked_neg()?, self.word(), saved))
    }
}

pub struct Stepper(InstructionInfoFactory);

impl Stepper {
    pub fn new() -> Self {
        Self(InstructionInfoFactory::new())
    }

    pub fn run(&mut self, machine: &mut Machine, it: &super::Instruction) {
        machine.execute(&it.0, &mut self.0);
    }
}

/// musl's calls the function that follows it.
pub fn ends_entry_code(it: &super::Instruction) -> bool {
    matches!(it.flow(), Flow::Call(Some(target)) if target.wrapping_sub(it.next()) < 16)
}

/// Whether these end in a `clone` that clears the frame pointer.
pub fn starts_a_thread(code: &[super::Instruction]) -> bool {
    let recent = code.iter().rev().take(8).take_while(|it| !it.flow().ends_a_path());
    let clears_chain = |it: &Instruction| {
        it.mnemonic() == Mnemonic::Xor
            && [it.op0_register(), it.op1_register()].map(Register::full_register) == [Register::RBP; 2]
    };
    recent.skip_while(|it| !clears_chain(&it.0)).any(super::Instruction::is_system_call)
}
