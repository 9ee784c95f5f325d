//! The top-down breakdown: what became of the slots in which a core could have begun an operation.

use sojourn_capture::extra_events::{Machine, Pmu};
use sojourn_config::{EventSource, PerfEvent};

/// It must lead the group of those below, where a PMU has it.
const SLOTS: &str = "slots";
/// The names of the first level, with the events that count their slots.
const FIRST: [(&str, &str); 4] = [
    ("retiring", "topdown-retiring"),
    ("bad speculation", "topdown-bad-spec"),
    ("frontend bound", "topdown-fe-bound"),
    ("backend bound", "topdown-be-bound"),
];
/// For each of those, the event that counts a part of it, that part, and the rest.
const SECOND: [(&str, &str, &str); 4] = [
    ("topdown-heavy-ops", "heavy operations", "light operations"),
    ("topdown-br-mispredict", "branch mispredicts", "machine clears"),
    ("topdown-fetch-lat", "fetch latency", "fetch bandwidth"),
    ("topdown-mem-bound", "memory bound", "core bound"),
];
/// Before Ice Lake, the first level is worked out from these.
const OLDER: [&str; 5] = [
    "topdown-total-slots",
    "topdown-slots-retired",
    "topdown-slots-issued",
    "topdown-fetch-bubbles",
    "topdown-recovery-bubbles",
];

#[derive(Clone, Debug, PartialEq)]
pub struct Part {
    pub name: &'static str,
    /// 1, or 2 for a part of the last one of level 1.
    pub level: u8,
    /// Of all slots.
    pub share: f64,
}

fn group(pmu: &Pmu) -> Option<Vec<PerfEvent>> {
    let offered = pmu.alias_names();
    let has = |name: &&str| offered.iter().any(|it| it == name);
    let names: Vec<_> = match FIRST.map(|part| part.1) {
        first if first.iter().all(has) => [SLOTS].into_iter().chain(first).chain(SECOND.map(|it| it.0)).collect(),
        _ if OLDER.iter().all(has) => OLDER.into(),
        _ => return None,
    };
    names.into_iter().filter(has).map(|name| format!("{}/{name}/", pmu.name).parse().ok()).collect()
}

/// The events to count, as one group for each kind of core that offers them.
pub fn groups(machine: &Machine) -> Vec<Vec<PerfEvent>> {
    machine.cores().filter_map(group).collect()
}

/// Whether the breakdown has counters of its own, so that it takes none from other events.
pub fn is_free(machine: &Machine) -> bool {
    machine.cores().any(|pmu| pmu.alias_names().iter().any(|name| name == SLOTS))
}

/// The PMU and the name of an event that is written with nothing else.
fn named(event: &PerfEvent) -> Option<(&str, &str)> {
    match &event.source {
        EventSource::Pmu { name, terms } if terms.len() == 1 => Some((name, &terms[0].0)),
        EventSource::Named { name, .. } => Some(("cpu", name)),
        _ => None,
    }
}

fn parts(count: impl Fn(&str) -> Option<f64>) -> Option<Vec<Part>> {
    let slots = match (FIRST.map(|part| count(part.1)), OLDER.map(&count)) {
        ([Some(retiring), Some(wasted), Some(front), Some(back)], _) => [retiring, wasted, front, back],
        (_, [Some(all), Some(retired), Some(issued), Some(front), Some(recovery)]) => {
            let wasted = (issued - retired + recovery).max(0.0);
            [retired, wasted, front, (all - retired - wasted - front).max(0.0)]
        }
        _ => return None,
    };
    let all = Some(slots.iter().sum::<f64>()).filter(|&all| all > 0.0)?;
    let mut parts = Vec::new();
    for (((name, _), whole), (event, counted, rest)) in FIRST.into_iter().zip(slots).zip(SECOND) {
        parts.push(Part { name, level: 1, share: whole / all });
        if let Some(part) = count(event).map(|part| part.min(whole)) {
            let both = [(counted, part), (rest, whole - part)];
            parts.extend(both.map(|(name, slots)| Part { name, level: 2, share: slots / all }));
        }
    }
    Some(parts)
}

/// For each PMU whose events are all among `counts`.
pub fn breakdowns(counts: &[(&PerfEvent, f64)]) -> Vec<(String, Vec<Part>)> {
    let counts: Vec<_> = counts.iter().filter_map(|&(event, value)| Some((named(event)?, value))).collect();
    let pmus: std::collections::BTreeSet<_> = counts.iter().map(|((pmu, _), _)| *pmu).collect();
    let of = |pmu: &str| parts(|name| counts.iter().find(|(its, _)| *its == (pmu, name)).map(|count| count.1));
    pmus.into_iter().filter_map(|pmu| Some((pmu.into(), of(pmu)?))).collect()
}
