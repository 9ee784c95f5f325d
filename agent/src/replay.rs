//! Feeds captured samples through the pipeline again, at any rate. It serves `bench/replay.rs`.

use crate::naming::{self, Work};
use crate::{Error, holding::Holding, judge::Judge, recorder::Recorder};
use sojourn_binary::Files;
use sojourn_capture::{Capture, Cause, Event, Options, Snapshot};
use sojourn_config::IdleRules;
use sojourn_metadata::Directory;
use sojourn_model::{Profile, ProfileKind, Window};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

pub struct Replay {
    recorder: Recorder,
    snapshots: Vec<Snapshot<'static>>,
    next: usize,
    to_name: mpsc::SyncSender<Work>,
    naming: JoinHandle<()>,
}

impl Replay {
    /// Samples for `length`, and leaves those samples in the open window. The processes must live on.
    pub fn capture(
        options: &Options,
        idle: IdleRules,
        length: Duration,
        sink: impl FnMut(Window) + Send + 'static,
    ) -> Result<Self, Error> {
        let directory = Directory::start(Default::default())?;
        let judge = Arc::new(Judge { rules: Default::default(), directory, host: "replay".into() });
        let mut capture = Capture::start(options)?;
        let (files, board) = (Files::new(Vec::new()), Some(Default::default()));
        let mut recorder = Recorder::new(options, idle.after, judge.clone(), &capture, files, None, board);
        let (mut snapshots, end) = (Vec::new(), Instant::now() + length);
        while Instant::now() < end {
            recorder.runtimes().tell(&mut capture);
            thread::sleep(Duration::from_millis(20));
            capture.drain(&mut |event| {
                if let Event::Stack(Cause::Cpu { .. }, snapshot) = &event {
                    let (kernel, user) = (snapshot.kernel.to_vec().into(), snapshot.user.as_ref());
                    snapshots.push(Snapshot { kernel, user: user.map(|user| user.to_owned()), ..*snapshot });
                }
                recorder.record(event);
            });
        }
        if snapshots.is_empty() {
            return Err(Error::NoSignal(capture.statuses().to_vec()));
        }
        let (to_name, inbox) = mpsc::sync_channel(3);
        let naming = thread::spawn(move || {
            drop(naming::run(&inbox, (None, None), Holding::new(judge, None), idle, (length, true), sink))
        });
        Ok(Self { recorder, snapshots, next: 0, to_name, naming })
    }

    pub fn captured(&self) -> usize {
        self.snapshots.len()
    }

    /// Unwinds and adds up the next samples, in their order. After the last comes the first.
    pub fn feed(&mut self, count: usize) {
        for _ in 0..count {
            let Snapshot { kernel, user, .. } = &self.snapshots[self.next];
            let (kernel, user) = (kernel[..].into(), user.as_ref().map(|user| user.borrowed()));
            let snapshot = Snapshot { kernel, user, ..self.snapshots[self.next] };
            self.recorder.record(Event::Stack(Cause::Cpu { samples: 1 }, snapshot));
            self.next = (self.next + 1) % self.snapshots.len();
        }
    }

    pub fn close_window(&mut self) -> Result<(), Error> {
        let window = Window { profiles: vec![Profile::new(ProfileKind::Cpu)], ..Window::default() };
        let closed = self.recorder.close(window, Vec::new(), &Default::default(), 0);
        self.to_name.send(Work::Window(closed.into())).map_err(|_| Error::Crashed)
    }

    /// Returns once the sink has had every window.
    pub fn finish(self) -> Result<(), Error> {
        drop(self.to_name);
        self.naming.join().map_err(|_| Error::Crashed)
    }
}
