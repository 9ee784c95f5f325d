//! The drain thread: empties the kernel's rings into the [`queue`], and ends windows on time. It reads no process's
//! memory or files, so nothing that a process does can stall it.

mod memory_limit;
mod poller;
mod profiles;
pub mod queue;

pub use memory_limit::MemoryWatch;

use poller::Poller;
use queue::{Fate, Message, Producer, WindowEnd};
use sojourn_capture::{Capture, Event, EventFd, Handover, Options};
use sojourn_model::{Profile, ProfileKind, Shed, Signal, TimeRange, Window};
use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

/// If the two clocks differ by more over a window, the wall clock was stepped.
const CLOCK_STEP: Duration = Duration::from_millis(100);
/// How long a last window may go on for the time slice from which its fast system calls are estimated.
const SLICE_TIMEOUT: Duration = Duration::from_secs(2);
/// Between two rounds, while it waits for something else.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub enum Command {
    /// Close the window now, and answer with its sequence number.
    Cut(Sender<u64>),
    Stop,
    /// Stop, at the moment from which that other drain thread counts.
    HandOver(CommandSender),
    /// For one that stands by: discard all so far, and count from now on.
    TakeOver(Arc<Rendezvous>),
}

#[derive(Clone)]
pub struct CommandSender {
    pub commands: Sender<Command>,
    pub wakeup: EventFd,
}

impl CommandSender {
    pub fn send(&self, command: Command) {
        if self.commands.send(command).is_ok() {
            self.wakeup.signal();
        }
    }
}

/// What the two sides of a handover share.
#[derive(Default)]
pub struct Rendezvous {
    handover: Handover,
    /// In Unix nanoseconds.
    moment: OnceLock<u64>,
}

pub struct Drain {
    capture: Capture,
    poller: Poller,
    queue: Producer,
    blank_profiles: Vec<Profile>,
    /// Those of the extra events, in their order.
    event_kinds: Vec<ProfileKind>,
    sequence: u64,
    /// When the window began, also in Unix nanoseconds.
    opened: (Instant, u64),
    shed: Shed,
    /// It closes no window before it takes over.
    stands_by: bool,
}

impl Drain {
    pub fn new(capture: Capture, options: &Options, queue: Producer, wakeup: &EventFd) -> io::Result<Self> {
        let opened = (Instant::now(), TimeRange::nanos(SystemTime::now()));
        capture.open_probes();
        Ok(Self {
            poller: Poller::new(&capture, wakeup)?,
            blank_profiles: profiles::blank(&capture, options),
            capture,
            queue,
            event_kinds: options.events.iter().map(|event| ProfileKind::event(&event.name)).collect(),
            sequence: 0,
            opened,
            shed: Shed::Nothing,
            stands_by: options.replaces.is_some(),
        })
    }

    pub fn kinds(&self) -> Vec<ProfileKind> {
        self.blank_profiles.iter().map(|profile| profile.kind.clone()).collect()
    }

    /// Closes a window every `interval`.
    pub fn run(mut self, interval: Duration, mut memory: MemoryWatch, commands: &Receiver<Command>) {
        let mut due = self.opened.0 + interval;
        while !self.queue.is_closed() {
            let start = Instant::now();
            let is_idle = self.round();
            let shed = memory.check(self.capture.kernel_bytes(), self.queue.living_processes());
            let command = match commands.try_recv() {
                Err(TryRecvError::Empty) => None,
                received => Some(received.unwrap_or(Command::Stop)),
            };
            due = if self.stands_by { start + interval } else { due };
            match command {
                // A window has all of a signal or none of it. Closing one also frees its memory.
                None if self.stands_by || (start < due && shed == self.shed) => {
                    let timeout = if self.capture.pending().any(poller::cannot_wait) {
                        Some(Duration::ZERO)
                    } else {
                        self.queue.drain_interval()
                    };
                    self.poller.wait(start, timeout.map_or(due, |timeout| due.min(start + timeout)), is_idle);
                    continue;
                }
                None => self.close(false, Fate::Delivered, shed, None),
                Some(Command::Cut(reply)) => {
                    self.close(false, Fate::Delivered, shed, None);
                    let _if_still_waiting = reply.send(self.sequence);
                }
                Some(Command::TakeOver(rendezvous)) => {
                    self.close(true, Fate::Discarded, shed, Some(&rendezvous));
                    (self.stands_by, self.sequence, due) = (false, 0, self.opened.0 + interval);
                }
                Some(Command::Stop) if self.stands_by => return,
                Some(Command::Stop) => {
                    self.await_slice();
                    return self.close(true, Fate::Last, shed, None);
                }
                Some(Command::HandOver(successor)) => {
                    self.await_slice();
                    let rendezvous = Arc::new(Rendezvous::default());
                    successor.send(Command::TakeOver(rendezvous.clone()));
                    return self.close(true, Fate::HandedOver, shed, Some(&rendezvous));
                }
            }
            // After a stall, one long window is better than many empty ones.
            while due <= Instant::now() {
                due += interval;
            }
        }
    }

    /// Drains once. Gives whether the kernel will wake us for the next round, so that it needs no timer.
    fn round(&mut self) -> bool {
        // In the first window, all processes are new.
        let may_idle = self.sequence > 0 && self.capture.needs_no_timer();
        // First, so that no sample falls between the drain and this.
        self.capture.set_idle(may_idle);
        let horizon = sojourn_abi::now();
        self.capture.charge_unwinding(self.queue.take_unwinding_nanos());
        self.capture.drain(&mut |event: Event| {
            self.poller.note(&event);
            self.queue.push(event);
        });
        self.queue.end_round(horizon);
        let is_idle = may_idle && self.poller.is_idle() && self.capture.pending().next().is_none();
        self.capture.set_idle(is_idle);
        is_idle
    }

    fn await_slice(&mut self) {
        let start = Instant::now();
        while self.capture.awaits_slice() && start.elapsed() < SLICE_TIMEOUT {
            std::thread::sleep(POLL_INTERVAL);
            self.round();
        }
    }

    fn close(&mut self, ends_totals: bool, fate: Fate, next_shed: Shed, rendezvous: Option<&Rendezvous>) {
        let handover = rendezvous.map(|rendezvous| &rendezvous.handover);
        self.capture.set_idle(false);
        let sheds_waits = self.shed.max(next_shed) >= Shed::WaitStacks;
        if sheds_waits {
            self.queue.send(Message::ShedWaitStacks);
        }
        let time = match handover {
            Some(handover) => self.capture.collect_in_step(handover, &mut |event| self.queue.push(event)),
            None => self.capture.collect(ends_totals, &mut |event| self.queue.push(event)),
        };
        let span = self.next_span(Duration::from_nanos(sojourn_abi::now() - time), rendezvous);
        let (sender, sleepers_are_read) = mpsc::channel();
        self.queue.send(Message::ReadSleepers(sender));
        while sleepers_are_read.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            self.capture.drain_rings(&mut |event| self.queue.push(event));
        }
        // This tells which of the sleepers ran while their stacks were read.
        match handover {
            Some(handover) => self.capture.drain_in_step(handover, &mut |event| self.queue.push(event)),
            None => self.capture.drain_rings(&mut |event| self.queue.push(event)),
        }

        self.sequence += 1;
        let (closing, shed) = (self.capture.close(), std::mem::replace(&mut self.shed, next_shed));
        let events: Vec<_> = self.event_kinds.iter().cloned().zip(closing.event_totals.iter().copied()).collect();
        let of_waits = [ProfileKind::OffCpu, ProfileKind::Wakeups, ProfileKind::Tail];
        let mut profiles = self.blank_profiles.clone();
        profiles.retain(|profile| !sheds_waits || !of_waits.contains(&profile.kind));
        for profile in &mut profiles {
            let total = events.iter().find(|(kind, _)| *kind == profile.kind).map(|&(_, total)| total);
            profile.notes.extend(profiles::notes(&profile.kind, &closing, total).map(Into::into));
            profile.span = span;
        }
        let window = Window {
            sequence: self.sequence,
            span,
            profiles,
            has_syscalls: self.capture.statuses()[Signal::Syscalls as usize].works() && shed < Shed::Syscalls,
            health: closing.health,
            overhead: closing.overhead,
            ..Window::default()
        };
        let (site_nanos, clock_offset) = (closing.site_nanos, span.end.wrapping_sub(time));
        self.queue.send(Message::Close(WindowEnd { window, events, site_nanos, clock_offset, next_shed, fate }.into()));
    }

    /// It ended `ago`. Windows follow each other without a gap, and keep their true length when the wall clock is
    /// stepped.
    fn next_span(&mut self, ago: Duration, rendezvous: Option<&Rendezvous>) -> TimeRange {
        let (now, end) = (Instant::now() - ago, TimeRange::nanos(SystemTime::now() - ago));
        let end = rendezvous.map_or(end, |rendezvous| *rendezvous.moment.get_or_init(|| end));
        let (opened, last_end) = std::mem::replace(&mut self.opened, (now, end));
        let start = end.saturating_sub((now - opened).as_nanos() as u64);
        TimeRange {
            start: if Duration::from_nanos(start.abs_diff(last_end)) < CLOCK_STEP { last_end.min(end) } else { start },
            end,
        }
    }
}
