//! Follows a thread's Java frames outward, until they lead to native code.

use super::HotSpot;
use super::blobs::Kind;
use super::epoch::Moment;
use super::sites::Site;
use crate::{Cursor, Found, Run, Sample};
use sojourn_machine::{Exit, hotspot};
use sojourn_model::{Frame, FrameKind, Registers, SharedFrame, StackEnd};
use sojourn_unwind::MAX_FRAMES;
use std::sync::Arc;

/// A call has fewer bytes of arguments and locals.
const MAX_LOCALS_BYTES: u64 = 512 << 10;
const MAX_STUB_FRAME_BYTES: u64 = 8 << 10;
/// A chunk's copy is walked as if it lay at this address.
pub const COPY_BASE: u64 = 1 << 20;

pub type Next = Result<Cursor, StackEnd>;

pub struct Walk<'a> {
    pub jvm: &'a mut HotSpot,
    pub moment: Moment<'a>,
    pub frames: Vec<Found>,
    /// While a virtual thread's frames on the heap are walked: the copy of their chunk, which stands in for the stack.
    pub chunk: Option<Vec<u64>>,
    /// Where the first two frames stand.
    innermost: Vec<u64>,
    /// The name of the stub that the last step has left.
    callee: Option<Arc<str>>,
    /// The frames just passed are being rebuilt for the interpreter, and so may the next one be.
    pub is_deoptimizing: bool,
    /// So many frames precede the first step that was made by code which may have taken another's place.
    sure_frames: Option<usize>,
}

impl<'a> Walk<'a> {
    pub fn run(jvm: &'a mut HotSpot, sample: &'a Sample<'a>, mut cursor: Cursor) -> Run {
        let may_sleep = !jvm.sites.code.contains(sample.stack.registers.0[Registers::PROGRAM_COUNTER]);
        let moment = Moment::new(sample, may_sleep);
        let (frames, chunk, innermost, callee, is_deoptimizing, sure_frames) = Default::default();
        let mut walk = Self { jvm, moment, frames, chunk, innermost, callee, is_deoptimizing, sure_frames };
        let mut steps = 0..MAX_FRAMES;
        let caller = loop {
            if steps.next().is_none() || walk.frames.len() >= MAX_FRAMES {
                break Err(StackEnd::CopyEnded);
            }
            match walk.step(cursor) {
                Ok(caller) if walk.jvm.sites.code.contains(caller.pc) => cursor = caller,
                end => break end,
            }
        };
        if matches!(caller, Err(StackEnd::NoRule | StackEnd::BadRule)) {
            sample.fell_short.set(true);
            // A dead end suggests that unproved code had taken another's place, so the frames past it are stale.
            walk.frames.truncate(walk.sure_frames.unwrap_or(usize::MAX));
        }
        Run { frames: walk.frames, caller }
    }

    pub fn report(&mut self, frame: Option<SharedFrame>) {
        self.frames.push(Found::Named(frame.unwrap_or_else(|| {
            self.moment.sample.fell_short.set(true);
            Frame::named(Frame::UNKNOWN, FrameKind::User).into()
        })));
    }

    pub fn word(&self, base: u64, offset: i64) -> Result<u64, StackEnd> {
        let address = base.wrapping_add_signed(offset);
        let word = match &self.chunk {
            Some(words) => words.get((address.wrapping_sub(COPY_BASE) / 8) as usize).copied(),
            None => self.moment.sample.stack.word(address),
        };
        word.ok_or(StackEnd::CopyEnded)
    }

    /// Whether a chunk whose innermost frame stands at `pc` is being filled with the frames that are still on the stack.
    pub fn is_freezing(&self, pc: u64) -> bool {
        self.moment.may_sleep() && self.innermost.contains(&pc) && !self.jvm.interpreter.code.contains(&pc)
    }

    /// Reports the methods or the stub at a site, if they are proved.
    pub fn add_site(&mut self, site: &Arc<Site>, cursor: Cursor, callee: Option<&str>) -> Option<()> {
        let frames = self.jvm.sites.frames(&self.moment, &mut self.jvm.methods, site, cursor, callee)?;
        self.frames.extend(frames.iter().cloned().map(Found::Named));
        Some(())
    }

    fn step(&mut self, mut cursor: Cursor) -> Next {
        let callee = self.callee.take();
        self.innermost.extend((self.innermost.len() < 2 && self.moment.may_sleep()).then_some(cursor.pc));
        if self.jvm.interpreter.code.contains(&cursor.pc) {
            return self.leave_interpreter(cursor);
        }
        // Through this stub native code calls Java.
        if cursor.pc == self.jvm.call_stub_return && !self.frames.is_empty() {
            return self.follow(cursor, Exit::CHAIN);
        }
        let Some(site) = self.site(&mut cursor) else {
            self.report(None);
            return Err(StackEnd::NoRule);
        };
        let stub = if let Kind::Stub(name) = &site.blob.kind { &**name } else { "" };
        self.is_deoptimizing = ["Deoptimization", "UncommonTrap"].iter().any(|start| stub.starts_with(start));
        if Self::is_barrier(&site, cursor) && cursor.pc != self.jvm.call_stub_return {
            return self.leave_barrier(cursor);
        }
        if self.add_site(&site, cursor, callee.as_deref()).is_none() {
            self.report(None);
            self.sure_frames.get_or_insert(self.frames.len());
        }
        self.callee.clone_from(&site.routine);
        if stub.ends_with("adapters") {
            return self.first_borne_out(cursor, hotspot::OF_ADAPTERS).ok_or(StackEnd::NoRule);
        }
        match site.exits.first() {
            Some(&exit) if site.is_exact => self.in_java(self.follow(cursor, exit)?),
            _ => self.try_exits(cursor, &site.exits, !stub.is_empty()),
        }
    }

    /// Gives a frame that awaits deoptimization its own address back.
    pub fn site(&mut self, cursor: &mut Cursor) -> Option<Arc<Site>> {
        let site = self.jvm.sites.site(&self.moment, *cursor)?;
        let Some(offset) = site.original_pc_offset(*cursor) else { return Some(site) };
        let pc = self.word(cursor.sp, offset as i64).ok().filter(|pc| site.blob.code.contains(pc))?;
        *cursor = Cursor { pc, was_interrupted: false, ..*cursor };
        self.jvm.sites.site(&self.moment, *cursor)
    }

    /// A virtual thread's outermost frame on the stack returns to a stub, which fetches the next ones from the heap.
    fn is_barrier(site: &Site, cursor: Cursor) -> bool {
        let is_routine = matches!(&site.blob.kind, Kind::Stub(name) if name.starts_with("StubRoutines"));
        is_routine && !cursor.was_interrupted && !site.follows_call
    }

    /// Only generated code calls a Java method.
    pub fn in_java(&self, caller: Cursor) -> Next {
        if self.jvm.sites.code.contains(caller.pc) { Ok(caller) } else { Err(StackEnd::BadRule) }
    }

    pub fn follow(&self, cursor: Cursor, exit: Exit) -> Next {
        cursor.follow(exit, self.moment.sample.stack)
    }

    /// Native code calls some stubs too. Nothing here can check such a caller, so only the likeliest way may lead to
    /// one.
    fn try_exits(&mut self, cursor: Cursor, exits: &[Exit], is_stub: bool) -> Next {
        let mut otherwise = Err(StackEnd::NoRule);
        for (rank, &exit) in exits.iter().enumerate() {
            match self.follow(cursor, exit) {
                Ok(caller) if exit.may_skip && self.has_call_between(cursor.sp, caller.sp.wrapping_sub(8)) => {}
                Ok(caller) if self.bears_out(caller) => return Ok(caller),
                Ok(caller) if rank == 0 && is_stub && self.jvm.library.contains(&caller.pc) => return Ok(caller),
                Ok(caller) if rank == 0 && is_stub && !self.jvm.sites.code.contains(caller.pc) => {
                    otherwise = Ok(caller)
                }
                Err(StackEnd::CopyEnded) if rank == 0 && !exit.may_skip => otherwise = Err(StackEnd::CopyEnded),
                _ => {}
            }
        }
        otherwise
    }

    /// Whether the interpreter or the call stub may have made a call, and so own the frame that ends at `end`.
    fn has_call_between(&self, start: u64, end: u64) -> bool {
        let is_theirs = |pc| pc == self.jvm.call_stub_return || self.jvm.interpreter.code.contains(&pc);
        let mut slots = (start..end).step_by(8);
        end.wrapping_sub(start) > MAX_STUB_FRAME_BYTES || slots.any(|slot| self.word(slot, 0).is_ok_and(is_theirs))
    }

    /// Whether a call returns there, to a frame that is itself in order. A stack is full of stale return addresses.
    pub fn bears_out(&mut self, mut caller: Cursor) -> bool {
        if self.jvm.interpreter.code.contains(&caller.pc) {
            return self.is_interpreted(caller);
        }
        if caller.pc == self.jvm.call_stub_return {
            return self.follow(caller, Exit::CHAIN).is_ok_and(|native| self.jvm.library.contains(&native.pc));
        }
        let Some(site) = self.site(&mut caller) else { return false };
        match site.exits.first().filter(|_| site.is_exact).map(|&exit| self.follow(caller, exit)) {
            Some(Ok(next)) => self.jvm.sites.code.contains(next.pc),
            Some(Err(end)) => end == StackEnd::CopyEnded,
            None => site.follows_call || Self::is_barrier(&site, caller),
        }
    }

    /// The caller by the first of these ways that the stack bears out.
    pub fn first_borne_out(&mut self, cursor: Cursor, exits: &[Exit]) -> Option<Cursor> {
        exits.iter().find_map(|&exit| {
            let caller =
                self.follow(cursor, exit).ok().filter(|it| it.sp.wrapping_sub(cursor.sp) < MAX_LOCALS_BYTES)?;
            self.bears_out(caller).then_some(caller)
        })
    }
}
