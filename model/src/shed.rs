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
    const CURE: &str = "raise the memory limit, or profile less";

    pub fn status(&self) -> Status {
        let limit = format!("its limit of {} MiB", self.limit_bytes >> 20);
        let shed = match self.shed {
            Shed::Nothing => return Status::new("memory", State::Ok, format!("the agent is well within {limit}")),
            Shed::Caches => "its caches",
            Shed::Syscalls => "its caches and the system calls",
            Shed::WaitStacks => "its caches, the system calls and the stacks of waits",
        };
        Status::new("memory", State::Degraded, format!("near {limit}, the agent sheds {shed}")).with_cure(Self::CURE)
    }

    /// What takes the place of a running signal's status.
    pub fn effect_on(&self, signal: Signal) -> Option<Status> {
        let (state, reason) = match signal {
            Signal::Syscalls if self.shed >= Shed::Syscalls => (State::Failed, "it is shed for lack of memory"),
            Signal::OffCpu if self.shed >= Shed::WaitStacks => {
                (State::Degraded, "its stacks are shed for lack of memory, and only its totals are kept")
            }
            _ => return None,
        };
        Some(Status::new(signal.name(), state, reason).with_cure(Self::CURE))
    }
}
