//! How generated code gets back to its caller.

use sojourn_model::{Registers, StackEnd};

/// An address, by the value that a register has where the code stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    Sp(i32),
    Fp(i32),
    /// That in another register.
    In(u8),
}

/// Where a value is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Register(u8),
    Saved(Slot),
}

impl Origin {
    pub(crate) const FRAME_POINTER: Self = Self::Register(Registers::FRAME_POINTER as u8);
}

/// Where to find the caller's registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exit {
    pub return_address: Origin,
    pub frame_pointer: Origin,
    pub stack_pointer: Slot,
    /// It follows a frame pointer that may be an outer frame's.
    pub may_skip: bool,
}

pub struct Caller {
    pub pc: u64,
    pub sp: u64,
    pub fp: Option<u64>,
}

impl Exit {
    /// By the frame pointer, for a frame that begins with its links.
    pub const CHAIN: Self = Self {
        return_address: Origin::Saved(Slot::Fp(8)),
        frame_pointer: Origin::Saved(Slot::Fp(0)),
        stack_pointer: Slot::Fp(16),
        may_skip: false,
    };
    pub(crate) const PERHAPS_CHAIN: Self = Self { may_skip: true, ..Self::CHAIN };
    /// For a function's first instruction.
    pub const AT_ENTRY: Self = match Registers::LINK {
        Some(link) => Self::frameless(Origin::Register(link as u8), Slot::Sp(0)),
        None => Self::frameless(Origin::Saved(Slot::Sp(0)), Slot::Sp(8)),
    };

    /// The frame pointer is still the caller's.
    pub(crate) const fn frameless(return_address: Origin, stack_pointer: Slot) -> Self {
        Self { return_address, frame_pointer: Origin::FRAME_POINTER, stack_pointer, may_skip: false }
    }

    /// For a whole frame of this size that begins with its links.
    pub fn of_frame(bytes: u64) -> Option<Self> {
        let top = i32::try_from(bytes).ok().filter(|&top| top >= 16)?;
        let [return_address, frame_pointer] = [8, 16].map(|below| Origin::Saved(Slot::Sp(top - below)));
        Some(Self { return_address, frame_pointer, stack_pointer: Slot::Sp(top), may_skip: false })
    }

    /// `register` gives those that are known, and `word` reads the stack.
    pub fn follow(
        self,
        register: impl Fn(usize) -> Option<u64>,
        word: impl Fn(u64) -> Option<u64>,
    ) -> Result<Caller, StackEnd> {
        let known = |number| register(number).ok_or(StackEnd::NoRule);
        let address = |slot| match slot {
            Slot::Sp(offset) => Ok(known(Registers::STACK_POINTER)?.wrapping_add_signed(offset.into())),
            Slot::Fp(offset) => Ok(known(Registers::FRAME_POINTER)?.wrapping_add_signed(offset.into())),
            Slot::In(number) => known(number.into()),
        };
        let value = |origin| match origin {
            Origin::Register(number) => known(number.into()),
            Origin::Saved(slot) => word(address(slot)?).ok_or(StackEnd::CopyEnded),
        };
        if let Origin::Saved(slot) = self.return_address
            && address(slot)? < known(Registers::STACK_POINTER)?
        {
            return Err(StackEnd::BadRule);
        }
        let fp = match self.frame_pointer {
            Origin::Register(number) => register(number.into()),
            saved => Some(value(saved)?),
        };
        Ok(Caller { pc: Registers::return_address(value(self.return_address)?), sp: address(self.stack_pointer)?, fp })
    }
}
