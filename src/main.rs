//! The `sojourn` binary: arguments and wiring. The work is done in the crates.

mod cli;
mod commands;
mod exit;
#[cfg(test)]
mod manual;
mod output;

use clap::Parser;
use std::process::ExitCode;

fn main() -> ExitCode {
    match cli::Cli::parse().command.execute() {
        Ok(code) => code,
        Err(error) => exit::report(&error),
    }
}
