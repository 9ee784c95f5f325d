//! What was read of a process, within a budget of bytes.

use foldhash::HashMap;
use std::hash::Hash;

/// It has two generations, of half the budget each. What isn't used for a whole generation goes.
pub struct Cache<K, V> {
    young: HashMap<K, (V, usize)>,
    old: HashMap<K, (V, usize)>,
    young_bytes: usize,
    old_bytes: usize,
    budget: usize,
}

impl<K: Hash + Eq, V> Cache<K, V> {
    pub fn new(budget: usize) -> Self {
        Self { young: HashMap::default(), old: HashMap::default(), young_bytes: 0, old_bytes: 0, budget }
    }

    pub fn get(&mut self, key: &K) -> Option<&mut V> {
        if !self.old.is_empty()
            && let Some((key, (value, bytes))) = self.old.remove_entry(key)
        {
            self.old_bytes -= bytes;
            return Some(self.put(key, value, bytes));
        }
        self.young.get_mut(key).map(|(value, _)| value)
    }

    /// `heap_bytes` is what the value holds besides itself.
    pub fn insert(&mut self, key: K, value: V, heap_bytes: usize) -> &mut V {
        self.remove(&key);
        self.put(key, value, heap_bytes + 2 * size_of::<(K, V, usize)>())
    }

    fn put(&mut self, key: K, value: V, bytes: usize) -> &mut V {
        if self.young_bytes + bytes > self.budget / 2 {
            self.age();
        }
        self.young_bytes += bytes;
        &mut self.young.entry(key).insert_entry((value, bytes)).into_mut().0
    }

    /// Begins a new generation.
    pub fn age(&mut self) {
        (self.old, self.old_bytes) = (std::mem::take(&mut self.young), std::mem::take(&mut self.young_bytes));
    }

    pub fn remove(&mut self, key: &K) {
        self.young_bytes -= self.young.remove(key).map_or(0, |(_, bytes)| bytes);
        self.old_bytes -= self.old.remove(key).map_or(0, |(_, bytes)| bytes);
    }

    pub fn weight(&self) -> usize {
        self.young_bytes + self.old_bytes
    }

    pub fn clear(&mut self) {
        *self = Self::new(self.budget);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_used_stays_while_the_rest_keeps_to_the_budget() {
        let mut cache = Cache::new(10_000);
        for key in 0..1000 {
            cache.insert(key, key, 100);
            assert!(cache.get(&0).is_some() && cache.weight() <= 10_000);
        }
        assert_eq!([1, 999].map(|key| cache.get(&key).copied()), [None, Some(999)]);
    }

    #[test]
    fn what_lies_idle_for_a_generation_goes_though_there_is_room() {
        let mut cache = Cache::new(10_000);
        cache.insert("used", (), 0);
        cache.insert("idle", (), 0);
        cache.age();
        cache.get(&"used");
        cache.age();
        assert_eq!(["used", "idle"].map(|key| cache.get(&key).is_some()), [true, false]);
    }
}
