//! When something was recorded.

use std::time::{Duration, SystemTime};

/// A stretch of wall-clock time, in nanoseconds since the Unix epoch. It includes its start and not its end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct TimeRange {
    pub start: u64,
    pub end: u64,
}

impl TimeRange {
    pub const ALWAYS: Self = Self { start: 0, end: u64::MAX };

    /// `time` in the unit of a range. A time before the epoch is the epoch.
    pub fn nanos(time: SystemTime) -> u64 {
        time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_nanos().try_into().unwrap_or(u64::MAX))
    }

    /// Whether it ends with an earlier window than `other` does. A window's late parts end a few nanoseconds before it.
    pub fn ends_before(self, other: Self) -> bool {
        self.end.saturating_add(100_000) < other.end
    }

    pub fn duration(self) -> Duration {
        Duration::from_nanos(self.end.saturating_sub(self.start))
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.start < other.end && other.start < self.end
    }

    /// The shortest range that holds both. The default range holds nothing.
    pub fn union(self, other: Self) -> Self {
        match (self == Self::default(), other == Self::default()) {
            (true, _) => other,
            (_, true) => self,
            _ => Self { start: self.start.min(other.start), end: self.end.max(other.end) },
        }
    }
}
