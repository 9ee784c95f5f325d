//! What was learned of each address of one binary.
//!
//! A large program shows new addresses for hours, but most of them share their answer with a neighbour. So an address
//! holds only the number of its answer. Most are never seen again, so those that lie unused are dropped.

use foldhash::{HashMap, fast::RandomState};
use indexmap::IndexSet;
use std::hash::Hash;

/// Beside an answer's number: the address was used since the last [`PerAddress::age`].
const USED: u32 = 1 << 31;

pub struct PerAddress<T> {
    /// Below 4 GiB, where nearly all code is linked.
    low: HashMap<u32, u32>,
    high: HashMap<u64, u32>,
    answers: IndexSet<T, RandomState>,
}

impl<T> Default for PerAddress<T> {
    fn default() -> Self {
        Self { low: HashMap::default(), high: HashMap::default(), answers: IndexSet::default() }
    }
}

impl<T: Hash + Eq> PerAddress<T> {
    pub fn get(&mut self, address: u64) -> Option<&T> {
        let number = match u32::try_from(address) {
            Ok(low) => self.low.get_mut(&low)?,
            Err(_) => self.high.get_mut(&address)?,
        };
        *number |= USED;
        self.answers.get_index((*number & !USED) as usize)
    }

    /// Gives whether no address has had an equal answer before.
    pub fn insert(&mut self, address: u64, answer: T) -> bool {
        let (number, is_new) = self.answers.insert_full(answer);
        match u32::try_from(address) {
            Ok(low) => self.low.insert(low, number as u32 | USED),
            Err(_) => self.high.insert(address, number as u32 | USED),
        };
        is_new
    }

    /// Drops the addresses that weren't used since the last call, and the answers that only they had.
    pub fn age(&mut self) {
        let mut before = Vec::from_iter(std::mem::take(&mut self.answers).into_iter().map(|it| (Some(it), 0)));
        let mut keep = |number: &mut u32| {
            let Some((answer, new)) = (*number & USED != 0).then(|| &mut before[(*number & !USED) as usize]) else {
                return false;
            };
            *new = answer.take().map_or(*new, |answer| self.answers.insert_full(answer).0 as u32);
            *number = *new;
            true
        };
        self.low.retain(|_, number| keep(number));
        self.high.retain(|_, number| keep(number));
        self.low.shrink_to_fit();
        self.high.shrink_to_fit();
    }

    pub fn answers(&self) -> impl Iterator<Item = &T> {
        self.answers.iter()
    }

    /// About how many bytes it holds, without what the answers point to.
    pub fn weight(&self) -> usize {
        10 * self.low.capacity() + 20 * self.high.capacity() + (18 + size_of::<T>()) * self.answers.capacity()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn an_address_that_lies_unused_for_a_generation_goes_with_its_answer() {
        let (mut known, high) = (PerAddress::default(), 1 << 40);
        [(1, "rare"), (2, "hot"), (3, "hot"), (high, "far")].into_iter().for_each(|(at, it)| _ = known.insert(at, it));
        known.age();
        assert!(known.get(3).is_some() && known.get(high).is_some());
        known.age();
        assert_eq!([1, 2, 3, high].map(|at| known.get(at).copied()), [None, None, Some("hot"), Some("far")]);
        assert_eq!(known.answers().count(), 2);
    }

    proptest! {
        #[test]
        fn each_address_has_its_last_answer(rows in prop::collection::vec((0..3u64, 0..8u64, 0..4u8), 0..60)) {
            let (mut packed, mut plain, mut seen) = (PerAddress::default(), HashMap::default(), [false; 4]);
            for (high, low, answer) in rows {
                let is_new = !std::mem::replace(&mut seen[usize::from(answer)], true);
                prop_assert_eq!(packed.insert(high << 32 | low, answer), is_new);
                plain.insert(high << 32 | low, answer);
            }
            for address in (0..3).flat_map(|high| (0..8).map(move |low| high << 32 | low)) {
                prop_assert_eq!(packed.get(address), plain.get(&address));
            }
        }
    }
}
