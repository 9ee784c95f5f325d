//! On-CPU profiles: shares and totals, with and without BPF.

use crate::support::*;

fn assert_true_split(scene: &Scene, recorder: &str) -> Outcome {
    let outcome = scene.run(&format!("{recorder} record -F 499 -- split 55")).ok();
    let profile = scene.cpu();
    let samples = profile.total() / scene.manifest()["period_nanos"].as_f64().unwrap();
    assert!(samples >= 2500.0, "only {samples} samples");
    profile.assert_share("split;_start;*;main;heavy;spin", 0.67..=0.73);
    profile.assert_share("split;_start;*;main;light;spin", 0.27..=0.33);
    outcome.assert_sampled(profile.total(), 0.05);
    let metric = scene.metrics().sum("sojourn_cpu_seconds_total", r#"service_name="split""#);
    match recorder {
        "sojourn" => assert_near("the metric", metric * SECOND, outcome.figure("cpu_ns"), 0.05),
        // Without BPF it comes from the samples.
        _ => outcome.assert_sampled(metric * SECOND, 0.05),
    }
    outcome
}

#[test]
fn a_program_without_frame_pointers_shows_its_true_split() {
    needs!("root");
    let scene = Scene::with(&["split"]);
    assert_true_split(&scene, "sojourn");
    assert_eq!(scene.manifest()["unwinding"], "unwind tables and machine code, on stacks copied in BPF");
}

#[test]
fn an_ordinary_user_gets_the_same_split_and_is_told_what_is_left_out() {
    needs!("root");
    if users_are_refused() {
        return;
    }
    // The default limit on locked memory, before kernel 5.16 and since.
    for limit in [64 << 10, 8 << 20] {
        let scene = Scene::with(&["split"]);
        let said =
            assert_true_split(&scene, &format!("prlimit --memlock={limit} --nofile=1024 {AS_NOBODY} sojourn")).stderr;
        for words in
            ["time in the kernel is left out", "cannot time waits", "cannot trace system calls", "lacks CAP_BPF"]
        {
            assert!(said.contains(words), "{said}");
        }
        assert!(scene.run("sojourn report").ok().stdout.contains("# note: time in the kernel is left out"));
        scene.run("sojourn report --type offcpu").fails(1, "no offcpu profile: cannot time waits");
    }
}

#[test]
fn where_bpf_must_not_read_user_memory_perf_gives_the_stacks() {
    needs!("root");
    let scene = Scene::with(&["shapes", "sleeper"]);
    let outcome =
        scene.run("SOJOURN_CAPTURE_USER_MEMORY=never sojourn record -F 499 -- sh -c 'shapes kernel; sleeper 30'").ok();
    assert!(outcome.stderr.contains("waits have kernel stacks only"), "{outcome:?}");
    scene.cpu().assert_share("shapes;_start;*;main;read_zeros;*;vfs_read_[k]", 0.9..);
    let waits = scene.off_cpu(r#"reason="sleep""#);
    waits.assert_share("napper;[truncated];*;do_nanosleep_[k]", 0.99..);
    waits.assert_share("nap", ..=0.0);
}

#[test]
fn samples_that_find_the_ring_full_are_counted_and_keep_their_time() {
    needs!("root");
    for user_memory in ["auto", "never"] {
        let scene = Scene::with(&["shapes"]);
        scene.write("settings", format!("capture: {{user_memory: {user_memory}}}"));
        let target = scene.start_behind_gate("exec shapes huge 1000");
        let recorder =
            scene.start_capturing(&format!("SOJOURN_CONFIG=settings sojourn record -F 499 -p {}", target.pid()));
        let outcome = scene.run_past_stalled(recorder, target);

        scene.cpu().assert_share("[lost]", 0.5..1.0);
        outcome.assert_sampled(scene.cpu().total(), 0.1);
        assert!(scene.manifest()["lost"]["cpu_sample"].as_u64() > Some(250));
    }
}
