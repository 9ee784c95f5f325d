//! What is known of each address that a stack has passed through.

use super::bytes::Source;
use super::code::CodeMap;
use super::compiled::{Code, Compiled};
use super::layout::Layout;
use super::leases::{Leases, Term, Times, Witness};
use super::methods::{EmbeddedPdbs, Method};
use crate::{Cache, Cursor, Sample, frame_weight};
use sojourn_machine::dotnet::{self, Position};
use sojourn_machine::{Exit, frames};
use sojourn_model::{SharedFrame, fingerprint};
use sojourn_process::Memory;
use std::sync::Arc;

const SITES_BYTES: usize = 3 << 20;
const METHODS_BYTES: usize = 2 << 20;
const PDBS_BYTES: usize = 8 << 20;
/// More than any epilogue has.
const AHEAD_BYTES: usize = 32;

/// A place in a compiled method.
#[derive(Clone)]
pub struct Site {
    /// `None` if its method can't be read.
    pub frame: Option<SharedFrame>,
    pub exit: Option<Exit>,
    /// Where the method begins.
    pub method: u64,
    /// It lies in an exception handler.
    pub is_handler: bool,
    /// For code that can be freed.
    term: Option<Term>,
}

pub enum Place {
    Method(Site),
    /// The method that is there now may have come after the sample.
    Unproved(Site),
    Stub,
    Freed,
    /// The runtime doesn't know the address.
    Elsewhere,
}

pub struct Sites {
    pub code: CodeMap,
    pub leases: Leases,
    /// By the program counter, and whether the frame was interrupted there.
    sites: Cache<(u64, bool), Site>,
    /// By their start. Only those that are never freed are kept.
    methods: Cache<u64, Arc<Method>>,
    pdbs: EmbeddedPdbs,
}

fn witness(code: &mut CodeMap, layout: &Layout, memory: &Memory, start: u64) -> Option<Witness> {
    let Code::Method(compiled) = code.find(layout, memory, start)? else { return None };
    let (method, _) = Method::read(layout, memory, compiled.method?)?;
    // The word before the code points to its header.
    let length = 8 + (compiled.function.range.end - start).min(256) as usize;
    let body = fingerprint(&(compiled.method, memory.exactly(start.checked_sub(8)?, length)?));
    Some(Witness { start: compiled.start, name: fingerprint(&method.name), body })
}

/// Whether a call ends at this address.
pub fn follows_call(memory: &Memory, address: u64) -> bool {
    let read = |at, length| Some(memory.some(at, length));
    let code = sojourn_machine::Code::new(address.saturating_sub(8)..address, 2, read);
    frames::landing(&code, address, |_| true).follows_call()
}

impl Sites {
    pub fn new() -> Self {
        let (sites, methods, pdbs) = (Cache::new(SITES_BYTES), Cache::new(METHODS_BYTES), Cache::new(PDBS_BYTES));
        Self { code: CodeMap::new(0), leases: Leases::new(), sites, methods, pdbs }
    }

    fn method(&mut self, layout: &Layout, memory: &Memory, compiled: &Compiled) -> Option<Arc<Method>> {
        if let Some(known) = self.methods.get(&compiled.start) {
            return Some(known.clone());
        }
        let (mut method, definition) = Method::read(layout, memory, compiled.method?)?;
        if let Some(points) = definition.and_then(|definition| definition.points(memory, &mut self.pdbs)) {
            method.add_lines(layout, memory, compiled, &points);
        }
        let method = Arc::new(method);
        if compiled.collectible_in.is_none() {
            self.methods.insert(compiled.start, method.clone(), method.weight());
        }
        Some(method)
    }

    pub fn at(&mut self, layout: &Layout, sample: &Sample<'_>, cursor: Cursor) -> Place {
        let (key, memory) = ((cursor.pc, cursor.was_interrupted), sample.memory);
        let times = Times { sample: sample.time, now: sample.now, clock: sojourn_abi::now };
        let mut known = self.sites.get(&key).cloned();
        let look = |start| witness(&mut self.code, layout, memory, start);
        known.take_if(|site| site.term.is_some_and(|term| !self.leases.lasts(term, times, look)));
        let site = match known.ok_or(()).or_else(|()| self.read(layout, memory, cursor, times)) {
            Ok(site) => site,
            Err(place) => return place,
        };
        match site.term {
            Some(term) if !self.leases.had_begun(term, times) => Place::Unproved(site),
            _ => Place::Method(site),
        }
    }

    fn read(&mut self, layout: &Layout, memory: &Memory, cursor: Cursor, times: Times) -> Result<Site, Place> {
        // A return address may lie past its function's end.
        let address = cursor.pc.wrapping_sub((!cursor.was_interrupted).into());
        let compiled = match self.code.find(layout, memory, address).ok_or(Place::Elsewhere)? {
            Code::Method(compiled) => compiled,
            Code::Stub => return Err(Place::Stub),
            Code::Freed => {
                self.leases.note_reuse();
                return Err(Place::Freed);
            }
        };
        let (method, range) = (self.method(layout, memory, &compiled), &compiled.function.range);
        let ahead = if cursor.was_interrupted { memory.some(cursor.pc, AHEAD_BYTES) } else { Vec::new() };
        let [offset, function_length] = [cursor.pc, range.end].map(|address| (address - range.start) as u32);
        let mut site = Site {
            frame: method.as_ref().map(|method| method.frame(address.wrapping_sub(compiled.start))),
            exit: dotnet::exit(&compiled.function.unwind, Position { offset, function_length, ahead: &ahead }),
            method: compiled.start,
            is_handler: range.start != compiled.start,
            term: None,
        };
        if let Some(section) = compiled.collectible_in {
            let Some(method) = method else { return Err(Place::Unproved(site)) };
            let place = if method.is_dynamic { compiled.start } else { section };
            // A new lease's witness must be the method that was just read.
            let look = |start| {
                let witness = witness(&mut self.code, layout, memory, start)?;
                (start != compiled.start || witness.name == fingerprint(&method.name)).then_some(witness)
            };
            site.term = Some(self.leases.term(place, compiled.start, times, look).ok_or(Place::Freed)?);
        }
        if let Some(frame) = &site.frame {
            self.sites.insert((cursor.pc, cursor.was_interrupted), site.clone(), frame_weight(frame));
        }
        Ok(site)
    }

    pub fn weight(&self) -> usize {
        self.code.weight() + self.leases.weight() + self.sites.weight() + self.methods.weight() + self.pdbs.weight()
    }

    pub fn age(&mut self) {
        self.leases.age();
        self.sites.age();
        self.methods.age();
        self.pdbs.age();
    }

    pub fn forget(&mut self) {
        self.leases.forget();
        self.sites.clear();
        self.methods.clear();
        self.pdbs.clear();
    }
}
