//! Starts the threads behind the queue of events: the aggregator's, and the symbolizer's, which also runs the sink.

use crate::aggregate::{Aggregator, Output, Setup};
use crate::assemble::Assembler;
use crate::drain::queue::Consumer;
use crate::filter::ProcessFilter;
use crate::pending::{Backlog, PendingMetadata};
use crate::probes::Prober;
use crate::symbolize::{CodeCollector, Symbolizer};
use crate::unwind::RuntimeStatuses;
use sojourn_binary::Files;
use sojourn_capture::{Method, Options, ProcessMaps};
use sojourn_config::{IdleRules, Kubernetes, Rules};
use sojourn_debuginfod::{Debuginfod, Options as DebuginfodOptions};
use sojourn_metadata::{Directory, Options as MetadataOptions};
use sojourn_model::{Signal, Window, text};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::{io, path::PathBuf, time::Duration};

/// How many closed windows may wait for the symbolizer.
const QUEUED_WINDOWS: usize = 3;

/// Where names may come from, besides the profiled processes' own files.
#[derive(Clone, Debug, Default)]
pub struct SymbolOptions {
    /// Compressed sections are unpacked into nameless files, in the first of these folders that has room.
    pub scratch: Vec<PathBuf>,
    pub debuginfod: DebuginfodOptions,
    /// Gets the machine code of each function that is named.
    pub code: Option<CodeCollector>,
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

pub type Sink = Box<dyn FnMut(Window) + Send>;

/// What the stages need to know of where their events come from.
#[derive(Default)]
pub struct Source {
    pub method: Method,
    pub maps: ProcessMaps,
    pub counted_events: Vec<Arc<str>>,
    pub prober: Option<Prober>,
}

/// The stages before they have a source.
pub struct Stages {
    pub filter: Arc<ProcessFilter>,
    pub files: Files,
    pub runtimes: RuntimeStatuses,
    debuginfod: Option<Debuginfod>,
    symbols: SymbolOptions,
    idle: IdleRules,
    data_dir: Option<PathBuf>,
    interval: Duration,
}

pub struct Pipeline {
    aggregator: JoinHandle<()>,
    /// Gives the data whose metadata is still pending.
    symbolizer: JoinHandle<Backlog>,
    /// The symbolizer waits for this.
    sink: mpsc::Sender<(Sink, Backlog)>,
}

impl Stages {
    pub fn new(settings: Settings) -> io::Result<Self> {
        let Settings { symbols, idle, rules, metadata, interval, .. } = settings;
        let (host, data_dir) = (host_name(&metadata.kubernetes), metadata.data_dir.clone());
        let directory = Directory::start(MetadataOptions { needs_all: rules.need_metadata(), ..metadata })?;
        let (filter, files) = (Arc::new(ProcessFilter { rules, directory, host }), Files::new(symbols.scratch.clone()));
        let debuginfod = Debuginfod::start(&symbols.debuginfod, &files)?;
        Ok(Self { filter, files, runtimes: RuntimeStatuses::default(), debuginfod, symbols, idle, data_dir, interval })
    }

    /// Returns once the processes that are there already have been read.
    pub fn start(self, options: Options, source: Source, queue: Consumer) -> io::Result<Pipeline> {
        let Self { filter, files, runtimes, debuginfod, symbols, idle, data_dir, interval } = self;
        let (Source { method, maps, counted_events, prober }, samples_cpu) =
            (source, options.signals.contains(Signal::Cpu));
        let mut pending = PendingMetadata::new(filter.clone(), data_dir);
        let mut symbolizer = Symbolizer::new(files.clone(), debuginfod.clone(), symbols.code, interval);
        let (names_runtime_frames, idle_after) = (symbols.runtimes, idle.after);
        let setup = Setup {
            options,
            method,
            maps,
            counted_events,
            idle_after,
            filter,
            files,
            prober,
            runtimes,
            names_runtime_frames,
            debuginfod,
        };

        let ((output, windows), (ready, is_ready)) = (mpsc::sync_channel(QUEUED_WINDOWS), mpsc::channel::<()>());
        let aggregator = thread::Builder::new().name("sojourn-sum".into()).spawn(move || {
            let aggregator = Aggregator::new(setup);
            drop(ready);
            aggregator.run(&queue, &output);
        })?;
        let (sink, sink_arrival) = mpsc::channel::<(Sink, _)>();
        let symbolizer = thread::Builder::new().name("sojourn-symbols".into()).spawn(move || {
            let Ok((mut sink, backlog)) = sink_arrival.recv() else { return Backlog::default() };
            let mut assembler = Assembler::new(idle);
            pending.backlog = backlog;
            if samples_cpu {
                symbolizer.read_kernel_symbols();
            }
            for work in windows {
                match work {
                    Output::Orphans { frames, token: _until_done } => symbolizer.prepare(frames.iter()),
                    Output::Window(mut raw) => {
                        let (undecided, is_last) = (std::mem::take(&mut raw.undecided), raw.is_last);
                        let locations = symbolizer.symbolize(&mut raw);
                        let mut window = assembler.assemble(*raw, &locations);
                        pending.pass(&mut window, undecided, is_last);
                        sink(window);
                        crate::heap::return_free_heap();
                    }
                }
            }
            pending.backlog
        })?;
        let _ends_when_dropped = is_ready.recv();
        Ok(Pipeline { aggregator, symbolizer, sink })
    }
}

impl Pipeline {
    /// `backlog` is that of the pipeline before it. `None` if it has crashed.
    pub fn deliver_to(&self, sink: Sink, backlog: Backlog) -> Option<()> {
        self.sink.send((sink, backlog)).ok()
    }

    pub fn has_ended(&self) -> bool {
        self.aggregator.is_finished() || self.symbolizer.is_finished()
    }

    /// Once its queue is closed, waits until the sink has had every window. `None` if it has crashed.
    pub fn join(self) -> Option<Backlog> {
        drop(self.sink);
        let aggregated = self.aggregator.join();
        self.symbolizer.join().ok().filter(|_| aggregated.is_ok())
    }
}
