//! How a walk hands frames that it can't follow to the runtime that made them.

use crate::Call;
use sojourn_binary::Place;
use sojourn_machine::{Caller, Exit};
use sojourn_model::{Registers, SharedFrame, StackEnd, UserStack};

/// Where a frame stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cursor {
    pub pc: u64,
    pub sp: u64,
    pub fp: Option<u64>,
    /// It was stopped at `pc`. Otherwise that is a return address.
    pub was_interrupted: bool,
}

impl Cursor {
    /// Only the innermost frame has them all.
    pub fn register(self, number: usize, stack: &UserStack<'_>) -> Option<u64> {
        let all = &stack.registers.0;
        let is_leaf = self.was_interrupted
            && self.pc == all[Registers::PROGRAM_COUNTER]
            && self.sp == all[Registers::STACK_POINTER];
        match number {
            Registers::STACK_POINTER => Some(self.sp),
            Registers::FRAME_POINTER => self.fp,
            _ => all.get(number).copied().filter(|_| is_leaf),
        }
    }

    /// Its caller.
    pub fn follow(self, exit: Exit, stack: &UserStack<'_>) -> Result<Self, StackEnd> {
        let Caller { pc, sp, fp } =
            exit.follow(|number| self.register(number, stack), |address| stack.word(address))?;
        Ok(Self { pc, sp, fp, was_interrupted: false })
    }
}

#[derive(Clone, Debug)]
pub enum Found {
    Named(SharedFrame),
    /// An instruction that is to be named as native code is: by its file's symbols, or not at all.
    Native(u64),
}

/// Frames in a row that a runtime has followed.
pub struct Run {
    /// Leaf first.
    pub frames: Vec<Found>,
    /// The frame from which the walk goes on, or why it can't.
    pub caller: Result<Cursor, StackEnd>,
}

/// Where one of a walk's frames lies in its process.
#[derive(Clone, Copy, Debug, Default)]
pub struct Spot {
    /// The instruction that ran, or the last byte of the call. 0 for a frame that has its name.
    pub address: u64,
    /// 0 if unknown.
    pub sp: u64,
    /// Where its function begins, if the unwind tables tell.
    pub function: Option<u64>,
    /// 0 if they don't.
    pub function_size: u64,
    pub is_in_elf: bool,
}

impl Spot {
    pub(crate) fn of(call: &Call, address: u64, sp: Option<u64>) -> Self {
        let function = match (&call.place, call.function) {
            (Place::InFile(_, offset), Some(start)) => Some(address.wrapping_sub(offset.0.wrapping_sub(start.0))),
            _ => None,
        };
        Self { address, sp: sp.unwrap_or(0), function, function_size: 0, is_in_elf: is_in_elf(&call.place) }
    }
}

pub(crate) fn is_in_elf(place: &Place) -> bool {
    matches!(place, Place::InFile(binary, _) if binary.layout().is_some())
}

/// Is offered each frame, with whether it lies in an ELF file.
pub type Guest<'a> = &'a mut dyn FnMut(Cursor, bool) -> Option<Run>;
