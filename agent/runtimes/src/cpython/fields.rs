//! The fields of the interpreter's structures that we read.

macro_rules! offsets {
    ($($field:ident)*) => {
        /// Of a field in the structure that its name begins with. 0 where a release lacks it, or has it first.
        #[derive(Clone, Copy, Default)]
        pub struct Offsets { $(pub $field: u64,)* }

        impl Offsets {
            pub fn look_up(self, published: impl Fn(u64) -> Option<u64>) -> Option<Self> {
                Some(Self { $($field: if self.$field == 0 { 0 } else { published(self.$field)? },)* })
            }
        }
    };
}

offsets! {
    interpreters interpreter_next interpreter_threads
    thread_next thread_id thread_frame thread_cframe cframe_previous cframe_frame
    frame_previous frame_code frame_instruction frame_mark
    code_name code_file code_lines code_first_line code_instructions
    object_type type_name bytes_size bytes_data text_length text_state text_data
    interpreter_modules generator_frame generator_state frame_locals frame_top
}
