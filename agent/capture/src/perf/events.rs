//! Opens the events that a config names.

use super::{encoding::Encoding, machine::Machine, pmus::Reach};
use perf_event::Counter;
use sojourn_config::PerfEvent;
use std::io;

/// `InvalidInput` says in its own words what this machine lacks.
pub fn encodings(machine: &Machine, event: &PerfEvent) -> io::Result<Vec<Encoding>> {
    machine.resolve(event).map_err(|why| io::Error::new(io::ErrorKind::InvalidInput, why))
}

/// Opens a group that counts all that runs on `cpu`. Its members are on the hardware together, or none is.
pub fn count_on(machine: &Machine, cpu: u32, group: &[PerfEvent]) -> io::Result<Vec<Counter>> {
    let mut counters: Vec<Counter> = Vec::new();
    for event in group {
        let serves = |it: &Encoding| it.reach.includes(cpu) && !matches!(it.reach, Reach::Shared(_));
        let encoding = encodings(machine, event)?.into_iter().find(serves);
        let absent =
            || io::Error::other(format!("{} can't be counted for the target's threads on CPU {cpu}", event.name));
        let mut event = encoding.ok_or_else(absent)?.builder(event);
        event.any_pid().one_cpu(cpu as usize);
        let counter = match counters.first_mut() {
            Some(leader) => event.enabled(true).build_with_group(leader)?,
            None => event.build()?,
        };
        counters.push(counter);
    }
    counters.first_mut().map_or(Ok(()), Counter::enable)?;
    Ok(counters)
}
