//! x86-64, whose instructions `iced-x86` decodes.

pub mod dotnet;
pub mod fields;
pub mod frames;
pub mod go;
pub mod hotspot;
mod instruction;
pub mod linking;
pub mod v8;

pub use instruction::{CALL_BYTES, CALL_LENGTHS, Instruction, ends_with_call};
