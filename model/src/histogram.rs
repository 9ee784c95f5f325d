//! Sparse exponential histograms of durations.

use serde::{Deserialize, Serialize};

/// The buckets that hold something, each as its index and its count. A window has thousands, most with a few buckets.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts(Vec<(i32, u64)>);

impl Counts {
    /// In rising order.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (i32, u64)> {
        self.0.iter().copied()
    }

    pub fn total(&self) -> u64 {
        self.iter().fold(0, |sum, (_, count)| sum.saturating_add(count))
    }
}

impl Extend<(i32, u64)> for Counts {
    fn extend<I: IntoIterator<Item = (i32, u64)>>(&mut self, buckets: I) {
        // New ones are sorted in afterwards, as musl's `memmove` makes an insertion very slow.
        let known = self.0.len();
        for (index, count) in buckets.into_iter().filter(|&(_, count)| count > 0) {
            match self.0[..known].binary_search_by_key(&index, |&(index, _)| index) {
                Ok(at) => self.0[at].1 = self.0[at].1.saturating_add(count),
                Err(_) => self.0.push((index, count)),
            }
        }
        if !self.0[known.saturating_sub(1)..].is_sorted_by(|a, b| a.0 < b.0) {
            self.0.sort_by_key(|&(index, _)| index);
            self.0.dedup_by(|next, last| (next.0 == last.0).then(|| last.1 = last.1.saturating_add(next.1)).is_some());
        }
    }
}

/// Bucket `i` counts durations in `(base^(i-1), base^i]` seconds, where `base = 2^(2^-SCALE)`.
///
/// These are the buckets of a Prometheus native histogram whose schema is `SCALE`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Histogram<const SCALE: u8> {
    pub counts: Counts,
    pub sum_nanos: u64,
}

impl<const SCALE: u8> Histogram<SCALE> {
    pub fn add(&mut self, index: i32, count: u64) {
        self.counts.extend([(index, count)]);
    }

    pub fn merge(&mut self, other: &Self) {
        self.counts.extend(other.buckets());
        self.sum_nanos = self.sum_nanos.saturating_add(other.sum_nanos);
    }

    pub fn count(&self) -> u64 {
        self.counts.total()
    }

    /// The buckets that hold something, in rising order.
    pub fn buckets(&self) -> impl Iterator<Item = (i32, u64)> {
        self.counts.iter()
    }

    /// The duration in seconds that `rank` calls didn't pass, as the middle of its bucket. The first rank is 1.
    pub fn at_rank(&self, rank: u64) -> Option<f64> {
        let mut left = rank;
        let holds_it = |&(_, count): &(i32, u64)| {
            left = left.saturating_sub(count);
            left == 0
        };
        let (index, _) = self.buckets().find(holds_it)?;
        Some(Self::middle(index))
    }

    /// In seconds.
    fn middle(index: i32) -> f64 {
        ((f64::from(index) - 0.5) / f64::from(1u32 << SCALE)).exp2()
    }

    pub fn sum_of_squared_nanos(&self) -> f64 {
        self.buckets().map(|(index, count)| count as f64 * (Self::middle(index) * 1e9).powi(2)).sum()
    }

    /// `factor` times as many of each. With `dither` at random from 0 to 1, rounding favours no bucket.
    pub fn scaled(&self, factor: f64, mut dither: f64) -> Self {
        let mut scaled = Self { counts: Counts::default(), sum_nanos: (self.sum_nanos as f64 * factor) as u64 };
        for (index, count) in self.buckets() {
            let exact = count as f64 * factor + dither;
            dither = exact.fract();
            scaled.add(index, exact as u64);
        }
        scaled
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::collection::vec;

    #[test]
    fn a_rank_is_within_five_percent_from_a_microsecond_to_minutes() {
        for seconds in (0..200).map(|step| 1e-6 * 1.1f64.powi(step)) {
            let mut histogram = Histogram::<3>::default();
            histogram.add(-200, 98);
            histogram.add((seconds.log2() * 8.0).ceil() as i32, 2);
            assert!((histogram.at_rank(99).unwrap() / seconds - 1.0).abs() < 0.05, "{seconds}");
            assert!(histogram.at_rank(98) < Some(1e-7) && histogram.at_rank(101).is_none());
        }
    }

    proptest::proptest! {
        #[test]
        fn buckets_add_up_in_any_order(batches in vec(vec((-9..9, 0..4u64), 0..9), 0..6)) {
            let (mut counts, mut expected) = (Counts::default(), std::collections::BTreeMap::new());
            for batch in batches {
                batch.iter().filter(|it| it.1 > 0).for_each(|&(index, count)| *expected.entry(index).or_default() += count);
                counts.extend(batch);
            }
            proptest::prop_assert_eq!(counts.0, Vec::from_iter(expected));
        }
    }

    #[test]
    fn scaling_loses_no_count_to_rounding() {
        let mut histogram = Histogram::<3>::default();
        (0..100).for_each(|index| histogram.add(index, 1));
        assert_eq!(histogram.scaled(1.25, 0.5).count(), 125);
    }
}
