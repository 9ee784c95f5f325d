//! What probes have counted and timed, and how each one is doing.

use crate::{Histogram, Status};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, sync::Arc};

/// The name of the profile that holds the calling stacks of all probes.
pub const PROFILE: &str = "probe";
/// The value of each field in the group of those hits that found no room in their own.
pub const OTHER: &str = "[other]";
/// The value of a field whose memory couldn't be read.
pub const UNREADABLE: &str = "[unreadable]";
/// Of one probe, in one workload.
pub const MAX_GROUPS: usize = 4096;

/// The fields that a probe is grouped by, each with its value.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Group(pub Vec<(Arc<str>, Arc<str>)>);

impl Group {
    pub fn other(&self) -> Self {
        Self(self.0.iter().map(|(field, _)| (field.clone(), OTHER.into())).collect())
    }

    /// As in `fd=3,comm=cat`.
    pub fn label(&self) -> String {
        self.0.iter().map(|(field, value)| format!("{field}={value}")).collect::<Vec<_>>().join(",")
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hits {
    pub count: u64,
    /// Of those whose end was seen. One may end in a later window than it is counted in.
    pub durations: Histogram<3>,
}

impl Hits {
    pub fn merge(&mut self, other: &Self) {
        self.count = self.count.saturating_add(other.count);
        self.durations.merge(&other.durations);
    }
}

/// The hits of one probe.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProbeUsage(BTreeMap<Group, Hits>);

impl ProbeUsage {
    pub fn add(&mut self, group: &Group, hits: &Hits) {
        let has_room = self.0.len() < MAX_GROUPS || self.0.contains_key(group);
        self.0.entry(if has_room { group.clone() } else { group.other() }).or_default().merge(hits);
    }

    pub fn merge(&mut self, other: &Self) {
        other.groups().for_each(|(group, hits)| self.add(group, hits));
    }

    pub fn groups(&self) -> impl Iterator<Item = (&Group, &Hits)> {
        self.0.iter()
    }

    pub fn total(&self) -> Hits {
        let mut total = Hits::default();
        self.0.values().for_each(|hits| total.merge(hits));
        total
    }
}

/// What one probe could not keep.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ProbeLosses {
    /// Hits, or their durations, that found the kernel's table full.
    pub no_room: u64,
    /// Hits that were left out as a field of their condition couldn't be read.
    pub unreadable: u64,
    /// Calls that were forgotten before their end, as too many were open.
    pub forgotten: u64,
}

impl ProbeLosses {
    pub fn by_cause(self) -> [(&'static str, u64); 3] {
        [("no_room", self.no_room), ("unreadable", self.unreadable), ("forgotten", self.forgotten)]
    }
}

/// How one probe is doing. Its counts run from the start of capture.
#[derive(Clone, Debug)]
pub struct ProbeState {
    pub name: Arc<str>,
    pub status: Status,
    /// Whether it is in place at this moment.
    pub is_attached: bool,
    pub is_timed: bool,
    /// What a reader of its results must know.
    pub notes: Vec<String>,
    pub lost: ProbeLosses,
    /// How long it was taken out to keep the budget.
    pub paused_nanos: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_past_the_limit_are_added_up_together() {
        let (mut usage, one) = (ProbeUsage::default(), Hits { count: 1, ..Hits::default() });
        for value in (0..MAX_GROUPS + 10).chain([0]) {
            usage.add(&Group(vec![("fd".into(), value.to_string().into())]), &one);
        }
        let count = |label| usage.groups().find(|(group, _)| group.label() == label).unwrap().1.count;
        assert_eq!((count("fd=0"), count("fd=[other]"), usage.total().count), (2, 10, MAX_GROUPS as u64 + 11));
    }
}
