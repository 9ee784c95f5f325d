//! Runs the pipeline on saved events, in place of the kernel's. That needs no privilege, and goes at any rate.

pub use sojourn_capture::{
    Activity, Basis, Blocked, Cause, Event, Image, OpenWait, Predecessor, Snapshot, Thread, Weight,
};

use crate::drain::queue::{self, Fate, Message, Producer, WindowEnd};
use crate::pipeline::{Pipeline, Settings, Source, Stages};
use crate::{Error, agent::QUEUE_RINGS};
use sojourn_capture::{Capture, EventFd, Method, Options, Target};
use sojourn_config::Config;
use sojourn_model::{Profile, ProfileKind, Signal, TimeRange, Window};
use std::sync::mpsc;
use std::time::{Duration, Instant, SystemTime};

/// All signals of all processes, with no budget.
pub fn options(config: &Config) -> Options {
    Options {
        target: Target::Everything,
        signals: Signal::ALL.into_iter().collect(),
        period_nanos: 1_000_000_000 / u64::from(config.frequency),
        cpus: None,
        user_memory: config.user_memory,
        wait_stacks_per_second: config.wait_stacks_per_second,
        wakers: true,
        subjects: false,
        events: Vec::new(),
        counters: Vec::new(),
        budget: None,
        may_exclude: false,
        replaces: None,
        frame_pointers_only: false,
        probes: Default::default(),
    }
}

pub struct Replay {
    queue: Producer,
    pipeline: Pipeline,
    period_nanos: u64,
    sequence: u64,
    /// When the window began, in Unix nanoseconds.
    opened: u64,
}

impl Replay {
    /// The events are read as if `method` had captured them on a host with a ring of `ring_bytes`.
    pub fn start(
        options: Options,
        method: Method,
        ring_bytes: usize,
        settings: Settings,
        sink: impl FnMut(Window) + Send + 'static,
    ) -> Result<Self, Error> {
        Self::with_source(options, Source { method, ..Source::default() }, ring_bytes, settings, sink)
    }

    fn with_source(
        options: Options,
        source: Source,
        ring_bytes: usize,
        settings: Settings,
        sink: impl FnMut(Window) + Send + 'static,
    ) -> Result<Self, Error> {
        let ((queue, consumer), period_nanos) =
            (queue::bounded(QUEUE_RINGS * ring_bytes, EventFd::new()?), options.period_nanos);
        let pipeline = Stages::new(settings)?.start(options, source, consumer)?;
        pipeline.deliver_to(Box::new(sink), Default::default()).ok_or(Error::Crashed)?;
        Ok(Self { queue, pipeline, period_nanos, sequence: 0, opened: TimeRange::nanos(SystemTime::now()) })
    }

    /// Captures for `length` first, and gives those events, which the open window has too. Their processes must live on.
    pub fn capture(
        options: Options,
        length: Duration,
        ring_bytes: usize,
        settings: Settings,
        sink: impl FnMut(Window) + Send + 'static,
    ) -> Result<(Self, Vec<Event>), Error> {
        let mut capture = Capture::start(&options)?;
        let (method, maps, counted_events) = (capture.method(), capture.take_process_maps(), capture.counted_events());
        let source = Source { method, maps, counted_events, prober: None };
        let mut replay = Self::with_source(options, source, ring_bytes, settings, sink)?;
        let (mut saved, end) = (Vec::new(), Instant::now() + length);
        while Instant::now() < end {
            std::thread::sleep(Duration::from_millis(20));
            let known = saved.len();
            capture.drain(&mut |event| saved.push(event));
            replay.round(saved[known..].iter().cloned());
        }
        let known = saved.len();
        capture.collect(false, &mut |event| saved.push(event));
        replay.round(saved[known..].iter().cloned());
        if saved.is_empty() { Err(Error::NoSignal(capture.statuses().to_vec())) } else { Ok((replay, saved)) }
    }

    /// Queues one round of events, as the drain thread does. It waits while the queue is full.
    pub fn round(&mut self, events: impl IntoIterator<Item = Event>) {
        events.into_iter().for_each(|event| self.queue.push(event));
        self.queue.end_round(sojourn_abi::now());
    }

    /// Reads the stacks of the open waits, and closes the window with a profile of each of these kinds.
    pub fn close_window(&mut self, kinds: &[ProfileKind]) {
        let (sender, sleepers_are_read) = mpsc::channel();
        self.queue.send(Message::ReadSleepers(sender));
        let _ends_when_dropped = sleepers_are_read.recv();
        let end = TimeRange::nanos(SystemTime::now());
        let span = TimeRange { start: std::mem::replace(&mut self.opened, end), end };
        let profile = |kind: &ProfileKind| {
            let mut profile = Profile::new(kind.clone());
            (profile.span, profile.period_nanos) =
                (span, if *kind == ProfileKind::Cpu { self.period_nanos } else { 0 });
            profile
        };
        self.sequence += 1;
        let profiles = kinds.iter().map(profile).collect();
        let window = Window { sequence: self.sequence, span, profiles, has_syscalls: true, ..Window::default() };
        self.queue.send(Message::Close(WindowEnd { window, fate: Fate::Delivered, ..WindowEnd::default() }.into()));
    }

    /// Returns once the sink has had every window.
    pub fn finish(self) -> Result<(), Error> {
        drop(self.queue);
        self.pipeline.join().map(drop).ok_or(Error::Crashed)
    }
}
