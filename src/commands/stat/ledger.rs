//! The threads' running, queued and blocked time, from the same pipeline as a recording's.

use sojourn_agent::{Agent, Error, Remote, Target};
use sojourn_config::Config;
use sojourn_model::{Loss, Reason, Signal, Signals, Window};
use std::collections::BTreeMap;
use std::sync::mpsc::{self, Receiver};

/// In nanoseconds.
#[derive(Clone, Debug, Default)]
pub struct Times {
    pub running: u64,
    /// On a CPU, but taken by interrupts or the hypervisor.
    pub stolen: u64,
    pub waits: BTreeMap<Reason, u64>,
    /// Threads and reports that are missing.
    pub lost: u64,
}

impl Times {
    fn of(window: &Window) -> Self {
        let lost = window.health.lost(Loss::ThreadTotals) + window.health.lost(Loss::UntrackedThread);
        let mut times = Self { lost, ..Self::default() };
        for usage in window.parts().flat_map(|part| part.usage.values()) {
            times.running += usage.cpu_nanos;
            times.stolen += usage.steal_nanos + usage.interrupt_nanos;
            usage.wait_nanos.iter().for_each(|(wait, nanos)| *times.waits.entry(wait.reason).or_default() += nanos);
        }
        times
    }

    pub fn add(&mut self, other: &Self) {
        self.running += other.running;
        self.stolen += other.stolen;
        self.lost += other.lost;
        other.waits.iter().for_each(|(&reason, nanos)| *self.waits.entry(reason).or_default() += nanos);
    }

    pub fn waited(&self, counts: impl Fn(Reason) -> bool) -> u64 {
        self.waits.iter().filter(|(reason, _)| counts(**reason)).map(|(_, nanos)| nanos).sum()
    }
}

pub struct TimeRecorder {
    agent: Agent,
    windows: Receiver<(u64, Times)>,
}

impl TimeRecorder {
    /// The error says why there is none.
    pub fn start(target: Target) -> Result<Self, String> {
        let config = Config {
            signals: Signals::from_iter([Signal::OffCpu]),
            // Only the totals are wanted, and those are exact without a budget.
            wait_stacks_per_second: 1,
            budget: None,
            wakers: false,
            counters: Vec::new(),
            ..Config::default()
        };
        let (sink, windows) = mpsc::channel();
        let options = crate::commands::capture_options(&config, target);
        let started = Agent::start(options, crate::commands::agent_settings(&config, None), move |window| {
            // Nobody reads the windows after the last run.
            let _ = sink.send((window.sequence, Times::of(&window)));
        });
        started.map(|agent| Self { agent, windows }).map_err(|error| match error {
            Error::NoSignal(mut statuses) => statuses.swap_remove(Signal::OffCpu as usize).reason,
            other => format!("{:#}", anyhow::Error::from(other)),
        })
    }

    /// Its `cut` ends a stretch of time.
    pub fn remote(&self) -> Remote {
        self.agent.remote()
    }

    /// Waits for the windows after the cut `from` and up to the cut `to`, and adds them up.
    pub fn between(&mut self, from: u64, to: u64) -> anyhow::Result<Times> {
        let mut sum = Times::default();
        loop {
            let (sequence, times) = self.windows.recv().map_err(|_| Error::Crashed)?;
            if sequence > from {
                sum.add(&times);
            }
            if sequence >= to {
                return Ok(sum);
            }
        }
    }

    pub fn stop(self) -> anyhow::Result<()> {
        Ok(self.agent.stop()?)
    }
}
