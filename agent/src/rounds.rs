//! Waits until the kernel's rings are worth draining again. Each round costs a wakeup with cold caches.

use rustix::event::{Timespec, epoll};
use sojourn_capture::{Capture, Event};
use sojourn_model::Change;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};
use std::{io, mem::MaybeUninit};

const LONGEST: Duration = Duration::from_millis(500);
/// The same while only threads come and go, and many. A new library, or a child that runs no `exec`, then waits this long.
const AMID_THREADS: Duration = Duration::from_millis(100);
/// The pause after a round, so that a burst of new processes wakes us once and not for each mapping.
const SHORTEST: Duration = Duration::from_millis(2);
/// A new process may go on to map its libraries for this long.
const STARTING: Duration = Duration::from_millis(100);
const MANY: u64 = 50;

pub struct Rounds {
    everything: OwnedFd,
    /// Absent where nothing else would tell of an `exec`.
    without_changes: Option<OwnedFd>,
    /// Changes that aren't urgent: in this round, and in all since one had none.
    mild_now: u64,
    mild_in_a_row: u64,
    last_urgent_change: Instant,
}

fn poller<'a>(sources: impl Iterator<Item = BorrowedFd<'a>>, bell: &'a OwnedFd) -> io::Result<OwnedFd> {
    let poller = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    // By edge, as the BPF ring counts as readable from its first record.
    for source in sources.chain([bell.as_fd()]) {
        epoll::add(&poller, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN | epoll::EventFlags::ET)?;
    }
    Ok(poller)
}

/// A process's files and labels can be read only while it lives. A thread has none of its own.
fn is_urgent(change: &Change) -> bool {
    match *change {
        Change::Fork { pid, parent, .. } => pid != parent,
        Change::Exit { .. } | Change::Rename { .. } => false,
        Change::Map { pid, ref region } => pid != 0 && region.inode.number != 0,
        Change::Exec { pid, .. } => pid != 0,
        Change::Gap | Change::GapEnd => true,
    }
}

impl Rounds {
    pub fn new(capture: &Capture, bell: &OwnedFd) -> io::Result<Self> {
        let without_changes = || poller(capture.descriptors_without_changes(), bell);
        let tells_of_exec = capture.method().reports_activity && !capture.method().only_targets_are_followed;
        Ok(Self {
            everything: poller(capture.descriptors(), bell)?,
            without_changes: tells_of_exec.then(without_changes).transpose()?,
            mild_now: 0,
            mild_in_a_row: 0,
            last_urgent_change: Instant::now(),
        })
    }

    pub fn note(&mut self, event: &Event<'_>) {
        match event {
            Event::Change { change, .. } if is_urgent(change) => {
                (self.last_urgent_change, self.mild_in_a_row) = (Instant::now(), 0)
            }
            Event::Change { .. } => self.mild_now += 1,
            _ => {}
        }
    }

    /// After the round that began at `start`, and no later than `due`.
    pub fn wait(&mut self, start: Instant, due: Instant, patience: Option<Duration>) {
        let mild = std::mem::take(&mut self.mild_now);
        self.mild_in_a_row = if mild > 0 { self.mild_in_a_row + mild } else { 0 };
        let is_calm = self.mild_in_a_row >= MANY && self.last_urgent_change.elapsed() > STARTING;
        let (poller, longest) = match self.without_changes.as_ref().filter(|_| is_calm) {
            Some(poller) => (poller, AMID_THREADS),
            None => (&self.everything, LONGEST),
        };
        let left = due.saturating_duration_since(Instant::now()).min(longest).min(patience.unwrap_or(longest));
        // Whatever ends the wait, an interruption included, the answer is to drain.
        let _ =
            epoll::wait(poller, &mut [MaybeUninit::uninit(); 64], Some(&Timespec::try_from(left).unwrap_or_default()));
        std::thread::sleep(SHORTEST.saturating_sub(start.elapsed()));
    }
}
