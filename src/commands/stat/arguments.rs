//! The flags of `sojourn stat`, which follow perf's.

use crate::commands::events::{EventTable, refused};
use crate::{commands::target::Chosen, exit};
use sojourn_counting::{Machine, Plan, choose, topdown};
use std::{ffi::OsString, path::PathBuf, time::Duration};

const MAX_EVENTS: usize = 1000;
const MAX_RUNS: i64 = 10_000;
const USUAL: &str = "context-switches,cpu-migrations,page-faults,cycles,instructions,branches,branch-misses";

#[derive(clap::Args)]
pub struct Arguments {
    /// The events to count, in perf's syntax; `sojourn list` shows them
    #[arg(short, long, value_name = "EVENT,…")]
    event: Vec<String>,
    #[command(flatten)]
    table: EventTable,
    /// Add the top-down breakdown, or fail if the CPU doesn't support it
    #[arg(long)]
    topdown: bool,
    /// Run the command N times, and show the mean and standard deviation. Stops if a run fails [default: 1, or 10 to
    /// compare]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MAX_RUNS))]
    repeat: Option<u32>,
    /// Warm-up runs, which aren't counted [default: 0, or 1 to compare]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(0..=MAX_RUNS))]
    warmup: Option<u32>,
    /// Run two commands alternately, and say whether they differ beyond noise. Give each as one quoted shell line
    #[arg(long, conflicts_with_all = ["running", "duration"])]
    pub compare: bool,
    /// Print the counts of each interval, such as 1s. A bare number is milliseconds
    #[arg(short = 'I', long = "interval-print", value_name = "INTERVAL", value_parser = interval)]
    #[arg(conflicts_with_all = ["repeat", "warmup", "compare"])]
    pub interval: Option<Duration>,
    /// Print the totals after the intervals
    #[arg(long, requires = "interval")]
    pub summary: bool,
    /// Leave out running, queued and blocked time, whose BPF programs add a little overhead to each context switch
    #[arg(long)]
    pub no_ledger: bool,
    /// Print JSON: one object, or one line for each interval
    #[arg(short, long)]
    pub json: bool,
    /// Write the result to this file, instead of standard output
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    #[command(flatten)]
    pub target: Chosen,
}

fn interval(text: &str) -> Result<Duration, String> {
    crate::commands::target::duration_in(text, "ms", Duration::from_millis(10)..=Duration::from_secs(24 * 3600))
}

/// What is run, and its name. It is empty where only a running target is watched.
pub struct Command {
    pub words: Vec<OsString>,
    pub name: String,
}

impl Arguments {
    pub fn runs(&self) -> u32 {
        self.repeat.unwrap_or(if self.compare { 10 } else { 1 })
    }

    pub fn warmups(&self) -> u32 {
        self.warmup.unwrap_or(self.compare.into())
    }

    pub fn subjects(&self) -> anyhow::Result<Vec<Command>> {
        let named = |words: Vec<OsString>, shown: &[OsString]| {
            let line = shown.join(" ".as_ref());
            Command { words, name: sojourn_model::text::clean(line.as_encoded_bytes(), 1024).to_string() }
        };
        match &self.target.command[..] {
            [_, _] if self.compare && self.runs() < 2 => Err(exit::usage("--compare needs at least two runs of each")),
            lines @ [_, _] if self.compare => {
                Ok(lines.chunks(1).map(|line| named([&["sh".into(), "-c".into()], line].concat(), line)).collect())
            }
            _ if self.compare => Err(exit::usage(
                "--compare takes two quoted commands after all flags, as in: --compare -r 20 './old input' './new input'",
            )),
            [] if self.runs() + self.warmups() > 1 => Err(exit::usage("-r and --warmup need a command to repeat")),
            words => Ok(vec![named(words.into(), words)]),
        }
    }

    pub fn plan(&self, is_of_threads: bool) -> anyhow::Result<Plan> {
        let machine = Machine::read();
        let text = match &self.event[..] {
            [] => format!("{},{USUAL}", if is_of_threads { "task-clock" } else { "cpu-clock" }),
            lists => lists.join(","),
        };
        let mut groups = choose(&machine, &self.table.load()?, &text, MAX_EVENTS).map_err(refused)?;
        if self.topdown || self.event.is_empty() && topdown::is_free(&machine) {
            let more = topdown::groups(&machine);
            anyhow::ensure!(!more.is_empty() || !self.topdown, "--topdown: no PMU of this machine has topdown events");
            groups.extend(more);
        }
        Plan::new(&machine, groups).map_err(refused)
    }
}
