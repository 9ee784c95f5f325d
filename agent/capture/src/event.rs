//! What capture hands to the pipeline. Times are nanoseconds of `CLOCK_MONOTONIC`.

use crate::{Activity, Image, Thread};
use sojourn_model::probe::{Group, Hits};
use sojourn_model::{Awaited, Change, Estimate, Histogram, Link, ProcessAddress, UserStack, Wait};
use std::{borrow::Cow, sync::Arc};

/// A place in one process that waits, within one window.
pub type SiteId = std::num::NonZeroU32;

/// A short tag for each of the last few sites at which a thread waited. These outlast windows.
#[derive(Clone, Copy, Debug, Default)]
pub struct RecentSites(pub(crate) u64);

impl RecentSites {
    /// Whether they include the latest of `other`.
    pub fn include_latest(self, other: Self) -> bool {
        other.0 != 0 && (0..4).any(|nth| (self.0 >> (16 * nth)) as u16 == other.0 as u16)
    }
}

/// What makes a stack's weight a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Basis {
    /// It is the wait's own length.
    Exact,
    /// It is a share of this site's time.
    Site(SiteId),
    /// It is a share of its threads' [`WaitTime::sampled_nanos`](crate::WaitTime::sampled_nanos).
    Sampled,
}

/// The time that a stack stands for.
#[derive(Clone, Copy, Debug)]
pub struct Weight {
    pub nanos: u64,
    pub basis: Basis,
}

#[derive(Clone, Copy, Debug)]
pub struct Blocked {
    pub wait: Wait,
    pub awaited: Awaited,
    pub recent_sites: RecentSites,
    /// On the scheduler's clock. With the thread, it names the wait.
    pub since: u64,
    pub nanos: u64,
    pub weight: Weight,
    /// Not 0 if its waker's stack was taken.
    pub waker_weight_nanos: u64,
    /// On the events' clock.
    pub start: u64,
}

/// A wait or a system call that is among its process's slowest so far in this window.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Slow {
    pub start: u64,
    pub nanos: u64,
    /// For a call, what it waits for if it blocks.
    pub wait: Wait,
    pub awaited: Awaited,
    pub call: Option<Cow<'static, str>>,
    /// For a call that hasn't returned yet, its name in an [`Event::LongerCall`].
    pub open_since: Option<u64>,
    pub errno: Option<Cow<'static, str>>,
    /// Its file or peer, if that was asked for.
    pub subject: Option<Arc<str>>,
    /// Whether it is within a span whose trace is known to be sampled.
    pub is_sampled: bool,
}

/// What last had a CPU for a while before a thread got it, or else just before.
#[derive(Clone, Copy, Debug)]
pub enum Predecessor {
    /// The CPU was idle, or the switch went unseen.
    None,
    NotProfiled,
    Target(Image),
}

#[derive(Clone, Debug)]
pub enum Cause {
    /// A tick of the sampling clock, which stands for this many.
    Cpu { samples: u64 },
    /// A sample of the `nth` extra event. From perf's own ring it may be of a task that is no target.
    Event { nth: usize, count: u64, may_be_unprofiled: bool },
    /// The thread runs again after it was blocked, queued, or both. `woken_from` has the kind and the length of a blocked
    /// wait even if that has earned no stack.
    Wait {
        blocked: Option<Blocked>,
        woken_from: Option<(Wait, Awaited, u64)>,
        queued: Option<Weight>,
        throttled: Option<Weight>,
        predecessor: Predecessor,
        slow: Vec<Slow>,
    },
    /// The thread wakes another. If it is no target, its pid is 0 and it has only a kernel stack.
    Waker { woken_tid: u32, time: u64, recent_sites: RecentSites },
    /// It returns from a system call.
    SlowCall(Slow),
    /// The `nth` probe fired, and this stands for so many of its hits. On an idle CPU the pid is 0.
    Probe { nth: usize, hits: u64 },
    /// The thread has made resident memory grow, and this stands for so many bytes.
    Growth { bytes: u64 },
    /// HotSpot has allocated so much. The aggregator makes it of a probe's stack.
    Allocation { bytes: u64, class: u64 },
}

/// A thread's stacks at one instant.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub time: u64,
    pub thread: Thread,
    /// Leaf first.
    pub kernel: Vec<u64>,
    /// The kernel stack may go on past these frames.
    pub kernel_cut: bool,
    /// Absent for a kernel thread, and amid `exec` or `exit`.
    pub user: Option<UserStack<'static>>,
    pub span: Result<Option<Link>, UnreadableSpan>,
}

impl Snapshot {
    /// About how many bytes it holds besides itself.
    pub fn heap_bytes(&self) -> usize {
        let of_user = |user: &UserStack<'_>| {
            let notes = user.notes.as_ref().map_or(0, |notes| size_of_val(&*notes.words));
            user.copies.iter().map(|copy| copy.bytes.len()).sum::<usize>() + size_of_val(&*user.links) + notes
        };
        size_of_val(&*self.kernel) + self.user.as_ref().map_or(0, of_user)
    }
}

/// The thread seems to be in a span, but its ids are malformed or out of reach.
#[derive(Clone, Copy, Debug)]
pub struct UnreadableSpan;

/// A blocked wait that is still open at a window's end. The pipeline must account for it up to `until`; the snapshot
/// at its end will weigh only the rest.
#[derive(Clone, Debug)]
pub struct OpenWait {
    pub wait: Wait,
    pub awaited: Awaited,
    pub since: u64,
    pub until: u64,
    /// Its user stack has registers, but no bytes yet.
    pub snapshot: Snapshot,
    /// Where they begin and how many they are, if they may be read.
    pub stack: Option<(ProcessAddress, usize)>,
}

/// Where a sampled event's total in one window comes from.
#[derive(Clone, Copy, Debug)]
pub enum EventTotal {
    /// From its samples. The hardware had room for it in this share of the time.
    Sampled { running_share: f64 },
    /// From each thread's [`Activity`]. The samples give only the shares of its stacks.
    ByThread,
    /// From a counter of all tasks that are sampled, which may include some that are no targets.
    Counted { count: u64, includes_others: bool },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum CallResult {
    Ok,
    /// With the errno's name.
    Failed(Cow<'static, str>),
    /// The scheduler's hook timed it, and didn't see it return.
    Unknown,
}

/// Calls of one system call with one result.
#[derive(Clone, Debug)]
pub struct Calls {
    pub image: Image,
    pub name: Cow<'static, str>,
    pub result: CallResult,
    pub durations: Histogram<3>,
    /// Further calls, whose entry wasn't seen.
    pub untimed: u64,
    pub estimate: Estimate,
}

/// Hits of the `nth` probe. On an idle CPU the pid is 0.
#[derive(Clone, Debug)]
pub struct ProbeHits {
    pub image: Image,
    pub nth: usize,
    pub group: Group,
    pub hits: Hits,
}

/// Code that the kernel made at run time, such as a BPF program.
#[derive(Clone, Debug)]
pub struct KernelCode {
    pub address: u64,
    pub length: u32,
    /// Absent when the code is removed.
    pub name: Option<Vec<u8>>,
}

/// It owns its data, so it can leave the thread that drains the rings.
#[derive(Clone, Debug)]
pub enum Event {
    Change {
        time: u64,
        change: Change,
    },
    Stack(Box<(Cause, Snapshot)>),
    Activity(Box<Activity>),
    OpenWait(Box<OpenWait>),
    Calls(Box<Calls>),
    /// A call that is in this window's tail has waited again, and has now lasted `nanos`.
    LongerCall {
        tid: u32,
        since: u64,
        nanos: u64,
    },
    ProbeHits(Box<ProbeHits>),
    /// The stacks that stood for so many hits of the `nth` probe found the ring full.
    LostProbeStacks {
        nth: usize,
        hits: u64,
    },
    KernelCode(KernelCode),
}

impl Event {
    /// About how many bytes it holds.
    pub fn bytes(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Stack(stack) => size_of_val(&**stack) + stack.1.heap_bytes(),
                Self::OpenWait(open) => size_of::<OpenWait>() + open.snapshot.heap_bytes(),
                Self::Activity(_) => size_of::<Activity>(),
                Self::Calls(_) => 2 * size_of::<Calls>(),
                Self::ProbeHits(_) => 2 * size_of::<ProbeHits>(),
                Self::Change { change: Change::Map { region, .. }, .. } => region.path.len(),
                _ => 0,
            }
    }
}
