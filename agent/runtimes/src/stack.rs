//! A stack that is read from a runtime's own records, and is no thread's.

use sojourn_binary::Place;
use sojourn_model::{Frame, SharedFrame, fingerprint};
use sojourn_unwind::Call;
use std::sync::Arc;

/// A deeper one is cut. Go's heap profile keeps as many.
pub(crate) const MAX_DEPTH: usize = 128;

#[derive(Clone)]
pub enum RuntimeFrame {
    Call(Call),
    Named(SharedFrame),
    /// One of the names that `Frame` defines.
    Marker(&'static str),
}

pub struct RuntimeStack {
    /// Leaf first.
    pub frames: Box<[RuntimeFrame]>,
    pub fingerprint: u64,
}

impl RuntimeStack {
    pub(crate) fn new(mut frames: Vec<RuntimeFrame>) -> Arc<Self> {
        // A goroutine's last two stand for its creator, and aren't parted.
        if frames.len() > MAX_DEPTH + 2 {
            frames.truncate(MAX_DEPTH);
            frames.push(RuntimeFrame::Marker(Frame::TRUNCATED));
        }
        let key = |frame: &RuntimeFrame| match frame {
            RuntimeFrame::Call(Call { place: Place::InFile(_, offset), .. }) => offset.0,
            RuntimeFrame::Call(_) => 0,
            RuntimeFrame::Named(frame) => frame.fingerprint(),
            RuntimeFrame::Marker(name) => fingerprint(name),
        };
        Arc::new(Self { fingerprint: fingerprint(&Vec::from_iter(frames.iter().map(key))), frames: frames.into() })
    }

    pub(crate) fn marked(name: &'static str) -> Arc<Self> {
        Self::new(vec![RuntimeFrame::Marker(name)])
    }

    pub(crate) fn weight(&self) -> usize {
        128 + size_of_val(&*self.frames)
    }
}
