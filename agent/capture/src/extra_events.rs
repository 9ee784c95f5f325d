//! Starts what goes beyond the signals: extra sampled events, and counters.

pub use crate::perf::{Encoding, Machine, Modes, Pmu, Reach, Tracefs, Unresolved};

use crate::bpf::programs::{self, Set};
use crate::bpf::{Programs, perf_links};
use crate::event::EventTotal;
use crate::host::{Cause, Host};
use crate::perf::{self, BpfSampler, Rings, Sampled, Scope};
use perf_event::Counter;
use rustix::thread::CapabilitySet;
use sojourn_config::{EventSource, PerfEvent, events::SOFTWARE};
use sojourn_model::{State, Status};
use std::{io, sync::Arc};

/// The kernel counts these for each thread by itself.
pub const ALWAYS_COUNTED: [&str; 2] = ["page-faults", "context-switches"];

/// Why an event couldn't be opened. `whole_cpus` says whether it was to watch all tasks.
pub fn explain(host: &Host, error: &io::Error, whole_cpus: bool) -> Cause {
    let (reason, cure) = match error.raw_os_error() {
        None => (error.to_string(), "choose an event that this machine has"),
        Some(libc::ENOENT | libc::ENODEV | libc::ENXIO) => (
            "this machine has no such hardware counter (most virtual machines have none)".into(),
            "use a machine that exposes its PMU, or a software event such as page-faults",
        ),
        Some(libc::EINVAL | libc::EOPNOTSUPP | libc::ENOSPC | libc::EBUSY) => {
            (format!("the kernel refuses the event with these settings: {error}"), "choose another event, or fewer")
        }
        _ => return host.explain_perf(error, whole_cpus),
    };
    Cause { reason, cure: cure.into() }
}

/// Whether anything is left of `event` without the kernel. Otherwise its count would be a false zero.
pub fn happens_in_user_mode(event: &PerfEvent) -> bool {
    let is_the_kernels = match &event.source {
        EventSource::Tracepoint { subsystem, .. } => subsystem != "syscalls",
        _ => ["context-switches", "cpu-migrations", "cgroup-switches"].iter().any(|name| event.is(name)),
    };
    event.in_user && !is_the_kernels
}

enum Source {
    Bpf(BpfSampler),
    Rings(Rings),
}

pub struct SampledEvent {
    pub status: Status,
    source: Option<Source>,
    /// How long it had been enabled, and on the hardware, at the last window's end.
    times: [u128; 2],
    /// What its samples stand for, unless that is their periods. A count is that at the last window's end.
    own_total: Option<EventTotal>,
}

impl SampledEvent {
    fn new(source: Option<Source>, status: Status) -> Self {
        Self { status, source, times: [0; 2], own_total: None }
    }

    /// `None` leaves it to perf's rings. A program on a tracepoint would run for every user of that, unsampled,
    /// and one on a precise event would see the registers of the interrupt.
    pub fn in_bpf(programs: &mut Programs, cpus: &[u32], sampled: Sampled<'_>) -> Option<Self> {
        let (_, event) = sampled.event.filter(|(_, event)| match event.source {
            EventSource::Tracepoint { .. } => false,
            // These are exact as they are.
            EventSource::Numbered { kind: SOFTWARE, .. } => true,
            _ => !sampled.is_precise(),
        })?;
        let sampler = BpfSampler::start(programs.event_sampler().ok()?, cpus, sampled).ok()?;
        let status = Status::new("events", State::Ok, format!("sampling {}, with stacks copied in BPF", event.name));
        let own_total = sampled.needs_own_total().then_some(EventTotal::ByThread);
        Some(Self { own_total, ..Self::new(Some(Source::Bpf(sampler)), status) })
    }

    pub fn in_rings(host: &Host, scope: &Scope, cpus: &[u32], sampled: Sampled<'_>, name: &str) -> Self {
        let open = |with_kernel| match perf::sample_into_rings(scope, cpus, sampled, with_kernel) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) && sampled.is_precise() => {
                perf::sample_leaves(scope, cpus, sampled, with_kernel).map(|rings| (rings, false))
            }
            rings => rings.map(|rings| (rings, true)),
        };
        let needs_kernel = sampled.event.is_some_and(|(_, event)| !happens_in_user_mode(event));
        let opened = match open(true) {
            Err(error) if error.raw_os_error() == Some(libc::EACCES) && !needs_kernel => {
                open(false).map(|rings| (rings, " in user mode only"))
            }
            rings => rings.map(|rings| (rings, "")),
        };
        match opened {
            Ok(((rings, has_stacks), mode)) => {
                let stacks = match has_stacks {
                    true => "with stacks from perf's ring buffer, which truncates deep ones",
                    false => "without callers in user code, as this kernel gives a precise sample no stack",
                };
                let state = if has_stacks && mode.is_empty() { State::Ok } else { State::Degraded };
                let status = Status::new("events", state, format!("sampling {name}{mode}, {stacks}"));
                let total = EventTotal::Counted { count: 0, includes_others: matches!(scope, Scope::WholeCpus) };
                let own_total = sampled.needs_own_total().then_some(total);
                Self { own_total, ..Self::new(Some(Source::Rings(rings)), status) }
            }
            Err(error) => {
                let cause = match host.privilege_problem(CapabilitySet::PERFMON) {
                    Some(cause) if needs_kernel && error.raw_os_error() == Some(libc::EACCES) => {
                        Cause { reason: format!("the event happens in the kernel, and {}", cause.reason), ..cause }
                    }
                    _ => explain(host, &error, matches!(scope, Scope::WholeCpus)),
                };
                Self::new(None, cause.status("events", State::Failed, &format!("cannot sample {name}")))
            }
        }
    }

    pub fn rings(&self) -> Option<&Rings> {
        if let Some(Source::Rings(rings)) = &self.source { Some(rings) } else { None }
    }

    pub fn rings_mut(&mut self) -> Option<&mut Rings> {
        if let Some(Source::Rings(rings)) = &mut self.source { Some(rings) } else { None }
    }

    pub fn sampler(&mut self) -> Option<&mut BpfSampler> {
        if let Some(Source::Bpf(sampler)) = &mut self.source { Some(sampler) } else { None }
    }

    /// Of the time since the last call.
    pub fn next_total(&mut self) -> EventTotal {
        match (&mut self.own_total, &mut self.source) {
            (Some(EventTotal::Counted { count, includes_others }), Some(Source::Rings(rings))) => {
                let before = std::mem::replace(count, rings.count());
                EventTotal::Counted { count: count.saturating_sub(before), includes_others: *includes_others }
            }
            (Some(total), _) => *total,
            (None, _) => EventTotal::Sampled { running_share: self.running_share() },
        }
    }

    fn running_share(&mut self) -> f64 {
        // An event for some threads and one CPU also counts as enabled while they run on another.
        let Some(sampler) = self.sampler() else { return 1.0 };
        let readings = sampler.counters().filter_map(|counter| counter.read_full().ok());
        let times =
            readings.map(|it| [it.time_enabled(), it.time_running()].map(|time| time.unwrap_or_default().as_nanos()));
        let now = times.fold([0; 2], |sums, times| [sums[0] + times[0], sums[1] + times[1]]);
        let [enabled, running] =
            [0, 1].map(|at| now[at].saturating_sub(std::mem::replace(&mut self.times[at], now[at])));
        if enabled == 0 { 1.0 } else { running as f64 / enabled as f64 }
    }
}

/// Events that each CPU counts, and that the programs share out among its threads.
#[derive(Default)]
pub struct Counters {
    pub names: Vec<Arc<str>>,
    open: Vec<Counter>,
}

impl Counters {
    fn add_group(&mut self, programs: &Programs, cpus: &[u32], group: &[PerfEvent]) -> io::Result<()> {
        let machine = Machine::read();
        let by_cpu = cpus.iter().map(|&cpu| perf::count_on(&machine, cpu, group)).collect::<io::Result<Vec<_>>>()?;
        for (&cpu, counters) in cpus.iter().zip(&by_cpu) {
            for (nth, counter) in (self.names.len()..).zip(counters) {
                perf_links::insert(programs.counter_map(nth).map_err(io::Error::other)?, cpu, counter)?;
            }
        }
        self.open.extend(by_cpu.into_iter().flatten());
        self.names.extend(group.iter().map(|event| Arc::from(&*event.name)));
        Ok(())
    }

    pub fn start(host: &Host, programs: &mut Programs, cpus: &[u32], groups: &[Vec<PerfEvent>]) -> (Self, Status) {
        let (mut counters, mut missing, mut cause) = (Self::default(), Vec::new(), None);
        let needs_waits = || Cause {
            reason: "counters are read at each context switch, which needs the offcpu signal, and that is not running"
                .into(),
            cure: "add offcpu to the signals".into(),
        };
        for group in groups {
            let mut group = group.clone();
            group.retain(|event| !ALWAYS_COUNTED.contains(&&*event.name));
            let added = match programs.has(Set::Waits) {
                true => counters.add_group(programs, cpus, &group).map_err(|error| explain(host, &error, true)),
                false => Err(needs_waits()),
            };
            if let Err(why) = added {
                missing.extend(group.into_iter().map(|event| event.name));
                cause.get_or_insert(why);
            }
        }
        if !counters.names.is_empty()
            && let Err(error) = programs.add(Set::Waits, programs::COUNTERS)
        {
            missing.extend(std::mem::take(&mut counters).names.iter().map(ToString::to_string));
            cause = Some(host.explain_bpf(&error));
        }
        let counted = ALWAYS_COUNTED.into_iter().chain(counters.names.iter().map(|name| &**name));
        let counting = format!("counting {}", counted.collect::<Vec<_>>().join(", "));
        let status = match cause.filter(|_| !missing.is_empty()) {
            Some(cause) => {
                cause.status("counters", State::Degraded, &format!("{counting}, but not {}", missing.join(", ")))
            }
            None => Status::new("counters", State::Ok, counting),
        };
        (counters, status)
    }
}
