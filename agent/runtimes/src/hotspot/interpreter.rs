//! The parts of the interpreter's code in which its frame pointer doesn't lead to a whole frame.

use super::tables::{Pages, Tables};
use sojourn_machine::hotspot::{self, Stage};
use sojourn_process::Memory;
use std::ops::Range;

const MAX_BYTES: u64 = 4 << 20;
const MAX_PARTS: usize = 1024;
const MAX_ENTRY_BYTES: u64 = 16 << 10;

pub struct Interpreter {
    pub code: Range<u64>,
    /// The code of each kind of entry, and where it has set its frame pointer.
    entries: Vec<(Range<u64>, Option<u64>)>,
    /// Where deoptimized frames go on.
    pub resumptions: Range<u64>,
}

impl Interpreter {
    /// `None` until it has been generated, when its unused room is given back.
    pub fn read(tables: &Tables, memory: &Memory) -> Option<Self> {
        let queue = memory.pointer(tables.address("AbstractInterpreter::_code")?, 0)?;
        let member = |name| tables.field(name)?.read(memory, queue);
        let (start, length) = (member("StubQueue::_stub_buffer")?, member("StubQueue::_queue_end")?);
        if !(1..MAX_BYTES).contains(&length) || member("StubQueue::_buffer_limit")? != length {
            return None;
        }
        let mut found = Self { code: start..start.checked_add(length)?, entries: Vec::new(), resumptions: 0..0 };
        let (size, title) =
            (tables.field("InterpreterCodelet::_size")?, tables.field("InterpreterCodelet::_description")?);
        let (mut pages, mut part) = (Pages::new(memory), start..start);
        for _ in 0..MAX_PARTS {
            if part.end >= found.code.end {
                break;
            }
            part = part.end..part.end.checked_add(size.read(memory, part.end)?)?;
            let title = pages.text_at(part.start.checked_add(title.offset)?).unwrap_or_default();
            if title.starts_with("method entry point") {
                let bytes = memory.bytes(part.start, (part.end - part.start).min(MAX_ENTRY_BYTES) as usize)?;
                found.entries.push((part.clone(), hotspot::frame_link(&bytes).map(|at| part.start + at as u64)));
            } else if title.starts_with("deoptimization entry") {
                found.resumptions = part.clone();
            }
        }
        Some(found)
    }

    pub fn stage(&self, pc: u64) -> Stage {
        match self.entries.iter().find(|entry| entry.0.contains(&pc)) {
            None => Stage::Running,
            Some(&(_, Some(linked))) => hotspot::stage(pc.wrapping_sub(linked) as i64),
            Some(_) => Stage::Entering,
        }
    }
}
