//! The tail: a profile in which each stack is one wait or one system call, and its weight is that one's length.

use crate::{Profile, fingerprint, labels};
use foldhash::HashMap;
use std::cmp::Reverse;

/// How many a window keeps for each service, of each reason, and of each system call and its errno.
pub const PER_WINDOW: usize = 3;
/// The same for a longer time.
pub const OVERALL: usize = 10;

/// Admits so many events of each kind. Those within spans are a kind of their own.
pub struct Quota {
    most: usize,
    /// By the kind's fingerprint.
    offered: HashMap<(u64, bool), usize>,
}

impl Quota {
    pub fn new(most: usize) -> Self {
        Self { most, offered: HashMap::default() }
    }

    /// Offer the slowest first. The event's labels may come in any order.
    pub fn admits<'a>(&mut self, its: impl Iterator<Item = (&'a str, &'a str)>, is_in_span: bool) -> bool {
        let tells_kind = |(name, _): &(&str, _)| {
            labels::WORKLOAD.contains(name) || matches!(*name, labels::REASON | labels::SYSCALL | labels::ERRNO)
        };
        let kind = its.filter(tells_kind).map(|pair| fingerprint(&pair)).fold(0, u64::wrapping_add);
        let count = self.offered.entry((kind, is_in_span)).or_default();
        *count += 1;
        *count <= self.most
    }
}

/// Only the `most` slowest of each kind, slowest first.
pub fn keep(tail: &Profile, most: usize) -> Profile {
    let (mut all, mut quota) = (Vec::from_iter(tail.stacks()), Quota::new(most));
    all.sort_by_key(|(_, value)| Reverse(value.weight));
    all.retain(|(stack, _)| quota.admits(stack.labels.iter(), stack.labels.get(labels::SPAN_ID).is_some()));
    let mut slowest = tail.emptied();
    slowest.copy_from(tail, all.into_iter().map(|(stack, value)| (stack.labels.clone(), &*stack.frames, value)));
    slowest
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Labels, ProfileKind};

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
