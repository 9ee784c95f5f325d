//! What the kernel tells of processes as they come, map code, and go. Pids are those of the agent's namespace.

use crate::{FileOffset, ProcessAddress};
use std::ops::Range;

/// A file, as long as somebody holds it open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Inode {
    /// Major and minor.
    pub device: (u32, u32),
    pub number: u64,
}

/// An executable range of a process's memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region {
    pub range: Range<ProcessAddress>,
    pub offset: FileOffset,
    pub inode: Inode,
    /// As the process sees it, or a name such as `[vdso]`.
    pub path: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// A new process, or a new thread if `pid` is `parent`.
    Fork {
        pid: u32,
        tid: u32,
        parent: u32,
        parent_tid: u32,
    },
    Exec {
        pid: u32,
        name: Vec<u8>,
    },
    Rename {
        pid: u32,
        tid: u32,
        name: Vec<u8>,
    },
    Map {
        pid: u32,
        region: Region,
    },
    /// One thread ended.
    Exit {
        pid: u32,
        tid: u32,
    },
    /// Some changes were lost, so what is known of any process may be out of date.
    Gap,
    /// The loss that a gap told of went on until here. It was over by the time that the gap was delivered.
    GapEnd,
}
