//! Gives each window its part of a wait that outlasts it. Such a wait's stack is read while the thread sleeps, once.

use super::keys::{SpanLink, StackId, StackKind};
use super::samples::Unwinding;
use super::wait_log::{Ending, SampledWait};
use super::{Aggregator, time};
use crate::unwind::RawFrame;
use foldhash::HashMap;
use sojourn_capture::{OpenWait, Thread};
use sojourn_model::{Awaited, Link, Signal, Wait};
use std::rc::Rc;

/// How many sleepers' stacks are with the workers at a time.
const MAX_UNWINDING: usize = 512;

/// A thread's id, and its wait's start.
type Key = (u32, u64);

struct Sleeper {
    thread: Thread,
    wait: Wait,
    awaited: Awaited,
    until: u64,
    /// The time that no window has had yet. `None` unless this window's totals have the wait.
    unreported_nanos: Option<u64>,
    /// Sleepers with the same stack share it.
    frames: Option<Rc<[RawFrame]>>,
    /// `None` until it is known whether the thread is in a span.
    link: Option<Option<Link>>,
}

#[derive(Default)]
pub struct OpenWaits {
    sleepers: HashMap<Key, Sleeper>,
    /// Those whose stack or span is yet to be read in this window.
    #[expect(clippy::vec_box, reason = "they come boxed, and a crowd's would take one large block")]
    unread: Vec<Box<OpenWait>>,
    unwinding: Vec<(Key, Unwinding)>,
    /// The stacks that were read in this window.
    distinct: HashMap<StackId, Rc<[RawFrame]>>,
}

impl OpenWaits {
    /// The wait is open at this window's end.
    pub fn claim(&mut self, open: Box<OpenWait>, wants_stack: bool) {
        let OpenWait { wait, awaited, since, until, .. } = *open;
        let thread = open.snapshot.thread;
        let new = Sleeper { thread, wait, awaited, until: since, unreported_nanos: None, frames: None, link: None };
        let sleeper = self.sleepers.entry((thread.tid, since)).or_insert(new);
        sleeper.unreported_nanos = Some(until.saturating_sub(sleeper.until));
        (sleeper.thread, sleeper.wait, sleeper.awaited, sleeper.until) = (thread, wait, awaited, until);
        if wants_stack && (sleeper.frames.is_none() || sleeper.link.is_none()) {
            self.unread.push(open);
        }
    }

    /// The wait has ended, so a stack read since it was claimed may be another's. Returns its unreported time.
    pub fn end(&mut self, tid: u32, since: u64) -> u64 {
        self.sleepers.remove(&(tid, since)).and_then(|sleeper| sleeper.unreported_nanos).unwrap_or(0)
    }

    pub fn are_read(&self) -> bool {
        self.unread.is_empty() && self.unwinding.is_empty()
    }

    /// What isn't read by now is tried again in the next window.
    pub fn stop_reading(&mut self) {
        (self.unread, self.unwinding, self.distinct) = Default::default();
    }
}

impl Aggregator {
    /// Takes in the sleepers' stacks that are unwound, and starts on further ones.
    pub(super) fn read_sleepers(&mut self) {
        let done = Vec::from_iter(self.open_waits.unwinding.extract_if(.., |(_, stack)| stack.is_done()));
        for (key, stack) in done {
            let frames = self.finish_unwinding(Signal::OffCpu, stack);
            let Some(sleeper) = self.open_waits.sleepers.get_mut(&key) else { continue };
            sleeper.frames = Some(match self.sums.stacks.intern(&frames) {
                Some(id) => self.open_waits.distinct.entry(id).or_insert_with(|| frames.into()).clone(),
                None => continue,
            });
        }
        while self.open_waits.unwinding.len() < MAX_UNWINDING
            && let Some(open) = self.open_waits.unread.pop()
        {
            let (thread, key) = (open.snapshot.thread, (open.snapshot.thread.tid, open.since));
            let process = self.process_with_mappings(&thread);
            let is_selected = !self.sums.selection.excludes(&process, &thread);
            let Some(sleeper) = self.open_waits.sleepers.get_mut(&key).filter(|_| is_selected) else { continue };
            sleeper.link = open.stack.map_or(Some(None), |_| self.spans.of_sleeper(&process, &open.snapshot));
            if sleeper.frames.is_none() {
                let stack = self.start_unwinding(Signal::OffCpu, &process, open.snapshot, open.stack, None);
                self.open_waits.unwinding.push((key, stack));
            }
        }
    }

    /// Adds the waits that are still open to the window, and forgets the others.
    pub(super) fn add_open_waits(&mut self) {
        let (mut sleepers, mut ids) = (std::mem::take(&mut self.open_waits.sleepers), HashMap::default());
        sleepers.retain(|&(_, since), Sleeper { thread, wait, awaited, until, unreported_nanos, frames, link }| {
            let Some(nanos) = unreported_nanos.take() else { return false };
            let (process, length) = (self.process(thread), until.saturating_sub(since));
            let mut intern =
                |frames: &Rc<[_]>| *ids.entry(Rc::as_ptr(frames)).or_insert_with(|| self.sums.intern(frames));
            let (stack, waited) =
                (frames.as_ref().map_or(StackId::LOST, &mut intern), self.waited(*wait, *awaited, length));
            self.add(&process, thread, StackKind::Wait(waited), stack, link.flatten().map(SpanLink::from), time(nanos));
            // Only its first window has anything to learn from it.
            if nanos == length {
                let (thread, ending) = ((process.id, thread.tid), Ending::Open);
                self.sums.stacks.log.add(SampledWait { thread, waited, ending, stack, waker: None });
            }
            true
        });
        sleepers.shrink_to(2 * sleepers.len());
        self.open_waits.sleepers = sleepers;
    }
}
