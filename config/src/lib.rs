//! Typed settings. A [`Config`] starts from its defaults, then takes a YAML file, the environment and flags.
//!
//! All three sources go through one table of settings, so a value means the same, and is refused with the same
//! words, wherever it was written.

mod destination;
mod environment;
pub mod events;
mod kubernetes;
mod pod_selector;
pub mod probes;
mod relabel;
mod rule_list;
mod rules;
mod schema;
mod secret;
mod setting;
mod settings;
mod table;
mod values;
mod yaml;

use sojourn_model::{Labels, Signals};
use std::path::{Path, PathBuf};
use std::{net::SocketAddr, time::Duration};

pub use destination::{Destination, Login, Otlp, Tls};
pub use events::{EventSource, MAX_COUNTED_EVENTS, MAX_SAMPLED_EVENTS, PerfEvent, sampled_events};
pub use kubernetes::{Consent, Kubernetes};
pub use rules::{Candidate, Rules, Verdict};
pub use schema::schema;
pub use secret::{Secret, read_file, read_headers};
pub use url::Url;
pub use values::{budget, duration, frequency, is_this_host};

/// The commented example, with every key at its default.
pub const EXAMPLE: &str = include_str!("../sojourn.yaml");

const COUNTERS: &str = "{cycles,instructions},{cache-misses,branch-misses}";

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub signals: Signals,
    /// On-CPU samples a second, on each busy CPU.
    pub frequency: u32,
    /// Extra events to take stacks on.
    pub events: Vec<PerfEvent>,
    /// Events to count for each workload, in their groups.
    pub counters: Vec<Vec<PerfEvent>>,
    /// What to count and time for each workload.
    pub probes: Vec<probes::Spec>,
    /// The share of the host, and of each CPU, that the agent may take.
    pub budget: Option<f64>,
    /// The length of a window.
    pub interval: Duration,
    /// `None` leaves the choice to [`Config::data_dir`].
    pub data_dir: Option<PathBuf>,
    pub listen: SocketAddr,
    pub pids: Vec<u32>,
    pub cgroup: Option<PathBuf>,
    pub rules: Rules,
    /// Set on all that is sent or scraped.
    pub labels: Labels,
    pub kubernetes: Kubernetes,
    /// Where Docker and podman keep their state.
    pub container_dirs: Vec<String>,
    pub user_memory: UserMemory,
    pub wait_stacks_per_second: u32,
    pub wakers: bool,
    /// Whether the slowest waits and calls name their file or peer.
    pub subjects: bool,
    pub java_allocations: bool,
    /// Whether `run` gives up `CAP_SYS_ADMIN` once capture has started.
    pub drop_sys_admin: bool,
    pub idle: IdleRules,
    pub symbols: Symbols,
    pub store: Retention,
    pub max_series: usize,
    /// How long a series outlasts its workload.
    pub series_expiry: Duration,
    pub http: Http,
    pub delivery: Delivery,
    pub otlp: Otlp,
    pub pyroscope: Destination,
}

/// Whether BPF programs may read a process's memory, which can deadlock some kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UserMemory {
    /// Only on kernels that are known to be safe.
    Auto,
    Always,
    Never,
}

/// What makes a wait idle, besides what the agent knows by itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IdleRules {
    pub after: Duration,
    /// Parts of function names under which a wait is idle, and under which it never is.
    pub functions: Vec<String>,
    pub never_functions: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Symbols {
    pub debuginfod_urls: Vec<Url>,
    /// `None` leaves the choice to [`Config::cache_dir`].
    pub cache_dir: Option<PathBuf>,
    pub cache_bytes: u64,
    pub runtimes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retention {
    pub max_bytes: u64,
    pub max_age: Duration,
}

/// Who may use the routes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Http {
    /// Its members may read profiles over loopback.
    pub group: String,
    pub token_file: Option<PathBuf>,
    pub token_on_loopback: bool,
    pub token_for_metrics: bool,
    /// Both or neither.
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
}

impl Default for Http {
    fn default() -> Self {
        let (token_file, token_on_loopback, token_for_metrics, cert_file, key_file) = Default::default();
        // Not `sojourn`, which systemd needs for the unit's own user.
        Self { group: "sojourn-readers".into(), token_file, token_on_loopback, token_for_metrics, cert_file, key_file }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Delivery {
    /// Of each destination's queue.
    pub max_bytes: u64,
    /// How many windows of a backlog are sent in the time of one.
    pub catch_up: u32,
    pub stagger: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            signals: Signals::ALL,
            frequency: 19,
            events: Vec::new(),
            counters: events::groups(COUNTERS).expect("the default is valid"),
            probes: Vec::new(),
            budget: Some(0.01),
            interval: Duration::from_secs(10),
            data_dir: None,
            listen: SocketAddr::from(([127, 0, 0, 1], 9464)),
            pids: Vec::new(),
            cgroup: None,
            rules: Rules::default(),
            labels: Labels::default(),
            kubernetes: Kubernetes::default(),
            container_dirs: vec!["/var/lib/docker".into(), "/var/lib/containers/storage".into()],
            user_memory: UserMemory::Auto,
            wait_stacks_per_second: 100,
            wakers: true,
            subjects: false,
            java_allocations: false,
            drop_sys_admin: false,
            idle: IdleRules { after: Duration::from_secs(60), functions: Vec::new(), never_functions: Vec::new() },
            symbols: Symbols { debuginfod_urls: Vec::new(), cache_dir: None, cache_bytes: 1 << 30, runtimes: true },
            store: Retention { max_bytes: 256 << 20, max_age: Duration::from_secs(24 * 3600) },
            max_series: 30_000,
            series_expiry: Duration::from_secs(120),
            http: Http::default(),
            delivery: Delivery { max_bytes: 128 << 20, catch_up: 2, stagger: true },
            otlp: Otlp::default(),
            pyroscope: Destination::unset(),
        }
    }
}

/// A setting that can't be used.
#[derive(Debug, thiserror::Error)]
#[error("{place}: {problem}")]
pub struct Error {
    /// Where it was written: a file and line, a variable, or a flag.
    place: String,
    problem: String,
}

impl Error {
    fn new(place: impl ToString, problem: impl ToString) -> Self {
        Self { place: place.to_string(), problem: problem.to_string() }
    }
}

/// A setting given on the command line.
#[derive(Clone)]
pub struct Flag {
    /// As the user typed it, such as `--listen`.
    pub name: &'static str,
    pub key: &'static str,
    pub value: String,
}

impl Config {
    /// Reads the settings, each source overriding the one before it.
    pub fn load(
        file: Option<&Path>,
        variable: impl Fn(&str) -> Option<String>,
        flags: impl IntoIterator<Item = Flag>,
    ) -> Result<Self, Error> {
        let mut config = Self::default();
        if let Some(path) = file {
            let content = read_file(path).map_err(|problem| Error::new("the config", problem))?;
            config.apply_yaml(&path.display().to_string(), &content)?;
        }
        let standard_fault = environment::apply(&mut config, variable)?;
        for flag in flags {
            table::set(&mut config, flag.key, &flag.value).map_err(|problem| Error::new(flag.name, problem))?;
        }
        standard_fault.filter(|_| config.otlp.is_sent()).map_or_else(|| config.check(), Err)?;
        Ok(config)
    }

    fn apply_yaml(&mut self, file: &str, bytes: &[u8]) -> Result<(), Error> {
        let result = yaml::read(bytes).and_then(|root| table::set_node(self, "", &root));
        result.map_err(|(line, problem)| Error::new(format!("{file}, line {line}"), problem))
    }

    /// Refuses keys that contradict each other.
    fn check(&self) -> Result<(), Error> {
        let (http, pods) = (&self.http, &self.kubernetes);
        let added = self.labels.iter().count() + pods.pod_labels.len() + pods.pod_annotations.len();
        let too_many = format!("there may be at most {} in all", kubernetes::MAX_ADDED_LABELS);
        let faults = [
            (
                !self.pids.is_empty() && self.cgroup.is_some(),
                "target.pids and target.cgroup",
                "set one or the other, not both",
            ),
            (
                http.cert_file.is_some() != http.key_file.is_some(),
                "http.tls.cert_file and http.tls.key_file",
                "set both or neither",
            ),
            (
                http.token_on_loopback && http.token_file.is_none(),
                "http.token_on_loopback",
                "this key needs http.token_file",
            ),
            (
                http.token_for_metrics && http.token_file.is_none(),
                "http.token_for_metrics",
                "this key needs http.token_file",
            ),
            (
                pods.node_name.is_some() && added > kubernetes::MAX_ADDED_LABELS,
                "labels, kubernetes.pod_labels and kubernetes.pod_annotations",
                &too_many,
            ),
        ];
        faults.into_iter().find(|fault| fault.0).map_or(Ok(()), |(_, key, problem)| Err(Error::new(key, problem)))?;
        // Series that differed only in that label would become equal.
        if let Some(nth) =
            self.rules.relabel.iter().position(|step| step.target().is_some_and(|name| self.labels.get(name).is_some()))
        {
            return Err(Error::new(
                format!("relabel[{nth}].target_label"),
                "the key `labels` sets the same label, and would overwrite it",
            ));
        }
        self.otlp.check()?;
        self.pyroscope.check("pyroscope")
    }

    /// Whether it can run on this machine: above all, whether each file that a key names can be read.
    pub fn check_files(&self) -> Result<(), Error> {
        // Not a fault of the file, since a pod gets its node's name from a variable.
        if self.kubernetes.node_name.is_none() && self.kubernetes != Kubernetes::default() {
            return Err(Error::new(
                "kubernetes.node_name",
                "this key is required when other keys under kubernetes are set",
            ));
        }
        let is_used = |key: &str| self.otlp.is_sent() || !key.starts_with("otlp.");
        for setting in table::SETTINGS.iter().filter(|it| it.shape == setting::Shape::File && is_used(&it.key)) {
            let path = (setting.show)(self);
            if !path.is_empty() {
                read_file(Path::new(&path)).map_err(|problem| Error::new(&setting.key, problem))?;
            }
        }
        Ok(())
    }

    /// The folder for the agent's data: the configured one, else the system's for root, else the user's own.
    pub fn data_dir(&self, is_root: bool, variable: impl Fn(&str) -> Option<String>) -> PathBuf {
        let users = || users_folder(variable, "XDG_STATE_HOME", "/.local/state").filter(|_| !is_root);
        self.data_dir.clone().or_else(users).unwrap_or_else(|| "/var/lib/sojourn".into())
    }

    /// The folder for downloaded debug files, chosen in the same way.
    pub fn cache_dir(&self, is_root: bool, variable: impl Fn(&str) -> Option<String>) -> PathBuf {
        let users = || users_folder(variable, "XDG_CACHE_HOME", "/.cache").filter(|_| !is_root);
        self.symbols.cache_dir.clone().or_else(users).unwrap_or_else(|| "/var/cache/sojourn".into())
    }

    /// The settings as a YAML file, with secrets hidden.
    pub fn to_yaml(&self) -> String {
        table::show(self, "")
    }
}

fn users_folder(variable: impl Fn(&str) -> Option<String>, name: &str, in_home: &str) -> Option<PathBuf> {
    Some(Path::new(&variable(name).or_else(|| Some(variable("HOME")? + in_home))?).join("sojourn"))
}

/// Reads `bytes` as a config file.
#[cfg(fuzzing)]
pub fn fuzz(bytes: &[u8]) {
    drop(Config::default().apply_yaml("", bytes));
}

#[cfg(test)]
mod tests;
