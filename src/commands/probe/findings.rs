//! What each probe found over the whole run and the whole target, and its JSON form.

use serde_json::{Map, Value, json};
use sojourn_model::probe::{self, Group, Hits, ProbeState, ProbeUsage};
use sojourn_model::{FrameKind, Histogram, Profile, ProfileKind, State, Window, labels};
use std::{cmp::Reverse, collections::BTreeMap, sync::Arc, time::Duration};

pub const QUANTILES: [(&str, f64); 4] = [("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("max", 1.0)];

pub struct Finding {
    pub name: Arc<str>,
    pub means: String,
    pub is_timed: bool,
    pub total: Hits,
    /// The busiest first. Empty unless the spec has a `by`.
    pub groups: Vec<(Group, Hits)>,
    /// The most frequent first, each with its leaf first.
    pub stacks: Vec<(Vec<String>, u64)>,
    /// Only some hits had their stack taken, so the stacks' counts are estimates.
    pub stacks_are_sampled: bool,
    pub lost: [(&'static str, u64); 3],
    pub notes: Vec<String>,
}

pub struct Findings {
    pub duration: Duration,
    pub probes: Vec<Finding>,
}

/// In nanoseconds, within 5%.
pub fn quantile(durations: &Histogram<3>, share: f64) -> Option<u64> {
    let rank = ((durations.count() as f64 * share).ceil() as u64).max(1);
    durations.at_rank(rank).map(|seconds| (seconds * 1e9) as u64)
}

/// The upper bound of a bucket, in nanoseconds.
pub fn bound(index: i32) -> f64 {
    (f64::from(index) / 8.0).exp2() * 1e9
}

fn stacks_of(profile: Option<&Profile>, name: &str, hits: u64) -> (Vec<(Vec<String>, u64)>, bool) {
    let (mut sums, mut taken, mut weight) = (BTreeMap::<Vec<String>, u64>::new(), 0, 0);
    if let Some(profile) = profile {
        for (stack, value) in profile.stacks().filter(|(stack, _)| stack.labels.get(labels::PROBE_NAME) == Some(name)) {
            let frames = stack.frames.iter().map(|&id| profile.frame(id));
            let names =
                frames.map(|it| format!("{}{}", it.name, if it.kind == FrameKind::Kernel { "_[k]" } else { "" }));
            *sums.entry(names.collect()).or_default() += value.weight;
            (taken, weight) = (taken + value.samples, weight + value.weight);
        }
    }
    // The count is exact, so the stacks need only share it out.
    let are_sampled = taken < weight;
    let (factor, mut carry) = (if are_sampled { hits as f64 / weight as f64 } else { 1.0 }, 0.5);
    let mut scaled = |sum: u64| {
        let exact = sum as f64 * factor + carry;
        carry = exact.fract();
        exact as u64
    };
    let mut stacks: Vec<_> = sums.into_iter().map(|(stack, sum)| (stack, scaled(sum))).collect();
    stacks.sort_by_key(|&(_, count)| Reverse(count));
    (stacks, are_sampled)
}

fn notes_of(state: &ProbeState, total: &Hits, groups: &[(Group, Hits)]) -> Vec<String> {
    let untimed = if state.is_timed { total.count.saturating_sub(total.durations.count()) } else { 0 };
    let others = groups.iter().find(|(group, _)| *group == group.other()).map_or(0, |(_, hits)| hits.count);
    let counted = [
        (untimed, "hits have no duration, as their return or end point was never seen"),
        (others, "hits are under [other], as there were too many groups"),
        (state.lost.no_room, "hits or durations are missing, as the kernel's table was full; group by fewer values"),
        (state.lost.unreadable, "hits are left out, as a field of their condition couldn't be read"),
        (state.lost.forgotten, "calls have no duration, as too many were in progress at once"),
    ];
    let counted = counted.into_iter().filter(|&(count, _)| count > 0).map(|(count, what)| format!("{count} {what}"));
    let fault = (state.status.state != State::Ok).then(|| state.status.reason.clone());
    fault.into_iter().chain(state.notes.iter().cloned()).chain(counted).collect()
}

impl Findings {
    pub fn new(window: &Window, states: Vec<ProbeState>) -> Self {
        let finding = |state: ProbeState| {
            let mut usage = ProbeUsage::default();
            window.usage.values().filter_map(|it| it.probes.get(&state.name)).for_each(|more| usage.merge(more));
            let grouped = usage.groups().filter(|(group, _)| !group.0.is_empty());
            let mut groups: Vec<_> = grouped.map(|(group, hits)| (group.clone(), hits.clone())).collect();
            groups.sort_by_key(|(_, hits)| Reverse(hits.count));
            let (total, profile) = (usage.total(), window.profile(&ProfileKind::event(probe::PROFILE)));
            let (stacks, stacks_are_sampled) = stacks_of(profile, &state.name, total.count);
            let (notes, lost) = (notes_of(&state, &total, &groups), state.lost.by_cause());
            let ProbeState { name, status, is_timed, .. } = state;
            Finding { name, means: status.reason, is_timed, total, groups, stacks, stacks_are_sampled, lost, notes }
        };
        Self { duration: window.span.duration(), probes: states.into_iter().map(finding).collect() }
    }

    pub fn to_json(&self) -> Value {
        json!({"duration_ns": self.duration.as_nanos() as u64, "probes": Vec::from_iter(self.probes.iter().map(Finding::to_json))})
    }
}

impl Finding {
    fn latency(&self, Hits { durations, .. }: &Hits) -> Option<Value> {
        let bucket = |(index, count)| json!({"from_ns": bound(index - 1).round(), "to_ns": bound(index).round(), "count": count});
        let mut latency = json!({
            "count": durations.count(),
            "sum_ns": durations.sum_nanos,
            "buckets": Vec::from_iter(durations.buckets().map(bucket)),
        });
        QUANTILES
            .into_iter()
            .for_each(|(name, share)| latency[format!("{name}_ns")] = quantile(durations, share).into());
        self.is_timed.then_some(latency)
    }

    fn to_json(&self) -> Value {
        let group = |(group, hits): &(Group, Hits)| {
            let values = Map::from_iter(group.0.iter().map(|(field, value)| (field.to_string(), json!(value))));
            json!({"values": values, "count": hits.count, "latency": self.latency(hits)})
        };
        json!({
            "name": self.name,
            "means": self.means,
            "count": self.total.count,
            "latency": self.latency(&self.total),
            "groups": Vec::from_iter(self.groups.iter().map(group)),
            "stacks": Vec::from_iter(self.stacks.iter().map(|(frames, count)| json!({"frames": frames, "count": count}))),
            "stacks_are_sampled": self.stacks_are_sampled,
            "lost": Map::from_iter(self.lost.map(|(cause, count)| (cause.into(), count.into()))),
            "notes": self.notes,
        })
    }
}
