//! The users, CPUs and priority that a test can give its commands.

use super::skip;

pub const AS_NOBODY: &str = "setpriv --reuid=65534 --regid=65534 --clear-groups";

/// Whether this host refuses ordinary users even their own samples. The guest's test covers that case.
pub fn users_are_refused() -> bool {
    let level = std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap();
    level.trim() != "2" && skip("it needs kernel.perf_event_paranoid=2")
}

/// The prefixes for root and, where this host lets one sample, for an ordinary user.
pub fn users() -> impl Iterator<Item = &'static str> {
    ["", AS_NOBODY].into_iter().filter(|user| user.is_empty() || !users_are_refused())
}

/// A prefix that keeps a command on one CPU. Programs that take turns there suffer the same from a busy host.
pub fn on_one_cpu() -> String {
    format!("taskset -c {}", rustix::thread::sched_getcpu())
}

/// The first two that we may run on. Without them, it says that the test can't run.
pub fn two_cpus() -> Option<[usize; 2]> {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let cpus: Vec<_> = (0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).take(2).collect();
    if cpus.len() < 2 {
        skip("it needs two CPUs");
    }
    cpus.try_into().ok()
}
