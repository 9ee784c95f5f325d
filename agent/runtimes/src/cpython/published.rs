//! Reads the `_Py_DebugOffsets` of a release whose headers we haven't seen.
//!
//! The table is a row of groups, each the size of a structure and offsets in it. Every release adds to it, also in the
//! middle, so a group is found by how its numbers relate to each other.

use super::fields::Offsets;

/// More than any release has had.
pub const WORDS: usize = 256;
/// Those before the threads' group have had the same places in all releases.
const INTERPRETERS: usize = 5;
const INTERPRETER_NEXT: usize = 8;
const INTERPRETER_THREADS: usize = 9;

/// Moves `rest` to the first group that fits, and gives that group's first words.
fn find<const N: usize>(rest: &mut &[u64], fits: impl Fn([u64; N]) -> bool) -> Option<[u64; N]> {
    *rest = &rest[rest.array_windows().position(|&words| fits(words))?..];
    rest.first_chunk().copied()
}

/// All words must be small enough to be offsets.
pub fn offsets(table: &[u64; WORDS]) -> Option<Offsets> {
    let rest = &mut &table[INTERPRETER_THREADS..];
    let [_, _, thread_next, _, thread_frame] =
        find(rest, |[_, previous, next, its, _]| [previous, next, its] == [0, 8, 16])?;
    *rest = &rest[5..];
    let [thread_id, ..] =
        find(rest, |[id, native, chunk, status]| native == id + 8 && chunk > native && status < thread_frame)?;
    let [_, frame_previous, frame_code, frame_instruction, frame_locals, frame_mark, frame_top] =
        find(rest, |[size, previous, code, instruction, locals, owner, _]| {
            previous + code == 8 && [8, instruction, owner, locals, size].is_sorted_by(|a, b| a < b)
        })?;
    let [code_size, code_file, _, code_name, code_lines, code_first_line] =
        find(rest, |[size, file, name, qualified, lines, first]| {
            [name, qualified, lines] == [file + 8, file + 16, file + 24] && lines.max(first) < size
        })?;
    // The instructions are a code object's last member.
    let [code_instructions] = find(rest, |[offset]| offset < code_size && offset + 8 >= code_size)?;
    let [header, object_type, _, type_name] =
        find(rest, |[header, its_type, _, name]| its_type + 8 == header && name == header + 8)?;
    let [_, bytes_size, bytes_data] = find(rest, |words| words == [header + 24, header, header + 16])?;
    let [_, text_state, text_length, text_data] =
        find(rest, |[size, state, length, data]| length == header && [length, state, data, size].is_sorted())?;
    let [.., generator_frame, generator_state] = find(rest, |[size, name, frame, state]| {
        name == header + 8 && state < frame && frame <= state + 8 && frame < size
    })
    .unwrap_or_default();
    Some(Offsets {
        interpreters: table[INTERPRETERS],
        interpreter_next: table[INTERPRETER_NEXT],
        interpreter_threads: table[INTERPRETER_THREADS],
        thread_next,
        thread_id,
        thread_frame,
        frame_previous,
        frame_code,
        frame_instruction,
        frame_mark,
        frame_locals,
        frame_top,
        code_name,
        code_file,
        code_lines,
        code_first_line,
        code_instructions,
        object_type,
        type_name,
        bytes_size,
        bytes_data,
        text_length,
        text_state,
        text_data,
        generator_frame,
        generator_state,
        ..Offsets::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn a_table_of_noise_gives_no_offsets(words in prop::collection::vec(0..40u64, WORDS)) {
            prop_assert!(offsets(&std::array::from_fn(|at| 8 * words[at])).is_none());
        }
    }
}
