//! Fills a window's profiles, once its frames have names. Some things only names tell: which waits are idle, and which
//! samples are an interrupt's.

mod idle;
mod ledger;
mod memory;
mod tail;

use crate::aggregate::{
    EventScale, Owner, RawWindow, SpanLink, StackId, StackKind, Stacks, ThreadTimes, Threads, TimeKind, Waited,
};
use crate::filter::UNDECIDED;
use crate::symbolize::{Location, kernel_stack};
use foldhash::HashMap;
use idle::{Classifier, Verdict, WindowClassifier};
use ledger::{Divisions, Tally};
use sojourn_capture::Basis;
use sojourn_config::IdleRules;
use sojourn_model::{
    Frame, FrameId, FrameKind, Labels, Link, Loss, Profile, ProfileKind, Value, Window, labels, link, probe,
};
use sojourn_runtimes::TaskState;

/// Once a window's stacks have this many frames, the rest go without their inlined calls.
const MAX_EXPANDED_FRAMES: usize = 8 << 20;
/// A waker or a predecessor that is no target.
const UNPROFILED: &str = "[not profiled]";

const UNUSED: u32 = u32::MAX;

fn scaled(amount: u64, part: u64, whole: u64) -> u64 {
    (u128::from(amount) * u128::from(part)).checked_div(whole.into()).unwrap_or(0) as u64
}

/// The labels of an interrupt that hit a process with these.
pub fn interrupt_of(process: &Labels) -> Labels {
    let kept = process.filter(|name| [labels::HOST_NAME, labels::NODE, UNDECIDED].contains(&name));
    let service = process.get(labels::SERVICE_NAME).unwrap_or_default();
    kept.with(labels::SERVICE_NAME, Frame::INTERRUPT).with(labels::INTERRUPTED_SERVICE, service)
}

struct Assembly<'a> {
    window: Window,
    frames: &'a [Location],
    stacks: &'a Stacks,
    /// For each profile and each of `frames`, where its ids begin in `ids`. `UNUSED` until it is used.
    starts: Vec<Vec<u32>>,
    ids: Vec<FrameId>,
    expanded: usize,
    processes: HashMap<u64, Labels>,
    thread_labels: HashMap<Threads, Labels>,
    classifier: WindowClassifier<'a>,
    tallies: HashMap<(Threads, TimeKind), Tally>,
}

/// One stack's value, within one span or outside all.
struct Sum<'a> {
    threads: &'a Threads,
    labels: &'a Labels,
    id: StackId,
    stack: &'a [u32],
    span: Option<SpanLink>,
    value: Value,
}

/// What is kept from window to window.
pub struct Assembler {
    classifier: Classifier,
    divisions: Divisions,
}

/// The entry of the ledger that such stacks explain.
fn spent_by(kind: &StackKind) -> Option<TimeKind> {
    match kind {
        StackKind::Cpu => Some(TimeKind::Cpu),
        StackKind::Event(nth) => Some(TimeKind::Event(*nth)),
        StackKind::Wait(_) | StackKind::QueuedBehind(..) => kind.waited().map(|waited| TimeKind::Wait(waited.wait)),
        _ => None,
    }
}

impl Assembler {
    pub fn new(rules: IdleRules) -> Self {
        Self { classifier: Classifier::new(rules), divisions: Divisions::default() }
    }

    /// `frames` has the names for `raw`'s frames, in their order.
    pub fn assemble(&mut self, raw: RawWindow, frames: &[Location]) -> Window {
        let RawWindow { window, stacks, times, labels: processes, events, clock_offset, .. } = raw;
        let classifier = self.classifier.start_window(frames, &stacks, &processes, window.span.duration());
        let (starts, (ids, thread_labels, tallies)) = (vec![Vec::new(); window.profiles.len()], Default::default());
        let mut assembly = Assembly {
            window,
            frames,
            stacks: &stacks,
            starts,
            ids,
            expanded: 0,
            processes,
            thread_labels,
            classifier,
            tallies,
        };
        assembly.survey();
        assembly.add_stacks(&times, &events, clock_offset);
        assembly.add_resident();
        assembly.add_tail(clock_offset);
        assembly.add_ledger(&times, &events, &mut self.divisions);
        assembly.window
    }
}

impl Assembly<'_> {
    /// Finds what must be known of the whole window before any one stack is added.
    fn survey(&mut self) {
        for ((Owner { threads, kind }, stack), value) in &self.stacks.sums {
            let Some(spent) = spent_by(kind) else { continue };
            self.tallies
                .entry((threads.clone(), spent))
                .or_default()
                .note(kind.waited().map(|it| it.basis), value.weight);
            if let &StackKind::Wait(waited) = kind
                && !waited.wait.reason.is_queued()
            {
                self.classifier.note_stack(threads.process, waited, *stack, value.weight);
            }
        }
        self.classifier.learn();
    }

    fn add_stacks(&mut self, times: &ThreadTimes, events: &[(ProfileKind, EventScale)], clock_offset: u64) {
        let stacks = self.stacks;
        for (key @ (Owner { threads, kind }, stack), &all) in stacks.all_sums() {
            let mut labels = self.labels(threads);
            if let StackKind::QueuedBehind(process, _) = kind {
                labels = labels.with(labels::PREDECESSOR_SERVICE, self.predecessor(*process));
            }
            for (span, value) in stacks.links.divide(key, all) {
                let sum = Sum { threads, labels: &labels, id: *stack, stack: stacks.get(*stack), span, value };
                match kind {
                    StackKind::Cpu => self.add_cpu(&sum),
                    StackKind::Event(nth) => {
                        let Some((kind, scale)) = events.get(*nth) else { continue };
                        let key = (threads.clone(), TimeKind::Event(*nth));
                        let weight = match scale {
                            EventScale::Factor(factor) => (value.weight as f64 * factor).round() as u64,
                            EventScale::ByThread => self.share_of_count(times, key, value.weight),
                        };
                        if weight > 0 {
                            self.add_sample(kind, labels.clone(), sum.stack, Value { weight, ..value });
                        }
                    }
                    StackKind::Probe(nth) => self.add_hits(*nth, &sum),
                    StackKind::Task(state) => self.add_task(*state, &sum),
                    StackKind::Memory(kind) => self.add(kind, labels.clone(), sum.stack, value),
                    StackKind::Leak(growing) => {
                        self.add(&ProfileKind::Leaks, labels.with(labels::SUBJECT, growing.name()), sum.stack, value)
                    }
                    StackKind::OomKill { time, limit } => self.add_kill(time.wrapping_add(clock_offset), *limit, &sum),
                    StackKind::Wait(_) | StackKind::QueuedBehind(..) => {
                        kind.waited().into_iter().for_each(|waited| self.add_wait(times, waited, &sum))
                    }
                    StackKind::Wakeup { waited, waker, waker_stack } => {
                        let waker_stack = (*waker_stack != StackId::UNOBSERVED).then(|| stacks.get(*waker_stack));
                        self.add_wakeup(*waited, waker.as_ref(), waker_stack, &sum);
                    }
                }
            }
        }
    }

    /// Its service, unless it is not yet known whether that may be told.
    fn predecessor(&self, process: u64) -> &str {
        match self.processes.get(&process).filter(|_| process != Threads::NOBODY.process) {
            Some(its) => {
                its.get(labels::SERVICE_NAME).filter(|_| its.get(UNDECIDED).is_none()).unwrap_or(Frame::UNKNOWN)
            }
            None => UNPROFILED,
        }
    }

    fn labels(&mut self, threads: &Threads) -> Labels {
        let new = || {
            let process = self.processes.get(&threads.process).cloned().unwrap_or_default();
            threads.name.as_ref().map(|name| process.with_label(name)).unwrap_or(process)
        };
        self.thread_labels.entry(threads.clone()).or_insert_with(new).clone()
    }

    fn profile(&mut self, kind: &ProfileKind) -> Option<&mut Profile> {
        self.window.profiles.iter_mut().find(|profile| profile.kind == *kind)
    }

    fn add(&mut self, kind: &ProfileKind, labels: Labels, stack: &[u32], value: Value) {
        self.add_joined(kind, labels, &[(stack, None)], value);
    }

    /// Adds a stack of several parts, leaf first. Each is followed by a frame of this name, if it has one.
    fn add_joined(&mut self, kind: &ProfileKind, labels: Labels, parts: &[(&[u32], Option<&str>)], value: Value) {
        let Some(index) = self.window.profiles.iter().position(|profile| profile.kind == *kind) else { return };
        let (profile, starts) = (&mut self.window.profiles[index], &mut self.starts[index]);
        starts.resize(self.frames.len(), UNUSED);
        let depth = |&at: &u32| self.frames[at as usize].frames.len();
        let length = |(part, marker): &(&[u32], Option<&str>)| {
            part.iter().map(depth).sum::<usize>() + usize::from(marker.is_some())
        };
        let mut stack: Vec<FrameId> = Vec::with_capacity(parts.iter().map(length).sum());
        for &(part, marker) in parts {
            // Beneath a script's function, an interpreter's frame without a name only hides whose time it is.
            let in_script = part.iter().rposition(|&at| self.frames[at as usize].is_php_or_ruby).unwrap_or(0);
            let is_shown =
                |&(nth, &at): &(usize, &u32)| nth >= in_script || !self.frames[at as usize].is_nameless_in_runtime;
            for (_, &at) in part.iter().enumerate().filter(is_shown) {
                let (frames, start) = (&self.frames[at as usize].frames, &mut starts[at as usize]);
                if *start == UNUSED {
                    *start = self.ids.len() as u32;
                    self.ids.extend(frames.iter().map(|frame| profile.intern(frame.clone())));
                }
                let skipped = if self.expanded < MAX_EXPANDED_FRAMES { 0 } else { frames.len() - 1 };
                if skipped > 0 {
                    self.window.health.lose(Loss::DebugInfo, 1);
                }
                stack.extend(&self.ids[*start as usize..][skipped..frames.len()]);
            }
            stack.extend(marker.map(|name| profile.intern(Frame::named(name, FrameKind::User))));
        }
        self.expanded += stack.len();
        // A run of nameless kernel frames tells no more than one does.
        let is_nameless = |frame: &Frame| frame.kind == FrameKind::Kernel && &*frame.name == Frame::UNKNOWN;
        stack.dedup_by(|a, b| a == b && is_nameless(profile.frame(*a)));
        profile.add(labels, stack, value);
    }

    /// Gives whether it is an interrupt's.
    fn add_sample(&mut self, kind: &ProfileKind, labels: Labels, stack: &[u32], value: Value) -> bool {
        let interrupt = kernel_stack::interrupt(stack, self.frames);
        let labels = if interrupt.is_some() { interrupt_of(&labels) } else { labels };
        self.add(kind, labels, interrupt.unwrap_or(stack), value);
        interrupt.is_some()
    }

    fn add_cpu(&mut self, sum: &Sum<'_>) {
        let span = sum.span.map(|span| span.link);
        let is_interrupt = self.add_sample(&ProfileKind::Cpu, link::with(sum.labels, span), sum.stack, sum.value);
        let (part, span) = if is_interrupt { (TimeKind::Interrupt, None) } else { (TimeKind::Cpu, span) };
        self.tallies.entry((sum.threads.clone(), TimeKind::Cpu)).or_default().add(part, span, sum.value.weight);
    }

    fn add_hits(&mut self, nth: usize, sum: &Sum<'_>) {
        let labels = sum.labels.with(labels::PROBE_NAME, &self.window.probes[nth]);
        let stack = kernel_stack::without_probe(sum.stack, self.frames);
        self.add(&ProfileKind::event(probe::PROFILE), labels, stack, sum.value);
    }

    /// With its span. A thread that awaits work is in none, whatever span it has left behind, and the same holds for
    /// its time in the run queue after that wait.
    fn classify(
        &mut self,
        process: u64,
        waited: Waited,
        stack: StackId,
        span: Option<SpanLink>,
    ) -> (Verdict, Option<Link>) {
        let mut judge = |waited| self.classifier.judge(process, waited, stack, span.is_some());
        let verdict = judge(waited);
        let mut is_stale =
            |span: &SpanLink| verdict.wait.idle || span.after.is_some_and(|before| judge(before).wait.idle);
        (verdict, span.filter(|span| !is_stale(span)).map(|span| span.link))
    }

    fn add_wait(&mut self, times: &ThreadTimes, waited: Waited, sum: &Sum<'_>) {
        let ((verdict, span), value) = (self.classify(sum.threads.process, waited, sum.id, sum.span), sum.value);
        let key = (sum.threads.clone(), TimeKind::Wait(waited.wait));
        let unobserved = times.get(&key).filter(|_| waited.basis != Basis::Exact).map_or(0, |it| it.unobserved_nanos);
        let tally = self.tallies.entry(key).or_default();
        tally.add(TimeKind::Wait(verdict.wait), span, value.weight);
        let value = Value { weight: value.weight + scaled(unobserved, value.weight, tally.scalable), ..value };
        let stack = kernel_stack::of_wait(sum.stack, self.frames);
        self.add(&ProfileKind::OffCpu, link::with(&verdict.label(sum.labels), span), stack, value);
    }

    fn add_task(&mut self, state: TaskState, sum: &Sum<'_>) {
        let (verdict, workload) = (self.classifier.judge_task(state, sum.id), sum.labels.workload());
        // A goroutine inherits its creator's labels, so an idle one's span is a stale one.
        let span = sum.span.filter(|_| !verdict.wait.idle).map(|span| span.link);
        self.add(&ProfileKind::Tasks, link::with(&verdict.label(sum.labels), span), sum.stack, sum.value);
        let nanos = self.window.usage.entry(workload).or_default().task_nanos.entry(verdict.wait).or_default();
        *nanos = nanos.saturating_add(sum.value.weight);
    }

    /// `waker_stack` is `None` if none was taken for the wait's site.
    fn add_wakeup(&mut self, waited: Waited, waker: Option<&Threads>, waker_stack: Option<&[u32]>, sum: &Sum<'_>) {
        let (verdict, span) = self.classify(sum.threads.process, waited, sum.id, sum.span);
        let wakers = kernel_stack::from("try_to_wake_up", waker_stack.unwrap_or_default(), self.frames);
        let known =
            waker.filter(|threads| self.processes.contains_key(&threads.process)).map(|threads| self.labels(threads));
        let name = |label| known.as_ref().and_then(|its| its.get(label)).unwrap_or(Frame::UNKNOWN);
        let (service, thread, wakers) = match kernel_stack::interrupt(wakers, self.frames) {
            Some(interrupt) => (Frame::INTERRUPT, Frame::INTERRUPT, interrupt),
            None if waker_stack.is_none() => (Frame::UNOBSERVED, Frame::UNOBSERVED, wakers),
            None if wakers.is_empty() => (Frame::LOST, Frame::LOST, wakers),
            None if kernel_stack::is_nameless(wakers, self.frames) => (Frame::UNKNOWN, Frame::UNKNOWN, &[][..]),
            // Its stack would leave in another's profile, before it is known whether it may.
            None if known.as_ref().is_some_and(|its| its.get(UNDECIDED).is_some()) => {
                (Frame::UNKNOWN, Frame::UNKNOWN, &[][..])
            }
            None if known.is_none() => (UNPROFILED, UNPROFILED, &[][..]),
            None => (name(labels::SERVICE_NAME), name(labels::THREAD_NAME), wakers),
        };
        let marker = match service == thread {
            true => format!("{}{}]", Frame::WOKEN_BY, service.trim_matches(['[', ']'])),
            false => format!("{}{service}, thread {thread}]", Frame::WOKEN_BY),
        };
        let labels = verdict.label(&link::with(sum.labels, span)).with(labels::WAKER_SERVICE, service);
        let woken = kernel_stack::of_wait(sum.stack, self.frames);
        self.add_joined(&ProfileKind::Wakeups, labels, &[(wakers, Some(&marker)), (woken, None)], sum.value);
    }
}
