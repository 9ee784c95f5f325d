//! Holds a waker's stack until the thread that it woke runs, and gives its own.

use crate::unwind::RawFrame;
use foldhash::HashMap;
use sojourn_capture::RecentSites;
use sojourn_model::Label;
use sojourn_process::Process;
use std::{cell::OnceCell, rc::Rc};

/// They come once the waker's stack is unwound.
pub type WakerFrames = Rc<OnceCell<Vec<RawFrame>>>;

pub struct Waker {
    /// Its process, its id and its name. Absent if it is no target.
    pub thread: Option<(Rc<Process>, u32, Option<Label>)>,
    pub frames: WakerFrames,
    pub recent_sites: RecentSites,
    /// On the events' clock.
    pub time: u64,
}

/// By the id of the thread that was woken.
#[derive(Default)]
pub struct Wakers(HashMap<u32, Waker>);

impl Wakers {
    /// A thread that was woken runs long before this, unless its own stack was lost.
    const TIMEOUT: u64 = 2_000_000_000;

    /// A wait's start is known only to within this.
    const CLOCK_TICK: u64 = 10_000_000;

    pub fn hold(&mut self, woken_tid: u32, waker: Waker) {
        self.0.insert(woken_tid, waker);
    }

    /// The waker of a wait that began at `since`. An older one is of a wait whose stack was lost.
    pub fn take(&mut self, woken_tid: u32, since: u64) -> Option<Waker> {
        self.0.remove(&woken_tid).filter(|waker| waker.time + Self::CLOCK_TICK >= since)
    }

    /// Their frames would keep files open.
    pub fn forget_old(&mut self, now: u64) {
        self.0.retain(|_, waker| now.saturating_sub(waker.time) < Self::TIMEOUT);
    }
}
