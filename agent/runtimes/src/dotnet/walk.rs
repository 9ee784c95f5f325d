//! Follows a thread's managed frames outward, until they lead to native code.

use super::DotNet;
use super::bytes::Source;
use super::sites::{Place, Site, follows_call};
use crate::{Cursor, Found, Run, Sample};
use sojourn_machine::{Caller, Exit, Flow, Instruction, dotnet};
use sojourn_model::{Frame, FrameKind, StackEnd};
use sojourn_unwind::MAX_FRAMES;

const STUB: &str = "[stub]";
const WRITE_BARRIER: &str = "[write barrier]";
const COLLECTIBLE: &str = "[collectible method]";
/// The runtime reserves memory in steps of this size.
const RESERVATION: u64 = 64 << 10;

type Next = Result<Cursor, StackEnd>;

pub struct Walk<'a> {
    runtime: &'a mut DotNet,
    sample: &'a Sample<'a>,
    frames: Vec<Found>,
    /// The method whose exception handler the last frame was.
    handler_of: Option<u64>,
}

impl<'a> Walk<'a> {
    pub fn run(runtime: &'a mut DotNet, sample: &'a Sample<'a>, from: Cursor) -> Option<Run> {
        let mut walk = Self { runtime, sample, frames: Vec::new(), handler_of: None };
        let mut caller = match walk.place(from) {
            Place::Elsewhere => Ok(walk.leave_unregistered(from)?),
            place => walk.step(from, place),
        };
        for _ in 0..MAX_FRAMES {
            let Ok(cursor) = caller else { break };
            caller = match walk.place(cursor) {
                // To stop a thread for a collection, the runtime replaces a return address with a function of its own.
                Place::Elsewhere if walk.runtime.is_hijack(sample.memory, cursor.pc) => {
                    walk.leave_unknown(cursor, Frame::UNKNOWN)
                }
                Place::Elsewhere => break,
                place => walk.step(cursor, place),
            };
        }
        sample.fell_short.update(|so_far| so_far || matches!(caller, Err(StackEnd::NoRule | StackEnd::BadRule)));
        Some(Run { frames: walk.frames, caller })
    }

    fn place(&mut self, cursor: Cursor) -> Place {
        let DotNet { build, sites, code, .. } = &mut *self.runtime;
        if code.contains(&cursor.pc) { Place::Elsewhere } else { sites.at(&build.layout, self.sample, cursor) }
    }

    fn mark(&mut self, name: &'static str) {
        self.sample.fell_short.update(|so_far| so_far || [Frame::UNKNOWN, COLLECTIBLE].contains(&name));
        let kind = if name == Frame::UNKNOWN { FrameKind::User } else { FrameKind::DotNet };
        self.frames.push(Found::Named(Frame::named(name, kind).into()));
    }

    /// Past the copy of the stack, BPF has still noted the words that the frame pointers point to.
    fn follow(&self, cursor: Cursor, exit: Exit) -> Next {
        let stack = self.sample.stack;
        let linked = |address: u64| match address.wrapping_sub(cursor.fp?) {
            offset @ (0 | 8) => Some(stack.link(cursor.fp?)?[offset as usize / 8]),
            _ => None,
        };
        let word = |address| stack.word(address).or_else(|| linked(address));
        let Caller { pc, sp, fp } = exit.follow(|number| cursor.register(number, stack), word)?;
        let is_outward = sp > cursor.sp || (sp == cursor.sp && cursor.was_interrupted);
        if is_outward { Ok(Cursor { pc, sp, fp, was_interrupted: false }) } else { Err(StackEnd::BadRule) }
    }

    fn step(&mut self, cursor: Cursor, place: Place) -> Next {
        let handler_of = self.handler_of.take();
        match place {
            Place::Method(Site { frame, exit, method, is_handler, .. }) => {
                match frame {
                    // A method calls its own `finally`, which is no call in the source.
                    Some(_) if handler_of == Some(method) => {}
                    Some(frame) => self.frames.push(Found::Named(frame)),
                    None => self.mark(Frame::UNKNOWN),
                }
                self.handler_of = is_handler.then_some(method);
                self.follow(cursor, exit.ok_or(StackEnd::NoRule)?)
            }
            Place::Unproved(Site { exit: Some(exit), .. }) if !self.runtime.sites.leases.has_seen_reuse() => {
                self.mark(COLLECTIBLE);
                self.follow(cursor, exit).or_else(|_| self.follow(cursor, Exit::CHAIN))
            }
            Place::Unproved(_) | Place::Freed => self.leave_unknown(cursor, COLLECTIBLE),
            Place::Stub | Place::Elsewhere => self.leave_unknown(cursor, STUB),
        }
    }

    /// For code without unwind data. If it has no frame, its caller is at hand, and otherwise it has a frame pointer.
    fn leave_unknown(&mut self, cursor: Cursor, name: &'static str) -> Next {
        self.mark(name);
        self.frameless_caller(cursor, true).map_or_else(|| self.follow(cursor, Exit::CHAIN), Ok)
    }

    /// A stack is full of stale return addresses, so the caller's own frame must lead to a call too.
    fn frameless_caller(&mut self, cursor: Cursor, may_be_native: bool) -> Option<Cursor> {
        let exits = if cursor.was_interrupted { dotnet::OF_STUBS } else { &[] };
        exits.iter().find_map(|&exit| {
            let memory = self.sample.memory;
            let caller = self.follow(cursor, exit).ok().filter(|caller| follows_call(memory, caller.pc))?;
            let is_borne_out = match self.place(caller) {
                Place::Method(site) | Place::Unproved(site) => match self.follow(caller, site.exit?) {
                    Ok(next) => follows_call(memory, next.pc),
                    Err(end) => end == StackEnd::CopyEnded,
                },
                _ => may_be_native && exit == Exit::AT_ENTRY && self.runtime.code.contains(&caller.pc),
            };
            is_borne_out.then_some(caller)
        })
    }

    /// The runtime doesn't register all its stubs, and forgets code that it has freed. But the code may also be another
    /// compiler's, so it is left to the native unwinder unless managed code has just called it.
    fn leave_unregistered(&mut self, cursor: Cursor) -> Option<Cursor> {
        let Some(caller) = self.frameless_caller(cursor, false) else {
            self.sample.fell_short.set(true);
            return None;
        };
        // The write barriers are copied to a reservation of their own, behind a function that only returns.
        let (memory, start) = (self.sample.memory, cursor.pc & !(RESERVATION - 1));
        let first = Instruction::decode(&memory.some(start, 16), start).filter(|_| cursor.pc - start < 4096);
        let is_mapped = memory.read::<u8>(cursor.pc).is_some();
        if !is_mapped {
            self.runtime.sites.leases.note_reuse();
        }
        self.mark(match first.map(|first| first.flow()) {
            Some(Flow::Return) => WRITE_BARRIER,
            _ if !self.runtime.sites.leases.has_seen_reuse() => STUB,
            _ => Frame::UNKNOWN,
        });
        Some(caller)
    }
}
