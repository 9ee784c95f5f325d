//! Starts capture and its pipeline, and stops or replaces them.

use crate::drain::{Command, CommandSender, Drain, MemoryWatch, queue};
use crate::filter::ProcessFilter;
use crate::heap;
use crate::pending::Backlog;
use crate::pipeline::{Pipeline, Settings, Source, Stages};
use crate::probes::{ProbeStatuses, Prober};
use crate::unwind::RuntimeStatuses;
use parking_lot::Mutex;
use sojourn_capture::{Calibration, Capture, EventFd, Method, Options};
use sojourn_model::{Memory, ProfileKind, Status, Window, probe::ProbeState};
use std::io;
use std::sync::{Arc, Weak, mpsc};
use std::thread::{self, JoinHandle};

/// The queue of events holds so many times what the ring of stacks does.
pub(crate) const QUEUE_RINGS: usize = 2;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// With the reason of each signal that was asked for.
    #[error("no signal could start{}", .0.iter().filter(|status| status.has_problem()).map(|status| format!("\n{status}")).collect::<String>())]
    NoSignal(Vec<Status>),
    #[error("cannot start the agent")]
    Start(#[from] io::Error),
    #[error("the agent's pipeline crashed")]
    Crashed,
}

/// Closes windows early, and tells how the agent is doing, from any thread.
#[derive(Clone)]
pub struct Remote {
    commands: CommandSender,
    filter: Weak<ProcessFilter>,
    memory: Arc<Mutex<Option<Memory>>>,
    probes: ProbeStatuses,
    runtimes: RuntimeStatuses,
}

impl Remote {
    /// `None` without a limit.
    pub fn memory(&self) -> Option<Memory> {
        *self.memory.lock()
    }

    /// One for each probe. They stay once the agent has stopped.
    pub fn probes(&self) -> Vec<ProbeState> {
        self.probes.states()
    }

    /// One for each version of a runtime that was seen. These stay too.
    pub fn runtimes(&self) -> Vec<Status> {
        self.runtimes.statuses()
    }

    /// That of the watch on the node's pods, if there is one.
    pub fn kubernetes(&self) -> Option<Status> {
        self.filter.upgrade()?.directory.status()
    }

    /// Closes the current window, and gives its sequence number. `None` once the agent has stopped.
    pub fn cut(&self) -> Option<u64> {
        let (reply, answer) = mpsc::channel();
        self.commands.send(Command::Cut(reply));
        answer.recv().ok()
    }
}

pub struct Agent {
    statuses: Vec<Status>,
    features: Vec<Status>,
    kinds: Vec<ProfileKind>,
    method: Method,
    calibration: Calibration,
    remote: Remote,
    drain: JoinHandle<()>,
    pipeline: Pipeline,
}

/// An agent that captures beside another, and keeps nothing until it takes over.
pub struct Standby(Agent);

impl Standby {
    /// Ends `old` at the moment from which this one counts. `sink` is made once the old one's has had its last window.
    pub fn take_over<S: FnMut(Window) + Send + 'static>(
        self,
        old: Agent,
        sink: impl FnOnce() -> S,
    ) -> Result<Agent, Error> {
        let backlog = old.end(Command::HandOver(self.0.remote.commands.clone()))?;
        self.0.pipeline.deliver_to(Box::new(sink()), backlog).ok_or(Error::Crashed)?;
        Ok(self.0)
    }
}

impl Agent {
    /// Returns once capture runs. `sink` gets each window.
    pub fn start(
        options: Options,
        settings: Settings,
        sink: impl FnMut(Window) + Send + 'static,
    ) -> Result<Self, Error> {
        let agent = Self::launch(options, settings)?;
        agent.pipeline.deliver_to(Box::new(sink), Backlog::default()).ok_or(Error::Crashed)?;
        Ok(agent)
    }

    /// Starts one that is to replace this one, which runs on meanwhile.
    pub fn start_successor(&self, options: Options, settings: Settings) -> Result<Standby, Error> {
        Self::launch(Options { replaces: Some(self.calibration), ..options }, settings).map(Standby)
    }

    fn launch(options: Options, settings: Settings) -> Result<Self, Error> {
        heap::forbid_core_dumps()?;
        let (interval, sheds) = (settings.interval, settings.sheds);
        let stages = Stages::new(settings)?;
        let options = Options { may_exclude: stages.filter.selects(), ..options };
        let mut capture = heap::without_keeping_free_pages(|| Capture::start(&options))?;
        let (statuses, features) = (capture.statuses().to_vec(), capture.features().to_vec());
        let wants_only_probes = options.signals.iter().next().is_none() && !options.probes.specs.is_empty();
        if !statuses.iter().any(Status::works) && !wants_only_probes {
            return Err(Error::NoSignal(statuses));
        }
        let ((commands, inbox), wakeup) = (mpsc::channel(), EventFd::new()?);
        let remote = Remote {
            commands: CommandSender { commands, wakeup: wakeup.clone() },
            filter: Arc::downgrade(&stages.filter),
            memory: Arc::default(),
            probes: ProbeStatuses::default(),
            runtimes: stages.runtimes.clone(),
        };
        let prober = capture.take_probes().map(|it| Prober::start(it, &options, &stages.files, remote.probes.clone()));
        let (method, calibration, maps) = (capture.method(), capture.calibration(), capture.take_process_maps());
        let source = Source { method, maps, counted_events: capture.counted_events(), prober: prober.transpose()? };
        let (producer, consumer) = queue::bounded(QUEUE_RINGS * capture.ring_bytes(), wakeup.clone());
        let drain = Drain::new(capture, &options, producer, &wakeup)?;
        let (kinds, memory) = (drain.kinds(), MemoryWatch::new(sheds, remote.memory.clone()));
        let drain =
            thread::Builder::new().name("sojourn-drain".into()).spawn(move || drain.run(interval, memory, &inbox))?;
        let pipeline = stages.start(options, source, consumer)?;
        Ok(Self { statuses, features, kinds, method, calibration, remote, drain, pipeline })
    }

    /// One for each signal.
    pub fn statuses(&self) -> &[Status] {
        &self.statuses
    }

    /// Those of wakers, counters, each extra event and the budget.
    pub fn features(&self) -> &[Status] {
        &self.features
    }

    /// The profiles that each window has.
    pub fn kinds(&self) -> &[ProfileKind] {
        &self.kinds
    }

    pub fn method(&self) -> Method {
        self.method
    }

    pub fn remote(&self) -> Remote {
        self.remote.clone()
    }

    pub fn has_crashed(&self) -> bool {
        self.drain.is_finished() || self.pipeline.has_ended()
    }

    /// Returns once the sink has had the last window, and all is detached from the kernel.
    pub fn stop(self) -> Result<(), Error> {
        self.end(Command::Stop).map(drop)
    }

    fn end(self, command: Command) -> Result<Backlog, Error> {
        self.remote.commands.send(command);
        let drained = self.drain.join();
        self.pipeline.join().filter(|_| drained.is_ok()).ok_or(Error::Crashed)
    }
}
