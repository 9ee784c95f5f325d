//! System calls: exact counts, errors and latency.

use crate::support::*;
use std::collections::BTreeMap;

const ERRORS: &str = "sojourn_syscall_errors_total";

#[test]
fn every_call_is_counted_as_strace_counts_it() {
    needs!("root", "strace");
    let scene = Scene::with(&["opens"]);
    // Cargo's library path would make the loader's own calls fail with ENOENT too.
    scene
        .run("unset LD_LIBRARY_PATH; strace -c -U name,calls,errors -o counts ./opens && sojourn record -- ./opens")
        .ok();
    assert_counts_as_strace(&scene.read("counts"), &scene.metrics());
}

/// Both are of a run of `opens`.
pub fn assert_counts_as_strace(counts: &str, metrics: &Metrics) {
    let mut theirs = BTreeMap::new();
    for line in counts.lines() {
        if let [name, calls, errors @ ..] = &line.split_whitespace().collect::<Vec<_>>()[..]
            && let (Ok(calls), false) = (calls.parse::<f64>(), *name == "total")
        {
            theirs.insert(name.to_string(), (calls, errors.first().map_or(0.0, |errors| errors.parse().unwrap())));
        }
    }
    let count = |name: &String| {
        let call = format!("syscall=\"{name}\"");
        (name.clone(), (metrics.calls_or_zero(&call), metrics.calls_or_zero(&format!("{call},result=\"error\""))))
    };
    println!("openat: {:?}", theirs["openat"]);
    assert_eq!(theirs.keys().map(count).collect::<BTreeMap<_, _>>(), theirs);
    assert_eq!(metrics.calls(""), theirs.values().map(|counts| counts.0).sum::<f64>());
    assert!(theirs["openat"].0 >= 1300.0);
    assert_eq!(metrics.sum(ERRORS, r#"syscall="openat",errno="ENOENT""#), 300.0);
    assert_eq!(metrics.sum(ERRORS, r#"syscall="openat""#), 300.0);
}

#[test]
fn counts_stay_exact_while_many_threads_call_and_windows_close() {
    needs!("root", "curl");
    let scene = Scene::with(&["opens"]);
    let target = scene.start_behind_gate("exec env -u LD_LIBRARY_PATH opens 8 300");
    let agent = Agent::start(&scene, &format!("--interval 1s -p {}", target.pid()));
    scene.open_gate();
    target.wait().ok();
    agent.await_window();
    assert_eq!(agent.metrics().sum(ERRORS, r#"service_name="opens",syscall="openat""#), 8.0 * 300.0 * 300.0);
}

#[test]
fn a_thousand_short_processes_lose_no_call() {
    needs!("root");
    let scene = Scene::new();
    scene.run("sojourn record -- bash -c 'for _ in {1..1500}; do /bin/mkdir /; done 2>/dev/null; true'").ok();
    assert_eq!(scene.metrics().sum(ERRORS, r#"service_name="mkdir",syscall="mkdir",errno="EEXIST""#), 1500.0);
    assert_eq!(scene.manifest()["lost"]["syscall"], 0);
}

#[test]
fn a_calls_latency_lands_in_its_bucket() {
    needs!("root");
    let scene = Scene::with(&["sleeper"]);
    let slept = scene.run("sojourn record -- sleeper 50 5000").ok().figure("off_cpu_ns");
    let (metrics, call) = (scene.metrics(), r#"syscall="clock_nanosleep""#);
    let up_to = |bound| metrics.sum("sojourn_syscall_duration_seconds_bucket", &format!("{call},le=\"{bound}\""));
    assert_eq!([up_to("0.0009765625"), up_to("0.25")], [0.0, 50.0]);
    assert_near("the sum", metrics.sum("sojourn_syscall_duration_seconds_sum", call) * SECOND, slept, 0.03);
}

#[test]
fn calls_of_another_abi_or_of_none_get_no_wrong_name() {
    needs!("root");
    let scene = Scene::with(&["odd_calls"]);
    if scene.run("odd_calls").code != Some(0) && skip("the kernel has no 32-bit system calls") {
        return;
    }
    scene.run("sojourn record -- odd_calls").ok();
    let metrics = scene.metrics();
    assert_eq!([metrics.calls(r#"syscall="compat_20""#), metrics.calls_or_zero(r#"syscall="writev""#)], [7.0, 0.0]);
    assert_eq!(metrics.sum(ERRORS, r#"syscall="syscall_999",errno="ENOSYS""#), 5.0);
}

#[test]
fn the_report_has_the_median_and_the_99th_percentile_within_a_tenth() {
    needs!("root", "curl");
    let scene = Scene::with(&["latencies", "opens"]);
    let target = scene.start_behind_gate("latencies; exec env -u LD_LIBRARY_PATH opens");
    let recorder = scene.start_recording(&format!("-p {}", target.pid()));
    let agent = Agent::start(&scene, &format!("--interval 1s -p {}", target.pid()));
    scene.open_gate();
    let outcome = target.wait().ok();
    recorder.wait().ok();
    agent.await_window();
    for source in ["sojourn.data", "data", &agent.url, "sojourn.data/syscalls.json.gz"] {
        let table = scene.table(&format!(r#"{source} --type syscalls --selector 'service_name=~"latencies|opens"'"#));
        let row = |start: [&str; 2]| {
            let mut rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
            rows.find(|row| row.starts_with(&start)).unwrap_or_else(|| panic!("{table}"))
        };
        let sleeps = row(["latencies", "clock_nanosleep"]);
        let nanos = |at: usize| sleeps[at].parse::<f64>().unwrap() * if sleeps[at + 1] == "ms" { 1e6 } else { 1e3 };
        assert_eq!(sleeps[2..4], ["1000", "0"]);
        assert_near("p50", nanos(6), outcome.figure("p50_ns"), 0.1);
        assert_near("p99", nanos(8), outcome.figure("p99_ns"), 0.1);
        assert!(sleeps[10].contains('█') && row(["opens", "openat"]).ends_with(&["ENOENT", "300"]), "{table}");
    }
}

#[test]
fn a_call_that_is_refused_restarted_or_never_returns_has_no_false_latency() {
    needs!("root");
    let scene = Scene::with(&["refuse"]);
    let refused = format!("refuse {} {} mkdir new", libc::SYS_mkdir, libc::EPERM);
    scene.write(
        "script",
        format!("{refused}; sleep 0.9 & sleep 0.3; kill -STOP $!; sleep 0.3; kill -CONT $!; wait -f $!"),
    );
    scene.run("sojourn record -- bash script").ok();
    let metrics = scene.metrics();
    assert_eq!(metrics.sum(ERRORS, r#"syscall="mkdir",errno="EPERM""#), 1.0);
    assert_eq!(metrics.sum("sojourn_syscall_untimed_total", ""), 1.0);
    assert_eq!(
        [metrics.calls_or_zero(r#"syscall="mkdir""#), metrics.calls_or_zero(r#"syscall="exit_group""#)],
        [0.0; 2]
    );
    // The time for which it was stopped is in neither of its two calls.
    let seconds = |labels| metrics.sum("sojourn_syscall_duration_seconds_sum", labels);
    assert_near("until the stop", seconds(r#"syscall="clock_nanosleep",result="error""#), 0.3, 0.15);
    assert_near("after it", seconds(r#"syscall="restart_syscall""#), 0.3, 0.15);
    assert_near("its sleep", scene.off_cpu(r#"reason="sleep""#).total(), 1.2 * SECOND, 0.1);
}
