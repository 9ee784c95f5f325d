//! Frames before they have names.

use sojourn_binary::{Binary, BinaryId, Place};
use sojourn_model::{FileOffset, SharedFrame, StackEnd};
use sojourn_unwind::Call;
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

/// The user-mode part of a stack.
pub struct UserFrames {
    /// Leaf first.
    pub frames: Vec<RawFrame>,
    pub end: StackEnd,
    /// A runtime's frames lack some of their names.
    pub is_incomplete: bool,
}
