//! What a recording holds, and what it lacks.

use sojourn_analysis::describe_weight;
use sojourn_model::{Loss, Losses, ProfileKind, Signal, Window};

/// One line of totals.
pub fn totals(window: &Window) -> String {
    let mut parts = Vec::new();
    for profile in &window.profiles {
        let (total, time) = (profile.total(), describe_weight(profile.total().weight, &profile.measure));
        parts.extend(match &profile.kind {
            ProfileKind::Cpu => Some(format!("{time} on CPU in {} samples", total.samples)),
            ProfileKind::OffCpu => Some(format!("{time} off CPU")),
            ProfileKind::Event(name) => Some(format!("{} {name} in {} samples", total.weight, total.samples)),
            ProfileKind::Tasks if total.weight > 0 => Some(format!("{time} in waiting goroutines and async tasks")),
            ProfileKind::OomKills if total.weight > 0 => Some(format!("{} OOM-killed", profile.stacks().len())),
            _ => None,
        });
    }
    let calls: u64 = window.usage.values().flat_map(|usage| usage.syscalls.values()).map(|it| it.calls()).sum();
    parts.extend((calls > 0).then(|| format!("{calls} system calls")));
    if parts.is_empty() { "no samples or events".into() } else { parts.join(", ") }
}

/// A line for each way in which the recording is incomplete or estimated.
pub fn caveats(window: &Window) -> Vec<String> {
    let losses = Losses::from(&window.health);
    let cut: u64 = window.health.stacks().filter(|(_, end, _)| !end.is_whole()).map(|(.., count)| count).sum();
    let cut = (cut > 0).then(|| {
        let all = losses.all_stacks();
        format!("{cut} of {all} stacks couldn't be unwound to their root; their time counts under [truncated]")
    });
    let partial = Signal::ALL.into_iter().filter(|&signal| window.overhead.observed(signal) < 1.0).map(|signal| {
        let (name, percent) = (signal.name(), 100.0 * window.overhead.observed(signal));
        match signal {
            Signal::Tasks => format!(
                "tasks were read for {percent:.1}% of their time; for the rest, each counts at its last known stack"
            ),
            Signal::Memory => {
                format!("{percent:.1}% of Go's heap profiles were read on time; the others show their previous reading")
            }
            _ => format!("{name} was observed for {percent:.1}% of the time to stay within --budget, and is scaled up"),
        }
    });
    let lost = Loss::ALL.into_iter().filter_map(|loss| Some(format!("lost: {}", losses.explain(loss)?)));
    cut.into_iter().chain(partial).map(|note| format!("note: {note}")).chain(lost).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_scaled_is_called_so() {
        let mut window = Window::default();
        window.overhead.nanos = 1000;
        assert_eq!(caveats(&window), [""; 0]);
        window.overhead.unobserved_nanos = [0, 0, 900, 500, 250];
        let lines = caveats(&window);
        assert_eq!(Vec::from_iter(lines.iter().map(|line| line.contains("scaled up"))), [true, false, false]);
        assert!(lines[1].contains("read for 50.0%") && lines[2].contains("75.0% of Go's heap"), "{lines:?}");
    }
}
