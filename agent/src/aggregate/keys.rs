//! What a window's sums are keyed by.

use foldhash::HashMap;
use sojourn_capture::{Basis, Slow};
use sojourn_model::{Awaited, Growing, Label, Link, ProfileKind, Reason, Wait};
use sojourn_runtimes::TaskState;

/// A stack's index in its window.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct StackId(pub(super) u32);

/// The span that a thread was in.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct SpanLink {
    pub link: Link,
    /// For a wait in the run queue, the one that it was woken from. If that was idle, the span is a stale one.
    pub after: Option<Waited>,
}

impl From<Link> for SpanLink {
    fn from(link: Link) -> Self {
        Self { link, after: None }
    }
}

/// A process's id in the table, and the name of one or more of its threads.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Threads {
    pub process: u64,
    /// The label `thread_name`.
    pub name: Option<Label>,
}

impl Threads {
    pub const NOBODY: Self = Self { process: u64::MAX, name: None };
    /// What runs on an idle CPU. No process has this id.
    pub const IDLE: Self = Self { process: 0, name: None };
}

/// A wait as the kernel sees it, and whether it has lasted `idle.after`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Waited {
    pub wait: Wait,
    pub awaited: Awaited,
    pub is_long: bool,
    pub basis: Basis,
}

impl From<Wait> for Waited {
    fn from(wait: Wait) -> Self {
        Self { wait, awaited: Awaited::Unknown, is_long: false, basis: Basis::Sampled }
    }
}

/// What a stack measures.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum StackKind {
    Cpu,
    /// The extra event with this index.
    Event(usize),
    /// The probe with this index.
    Probe(usize),
    Wait(Waited),
    /// A wait in the run queue, behind the process with this id. That is `NOBODY`'s if it is no target.
    QueuedBehind(u64, Basis),
    /// `waker` is `None` if it is no target.
    Wakeup {
        waited: Waited,
        waker: Option<Threads>,
        waker_stack: StackId,
    },
    Task(TaskState),
    /// Bytes for the profile of this kind.
    Memory(ProfileKind),
    Leak(Growing),
    /// At this time, on the events' clock.
    OomKill {
        time: u64,
        limit: Option<u64>,
    },
}

impl StackKind {
    /// The wait that its stack is of.
    pub fn waited(&self) -> Option<Waited> {
        match *self {
            Self::Wait(waited) | Self::Wakeup { waited, .. } => Some(waited),
            Self::QueuedBehind(_, basis) => Some(Waited { basis, ..Wait::new(Reason::RunQueue).into() }),
            _ => None,
        }
    }
}

/// Whose time a stack accounts for, and of what kind.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Owner {
    pub threads: Threads,
    pub kind: StackKind,
}

/// One wait or system call that may belong in the tail.
pub struct SlowEvent {
    pub threads: Threads,
    pub tid: u32,
    pub slow: Slow,
    /// It has lasted `idle.after`.
    pub is_long: bool,
    pub span: Option<SpanLink>,
    pub stack: StackId,
}

/// What threads spend their time on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum TimeKind {
    Cpu,
    Steal,
    Interrupt,
    Wait(Wait),
    /// No time, but the exact count of the sampled event with this index.
    Event(usize),
}

#[derive(Clone, Copy, Default)]
pub struct TimeSum {
    pub nanos: u64,
    /// The time of the waits for which only sampled stacks stand.
    pub sampled_nanos: u64,
    /// The part that passed between time slices.
    pub unobserved_nanos: u64,
}

impl TimeSum {
    pub fn of(nanos: u64) -> Self {
        Self { nanos, ..Self::default() }
    }
}

/// The exact time of all threads, which the kernel has summed up.
pub type ThreadTimes = HashMap<(Threads, TimeKind), TimeSum>;
