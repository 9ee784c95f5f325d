//! perf's syntax for events. Whether this machine has an event is found out when it is opened.

mod names;
mod syntax;
mod table;

pub use names::{CACHE, HARDWARE, RAW, SOFTWARE, common_names};
pub use syntax::terms;
pub use table::{Definition, Table, cpu_id};

use crate::values::Parsed;
use std::{fmt, str::FromStr};

pub const MAX_SAMPLED_EVENTS: usize = 4;
pub const MAX_COUNTED_EVENTS: usize = 6;

/// A field of a PMU's events. One without a value is one of the PMU's named events, or a flag.
pub type Term = (String, Option<u64>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EventSource {
    /// The `type` and `config` of `perf_event_open`.
    Numbered {
        kind: u32,
        config: u64,
    },
    /// A name that only a PMU's folder in sysfs or a [`Table`] can know.
    Named {
        name: String,
        terms: Vec<Term>,
    },
    Pmu {
        name: String,
        terms: Vec<Term>,
    },
    /// Either part may hold `*` and `?`.
    Tracepoint {
        subsystem: String,
        name: String,
    },
    /// `access` has the kernel's bits: 1 to read, 2 to write and 4 to execute.
    Breakpoint {
        address: u64,
        length: u64,
        access: u32,
    },
}

/// How near a sample's address must be to the instruction that caused it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// The kernel's `precise_ip`, from 0 to 3.
    Level(u8),
    Highest,
}

impl Precision {
    pub const ANY: Self = Self::Level(0);
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PerfEvent {
    /// As it was written, without a period, unless a term names it.
    pub name: String,
    pub source: EventSource,
    pub in_user: bool,
    pub in_kernel: bool,
    pub in_hypervisor: bool,
    pub precision: Precision,
    /// Events between two samples. Without it, the kernel keeps to the sampling frequency.
    pub period: Option<u64>,
    /// What a [`Table`] says of the names in `source`.
    pub definitions: Vec<Definition>,
    /// As they were written.
    modifiers: String,
    text: String,
}

impl PerfEvent {
    /// Whether it is the event of this common name, under any of its aliases and with any modifiers.
    pub fn is(&self, name: &str) -> bool {
        names::find(name).is_some_and(|source| source == self.source)
    }

    /// The same with further modifiers.
    pub fn modified(&self, more: &str) -> Parsed<Self> {
        let is_first = self.modifiers.is_empty() && !more.is_empty() && !self.text.ends_with(['/', ':']);
        let event = format!("{}{}{more}", self.text, if is_first { ":" } else { "" }).parse()?;
        Ok(Self { definitions: self.definitions.clone(), ..event })
    }

    /// Another event with the modifiers and the period of this one.
    pub fn replaced_by(&self, other: &str) -> Parsed<Self> {
        Ok(Self { period: self.period, ..other.parse::<Self>()?.modified(&self.modifiers)? })
    }
}

impl FromStr for PerfEvent {
    type Err = String;

    fn from_str(text: &str) -> Parsed<Self> {
        syntax::event(text.trim()).map_err(|problem| format!("{text:?} is not a valid event: {problem}"))
    }
}

impl fmt::Display for PerfEvent {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

/// A list as a command line has it, such as `{cycles,instructions}:u,msr/tsc/,sched:*`. Braces make a group.
pub fn list(text: &str) -> Parsed<Vec<Vec<PerfEvent>>> {
    let group = |item: &str| {
        let (members, modifiers) = syntax::group(item)?;
        syntax::items(members).into_iter().map(|member| member.parse::<PerfEvent>()?.modified(modifiers)).collect()
    };
    syntax::items(text).into_iter().map(group).collect()
}

/// Each event must have a name of its own, as that of a profile or a series.
pub fn check_distinct<'a>(events: impl Iterator<Item = &'a PerfEvent>, most: usize) -> Parsed<()> {
    let names: Vec<_> = events.map(|event| &event.name).collect();
    if names.len() > most {
        return Err(format!("there may be at most {most} events"));
    }
    match names.iter().enumerate().find(|&(at, name)| names[..at].contains(name)) {
        Some((_, name)) => Err(format!("{name} is listed twice")),
        None => Ok(()),
    }
}

/// A config is checked away from the machine that will use it, so a name that only that knows would pass for a typo.
fn portable(text: &str, most: usize) -> Parsed<Vec<Vec<PerfEvent>>> {
    let groups = list(text)?;
    for event in groups.iter().flatten() {
        let problem = match &event.source {
            EventSource::Named { .. } => syntax::FORMS,
            EventSource::Tracepoint { subsystem, name }
                if [subsystem, name].iter().any(|it| it.contains(['*', '?'])) =>
            {
                "wildcards work only on the command line"
            }
            _ => continue,
        };
        return Err(format!("{:?} is not a valid event: {problem}", event.text));
    }
    check_distinct(groups.iter().flatten(), most).map(|()| groups)
}

/// The config's events to sample.
pub fn sampled_events(text: &str) -> Parsed<Vec<PerfEvent>> {
    Ok(portable(text, MAX_SAMPLED_EVENTS)?.concat())
}

/// The config's events to count.
pub(crate) fn groups(text: &str) -> Parsed<Vec<Vec<PerfEvent>>> {
    if text == "none" { Ok(Vec::new()) } else { portable(text, MAX_COUNTED_EVENTS) }
}

pub(crate) fn show(events: &[PerfEvent]) -> String {
    events.iter().map(PerfEvent::to_string).collect::<Vec<_>>().join(",")
}

pub(crate) fn show_groups(groups: &[Vec<PerfEvent>]) -> String {
    let shown: Vec<_> = groups.iter().map(|group| format!("{{{}}}", show(group))).collect();
    if shown.is_empty() { "none".into() } else { shown.join(",") }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn each_form_means_what_it_does_to_perf() {
        let numbered = |kind, config| EventSource::Numbered { kind, config };
        let terms = vec![("event".into(), Some(0x3c)), ("edge".into(), None)];
        let named = |name: &str| EventSource::Named { name: name.into(), terms: Vec::new() };
        let tracepoint = EventSource::Tracepoint { subsystem: "a".into(), name: "b".into() };
        for (text, name, source) in [
            ("faults", "faults", numbered(1, 2)),
            ("branch-misses:u", "branch-misses:u", numbered(0, 5)),
            ("dTLB-store-misses", "dTLB-store-misses", numbered(3, 0x10103)),
            ("l1d-read-miss", "l1d-read-miss", numbered(3, 0x10000)),
            ("LLC-misses", "LLC-misses", numbered(3, 0x10002)),
            ("r01a8/period=7/k", "r01a8:k", numbered(4, 0x1a8)),
            ("r0x1a8", "r0x1a8", numbered(4, 0x1a8)),
            ("cs/name=switches/", "switches", numbered(1, 3)),
            ("cpu/event=0x3c,period=9,edge/", "cpu/event=0x3c,edge/", EventSource::Pmu { name: "cpu".into(), terms }),
            ("inst_retired.any:u", "inst_retired.any:u", named("inst_retired.any")),
            ("a:b", "a:b", tracepoint.clone()),
            ("a:b:u", "a:b:u", tracepoint),
            ("mem:0x10/8:w", "mem:0x10/8:w", EventSource::Breakpoint { address: 16, length: 8, access: 2 }),
            ("mem:0x10:x:u", "mem:0x10:x:u", EventSource::Breakpoint { address: 16, length: 8, access: 4 }),
            ("mem:16:k", "mem:16:k", EventSource::Breakpoint { address: 16, length: 4, access: 3 }),
        ] {
            let event: PerfEvent = text.parse().unwrap();
            assert_eq!((&*event.name, event.source), (name, source));
            assert_eq!((event.in_user, event.in_kernel), (!text.ends_with('k'), !text.ends_with(":u")));
            assert_eq!(event.period.is_some(), text.contains("period"));
        }
    }

    #[test]
    fn a_groups_modifiers_reach_each_member() {
        let groups = list("{cycles:pp,cpu/event=1,umask=2/,a:b,mem:8/8}:u,cs:P").unwrap();
        assert_eq!(show_groups(&groups), "{cycles:ppu,cpu/event=1,umask=2/u,a:b:u,mem:8/8:u},{cs:P}");
        assert!(groups[0].iter().all(|event| event.in_user && !event.in_kernel && !event.in_hypervisor));
        let precisions = [&groups[0][0], &groups[0][1], &groups[1][0]].map(|event| event.precision);
        assert_eq!(precisions, [Precision::Level(2), Precision::ANY, Precision::Highest]);
        assert!(groups[1][0].in_user && groups[1][0].in_kernel);
    }

    #[test]
    fn a_bad_list_is_refused_with_the_cause() {
        for (text, cause) in [
            ("page-fault", "write a name such as"),
            ("cycles:x", "modifiers are"),
            ("cycles:pppp", "at most three"),
            ("cpu/event=1", "between two slashes"),
            ("../x/", "not a name"),
            ("cs/period=0/", "at least 1"),
            ("cs,cs/period=2/", "cs is listed twice"),
            ("r1,r2,r3,r4,r5", "at most 4"),
            ("{cs,faults", "never closed"),
            ("{cs,{faults}}", "another group"),
            ("cs,", "is empty"),
            ("sched:*", "wildcards work only"),
            ("mem:0x10/3", "1, 2, 4 or 8"),
        ] {
            let error = sampled_events(text).unwrap_err();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }

    proptest! {
        #[test]
        fn a_list_that_is_taken_reads_back_from_how_it_is_shown(
            text in "(cs|r1|a|é|mem:1|x=1|u|p|name=n|\\{cs\\}|[,{}/:*]){1,9}"
        ) {
            if let Ok(read) = list(&text) {
                prop_assert_eq!(list(&show_groups(&read)), Ok(read));
            }
        }
    }
}
