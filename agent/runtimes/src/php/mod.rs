//! PHP. BPF notes its frames with their names at the sample, so no name is read from a running process afterwards.

mod layout;
mod notes;

use crate::returns::ReturnAddresses;
use crate::weave::{self, marker};
use crate::{Build, Cache, Cursor, Family, Found, Recipe, Refusal, Run, Runtime, Sample, Splice, Spot, frame_weight};
use layout::Layout;
use notes::NotedFrame;
use sojourn_abi::php::{PHP_IS_INTERNAL, PHP_IS_TOP, PHP_TEXT_BYTES};
use sojourn_abi::runtimes::RUNTIME_PHP;
use sojourn_binary::Place;
use sojourn_model::{Frame, FrameKind, IS_ARM64, ProcessAddress, SharedFrame, UserStack, fingerprint, text};
use sojourn_process::Memory;
use std::sync::Arc;

/// It only saves work, and a pool has many processes.
const CACHE_BYTES: usize = 512 << 10;
/// The JIT's stub for leaving a trace saves every register below the loop's frame.
const MAX_STUB_WORDS: u64 = 96;
/// How the kernel names shared memory without a file, in which OPcache keeps its JIT's code. That of PCRE is private.
const SHARED_MEMORY: [&str; 3] = ["/dev/zero", "/anon_hugepage", "/SYSV"];

pub const FAMILY: Family = Family {
    name: "php",
    libraries: &["libphp"],
    marker: layout::MARKER,
    inspect: |elf| Ok(Arc::new(Layout::of(elf)?)),
};

impl Build for Layout {
    fn attach(self: Arc<Self>, _: &Memory, bias: u64) -> Result<Box<dyn Runtime>, Refusal> {
        let (frames, returns) = (Cache::new(CACHE_BYTES), ReturnAddresses::within(&self.code, bias));
        Ok(Box::new(Interpreter { layout: self, bias, frames, returns, loop_frame_size: None }))
    }
}

struct Interpreter {
    layout: Arc<Layout>,
    bias: u64,
    /// By the fingerprint of what was noted.
    frames: Cache<u64, SharedFrame>,
    returns: ReturnAddresses,
    /// As a stack has shown it.
    loop_frame_size: Option<u64>,
}

fn is_jit(sample: &Sample<'_>, address: u64) -> bool {
    let Some(Place::InFile(binary, _)) = (sample.locate)(ProcessAddress(address)) else { return false };
    SHARED_MEMORY.iter().any(|name| binary.info.path.starts_with(name))
}

/// As PHP's own stack traces name it. `None` for a function of the engine's that has no name.
fn frame_of(noted: NotedFrame<'_>) -> Option<Frame> {
    // An anonymous class has its file after a NUL. A text of the full length was cut, and is marked so.
    let clean = |bytes| text::clean(text::until_nul(bytes), PHP_TEXT_BYTES - 1);
    let name = match (noted.class, noted.name) {
        (Some(class), Some(name)) if !name.starts_with(b"{closure:") => {
            format!("{}::{}", clean(class), clean(name)).into()
        }
        (_, Some(name)) => clean(name),
        _ if noted.flags & PHP_IS_INTERNAL != 0 => return None,
        _ if noted.flags & PHP_IS_TOP != 0 => "{main}".into(),
        _ => format!("{{include:{}}}", clean(text::file_name(noted.file?))).into(),
    };
    let (file, line, start_line) =
        (Some(noted.file.map_or(Frame::INTERNAL.into(), clean)), noted.line, noted.start_line);
    Some(Frame { file, line, start_line, ..Frame::named(name, FrameKind::Php) })
}

impl Interpreter {
    fn is_loop(&self, spot: &Spot) -> bool {
        weave::is_in_loop(spot, self.bias, &self.layout.main_loop, &self.layout.cold_loop)
    }

    fn name(&mut self, noted: NotedFrame<'_>) -> Option<SharedFrame> {
        let key = fingerprint(&noted);
        if let Some(known) = self.frames.get(&key) {
            return Some(known.clone());
        }
        let frame = frame_of(noted)?;
        let bytes = frame_weight(&frame);
        Some(self.frames.insert(key, frame.into(), bytes).clone())
    }
}

impl Runtime for Interpreter {
    fn version(&self) -> String {
        self.layout.version.clone()
    }

    fn recipe(&self) -> Option<Recipe> {
        Some(Recipe::new(RUNTIME_PHP, self.layout.recipe(self.bias)))
    }

    fn note_sleeper(&mut self, _: &UserStack<'_>, memory: &Memory) -> Option<(Vec<u64>, bool)> {
        Some(notes::take(&self.layout.recipe(self.bias), memory))
    }

    /// On arm64, JIT code moves the stack pointer but keeps the loop's frame pointer, which leads past the loop.
    fn claims(&self, _: u64, is_in_elf: bool) -> bool {
        !IS_ARM64 && !is_in_elf && self.layout.dispatch.is_some()
    }

    fn unwind(&mut self, sample: &Sample<'_>, from: Cursor) -> Option<Run> {
        let pc = self.layout.dispatch.filter(|_| is_jit(sample, from.pc))?.wrapping_add(self.bias);
        let past_stub = |size: u64| {
            let (slot, _) = self.returns.first(sample, from.sp.wrapping_add(size - 8), MAX_STUB_WORDS)?;
            Some(slot.wrapping_sub(size - 8))
        };
        let sp = self.loop_frame_size.and_then(past_stub).unwrap_or(from.sp);
        Some(Run { frames: vec![Found::Native(from.pc)], caller: Ok(Cursor { pc, sp, was_interrupted: true, ..from }) })
    }

    fn weaves(&self, stack: &UserStack<'_>, spots: &[Spot]) -> bool {
        weave::has_notes(stack) || spots.iter().any(|it| self.is_loop(it))
    }

    fn weave(&mut self, sample: &Sample<'_>, spots: &[Spot]) -> Vec<Splice> {
        let Some(noted) = &sample.stack.notes else {
            sample.fell_short.set(true);
            return Vec::new();
        };
        let is_compiled = |spot: &Spot| !spot.is_in_elf && is_jit(sample, spot.address);
        let stands_for_loop =
            |at: usize| IS_ARM64 && is_compiled(&spots[at]) && !spots.get(at + 1).is_some_and(|it| self.is_loop(it));
        let loops = Vec::from_iter((0..spots.len()).filter(|&at| self.is_loop(&spots[at]) || stands_for_loop(at)));
        // The notes are the whole process's, and an extension may have threads of its own.
        if loops.is_empty() && !sample.is_main_thread {
            return Vec::new();
        }
        let (mut frames, runs_compiled_code) = (Vec::new(), spots.first().is_some_and(is_compiled));
        for mut frame in notes::read(&noted.words) {
            // Compiled code saves its instruction only before a call.
            if frames.is_empty() && runs_compiled_code {
                frame.line = 0;
            }
            frames.push((self.name(frame), frame.flags & PHP_IS_TOP != 0));
        }
        if noted.is_cut {
            sample.fell_short.update(|so_far| so_far || frames.is_empty());
            frames.extend((!frames.is_empty()).then(|| (Some(marker(Frame::TRUNCATED)), true)));
        }
        let size =
            |&at: &usize| spots.get(at + 1).filter(|_| at > 0 && spots[at].sp != 0)?.sp.checked_sub(spots[at].sp);
        self.loop_frame_size = self.loop_frame_size.or_else(|| loops.iter().find_map(size).filter(|&size| size >= 8));
        let is_glue =
            |spot: &Spot| self.layout.code.contains(&spot.address.wrapping_sub(self.bias)) || is_compiled(spot);
        let mut splices = weave::splices(weave::in_order(frames, &loops), spots, is_glue);
        let mut free = 0;
        for Splice { replaces, .. } in &mut splices {
            replaces.start -= spots[free..replaces.start].iter().rev().take_while(|it| is_compiled(it)).count();
            free = replaces.end;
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
