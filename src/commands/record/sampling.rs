//! What `sojourn record` takes stacks on, and how often.

use crate::commands::events::{EventTable, refused};
use crate::{exit, output::say};
use sojourn_config::{MAX_SAMPLED_EVENTS, PerfEvent, events::check_distinct};
use sojourn_counting::{Machine, Sampleable, choose, sampleable};
use sojourn_model::{Signal, Signals};

#[derive(clap::Args)]
pub struct Sampling {
    /// On-CPU samples per second
    #[arg(short = 'F', long = "freq", value_name = "HZ", default_value = "99", value_parser = sojourn_config::frequency)]
    pub frequency: u32,
    /// The sampling period: a number of the events of -e, or without -e, nanoseconds of CPU time
    #[arg(short, long, value_name = "N", conflicts_with = "frequency", value_parser = clap::value_parser!(u64).range(1..=i64::MAX as u64))]
    count: Option<u64>,
    /// Extra perf events to sample, such as page-faults or cycles:pp. Each gets a profile of its own
    #[arg(short, long, value_name = "EVENT,…")]
    event: Vec<String>,
    #[command(flatten)]
    table: EventTable,
}

/// The clock in place of `cycles`, in the same modes.
fn fall_back(cycles: &PerfEvent) -> anyhow::Result<PerfEvent> {
    let modes = match (cycles.in_user, cycles.in_kernel) {
        (true, false) => ":u",
        (false, true) => ":k",
        _ => "",
    };
    let clock = format!("cpu-clock{modes}");
    let place = if modes.is_empty() { "the cpu profile".into() } else { format!("the profile {clock}") };
    let pace = if cycles.period.is_some() {
        ", at the frequency of -F, as a period in cycles doesn't apply to a clock"
    } else {
        ""
    };
    say(format_args!("warning: this machine cannot sample {}; falling back to {clock}, in {place}{pace}", cycles.name));
    clock.parse().map_err(anyhow::Error::msg)
}

impl Sampling {
    /// Those of `-e`, as this machine can sample them. Each member of a group is sampled by itself.
    fn asked(&self) -> anyhow::Result<Vec<PerfEvent>> {
        let machine = Machine::read();
        let groups =
            choose(&machine, &self.table.load()?, &self.event.join(","), MAX_SAMPLED_EVENTS).map_err(refused)?;
        let (mut events, mut clocks) = (Vec::new(), Vec::new());
        check_distinct(groups.iter().flatten(), MAX_SAMPLED_EVENTS).map_err(|why| exit::usage(format!("-e: {why}")))?;
        for mut event in groups.concat() {
            event.period = event.period.or(self.count);
            match sampleable(&machine, &event).map_err(refused)? {
                Sampleable::Yes => events.push(event),
                Sampleable::ByTheClock => clocks.push(fall_back(&event)?),
            }
        }
        for clock in clocks {
            if events.iter().all(|event| event.name != clock.name) {
                events.push(clock);
            }
        }
        Ok(events)
    }

    /// The extra events, and the period of the CPU's clock if that is given.
    pub fn events(&self, signals: Signals) -> anyhow::Result<(Vec<PerfEvent>, Option<u64>)> {
        let mut events = if self.event.is_empty() { Vec::new() } else { self.asked()? };
        let mut clock_period = self.count.filter(|_| events.is_empty());
        // The cpu signal is that event.
        for clock in events.extract_if(.., |event| event.name == "cpu-clock") {
            if !signals.contains(Signal::Cpu) {
                return Err(exit::usage("-e: cpu-clock is the cpu signal, which --signals leaves out"));
            }
            clock_period = clock.period;
        }
        if clock_period.is_some_and(|nanos| !(100_000..=1_000_000_000).contains(&nanos)) {
            return Err(exit::usage("-c: the period of cpu-clock must be from 100000 to 1000000000 nanoseconds"));
        }
        Ok((events, clock_period))
    }
}
