//! Ends the stack of a greenlet, as gevent and eventlet run them, at its entry.
//!
//! All greenlets of a thread take turns on its stack. A new one begins wherever the one that first switched to it stood,
//! so the frames outward of its entry are that one's, or what is left of them.

use super::frame::{RawFrame, UserFrames};
use sojourn_model::{FrameKind, StackEnd};

const LIBRARY: &str = "_greenlet.";

impl UserFrames {
    /// A greenlet has Python frames of its own, so the frame of the library that called the outermost is its entry.
    pub(super) fn end_at_greenlets_entry(&mut self) {
        let is_python = |frame: &RawFrame| matches!(frame, RawFrame::Named(it) if it.kind == FrameKind::CPython);
        let is_librarys = |frame: &RawFrame| frame.binary().is_some_and(|it| it.info.file_name().starts_with(LIBRARY));
        if let Some(outermost) = self.frames.iter().rposition(is_python)
            && let Some(distance) = self.frames[outermost..].iter().position(is_librarys)
        {
            self.frames.truncate(outermost + distance + 1);
            self.end = StackEnd::Root;
        }
    }
}
