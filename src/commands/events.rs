//! What `stat`, `list` and `record` share in naming events.

use crate::exit;
use sojourn_config::events::{Table, cpu_id};
use sojourn_counting::Refusal;
use std::path::PathBuf;

const VARIABLE: &str = "SOJOURN_EVENT_TABLE";

#[derive(clap::Args)]
pub struct EventTable {
    /// A file or folder of CPU-specific event names, in the JSON format of perf's pmu-events [env: SOJOURN_EVENT_TABLE]
    #[arg(long, value_name = "PATH")]
    event_table: Option<PathBuf>,
}

impl EventTable {
    pub fn load(&self) -> anyhow::Result<Table> {
        let from_variable =
            || std::env::var_os(VARIABLE).filter(|path| !path.is_empty()).map(|it| (VARIABLE, it.into()));
        let Some((origin, path)) = self.event_table.clone().map(|path| ("--event-table", path)).or_else(from_variable)
        else {
            return Ok(Table::default());
        };
        let cpu = std::fs::read_to_string("/proc/cpuinfo").ok().and_then(|cpuinfo| cpu_id(&cpuinfo));
        Table::load(&path, cpu.as_deref().unwrap_or("an unknown CPU"))
            .map_err(|problem| exit::usage(format!("{origin}: {problem}")))
    }
}

pub fn refused(refusal: Refusal) -> anyhow::Error {
    match refusal {
        Refusal::Misspelt(problem) => exit::usage(format!("-e: {problem}")),
        Refusal::Unavailable(_) => refusal.into(),
    }
}
