//! Whether two measurements differ by more than chance.

use serde::Serialize;
use statrs::function::{beta::checked_beta_reg, erf::erfc};

/// How often a comparison of equal things may find a difference.
pub const SIGNIFICANCE: f64 = 0.01;

/// Of repeated runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Spread {
    pub mean: f64,
    /// The sample's standard deviation. It is 0 for fewer than two runs.
    pub deviation: f64,
    pub count: usize,
}

impl Spread {
    pub fn of(values: &[f64]) -> Self {
        let count = values.len();
        let mean = values.iter().sum::<f64>() / count.max(1) as f64;
        let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
        Self { mean, deviation: (squares / count.saturating_sub(1).max(1) as f64).sqrt(), count }
    }

    /// The standard deviation of the mean.
    pub fn error(&self) -> f64 {
        self.deviation / (self.count.max(1) as f64).sqrt()
    }
}

/// The chance of means so far apart if the true ones are equal, by Welch's test. It is 1 for fewer than two runs.
pub fn welch(a: &Spread, b: &Spread) -> f64 {
    if a.count < 2 || b.count < 2 || a.mean == b.mean {
        return 1.0;
    }
    let variance = a.error().powi(2) + b.error().powi(2);
    if variance == 0.0 {
        return 0.0;
    }
    let part = |of: &Spread| (of.error().powi(2) / variance).powi(2) / (of.count - 1) as f64;
    let (freedom, t_squared) = (1.0 / (part(a) + part(b)), (a.mean - b.mean).powi(2) / variance);
    checked_beta_reg(freedom / 2.0, 0.5, freedom / (freedom + t_squared)).unwrap_or(1.0)
}

/// The chance of so large a difference, if it has a normal distribution about 0.
pub fn normal(difference: f64, variance: f64) -> f64 {
    if difference == 0.0 { 1.0 } else { erfc(difference.abs() / (2.0 * variance).sqrt()) }
}

/// The chance of counts so uneven, if each sample falls to the second with the chance `share`.
pub fn binomial(first: f64, second: f64, share: f64) -> f64 {
    let all = first + second;
    let variance = all * share * (1.0 - share);
    // The library's series is cut too early for such counts, where the normal curve fits.
    if variance > 1000.0 {
        return normal(second - all * share, variance);
    }
    let at_least = |count: f64, others: f64, share: f64| checked_beta_reg(count, others + 1.0, share).unwrap_or(1.0);
    (2.0 * at_least(second, first, share).min(at_least(first, second, 1.0 - share))).min(1.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn welchs_test_meets_the_table_of_t() {
        // With 8 degrees of freedom, 1% of t lies beyond 3.355.
        let spread = |mean| Spread { mean, deviation: 2.5f64.sqrt(), count: 5 };
        assert!((welch(&spread(0.0), &spread(3.355)) - 0.01).abs() < 1e-5);
        assert_eq!(welch(&Spread::of(&[1.0]), &spread(9.0)), 1.0);
        assert_eq!(Spread::of(&[1.0, 3.0, 5.0]), Spread { mean: 3.0, deviation: 2.0, count: 3 });
    }

    #[test]
    fn few_counts_are_tested_exactly_and_many_by_the_normal_curve() {
        assert!((binomial(0.0, 10.0, 0.5) - 2.0 / 1024.0).abs() < 1e-9);
        assert!((binomial(9.0, 1.0, 0.5) - 22.0 / 1024.0).abs() < 1e-9);
        assert!((binomial(500_000.0 - 1288.0, 500_000.0 + 1288.0, 0.5) - 0.01).abs() < 1e-4);
        assert_eq!([binomial(0.0, 0.0, 0.5), binomial(10.0, 20.0, 2.0 / 3.0)], [1.0, 1.0]);
    }
}
