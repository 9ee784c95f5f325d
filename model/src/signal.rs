//! What the agent can capture, and how a part of the agent is doing.

use serde::Serialize;
use std::{fmt, str::FromStr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Signal {
    Cpu,
    OffCpu,
    Syscalls,
    /// The waits of goroutines and async tasks.
    Tasks,
    Memory,
}

impl Signal {
    pub const COUNT: usize = 5;
    pub const ALL: [Self; Self::COUNT] = [Self::Cpu, Self::OffCpu, Self::Syscalls, Self::Tasks, Self::Memory];

    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::OffCpu => "offcpu",
            Self::Syscalls => "syscalls",
            Self::Tasks => "tasks",
            Self::Memory => "memory",
        }
    }
}

/// A set of signals, written as `cpu,offcpu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signals([bool; Signal::COUNT]);

impl Signals {
    pub const ALL: Self = Self([true; Signal::COUNT]);

    pub fn contains(self, signal: Signal) -> bool {
        self.0[signal as usize]
    }

    pub fn iter(self) -> impl Iterator<Item = Signal> {
        Signal::ALL.into_iter().filter(move |&signal| self.contains(signal))
    }
}

impl FromIterator<Signal> for Signals {
    fn from_iter<I: IntoIterator<Item = Signal>>(signals: I) -> Self {
        let mut set = [false; Signal::COUNT];
        signals.into_iter().for_each(|signal| set[signal as usize] = true);
        Self(set)
    }
}

impl FromStr for Signals {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        let find = |name: &str| Signal::ALL.into_iter().find(|signal| signal.name() == name);
        list.split(',')
            .map(str::trim)
            .map(|name| find(name).ok_or_else(|| format!("{name:?} is not a signal; choose from {}", Self::ALL)))
            .collect()
    }
}

impl fmt::Display for Signals {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.iter().map(Signal::name).collect::<Vec<_>>().join(","))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Ok,
    /// It works, but leaves something out.
    Degraded,
    Failed,
    /// Nobody asked for it.
    Off,
}

/// How one signal, exporter or check is doing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Status {
    pub name: &'static str,
    pub state: State,
    /// What is so, or what went wrong.
    pub reason: String,
    /// What the operator can do about it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cure: Option<String>,
}

impl Status {
    pub fn new(name: &'static str, state: State, reason: impl Into<String>) -> Self {
        Self { name, state, reason: reason.into(), cure: None }
    }

    pub fn with_cure(self, cure: impl Into<String>) -> Self {
        Self { cure: Some(cure.into()), ..self }
    }

    pub fn works(&self) -> bool {
        matches!(self.state, State::Ok | State::Degraded)
    }

    pub fn has_problem(&self) -> bool {
        matches!(self.state, State::Degraded | State::Failed)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}: {}", self.name, self.reason)?;
        self.cure.iter().try_for_each(|cure| write!(formatter, "\n  {cure}"))
    }
}
