//! The capturing thread: when to drain the kernel, and when to close a window.

use crate::raw::{Closed, Early};
use crate::{
    Remote, judge::Judge, limit::Limit, naming::Work, probes::Prober, recorder::Recorder, rounds::Rounds,
    runtimes::Board,
};
use sojourn_binary::Files;
use sojourn_capture::{Capture, Closing, EventTotal, Handover, Options};
use sojourn_debuginfod::Debuginfod;
use sojourn_model::{Loss, Memory, Profile, ProfileKind, Shed, Signal, Span, State, Status, Window, probe};
use std::sync::mpsc::{Receiver, Sender, SyncSender, TryRecvError};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant, SystemTime};
use std::{io, os::fd::OwnedFd};

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// If the two clocks differ by more over a window, the wall clock was stepped.
const CLOCK_STEP: Duration = Duration::from_millis(100);
/// How long a last window may go on for the time slice from which its fast system calls are estimated.
const SLICE_TIMEOUT: Duration = Duration::from_secs(2);
const SLICE_POLL: Duration = Duration::from_millis(20);

pub enum Command {
    /// Close the window now, and answer with its sequence number.
    Cut(Sender<u64>),
    Stop,
    /// Stop, at the moment from which that other pipeline counts.
    HandOver(Remote),
    /// For a pipeline that stands by: discard all so far, and count from now on.
    TakeOver(Arc<Joint>),
}

/// What the two sides of a handover share.
#[derive(Default)]
pub struct Joint {
    handover: Handover,
    /// In Unix nanoseconds.
    moment: OnceLock<u64>,
}

/// The memory limit that is watched, and where to tell of it.
pub struct Guard(pub Option<Limit>, pub Arc<Mutex<Option<Memory>>>);

impl Guard {
    fn check(&mut self, so_far: Shed, kernel_bytes: u64) -> Shed {
        let memory = self.0.as_mut().and_then(|limit| limit.check(kernel_bytes));
        *self.1.lock().unwrap_or_else(PoisonError::into_inner) = memory;
        match memory {
            Some(memory) if memory.shed > so_far => tracing::warn!("{}", memory.status()),
            Some(memory) if memory.shed < so_far => tracing::info!("{}", memory.status()),
            _ => {}
        }
        memory.map_or(Shed::Nothing, |memory| memory.shed)
    }
}

pub struct Pipeline {
    capture: Capture,
    recorder: Recorder,
    debuginfod: Option<Debuginfod>,
    /// The last frame that was sent to be named early.
    early: Option<Early>,
    rounds: Rounds,
    /// An empty profile of each kind that is captured.
    blank_profiles: Vec<Profile>,
    /// Those of the further events, in their order.
    event_kinds: Vec<ProfileKind>,
    sequence: u64,
    opened: (Instant, u64),
    /// It closes no window before it takes over.
    stands_by: bool,
}

fn blank_profiles(capture: &Capture, period_nanos: u64, event_kinds: &[ProfileKind]) -> Vec<Profile> {
    let [cpu, waits, calls] = Signal::ALL.map(|signal| &capture.statuses()[signal as usize]);
    let named = [
        (ProfileKind::Cpu, cpu),
        (ProfileKind::OffCpu, waits),
        (ProfileKind::Ledger, waits),
        (ProfileKind::Wakeups, waits),
        (ProfileKind::Tail, if waits.works() { waits } else { calls }),
    ];
    let blank = |(kind, status): (ProfileKind, &Status)| {
        let mut profile = Profile::new(kind);
        profile.period_nanos = if profile.kind == ProfileKind::Cpu { period_nanos } else { 0 };
        profile.notes.extend((status.state == State::Degraded).then(|| status.reason.as_str().into()));
        profile
    };
    let all = named.into_iter().chain(event_kinds.iter().cloned().zip(capture.event_statuses()));
    let runs = |kind: &ProfileKind| *kind != ProfileKind::Wakeups || capture.method().has_wakers;
    all.filter(|(kind, status)| status.works() && runs(kind)).map(blank).collect()
}

/// What a reader must know of how the budget, the hardware and new CPUs cut into this profile.
fn notes(kind: &ProfileKind, closing: &Closing, total: Option<EventTotal>) -> impl Iterator<Item = String> + use<> {
    let is_cut = |signal| closing.overhead.observed(signal) < 1.0;
    let of_budget = match kind {
        ProfileKind::Cpu | ProfileKind::Event(_) => {
            is_cut(Signal::Cpu).then_some("to keep the budget, only some samples were taken, and they are scaled")
        }
        ProfileKind::Tail if is_cut(Signal::OffCpu) => {
            Some("to keep the budget, it was looked for only in time slices, so slower ones may be missing")
        }
        ProfileKind::Tail => is_cut(Signal::Syscalls)
            .then_some("to keep the budget, waits and calls that were off the CPU for under 1 ms may be missing"),
        ProfileKind::Wakeups => (closing.overhead.wakeups_observed() < 1.0)
            .then_some("to keep the budget, wakers were seen only in time slices, and are scaled"),
        _ => {
            is_cut(Signal::OffCpu).then_some("to keep the budget, waits were seen only in time slices, and are scaled")
        }
    };
    let of_hardware = match total {
        Some(EventTotal::Sampled { running_share: 0.0 }) => {
            Some("for some of the time the hardware had no room for the event, and that time is missing")
        }
        Some(EventTotal::Sampled { running_share: ..0.999 }) => {
            Some("the event shared the hardware with others, and is scaled")
        }
        Some(EventTotal::Counted { includes_others: true, .. }) => {
            Some("the event was counted for all tasks together, so each one's part is an estimate; -c 1 is exact")
        }
        _ => None,
    };
    let floor = closing.raised_floor_nanos.filter(|_| *kind == ProfileKind::Tail).map(Duration::from_nanos);
    let of_floor = floor
        .map(|floor| format!("so much was slow that at times under {floor:?} only each service's slowest were kept"));
    let lacks_cpus =
        matches!(kind, ProfileKind::Cpu | ProfileKind::Event(_)) && closing.health.lost(Loss::UnwatchedCpu) > 0;
    let of_cpus = lacks_cpus.then_some("a CPU came online after capture began, and its samples may be missing");
    of_budget.into_iter().chain(of_hardware).chain(of_cpus).map(String::from).chain(of_floor)
}

impl Pipeline {
    pub fn new(
        (capture, prober): (Capture, Option<Prober>),
        options: &Options,
        (idle_after, judge, runtimes): (Duration, Arc<Judge>, Option<Board>),
        bell: &OwnedFd,
        files: Files,
        debuginfod: Option<Debuginfod>,
    ) -> io::Result<Self> {
        let opened = (Instant::now(), Span::nanos(SystemTime::now()));
        capture.open_probes();
        let rounds = Rounds::new(&capture, bell)?;
        let recorder = Recorder::new(options, idle_after, judge, &capture, files, prober, runtimes);
        let event_kinds: Vec<_> = options.events.iter().map(|event| ProfileKind::event(&event.name)).collect();
        let mut blank_profiles = blank_profiles(&capture, options.period_nanos, &event_kinds);
        blank_profiles.extend(options.probes.takes_stacks.then(|| Profile::new(ProfileKind::event(probe::PROFILE))));
        Ok(Self {
            capture,
            recorder,
            debuginfod,
            early: None,
            rounds,
            blank_profiles,
            event_kinds,
            sequence: 0,
            opened,
            stands_by: options.replaces.is_some(),
        })
    }

    pub fn kinds(&self) -> Vec<ProfileKind> {
        self.blank_profiles.iter().map(|profile| profile.kind.clone()).collect()
    }

    pub fn run(mut self, interval: Duration, mut guard: Guard, inbox: &Receiver<Command>, naming: &SyncSender<Work>) {
        let mut due = self.opened.0 + interval;
        let mut sweep_due = Instant::now();
        // The first stacks take a while, and each sample until then would lack its span.
        self.recorder.tell_of_spans(&mut self.capture);
        loop {
            let (round, mut shed) = (Instant::now(), self.recorder.shed());
            self.capture.drain(&mut |event| {
                self.rounds.note(&event);
                self.recorder.record(event);
            });
            self.recorder.selection().tell(&mut self.capture);
            self.recorder.runtimes().tell(&mut self.capture);
            self.recorder.tell_of_spans(&mut self.capture);
            self.ask_for_debug_files();
            if round >= sweep_due {
                self.recorder.sweep(sojourn_capture::now());
                self.name_orphans(naming);
                shed = guard.check(shed, self.capture.kernel_bytes());
                sweep_due = round + SWEEP_INTERVAL;
            }

            let command = match inbox.try_recv() {
                Err(TryRecvError::Empty) => None,
                received => Some(received.unwrap_or(Command::Stop)),
            };
            // A window has all of a signal or none of it. Closing one also frees its memory.
            due = if self.stands_by { round + interval } else { due };
            if command.is_none() && (self.stands_by || (round < due && shed == self.recorder.shed())) {
                let patience = if self.capture.has_pending() { Some(Duration::ZERO) } else { self.recorder.patience() };
                self.rounds.wait(round, due, patience);
                continue;
            }
            let closed = match &command {
                Some(Command::TakeOver(joint)) => {
                    drop(self.close(true, Some(joint)));
                    self.recorder.start_window(shed);
                    (self.stands_by, self.sequence, due) = (false, 0, self.opened.0 + interval);
                    continue;
                }
                Some(Command::Stop) if self.stands_by => return,
                Some(Command::Stop) => {
                    self.await_slice();
                    Closed { is_last: true, ..self.close(true, None) }
                }
                Some(Command::HandOver(successor)) => {
                    self.await_slice();
                    let joint = Arc::new(Joint::default());
                    successor.send(Command::TakeOver(joint.clone()));
                    self.close(true, Some(&joint))
                }
                Some(Command::Cut(_)) | None => self.close(false, None),
            };
            let closed = Closed { sheds_caches: shed >= Shed::Caches, ..closed };
            self.recorder.start_window(shed);
            let is_ending = matches!(command, Some(Command::Stop | Command::HandOver(_)));
            if naming.send(Work::Window(closed.into())).is_err() || is_ending {
                return;
            }
            if let Some(Command::Cut(reply)) = command {
                // The asker may have gone.
                let _ = reply.send(self.sequence);
            }
            // After a stall, one long window is better than many empty ones.
            while due <= Instant::now() {
                due += interval;
            }
        }
    }

    fn await_slice(&mut self) {
        let start = Instant::now();
        while self.capture.awaits_slice() && start.elapsed() < SLICE_TIMEOUT {
            std::thread::sleep(SLICE_POLL);
            self.capture.drain(&mut |event| self.recorder.record(event));
        }
    }

    fn ask_for_debug_files(&mut self) {
        self.recorder.stacks().arrivals.retain(|binary| {
            let Some((debuginfod, binary)) = self.debuginfod.as_ref().zip(binary.upgrade()) else { return false };
            // It may yet turn out to have one here.
            let is_undecided = binary.is_searched();
            debuginfod.wish(&binary);
            is_undecided
        });
    }

    /// So that an ended container's mounts needn't wait for the window's end.
    fn name_orphans(&mut self, naming: &SyncSender<Work>) {
        // One batch at a time, which leaves the queue's other places to windows.
        if self.early.as_ref().is_none_or(|slot| slot.get().is_some()) {
            let orphans = self.recorder.stacks().take_orphans();
            self.early = orphans.last().map(|(_, slot)| slot.clone());
            if self.early.is_some() {
                // If that thread is gone, the window's end finds out.
                let _ = naming.send(Work::Early(orphans));
            }
        }
    }

    fn close(&mut self, last: bool, joint: Option<&Joint>) -> Closed {
        let time = match joint {
            Some(joint) => self.capture.collect_in_step(&joint.handover, &mut |event| self.recorder.record(event)),
            None => self.capture.collect(last, &mut |event| self.recorder.record(event)),
        };
        let span = self.next_span(Duration::from_nanos(sojourn_capture::now() - time), joint);
        self.recorder.read_open_waits();
        match joint {
            Some(joint) => self.capture.drain_in_step(&joint.handover, &mut |event| self.recorder.record(event)),
            None => self.capture.drain(&mut |event| self.recorder.record(event)),
        }

        self.sequence += 1;
        let closing = self.capture.close();
        let events: Vec<_> = self.event_kinds.iter().cloned().zip(closing.event_totals.iter().copied()).collect();
        let (mut profiles, shed) = (self.blank_profiles.clone(), self.recorder.shed());
        let of_waits = [ProfileKind::OffCpu, ProfileKind::Wakeups, ProfileKind::Tail];
        profiles.retain(|profile| shed < Shed::WaitStacks || !of_waits.contains(&profile.kind));
        for profile in &mut profiles {
            let total = events.iter().find(|(kind, _)| *kind == profile.kind).map(|&(_, total)| total);
            profile.notes.extend(notes(&profile.kind, &closing, total).map(Into::into));
            profile.span = span;
        }
        let window = Window {
            sequence: self.sequence,
            span,
            profiles,
            usage: Default::default(),
            has_syscalls: self.capture.statuses()[Signal::Syscalls as usize].works() && shed < Shed::Syscalls,
            probes: self.recorder.probe_names().into(),
            health: closing.health,
            overhead: closing.overhead,
            rules: Default::default(),
            late: Vec::new(),
            part: 0,
        };
        self.recorder.close(window, events, &closing.site_nanos, span.end.wrapping_sub(time))
    }

    /// It ended `ago`. Windows follow each other without a gap, and keep their true length when the wall clock is
    /// stepped.
    fn next_span(&mut self, ago: Duration, joint: Option<&Joint>) -> Span {
        let (now, end) = (Instant::now() - ago, Span::nanos(SystemTime::now() - ago));
        let end = joint.map_or(end, |joint| *joint.moment.get_or_init(|| end));
        let (opened, last_end) = std::mem::replace(&mut self.opened, (now, end));
        let start = end.saturating_sub((now - opened).as_nanos() as u64);
        Span {
            start: if Duration::from_nanos(start.abs_diff(last_end)) < CLOCK_STEP { last_end.min(end) } else { start },
            end,
        }
    }
}
