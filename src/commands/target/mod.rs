//! What `record`, `stat` and `probe` watch: perf's flags for it, the start of a command, and the end of a run.

mod ending;
mod launcher;

pub use ending::Ending;
pub use launcher::Launcher;

use crate::exit;
use sojourn_agent::Target;
use std::{ffi::OsString, ops::RangeInclusive, path::PathBuf, time::Duration};

/// How a target that is the command is described, also in a recording's manifest.
pub const THE_COMMAND: &str = "the command";

#[derive(clap::Args)]
#[command(next_help_heading = "Target")]
#[command(group = clap::ArgGroup::new("running").args(["pid", "tid", "cgroup", "cpu", "all_cpus"]))]
pub struct Chosen {
    /// Stop after this long, such as 30s. A command that still runs is sent SIGTERM
    #[arg(short, long, value_parser = duration)]
    pub duration: Option<Duration>,
    /// These processes and their descendants
    #[arg(short, long, value_name = "PID,…", value_delimiter = ',')]
    pub pid: Vec<u32>,
    /// These threads, and the threads and processes that they start
    #[arg(short, long, value_name = "TID,…", value_delimiter = ',')]
    pub tid: Vec<u32>,
    /// This cgroup and those below it
    #[arg(long, value_name = "PATH")]
    pub cgroup: Option<PathBuf>,
    /// Whatever runs on these CPUs, such as 0,2-3
    #[arg(short = 'C', long, value_name = "CPUS")]
    pub cpu: Option<String>,
    /// Every process
    #[arg(short, long)]
    pub all_cpus: bool,
    /// A command to start and profile. With another target, it only sets the duration
    #[arg(trailing_var_arg = true, required_unless_present = "running")]
    pub command: Vec<OsString>,
}

/// A flag's duration. As in perf, a bare number has the flag's own `unit`.
pub fn duration_in(text: &str, unit: &str, allowed: RangeInclusive<Duration>) -> Result<Duration, String> {
    sojourn_config::duration(&[text, if text.parse::<f64>().is_ok() { unit } else { "" }].concat(), allowed)
}

fn duration(text: &str) -> Result<Duration, String> {
    duration_in(text, "s", Duration::from_millis(1)..=Duration::from_secs(7 * 24 * 3600))
}

impl Chosen {
    /// The target and its description, unless it is the command.
    pub fn running_target(&self) -> anyhow::Result<Option<(Target, String)>> {
        let list = |ids: &[u32]| ids.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        let description = match (&self.cgroup, &self.cpu) {
            _ if !self.tid.is_empty() => {
                return Ok(Some((Target::threads(self.tid.clone())?, format!("threads {}", list(&self.tid)))));
            }
            _ if !self.pid.is_empty() => format!("processes {}", list(&self.pid)),
            (Some(path), _) => format!("cgroup {}", path.display()),
            (_, Some(cpus)) => format!("CPUs {cpus}"),
            _ if self.all_cpus => "every process".into(),
            _ => return Ok(None),
        };
        Ok(Some((crate::commands::target(&self.pid, self.cgroup.as_deref())?, description)))
    }

    /// The same, or else what `launcher` will start.
    pub fn target(&self, launcher: &Launcher) -> anyhow::Result<(Target, String)> {
        Ok(self.running_target()?.unwrap_or((Target::LaunchedBy(launcher.tid), THE_COMMAND.into())))
    }

    pub fn cpus(&self) -> anyhow::Result<Option<Vec<u32>>> {
        let Some(list) = &self.cpu else { return Ok(None) };
        let online = sojourn_agent::online_cpus()?;
        let mut chosen = std::collections::BTreeSet::new();
        for part in list.split(',') {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let range = first.trim().parse().ok().zip(last.trim().parse().ok()).filter(|(first, last)| first <= last);
            let (first, last) =
                range.ok_or_else(|| exit::usage(format!("-C: {part:?} is not a CPU or a range such as 2-3")))?;
            if let Some(absent) = (first..=last).find(|cpu| !online.contains(cpu)) {
                return Err(exit::usage(format!("-C: CPU {absent} is not online")));
            }
            chosen.extend(first..=last);
        }
        Ok(Some(chosen.into_iter().collect()))
    }
}
