//! Tells a level that only grows from one that has risen once, or that rises and falls.

/// The older they are, the further apart they lie.
const MAX_POINTS: usize = 16;
const LONGEST: f64 = 86_400.0;
/// A closer reading replaces the last.
const SHORTEST_STEP: f64 = 2.0;
/// A rise must be this part of the level.
const LEAST_SHARE: f64 = 0.05;
/// Each third of the time must have this part of it, and the level may fall back by this part.
const LEAST_THIRD: f64 = 1.0 / 6.0;
const MOST_DIP: f64 = 0.1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rise {
    pub amount: f64,
    /// In the last third of the time.
    pub per_hour: f64,
}

/// Readings of one level, each with its time in seconds. Oldest first.
#[derive(Default)]
pub struct Trend(Vec<(f64, f64)>);

impl Trend {
    pub fn add(&mut self, now: f64, level: f64) {
        let points = &mut self.0;
        if matches!(points[..], [.., (before, _), (last, _)] if last - before < SHORTEST_STEP) {
            points.pop();
        }
        points.push((now, level));
        if points.len() > MAX_POINTS {
            let gap = |&at: &usize| (points[at + 1].0 - points[at - 1].0) / (now - points[at].0);
            let densest = (1..MAX_POINTS).min_by(|a, b| gap(a).total_cmp(&gap(b)));
            points.remove(densest.filter(|_| now - points[1].0 < LONGEST).unwrap_or(0));
        }
    }

    pub fn last(&self) -> f64 {
        self.0.last().map_or(0.0, |point| point.1)
    }

    fn level_at(&self, time: f64) -> f64 {
        let at = self.0.partition_point(|point| point.0 < time).clamp(1, self.0.len() - 1);
        let [(start, from), (end, to)] = [self.0[at - 1], self.0[at]];
        from + (to - from) * (time - start) / (end - start)
    }

    /// The longest steady rise of at least `least` over at least `seconds`, if it goes on and has led to the highest level.
    pub fn rise(&self, least: f64, seconds: f64) -> Option<Rise> {
        let (&(now, level), highest) = (self.0.last()?, self.0.iter().map(|point| point.1).fold(0.0, f64::max));
        let since = |first: usize| {
            let (start, base) = self.0[first];
            let (amount, third) = (level - base, (now - start) / 3.0);
            let levels = [base, self.level_at(start + third), self.level_at(now - third), level];
            let is_steady = levels.windows(2).all(|pair| pair[1] - pair[0] >= LEAST_THIRD * amount);
            let never_falls = self.0[first..].windows(2).all(|pair| pair[0].1 - pair[1].1 <= MOST_DIP * amount);
            let is_large = amount >= least.max(LEAST_SHARE * level) && now - start >= seconds;
            let rise = Rise { amount, per_hour: 3600.0 * (level - levels[2]) / third };
            (is_large && is_steady && never_falls && highest - level <= MOST_DIP * amount).then_some(rise)
        };
        (0..self.0.len().saturating_sub(2)).find_map(since)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After a reading every 10 s.
    fn rate(seconds: u32, level: impl Fn(f64) -> f64) -> Option<f64> {
        let mut trend = Trend::default();
        (0..=seconds).step_by(10).map(f64::from).for_each(|time| trend.add(time, level(time)));
        trend.rise(16.0, 15.0).map(|rise| rise.per_hour.round())
    }

    #[test]
    fn a_leak_has_its_rate_whether_it_is_fast_or_slow_or_began_late() {
        assert_eq!(rate(20, |time| 50.0 + time), Some(3600.0));
        assert_eq!(rate(200_000, |time| 100.0 + time / 1800.0), Some(2.0));
        assert_eq!(rate(10_000, |time| 100.0 + (time - 9900.0).max(0.0)), Some(3600.0));
    }

    #[test]
    fn a_warm_up_a_step_a_sawtooth_and_a_small_rise_are_no_leak() {
        assert_eq!(rate(600, |time| time.min(300.0)), None);
        assert_eq!(rate(10, |time| 100.0 * time), None);
        assert_eq!(rate(600, |time| 10_000.0 + time / 2.0), None);
        for end in (200..900).step_by(10) {
            assert_eq!(rate(end, |time| if time < 195.0 { 0.0 } else { 100.0 }), None, "{end}");
            assert_eq!(
                rate(end, |time| (time % 100.0).min(80.0) + if time == 0.0 { 100.0 } else { 0.0 }),
                None,
                "{end}"
            );
        }
    }
}
