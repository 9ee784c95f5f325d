//! What is known of each address in generated code at which a thread has stood.

use super::blobs::{Blob, CodeCache, Compiled, Kind};
use super::epoch::{Epoch, Moment};
use super::intrinsics::{self, Search};
use super::methods::Methods;
use super::scopes::{self, Point, Scope};
use super::stubs::StubNames;
use crate::{Cache, Cursor, frame_weight};
use sojourn_abi::now;
use sojourn_machine::{CALL_BYTES, Code, Exit, Read, Slot, ends_with_call, hotspot};
use sojourn_model::{Frame, FrameKind, SharedFrame};
use sojourn_process::Memory;
use std::sync::{Arc, OnceLock};

const BLOB_BYTES: usize = 1 << 20;
const SITE_BYTES: usize = 3 << 20;
/// How much of a blob is read for one address.
const CODE_KIB: usize = 12;
/// How far around the call of a stub its guards are looked for.
const GUARD_REACH: u64 = 3 << 10;

/// A frame of code that HotSpot has generated for itself.
pub fn stub_frame(name: &str) -> SharedFrame {
    SharedFrame::from(Frame::named(format!("[jvm: {name}]"), FrameKind::User))
}

fn is_after_call(memory: &Memory, address: u64) -> bool {
    memory.read(address.wrapping_sub(CALL_BYTES as u64)).is_some_and(ends_with_call)
}

pub struct Site {
    pub blob: Arc<Blob>,
    /// The ways to its caller, the likeliest first.
    pub exits: Vec<Exit>,
    /// The compiler has noted this very address, so the first way needs no check.
    pub is_exact: bool,
    pub follows_call: bool,
    /// In a blob of many stubs: the name of this one.
    pub routine: Option<Arc<str>>,
    scope: u64,
    /// Leaf first. They are set once all their names are proved.
    frames: OnceLock<Vec<SharedFrame>>,
    is_in_prologue: bool,
    /// It is in an intrinsic's own loop, of which the compiler has noted nothing.
    is_in_intrinsic: bool,
}

impl Site {
    /// Where its frame keeps the address that this one stands in for.
    pub fn original_pc_offset(&self, cursor: Cursor) -> Option<u64> {
        let Kind::Compiled(code) = &self.blob.kind else { return None };
        (!code.is_wrapper && code.deoptimizers.contains(&cursor.pc)).then_some(code.original_pc_offset)
    }
}

struct Seen {
    blob: Arc<Blob>,
    /// It was what ran at its address all this time.
    since: u64,
    checked_at: u64,
    first_read_at: u64,
}

pub struct Sites {
    pub code: CodeCache,
    scopes: scopes::Layout,
    calls: Option<intrinsics::Layout>,
    stubs: StubNames,
    epoch: Epoch,
    blobs: Cache<u64, Seen>,
    /// By the address, and whether the thread was interrupted there.
    sites: Cache<(u64, bool), Arc<Site>>,
}

impl Sites {
    pub fn new(
        code: CodeCache,
        scopes: scopes::Layout,
        calls: Option<intrinsics::Layout>,
        stubs: StubNames,
        epoch: Epoch,
    ) -> Self {
        Self { code, scopes, calls, stubs, epoch, blobs: Cache::new(BLOB_BYTES), sites: Cache::new(SITE_BYTES) }
    }

    /// The blob that lay at `address` at some time after the sample.
    fn blob(&mut self, moment: &Moment<'_>, address: u64) -> Option<Arc<Blob>> {
        let seen = match self.blobs.get(&address) {
            Some(seen) if seen.checked_at >= moment.sample.time => return Some(seen.blob.clone()),
            seen => seen,
        };
        let (memory, checked_at) = (moment.sample.memory, now());
        if let Some(seen) = seen {
            if self.code.is_still_there(memory, &seen.blob) {
                seen.checked_at = checked_at;
                return Some(seen.blob.clone());
            }
            self.blobs.remove(&address);
        }
        let blob = Arc::new(self.code.blob(memory, address)?);
        let seen = Seen { blob: blob.clone(), since: now(), checked_at, first_read_at: checked_at };
        self.blobs.insert(address, seen, size_of::<Blob>() + 64);
        Some(blob)
    }

    pub fn site(&mut self, moment: &Moment<'_>, cursor: Cursor) -> Option<Arc<Site>> {
        let (key, memory) = ((cursor.pc, cursor.was_interrupted), moment.sample.memory);
        if let Some(site) = self.sites.get(&key).cloned()
            && self.blob(moment, site.blob.address).is_some_and(|blob| blob.stamp == site.blob.stamp)
        {
            return Some(site);
        }
        let address = self.code.find(memory, cursor.pc)?;
        let blob = self.blob(moment, address).filter(|blob| blob.code.contains(&cursor.pc))?;
        let site = self.study(memory, blob, cursor).filter(|site| self.code.is_still_there(memory, &site.blob))?;
        Some(self.sites.insert(key, site.into(), Self::weigh(&[])).clone())
    }

    /// With all that a site may keep alive.
    fn weigh(frames: &[SharedFrame]) -> usize {
        let frames: usize = frames.iter().map(|frame| frame_weight(frame)).sum();
        size_of::<Site>() + size_of::<Blob>() + 4 * size_of::<Exit>() + frames
    }

    fn study(&mut self, memory: &Memory, blob: Arc<Blob>, cursor: Cursor) -> Option<Site> {
        let Cursor { pc, was_interrupted, .. } = cursor;
        let (whole, offset) = (Exit::of_frame(blob.frame_bytes), pc - blob.code.start);
        let code = Code::new(blob.code.clone(), CODE_KIB, |address, length| memory.bytes(address, length));
        let (mut scope, mut is_exact, mut is_in_prologue) = (0, false, false);
        let mut is_in_intrinsic = false;
        let guesses = Vec::from_iter(hotspot::OF_STUBS.iter().copied().map(Some));
        let exits = match &blob.kind {
            Kind::Stub(_) | Kind::Compiled(Compiled { is_wrapper: true, .. }) if was_interrupted => {
                [&[hotspot::exit(&code, pc, true)][..], &guesses, &[whole]].concat()
            }
            Kind::Stub(_) => [&[whole, hotspot::exit(&code, pc, true)][..], &guesses].concat(),
            Kind::Compiled(Compiled { is_wrapper: true, .. }) => vec![Some(Exit::CHAIN), whole],
            Kind::Compiled(method) => {
                let point = self.scopes.point_after(memory, method, offset.wrapping_sub((!was_interrupted).into()))?;
                is_exact = !was_interrupted && point.offset == offset && point.scope != 0;
                is_in_prologue = pc < method.body.start;
                let search = || {
                    hotspot::exit(&code, pc, false)
                        .or_else(|| hotspot::exit_by_frame(&code, pc, method.body.start, blob.frame_bytes))
                };
                let found = if is_exact { None } else { search() };
                // Before its frame is made, and after it is gone, no inlined method runs.
                let has_frame = found.is_none_or(|exit| match exit.stack_pointer {
                    Slot::Sp(offset) => i64::from(offset) >= blob.frame_bytes as i64,
                    _ => true,
                });
                if is_exact {
                    scope = point.scope;
                } else if has_frame && !is_in_prologue {
                    scope = self.likely_scope(memory, method, &code, pc, point);
                    is_in_intrinsic = was_interrupted && hotspot::is_in_vector_search(&code, pc);
                }
                vec![found, whole, was_interrupted.then_some(Exit::AT_ENTRY)]
            }
        };
        let follows_call = is_exact || !was_interrupted && is_after_call(memory, pc);
        let (exits, frames) = (exits.into_iter().flatten().collect(), OnceLock::new());
        let routine = matches!(blob.kind, Kind::Stub(_)).then(|| self.stubs.at(memory, pc)).flatten();
        Some(Site { blob, exits, is_exact, follows_call, routine, scope, frames, is_in_prologue, is_in_intrinsic })
    }

    /// For an address of which the compiler has noted nothing. Unless it was told to, it notes only safepoints, and
    /// then the next one in the code's order may be of any other inlined method.
    fn likely_scope(&self, memory: &Memory, method: &Compiled, code: &Code<impl Read>, pc: u64, next: Point) -> u64 {
        let start = code.range.start;
        let end = start.wrapping_add(next.offset);
        if next.scope != 0 && !is_after_call(memory, end) && !code.decode(end).is_some_and(|it| hotspot::is_poll(&it)) {
            return next.scope;
        }
        hotspot::nearest_safepoint(code, pc, |at| self.scope_at(memory, method, at.checked_sub(start)?))
            .unwrap_or(next.scope)
    }

    /// If the compiler has noted this very offset.
    fn scope_at(&self, memory: &Memory, method: &Compiled, offset: u64) -> Option<u64> {
        let point = self.scopes.point_after(memory, method, offset.checked_sub(1)?)?;
        (point.offset == offset && point.scope != 0).then_some(point.scope)
    }

    /// For an intrinsic's code at `pc`, or the call of its stub that returns there, of which the compiler has noted nothing.
    fn scopes_of_call(
        &self,
        memory: &Memory,
        methods: &Methods,
        site: &Site,
        pc: u64,
        stub: &str,
    ) -> Option<Vec<Scope>> {
        let (Kind::Compiled(method), start) = (&site.blob.kind, site.blob.code.start) else { return None };
        let code = Code::new(site.blob.code.clone(), CODE_KIB, |address, length| memory.bytes(address, length));
        // Only a noted offset is known to begin an instruction.
        let first = match (pc - start).checked_sub(GUARD_REACH) {
            Some(offset) => start.saturating_add(self.scopes.point_after(memory, method, offset)?.offset),
            None => method.body.start,
        };
        let noted = |address: u64| self.scope_at(memory, method, address.checked_sub(start)?);
        let guards = hotspot::guards(&code, first..pc.saturating_add(GUARD_REACH), pc, noted);
        let scopes = guards.into_iter().chain([site.scope]).filter_map(|at| self.scopes.scopes(memory, method, at));
        let own = vec![Scope { method: method.method, bytecode_index: None }];
        let nearby = Vec::from_iter(scopes.filter(|scopes| !scopes.is_empty()).chain([own]));
        Search::new(memory, self.calls.as_ref()?, &methods.layout, stub).scopes(method, &nearby)
    }

    /// `None` unless they are proved to be the sample's. `callee` names the stub that the site has called, if any.
    pub fn frames<'a>(
        &mut self,
        moment: &Moment<'_>,
        methods: &mut Methods,
        site: &'a Arc<Site>,
        cursor: Cursor,
        callee: Option<&str>,
    ) -> Option<&'a [SharedFrame]> {
        let code = match &site.blob.kind {
            Kind::Stub(name) => {
                return Some(site.frames.get_or_init(|| vec![stub_frame(site.routine.as_ref().unwrap_or(name))]));
            }
            Kind::Compiled(code) => code,
        };
        let seen = self.blobs.get(&site.blob.address).filter(|seen| seen.blob.stamp == site.blob.stamp)?;
        if seen.since > moment.sample.time {
            seen.since = self.epoch.vouch(moment)?;
        }
        if let Some(frames) = site.frames.get() {
            return Some(frames);
        }
        // What was read of a method before this code existed may be of another, whose place it has taken.
        let (memory, not_before) = (moment.sample.memory, seen.first_read_at);
        let stub = callee.filter(|_| !site.is_exact && !code.is_wrapper);
        let stub = stub.or(site.is_in_intrinsic.then_some(intrinsics::VECTOR_SEARCHES));
        let inferred = stub.and_then(|stub| self.scopes_of_call(memory, methods, site, cursor.pc, stub));
        let scopes = inferred.or_else(|| self.scopes.scopes(memory, code, site.scope))?;
        // A release that packs its scopes in another way fails here.
        if scopes.last().is_some_and(|outermost| outermost.method != code.method) {
            return None;
        }
        let mut frame = |address, index, is_inlined| {
            let (method, is_proved) = methods.get(moment, address, not_before, |_| true)?;
            is_proved.then(|| method.frame(index, is_inlined))
        };
        let frames = match scopes.split_last() {
            None => vec![frame(code.method, site.is_in_prologue.then_some(0), false)?],
            Some((_, inlined)) => (scopes.iter().enumerate())
                .map(|(depth, scope)| frame(scope.method, scope.bytecode_index, depth < inlined.len()))
                .collect::<Option<_>>()?,
        };
        if !self.code.is_still_there(memory, &site.blob) {
            return None;
        }
        self.sites.insert((cursor.pc, cursor.was_interrupted), site.clone(), Self::weigh(&frames));
        Some(site.frames.get_or_init(|| frames))
    }

    pub fn weight(&self) -> usize {
        self.blobs.weight() + self.sites.weight() + self.stubs.weight()
    }

    pub fn age(&mut self) {
        self.blobs.age();
        self.sites.age();
    }

    pub fn forget(&mut self) {
        self.blobs.clear();
        self.sites.clear();
    }
}
