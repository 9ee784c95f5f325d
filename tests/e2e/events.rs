//! Counters for each workload, and profiles of other events than the clock.

use crate::stat::{WATCHED, has_pmu, on_hybrid_cpu};
use crate::support::*;

const EVENTS: &str = "sojourn_perf_events_total";

#[test]
fn page_faults_show_who_grows_the_memory_with_or_without_bpf() {
    needs!("root");
    let scene = Scene::with(&["faults"]);
    for (setting, rate, tolerance) in [("auto", "-c 97", 0.01), ("never", "-c 97", 0.01), ("auto", "-F 2000", 0.1)] {
        let line = format!("SOJOURN_CAPTURE_USER_MEMORY={setting} sojourn record -e page-faults {rate} -- faults");
        let faults = scene.run(&line).ok().figure("faults");
        let profile = scene.report("--type page-faults");
        assert_near(&line, profile.total(), faults, tolerance);
        profile.assert_share("main;grow_cache;touch", 0.74 - tolerance..0.75 + tolerance);
        assert_near("the counter", scene.metrics().sum(EVENTS, r#"event="page-faults""#), faults, 0.01);
    }
    assert!(scene.table("--type page-faults").contains("# page-faults: "));
    scene.run("sojourn report --type cycles").fails(
        1,
        "its types are cpu, offcpu, wall, wakeups, tail, tasks, heap, alloc, growth, resident, oom, leaks, page-faults",
    );
}

#[test]
fn rare_bursts_of_an_event_have_their_true_total_at_any_rate() {
    needs!("root");
    let scene = Scene::with(&["leak"]);
    for (setting, rate) in [("auto", 19), ("auto", 99), ("auto", 999), ("never", 99)] {
        let target = scene.start_behind_gate("exec leak");
        let record = format!("SOJOURN_CAPTURE_USER_MEMORY={setting} sojourn record -e page-faults -F {rate}");
        let recorder = scene.start_capturing(&format!("{record} -p {}", target.pid()));
        let before = procfs::process::Process::new(target.pid().parse().unwrap()).unwrap().stat().unwrap().minflt;
        scene.open_gate();
        let faults = target.wait().ok().figure("faults") - before as f64;
        recorder.wait().ok();
        let profile = scene.report("--type page-faults");
        assert_near(&record, profile.total(), faults, 0.03);
        if setting == "auto" {
            profile.assert_share("main;leak", 0.5..);
        }
    }
}

#[test]
fn a_tracepoint_drives_a_profile_of_the_target_alone() {
    needs!("root");
    let scene = Scene::with(&["sleeper"]);
    let _bystander = scene.shell("exec -a other sleeper 100000 1000").start();
    scene.run("sojourn record -e syscalls:sys_enter_clock_nanosleep -c 1 -- sleeper 40 2000").ok();
    assert_eq!(scene.report("--type syscalls:sys_enter_clock_nanosleep").under("napper;nap"), 40.0);
}

#[test]
fn an_events_last_samples_are_counted_if_they_find_the_ring_full() {
    needs!("root");
    let (scene, event) = (Scene::with(&["sleeper"]), "syscalls:sys_enter_clock_nanosleep");
    let target = scene.start_behind_gate("exec sleeper 2000 100");
    let recorder = scene.start_recording(&format!("-e {event} -c 1 -p {}", target.pid()));
    scene.run_past_stalled(recorder, target);

    let kept = scene.report(&format!("--type {event}")).total();
    let lost = scene.manifest()["lost"]["event_sample"].as_f64().unwrap_or_default();
    // Other processes' samples may be among the lost.
    assert!(kept < 1000.0 && (2000.0..3000.0).contains(&(kept + lost)), "{kept} kept, and {lost} lost");
}

#[test]
fn an_event_that_cannot_be_sampled_is_refused_with_the_cause_before_the_command_runs() {
    needs!("root");
    let scene = Scene::new();
    for (event, code, cause) in [
        ("page-fault", 2, "write a name such as"),
        ("sched:nothing", 1, "no such tracepoint"),
        ("nothing/event=1/", 1, "no PMU named"),
        ("cs:pppp", 2, "at most three"),
        ("'sched:*'", 2, "at most 4"),
    ] {
        scene.run(&format!("sojourn record -e {event} -- touch ran")).fails(code, cause);
    }
    assert!(!scene.path("ran").exists());
}

#[test]
fn cycles_are_sampled_or_fall_back_to_the_clock_with_a_warning() {
    needs!("root");
    let scene = Scene::with(&["split"]);
    let outcome = scene.run("sojourn record --signals cpu -e cycles -c 3000000 -- split 6").ok();
    let fell_back = outcome.stderr.contains("falling back to cpu-clock");
    assert!(fell_back || has_pmu(&scene), "{}", outcome.stderr);
    assert_eq!(scene.path("sojourn.data/cycles.pb.gz").exists(), !fell_back);
    let profile = if fell_back { scene.cpu() } else { scene.report("--type cycles") };
    profile.assert_share("main;heavy;spin", 0.45..0.9);

    // Precision is either given or refused, never dropped.
    let precise = scene.run("sojourn record --signals cpu -e cycles:pp -- split 3");
    if precise.code == Some(0) {
        assert!(!fell_back, "{}", precise.stderr);
        scene.report("--type cycles:pp").assert_share("spin", 0.5..);
    } else {
        precise.fails(1, "cannot sample cycles:pp: ");
        say_untested("precise samples of the hardware");
    }
}

#[test]
fn a_precise_event_and_a_breakpoint_in_a_group_land_on_their_functions() {
    needs!("root");
    let scene = Scene::with(&["tally"]);
    // Without BPF's copies, a precise event takes the way that the hardware's would.
    let events = format!("'{{page-faults:ppp,{WATCHED}}}:u'");
    scene.run(&format!("SOJOURN_CAPTURE_USER_MEMORY=never sojourn record -e {events} -c 100 -- tally 3000")).ok();
    assert_near("faults", scene.report("--type page-faults:pppu").under("main;touch_pages"), 3000.0, 0.1);
    assert_near("writes", scene.report(&format!("--type {WATCHED}:u")).under("main;write_word"), 3000.0, 0.1);
}

#[test]
fn a_models_name_is_sampled_on_each_kind_of_core() {
    needs!("root");
    let scene = Scene::with(&["tally"]);
    let record = "sojourn record --signals cpu --event-table table.json -e pages.touched -c 100 -- tally 3000";
    if let Some(line) = on_hybrid_cpu(&scene, record) {
        scene.run(&line).ok();
        assert_near("faults", scene.report("--type pages.touched").under("main;touch_pages"), 3000.0, 0.1);
    }
}

#[test]
fn each_container_gets_its_own_counts_and_what_the_machine_lacks_is_absent() {
    needs!("root", "curl");
    let (scene, cgroups) = (Scene::with(&["faults", "split", "sleeper"]), Cgroups::new());
    // A software group takes the same way as the hardware's would.
    scene.write("settings", "counters: ['{cpu-clock,minor-faults}', '{cycles,instructions}']\n");
    let targets = ["exec faults", "exec split 10", "exec sleeper 200 1000"].map(|line| scene.start_behind_gate(line));
    let ids = ["a", "b", "c"].map(|digit| digit.repeat(64));
    ids.iter().zip(&targets).for_each(|(id, target)| cgroups.enter(&format!("docker-{id}.scope"), &target.pid()));
    let pids = targets.each_ref().map(Background::pid).join(",");
    let agent = Agent::start(&scene, &format!("--config settings --interval 1s -p {pids}"));
    (0..3).for_each(|_| scene.open_gate());
    let [faults, split, _] = targets.map(|target| target.wait().ok());
    agent.await_window();

    let metrics = agent.metrics();
    let count = |nth: usize, event: &str| {
        metrics.sum_or_zero(EVENTS, &format!(r#"container_id="{}",event="{event}""#, ids[nth]))
    };
    assert_near("the kernel's count", count(0, "page-faults"), faults.figure("faults"), 0.02);
    // A turn on a CPU is left out if the kernel ran no program at its start, and this process has few turns.
    assert_near("the event's", count(0, "minor-faults"), faults.figure("faults"), 0.15);
    assert!(count(1, "minor-faults") < 1000.0 && (200.0..260.0).contains(&count(2, "context-switches")));
    // Such a turn is counted, and is left out only up to the next sample: a nineteenth of this program's second.
    let missed = metrics.sum("sojourn_agent_lost_total", r#"cause="missed_event""#);
    let counted = count(1, "cpu-clock");
    let excused = (split.figure("cpu_ns") - counted).clamp(0.0, missed.min(3.0) * SECOND / 19.0);
    split.assert_sampled(counted + excused, 0.03);

    let status = agent.status();
    let counters = status["features"].as_array().unwrap().iter().find(|feature| feature["name"] == "counters").unwrap();
    match counters["state"].as_str().unwrap() {
        "ok" => assert!(count(1, "instructions") > 1e8 && count(1, "cycles") > 1e8),
        _ => {
            assert!(
                counters["reason"].as_str().unwrap().contains("but not cycles, instructions: this machine"),
                "{counters}"
            );
            assert_eq!(metrics.series(EVENTS, r#"event="cycles""#).count(), 0);
        }
    }
}
