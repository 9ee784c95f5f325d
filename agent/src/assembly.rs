//! Fills a window's profiles, once its frames have names. Some things only names tell: which waits are idle, and which
//! samples are an interrupt's.

mod ledger;

use crate::idle::{Classifier, Verdict, WindowClassifier};
use crate::links::Mark;
use crate::raw::{Closed, EventScale, Ledger, Owner, Spent, Stacks, Threads, Waited, What};
use crate::{holding::HELD, kernel_stack};
use foldhash::HashMap;
use ledger::{Divisions, Tally};
use sojourn_capture::{Basis, Slow};
use sojourn_config::IdleRules;
use sojourn_model::{
    Exemplar, Frame, FrameId, FrameKind, Labels, Link, Loss, Profile, ProfileKind, Value, Window, errno, labels, link,
    probe, slowest,
};

/// Once a window's stacks have this many frames, the rest go without their inlined calls.
const MAX_EXPANDED_FRAMES: usize = 8 << 20;
/// A waker or a predecessor that is no target.
const STRANGER: &str = "[not profiled]";

fn scaled(amount: u64, part: u64, whole: u64) -> u64 {
    (u128::from(amount) * u128::from(part)).checked_div(whole.into()).unwrap_or(0) as u64
}

/// The labels of an interrupt that hit a process with these.
pub fn interrupt_of(process: &Labels) -> Labels {
    let kept = process.filter(|name| [labels::HOST_NAME, labels::NODE, HELD].contains(&name));
    let service = process.get(labels::SERVICE_NAME).unwrap_or_default();
    kept.with(labels::SERVICE_NAME, Frame::INTERRUPT).with(labels::INTERRUPTED_SERVICE, service)
}

struct Assembly<'a> {
    window: Window,
    frames: &'a [Vec<Frame>],
    /// For each profile, the ids that it has given to each of `frames`.
    ids: Vec<Vec<Vec<FrameId>>>,
    expanded: usize,
    processes: HashMap<u64, Labels>,
    classifier: WindowClassifier<'a>,
    clock_offset: u64,
    tallies: HashMap<(Threads, Spent), Tally>,
}

/// What is kept from window to window.
pub struct Assembler {
    classifier: Classifier,
    divisions: Divisions,
}

/// The entry of the ledger that such stacks explain.
fn spent_by(what: &What) -> Option<Spent> {
    match what {
        What::Cpu => Some(Spent::Cpu),
        What::Event(nth) => Some(Spent::Event(*nth)),
        What::Wait(_) | What::QueuedBehind(..) => what.waited().map(|waited| Spent::Wait(waited.wait)),
        What::Probe(_) | What::Wakeup { .. } | What::Slow { .. } => None,
    }
}

impl Assembler {
    pub fn new(rules: IdleRules) -> Self {
        Self { classifier: Classifier::new(rules), divisions: Divisions::default() }
    }

    /// `frames` has the names for `closed`'s frames, in their order.
    pub fn assemble(&mut self, closed: Closed, frames: &[Vec<Frame>]) -> Window {
        let Closed { window, stacks, ledger, labels: processes, events, clock_offset, .. } = closed;
        let classifier = self.classifier.start_window(frames, &processes, window.span.duration());
        let (ids, tallies) = (vec![Vec::new(); window.profiles.len()], HashMap::default());
        let mut assembly = Assembly { window, frames, ids, expanded: 0, processes, classifier, clock_offset, tallies };
        assembly.survey(&stacks);
        assembly.add_stacks(&stacks, &ledger, &events);
        assembly.add_ledger(&ledger, &events, &mut self.divisions);
        let mut window = assembly.window;
        for tail in window.profiles.iter_mut().filter(|profile| profile.kind == ProfileKind::Tail) {
            *tail = slowest::keep(tail, slowest::PER_WINDOW);
        }
        window
    }
}

impl Assembly<'_> {
    /// Finds what must be known of the whole window before any one stack is added.
    fn survey(&mut self, stacks: &Stacks) {
        for (Owner { threads, what }, its) in &stacks.by_owner {
            let Some(spent) = spent_by(what) else { continue };
            let (tally, weight) =
                (self.tallies.entry((threads.clone(), spent)).or_default(), its.values().map(|it| it.weight));
            tally.note(what.waited().map(|waited| waited.basis), weight.sum());
            if let &What::Wait(waited) = what
                && !waited.wait.reason.is_queued()
            {
                its.iter()
                    .for_each(|(stack, it)| self.classifier.note_stack(threads.process, waited, stack, it.weight));
            }
        }
        self.classifier.learn(&stacks.log);
    }

    fn add_stacks(&mut self, stacks: &Stacks, ledger: &Ledger, events: &[(ProfileKind, EventScale)]) {
        for (owner @ Owner { threads, what }, its) in &stacks.by_owner {
            let mut labels = self.labels(threads);
            if let What::QueuedBehind(process, _) = what {
                labels = labels.with(labels::PREDECESSOR_SERVICE, self.predecessor(*process));
            }
            let (who, parts) = ((threads, &labels), its.iter());
            let parts =
                parts.flat_map(|(stack, &all)| stacks.links.divide(owner, stack, all).map(move |it| (stack, it)));
            for (stack, (mark, value)) in parts {
                match what {
                    What::Cpu => self.add_cpu(threads, &labels, (stack, mark), value),
                    What::Event(nth) => {
                        let Some((kind, scale)) = events.get(*nth) else { continue };
                        let key = (threads.clone(), Spent::Event(*nth));
                        let weight = match scale {
                            EventScale::Factor(factor) => (value.weight as f64 * factor).round() as u64,
                            EventScale::Ledger => self.share_of_count(ledger, key, value.weight),
                        };
                        if weight > 0 {
                            self.add_sample(kind, &labels, stack, Value { weight, ..value });
                        }
                    }
                    What::Probe(nth) => self.add_hits(*nth, &labels, stack, value),
                    What::Wait(_) | What::QueuedBehind(..) => {
                        what.waited().into_iter().for_each(|it| self.add_wait(ledger, who, it, (stack, mark), value))
                    }
                    What::Wakeup { waited, waker, waker_frames } => {
                        let stacks = stack.split_at(*waker_frames);
                        let (verdict, span) = self.judge(threads, *waited, (stacks.1, mark));
                        self.add_wakeup(&verdict.label(&link::with(&labels, span)), waker.as_ref(), stacks, value);
                    }
                    What::Slow { tid, slow, is_long, mark } => {
                        let longer = slow.open_since.and_then(|since| stacks.longer_calls.get(&(*tid, since)));
                        let slow = Slow { nanos: longer.copied().unwrap_or(slow.nanos), ..Slow::clone(slow) };
                        self.add_slow(who, *tid, &slow, *is_long, (stack, *mark));
                    }
                }
            }
        }
    }

    /// Its service, unless it is not yet known whether that may be told.
    fn predecessor(&self, process: u64) -> &str {
        match self.processes.get(&process).filter(|_| process != Threads::NOBODY.process) {
            Some(its) => its.get(labels::SERVICE_NAME).filter(|_| its.get(HELD).is_none()).unwrap_or(Frame::UNKNOWN),
            None => STRANGER,
        }
    }

    fn labels(&self, threads: &Threads) -> Labels {
        let process = self.processes.get(&threads.process).cloned().unwrap_or_default();
        process.with(labels::THREAD_NAME, threads.name.clone().unwrap_or_default())
    }

    fn profile(&mut self, kind: &ProfileKind) -> Option<&mut Profile> {
        self.window.profiles.iter_mut().find(|profile| profile.kind == *kind)
    }

    /// Adds a stack: `inner`, then a frame named `between` if there is one, then `outer`.
    fn add(&mut self, kind: &ProfileKind, labels: Labels, parts: (&[u32], Option<&str>, &[u32]), value: Value) {
        let Some(place) = self.window.profiles.iter().position(|profile| profile.kind == *kind) else { return };
        let (profile, ids, (inner, between, outer)) = (&mut self.window.profiles[place], &mut self.ids[place], parts);
        ids.resize(self.frames.len(), Vec::new());
        let mut stack: Vec<FrameId> = Vec::with_capacity(inner.len() + outer.len());
        for (part, marker) in [(inner, between), (outer, None)] {
            for &at in part {
                let own = &mut ids[at as usize];
                if own.is_empty() {
                    own.extend(self.frames[at as usize].iter().map(|frame| profile.intern(frame.clone())));
                }
                let skipped = if self.expanded < MAX_EXPANDED_FRAMES { 0 } else { own.len().saturating_sub(1) };
                self.window.health.lose(Loss::DebugInfo, (skipped > 0).into());
                stack.extend(&own[skipped..]);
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
    fn add_sample(&mut self, kind: &ProfileKind, labels: &Labels, stack: &[u32], value: Value) -> bool {
        let Some(interrupt) = kernel_stack::interrupt(stack, self.frames) else {
            self.add(kind, labels.clone(), (stack, None, &[]), value);
            return false;
        };
        self.add(kind, interrupt_of(labels), (interrupt, None, &[]), value);
        true
    }

    fn add_cpu(&mut self, threads: &Threads, labels: &Labels, (stack, mark): (&[u32], Option<Mark>), value: Value) {
        let span = mark.map(|mark| mark.link);
        let is_interrupt = self.add_sample(&ProfileKind::Cpu, &link::with(labels, span), stack, value);
        let (part, span) = if is_interrupt { (Spent::Interrupt, None) } else { (Spent::Cpu, span) };
        self.tallies.entry((threads.clone(), Spent::Cpu)).or_default().add(part, span, value.weight);
    }

    fn add_hits(&mut self, nth: usize, labels: &Labels, stack: &[u32], value: Value) {
        let labels = labels.with(labels::PROBE_NAME, self.window.probes[nth].clone());
        let stack = kernel_stack::without_probe(stack, self.frames);
        self.add(&ProfileKind::event(probe::PROFILE), labels, (stack, None, &[]), value);
    }

    /// With its span. A thread that awaits work is in none, whatever span it has left behind, and the same holds for
    /// its time in the run queue after that wait.
    fn judge(
        &mut self,
        threads: &Threads,
        waited: Waited,
        (stack, mark): (&[u32], Option<Mark>),
    ) -> (Verdict, Option<Link>) {
        let mut judge = |waited| self.classifier.judge(threads.process, waited, stack, mark.is_some());
        let verdict = judge(waited);
        let mut is_stale = |mark: &Mark| verdict.wait.idle || mark.after.is_some_and(|before| judge(before).wait.idle);
        (verdict, mark.filter(|mark| !is_stale(mark)).map(|mark| mark.link))
    }

    fn add_wait(
        &mut self,
        ledger: &Ledger,
        (threads, labels): (&Threads, &Labels),
        waited: Waited,
        (stack, mark): (&[u32], Option<Mark>),
        value: Value,
    ) {
        let (verdict, span) = self.judge(threads, waited, (stack, mark));
        let key = (threads.clone(), Spent::Wait(waited.wait));
        let unobserved =
            ledger.get(&key).filter(|_| waited.basis != Basis::Exact).map_or(0, |entry| entry.unobserved_nanos);
        let tally = self.tallies.entry(key).or_default();
        tally.add(Spent::Wait(verdict.wait), span, value.weight);
        let value = Value { weight: value.weight + scaled(unobserved, value.weight, tally.scalable), ..value };
        let stack = kernel_stack::of_wait(stack, self.frames);
        self.add(&ProfileKind::OffCpu, link::with(&verdict.label(labels), span), (stack, None, &[]), value);
    }

    fn add_wakeup(&mut self, labels: &Labels, waker: Option<&Threads>, stacks: (&[u32], &[u32]), value: Value) {
        let (wakers, woken) = (kernel_stack::from("try_to_wake_up", stacks.0, self.frames), stacks.1);
        let known =
            waker.filter(|threads| self.processes.contains_key(&threads.process)).map(|threads| self.labels(threads));
        let name = |label| known.as_ref().and_then(|its| its.get(label)).unwrap_or(Frame::UNKNOWN);
        let (service, thread, wakers) = match kernel_stack::interrupt(wakers, self.frames) {
            Some(interrupt) => (Frame::INTERRUPT, Frame::INTERRUPT, interrupt),
            None if wakers.first().is_some_and(|&at| &*self.frames[at as usize][0].name == Frame::UNOBSERVED) => {
                (Frame::UNOBSERVED, Frame::UNOBSERVED, &[][..])
            }
            None if wakers.is_empty() => (Frame::LOST, Frame::LOST, wakers),
            None if kernel_stack::is_nameless(wakers, self.frames) => (Frame::UNKNOWN, Frame::UNKNOWN, &[][..]),
            // Its stack would leave in another's profile, before it is known whether it may.
            None if known.as_ref().is_some_and(|its| its.get(HELD).is_some()) => {
                (Frame::UNKNOWN, Frame::UNKNOWN, &[][..])
            }
            None if known.is_none() => (STRANGER, STRANGER, &[][..]),
            None => (name(labels::SERVICE_NAME), name(labels::THREAD_NAME), wakers),
        };
        let marker = match service == thread {
            true => format!("{}{}]", Frame::WOKEN_BY, service.trim_matches(['[', ']'])),
            false => format!("{}{service}, thread {thread}]", Frame::WOKEN_BY),
        };
        let labels = labels.with(labels::WAKER_SERVICE, service);
        let woken = kernel_stack::of_wait(woken, self.frames);
        self.add(&ProfileKind::Wakeups, labels, (wakers, Some(&marker), woken), value);
    }

    fn add_slow(
        &mut self,
        (threads, labels): (&Threads, &Labels),
        tid: u32,
        slow: &Slow,
        is_long: bool,
        (stack, mark): (&[u32], Option<Mark>),
    ) {
        let waited = Waited { wait: slow.wait, awaited: slow.awaited, is_long, basis: Basis::Exact };
        let (Verdict { wait, .. }, span) = self.judge(threads, waited, (stack, mark));
        // A failure is worth its place wherever it happens.
        if wait.idle && slow.errno.as_deref().is_none_or(errno::is_routine) {
            return;
        }
        let start = slow.start.wrapping_add(self.clock_offset);
        if let Some((link, call)) = span.zip(slow.call.as_deref()) {
            let exemplar = Exemplar {
                link,
                nanos: slow.nanos,
                end: start.wrapping_add(slow.nanos),
                failed: slow.open_since.is_none().then_some(slow.errno.is_some()),
                is_sampled: slow.is_sampled,
            };
            let calls = self.window.usage.get_mut(&labels.workload()).and_then(|usage| usage.syscalls.get_mut(call));
            calls.into_iter().for_each(|calls| calls.add_exemplars(&[exemplar]));
        }
        let (labels, tid, start) = (link::with(labels, span), tid.to_string(), start.to_string());
        let own = [
            slow.call.as_deref().map_or((labels::REASON, wait.reason.name()), |call| (labels::SYSCALL, call)),
            (labels::RESULT, if slow.open_since.is_some() { labels::UNKNOWN_RESULT } else { "" }),
            (labels::ERRNO, slow.errno.as_deref().unwrap_or_default()),
            (labels::SUBJECT, slow.subject.as_deref().unwrap_or_default()),
            (labels::THREAD_ID, &tid),
            (labels::START_TIME, &start),
        ];
        let stack = kernel_stack::of_wait(stack, self.frames);
        let value = Value { samples: 0, weight: slow.nanos };
        self.add(&ProfileKind::Tail, labels.iter().chain(own).collect(), (stack, None, &[]), value);
    }
}
