//! Waits until the kernel's rings are worth draining again. Each round costs a wakeup with cold caches.

use rustix::event::{Timespec, epoll};
use sojourn_capture::method::{ProcessEvents, Totals};
use sojourn_capture::{Capture, Cause, Event, EventFd};
use sojourn_model::Change;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};
use std::{io, mem::MaybeUninit};

/// Between two rounds, while anything happens.
const LONGEST: Duration = Duration::from_millis(500);
/// The same while only threads come and go, and many. A new library, or a child that runs no `exec`, then waits this long.
const AMID_THREADS: Duration = Duration::from_millis(250);
/// The pause after a round, so that a burst of new processes wakes us once and not for each mapping.
const SHORTEST: Duration = Duration::from_millis(2);
/// A new process may go on to map its libraries for this long.
const STARTING: Duration = Duration::from_millis(100);
/// In a second.
const MANY: u64 = 20;

pub struct Poller {
    everything: OwnedFd,
    /// Absent where nothing else would tell of an `exec`.
    without_changes: Option<OwnedFd>,
    /// Changes that aren't urgent: since `counted_from`, and in the second before that.
    mild: [u64; 2],
    counted_from: Instant,
    last_urgent_change: Instant,
    /// This round had an on-CPU sample.
    is_busy: bool,
}

fn epoll_of<'a>(sources: impl Iterator<Item = BorrowedFd<'a>>, wakeup: &'a EventFd) -> io::Result<OwnedFd> {
    let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    // By edge, as the BPF ring counts as readable from its first record.
    for source in sources.chain([wakeup.as_fd()]) {
        epoll::add(&epoll, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN | epoll::EventFlags::ET)?;
    }
    Ok(epoll)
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

pub fn cannot_wait(event: &Event) -> bool {
    !matches!(event, Event::Change { change, .. } if !is_urgent(change))
}

impl Poller {
    pub fn new(capture: &Capture, wakeup: &EventFd) -> io::Result<Self> {
        let (method, without_changes) = (capture.method(), || epoll_of(capture.descriptors_without_changes(), wakeup));
        let bpf_tells_of_exec = method.totals != Totals::Absent && method.process_events != ProcessEvents::OfTargets;
        Ok(Self {
            everything: epoll_of(capture.descriptors(), wakeup)?,
            without_changes: bpf_tells_of_exec.then(without_changes).transpose()?,
            mild: [0; 2],
            counted_from: Instant::now(),
            last_urgent_change: Instant::now(),
            is_busy: false,
        })
    }

    pub fn note(&mut self, event: &Event) {
        match event {
            Event::Change { change, .. } if is_urgent(change) => self.last_urgent_change = Instant::now(),
            Event::Change { .. } => self.mild[0] += 1,
            Event::Stack(stack) => self.is_busy |= matches!(stack.0, Cause::Cpu { .. }),
            _ => {}
        }
    }

    /// Whether this round had nothing that suggests another.
    pub fn is_idle(&self) -> bool {
        !self.is_busy && !self.has_thread_churn()
    }

    fn has_thread_churn(&self) -> bool {
        self.mild.iter().any(|&count| count >= MANY)
    }

    /// After the round that began at `start`, and no later than `due`. An idle wait has no other timer.
    pub fn wait(&mut self, start: Instant, due: Instant, is_idle: bool) {
        if start - self.counted_from >= Duration::from_secs(1) {
            (self.mild, self.counted_from) = ([0, self.mild[0]], start);
        }
        self.is_busy = false;
        let is_calm = self.has_thread_churn() && self.last_urgent_change.elapsed() > STARTING;
        let (epoll, longest) = match self.without_changes.as_ref().filter(|_| is_calm) {
            Some(epoll) => (epoll, AMID_THREADS),
            None => (&self.everything, if is_idle { Duration::MAX } else { LONGEST }),
        };
        let timeout = Timespec::try_from(due.saturating_duration_since(Instant::now()).min(longest));
        // Whatever ends the wait, an interruption included, the answer is to drain.
        let _ = epoll::wait(epoll, &mut [MaybeUninit::uninit(); 64], Some(&timeout.unwrap_or_default()));
        std::thread::sleep(SHORTEST.saturating_sub(start.elapsed()));
    }
}
