//! arm64. Of its instructions, only what moves registers and stack frames is decoded.

pub mod dotnet;
pub mod fields;
pub mod frames;
pub mod go;
pub mod hotspot;
mod instruction;
pub mod linking;
mod operation;
pub mod v8;

pub use instruction::{CALL_BYTES, CALL_LENGTHS, Instruction, ends_with_call};

#[cfg(test)]
fn bytes_of(words: impl IntoIterator<Item = u32>) -> Vec<u8> {
    words.into_iter().flat_map(u32::to_le_bytes).collect()
}
