//! When requests are sent, so that a fleet doesn't send at once.

use sojourn_config::Delivery;
use sojourn_model::TimeRange;
use std::time::{Duration, Instant, SystemTime};

/// With a longer interval, the turns still come this often.
const LONGEST_CYCLE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Schedule {
    pub(super) max_bytes: u64,
    /// Between two windows of a backlog.
    pub(super) pace: Duration,
    /// A cycle of the wall clock, and this node's moment in it, in nanoseconds.
    turn: Option<(u64, u64)>,
}

impl Schedule {
    /// For data that comes once in `interval`.
    pub fn new(delivery: Delivery, interval: Duration, host: &str) -> Self {
        let cycle = interval.min(LONGEST_CYCLE).as_nanos() as u64;
        // The product spreads names that differ in one digit.
        let place = u64::from(crc32fast::hash(host.as_bytes()).wrapping_mul(0x9e37_79b9));
        let moment = ((u128::from(place) * u128::from(cycle)) >> 32) as u64;
        Self {
            max_bytes: delivery.max_bytes,
            pace: interval / delivery.catch_up,
            turn: delivery.stagger.then_some((cycle, moment)),
        }
    }

    fn wait_at(&self, unix_nanos: u64) -> Duration {
        Duration::from_nanos(self.turn.map_or(0, |(cycle, moment)| (cycle + moment - unix_nanos % cycle) % cycle))
    }

    pub(super) fn next_turn(&self) -> Instant {
        Instant::now() + self.wait_at(TimeRange::nanos(SystemTime::now()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_hundred_nodes_whose_windows_end_together_spread_over_the_interval() {
        let delivery = sojourn_config::Config::default().delivery;
        let mut by_second = [0; 10];
        for nth in 0..200 {
            let schedule = Schedule::new(delivery, Duration::from_secs(10), &format!("node-{nth}"));
            by_second[schedule.wait_at(1_234_567_890_123).as_secs() as usize] += 1;
        }
        assert!(by_second.iter().all(|nodes| (10..=30).contains(nodes)), "{by_second:?}");
    }
}
