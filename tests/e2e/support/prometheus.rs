//! A real Prometheus that scrapes one agent every second.

use super::{Background, Run, Scene, free_address};
use serde_json::Value;
use std::{collections::BTreeSet, process::Command};

pub struct Prometheus {
    _process: Background,
    address: String,
}

impl Prometheus {
    /// The flag for native histograms. From Prometheus 3.9 it takes [`native_job`](Self::native_job) instead.
    pub const NATIVE: &str = "--enable-feature native-histograms";

    pub fn native_job() -> &'static str {
        let version = Command::new("prometheus").arg("--version").run().ok();
        if (version.stdout + &version.stderr).contains("version 2.") { "" } else { "scrape_native_histograms: true" }
    }

    /// `job` has further keys of the scrape's config.
    pub fn start(scene: &Scene, url: &str, flags: &str, job: &str) -> Self {
        Self::with_config(scene, url, flags, job, "")
    }

    pub fn with_rules(scene: &Scene, url: &str, file: &str) -> Self {
        Self::with_config(scene, url, "", "", &format!("rule_files: [{file}]"))
    }

    fn with_config(scene: &Scene, url: &str, flags: &str, job: &str, more: &str) -> Self {
        let (address, (scheme, target)) = (free_address(), url.split_once("://").unwrap());
        let job = format!(
            "job_name: sojourn, scrape_interval: 1s, scheme: {scheme}, static_configs: [{{targets: ['{target}']}}], {job}"
        );
        let name = address.replace(':', "-");
        scene.write(&format!("{name}.yml"), format!("scrape_configs: [{{{job}}}]\n{more}"));
        let files = format!("--config.file {name}.yml --storage.tsdb.path {name}");
        let mut process = scene.shell(&format!("prometheus {files} {flags} --web.listen-address {address}")).start();
        process.await_words("Server is ready");
        Self { _process: process, address }
    }

    fn ask(&self, route: &str, expression: &str) -> Value {
        let (url, query) = (format!("http://{}/api/v1/{route}", self.address), format!("query={expression}"));
        let answer = Command::new("curl").args(["-sS", "--noproxy", "*", "--data-urlencode", &query, &url]).run().ok();
        serde_json::from_str(&answer.stdout).unwrap()
    }

    pub fn exemplars(&self, expression: &str) -> Vec<Value> {
        let answer = self.ask("query_exemplars", expression);
        let all = answer["data"].as_array().unwrap_or_else(|| panic!("{expression}: {answer}"));
        all.iter().flat_map(|series| series["exemplars"].as_array().unwrap().clone()).collect()
    }

    /// The value of each series.
    pub fn values(&self, expression: &str) -> Vec<f64> {
        let answer = self.ask("query", expression);
        let all = answer["data"]["result"].as_array().unwrap_or_else(|| panic!("{expression}: {answer}"));
        all.iter().map(|series| series["value"][1].as_str().unwrap().parse().unwrap()).collect()
    }

    /// The values that this label has among the series.
    pub fn labels(&self, expression: &str, label: &str) -> BTreeSet<String> {
        let answer = self.ask("query", expression);
        let all = answer["data"]["result"].as_array().unwrap_or_else(|| panic!("{expression}: {answer}"));
        all.iter().map(|series| series["metric"][label].as_str().unwrap().into()).collect()
    }

    pub fn query(&self, expression: &str) -> Option<f64> {
        self.values(expression).first().copied()
    }
}
