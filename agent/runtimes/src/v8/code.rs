//! Which functions and lines each instruction of a piece of compiled code stands for.

use super::function::Function;
use super::heap::Heap;
use super::identity::Note;
use super::maglev;
use super::positions::{self, Position, row_at};
use crate::frame_weight;
use sojourn_abi::v8::*;
use sojourn_model::Frame;
use std::sync::Arc;

/// An inlined call has its position, and the number of its function.
const INLINING_BYTES: usize = 16;
/// The number for a call of the code's own function.
const ITSELF: u32 = u32::MAX;
const MAX_INLININGS: usize = 1024;
const MAX_DEPTH: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
struct Place {
    line: u32,
    inlining: Option<u16>,
}

pub struct Code {
    /// 0 for baseline code, which is asked by offset.
    start: u64,
    own: Frame,
    /// Each inlined call's function, and where it was called.
    inlinings: Vec<(Frame, Place)>,
    rows: Vec<(u32, Place)>,
}

impl Code {
    /// `None` unless the note's code is still there. `function_of` takes a function and its fingerprint.
    pub fn read(
        heap: &Heap<'_>,
        note: &Note,
        own: &Arc<Function>,
        mut function_of: impl FnMut(u64, u64) -> Option<Arc<Function>>,
    ) -> Option<Self> {
        let code = heap.compiled_at(note.address).filter(|code| code.kind == note.kind)?;
        let table = heap.byte_array(heap.field(code.object, heap.layout.code_positions)?)?;
        let mut this = Self { start: 0, own: own.frame.clone(), inlinings: Vec::new(), rows: Vec::new() };
        if note.kind == V8_BASELINE {
            let identity = heap.identity(note.shared).filter(|identity| identity.print == note.print)?;
            (identity.data == code.object && note.address - code.start == u64::from(note.detail)).then_some(())?;
            let bytecodes = heap.bytes(heap.bytecode(code.data)?, heap.layout.bytecode_data.into())?;
            let rows = positions::baseline_rows(&table, &bytecodes, &heap.layout.bytecode_sizes);
            let place = |offset| Place { line: own.line_of_bytecode(offset), inlining: None };
            this.rows.extend(rows.map(|(start, offset)| (start, place(offset))));
        } else {
            this.start = code.start;
            let inlined = heap.code_print(&code, note.print).filter(|(print, _)| *print == note.detail)?.1;
            let calls = heap.byte_array(heap.field(code.data, heap.layout.deopt_inlinings)?)?;
            let calls = calls.as_chunks::<INLINING_BYTES>().0.iter().take(MAX_INLININGS);
            let calls = calls.map(|call| bytemuck::pod_read_unaligned::<[u64; 2]>(call));
            let (callers, numbers): (Vec<_>, Vec<_>) =
                calls.map(|[at, number]| (Position::of(at), number as u32)).unzip();
            let function = |number| match number {
                ITSELF => Some(own.clone()),
                _ => inlined.get(number as usize).and_then(|&(shared, print)| function_of(shared, print)),
            };
            let functions: Vec<_> = numbers.into_iter().map(function).collect::<Option<_>>()?;
            let rows = match table.is_empty() && heap.layout.positions_are_in_exits {
                true => maglev::rows(heap, &code, &callers)?,
                false => positions::rows(&table, heap.layout.encoding).collect(),
            };
            this.add_optimized(own, &functions, &callers, rows)?;
        }
        this.rows.dedup_by_key(|row| row.1);
        this.rows.shrink_to_fit();
        (heap.compiled_at(code.start) == Some(code)).then_some(this)
    }

    /// Each inlined call has one of `functions`, and one of `callers`.
    fn add_optimized(
        &mut self,
        own: &Arc<Function>,
        functions: &[Arc<Function>],
        callers: &[Position],
        rows: Vec<(u32, Position)>,
    ) -> Option<()> {
        let place = |Position { offset, inlining }| {
            let function = inlining.map_or(Some(own), |index| functions.get(usize::from(index)))?;
            Some(Place { line: function.line_of(offset), inlining })
        };
        for (function, &caller) in functions.iter().zip(callers) {
            self.inlinings.push((Frame { is_inlined: true, ..function.frame.clone() }, place(caller)?));
        }
        self.rows =
            rows.into_iter().map(|(offset, position)| Some((offset, place(position)?))).collect::<Option<_>>()?;
        Some(())
    }

    /// The innermost first.
    pub fn frames_at(&self, address: u64) -> Option<Vec<Frame>> {
        let first = Place { line: self.own.line, inlining: None };
        let mut place = row_at(&self.rows, address.checked_sub(self.start)?.try_into().ok()?).unwrap_or(first);
        let mut frames = Vec::new();
        while let Some(index) = place.inlining {
            let (frame, caller) = self.inlinings.get(usize::from(index)).filter(|_| frames.len() < MAX_DEPTH)?;
            frames.push(Frame { line: place.line, ..frame.clone() });
            place = *caller;
        }
        frames.push(Frame { line: place.line, ..self.own.clone() });
        Some(frames)
    }

    pub fn weight(&self) -> usize {
        let frames = self.inlinings.iter().map(|inlining| &inlining.0).chain([&self.own]);
        frames.map(frame_weight).sum::<usize>() + self.rows.capacity() * size_of::<(u32, Place)>()
    }
}
