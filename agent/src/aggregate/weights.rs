//! Scales the sampled stacks of waits, and their wakers, to the exact time that they stand for. So no stack has more
//! time than its threads waited.

use super::keys::{Owner, StackId, StackKind, ThreadTimes, Threads, TimeKind};
use super::stacks::Stacks;
use foldhash::HashMap;
use sojourn_capture::{Basis, SiteId, method::Wakers};
use sojourn_model::{Value, Wait};

/// Waits whose time is known as a sum.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Stratum {
    Site(SiteId),
    /// Those of some threads that have no site.
    Rest(Threads, Wait),
}

fn stratum(Owner { threads, kind }: &Owner) -> Option<Stratum> {
    let waited = kind.waited()?;
    match waited.basis {
        Basis::Exact => None,
        Basis::Site(site) => Some(Stratum::Site(site)),
        Basis::Sampled => Some(Stratum::Rest(threads.clone(), waited.wait)),
    }
}

pub fn scale(
    stacks: &mut Stacks,
    site_nanos: &std::collections::HashMap<SiteId, u64>,
    times: &ThreadTimes,
    wakers: Wakers,
) {
    // For each stratum, the weight of its stacks and that of its wakers.
    let mut sampled = HashMap::<Stratum, [u64; 2]>::default();
    let column = |kind: &StackKind| usize::from(matches!(kind, StackKind::Wakeup { .. }));
    for ((owner, _), value) in &stacks.sums {
        if let Some(stratum) = stratum(owner) {
            sampled.entry(stratum).or_default()[column(&owner.kind)] += value.weight;
        }
    }
    let mut without_waker = Vec::new();
    stacks.sums.retain(|key @ (owner, stack), value| {
        let Some(stratum) = stratum(owner) else { return true };
        let (weights, is_site) = (sampled[&stratum], matches!(stratum, Stratum::Site(_)));
        let nanos = match stratum {
            Stratum::Site(site) => site_nanos.get(&site).copied(),
            Stratum::Rest(threads, wait) => times.get(&(threads, TimeKind::Wait(wait))).map(|sum| sum.sampled_nanos),
        };
        let (nanos, all) = (u128::from(nanos.unwrap_or(0)), u128::from(weights[column(&owner.kind)].max(1)));
        let scale = |value: &mut Value| value.weight = (u128::from(value.weight) * nanos / all) as u64;
        scale(value);
        stacks.links.values_mut(key).for_each(scale);
        // A site's first stack weighs next to nothing beside others.
        let is_kept = value.weight > 1;
        if let (StackKind::Wait(waited), [_, 0], Wakers::Sampled, true) =
            (&owner.kind, weights, wakers, is_kept && is_site)
        {
            let kind = StackKind::Wakeup { waited: *waited, waker: None, waker_stack: StackId::UNOBSERVED };
            without_waker.push(((Owner { kind, ..owner.clone() }, *stack), *value));
        }
        is_kept
    });
    stacks.without_waker = without_waker;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::aggregate::{TimeSum, Waited};
    use crate::unwind::RawFrame;
    use proptest::{collection::vec, prelude::*};
    use sojourn_model::Reason;

    fn site(number: u32) -> Basis {
        Basis::Site(SiteId::new(number).unwrap())
    }

    /// Of stacks that each have a frame of their own, and then of their wakers.
    fn scaled(sampled: &[(Basis, u64)], site_nanos: [u64; 2], sampled_nanos: u64) -> [Vec<u64>; 2] {
        let (mut stacks, wait) = (Stacks::default(), Wait::new(Reason::Lock));
        for (frame, &(basis, weight)) in (0..).zip(sampled) {
            let owner = Owner { threads: Threads::NOBODY, kind: StackKind::Wait(Waited { basis, ..wait.into() }) };
            let stack = stacks.intern(&[RawFrame::Kernel(frame)]).unwrap();
            assert!(stacks.add(owner, stack, None, Value { samples: 0, weight }));
        }
        let entry = TimeSum { sampled_nanos, ..TimeSum::default() };
        let times = ThreadTimes::from_iter([((Threads::NOBODY, TimeKind::Wait(wait)), entry)]);
        scale(&mut stacks, &(1..).filter_map(SiteId::new).zip(site_nanos).collect(), &times, Wakers::Sampled);
        [false, true].map(|is_wakeup| {
            let owners =
                stacks.all_sums().filter(|((owner, _), _)| matches!(owner.kind, StackKind::Wakeup { .. }) == is_wakeup);
            let mut weights: Vec<_> = owners.map(|(_, value)| value.weight).collect();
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
