//! `sojourn doctor`: what works on this host, and the cause and cure of what doesn't. It changes nothing.

mod checks;
mod trial;

use crate::output;
use sojourn_agent::Host;
use sojourn_model::{State, Status};
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
}

/// Fails if a signal does. The checks only explain.
pub fn execute(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let config = super::config::load(None, Vec::new())?;
    let checks = checks::all(&Host::read());
    let signals = trial::run(&config)?;
    let works = signals.iter().all(Status::works);
    if arguments.json {
        output::result(format!("{:#}\n", serde_json::json!({ "ok": works, "checks": checks, "signals": signals })))?;
    } else {
        output::result(format!("Host\n{}\nSignals\n{}", rows(&checks), rows(&signals)))?;
    }
    Ok(if works { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn rows(findings: &[Status]) -> String {
    let row = |finding: &Status| {
        let state = match finding.state {
            State::Ok => "ok",
            State::Degraded => "warn",
            State::Failed => "FAIL",
            State::Off => "-",
        };
        let cure = finding.cure.as_ref().map(|cure| format!("{:29}fix: {cure}\n", "")).unwrap_or_default();
        format!("  {state:5} {:20} {}\n{cure}", finding.name, finding.reason)
    };
    findings.iter().map(row).collect()
}
