//! Node.js: the frames of V8's interpreter, of its three compilers and of its builtins.
//!
//! The collector moves and frees whatever a frame points to. So BPF notes each frame's function and code with their
//! fingerprints, and a name is shown only if what is read later has the same fingerprint.

mod builtins;
mod code;
#[cfg(test)]
mod fake;
mod function;
mod heap;
mod identity;
mod layout;
mod maglev;
mod names;
mod positions;
mod source;
mod walk;
mod wasm;

use crate::{Build, Cache, Cursor, Family, Recipe, Refusal, Run, Runtime, Sample, Splice, Spot};
use builtins::{Blob, Builtins};
use foldhash::HashSet;
use heap::Heap;
use layout::Layout;
use sojourn_abi::{runtimes::RUNTIME_V8, v8::V8};
use sojourn_binary::Elf;
use sojourn_model::UserStack;
use sojourn_process::Memory;
use std::{ops::Range, sync::Arc};
use wasm::Wasm;

#[cfg(fuzzing)]
pub use wasm::fuzz as fuzz_wasm;

pub const FAMILY: Family = Family { name: "v8", libraries: &["libnode"], marker: "v8dbg_", inspect };

const LEAF_BYTES: usize = 512 << 10;
/// V8 reserves its code's addresses in larger steps than this, so no library shares such a stretch with it.
const STRETCH_BITS: u32 = 16;
const MAX_FOREIGN: usize = 4096;

struct NodeBuild {
    layout: Layout,
    blob: Blob,
    text: Range<u64>,
}

fn inspect(elf: &Elf) -> Result<Arc<dyn Build>, String> {
    let layout = Layout::of(elf)?;
    let found = Blob::of(elf).and_then(|blob| Some((elf.layout.code_at(blob.range.start)?, blob)));
    let (text, blob) = found.ok_or_else(|| format!("{} without embedded builtins", layout.version))?;
    Ok(Arc::new(NodeBuild { layout, blob, text: text.address..text.address.saturating_add(text.size) }))
}

impl Build for NodeBuild {
    fn attach(self: Arc<Self>, _: &Memory, bias: u64) -> Result<Box<dyn Runtime>, Refusal> {
        Ok(Box::new(Node {
            text: self.text.start.wrapping_add(bias)..self.text.end.wrapping_add(bias),
            builtins: Builtins::new(&self.blob, bias),
            foreign: HashSet::default(),
            leaves: Cache::new(LEAF_BYTES),
            names: names::Names::default(),
            wasm: Wasm::new(&self.layout, bias),
            build: self,
        }))
    }
}

/// One process, with all its isolates.
struct Node {
    build: Arc<NodeBuild>,
    text: Range<u64>,
    builtins: Builtins,
    /// Stretches of code that turned out not to be V8's. A copy of the builtins looks like any library until it is read.
    foreign: HashSet<u64>,
    /// By an address, and by the fingerprint of any compiled code there.
    leaves: Cache<(u64, u64), Option<sojourn_machine::Exit>>,
    names: names::Names,
    wasm: Wasm,
}

impl Node {
    /// Whether the frame is of generated code that lies outside V8's heap.
    fn is_foreign(&self, spot: &Spot) -> bool {
        !spot.is_in_elf && self.foreign.contains(&(spot.address >> STRETCH_BITS))
    }

    fn disown<T>(&mut self, address: u64) -> Option<T> {
        if self.foreign.len() >= MAX_FOREIGN {
            self.foreign.clear();
        }
        self.foreign.insert(address >> STRETCH_BITS);
        None
    }
}

impl Runtime for Node {
    fn version(&self) -> String {
        self.build.layout.version.clone()
    }

    fn recipe(&self) -> Option<Recipe> {
        let v8 = V8 { text_start: self.text.start, text_end: self.text.end, ..self.build.layout.v8 };
        Some(Recipe::new(RUNTIME_V8, v8))
    }

    fn note_sleeper(&mut self, stack: &UserStack<'_>, memory: &Memory) -> Option<(Vec<u64>, bool)> {
        let (notes, is_cut) = Heap { memory, layout: &self.build.layout }.note_stack(stack);
        Some((bytemuck::cast_slice(&notes).to_vec(), is_cut))
    }

    fn claims(&self, address: u64, is_in_elf: bool) -> bool {
        let is_other = self.text.contains(&address) || is_in_elf && self.foreign.contains(&(address >> STRETCH_BITS));
        !is_other || self.builtins.are_known_at(address)
    }

    fn unwind(&mut self, sample: &Sample<'_>, from: Cursor) -> Option<Run> {
        let build = self.build.clone();
        walk::Walk::run(self, Heap { memory: sample.memory, layout: &build.layout }, sample, from)
    }

    fn weaves(&self, _: &UserStack<'_>, spots: &[Spot]) -> bool {
        spots.iter().any(|spot| self.is_foreign(spot))
    }

    /// Only the first stacks in a module of WebAssembly get here. The walk knows its code from then on.
    fn weave(&mut self, sample: &Sample<'_>, spots: &[Spot]) -> Vec<Splice> {
        let splice = |(at, spot): (usize, &Spot)| {
            let frame = self.is_foreign(spot).then(|| self.wasm.discover(sample, spot.address))??;
            Some(Splice { replaces: at..at + 1, frames: vec![frame] })
        };
        spots.iter().enumerate().filter_map(splice).collect()
    }

    fn weight(&self) -> usize {
        self.names.weight() + self.wasm.weight() + self.leaves.weight() + 16 * self.foreign.len()
    }

    fn age(&mut self) {
        self.names.age();
        self.leaves.age();
        self.wasm.age();
    }

    fn forget(&mut self) {
        (self.names, self.foreign) = Default::default();
        self.leaves.clear();
        self.wasm.forget();
    }
}
