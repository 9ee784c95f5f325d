//! What the agent does when seeing everything would cost too much.

use crate::support::*;
use std::{thread::sleep, time::Duration};

const OBSERVED: &str = "sojourn_agent_observed_ratio";

#[test]
fn under_a_storm_of_calls_the_budget_holds_and_afterwards_all_is_exact_again() {
    needs!("root", "curl", "taskset");
    let scene = Scene::with(&["storm"]);
    // The budget is each CPU's, and the metric is their sum.
    let storm = format!("{} storm lines 30", on_one_cpu());
    let mut target = scene.start_behind_gate(&format!("{storm}; echo done; read -r <&3"));
    let agent = Agent::start(&scene, &format!("--budget 1% --interval 2s -p {}", target.pid()));
    scene.open_gate();
    sleep(Duration::from_secs(20));
    let during = agent.metrics();
    assert!((0.001..0.2).contains(&during.sum(OBSERVED, r#"signal="syscalls""#)));
    assert!(agent.status()["overhead"]["observed"]["syscalls"].as_f64().is_some_and(|share| share < 0.2));
    target.await_words("done");
    let kernel_seconds = agent.metrics().sum("sojourn_agent_kernel_cpu_seconds_total", "");
    await_that("it is exact again", || {
        // Asking all the time would be a storm of its own.
        sleep(Duration::from_secs(2));
        agent.metrics().sum(OBSERVED, r#"signal="syscalls""#) == 1.0
    });

    let (metrics, outcome) = (agent.metrics(), Outcome::printed(target.stdout()));
    for call in ["write", "getpgid"] {
        assert_near(call, metrics.calls(&format!(r#"syscall="{call}""#)), outcome.figure("count"), 0.05);
    }
    let spent = kernel_seconds * SECOND / outcome.figure("wall_ns");
    println!("the programs took {spent} of the storm's CPU");
    assert!((0.002..=0.01).contains(&spent));
    assert!(scene.table("data --type syscalls").contains("overhead budget, faster ones were traced for"));
}

#[test]
fn under_a_storm_of_switches_the_ledger_still_adds_up() {
    needs!("root");
    let scene = Scene::with(&["storm", "sleeper"]);
    let outcome = scene
        .run("sojourn record --signals cpu,offcpu --budget 0.5% -- sh -c 'sleeper 1 7000000 & storm switches 8'")
        .ok();
    assert!(scene.manifest()["observed"]["offcpu"].as_f64().unwrap() < 0.6, "{}", outcome.stderr);
    let wall = scene.wall("");
    for (thread, reason, not) in [("storm", "[network]", "[pipe]"), ("echo", "[pipe]", "[network]")] {
        let its = wall.of(thread);
        assert_near(thread, its.total(), outcome.figure("wall_ns"), 0.01);
        assert!(
            its.under(reason) > 0.0 && its.under(not) + its.under("[other]") + its.under("[lost]") < 0.01 * its.total()
        );
    }
    assert_near("a sleep through it all", wall.under("napper;*;[sleep]"), 7.0 * SECOND, 0.01);
    let storms = |kind| scene.report(&format!(r#"--type {kind} --selector 'service_name="storm",reason!=""'"#)).total();
    assert_near("the scaled stacks", storms("offcpu"), storms("wall"), 0.05);
    assert!(scene.table("--type offcpu").contains("waits were traced only part of the time"));
}

#[test]
fn costly_samples_are_thinned_and_keep_their_total() {
    needs!("root");
    let scene = Scene::with(&["split"]);
    let outcome = scene.run("sojourn record --signals cpu -F 5000 --budget 0.7% -- split 60").ok();
    assert!(scene.manifest()["observed"]["cpu"].as_f64().unwrap() < 0.7, "{}", outcome.stderr);
    outcome.assert_sampled(scene.cpu().total(), 0.2);
}

#[test]
fn a_recording_stays_exact_under_a_storm_and_says_what_that_cost() {
    needs!("root");
    let scene = Scene::with(&["storm"]);
    let outcome = scene.run("sojourn record -- storm calls 2").ok();
    let metrics = scene.metrics();
    assert_eq!(metrics.calls(r#"syscall="getpgid""#), outcome.figure("count"));
    assert_eq!(metrics.sum(OBSERVED, ""), 5.0);
    assert!(metrics.sum("sojourn_agent_kernel_cpu_seconds_total", r#"signal="syscalls""#) > 0.1);
}

#[test]
fn a_signal_that_is_off_attaches_nothing() {
    needs!("root");
    let scene = Scene::new();
    let idle = scene.start_behind_gate("true");
    // Four follow threads for any signal, and the scheduler's time slow calls too. On an older kernel, one of the scheduler's is a kprobe.
    for (signals, expected) in [("cpu", 4..=4), ("syscalls", 8..=12), ("offcpu", 7..=9)] {
        let agent = Agent::start(&scene, &format!("--budget 1% --signals {signals} -p {}", idle.pid()));
        let links = scene.run(&format!("cat /proc/{}/fdinfo/*", agent.process.pid())).stdout;
        let tracepoints =
            links.lines().filter(|line| *line == "link_type:\ttracing" || *line == "link_type:\traw_tracepoint");
        assert!(expected.contains(&tracepoints.count()), "{signals}: {links}");
    }
}
