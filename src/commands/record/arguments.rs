//! The flags of `sojourn record`, which follow perf's.

use super::sampling::Sampling;
use crate::commands::{query::RECORDING, target::Chosen};
use crate::exit;
use sojourn_model::{Signal, Signals};
use std::path::PathBuf;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum CallGraph {
    /// Use unwind tables, and machine code or frame pointers for functions without them
    #[value(alias = "dwarf")]
    Auto,
    /// Use only frame pointers, which misses the callers of code built without them
    Fp,
    /// Not supported; falls back to auto
    Lbr,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// The folder to write. An earlier recording there moves to DIR.old
    #[arg(short, long, value_name = "DIR", default_value = RECORDING)]
    pub output: PathBuf,
    #[command(flatten)]
    pub sampling: Sampling,
    /// Limit overhead to this share of the host and of each CPU, such as 1%. Past it, frequent events are estimated
    /// [default: off]
    #[arg(long, value_name = "PERCENT")]
    budget: Option<String>,
    /// Record the file path or peer address of the slowest waits and system calls
    #[arg(long)]
    pub subjects: bool,
    /// Record Java (HotSpot) allocations with uprobes, for --type alloc
    #[arg(long)]
    pub java_allocations: bool,
    /// The signals to capture [default: cpu,offcpu,syscalls,tasks,memory]
    #[arg(long, value_name = "LIST")]
    signals: Option<Signals>,
    /// Accepted for compatibility with perf; stacks are always captured
    #[arg(short = 'g')]
    stacks: bool,
    /// How to unwind stacks
    #[arg(long, value_name = "METHOD", value_enum, default_value = "auto")]
    pub call_graph: CallGraph,
    /// Don't print progress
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
                Err(exit::usage("-C works only with --signals cpu, as a waiting thread is on no CPU"))
            }
            (_, Some(_)) => Ok(only_cpu),
        }
    }
}
