//! What is noted of a thread's frames. For one that runs, `bpf/ruby.h` does what `take` does here.

use super::objects::Objects;
use sojourn_abi::ruby::*;
use sojourn_abi::runtimes::{NOTE_WORDS, mix};
use sojourn_process::Memory;
use sojourn_spans::tls;

/// The first words of an instruction sequence's body, up to the end of its table of lines.
pub type Body = [u64; 19];

const HEAD_WORDS: usize = size_of::<RubyHead>() / 8;

/// Each frame, with its label and its path if those were copied.
pub fn read(words: &[u64]) -> impl Iterator<Item = (RubyFrame, [Option<&[u8]>; 2])> {
    let (head, frames) = words.split_at_checked(HEAD_WORDS).unwrap_or_default();
    let texts: &[[RubyText; 2]] = bytemuck::cast_slice(head);
    let text = |nth: usize, which: usize| {
        let RubyText { length, bytes } = &texts.get(nth)?[which];
        bytes.get(..(*length).try_into().ok()?).filter(|bytes| !bytes.is_empty())
    };
    let frames = frames.as_chunks::<3>().0.iter().enumerate();
    frames.map(move |(nth, &words)| (bytemuck::cast(words), [text(nth, 0), text(nth, 1)]))
}

pub fn has(frame: &RubyFrame, flag: u64) -> bool {
    frame.code >> RUBY_FLAGS_SHIFT & flag != 0
}

/// 0 for a method in C.
pub fn body_of(frame: &RubyFrame) -> u64 {
    frame.code & ((1 << RUBY_FLAGS_SHIFT) - 1)
}

fn mix_text(objects: Objects<'_>, print: u64, string: u64) -> Option<u64> {
    let (start, length) = objects.bytes_of(string)?;
    let size = length.min(RUBY_TEXT_BYTES as u64);
    let mut tail = objects.memory.bytes(start.wrapping_add(length - size), size as usize)?;
    tail.resize(RUBY_TEXT_BYTES, 0);
    Some(tail.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).fold(mix(print, length), mix))
}

/// The fingerprint of a frame's method and code, as they are now.
pub fn print_of(objects: Objects<'_>, frame: &RubyFrame) -> Option<u32> {
    let mut print = 0;
    if frame.method != 0 {
        objects.word(frame.method, 0).filter(|flags| flags & RUBY_IMEMO_MASK == RUBY_IMEMO_METHOD)?;
        let definition = objects.word(frame.method, RUBY_METHOD_DEFINITION)?;
        print = mix(print, objects.word(definition, RUBY_DEFINITION_SERIAL).unwrap_or(0));
    }
    if body_of(frame) != 0 {
        let body: Body = objects.memory.read(body_of(frame))?;
        print = mix(print, body[0] >> 32 << 32 | u64::from(body[RUBY_BODY_FIRST_LINE] as u32));
        if !has(frame, RUBY_IS_METHOD) {
            print = mix_text(objects, print, body[RUBY_BODY_LABEL])?;
            print = mix_text(objects, print, objects.path(body[RUBY_BODY_PATH]))?;
        }
    }
    Some(print as u32)
}

/// The method or class, the enclosing environment, and the flags.
fn environment(memory: &Memory, pointer: u64) -> Option<[u64; 3]> {
    memory.read((pointer & !3).wrapping_sub(16))
}

fn method_of(objects: Objects<'_>, innermost: [u64; 3]) -> Option<u64> {
    let enclosing =
        |&[_, outer, flags]: &[u64; 3]| (flags & VM_ENV_FLAG_LOCAL == 0).then(|| environment(objects.memory, outer))?;
    let is = |object, kind| objects.word(object, 0).is_some_and(|flags| flags & RUBY_IMEMO_MASK == kind);
    let entries = std::iter::successors(Some(innermost), enclosing).take(RUBY_MAX_NESTING).map(|it| it[0]);
    let mut entries = entries.filter_map(|it| if is(it, RUBY_IMEMO_SVAR) { objects.word(it, 1) } else { Some(it) });
    entries.find(|&entry| is(entry, RUBY_IMEMO_METHOD))
}

/// The inner `None` is for a frame that isn't shown.
fn note(objects: Objects<'_>, address: u64) -> Option<Option<RubyFrame>> {
    let frame: [u64; RUBY_FRAME_EP + 1] = objects.memory.read(address)?;
    let environment @ [.., flags] = environment(objects.memory, frame[RUBY_FRAME_EP])?;
    let magic = flags & VM_FRAME_MAGIC_MASK;
    if matches!(magic, VM_FRAME_MAGIC_DUMMY | VM_FRAME_MAGIC_IFUNC) {
        return Some(None);
    }
    let is_method = matches!(magic, VM_FRAME_MAGIC_METHOD | VM_FRAME_MAGIC_CFUNC) || flags & VM_FRAME_FLAG_BMETHOD != 0;
    let marks =
        (u64::from(flags & VM_FRAME_FLAG_FINISH != 0) * RUBY_IS_ENTRY) | (u64::from(is_method) * RUBY_IS_METHOD);
    let method = method_of(objects, environment).unwrap_or(0);
    let mut noted = RubyFrame { code: marks << RUBY_FLAGS_SHIFT, method, print: 0, position: RUBY_NO_POSITION };
    if magic != VM_FRAME_MAGIC_CFUNC {
        let is_code = |it: &[u64; 3]| it[0] & RUBY_IMEMO_MASK == RUBY_IMEMO_ISEQ;
        let [_, _, body] = objects.memory.read(frame[RUBY_FRAME_ISEQ]).filter(is_code)?;
        let [size, instructions]: [u64; 2] = objects.memory.read(body)?;
        let position = Some(frame[RUBY_FRAME_PC].wrapping_sub(instructions) / 8).filter(|&it| it <= size >> 32);
        (noted.code, noted.position) = (noted.code | body, position.map_or(RUBY_NO_POSITION, |it| it as u32));
    }
    Some(Some(RubyFrame { print: print_of(objects, &noted)?, ..noted }))
}

/// The addresses of the control frames of the thread with this TLS base.
fn control_frames(ruby: &Ruby, memory: &Memory, tls: u64) -> Option<impl Iterator<Item = u64>> {
    let block = tls::base_in_thread(memory, ruby.tls_form, ruby.tls_module, tls)?.wrapping_add(ruby.tls_offset);
    let frames = |nth: u32| {
        let [start, size, frame]: [u64; 3] = memory.read(memory.pointer(block, 8 * u64::from(nth))?)?;
        let end = start.checked_add(8 * Some(size).filter(|it| (RUBY_MIN_STACK..RUBY_MAX_STACK).contains(it))?)?;
        ((start..end).contains(&frame) && (end - frame).is_multiple_of(ruby.frame_size.into())).then_some(frame..end)
    };
    Some((0..ruby.tls_words).find_map(frames)?.step_by(ruby.frame_size as usize))
}

/// The words for the thread with this TLS base, and whether they are cut.
pub fn take(ruby: &Ruby, objects: Objects<'_>, tls: u64) -> (Vec<u64>, bool) {
    let mut words = vec![0; HEAD_WORDS];
    for (nth, address) in control_frames(ruby, objects.memory, tls).into_iter().flatten().enumerate() {
        let Some(noted) = note(objects, address).filter(|_| nth < (NOTE_WORDS - HEAD_WORDS) / 3) else {
            return (words, true);
        };
        words.extend(noted.into_iter().flat_map(bytemuck::cast::<_, [u64; 3]>));
    }
    (words, false)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use sojourn_abi::spans::SPAN_TLS_FIXED;

    const WORDS: usize = 600;

    proptest! {
        /// A word is rubbish, one of Ruby's flags, or the address of another word.
        #[test]
        fn a_stack_of_any_objects_is_noted_within_bounds(words in prop::collection::vec(prop_oneof![
            any::<u64>(),
            0..WORDS as u64,
            0..WORDS as u64,
            prop::sample::select(&[VM_FRAME_MAGIC_CFUNC, VM_FRAME_MAGIC_METHOD, RUBY_IMEMO_METHOD, RUBY_IMEMO_ISEQ,
                RUBY_IMEMO_SVAR, RUBY_T_STRING | RUBY_FL_USER1, RUBY_T_ARRAY | RUBY_FL_USER1][..]),
        ], WORDS), has_length_in_flags: bool) {
            let (mut words, memory) = (words, Memory::of(std::process::id()));
            let base = words.as_ptr() as u64;
            words.iter_mut().filter(|word| **word < WORDS as u64).for_each(|word| *word = base + 8 * *word);
            words[..4].copy_from_slice(&[base + 8, base + 32, 560, base + 32]);
            let ruby = Ruby { tls_form: SPAN_TLS_FIXED, tls_words: 1, frame_size: 56, ..bytemuck::Zeroable::zeroed() };
            let objects = Objects { memory: &memory, has_length_in_flags };
            let (noted, is_cut) = take(&ruby, objects, std::hint::black_box(&words).as_ptr() as u64);
            prop_assert!(read(&noted).count() <= 80 && (is_cut || noted.len() > HEAD_WORDS));
            for &word in &words {
                prop_assert!(objects.text(objects.path(word)).is_none_or(|text| !text.contains(char::is_control)));
            }
        }
    }
}
