//! What the programs must know of CRuby, and the form of their notes: a `RubyHead`, and then `RubyFrame`s, leaf first.

shared! {
    /// The flags of a noted frame lie in the top byte of its `code`.
    const RUBY_FLAGS_SHIFT: u64 = 56;
    /// It is the outermost frame of one run of the interpreter.
    const RUBY_IS_ENTRY: u64 = 1;
    /// It runs the method itself, and not a block or a `rescue` clause of it.
    const RUBY_IS_METHOD: u64 = 2;
    const RUBY_NO_POSITION: u32 = u32::MAX;
    /// So many of the innermost frames come with their labels, in case their code is gone before the agent looks.
    const RUBY_SPELLED: usize = 10;
    /// A fingerprint has so many of the last bytes of a label, and of a path.
    const RUBY_TEXT_BYTES: usize = 32;
    /// How many thread-local words are searched for the execution context, and how many blocks for their method.
    const RUBY_MAX_TLS_WORDS: u32 = 64;
    const RUBY_MAX_NESTING: usize = 24;
    /// In words. No real VM stack is smaller, or larger.
    const RUBY_MIN_STACK: u64 = 256;
    const RUBY_MAX_STACK: u64 = 1 << 28;

    /// The rest is the same in every release since 3.1. These are the indices of words in a control frame,
    const RUBY_FRAME_PC: usize = 0;
    const RUBY_FRAME_ISEQ: usize = 2;
    const RUBY_FRAME_EP: usize = 4;
    /// in the body of an instruction sequence, whose first word has its length in the upper half,
    const RUBY_BODY_INSTRUCTIONS: usize = 1;
    const RUBY_BODY_PATH: usize = 8;
    const RUBY_BODY_LABEL: usize = 10;
    const RUBY_BODY_FIRST_LINE: usize = 11;
    /// and in a method entry and its definition.
    const RUBY_METHOD_DEFINITION: usize = 2;
    const RUBY_DEFINITION_SERIAL: usize = 5;
    /// The flags of an environment.
    const VM_FRAME_MAGIC_MASK: u64 = 0x7fff_0001;
    const VM_FRAME_MAGIC_METHOD: u64 = 0x1111_0001;
    const VM_FRAME_MAGIC_CFUNC: u64 = 0x5555_0001;
    const VM_FRAME_MAGIC_IFUNC: u64 = 0x6666_0001;
    const VM_FRAME_MAGIC_DUMMY: u64 = 0x7999_0001;
    const VM_FRAME_FLAG_FINISH: u64 = 0x20;
    const VM_FRAME_FLAG_BMETHOD: u64 = 0x40;
    const VM_ENV_FLAG_LOCAL: u64 = 2;
    /// The flags of an object.
    const RUBY_T_MASK: u64 = 0x1f;
    const RUBY_T_STRING: u64 = 5;
    const RUBY_T_ARRAY: u64 = 7;
    const RUBY_IMEMO_MASK: u64 = 0xf01f;
    const RUBY_IMEMO_SVAR: u64 = 0x201a;
    const RUBY_IMEMO_METHOD: u64 = 0x601a;
    const RUBY_IMEMO_ISEQ: u64 = 0x701a;
    /// An array with this flag holds its elements itself, and so does a string without it.
    const RUBY_FL_USER1: u64 = 1 << 13;

    ---

    struct Ruby {
        /// Where a thread has the interpreter's block of thread-local variables, as for a span.
        tls_module: u64,
        tls_offset: u64,
        tls_form: u32,
        tls_words: u32,
        frame_size: u32,
        /// In 3.1, a string that holds its bytes itself has its length among its flags.
        has_length_in_flags: u32,
    }

    /// A text that doesn't fit has a length of 0.
    struct RubyText {
        length: u64,
        bytes: [u8; 120],
    }

    /// Each frame's label and path.
    struct RubyHead {
        texts: [[RubyText; 2]; RUBY_SPELLED],
    }

    struct RubyFrame {
        /// The body of its instruction sequence, or 0 for a method in C. Then the flags.
        code: u64,
        /// The entry of its method, or 0 outside any.
        method: u64,
        /// Tells both from whatever takes their addresses later.
        print: u32,
        /// Of the next instruction, in words.
        position: u32,
    }
}
