//! The list of commands. Each one's flags are defined beside its code.

use crate::commands::{annotate, config, diff, doctor, labels, list, probe, record, report, run, stat, top};
use clap::{CommandFactory, Parser, Subcommand};
use std::process::ExitCode;

/// Shows where every thread's time went: on a CPU, blocked, queued, or in system calls
#[derive(Parser)]
#[command(name = "sojourn", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the agent: profile continuously, keep a local history, serve it over HTTP, and export it
    Run(run::Arguments),
    /// Profile a command, some processes or the whole host once, and write a recording
    Record(record::Arguments),
    /// Show the findings and a profile from a recording, an agent, a pprof file or folded stacks
    Report(report::Arguments),
    /// List the services and labels that --selector can match
    Labels(labels::Arguments),
    /// Show a function's samples by source line and by instruction
    Annotate(annotate::Arguments),
    /// Compare two profiles, and say which changes exceed noise
    Diff(diff::Arguments),
    /// Watch CPU time, waits and system calls live, by service and function
    Top(top::Arguments),
    /// Count perf events, and show the threads' running, queued and blocked time
    Stat(stat::Arguments),
    /// Count and time a tracepoint, a kernel function, a user function or a USDT marker
    Probe(probe::Arguments),
    /// List this machine's perf events, and whether each can be opened
    List(list::Arguments),
    /// Check what can be profiled on this host, and say how to fix what can't
    Doctor(doctor::Arguments),
    /// Check or print the configuration
    #[command(subcommand)]
    Config(config::Action),
    /// Print a shell completion script
    Completions { shell: clap_complete::Shell },
}

impl Command {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        crate::output::start_logging();
        match self {
            Self::Record(arguments) => return record::execute(arguments),
            Self::Annotate(arguments) => return annotate::execute(arguments),
            Self::Diff(arguments) => return diff::execute(arguments),
            Self::Top(arguments) => return top::execute(arguments),
            Self::Stat(arguments) => return stat::execute(arguments),
            Self::Probe(arguments) => return probe::execute(arguments),
            Self::List(arguments) => return list::execute(arguments),
            Self::Doctor(arguments) => return doctor::execute(&arguments),
            Self::Run(arguments) => run::execute(arguments)?,
            Self::Report(arguments) => report::execute(&arguments)?,
            Self::Labels(arguments) => labels::execute(&arguments)?,
            Self::Config(action) => config::execute(action)?,
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "sojourn", &mut script);
                crate::output::result(script)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
