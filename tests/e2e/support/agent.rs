//! A running `sojourn run`.

use super::{Background, Metrics, Run, Scene, Stacks, await_that};
use std::time::{SystemTime, UNIX_EPOCH};
use std::{net::TcpListener, process::Command};

pub fn free_address() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

/// The status and the body.
pub fn get(url: &str, headers: &[&str]) -> (u16, String) {
    let mut curl = Command::new("curl");
    curl.args(["--silent", "--show-error", "--globoff", "--noproxy", "*", "--write-out", "\n%{http_code}", url]);
    let answer = curl.args(headers.iter().flat_map(|header| ["--header", header])).run().ok().stdout;
    let (body, status) = answer.rsplit_once('\n').unwrap();
    (status.parse().unwrap(), body.to_owned())
}

pub struct Agent {
    pub process: Background,
    pub url: String,
}

impl Agent {
    /// `arguments` must name a target. It keeps its windows in `data`.
    ///
    /// Unless they give a budget it has none, as an unoptimized build at a test's rates would pass it.
    pub fn start(scene: &Scene, arguments: &str) -> Self {
        Self::from_line(scene, &Self::line(arguments))
    }

    fn line(arguments: &str) -> String {
        let budget = if arguments.contains("--budget") { "" } else { "--budget off" };
        format!("sojourn run --listen 127.0.0.1:0 --data-dir data {budget} {arguments}")
    }

    pub fn from_line(scene: &Scene, line: &str) -> Self {
        let mut process = scene.shell(line).start();
        let url = process.await_words("listening on ");
        Self { process, url }
    }

    pub fn get(&self, path: &str) -> (u16, String) {
        get(&format!("{}{path}", self.url), &[])
    }

    #[track_caller]
    pub fn body(&self, path: &str) -> String {
        let (status, body) = self.get(path);
        assert_eq!(status, 200, "{path}: {body}");
        body
    }

    pub fn metrics(&self) -> Metrics {
        Metrics(self.body("/metrics"))
    }

    pub fn status(&self) -> serde_json::Value {
        serde_json::from_str(&self.body("/api/v1/status")).unwrap()
    }

    /// Its part of the status.
    pub fn exporter(&self, name: &str) -> serde_json::Value {
        self.status()["exporters"].as_array().unwrap().iter().find(|one| one["name"] == name).unwrap().clone()
    }

    pub fn history(&self, query: &str) -> Stacks {
        Stacks::parse(&self.body(&format!("/api/v1/profile?format=folded&{query}")))
    }

    /// Waits until all that has happened so far is in a closed window.
    pub fn await_window(&self) {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64();
        self.await_windows(2);
        // Those two may have been waiting for their names since before.
        await_that("it has counted", || {
            self.metrics().sum_or_zero("sojourn_agent_last_window_timestamp_seconds", "") > now
        });
    }

    pub fn await_windows(&self, count: u32) {
        let windows = || self.metrics().sum_or_zero("sojourn_agent_windows_total", "");
        let now = windows();
        await_that("the windows close", || {
            std::thread::sleep(std::time::Duration::from_millis(200));
            windows() >= now + f64::from(count)
        });
    }
}
