//! How much of a count of system calls is estimated from time slices, and how far off that may be.

use serde::{Deserialize, Serialize};

/// All 0 for calls that were each counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Estimate {
    pub calls: u64,
    /// Those of them that were scaled by their caller's CPU time, whose bias doesn't average out.
    pub calls_by_cpu_time: u64,
    /// The standard errors of their number and of their time.
    pub calls_error: u64,
    pub nanos_error: u64,
}

impl Estimate {
    /// The bound of that bias.
    const CPU_TIME_BIAS: f64 = 0.1;
    /// In standard errors. That is more than the normal curve's 2, as a few windows give only a rough error.
    const MARGIN: f64 = 2.5;

    pub fn merge(&mut self, other: &Self) {
        let both = |a: u64, b: u64| (a as f64).hypot(b as f64).round() as u64;
        self.calls = self.calls.saturating_add(other.calls);
        self.calls_by_cpu_time = self.calls_by_cpu_time.saturating_add(other.calls_by_cpu_time);
        self.calls_error = both(self.calls_error, other.calls_error);
        self.nanos_error = both(self.nanos_error, other.nanos_error);
    }

    /// The true count lies within this of the estimate, about 19 times in 20.
    pub fn calls_margin(&self) -> u64 {
        (Self::MARGIN * self.calls_error as f64 + Self::CPU_TIME_BIAS * self.calls_by_cpu_time as f64) as u64
    }

    /// The same for their time, if that is `nanos` with the calls that were each counted.
    pub fn nanos_margin(&self, nanos: u64) -> u64 {
        let biased = nanos as f64 * self.calls_by_cpu_time as f64 / self.calls.max(1) as f64;
        (Self::MARGIN * self.nanos_error as f64 + Self::CPU_TIME_BIAS * biased) as u64
    }
}
