//! A window as it is added up: stacks of addresses, with no names yet.

use crate::holding::Doubts;
use crate::idle::WaitLog;
use crate::links::{Links, Mark};
use foldhash::{HashMap, fast::RandomState};
use indexmap::IndexMap;
use sojourn_binary::{Binary, BinaryId, Place};
use sojourn_capture::{Basis, Slow};
use sojourn_model::{Awaited, FileOffset, Frame, Labels, ProfileKind, Reason, Value, Wait, Window};
use sojourn_unwind::Call;
use std::sync::{Arc, OnceLock, Weak};

/// Past either bound, a new stack's time goes to `[lost]`.
const MAX_STACKS: usize = 1 << 16;
const MAX_STACK_ENTRIES: usize = 2 << 20;

/// The naming thread fills it before it takes the window.
pub type Early = Arc<OnceLock<Vec<Frame>>>;

#[derive(Clone)]
pub enum RawFrame {
    User(Call),
    /// A runtime has named it.
    Named(Arc<Frame>),
    /// It was named while its window was open, so that its file could be closed.
    Early(Early),
    Kernel(u64),
    /// Code that the kernel made at run time, by its name.
    KernelCode(Arc<str>),
    /// One of the names that `Frame` defines.
    Marker(&'static str),
}

#[derive(PartialEq, Eq, Hash)]
pub enum FrameKey {
    InFile(BinaryId, FileOffset),
    Anonymous,
    Named(Arc<Frame>),
    Kernel(u64),
    KernelCode(Arc<str>),
    Marker(&'static str),
}

impl RawFrame {
    fn key(&self) -> FrameKey {
        match self {
            Self::User(Call { place: Place::InFile(binary, offset), .. }) => FrameKey::InFile(binary.id, *offset),
            Self::User(_) | Self::Early(_) => FrameKey::Anonymous,
            Self::Named(frame) => FrameKey::Named(frame.clone()),
            Self::Kernel(address) => FrameKey::Kernel(*address),
            Self::KernelCode(name) => FrameKey::KernelCode(name.clone()),
            Self::Marker(name) => FrameKey::Marker(name),
        }
    }

    fn binary(&self) -> Option<&Arc<Binary>> {
        if let Self::User(Call { place: Place::InFile(binary, _), .. }) = self { Some(binary) } else { None }
    }
}

/// A process's id in the table, and the name of one or more of its threads.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Threads {
    pub process: u64,
    pub name: Option<Arc<str>>,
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

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum What {
    Cpu,
    /// The further event at this place.
    Event(usize),
    /// The probe at this place.
    Probe(usize),
    Wait(Waited),
    /// A wait in the run queue, behind the process with this id. That is `NOBODY`'s if it is no target.
    QueuedBehind(u64, Basis),
    /// The first `waker_frames` of its stack are the waker's, which is `None` if it is no target.
    Wakeup {
        waited: Waited,
        waker: Option<Threads>,
        waker_frames: usize,
    },
    Slow {
        tid: u32,
        slow: Arc<Slow>,
        is_long: bool,
        mark: Option<Mark>,
    },
}

impl What {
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
    pub what: What,
}

/// What threads spend their time on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Spent {
    Cpu,
    Steal,
    Interrupt,
    Wait(Wait),
    /// No time, but the exact count of the sampled event at this place.
    Event(usize),
}

#[derive(Clone, Copy, Default)]
pub struct Entry {
    pub nanos: u64,
    /// The time of the waits for which only sampled stacks stand.
    pub sampled_nanos: u64,
    /// The part that passed between time slices.
    pub unobserved_nanos: u64,
}

impl Entry {
    pub fn of(nanos: u64) -> Self {
        Self { nanos, ..Self::default() }
    }
}

pub type Ledger = HashMap<(Threads, Spent), Entry>;

#[derive(Default)]
pub struct Stacks {
    /// Holding a frame keeps its binary open until the frame is named.
    pub frames: IndexMap<FrameKey, RawFrame, RandomState>,
    /// Stacks are indices into `frames`, leaf first.
    pub by_owner: HashMap<Owner, HashMap<Box<[u32]>, Value>>,
    pub links: Links,
    pub log: WaitLog,
    /// The lengths of calls that went on after they had entered the tail, by their thread and `Slow::open_since`.
    pub longer_calls: HashMap<(u32, u64), u64>,
    /// The places in `frames` that hold each binary, by its address.
    holders: HashMap<usize, (Weak<Binary>, Vec<usize>)>,
    /// Binaries that have come into the window and that debuginfod hasn't been told of.
    pub arrivals: Vec<Weak<Binary>>,
    stacks: usize,
    entries: usize,
    scratch: Vec<u32>,
}

impl Stacks {
    /// Returns false if the window has no room for the stack.
    #[must_use]
    pub fn add(&mut self, owner: Owner, frames: &[RawFrame], value: Value) -> bool {
        // A lone marker always fits, so that the time isn't lost with the stack.
        let has_room =
            (self.stacks < MAX_STACKS && self.entries < MAX_STACK_ENTRIES) || matches!(frames, [RawFrame::Marker(_)]);
        self.scratch.clear();
        for frame in frames {
            let entry = self.frames.entry(frame.key());
            self.scratch.push(entry.index() as u32);
            match entry {
                indexmap::map::Entry::Vacant(entry) if has_room => {
                    if let Some(binary) = frame.binary() {
                        let arrive = || {
                            self.arrivals.push(Arc::downgrade(binary));
                            (Arc::downgrade(binary), Vec::new())
                        };
                        self.holders.entry(Arc::as_ptr(binary).addr()).or_insert_with(arrive).1.push(entry.index());
                    }
                    entry.insert(frame.clone());
                }
                indexmap::map::Entry::Vacant(_) => return false,
                indexmap::map::Entry::Occupied(_) => {}
            }
        }
        let stacks = self.by_owner.entry(owner).or_default();
        match stacks.get_mut(&self.scratch[..]) {
            Some(sum) => *sum += value,
            None if has_room => {
                stacks.insert(self.scratch[..].into(), value);
                self.stacks += 1;
                self.entries += frames.len();
            }
            None => return false,
        }
        true
    }

    /// For a frame that holds no file.
    pub fn intern(&mut self, frame: RawFrame) -> u32 {
        self.frames.insert_full(frame.key(), frame).0 as u32
    }

    /// Puts a stack that was added into the log, and gives its place there.
    pub fn log_stack(&mut self, frames: &[RawFrame]) -> Option<usize> {
        let indices = frames.iter().map(|frame| Some(self.frames.get_index_of(&frame.key())? as u32));
        let stack = indices.collect::<Option<_>>().filter(|_| !self.log.is_full())?;
        Some(self.log.intern(stack))
    }

    /// As [`add`](Self::add), for a stack that may lie within a span.
    #[must_use]
    pub fn add_within(&mut self, mark: Option<Mark>, owner: Owner, frames: &[RawFrame], value: Value) -> bool {
        let fits = self.add(owner.clone(), frames, value);
        if let Some(mark) = mark.filter(|_| fits) {
            self.links.add(owner, &self.scratch, mark, value);
        }
        fits
    }

    /// Gives up the frames that alone keep a file open, and with it a mount. Each comes with the slot for its names.
    pub fn take_orphans(&mut self) -> Vec<(RawFrame, Early)> {
        let orphans = self.holders.extract_if(|_, (binary, places)| binary.strong_count() == places.len());
        let take = |place: usize| {
            let slot = Early::default();
            (std::mem::replace(&mut self.frames[place], RawFrame::Early(slot.clone())), slot)
        };
        orphans.flat_map(|(_, (_, places))| places).map(take).collect()
    }
}

/// What turns the weights of an event's samples into its total.
#[derive(Clone, Copy)]
pub enum EventScale {
    Factor(f64),
    /// They share out the ledger's count.
    Ledger,
}

/// What passes from the capturing thread to the naming one.
pub struct Closed {
    /// Complete, but its profiles have no stacks yet.
    pub window: Window,
    pub stacks: Stacks,
    pub ledger: Ledger,
    /// By the process's id.
    pub labels: HashMap<u64, Labels>,
    /// One for each sampled event.
    pub events: Vec<(ProfileKind, EventScale)>,
    /// From the events' clock to Unix time.
    pub clock_offset: u64,
    pub doubts: Doubts,
    pub is_last: bool,
    pub sheds_caches: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_window_still_adds_to_known_stacks_and_to_markers() {
        let mut stacks = Stacks::default();
        let mut add =
            |frame| stacks.add(Owner { threads: Threads::NOBODY, what: What::Cpu }, &[frame], Value::default());
        assert!((0..MAX_STACKS as u64).all(|address| add(RawFrame::Kernel(address))));
        assert!(!add(RawFrame::Kernel(u64::MAX)));
        assert!(add(RawFrame::Kernel(0)) && add(RawFrame::Marker("[lost]")));
    }
}
