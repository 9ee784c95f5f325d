//! Turns notes into frames. All is kept by fingerprint, so nothing here goes stale, and a frame that was seen before
//! takes no read.

use super::code::Code;
use super::function::Function;
use super::heap::Heap;
use super::identity::Note;
use super::source::Index;
use crate::{Cache, Found, frame_weight};
use sojourn_model::{Frame, SharedFrame};
use std::sync::Arc;

/// Where a function stands.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Point {
    Unknown,
    Bytecode(u32),
    /// An offset in its baseline code, which is the same wherever that lies.
    Baseline(u32),
    /// An instruction, and its code's fingerprint.
    Optimized(u64, u32),
}

struct Functions {
    known: Cache<u64, Arc<Function>>,
    indexes: Cache<u64, Index>,
}

impl Functions {
    fn get(&mut self, heap: &Heap<'_>, shared: u64, print: u64) -> Option<Arc<Function>> {
        if let Some(function) = self.known.get(&print) {
            return Some(function.clone());
        }
        let function = Function::read(heap, shared, print, &mut self.indexes)?;
        let bytes = function.weight();
        Some(self.known.insert(print, function.into(), bytes).clone())
    }
}

pub struct Names {
    frames: Cache<(u64, Point), Box<[SharedFrame]>>,
    /// By its function, and by its own fingerprint if it is optimized.
    code: Cache<(u64, Option<u32>), Code>,
    functions: Functions,
}

impl Default for Names {
    fn default() -> Self {
        let functions = Functions { known: Cache::new(3 << 19), indexes: Cache::new(1 << 18) };
        Self { frames: Cache::new(3 << 19), code: Cache::new(1 << 20), functions }
    }
}

impl Names {
    /// Adds the frames of a note's function, and gives whether it could.
    pub fn add(&mut self, heap: &Heap<'_>, note: &Note, point: Point, to: &mut Vec<Found>) -> bool {
        let key = (note.print, point);
        if let Some(frames) = self.frames.get(&key) {
            to.extend(frames.iter().cloned().map(Found::Named));
            return true;
        }
        let Some(frames) = self.read(heap, note, point) else { return false };
        let bytes = frames.iter().map(frame_weight).sum();
        let frames = self.frames.insert(key, frames.into_iter().map(SharedFrame::from).collect(), bytes);
        to.extend(frames.iter().cloned().map(Found::Named));
        true
    }

    fn read(&mut self, heap: &Heap<'_>, note: &Note, point: Point) -> Option<Vec<Frame>> {
        let (key, instruction) = match point {
            Point::Baseline(offset) => ((note.print, None), offset.into()),
            Point::Optimized(address, print) => ((note.print, Some(print)), address),
            Point::Unknown => return Some(vec![self.functions.get(heap, note.shared, note.print)?.frame.clone()]),
            Point::Bytecode(offset) => {
                let function = self.functions.get(heap, note.shared, note.print)?;
                return Some(vec![Frame { line: function.line_of_bytecode(offset), ..function.frame.clone() }]);
            }
        };
        if let Some(code) = self.code.get(&key) {
            return code.frames_at(instruction);
        }
        let own = self.functions.get(heap, note.shared, note.print)?;
        let code = Code::read(heap, note, &own, |shared, print| self.functions.get(heap, shared, print))?;
        let bytes = code.weight();
        self.code.insert(key, code, bytes).frames_at(instruction)
    }

    pub fn weight(&self) -> usize {
        self.frames.weight() + self.code.weight() + self.functions.known.weight() + self.functions.indexes.weight()
    }

    pub fn age(&mut self) {
        self.frames.age();
        self.code.age();
        self.functions.known.age();
        self.functions.indexes.age();
    }
}
