//! From what a command line names to events that this machine has.

use crate::catalog::matches;
use sojourn_capture::Host;
use sojourn_capture::extra_events::{Encoding, Machine, Unresolved, explain};
use sojourn_config::events::{self, Precision, Table};
use sojourn_config::{EventSource, PerfEvent};
use std::io;

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    /// No machine would take it.
    #[error("{0}")]
    Misspelt(String),
    #[error("{0}")]
    Unavailable(String),
}

pub(crate) fn resolve(machine: &Machine, event: &PerfEvent) -> Result<Vec<Encoding>, Refusal> {
    machine.resolve(event).map_err(|why| match why {
        Unresolved::UnknownName => Refusal::Misspelt(format!("\"{event}\" is not a valid event: {why}")),
        Unresolved::Absent(_) => Refusal::Unavailable(format!("{event}: {why}")),
    })
}

/// The tracepoints that a pattern stands for. `None` if it is none.
fn expand(machine: &Machine, event: &PerfEvent) -> Option<Result<Vec<PerfEvent>, String>> {
    let EventSource::Tracepoint { subsystem, name } = &event.source else { return None };
    let pattern = Some(format!("{subsystem}:{name}")).filter(|pattern| pattern.contains(['*', '?']))?;
    Some(machine.tracefs().and_then(|tracefs| {
        let all = tracefs.tracepoints().into_iter().map(|(subsystem, name)| format!("{subsystem}:{name}"));
        let found = all.filter(|name| matches(&pattern, name)).map(|name| event.replaced_by(&name));
        let found = found.collect::<Result<Vec<_>, _>>()?;
        if found.is_empty() { Err("the kernel has no such tracepoint".into()) } else { Ok(found) }
    }))
}

/// The groups of `text`, with up to `most` events in all. Patterns are expanded, and `table`'s names defined.
pub fn choose(machine: &Machine, table: &Table, text: &str, most: usize) -> Result<Vec<Vec<PerfEvent>>, Refusal> {
    let mut groups = Vec::new();
    for written in events::list(text).map_err(Refusal::Misspelt)? {
        let (is_group, mut members) = (written.len() > 1, Vec::new());
        for mut event in written {
            table.define(&mut event);
            match expand(machine, &event) {
                Some(found) => members.extend(found.map_err(|why| Refusal::Unavailable(format!("{event}: {why}")))?),
                None => members.push(event),
            }
        }
        if is_group {
            groups.push(members)
        } else {
            groups.extend(members.into_iter().map(|event| vec![event]))
        }
        if groups.iter().map(Vec::len).sum::<usize>() > most {
            return Err(Refusal::Misspelt(format!("there may be at most {most} events")));
        }
    }
    Ok(groups)
}

pub(crate) fn is_absent(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV | libc::ENXIO))
}

#[derive(Debug, PartialEq, Eq)]
pub enum Sampleable {
    /// As far as can be told before capture starts.
    Yes,
    /// It is `cycles`, which this machine can't sample. The CPU's clock answers the same question.
    ByTheClock,
}

/// Finds the reasons for which the kernel's own error would say too little.
pub fn sampleable(machine: &Machine, event: &PerfEvent) -> Result<Sampleable, Refusal> {
    let encodings = resolve(machine, event)?;
    let level = if let Precision::Level(level) = event.precision { level } else { 0 };
    if level == 0 && !event.is("cycles") {
        return Ok(Sampleable::Yes);
    }
    let Some(encoding) = encodings.iter().find(|encoding| encoding.attempt(event, Some(level)).is_err()) else {
        return Ok(Sampleable::Yes);
    };
    let why = match encoding.attempt(event, Some(0)) {
        Ok(_) => match encoding.highest_precision(event) {
            0 => "this machine can't sample the event precisely; remove the p modifier".into(),
            most => format!("this machine's highest precision for the event is :{}", "p".repeat(most.into())),
        },
        // A PMU that has no interrupt can count, but not sample.
        Err(error) if level == 0 && (is_absent(&error) || error.raw_os_error() == Some(libc::EOPNOTSUPP)) => {
            return Ok(Sampleable::ByTheClock);
        }
        Err(error) if is_absent(&error) && event.is("cycles") => {
            let reason = explain(&Host::read(), &error, false).reason;
            format!("{reason}, and cpu-clock can't replace precise samples; remove the p modifier to sample cpu-clock")
        }
        Err(error) => explain(&Host::read(), &error, false).reason,
    };
    Err(Refusal::Unavailable(format!("cannot sample {}: {why}", event.name)))
}
