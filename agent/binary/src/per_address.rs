//! What was learned of each address of one binary.
//!
//! A large program shows new addresses for hours, but most of them share their answer with a neighbour. So an address
//! holds only the number of its answer.

use foldhash::{HashMap, fast::RandomState};
use indexmap::IndexSet;
use std::hash::Hash;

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
    pub fn get(&self, address: u64) -> Option<&T> {
        let number = u32::try_from(address).map_or_else(|_| self.high.get(&address), |low| self.low.get(&low));
        self.answers.get_index(*number? as usize)
    }

    /// Gives whether no address has had an equal answer before.
    pub fn insert(&mut self, address: u64, answer: T) -> bool {
        let (number, is_new) = self.answers.insert_full(answer);
        match u32::try_from(address) {
            Ok(low) => self.low.insert(low, number as u32),
            Err(_) => self.high.insert(address, number as u32),
        };
        is_new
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
