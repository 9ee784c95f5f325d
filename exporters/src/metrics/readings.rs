//! The metrics of workloads, and what one window adds to each.

use super::{Buckets, Kind, Metric, Reading, exemplars};
use sojourn_model::labels::{ERRNO, PROBE_GROUP, PROBE_NAME, RESULT, SYSCALL, UNKNOWN_RESULT};
use sojourn_model::probe::ProbeUsage;
use sojourn_model::{Exemplar, Histogram, Labels, Resident, SyscallUsage, Usage, Wait};
use std::{cmp::Reverse, collections::BTreeSet, sync::Arc};

/// Of one probe in one workload, so many groups have series of their own.
const MAX_GROUPS: usize = 20;

static CPU: Metric = Metric::new(Kind::Counter, "sojourn_cpu_seconds_total", "Time that threads ran on a CPU");
static OFF_CPU: Metric =
    Metric::new(Kind::Counter, "sojourn_offcpu_seconds_total", "Time that threads were blocked or queued for a CPU");
static STOLEN: Metric = Metric::new(
    Kind::Counter,
    "sojourn_stolen_seconds_total",
    "Time that interrupts or the hypervisor took from running threads. It is not part of their CPU time",
);
static RUNQUEUE: Metric =
    Metric::new(Kind::Histogram, "sojourn_runqueue_wait_seconds", "How long a runnable thread waited for a CPU");
static EVENTS: Metric = Metric::new(Kind::Counter, "sojourn_perf_events_total", "Counts of perf events");
static SYSCALLS: Metric =
    Metric::new(Kind::Histogram, "sojourn_syscall_duration_seconds", "Time from a system call's entry to its exit");
static ERRORS: Metric = Metric::new(Kind::Counter, "sojourn_syscall_errors_total", "System calls that failed");
static UNTIMED: Metric = Metric::new(
    Kind::Counter,
    "sojourn_syscall_untimed_total",
    "System calls whose entry wasn't seen. They have no duration, and are in no histogram",
);
static ESTIMATED: Metric = Metric::new(
    Kind::Counter,
    "sojourn_syscall_estimated_total",
    "The part of the system call count that is estimated, as tracing ran only part of the time",
);
static VARIANCE: Metric = Metric::new(
    Kind::Counter,
    "sojourn_syscall_estimate_variance_total",
    "Variance of sojourn_syscall_estimated_total. The square root of its increase is the standard error",
);
static HITS: Metric =
    Metric::new(Kind::Counter, "sojourn_probe_hits_total", "Times that a probe fired and met its conditions");
static PROBED: Metric = Metric::new(
    Kind::Histogram,
    "sojourn_probe_duration_seconds",
    "Time from a probed function's entry to its return, or between a probe's two points",
);

static TASKS: Metric = Metric::new(
    Kind::Counter,
    "sojourn_task_wait_seconds_total",
    "Time that goroutines and asyncio tasks waited, estimated by sampling",
);
static RESIDENT: Metric = Metric::new(
    Kind::Gauge,
    "sojourn_memory_resident_bytes",
    "Resident memory of the workload: anonymous memory of all its processes, plus the mapped files and shared memory \
     of the largest",
);
static LIMIT: Metric =
    Metric::new(Kind::Gauge, "sojourn_memory_limit_bytes", "The tightest memory limit of the workload's cgroups");
static OOM_KILLS: Metric =
    Metric::new(Kind::Counter, "sojourn_oom_kills_total", "Processes killed by the kernel's OOM killer");

/// One of a workload's series. Its labels are only made for a scrape, as each window has a reading for every series.
#[derive(Clone, PartialEq, Eq)]
pub enum Key {
    Cpu,
    OffCpu(Wait),
    Stolen { by: &'static str },
    RunQueue,
    Tasks(Wait),
    Resident,
    MemoryLimit,
    OomKills,
    Event(Arc<str>),
    Calls { name: Arc<str>, result: &'static str },
    Errors { name: Arc<str>, errno: Arc<str> },
    Untimed { name: Arc<str> },
    Estimated { name: Arc<str> },
    Variance { name: Arc<str> },
    Hits { probe: Arc<str>, group: Arc<str> },
    Probed { probe: Arc<str>, group: Arc<str> },
}

impl Key {
    pub fn metric(&self) -> &'static Metric {
        match self {
            Self::Cpu => &CPU,
            Self::OffCpu(_) => &OFF_CPU,
            Self::Stolen { .. } => &STOLEN,
            Self::RunQueue => &RUNQUEUE,
            Self::Tasks(_) => &TASKS,
            Self::Resident => &RESIDENT,
            Self::MemoryLimit => &LIMIT,
            Self::OomKills => &OOM_KILLS,
            Self::Event(_) => &EVENTS,
            Self::Calls { .. } => &SYSCALLS,
            Self::Errors { .. } => &ERRORS,
            Self::Untimed { .. } => &UNTIMED,
            Self::Estimated { .. } => &ESTIMATED,
            Self::Variance { .. } => &VARIANCE,
            Self::Hits { .. } => &HITS,
            Self::Probed { .. } => &PROBED,
        }
    }

    pub fn labels(&self, workload: &Labels) -> Labels {
        match self.clone() {
            Self::Cpu | Self::RunQueue | Self::Resident | Self::MemoryLimit | Self::OomKills => workload.clone(),
            Self::OffCpu(wait) | Self::Tasks(wait) => wait.label(workload),
            Self::Stolen { by } => workload.with("by", by),
            Self::Event(name) => workload.with("event", name),
            Self::Calls { name, result } => workload.with(SYSCALL, name).with(RESULT, result),
            Self::Errors { name, errno } => workload.with(SYSCALL, name).with(ERRNO, errno),
            Self::Untimed { name } | Self::Estimated { name } | Self::Variance { name } => workload.with(SYSCALL, name),
            Self::Hits { probe, group } | Self::Probed { probe, group } => {
                workload.with(PROBE_NAME, probe).with(PROBE_GROUP, group)
            }
        }
    }

    /// The same series for all calls, errors and groups together, under `name`.
    pub fn folded(self, name: &Arc<str>) -> Self {
        match self {
            Self::Calls { result, .. } => Self::Calls { name: name.clone(), result },
            Self::Errors { .. } => Self::Errors { name: name.clone(), errno: name.clone() },
            Self::Untimed { .. } => Self::Untimed { name: name.clone() },
            Self::Estimated { .. } => Self::Estimated { name: name.clone() },
            Self::Variance { .. } => Self::Variance { name: name.clone() },
            Self::Hits { probe, .. } => Self::Hits { probe, group: name.clone() },
            Self::Probed { probe, .. } => Self::Probed { probe, group: name.clone() },
            other => other,
        }
    }
}

fn seconds(nanos: u64) -> Reading {
    Reading::Number(nanos as f64 / 1e9)
}

fn buckets<const SCALE: u8>(histogram: &Histogram<SCALE>) -> Option<Reading> {
    buckets_with(histogram, Vec::new())
}

fn buckets_with<const SCALE: u8>(histogram: &Histogram<SCALE>, exemplars: Vec<Exemplar>) -> Option<Reading> {
    let sum = histogram.sum_nanos as f64 / 1e9;
    let buckets = || Buckets { scale: SCALE, counts: histogram.counts.clone(), sum, exemplars };
    (histogram.count() > 0).then(|| Reading::Buckets(buckets()))
}

/// Where the time went.
pub fn of_ledger(usage: &Usage) -> Vec<(Key, Reading)> {
    let waits = usage.wait_nanos.iter().map(|(&wait, &nanos)| (Key::OffCpu(wait), nanos));
    let stolen = [("hypervisor", usage.steal_nanos), ("interrupt", usage.interrupt_nanos)];
    let stolen = stolen.into_iter().filter(|&(_, nanos)| nanos > 0).map(|(by, nanos)| (Key::Stolen { by }, nanos));
    let all = [(Key::Cpu, usage.cpu_nanos)].into_iter().chain(waits).chain(stolen);
    all.map(|(key, nanos)| (key, seconds(nanos))).collect()
}

/// All else but system calls.
pub fn of_details(usage: &Usage) -> Vec<(Key, Reading)> {
    let events = usage.events.iter().map(|(name, &count)| (Key::Event(name.clone()), Reading::Number(count as f64)));
    let tasks = usage.task_nanos.iter().map(|(&wait, &nanos)| (Key::Tasks(wait), seconds(nanos)));
    let memory = [
        (Key::Resident, usage.resident.map(Resident::total)),
        (Key::MemoryLimit, usage.resident.and_then(|resident| resident.limit)),
        (Key::OomKills, Some(usage.oom_kills).filter(|&kills| kills > 0)),
    ];
    let memory = memory.into_iter().filter_map(|(key, number)| Some((key, Reading::Number(number? as f64))));
    events.chain(buckets(&usage.runqueue).map(|reading| (Key::RunQueue, reading))).chain(tasks).chain(memory).collect()
}

pub fn of_call(name: &Arc<str>, calls: &SyscallUsage) -> Vec<(Key, Reading)> {
    let results =
        [("ok", Some(false), &calls.ok), ("error", Some(true), &calls.failed), (UNKNOWN_RESULT, None, &calls.unknown)];
    let timed = results.into_iter().filter_map(|(result, failed, histogram)| {
        let slowest = exemplars::first_of_each_bucket(calls.exemplars.iter().filter(|call| call.failed == failed));
        Some((Key::Calls { name: name.clone(), result }, buckets_with(histogram, slowest)?))
    });
    let errors =
        calls.errors.iter().map(|(errno, &count)| (Key::Errors { name: name.clone(), errno: errno.clone() }, count));
    let counts = errors.chain((calls.untimed > 0).then(|| (Key::Untimed { name: name.clone() }, calls.untimed)));
    let estimate = [
        (Key::Estimated { name: name.clone() }, calls.estimate.calls as f64),
        (Key::Variance { name: name.clone() }, (calls.estimate.calls_error as f64).powi(2)),
    ];
    let numbers = counts.map(|(key, count)| (key, count as f64)).chain(estimate.into_iter().filter(|it| it.1 > 0.0));
    timed.chain(numbers.map(|(key, number)| (key, Reading::Number(number)))).collect()
}

/// A group that has a series among `held` keeps it. The busiest new ones get what room is left, and the rest share one.
pub fn of_probe<'a>(probe: &Arc<str>, usage: &ProbeUsage, held: impl Iterator<Item = &'a Key>) -> Vec<(Key, Reading)> {
    let group_of = |key: &Key| if let Key::Hits { group, .. } = key { Some(group.clone()) } else { None };
    let mut known: BTreeSet<_> = held.filter_map(group_of).collect();
    let (mut groups, mut bounded) = (Vec::from_iter(usage.groups()), ProbeUsage::default());
    groups.sort_by_key(|(_, hits)| Reverse(hits.count));
    for (group, hits) in groups {
        let label = Arc::from(group.label());
        let has_room = known.contains(&label) || (known.len() < MAX_GROUPS && known.insert(label));
        bounded.add(&if has_room { group.clone() } else { group.other() }, hits);
    }
    let mut readings = Vec::new();
    for (group, hits) in bounded.groups() {
        let (probe, group) = (probe.clone(), Arc::<str>::from(group.label()));
        readings.push((Key::Hits { probe: probe.clone(), group: group.clone() }, Reading::Number(hits.count as f64)));
        readings.extend(buckets(&hits.durations).map(|reading| (Key::Probed { probe, group }, reading)));
    }
    readings
}
