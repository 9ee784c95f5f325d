//! Which pod and container a process is in, what they are called, and whether they may be profiled.
//!
//! Asking the [`Directory`] never blocks. The API server is watched, and runtimes' files are read, on other threads.

mod image;
mod list;
mod pod;
mod pods;
mod runtimes;
mod saved;
mod watch;
mod wire;

use parking_lot::{Mutex, MutexGuard};
use pods::Pods;
use runtimes::Runtimes;
use sojourn_config::Kubernetes;
use sojourn_model::{Labels, Status, labels};
use sojourn_process::Placement;
use std::time::{Duration, Instant};
use std::{io, path::PathBuf, sync::Arc};

/// How long an answer is waited for, where data may go on without it. A pod's sandbox is in no status, and never has one.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(15);
/// What wasn't asked for in so many windows is forgotten.
const WINDOWS_KEPT: u64 = 3;

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub kubernetes: Kubernetes,
    /// Where Docker and podman keep their state.
    pub container_dirs: Vec<String>,
    /// Where to remember the pods for the next start.
    pub data_dir: Option<PathBuf>,
    /// Whether the caller selects by the labels that it gets, so that it mustn't get only some of them.
    pub needs_all: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Lookup {
    /// Its service's name and version are among them, and yield to the process's own.
    Labels(Labels),
    Unwanted,
    /// Ask again later, and show nothing of the process until then.
    Pending,
}

/// What a process's labels are wanted for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Data {
    /// That of the open window, so the process ran just now.
    Fresh,
    Held,
}

pub struct Directory {
    pods: Option<(Arc<Mutex<Pods>>, watch::Watch)>,
    runtimes: Runtimes,
    options: Options,
    timeout: Mutex<Duration>,
}

impl Directory {
    pub fn start(options: Options) -> io::Result<Self> {
        let watched = |node: &String| {
            let file = options.data_dir.as_ref().map(|folder| folder.join(saved::FILE));
            let pods = Arc::new(Mutex::new(Pods::new(options.kubernetes.clone(), options.needs_all)));
            file.iter().for_each(|file| saved::restore(file, &mut pods.lock()));
            watch::Watch::start(node, options.kubernetes.kubeconfig.clone(), file, pods.clone()).map(|it| (pods, it))
        };
        let pods = options.kubernetes.node_name.as_ref().map(watched).transpose()?;
        Ok(Self { pods, runtimes: Runtimes::new(&options.container_dirs), options, timeout: LOOKUP_TIMEOUT.into() })
    }

    fn pods(&self) -> Option<MutexGuard<'_, Pods>> {
        self.pods.as_ref().map(|(pods, _)| pods.lock())
    }

    /// Whether any answer can be [`Lookup::Unwanted`].
    pub fn selects(&self) -> bool {
        self.pods.is_some()
    }

    pub fn ask(&self, place: &Placement, data: Data) -> Lookup {
        let (kubernetes, timeout) = (&self.options.kubernetes, *self.timeout.lock());
        let of_pod = self.pods().and_then(|mut pods| pods.ask(place, data, Instant::now(), timeout));
        let answer = of_pod.unwrap_or_else(|| match &place.container_id {
            _ if !kubernetes.host_processes => Lookup::Unwanted,
            Some(id) => self.runtimes.ask(id, place.user, (!self.options.needs_all).then_some(timeout)),
            None => Lookup::Labels(Labels::default()),
        });
        match (answer, &kubernetes.node_name) {
            (Lookup::Labels(found), Some(node)) => Lookup::Labels(found.with(labels::NODE, &**node)),
            (answer, _) => answer,
        }
    }

    /// From now on, only what a selection or an opt-out forbids to guess is pending.
    pub fn stop_waiting(&self) {
        *self.timeout.lock() = Duration::ZERO;
    }

    /// Forgets what is no longer asked for. Gives whether any earlier answer may have become wrong meanwhile.
    pub fn end_window(&self) -> bool {
        self.runtimes.end_window();
        self.pods().is_some_and(|mut pods| pods.end_window(Instant::now()))
    }

    /// That of the watch, if there is one.
    pub fn status(&self) -> Option<Status> {
        self.pods().map(|pods| pods.status())
    }
}
