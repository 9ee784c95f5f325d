//! From what the kernel's counters read to one count for an event.

/// One counter's growth.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Reading {
    pub count: u64,
    /// The nanoseconds in which it was wanted, and those of them in which it was on the hardware.
    pub enabled: u64,
    pub running: u64,
}

impl Reading {
    pub fn since(self, earlier: Self) -> Self {
        Self {
            count: self.count.saturating_sub(earlier.count),
            enabled: self.enabled.saturating_sub(earlier.enabled),
            running: self.running.saturating_sub(earlier.running),
        }
    }

    /// With the same thread's counter for another kind of core. Each is enabled whenever the thread runs, and runs only
    /// on its own kind, so scaling them apart would count all of the time twice.
    pub fn beside(self, other: Self) -> Self {
        let (count, running) = (self.count.saturating_add(other.count), self.running.saturating_add(other.running));
        Self { count, enabled: self.enabled.max(other.enabled), running }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Counted {
        value: f64,
        /// The share of the time in which it was on the hardware.
        running_share: f64,
    },
    NotCounted,
    NotSupported,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Count {
    pub outcome: Outcome,
    /// Why it has no value, or what its value lacks.
    pub note: Option<String>,
    /// On a hybrid CPU, each kind of core's part of the value.
    pub by_core: Vec<(String, f64)>,
}

impl Count {
    pub(crate) fn new(outcome: Outcome, note: Option<&str>) -> Self {
        Self { outcome, note: note.map(Into::into), by_core: Vec::new() }
    }

    /// Adds the readings of threads or CPUs, each scaled to its enabled time if `scale` says so.
    pub(crate) fn of(sites: &[Reading], scale: bool) -> Self {
        let sum = |of: fn(&Reading) -> f64| sites.iter().filter(|site| site.running > 0).map(of).sum::<f64>();
        let enabled: f64 = sites.iter().map(|site| site.enabled as f64).sum();
        let running = sum(|site| site.running as f64);
        if running == 0.0 {
            let why = match enabled > 0.0 {
                true if scale => "the PMU never had a free counter for the event",
                true => "the target never ran on that kind of core, or the PMU had no free counter for the event",
                false => "the target didn't run",
            };
            return Self::new(Outcome::NotCounted, Some(why));
        }
        let value = match scale {
            // A site that never got the hardware is taken to be like the others.
            true => {
                let scaled = sum(|site| site.count as f64 * (site.enabled as f64 / site.running as f64).max(1.0));
                scaled * (enabled / sum(|site| site.enabled as f64)).max(1.0)
            }
            false => sum(|site| site.count as f64),
        };
        Self::new(Outcome::Counted { value, running_share: (running / enabled).min(1.0) }, None)
    }

    pub fn value(&self) -> Option<f64> {
        if let Outcome::Counted { value, .. } = self.outcome { Some(value) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reading(count: u64, running_seconds: f64, enabled_seconds: f64) -> Reading {
        Reading { count, enabled: (enabled_seconds * 1e9) as u64, running: (running_seconds * 1e9) as u64 }
    }

    fn counted(value: f64, running_share: f64) -> Outcome {
        Outcome::Counted { value, running_share }
    }

    #[test]
    fn a_counter_that_read_200_in_a_quarter_of_the_time_reports_800() {
        assert_eq!(Count::of(&[reading(200, 2.5, 10.0)], true).outcome, counted(800.0, 0.25));
        let interval = reading(1200, 12.5, 20.0).since(reading(1000, 10.0, 10.0));
        assert_eq!(Count::of(&[interval], true).outcome, counted(800.0, 0.25));
    }

    #[test]
    fn each_cpu_is_scaled_by_its_own_time() {
        let sites = [reading(200, 2.5, 10.0), reading(10, 10.0, 10.0), reading(0, 0.0, 0.0)];
        assert_eq!(Count::of(&sites, true).outcome, counted(810.0, 0.625));
        assert_eq!(Count::of(&[sites[1], reading(0, 0.0, 10.0)], true).outcome, counted(20.0, 0.5));
    }

    #[test]
    fn a_counter_that_never_ran_has_no_value_and_one_that_saw_nothing_is_zero() {
        for never in [reading(0, 0.0, 10.0), reading(0, 0.0, 0.0)] {
            assert_eq!(Count::of(&[never], true).outcome, Outcome::NotCounted);
        }
        assert_eq!(Count::of(&[reading(0, 1.0, 1.0)], true).value(), Some(0.0));
    }

    #[test]
    fn time_on_the_other_kind_of_core_is_not_made_up_for() {
        let (big, little) = (reading(900, 7.5, 10.0), reading(100, 2.5, 10.0));
        assert_eq!(Count::of(&[big.beside(little)], true).outcome, counted(1000.0, 1.0));
        assert_eq!(Count::of(&[little], false).outcome, counted(100.0, 0.25));
        let multiplexed = reading(450, 3.75, 10.0).beside(reading(50, 1.25, 10.0));
        assert_eq!(Count::of(&[multiplexed], true).outcome, counted(1000.0, 0.5));
    }
}
