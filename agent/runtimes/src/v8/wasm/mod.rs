//! WebAssembly. Its code lies outside V8's heap, in ranges that the process's one `WasmCodeManager` maps to their modules.
//!
//! A module can be freed, and another can take its addresses. So a name is shown only if the same module was seen both
//! before and after the sample.

mod binary;
mod maps;
mod module;

use super::layout::Layout;
use crate::Sample;
use maps::{Map, is_pointer, words_at};
use module::Module;
use sojourn_model::{Frame, FrameKind, SharedFrame};
use sojourn_process::Memory;
use std::ops::Range;

const SECOND: u64 = 1_000_000_000;
/// So much of V8's zeroed data is searched for the pointer to the manager, and so much of each object for its map.
const MAX_DATA_WORDS: usize = 128 << 10;
const MAX_POINTERS: usize = 8192;
const MANAGER_WORDS: usize = 32;
const MAX_SPACES: usize = 64;

/// A range of addresses for one module's code.
struct Space {
    range: Range<u64>,
    /// `None` for the wrappers that all modules share, and for a module that can't be read.
    module: Option<Module>,
    /// It held this module all this time.
    since: u64,
    checked_at: u64,
}

pub struct Wasm {
    /// Where the variables of V8's file that start as zeros begin.
    zeroed_data: Option<u64>,
    size_in_code: usize,
    spaces_by_start: Option<Map>,
    /// When the manager may next be searched for, and how long the wait after that is.
    next_search: u64,
    pause: u64,
    /// The one that was found last comes last.
    spaces: Vec<Space>,
    aged_at: u64,
}

/// For code that is known to be WebAssembly, and no more.
fn unnamed() -> SharedFrame {
    Frame::named("[wasm]", FrameKind::User).into()
}

#[cfg(fuzzing)]
pub fn fuzz(bytes: &[u8]) {
    binary::Contents::read(bytes.len() as u64, |at, length| Some(bytes[at as usize..][..length].into()));
}

/// The range that holds `address`, and its module's address.
fn look_up(map: Map, memory: &Memory, address: u64) -> Option<(Range<u64>, u64)> {
    let (start, value) = map.at_or_before(memory, address)?;
    let [end, module] = memory.read(value)?;
    (address < end).then_some((start..end, module))
}

impl Wasm {
    pub fn new(layout: &Layout, bias: u64) -> Self {
        let zeroed_data = layout.zeroed_data.map(|address| address.wrapping_add(bias));
        Self {
            zeroed_data,
            size_in_code: layout.wasm_code_size,
            spaces_by_start: None,
            next_search: 0,
            pause: SECOND / 16,
            spaces: Vec::new(),
            aged_at: 0,
        }
    }

    /// Only an unexported variable points to the manager. It is the object whose map leads from `address` to a module.
    fn find_manager(&self, memory: &Memory, address: u64) -> Option<Map> {
        let data = words_at(memory, self.zeroed_data?.checked_next_multiple_of(8)?, MAX_DATA_WORDS);
        let has_module = |&map: &Map| {
            look_up(map, memory, address).and_then(|it| Module::read(memory, it.1, self.size_in_code)).is_some()
        };
        // One by one, as a batch would end at each of the many words that only look like pointers.
        let map_in = |object| Map::all_in(memory, object, &words_at(memory, object, MANAGER_WORDS)).find(has_module);
        data.into_iter().filter(|&word| is_pointer(word)).take(MAX_POINTERS).find_map(map_in)
    }

    /// For code that nothing has named. If it is WebAssembly, this gives its frame, and `holds` knows it from now on.
    pub fn discover(&mut self, sample: &Sample<'_>, address: u64) -> Option<SharedFrame> {
        if self.spaces_by_start.is_none() && sample.now >= self.next_search {
            (self.next_search, self.pause) = (sample.now + self.pause, (2 * self.pause).min(60 * SECOND));
            self.spaces_by_start = self.find_manager(sample.memory, address);
        }
        if !self.holds(sample, address) {
            let (range, module) = look_up(self.spaces_by_start?, sample.memory, address)?;
            let (module, now) = (Module::read(sample.memory, module, self.size_in_code), sojourn_abi::now());
            self.spaces.drain(..self.spaces.len().saturating_sub(MAX_SPACES - 1));
            self.spaces.push(Space { range, module, since: now, checked_at: now });
        }
        Some(self.frame(sample, address))
    }

    /// Whether `address` lies in a known range that still has the same module.
    pub fn holds(&mut self, sample: &Sample<'_>, address: u64) -> bool {
        let Some(at) = self.spaces.iter().position(|space| space.range.contains(&address)) else { return false };
        let (space, memory) = (&mut self.spaces[at], sample.memory);
        if space.checked_at < sample.time {
            space.checked_at = sojourn_abi::now();
            let present = self.spaces_by_start.and_then(|map| look_up(map, memory, address));
            let is_same = present.is_some_and(|(range, address)| {
                range == space.range && space.module.as_ref().map_or(address == 0, |it| it.is_at(memory, address))
            });
            if !is_same {
                self.spaces.remove(at);
                return false;
            }
        }
        true
    }

    /// For an address that it [`holds`](Self::holds).
    pub fn frame(&mut self, sample: &Sample<'_>, address: u64) -> SharedFrame {
        let space = self.spaces.iter_mut().find(|space| space.range.contains(&address) && space.since <= sample.time);
        let frame = space.and_then(|space| match &mut space.module {
            Some(module) => module.frame(sample.memory, address, sample.time),
            None => Some(None),
        });
        sample.fell_short.update(|so_far| so_far || frame.is_none());
        frame.flatten().unwrap_or_else(unnamed)
    }

    /// Tells the range that holds `address` from any other that has lain there.
    pub fn stamp(&self, address: u64) -> Option<u64> {
        self.spaces.iter().find(|space| space.range.contains(&address)).map(|space| space.since)
    }

    pub fn weight(&self) -> usize {
        self.spaces.iter().filter_map(|space| space.module.as_ref()).map(Module::weight).sum()
    }

    /// Drops the ranges that no sample has shown since the last call.
    pub fn age(&mut self) {
        let last = std::mem::replace(&mut self.aged_at, sojourn_abi::now());
        self.spaces.retain(|space| space.checked_at >= last);
    }

    pub fn forget(&mut self) {
        self.spaces.clear();
    }
}
