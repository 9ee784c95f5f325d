//! Decides from what each part has cost how much of it to run. Times are nanoseconds.

use sojourn_abi::{METER_BETWEEN_SLICES, METER_SWITCHES, METER_WAKEUPS, METERS};

/// The meters before that one are the parts that can be turned down.
pub const PARTS: usize = METER_BETWEEN_SLICES;
/// Of samples, stacks of waits, the hooks on switches, those on system calls, and those on wakeups.
const LEAST_SHARES: [f64; PARTS] = [1.0 / 64.0, 0.05, 0.002, 0.002, 0.02];
/// The claims of those parts when they compete. Samples and exact waits are worth more than the others.
const CLAIMS: [f64; PARTS] = [3.0, 1.0, 3.0, 1.0, 2.0];
/// Slices would lose just the rare, slow waits that people look for. So for each percent of the budget, these hooks stay
/// attached up to so many switches a second on each CPU, whatever else must give way.
const SWITCHES_PER_PERCENT: [(usize, f64); 2] = [(METER_SWITCHES, 45_000.0), (METER_WAKEUPS, 30_000.0)];
/// That holds only while they cost at most so many budgets, which a slow machine can pass.
const MOST_FOR_SWITCHES: f64 = 5.0;
/// The budget of this long may be spent at once, so a short burst stays exact.
pub const BURST: f64 = 2e9;
/// What was spent beyond that is made up for over this long.
const REPAYMENT: f64 = 10e9;
/// A cost counts for less as it ages, by this time constant.
const MEMORY: f64 = 3e9;
/// Leaves room for the error of a plan.
const AIM: f64 = 0.8;
/// A part whose cost has jumped starts from this share, and any share grows by at most this factor in a round.
const SHARE_AFTER_ALARM: f64 = 0.02;
const FASTEST_RISE: f64 = 4.0;

/// What was measured since the last plan.
#[derive(Default)]
pub struct Round {
    pub nanos: f64,
    /// For each part, the time that it would have taken to do this round's work when running in full.
    pub active: [f64; PARTS],
    /// By CPU.
    pub kernel: [Vec<f64>; METERS],
    /// The agent's threads' time for each part, and in all.
    pub unwinding: [f64; PARTS],
    pub threads: f64,
    pub alarms: [bool; PARTS],
    /// Those that were seen on the CPU that had most.
    pub most_switches: f64,
}

/// A part's recent cost.
struct Demand {
    active: f64,
    /// For each CPU, and then for the host as a share of one of its CPUs.
    costs: Vec<f64>,
}

pub struct Planner {
    limit: f64,
    cpus: f64,
    /// What each CPU, and then the host, may still spend.
    credits: Vec<f64>,
    demands: [Demand; PARTS],
    /// Recent switches on the busiest CPU, which fade as the demands do.
    switches: f64,
    pub shares: [f64; PARTS],
}

impl Planner {
    pub fn new(limit: f64, cpus: usize) -> Self {
        // As if each had run for a while at no cost, so that one timed run in a short first round decides nothing.
        let demands = std::array::from_fn(|_| Demand { active: BURST / 2.0, costs: Vec::new() });
        Self { limit, cpus: cpus as f64, credits: Vec::new(), demands, switches: 0.0, shares: [1.0; PARTS] }
    }

    fn with_host(&self, by_cpu: &[f64], threads: f64) -> Vec<f64> {
        by_cpu.iter().copied().chain([(by_cpu.iter().sum::<f64>() + threads) / self.cpus]).collect()
    }

    /// Gives the share of each CPU, and then of the host, that the parts may take from now on.
    fn account(&mut self, round: &Round) -> Vec<f64> {
        let rest = (round.threads - round.unwinding.iter().sum::<f64>()).max(0.0);
        // Turning the parts down can't lessen this, so it never takes more than half of their room.
        let mut fixed = self.with_host(&round.kernel[METER_BETWEEN_SLICES], rest);
        fixed.iter_mut().for_each(|cost| *cost = cost.min(self.limit * round.nanos / 2.0));
        let mut spent = fixed.clone();
        for part in 0..PARTS {
            let costs = self.with_host(&round.kernel[part], round.unwinding[part]);
            let kept = if round.alarms[part] { 0.0 } else { (-round.nanos / MEMORY).exp() };
            if part == METER_SWITCHES {
                self.switches = self.switches * kept + round.most_switches;
            }
            let demand = &mut self.demands[part];
            demand.active = demand.active * kept + round.active[part];
            demand.costs.resize(costs.len(), 0.0);
            for ((sum, spent), cost) in demand.costs.iter_mut().zip(&mut spent).zip(costs) {
                *sum = *sum * kept + cost;
                *spent += cost;
            }
        }
        self.credits.resize(spent.len(), self.limit * BURST);
        let room = |((credit, spent), fixed): ((&mut f64, f64), f64)| {
            *credit = (*credit + self.limit * round.nanos - spent).clamp(-self.limit * REPAYMENT, self.limit * BURST);
            (AIM * self.limit + credit.min(0.0) / REPAYMENT - fixed / round.nanos).max(self.limit / 4.0)
        };
        self.credits.iter_mut().zip(spent).zip(fixed).map(room).collect()
    }

    fn parts_that_stay_whole(&self) -> Vec<usize> {
        let rate = self.switches * 1e9 / self.demands[METER_SWITCHES].active.max(1.0);
        let mut cost = 0.0;
        let fits = |&&(part, most): &&(usize, f64)| {
            let Demand { active, costs } = &self.demands[part];
            cost += costs.iter().copied().fold(0.0, f64::max) / active.max(1.0);
            rate <= most * self.limit * 100.0 && cost <= MOST_FOR_SWITCHES * self.limit
        };
        SWITCHES_PER_PERCENT.iter().take_while(fits).map(|&(part, _)| part).collect()
    }

    pub fn plan(&mut self, round: &Round) {
        let room = self.account(round);
        let is_exact = self.shares == [1.0; PARTS] && round.alarms == [false; PARTS];
        if is_exact && self.credits.iter().all(|&credit| credit >= 0.0) {
            return;
        }
        // What each part would take of each room when running in full.
        let mut loads = self.demands.each_ref().map(|demand| -> Vec<f64> {
            demand.costs.iter().zip(&room).map(|(cost, room)| cost / demand.active.max(1.0) / room).collect()
        });
        let stays_whole = self.parts_that_stay_whole();
        // As with what can't be turned down, the others keep half of their room.
        let whole = Vec::from_iter((0..room.len()).map(|at| stays_whole.iter().map(|&it| loads[it][at]).sum::<f64>()));
        for &part in &stays_whole {
            loads[part].iter_mut().zip(&whole).for_each(|(load, whole)| *load *= 0.5 / whole.max(0.5));
        }
        // Cheap parts run in full, and the costly ones are cut to one level, by their claims: the highest at which all fit.
        let peaks = loads.each_ref().map(|load| load.iter().copied().fold(f64::MIN_POSITIVE, f64::max));
        let is_whole = |part: usize| stays_whole.contains(&part);
        let share_at =
            |level: f64, part| if is_whole(part) { 1.0 } else { (CLAIMS[part] * level / peaks[part]).min(1.0) };
        let shares_at = |level: f64| std::array::from_fn(|part| share_at(level, part));
        let fits = |shares: [f64; PARTS]| {
            (0..room.len()).all(|at| loads.iter().zip(shares).map(|(load, share)| load[at] * share).sum::<f64>() <= 1.0)
        };
        let level = (0..80).map(|step| 0.97f64.powi(step)).find(|&level| fits(shares_at(level)));
        for (part, fitting) in shares_at(level.unwrap_or(CLAIMS.iter().sum::<f64>().recip())).into_iter().enumerate() {
            let most = if round.alarms[part] { SHARE_AFTER_ALARM } else { self.shares[part] * FASTEST_RISE };
            self.shares[part] = if is_whole(part) { 1.0 } else { fitting.min(most).max(LEAST_SHARES[part]) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use sojourn_abi::{METER_SAMPLES, METER_SYSCALLS};

    const CPUS: usize = 64;
    const NANOS_PER_SWITCH: f64 = 400.0;

    /// Runs for 30 s with parts that in full cost CPU 0 these shares. Gives what the last 10 s cost it.
    fn settle(planner: &mut Planner, costs: &[(usize, f64)]) -> f64 {
        let rounds = (0..30).map(|_| {
            let mut round = Round { nanos: 1e9, active: planner.shares.map(|share| share * 1e9), ..Round::default() };
            round.kernel.fill(vec![0.0; CPUS]);
            costs.iter().for_each(|&(part, cost)| round.kernel[part][0] = cost * round.active[part]);
            round.most_switches = round.kernel[METER_SWITCHES][0] / NANOS_PER_SWITCH;
            planner.plan(&round);
            round.kernel.iter().map(|by_cpu| by_cpu[0]).sum::<f64>()
        });
        rounds.collect::<Vec<_>>()[20..].iter().sum::<f64>() / 10e9
    }

    #[test]
    fn one_busy_cpu_of_many_is_protected_by_cutting_only_what_is_costly() {
        let mut planner = Planner::new(0.01, CPUS);
        let cost = settle(&mut planner, &[(METER_SYSCALLS, 0.5), (METER_SWITCHES, 0.002), (METER_SAMPLES, 0.001)]);
        assert!((0.007..=0.01).contains(&cost), "{cost}");
        assert_eq!([planner.shares[METER_SWITCHES], planner.shares[METER_SAMPLES]], [1.0; 2]);

        let cost = settle(&mut planner, &[(METER_SYSCALLS, 0.5), (METER_SWITCHES, 0.1)]);
        assert!((0.007..=0.01).contains(&cost) && planner.shares[METER_SWITCHES] < 0.07, "{cost}");
        settle(&mut planner, &[(METER_SYSCALLS, 0.002)]);
        assert_eq!(planner.shares, [1.0; PARTS]);
    }

    #[test]
    fn past_25000_switches_a_second_the_wakers_give_way_first_and_then_the_switches() {
        for (switches, whole) in [(25e3, [true, true]), (40e3, [true, false]), (60e3, [false, false])] {
            let (mut planner, cost) = (Planner::new(0.01, CPUS), switches * NANOS_PER_SWITCH / 1e9);
            settle(&mut planner, &[(METER_SYSCALLS, 0.5), (METER_SWITCHES, cost), (METER_WAKEUPS, cost / 2.0)]);
            assert_eq!([METER_SWITCHES, METER_WAKEUPS].map(|part| planner.shares[part] == 1.0), whole, "{switches}");
        }
    }

    #[test]
    fn few_switches_are_sliced_too_where_each_is_dear() {
        let mut planner = Planner::new(0.01, 1);
        let mut round = Round { nanos: 1e9, active: [1e9; PARTS], most_switches: 5000.0, ..Round::default() };
        round.kernel.fill(vec![0.0]);
        round.kernel[METER_SWITCHES][0] = 0.2e9;
        planner.plan(&round);
        assert!(planner.shares[METER_SWITCHES] < 0.1, "{:?}", planner.shares);
    }

    #[test]
    fn all_stays_exact_up_to_the_budget_itself() {
        let mut planner = Planner::new(0.01, CPUS);
        settle(&mut planner, &[(METER_SYSCALLS, 0.006), (METER_SWITCHES, 0.0039)]);
        assert_eq!(planner.shares, [1.0; PARTS]);
    }

    #[test]
    fn the_agents_threads_count_against_the_host() {
        let mut planner = Planner::new(0.01, 2);
        let mut round = Round { nanos: 1e9, active: [1e9; PARTS], threads: 0.2e9, ..Round::default() };
        round.kernel.fill(vec![0.0; 2]);
        (0..9).for_each(|_| planner.plan(&round));
        assert_eq!(planner.shares, [1.0; PARTS]);
        round.unwinding[METER_SAMPLES] = 0.2e9;
        planner.plan(&round);
        assert!(planner.shares[METER_SAMPLES] < 0.5 && planner.shares[METER_SYSCALLS] == 1.0, "{:?}", planner.shares);
    }
}
