//! What is noted of a thread's frames. For one that runs, `bpf/cpython.h` does what `take` does here.

use sojourn_abi::cpython::{
    PYTHON_MARK_SHIFT, PYTHON_MAX_STATES, PYTHON_OWNED_BY_LOOP, PYTHON_TEXT_BYTES, Python, PythonHead, PythonSpelling,
};
use sojourn_abi::runtimes::{NOTE_WORDS, mix};
use sojourn_model::{Frame, FrameKind};
use sojourn_process::Memory;

/// The bits of a reference that are no tag.
pub const ADDRESS: u64 = (1 << sojourn_model::Registers::ADDRESS_BITS) - 8;
const HEAD_WORDS: usize = size_of::<PythonHead>() / 8;

#[derive(Clone, Copy)]
pub struct NotedFrame<'a> {
    pub code: u64,
    pub print: u32,
    pub instruction: i32,
    /// In 3.11, it is the outermost frame of one run of the interpreter's loop.
    pub is_entry: bool,
    spelling: Option<&'a PythonSpelling>,
}

pub enum Note<'a> {
    Frame(NotedFrame<'a>),
    /// From 3.12, one run of the loop ends here, and has this address on its stack.
    Entry(u64),
}

/// A string that isn't ASCII has further fields where these bytes were read, and those hold control characters.
fn ascii(bytes: &[u8], length: u32) -> Option<&str> {
    let text = bytes.get(..length as usize).filter(|text| text.iter().all(|byte| (b' '..=b'~').contains(byte)))?;
    str::from_utf8(text).ok().filter(|text| !text.is_empty())
}

impl NotedFrame<'_> {
    /// As it was at the sample, without its line.
    pub fn as_spelled(&self) -> Option<Frame> {
        let PythonSpelling { name_length, file_length, name, file } = self.spelling?;
        let file = ascii(file, *file_length).map(Into::into);
        Some(Frame { file, ..Frame::named(ascii(name, *name_length)?, FrameKind::CPython) })
    }
}

/// The thread's `cframe`, and its frames.
pub fn read(words: &[u64]) -> Option<(u64, impl Iterator<Item = Note<'_>>)> {
    let (head, frames) = words.split_at_checked(HEAD_WORDS)?;
    let head: &PythonHead = bytemuck::try_from_bytes(bytemuck::cast_slice(head)).ok()?;
    let note = |(nth, &[first, second]): (usize, &[u64; 2])| match first >> PYTHON_MARK_SHIFT {
        PYTHON_OWNED_BY_LOOP.. => Note::Entry(second),
        mark => Note::Frame(NotedFrame {
            code: first & ADDRESS,
            print: (second >> 32) as u32,
            instruction: second as i32,
            is_entry: mark == 1,
            spelling: head.spellings.get(nth),
        }),
    };
    Some((head.cframe, frames.as_chunks().0.iter().enumerate().map(note)))
}

/// Each text comes as its length, and its last bytes as they would lie if it were ASCII.
pub fn fingerprint(first_line: u32, lines: u64, texts: [(u64, &[u8]); 2]) -> u32 {
    let mix_text = |print, (length, bytes): (u64, &[u8])| {
        let (mut padded, tail) = ([0; PYTHON_TEXT_BYTES], &bytes[bytes.len().saturating_sub(PYTHON_TEXT_BYTES)..]);
        padded[..tail.len()].copy_from_slice(tail);
        padded.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).fold(mix(print, length), mix)
    };
    texts.into_iter().fold(mix(first_line.into(), lines), mix_text) as u32
}

struct Reader<'a>(&'a Python, &'a Memory);

impl Reader<'_> {
    fn field(&self, object: u64, offset: u32) -> Option<u64> {
        self.1.pointer(object, offset.into())
    }

    fn list(&self, first: Option<u64>, next: u32) -> impl Iterator<Item = u64> {
        std::iter::successors(first, move |&object| self.field(object, next)).take(PYTHON_MAX_STATES)
    }

    fn innermost_frame(&self, thread: u64) -> Option<u64> {
        match self.0.thread_frame {
            0 => self.field(self.field(thread, self.0.thread_cframe)?, self.0.cframe_frame),
            offset => self.field(thread, offset).filter(|&frame| !self.is_base(frame)),
        }
    }

    /// From 3.15, a state that runs nothing has one frame all the same.
    fn is_base(&self, frame: u64) -> bool {
        let mark = || self.1.read::<u8>(frame.wrapping_add(self.0.frame_mark.into())).map(u64::from);
        self.0.frame_mark != 0
            && self.field(frame, self.0.frame_previous).is_none()
            && mark() >= Some(PYTHON_OWNED_BY_LOOP)
    }

    fn tail(&self, text: u64) -> Option<(u64, Vec<u8>)> {
        let length: u64 = self.1.read(text.wrapping_add(self.0.text_length.into()))?;
        let size = length.min(PYTHON_TEXT_BYTES as u64);
        let start = text.wrapping_add(self.0.text_data.into()).wrapping_add(length - size);
        Some((length, self.1.bytes(start, size as usize)?))
    }

    fn note(&self, frame: u64) -> Option<[u64; 2]> {
        let Self(python, memory) = self;
        let at = |object: u64, offset: u32| object.wrapping_add(offset.into());
        let has_mark = python.frame_mark != 0;
        let mark = u64::from(if has_mark { memory.read::<u8>(at(frame, python.frame_mark))? } else { 0 });
        if mark >= PYTHON_OWNED_BY_LOOP {
            return Some([mark << PYTHON_MARK_SHIFT, frame]);
        }
        let code = self.field(frame, python.frame_code)? & ADDRESS;
        let instruction: u32 = memory.read(at(frame, python.frame_instruction))?;
        let instruction = instruction.wrapping_sub(if has_mark { code as u32 } else { 0 });
        let print = print_of(python, memory, code)?;
        Some([mark << PYTHON_MARK_SHIFT | code, u64::from(print) << 32 | u64::from(instruction)])
    }
}

/// The fingerprint of a code object, as it is now.
pub fn print_of(python: &Python, memory: &Memory, code: u64) -> Option<u32> {
    let reader = Reader(python, memory);
    let [name, file] = [python.code_name, python.code_file].map(|offset| reader.tail(reader.field(code, offset)?));
    let ((name, file), lines) = (name.zip(file)?, reader.field(code, python.code_lines).unwrap_or(0));
    let first_line = memory.read(code.wrapping_add(python.code_first_line.into()))?;
    Some(fingerprint(first_line, lines, [(name.0, &name.1), (file.0, &file.1)]))
}

/// The words for the thread with this TLS base, and whether they are cut.
pub fn take(python: &Python, memory: &Memory, tls: u64) -> (Vec<u64>, bool) {
    let reader = Reader(python, memory);
    let interpreters = reader.list(memory.pointer(python.interpreters, 0), python.interpreter_next);
    let threads =
        interpreters.flat_map(|it| reader.list(reader.field(it, python.interpreter_threads), python.thread_next));
    let mut ours = threads.take(PYTHON_MAX_STATES).filter(|&it| {
        reader.field(it, python.thread_id).is_some_and(|id| sojourn_machine::linking::is_thread(id, tls))
    });
    let Some((thread, frame)) = ours.find_map(|thread| Some((thread, reader.innermost_frame(thread)?))) else {
        return (Vec::new(), false);
    };
    let cframe = reader.field(thread, python.thread_cframe).filter(|_| python.thread_cframe != 0);
    let (mut words, mut frames) = (vec![0; HEAD_WORDS], reader.list(Some(frame), python.frame_previous));
    words[0] = cframe.unwrap_or(0);
    words.extend(
        frames.by_ref().take((NOTE_WORDS - HEAD_WORDS) / 2).flat_map(|frame| reader.note(frame).unwrap_or_default()),
    );
    (words, frames.next().is_some())
}
