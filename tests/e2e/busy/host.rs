//! Runs `tests/workloads/busy/host`, and reads what it printed.

use crate::support::*;
use serde_json::Value;

const TOOLS: [&str; 6] = ["root", "busybox", "bindfs", "redis-server", "redis-cli", "redis-benchmark"];

pub struct Host {
    parts: Parts,
    pub is_emulated: bool,
}

fn scene() -> Scene {
    let scene = Scene::with(&["storm"]);
    scene.build("cc", "busy/quiet.c", "quiet", "");
    scene.run(&format!("cp '{}'/{{host,brief.py}} .", workload("busy").display())).ok();
    scene
}

impl Host {
    pub fn here(storms: &str, seconds: u32) -> Option<Self> {
        if TOOLS.into_iter().chain(["/usr/bin/python3"]).any(lacks) {
            return None;
        }
        let scene = scene();
        scene.run(r#"[ -z "$TEST_GUEST_PROGRAM" ] || ln -sf "$TEST_GUEST_PROGRAM" sojourn"#).ok();
        let line = format!("unshare --net --pid --fork --kill-child --mount-proc ./host '{storms}' {seconds} 1000");
        Some(Self::new(Parts(scene.shell(&line).start().wait_without_limit().ok().stdout), false))
    }

    /// An emulated CPU is some ten times slower, so its crowds are a tenth.
    pub fn in_guest(storms: &str) -> Option<Self> {
        if TOOLS.into_iter().chain(["qemu-system-x86_64", "cpio"]).any(lacks) {
            return None;
        }
        let (scene, module) = (scene(), Guest::kernel().with_file_name("modules/fuse.ko"));
        // Some kernels have it built in.
        let module = if module.exists() { format!("'{}'", module.display()) } else { String::new() };
        scene.run(&format!("install -Dt root host {module}")).ok();
        let programs = format!("./storm ./quiet $(command -v {})", TOOLS[2..].join(" "));
        Some(Self::new(Guest::run(&scene, 1, &format!("insmod /fuse.ko; /host {storms} 60 100\n"), &programs), true))
    }

    fn new(parts: Parts, is_emulated: bool) -> Self {
        println!("{}", parts.part("log"));
        Self { parts, is_emulated }
    }

    pub fn part(&self, name: &str) -> String {
        self.parts.part(name)
    }

    pub fn has(&self, service: &str) -> bool {
        self.parts.has(service)
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.part(name)).unwrap()
    }

    pub fn stacks(&self, name: &str) -> Stacks {
        Stacks::parse(&self.part(name))
    }

    /// What a service measured of itself.
    pub fn truth(&self, service: &str, figure: &str) -> f64 {
        Outcome::printed(self.part(service)).figure(figure)
    }

    pub fn calls(&self, service: &str, name: &str) -> Calls {
        let all = self.json("syscalls");
        let its = all["workloads"].as_array().unwrap().iter().filter(|it| it["labels"]["service_name"] == service);
        Calls(its.map(|workload| workload["syscalls"][name].clone()).collect())
    }
}

/// The rows of one service's system call.
#[derive(Debug)]
pub struct Calls(Vec<Value>);

impl Calls {
    pub fn sum(&self, pointer: &str) -> f64 {
        self.0.iter().filter_map(|row| row.pointer(pointer)?.as_f64()).sum()
    }

    /// The middle of each bucket in nanoseconds, and its count.
    pub fn buckets(&self) -> impl Iterator<Item = (f64, f64)> {
        let histograms = self.0.iter().flat_map(|row| ["ok", "failed", "unknown"].map(|it| &row[it]["buckets"]));
        let middle = |index: f64| SECOND * ((index - 0.5) / 8.0).exp2();
        let buckets = histograms.filter_map(Value::as_array).flatten();
        buckets.map(move |bucket| (middle(bucket[0].as_f64().unwrap()), bucket[1].as_f64().unwrap()))
    }

    pub fn timed(&self) -> f64 {
        self.buckets().map(|(_, count)| count).sum()
    }

    pub fn count(&self) -> f64 {
        self.timed() + self.sum("/untimed")
    }

    /// What the agent promises of that count, as a share of it.
    pub fn margin(&self) -> f64 {
        (2.5 * self.sum("/estimate/calls_error") + 0.1 * self.sum("/estimate/calls_by_cpu_time")) / self.count()
    }

    pub fn nanos(&self) -> f64 {
        ["ok", "failed", "unknown"].iter().map(|result| self.sum(&format!("/{result}/sum_nanos"))).sum()
    }
}
