//! What is known of one binary's code. All is read on first need, and remembered unless the read failed.

use crate::budget::{Budget, timed};
use crate::cfi::{self, Entry, Form, Index};
use crate::code;
use crate::go::{GoFrames, GoRule};
use foldhash::HashMap;
use sojourn_binary::{Binary, PerAddress, QUICK, Unavailable, Weigh};
use sojourn_machine::frames::{Landing, MAX_ENTRY_CODE, Reading};
use sojourn_machine::rule::Rule;
use sojourn_model::FileOffset;
use std::{collections::BTreeMap, ops::Range, sync::Arc, time::Duration};

/// How long capture may stand still for a debug file, which may hold the only rules.
const DEBUG_FILE_TIMEOUT: Duration = Duration::from_millis(100);

#[derive(PartialEq, Eq, Hash)]
pub(crate) enum Way {
    Table(Rule),
    Go(GoRule),
}

/// What the tables say of one instruction.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Guide {
    pub function: Range<u64>,
    pub function_offset: Option<FileOffset>,
    pub way: Way,
}

impl Guide {
    fn weight(&self) -> usize {
        let (Way::Table(rule) | Way::Go(GoRule { rule, .. })) = &self.way;
        32 + size_of::<Self>() + rule.weight()
    }

    /// Its rule, unless a signal or Go's runtime has a hand in the way to the caller.
    pub fn ordinary_rule(&self) -> Option<&Rule> {
        match &self.way {
            Way::Table(rule) => (!rule.is_signal_frame).then_some(rule),
            Way::Go(go) => go.is_ordinary().then_some(&go.rule),
        }
    }
}

/// Ranges of code by their start, with their end. Those with nothing are known to have nothing.
struct Ranges<T>(BTreeMap<u64, (u64, Option<T>)>);

impl<T> Default for Ranges<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Ranges<T> {
    fn get(&self, address: u64) -> Option<(Range<u64>, Option<&T>)> {
        let (&start, (end, value)) = self.0.range(..=address).next_back()?;
        (address < *end).then_some((start..*end, value.as_ref()))
    }

    fn get_or_read(
        &mut self,
        address: u64,
        read: impl FnOnce() -> Result<(Range<u64>, Option<T>), Unavailable>,
    ) -> Result<Option<(Range<u64>, &T)>, Unavailable> {
        if self.get(address).is_none() {
            let (range, value) = read()?;
            self.0.insert(range.start, (range.end, value));
        }
        Ok(self.get(address).and_then(|(range, value)| Some((range, value?))))
    }
}

#[derive(Default)]
struct Frames {
    entries: Ranges<Entry>,
    index: Index,
    bytes: usize,
}

type Found = Result<Option<(Range<u64>, Way)>, Unavailable>;

impl Frames {
    fn rule(&mut self, file: &Arc<Binary>, form: Form, address: u64, budget: &mut Budget) -> Found {
        let index = self.index.clone();
        // The first search may have to index the section.
        let is_first = self.entries.0.is_empty();
        let read = || {
            let job = move |elf: &_| cfi::find(elf, form, &index, address);
            let found = if is_first { file.prepare(job) } else { file.read(QUICK, job) }?;
            self.bytes += 64 + found.1.as_ref().map_or(0, Entry::weight);
            Ok(found)
        };
        let found = self.entries.get_or_read(address, read)?;
        Ok(found.map(|(range, entry)| (range, Way::Table(budget.charge(timed(|| entry.rule(address)))))))
    }
}

#[derive(Default)]
pub(crate) struct Tables {
    guides: PerAddress<Option<Arc<Guide>>>,
    go: Ranges<GoFrames>,
    eh_frame: Frames,
    debug_frame: Frames,
    readings: HashMap<u64, Arc<Reading>>,
    landings: HashMap<u64, Landing>,
    entry_code: Option<Range<u64>>,
    bytes: usize,
}

impl Weigh for Tables {
    fn weight(&self) -> usize {
        let slots = self.readings.capacity() + self.landings.capacity();
        let frames = [&self.eh_frame, &self.debug_frame].map(|frames| frames.bytes + frames.index.weight());
        self.bytes + self.guides.weight() + 17 * slots + frames[0] + frames[1]
    }

    /// A function's entry serves only its new addresses, so it is read again for the next of those.
    fn age(&mut self) {
        self.guides.age();
        (self.go, self.readings, self.landings) = Default::default();
        for frames in [&mut self.eh_frame, &mut self.debug_frame] {
            (frames.entries, frames.bytes) = Default::default();
        }
        self.bytes = self.guides.answers().flatten().map(|guide| guide.weight()).sum();
    }
}

impl Tables {
    pub fn guide(&mut self, binary: &Arc<Binary>, address: u64, budget: &mut Budget) -> Option<Arc<Guide>> {
        if let Some(known) = self.guides.get(address) {
            return known.clone();
        }
        let guide = budget.may_learn().then(|| self.read_way(binary, address, budget))?.ok()?.map(|(function, way)| {
            let function_offset = binary.layout().and_then(|layout| layout.offset_of(function.start));
            Arc::new(Guide { function, function_offset, way })
        });
        if self.guides.insert(address, guide.clone()) {
            self.bytes += guide.as_deref().map_or(0, Guide::weight);
        }
        guide
    }

    fn read_way(&mut self, binary: &Arc<Binary>, address: u64, budget: &mut Budget) -> Found {
        let layout = binary.layout().ok_or(Unavailable)?;
        if layout.is_go {
            // The first search must find the table.
            let is_first = self.go.0.is_empty();
            let read = || {
                let job = move |elf: &_| timed(|| GoFrames::find(elf, address));
                let found = budget.charge(if is_first { binary.prepare(job) } else { binary.read(QUICK, job) }?);
                self.bytes += 64 + found.1.as_ref().map_or(0, GoFrames::weight);
                Ok(found)
            };
            if let Some((range, frames)) = self.go.get_or_read(address, read)? {
                return Ok(Some((range, Way::Go(frames.rule(address)))));
            }
        }
        if let Some(found) = self.eh_frame.rule(binary, Form::EhFrame, address, budget)? {
            return Ok(Some(found));
        }
        let has_rules = |file: &Arc<Binary>| file.layout().is_some_and(|it| it.section(".debug_frame").is_some());
        match Some(binary.clone()).filter(has_rules).or_else(|| binary.debug_file(DEBUG_FILE_TIMEOUT).filter(has_rules))
        {
            Some(file) => self.debug_frame.rule(&file, Form::DebugFrame, address, budget),
            None => Ok(None),
        }
    }

    /// Whether it lies in the code at the file's entry point, which often has no unwind data.
    pub fn is_entry_code(&mut self, binary: &Arc<Binary>, address: u64) -> bool {
        let entry = binary.layout().map_or(0, |layout| layout.entry);
        if entry == 0 || address.wrapping_sub(entry) >= MAX_ENTRY_CODE {
            return false;
        }
        self.entry_code = self.entry_code.take().or_else(|| binary.read(QUICK, code::entry_code).ok());
        self.entry_code.as_ref().is_some_and(|code| code.contains(&address))
    }

    fn remember(&mut self, address: u64, reading: Reading) {
        self.bytes += reading.weight();
        self.readings.insert(address, reading.into());
    }

    /// What the machine code says of the frame whose next instruction is at `address`.
    pub fn reading(&mut self, binary: &Arc<Binary>, address: u64, budget: &mut Budget) -> Option<Arc<Reading>> {
        if !self.readings.contains_key(&address) && budget.may_read_code() {
            let reading = binary.read(QUICK, move |elf| timed(|| code::read(elf, address))).ok()?;
            self.remember(address, budget.charge(reading));
        }
        self.readings.get(&address).cloned()
    }

    pub fn landing(&mut self, binary: &Arc<Binary>, address: u64, budget: &mut Budget) -> Option<Landing> {
        if !self.landings.contains_key(&address) && budget.may_read_code() {
            // Where a call has no rule, its reading is wanted next. One job for both halves the waiting.
            let has_no_rule = matches!(self.read_way(binary, address.wrapping_sub(1), budget), Ok(None));
            let job = move |elf: &_| {
                let landing = code::landing(elf, address);
                (landing, (has_no_rule && landing.follows_call()).then(|| timed(|| code::read(elf, address))))
            };
            let (landing, reading) = binary.read(QUICK, job).ok()?;
            self.landings.insert(address, landing);
            reading.into_iter().for_each(|reading| self.remember(address, budget.charge(reading)));
        }
        self.landings.get(&address).copied()
    }
}
