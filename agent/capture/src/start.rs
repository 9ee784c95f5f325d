//! Starts each signal on its own, by the best means that the host allows, and says how each one fared.

use crate::bpf::programs::{self, HostSupport, Set};
use crate::bpf::{self, Bpf, Probed, Programs};
use crate::extra_events::{Counters, SampledEvent};
use crate::host::{Cause, Host};
use crate::method::{Coverage, Method, ProcessEvents, Sampler, Totals, Wakers};
use crate::perf::{self, BpfSampler, Rings, Sampled, Scope};
use crate::{Calibration, Options, Target, probes};
use sojourn_config::UserMemory;
use sojourn_model::{Signal, State, Status};

/// What is open in the kernel.
#[derive(Default)]
pub(crate) struct Sources {
    pub side_band: Option<Rings>,
    pub bpf_clock: Option<BpfSampler>,
    pub samples: Option<Rings>,
    pub events: Vec<SampledEvent>,
    pub counters: Counters,
    pub probes: Option<Result<probes::Started, String>>,
    pub bpf: Option<Bpf>,
    pub ring_bytes: u32,
    pub method: Method,
    pub calibration: Calibration,
    pub statuses: Vec<Status>,
    pub features: Vec<Status>,
}

/// What BPF could start.
struct BpfOutcome {
    waits: Status,
    calls: Status,
    memory: Status,
    /// One for each extra event.
    events: Vec<Option<SampledEvent>>,
    /// Why it takes no on-CPU stacks, if so.
    no_sampler: Option<Cause>,
}

struct Starter<'a> {
    options: &'a Options,
    host: &'a Host,
    online: &'a [u32],
    /// Why BPF may not read user memory, if so.
    no_user_reads: Option<Cause>,
    found: Probed,
    sources: Sources,
}

pub(crate) fn start(options: &Options, host: &Host, online: &[u32]) -> Sources {
    let no_user_reads = match options.user_memory {
        UserMemory::Auto => host.user_reads_can_deadlock().then(|| host.user_read_hazard()),
        UserMemory::Always => None,
        UserMemory::Never => Some(Cause {
            reason: "capture.user_memory is set to never".into(),
            cure: "set capture.user_memory to auto".into(),
        }),
    };
    let mut starter =
        Starter { options, host, online, no_user_reads, found: Probed::default(), sources: Sources::default() };
    let statuses = match host.proc_problem() {
        Some(cause) => {
            starter.fail_probes(&cause);
            Signal::ALL.map(|signal| failed(signal, &cause))
        }
        None => starter.run(),
    };
    let asked = |(signal, status): (Signal, Status)| match options.signals.contains(signal) {
        true => status,
        false => off(signal),
    };
    Sources { statuses: Signal::ALL.into_iter().zip(statuses).map(asked).collect(), ..starter.sources }
}

fn off(signal: Signal) -> Status {
    Status::new(signal.name(), State::Off, "not enabled")
}

fn failed(signal: Signal, cause: &Cause) -> Status {
    let effect = match signal {
        Signal::Cpu => "cannot sample the CPUs",
        Signal::OffCpu => "cannot time waits",
        Signal::Syscalls => "cannot trace system calls",
        Signal::Tasks => "cannot find the processes that have goroutines or asyncio tasks",
        Signal::Memory => "cannot track memory",
    };
    cause.status(signal.name(), State::Failed, effect)
}

impl Starter<'_> {
    fn run(&mut self) -> [Status; Signal::COUNT] {
        // First, so that it sees our own programs being loaded, and every change after the targets are read.
        let mut side_band = perf::follow_processes(&Scope::WholeCpus, self.online);
        let BpfOutcome { mut waits, mut calls, mut memory, events, no_sampler } = self.start_bpf(side_band.is_ok());

        let (scope, mut process_events) = (self.narrowest_scope(), ProcessEvents::OfAllTasks);
        let whole_cpus = matches!(scope, Scope::WholeCpus);
        if !whole_cpus && side_band.is_err() {
            (side_band, process_events) = (perf::follow_processes(&scope, self.online), ProcessEvents::OfTargets);
        }
        for (nth, (event, asked)) in events.into_iter().zip(&self.options.events).enumerate() {
            let in_rings =
                || SampledEvent::in_rings(self.host, &scope, self.sampled_cpus(), self.sampled(Some(nth)), &asked.name);
            let event = event.unwrap_or_else(in_rings);
            self.sources.features.push(event.status.clone());
            self.sources.events.push(event);
        }
        self.sources.features.push(self.budget_status());
        let seen = "sampling waiting goroutines and asyncio tasks; other runtimes' async tasks are not supported";
        let mut tasks = Status::new(Signal::Tasks.name(), State::Ok, seen);
        let cpu = match side_band {
            Err(error) => {
                let cause = self.host.explain_perf(&error, whole_cpus);
                for status in
                    [&mut waits, &mut calls, &mut memory].into_iter().filter(|status| status.state == State::Ok)
                {
                    *status =
                        cause.status(status.name, State::Degraded, "short-lived processes lack symbols and labels");
                }
                process_events = ProcessEvents::Absent;
                if self.sources.bpf.is_none() {
                    tasks = failed(Signal::Tasks, &cause);
                }
                failed(Signal::Cpu, &cause)
            }
            Ok(rings) => {
                self.sources.side_band = Some(rings);
                match no_sampler.filter(|_| self.options.signals.contains(Signal::Cpu)) {
                    Some(why) => self.start_sample_rings(&scope, &why),
                    None => self.with_kernel_names(Signal::Cpu, "sampling cpu-clock, with stacks copied in BPF"),
                }
            }
        };
        self.sources.method = self.method(whole_cpus, process_events);
        [cpu, waits, calls, tasks, memory]
    }

    fn method(&self, whole_cpus: bool, process_events: ProcessEvents) -> Method {
        let covers_all = matches!(self.options.target, Target::Everything) && !self.host.in_pid_namespace;
        let has_bpf = self.sources.bpf.is_some();
        Method {
            sampler: match self.sources.samples {
                None => Sampler::Bpf,
                Some(_) if whole_cpus && !covers_all => Sampler::UnfilteredPerfRing,
                Some(_) => Sampler::PerfRing,
            },
            coverage: if covers_all { Coverage::AllTasks } else { Coverage::SomeTasks },
            totals: match self.options.cpus {
                _ if !has_bpf => Totals::Absent,
                Some(_) => Totals::WithoutCpuTime,
                None => Totals::Exact,
            },
            process_events,
            wakers: if self.found.has_wakers && has_bpf { Wakers::Sampled } else { Wakers::Absent },
        }
    }

    fn start_bpf(&mut self, hears_changes: bool) -> BpfOutcome {
        let mut outcome = BpfOutcome {
            waits: off(Signal::OffCpu),
            calls: off(Signal::Syscalls),
            memory: off(Signal::Memory),
            events: self.options.events.iter().map(|_| None).collect(),
            no_sampler: self.no_user_reads.clone(),
        };
        let (read_user_memory, cpus) = (self.no_user_reads.is_none(), self.online.len());
        self.sources.ring_bytes = self.ring_bytes();
        let support = HostSupport { read_user_memory, hears_changes, ring_bytes: self.sources.ring_bytes, cpus };
        match Programs::load(self.options, support).and_then(|programs| self.attach(programs, &mut outcome)) {
            Ok(bpf) => self.sources.bpf = Some(bpf),
            Err(error) => {
                let cause = self.host.explain_bpf(&error);
                [outcome.waits, outcome.calls, outcome.memory] =
                    [Signal::OffCpu, Signal::Syscalls, Signal::Memory].map(|it| failed(it, &cause));
                (self.sources.bpf_clock, self.sources.counters) = Default::default();
                outcome.events.fill_with(|| None);
                self.sources.features = vec![cause.status("counters", State::Failed, "cannot count perf events")];
                self.fail_probes(&cause);
                outcome.no_sampler = Some(cause);
            }
        }
        outcome
    }

    fn attach(&mut self, mut programs: Programs, outcome: &mut BpfOutcome) -> Result<Bpf, bpf::Error> {
        let signals = self.options.signals;
        if signals.contains(Signal::OffCpu) {
            outcome.waits = self.start_waits(&mut programs);
        }
        if signals.contains(Signal::Syscalls) {
            outcome.calls = self.start_calls(&mut programs);
        }
        if signals.contains(Signal::Memory) {
            outcome.memory = self.start_growth(&mut programs);
        }
        for (nth, event) in outcome.events.iter_mut().enumerate().filter(|_| self.no_user_reads.is_none()) {
            *event = SampledEvent::in_bpf(&mut programs, self.sampled_cpus(), self.sampled(Some(nth)));
        }
        if signals.contains(Signal::Cpu) && outcome.no_sampler.is_none() {
            outcome.no_sampler = self.start_bpf_clock(&mut programs).err();
        }
        let (counters, status) = Counters::start(self.host, &mut programs, self.online, &self.options.counters);
        self.found.counters = counters.names.len();
        self.sources.counters = counters;
        self.sources.features.push(status);
        let probes = self.start_probes(&mut programs)?;
        programs.finish_loading();
        let mut bpf = Bpf::start(programs, self.options, &self.found, self.online)?;
        bpf.probes = probes;
        Ok(bpf)
    }

    /// Room for about a fifth of a second of typical stacks, and for at least a dozen of the largest.
    fn ring_bytes(&self) -> u32 {
        let cpu_rate = self.online.len() as u64 * 1_000_000_000 / self.options.period_nanos;
        // Waits come in bursts.
        let rate = cpu_rate + 3 * u64::from(self.options.wait_stacks_per_second);
        // A hot probe sends a thousand at the start of each second.
        let rate = rate + if self.options.probes.takes_stacks { 16_000 } else { 0 };
        (rate * (2 << 10)).next_power_of_two().clamp(4 << 20, 64 << 20) as u32
    }

    fn sampled_cpus(&self) -> &[u32] {
        self.options.cpus.as_deref().unwrap_or(self.online)
    }

    fn sampled(&self, nth: Option<usize>) -> Sampled<'_> {
        Sampled { event: nth.map(|nth| (nth, &self.options.events[nth])), period_nanos: self.options.period_nanos }
    }

    fn budget_status(&self) -> Status {
        match self.options.budget {
            None => Status::new("budget", State::Off, "there is no limit on overhead, so no signal is scaled down"),
            Some(_) if self.sources.bpf.is_none() => {
                Status::new("budget", State::Off, "limiting the overhead needs BPF, which is unavailable")
            }
            Some(share) => {
                let limit = format!("the agent aims to use at most {:.1}% of the host and of each CPU", share * 100.0);
                Status::new("budget", State::Ok, limit)
            }
        }
    }

    fn narrowest_scope(&self) -> Scope {
        match (&self.options.target, self.options.target.present_threads()) {
            (Target::LaunchedBy(_), Some(tids)) => Scope::FromExec(tids),
            (_, Some(tids)) => Scope::Threads(tids),
            (_, None) => Scope::WholeCpus,
        }
    }

    fn with_kernel_names(&self, signal: Signal, how: &str) -> Status {
        match self.host.hidden_addresses_problem() {
            Some(cause) => cause.status(signal.name(), State::Degraded, "kernel frames have no symbols"),
            None => Status::new(signal.name(), State::Ok, how),
        }
    }

    fn start_waits(&mut self, programs: &mut Programs) -> Status {
        let name = Signal::OffCpu.name();
        if let Err(error) =
            programs.add(Set::Waits, programs::SCHEDULER).and_then(|()| programs.add(Set::Wakeups, programs::WAKEUPS))
        {
            return failed(Signal::OffCpu, &self.host.explain_bpf(&error));
        }
        let no_stacks = programs.attach_resume().err().map(|error| match error {
            bpf::Error::NoResumeHook => {
                Cause { reason: error.to_string(), cure: "boot a kernel with CONFIG_KPROBE_EVENTS".into() }
            }
            _ => self.host.explain_bpf(&error),
        });
        self.found.has_wakers = self.options.wakers && no_stacks.is_none();
        if self.found.has_wakers {
            self.sources.features.push(Status::new(
                "wakers",
                State::Ok,
                "sampling the stacks of the threads that wake blocked threads",
            ));
        }
        match (no_stacks, &self.no_user_reads) {
            (Some(cause), _) => {
                cause.status(name, State::Degraded, "off-CPU totals are exact, but their stacks show as [lost]")
            }
            (None, Some(cause)) => cause.status(name, State::Degraded, "waits have kernel stacks only"),
            (None, None) => self.with_kernel_names(Signal::OffCpu, "timing every off-CPU wait in BPF"),
        }
    }

    fn prepare_slices(&self, programs: &mut Programs) -> Result<(), bpf::Error> {
        if !programs.has(Set::Waits) {
            programs.add(Set::Waits, programs::SCHEDULER)?;
            // Without it, slow calls are still counted, and their stacks count as lost.
            let _ = programs.attach_resume();
        }
        if programs.watch_connect().is_err() {
            tracing::info!(
                "this kernel doesn't support fentry, so on a busy host fast `connect` calls are estimated like other \
                 fast system calls"
            );
        }
        programs.prepare_slices()
    }

    fn start_calls(&mut self, programs: &mut Programs) -> Status {
        let sliceable = if self.options.slices_calls() { self.prepare_slices(programs) } else { Ok(()) };
        let bare = bpf::time_call();
        if let Err(error) = sliceable.and_then(|()| programs.add(Set::Calls, programs::SYSCALLS)) {
            return failed(Signal::Syscalls, &self.host.explain_bpf(&error));
        }
        // No thread is a target yet, so the two programs return at once.
        let known = self.options.replaces.and_then(|calibration| calibration.dispatch_nanos);
        self.found.dispatch_nanos = known.unwrap_or_else(|| (bpf::time_call() - bare).max(0.0) / 2.0);
        self.sources.calibration.dispatch_nanos = Some(self.found.dispatch_nanos);
        Status::new(Signal::Syscalls.name(), State::Ok, "timing every system call in BPF")
    }

    fn start_growth(&self, programs: &mut Programs) -> Status {
        let name = Signal::Memory.name();
        match (programs.add(Set::Growth, programs::GROWTH), &self.no_user_reads) {
            (Err(error), _) => failed(Signal::Memory, &self.host.explain_bpf(&error)),
            (Ok(()), Some(cause)) => cause.status(name, State::Degraded, "the growth of resident memory has no stacks"),
            (Ok(()), None) => {
                Status::new(name, State::Ok, "tracking resident memory in BPF, and reading Go's heap profiles")
            }
        }
    }

    fn start_probes(&mut self, programs: &mut Programs) -> Result<Option<probes::Tables>, bpf::Error> {
        if self.options.probes.specs.is_empty() {
            return Ok(None);
        }
        let (reads_user_memory, cpu) = (self.no_user_reads.is_none(), self.online.first().copied().unwrap_or(0));
        let (tables, started) = probes::start(programs, self.options, self.host, reads_user_memory, cpu)?;
        self.sources.probes = Some(Ok(started));
        Ok(Some(tables))
    }

    fn fail_probes(&mut self, Cause { reason, cure }: &Cause) {
        self.sources.probes = (!self.options.probes.specs.is_empty()).then(|| Err(format!("{reason}; {cure}")));
    }

    fn start_bpf_clock(&mut self, programs: &mut Programs) -> Result<(), Cause> {
        let program = programs.sampler().map_err(|error| self.host.explain_bpf(&error))?;
        let clock = BpfSampler::start(program, self.sampled_cpus(), self.sampled(None));
        self.sources.bpf_clock = Some(clock.map_err(|error| self.host.explain_perf(&error, true))?);
        Ok(())
    }

    fn start_sample_rings(&mut self, scope: &Scope, why: &Cause) -> Status {
        let open = |with_kernel| perf::sample_into_rings(scope, self.sampled_cpus(), self.sampled(None), with_kernel);
        let (rings, effect) = match open(true) {
            Ok(rings) => (Ok(rings), "stacks come from perf's ring buffer, which truncates deep ones"),
            Err(_) => (
                open(false),
                "time in the kernel is left out, and stacks come from perf's ring buffer, which truncates deep ones",
            ),
        };
        match rings {
            Ok(rings) => {
                self.sources.samples = Some(rings);
                why.status(Signal::Cpu.name(), State::Degraded, effect)
            }
            Err(error) => failed(Signal::Cpu, &self.host.explain_perf(&error, matches!(scope, Scope::WholeCpus))),
        }
    }
}
