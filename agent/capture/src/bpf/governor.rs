//! Holds the rates of wait stacks and of the slowest ones' stacks near their budgets.
//!
//! Threads wait far more often than they could be sampled, and how often depends on the workload. A wait's weight is
//! right for whatever period holds when it ends, so moving the period changes precision and never adds bias.

const SECOND: u64 = 1_000_000_000;
const MIN_PERIOD: u64 = SECOND / 1000;
/// The period passes this only where so many threads wake that it must.
pub const USUAL_MAX_PERIOD: u64 = 10 * SECOND;
/// The programs shift a shorter wait's length left by 20 bits, which must not overflow.
const MAX_PERIOD: u64 = 3600 * SECOND;
/// The age at which an open wait is claimed is `USUAL_MAX_PERIOD`, doubled up to so many times.
const CLAIM_STEPS: usize = 6;

/// The period of waits that have no site, as a power of two. Parked threads make the usual one long, and then these are sampled densely,
/// which costs little as they add up to little time.
pub fn fast_period_bits(period: u64) -> u64 {
    const DENSITY: u64 = 8;
    let period = period.min(USUAL_MAX_PERIOD);
    period.min((period / DENSITY).max(SECOND / 10)).next_power_of_two().ilog2().into()
}

pub struct Governor {
    stacks_per_second: u64,
    /// The part of that which the overhead budget allows.
    pub share: f64,
    period: u64,
    since: u64,
    stacks: u64,
    window_since: u64,
    window_nanos: u64,
    max_period: u64,
    /// For each age at which open waits could be claimed, how many reached it in the last window.
    newly_aged: [u64; CLAIM_STEPS],
}

impl Governor {
    pub fn new(stacks_per_second: u32, now: u64) -> Self {
        Self {
            stacks_per_second: stacks_per_second.max(1).into(),
            share: 1.0,
            period: MIN_PERIOD,
            since: now,
            stacks: 0,
            window_since: now,
            window_nanos: 10 * SECOND,
            max_period: USUAL_MAX_PERIOD,
            newly_aged: [0; CLAIM_STEPS],
        }
    }

    /// Starts from the period at which `threads` can't pass the budget, whatever they do.
    pub fn expect(&mut self, threads: u64) {
        self.period = self.safe_period(threads);
    }

    fn safe_period(&self, threads: u64) -> u64 {
        (threads * SECOND / self.stacks_per_second).clamp(MIN_PERIOD, MAX_PERIOD)
    }

    fn stacks_per_window(&self) -> u64 {
        self.stacks_per_second * self.window_nanos / SECOND
    }

    pub fn max_period(&self) -> u64 {
        self.max_period
    }

    /// Gives the age from which this window claims an open wait. A claim costs a stack now, and two more when the wait ends. So
    /// the age rises where thousands of threads pass it in each window.
    pub fn start_claims(&mut self) -> u64 {
        let most = self.stacks_per_window() / 2;
        let step = std::mem::take(&mut self.newly_aged).iter().position(|&count| count <= most);
        self.period.min(USUAL_MAX_PERIOD << step.unwrap_or(CLAIM_STEPS))
    }

    /// How many younger waits for a lock a window claims too.
    pub fn lock_claims(&self) -> u64 {
        self.stacks_per_window() / 8
    }

    pub fn note_open_wait(&mut self, age: u64) {
        for (step, count) in self.newly_aged.iter_mut().enumerate() {
            *count += u64::from(age.checked_sub(USUAL_MAX_PERIOD << step).is_some_and(|past| past < self.window_nanos));
        }
    }

    pub fn period(&self) -> u64 {
        self.period
    }

    /// How many sites may each have a stack, whatever the period. That is twice the rate's worth of a window like the
    /// last, so that a churn of short processes can't send more.
    pub fn sites_for_next_window(&mut self, now: u64) -> u64 {
        const SHORTEST_WINDOW: u64 = 10 * SECOND;
        self.window_nanos = (now - std::mem::replace(&mut self.window_since, now)).max(SHORTEST_WINDOW);
        2 * self.stacks_per_second * self.window_nanos / SECOND
    }

    pub fn count(&mut self) {
        self.stacks += 1;
    }

    /// Decides once a second, or as soon as a second's budget is spent.
    pub fn adjust(&mut self, now: u64, threads: u64) -> u64 {
        let elapsed = now.saturating_sub(self.since).max(1);
        if elapsed >= SECOND || self.stacks > self.stacks_per_second {
            let load =
                self.stacks as f64 * SECOND as f64 / (elapsed as f64 * self.stacks_per_second as f64 * self.share);
            // An idle reader comes by seldom, and makes up for that.
            let fastest_fall = 0.5f64.powi((elapsed / SECOND).clamp(1, 20) as i32);
            self.max_period = self.safe_period(threads).max(USUAL_MAX_PERIOD);
            self.period =
                ((self.period as f64 * load.clamp(fastest_fall, 64.0)) as u64).clamp(MIN_PERIOD, self.max_period);
            (self.since, self.stacks) = (now, 0);
        }
        self.period
    }
}

/// The length below which nothing counts as slow. It rises when too much does.
pub struct Floor {
    stacks_per_second: u64,
    nanos: u64,
    /// What may still be taken before it rises. It fills at the allowed rate.
    allowance: f64,
    filled: u64,
}

impl Floor {
    pub const LOWEST: u64 = 100_000;
    /// Each window starts with a burst, as anything is at first its process's slowest.
    const BURST_SECONDS: f64 = 10.0;

    pub fn new(stacks_per_second: u32, now: u64) -> Self {
        let allowance = f64::from(stacks_per_second) * Self::BURST_SECONDS;
        Self { stacks_per_second: stacks_per_second.max(1).into(), nanos: Self::LOWEST, allowance, filled: now }
    }

    fn burst(&self) -> f64 {
        self.stacks_per_second as f64 * Self::BURST_SECONDS
    }

    pub fn count(&mut self) {
        self.allowance -= 1.0;
    }

    /// `share` is the part of the rate that the overhead budget allows.
    pub fn adjust(&mut self, now: u64, share: f64) -> u64 {
        let seconds = now.saturating_sub(std::mem::replace(&mut self.filled, now)) as f64 / SECOND as f64;
        self.allowance = self.burst().min(self.allowance + seconds * self.stacks_per_second as f64 * share);
        if self.allowance < 0.0 {
            (self.nanos, self.allowance) = ((4 * self.nanos).min(MAX_PERIOD), self.burst() * share / 10.0);
        }
        self.nanos
    }

    /// Gives the highest floor of the window that ends, and lowers it if there is room.
    pub fn next_window(&mut self) -> u64 {
        let lower = if self.allowance > 0.9 * self.burst() { (self.nanos / 4).max(Self::LOWEST) } else { self.nanos };
        std::mem::replace(&mut self.nanos, lower)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs threads that are always in short waits for 20 s, and gives the stacks of the last second.
    fn settle(governor: &mut Governor, start: u64, threads: u64) -> u64 {
        let mut last = 0;
        for second in start..start + 20 {
            last = threads * SECOND / governor.period();
            (0..last).for_each(|_| governor.count());
            governor.adjust((second + 1) * SECOND, threads);
        }
        last
    }

    #[test]
    fn the_rate_returns_to_the_budget_when_the_load_moves() {
        let mut governor = Governor::new(100, 0);
        for (start, threads) in [(0, 20_000), (20, 500), (40, 2), (60, 50)] {
            let rate = settle(&mut governor, start, threads);
            assert!((95..=105).contains(&rate), "{threads} threads gave {rate} stacks a second");
        }
        settle(&mut governor, 80, 0);
        assert_eq!(governor.period(), MIN_PERIOD);
    }

    #[test]
    fn thousands_of_long_sleeps_raise_the_age_of_claims_and_parked_threads_do_not() {
        let mut governor = Governor::new(100, 0);
        governor.expect(20_000);
        for (longest_age, expected) in [(5, 10), (15, 20), (35, 40), (100_000, 10)] {
            (0..20_000).for_each(|nth| governor.note_open_wait(nth * longest_age * SECOND / 20_000));
            assert_eq!(governor.start_claims(), expected * SECOND, "{longest_age}");
        }
    }

    #[test]
    fn the_floor_rises_under_a_flood_and_falls_after_it() {
        let mut floor = Floor::new(10, 0);
        (0..100).for_each(|_| floor.count());
        assert_eq!(floor.adjust(0, 1.0), Floor::LOWEST);
        floor.count();
        assert_eq!([floor.adjust(0, 1.0), floor.next_window(), floor.adjust(20 * SECOND, 1.0)], [4 * Floor::LOWEST; 3]);
        assert_eq!([floor.next_window(), floor.next_window()], [4 * Floor::LOWEST, Floor::LOWEST]);
    }

    #[test]
    fn the_floor_passes_a_flood_of_long_sleeps() {
        let mut floor = Floor::new(10, 0);
        for now in 0..20 {
            (0..200).for_each(|_| floor.count());
            floor.adjust(now, 1.0);
        }
        assert!(floor.next_window() > 60 * SECOND);
    }
}
