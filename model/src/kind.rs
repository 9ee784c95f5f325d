//! What a profile is of, and in what unit.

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
    pub const NAMED: [Self; 6] = [Self::Cpu, Self::OffCpu, Self::Wall, Self::Wakeups, Self::Tail, Self::Ledger];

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
            Self::Event(name) => name,
            Self::Foreign => "foreign",
        }
    }

    pub fn measure(&self) -> Measure {
        let (name, unit) = match self {
            Self::OffCpu => ("off_cpu", Measure::NANOSECONDS),
            Self::Foreign => ("time", Measure::NANOSECONDS),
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

    /// Whether it goes to backends. The ledger has no stacks, and the tail's labels have no bound.
    pub fn is_exported(&self) -> bool {
        !matches!(self, Self::Ledger | Self::Tail)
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
