//! One closed interval of profiling.

use crate::{Health, Labels, Loss, Overhead, Profile, ProfileKind, Signal, Syscalls, TimeRange, Usage, link, slowest};
use std::collections::BTreeMap;
use std::sync::Arc;

/// All that an exporter sees. Every value is that of this interval alone.
#[derive(Clone, Debug, Default)]
pub struct Window {
    /// Its place among the agent's windows, from 1.
    pub sequence: u64,
    pub span: TimeRange,
    /// One for each kind whose signal runs, even if it is empty.
    pub profiles: Vec<Profile>,
    /// Totals by workload. A workload that is alive has an entry, even if it did nothing.
    pub usage: BTreeMap<Labels, Usage>,
    /// Whether that signal runs.
    pub has_syscalls: bool,
    /// The names of the probes that were asked for.
    pub probes: Vec<Arc<str>>,
    pub health: Health,
    pub overhead: Overhead,
    pub rules: RuleUse,
    /// Parts of earlier windows whose labels are known only now. Each ends a few nanoseconds before its window did, so
    /// that no two have the same span.
    pub late: Vec<Window>,
    /// Of such a part, its number from 1.
    pub part: u64,
}

/// What the include and exclude rules did.
#[derive(Clone, Debug, Default)]
pub struct RuleUse {
    /// For each rule that can select, in the config's order, whether it has matched a process since the rules were set.
    pub matched: Vec<bool>,
    /// Stacks of excluded processes that were taken before the kernel knew of them.
    pub discarded_stacks: u64,
}

impl Window {
    pub fn profile(&self, kind: &ProfileKind) -> Option<&Profile> {
        self.profiles.iter().find(|profile| profile.kind == *kind)
    }

    pub fn syscalls(&self) -> Option<Syscalls> {
        let rows = self.usage.iter().flat_map(|(workload, usage)| {
            usage.syscalls.iter().map(|(name, calls)| ((workload.clone(), name.clone()), (**calls).clone()))
        });
        // The overhead is read a little after the window's end.
        let unobserved =
            |signal| ((1.0 - self.overhead.observed(signal)) * self.span.duration().as_nanos() as f64) as u64;
        let unobserved_nanos = unobserved(Signal::Syscalls);
        self.has_syscalls.then(|| Syscalls {
            span: self.span,
            unobserved_nanos,
            slow_unobserved_nanos: unobserved_nanos.min(unobserved(Signal::OffCpu)),
            rows: rows.collect(),
            ..Syscalls::default()
        })
    }

    /// One of the same time and with the same kinds of profile, that holds nothing.
    pub fn emptied(&self) -> Self {
        let profiles = self.profiles.iter().map(Profile::emptied).collect();
        let Self { sequence, span, has_syscalls, .. } = *self;
        Self { sequence, span, profiles, has_syscalls, probes: self.probes.clone(), ..Self::default() }
    }

    /// The late parts that it brings, and then itself.
    pub fn parts(&self) -> impl Iterator<Item = &Self> {
        self.late.iter().chain([self])
    }

    /// Extends this window by a later one.
    pub fn merge(&mut self, later: &Self) {
        later.late.iter().for_each(|part| self.merge_data(part));
        // Resident memory is a level, of which only the latest counts.
        self.usage.values_mut().for_each(|usage| usage.resident = None);
        self.merge_data(later);
        self.sequence = later.sequence;
        self.probes.clone_from(&later.probes);
        self.health.merge(&later.health);
        self.overhead.merge(&later.overhead);
    }

    /// Adds all that a late part can hold. Its health and overhead came with the window that it was held back from.
    fn merge_data(&mut self, later: &Self) {
        self.span = self.span.union(later.span);
        for profile in &later.profiles {
            match self.profiles.iter_mut().find(|ours| ours.kind == profile.kind) {
                Some(ours) if ours.kind == ProfileKind::Tail => {
                    ours.merge(profile);
                    *ours = slowest::keep(ours, slowest::OVERALL);
                }
                Some(ours) => ours.merge(profile),
                None => self.profiles.push(profile.clone()),
            }
        }
        self.health.lose(Loss::SpanLink, link::thin(&mut self.profiles, link::MAX_MERGED));
        for (labels, usage) in &later.usage {
            self.usage.entry(labels.clone()).or_default().merge(usage);
        }
        self.has_syscalls |= later.has_syscalls;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_part_adds_its_time_and_leaves_the_overhead_alone() {
        let usage = BTreeMap::from([(Labels::default(), Usage { cpu_nanos: 5, ..Usage::default() })]);
        let late = Window { usage, ..Window::default() };
        let overhead = Overhead { kernel_nanos: Some([1, 2, 3, 0, 0]), ..Overhead::default() };
        let mut whole = Window { overhead, ..late.clone() };
        whole.merge(&Window { late: vec![late], ..whole.clone() });
        assert_eq!(
            (whole.usage[&Labels::default()].cpu_nanos, whole.overhead.kernel_nanos),
            (15, Some([2, 4, 6, 0, 0]))
        );
    }
}
