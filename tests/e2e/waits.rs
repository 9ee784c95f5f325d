//! Off-CPU time: exact totals, their split, and the stacks that explain them.

use crate::support::*;

const OFF_CPU: &str = "sojourn_offcpu_seconds_total";

#[test]
fn a_hundred_sleeps_show_under_the_function_that_slept() {
    needs!("root");
    let scene = Scene::with(&["sleeper"]);
    let slept = scene.run("sojourn record -- sleeper 100 10000").ok().figure("off_cpu_ns");
    assert_near("the profile", scene.off_cpu("").under("napper;*;napper;nap"), slept, 0.03);
    let sleeps = scene.off_cpu(r#"reason="sleep""#);
    sleeps.assert_share("nap;*;do_nanosleep_[k]", 0.99..);
    assert!(sleeps.0.iter().all(|(stack, _)| stack.ends_with("schedule_[k]")), "our probe's frames show: {sleeps:#?}");
    assert_near("the metric", scene.metrics().sum(OFF_CPU, r#"reason="sleep""#) * SECOND, sleeps.total(), 0.001);
}

#[test]
fn the_agent_at_its_default_rates_shows_them_too() {
    needs!("root", "curl");
    let scene = Scene::with(&["sleeper"]);
    let target = scene.start_behind_gate("exec sleeper 100 10000");
    let agent = Agent::start(&scene, &format!("--interval 1s -p {}", target.pid()));
    scene.open_gate();
    let slept = target.wait().ok().figure("off_cpu_ns");
    agent.await_window();
    assert_near("the profile", agent.history("type=offcpu").under("napper;nap"), slept, 0.03);
}

#[test]
fn many_short_waits_and_one_long_one_each_get_their_share() {
    needs!("root");
    let scene = Scene::with(&["mixed_waits"]);
    let target = scene.start_behind_gate("exec mixed_waits");
    // One at a recording's rate of stacks, and one at the agent's.
    let recorder = scene.start_recording(&format!("-p {}", target.pid()));
    let agent = Agent::start(&scene, &format!("--interval 1s -p {}", target.pid()));
    scene.open_gate();
    let outcome = target.wait().ok();
    recorder.wait().ok();
    agent.process.terminate().ok();
    let share = outcome.figure("often_ns") / (outcome.figure("often_ns") + outcome.figure("once_ns"));
    for source in ["sojourn.data", "data"] {
        let waits = scene.report(&format!("{source} --type offcpu --selector 'service_name=\"mixed_waits\"'"));
        waits.assert_share("main;often", share - 0.03..share + 0.03);
        waits.assert_share("main;once", 0.97 - share..1.03 - share);
    }
    assert_near(
        "the profile against the exact total",
        scene.off_cpu("").total(),
        scene.metrics().sum(OFF_CPU, "") * SECOND,
        0.005,
    );
}

#[test]
fn time_in_the_run_queue_agrees_with_the_schedulers_own_count() {
    needs!("root", "taskset");
    let scene = Scene::new();
    scene.write(
        "spin.sh",
        "for ((i = 0; i < 300000; i++)); do :; done; read -r _ queued turns </proc/$$/schedstat; echo queued_ns $queued; echo turns $turns",
    );
    let pinned = on_one_cpu();
    let outcome = scene.run(&format!("sojourn record -- {pinned} sh -c 'bash spin.sh & bash spin.sh; wait'")).ok();
    let (metrics, queued) = (scene.metrics(), outcome.figure("queued_ns"));
    assert_near("the metric", metrics.sum(OFF_CPU, r#"reason="runqueue",service_name="bash""#) * SECOND, queued, 0.05);
    assert_near(
        "the histogram",
        metrics.sum("sojourn_runqueue_wait_seconds_sum", r#"service_name="bash""#) * SECOND,
        queued,
        0.05,
    );
    assert_near(
        "the profile",
        scene.off_cpu(r#"reason="runqueue",service_name="bash""#).under("_start;*;main"),
        queued,
        0.05,
    );
    let waits = metrics.sum("sojourn_runqueue_wait_seconds_count", r#"service_name="bash""#);
    assert_near("the number of waits", waits, outcome.figure("turns"), 0.1);
    // Each had the CPU for half of the time.
    assert!(queued > 0.8 * SECOND * metrics.sum("sojourn_cpu_seconds_total", r#"service_name="bash""#));
}

#[test]
fn each_wait_has_its_reason() {
    needs!("root");
    let scene = Scene::with(&["waits"]);
    scene.run("sojourn record -- waits").ok();
    for reason in ["lock", "pipe", "network", "poll", "sleep", "child"] {
        let waits = scene.off_cpu(&format!(r#"thread_name="{reason}",reason="{reason}",idle="false""#));
        assert_near(reason, waits.total(), 0.3 * SECOND, 0.2);
    }
    for (thread, labels) in [
        ("epoll", r#"reason="poll",idle="true""#),
        ("eventfd", r#"reason="poll",idle="true""#),
        ("condition", r#"reason="lock",idle="true""#),
        ("semaphore", r#"reason="lock",idle="true""#),
        ("rwlock", r#"reason="lock",idle="false""#),
        ("join", r#"reason="child",idle="false""#),
    ] {
        assert_near(thread, scene.off_cpu(labels).of(thread).total(), 0.3 * SECOND, 0.2);
    }
}

#[test]
fn a_page_that_must_be_read_is_a_fault() {
    needs!("root", "bindfs", "unshare", "nsenter", "/dev/fuse");
    let scene = Scene::with(&["faults"]);
    // A disk may answer so fast that the reader never sleeps. A filesystem in user space can't.
    let server = scene.shell("mkdir source mounted && exec unshare --mount bindfs -f source mounted").start();
    let inside = format!("nsenter --mount --target {} env -C $PWD/mounted", server.pid());
    await_that("it is mounted", || scene.run(&format!("{inside} mountpoint -q .")).code == Some(0));
    scene.run(&format!("sojourn record -- {inside} faults file")).ok();
    scene.off_cpu(r#"reason="fault""#).assert_share("main;read_mapped_file", 0.9..);
}

#[test]
fn the_users_rules_and_a_waits_age_make_it_idle() {
    needs!("root");
    let scene = Scene::with(&["waits", "sleeper"]);
    let rules =
        "SOJOURN_IDLE_FUNCTIONS=on_pipe SOJOURN_IDLE_NEVER_FUNCTIONS=on_condition,on_epoll SOJOURN_IDLE_AFTER=1s";
    scene.run(&format!("{rules} sojourn record -- sh -c 'waits; sleeper 1 1200000'")).ok();
    for (thread, idle, seconds) in
        [("pipe", true, 0.3), ("condition", false, 0.3), ("epoll", false, 0.3), ("napper", true, 1.2)]
    {
        assert_near(thread, scene.off_cpu(&format!("idle=\"{idle}\"")).of(thread).total(), seconds * SECOND, 0.2);
    }
    let in_metrics = |labels| scene.metrics().sum_or_zero(OFF_CPU, labels);
    assert_near("the metric", in_metrics(r#"reason="pipe",idle="true""#), 0.3, 0.2);
    assert!(in_metrics(r#"reason="pipe",idle="false""#) < 0.01);
}

#[test]
fn a_wait_that_began_before_the_agent_gives_each_window_its_part() {
    needs!("root");
    let scene = Scene::with(&["sleeper"]);
    let target = scene.shell("sleeper 1 600000000").start();
    let agent = Agent::start(&scene, &format!("--interval 1s -p {}", target.pid()));
    await_that("four windows are stored", || scene.stored_windows().len() >= 4);
    agent.process.terminate().ok();

    for span @ [start, end] in scene.spans_in("data") {
        let slept = scene.report_window(span, "--type offcpu").under("napper;*;napper;nap");
        assert!((slept - (end - start) as f64).abs() < 0.05 * SECOND, "{span:?} has {slept}");
    }
}
