//! Why a thread was not running, and whether that held anything up.

use crate::{Label, Labels, labels};
use serde::{Deserialize, Serialize};
use std::sync::LazyLock;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Reason {
    RunQueue,
    Throttled,
    Sleep,
    Lock,
    /// Python's global interpreter lock.
    Gil,
    /// A pause for the garbage collector.
    Gc,
    Disk,
    Network,
    Poll,
    Pipe,
    Child,
    Fault,
    Other,
    /// Of a task: a channel or a queue.
    Channel,
}

impl Reason {
    #[rustfmt::skip]
    pub const ALL: [Self; 14] = [
        Self::RunQueue, Self::Throttled, Self::Sleep, Self::Lock, Self::Gil, Self::Gc, Self::Disk, Self::Network,
        Self::Poll, Self::Pipe, Self::Child, Self::Fault, Self::Other, Self::Channel,
    ];

    /// The thread could have run.
    pub fn is_queued(self) -> bool {
        matches!(self, Self::RunQueue | Self::Throttled)
    }

    /// No thread waits like this for work to arrive.
    pub fn is_never_idle(self) -> bool {
        self.is_queued() || matches!(self, Self::Gil | Self::Gc | Self::Disk | Self::Fault)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::RunQueue => "runqueue",
            Self::Throttled => "throttled",
            Self::Sleep => "sleep",
            Self::Lock => "lock",
            Self::Gil => "gil",
            Self::Gc => "gc",
            Self::Disk => "disk",
            Self::Network => "network",
            Self::Poll => "poll",
            Self::Pipe => "pipe",
            Self::Child => "child",
            Self::Fault => "fault",
            Self::Other => "other",
            Self::Channel => "channel",
        }
    }

    pub fn of(labels: &Labels) -> Option<Self> {
        let name = labels.get(labels::REASON)?;
        Some(Self::ALL.into_iter().find(|reason| reason.name() == name).unwrap_or(Self::Other))
    }
}

/// A kind of wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Wait {
    pub reason: Reason,
    /// The thread was waiting for work to arrive, not for work to finish.
    pub idle: bool,
}

impl Wait {
    /// One that isn't idle.
    pub const fn new(reason: Reason) -> Self {
        Self { reason, idle: false }
    }

    /// `labels` with this wait's `reason` and `idle`.
    pub fn label(self, labels: &Labels) -> Labels {
        static REASONS: LazyLock<[Label; Reason::ALL.len()]> =
            LazyLock::new(|| Reason::ALL.map(|reason| Label::new(labels::REASON, reason.name())));
        static IDLE: LazyLock<[Label; 2]> = LazyLock::new(|| ["false", "true"].map(|it| Label::new(labels::IDLE, it)));
        labels.with_label(&REASONS[self.reason as usize]).with_label(&IDLE[usize::from(self.idle)])
    }
}

/// What a thread awaits of a socket or a pipe, as the kernel's state of that tells.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Awaited {
    #[default]
    Unknown,
    /// It is the server's end, and has answered what it was asked.
    Request,
    /// It is the client's end, and has spoken last.
    Reply,
    /// More from a peer that has spoken last.
    Stream,
    /// Room to write, or a connection.
    Room,
}

/// What a blocked wait holds up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum HoldsUp {
    /// It is idle.
    Nothing,
    /// There is no evidence either way, so it is shown.
    Unknown,
    Work,
    /// All that the thread's event loop serves.
    EventLoop,
}

impl HoldsUp {
    /// The value of the label `holds_up`. An idle wait has none.
    pub fn name(self) -> &'static str {
        match self {
            Self::Nothing => "",
            Self::Unknown => "unknown",
            Self::Work => "work",
            Self::EventLoop => "event_loop",
        }
    }

    /// `labels` with this as their `holds_up`.
    pub fn label(self, labels: &Labels) -> Labels {
        use HoldsUp::*;
        static ALL: LazyLock<[Label; 4]> =
            LazyLock::new(|| [Nothing, Unknown, Work, EventLoop].map(|it| Label::new(labels::HOLDS_UP, it.name())));
        if self == Nothing { labels.clone() } else { labels.with_label(&ALL[self as usize]) }
    }

    /// Of a wait with these labels. Without that label, as on a wait that has no stack, its reason decides.
    pub fn of(labels: &Labels) -> Self {
        let named = [Self::Unknown, Self::Work, Self::EventLoop];
        match named.into_iter().find(|it| labels.get(labels::HOLDS_UP) == Some(it.name())) {
            Some(named) => named,
            None if labels.get(labels::IDLE) == Some("true") => Self::Nothing,
            None if Reason::of(labels).is_some_and(|it| it.is_never_idle() || it == Reason::Lock) => Self::Work,
            None => Self::Unknown,
        }
    }
}
