//! Where a service's threads run or are held up, and whether that is enough to matter.

use super::samples::{Group, Sample, State, commonest, heaviest, heaviest_function, quoted, threads};
use super::{Finding, Service, causes};
use sojourn_model::{HoldsUp, Reason};
use std::collections::BTreeMap;

/// Fewer threads than this, on average, are no finding.
pub const LEAST_THREADS: f64 = 0.25;
/// The same for what stops a whole process or event loop at once.
const LEAST_STOPPED: f64 = 0.1;

/// The groups of at least `least` threads. Each goes to the innermost function that has so many, so work that is spread
/// over many functions is found in their caller.
pub fn by_function<'s, 'a>(mut rest: Vec<&'s Sample<'a>>, least: f64) -> Vec<Group<'s, 'a>> {
    let mut groups = Vec::new();
    while threads(&rest) >= least {
        // For each function: its threads, those for which it is the innermost, and their distance from that.
        let mut sums = BTreeMap::<_, [f64; 3]>::new();
        for sample in &rest {
            let mut keys: Vec<_> = sample.functions.iter().map(|it| it.key()).zip(0..).collect();
            keys.sort_unstable();
            keys.dedup_by_key(|&mut (key, _)| key);
            for (key, depth) in keys {
                let [all, innermost, distance] = sums.entry(key).or_default();
                *all += sample.threads;
                *innermost += if depth == 0 { sample.threads } else { 0.0 };
                *distance += f64::from(depth) * sample.threads;
            }
        }
        let hot = sums.iter().filter(|(_, sum)| sum[1] >= least).max_by(|a, b| a.1[1].total_cmp(&b.1[1]));
        let callers = sums.iter().filter(|(_, sum)| sum[0] >= least);
        let nearest = callers.min_by(|a, b| (a.1[2] / a.1[0]).total_cmp(&(b.1[2] / b.1[0])));
        let key = hot.or(nearest).map(|(&key, _)| key);
        let reach = if hot.is_some() { 1 } else { usize::MAX };
        let call = |sample: &Sample<'a>| sample.functions.iter().take(reach).copied().find(|it| Some(it.key()) == key);
        let samples: Vec<_> = rest.extract_if(.., |sample| key.is_none() || call(sample).is_some()).collect();
        let function = heaviest_function(samples.iter().map(|sample| (call(sample), sample.threads)));
        groups.push(Group { function, samples });
    }
    groups
}

pub fn amount(threads: f64) -> String {
    if threads < 0.95 { format!("{threads:.2} threads") } else { format!("{threads:.1} threads") }
}

impl Group<'_, '_> {
    /// Such as `` in `f` (a.c:3), which calls `read` ``.
    pub fn place(&self) -> String {
        let Some(function) = self.function else {
            return match heaviest(self.samples.iter().map(|sample| (Some(sample.is_incomplete), sample.threads))) {
                Some((true, _)) => " at an unknown place, as their stacks are truncated or lost".into(),
                _ => " outside the program's own functions".into(),
            };
        };
        let is_innermost = |it: &Sample<'_>| it.functions.first().is_some_and(|first| first.key() == function.key());
        if !self.samples.iter().all(|sample| is_innermost(sample)) {
            return format!(" under {function}, spread over the functions that it calls");
        }
        match heaviest(self.samples.iter().map(|sample| (sample.callee, sample.threads))) {
            Some((callee, 0.5..)) => format!(" in {function}, which calls {}", quoted(callee)),
            _ => format!(" in {function}"),
        }
    }

    fn finding(&self, service: &Service<'_>, reason: &str, doing: &str, more: Option<String>) -> Finding {
        let (average, more) = (threads(&self.samples), more.map(|more| format!(" {more}")).unwrap_or_default());
        let text = format!("{} {doing}{}.{more}", amount(average), self.place());
        Finding::new(service.name, reason, self.function, average, text)
    }
}

impl Finding {
    pub(super) fn weighed(self, factor: f64) -> Self {
        Self { importance: self.average * factor, ..self }
    }
}

impl<'a> Service<'a> {
    pub fn select(&self, wanted: impl Fn(State) -> bool) -> Vec<&Sample<'a>> {
        self.samples.iter().filter(|sample| wanted(sample.state)).collect()
    }

    fn waiting_for(&self, reason: Reason) -> Vec<&Sample<'a>> {
        self.select(|state| matches!(state, State::Waiting(its, _) if its == reason))
    }
}

fn hot_code(service: &Service<'_>) -> Vec<Finding> {
    let running = service.select(|state| state == State::Running);
    let queued = threads(&service.select(|state| matches!(state, State::Waiting(reason, _) if reason.is_queued())));
    // Code is no less hot for getting only a part of the CPU time that it asks for.
    let least = LEAST_STOPPED.max(LEAST_THREADS * threads(&running) / (threads(&running) + queued));
    by_function(running, least).iter().map(|group| group.finding(service, "cpu", "run", None)).collect()
}

/// A thread is stopped wherever it happens to be, so these name the function that uses the CPU.
fn cpu_shortages(service: &Service<'_>, hot_code: &[Finding]) -> Vec<Finding> {
    let running = service.select(|state| !matches!(state, State::Waiting(..)));
    let hottest_share = hot_code.iter().map(|it| it.average / threads(&running)).reduce(f64::max).unwrap_or(1.0);
    let shortage = |(reason, least, doing, factor): (Reason, f64, &str, f64)| {
        let queued = service.waiting_for(reason);
        let (average, function) = (threads(&queued), commonest(&running).or(commonest(&queued)));
        let place = function.map(|function| format!(", mostly to run {function}")).unwrap_or_default();
        let more = match reason {
            Reason::Throttled => Some(format!("The service gets {:.2} CPUs.", threads(&running))),
            _ => causes::predecessor(service, &queued),
        };
        let text = format!("{} {doing}{place}. {}", amount(average), more.unwrap_or_default());
        (average >= least).then(|| {
            Finding::new(service.name, reason.name(), function, average, text.trim_end().into()).weighed(factor)
        })
    };
    let kinds = [
        (Reason::Throttled, LEAST_STOPPED, "are throttled by their cgroup's CPU limit", 1.5),
        // Any hot code queues on a full host, and is the better lead unless it queues for twice as long as it runs.
        (Reason::RunQueue, LEAST_THREADS, "wait for a CPU", 0.5 * hottest_share),
    ];
    kinds.into_iter().filter_map(shortage).collect()
}

/// The collector's own threads run just while the others are stopped, so only one of the two is told.
fn collector(service: &Service<'_>) -> Option<Finding> {
    let kinds = [
        (service.waiting_for(Reason::Gc), "are stopped for the garbage collector"),
        (service.select(|state| state == State::Collecting), "run the garbage collector"),
    ];
    let (samples, doing) = kinds.into_iter().find(|(samples, _)| threads(samples) >= LEAST_STOPPED)?;
    let allocating: Vec<_> = service.samples.iter().filter(|sample| sample.allocates).collect();
    let (average, function) = (threads(&samples), commonest(&allocating).or(commonest(&samples)));
    let cause = function.map(|function| format!(", mostly as {function} allocates")).unwrap_or_default();
    let text = format!("{} {doing}{cause}.", amount(average));
    Some(Finding::new(service.name, Reason::Gc.name(), function, average, text).weighed(1.5))
}

pub fn awaited(reason: Reason) -> &'static str {
    match reason {
        Reason::Lock => "wait for a lock",
        Reason::Gil => "wait for the GIL",
        Reason::Sleep => "sleep in the middle of their work",
        Reason::Disk => "wait for a disk",
        Reason::Network => "wait for a network peer",
        Reason::Poll => "wait for I/O",
        Reason::Pipe => "wait for a pipe",
        Reason::Channel => "wait for a channel or a queue",
        Reason::Child => "wait for a child process or a thread",
        Reason::Fault => "wait for page faults",
        _ => "are blocked",
    }
}

fn blocked(service: &Service<'_>, reason: Reason) -> Vec<Finding> {
    let mut findings = Vec::new();
    let all = service.waiting_for(reason);
    let holds = |sample: &Sample<'_>, holds_up| sample.state == State::Waiting(reason, holds_up);
    // The agent learns as it goes, so what it found of a line holds for that line's earlier waits too.
    let line = |sample: &Sample<'_>| sample.functions.first().map(|it| (it.name.to_owned(), it.line));
    let mut verdicts = BTreeMap::new();
    for &sample in &all {
        if let (Some(line), State::Waiting(_, holds_up)) = (line(sample), sample.state) {
            verdicts.entry(line).and_modify(|known| *known = holds_up.max(*known)).or_insert(holds_up);
        }
    }
    let of_kind = |holds_up| {
        let is_learned = |it: &Sample<'_>| line(it).map_or(holds(it, holds_up), |line| verdicts[&line] == holds_up);
        Vec::from_iter(all.iter().copied().filter(|it| !holds(it, HoldsUp::Nothing) && is_learned(it)))
    };
    for group in by_function(of_kind(HoldsUp::EventLoop), LEAST_STOPPED) {
        let doing = format!(
            "block an event loop while they {}",
            awaited(reason).trim_end_matches(" in the middle of their work")
        );
        let cause = causes::of_wait(service, reason, &group);
        findings.push(group.finding(service, reason.name(), &doing, cause).weighed(4.0));
    }
    for group in by_function(of_kind(HoldsUp::Work), LEAST_THREADS) {
        let finding = group.finding(service, reason.name(), awaited(reason), causes::of_wait(service, reason, &group));
        // Its holder's own wait is at most as long, and the sentence tells of that too.
        findings.push(finding.weighed(if matches!(reason, Reason::Lock | Reason::Gil) { 1.5 } else { 1.0 }));
    }
    // Neither end of such a socket is known to be the server. The user can tell at a glance, given the line.
    let mut undecided = if reason == Reason::Network { of_kind(HoldsUp::Unknown) } else { Vec::new() };
    undecided.retain(|sample| sample.functions.first().is_some_and(|function| function.line > 0));
    for group in by_function(undecided, LEAST_THREADS) {
        let doubt = "Ignore this if they are idle workers waiting for their next job, which can't be told from this \
             kind of socket.";
        findings.push(group.finding(service, reason.name(), awaited(reason), Some(doubt.into())).weighed(0.5));
    }
    findings
}

pub fn findings(service: &Service<'_>) -> Vec<Finding> {
    let reasons = Reason::ALL.into_iter().filter(|&reason| !reason.is_queued() && reason != Reason::Gc);
    let waits = reasons.flat_map(|reason| blocked(service, reason));
    let hot_code = hot_code(service);
    waits.chain(cpu_shortages(service, &hot_code)).chain(hot_code).chain(collector(service)).collect()
}
