//! Who is profiled, and who is left out. In each test a bystander spins too.

use crate::support::*;
use std::collections::BTreeSet;

fn scene_with_bystander() -> (Scene, Background) {
    let scene = Scene::with(&["shapes"]);
    scene.build("cc", "split.c", "bystander", "");
    let bystander = scene.shell("nice bystander 6000").start();
    (scene, bystander)
}

fn commands(stacks: &Stacks) -> BTreeSet<&str> {
    stacks.0.iter().map(|(stack, _)| stack.split(';').next().unwrap()).collect()
}

#[track_caller]
fn assert_only_target(scene: &Scene, outcome: &Outcome) {
    outcome.assert_sampled(scene.cpu().under("shapes;*;plain;spin"), 0.15);
    assert!(!commands(&scene.cpu()).contains("bystander") && !scene.metrics().0.contains("bystander"));
}

#[test]
fn a_process_comes_with_its_present_and_future_descendants() {
    needs!("root");
    for user in users() {
        let (scene, _bystander) = scene_with_bystander();
        scene.run("mkfifo -m 666 gate").ok();
        let line = "exec 3<>gate; (echo waiting; read -r <&3; exec shapes plain); shapes thread; true";
        let mut target = scene.shell(&format!("{user} bash -c '{line}'")).start();
        target.await_words("waiting");
        let recorder = scene.start_capturing(&format!("{user} sojourn record -F 499 -p {}", target.pid()));
        scene.open_gate();
        let outcome = target.wait().ok();
        recorder.wait().ok();
        assert_only_target(&scene, &outcome);
    }
}

#[test]
fn a_thread_comes_without_its_siblings() {
    needs!("root");
    let scene = Scene::with(&["sleeper"]);
    let target = scene.shell("sleeper 100000").start();
    let find = || scene.run(&format!("grep -l napper /proc/{}/task/*/comm | cut -d/ -f5", target.pid())).stdout;
    await_that("the thread runs", || !find().is_empty());
    scene.run(&format!("sojourn record -d 300ms -t {}", find())).ok();
    assert_eq!(commands(&scene.off_cpu("")), BTreeSet::from(["napper"]));
    scene.run(&format!("sojourn record -p {}", find())).fails(1, &format!("is a thread of process {}", target.pid()));
}

#[test]
fn a_cgroup_of_any_hierarchy_comes_with_all_that_enter_it_or_those_below() {
    needs!("root");
    let cgroups = Cgroups::new();
    let (scene, _bystander) = scene_with_bystander();
    // One of each sort that this host has: v2, a v1 controller, and a v1 hierarchy with only a name.
    let is_sort = |folder: &&std::path::PathBuf| {
        folder.join("cgroup.type").exists() || folder.iter().any(|part| part == "memory" || part == "systemd")
    };
    for folder in cgroups.0.iter().filter(is_sort) {
        let target = scene.start_behind_gate("shapes plain; true");
        let recorder = scene.start_recording(&format!("-F 499 --cgroup {}", folder.display()));
        Cgroups::enter_one(&folder.join("a/b"), &target.pid());
        scene.open_gate();
        let outcome = target.wait().ok();
        recorder.terminate().ok();
        assert_only_target(&scene, &outcome);
    }
}

#[test]
fn a_process_that_leaves_the_cgroup_is_no_longer_profiled() {
    needs!("root");
    let (cgroups, scene) = (Cgroups::new(), Scene::with(&["shapes", "split"]));
    let mut target = scene.start_behind_gate("shapes plain; read -r <&3; split 3; true");
    let (inside, outside) = (cgroups.0[0].join("inside"), cgroups.0[0].join("outside"));
    Cgroups::enter_one(&inside, &target.pid());
    let recorder = scene.start_recording(&format!("-F 499 --cgroup {}", inside.display()));
    scene.open_gate();
    target.await_words("cpu_ns");
    Cgroups::enter_one(&outside, &target.pid());
    scene.open_gate();
    target.wait().ok();
    recorder.terminate().ok();
    scene.cpu().assert_share("shapes", 0.95..);
}

#[test]
fn in_a_pid_namespace_pids_are_translated_and_outsiders_left_out() {
    needs!("root", "unshare");
    for user_memory in ["auto", "never"] {
        let (scene, _bystander) = scene_with_bystander();
        // The workload lies one namespace deeper still, as a pod does under kind.
        scene.write(
            "inside.sh",
            "unshare --pid --fork shapes plain 1000 & sleep 0.3; echo pid $(pgrep -x shapes); wait",
        );
        let line = format!(
            "SOJOURN_CAPTURE_USER_MEMORY={user_memory} unshare --pid --fork --mount-proc sojourn record -F 499 -a -- sh inside.sh"
        );
        let outcome = scene.run(&line).ok();
        assert_only_target(&scene, &outcome);
        let by_pid = scene.report(&format!("--selector '{{process_pid=\"{}\"}}'", outcome.figure("pid")));
        outcome.assert_sampled(by_pid.under("shapes;*;plain;spin"), 0.15);
        assert!(!scene.metrics().0.contains(r#"service_name="kernel""#));
    }
}

#[test]
fn a_cpu_list_samples_only_those_cpus() {
    needs!("root", "unshare", "taskset");
    let Some([chosen, other]) = two_cpus() else { return };
    let scene = Scene::with(&["shapes", "split"]);
    let command = format!("sh -c 'taskset -c {chosen} shapes plain; taskset -c {other} split 3'");
    scene.run(&format!("unshare --pid --fork --mount-proc sojourn record -F 499 -C {chosen} -- {command}")).ok();
    assert!(scene.cpu().under("plain;spin") > 0.2 * SECOND && scene.cpu().under("heavy") == 0.0);
    assert_eq!(scene.metrics().sum_or_zero("sojourn_cpu_seconds_total", r#"service_name="split""#), 0.0);
}

#[test]
fn a_proc_of_another_namespace_is_refused_rather_than_misread() {
    needs!("root", "unshare");
    Scene::new().run("unshare --pid --fork sojourn record -a -- true").fails(1, "belongs to another PID namespace");
}
