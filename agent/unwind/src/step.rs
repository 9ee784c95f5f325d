//! One step up the stack.

use crate::cfi::Bytes;
use gimli::{Encoding, EvaluationResult, Expression, Format, LittleEndian};
use sojourn_machine::rule::{FP, PC, Recovery, Rule, SP, Value, from_i386};
use sojourn_model::{IS_ARM64, ProcessAddress, Registers, StackEnd, UserStack};
use std::cell::Cell;

const MAX_OPERATIONS: u32 = 256;
/// The most bytes that a function on i386 skips to align its stack.
const MAX_REALIGNMENT: u64 = 128;

/// A snapshot, and what was last missed in it.
pub(crate) struct Memory<'a> {
    pub stack: &'a UserStack<'a>,
    missing: Cell<Option<ProcessAddress>>,
}

impl<'a> Memory<'a> {
    pub fn new(stack: &'a UserStack<'a>) -> Self {
        Self { stack, missing: Cell::new(None) }
    }

    pub fn missing(&self) -> Option<ProcessAddress> {
        self.missing.get()
    }

    fn miss(&self, address: u64) -> StackEnd {
        self.missing.set(Some(ProcessAddress(address)));
        StackEnd::CopyEnded
    }

    fn load(&self, address: u64, size: usize) -> Result<u64, StackEnd> {
        let mut word = [0; 8];
        let part = word.get_mut(..size).ok_or(StackEnd::BadRule)?;
        part.copy_from_slice(self.stack.read(address, size).ok_or_else(|| self.miss(address))?);
        Ok(u64::from_le_bytes(word))
    }

    pub fn word_bytes(&self) -> u64 {
        if self.stack.is_32_bit { 4 } else { 8 }
    }

    pub fn word(&self, address: u64) -> Result<u64, StackEnd> {
        if self.stack.is_32_bit {
            return self.load(address, 4);
        }
        self.stack.word(address).ok_or_else(|| self.miss(address))
    }

    /// The caller's stack pointer, for an i386 frame. To align its stack, as `main` does, GCC has a function push a
    /// copy of its return address further down, and save that stack pointer among its first registers.
    fn above_i386_frame(&self, frame: u64, return_address: u64) -> u64 {
        let usual = frame.wrapping_add(8);
        let is_it = |saved: &u64| {
            (4..=MAX_REALIGNMENT).contains(&saved.wrapping_sub(usual))
                && self.word(saved.wrapping_sub(4)) == Ok(return_address)
        };
        let saved = (1..=4).filter_map(|nth| self.stack.read(frame.wrapping_sub(4 * nth), 4)?.first_chunk().copied());
        saved.map(|bytes| u32::from_le_bytes(bytes).into()).find(is_it).unwrap_or(usual)
    }
}

/// A frame's registers, as far as they could be recovered.
#[derive(Clone, Copy, Default)]
pub(crate) struct Known {
    registers: Registers,
    /// A bit for each.
    are_known: u64,
}

/// The registers that a rule gives a caller anew.
#[derive(Default)]
pub(crate) struct Changes {
    pub values: Known,
    /// A bit for each.
    are_changed: u64,
}

impl Changes {
    fn set(&mut self, register: usize, value: Option<u64>) {
        self.values.set(register, value);
        self.are_changed |= 1 << register;
    }
}

impl Known {
    pub fn all(registers: Registers) -> Self {
        Self { registers, are_known: u64::MAX }
    }

    pub fn value(&self, register: usize) -> Option<u64> {
        self.registers.0.get(register).copied().filter(|_| self.are_known >> register & 1 == 1)
    }

    fn set(&mut self, register: usize, value: Option<u64>) {
        self.registers.0[register] = value.unwrap_or(0);
        self.are_known = self.are_known & !(1 << register) | u64::from(value.is_some()) << register;
    }

    pub fn with(mut self, register: usize, value: Option<u64>) -> Self {
        self.set(register, value);
        self
    }

    pub fn with_link(self, value: Option<u64>) -> Self {
        Registers::LINK.map_or(self, |link| self.with(link, value))
    }

    fn get(&self, register: usize) -> Result<u64, StackEnd> {
        self.value(register).ok_or(StackEnd::BadRule)
    }

    /// On arm64 the frame pointers give no stack pointer. But the rule says how far from that the register points.
    pub fn anchored(self, rule: &Rule) -> Self {
        let by_frame_pointer = || {
            let Some((_, Recovery::SavedAt(slot))) = rule.registers.iter().find(|it| usize::from(it.0) == FP) else {
                return None;
            };
            let distance = match (slot, rule.frame_address.as_ref()?) {
                (_, Value::Register(base, _)) if usize::from(*base) == FP => 0,
                (Value::Register(base, offset), _) if usize::from(*base) == SP => *offset,
                (Value::Frame(offset), Value::Register(base, size)) if usize::from(*base) == SP => {
                    size.wrapping_add(*offset)
                }
                _ => return None,
            };
            self.value(FP)?.checked_add_signed(distance.wrapping_neg())
        };
        self.with(SP, self.value(SP).or_else(by_frame_pointer))
    }

    /// The caller's registers.
    pub fn follow(&self, rule: &Rule, memory: &Memory<'_>, was_interrupted: bool) -> Result<Self, StackEnd> {
        let (mut registers, mut changes) = (if IS_ARM64 { self.anchored(rule) } else { *self }, Changes::default());
        registers.find_changes(rule, memory, was_interrupted, &mut changes)?;
        registers.apply(&changes);
        registers.unless_outermost()
    }

    /// Even scratch registers stay. A rule names one only where its author knows that no callee changes it.
    pub fn apply(&mut self, changes: &Changes) {
        let mut left = changes.are_changed;
        while left != 0 {
            let register = left.trailing_zeros() as usize;
            self.registers.0[register] = changes.values.registers.0[register];
            left &= left - 1;
        }
        self.are_known = self.are_known & !changes.are_changed | changes.values.are_known;
    }

    /// The first function of a thread or a fiber may be jumped to, with zeros where a call would have left its links.
    fn unless_outermost(self) -> Result<Self, StackEnd> {
        if [self.value(PC), self.value(FP)] == [Some(0); 2] { Err(StackEnd::Root) } else { Ok(self) }
    }

    /// It needs the stack pointer. `caller` must be empty.
    pub fn find_changes(
        &self,
        rule: &Rule,
        memory: &Memory<'_>,
        was_interrupted: bool,
        caller: &mut Changes,
    ) -> Result<(), StackEnd> {
        let return_address = rule.registers.iter().find(|(register, _)| usize::from(*register) == PC);
        match return_address {
            Some((_, Recovery::Undefined)) => return Err(StackEnd::Root),
            Some((_, Recovery::Unchanged)) | None => return Err(StackEnd::BadRule),
            Some(_) => {}
        }
        let sp = self.get(SP)?;
        let frame_address = rule.frame_address.as_ref().ok_or(StackEnd::BadRule)?;
        let frame = self.compute(frame_address, None, memory)?;
        // A caller may be on another stack, but then no offset from the stack pointer leads there.
        if frame < sp
            && matches!(frame_address, Value::Register(base, _) if usize::from(*base) == SP || rule.looks_ahead)
        {
            return Err(StackEnd::BadRule);
        }

        caller.set(SP, Some(frame));
        for (register, recovery) in &rule.registers {
            let register = usize::from(*register);
            let saved_at = |slot: u64| match slot < sp && register != PC {
                true if rule.looks_ahead => self.get(register),
                // An epilogue has popped it already, and perf's copy has nothing below the stack pointer.
                true if was_interrupted => memory.word(slot).or_else(|_| self.get(register)),
                _ => memory.word(slot),
            };
            let value = match recovery {
                Recovery::Undefined => Err(StackEnd::BadRule),
                Recovery::Unchanged => self.get(register),
                Recovery::Is(value) => self.compute(value, Some(frame), memory),
                Recovery::SavedAt(value) => self.compute(value, Some(frame), memory).and_then(saved_at),
            };
            caller.set(register, if register == PC { Some(Registers::return_address(value?)) } else { value.ok() });
        }
        // It would give the same frame for ever.
        if (caller.values.value(SP), caller.values.value(PC)) == (self.value(SP), self.value(PC)) {
            Err(StackEnd::BadRule)
        } else {
            Ok(())
        }
    }

    pub fn follow_frame_pointer(&self, memory: &Memory<'_>) -> Result<Self, StackEnd> {
        let frame =
            self.value(FP).filter(|&frame| frame != 0 && frame % memory.word_bytes() == 0).ok_or(StackEnd::NoRule)?;
        let ([next, return_address], above) = if memory.stack.is_32_bit {
            let link = [memory.word(frame)?, memory.word(frame.wrapping_add(4))?];
            (link, Some(memory.above_i386_frame(frame, link[1])))
        } else {
            (memory.stack.link(frame).ok_or_else(|| memory.miss(frame))?, frame.checked_add(16))
        };
        let caller = Self::default().with(FP, Some(next)).with(PC, Some(Registers::return_address(return_address)));
        // On arm64 the two words may lie anywhere in the frame.
        let caller = caller.with(SP, above.filter(|_| !IS_ARM64));
        if next == frame { Err(StackEnd::NoRule) } else { caller.unless_outermost() }
    }

    #[inline]
    fn compute(&self, value: &Value, frame: Option<u64>, memory: &Memory<'_>) -> Result<u64, StackEnd> {
        match value {
            Value::Register(register, offset) => Ok(self.get((*register).into())?.wrapping_add_signed(*offset)),
            Value::Frame(offset) => Ok(frame.ok_or(StackEnd::BadRule)?.wrapping_add_signed(*offset)),
            Value::Expression(bytes) => self.evaluate(bytes, frame, memory),
        }
    }

    #[cold]
    fn evaluate(&self, bytes: &[u8], frame: Option<u64>, memory: &Memory<'_>) -> Result<u64, StackEnd> {
        let encoding = Encoding { address_size: memory.word_bytes() as u8, format: Format::Dwarf32, version: 4 };
        let mut evaluation = Expression(Bytes::new(bytes, LittleEndian)).evaluation(encoding);
        evaluation.set_max_iterations(MAX_OPERATIONS);
        if let Some(frame) = frame {
            evaluation.set_initial_value(frame);
        }
        let mut state = evaluation.evaluate();
        loop {
            state = match state.map_err(|_| StackEnd::BadRule)? {
                EvaluationResult::Complete => {
                    return evaluation
                        .value_result()
                        .and_then(|value| value.to_u64(u64::MAX).ok())
                        .ok_or(StackEnd::BadRule);
                }
                EvaluationResult::RequiresRegister { register, .. } => {
                    let number = if memory.stack.is_32_bit { from_i386(register.0) } else { Some(register.0) };
                    let value = self.get(number.ok_or(StackEnd::BadRule)?.into())?;
                    evaluation.resume_with_register(gimli::Value::Generic(value))
                }
                EvaluationResult::RequiresMemory { address, size, .. } => {
                    evaluation.resume_with_memory(gimli::Value::Generic(memory.load(address, size.into())?))
                }
                _ => return Err(StackEnd::BadRule),
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use sojourn_model::StackCopy;

    fn stack(words: &[u64]) -> UserStack<'static> {
        let mut registers = Registers::default();
        registers.0[SP] = 0x1000;
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        let copies = vec![StackCopy { base: ProcessAddress(0x1000), bytes: bytes.into(), holes: 0 }];
        UserStack { registers, copies, ..UserStack::default() }
    }

    fn follow(frame_address: Value, return_address: Recovery, stack: &UserStack<'_>) -> Result<u64, StackEnd> {
        let registers = [(PC as u8, return_address)].into();
        let rule = Rule { frame_address: Some(frame_address), registers, ..Rule::default() };
        Known::all(stack.registers).follow(&rule, &Memory::new(stack), true)?.get(PC)
    }

    #[test]
    fn each_way_to_stop_has_its_own_reason() {
        let (stack, saved) = (stack(&[1, 0xabc]), || Recovery::SavedAt(Value::Frame(-8)));
        let sp_plus = |offset| Value::Register(SP as u16, offset);
        assert_eq!(follow(sp_plus(16), saved(), &stack), Ok(0xabc));
        assert_eq!(follow(sp_plus(16), Recovery::Undefined, &stack), Err(StackEnd::Root));
        assert_eq!(follow(sp_plus(24), saved(), &stack), Err(StackEnd::CopyEnded));
        assert_eq!(follow(sp_plus(-8), saved(), &stack), Err(StackEnd::BadRule));
        assert_eq!(
            Known::all(stack.registers).follow_frame_pointer(&Memory::new(&stack)).err(),
            Some(StackEnd::NoRule)
        );
    }

    #[test]
    fn an_expression_reads_the_copy_and_an_endless_one_is_stopped() {
        let (stack, saved) = (stack(&[0x1010, 0xabc]), || Recovery::SavedAt(Value::Frame(-8)));
        // DW_OP_breg7 0; DW_OP_deref
        assert_eq!(follow(Value::Expression([0x77, 0, 0x06].into()), saved(), &stack), Ok(0xabc));
        // DW_OP_skip -3
        assert_eq!(follow(Value::Expression([0x2f, 0xfd, 0xff].into()), saved(), &stack), Err(StackEnd::BadRule));
    }

    proptest! {
        #[test]
        fn any_expression_yields_a_copied_word_or_a_reason(bytes in proptest::collection::vec(any::<u8>(), 0..24)) {
            let result = follow(Value::Expression(bytes.into()), Recovery::SavedAt(Value::Frame(-8)), &stack(&[u64::MAX; 8]));
            prop_assert!(matches!(result, Ok(u64::MAX) | Err(StackEnd::BadRule | StackEnd::CopyEnded)), "{result:?}");
        }
    }
}
