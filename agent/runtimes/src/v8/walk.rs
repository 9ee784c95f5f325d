//! Follows V8's frames by their frame pointers, and joins each to its note.

use super::Node;
use super::heap::{Heap, is_object};
use super::identity::Note;
use super::layout::{BYTECODE, BYTECODE_OFFSET, CONTEXT, FUNCTION};
use super::names::Point;
use crate::{Cursor, Found, Run, Sample};
use sojourn_abi::v8::*;
use sojourn_machine::{CALL_BYTES, Code, Exit, ends_with_call, v8};
use sojourn_model::{Frame, FrameKind, Registers, StackEnd};
use sojourn_unwind::MAX_FRAMES;
use std::cell::Cell;

/// How many builtins without a frame may have called each other.
const MAX_FRAMELESS: usize = 3;
/// How much code is read to tell whether it has a frame.
const CODE_KIB: usize = 32;
/// What the frames through which native code calls V8's hold in place of a context.
const ENTRY_MARKS: [u64; 2] = [2, 4];
const REGEXP: &str = "(regular expression)";

#[derive(Clone, Copy)]
enum Site {
    /// With its address in V8's file.
    Builtin(u64),
    /// With its note, if one was taken of this very instruction.
    Compiled(Option<Note>),
    Wasm,
}

pub struct Walk<'a> {
    node: &'a mut Node,
    heap: Heap<'a>,
    sample: &'a Sample<'a>,
    notes: &'a [V8Note],
    /// Notes are mostly in the order of their frames, so a search starts at the last find.
    last_note: usize,
    /// Slots below it hold leftovers.
    lowest_slot: u64,
    frames: Vec<Found>,
    /// How many frames there were when a builtin that called a constructor was left out.
    constructor: Option<usize>,
    /// How many there were after the last one of WebAssembly.
    wasm_end: Option<usize>,
}

fn instruction(cursor: Cursor) -> u64 {
    cursor.pc.wrapping_sub((!cursor.was_interrupted).into())
}

impl<'a> Walk<'a> {
    pub fn run(node: &'a mut Node, heap: Heap<'a>, sample: &'a Sample<'a>, mut cursor: Cursor) -> Option<Run> {
        let words = sample.stack.notes.as_ref().map_or(&[][..], |notes| &notes.words);
        let notes = bytemuck::cast_slice(words.as_chunks::<{ size_of::<V8Note>() / 8 }>().0);
        let mut walk = Self {
            node,
            heap,
            sample,
            notes,
            last_note: 0,
            lowest_slot: cursor.sp,
            frames: Vec::new(),
            constructor: None,
            wasm_end: None,
        };
        let (mut site, mut frameless_left) = (walk.site(cursor)?, MAX_FRAMELESS);
        // A library's data can look like the start of a chunk. Further out, only V8's code calls V8's.
        if matches!(site, Site::Compiled(None)) && heap.compiled_at(instruction(cursor)).is_none() {
            return walk.node.disown(instruction(cursor));
        }
        let caller = loop {
            let by_code = (frameless_left > 0).then(|| walk.leave_frameless(cursor, site)).flatten();
            frameless_left = if by_code.is_some() { frameless_left - 1 } else { 0 };
            cursor = match by_code.map_or_else(|| walk.leave_frame(cursor, site), Ok) {
                Ok(caller) => caller,
                Err(end) => break Err(end),
            };
            match walk.site(cursor) {
                Some(next) if walk.frames.len() < MAX_FRAMES => site = next,
                _ => break Ok(cursor),
            }
        };
        Some(Run { frames: walk.frames, caller })
    }

    fn find_note(&mut self, fits: impl Fn(&Note) -> bool) -> Option<Note> {
        let mut order = (self.last_note..self.notes.len()).chain(0..self.last_note);
        self.last_note = order.find(|&index| fits(&Note::from(&self.notes[index])))?;
        Some(Note::from(&self.notes[self.last_note]))
    }

    /// `None` for code that isn't V8's.
    fn site(&mut self, cursor: Cursor) -> Option<Site> {
        let address = instruction(cursor);
        if let Some(original) = self.node.builtins.original(self.sample, address) {
            return Some(Site::Builtin(original));
        }
        if self.node.text.contains(&address) {
            return None;
        }
        if self.node.wasm.holds(self.sample, address) {
            return Some(Site::Wasm);
        }
        let frame = if cursor.was_interrupted { 0 } else { cursor.fp.unwrap_or(0) as u32 };
        let note = self.find_note(|note| (note.frame, note.address) == (frame, cursor.pc) && note.kind > V8_FUNCTION);
        if note.is_some() {
            return Some(Site::Compiled(note));
        }
        match self.node.builtins.discover(&self.node.build.blob, self.sample, address)? {
            true => self.node.builtins.original(self.sample, address).map(Site::Builtin),
            false if self.heap.holds(address) == Some(true) => Some(Site::Compiled(None)),
            false => self.node.disown(address),
        }
    }

    fn analyse(&mut self, cursor: Cursor, site: Site) -> Option<Exit> {
        let key = match site {
            Site::Builtin(original) => Some((original.wrapping_add((!cursor.was_interrupted).into()), 0)),
            // It makes calls only from within its frame.
            Site::Compiled(_) | Site::Wasm if !cursor.was_interrupted => return None,
            Site::Wasm => self.node.wasm.stamp(cursor.pc).map(|stamp| (cursor.pc, stamp)),
            Site::Compiled(Some(note)) if note.kind == V8_BASELINE && Some(note.detail) <= v8::BASELINE_PROLOGUE => {
                return Some(Exit::AT_ENTRY);
            }
            Site::Compiled(note) => note.map(|note| (cursor.pc, note.print ^ u64::from(note.detail))),
        };
        if let Some(known) = key.and_then(|key| self.node.leaves.get(&key)) {
            return *known;
        }
        let was_read = Cell::new(false);
        let read = |address, length| {
            let mut bytes = vec![0; length];
            let length = self.sample.memory.read_some(address, &mut bytes);
            bytes.truncate(length);
            was_read.update(|so_far| so_far || length > 0);
            Some(bytes)
        };
        let exit = v8::without_frame(&Code::new(0..u64::MAX, CODE_KIB, read), key.map_or(cursor.pc, |key| key.0));
        key.filter(|_| was_read.get()).map_or(exit, |key| *self.node.leaves.insert(key, exit, 0))
    }

    /// If the code has no frame, reports it and gives its caller.
    fn leave_frameless(&mut self, cursor: Cursor, site: Site) -> Option<Cursor> {
        let caller = cursor.follow(self.analyse(cursor, site)?, self.sample.stack).ok().filter(|it| it.fp.is_some())?;
        self.can_be_returned_to(caller).then_some(())?;
        match site {
            Site::Builtin(original) => self.frames.push(Found::Native(original)),
            Site::Compiled(Some(note)) if note.kind != V8_BASELINE => self.add_compiled(cursor, &note),
            // Baseline code is known only by its frame, which it lacks for three instructions. They count for its caller.
            Site::Compiled(Some(_)) => {}
            Site::Compiled(None) => self.add_unnamed(instruction(cursor)),
            Site::Wasm => self.add_wasm(cursor),
        }
        Some(caller)
    }

    /// The code that was read may have taken the place of that which ran.
    fn can_be_returned_to(&mut self, caller: Cursor) -> bool {
        match self.site(caller) {
            None => self.node.text.contains(&caller.pc),
            Some(Site::Compiled(None)) => {
                self.sample.memory.read(caller.pc.wrapping_sub(CALL_BYTES as u64)).is_some_and(ends_with_call)
            }
            Some(_) => true,
        }
    }

    fn slot(&self, frame: u64, below: u64) -> Option<u64> {
        self.sample.stack.word(frame.checked_sub(below).filter(|&slot| slot >= self.lowest_slot)?)
    }

    fn leave_frame(&mut self, cursor: Cursor, site: Site) -> Result<Cursor, StackEnd> {
        let address = if let Site::Builtin(original) = site { original } else { instruction(cursor) };
        let Some(frame) = cursor.fp.filter(|&frame| frame >= cursor.sp) else {
            self.add_unnamed(address);
            return Err(StackEnd::BadRule);
        };
        let link = self.sample.stack.link(frame);
        let is_function = self.slot(frame, FUNCTION).and(self.slot(frame, CONTEXT)).is_some_and(is_object);
        let function =
            is_function.then(|| self.find_note(|note| note.frame == frame as u32 && note.print != 0)).flatten();
        match (site, function) {
            (Site::Wasm, _) => self.add_wasm(cursor),
            // The compiled wrapper of an exported function. An optimized caller inlines it, so it is always left out.
            (Site::Compiled(_), Some(Note { kind: V8_BUILTIN, .. })) if self.wasm_end == Some(self.frames.len()) => {}
            (Site::Compiled(Some(note)), _) if note.print != 0 || note.kind == V8_REGEXP => {
                self.add_compiled(cursor, &note)
            }
            (Site::Compiled(Some(Note { address, kind, detail, .. })), Some(function)) => {
                self.add_compiled(cursor, &Note { address, kind, detail, ..function });
            }
            (Site::Compiled(None), Some(function)) => {
                self.add_compiled(cursor, &self.heap.note_code(function, cursor.pc))
            }
            (Site::Builtin(_), Some(function)) if function.kind != V8_BUILTIN => {
                self.add_interpreted(frame, &function, address)
            }
            (Site::Builtin(_), Some(_)) => self.frames.push(Found::Native(address)),
            (Site::Builtin(_), None) if !is_function => self.add_stub(frame, address),
            _ if is_function && self.sample.stack.notes.as_ref().is_some_and(|notes| notes.is_cut) => {
                self.sample.fell_short.set(true);
                return Err(StackEnd::CopyEnded);
            }
            // Baseline code, whose frame a builtin is still building.
            (Site::Compiled(_), None) if frame.saturating_sub(FUNCTION) < self.lowest_slot => {}
            (Site::Compiled(None), _) if self.heap.note_code(Note::default(), cursor.pc).kind == V8_REGEXP => {
                self.add_regexp()
            }
            _ => self.add_unnamed(address),
        }
        let [caller_frame, pc] = link.ok_or(StackEnd::CopyEnded)?;
        let (pc, is_entry) = (
            Registers::return_address(pc),
            self.sample.stack.word(frame.wrapping_sub(CONTEXT)).is_some_and(|it| ENTRY_MARKS.contains(&it)),
        );
        let sp = frame.checked_add(if is_entry { v8::ENTRY_FRAME_TOP } else { 16 }).ok_or(StackEnd::BadRule)?;
        let caller = Cursor { pc, sp, fp: Some(caller_frame), was_interrupted: false };
        // A builtin that moves a running function to another tier has a frame that nothing returns from.
        let is_orphan = matches!(site, Site::Builtin(_))
            && !is_function
            && !self.node.text.contains(&pc)
            && self.site(caller).is_none()
            && self.find_note(|note| note.frame == caller_frame as u32).is_some();
        Ok(if is_orphan { Cursor { pc: address.wrapping_add(1), ..caller } } else { caller })
    }

    /// Each tier calls a constructor through other builtins. Without them it has one place under its caller.
    fn add_stub(&mut self, frame: u64, address: u64) {
        let constructs = self.slot(frame, CONTEXT).is_some_and(|mark| self.heap.layout.construct_marks.contains(&mark));
        if constructs && matches!(self.frames.last(), Some(Found::Named(_))) {
            self.constructor = Some(self.frames.len());
        } else if self.constructor.take() != Some(self.frames.len()) {
            self.frames.push(Found::Native(address));
        }
    }

    fn add_unnamed(&mut self, address: u64) {
        self.sample.fell_short.set(true);
        self.frames.push(Found::Native(address));
    }

    fn add_wasm(&mut self, cursor: Cursor) {
        self.frames.push(Found::Named(self.node.wasm.frame(self.sample, instruction(cursor))));
        self.wasm_end = Some(self.frames.len());
    }

    fn add_regexp(&mut self) {
        self.frames.push(Found::Named(Frame::named(REGEXP, FrameKind::V8).into()));
    }

    fn add_compiled(&mut self, cursor: Cursor, note: &Note) {
        if note.kind == V8_REGEXP {
            return self.add_regexp();
        }
        let (address, names) = (instruction(cursor), &mut self.node.names);
        let point = match note.kind {
            V8_BASELINE => Some(Point::Baseline(note.detail.saturating_sub((!cursor.was_interrupted).into()))),
            V8_OPTIMIZED => Some(Point::Optimized(address, note.detail)),
            _ => None,
        };
        if point.is_some_and(|point| names.add(&self.heap, note, point, &mut self.frames)) {
            return;
        }
        // The code is gone, and with it the line and any inlined functions.
        self.sample.fell_short.set(true);
        if !names.add(&self.heap, note, Point::Unknown, &mut self.frames) {
            self.add_unnamed(address);
        }
    }

    fn add_interpreted(&mut self, frame: u64, note: &Note, address: u64) {
        // The frame's offset is saved only before a call. Under a bytecode's handler a register has the present one.
        let registers = &self.sample.stack.registers.0;
        let is_current = self.frames.len() == 1 && self.slot(frame, BYTECODE) == Some(registers[v8::BYTECODE_REGISTER]);
        let saved = self.slot(frame, BYTECODE_OFFSET).filter(|&word| word as u32 == 0).map(|word| word >> 32);
        let offset = saved.map(|saved| {
            Some(registers[v8::OFFSET_REGISTER]).filter(|&it| is_current && it < 1 << 24).unwrap_or(saved)
        });
        // It counts from the pointer to the array.
        let offset =
            offset.and_then(|offset| (offset as u32).checked_add(1)?.checked_sub(self.heap.layout.bytecode_data));
        if !self.node.names.add(&self.heap, note, offset.map_or(Point::Unknown, Point::Bytecode), &mut self.frames) {
            self.add_unnamed(address);
        }
    }
}
