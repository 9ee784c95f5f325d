//! A compiled method, whether the JIT or ReadyToRun made it.

use super::bytes::{Source, partition_point};
use sojourn_machine::dotnet::{self, FUNCTION_BYTES, MAX_UNWIND_BYTES};
use sojourn_process::Memory;
use std::ops::Range;

/// A method's body, or one of its exception handlers, which have frames of their own.
pub struct Function {
    pub range: Range<u64>,
    pub unwind: Vec<u8>,
}

/// An array of `RUNTIME_FUNCTION`s, in the order of their addresses, which count from `base`.
#[derive(Clone, Copy)]
pub struct Functions {
    pub table: u64,
    pub count: u32,
    pub base: u64,
}

impl Functions {
    fn entry(self, memory: &Memory, index: u32) -> Option<[u32; FUNCTION_BYTES / 4]> {
        memory.read(self.table + u64::from(index) * FUNCTION_BYTES as u64)
    }

    pub fn start(self, memory: &Memory, index: u32) -> Option<u64> {
        Some(self.base + u64::from(self.entry(memory, index)?[0]))
    }

    /// The function that holds `address`, with its index.
    pub fn find(self, memory: &Memory, address: u64) -> Option<(u32, Function)> {
        let index = partition_point(self.count, |index| Some(self.start(memory, index)? <= address))?.checked_sub(1)?;
        let entry = self.entry(memory, index)?;
        let unwind = memory.some(self.base + u64::from(*entry.last()?), MAX_UNWIND_BYTES);
        let start = self.base + u64::from(entry[0]);
        let range = start..start + u64::from(dotnet::length(&entry, &unwind)?);
        range.contains(&address).then_some((index, Function { range, unwind }))
    }
}

#[derive(Clone, Copy)]
pub enum DebugInfo {
    /// Behind the pointer at this address.
    OfJit(u64),
    /// In the image at `base`, with this header, for the function with this index.
    ReadyToRun { base: u64, header: u64, index: u32 },
}

/// One compilation of a method.
pub struct Compiled {
    pub start: u64,
    /// Its `MethodDesc`, if that was found.
    pub method: Option<u64>,
    pub function: Function,
    pub debug_info: DebugInfo,
    /// Where its section begins, if the runtime may free this code.
    pub collectible_in: Option<u64>,
}

pub enum Code {
    Method(Compiled),
    Stub,
    /// The address lies in a collectible heap, and in no method.
    Freed,
}
