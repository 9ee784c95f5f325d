//! Proves that code which can be freed was already in its place when a sample was taken.
//!
//! The runtime reuses the memory of a `DynamicMethod` and of a collectible assembly, and keeps no count of that. So a lease
//! watches one method there, its witness. If that was the same before the sample and after it, so was all that lives and dies
//! with it, unless it went and an equal one came. Where that may happen, many looks in a row must agree.

use crate::Cache;

const CACHE_BYTES: usize = 512 << 10;
const MANY_LOOKS: u32 = 24;

/// A method as one look found it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Witness {
    pub start: u64,
    /// Fingerprints of its name, and of where its parts lie and what its code begins with.
    pub name: u64,
    pub body: u64,
}

/// One life of the code that a lease covers.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Term {
    /// The start of a dynamic method, or of a collectible assembly's section.
    place: u64,
    serial: u64,
}

struct Lease {
    witness: Witness,
    serial: u64,
    first_look: u64,
    last_look: u64,
    looks: u32,
}

pub struct Leases {
    by_place: Cache<u64, Lease>,
    /// How many leases have had a witness of each name.
    by_name: Cache<u64, u32>,
    last_serial: u64,
    /// Some witness has gone, so this process does free code.
    pub has_seen_reuse: bool,
}

/// When a sample was taken, and a time before the reads for it. `clock` gives a time after them.
#[derive(Clone, Copy)]
pub struct Times {
    pub sample: u64,
    pub now: u64,
    pub clock: fn() -> u64,
}

impl Leases {
    pub fn new() -> Self {
        let (by_place, by_name) = (Cache::new(CACHE_BYTES), Cache::new(CACHE_BYTES / 2));
        Self { by_place, by_name, last_serial: 0, has_seen_reuse: false }
    }

    /// Looks at a lease's witness again. `look` reads the method that begins at an address.
    fn renew(&mut self, place: u64, times: Times, look: impl FnOnce(u64) -> Option<Witness>) -> Option<Term> {
        let lease = self.by_place.get(&place)?;
        if look(lease.witness.start) != Some(lease.witness) {
            self.by_place.remove(&place);
            self.has_seen_reuse = true;
            return None;
        }
        lease.looks = lease.looks.saturating_add((lease.last_look < times.sample).into());
        lease.last_look = times.now;
        Some(Term { place, serial: lease.serial })
    }

    /// The term of the method at `start`. Call it after reading that method, so that a change meanwhile shows.
    pub fn term(
        &mut self,
        place: u64,
        start: u64,
        times: Times,
        mut look: impl FnMut(u64) -> Option<Witness>,
    ) -> Option<Term> {
        self.renew(place, times, &mut look).or_else(|| {
            let witness = look(start)?;
            self.last_serial += 1;
            let (serial, first_look) = (self.last_serial, (times.clock)());
            self.by_place.insert(place, Lease { witness, serial, first_look, last_look: times.now, looks: 1 }, 0);
            let before = self.by_name.get(&witness.name).map_or(0, |count| *count);
            self.by_name.insert(witness.name, before.saturating_add(1), 0);
            Some(Term { place, serial })
        })
    }

    /// Whether the term lasted until after the sample. One look serves all the samples before it.
    pub fn lasts(&mut self, term: Term, times: Times, look: impl FnOnce(u64) -> Option<Witness>) -> bool {
        let last_look = self.by_place.get(&term.place).filter(|it| it.serial == term.serial).map(|it| it.last_look);
        last_look.is_some_and(|last| last >= times.sample || self.renew(term.place, times, look).is_some())
    }

    /// For a term that lasts: whether it had begun by the time of the sample.
    pub fn had_begun(&mut self, term: Term, times: Times) -> bool {
        let Some(lease) = self.by_place.get(&term.place) else { return false };
        let may_recur = self.has_seen_reuse && self.by_name.get(&lease.witness.name).is_none_or(|count| *count > 1);
        lease.first_look <= times.sample && (!may_recur || lease.looks >= MANY_LOOKS)
    }

    pub fn weight(&self) -> usize {
        self.by_place.weight() + self.by_name.weight()
    }

    pub fn age(&mut self) {
        self.by_place.age();
        self.by_name.age();
    }

    pub fn forget(&mut self) {
        self.by_place.clear();
        self.by_name.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which of these samples get a name, where each is read with the method of that name in the one place.
    fn named(names: impl IntoIterator<Item = u64>) -> Vec<bool> {
        thread_local!(static NOW: std::cell::Cell<u64> = const { std::cell::Cell::new(0) });
        let mut leases = Leases::new();
        let sample = |name| {
            NOW.set(NOW.get() + 10);
            let times = Times { sample: NOW.get() - 5, now: NOW.get(), clock: || NOW.get() };
            let term = leases.term(1, 1, times, |start| Some(Witness { start, name, body: 0 })).unwrap();
            leases.had_begun(term, times)
        };
        names.into_iter().map(sample).collect()
    }

    #[test]
    fn a_method_is_named_once_it_was_seen_before_and_after_and_later_if_its_name_recurs() {
        assert_eq!(named([1, 1, 2, 2, 3]), [false, true, false, true, false]);
        let recurring = named([1, 2].into_iter().chain([1; 30]));
        assert_eq!(recurring.iter().position(|&is_named| is_named), Some(1 + MANY_LOOKS as usize));
    }
}
