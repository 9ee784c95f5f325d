//! The tail: a profile in which each stack is one wait or one system call, and its weight is that one's length.

use crate::{Labels, Profile, labels};
use std::{cmp::Reverse, collections::BTreeMap};

/// How many a window keeps for each service, of each reason, and of each system call and its errno.
pub const PER_WINDOW: usize = 3;
/// The same for a longer time.
pub const OVERALL: usize = 10;

/// Only the `most` slowest of each kind, slowest first. Those within spans are a kind of their own.
pub fn keep(tail: &Profile, most: usize) -> Profile {
    let mut all: Vec<_> = tail.stacks().collect();
    all.sort_by_key(|(_, value)| Reverse(value.weight));
    let mut kept = BTreeMap::<(Labels, bool), usize>::new();
    let is_kind = |name: &str| {
        labels::WORKLOAD.contains(&name) || matches!(name, labels::REASON | labels::SYSCALL | labels::ERRNO)
    };
    let mut has_room = |labels: &Labels| {
        let count = kept.entry((labels.filter(is_kind), labels.get(labels::SPAN_ID).is_some())).or_default();
        *count += 1;
        *count <= most
    };
    all.retain(|(stack, _)| has_room(&stack.labels));
    let mut slowest = tail.emptied();
    slowest.copy_from(tail, all.into_iter().map(|(stack, value)| (stack.labels.clone(), &*stack.frames, value)));
    slowest
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ProfileKind;

    #[test]
    fn long_sleeps_and_other_services_crowd_nothing_out() {
        let mut tail = Profile::new(ProfileKind::Tail);
        for (service, reason, length) in
            [("a", "sleep", 70), ("a", "sleep", 90), ("a", "sleep", 80), ("a", "disk", 2), ("b", "sleep", 1)]
        {
            let time = length.to_string();
            let pairs = [(labels::SERVICE_NAME, service), (labels::REASON, reason), (labels::START_TIME, &time)];
            tail.add_marked(Labels::from_iter(pairs), "f", length);
        }
        assert_eq!(keep(&tail, 2).stacks().map(|(_, value)| value.weight).collect::<Vec<_>>(), [90, 80, 2, 1]);
    }
}
