//! What the programs must know of V8, and what they note of its frames.

shared! {
    /// A function without a script.
    const V8_BUILTIN: u32 = 0;
    /// A function of a script, for which no compiled code was found.
    const V8_FUNCTION: u32 = 1;
    /// The note's detail is the offset of its address in the code.
    const V8_BASELINE: u32 = 2;
    /// The note's detail is a fingerprint of the code and of the functions that are inlined in it.
    const V8_OPTIMIZED: u32 = 3;
    const V8_REGEXP: u32 = 4;
    /// A note's kind lies above its address.
    const V8_KIND_SHIFT: u32 = 56;
    const V8_MAX_INLINED: u64 = 128;
    /// How far before an instruction its code's start is looked for.
    const V8_MAX_CODE: u64 = 256 << 10;

    /// The rest is the same in all releases that we know. The heap is made of chunks of this size and alignment.
    const V8_CHUNK: u64 = 256 << 10;
    const V8_MAP_TYPE: u64 = 12;
    const V8_ARRAY_DATA: u64 = 16;
    const V8_STRING_DATA: u64 = 16;
    const V8_SCRIPT_SOURCE: u64 = 8;
    const V8_SCRIPT_NAME: u64 = 16;
    const V8_SCRIPT_TYPE: u64 = 48;
    const V8_SCRIPT_ID: u64 = 64;
    /// The type of a WebAssembly module's script. Its exported functions run only a wrapper, and have no scope to name them.
    const V8_SCRIPT_OF_WASM: u64 = 3 << 32;
    const V8_NAME_STEPS: u64 = 4;
    const V8_DEOPT_INLINED_COUNT: u64 = 24;
    /// With so many variables, a scope has one table for their names.
    const V8_MAX_LOCAL_NAMES: u64 = 75;
    const V8_SCOPE_HAS_CLASS: u64 = 1 << 10;
    const V8_SCOPE_HAS_NAME: u64 = 3 << 12;
    const V8_SCOPE_HAS_INFERRED_NAME: u64 = 1 << 14;

    ---

    /// Where an object's fields lie, in bytes from its start, and the numbers of some types and kinds.
    struct V8 {
        /// The code of the file that holds V8.
        text_start: u64,
        text_end: u64,
        function_shared: u32,
        shared_type: u32,
        shared_scope: u32,
        shared_script: u32,
        /// The function's number in its script is the upper half of this word.
        shared_flags: u32,
        script_type: u32,
        scope_flags_shift: u32,
        scope_variables: u32,
        /// The type of scope that has one more word before its variables.
        longer_scope: u32,
        /// From the start of an instruction stream to its first instruction.
        stream_header: u32,
        code_start: u32,
        code_flags: u32,
        code_size: u32,
        code_deopt: u32,
        regexp_kind: u32,
        /// The two optimizing compilers follow it.
        baseline_kind: u32,
        deopt_literals: u32,
        deopt_id: u32,
        deopt_shared: u32,
        deopt_wraps_shared: u32,
    }

    struct V8Note {
        /// The lower half of the frame pointer, or 0 for the code that was interrupted.
        frame: u32,
        detail: u32,
        address_and_kind: u64,
        /// The function's `SharedFunctionInfo`, and a fingerprint that stays the same when the collector moves it.
        shared: u64,
        print: u64,
    }
}
