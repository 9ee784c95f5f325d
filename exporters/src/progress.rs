//! How an exporter is doing, for the status, the metrics and the log.

use serde::Serialize;
use sojourn_model::{State, Status};
use std::time::{Duration, Instant};

/// A fault that lasts is logged again at most this often, as a server may word it anew each time.
const QUIET: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, Serialize)]
pub struct Progress {
    #[serde(flatten)]
    pub status: Status,
    pub succeeded: u64,
    /// Attempts that failed, and are made again.
    pub retried: u64,
    /// Too large for the server, and sent again in halves.
    pub split: u64,
    /// Refused for good, in whole or in part.
    pub rejected: u64,
    /// Pushed out of a full queue.
    pub dropped: u64,
    /// Found damaged in the queue.
    pub corrupt: u64,
    pub queued_bytes: u64,
    /// Why the queue can't use the disk at present.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk_problem: Option<String>,
    #[serde(skip)]
    logged: Option<(Instant, Status)>,
}

impl Progress {
    pub fn new(status: Status) -> Self {
        let [succeeded, retried, split, rejected, dropped, corrupt, queued_bytes] = [0; 7];
        Self {
            status,
            succeeded,
            retried,
            split,
            rejected,
            dropped,
            corrupt,
            queued_bytes,
            disk_problem: None,
            logged: None,
        }
    }

    pub fn off(name: &'static str) -> Self {
        Self::new(Status::new(name, State::Off, "no destination is configured"))
    }

    pub(crate) fn results(&self) -> [(&'static str, u64); 6] {
        [
            ("succeeded", self.succeeded),
            ("retried", self.retried),
            ("split", self.split),
            ("rejected", self.rejected),
            ("dropped", self.dropped),
            ("corrupt", self.corrupt),
        ]
    }

    /// Logs a change, and not each repetition of it.
    pub(crate) fn set_status(&mut self, status: Status) {
        // The words before a server's own tell one kind of fault from another.
        let kind = |status: &Status| status.reason.split(": ").next().map(str::to_owned);
        let is_news = |(time, last): &(Instant, Status)| {
            kind(last) != kind(&status) || (*last != status && time.elapsed() > QUIET)
        };
        if status.has_problem() && self.logged.as_ref().is_none_or(is_news) {
            tracing::warn!("{status}");
            self.logged = Some((Instant::now(), status.clone()));
        } else if !status.has_problem() && self.logged.take().is_some() {
            tracing::info!("{}: exporting works again", status.name);
        }
        self.status = status;
    }
}
