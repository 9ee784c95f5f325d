//! What a profile is of, and in what unit.

use crate::Signal;
use std::{str::FromStr, sync::Arc};

const MAX_EVENT_NAME: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ProfileKind {
    Cpu,
    OffCpu,
    /// Blocked stacks, each joined to the stack that ended its wait.
    Wakeups,
    /// The exact time of each process's threads, by what they did, with no stacks.
    Ledger,
    /// The slowest waits and system calls, each a stack of its own.
    Tail,
    /// The ledger's time, shared out among the on-CPU and off-CPU stacks. It is made when it is asked for.
    Wall,
    /// The waits of goroutines and async tasks. That is their own time, and no thread's.
    Tasks,
    /// The live objects at the end of the time.
    Heap,
    Alloc,
    /// The stacks that made resident memory grow.
    Growth,
    /// Each workload's resident memory at the end of the time, with no stacks.
    Resident,
    /// What has only grown up to the end of the time, and by how much in an hour. The label `subject` has a
    /// [`Growing`].
    Leaks,
    /// Processes that were killed for lack of memory, each with its peak of resident memory.
    OomKills,
    /// Samples of a perf event. Make it with [`ProfileKind::event`].
    Event(Arc<str>),
    /// Another profiler's, such as one of memory.
    Foreign,
}

/// What a profile's weights are, in pprof's words.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Measure {
    pub name: Arc<str>,
    pub unit: Arc<str>,
}

impl Measure {
    pub const NANOSECONDS: &str = "nanoseconds";
    pub const BYTES: &str = "bytes";
    /// Before the unit of a profile whose weights have fractions, and so are kept in millionths.
    pub const MILLIONTHS: &str = "millionths of ";

    /// The unit as people know it, and how much weight one of those is.
    pub fn plain_unit(&self) -> (&str, u64) {
        self.unit.strip_prefix(Self::MILLIONTHS).map_or((&self.unit, 1), |unit| (unit, 1_000_000))
    }

    /// A weight as a number in that unit.
    pub fn decimal(&self, weight: u64) -> String {
        match self.plain_unit().1 {
            one if weight.is_multiple_of(one) => (weight / one).to_string(),
            one => format!("{}.{:06}", weight / one, weight % one).trim_end_matches('0').into(),
        }
    }

    pub fn is_time(&self) -> bool {
        &*self.unit == Self::NANOSECONDS
    }
}

impl ProfileKind {
    /// Those of the agent's that have a fixed name.
    #[rustfmt::skip]
    pub const NAMED: [Self; 13] = [
        Self::Cpu, Self::OffCpu, Self::Wall, Self::Wakeups, Self::Tail, Self::Ledger, Self::Tasks, Self::Heap,
        Self::Alloc, Self::Growth, Self::Resident, Self::Leaks, Self::OomKills,
    ];

    /// Its name is the event's, made fit for a file, and told apart from those with a fixed name.
    pub fn event(name: &str) -> Self {
        let fit = |letter: char| if letter.is_ascii_alphanumeric() || "-:=,".contains(letter) { letter } else { '_' };
        let name: String = name.trim_end_matches('/').chars().take(MAX_EVENT_NAME).map(fit).collect();
        let is_taken = Self::NAMED.iter().any(|kind| kind.name() == name);
        Self::Event(if is_taken { name + "-event" } else { name }.into())
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Cpu => "cpu",
            Self::OffCpu => "offcpu",
            Self::Wakeups => "wakeups",
            Self::Ledger => "ledger",
            Self::Tail => "tail",
            Self::Wall => "wall",
            Self::Tasks => "tasks",
            Self::Heap => "heap",
            Self::Alloc => "alloc",
            Self::Growth => "growth",
            Self::Resident => "resident",
            Self::Leaks => "leaks",
            Self::OomKills => "oom",
            Self::Event(name) => name,
            Self::Foreign => "foreign",
        }
    }

    pub fn measure(&self) -> Measure {
        let (name, unit) = match self {
            Self::OffCpu => ("off_cpu", Measure::NANOSECONDS),
            Self::Foreign => ("time", Measure::NANOSECONDS),
            // As in Go's own profiles.
            Self::Heap => ("inuse_space", Measure::BYTES),
            Self::Alloc => ("alloc_space", Measure::BYTES),
            Self::Growth | Self::Resident | Self::OomKills => (self.name(), Measure::BYTES),
            Self::Leaks => (self.name(), "per_hour"),
            Self::Event(name) if !name.starts_with("cpu-clock") && !name.starts_with("task-clock") => {
                (&**name, "count")
            }
            _ => (self.name(), Measure::NANOSECONDS),
        };
        Measure { name: name.into(), unit: unit.into() }
    }

    /// Whether its stacks are a perf event's samples, and so have a count beside their weight.
    pub fn counts_samples(&self) -> bool {
        matches!(self, Self::Cpu | Self::Event(_))
    }

    /// Whether it is of one moment, so that a later one replaces it and doesn't add to it.
    pub fn is_level(&self) -> bool {
        matches!(self, Self::Heap | Self::Resident | Self::Leaks)
    }

    /// Whether it goes to backends. The others have no stacks, labels without a bound, or serve only findings.
    pub fn is_exported(&self) -> bool {
        !matches!(self, Self::Ledger | Self::Tail | Self::Resident | Self::Leaks | Self::OomKills)
    }

    /// The one whose status says why a profile of this kind is missing.
    pub fn signal(&self) -> Option<Signal> {
        match self {
            Self::Cpu => Some(Signal::Cpu),
            Self::OffCpu | Self::Wakeups | Self::Ledger | Self::Tail | Self::Wall => Some(Signal::OffCpu),
            Self::Tasks => Some(Signal::Tasks),
            Self::Heap | Self::Alloc | Self::Growth | Self::Resident | Self::Leaks | Self::OomKills => {
                Some(Signal::Memory)
            }
            Self::Event(_) | Self::Foreign => None,
        }
    }
}

/// What grows in an entry of [`ProfileKind::Leaks`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Growing {
    /// The number of tasks that wait at its stack.
    Tasks,
    /// A process's bytes of anonymous memory. Its stack, if it has one, is that of the heap's fastest growing part.
    Memory,
}

impl Growing {
    pub fn name(self) -> &'static str {
        match self {
            Self::Tasks => "tasks",
            Self::Memory => "memory",
        }
    }
}

/// Any other name is an event's.
impl FromStr for ProfileKind {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match Self::NAMED.into_iter().find(|kind| kind.name() == name) {
            Some(kind) => Ok(kind),
            None if name.trim_end_matches('/').is_empty() => Err("the type is empty".into()),
            None => Ok(Self::event(name)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_events_name_cannot_leave_its_folder_and_finds_itself_again() {
        for (typed, name) in [("cpu/event=0x3c,umask=1/", "cpu_event=0x3c,umask=1"), ("../x", "___x"), ("a:b", "a:b")] {
            assert_eq!(typed.parse::<ProfileKind>().unwrap().name(), name);
            assert_eq!(name.parse(), Ok(ProfileKind::event(typed)));
        }
        assert_eq!("cpu-event".parse(), Ok(ProfileKind::event("cpu")));
    }
}
