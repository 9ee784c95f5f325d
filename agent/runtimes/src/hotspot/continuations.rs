//! The frames that a running virtual thread has on the heap.
//!
//! When it yields, its frames move to stack chunks. Only the innermost come back when it resumes, and the last of those
//! returns to a barrier, which fetches the next. Chunks change at each yield, so `bpf/hotspot.h` copies them at the sample.

use super::sites::stub_frame;
use super::tables::Tables;
use super::walk::{COPY_BASE, Next, Walk};
use crate::{Cursor, Found};
use sojourn_abi::hotspot::*;
use sojourn_abi::runtimes::NOTE_WORDS;
use sojourn_machine::{Exit, hotspot};
use sojourn_model::{IS_ARM64, Registers, StackEnd};
use sojourn_process::Memory;
use sojourn_unwind::MAX_FRAMES;

/// The tables describe none of this, so only a symbol table leads to it.
const BARRIER: &str = "_ZN12StubRoutines19_cont_returnBarrierE";
const ENTRY_PC: &str = "_ZN17ContinuationEntry10_return_pcE";
const TAIL: &str = "_ZN28jdk_internal_vm_Continuation12_tail_offsetE";
const STACK: &str = "_ZN23InstanceStackChunkKlass16_offset_of_stackE";
const CHUNK: &str = "_ZN26jdk_internal_vm_StackChunk";
const FLAGS: [&str; 3] = ["UseCompressedOops", "UseZGC", "ZGenerational"];
/// The beginnings of their names.
pub const SYMBOLS: [&str; 8] =
    [BARRIER, ENTRY_PC, TAIL, STACK, "_ZN26jdk_internal_vm_StackChunk1", FLAGS[0], FLAGS[1], FLAGS[2]];

const YIELD: &str = "jdk.internal.vm.Continuation.doYield";
/// Between the last thawed frame and the continuation's entry lie only that frame's arguments.
const MAX_ARGUMENT_BYTES: u64 = 4096;
const MAX_OFFSET: u32 = 4096;

pub struct Continuations {
    /// Where the outermost frame of a continuation returns to, in `Continuation.enterSpecial`.
    entry_pc: u64,
    pub recipe: HotSpot,
    /// Whether a stack has shown a barrier. Until then BPF is asked for nothing.
    pub is_used: bool,
}

/// The addresses of the variables that describe continuations. They have their values only once the first has run.
pub struct Variables {
    symbols: Vec<(String, u64)>,
    release: u32,
    heap_base: u64,
    heap_shift: u64,
    stack_base: u32,
    stack_size: u32,
    thread_entry: Option<u32>,
}

impl Variables {
    pub fn new(tables: &Tables, release: u32, symbols: Vec<(String, u64)>) -> Option<Self> {
        let of_heap = |name| {
            let names = [format!("CompressedOops::{name}"), format!("CompressedOops::_narrow_oop.{name}")];
            names.iter().find_map(|name| tables.address(name))
        };
        let of_thread = |name| Some(tables.field(&format!("JavaThread::{name}"))?.offset as u32);
        Some(Self {
            symbols,
            release,
            heap_base: of_heap("_base")?,
            heap_shift: of_heap("_shift")?,
            stack_base: of_thread("_stack_base")?,
            stack_size: of_thread("_stack_size")?,
            thread_entry: of_thread("_cont_entry"),
        })
    }

    pub fn read(&self, memory: &Memory) -> Option<Continuations> {
        let address = |name: &str| self.symbols.iter().find(|symbol| symbol.0 == name).map(|symbol| symbol.1);
        let offset = |name: &str| memory.read::<u32>(address(name)?).filter(|it| (1..MAX_OFFSET).contains(it));
        let in_chunk = |name: &str| offset(&format!("{CHUNK}{}_{name}_offsetE", name.len() + "__offset".len()));
        let [is_compressed, uses_zgc, is_generational] =
            FLAGS.map(|name| Some(memory.read::<u8>(address(name)?)? != 0));
        let barrier = memory.pointer(address(BARRIER)?, 0)?;
        let has_colors = uses_zgc == Some(true) && is_generational.unwrap_or(self.release > 21);
        // Early builds of Java 21 keep the size of the last frame's arguments, and later ones where those begin.
        let (bottom, arguments) = in_chunk("bottom").map(|it| (it, 0)).or_else(|| Some((0, in_chunk("argsize")?)))?;
        let recipe = HotSpot {
            heap_base: memory.read(self.heap_base)?,
            heap_shift: memory.read::<u32>(self.heap_shift).filter(|&shift| shift < 32)?,
            references: match is_compressed? {
                true => HOTSPOT_COMPRESSED,
                false if has_colors => HOTSPOT_COLORED,
                false => HOTSPOT_PLAIN,
            },
            thread_stack_base: self.stack_base,
            thread_stack_size: self.stack_size,
            thread_entry: self.thread_entry.or_else(|| hotspot::entry_in_thread(&memory.bytes(barrier, 64)?))?,
            continuation_tail: offset(TAIL)?,
            chunk_parent: in_chunk("parent")?,
            chunk_sp: in_chunk("sp")?,
            chunk_end: if bottom == 0 { in_chunk("size")? } else { bottom },
            chunk_arguments: arguments,
            chunk_stack: offset(STACK)?,
            unused: 0,
        };
        Some(Continuations { entry_pc: memory.pointer(address(ENTRY_PC)?, 0)?, recipe, is_used: false })
    }
}

/// The object that a field refers to, or 0.
fn referent(recipe: &HotSpot, memory: &Memory, object: u64, offset: u32) -> Option<u64> {
    let address = object.checked_add(offset.into())?;
    Some(match recipe.references {
        HOTSPOT_COMPRESSED => match memory.read::<u32>(address)? {
            0 => 0,
            narrow => recipe.heap_base.wrapping_add(u64::from(narrow) << recipe.heap_shift),
        },
        // On x86-64 the address begins right above whichever of four color bits is set.
        HOTSPOT_COLORED => memory
            .read::<u64>(address)
            .map(|word| word >> if IS_ARM64 { 16 } else { 13 + (word >> 12 | 8).trailing_zeros() })?,
        _ => memory.read(address)?,
    })
}

/// What `bpf/hotspot.h` notes, and whether it is cut. This serves for a thread that sleeps.
fn read_notes(recipe: &HotSpot, memory: &Memory, entry: u64) -> Option<(Vec<u64>, bool)> {
    let continuation = memory.pointer(entry, HOTSPOT_ENTRY_CONTINUATION)?;
    let (mut words, mut chunk) = (vec![entry], referent(recipe, memory, continuation, recipe.continuation_tail)?);
    for _ in 0..HOTSPOT_MAX_CHUNKS {
        if chunk == 0 {
            break;
        }
        let number = |offset: u32| memory.read::<u32>(chunk.checked_add(offset.into())?).map(u64::from);
        let arguments = if recipe.chunk_arguments == 0 { 0 } else { number(recipe.chunk_arguments)? };
        let (sp, end) = (number(recipe.chunk_sp)?, number(recipe.chunk_end)?.checked_sub(arguments)?);
        if sp < end {
            let (length, start) = (end - sp + 2, u64::from(recipe.chunk_stack) + 8 * sp.checked_sub(2)?);
            words.push(length);
            let room = NOTE_WORDS.saturating_sub(words.len()).min(length as usize);
            let bytes = memory.bytes(chunk.checked_add(start)?, 8 * room)?;
            words.extend(bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)));
        }
        chunk = referent(recipe, memory, chunk, recipe.chunk_parent)?;
    }
    Some((words, chunk != 0))
}

impl Walk<'_> {
    /// Reports the frames on the heap, and goes on with those of the carrier thread.
    pub fn leave_barrier(&mut self, cursor: Cursor) -> Next {
        let entry = self.entry(cursor);
        if entry.and_then(|entry| self.add_heap_frames(entry.sp)).is_none() {
            self.moment.sample.fell_short.set(true);
            self.report(Some(stub_frame("frames on the heap")));
        }
        entry.map_or_else(|| self.first_borne_out(cursor, &[Exit::CHAIN]).ok_or(StackEnd::NoRule), Ok)
    }

    /// The frame of `Continuation.enterSpecial`, which begins with the `ContinuationEntry`.
    fn entry(&mut self, barrier: Cursor) -> Option<Cursor> {
        let sample = self.moment.sample;
        let continuations = self.jvm.continuations(sample.memory)?;
        continuations.is_used = true;
        let mut entry = Cursor { pc: continuations.entry_pc, ..barrier };
        let to_links = self.site(&mut entry)?.blob.frame_bytes.checked_sub(16)?;
        let noted = sample.stack.notes.as_ref().and_then(|notes| notes.words.first().copied());
        let places = [noted, barrier.fp.map(|fp| fp.wrapping_sub(to_links)), barrier.sp.checked_next_multiple_of(16)];
        let near = places.into_iter().flatten().filter(|sp| sp.wrapping_sub(barrier.sp) < MAX_ARGUMENT_BYTES);
        near.map(|sp| Cursor { sp, fp: sp.checked_add(to_links), ..entry })
            .find(|&entry| self.first_borne_out(entry, &[Exit::CHAIN]).is_some())
    }

    /// `None` if some are missing.
    fn add_heap_frames(&mut self, entry: u64) -> Option<()> {
        // While the thread yields, its frames are being copied to the chunk.
        if self.frames.iter().any(|frame| matches!(frame, Found::Named(it) if &*it.name == YIELD)) {
            return None;
        }
        let sample = self.moment.sample;
        let (words, is_cut) = match &sample.stack.notes {
            Some(notes) if notes.words.first() == Some(&entry) => (notes.words.to_vec(), notes.is_cut),
            _ if !self.moment.may_sleep() => return None,
            _ => read_notes(&self.jvm.continuations(sample.memory)?.recipe, sample.memory, entry)
                .filter(|_| self.moment.thread_stands_still())?,
        };
        let mut rest = words.get(1..).filter(|chunks| !chunks.is_empty())?;
        while let Some((&length, after)) = rest.split_first() {
            let chunk;
            (chunk, rest) = after.split_at(after.len().min(length as usize));
            self.chunk = Some(chunk.to_vec());
            let outcome = self.add_chunk(COPY_BASE.saturating_add(length.saturating_mul(8)));
            self.chunk = None;
            outcome?;
        }
        (!is_cut).then_some(())
    }

    /// In a chunk, a link to an interpreted frame is a distance in words, and so is each frame's own stack pointer.
    fn add_chunk(&mut self, end: u64) -> Option<()> {
        let relative =
            |walk: &Self, base: u64, offset| Some(base.wrapping_add(walk.word(base, offset).ok()?.wrapping_mul(8)));
        // Where the frame's callee has its links, and where the frame itself begins.
        let (mut links, mut sp) = (COPY_BASE, COPY_BASE + 16);
        while self.frames.len() < MAX_FRAMES {
            let pc = Registers::return_address(self.word(links, 8).ok()?);
            // A thread that waits for a monitor is frozen without a call of `doYield`.
            if links == COPY_BASE && self.is_freezing(pc) {
                return None;
            }
            let mut cursor = Cursor { pc, sp, fp: None, was_interrupted: false };
            let (next, top) = if self.jvm.interpreter.code.contains(&pc) {
                let fp = relative(self, links, 0)?;
                let frame = self.interpreted_frame(Cursor { sp: links + 16, fp: Some(fp), ..cursor })?;
                self.report(Some(frame));
                sp = relative(self, fp, hotspot::CALLERS_SP)?;
                (fp, relative(self, fp, hotspot::LOCALS)?.wrapping_add(8))
            } else {
                let site = self.site(&mut cursor).filter(|site| site.is_exact)?;
                self.add_site(&site, cursor, None)?;
                sp = sp.checked_add(site.blob.frame_bytes)?;
                (sp.checked_sub(16)?, sp.wrapping_add(16))
            };
            if top >= end {
                return Some(());
            }
            links = Some(next).filter(|&next| next > links)?;
        }
        None
    }
}
