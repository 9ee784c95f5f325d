//! Follows a thread's Java frames outward, until they lead to native code.

use super::HotSpot;
use super::blobs::Kind;
use super::epoch::Moment;
use super::sites::{Site, stub_frame};
use crate::{Cursor, Found, Run, Sample};
use sojourn_machine::{Exit, hotspot};
use sojourn_model::{Frame, FrameKind, Registers, SharedFrame, StackEnd};
use sojourn_unwind::MAX_FRAMES;
use std::sync::Arc;

/// A call has fewer bytes of arguments and locals.
const MAX_LOCALS_BYTES: u64 = 512 << 10;
const MAX_STUB_FRAME_BYTES: u64 = 8 << 10;

pub type Next = Result<Cursor, StackEnd>;

pub struct Walk<'a> {
    pub jvm: &'a mut HotSpot,
    pub moment: Moment<'a>,
    frames: Vec<Found>,
    /// The frames just passed are being rebuilt for the interpreter, and so may the next one be.
    pub is_deoptimizing: bool,
    /// So many frames precede the first step that was made by code which may have taken another's place.
    sure_frames: Option<usize>,
}

impl<'a> Walk<'a> {
    pub fn run(jvm: &'a mut HotSpot, sample: &'a Sample<'a>, mut cursor: Cursor) -> Run {
        let may_sleep = !jvm.sites.code.contains(sample.stack.registers.0[Registers::PROGRAM_COUNTER]);
        let moment = Moment::new(sample, may_sleep);
        let mut walk = Self { jvm, moment, frames: Vec::new(), is_deoptimizing: false, sure_frames: None };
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
        self.moment.sample.stack.word(base.wrapping_add_signed(offset)).ok_or(StackEnd::CopyEnded)
    }

    fn step(&mut self, mut cursor: Cursor) -> Next {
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
            self.moment.sample.fell_short.set(true);
            self.report(Some(stub_frame("frames on the heap")));
            return self.try_exits(cursor, &[Exit::CHAIN], false);
        }
        match self.jvm.sites.frames(&self.moment, &mut self.jvm.methods, &site, cursor) {
            Some(frames) => self.frames.extend(frames.iter().cloned().map(Found::Named)),
            None => {
                self.report(None);
                self.sure_frames.get_or_insert(self.frames.len());
            }
        }
        if stub.ends_with("adapters") {
            return self.first_borne_out(cursor, hotspot::OF_ADAPTERS).ok_or(StackEnd::NoRule);
        }
        match site.exits.first() {
            Some(&exit) if site.is_exact => self.in_java(self.follow(cursor, exit)?),
            _ => self.try_exits(cursor, &site.exits, !stub.is_empty()),
        }
    }

    /// Gives a frame that awaits deoptimization its own address back.
    fn site(&mut self, cursor: &mut Cursor) -> Option<Arc<Site>> {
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
