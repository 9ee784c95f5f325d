//! Where goroutines and async tasks are held up, and where they pile up.

use super::samples::{self, Function, Group, Sample, State, threads};
use super::threads::{LEAST_THREADS, awaited, by_function};
use super::{Evidence, Finding};
use sojourn_model::{Growing, HoldsUp, Profile, Reason, labels};
use std::collections::BTreeMap;

/// A leak ranks as so many waiting threads do.
const LEAK_IMPORTANCE: f64 = 3.0;
/// Whatever keeps the threads busy is the better lead, so the scheduler's queue ranks below any other finding of time.
const QUEUE_IMPORTANCE: f64 = 0.09;
const LEAST_QUEUED: f64 = 2.0;

fn noun(samples: &[&Sample<'_>]) -> &'static str {
    if samples.iter().any(|sample| sample.is_goroutine) { "goroutines" } else { "tasks" }
}

fn amount(samples: &[&Sample<'_>]) -> String {
    let average = threads(samples);
    let digits = usize::from(average < 0.95) + usize::from(average < 99.5);
    format!("{average:.digits$} {}", noun(samples))
}

fn finding(service: &str, reason: Reason, group: &Group<'_, '_>, doing: &str, more: &str) -> Finding {
    let text = format!("{} {doing}{}.{more}", amount(&group.samples), group.place());
    Finding::new(service, reason.name(), group.function, threads(&group.samples), text)
}

fn held_up(service: &str, samples: &[Sample<'_>]) -> Vec<Finding> {
    let select =
        |reason, holds_up| Vec::from_iter(samples.iter().filter(|it| it.state == State::Waiting(reason, holds_up)));
    let mut findings = Vec::new();
    for reason in Reason::ALL.into_iter().filter(|reason| !reason.is_queued()) {
        let doing = match reason {
            Reason::Gc => "wait for the garbage collector",
            Reason::Child => "wait for other tasks",
            _ => awaited(reason),
        };
        for group in by_function(select(reason, HoldsUp::Work), LEAST_THREADS) {
            // The lock's holder may wait too, but for at most as long.
            findings.push(finding(service, reason, &group, doing, "").weighed(if reason == Reason::Lock {
                1.5
            } else {
                1.0
            }));
        }
    }
    for group in by_function(select(Reason::Network, HoldsUp::Unknown), LEAST_THREADS) {
        let doubt = " Ignore this if the peer is a client that has not sent its request yet.";
        findings.push(finding(service, Reason::Network, &group, awaited(Reason::Network), doubt).weighed(0.5));
    }
    let queued = select(Reason::RunQueue, HoldsUp::Work);
    if threads(&queued) >= LEAST_QUEUED {
        let text = format!("{} are ready to run, and wait for their runtime's scheduler.", amount(&queued));
        let finding =
            Finding::new(service, Reason::RunQueue.name(), samples::commonest(&queued), threads(&queued), text);
        findings.push(Finding { importance: QUEUE_IMPORTANCE, ..finding });
    }
    findings
}

/// What is equal for a leak and for the waits at its stack.
fn site<'a>(sample: &Sample<'a>) -> Option<(&'a str, u32)> {
    sample.functions.first().map(|&Function { name, line, .. }| (name, line))
}

/// Takes the leaked tasks out of `waiting`, as their waits are no finding of their own.
fn leak(service: &str, growing: &[Sample<'_>], waiting: &mut Vec<Sample<'_>>) -> Finding {
    let (growing, at) = (Vec::from_iter(growing), site(&growing[0]));
    let leaked: Vec<_> = waiting.extract_if(.., |sample| site(sample) == at).collect();
    let group = Group { function: growing[0].functions.first().copied(), samples: growing };
    let (average, each_minute) = (leaked.iter().map(|it| it.threads).sum(), threads(&group.samples) / 60.0);
    let text = format!(
        "Leaked {} pile up{}: their number only grows, by {each_minute:.*} a minute. There were {average:.0} on average.",
        noun(&group.samples),
        group.place(),
        usize::from(each_minute < 9.5),
    );
    Finding { importance: LEAK_IMPORTANCE, ..Finding::new(service, "leak", group.function, average, text) }
}

pub fn findings(evidence: &Evidence, seconds: f64) -> Vec<Finding> {
    let mut services = BTreeMap::<&str, Vec<Sample<'_>>>::new();
    for (service, sample) in evidence.tasks.iter().flat_map(|tasks| samples::of(tasks, seconds)) {
        services.entry(service).or_default().push(sample);
    }
    let of_tasks = |leaks: &Profile| leaks.select(|its| its.get(labels::SUBJECT) == Some(Growing::Tasks.name()));
    let (leaks, mut sites) = (evidence.leaks.as_ref().map(of_tasks), BTreeMap::<_, Vec<_>>::new());
    // So each sample's `threads` is its weight: the tasks that are added in an hour.
    for (service, sample) in leaks.iter().flat_map(|leaks| samples::of(leaks, 1e-9)) {
        sites.entry((service, site(&sample))).or_default().push(sample);
    }
    let mut findings: Vec<_> = sites
        .iter()
        .map(|(&(service, _), growing)| leak(service, growing, services.entry(service).or_default()))
        .collect();
    findings.sort_by(|a, b| b.average.total_cmp(&a.average));
    findings.extend(services.iter().flat_map(|(service, samples)| held_up(service, samples)));
    findings
}
