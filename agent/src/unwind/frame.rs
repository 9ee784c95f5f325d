//! Frames before they have names.

use sojourn_binary::{Binary, BinaryId, Place};
use sojourn_model::{FileOffset, Frame, FrameKind, SharedFrame, StackEnd, fingerprint};
use sojourn_runtimes::RuntimeFrame;
use sojourn_unwind::Call;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

#[derive(Clone)]
pub enum RawFrame {
    User(Call),
    /// A runtime has named it.
    Named(SharedFrame),
    Kernel(u64),
    /// Code that the kernel made at run time, by its name.
    KernelCode(Arc<str>),
    /// One of the names that `Frame` defines.
    Marker(&'static str),
}

/// A frame's identity, in any window. It keeps no file open.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum FrameKey {
    InFile(BinaryId, FileOffset),
    Anonymous,
    /// By the frame's fingerprint.
    Named(u64),
    Kernel(u64),
    KernelCode(Arc<str>),
    Marker(&'static str),
}

impl RawFrame {
    pub fn key(&self) -> FrameKey {
        match self {
            Self::User(Call { place: Place::InFile(binary, offset), .. }) => FrameKey::InFile(binary.id, *offset),
            Self::User(_) => FrameKey::Anonymous,
            Self::Named(frame) => FrameKey::Named(frame.fingerprint()),
            Self::Kernel(address) => FrameKey::Kernel(*address),
            Self::KernelCode(name) => FrameKey::KernelCode(name.clone()),
            Self::Marker(name) => FrameKey::Marker(name),
        }
    }

    pub fn binary(&self) -> Option<&Arc<Binary>> {
        if let Self::User(Call { place: Place::InFile(binary, _), .. }) = self { Some(binary) } else { None }
    }
}

impl From<&RuntimeFrame> for RawFrame {
    fn from(frame: &RuntimeFrame) -> Self {
        match frame.clone() {
            RuntimeFrame::Call(call) => Self::User(call),
            RuntimeFrame::Named(frame) => Self::Named(frame),
            RuntimeFrame::Marker(name) => Self::Marker(name),
        }
    }
}

/// As its [`FrameKey`] tells frames apart, but with one write for the usual kinds.
impl Hash for RawFrame {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let (high, low): (u64, u64) = match self {
            Self::User(Call { place: Place::InFile(binary, offset), .. }) => (binary.id.into(), offset.0),
            Self::User(_) => (0, 0),
            Self::Named(frame) => (1, frame.fingerprint()),
            Self::Kernel(address) => (2, *address),
            Self::KernelCode(name) => (3, fingerprint(name)),
            Self::Marker(name) => (4, fingerprint(name)),
        };
        state.write_u128(u128::from(high) << 64 | u128::from(low));
    }
}

/// The user-mode part of a stack.
pub struct UserFrames {
    /// Leaf first.
    pub frames: Vec<RawFrame>,
    pub end: StackEnd,
    /// A runtime's frames lack some of their names.
    pub is_incomplete: bool,
}

impl UserFrames {
    /// Puts the allocated class in place of the frames of the runtime's allocator.
    pub fn end_in_class(&mut self, name: Option<String>) {
        let is_method = |frame: &RawFrame| matches!(frame, RawFrame::Named(it) if it.file.is_some());
        let (allocator, name) = (self.frames.iter().position(is_method), name.unwrap_or(Frame::UNKNOWN.into()));
        let class = Frame::named(format!("[new {name}]"), FrameKind::Jvm);
        self.frames.splice(..allocator.unwrap_or(0), [RawFrame::Named(class.into())]);
    }
}
