//! What the agent gives up to stay within its memory limit.

use crate::{Signal, State, Status};

/// Each includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shed {
    #[default]
    Nothing,
    Caches,
    Syscalls,
    WaitStacks,
}

/// How the agent stands to its cgroup's limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    pub limit_bytes: u64,
    pub shed: Shed,
    /// Whether a new capture can start while the old one runs.
    pub has_room_to_double: bool,
}

impl Memory {
    const CURE: &str = "raise the agent's memory limit, or profile fewer processes";

    pub fn status(&self) -> Status {
        let limit = format!("its memory limit of {} MiB", self.limit_bytes >> 20);
        let shed = match self.shed {
            Shed::Nothing => return Status::new("memory", State::Ok, format!("the agent is well within {limit}")),
            Shed::Caches => "its caches",
            Shed::Syscalls => "its caches and system call tracing",
            Shed::WaitStacks => "its caches, system call tracing and off-CPU stacks",
        };
        Status::new("memory", State::Degraded, format!("the agent is near {limit}, so it has turned off {shed}"))
            .with_cure(Self::CURE)
    }

    /// What takes the place of a running signal's status.
    pub fn effect_on(&self, signal: Signal) -> Option<Status> {
        let (state, reason) = match signal {
            Signal::Syscalls if self.shed >= Shed::Syscalls => {
                (State::Failed, "system call tracing is off while the agent is near its memory limit")
            }
            Signal::OffCpu if self.shed >= Shed::WaitStacks => (
                State::Degraded,
                "off-CPU stacks are off while the agent is near its memory limit; totals are still exact",
            ),
            _ => return None,
        };
        Some(Status::new(signal.name(), state, reason).with_cure(Self::CURE))
    }
}
