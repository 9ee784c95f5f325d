//! Who ended a wait, and which waits are worth asking that of.

use crate::support::*;

#[test]
fn a_mutexs_holder_is_its_waker_and_the_lock_outranks_two_hundred_parked_workers() {
    needs!("root", "curl");
    let scene = Scene::with(&["pool"]);
    let target = scene.start_behind_gate("exec pool 3");
    let recorder = scene.start_recording(&format!("-p {}", target.pid()));
    let agent = Agent::start(&scene, &format!("--interval 1s -p {}", target.pid()));
    scene.open_gate();
    target.wait().ok();
    recorder.wait().ok();
    agent.await_window();

    for source in ["sojourn.data", &agent.url] {
        let report =
            |kind, labels| scene.report(&format!("{source} --type {kind} --selector 'service_name=\"pool\",{labels}'"));
        // The later waiters are woken by the one before them, which by then has held it.
        let wakeups = report("wakeups", r#"reason="lock",idle="false",waker_service_name="pool""#);
        wakeups.of("first").assert_share("look_up;*;[woken by pool];*;main;rebuild_table;*;try_to_wake_up_[k]", 0.9..);
        wakeups.of("later").assert_share("look_up;*;serve;look_up;*;try_to_wake_up_[k]", 0.9..);
        let pairs = scene.table(&format!("{source} --type wakeups"));
        assert!(pairs.contains("lock: pool in look_up < serve, woken by pool in rebuild_table < main"), "{pairs}");

        report("offcpu", "").assert_share("await_work", 0.95..);
        report("offcpu", r#"idle="false""#).assert_share("look_up", 0.5..);
        let table = scene.table(&format!("{source} --type offcpu --sort symbol"));
        let ours = ["look_up", "rebuild_table", "await_work"];
        assert_eq!(table.split_whitespace().find(|word| ours.contains(word)), Some("look_up"), "{table}");
        assert!(table.contains("of idle waits are left out"));
        assert!(scene.table(&format!("{source} --type offcpu --idle")).contains("await_work"));
    }
    let locked =
        |idle| scene.metrics().sum_or_zero("sojourn_offcpu_seconds_total", &format!(r#"reason="lock",idle="{idle}""#));
    assert_near("parked", locked(true), 200.0 * 3.0, 0.05);
    assert_near("contended", locked(false), 3.0 * 3.0 * 0.83, 0.15);
}

#[test]
fn rusts_condition_variable_is_idle_and_its_mutex_is_not() {
    needs!("root", "rustc");
    let scene = Scene::new();
    scene.build("rustc", "pool.rs", "pool", "");
    scene.run("sojourn record -- pool").ok();
    for (thread, idle) in [("parked", true), ("first", false)] {
        let labels = format!(r#"reason="lock",idle="{idle}""#);
        assert_near(thread, scene.off_cpu(&labels).of(thread).total(), 0.5 * SECOND, 0.1);
        assert_near("its metric", scene.metrics().sum("sojourn_offcpu_seconds_total", &labels), 0.5, 0.1);
    }
}

#[test]
fn a_pipes_slow_writer_a_timer_and_a_stranger_are_each_told_apart() {
    needs!("root");
    let scene = Scene::new();
    scene.run("mkfifo pipe").ok();
    let _stranger = scene.shell("exec 3>pipe; sleep 0.7; echo >&3").start();
    scene.run("sojourn record -- bash -c 'head -n 1 pipe; { sleep 0.5; /bin/echo late; } | cat'").ok();
    let woken_by = |waker: &str| scene.report(&format!("--type wakeups --selector 'waker_service_name=\"{waker}\"'"));
    assert_near(
        "the writer",
        woken_by("echo").of("cat").under("[woken by echo];*;try_to_wake_up_[k]"),
        0.5 * SECOND,
        0.1,
    );
    assert_near("the timer", woken_by("[interrupt]").under("do_nanosleep_[k];*;hrtimer_wakeup_[k]"), 0.5 * SECOND, 0.1);
    let strangers = woken_by("[not profiled]").of("head");
    assert_near("the stranger", strangers.total(), 0.7 * SECOND, 0.1);
    assert!(strangers.0.iter().all(|(stack, _)| stack.ends_with("[woken by not profiled]")));
}
