//! The agent's own health.

use super::Kind::{Counter, Gauge};
use super::{Families, Metric, Metrics, Reading, Series};
use crate::Progress;
use rustix::time::{ClockId, clock_gettime};
use sojourn_model::labels::{PROBE_NAME, RESERVED};
use sojourn_model::{Labels, Loss, Memory, Signal, State, Status, probe::ProbeState};

static SIGNAL_UP: Metric =
    Metric::new(Gauge, "sojourn_agent_signal_up", "1 if this enabled signal is being captured, and 0 if it has failed");
static SAMPLES: Metric = Metric::new(
    Counter,
    "sojourn_agent_samples_total",
    "Stacks captured, by how unwinding ended. Those with end=root or end=recovered are complete, and the rest are \
     truncated",
);
static LOST: Metric = Metric::new(
    Counter,
    "sojourn_agent_lost_total",
    "Samples, stacks, events and other items that the agent lost, by cause",
);
static WINDOWS: Metric =
    Metric::new(Counter, "sojourn_agent_windows_total", "Profiling windows completed, one per interval");
static COUNTED_UNTIL: Metric = Metric::new(
    Gauge,
    "sojourn_agent_last_window_timestamp_seconds",
    "Unix time at which the last completed profiling window ended. The other metrics count up to this time",
);
static GAP: Metric = Metric::new(
    Counter,
    "sojourn_agent_gap_seconds_total",
    "Time during which nothing was captured, such as while the agent restarted",
);
static SERIES: Metric = Metric::new(
    Gauge,
    "sojourn_agent_series",
    "Workload series that count against metrics.max_series, including each classic histogram bucket",
);
static OVERFLOWED: Metric = Metric::new(
    Counter,
    "sojourn_agent_series_overflows_total",
    "Updates that went to the [overflow] series because metrics.max_series was reached",
);
static EXPORTS: Metric =
    Metric::new(Counter, "sojourn_agent_exports_total", "Attempts to store or send data, by result");
static QUEUED: Metric = Metric::new(Gauge, "sojourn_agent_export_queue_bytes", "Bytes queued for this exporter");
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
    "Fraction of the host's CPU time, or of its busiest CPU's, that the agent used in the last window",
);
static BUDGET: Metric = Metric::new(
    Gauge,
    "sojourn_agent_budget_ratio",
    "Configured overhead budget, as a fraction of the host and of each CPU",
);
static OBSERVED: Metric = Metric::new(
    Gauge,
    "sojourn_agent_observed_ratio",
    "Fraction of the last window that this signal observed. Below 1, cpu, offcpu and syscalls are scaled estimates, \
     and tasks and memory are partly stale",
);
static MEMORY: Metric =
    Metric::new(Gauge, "sojourn_agent_resident_memory_bytes", "The agent's resident memory, without unmapped BPF maps");

static DISCARDED: Metric = Metric::new(
    Counter,
    "sojourn_agent_excluded_samples_total",
    "Stacks discarded because they were captured before their process's exclusion took effect",
);
static MATCHED: Metric = Metric::new(
    Gauge,
    "sojourn_agent_rule_matched",
    "1 if this include, exclude or relabel rule has matched a process",
);
static CONFIG: Metric = Metric::new(
    Gauge,
    "sojourn_agent_config_ok",
    "1 if the last config reload succeeded, and 0 if the agent still runs the previous config",
);

static LIMIT: Metric = Metric::new(Gauge, "sojourn_agent_memory_limit_bytes", "Memory limit of the agent's cgroup");
static SHED: Metric = Metric::new(
    Gauge,
    "sojourn_agent_shed_level",
    "What the agent has turned off to stay under its memory limit: 0 nothing, 1 its caches, 2 also system call \
     tracing, 3 also off-CPU stacks",
);
static KUBERNETES: Metric =
    Metric::new(Gauge, "sojourn_agent_kubernetes_up", "1 while the agent's watch of its node's pods is connected");

static PROBE_UP: Metric = Metric::new(Gauge, "sojourn_agent_probe_up", "1 if this probe is attached");
static PROBE_LOST: Metric =
    Metric::new(Counter, "sojourn_agent_probe_lost_total", "Hits or durations that this probe lost, by cause");
static PROBE_PAUSED: Metric = Metric::new(
    Counter,
    "sojourn_agent_probe_paused_seconds_total",
    "Time during which this probe was detached to stay within the overhead budget, and counted nothing",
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
