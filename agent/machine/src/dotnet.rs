//! The frames of .NET's compilers. On Linux too, they describe each function with unwind codes in Windows's format.

pub use crate::native::dotnet::{FUNCTION_BYTES, MAX_UNWIND_BYTES, OF_STUBS, exit, length};

/// Where a frame stands in its function.
#[derive(Clone, Copy)]
pub struct Position<'a> {
    /// Of its next instruction, from the function's start.
    pub offset: u32,
    pub function_length: u32,
    /// The code from there on if the frame was interrupted, and otherwise nothing.
    pub ahead: &'a [u8],
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn a_function_that_has_run_no_instruction_has_no_frame_whatever_follows(
            mut unwind in prop::collection::vec(any::<u8>(), 8..64), ahead: Vec<u8>, offset: u32,
        ) {
            exit(&unwind, Position { offset, function_length: u32::MAX, ahead: &ahead });
            // One instruction that makes room for 16 bytes.
            let prologue = if sojourn_model::IS_ARM64 { [9, 0, 0, 8, 1, 0xe4] } else { [1, 4, 1, 0, 4, 0x12] };
            unwind[..6].copy_from_slice(&prologue);
            let at_entry = Position { offset: 0, function_length: 36, ahead: &[] };
            prop_assert_eq!(exit(&unwind, at_entry), Some(crate::Exit::AT_ENTRY));
        }
    }
}
