//! The aggregator thread: follows processes, has their stacks unwound, and sums up each window.

mod close;
mod inspected;
mod keys;
mod links;
mod memory;
mod open_waits;
mod samples;
mod selection;
mod stacks;
mod sums;
mod thread_names;
mod totals;
mod wait_log;
mod wakers;
mod weights;
mod window;

pub use keys::{Owner, SlowEvent, SpanLink, StackId, StackKind, ThreadTimes, Threads, TimeKind, TimeSum, Waited};
pub use stacks::Stacks;
pub use wait_log::{Ending, SampledWait, SampledWaker, ThreadId};
pub use window::{EventScale, Output, RawWindow};

use crate::drain::queue::{Consumer, Fate, Message};
use crate::filter::ProcessFilter;
use crate::inspect::{Coverage, Inspector};
use crate::probes::Prober;
use crate::unwind::{self, Catalog, RuntimeStatuses, Scheduler};
use memory::MemoryLevels;
use open_waits::OpenWaits;
use samples::PendingSample;
use selection::Selection;
use sojourn_binary::Files;
use sojourn_capture::method::{ProcessEvents, Sampler, Totals};
use sojourn_capture::{Basis, Event, KernelCode, Method, Options, ProcessMaps, Target, Thread, thread_cpu_nanos};
use sojourn_config::MAX_SAMPLED_EVENTS;
use sojourn_debuginfod::Debuginfod;
use sojourn_model::{Awaited, Change, Value, Wait};
use sojourn_process::{Admission, Process, Table};
use sojourn_spans::Spans;
use sojourn_symbols::RuntimeCode;
use std::sync::mpsc::{RecvTimeoutError, Sender, SyncSender};
use std::time::{Duration, Instant};
use std::{rc::Rc, sync::Arc};
use sums::Sums;
use thread_names::ThreadNames;
use wakers::Wakers;

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// How long it waits for the workers before it goes on with the next events.
const UNWIND_TIMEOUT: Duration = Duration::from_millis(50);
/// Between two looks at work that goes on without events.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// A window's end waits no longer for its stacks.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);
/// So many more processes than usual.
const BURST: usize = 1000;

fn time(nanos: u64) -> Value {
    Value { samples: 0, weight: nanos }
}

/// All that an aggregator is made from. Unlike that, it can move to another thread.
pub struct Setup {
    pub options: Options,
    pub method: Method,
    pub maps: ProcessMaps,
    /// The names of `Activity::counts`.
    pub counted_events: Vec<Arc<str>>,
    pub idle_after: Duration,
    pub filter: Arc<ProcessFilter>,
    pub files: Files,
    pub prober: Option<Prober>,
    pub runtimes: RuntimeStatuses,
    /// Whether runtimes name their frames.
    pub names_runtime_frames: bool,
    pub debuginfod: Option<Debuginfod>,
}

pub struct Aggregator {
    table: Table,
    scheduler: Scheduler,
    spans: Spans,
    inspector: Inspector,
    memory: MemoryLevels,
    /// Of the tasks and heaps in this window.
    coverage: Coverage,
    maps: ProcessMaps,
    kernel_code: RuntimeCode,
    /// Samples that wait to be unwound, oldest first.
    pending: Vec<PendingSample>,
    open_waits: OpenWaits,
    wakers: Wakers,
    thread_names: ThreadNames,
    sums: Sums,
    /// The weight of each event's samples in this window, also of tasks that are no targets.
    sampled_events: [u64; MAX_SAMPLED_EVENTS],
    sheds_syscalls: bool,
    sheds_wait_stacks: bool,
    /// Whether a process is read before a stack has shown that it is selected.
    looks_ahead: bool,
    most_processes: usize,
    /// When the window closes.
    drops_caches: bool,
    /// The symbolizer has a clone while it names orphans.
    orphans_token: Arc<()>,
    target: Target,
    method: Method,
    own_pid: u32,
    period_nanos: u64,
    idle_after: Duration,
    counted_events: Vec<Arc<str>>,
    prober: Option<Prober>,
    /// So many of the first probes are HotSpot's allocations.
    allocation_probes: usize,
    probe_names: Vec<Arc<str>>,
    debuginfod: Option<Debuginfod>,
}

impl Aggregator {
    /// Reads the processes that are there already.
    pub fn new(setup: Setup) -> Self {
        let Setup { options, method, files, filter, .. } = setup;
        let target = options.target.clone();
        let admission = Admission {
            launcher: if let Target::LaunchedBy(tid) = target { Some(tid) } else { None },
            admits: Box::new(move |pid| method.process_events == ProcessEvents::OfTargets || target.admits(pid)),
            hears_changes: method.process_events != ProcessEvents::Absent,
            names_threads: method.sampler != Sampler::Bpf || !options.events.is_empty(),
        };
        let (pool, frame_pointers_only) = (files.pool.clone(), options.frame_pointers_only);
        let cpus = sojourn_capture::online_cpus().map_or(1, |cpus| cpus.len());
        let mut this = Self {
            spans: Spans::new(pool.clone()),
            inspector: Inspector::new(&options, cpus, setup.idle_after, setup.runtimes.clone()),
            memory: MemoryLevels::default(),
            coverage: Coverage::default(),
            scheduler: Scheduler::new(unwind::Settings {
                pool,
                frame_pointers_only,
                catalog: setup.names_runtime_frames.then(|| Catalog::new(setup.runtimes)),
            }),
            table: Table::new(files, admission),
            maps: setup.maps,
            kernel_code: RuntimeCode::default(),
            pending: Vec::new(),
            open_waits: OpenWaits::default(),
            wakers: Wakers::default(),
            thread_names: ThreadNames::default(),
            looks_ahead: !filter.selects(),
            sums: Sums::new(Selection::new(filter)),
            sampled_events: Default::default(),
            sheds_syscalls: false,
            sheds_wait_stacks: false,
            most_processes: 0,
            drops_caches: false,
            orphans_token: Arc::default(),
            method,
            own_pid: std::process::id(),
            period_nanos: options.period_nanos,
            idle_after: setup.idle_after,
            counted_events: setup.counted_events,
            prober: setup.prober,
            allocation_probes: options.probes.allocations,
            probe_names: options.probes.specs.iter().map(|spec| spec.name.clone()).collect(),
            debuginfod: setup.debuginfod,
            target: options.target,
        };
        for pid in
            this.target.present_processes().into_iter().filter(|_| method.process_events != ProcessEvents::Absent)
        {
            let process = this.table.find(pid, 0);
            this.inspector.last_old_process = process.id;
            if this.looks_ahead {
                this.inspector.notice(&process);
            }
            if this.looks_ahead && process.has_file(unwind::is_likely_runtime) {
                this.scheduler.expect_runtime(&process);
            }
            let may_publish =
                !matches!(this.target, Target::Everything) || process.survey_of_context().flatten().is_some();
            if this.looks_ahead && may_publish {
                this.spans.expect(&process, 0);
            }
        }
        this
    }

    /// Returns once the queue or the symbolizer is gone.
    pub fn run(mut self, queue: &Consumer, output: &SyncSender<Output>) {
        let mut sleepers_wanted = None::<(Sender<()>, Instant)>;
        let mut next_sweep = Instant::now();
        queue.set_living_processes(self.table.size());
        self.advance(Duration::ZERO);
        loop {
            let timeout = match sleepers_wanted {
                Some(_) => Some(Duration::ZERO),
                None => self
                    .scheduler
                    .is_active()
                    .then_some(POLL_INTERVAL)
                    .or(self.spans.timeout())
                    .or(self.inspector.timeout()),
            };
            let (message, start) = (queue.receive(timeout), thread_cpu_nanos());
            let (mut taken, mut swept_to, mut is_charged) = (0, None, false);
            match message {
                Ok(Message::Events { events, bytes, horizon }) => {
                    // The budget is for what capture can cut, which a window's totals aren't.
                    is_charged = events.iter().all(|event| !matches!(event, Event::OpenWait(_) | Event::Calls(_)));
                    events.into_iter().for_each(|event| self.accept(event));
                    (taken, swept_to) = (bytes, horizon);
                }
                Ok(Message::ReadSleepers(reply)) => sleepers_wanted = Some((reply, Instant::now())),
                Ok(Message::ShedWaitStacks) => self.sheds_wait_stacks = true,
                Ok(Message::Close(end)) => {
                    self.await_pending(queue, end.fate);
                    let (is_delivered, window) = (end.fate != Fate::Discarded, self.close(*end));
                    if is_delivered && output.send(Output::Window(window.into())).is_err() {
                        return;
                    }
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if sleepers_wanted.is_some() {
                self.read_sleepers();
            }
            // Further batches follow at once, and a job that hangs mustn't make each of them wait.
            self.advance(if taken > 0 && swept_to.is_none() { Duration::ZERO } else { UNWIND_TIMEOUT });
            queue.release(taken, self.scheduler.pending_bytes());
            queue.charge_unwinding(
                self.scheduler.take_cpu_nanos() + if is_charged { thread_cpu_nanos() - start } else { 0 },
            );
            if sleepers_wanted
                .take_if(|(_, since)| self.open_waits.are_read() || since.elapsed() > CLOSE_TIMEOUT)
                .is_some()
            {
                self.open_waits.stop_reading();
            }
            if let Some(horizon) = swept_to.filter(|_| Instant::now() >= next_sweep) {
                self.sweep(horizon, output);
                queue.set_living_processes(self.table.living_count());
                next_sweep = Instant::now() + SWEEP_INTERVAL;
            }
            let for_sweep = self.table.needs_sweep().then_some(SWEEP_INTERVAL / 2);
            queue.set_drain_interval(self.scheduler.drain_interval().or(for_sweep));
        }
    }

    /// Waits for the window's last stacks, unless one hangs while the next window's events pile up.
    fn await_pending(&mut self, queue: &Consumer, fate: Fate) {
        let start = Instant::now();
        while !self.pending.is_empty() && start.elapsed() < CLOSE_TIMEOUT {
            self.advance(UNWIND_TIMEOUT);
            queue.release(0, self.scheduler.pending_bytes());
            if fate == Fate::Delivered && self.scheduler.is_stalled() && queue.is_half_full() {
                return;
            }
        }
    }

    /// Does what the last events call for: in the kernel's maps, on the workers and at debuginfod.
    fn advance(&mut self, timeout: Duration) {
        self.sums.selection.update_exclusions(&mut self.maps);
        self.spans.update_recipes(&mut self.maps, |pid| self.table.is_leaving(pid));
        let is_current = |process: &Process| self.table.living(process.pid).is_some_and(|it| it.id == process.id);
        self.inspector.advance(|it| is_current(it) && !self.table.is_gone(it.pid) && self.sums.selection.includes(it));
        self.scheduler.run(&mut self.maps, timeout);
        self.add_unwound();
        self.sums.stacks.arrivals.retain(|binary| {
            let Some((debuginfod, binary)) = self.debuginfod.as_ref().zip(binary.upgrade()) else { return false };
            // It may yet turn out to have a debug file here.
            let is_undecided = binary.is_searched();
            debuginfod.wish(&binary);
            is_undecided
        });
    }

    fn accept(&mut self, event: Event) {
        match event {
            Event::Change { time, change } => self.apply(time, change),
            Event::Stack(stack) => self.accept_stack(stack.0, stack.1),
            Event::Activity(activity) => self.add_activity(&activity),
            Event::OpenWait(open) => self.open_waits.claim(open, !self.sheds_wait_stacks),
            Event::Calls(_) if self.sheds_syscalls => {}
            Event::Calls(calls) => self.add_calls(*calls),
            Event::LongerCall { tid, since, nanos } => _ = self.sums.stacks.longer_calls.insert((tid, since), nanos),
            Event::ProbeHits(hits) => self.add_hits(&hits),
            Event::LostProbeStacks { nth, hits } if nth < self.allocation_probes => {
                self.sums.health.lose(sojourn_model::Loss::AllocationSample, hits)
            }
            Event::LostProbeStacks { nth, hits } => {
                let owner = Owner { threads: Threads::NOBODY, kind: StackKind::Probe(nth) };
                self.sums.add_without_process(owner, StackId::LOST, None, Value { samples: 0, weight: hits });
            }
            Event::KernelCode(KernelCode { address, length, name: Some(name) }) => {
                self.kernel_code.add(address, length, &name)
            }
            Event::KernelCode(KernelCode { address, .. }) => self.kernel_code.remove(address),
        }
    }

    fn apply(&mut self, time: u64, change: Change) {
        match (&self.prober, &change) {
            (Some(prober), Change::Map { pid, region }) => prober.notice(*pid, region),
            (Some(prober), Change::Gap) => prober.notice_gap(),
            _ => {}
        }
        let may_have_runtime = self.scheduler.expected_after(&change).filter(|_| self.looks_ahead);
        let may_publish = self.spans.expected_after(&change).filter(|_| self.looks_ahead);
        self.table.apply(time, change);
        if let Some(process) = may_publish.and_then(|pid| self.table.living(pid)) {
            self.spans.expect(&process, time);
            self.inspector.notice(&process);
        }
        may_have_runtime
            .and_then(|pid| self.table.living(pid))
            .inspect(|process| self.scheduler.expect_runtime(process));
    }

    fn process(&mut self, thread: &Thread) -> Rc<Process> {
        self.table.find_for_labels(thread.image.pid, thread.image.time)
    }

    fn process_with_mappings(&mut self, thread: &Thread) -> Rc<Process> {
        let process = self.table.find(thread.image.pid, thread.image.time);
        // Without BPF, nothing tells of a move to another cgroup.
        if self.method.totals == Totals::Absent && !self.sums.selection.has_seen(&process) {
            process.check_cgroups(None);
        }
        process
    }

    fn threads(&mut self, process: &Process, thread: &Thread) -> Threads {
        Threads { process: process.id, name: thread.name.map(|name| self.thread_names.label(&name)) }
    }

    fn add(
        &mut self,
        process: &Rc<Process>,
        thread: &Thread,
        kind: StackKind,
        stack: StackId,
        span: Option<SpanLink>,
        value: Value,
    ) {
        let is_shed =
            self.sheds_wait_stacks && !matches!(kind, StackKind::Cpu | StackKind::Event(_) | StackKind::Memory(_));
        if value.weight > 0 && !is_shed {
            let threads = self.threads(process, thread);
            self.sums.add(process, Owner { threads, kind }, stack, span, value);
        }
    }

    fn waited(&self, wait: Wait, awaited: Awaited, nanos: u64) -> Waited {
        Waited { wait, awaited, is_long: Duration::from_nanos(nanos) >= self.idle_after, basis: Basis::Exact }
    }

    /// Lets go of what ended processes held. All events up to `horizon` have been accepted.
    fn sweep(&mut self, horizon: u64, output: &SyncSender<Output>) {
        let now = sojourn_abi::now();
        self.table.sweep(now, horizon);
        self.scheduler.sweep(&mut self.maps, now);
        self.spans.sweep();
        self.add_ended_runtimes();
        self.wakers.forget_old(horizon);
        // Rules and names that were read amid a burst of processes lie scattered over all the pages that it took.
        self.most_processes = self.most_processes.max(self.table.size());
        if self.most_processes > BURST + 2 * self.table.size() {
            self.drops_caches = true;
            self.most_processes = self.table.size();
        }
        // An ended container's mounts needn't wait for the window's end. One batch at a time leaves room for windows.
        if Arc::strong_count(&self.orphans_token) == 1 {
            let frames = self.sums.stacks.take_orphans();
            if !frames.is_empty() {
                let _noticed_at_close = output.send(Output::Orphans { frames, token: self.orphans_token.clone() });
            }
        }
    }
}
