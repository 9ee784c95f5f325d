//! How a walk hands frames that it can't follow to the runtime that made them.

use crate::Call;
use sojourn_binary::Place;
use sojourn_model::{SharedFrame, StackEnd};

/// Where a frame stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cursor {
    pub pc: u64,
    pub sp: u64,
    pub fp: Option<u64>,
    /// It was stopped at `pc`. Otherwise that is a return address.
    pub was_interrupted: bool,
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
    pub is_in_elf: bool,
}

impl Spot {
    pub(crate) fn of(call: &Call, address: u64, sp: Option<u64>) -> Self {
        let function = match (&call.place, call.function) {
            (Place::InFile(_, offset), Some(start)) => Some(address.wrapping_sub(offset.0.wrapping_sub(start.0))),
            _ => None,
        };
        Self { address, sp: sp.unwrap_or(0), function, is_in_elf: is_in_elf(&call.place) }
    }
}

pub(crate) fn is_in_elf(place: &Place) -> bool {
    matches!(place, Place::InFile(binary, _) if binary.layout().is_some())
}

/// Is offered each frame, with whether it lies in an ELF file.
pub type Guest<'a> = &'a mut dyn FnMut(Cursor, bool) -> Option<Run>;
