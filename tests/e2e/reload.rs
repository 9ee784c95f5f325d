//! A running agent takes up a new config, or keeps the old one.

use crate::support::*;
use rustix::process::Signal;

const CONFIG_OK: &str = "sojourn_agent_config_ok";

fn start(scene: &Scene, target: &Background, flags: &str) -> Agent {
    let flags = format!("--config settings --budget off --interval 1s -p {} {flags}", target.pid());
    Agent::from_line(scene, &format!("sojourn run {flags}"))
}

/// Gives the log's line on it.
fn reload(scene: &Scene, agent: &Agent, settings: &str, signals: bool) -> String {
    let verdicts = || {
        agent.process.stderr().lines().filter(|line| line.contains(" config: ")).map(String::from).collect::<Vec<_>>()
    };
    let before = verdicts().len();
    scene.write("settings", settings);
    if signals {
        agent.process.signal(Signal::HUP);
    }
    await_that(settings, || verdicts().len() > before);
    verdicts().remove(before)
}

#[test]
fn a_changed_file_is_taken_up_and_a_bad_one_changes_nothing() {
    needs!("root", "curl", prepared("backends"));
    let scene = Scene::with(&["sleeper"]);
    let target = scene.shell("sleeper 1 900000000").start();
    scene.write("settings", "labels: {stage: first}");
    let agent = start(&scene, &target, "--listen 127.0.0.1:0 --data-dir data");
    let server = Server::pyroscope(&scene, &free_address());
    let second = format!("\u{feff}labels:\r\n  stage: second\r\n\r\npyroscope:\r\n  url: {}\r\n", server.url());
    assert!(reload(&scene, &agent, &second, false).contains("the configuration was reloaded"));
    await_that("it pushes", || server.lines().iter().any(|sample| sample["resource"]["stage"] == "second"));

    for (settings, signals, cause) in [
        ("", false, "the config file is empty"),
        ("labels: {stage: third}\nfrequency: often", true, "settings, line 2: frequency:"),
        ("labels: {stage: third}\nhttp: {token_file: absent}", true, "http.token_file: cannot read absent"),
        (
            "labels: {stage: third}\notlp: {endpoint: 'https://127.0.0.1:1', tls: {ca_file: settings}}",
            true,
            "otlp.tls.ca_file",
        ),
    ] {
        let verdict = reload(&scene, &agent, settings, signals);
        assert!(verdict.contains("the previous configuration stays") && verdict.contains(cause), "{verdict}");
        assert_eq!(agent.metrics().series(CONFIG_OK, "").collect::<Vec<_>>(), [(r#"{stage="second"}"#, 0.0)]);
        assert!(agent.status()["config"]["reason"].as_str().unwrap().contains(cause));
    }
    let before = server.windows().len();
    await_that("it still pushes", || server.windows().len() > before);
    reload(&scene, &agent, "", true);
    assert_eq!(agent.metrics().series(CONFIG_OK, "").collect::<Vec<_>>(), [("", 1.0)]);
    assert_eq!(agent.exporter("pyroscope")["state"], "off");
    assert_eq!(agent.process.stderr().matches(" offcpu: ").count(), 1, "capture was started anew");
}

#[test]
fn capture_starts_anew_for_its_own_keys_and_the_counters_go_on() {
    needs!("root", "curl");
    let scene = Scene::with(&["split"]);
    let target = scene.shell("split 6000").start();
    scene.write("settings", "signals: [cpu]\nlisten: 127.0.0.1:0\ndata_dir: data");
    let mut agent = start(&scene, &target, "");
    agent.await_windows(3);
    let used = |agent: &Agent| agent.metrics().sum_or_zero("sojourn_cpu_seconds_total", "");
    let descriptors =
        |agent: &Agent| scene.run(&format!("ls -l /proc/{}/fd | grep -c 'bpf\\|perf'", agent.process.pid())).stdout;
    let (before, held, address) = (used(&agent), descriptors(&agent), free_address());

    let settings = format!("listen: {address}\ndata_dir: data\nfrequency: 199\n");
    assert!(reload(&scene, &agent, &settings, true).contains("the configuration was reloaded"));
    agent.url = format!("http://{address}");
    assert!(used(&agent) >= before && agent.status()["signals"][1]["state"] == "ok");
    let next = Stacks::parse(&agent.body("/debug/pprof/profile?seconds=2&type=wall&format=folded"));
    assert_near("the next seconds", next.of("split").total(), 2.0 * SECOND, 0.15);

    let moved = reload(&scene, &agent, &settings.replace("dir: data", "dir: other"), true);
    assert!(moved.contains("data_dir: changing this key needs a restart"), "{moved}");
    reload(&scene, &agent, &format!("{settings}signals: [cpu]"), true);
    assert_eq!(descriptors(&agent), held);
    agent.process.terminate().ok();
}

#[test]
fn three_reloads_lose_no_call_and_no_time_and_the_gap_before_the_next_agent_is_counted() {
    needs!("root", "curl");
    let scene = Scene::with(&["steady"]);
    let mut target = scene.start_behind_gate("steady 16; read -r <&3");
    let flags = "--listen 127.0.0.1:0 --data-dir data";
    scene.write("settings", "frequency: 19");
    let agent = start(&scene, &target, flags);
    scene.open_gate();
    for settings in ["frequency: 20", "exclude: [{executable: sshd}]", "capture: {wakers: false}"] {
        assert!(reload(&scene, &agent, settings, true).contains("the configuration was reloaded"));
    }
    assert!(!target.stdout().contains("fast_calls"), "the reloads were too slow to prove anything");
    target.await_words("cpu_ns");
    agent.await_window();
    let (metrics, theirs) = (agent.metrics(), Outcome::printed(target.stdout()));
    assert_eq!(agent.process.terminate().ok().stderr.matches(" offcpu: ").count(), 4);

    // A call that ends within the very microsecond of a handover can count on both sides or on neither.
    assert_near("fast calls", metrics.calls("steady,getppid"), theirs.figure("fast_calls"), 0.0002);
    assert_eq!(metrics.calls("steady,select"), theirs.figure("long_calls"));
    let slept = metrics.sum("sojourn_syscall_duration_seconds_sum", "steady,select");
    assert_near("their time", slept, 1.5 * theirs.figure("long_calls"), 0.02);
    assert_near("CPU time", metrics.sum("sojourn_cpu_seconds_total", "steady") * SECOND, theirs.figure("cpu_ns"), 0.03);
    for kind in ["wall", "offcpu"] {
        assert_near(
            kind,
            scene.report(&format!("data --type {kind}")).of("steady").total(),
            theirs.figure("wall_ns"),
            0.03,
        );
    }
    assert_eq!(metrics.series("sojourn_agent_gap_seconds_total", "").collect::<Vec<_>>(), [("", 0.0)]);
    assert!(!scene.table("data").contains("the agent has no data for"));

    let ended = scene.stored_until();
    let agent = start(&scene, &target, flags);
    agent.await_window();
    let gap = (scene.stored_windows().range(ended..).next().unwrap() - ended) as f64 / SECOND;
    assert_near("the gap", agent.metrics().sum("sojourn_agent_gap_seconds_total", ""), gap, 1e-6);
    assert!(scene.table("data").contains(&format!("the agent has no data for {gap:.1} s")));
}

#[test]
fn windows_that_could_not_be_stored_are_no_gap_at_a_reload() {
    needs!("root", "curl");
    let scene = Scene::new();
    let target = scene.shell("sleep 999").start();
    scene.write("settings", "frequency: 19");
    let agent = start(&scene, &target, "--listen 127.0.0.1:0 --data-dir data");
    agent.await_window();
    scene.run("mv data/history stored && touch data/history").ok();
    agent.await_window();
    assert!(reload(&scene, &agent, "frequency: 20", true).contains("the configuration was reloaded"));
    agent.await_window();
    assert_eq!(agent.metrics().series("sojourn_agent_gap_seconds_total", "").collect::<Vec<_>>(), [("", 0.0)]);
}
