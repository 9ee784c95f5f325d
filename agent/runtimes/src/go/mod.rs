//! Go's goroutines and its heap profile. No symbol is needed: the runtime's own code has the addresses of its variables,
//! and its descriptors of types have the offsets of their fields.

mod code;
mod goroutines;
mod heap;
mod types;

pub use heap::{Heap, HeapGroup};

pub(crate) use code::{Build, Program};
pub(crate) use goroutines::Goroutines;
