//! Shows each Prometheus a new series at 0 before its first value.
//!
//! `rate` and `increase` count only what a series grows between two samples, and by default Prometheus ignores a series'
//! start time. It would so miss a first burst of errors, and all of a short job.

use super::{Buckets, Families, Kind, Reading};
use indexmap::IndexMap;
use std::hash::{DefaultHasher, Hash, Hasher};

const MAX_SCRAPERS: usize = 64;

/// Tells one Prometheus from another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Scraper(u64);

impl Scraper {
    pub fn new(traits: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        traits.hash(&mut hasher);
        Self(hasher.finish())
    }
}

#[derive(Default)]
pub struct Scrapers {
    /// The first window that each has not seen. The one that came longest ago is first.
    next_windows: IndexMap<Scraper, u64>,
    /// No scraper has had the value of a series from this window on. One that seems new may be an old one with a new
    /// address, to which a 0 after a value would be a reset.
    first_unrevealed: u64,
}

impl Scrapers {
    /// `windows` have closed so far. A series from before `young_since` keeps its value, as all of that would seem to
    /// have come at once.
    pub fn zero_new_series(&mut self, families: &mut Families, scraper: Scraper, windows: u64, young_since: u64) {
        let first_new = self.next_windows.shift_remove(&scraper).unwrap_or(self.first_unrevealed);
        self.first_unrevealed = self.first_unrevealed.max(first_new);
        self.next_windows.insert(scraper, windows + 1);
        self.next_windows.drain(..self.next_windows.len().saturating_sub(MAX_SCRAPERS));

        let counting = families.iter_mut().filter(|(metric, _)| metric.kind != Kind::Gauge).flat_map(|(_, all)| all);
        for series in counting.filter(|it| it.since.window >= first_new && it.since.unix_nanos >= young_since) {
            series.reading = match series.reading {
                Reading::Number(_) => Reading::Number(0.0),
                Reading::Buckets(Buckets { scale, .. }) => Reading::Buckets(Buckets { scale, ..Buckets::default() }),
            };
        }
    }
}
