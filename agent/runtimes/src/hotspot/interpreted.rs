//! The interpreter's frames.

use super::methods::Method;
use super::sites::stub_frame;
use super::tables::Tables;
use super::walk::{Next, Walk};
use crate::Cursor;
use sojourn_machine::Exit;
use sojourn_machine::hotspot::{self, BYTECODE, CALLERS_SP, FIXED_BYTES, POOL_CACHE, Stage};
use sojourn_model::{SharedFrame, StackEnd};
use std::sync::Arc;

/// Two of a frame's fixed words, from its frame pointer. This one is set only while it calls a Java method.
const SP_AT_CALL: i64 = -16;
const METHOD: i64 = -24;

/// The tables give the places of two fixed words. The others are checked against each other in every frame.
pub fn is_as_expected(tables: &Tables) -> bool {
    [("sender_sp", CALLERS_SP), ("last_sp", SP_AT_CALL)].into_iter().all(|(name, expected)| {
        let words = tables.constant(&format!("frame::interpreter_frame_{name}_offset"));
        words.is_none_or(|words| 8 * i64::from(words) == expected)
    })
}

impl Walk<'_> {
    /// The frame's method, whether that is proved, and its bytecode's address. The three words must agree.
    fn method_of(&mut self, cursor: Cursor) -> Option<(Arc<Method>, bool, u64)> {
        let fp = cursor.fp.filter(|fp| fp.saturating_sub(cursor.sp) >= FIXED_BYTES)?;
        let [method, pool_cache, bytecode] = [METHOD, POOL_CACHE, BYTECODE].map(|offset| self.word(fp, offset).ok());
        let (pool_cache, bytecode) = (pool_cache?, bytecode?);
        let fits =
            |it: &Method| it.pool_cache == pool_cache && (it.bytecodes.is_empty() || it.bytecodes.contains(&bytecode));
        let (method, is_proved) = self.jvm.methods.get(&self.moment, method?, 0, fits)?;
        Some((method, is_proved, bytecode))
    }

    /// `None` unless its method is proved.
    pub fn interpreted_frame(&mut self, cursor: Cursor) -> Option<SharedFrame> {
        let (method, _, saved) = self.method_of(cursor).filter(|found| found.1)?;
        // The frame's word is written only for calls.
        let present = cursor.register(hotspot::BYTECODE_REGISTER, self.moment.sample.stack);
        let bytecode = present.filter(|it| method.bytecodes.contains(it)).unwrap_or(saved);
        Some(method.frame(bytecode.checked_sub(method.bytecodes.start), false))
    }

    /// By the stack alone, since the frame's class may be gone by now.
    pub fn is_interpreted(&mut self, cursor: Cursor) -> bool {
        self.jvm.interpreter.stage(cursor.pc) == Stage::Entering
            || self.caller_of(cursor).is_ok_and(|caller| caller.sp.wrapping_sub(cursor.sp) >= FIXED_BYTES)
    }

    /// The frame's locals extend its caller's, so it keeps that one's stack pointer.
    fn caller_of(&self, cursor: Cursor) -> Next {
        let (caller, fp) = (self.follow(cursor, Exit::CHAIN)?, cursor.fp.ok_or(StackEnd::NoRule)?);
        let overlaps = hotspot::FRAMES_OVERLAP && self.jvm.interpreter.code.contains(&caller.pc);
        let sp = Some(self.word(fp, CALLERS_SP)?)
            .filter(|&sp| sp > fp)
            .or(overlaps.then_some(caller.sp))
            .ok_or(StackEnd::BadRule)?;
        self.in_java(Cursor { sp, ..caller })
    }

    pub fn leave_interpreter(&mut self, cursor: Cursor) -> Next {
        // Their words are written one by one, over those of older frames.
        self.is_deoptimizing &= self.jvm.interpreter.resumptions.contains(&cursor.pc);
        if self.is_deoptimizing {
            self.report(Some(stub_frame("deoptimized frame")));
            return self.caller_of(cursor);
        }
        let depth = cursor.fp.map(|fp| fp.wrapping_sub(cursor.sp));
        match self.jvm.interpreter.stage(cursor.pc) {
            Stage::Running => {}
            Stage::Filling if depth.is_none_or(|depth| depth >= FIXED_BYTES) => {}
            stage => return self.leave_entry(cursor, stage),
        }
        if cursor.was_interrupted
            && let Some(caller) = self.leave_return(cursor)
        {
            self.report(Some(stub_frame("Interpreter")));
            return Ok(caller);
        }
        let (frame, caller) = (self.interpreted_frame(cursor), self.caller_of(cursor));
        if frame.is_some() || caller != Err(StackEnd::CopyEnded) {
            self.report(frame);
        }
        caller
    }

    /// Until its frame is whole, a method and its caller's stack pointer are in registers.
    fn leave_entry(&mut self, cursor: Cursor, stage: Stage) -> Next {
        let address = cursor.register(hotspot::METHOD_REGISTER, self.moment.sample.stack);
        let method = address.and_then(|at| self.jvm.methods.get(&self.moment, at, 0, |it| it.pool_cache != 0));
        let frame = method.filter(|found| found.1).map(|(method, _)| method.frame(Some(0), false));
        self.report(Some(frame.unwrap_or_else(|| stub_frame("Interpreter"))));
        let caller = match stage {
            Stage::Filling if cursor.fp != Some(cursor.sp) => return self.caller_of(cursor),
            Stage::Filling | Stage::Linking => self.first_borne_out(cursor, hotspot::WHILE_LINKING),
            _ => self.first_borne_out(cursor, &[hotspot::OF_ADAPTERS, hotspot::OF_INTRINSICS].concat()),
        };
        caller.ok_or(StackEnd::NoRule)
    }

    /// A method that returns drops its frame some instructions before it leaves. The frame pointer is then that of a
    /// frame amid a call, or of none.
    fn leave_return(&mut self, cursor: Cursor) -> Option<Cursor> {
        if cursor.fp.is_some_and(|fp| self.word(fp, SP_AT_CALL) == Ok(0)) && self.caller_of(cursor).is_ok() {
            return None;
        }
        // Where the caller is interpreted too, its frame is the one at hand.
        self.first_borne_out(cursor, hotspot::WHILE_RETURNING)
            .filter(|caller| !self.jvm.interpreter.code.contains(&caller.pc))
    }
}
