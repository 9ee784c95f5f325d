//! Results go to standard output, and all else to standard error. Neither panics when its reader has gone.

use anyhow::Context;
use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

pub fn result(bytes: impl AsRef<[u8]>) -> anyhow::Result<()> {
    stream(|out| out.write_all(bytes.as_ref()))
}

/// For a result that may be too large to hold.
pub fn stream(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> anyhow::Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        // As after `| head`.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write the result"),
    }
}

pub fn say(message: impl Display) {
    // There is nowhere left to complain.
    let _ = writeln!(io::stderr(), "{message}");
}

/// Sends the crates' log lines to standard error.
pub fn start_logging() {
    // `kube` logs each failed attempt, and we log only a change.
    let levels = Targets::new().with_default(LevelFilter::INFO).with_target("kube_client", LevelFilter::OFF);
    let lines = tracing_subscriber::fmt().with_writer(io::stderr).with_target(false).log_internal_errors(false);
    lines.finish().with(levels).init();
}
