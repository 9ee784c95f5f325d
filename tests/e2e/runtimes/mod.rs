//! Programs in each runtime's language with known answers, on each release that is installed.

mod cpython;
mod dotnet;
mod forks;
mod hotspot;
mod jit;
mod linking;
mod php;
mod ruby;
mod v8;

use crate::support::*;
use std::path::PathBuf;

/// One release of a runtime.
#[derive(Debug)]
struct Release {
    /// Such as `python-3.12` or `python-debian`.
    name: String,
    /// The folder above its `bin`.
    prefix: PathBuf,
}

/// The oldest, the newest and Debian's, or all that `TEST_RELEASE` picks.
fn releases(family: &str) -> Vec<Release> {
    let mut found = installed(family);
    let version =
        |it: &Release| it.name.rsplit('-').next()?.split('.').map(|it| it.parse().ok()).collect::<Option<Vec<u32>>>();
    let ends = [found.iter().filter_map(version).min(), found.iter().filter_map(version).max(), None];
    found.retain(|release| std::env::var_os("TEST_RELEASE").is_some() || ends.contains(&version(release)));
    found
}

/// Those of a family, such as `python` or `openjdk`, that `make test` has installed. `TEST_RELEASE` keeps those whose name has it.
fn installed(family: &str) -> Vec<Release> {
    let wanted = std::env::var("TEST_RELEASE").unwrap_or_default();
    let entries = std::fs::read_dir(prepared("runtimes")).into_iter().flatten().map(Result::unwrap);
    let mut found: Vec<_> = entries
        .map(|entry| Release { name: entry.file_name().into_string().unwrap(), prefix: entry.path() })
        .filter(|release| release.name.starts_with(family) && release.name.contains(&wanted))
        .collect();
    found.sort_by(|a, b| a.name.cmp(&b.name));
    if found.is_empty() {
        skip(&format!("it needs a release of {family}"));
    }
    found
}

impl Release {
    fn program(&self, name: &str) -> String {
        self.prefix.join("bin").join(name).display().to_string()
    }

    /// A shell line that runs `command` in a container, as its pid 1. There the scene is `/app`, and the release lies
    /// at `/runtime`, which the host lacks, and is first on the path.
    fn contained(&self, command: &str) -> String {
        format!("'{}' '{}' {command}", in_checkout("tests/container").display(), self.prefix.display())
    }
}

impl Scene {
    fn copy_in(&self, workloads: &[&str]) {
        workloads.iter().for_each(|name| drop(self.run(&format!("cp -r '{}' .", workload(name).display())).ok()));
    }
}

/// At least 95% of the samples must show one of two chains, at 70% and 30% of those within 3 points.
#[track_caller]
pub fn assert_split(busy: &Stacks, heavy: &str, light: &str) {
    busy.assert_share(heavy, 0.67..=0.73);
    busy.assert_share(light, 0.27..=0.33);
    let shown = (busy.under(heavy) + busy.under(light)) / busy.total();
    assert!(shown >= 0.95, "the two chains have only {shown}");
}

/// Profiles a program that makes new functions without end, for half an hour. Gives the stacks of the last seconds.
fn assert_memory_levels_off(scene: &Scene, release: &Release, program: &Background) -> Stacks {
    let agent = Agent::start(scene, &format!("-F 999 --signals cpu --interval 2s -p {}", program.pid()));
    let in_a_second = |_| {
        std::thread::sleep(std::time::Duration::from_secs(1));
        agent.process.anonymous_kib()
    };
    // Each minute's least, as naming a window takes some for a moment.
    let kibibytes = [(); 30].map(|()| (0..60).map(in_a_second).min().unwrap());
    println!("{}: {kibibytes:?} KiB", release.name);
    let (before, last) = kibibytes.split_at(20);
    assert!(*last.iter().max().unwrap() < before.iter().max().unwrap() + 2048);
    agent.history("type=cpu&from=-10s")
}

/// Checks that each function's hottest line is the one of `source` that ends in a comment `in NAME`.
fn assert_lines(scene: &Scene, source: &str, functions: &[(&str, &str)]) {
    let top = scene.run("go tool pprof -top -cum -lines -symbolize=none sojourn.data/cpu.pb.gz").ok().stdout;
    for (function, mark) in functions {
        let is_marked = |line: &str| ["#", "//"].iter().any(|sign| line.ends_with(&format!("{sign} in {mark}")));
        let line = 1 + scene.read(source).lines().position(is_marked).unwrap();
        let first = top.lines().find(|row| row.contains(&format!(" {function} "))).unwrap();
        assert!(first.ends_with(&format!("{source}:{line}")), "{function} is at line {line}\n{top}");
    }
}

/// For a program whose functions `made_NUMBER` have odd numbers just if they run under `odd`. Checks every name, and
/// gives how many stacks have one.
fn count_made(stacks: &Stacks) -> usize {
    let check = |stack: &str| {
        let lower = stack.to_lowercase();
        let numbers: Vec<u32> = lower.split("made_").skip(1).map(|rest| rest[..7].parse().unwrap()).collect();
        let remainder = u32::from(stack.contains(";odd;") || stack.contains("#odd;"));
        assert!(numbers.iter().all(|it| *it == numbers[0] && it % 2 == remainder), "{stack}");
        !numbers.is_empty()
    };
    stacks.0.iter().filter(|(stack, _)| check(stack)).count()
}

/// The last recording's line for a family of runtimes.
fn status_of(scene: &Scene, family: &str) -> String {
    let features = scene.manifest()["features"].as_array().unwrap().clone();
    let line = features.iter().find(|status| status["name"] == family);
    line.and_then(|status| status["reason"].as_str()).unwrap_or_default().into()
}
