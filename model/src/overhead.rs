//! What the agent cost over some time, and how much it saw for that.

use crate::{Signal, State, Status};

/// Arrays are in the order of [`Signal::ALL`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Overhead {
    pub nanos: u64,
    pub cpus: u32,
    /// The share of the host, and of each CPU, that it may take.
    pub budget: Option<f64>,
    pub thread_nanos: u64,
    /// Absent without BPF.
    pub kernel_nanos: Option<[u64; Signal::COUNT]>,
    /// The kernel programs' time on the CPU where that was most.
    pub busiest_cpu_nanos: u64,
    /// The time that the budget kept each signal from seeing.
    pub unobserved_nanos: [u64; Signal::COUNT],
    pub unobserved_wakeups_nanos: u64,
}

impl Overhead {
    const CURE: &str = "the data is unaffected; if this lasts, lower `budget` to estimate sooner, or turn off a signal";

    fn share(&self, nanos: u64) -> f64 {
        nanos as f64 / self.nanos.max(1) as f64
    }

    /// From 0 to 1.
    pub fn observed(&self, signal: Signal) -> f64 {
        (1.0 - self.share(self.unobserved_nanos[signal as usize])).max(0.0)
    }

    pub fn of_host(&self) -> f64 {
        self.share(self.thread_nanos + self.kernel_nanos.iter().flatten().sum::<u64>()) / f64::from(self.cpus.max(1))
    }

    pub fn of_busiest_cpu(&self) -> Option<f64> {
        self.kernel_nanos.map(|_| self.share(self.busiest_cpu_nanos))
    }

    pub fn wakeups_observed(&self) -> f64 {
        (1.0 - self.share(self.unobserved_wakeups_nanos)).max(0.0)
    }

    /// What a status says of this time, if that differs from what it said at the start.
    fn describe(&self, name: &str) -> Option<String> {
        let cut = |share: f64| (share < 1.0).then(|| format!("{:.1}% of the time", 100.0 * share));
        let [samples, waits, calls, tasks, _] = Signal::ALL.map(|signal| cut(self.observed(signal)));
        Some(match (name, waits) {
            ("cpu", _) => {
                format!("CPU time is exact; to stay within the budget, its stacks were sampled for only {}", samples?)
            }
            ("offcpu", Some(seen)) => format!(
                "context switches are too frequent to trace them all: each thread's blocked time is exact, but its \
                 reasons and stacks are estimated from {seen}"
            ),
            ("syscalls", None) => format!(
                "system calls that block for 1 ms or more are all counted and timed; faster ones are estimated from {}",
                calls?
            ),
            ("syscalls", Some(_)) => format!(
                "context switches are too frequent to trace them all, so all calls are estimated from {}",
                calls?
            ),
            ("tasks", _) => format!("tasks were read for {}; for the rest, each counts where it was last seen", tasks?),
            ("memory", _) if self.observed(Signal::Memory) < 1.0 => format!(
                "{:.0}% of Go's heap profiles were read in the last window; the others show their previous reading",
                100.0 * self.observed(Signal::Memory)
            ),
            ("wakers", _) => {
                format!(
                    "context switches are too frequent to trace them all, so wakers are estimated from {}",
                    cut(self.wakeups_observed())?
                )
            }
            _ => return None,
        })
    }

    /// Has the status of a signal or a feature say what was exact in this time, and whether the budget was kept.
    pub fn update(&self, status: &mut Status) {
        let Some(budget) = self.budget.filter(|_| self.nanos > 0 && status.works()) else { return };
        if status.name == "budget" {
            let costs = [self.of_host(), self.of_busiest_cpu().unwrap_or(0.0)];
            let (verb, state) =
                if costs.iter().any(|&cost| cost > budget) { ("over", State::Degraded) } else { ("within", State::Ok) };
            let [budget, host, cpu] = [budget, costs[0], costs[1]].map(|share| 100.0 * share);
            let reason = format!(
                "the agent is {verb} its budget of {budget:.1}%: it used {host:.2}% of the host and {cpu:.2}% of the \
                 busiest CPU"
            );
            *status = Status::new(status.name, state, reason);
            status.cure = (state == State::Degraded).then(|| Self::CURE.into());
        } else if let Some(present) = self.describe(status.name) {
            status.reason = if status.state == State::Ok { present } else { format!("{}; {present}", status.reason) };
        }
    }

    pub fn merge(&mut self, later: &Self) {
        let add =
            |sums: [u64; Signal::COUNT], more: [u64; Signal::COUNT]| std::array::from_fn(|at| sums[at] + more[at]);
        *self = Self {
            nanos: self.nanos + later.nanos,
            thread_nanos: self.thread_nanos + later.thread_nanos,
            kernel_nanos: later.kernel_nanos.map(|more| add(self.kernel_nanos.unwrap_or_default(), more)),
            busiest_cpu_nanos: self.busiest_cpu_nanos + later.busiest_cpu_nanos,
            unobserved_nanos: add(self.unobserved_nanos, later.unobserved_nanos),
            unobserved_wakeups_nanos: self.unobserved_wakeups_nanos + later.unobserved_wakeups_nanos,
            ..*later
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn said(overhead: &Overhead, name: &'static str) -> (State, String) {
        let mut status = Status::new(name, State::Ok, "as at the start");
        overhead.update(&mut status);
        (status.state, status.reason)
    }

    #[test]
    fn the_status_names_each_step_down_and_a_budget_that_is_passed() {
        let mut overhead = Overhead {
            nanos: 1000,
            cpus: 1,
            budget: Some(0.01),
            kernel_nanos: Some([3, 3, 3, 0, 0]),
            ..Overhead::default()
        };
        assert_eq!(said(&overhead, "budget").0, State::Ok);
        assert!(["syscalls", "wakers", "offcpu"].iter().all(|name| said(&overhead, name).1 == "as at the start"));

        overhead.unobserved_nanos[Signal::Syscalls as usize] = 990;
        assert!(
            said(&overhead, "syscalls")
                .1
                .ends_with("all counted and timed; faster ones are estimated from 1.0% of the time")
        );
        overhead.unobserved_wakeups_nanos = 500;
        assert!(said(&overhead, "wakers").1.ends_with("estimated from 50.0% of the time"));
        overhead.unobserved_nanos[Signal::OffCpu as usize] = 800;
        assert!(said(&overhead, "offcpu").1.ends_with("estimated from 20.0% of the time"));
        assert!(said(&overhead, "syscalls").1.contains("all calls are estimated"));

        overhead.busiest_cpu_nanos = 23;
        let past = "the agent is over its budget of 1.0%: it used 0.90% of the host and 2.30% of the busiest CPU";
        assert_eq!(said(&overhead, "budget"), (State::Degraded, past.into()));
    }
}
