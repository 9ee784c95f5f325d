//! How to get from one instruction's frame to its caller's.

use sojourn_model::{IS_ARM64, Registers};

pub const SP: usize = Registers::STACK_POINTER;
pub const FP: usize = Registers::FRAME_POINTER;
pub const PC: usize = Registers::PROGRAM_COUNTER;

/// The number of the x86-64 register that holds i386's register of this DWARF number.
pub fn from_i386(register: u16) -> Option<u16> {
    [0, 2, 1, 3, 7, 6, 4, 5, 16].get(usize::from(register)).copied()
}

/// A value that is computed from the callee's registers.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    Register(u16, i64),
    /// The frame address plus this.
    Frame(i64),
    Expression(Box<[u8]>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Recovery {
    Undefined,
    Unchanged,
    Is(Value),
    SavedAt(Value),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Rule {
    /// Absent if the entry is malformed.
    pub frame_address: Option<Value>,
    pub registers: Box<[(u8, Recovery)]>,
    /// The "caller" was interrupted by a signal.
    pub is_signal_frame: bool,
    /// It may name slots below the stack pointer that the function has yet to fill.
    pub looks_ahead: bool,
}

impl Rule {
    /// On x86, that of a function whose return address lies `offset` above `register`, and has `word` bytes.
    pub fn returning_from(
        register: usize,
        offset: i64,
        word: i64,
        saved: impl IntoIterator<Item = (usize, Recovery)>,
    ) -> Self {
        let registers = saved.into_iter().chain([(PC, Recovery::SavedAt(Value::Frame(-word)))]);
        Self {
            frame_address: Some(Value::Register(register as u16, offset.wrapping_add(word))),
            registers: registers.map(|(register, recovery)| (register as u8, recovery)).collect(),
            ..Self::default()
        }
    }

    /// On arm64. The return address is the `link` register's value at the entry, which is still there unless `saved`
    /// says otherwise.
    pub fn linked(
        frame_address: Option<Value>,
        saved: impl IntoIterator<Item = (usize, Recovery)>,
        link: usize,
    ) -> Self {
        let mut registers: Vec<_> = saved.into_iter().map(|(register, recovery)| (register as u8, recovery)).collect();
        let return_address = match registers.extract_if(.., |(register, _)| usize::from(*register) == link).last() {
            None | Some((_, Recovery::Unchanged)) => Recovery::Is(Value::Register(link as u16, 0)),
            Some((_, recovery)) => recovery,
        };
        // The call has overwritten the caller's own.
        registers.extend([(PC as u8, return_address), (link as u8, Recovery::Undefined)]);
        Self { frame_address, registers: registers.into(), ..Self::default() }
    }

    /// That of the code which a signal's handler returns to, where the stack pointer is at the kernel's frame.
    pub fn signal_return() -> Self {
        const ORDER_ON_X86_64: [u8; 17] = [8, 9, 10, 11, 12, 13, 14, 15, 5, 4, 6, 3, 1, 0, 2, 7, 16];
        let (first, order) = if IS_ARM64 { (312, (0..=PC as u8).collect()) } else { (40, ORDER_ON_X86_64.to_vec()) };
        Self::restoring(order.into_iter().zip((first..).step_by(8)))
    }

    /// The same on i386, where the kernel's `sigcontext` lies `context` bytes above the stack pointer.
    pub fn signal_return_on_i386(context: u8) -> Self {
        // Four segment registers come first, and two words about the trap lie before the program counter.
        const WORD_OF: [(u8, i64); 9] = [(5, 4), (4, 5), (6, 6), (7, 7), (3, 8), (1, 9), (2, 10), (0, 11), (16, 14)];
        Self::restoring(WORD_OF.into_iter().map(|(register, word)| (register, i64::from(context) + 4 * word)))
    }

    /// Each register comes with its offset from the stack pointer.
    fn restoring(slots: impl Iterator<Item = (u8, i64)>) -> Self {
        let registers =
            slots.map(|(register, offset)| (register, Recovery::SavedAt(Value::Register(SP as u16, offset)))).collect();
        Self {
            frame_address: Some(Value::Register(SP as u16, 0)),
            registers,
            is_signal_frame: true,
            looks_ahead: false,
        }
    }

    pub fn weight(&self) -> usize {
        let expression = |value: &Value| if let Value::Expression(bytes) = value { bytes.len() } else { 0 };
        let recovery = |(_, recovery): &(u8, Recovery)| match recovery {
            Recovery::Is(value) | Recovery::SavedAt(value) => expression(value),
            _ => 0,
        };
        size_of_val(&*self.registers)
            + self.frame_address.iter().map(expression).chain(self.registers.iter().map(recovery)).sum::<usize>()
    }
}
