//! CRuby. Its frames lie on a stack of its own, so BPF notes them at the sample, and they join the native ones afterwards.

mod layout;
mod lines;
mod names;
mod notes;
mod objects;

use crate::returns::ReturnAddresses;
use crate::weave::{self, marker};
use crate::{Build, Cache, Cursor, Family, Found, Recipe, Refusal, Run, Runtime, Sample, Splice, Spot, frame_weight};
use layout::Layout;
use names::Names;
use notes::Body;
use objects::Objects;
use sojourn_abi::ruby::*;
use sojourn_abi::runtimes::RUNTIME_RUBY;
use sojourn_model::{Frame, FrameKind, SharedFrame, UserStack, text};
use sojourn_process::Memory;
use std::collections::BTreeSet;
use std::sync::Arc;

const CACHE_BYTES: usize = 4 << 20;
/// YJIT's code has one small native frame however deep its calls go, and may push some registers around a call.
const MAX_JIT_FRAME_WORDS: u64 = 32;
/// Ruby has about 200 instructions.
const MAX_HANDLERS: usize = 512;
const MAX_SEARCHES: u32 = 50;
const BASE_LABEL: usize = RUBY_BODY_LABEL - 1;

pub const FAMILY: Family = Family {
    name: "ruby",
    libraries: &["libruby"],
    marker: layout::MARKER,
    inspect: |elf| Ok(Arc::new(Layout::of(elf)?)),
};

impl Build for Layout {
    fn attach(self: Arc<Self>, memory: &Memory, bias: u64) -> Result<Box<dyn Runtime>, Refusal> {
        let (tls_form, tls_module, offset) =
            self.tls.access.resolve(memory, bias, self.is_glibc).ok_or(Refusal::NotYet)?;
        let recipe = Ruby {
            tls_form,
            tls_module,
            tls_offset: offset.wrapping_sub(self.tls.offset),
            tls_words: (self.tls.size / 8).min(RUBY_MAX_TLS_WORDS.into()) as u32,
            frame_size: self.frame_size(),
            has_length_in_flags: (self.release < (3, 2)).into(),
        };
        let (frames, returns) = (Cache::new(CACHE_BYTES), ReturnAddresses::within(&self.code, bias));
        let handlers = BTreeSet::new();
        Ok(Box::new(Interpreter { layout: self, bias, recipe, names: None, searches: 0, frames, handlers, returns }))
    }
}

struct Interpreter {
    layout: Arc<Layout>,
    bias: u64,
    recipe: Ruby,
    names: Option<Names>,
    searches: u32,
    /// By the words of their notes.
    frames: Cache<[u64; 3], SharedFrame>,
    /// An instruction is the address of its handler, so these tell which function is the loop, which has no symbol.
    handlers: BTreeSet<u64>,
    returns: ReturnAddresses,
}

impl Interpreter {
    fn objects<'a>(&self, memory: &'a Memory) -> Objects<'a> {
        Objects { memory, has_length_in_flags: self.recipe.has_length_in_flags != 0 }
    }

    fn is_interpreters(&self, address: u64) -> bool {
        self.layout.code.contains(&address.wrapping_sub(self.bias))
    }

    fn is_loop(&self, spot: &Spot) -> bool {
        spot.function
            .is_some_and(|start| self.handlers.range(start..start.saturating_add(spot.function_size)).next().is_some())
    }

    fn may_still_find_names(&self) -> bool {
        self.names.is_none() && self.searches < MAX_SEARCHES
    }

    fn method_name(&mut self, objects: Objects<'_>, entry: u64) -> Option<Arc<str>> {
        if self.may_still_find_names() {
            (self.names, self.searches) = (Names::find(objects, &self.layout, self.bias), self.searches + 1);
        }
        self.names?.of_method(objects, entry)
    }

    fn read_code(&mut self, objects: Objects<'_>, noted: &RubyFrame, method: Option<Arc<str>>) -> Option<Frame> {
        let body: Body = objects.memory.read(notes::body_of(noted))?;
        let first = objects.word(body[RUBY_BODY_INSTRUCTIONS], 0);
        self.handlers.extend(first.filter(|&it| self.is_interpreters(it) && self.handlers.len() < MAX_HANDLERS));
        let label = objects.text(body[RUBY_BODY_LABEL])?;
        let name = match method {
            Some(method) if notes::has(noted, RUBY_IS_METHOD) => method,
            // Such as `block (2 levels) in `.
            Some(method) => {
                format!("{}{method}", label.strip_suffix(&*objects.text(body[BASE_LABEL])?).unwrap_or_default()).into()
            }
            None => label,
        };
        let table = *body[self.layout.line_table()..].first_chunk()?;
        let line = (noted.position != RUBY_NO_POSITION).then(|| lines::line_at(objects.memory, table, noted.position));
        // In 3.1 it is one of Ruby's own integers.
        let start_line = (body[RUBY_BODY_FIRST_LINE] as i32 >> self.recipe.has_length_in_flags).max(0) as u32;
        let file = Some(objects.text(objects.path(body[RUBY_BODY_PATH]))?);
        Some(Frame { file, line: line.flatten().unwrap_or(0), start_line, ..Frame::named(name, FrameKind::Ruby) })
    }

    fn name(&mut self, memory: &Memory, noted: RubyFrame) -> Option<SharedFrame> {
        let (key, objects) = (bytemuck::cast(noted), self.objects(memory));
        if let Some(known) = self.frames.get(&key) {
            return Some(known.clone());
        }
        let method = (noted.method != 0).then(|| self.method_name(objects, noted.method)).flatten();
        let frame = match notes::body_of(&noted) {
            0 => Frame { file: Some(Frame::INTERNAL.into()), ..Frame::named(method?, FrameKind::Ruby) },
            _ => self.read_code(objects, &noted, method)?,
        };
        // What is freed never has the same fingerprint again, so this also vouches for the reads before it.
        (notes::print_of(objects, &noted)? == noted.print).then_some(())?;
        // Once the table of names is found, this method will have its class too.
        if noted.method != 0 && self.may_still_find_names() {
            return Some(frame.into());
        }
        let bytes = frame_weight(&frame);
        self.frames.insert(without_position(noted), Frame { line: 0, ..frame.clone() }.into(), bytes);
        Some(self.frames.insert(key, frame.into(), bytes).clone())
    }

    /// For code that is gone: as it was read at another line, or else by the texts that were copied at the sample.
    fn name_without_line(&mut self, noted: RubyFrame, [label, path]: [Option<&[u8]>; 2]) -> Option<SharedFrame> {
        let clean = |bytes| text::clean(bytes, text::MAX_NAME);
        let copied = || Some(Frame { file: Some(clean(path?)), ..Frame::named(clean(label?), FrameKind::Ruby) }.into());
        self.frames.get(&without_position(noted)).cloned().or_else(copied)
    }

    /// One frame of each run of the interpreter, and the frames of compiled code that the loop called within its run.
    fn runs(&self, spots: &[Spot]) -> (Vec<usize>, Vec<usize>) {
        let (mut runs, mut within) = (Vec::new(), Vec::new());
        for (at, spot) in spots.iter().enumerate() {
            let callers = &spots[at + 1..];
            if is_compiled(spot) && callers.first().is_some_and(|it| self.is_interpreters(it.address)) {
                // The loop enters it directly, or through one function that the compiler didn't inline.
                if callers.iter().take(2).any(|it| self.is_loop(it)) { within.push(at) } else { runs.push(at) }
            } else if self.is_loop(spot) {
                runs.push(at);
            }
        }
        (runs, within)
    }
}

fn without_position(noted: RubyFrame) -> [u64; 3] {
    bytemuck::cast(RubyFrame { position: RUBY_NO_POSITION, ..noted })
}

fn is_compiled(spot: &Spot) -> bool {
    !spot.is_in_elf && spot.address != 0
}

impl Runtime for Interpreter {
    fn version(&self) -> String {
        format!("Ruby {}.{}", self.layout.release.0, self.layout.release.1)
    }

    fn recipe(&self) -> Option<Recipe> {
        Some(Recipe::new(RUNTIME_RUBY, self.recipe))
    }

    fn note_sleeper(&mut self, stack: &UserStack<'_>, memory: &Memory) -> Option<(Vec<u64>, bool)> {
        Some(notes::take(&self.recipe, self.objects(memory), stack.tls))
    }

    fn claims(&self, _: u64, is_in_elf: bool) -> bool {
        !is_in_elf
    }

    /// On x86-64 YJIT keeps no frame pointer. But all of its frame is pushed registers, so no stale word comes before the
    /// return address.
    fn unwind(&mut self, sample: &Sample<'_>, from: Cursor) -> Option<Run> {
        let (slot, pc) = self.returns.first(sample, from.sp, MAX_JIT_FRAME_WORDS)?;
        let fp = if from.fp == Some(slot.wrapping_sub(8)) { sample.stack.word(slot.wrapping_sub(8)) } else { from.fp };
        let caller = Cursor { pc, sp: slot.wrapping_add(8), fp, was_interrupted: false };
        Some(Run { frames: vec![Found::Native(from.pc)], caller: Ok(caller) })
    }

    fn weaves(&self, stack: &UserStack<'_>, spots: &[Spot]) -> bool {
        weave::has_notes(stack) || spots.iter().any(|it| self.is_loop(it))
    }

    fn weave(&mut self, sample: &Sample<'_>, spots: &[Spot]) -> Vec<Splice> {
        let Some(noted) = &sample.stack.notes else {
            sample.fell_short.set(true);
            return Vec::new();
        };
        let mut frames = Vec::new();
        for (mut frame, texts) in notes::read(&noted.words) {
            // Compiled code saves its position only before a call.
            if frames.is_empty() && spots.first().is_some_and(is_compiled) {
                frame.position = RUBY_NO_POSITION;
            }
            let named = self.name(sample.memory, frame).or_else(|| self.name_without_line(frame, texts));
            sample.fell_short.update(|so_far| so_far || named.is_none());
            frames.push((named.or_else(|| Some(marker(Frame::UNKNOWN))), notes::has(&frame, RUBY_IS_ENTRY)));
        }
        sample.fell_short.update(|so_far| so_far || (frames.is_empty() && spots.iter().any(|it| self.is_loop(it))));
        frames.extend(noted.is_cut.then(|| (Some(marker(Frame::TRUNCATED)), true)));
        let (runs, within) = self.runs(spots);
        let is_glue = |spot: &Spot| self.is_interpreters(spot.address) || is_compiled(spot);
        let mut splices = weave::splices(weave::in_order(frames, &runs), spots, is_glue);
        let mut free = 0;
        for Splice { replaces, .. } in &mut splices {
            let called = within.iter().find(|&&at| (free..replaces.start).contains(&at) && at + 2 >= replaces.start);
            (replaces.start, free) = (called.copied().unwrap_or(replaces.start), replaces.end);
        }
        splices
    }

    fn weight(&self) -> usize {
        self.frames.weight()
    }

    fn age(&mut self) {
        self.frames.age();
    }

    fn forget(&mut self) {
        self.frames.clear();
    }
}
