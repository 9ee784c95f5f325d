//! What must hold beside any storm.

use super::host::Host;
use crate::support::*;

const SLOW: f64 = 0.05;
const FAST: f64 = 0.1;

/// `chain` is where the service timed its own waits.
#[track_caller]
fn assert_has_its_time(host: &Host, service: &str, chain: &str) {
    for kind in ["offcpu", "wall"] {
        let (stacks, what) = (host.stacks(&format!("{service} {kind}")), format!("{service}'s {kind} in {chain}"));
        let truth = host.truth(service, "wait_ns") / stacks.total();
        println!("{what}: {:.4} of the truth", stacks.under(chain) / stacks.total() / truth);
        stacks.assert_share(chain, truth * (1.0 - SLOW)..truth * (1.0 + SLOW));
    }
}

#[track_caller]
fn assert_timed(host: &Host, service: &str, call: &str) {
    let calls = host.calls(service, call);
    assert_near(&format!("{service}'s timed {call}"), calls.timed(), host.truth(service, "count"), SLOW);
    assert_near("their time", calls.nanos(), host.truth(service, "wait_ns"), SLOW);
}

pub fn every_slow_call_of_a_quiet_service_is_timed(host: &Host) {
    assert_timed(host, "replies", "readv");
}

pub fn an_unchanged_service_shows_no_change(host: &Host) {
    let total = &host.json("diff")["total"];
    let [before, after] = ["before", "after"].map(|side| total[side].as_f64().unwrap());
    assert_near("its time in calls for each request", after, before, SLOW);
}

pub fn a_waits_stack_and_its_waker_have_its_time(host: &Host) {
    assert_has_its_time(host, "replies", "fetch_reply");
    // No waker ends its time in the run queue.
    let blocked = host.truth("replies", "wait_ns") - host.stacks("replies wall").under("fetch_reply;*;[runqueue]");
    let woken = host.stacks("wakeups").under("fetch_reply;*;[woken by replies, thread quiet];*;send_reply");
    assert_near("its waker", woken, blocked, SLOW);
}

pub fn threads_that_wait_for_a_pool_are_counted_beside_parked_ones(host: &Host) {
    assert_has_its_time(host, "pool", "borrow_connection");
}

pub fn a_parked_thread_has_its_own_time(host: &Host) {
    assert_has_its_time(host, "parked", "await_work");
}

pub fn long_sleeps_and_the_short_calls_between_them_are_counted(host: &Host) {
    assert_timed(host, "threads", "clock_nanosleep");
    let (calls, truth) = (host.calls("threads", "getppid"), host.truth("threads", "count"));
    // Of a guest's small crowd, the slices see about ten.
    let tolerance = if host.is_emulated { calls.margin() } else { FAST };
    assert_near("the short calls", truth, calls.count(), tolerance);
}

pub fn brief_threads_that_only_sleep_are_asleep(host: &Host) {
    for service in ["brief", "python"].into_iter().filter(|service| host.has(service)) {
        let wall = host.stacks(&format!("{service} wall"));
        assert_near(service, wall.under("[sleep]") + wall.under("[idle: sleep]"), host.truth(service, "wait_ns"), SLOW);
    }
    assert_has_its_time(host, "brief", "nap");
}

pub fn a_crowd_of_processes_has_its_stacks(host: &Host) {
    assert_has_its_time(host, "processes", "nap");
    assert_timed(host, "processes", "clock_nanosleep");
}

pub fn the_storms_fast_calls_are_estimated_within_a_tenth(host: &Host) {
    let storms = [
        ("storm", "count", "storm", "getpgid"),
        ("redis", "total_reads_processed", "redis-server", "read"),
        ("redis", "total_writes_processed", "redis-server", "write"),
    ];
    for (part, figure, service, call) in storms.into_iter().filter(|storm| host.has(storm.0)) {
        let calls = host.calls(service, call);
        assert!(calls.sum("/estimate/calls") > 0.5 * calls.count(), "they weren't seen in slices: {calls:?}");
        let tolerance = match (host.is_emulated, service) {
            (false, "redis-server") => FAST,
            // What a tally adds to a call differs with the CPU, and that tenth comes on top of the noise.
            (false, _) => calls.margin().clamp(FAST, 0.15),
            // Attaching is slow there, so a minute has a dozen slices, and the emulator translates code anew for each.
            (true, _) => calls.margin().max(0.35),
        };
        assert_near(call, calls.count(), host.truth(part, figure), tolerance);
    }
}

pub fn one_slow_fsync_is_in_the_histogram_and_the_tail(host: &Host) {
    assert_timed(host, "fsync", "fsync");
    let tail = host.part("tail");
    let millis = tail.split_once(" ms  fsync()").and_then(|(before, _)| before.split(' ').next_back()?.parse().ok());
    assert_near(&tail, millis.unwrap_or(0.0) * 1e6, host.truth("fsync", "wait_ns"), SLOW);
    assert!(tail.contains("save_ledger"), "{tail}");
}

pub fn every_refused_connection_is_counted_once(host: &Host) {
    if host.part("log").contains(NO_FENTRY) {
        return say_untested("fentry");
    }
    let (calls, count) = (host.calls("refused", "connect"), host.truth("refused", "count"));
    assert_eq!([calls.timed(), calls.sum("/errors/ECONNREFUSED")], [count; 2]);
}

pub fn nothing_is_impossible(host: &Host) {
    // A program can't time its own start and end.
    const START_AND_END: f64 = 1.02;
    for service in ["replies", "pool", "parked", "threads", "processes", "brief"] {
        let [off_cpu, wall] = ["offcpu", "wall"].map(|kind| host.stacks(&format!("{service} {kind}")).total());
        let lives = host.truth(service, "lives_ns");
        assert!(off_cpu.max(wall) <= lives * START_AND_END, "{service} lived {lives} ns, not {off_cpu} or {wall}");
    }
    for (service, call) in [("replies", "readv"), ("threads", "clock_nanosleep"), ("fsync", "fsync")] {
        let highest = host.calls(service, call).buckets().map(|(nanos, _)| nanos).fold(0.0, f64::max);
        assert!(highest <= host.truth(service, "longest_ns") * 1.05, "a quantile of {service} is {highest} ns");
    }
}

pub fn all_outputs_tell_estimates_from_exact_figures(host: &Host) {
    let (status, metrics, table) = (host.json("status"), Metrics(host.part("metrics")), host.part("table"));
    println!("{status:#}");
    let said = |list: &str, name: &str| status[list].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap();
    let calls = said("signals", "syscalls")["reason"].to_string();
    assert!(calls.contains("1 ms or more are all counted") && calls.contains("faster ones are estimated"), "{calls}");
    let costs = metrics.series("sojourn_agent_overhead_ratio", "").map(|series| series.1);
    let (cost, budget) = (costs.fold(0.0, f64::max), said("features", "budget"));
    assert_eq!(budget["reason"].to_string().contains("over its budget"), cost > 0.01, "{budget} at {cost}");

    let estimated = |labels| metrics.sum_or_zero("sojourn_syscall_estimated_total", labels);
    assert!(
        estimated("") > 0.5 * metrics.calls("") && metrics.sum("sojourn_syscall_estimate_variance_total", "") > 0.0
    );
    let slow = r#"service_name="replies",syscall="readv""#;
    assert!(estimated(slow) == 0.0 && metrics.calls(&format!(r#"{slow},result="unknown""#)) > 0.0);

    let has_margin = |start: [&str; 2]| {
        table.lines().find(|line| line.split_whitespace().take(2).eq(start)).is_some_and(|line| line.contains('±'))
    };
    assert!(has_margin(["threads", "getppid"]) && !has_margin(["replies", "readv"]), "{table}");
}
