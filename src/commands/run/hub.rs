//! Hands each window to every exporter, and tells the HTTP routes how all of them are doing.

use super::outlets::{Outlets, Routes};
use parking_lot::{Mutex, MutexGuard};
use sojourn_agent::{Agent, Remote};
use sojourn_config::Config;
use sojourn_exporters::metrics::{Families, Metrics, Scraper, Vitals, labelled};
use sojourn_exporters::{DataDir, Progress, store::Store};
use sojourn_model::{
    Loss, Losses, Profile, ProfileKind, Signal, State, Status, TimeRange, Window, labels, probe::ProbeState,
};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};
use tokio::sync::broadcast;

/// Naming a window may wait this long for slow filesystems.
const LATE: Duration = Duration::from_secs(60);
/// A window's late parts end a little before it does.
const SHORTEST_GAP: Duration = Duration::from_millis(1);
/// A rule has this many windows to meet a process before it gets a warning.
const WINDOWS_TO_MATCH: u64 = 2;

/// Never held while the disk is used.
struct HubState {
    config: Arc<Config>,
    config_status: Status,
    agent: Option<Arc<Connected>>,
    /// Each rule's key, with whether it has matched.
    rules: Vec<(String, bool)>,
    metrics: Metrics,
    store: Progress,
    /// Of the last window. It goes on counting when capture starts anew.
    sequence: u64,
    last_window: Instant,
    /// The last window says that a CPU has come online since capture began.
    lacks_cpus: bool,
    stopping: bool,
}

struct Connected {
    remote: Remote,
    /// How many windows had closed before it started.
    earlier: u64,
    signals: Vec<Status>,
    features: Vec<Status>,
    kinds: Vec<ProfileKind>,
}

pub struct Hub {
    state: Mutex<HubState>,
    store: Mutex<Store>,
    pub outlets: Outlets,
    windows: broadcast::Sender<Arc<Window>>,
    data: Arc<DataDir>,
    started: Instant,
}

/// Takes the windows of one run of capture.
pub struct Sink {
    hub: Arc<Hub>,
    pub earlier: u64,
    rules: Vec<(String, String)>,
}

fn log_kills(kills: &Profile) {
    for (stack, peak) in kills.stacks() {
        let [pid, service] = [labels::PROCESS_PID, labels::SERVICE_NAME].map(|it| stack.labels.get(it).unwrap_or("?"));
        let peak = sojourn_analysis::describe_bytes(peak.weight);
        tracing::warn!("process {pid} of the service {service} was OOM-killed while using {peak}");
    }
}

impl Sink {
    pub fn take(&self, mut window: Window) {
        let keys = self.rules.iter().map(|(key, _)| key.clone());
        let now: Vec<_> = keys.zip(window.rules.matched.iter().copied()).collect();
        let before = std::mem::replace(&mut self.hub.state().rules, now.clone());
        for (nth, ((key, matches), (_, text))) in now.iter().zip(&self.rules).enumerate() {
            if window.sequence == WINDOWS_TO_MATCH && !matches {
                tracing::warn!("the rule {key} has matched no process so far: {text}");
            } else if window.sequence > WINDOWS_TO_MATCH && *matches && before.get(nth).is_some_and(|rule| !rule.1) {
                tracing::info!("the rule {key} has now matched a process");
            }
        }
        if window.sequence == 1 {
            self.hub.count_gap_before(&window);
        }
        window.parts().filter_map(|part| part.profile(&ProfileKind::OomKills)).for_each(log_kills);
        window.sequence += self.earlier;
        self.hub.publish(window);
    }
}

impl Hub {
    /// It sends nothing before [`configure`](Self::configure).
    pub fn open(config: Arc<Config>, folder: &Path) -> anyhow::Result<Self> {
        let data = Arc::new(DataDir::open(folder)?);
        let store = Store::open(data.clone(), config.store)?;
        let state = HubState {
            metrics: Metrics::new(config.max_series, config.series_expiry, TimeRange::nanos(SystemTime::now())),
            config,
            config_status: Status::new("config", State::Ok, "the configuration was loaded at startup"),
            agent: None,
            rules: Vec::new(),
            store: store.progress(),
            sequence: 0,
            last_window: Instant::now(),
            lacks_cpus: false,
            stopping: false,
        };
        Ok(Self {
            state: Mutex::new(state),
            store: Mutex::new(store),
            outlets: Outlets::open(&data)?,
            windows: broadcast::Sender::new(16),
            data,
            started: Instant::now(),
        })
    }

    fn state(&self) -> MutexGuard<'_, HubState> {
        self.state.lock()
    }

    fn agent(&self) -> Option<Arc<Connected>> {
        self.state().agent.clone()
    }

    pub fn configure(&self, config: Arc<Config>, routes: Routes) {
        self.outlets.route(routes);
        let mut state = self.state();
        state.metrics.set_limits(config.max_series, config.series_expiry);
        state.config = config;
    }

    pub fn set_config_status(&self, status: Status) {
        self.state().config_status = status;
    }

    /// For capture that starts once all earlier capture has stopped.
    pub fn sink(self: &Arc<Self>, config: &Config) -> Sink {
        let mut state = self.state();
        state.rules.clear();
        state.lacks_cpus = false;
        Sink { hub: self.clone(), earlier: state.sequence, rules: config.rules.names() }
    }

    pub fn connect(&self, agent: &Agent, features: Vec<Status>, earlier: u64) {
        self.state().agent = Some(Arc::new(Connected {
            remote: agent.remote(),
            earlier,
            signals: agent.statuses().to_vec(),
            features,
            kinds: agent.kinds().to_vec(),
        }));
    }

    /// For the first window of a capture. Only the store tells when an earlier agent's last one ended.
    fn count_gap_before(&self, window: &Window) {
        let of_ours = self.state().metrics.last_end();
        let last_end = of_ours.or_else(|| self.store.lock().last_end());
        let gap = TimeRange { start: last_end.unwrap_or(u64::MAX), end: window.span.start }.duration();
        if gap >= SHORTEST_GAP {
            tracing::info!(
                "the history has a gap of {:.1} s, as nothing was captured before this start",
                gap.as_secs_f64()
            );
            self.state().metrics.gap += gap;
        }
    }

    /// The queues come first, so that a window that shows in the store or in a scrape is sure to be sent.
    fn publish(&self, window: Window) {
        let config = self.state().config.clone();
        self.outlets.queue_profiles(window.parts(), &config);
        let mut store = self.store.lock();
        store.retention = config.store;
        window.parts().for_each(|part| store.add(part));
        {
            let mut state = self.state();
            state.metrics.add(&window);
            state.lacks_cpus = window.health.lost(Loss::UnwatchedCpu) > 0;
            (state.store, state.sequence, state.last_window) = (store.progress(), window.sequence, Instant::now());
        }
        let families = || labelled(self.state().metrics.of_workloads(), &config.labels);
        self.outlets.queue_metrics(families, &sojourn_agent::host_name(&config.kubernetes), &config, window.span.end);
        // Usually nobody waits for it.
        let _ = self.windows.send(Arc::new(window));
    }

    /// Whether capture must start anew to see all CPUs. It says so once for each window.
    pub fn take_cpu_hotplug_flag(&self) -> bool {
        std::mem::take(&mut self.state().lacks_cpus)
    }

    pub fn begin_to_stop(&self) {
        self.state().stopping = true;
    }

    fn vitals(&self) -> Vitals {
        let agent = self.agent();
        let (memory, kubernetes) =
            agent.as_ref().map(|it| (it.remote.memory(), it.remote.kubernetes())).unwrap_or_default();
        let signals = agent.iter().flat_map(|agent| Signal::ALL.into_iter().zip(&agent.signals));
        let now = |(signal, status): (Signal, &Status)| {
            memory.filter(|_| status.works()).and_then(|memory| memory.effect_on(signal)).unwrap_or(status.clone())
        };
        let (outlets, state) = (self.outlets.progress(), self.state());
        Vitals {
            signals: signals.map(now).collect(),
            kubernetes,
            memory,
            probes: agent.iter().flat_map(|agent| agent.remote.probes()).collect(),
            exporters: [state.store.clone()].into_iter().chain(outlets).collect(),
            rules: state.rules.clone(),
            config: Some(state.config_status.clone()),
        }
    }

    pub fn own_metrics(&self) -> Families {
        let (vitals, state) = (self.vitals(), self.state());
        labelled(state.metrics.of_agent(&vitals), &state.config.labels)
    }
}

impl sojourn_web::Backend for Hub {
    fn metrics(&self, scraper: Option<Scraper>) -> Families {
        let (vitals, mut state) = (self.vitals(), self.state());
        let families = match scraper {
            Some(scraper) => state.metrics.scrape(&vitals, scraper, TimeRange::nanos(SystemTime::now())),
            None => state.metrics.families(&vitals),
        };
        labelled(families, &state.config.labels)
    }

    fn status(&self) -> String {
        let Vitals { mut signals, exporters, rules, config, kubernetes, memory, probes } = self.vitals();
        let mut features = self.agent().map(|agent| agent.features.clone()).unwrap_or_default();
        let (health, overhead, gap) = {
            let state = self.state();
            (state.metrics.health().clone(), state.metrics.overhead.clone(), state.metrics.gap)
        };
        signals.iter_mut().chain(&mut features).for_each(|status| overhead.update(status));
        let features = features.into_iter().chain(kubernetes).chain(memory.map(|memory| memory.status()));
        let features = features.chain(self.agent().into_iter().flat_map(|agent| agent.remote.runtimes()));
        let running = Signal::ALL.into_iter().zip(&signals).filter(|(_, status)| status.works());
        let observed = running.map(|(signal, _)| (signal.name().into(), overhead.observed(signal).into()));
        let last_window = serde_json::json!({
            "host": overhead.of_host(),
            "busiest_cpu": overhead.of_busiest_cpu(),
            "observed": serde_json::Map::from_iter(observed),
        });
        let rules = rules.iter().map(|(rule, matched)| serde_json::json!({"rule": rule, "matched": matched}));
        let probe = |ProbeState { name, status, notes, .. }| serde_json::json!({"name": name, "state": status.state, "reason": status.reason, "notes": notes});
        let Losses { stacks, execs, lost } = Losses::from(&health);
        let status = serde_json::json!({
            "version": env!("CARGO_PKG_VERSION"),
            "uptime_seconds": self.started.elapsed().as_secs(),
            "gap_seconds": gap.as_secs_f64(),
            "signals": signals,
            "features": features.collect::<Vec<_>>(),
            "probes": probes.into_iter().map(probe).collect::<Vec<_>>(),
            "config": config,
            "rules": rules.collect::<Vec<_>>(),
            "overhead": (overhead.nanos > 0).then_some(last_window),
            "exporters": exporters,
            "stacks": stacks,
            "execs": execs,
            "lost": lost,
        });
        format!("{status:#}\n")
    }

    fn unready(&self) -> Option<&'static str> {
        let state = self.state();
        let is_late = state.last_window.elapsed() > state.config.interval + LATE;
        state
            .stopping
            .then_some("the agent is stopping")
            .or(is_late.then_some("the agent has stopped producing profiles"))
    }

    fn captures(&self, kind: &ProfileKind) -> bool {
        self.agent().is_some_and(|agent| agent.kinds.contains(&sojourn_analysis::parts_of(kind)[0]))
    }

    fn captures_syscalls(&self) -> bool {
        self.agent().is_some_and(|agent| agent.signals[Signal::Syscalls as usize].works())
    }

    fn memory_limit(&self) -> Option<u64> {
        Some(self.agent()?.remote.memory()?.limit_bytes)
    }

    fn store(&self) -> &Path {
        self.data.path()
    }

    fn windows(&self) -> broadcast::Receiver<Arc<Window>> {
        self.windows.subscribe()
    }

    fn cut(&self) -> Option<u64> {
        let agent = self.agent()?;
        Some(agent.earlier + agent.remote.cut()?)
    }
}
