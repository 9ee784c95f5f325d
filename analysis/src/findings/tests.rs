use super::*;
use crate::testing::profile;
use sojourn_model::{SyscallUsage, TimeRange};

fn texts(time: &[(&str, &str, f64)], wakeups: &[(&str, &str, f64)]) -> Vec<String> {
    let (time, wakeups) = (profile(ProfileKind::Wall, time), profile(ProfileKind::Wakeups, wakeups));
    Findings::new(&Evidence { time: Some(time), wakeups: Some(wakeups), ..Evidence::default() }).lines()
}

#[test]
fn a_lock_comes_with_what_its_holder_does_and_a_healthy_service_says_so() {
    let lock = "service_name=cache reason=lock holds_up=work";
    let time = [
        (lock, "work@cache.py:20 update_cache@/app/cache.py:12 [lock]", 3.0),
        ("service_name=cache reason=sleep holds_up=unknown", "work@cache.py:20 update_cache@/app/cache.py:13", 0.9),
        ("service_name=cache reason=lock idle=true", "await_job@cache.py:30", 50.0),
        ("service_name=web reason=child holds_up=unknown", "main@web.c:9 pthread_join", 1.0),
        ("service_name=web reason=network holds_up=work", "main@web.c:9 query@web.c:3 recv", 0.2),
    ];
    let woken = "work@cache.py:20 update_cache@/app/cache.py:12 [woken_by_cache] update_cache@/app/cache.py:13";
    assert_eq!(
        texts(&time, &[(&format!("{lock} waker_service_name=cache"), woken, 3.0)]),
        [
            "cache: 3.0 threads wait for a lock in `update_cache` (cache.py:12). The lock's holder sleeps in the \
             same function.",
            "No findings in web."
        ]
    );
}

#[test]
fn a_pools_holder_is_found_under_the_caller_of_the_function_that_gives_back() {
    let lock = "service_name=shop reason=lock holds_up=work";
    let time = [
        (lock, "worker order pool_get pthread_cond_wait", 4.0),
        ("service_name=shop reason=network holds_up=work", "worker order query recv", 2.0),
        ("service_name=shop reason=disk", "worker audit fsync", 3.0),
    ];
    let wakeups = [
        (
            &*format!("{lock} waker_service_name=shop"),
            "worker order pool_get [woken_by_shop] worker order pool_put",
            4.0,
        ),
        ("service_name=shop reason=network waker_service_name=db", "worker order query [woken_by_db] reply", 2.0),
    ];
    assert_eq!(
        texts(&time, &wakeups),
        [
            "shop: 4.0 threads wait for a lock in `pool_get`, which calls `pthread_cond_wait`. \
             The lock's holder waits for a network peer in `query`.",
            "shop: 3.0 threads wait for a disk in `audit`, which calls `fsync`.",
            "shop: 2.0 threads wait for a network peer in `query`, which calls `recv`. The service `db` ends the \
             wait, in `reply`.",
        ]
    );
}

#[test]
fn a_futex_without_a_stack_is_no_evidence_of_a_lock_but_a_disk_needs_none() {
    let time = [
        ("service_name=pool reason=lock", "[unsampled] [lock]", 0.9),
        ("service_name=store reason=disk", "[unsampled] [disk]", 0.9),
    ];
    assert_eq!(
        texts(&time, &[]),
        [
            "store: 0.90 threads wait for a disk at an unknown place, as their stacks are truncated or lost.",
            "No findings in pool."
        ]
    );
}

#[test]
fn work_that_is_spread_thin_is_found_in_its_caller() {
    let stacks = ["a", "b", "c", "d"].map(|name| format!("main serve {name}"));
    let mut time = Vec::from_iter(stacks.iter().map(|stack| ("service_name=shop", &**stack, 0.1)));
    time.push(("service_name=shop", "main serve hot", 0.5));
    assert_eq!(
        texts(&time, &[]),
        [
            "shop: 0.50 threads run in `hot`.",
            "shop: 0.40 threads run under `serve`, spread over the functions that it calls."
        ]
    );
}

#[test]
fn a_short_stop_of_everything_outranks_a_longer_wait_of_one_thread() {
    let time = [
        ("service_name=a reason=child holds_up=event_loop", "tick thumb", 0.15),
        ("service_name=a reason=network holds_up=work", "pool fetch", 0.4),
        ("service_name=b", "main price", 0.2),
        ("service_name=b reason=runqueue predecessor_service_name=hog", "main nap", 0.6),
        ("service_name=b reason=runqueue", "main nap", 0.2),
    ];
    assert_eq!(
        texts(&time, &[]),
        [
            "a: 0.15 threads block an event loop while they wait for a child process or a thread in `thumb`.",
            "a: 0.40 threads wait for a network peer in `fetch`.",
            "b: 0.80 threads wait for a CPU, mostly to run `price`. \
             The service `hog` had the CPU most of that time.",
            "b: 0.20 threads run in `price`.",
        ]
    );
}

#[test]
fn only_failures_that_no_healthy_program_has_are_a_burst() {
    let mut calls = Syscalls { span: TimeRange { start: 1, end: 10_000_000_001 }, ..Syscalls::default() };
    for (service, call, errno, count) in
        [("a", "connect", "ECONNREFUSED", 500), ("b", "read", "EAGAIN", 90_000), ("c", "openat", "ENOENT", 1500)]
    {
        let usage = SyscallUsage { errors: [(errno.into(), count)].into(), ..SyscallUsage::default() };
        calls.rows.insert((Labels::from_iter([(labels::SERVICE_NAME, service)]), call.into()), usage);
    }
    let tail =
        profile(ProfileKind::Tail, &[("service_name=a syscall=connect errno=ECONNREFUSED", "dial connect", 1e-6)]);
    let found = Findings::new(&Evidence { syscalls: Some(calls), tail: Some(tail), ..Evidence::default() });
    assert_eq!(found.findings.len(), 1);
    assert_eq!(found.findings[0].text, "`connect` fails with ECONNREFUSED 50 times a second in `dial`.");
    assert_eq!(found.healthy, ["b", "c"]);
}

#[test]
fn a_profile_without_a_length_has_no_findings_and_is_not_called_healthy() {
    let time = crate::folded::read(b"main;hot 9000000000").ok();
    let found = Findings::new(&Evidence { time, ..Evidence::default() });
    assert!(matches!(&found.lines()[..], [only] if only.starts_with("note: findings need a duration")));
}
