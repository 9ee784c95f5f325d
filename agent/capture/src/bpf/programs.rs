//! Loads the programs a signal at a time, and attaches them. Nothing is pinned, so all goes when the agent ends.

use super::verify::{self, Hook};
use super::{Error, histograms};
use crate::{Options, Target, abi, btf::Types, host, syscalls};
use aya::maps::{HashMap, Map};
use aya::programs::tp_btf::BtfTracePointLink;
use aya::programs::{BtfTracePoint, FEntry, FExit, Iter, KProbe, PerfEvent, RawTracePoint, TracePoint};
use aya::programs::{Program, ProgramError};
use aya::{Btf, BtfError, Ebpf, EbpfLoader, Endianness, RawTracePointRunOptions, TestRun};
use object::{Object, ObjectSection};
use sojourn_model::Signal;
use std::io::{self, BufRead, BufReader};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::{fs, thread};

/// The compiled programs.
pub const OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/sojourn.bpf.o"));

const VISIT: Hook = ("sojourn_visit", "task");
const SAMPLE: Hook = ("sojourn_sample", "");
const LIFECYCLE: &[Hook] = &[
    ("sojourn_new", "task_newtask"),
    ("sojourn_exec", "sched_process_exec"),
    ("sojourn_end", "sched_process_exit"),
    ("sojourn_free", "sched_process_free"),
];
pub const SCHEDULER: &[Hook] = &[("sojourn_first", "sched_wakeup_new"), ("sojourn_switch", "sched_switch")];
pub const WAKEUPS: &[Hook] = &[("sojourn_waking", "sched_waking")];
pub const COUNTERS: &[Hook] = &[("sojourn_count", "sched_switch")];
const RESUME: &[Hook] = &[("sojourn_resume", "sched_exit_tp")];
pub const SYSCALLS: &[Hook] = &[("sojourn_exit", "sys_exit"), ("sojourn_enter", "sys_enter")];
pub const GROWTH: &[Hook] = &[("sojourn_growth", "rss_stat")];
const TALLY: &[Hook] = &[("sojourn_turn", "sched_switch"), ("sojourn_tally", "sys_enter")];
const CONNECT_FUNCTION: &str = if sojourn_model::IS_ARM64 { "__arm64_sys_connect" } else { "__x64_sys_connect" };
const CONNECT: [Hook; 2] = [("sojourn_dialed", CONNECT_FUNCTION), ("sojourn_dial", CONNECT_FUNCTION)];
const TALLY_END: &str = "sojourn_mark";

/// Programs that are attached and detached together.
#[derive(Clone, Copy)]
pub enum Set {
    Lifecycle,
    Waits,
    /// Waits can be timed without it, so it gives way first.
    Wakeups,
    Calls,
    /// They count calls before each time slice.
    Tally,
    Growth,
}

pub struct Programs {
    object: Ebpf,
    /// Some tens of megabytes, needed only while loading.
    btf: Option<Btf>,
    /// For each [`Set`], the names of its programs, and their links while they are attached.
    sets: [(Vec<&'static str>, Vec<BtfTracePointLink>); 6],
}

/// Debian's 6.12 refuses a sampling program that could.
fn samples_may_read_counters() -> bool {
    use aya::sys::{BpfHelper, is_helper_supported};
    is_helper_supported(aya::programs::ProgramType::PerfEvent, BpfHelper::BPF_FUNC_perf_event_read_value)
        .unwrap_or(false)
}

/// What the host allows, as far as the programs must know it.
#[derive(Clone, Copy)]
pub struct HostSupport {
    pub read_user_memory: bool,
    pub hears_changes: bool,
    pub ring_bytes: u32,
    pub cpus: usize,
}

fn settings(options: &Options, support: HostSupport) -> io::Result<(abi::Settings, &[u32])> {
    let (kind, roots, cgroup) = match &options.target {
        Target::Everything => (abi::TARGET_EVERYTHING, &[][..], None),
        Target::Processes(pids) => (abi::TARGET_PROCESSES, &pids[..], None),
        Target::Threads(tids) => (abi::TARGET_THREADS, &tids[..], None),
        Target::LaunchedBy(tid) => (abi::TARGET_LAUNCHED, std::slice::from_ref(tid), None),
        Target::Cgroup(cgroup) => (abi::TARGET_CGROUP, &[][..], Some(cgroup)),
    };
    let settings = abi::Settings {
        target: kind,
        pid_namespace: host::pid_namespace()?,
        cgroup_id: cgroup.map_or(0, |cgroup| cgroup.id),
        cgroup_hierarchy: cgroup.map_or(0, |cgroup| cgroup.hierarchy),
        read_user_memory: support.read_user_memory.into(),
        wake_on_exec: support.hears_changes.into(),
        wake_bytes: u64::from(support.ring_bytes / 8),
        samples_read_counters: samples_may_read_counters().into(),
        find_subjects: options.subjects.into(),
        may_exclude: options.may_exclude.into(),
        follows_roles: (options.may_exclude || cgroup.is_some()).into(),
        probes_take_stacks: (options.probes.takes_stacks || options.probes.allocations > 0).into(),
        times_waits: options.signals.contains(Signal::OffCpu).into(),
        times_slow_calls: options.slices_calls().into(),
        agent_pid: std::process::id(),
        wake_histograms: histograms::capacity(support.cpus) / 4,
        reports_memory: options.signals.contains(Signal::Memory).into(),
        growth_stacks_per_step: if options.budget.is_some() { 4 } else { 128 },
        tick_ns: rustix::time::clock_getres(rustix::time::ClockId::MonotonicCoarse).tv_nsec.max(1) as u64,
        wait_of_syscall: syscalls::wait_table(),
        subject_of_syscall: syscalls::subject_table(),
    };
    Ok((settings, roots))
}

/// The larger of those that `options` will have loaded. Those that take stacks take by far the longest to verify. They
/// come first, so that no thread is still at one when the others are done.
fn likely_hooks(options: &Options, support: HostSupport) -> Vec<Hook> {
    let [cpu, waits, calls, _, memory] = Signal::ALL.map(|signal| options.signals.contains(signal));
    let all = [
        (waits || options.slices_calls(), RESUME),
        (waits, WAKEUPS),
        (calls, SYSCALLS),
        (options.slices_calls(), &CONNECT),
        (cpu && support.read_user_memory, &[SAMPLE]),
        (memory, GROWTH),
        (true, &[VISIT]),
        (waits || options.slices_calls(), SCHEDULER),
        (true, LIFECYCLE),
    ];
    all.into_iter().filter(|(is_wanted, _)| *is_wanted).flat_map(|(_, hooks)| hooks).copied().collect()
}

/// As much of the kernel's BTF as relocating the programs takes.
pub fn types_to_relocate() -> Result<Btf, Error> {
    let path = host::BTF_PATH;
    let kernel = fs::read(path).map_err(|error| BtfError::FileError { path: path.into(), error })?;
    let own = object::File::parse(OBJECT).ok().and_then(|it| it.section_by_name(".BTF")?.data().ok());
    let own = own.and_then(|bytes| Types::parse(bytes.into())).ok_or(Error::Missing("BTF"))?;
    let subset = Types::parse(kernel).and_then(|kernel| kernel.subset_for(&own)).ok_or(BtfError::InvalidTypeInfo)?;
    Ok(Btf::parse(&subset, Endianness::default())?)
}

impl Programs {
    /// Loads what every signal needs: the programs that keep track of which threads are targets.
    pub fn load(options: &Options, support: HostSupport) -> Result<Self, Error> {
        let with_syscalls = options.signals.contains(Signal::Syscalls);
        let (settings, roots) = settings(options, support)?;
        let probes = options.probes.specs.len();
        let for_probes = |entries: usize| if probes > 0 { entries as u32 } else { 1 };
        // The loader reads the kernel's BTF for itself, and won't lend it. For the least peak of memory, ours is read
        // after that is gone.
        let mut loader = EbpfLoader::new();
        loader.btf(None);
        let to_relocate = types_to_relocate()?;
        let read_btf = thread::Builder::new().spawn(|| Btf::parse_file(host::BTF_PATH, Endianness::default()))?;
        let mut object = loader
            .btf(Some(&to_relocate))
            .allow_unsupported_maps()
            .override_global("settings", bytemuck::bytes_of(&settings), true)
            .map_max_entries("records", support.ring_bytes)
            .map_max_entries("roots", roots.len().max(1) as u32)
            .map_max_entries("histograms", if with_syscalls { histograms::capacity(support.cpus) } else { 1 })
            .map_max_entries("exclusions", if options.may_exclude { abi::MAX_EXCLUSIONS } else { 1 })
            .map_max_entries("probe_states", for_probes(probes))
            .map_max_entries("probe_sites", for_probes(abi::PROBE_SITES))
            .map_max_entries("probe_tallies", for_probes(2 * abi::TALLIES))
            .map_max_entries("probe_calls", for_probes(abi::OPEN_CALLS))
            .load(OBJECT)?;
        let btf = read_btf.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        verify::load_ahead(&mut object, &likely_hooks(options, support), &btf);
        let mut programs = Self { object, btf: Some(btf), sets: Default::default() };

        let mut map = HashMap::<_, u32, u8>::try_from(programs.take_map("roots")?)?;
        roots.iter().try_for_each(|id| map.insert(id, 1, 0))?;
        programs.load_hooks(&[VISIT])?;
        programs.add(Set::Lifecycle, LIFECYCLE)?;
        Ok(programs)
    }

    fn program<'a, P>(object: &'a mut Ebpf, name: &'static str) -> Result<&'a mut P, Error>
    where
        &'a mut P: TryFrom<&'a mut Program, Error = ProgramError>,
    {
        object.program_mut(name).ok_or(Error::Missing(name))?.try_into().map_err(|error| Error::Program(name, error))
    }

    fn with<'a, P: 'a>(
        &'a mut self,
        name: &'static str,
        action: impl FnOnce(&mut P, &Btf) -> Result<(), ProgramError>,
    ) -> Result<(), Error>
    where
        &'a mut P: TryFrom<&'a mut Program, Error = ProgramError>,
    {
        let btf = self.btf.as_ref().ok_or(Error::Missing("the kernel's BTF"))?;
        action(Self::program(&mut self.object, name)?, btf).map_err(|error| Error::Program(name, error))
    }

    fn load_hooks(&mut self, hooks: &[Hook]) -> Result<(), Error> {
        let btf = self.btf.as_ref().ok_or(Error::Missing("the kernel's BTF"))?;
        hooks.iter().try_for_each(|&(name, point)| {
            let program = self.object.program_mut(name).ok_or(Error::Missing(name))?;
            verify::load(program, point, btf).map_err(|error| Error::Program(name, error))
        })
    }

    fn link(object: &mut Ebpf, name: &'static str) -> Result<BtfTracePointLink, Error> {
        let program: &mut BtfTracePoint = Self::program(object, name)?;
        program.attach().and_then(|id| program.take_link(id)).map_err(|error| Error::Program(name, error))
    }

    /// Loads and attaches all of `hooks`, or none.
    pub fn add(&mut self, set: Set, hooks: &[Hook]) -> Result<(), Error> {
        self.load_hooks(hooks)?;
        let links: Vec<_> =
            hooks.iter().map(|&(name, _)| Self::link(&mut self.object, name)).collect::<Result<_, _>>()?;
        let (names, attached) = &mut self.sets[set as usize];
        names.extend(hooks.iter().map(|&(name, _)| name));
        attached.extend(links);
        Ok(())
    }

    pub fn has(&self, set: Set) -> bool {
        !self.sets[set as usize].0.is_empty()
    }

    /// Attaches a set, unless it is attached.
    pub fn attach(&mut self, set: Set) -> Result<(), Error> {
        let (names, links) = &mut self.sets[set as usize];
        if links.is_empty() {
            *links = names.iter().map(|name| Self::link(&mut self.object, name)).collect::<Result<_, _>>()?;
        }
        Ok(())
    }

    pub fn detach(&mut self, set: Set) {
        self.sets[set as usize].1.clear();
    }

    /// Loads what running the syscall programs in time slices takes.
    pub fn prepare_slices(&mut self) -> Result<(), Error> {
        self.load_hooks(TALLY)?;
        self.with(TALLY_END, |program: &mut RawTracePoint, _| program.load())?;
        self.sets[Set::Tally as usize].0.extend(TALLY.iter().map(|&(name, _)| name));
        Ok(())
    }

    /// Has every `connect` counted between the slices too.
    pub fn watch_connect(&mut self) -> Result<(), Error> {
        self.load_hooks(&CONNECT)?;
        self.with(CONNECT[0].0, |program: &mut FExit, _| program.attach().map(drop))?;
        self.with(CONNECT[1].0, |program: &mut FEntry, _| program.attach().map(drop))
    }

    /// Has whichever thread runs on `cpu` count its turn up to the tally's end.
    pub fn end_tally_on(&mut self, cpu: u32) -> Result<(), Error> {
        let program: &mut RawTracePoint = Self::program(&mut self.object, TALLY_END)?;
        let there = RawTracePointRunOptions { cpu: Some(cpu), ..Default::default() };
        program.test_run(there).map(drop).map_err(|error| Error::Program(TALLY_END, error))
    }

    /// Hooks the moment when a thread runs again, to take the stack of its wait.
    pub fn attach_resume(&mut self) -> Result<(), Error> {
        match self.add(Set::Waits, RESUME) {
            Err(Error::Program(_, ProgramError::Btf(_))) => {}
            result => return result,
        }
        // The compiler may have given the function a suffix such as `.isra.0`.
        let lines = BufReader::new(fs::File::open("/proc/kallsyms")?).lines().map_while(Result::ok);
        let mut names = lines.filter_map(|line| line.split_whitespace().nth(2).map(str::to_owned));
        let is_function =
            |name: &String| name.split('.').next() == Some("finish_task_switch") && !name.contains(".cold");
        let function = names.find(is_function).ok_or(Error::NoResumeHook)?;
        if !fs::exists("/sys/bus/event_source/devices/kprobe")? {
            return Err(Error::NoResumeHook);
        }
        self.with("sojourn_finish", |program: &mut KProbe, _| {
            program.load()?;
            program.attach(function, 0).map(drop)
        })
    }

    fn perf_program(&mut self, name: &'static str) -> Result<BorrowedFd<'_>, Error> {
        let program: &mut PerfEvent = Self::program(&mut self.object, name)?;
        let loaded = if program.fd().is_ok() { Ok(()) } else { program.load() };
        loaded.and_then(|()| program.fd()).map(AsFd::as_fd).map_err(|error| Error::Program(name, error))
    }

    /// Loads the program that the sampling clock runs.
    pub fn sampler(&mut self) -> Result<BorrowedFd<'_>, Error> {
        self.perf_program(SAMPLE.0)
    }

    /// Loads the one for any other event.
    pub fn event_sampler(&mut self) -> Result<BorrowedFd<'_>, Error> {
        self.perf_program("sojourn_event")
    }

    fn descriptor(&self, name: &'static str) -> Result<OwnedFd, Error> {
        let loaded = self.object.program(name).ok_or(Error::Missing(name))?.fd();
        Ok(loaded.map_err(|error| Error::Program(name, error))?.as_fd().try_clone_to_owned()?)
    }

    /// Loads the probes' program for tracepoints, or that for kprobes and uprobes.
    pub fn perf_probe(&mut self, for_tracepoints: bool) -> Result<OwnedFd, Error> {
        let name = if for_tracepoints { "sojourn_point" } else { "sojourn_trap" };
        match for_tracepoints {
            true => self.with(name, |program: &mut TracePoint, _| program.load())?,
            false => self.with(name, |program: &mut KProbe, _| program.load())?,
        }
        self.descriptor(name)
    }

    /// Loads a copy of the probes' program for the entry or the exit of one of the kernel's functions.
    pub fn function_probe(&mut self, function: &str, is_exit: bool) -> Result<OwnedFd, Error> {
        let name = if is_exit { "sojourn_fexit" } else { "sojourn_fentry" };
        // This forgets the last copy, if there is one, which its own descriptor keeps.
        match is_exit {
            true => self.with(name, |it: &mut FExit, btf| (it.unload(), it.load(function, btf)).1)?,
            false => self.with(name, |it: &mut FEntry, btf| (it.unload(), it.load(function, btf)).1)?,
        }
        self.descriptor(name)
    }

    /// The map in which the programs find the `nth` counter's event for each CPU.
    pub fn counter_map(&self, nth: usize) -> Result<BorrowedFd<'_>, Error> {
        match self.object.map(&format!("counter{nth}")) {
            Some(Map::PerfEventArray(map)) => Ok(map.fd().as_fd()),
            _ => Err(Error::Missing("a counter's map")),
        }
    }

    pub fn finish_loading(&mut self) {
        self.btf = None;
    }

    pub fn take_map(&mut self, name: &'static str) -> Result<Map, Error> {
        self.object.take_map(name).ok_or(Error::Missing(name))
    }

    /// Runs the task iterator as its output is read.
    pub fn iterate(&mut self) -> Result<fs::File, Error> {
        const NAME: &str = VISIT.0;
        let program: &mut Iter = Self::program(&mut self.object, NAME)?;
        let link =
            program.attach().and_then(|id| program.take_link(id)).map_err(|error| Error::Program(NAME, error))?;
        Ok(link.into_file()?)
    }

    /// How often the kernel skipped a program because it was already running on that CPU.
    pub fn skipped_runs(&self) -> u64 {
        self.object.programs().filter_map(|(_, it)| fdinfo(it.fd().ok()?.as_fd(), "recursion_misses")).sum()
    }

    /// The kernel's memory for the programs, and for the maps that weren't taken yet.
    pub fn locked_bytes(&self) -> u64 {
        let of_programs = self.object.programs().filter_map(|(_, it)| fdinfo(it.fd().ok()?.as_fd(), "memlock"));
        let of_maps = self.object.maps().filter_map(|(_, map)| match map {
            Map::Array(it) | Map::HashMap(it) | Map::PerCpuArray(it) => fdinfo(it.fd().as_fd(), "memlock"),
            // Before Linux 6.4 that leaves out its pages.
            Map::RingBuf(it) => Some(it.info().ok()?.max_entries().into()),
            _ => None,
        });
        of_programs.chain(of_maps).sum()
    }
}

fn fdinfo(descriptor: BorrowedFd<'_>, field: &str) -> Option<u64> {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", descriptor.as_raw_fd())).ok()?;
    info.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')?.trim().parse().ok())
}
