//! CPython. Its frames lie on the heap, so BPF notes them at the sample, and they join the native ones afterwards.

pub mod asyncio;
mod code;
mod fields;
pub mod layout;
mod lines;
mod notes;
mod offsets;
mod published;
mod release;
mod trampolines;
mod validation;

use crate::weave::{self, Group, marker};
use crate::{Build, Cache, Cursor, Family, Recipe, Refusal, Run, Runtime, Sample, Splice, Spot};
use code::Code;
use layout::Layout;
use notes::{Note, NotedFrame};
use sojourn_abi::runtimes::RUNTIME_CPYTHON;
use sojourn_model::{Frame, FrameKind, SharedFrame, UserStack};
use sojourn_process::Memory;
use std::sync::Arc;
use trampolines::Trampolines;

pub use release::is_unexported;

const CACHE_BYTES: usize = 4 << 20;

pub const FAMILY: Family = Family {
    name: "cpython",
    libraries: &["libpython"],
    marker: "PyEval_EvalCode",
    inspect: |elf| Ok(Arc::new(Layout::of(elf)?)),
};

impl Build for Layout {
    fn attach(self: Arc<Self>, memory: &Memory, bias: u64) -> Result<Box<dyn Runtime>, Refusal> {
        if self.is_inferred && !validation::offsets_lead_to_a_frame(&self, memory, bias) {
            return Err(Refusal::NotYet);
        }
        let (codes, trampolines) = (Cache::new(CACHE_BYTES), Trampolines::default());
        Ok(Box::new(Interpreter { layout: self, bias, codes, trampolines, seen_loop: None }))
    }
}

struct Interpreter {
    layout: Arc<Layout>,
    bias: u64,
    /// By address and fingerprint.
    codes: Cache<(u64, u32), Code>,
    trampolines: Trampolines,
    /// In a file without a symbol for the loop: the function in which earlier stacks had their Python frames.
    seen_loop: Option<u64>,
}

impl Interpreter {
    fn is_loop(&self, spot: &Spot) -> bool {
        weave::is_in_loop(spot, self.bias, &self.layout.main_loop, &self.layout.cold_loop)
    }

    /// `None` for a frame that isn't shown.
    fn name(&mut self, sample: &Sample<'_>, noted: NotedFrame<'_>) -> Option<SharedFrame> {
        let key = (noted.code, noted.print);
        let code = match self.codes.get(&key) {
            Some(code) => code,
            None => {
                let Some(code) = Code::read(&self.layout, sample.memory, key.0, key.1) else {
                    let spelled = noted.as_spelled();
                    sample.fell_short.update(|so_far| so_far || spelled.is_none());
                    return Some(spelled.map_or_else(|| marker(Frame::UNKNOWN), SharedFrame::from));
                };
                let bytes = code.weight();
                self.codes.insert(key, code, bytes)
            }
        };
        (!code.is_interpreters_own()).then(|| code.frame(&self.layout, noted.instruction).into())
    }

    /// Before 3.12 no frame tells where its loop is.
    fn place(&self, groups: &mut [Group], cframe: u64, stack: &UserStack<'_>, spots: &[Spot]) {
        if self.layout.minor >= 10 {
            let previous = |&cframe: &u64| stack.word(cframe.wrapping_add(self.layout.offsets.cframe_previous));
            let cframes = std::iter::successors(Some(cframe), previous);
            groups.iter_mut().zip(cframes).for_each(|(group, cframe)| group.place = weave::owner_of(cframe, spots));
            return;
        }
        let loops: Vec<_> = (0..spots.len()).filter(|&at| self.is_loop(&spots[at])).collect();
        weave::place_in_order(groups, &loops);
    }
}

impl Runtime for Interpreter {
    fn version(&self) -> String {
        format!("CPython 3.{}{}", self.layout.minor, if self.layout.is_free_threaded { "t" } else { "" })
    }

    fn recipe(&self) -> Option<Recipe> {
        Some(Recipe::new(RUNTIME_CPYTHON, self.layout.recipe(self.bias)))
    }

    fn note_sleeper(&mut self, stack: &UserStack<'_>, memory: &Memory) -> Option<(Vec<u64>, bool)> {
        Some(notes::take(&self.layout.recipe(self.bias), memory, stack.tls))
    }

    fn claims(&self, _: u64, is_in_elf: bool) -> bool {
        !is_in_elf && self.layout.minor >= 12
    }

    fn unwind(&mut self, sample: &Sample<'_>, from: Cursor) -> Option<Run> {
        self.trampolines.unwind(sample, from)
    }

    fn weaves(&self, stack: &UserStack<'_>, spots: &[Spot]) -> bool {
        weave::has_notes(stack) || spots.iter().any(|it| self.is_loop(it))
    }

    fn weave(&mut self, sample: &Sample<'_>, spots: &[Spot]) -> Vec<Splice> {
        let noted = sample.stack.notes.as_ref();
        let Some((cframe, notes)) = noted.and_then(|noted| notes::read(&noted.words)) else {
            sample.fell_short.set(true);
            return Vec::new();
        };
        let (mut groups, mut open, minor) = (Vec::new(), Group::default(), self.layout.minor);
        for note in notes {
            match note {
                Note::Entry(address) => open.place = weave::owner_of(address, spots),
                Note::Frame(noted) => {
                    open.frames.extend(self.name(sample, noted));
                    if minor >= 12 || (minor == 11 && !noted.is_entry) {
                        continue;
                    }
                }
            }
            groups.push(std::mem::take(&mut open));
        }
        groups.extend((!open.frames.is_empty()).then_some(open));
        if groups.iter().flat_map(|group| &group.frames).all(|frame| frame.kind != FrameKind::CPython) {
            return Vec::new();
        }
        if minor < 12 {
            self.place(&mut groups, cframe, sample.stack, spots);
        }
        if self.layout.main_loop.is_empty() {
            self.seen_loop = groups.iter().find_map(|group| spots.get(group.place?)?.function).or(self.seen_loop);
        }
        if let Some(outermost) = groups.last_mut().filter(|_| noted.is_some_and(|noted| noted.is_cut)) {
            outermost.frames.push(marker(Frame::TRUNCATED));
            // The entry that would tell its place is cut off too.
            let taken = groups.iter().filter_map(|group| group.place).max();
            let is_loop =
                |spot: &Spot| self.is_loop(spot) || spot.function.is_some() && spot.function == self.seen_loop;
            let next = (taken.map_or(0, |at| at + 1)..spots.len()).find(|&at| is_loop(&spots[at]));
            groups.last_mut().into_iter().for_each(|outermost| outermost.place = outermost.place.or(next));
        }
        weave::splices(groups, spots, |spot| self.layout.code.contains(&spot.address.wrapping_sub(self.bias)))
    }

    fn weight(&self) -> usize {
        self.codes.weight() + self.trampolines.weight()
    }

    fn age(&mut self) {
        self.codes.age();
        self.trampolines.age();
    }

    fn forget(&mut self) {
        self.codes.clear();
        self.trampolines = Trampolines::default();
    }
}
