//! The agent's own health.

use super::Kind::{Counter, Gauge};
use super::{Families, Metric, Metrics, Reading, Series};
use crate::Progress;
use rustix::time::{ClockId, clock_gettime};
use sojourn_model::labels::{PROBE_NAME, RESERVED};
use sojourn_model::{Labels, Loss, Memory, Signal, State, Status, probe::ProbeState};

static SIGNAL_UP: Metric = Metric::new(Gauge, "sojourn_agent_signal_up", "Whether a signal that was asked for runs");
static SAMPLES: Metric = Metric::new(
    Counter,
    "sojourn_agent_samples_total",
    "Stacks taken, by how their walk ended. All but root and recovered are cut",
);
static LOST: Metric = Metric::new(Counter, "sojourn_agent_lost_total", "What the agent could not keep, by cause");
static WINDOWS: Metric = Metric::new(Counter, "sojourn_agent_windows_total", "Windows closed");
static COUNTED_UNTIL: Metric =
    Metric::new(Gauge, "sojourn_agent_last_window_timestamp_seconds", "The time up to which the metrics have counted");
static GAP: Metric = Metric::new(
    Counter,
    "sojourn_agent_gap_seconds_total",
    "Time in which nothing was captured, as between the agent before this one and its start",
);
static SERIES: Metric = Metric::new(Gauge, "sojourn_agent_series", "Series of workloads, counting each classic bucket");
static OVERFLOWED: Metric =
    Metric::new(Counter, "sojourn_agent_series_overflows_total", "Readings that went to the overflow series");
static EXPORTS: Metric =
    Metric::new(Counter, "sojourn_agent_exports_total", "Attempts to store or send data, by result");
static QUEUED: Metric = Metric::new(Gauge, "sojourn_agent_export_queue_bytes", "Data that waits to be sent");
static CPU: Metric = Metric::new(
    Counter,
    "sojourn_agent_cpu_seconds_total",
    "CPU time of the agent's threads, without its BPF programs",
);
static KERNEL_CPU: Metric =
    Metric::new(Counter, "sojourn_agent_kernel_cpu_seconds_total", "CPU time of the agent's BPF programs, by signal");
static OVERHEAD: Metric = Metric::new(
    Gauge,
    "sojourn_agent_overhead_ratio",
    "The share of the host and of the busiest CPU that the last window took",
);
static BUDGET: Metric = Metric::new(Gauge, "sojourn_agent_budget_ratio", "The share that the agent may take");
static OBSERVED: Metric = Metric::new(
    Gauge,
    "sojourn_agent_observed_ratio",
    "The share of the last window that a signal saw. Below 1, its results are scaled",
);
static MEMORY: Metric =
    Metric::new(Gauge, "sojourn_agent_resident_memory_bytes", "The agent's resident memory, without unmapped BPF maps");

static DISCARDED: Metric = Metric::new(
    Counter,
    "sojourn_agent_excluded_samples_total",
    "Stacks of excluded processes that were taken before the kernel knew of them, and discarded",
);
static MATCHED: Metric = Metric::new(Gauge, "sojourn_agent_rule_matched", "Whether a rule has matched any process");
static CONFIG: Metric =
    Metric::new(Gauge, "sojourn_agent_config_ok", "Whether the config was taken up when it last changed");

static LIMIT: Metric = Metric::new(Gauge, "sojourn_agent_memory_limit_bytes", "The limit of the agent's cgroup");
static SHED: Metric = Metric::new(
    Gauge,
    "sojourn_agent_shed_level",
    "What is shed near that limit: 1 is the caches, 2 also the system calls, and 3 also the stacks of waits",
);
static KUBERNETES: Metric = Metric::new(Gauge, "sojourn_agent_kubernetes_up", "Whether the node's pods are watched");

static PROBE_UP: Metric = Metric::new(Gauge, "sojourn_agent_probe_up", "Whether a probe is attached");
static PROBE_LOST: Metric =
    Metric::new(Counter, "sojourn_agent_probe_lost_total", "What a probe could not keep, by cause");
static PROBE_PAUSED: Metric = Metric::new(
    Counter,
    "sojourn_agent_probe_paused_seconds_total",
    "Time for which a probe was detached to keep the budget, and counted nothing",
);

#[rustfmt::skip]
pub static AGENT_METRICS: [&Metric; 25] = [
    &SIGNAL_UP, &SAMPLES, &LOST, &WINDOWS, &SERIES, &OVERFLOWED, &EXPORTS, &QUEUED, &CPU, &KERNEL_CPU, &OVERHEAD,
    &BUDGET, &OBSERVED, &MEMORY, &DISCARDED, &MATCHED, &CONFIG, &LIMIT, &SHED, &KUBERNETES, &PROBE_UP, &PROBE_LOST,
    &PROBE_PAUSED, &GAP, &COUNTED_UNTIL,
];

/// How the agent's parts are doing at this moment.
#[derive(Clone, Debug, Default)]
pub struct Vitals {
    pub signals: Vec<Status>,
    pub exporters: Vec<Progress>,
    /// Each rule's key, with whether it has matched.
    pub rules: Vec<(String, bool)>,
    pub config: Option<Status>,
    pub kubernetes: Option<Status>,
    pub memory: Option<Memory>,
    pub probes: Vec<ProbeState>,
}

fn resident_bytes() -> Option<f64> {
    let pages: f64 = std::fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size() as f64)
}

pub fn list(metrics: &Metrics, vitals: &Vitals, families: &mut Families) {
    let mut add = |metric: &'static Metric, labels: &[(&str, &str)], value: f64| {
        debug_assert!(AGENT_METRICS.contains(&metric) && labels.iter().all(|(name, _)| RESERVED.contains(name)));
        let labels = Labels::from_iter(labels.iter().copied());
        families.entry(metric).or_default().push(Series {
            labels,
            since: metrics.since,
            reading: Reading::Number(value),
        });
    };
    for signal in vitals.signals.iter().filter(|signal| signal.state != State::Off) {
        add(&SIGNAL_UP, &[("signal", signal.name)], signal.works().into());
    }
    let (overhead, has_window) = (&metrics.overhead, metrics.windows > 0);
    for (signal, _) in Signal::ALL.into_iter().zip(&vitals.signals).filter(|(_, status)| status.works() && has_window) {
        add(&OBSERVED, &[("signal", signal.name())], overhead.observed(signal));
        if let Some(nanos) = metrics.total_overhead.kernel_nanos {
            add(&KERNEL_CPU, &[("signal", signal.name())], nanos[signal as usize] as f64 / 1e9);
        }
    }
    for (scope, share) in [("host", has_window.then(|| overhead.of_host())), ("busiest_cpu", overhead.of_busiest_cpu())]
    {
        share.into_iter().for_each(|share| add(&OVERHEAD, &[("scope", scope)], share));
    }
    overhead.budget.into_iter().for_each(|share| add(&BUDGET, &[], share));
    for (signal, end, count) in metrics.health.stacks() {
        add(&SAMPLES, &[("signal", signal.name()), ("end", end.name())], count as f64);
    }
    for loss in Loss::ALL {
        add(&LOST, &[("cause", loss.name())], metrics.health.lost(loss) as f64);
    }
    add(&WINDOWS, &[], metrics.windows as f64);
    add(&COUNTED_UNTIL, &[], metrics.counted_until as f64 / 1e9);
    add(&GAP, &[], metrics.gap.as_secs_f64());
    add(&SERIES, &[], metrics.workloads.series() as f64);
    add(&OVERFLOWED, &[], metrics.workloads.overflowed as f64);
    for progress in vitals.exporters.iter().filter(|progress| progress.status.state != State::Off) {
        let exporter = ("exporter", progress.status.name);
        for (result, count) in progress.results() {
            add(&EXPORTS, &[exporter, ("result", result)], count as f64);
        }
        add(&QUEUED, &[exporter], progress.queued_bytes as f64);
    }
    for (rule, matched) in &vitals.rules {
        add(&MATCHED, &[("rule", rule)], (*matched).into());
    }
    if !vitals.rules.is_empty() {
        add(&DISCARDED, &[], metrics.discarded_stacks as f64);
    }
    vitals.config.iter().for_each(|config| add(&CONFIG, &[], config.works().into()));
    vitals.kubernetes.iter().for_each(|watch| add(&KUBERNETES, &[], (watch.state == State::Ok).into()));
    if let Some(Memory { limit_bytes, shed, .. }) = vitals.memory {
        add(&LIMIT, &[], limit_bytes as f64);
        add(&SHED, &[], (shed as u8).into());
    }
    for probe in &vitals.probes {
        let name = (PROBE_NAME, &*probe.name);
        add(&PROBE_UP, &[name], probe.is_attached.into());
        add(&PROBE_PAUSED, &[name], probe.paused_nanos as f64 / 1e9);
        for (cause, count) in probe.lost.by_cause() {
            add(&PROBE_LOST, &[name, ("cause", cause)], count as f64);
        }
    }
    let cpu = clock_gettime(ClockId::ProcessCPUTime);
    add(&CPU, &[], cpu.tv_sec as f64 + cpu.tv_nsec as f64 / 1e9);
    resident_bytes().into_iter().for_each(|bytes| add(&MEMORY, &[], bytes));
}
