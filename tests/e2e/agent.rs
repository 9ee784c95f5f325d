//! `sojourn run`: its routes, its store and its end.

use crate::support::*;
use std::os::unix::fs::PermissionsExt;

fn agent_on_split(arguments: &str) -> (Scene, Background, Agent) {
    let scene = Scene::with(&["split"]);
    let target = scene.shell("split 6000").start();
    let agent = Agent::start(&scene, &format!("-p {} {arguments}", target.pid()));
    (scene, target, agent)
}

#[test]
fn with_no_config_at_all_it_profiles_what_it_sees_and_serves_it() {
    needs!("root", "unshare", "ip", "curl");
    let scene = Scene::with(&["split"]);
    // Namespaces of its own give it the default port and folder, and only our processes to see.
    let script = "set -e; ip link set lo up; mount -t tmpfs tmpfs /var/lib
        sojourn run & agent=$!
        fetch() { curl -sSf --noproxy '*' --retry 60 --retry-delay 1 --retry-connrefused \"http://127.0.0.1:9464$1\"; }
        fetch /readyz; split 30
        # That closes the window.
        fetch '/debug/pprof/profile?seconds=1' >/dev/null
        fetch '/api/v1/profile?format=folded' >served; fetch /metrics >metrics
        kill -TERM $agent; wait $agent
        sojourn report --format folded /var/lib/sojourn >stored";
    scene.write("script", script);
    let outcome = scene.run("unshare --pid --fork --kill-child --mount-proc --net bash script").ok();
    let counted = Metrics(scene.read("metrics")).sum("sojourn_cpu_seconds_total", r#"service_name="split""#);
    assert_near("its CPU time", counted * SECOND, outcome.figure("cpu_ns"), 0.02);
    // An unoptimized agent passes the default budget, and keeps too few samples for their total to be near.
    let [served, stored] = ["served", "stored"].map(|file| Stacks::parse(&scene.read(file)).of("split"));
    served.assert_share("split;_start;*;main;*;spin", 0.8..);
    assert_eq!(served.total(), stored.total());
    assert_eq!(served.total() % (SECOND / 19.0).floor(), 0.0);
}

#[test]
fn the_routes_answer() {
    needs!("root", "curl");
    let (scene, _target, agent) = agent_on_split("--interval 1s -F 199 --signals cpu,offcpu");
    agent.await_window();
    assert_eq!([agent.body("/healthz"), agent.body("/readyz")], ["ok\n", "ok\n"]);
    let states = |part: &str| {
        agent.status()[part]
            .as_array()
            .unwrap()
            .iter()
            .map(|one| format!("{} {}", one["name"], one["state"]).replace('"', ""))
            .collect::<Vec<_>>()
    };
    assert_eq!(states("signals"), ["cpu ok", "offcpu ok", "syscalls off", "tasks off", "memory off"]);
    assert_eq!(
        states("exporters"),
        ["store ok", "otlp_profiles off", "otlp_metrics off", "otlp_health off", "pyroscope off"]
    );

    let metrics = agent.metrics();
    assert!(metrics.sum("sojourn_cpu_seconds_total", r#"service_name="split""#) > 0.5);
    assert!(metrics.sum("sojourn_agent_samples_total", r#"signal="cpu",end="root""#) > 100.0);
    assert_eq!(metrics.calls_or_zero(""), 0.0);

    agent
        .history("type=cpu&from=-1m&to=now&selector={service_name=%22split%22}")
        .assert_share("main;heavy;spin", 0.6..0.8);
    assert_eq!(agent.history("selector={service_name=%22other%22}").total(), 0.0);
    assert_eq!(agent.history("from=-2h&to=-1h").total(), 0.0);
    assert!(agent.body("/api/v1/profile?format=svg").contains("<title>heavy ("));
    for source in [&agent.url, "data --from -1m"] {
        scene.report(source).assert_share("main;heavy;spin", 0.6..0.8);
    }
    for (query, cause) in [
        ("type=stack", "stack"),
        ("from=soon", "not a time"),
        ("selector=x", "expected"),
        ("format=png", "png"),
        ("tpye=cpu", "tpye"),
    ] {
        let (status, body) = agent.get(&format!("/api/v1/profile?{query}"));
        assert!(status == 400 && body.contains(cause), "{query}: {status} {body}");
    }
    assert_eq!(agent.get("/debug/pprof/profile?seconds=0").0, 400);
}

#[test]
fn a_signal_that_is_off_gives_a_refusal_and_no_empty_profile() {
    needs!("root", "curl");
    let (scene, _target, agent) = agent_on_split("--signals cpu");
    for route in ["/api/v1/profile", "/debug/pprof/profile"] {
        assert_eq!(agent.get(&format!("{route}?type=offcpu")).0, 409);
    }
    scene.run(&format!("sojourn report --type offcpu {}", agent.url)).fails(1, "the offcpu signal isn't running");
    assert!(
        scene
            .run("sojourn report --type offcpu data")
            .ok()
            .stdout
            .contains("the agent has no offcpu data for this time range")
    );
}

#[test]
fn the_pprof_route_gives_the_next_seconds_and_no_others() {
    needs!("root", "curl");
    let scene = Scene::with(&["sleeper"]);
    let target = scene.shell("sleeper 1 600000000").start();
    for interval in ["1h", "1s"] {
        let agent = Agent::start(&scene, &format!("--interval {interval} -p {}", target.pid()));
        std::thread::sleep(std::time::Duration::from_millis(700));
        let profile = Stacks::parse(&agent.body("/debug/pprof/profile?seconds=2&type=offcpu&format=folded"));
        assert_near(interval, profile.under("napper;nap"), 2.0 * SECOND, 0.1);
    }
}

#[test]
fn sigterm_stores_the_last_window_and_a_restart_serves_it() {
    needs!("root", "curl");
    let scene = Scene::with(&["split"]);
    let target = scene.start_behind_gate("exec split 10");
    let agent = Agent::start(&scene, &format!("--interval 1h -F 199 -p {}", target.pid()));
    scene.open_gate();
    let outcome = target.wait().ok();
    let idle = scene.start_behind_gate("true");
    scene
        .run(&format!("sojourn run --listen 127.0.0.1:0 --data-dir data -p {}", idle.pid()))
        .fails(1, "another agent is using it");
    agent.process.terminate().ok();

    assert_eq!(scene.path("data").metadata().unwrap().permissions().mode() & 0o777, 0o700);
    let again = Agent::start(&scene, &format!("-p {}", idle.pid()));
    outcome.assert_sampled(again.history("").under("main;*;spin"), 0.1);
}

#[test]
fn profiles_need_a_loopback_host_or_the_token_and_metrics_do_not() {
    needs!("root", "curl");
    let scene = Scene::new();
    scene.write("token", "\u{feff}sesame\r\n");
    scene.write("settings", "http:\n  token_file: token\n");
    let idle = scene.start_behind_gate("true");
    for (arguments, refusal, with_token) in [("", 403, 403), ("--config settings", 401, 200)] {
        let agent = Agent::start(&scene, &format!("-p {} {arguments}", idle.pid()));
        let status = |path: &str, header| get(&format!("{}{path}", agent.url), &["Host: rebound.example", header]).0;
        for path in
            ["/", "/page/source", "/page/pprof", "/api/v1/status", "/api/v1/profile", "/debug/pprof/profile?seconds=1"]
        {
            assert_eq!(
                [status(path, "Authorization: Bearer wrong"), status(path, "Authorization: Bearer sesame")],
                [refusal, with_token]
            );
        }
        assert_eq!(["/metrics", "/healthz", "/readyz"].map(|path| status(path, "Accept: */*")), [200; 3]);
    }
}

#[test]
fn a_dead_backend_shows_in_the_status_and_stops_nothing() {
    needs!("root", "curl");
    let (_scene, _target, agent) =
        agent_on_split(&format!("--interval 1s --pyroscope-url http://me:sesame@{}", free_address()));
    agent.await_window();
    await_that("it has tried", || agent.exporter("pyroscope")["retried"] != 0);
    let exporter = agent.exporter("pyroscope");
    assert!(
        exporter["state"] == "failed" && exporter["reason"].as_str().unwrap().contains("Connection refused"),
        "{exporter}"
    );
    assert!(agent.history("").under("main") > 0.0 && !exporter.to_string().contains("sesame"));
    let log = agent.process.terminate().ok().stderr;
    assert!(log.contains("bytes wait on disk") && !log.contains("sesame"), "{log}");
}

#[test]
fn the_files_of_ended_processes_are_let_go() {
    needs!("root", "curl");
    let scene = Scene::with(&["shapes"]);
    let mut target = scene
        .start_behind_gate("for n in {1..20}; do cp shapes brief$n; ./brief$n plain 20; done; echo done; read -r <&3");
    let agent = Agent::start(&scene, &format!("--interval 1s -F 199 -p {}", target.pid()));
    scene.open_gate();
    target.await_words("done");
    agent.await_window();
    assert!(agent.history("").under("brief20;*;plain;spin") > 0.0);
    await_that("they are closed", || {
        !scene.run(&format!("ls -l /proc/{}/fd", agent.process.pid())).stdout.contains("brief")
    });
}
