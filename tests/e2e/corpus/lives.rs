//! Whatever happens to the process.

use super::*;
use rustix::process::Signal;

const FIRST: &str = "_start;*;main;in_first";

pub fn scene() -> Scene {
    let scene = Scene::with(&["lives"]);
    for name in ["first", "second"] {
        scene.build_named(name, "");
        scene.build("cc", "library.c", &format!("{name}.so"), &format!("-shared -fPIC -DNAME={name}"));
    }
    scene
}

/// Each of the two programs has its own chain, and never the other's.
fn assert_kept_apart(profile: &Stacks) {
    for name in ["first", "second"] {
        profile.of(name).assert_share(&format!("{name};_start;*;main;in_{name}"), NEARLY_ALL);
    }
}

#[test]
fn processes_that_live_20_ms_have_whole_stacks_and_names() {
    needs!("root");
    let scene = scene();
    // Each is a file of its own, so that none is open already.
    scene.run("for n in {1..60}; do install -D first $n/first; done").ok();
    let profile = scene.profile("bash -c 'for n in {1..60}; do $n/first 20; done'").of("first");
    profile.assert_share("[truncated]", ..0.01);
    // The rest of so short a life goes to starting and ending it.
    profile.assert_share(FIRST, 0.9..);
    assert_near("the chain", profile.under(&format!("first;{FIRST}")), profile.under("main"), 0.03);
}

#[test]
fn they_have_them_too_while_the_agent_waits_out_a_stream_of_threads() {
    needs!("root");
    let scene = scene();
    scene.run("for n in {1..15}; do install -D first $n/first; done").ok();
    let turns = "for n in {1..15}; do sleep 0.23; $n/first 20; rm $n/first; done";
    scene.profile(&format!("bash -c 'lives threads & {turns}; kill $!'")).of("first").assert_share(FIRST, 0.8..);
}

#[test]
fn threads_and_processes_may_fork_exec_and_end_in_any_order() {
    needs!("root", "unshare");
    let scene = scene();
    scene.assert_chain("lives thread-execs", &format!("first;{FIRST}"));
    scene.profile("lives parent-execs").of("lives").assert_share("lives;_start;*;main;orphan;spin", NEARLY_ALL);
    // Only a thread that still lives leads into the container.
    scene.run(&format!("install -D first.so image/first.so && {}", copy_libraries("./first.so", "image"))).ok();
    let command = scene.container("image", "lives", "leader-ends");
    scene.profile(&command).of("lives").assert_share("survivor;first;spin", NEARLY_ALL);
}

#[test]
fn a_pid_that_is_reused_has_each_programs_own_names() {
    needs!("root", "unshare");
    let scene = scene();
    scene.run("unshare --pid --fork --mount-proc sojourn record -F 999 -- lives reuse").ok();
    assert_kept_apart(&scene.report(r#"--selector 'process_pid="5000"'"#));
}

#[test]
fn libraries_that_take_turns_at_one_address_keep_their_own_names() {
    needs!("root");
    let profile = scene().profile("lives reload");
    let [first, second] =
        ["first", "second"].map(|name| profile.under(&format!("_start;*;main;in_{name};{name};spin")));
    assert!(NEARLY_ALL.contains(&((first + second) / profile.total())), "{profile:?}");
    assert_eq!(profile.under("in_first;second") + profile.under("in_second;first"), 0.0);
}

#[test]
fn a_file_that_is_deleted_replaced_or_was_never_on_a_disk_keeps_its_names() {
    needs!("root");
    let scene = scene();
    scene.assert_chain("lives memory", FIRST);
    for change in ["rm running", "mv second running"] {
        scene.run("cp first running").ok();
        let program = scene.shell("running 60000").start();
        let name = || std::fs::read_to_string(format!("/proc/{}/comm", program.pid())).unwrap();
        await_that("it runs", || name() == "running\n");
        scene.run(&format!("{change} && sojourn record -F 999 -d 1s -p {}", program.pid())).ok();
        scene.cpu().assert_share(&format!("running;{FIRST}"), NEARLY_ALL);
    }
}

#[test]
fn two_containers_that_are_gone_had_different_files_at_one_path() {
    needs!("root", "unshare");
    let scene = scene();
    let run = |name: &str| {
        scene.run(&format!("cp {name} app")).ok();
        scene.container(&format!("{name}.image"), "app", "1000")
    };
    scene.write("both", format!("{} & {}; wait; sleep 2", run("first"), run("second")));
    let profile = scene.profile("sh both").of("app");
    let [first, second] = ["first", "second"].map(|name| profile.under(&format!("app;_start;*;main;in_{name}")));
    assert!(NEARLY_ALL.contains(&((first + second) / profile.total())), "{profile:?}");
    assert_near("the first's time", first, second, 0.2);
}

#[test]
fn a_process_with_60000_mappings_has_its_stacks_whether_or_not_we_saw_them_made() {
    needs!("root");
    let (scene, chain) = (scene(), "lives;_start;*;main;crowded");
    // At this rate the ring holds the samples that come while a debug build reads those mappings.
    scene.run("sojourn record -F 499 --signals cpu -- lives crowded").ok();
    let profile = scene.cpu();
    // Its exit takes long, and has no user stack.
    profile.assert_share("[truncated]", ..0.01);
    profile.assert_share(&format!("{chain};first;spin"), 0.5..);
    assert_near("the chain", profile.under(chain), profile.total() - profile.under("do_exit_[k]"), 0.01);
    let mut program = scene.shell("lives crowded").start();
    program.await_words("mapped");
    scene.run(&format!("sojourn record -F 499 -d 1s -p {}", program.pid())).ok();
    scene.cpu().assert_share(&format!("{chain};first;spin"), NEARLY_ALL);
}

#[test]
fn a_library_is_found_though_its_record_was_lost_and_no_other_follows() {
    needs!("root");
    let scene = scene();
    let mut target = scene.start_behind_gate("exec lives crowded");
    let recorder = scene.start_recording(&format!("-F 99 --signals cpu -p {}", target.pid()));
    recorder.signal(Signal::STOP);
    scene.open_gate();
    target.await_words("mapped");
    std::thread::sleep(std::time::Duration::from_secs(1));
    recorder.signal(Signal::CONT);
    target.wait().ok();
    recorder.wait().ok();

    assert_near("its time", scene.cpu().under("main;crowded;first;spin"), 3.0 * SECOND, 0.15);
    assert!(scene.manifest()["lost"]["side_band"].as_u64() > Some(50_000));
}
