//! What is noted of a thread's frames. For one that runs, `bpf/php.h` does what `take` does here.

use foldhash::HashMap;
use sojourn_abi::php::*;
use sojourn_abi::runtimes::NOTE_WORDS;
use sojourn_process::Memory;

/// A frame with its texts, as the process had them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NotedFrame<'a> {
    pub name: Option<&'a [u8]>,
    pub class: Option<&'a [u8]>,
    pub file: Option<&'a [u8]>,
    pub line: u32,
    pub start_line: u32,
    pub flags: u16,
}

fn text_at(words: &[u64], index: usize) -> Option<&[u8]> {
    let (head, rest) = words.get(index..)?.split_first()?;
    bytemuck::cast_slice(rest).get(..head.checked_sub(PHP_TEXT)?.try_into().ok()?)
}

/// Leaf first.
pub fn read(words: &[u64]) -> impl Iterator<Item = NotedFrame<'_>> {
    let mut at = 0;
    std::iter::from_fn(move || {
        while let Some(text) = text_at(words, at) {
            at += 1 + text.len().div_ceil(8);
        }
        let frame: PhpFrame = bytemuck::cast(*words.get(at..)?.first_chunk::<2>()?);
        at += 2;
        let [name, class, file] = [frame.name, frame.class, frame.file].map(|index| text_at(words, index.into()));
        Some(NotedFrame { name, class, file, line: frame.line, start_line: frame.start_line, flags: frame.flags })
    })
}

struct Writer<'a> {
    php: &'a Php,
    memory: &'a Memory,
    words: Vec<u64>,
    /// The indices of texts, by their addresses.
    known: HashMap<u64, u16>,
}

impl Writer<'_> {
    fn text(&mut self, address: u64) -> Option<u16> {
        if let Some(&index) = self.known.get(&address) {
            return Some(index);
        }
        let [_, _, length] = self.memory.read(address).filter(|it: &[u64; 3]| it[0] >> 32 & 0xf == ZEND_IS_STRING)?;
        let mut bytes = self.memory.bytes(address + ZEND_STRING_DATA, length.min(PHP_TEXT_BYTES as u64) as usize)?;
        let index = self.words.len() as u16;
        self.words.push(PHP_TEXT | bytes.len() as u64);
        bytes.resize(bytes.len().next_multiple_of(8), 0);
        self.words.extend(bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)));
        self.known.insert(address, index);
        Some(index)
    }

    /// Gives the caller's frame, or 0.
    fn frame(&mut self, address: u64) -> Option<u64> {
        let frame: [u64; ZEND_FRAME_PREVIOUS + 1] = self.memory.read(address)?;
        let function = frame[ZEND_FRAME_FUNCTION];
        if function != 0 {
            let [kind, name, class]: [u64; 3] = self.memory.read(function)?;
            let (name, class) =
                (self.text(name)?, self.text(self.memory.pointer(class, ZEND_CLASS_NAME).unwrap_or(0))?);
            let mut noted = PhpFrame { name, class, file: PHP_NO_TEXT, flags: PHP_IS_INTERNAL, line: 0, start_line: 0 };
            if kind as u8 != ZEND_INTERNAL_FUNCTION {
                let [file, lines]: [u64; 2] = self.memory.read(function.wrapping_add(self.php.function_file))?;
                let line: Option<u32> = self.memory.read(frame[ZEND_FRAME_OPLINE].wrapping_add(ZEND_OP_LINE));
                noted.flags = if frame[ZEND_FRAME_CALL_INFO] & ZEND_CALL_TOP == 0 { 0 } else { PHP_IS_TOP };
                noted.line = line.filter(|it| (lines as u32..=(lines >> 32) as u32).contains(it)).unwrap_or(0);
                (noted.file, noted.start_line) = (self.text(file)?, lines as u32);
            }
            self.words.extend(bytemuck::cast::<_, [u64; 2]>(noted));
        }
        Some(frame[ZEND_FRAME_PREVIOUS])
    }
}

/// The words, and whether they are cut.
pub fn take(php: &Php, memory: &Memory) -> (Vec<u64>, bool) {
    let mut writer = Writer { php, memory, words: Vec::new(), known: HashMap::from_iter([(0, PHP_NO_TEXT)]) };
    let mut next = memory.read(php.current_frame);
    for _ in 0..NOTE_WORDS / 2 {
        let Some(frame) = next.filter(|&frame| frame != 0 && writer.words.len() < NOTE_WORDS) else { break };
        next = writer.frame(frame);
    }
    (writer.words, next != Some(0))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn string(bytes: &[u8]) -> Vec<u64> {
        let mut words = vec![ZEND_IS_STRING << 32, 0, bytes.len() as u64];
        words.resize(4 + bytes.len() / 8, 0);
        bytemuck::cast_slice_mut(&mut words[3..])[..bytes.len()].copy_from_slice(bytes);
        words
    }

    proptest! {
        #[test]
        fn any_words_give_frames_or_end(words in prop::collection::vec(
            prop_oneof![any::<u64>(), (0..40u64).prop_map(|it| PHP_TEXT | it), 0..4u64], 0..64
        )) {
            prop_assert!(read(&words).count() <= words.len() / 2);
        }

        #[test]
        fn a_frame_is_read_as_it_lay_and_a_circle_is_cut(
            name in prop::collection::vec(any::<u8>(), 0..700), line in 0..30u64, is_circle: bool
        ) {
            let at = |words: &[u64]| words.as_ptr() as u64;
            let (text, file, opline) = (string(&name), string(b"a.php"), [0, 0, 0, line]);
            let function = [2, at(&text), 0, at(&file), 20 << 32 | 10];
            let mut frame = vec![at(&opline), 0, 0, at(&function), 0, ZEND_CALL_TOP, 0];
            frame[ZEND_FRAME_PREVIOUS] = if is_circle { at(&frame) } else { 0 };
            let current = [at(std::hint::black_box(&frame))];
            let php = Php { current_frame: at(&current), function_file: 24 };
            let (words, is_cut) = take(&php, &Memory::of(std::process::id()));
            let expected = NotedFrame {
                name: Some(&name[..name.len().min(PHP_TEXT_BYTES)]),
                class: None,
                file: Some(b"a.php"),
                line: if (10..=20).contains(&line) { line as u32 } else { 0 },
                start_line: 10,
                flags: PHP_IS_TOP,
            };
            prop_assert_eq!((read(&words).next(), is_cut), (Some(expected), is_circle));
        }
    }
}
