//! A walk by frame pointers alone, as in perf's `--call-graph fp`.

use crate::step::{Known, Memory};
use crate::{Call, MAX_FRAMES, Spot, Unwound};
use sojourn_binary::Place;
use sojourn_machine::rule::{FP, PC, SP};
use sojourn_model::{ProcessAddress, StackEnd, UserStack};

/// It reads no file, so it can't tell that a function without a frame pointer hides its caller.
pub fn walk_chain(stack: &UserStack<'_>, locate: impl Fn(ProcessAddress) -> Option<Place>) -> Unwound {
    let (memory, mut registers) = (Memory::new(stack), Known::all(stack.registers));
    let leaf = locate(ProcessAddress(stack.registers.0[PC])).unwrap_or(Place::Anonymous);
    let mut calls = vec![Call { place: leaf, function: None }];
    let mut spots = vec![Spot::of(&calls[0], stack.registers.0[PC], registers.value(SP))];
    let end = loop {
        let frame = registers.value(FP);
        registers = match registers.follow_frame_pointer(&memory) {
            _ if calls.len() >= MAX_FRAMES => break StackEnd::CopyEnded,
            // In the leaf's register, a zero may be any variable.
            _ if frame == Some(0) && calls.len() > 1 => break StackEnd::Root,
            Ok(caller) => caller,
            Err(end) => break end,
        };
        let address = registers.value(PC).unwrap_or(0).wrapping_sub(1);
        let Some(place) = locate(ProcessAddress(address)) else { break StackEnd::NoRule };
        let call = Call { place, function: None };
        spots.push(Spot::of(&call, address, registers.value(SP)));
        calls.push(call);
    };
    Unwound { calls, spots, named: Vec::new(), end, missing: memory.missing() }
}
