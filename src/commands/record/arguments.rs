//! The flags of `sojourn record`, which follow perf's.

use super::sampling::Sampling;
use crate::commands::{query::RECORDING, target::Chosen};
use crate::exit;
use sojourn_model::{Signal, Signals};
use std::path::PathBuf;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum CallGraph {
    /// By unwind tables, and by machine code or frame pointers where a function has none
    #[value(alias = "dwarf")]
    Auto,
    /// By frame pointers alone, which misses the callers of code without them
    Fp,
    /// Branch records aren't read, so this falls back to auto
    Lbr,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// The folder to write. An earlier recording there moves to DIR.old
    #[arg(short, long, value_name = "DIR", default_value = RECORDING)]
    pub output: PathBuf,
    #[command(flatten)]
    pub sampling: Sampling,
    /// Keep within this share of the host and of each CPU, such as 1%, by thinning and scaling [default: off]
    #[arg(long, value_name = "PERCENT")]
    budget: Option<String>,
    /// Name the file or peer address of the slowest waits and system calls
    #[arg(long)]
    pub subjects: bool,
    /// Take HotSpot's allocations for the type alloc, with uprobes
    #[arg(long)]
    pub java_allocations: bool,
    /// What to capture [default: cpu,offcpu,syscalls,tasks,memory]
    #[arg(long, value_name = "LIST")]
    signals: Option<Signals>,
    /// Take stacks, as is always done
    #[arg(short = 'g')]
    stacks: bool,
    /// How to follow stacks
    #[arg(long, value_name = "METHOD", value_enum, default_value = "auto")]
    pub call_graph: CallGraph,
    /// Show no progress
    #[arg(short, long)]
    pub quiet: bool,
    #[command(flatten)]
    pub target: Chosen,
}

impl Arguments {
    pub fn budget(&self) -> anyhow::Result<Option<f64>> {
        sojourn_config::budget(self.budget.as_deref().unwrap_or("off"))
            .map_err(|problem| exit::usage(format!("--budget: {problem}")))
    }

    pub fn signals(&self) -> anyhow::Result<Signals> {
        let only_cpu = Signals::from_iter([Signal::Cpu]);
        match (self.signals, &self.target.cpu) {
            (signals, None) => Ok(signals.unwrap_or(Signals::ALL)),
            (Some(signals), Some(_)) if signals != only_cpu => {
                Err(exit::usage("-C takes only --signals cpu, as a wait belongs to no CPU"))
            }
            (_, Some(_)) => Ok(only_cpu),
        }
    }
}
