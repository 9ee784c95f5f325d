//! Running, queued and blocked add up to wall time.

use crate::support::*;

const OFF_CPU: &str = "sojourn_offcpu_seconds_total";

#[test]
fn sixteen_threads_of_mixed_work_add_up_to_what_they_timed_themselves() {
    needs!("root");
    let scene = Scene::on_disk();
    scene.build("cc", "ledger.c", "ledger", "");
    let outcome = scene.record("", "ledger 4");
    let of = |labels: &str| scene.wall(&format!(r#"thread_name="worker",{labels}"#));
    let (all, on_cpu) = (of(""), of(r#"reason="""#));
    assert_near("the ledger", all.total(), outcome.figure("wall_ns"), 0.01);
    assert_near("on a CPU", on_cpu.total() - on_cpu.under("[steal]"), outcome.figure("cpu_ns"), 0.03);
    assert_near("queued", of(r#"reason=~"runqueue|throttled""#).total(), outcome.figure("queued_ns"), 0.03);
    for reason in ["sleep", "lock", "pipe", "network", "disk"] {
        let (timed, labels) = (outcome.figure(&format!("{reason}_ns")), format!("reason=\"{reason}\""));
        // The program can't tell stolen time from blocked time.
        let tolerance = 0.05f64.max(on_cpu.under("[steal]") / timed);
        assert_near(reason, of(&labels).total(), timed, tolerance);
        assert_near("its stacks", scene.off_cpu(&labels).of("worker").under("work"), timed, tolerance);
        assert_near("its metric", scene.metrics().sum(OFF_CPU, &labels) * SECOND, timed, tolerance);
    }
    let unexplained = (all.under("[other]") + all.under("[idle: other]") + all.under("[lost]")) / all.total();
    println!("other and lost: {unexplained}");
    assert!(unexplained < 0.02);

    let graph = scene.table("--type wall --format svg");
    assert!(["<title>spin (", "<title>[lock] (", "<title>[disk] ("].iter().all(|part| graph.contains(part)));
    assert!(!scene.table("--type offcpu").contains("goroutine"), "a C program has no use for the note on tasks");
}

#[test]
fn each_window_adds_up_while_threads_migrate_and_others_slept_before_the_start() {
    needs!("root", "taskset");
    let scene = Scene::with(&["shapes", "sleeper"]);
    let targets = ["shapes plain 60000", "sleeper 100000 300", "sleep 600"].map(|line| scene.shell(line).start());
    let pids = targets.each_ref().map(Background::pid);
    let moves =
        format!("while :; do for cpu in 0 1; do taskset -apc $cpu {} >/dev/null; sleep 0.03; done; done", pids[0]);
    let _mover = scene.shell(&moves).start();
    let agent = Agent::start(&scene, &format!("--interval 2s -p {}", pids.join(",")));
    agent.await_window();
    let served = Stacks::parse(&agent.body("/debug/pprof/profile?type=wall&seconds=1&format=folded"));
    assert_near("the next second", served.total(), 4.0 * SECOND, 0.1);
    // A CPU's clocks stand still while the hypervisor has it, so that time can fall to the next window.
    let late = agent.process.terminate().ok().stolen.min(0.06 * SECOND);

    let windows = Vec::from_iter(scene.spans_in("data"));
    for &span in &windows[..2] {
        let [start, end] = span.map(|nanos| nanos as f64);
        for (pid, threads) in pids.iter().zip([1.0, 2.0, 1.0]) {
            let wall = scene.report_window(span, &format!("--type wall --selector 'process_pid=\"{pid}\"'"));
            assert_near(&wall.0[0].0[..5], wall.total(), threads * (end - start), 0.01 + late / wall.total());
        }
    }
}

#[test]
fn a_spinner_with_a_fifth_of_a_cpu_is_throttled_for_the_rest() {
    needs!("root");
    let (scene, cgroups) = (Scene::with(&["shapes"]), Cgroups::new());
    if !cgroups.limit_cpu(0.2) && skip("no CPU controller reaches our cgroup") {
        return;
    }
    let spinner = scene.shell("shapes plain 60000").start();
    cgroups.enter("below", &spinner.pid());
    scene.run(&format!("sojourn record -d 3s -p {}", spinner.pid())).ok();
    scene.wall("").assert_share("main;*;spin;*;[throttled]", 0.75..0.83);
    scene.wall("").assert_share("[runqueue]", ..0.04);
    assert_near("the metric", scene.metrics().sum(OFF_CPU, r#"reason="throttled""#), 2.4, 0.06);
}

#[test]
fn two_spinners_on_one_cpu_are_each_queued_for_half_of_the_time() {
    needs!("root", "taskset");
    let scene = Scene::with(&["shapes"]);
    let pinned = on_one_cpu();
    scene.run(&format!("sojourn record -- {pinned} sh -c 'shapes plain 1000 & shapes plain 1000; wait'")).ok();
    let spinners = scene.wall("").of("shapes");
    spinners.assert_share("main;*;spin;*;[runqueue]", 0.47..0.56);
    spinners.assert_share("[throttled]", ..=0.0);
}

#[test]
fn an_interrupts_time_is_apart_from_the_service_that_it_hit() {
    needs!("root");
    let scene = Scene::on_disk();
    scene.build("cc", "ledger.c", "ledger", "");
    scene.run("sojourn record -F 1999 -- ledger 2").ok();
    let interrupts = scene.report(r#"--selector 'service_name="[interrupt]",interrupted_service_name="ledger"'"#);
    assert!(interrupts.total() > 0.0 && interrupts.0.iter().all(|(stack, _)| stack.starts_with("[interrupt];asm_")));
    let own = scene.report(r#"--selector 'service_name="ledger"'"#);
    assert!(!own.0.iter().any(|(stack, _)| stack.contains("irq_exit_rcu")), "{own:#?}");
    assert!(scene.wall(r#"service_name="ledger""#).under("worker;[interrupt]") > 0.0);
}

#[test]
fn thousands_of_threads_that_end_together_keep_all_their_time_even_if_the_agent_gets_no_cpu() {
    needs!("root");
    let scene = Scene::with(&["together"]);
    for (ending, is_stalled) in [("return", false), ("exit", false), ("return", true)] {
        let target = scene.start_behind_gate(&format!("exec together 8000 2000 {ending}"));
        let recorder = scene.start_recording(&format!("-F 19 -p {}", target.pid()));
        let outcome = if is_stalled {
            scene.run_past_stalled(recorder, target)
        } else {
            scene.open_gate();
            (target.wait().ok(), recorder.wait().ok()).0
        };
        assert_eq!(scene.manifest()["lost"]["thread_totals"].as_u64().unwrap_or(0), 0);
        // Both leave out the ending itself.
        let (used, waited) = (outcome.figure("cpu_ns"), outcome.figure("waited_ns"));
        let counted = scene.metrics().sum("sojourn_cpu_seconds_total", "together") * SECOND;
        let services = scene.run("grep ^sojourn_cpu sojourn.data/metrics.prom").stdout;
        assert!((used * 0.99..used * 1.5).contains(&counted), "{ending} {is_stalled}: {counted} of {used}\n{services}");
        let wall = scene.wall(r#"service_name="together""#).total();
        assert!((waited..waited * 1.5).contains(&wall), "{wall} of {waited}");
    }
}
