//! Proves that code which can be freed was already in its place when a sample was taken.
//!
//! The runtime reuses the memory of a `DynamicMethod` and of a collectible assembly, and keeps no count of that. So a lease
//! watches one method there, its witness. If that was the same before the sample and after it, so was all that lives and dies
//! with it, unless it went and an equal one came. To rule that out, many looks in a row must agree: at this witness, or at all of
//! the process's together.

use crate::Cache;

const CACHE_BYTES: usize = 512 << 10;
const MANY_LOOKS: u32 = 24;
/// So many looks must agree before a process is trusted not to replace code: at first, and once it has freed some.
const FIRST_DOUBT: u32 = 8;
const DOUBT_AFTER_REUSE: u32 = 2048;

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
    last_serial: u64,
    /// How many more looks must agree.
    doubt: u32,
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
        Self { by_place: Cache::new(CACHE_BYTES), last_serial: 0, doubt: FIRST_DOUBT }
    }

    /// Some code that ran is gone.
    pub fn note_reuse(&mut self) {
        self.doubt = DOUBT_AFTER_REUSE;
    }

    pub fn has_seen_reuse(&self) -> bool {
        self.doubt > FIRST_DOUBT
    }

    /// Looks at a lease's witness again. `look` reads the method that begins at an address.
    fn renew(&mut self, place: u64, times: Times, look: impl FnOnce(u64) -> Option<Witness>) -> Option<Term> {
        let lease = self.by_place.get(&place)?;
        if look(lease.witness.start) != Some(lease.witness) {
            self.by_place.remove(&place);
            self.note_reuse();
            return None;
        }
        let is_new = u32::from(lease.last_look < times.sample);
        (lease.looks, self.doubt) = (lease.looks.saturating_add(is_new), self.doubt.saturating_sub(is_new));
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
        lease.first_look <= times.sample && (self.doubt == 0 || lease.looks >= MANY_LOOKS)
    }

    pub fn weight(&self) -> usize {
        self.by_place.weight()
    }

    pub fn age(&mut self) {
        self.by_place.age();
    }

    pub fn forget(&mut self) {
        self.by_place.clear();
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
    fn a_method_is_named_once_enough_looks_agree_and_later_where_code_was_replaced() {
        let first_named = |names: &[&[u64]]| named(names.concat()).iter().position(|&is_named| is_named);
        assert_eq!(first_named(&[&[1; 30]]), Some(FIRST_DOUBT as usize));
        assert_eq!(first_named(&[&[1, 2], &[1; 30]]), Some(1 + MANY_LOOKS as usize));
        assert_eq!(first_named(&[&[1, 1, 1, 2][..]; 20]), None);
    }
}
