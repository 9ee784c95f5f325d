//! Scales the stacks and the wakers of each place that waits to that place's exact time.

use crate::raw::{Owner, RawFrame, Stacks, What};
use foldhash::HashMap;
use sojourn_capture::SiteId;
use sojourn_model::{Frame, Value};

/// `site_nanos` gives a site's time in this window.
pub fn scale(stacks: &mut Stacks, site_nanos: impl Fn(SiteId) -> Option<u64>, has_wakers: bool) {
    // For each site, the weight of its stacks and that of its wakers.
    let mut sampled = HashMap::<SiteId, [u64; 2]>::default();
    let column = |what: &What| usize::from(matches!(what, What::Wakeup { .. }));
    for (Owner { what, .. }, its) in &stacks.by_owner {
        let weight = its.values().map(|value| value.weight).sum::<u64>();
        what.site().into_iter().for_each(|site| sampled.entry(site).or_default()[column(what)] += weight);
    }
    let mut unwoken = Vec::new();
    for (owner, its) in &mut stacks.by_owner {
        let Some((site, nanos)) = owner.what.site().and_then(|site| Some((site, site_nanos(site)?))) else { continue };
        let all = sampled[&site][column(&owner.what)];
        let scale = |value: &mut Value| {
            value.weight = (u128::from(value.weight) * u128::from(nanos) / u128::from(all.max(1))) as u64
        };
        its.values_mut().for_each(scale);
        stacks.links.values_mut(owner).for_each(scale);
        // A site's first stack weighs next to nothing beside others.
        its.retain(|_, value| value.weight > 1);
        if let (What::Wait(waited), [_, 0], true) = (&owner.what, sampled[&site], has_wakers) {
            let what = What::Wakeup { waited: *waited, waker: None, waker_frames: 1 };
            unwoken.push((Owner { what, ..owner.clone() }, its.clone()));
        }
    }
    // Its wakeups all passed between the budget's time slices.
    for (owner, its) in unwoken {
        let marker = stacks.intern(RawFrame::Marker(Frame::UNOBSERVED));
        let joined = its.into_iter().map(|(stack, value)| ([&[marker], &*stack].concat().into(), value));
        stacks.by_owner.entry(owner).or_default().extend(joined);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::raw::{Threads, Waited};
    use sojourn_model::{Reason, Wait};

    #[test]
    fn each_site_gets_its_exact_time_and_its_first_stack_counts_only_alone() {
        let mut stacks = Stacks::default();
        for (site, frame, weight) in [(1, 10, 1), (2, 20, 1), (2, 21, 3_000_000), (2, 22, 1_000_000), (0, 30, 77)] {
            let what = What::Wait(Waited { site: SiteId::new(site), ..Wait::new(Reason::Lock).into() });
            let owner = Owner { threads: Threads::NOBODY, what };
            assert!(stacks.add(owner, &[RawFrame::Kernel(frame)], Value { samples: 0, weight }));
        }
        scale(&mut stacks, |site| Some(if site.get() == 1 { 500 } else { 4_000_001 }), true);
        let weights = |is_wakeup: bool| {
            let owners =
                stacks.by_owner.iter().filter(|(owner, _)| matches!(owner.what, What::Wakeup { .. }) == is_wakeup);
            let mut weights: Vec<_> = owners.flat_map(|(_, its)| its.values().map(|value| value.weight)).collect();
            weights.sort_unstable();
            weights
        };
        assert_eq!(weights(false), [77, 500, 1_000_000, 3_000_000]);
        assert_eq!(weights(true), [500, 1_000_000, 3_000_000]);
    }
}
