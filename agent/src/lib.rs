//! The pipeline from the kernel to [`Window`]s. Every command that captures is this with another target and sink.
//!
//! An [`Agent`] runs two threads. One drains the kernel, unwinds and adds up; the other names each closed window and
//! hands it to the sink, so that neither a large symbol table nor a slow disk makes the rings overflow. Capture has a
//! third for its budget, and a fourth keeps the probes attached if there are any.

mod assembly;
mod code;
mod holding;
mod idle;
mod judge;
mod kernel_stack;
mod limit;
mod links;
mod memory;
mod naming;
mod open_waits;
mod pipeline;
pub mod probes;
mod raw;
mod recorder;
#[doc(hidden)]
pub mod replay;
mod rounds;
mod runtimes;
mod selection;
mod sums;
mod wakers;
mod walker;
mod weights;

pub use code::{CodeKeeper, code_of_file};
pub use sojourn_capture::{
    Cgroup, Host, Method, Options, Target, TargetError, host, online_cpus, try_hardware_counters,
};
pub use sojourn_debuginfod::Options as DebuginfodOptions;
pub use sojourn_metadata::Options as MetadataOptions;
pub use sojourn_process::is_alive;

use holding::{Backlog, Holding};
use judge::Judge;
use pipeline::{Command, Guard, Pipeline};
use rustix::event::{EventfdFlags, eventfd};
use sojourn_binary::Files;
use sojourn_capture::{Calibration, Capture};
use sojourn_config::{IdleRules, Kubernetes, Rules};
use sojourn_debuginfod::Debuginfod;
use sojourn_metadata::Directory;
use sojourn_model::{Memory, ProfileKind, Status, Window, probe::ProbeState, text};
use std::sync::{Arc, Mutex, PoisonError, Weak, mpsc};
use std::thread::{self, JoinHandle};
use std::{io, os::fd::OwnedFd, path::PathBuf, time::Duration};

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

/// Where names may come from, besides the profiled processes' own files.
#[derive(Clone, Debug, Default)]
pub struct SymbolOptions {
    /// Compressed sections are unpacked into nameless files, in the first of these folders that has room.
    pub scratch: Vec<PathBuf>,
    pub debuginfod: DebuginfodOptions,
    /// Gets the machine code of each function that is named.
    pub code: Option<CodeKeeper>,
    /// Whether runtimes name their frames.
    pub runtimes: bool,
}

/// What the agent does with what it captures.
pub struct Settings {
    pub symbols: SymbolOptions,
    pub idle: IdleRules,
    pub rules: Rules,
    pub metadata: MetadataOptions,
    /// The length of a window.
    pub interval: Duration,
    /// Whether it sheds caches and signals near its cgroup's memory limit.
    pub sheds: bool,
}

/// The value of the `host_name` label. A pod's own host name would be the pod's.
pub fn host_name(kubernetes: &Kubernetes) -> Arc<str> {
    let own = || text::clean(rustix::system::uname().nodename().to_bytes(), text::MAX_LABEL);
    kubernetes.node_name.as_deref().map_or_else(own, Into::into)
}

/// Closes windows early, and tells how the agent is doing, from any thread.
#[derive(Clone)]
pub struct Remote {
    commands: mpsc::Sender<Command>,
    bell: Arc<OwnedFd>,
    judge: Weak<Judge>,
    memory: Arc<Mutex<Option<Memory>>>,
    probes: probes::Board,
    runtimes: runtimes::Board,
}

impl Remote {
    /// `None` without a limit.
    pub fn memory(&self) -> Option<Memory> {
        *self.memory.lock().unwrap_or_else(PoisonError::into_inner)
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
        self.judge.upgrade()?.directory.status()
    }

    fn send(&self, command: Command) {
        if self.commands.send(command).is_ok() {
            // This fails only if the bell was rung 2^64 times and never heard.
            let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
        }
    }

    /// Closes the current window, and gives its sequence number. `None` once the agent has stopped.
    pub fn cut(&self) -> Option<u64> {
        let (reply, answer) = mpsc::channel();
        self.send(Command::Cut(reply));
        answer.recv().ok()
    }
}

type Sink = Box<dyn FnMut(Window) + Send>;

pub struct Agent {
    statuses: Vec<Status>,
    features: Vec<Status>,
    kinds: Vec<ProfileKind>,
    method: Method,
    calibration: Calibration,
    remote: Remote,
    capturing: JoinHandle<()>,
    naming: JoinHandle<Backlog>,
    /// The naming thread waits for this.
    begin: mpsc::Sender<(Sink, Backlog)>,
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
        let backlog = old.end(Command::HandOver(self.0.remote()))?;
        self.0.begin.send((Box::new(sink()), backlog)).map_err(|_| Error::Crashed)?;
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
        agent.begin.send((Box::new(sink), Backlog::default())).map_err(|_| Error::Crashed)?;
        Ok(agent)
    }

    /// Starts one that is to replace this one, which runs on meanwhile.
    pub fn start_successor(&self, options: Options, settings: Settings) -> Result<Standby, Error> {
        Self::launch(Options { replaces: Some(self.calibration), ..options }, settings).map(Standby)
    }

    fn launch(options: Options, settings: Settings) -> Result<Self, Error> {
        memory::forbid_core_dumps()?;
        memory::keep_heap_small();
        let Settings { symbols, idle, rules, metadata, interval, sheds } = settings;
        let (host, data_dir) = (host_name(&metadata.kubernetes), metadata.data_dir.clone());
        let directory = Directory::start(MetadataOptions { needs_all: rules.need_metadata(), ..metadata })?;
        let judge = Arc::new(Judge { rules, directory, host });
        let options = Options { may_exclude: judge.selects(), ..options };
        let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(io::Error::from)?);
        let (commands, inbox) = mpsc::channel();
        let files = Files::new(symbols.scratch);
        let debuginfod = Debuginfod::start(&symbols.debuginfod, &files)?;
        let (supplier, idle_after) = (debuginfod.clone(), idle.after);
        let (closed, to_name) = mpsc::sync_channel(3);
        let (report, started) = mpsc::channel();
        let (memory, board, seen): (_, probes::Board, runtimes::Board) = Default::default();
        let remote = Remote {
            commands,
            bell: bell.clone(),
            judge: Arc::downgrade(&judge),
            memory,
            probes: board.clone(),
            runtimes: seen.clone(),
        };
        let seen = symbols.runtimes.then_some(seen);
        let guard = Guard(sheds.then(limit::Limit::find).flatten(), remote.memory.clone());
        let mut holding = Holding::new(judge.clone(), data_dir);

        let capturing = thread::Builder::new().name("sojourn-capture".into()).spawn(move || {
            let pipeline = Capture::start(&options).map_err(Error::from).and_then(|mut capture| {
                let outcome =
                    (capture.statuses().to_vec(), capture.features().to_vec(), capture.method(), capture.calibration());
                let wants_only_probes = options.signals.iter().next().is_none() && !options.probes.specs.is_empty();
                if !outcome.0.iter().any(Status::works) && !wants_only_probes {
                    return Err(Error::NoSignal(outcome.0));
                }
                let prober = capture.take_probes().map(|it| probes::Prober::start(it, &options, &files, board));
                let sources = (capture, prober.transpose()?);
                Ok((Pipeline::new(sources, &options, (idle_after, judge, seen), &bell, files, debuginfod)?, outcome))
            });
            // Loading BPF takes tens of megabytes that are never needed again.
            memory::return_free_heap();
            match pipeline {
                Ok((pipeline, outcome)) => {
                    if report.send(Ok((outcome, pipeline.kinds()))).is_ok() {
                        pipeline.run(interval, guard, &inbox, &closed);
                    }
                }
                Err(error) => drop(report.send(Err(error))),
            }
        })?;
        let ((statuses, features, method, calibration), kinds) = started.recv().map_err(|_| Error::Crashed)??;
        let samples_cpu = kinds.contains(&ProfileKind::Cpu);
        let (begin, begun) = mpsc::channel::<(Sink, _)>();
        let naming = thread::Builder::new().name("sojourn-naming".into()).spawn(move || {
            let Ok((sink, backlog)) = begun.recv() else { return Backlog::default() };
            holding.backlog = backlog;
            naming::run(&to_name, (supplier, symbols.code), holding, idle, (interval, samples_cpu), sink)
        })?;
        Ok(Self { statuses, features, kinds, method, calibration, remote, capturing, naming, begin })
    }

    /// One for each signal.
    pub fn statuses(&self) -> &[Status] {
        &self.statuses
    }

    /// Those of wakers, counters, each further event and the budget.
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
        self.capturing.is_finished() || self.naming.is_finished()
    }

    /// Returns once the sink has had the last window, and all is detached from the kernel.
    pub fn stop(self) -> Result<(), Error> {
        self.end(Command::Stop).map(drop)
    }

    fn end(self, command: Command) -> Result<Backlog, Error> {
        self.remote.send(command);
        let captured = self.capturing.join();
        self.naming.join().ok().filter(|_| captured.is_ok()).ok_or(Error::Crashed)
    }
}
