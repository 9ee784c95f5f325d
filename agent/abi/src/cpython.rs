//! What the programs must know of CPython, and the form of their notes.
//!
//! They begin with a `PythonHead`. Then each frame has two words, leaf first: its code object and its mark, then the
//! code's fingerprint and the instruction. A frame without code has its own address as its second word.

shared! {
    const PYTHON_MARK_SHIFT: u64 = 56;
    /// From 3.12, a frame with this owner or a higher one has no code. It lies on the stack of the interpreter's loop.
    const PYTHON_OWNED_BY_LOOP: u64 = 3;
    /// How many states of threads and interpreters are searched.
    const PYTHON_MAX_STATES: usize = 2048;
    /// The fingerprint has so many of the last bytes of the function's name, and of its file's.
    const PYTHON_TEXT_BYTES: usize = 32;
    /// So many of the innermost frames come with their names, in case their code is gone before the agent looks.
    const PYTHON_SPELLED: usize = 20;

    ---

    /// A text is there only if it fits, and is right only if it is ASCII.
    struct PythonSpelling {
        name_length: u32,
        file_length: u32,
        name: [u8; 64],
        file: [u8; 120],
    }

    struct PythonHead {
        cframe: u64,
        /// These two are for the programs, which have little stack. To meet the first again is to go in a circle.
        milestone: u64,
        scratch: [u64; PYTHON_TEXT_BYTES / 8],
        spellings: [PythonSpelling; PYTHON_SPELLED],
    }

    /// All but the first are offsets. The optional ones are 0 in a release that lacks the field.
    struct Python {
        /// The address of the pointer to the newest interpreter.
        interpreters: u64,
        interpreter_next: u32,
        interpreter_threads: u32,
        thread_next: u32,
        thread_id: u32,
        /// Optional, both. Without the first, the current frame is found through the second.
        thread_frame: u32,
        thread_cframe: u32,
        cframe_frame: u32,
        frame_previous: u32,
        frame_code: u32,
        frame_instruction: u32,
        /// Optional. With it, the instruction is a pointer, and is noted as its distance from the code object.
        frame_mark: u32,
        code_name: u32,
        code_file: u32,
        code_lines: u32,
        code_first_line: u32,
        text_length: u32,
        text_data: u32,
        unused: u32,
    }
}
