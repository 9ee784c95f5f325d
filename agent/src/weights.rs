//! Scales the sampled stacks of waits, and their wakers, to the exact time that they stand for. So no stack has more
//! time than its threads waited.

use crate::raw::{Ledger, Owner, RawFrame, Spent, Stacks, Threads, What};
use foldhash::HashMap;
use sojourn_capture::{Basis, SiteId};
use sojourn_model::{Frame, Value, Wait};

/// Waits whose time is known as a sum.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Stratum {
    Site(SiteId),
    /// Those of some threads that have no site.
    Rest(Threads, Wait),
}

fn stratum(Owner { threads, what }: &Owner) -> Option<Stratum> {
    let waited = what.waited()?;
    match waited.basis {
        Basis::Exact => None,
        Basis::Site(site) => Some(Stratum::Site(site)),
        Basis::Sampled => Some(Stratum::Rest(threads.clone(), waited.wait)),
    }
}

pub fn scale(
    stacks: &mut Stacks,
    site_nanos: &std::collections::HashMap<SiteId, u64>,
    ledger: &Ledger,
    has_wakers: bool,
) {
    // For each stratum, the weight of its stacks and that of its wakers.
    let mut sampled = HashMap::<Stratum, [u64; 2]>::default();
    let column = |what: &What| usize::from(matches!(what, What::Wakeup { .. }));
    for (owner, its) in &stacks.by_owner {
        let weight = its.values().map(|value| value.weight).sum::<u64>();
        stratum(owner)
            .into_iter()
            .for_each(|stratum| sampled.entry(stratum).or_default()[column(&owner.what)] += weight);
    }
    let mut unwoken = Vec::new();
    for (owner, its) in &mut stacks.by_owner {
        let Some(stratum) = stratum(owner) else { continue };
        let (weights, is_site) = (sampled[&stratum], matches!(stratum, Stratum::Site(_)));
        let nanos = match stratum {
            Stratum::Site(site) => site_nanos.get(&site).copied(),
            Stratum::Rest(threads, wait) => ledger.get(&(threads, Spent::Wait(wait))).map(|entry| entry.sampled_nanos),
        };
        let (nanos, all) = (u128::from(nanos.unwrap_or(0)), u128::from(weights[column(&owner.what)].max(1)));
        let scale = |value: &mut Value| value.weight = (u128::from(value.weight) * nanos / all) as u64;
        its.values_mut().for_each(scale);
        stacks.links.values_mut(owner).for_each(scale);
        // A site's first stack weighs next to nothing beside others.
        its.retain(|_, value| value.weight > 1);
        if let (What::Wait(waited), [_, 0], true) = (&owner.what, weights, has_wakers && is_site) {
            let what = What::Wakeup { waited: *waited, waker: None, waker_frames: 1 };
            unwoken.push((Owner { what, ..owner.clone() }, its.clone()));
        }
    }
    // No waker's stack was taken for this site.
    for (owner, its) in unwoken {
        let marker = stacks.intern(RawFrame::Marker(Frame::UNOBSERVED));
        let joined = its.into_iter().map(|(stack, value)| ([&[marker], &*stack].concat().into(), value));
        stacks.by_owner.entry(owner).or_default().extend(joined);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::raw::{Entry, Waited};
    use proptest::{collection::vec, prelude::*};
    use sojourn_model::Reason;

    fn site(number: u32) -> Basis {
        Basis::Site(SiteId::new(number).unwrap())
    }

    /// Of stacks that each have a frame of their own, and then of their wakers.
    fn scaled(sampled: &[(Basis, u64)], site_nanos: [u64; 2], sampled_nanos: u64) -> [Vec<u64>; 2] {
        let (mut stacks, wait) = (Stacks::default(), Wait::new(Reason::Lock));
        for (frame, &(basis, weight)) in (0..).zip(sampled) {
            let owner = Owner { threads: Threads::NOBODY, what: What::Wait(Waited { basis, ..wait.into() }) };
            assert!(stacks.add(owner, &[RawFrame::Kernel(frame)], Value { samples: 0, weight }));
        }
        let entry = Entry { sampled_nanos, ..Entry::default() };
        let ledger = Ledger::from_iter([((Threads::NOBODY, Spent::Wait(wait)), entry)]);
        scale(&mut stacks, &(1..).filter_map(SiteId::new).zip(site_nanos).collect(), &ledger, true);
        [false, true].map(|is_wakeup| {
            let owners =
                stacks.by_owner.iter().filter(|(owner, _)| matches!(owner.what, What::Wakeup { .. }) == is_wakeup);
            let mut weights: Vec<_> = owners.flat_map(|(_, its)| its.values().map(|value| value.weight)).collect();
            weights.sort_unstable();
            weights
        })
    }

    #[test]
    fn each_site_gets_its_exact_time_and_its_first_stack_counts_only_alone() {
        let sampled = [(site(1), 1), (site(2), 1), (site(2), 3_000_000), (site(2), 1_000_000), (Basis::Exact, 77)];
        let [stacks, wakers] = scaled(&sampled, [500, 4_000_001], 0);
        assert_eq!((stacks, wakers), (vec![77, 500, 1_000_000, 3_000_000], vec![500, 1_000_000, 3_000_000]));
    }

    proptest! {
        #[test]
        fn stacks_have_neither_more_nor_less_time_than_was_waited(
            sampled in vec((prop::sample::select(vec![Basis::Exact, Basis::Sampled, site(1), site(2)]), 1..1u64 << 34), 0..20),
            nanos in prop::array::uniform3(0..1u64 << 44),
        ) {
            let exact = sampled.iter().filter(|(basis, _)| *basis == Basis::Exact).map(|&(_, weight)| weight);
            let strata = [site(1), site(2), Basis::Sampled].into_iter().zip(nanos);
            let explained = strata.filter(|(basis, _)| sampled.iter().any(|(its, _)| its == basis)).map(|it| it.1);
            let waited: u64 = exact.chain(explained).sum();
            let total: u64 = scaled(&sampled, [nanos[0], nanos[1]], nanos[2])[0].iter().sum();
            prop_assert!((waited.saturating_sub(2 * sampled.len() as u64)..=waited).contains(&total));
        }
    }
}
