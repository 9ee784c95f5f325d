//! Adds each event to the current window.

mod stacks;
mod totals;

use crate::idle::{Ending, SampledWait};
use crate::judge::Judge;
use crate::links::Mark;
use crate::open_waits::{Debt, OpenWaits};
use crate::probes::Prober;
use crate::raw::{Closed, EventScale, Owner, RawFrame, Stacks, Threads, Waited, What};
use crate::runtimes::{self, Runtimes};
use crate::selection::Selection;
use crate::sums::{LOST, Sums, Totals};
use crate::wakers::Wakers;
use crate::{walker::Walker, weights};
use sojourn_binary::Files;
use sojourn_capture::{Basis, Capture, Event, EventTotal, Method, Options, SiteId, Target, Thread};
use sojourn_config::MAX_SAMPLED_EVENTS;
use sojourn_model::labels::SERVICE_NAME;
use sojourn_model::{
    Awaited, Change, Count, Frame, Labels, Loss, ProfileKind, Shed, Signal, Value, Wait, Window, text,
};
use sojourn_process::{Admission, Process, Table};
use sojourn_spans::Spans;
use std::{collections::HashMap, rc::Rc, sync::Arc, time::Duration};

/// A stack, and the span that it lies within.
type Marked<'a> = (&'a [RawFrame], Option<Mark>);

fn time(nanos: u64) -> Value {
    Value { samples: 0, weight: nanos }
}

pub struct Recorder {
    table: Table,
    walker: Walker,
    spans: Spans,
    looks_ahead: bool,
    open_waits: OpenWaits,
    wakers: Wakers,
    sums: Sums,
    target: Target,
    method: Method,
    period_nanos: u64,
    idle_after: Duration,
    counted_events: Vec<Arc<str>>,
    /// The weight of each event's samples in this window, also of tasks that are no targets.
    sampled_events: [u64; MAX_SAMPLED_EVENTS],
    prober: Option<Prober>,
    probe_names: Vec<Arc<str>>,
    shed: Shed,
}

impl Recorder {
    pub fn new(
        options: &Options,
        idle_after: Duration,
        judge: Arc<Judge>,
        capture: &Capture,
        files: Files,
        prober: Option<Prober>,
        board: Option<runtimes::Board>,
    ) -> Self {
        let (target, method) = (options.target.clone(), capture.method());
        let admission = Admission {
            launcher: if let Target::LaunchedBy(tid) = target { Some(tid) } else { None },
            admits: Box::new(move |pid| method.only_targets_are_followed || target.admits(pid)),
            hears_changes: method.follows_processes,
            names_threads: method.perf_ring || !options.events.is_empty(),
        };
        let mut walker = Walker::new(files.pool.clone(), options.frame_pointers_only, board);
        // Otherwise a process is read only once a stack has shown that it is selected.
        let looks_ahead = !judge.selects();
        let mut spans = Spans::new(files.pool.clone());
        let mut table = Table::new(files, admission);
        for pid in options.target.present_processes().into_iter().filter(|_| method.follows_processes) {
            let process = table.find(pid, 0);
            if looks_ahead && process.has_file(runtimes::is_likely) {
                walker.runtimes.expect(&process);
            }
            if looks_ahead
                && (!matches!(options.target, Target::Everything) || process.survey_of_context().flatten().is_some())
            {
                spans.expect(&process, 0);
            }
        }
        let (open_waits, wakers) = Default::default();
        Self {
            table,
            walker,
            spans,
            looks_ahead,
            open_waits,
            wakers,
            sums: Sums::new(Selection::new(judge)),
            idle_after,
            shed: Shed::Nothing,
            counted_events: capture.counted_events(),
            sampled_events: Default::default(),
            prober,
            probe_names: options.probes.specs.iter().map(|spec| spec.name.clone()).collect(),
            target: options.target.clone(),
            method,
            period_nanos: options.period_nanos,
        }
    }

    pub fn record(&mut self, event: Event<'_>) {
        match event {
            Event::Change { time, change } => {
                match (&self.prober, &change) {
                    (Some(prober), Change::Map { pid, region }) => prober.notice(*pid, region),
                    (Some(prober), Change::Gap) => prober.notice_gap(),
                    _ => {}
                }
                let expected = self.runtimes().expected_after(&change).filter(|_| self.looks_ahead);
                let may_publish = self.spans.expected_after(&change).filter(|_| self.looks_ahead);
                self.table.apply(time, change);
                may_publish.and_then(|pid| self.table.living(pid)).inspect(|process| self.spans.expect(process, time));
                expected.and_then(|pid| self.table.living(pid)).inspect(|process| self.runtimes().expect(process));
            }
            Event::Stack(cause, snapshot) => self.record_stack(cause, &snapshot),
            Event::Activity(activity) => self.record_activity(*activity),
            Event::OpenWait(open) => self.open_waits.claim(open),
            Event::Calls(_) if self.shed >= Shed::Syscalls => {}
            Event::Calls(calls) => self.record_calls(calls),
            Event::LongerCall { tid, since, nanos } => _ = self.sums.stacks.longer_calls.insert((tid, since), nanos),
            Event::ProbeHits(hits) => self.record_hits(&hits),
            Event::LostProbeStacks { nth, hits } => {
                let owner = Owner { threads: Threads::NOBODY, what: What::Probe(nth) };
                self.sums.add_without_process(owner, LOST, Value { samples: 0, weight: hits });
            }
            Event::KernelCode(code) => self.walker.note(&code),
        }
    }

    pub fn probe_names(&self) -> &[Arc<str>] {
        &self.probe_names
    }

    pub fn shed(&self) -> Shed {
        self.shed
    }

    /// Call it after each window, and only then.
    pub fn start_window(&mut self, shed: Shed) {
        self.shed = shed;
        if shed >= Shed::Caches {
            self.walker.forget();
        }
    }

    /// Those of the open window.
    pub fn stacks(&mut self) -> &mut Stacks {
        &mut self.sums.stacks
    }

    pub fn runtimes(&mut self) -> &mut Runtimes {
        &mut self.walker.runtimes
    }

    /// Tells the kernel where processes publish their spans. Call it after each round.
    pub fn tell_of_spans(&mut self, capture: &mut Capture) {
        self.spans.tell(capture, |pid| self.table.is_leaving(pid));
    }

    /// How soon the next round must be.
    pub fn patience(&self) -> Option<Duration> {
        self.walker.runtimes.patience().into_iter().chain(self.spans.patience()).min()
    }

    pub fn selection(&mut self) -> &mut Selection {
        &mut self.sums.selection
    }

    fn process(&mut self, thread: &Thread) -> Rc<Process> {
        let process = self.table.find(thread.image.pid, thread.image.time);
        // Without BPF, nothing tells of a move to another cgroup.
        if !self.method.reports_activity && !self.sums.has(&process) && !self.sums.selection.has_judged(&process) {
            process.check_cgroups(None);
        }
        process
    }

    fn threads(process: &Process, thread: &Thread) -> Threads {
        let name = match &thread.name {
            Some(name) => Some(text::clean(text::until_nul(name), text::MAX_LABEL)),
            None => process.thread_name(thread.tid),
        };
        Threads { process: process.id, name }
    }

    fn add(&mut self, process: &Rc<Process>, thread: &Thread, what: What, frames: &[RawFrame], value: Value) {
        self.add_marked(process, thread, what, (frames, None), value);
    }

    fn add_marked(&mut self, process: &Rc<Process>, thread: &Thread, what: What, stack: Marked<'_>, value: Value) {
        let is_shed = self.shed >= Shed::WaitStacks && !matches!(what, What::Cpu | What::Event(_));
        if value.weight > 0 && !is_shed {
            self.sums.add(process, Owner { threads: Self::threads(process, thread), what }, stack, value);
        }
    }

    fn waited(&self, wait: Wait, awaited: Awaited, nanos: u64) -> Waited {
        Waited { wait, awaited, is_long: Duration::from_nanos(nanos) >= self.idle_after, basis: Basis::Exact }
    }

    /// `count` is of all that was sampled, by the kernel's counter.
    fn scale_to_count(&mut self, nth: usize, count: u64, includes_others: bool) -> EventScale {
        match std::mem::take(&mut self.sampled_events[nth]) {
            0 if !includes_others && count > 0 => {
                let owner = Owner { threads: Threads::NOBODY, what: What::Event(nth) };
                let value = Value { samples: 0, weight: count };
                self.sums.add_without_process(owner, &[RawFrame::Marker(Frame::UNSAMPLED)], value);
                EventScale::Factor(1.0)
            }
            sampled => EventScale::Factor(count as f64 / sampled.max(1) as f64),
        }
    }

    pub fn sweep(&mut self, now: u64) {
        self.table.sweep(now);
        self.walker.note_processes(self.table.size());
        self.walker.runtimes.sweep(now);
        self.spans.sweep();
        self.wakers.forget_old(now);
    }

    /// Reads the stack of each open wait that no earlier window has read. Drain the kernel once more afterwards, to
    /// learn which of those threads ran meanwhile.
    pub fn read_open_waits(&mut self) {
        let mut open_waits = std::mem::take(&mut self.open_waits);
        for Debt { open, frames, link, .. } in open_waits.debts().filter(|debt| debt.link.is_none()) {
            let process = self.process(&open.snapshot.thread);
            if self.selection().excludes(&process, &open.snapshot.thread) {
                continue;
            }
            if frames.is_none() {
                let (found, end) = self.walker.sleepers_frames(&process, &mut open.snapshot, open.stack);
                self.sums.health.add(Count::Stacks(Signal::OffCpu, end), 1);
                *frames = Some(found.into());
            }
            *link = open.stack.map_or(Some(None), |_| self.spans.of_sleeper(&process, &open.snapshot));
            open.snapshot.user = None;
        }
        self.open_waits = open_waits;
    }

    /// Completes `window`, which has its time, its empty profiles and the kernel's losses, and starts a new one.
    pub fn close(
        &mut self,
        mut window: Window,
        events: Vec<(ProfileKind, EventTotal)>,
        site_nanos: &HashMap<SiteId, u64>,
        clock_offset: u64,
    ) -> Closed {
        for Debt { open, nanos, frames, link } in self.open_waits.settle() {
            let (thread, length) = (&open.snapshot.thread, open.until.saturating_sub(open.since));
            let (process, waited) = (self.process(thread), self.waited(open.wait, open.awaited, length));
            let stack = (frames.as_deref().unwrap_or(LOST), link.flatten().map(Mark::from));
            self.add_marked(&process, thread, What::Wait(waited), stack, time(nanos));
            // Only its first window has anything to learn from it.
            if let Some(stack) = (nanos == length).then(|| self.sums.stacks.log_stack(stack.0)).flatten() {
                let thread = (process.id, thread.tid);
                self.sums.stacks.log.waits.push(SampledWait {
                    thread,
                    waited,
                    ending: Ending::Open,
                    stack,
                    waker: None,
                });
            }
        }
        let scale = |(nth, (kind, total))| match total {
            EventTotal::Sampled { running_share: share } => {
                (kind, EventScale::Factor(if share > 0.0 { share.recip() } else { 1.0 }))
            }
            EventTotal::ByThread => (kind, EventScale::Ledger),
            EventTotal::Counted { count, includes_others } => (kind, self.scale_to_count(nth, count, includes_others)),
        };
        let events = events.into_iter().enumerate().map(scale).collect();
        let Totals { mut stacks, health, ledger, labels, by_workload } = self.sums.close();
        weights::scale(&mut stacks, site_nanos, &ledger, self.method.has_wakers);
        let doubts;
        (window.usage, (window.rules, doubts)) = (by_workload, self.selection().end_window());
        // BPF says which thread lost a sample, but perf's ring only says how many were lost.
        match window.health.lost(Loss::CpuSample) {
            samples if samples == 0 || !self.method.perf_ring => {}
            _ if self.method.samples_strangers => {
                let on_cpu = window.profiles.iter_mut().filter(|profile| profile.kind == ProfileKind::Cpu);
                on_cpu.for_each(|profile| {
                    profile
                        .notes
                        .push("samples were lost, and not all need be the target's, so its total is too low".into())
                });
            }
            samples => {
                let (nobody, weight) =
                    (Owner { threads: Threads::NOBODY, what: What::Cpu }, samples * self.period_nanos);
                let its = Labels::from_iter([(SERVICE_NAME, Frame::UNKNOWN)]);
                window.usage.entry(its).or_default().cpu_nanos += if self.method.exact_cpu_time { 0 } else { weight };
                let _always_fits = stacks.add(nobody, LOST, Value { samples, weight });
            }
        }
        window.health.merge(&health);
        window.health.lose(Loss::RuntimeFrames, self.runtimes().take_short_stacks());
        self.table.count_losses(&mut window.health);
        self.spans.count_losses(&mut window.health);
        Closed { window, stacks, ledger, labels, events, clock_offset, doubts, is_last: false, sheds_caches: false }
    }
}
