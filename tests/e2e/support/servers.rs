//! The programs of `tests/backends`, and certificates for them.

use super::{Background, Run, Scene, Stacks, free_address, prepared};
use serde_json::Value;
use std::{collections::BTreeSet, sync::Mutex};

pub struct Server {
    process: Background,
    pub address: String,
    /// How many bytes of its output were parsed, and into what.
    parsed: Mutex<(usize, Vec<Value>)>,
}

impl Server {
    fn start(scene: &Scene, address: &str, arguments: &str, ready: &str) -> Self {
        let mut process = scene.shell(&format!("'{}' {arguments}", prepared("backends").display())).start();
        process.await_words(ready);
        Self { process, address: address.into(), parsed: Mutex::default() }
    }

    /// `protocol` is `http` or `grpc`, and `settings` are further ones of that receiver, in YAML's flow style.
    pub fn collector_with(scene: &Scene, address: &str, protocol: &str, settings: &str) -> Self {
        Self::configure_collector(scene, address, protocol, settings);
        Self::start(scene, address, "collector collector.yaml", "Everything is ready")
    }

    /// One for a long test, which keeps only the on-CPU samples.
    pub fn collector_of_samples(scene: &Scene) -> Self {
        let (address, filter) = (&free_address(), r#"grep --line-buffered -F '"type":"samples"'"#);
        Self::configure_collector(scene, address, "http", "");
        Self::start(scene, address, &format!("collector collector.yaml | {filter}"), "Everything is ready")
    }

    /// One for a cluster. It drops the samples of tasks and memory, of which Go's servers there have gigabytes as JSON.
    pub fn collector_of_threads(scene: &Scene) -> Self {
        let (address, dropped) = (free_address(), "DROPPED_TYPES='tasks inuse_space alloc_space growth'");
        Self::configure_collector(scene, &address, "http", "");
        let line = format!("env {dropped} '{}' collector collector.yaml", prepared("backends").display());
        let mut process = scene.shell(&line).start();
        process.await_words("Everything is ready");
        Self { process, address, parsed: Mutex::default() }
    }

    fn configure_collector(scene: &Scene, address: &str, protocol: &str, settings: &str) {
        let pipeline = "{receivers: [otlp], exporters: [print]}";
        let config = format!(
            "receivers: {{otlp: {{protocols: {{{protocol}: {{endpoint: '{address}', {settings}}}}}}}}}\n\
             exporters: {{print: }}\n\
             service: {{telemetry: {{metrics: {{level: none}}}}, pipelines: {{profiles: {pipeline}, metrics: {pipeline}}}}}\n"
        );
        scene.write("collector.yaml", config);
    }

    pub fn collector(scene: &Scene, protocol: &str) -> Self {
        Self::collector_with(scene, &free_address(), protocol, "")
    }

    pub fn pyroscope(scene: &Scene, address: &str) -> Self {
        Self::start(scene, address, &format!("pyroscope {address}"), "ready")
    }

    /// One that stands before this one, and does to each request what the scene's file `fault` says.
    pub fn faulty(&self, scene: &Scene) -> Self {
        self.faulty_at(scene, &free_address())
    }

    pub fn faulty_at(&self, scene: &Scene, address: &str) -> Self {
        scene.run("touch fault").ok();
        Self::start(scene, address, &format!("faulty {address} {} fault", self.address), "ready")
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// What it has received so far.
    pub fn lines(&self) -> Vec<Value> {
        self.lines_with(|_| true)
    }

    pub fn lines_with(&self, keep: impl Fn(&Value) -> bool) -> Vec<Value> {
        self.with_lines(|all| all.iter().filter(|line| keep(line)).cloned().collect())
    }

    fn with_lines<T>(&self, read: impl FnOnce(&[Value]) -> T) -> T {
        let (output, (done, lines)) = (self.process.stdout(), &mut *self.parsed.lock().unwrap());
        for line in output[*done..].split_inclusive('\n').filter(|line| line.ends_with('\n')) {
            *done += line.len();
            lines.push(serde_json::from_str(line).unwrap());
        }
        read(lines)
    }

    /// The starts of the windows of which it has samples.
    pub fn windows(&self) -> BTreeSet<u64> {
        self.with_lines(|all| all.iter().filter_map(|line| line["start"].as_u64()).collect())
    }
}

impl Stacks {
    /// From a server's lines.
    pub fn received<'a>(samples: impl Iterator<Item = &'a Value>) -> Self {
        let fold = |sample: &Value| {
            let frames = sample["stack"].as_array().unwrap().iter().rev();
            let names: Vec<_> = frames.map(|frame| frame["name"].as_str().unwrap()).collect();
            (names.join(";"), sample["values"][0].as_f64().unwrap() * sample["period"].as_f64().unwrap_or(0.0).max(1.0))
        };
        Self(samples.map(fold).collect())
    }
}

impl Scene {
    /// Makes `AUTHORITY.pem` if it isn't there, and signed by it `NAME.pem` and `NAME.key`, for 127.0.0.1.
    pub fn certify(&self, authority: &str, name: &str) {
        let new = "openssl req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256";
        let leaf = "-addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1";
        self.run(&format!(
            "[ -e {authority}.pem ] || {new} -subj /CN={authority} -keyout {authority}.key -out {authority}.pem
             {new} {leaf} -subj /CN={name} -CA {authority}.pem -CAkey {authority}.key -keyout {name}.key -out {name}.pem"
        ))
        .ok();
    }
}
