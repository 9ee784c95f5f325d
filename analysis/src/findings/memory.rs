//! Memory that only grows, and processes that were killed for lack of it.

use super::samples::{Function, heaviest_function, own_functions};
use super::{Evidence, Finding, service_of};
use crate::{describe_bytes, own::OwnCode};
use sojourn_model::{Frame, FrameKind, Growing, Labels, Profile, ProfileKind, Stack, Value, labels};
use std::collections::{BTreeMap, BTreeSet};

/// They rank as so many waiting threads do.
const LEAK_IMPORTANCE: f64 = 2.0;
const KILL_IMPORTANCE: f64 = 1000.0;
const HOUR: f64 = 3600.0;
/// Java's methods that take memory outside its heap.
const OFF_HEAP: [&str; 3] = ["Unsafe.setMemory", "Unsafe.allocateMemory", "DirectByteBuffer.<init>"];
/// A JVM leaks if this part of what it keeps is native memory.
const LEAST_NATIVE_SHARE: f64 = 0.5;

type Entries<'a> = Vec<(&'a Stack, Value)>;
/// Bytes, by the innermost function of the program's own.
type Charged<'a> = Vec<(Option<Function<'a>>, f64)>;

fn by_service<'a>(profile: &'a Profile, wanted: impl Fn(&Labels) -> bool) -> BTreeMap<&'a str, Entries<'a>> {
    let mut services = BTreeMap::<_, Entries<'a>>::new();
    for entry in profile.stacks().filter(|(stack, _)| wanted(&stack.labels)) {
        services.entry(service_of(&entry.0.labels)).or_default().push(entry);
    }
    services
}

fn charge<'a>(profile: &'a Profile, entries: &[(&Stack, Value)], service: &str) -> Charged<'a> {
    let code = OwnCode::new(profile);
    let function =
        |stack: &Stack| own_functions(profile, &code.functions(&stack.frames, service), &stack.frames).first().copied();
    entries.iter().map(|(stack, value)| (function(stack), value.weight as f64)).collect()
}

/// The growth of these entries' processes. Merged windows may have dropped a pid, and then the service stands for it.
fn growth_of<'a>(growth: &'a Profile, entries: &Entries<'_>, service: &str) -> Entries<'a> {
    let pids: BTreeSet<_> = entries.iter().map(|(stack, _)| stack.labels.get(labels::PROCESS_PID)).collect();
    let is_theirs = |its: &Labels| {
        let pid = its.get(labels::PROCESS_PID);
        service_of(its) == service && (pid.is_none() || pids.contains(&None) || pids.contains(&pid))
    };
    by_service(growth, is_theirs).remove(service).unwrap_or_default()
}

/// Whether the memory is the JVM's own, such as its heap, and not a native library's or a direct buffer's.
fn is_managed_by_jvm(growth: &Profile, stack: &Stack) -> bool {
    let frames = || stack.frames.iter().map(|&id| growth.frame(id));
    let native = Vec::from_iter(frames().take_while(|frame| frame.kind != FrameKind::Jvm));
    let is_in_jvm = |frame: &&Frame| frame.binary.as_ref().is_some_and(|binary| binary.file_name() == "libjvm.so");
    let is_off_heap = |frame: &Frame| OFF_HEAP.iter().any(|name| frame.name.contains(name));
    (native.is_empty() || native.iter().any(is_in_jvm)) && !stack.frames.is_empty() && !frames().any(is_off_heap)
}

fn bytes_of(entries: &Entries<'_>) -> f64 {
    entries.iter().map(|(_, value)| value.weight as f64).sum()
}

/// The function that keeps about `kept` bytes, and a sentence on it. A heap profile knows that. Growth shows only who
/// touched memory first, and a function that gives its memory back touches far more than is kept.
fn culprit<'a>(in_heap: Charged<'a>, growth: &Charged<'a>, kept: f64) -> (Option<Function<'a>>, String) {
    if let Some(function) = heaviest_function(in_heap.into_iter()) {
        return (Some(function), format!(" The live heap grows most in {function}."));
    }
    let mut sums = BTreeMap::<_, f64>::new();
    growth.iter().for_each(|(function, bytes)| *sums.entry(function.map(Function::key)).or_default() += bytes);
    let is_reused = sums.values().sum::<f64>() > 3.0 * kept;
    let misfit = |bytes: f64| if is_reused { (bytes / kept).ln().abs() } else { -bytes };
    let best = sums.iter().filter(|(key, _)| key.is_some()).min_by(|a, b| misfit(*a.1).total_cmp(&misfit(*b.1)));
    let its =
        growth.iter().copied().filter(|(function, _)| best.is_some_and(|best| *best.0 == function.map(Function::key)));
    let function = heaviest_function(its);
    let share = best.map_or(0.0, |(_, bytes)| 100.0 * bytes / sums.values().sum::<f64>());
    let sentence = match function {
        Some(function) if is_reused => {
            format!(
                " The likeliest source is {function}, judging only by the amount, as most new memory is freed again."
            )
        }
        Some(function) => format!(" {share:.0}% of the new memory is first touched in {function}."),
        None => String::new(),
    };
    (function, sentence)
}

fn limit_of(labels: &Labels) -> Option<u64> {
    labels.get(labels::MEMORY_LIMIT)?.parse().ok()
}

/// Of the workload of a process that grows by `rate` bytes a second.
fn headroom(evidence: &Evidence, process: &Labels, rate: f64) -> Option<String> {
    let (workload, all) = (process.workload(), evidence.resident.as_ref()?.stacks());
    let parts: Entries<'_> = all.filter(|(stack, _)| stack.labels.workload() == workload).collect();
    let (limit, resident) =
        (limit_of(&parts.first()?.0.labels), parts.iter().fold(0u64, |sum, it| sum.saturating_add(it.1.weight)));
    let until = |limit: u64| {
        let left = match limit.saturating_sub(resident) as f64 / rate {
            seconds @ ..120.0 => format!("{seconds:.0} s"),
            seconds @ ..7200.0 => format!("{:.0} min", seconds / 60.0),
            seconds => format!("{:.0} h", seconds / HOUR),
        };
        format!(", and at this rate will reach its limit of {} in {left}", describe_bytes(limit))
    };
    Some(format!(" The service uses {}{}.", describe_bytes(resident), limit.map(until).unwrap_or_default()))
}

/// `None` for a JVM that fills its heap, as it does whatever is live.
fn leak(evidence: &Evidence, leaks: &Profile, service: &str, entries: &Entries<'_>, seconds: f64) -> Option<Finding> {
    let (mut rate, mut growth) = (bytes_of(entries) / HOUR, Vec::new());
    if let Some(profile) = &evidence.growth {
        let all = growth_of(profile, entries, service);
        let kept = bytes_of(&all).min(rate * seconds).max(1.0);
        let (managed, native): (Entries<'_>, _) = all.into_iter().partition(|it| is_managed_by_jvm(profile, it.0));
        rate *= Some(1.0 - bytes_of(&managed) / kept).filter(|&share| share >= LEAST_NATIVE_SHARE)?;
        growth = charge(profile, &native, service);
    }
    let in_heap = charge(leaks, entries, service);
    let kind =
        if in_heap.iter().any(|(function, _)| function.is_some()) { ProfileKind::Heap } else { ProfileKind::Growth };
    let (function, cause) = culprit(in_heap, &growth, rate * seconds);
    let fastest = entries.iter().max_by_key(|(_, value)| value.weight);
    let headroom =
        fastest.and_then(|(stack, value)| headroom(evidence, &stack.labels, value.weight.max(1) as f64 / HOUR));
    let text = format!(
        "Memory may be leaking: it only grows, by {} a minute.{cause}{}",
        describe_bytes((60.0 * rate) as u64),
        headroom.unwrap_or_default()
    );
    Some(Finding { importance: LEAK_IMPORTANCE, ..Finding::new(service, "leak", function, rate, text) }.shown_in(kind))
}

fn kill(evidence: &Evidence, kills: &Profile, service: &str, entries: &Entries<'_>, seconds: f64) -> Finding {
    let growth = evidence.growth.as_ref().map(|it| charge(it, &growth_of(it, entries, service), service));
    let (growth, peaks) = (growth.unwrap_or_default(), bytes_of(entries));
    let (function, cause) = culprit(charge(kills, entries, service), &growth, peaks);
    let (count, largest) = (entries.len(), entries.iter().max_by_key(|(_, value)| value.weight));
    let (peak, limit) = largest.map_or((0, None), |(stack, value)| (value.weight, limit_of(&stack.labels)));
    let who = if count == 1 { "A process was".into() } else { format!("{count} processes were") };
    let limit = limit.map(|limit| format!(", under a limit of {}", describe_bytes(limit))).unwrap_or_default();
    let text = format!("{who} OOM-killed while using {}{limit}.{cause}", describe_bytes(peak));
    let grown = peaks.min(growth.iter().map(|(_, bytes)| bytes).sum());
    Finding { importance: KILL_IMPORTANCE, ..Finding::new(service, "oom", function, grown / seconds, text) }
        .shown_in(ProfileKind::Growth)
}

pub fn findings(evidence: &Evidence, seconds: f64) -> Vec<Finding> {
    let mut findings = Vec::new();
    if let Some(kills) = &evidence.oom_kills {
        findings.extend(
            by_service(kills, |_| true).iter().map(|(service, its)| kill(evidence, kills, service, its, seconds)),
        );
    }
    if let Some(leaks) = &evidence.leaks {
        let services = by_service(leaks, |its| its.get(labels::SUBJECT) == Some(Growing::Memory.name()));
        findings.extend(services.iter().filter_map(|(service, its)| leak(evidence, leaks, service, its, seconds)));
    }
    findings
}
