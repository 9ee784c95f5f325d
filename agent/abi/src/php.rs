//! What the programs must know of PHP, and the form of their notes.
//!
//! PHP frees a request's code as the request ends, so the notes hold the names themselves. They are a sequence of texts and
//! of `PhpFrame`s, leaf first. A text is a word with `PHP_TEXT` and its length, and then its bytes, padded to a word.

shared! {
    const PHP_TEXT: u64 = 1 << 63;
    /// A longer text is cut.
    const PHP_TEXT_BYTES: usize = 512;
    const PHP_NO_TEXT: u16 = u16::MAX;
    /// The flags of a frame: its function is written in C, and it is the outermost frame of one run of `execute_ex`.
    const PHP_IS_INTERNAL: u16 = 1;
    const PHP_IS_TOP: u16 = 2;

    /// These offsets and values are the same in every release since 7.4. First those of `zend_execute_data`, in words.
    const ZEND_FRAME_OPLINE: usize = 0;
    const ZEND_FRAME_FUNCTION: usize = 3;
    const ZEND_FRAME_CALL_INFO: usize = 5;
    const ZEND_FRAME_PREVIOUS: usize = 6;
    const ZEND_CALL_TOP: u64 = 1 << 17;
    /// The lowest byte of a `zend_function`. Its name and its class are the next two words.
    const ZEND_INTERNAL_FUNCTION: u8 = 1;
    /// The rest are in bytes.
    const ZEND_OP_LINE: u64 = 24;
    const ZEND_CLASS_NAME: u64 = 8;
    const ZEND_STRING_DATA: u64 = 24;
    /// The lowest four bits of a string's second half-word.
    const ZEND_IS_STRING: u64 = 6;

    ---

    struct Php {
        /// The address of `executor_globals.current_execute_data`.
        current_frame: u64,
        /// The offset of `zend_op_array.filename`. The first and the last line follow it.
        function_file: u64,
    }

    /// Each text is given by the index of its first word.
    struct PhpFrame {
        name: u16,
        class: u16,
        file: u16,
        flags: u16,
        /// 0 if unknown.
        line: u32,
        start_line: u32,
    }
}
