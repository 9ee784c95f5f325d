//! Services in namespaces of their own, under one agent with default settings, and what it says of them.

use crate::support::*;
use serde_json::Value;
use std::time::{Duration, SystemTime};

/// Each is the only user of its ports, and all its processes end with it.
pub struct Site {
    /// First, so that they end before their cgroups are removed.
    commands: Vec<Background>,
    init: Background,
    pub cgroups: Cgroups,
    pub scene: Scene,
}

impl Site {
    pub fn new(scene: Scene) -> Self {
        let (cgroups, init) = (Cgroups::new(), "ip link set lo up && echo ready && exec sleep infinity");
        let mut init = scene.shell(&format!("unshare --net --pid --fork --kill-child sh -c '{init}'")).start();
        init.await_words("ready");
        Self { commands: Vec::new(), init, cgroups, scene }
    }

    /// A shell line that runs `command` within the site, unprofiled.
    pub fn within(&self, command: &str) -> String {
        let namespaces = format!("/proc/{}/ns", self.init.pid());
        format!("nsenter --net={namespaces}/net --pid={namespaces}/pid_for_children {command}")
    }

    /// The same with the host's pids, as an agent needs them.
    pub fn on_its_network(&self, command: &str) -> String {
        format!("nsenter --net=/proc/{}/ns/net {command}", self.init.pid())
    }

    /// Starts a service in a cgroup of that name. Its output goes to `NAME.log`.
    pub fn serve(&mut self, name: &str, command: &str) {
        // `nsenter` itself stays outside, as it only waits.
        let enter: String =
            self.cgroups.folders(name).map(|it| format!("echo 0 >{}/cgroup.procs; ", it.display())).collect();
        self.scene.write(&format!("{name}.sh"), format!("{enter}OTEL_SERVICE_NAME={name} exec {command}"));
        self.commands
            .push(self.scene.shell(&format!("{} &>{name}.log", self.within(&format!("bash {name}.sh")))).start());
    }

    pub fn await_port(&self, port: usize) {
        let listens = self.within(&format!("ss -Hltn sport = {port} | grep -q ."));
        await_that(&format!("port {port} is open"), || self.scene.run(&listens).code == Some(0));
    }

    pub fn load(&self, command: &str) -> Background {
        self.scene.shell(&self.within(command)).start()
    }

    /// Each is `PORT/PATH,CLIENTS,PAUSE_MS`.
    pub fn http_load(&self, loads: &[String]) -> Background {
        self.load(&format!("'{}' '{}' {}", node(), workload("shop/load.js").display(), loads.join(" ")))
    }

    /// Only its address, its folder and its target are set. It is an optimized build if there is one, as users have.
    pub fn start_agent(&self) -> Agent {
        let program = std::env::var("TEST_GUEST_PROGRAM").unwrap_or("sojourn".into());
        let flags = format!("--listen 127.0.0.1:0 --data-dir data --cgroup {}", self.cgroups.0[0].display());
        Agent::from_line(&self.scene, &format!("{program} run {flags}"))
    }

    pub fn throttled_seconds(&self, name: &str) -> f64 {
        let files = self.cgroups.folders(name).filter_map(|it| std::fs::read_to_string(it.join("cpu.stat")).ok());
        let seconds = |line: &str| match line.split_once(' ')? {
            ("throttled_time", nanos) => Some(nanos.parse::<f64>().ok()? / SECOND),
            ("throttled_usec", micros) => Some(micros.parse::<f64>().ok()? / 1e6),
            _ => None,
        };
        files.collect::<String>().lines().find_map(seconds).unwrap()
    }

    /// The sum of a field of `/proc/…/schedstat` over a service's threads, in seconds.
    pub fn scheduler_seconds(&self, name: &str, field: usize) -> f64 {
        let folder = self.cgroups.folders(name).next().unwrap();
        let threads = std::fs::read_to_string(folder.join("tasks"));
        let threads = threads.or_else(|_| std::fs::read_to_string(folder.join("cgroup.threads"))).unwrap();
        let read = |tid| std::fs::read_to_string(format!("/proc/{tid}/schedstat")).ok();
        let nanos = |line: String| line.split(' ').nth(field).unwrap().parse::<f64>().unwrap();
        threads.lines().filter_map(read).map(nanos).sum::<f64>() / SECOND
    }
}

pub fn node() -> String {
    prepared("runtimes/nodejs-22/bin/node").display().to_string()
}

pub fn unix_seconds() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}

/// Waits until so many more windows have closed, and gives the time.
pub fn after_windows(site: &Site, count: usize) -> f64 {
    // Asking the agent all the time would be a load of its own.
    let windows = || site.scene.windows_in("data").len();
    let now = windows();
    await_that("the windows close", || windows() >= now + count);
    // The last one's other files follow.
    std::thread::sleep(Duration::from_millis(300));
    unix_seconds()
}

/// Of the windows between two times at which one had just closed.
pub fn findings(agent: &Agent, [from, to]: [f64; 2]) -> Vec<Value> {
    let list = agent.body(&format!("/api/v1/findings?from={}&to={}", from as u64 + 2, to as u64 - 5));
    serde_json::from_str(&list).unwrap()
}

pub struct Expected<'a> {
    pub service: &'a str,
    pub reason: &'a str,
    pub function: &'a str,
    /// A part of its sentence.
    pub words: &'a str,
    pub average: Option<f64>,
}

impl Expected<'_> {
    /// What is wrong with the service's first finding. It is printed either way.
    pub fn mismatch(&self, findings: &[Value], tolerance: f64) -> Option<String> {
        let Self { service, reason, function, words, average } = *self;
        let Some(first) = findings.iter().find(|finding| finding["service"] == service) else {
            return Some(format!("{service} has no finding"));
        };
        let (text, found) = (first["text"].as_str().unwrap(), first["average"].as_f64().unwrap());
        println!("{service}: {text} [{found:.2} for {:.2}]", average.unwrap_or(f64::NAN));
        let is_near = average.is_none_or(|truth| (found - truth).abs() <= tolerance * truth);
        let is_right = first["reason"] == reason && first["function"] == function && text.contains(words) && is_near;
        (!is_right)
            .then(|| format!("{service} should have {average:?} for {reason} in {function}, with {words:?}: {text}"))
    }
}

/// The findings of services that should have none.
pub fn false_alarms(findings: &[Value], is_healthy: impl Fn(&str) -> bool) -> Vec<String> {
    let of_healthy = findings.iter().filter(|finding| is_healthy(finding["service"].as_str().unwrap()));
    of_healthy.map(|finding| format!("{} is healthy: {}", finding["service"], finding["text"])).collect()
}
