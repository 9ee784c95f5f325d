//! What we write, as read by the real tools and servers.

use crate::support::*;
use serde_json::Value;

pub const LOAD: &str = "split 10; sleeper 100 10000; env -u LD_LIBRARY_PATH opens; true";

#[test]
fn go_tool_pprof_reads_both_profiles_and_promtool_the_metrics() {
    needs!("root", "go", "promtool");
    let scene = Scene::with(&["split", "sleeper", "opens"]);
    let outcome = scene.run(&format!("sojourn record -F 499 -- sh -c '{LOAD}'")).ok();
    let cumulative = |arguments: &str, function: &str| {
        let top = scene.run(&format!("go tool pprof -top -unit=ns {arguments}")).ok();
        assert_eq!(top.stderr, "");
        let row =
            top.stdout.lines().find(|row| row.ends_with(&format!(" {function}"))).unwrap_or_else(|| panic!("{top:?}"));
        row.split_whitespace().nth(3).unwrap().trim_end_matches("ns").parse::<f64>().unwrap()
    };
    assert_eq!(cumulative("sojourn.data/cpu.pb.gz", "heavy"), scene.cpu().under("heavy"));
    outcome.assert_sampled(cumulative("sojourn.data/cpu.pb.gz", "spin"), 0.05);
    assert_near(
        "nap",
        cumulative("-tagfocus=thread_name=napper sojourn.data/offcpu.pb.gz", "nap"),
        outcome.figure("off_cpu_ns"),
        0.03,
    );
    let types = |file| {
        scene.run(&format!("go tool pprof -raw sojourn.data/{file}.pb.gz | grep -A1 '^Samples:' | tail -1")).stdout
    };
    assert_eq!([types("cpu"), types("offcpu")], ["samples/count cpu/nanoseconds\n", "off_cpu/nanoseconds\n"]);
    scene.run("promtool check metrics <sojourn.data/metrics.prom").ok();
}

#[test]
fn go_tool_pprof_and_promtool_read_a_running_agent() {
    needs!("root", "go", "promtool", "curl");
    let scene = Scene::with(&["split"]);
    let target = scene.shell("split 6000").start();
    let agent = Agent::start(&scene, &format!("-p {}", target.pid()));
    let top = scene
        .run(&format!("PPROF_TMPDIR=. go tool pprof -top '{}/debug/pprof/profile?seconds=2'", agent.url))
        .ok()
        .stdout;
    assert!(top.contains("Type: cpu") && top.contains(" heavy\n"), "{top}");
    scene.write("scraped", agent.metrics().0);
    assert!(scene.read("scraped").contains("sojourn_syscall_duration_seconds_bucket"));
    scene.run("promtool check metrics <scraped").ok();
}

/// Runs the load under an agent whose only window is the one that SIGTERM closes.
pub fn deliver(scene: &Scene, load: &str, variables: &str, settings: &str) -> Outcome {
    scene.write("settings", format!("events: [page-faults/period=50/]\n{settings}"));
    let target = scene.start_behind_gate(load);
    let flags = "--listen 127.0.0.1:0 --data-dir data --budget off --config settings --interval 1h -F 499";
    let agent = Agent::from_line(scene, &format!("{variables} sojourn run {flags} -p {}", target.pid()));
    scene.open_gate();
    let outcome = target.wait().ok();
    let log = agent.process.terminate().ok().stderr;
    assert!(!log.contains("WARN") && !log.contains("wait on disk"), "{log}");
    outcome
}

fn deliver_load(scene: &Scene, load: &str, backend: &str) -> (Outcome, Vec<Value>) {
    let (server, settings) = match backend {
        "collector" => (Server::collector(scene, "http"), "otlp:\n  endpoint:"),
        _ => (Server::pyroscope(scene, &free_address()), "pyroscope:\n  tenant: team\n  url:"),
    };
    (deliver(scene, load, "", &format!("{settings} {}", server.url())), server.lines())
}

fn scene() -> Scene {
    Scene::with(&["split", "sleeper", "opens"])
}

#[test]
fn a_real_collector_gets_it_all_over_http_and_grpc_with_and_without_tls() {
    needs!("root", "openssl", prepared("backends"));
    let scene = scene();
    ["server", "client"].into_iter().for_each(|name| scene.certify("ca", name));
    let tls = "tls: {cert_file: server.pem, key_file: server.key}";
    let mutual = "tls: {cert_file: server.pem, key_file: server.key, client_ca_file: ca.pem}";
    let trusting = "OTEL_EXPORTER_OTLP_CERTIFICATE=ca.pem";
    let identity = "tls: {ca_file: ca.pem, cert_file: client.pem, key_file: client.key}, compression: none";
    for (receiver, protocol) in [("http", "http/protobuf"), ("grpc", "grpc")] {
        for (demands, scheme, variables, settings) in
            [("", "http", "", ""), (tls, "https", trusting, ""), (mutual, "https", "", identity)]
        {
            println!("{protocol} {demands}");
            let server = Server::collector_with(&scene, &free_address(), receiver, demands);
            let variables = format!(
                "{variables} OTEL_EXPORTER_OTLP_PROTOCOL={protocol} OTEL_EXPORTER_OTLP_ENDPOINT={scheme}://{} \
                 OTEL_RESOURCE_ATTRIBUTES=cloud.region=north%201",
                server.address
            );
            let outcome =
                deliver(&scene, LOAD, &variables, &format!("labels: {{cluster: prod}}\notlp: {{{settings}}}"));
            let received = server.lines();
            assert_collected(&outcome, &received);
            for line in received {
                assert_eq!(line["resource"]["cloud.region"], "north 1");
                assert!(line["resource"]["cluster"] == "prod" || line["attributes"]["cluster"] == "prod", "{line}");
            }
        }
    }
}

#[test]
fn a_request_that_is_too_large_arrives_in_parts() {
    needs!("root", prepared("backends"));
    let scene = scene();
    let server = Server::collector_with(&scene, &free_address(), "http", "max_request_body_size: 6000");
    assert_collected(&deliver(&scene, LOAD, "", &format!("otlp: {{endpoint: '{}'}}", server.url())), &server.lines());

    let (collector, pyroscope) = (Server::collector(&scene, "grpc"), Server::pyroscope(&scene, &free_address()));
    let fronts = [&collector, &pyroscope].map(|server| server.faulty(&scene));
    scene.write("fault", "413 1900");
    let [otlp, push] = fronts.each_ref().map(Server::url);
    let settings = format!("otlp: {{endpoint: '{otlp}', protocol: grpc}}\npyroscope: {{url: '{push}', tenant: team}}");
    let outcome = deliver(&scene, LOAD, "", &settings);
    assert_collected(&outcome, &collector.lines());
    assert_pushed(&outcome, &pyroscope.lines());
    assert!(fronts.iter().all(|front| front.lines().iter().any(|request| request["fault"] == "413")));
}

#[track_caller]
fn assert_collected(outcome: &Outcome, received: &[Value]) {
    let of = |service: &'static str| received.iter().filter(move |line| line["resource"]["service.name"] == service);

    let on_cpu = || of("split").filter(|line| line["type"] == "samples" && line["unit"] == "count");
    Stacks::received(on_cpu()).assert_share("_start;*;main;heavy;spin", 0.66..0.74);
    outcome.assert_sampled(Stacks::received(on_cpu()).total(), 0.05);
    let sample = on_cpu().find(|sample| sample["stack"][0]["name"] == "spin").unwrap();
    assert!(sample["resource"]["process.pid"].is_u64() && sample["resource"]["host.name"].is_string(), "{sample}");
    assert_eq!(sample["attributes"]["thread.name"], "split");
    assert_eq!(sample["stack"][0]["attributes"]["profile.frame.type"], "native");
    assert_eq!(sample["stack"][0]["mapping"]["process.executable.build_id.htlhash"].as_str().unwrap().len(), 32);

    let sleeps = || of("sleeper").filter(|line| line["type"] == "off_cpu" && line["attributes"]["reason"] == "sleep");
    assert_near("the sleeps", Stacks::received(sleeps()).under("napper;nap"), outcome.figure("blocked_ns"), 0.03);
    assert!(
        sleeps()
            .all(|sample| sample["period"] == 0 && sample["stack"][0]["attributes"]["profile.frame.type"] == "kernel")
    );

    let point = |service, name: &str, call: &str| {
        of(service).find(|line| line["name"] == name && line["attributes"]["syscall"] == call).unwrap()
    };
    assert_eq!(point("opens", "sojourn_syscall_errors_total", "openat")["value"], 300);
    let health = of("sojourn").find(|line| line["name"] == "sojourn_agent_windows_total").unwrap();
    assert!(health["value"] == 1 && health["resource"]["telemetry.sdk.language"] == "rust", "{health}");

    // 10 ms is 2^(-53.15 / 8) s, and a sleep may run over but never under.
    let latency = point("sleeper", "sojourn_syscall_duration_seconds", "clock_nanosleep");
    assert_eq!([&latency["count"], &latency["scale"]], [100, 3], "{latency}");
    let offset = latency["offset"].as_i64().unwrap() as i32;
    assert!(offset >= -54, "{latency}");
    let bounded = |edge: f64| {
        let buckets = latency["buckets"].as_array().unwrap().iter().zip(offset..);
        buckets.map(|(count, index)| count.as_f64().unwrap() * ((f64::from(index) + edge) / 8.0).exp2()).sum::<f64>()
    };
    assert!((bounded(0.0)..=bounded(1.0)).contains(&latency["sum"].as_f64().unwrap()), "{latency}");
}

#[test]
fn each_part_of_a_large_profile_has_a_time_of_its_own_so_that_pyroscope_keeps_it() {
    needs!("root", "curl", prepared("backends"));
    let scene = Scene::with(&["maze"]);
    let servers = [Server::collector(&scene, "http"), Server::pyroscope(&scene, &free_address())];
    let fronts = servers.each_ref().map(|server| server.faulty(&scene));
    scene.write("fault", "413 30000");
    let [otlp, push] = fronts.each_ref().map(Server::url);
    scene.write("settings", format!("otlp: {{endpoint: '{otlp}'}}\npyroscope: {{url: '{push}'}}"));
    let target = scene.start_behind_gate("exec maze 2500");
    let agent = Agent::start(&scene, &format!("--config settings --interval 3s -F 499 -p {}", target.pid()));
    scene.open_gate();
    target.wait().ok();
    agent.await_windows(2);
    await_that("all is sent", || {
        ["otlp_profiles", "pyroscope"].iter().all(|it| agent.exporter(it)["queued_bytes"] == 0)
    });
    for (server, kind) in servers.iter().zip(["samples", "cpu"]) {
        // Of the profiles with one series and one millisecond, it keeps one.
        let mut rows = std::collections::HashMap::new();
        let mut samples = server.lines_with(|line| line["type"] == kind);
        samples.retain(|line| {
            let row = (line["resource"].to_string(), line["start"].as_u64().unwrap() / 1_000_000);
            *rows.entry(row).or_insert(line["profile"].clone()) == line["profile"]
        });
        assert!(rows.len() > 2, "{rows:?}");
        assert_eq!(Stacks::received(samples.iter()).under("north"), scene.report("data").under("north"));
    }
}

#[test]
fn pyroscopes_push_api_accepts_both_profiles() {
    needs!("root", prepared("backends"));
    let (outcome, received) = deliver_load(&scene(), LOAD, "pyroscope");
    assert_pushed(&outcome, &received);
}

#[track_caller]
fn assert_pushed(outcome: &Outcome, received: &[Value]) {
    let of = |name: &'static str, service: &'static str| {
        received
            .iter()
            .filter(move |line| line["resource"]["__name__"] == name && line["resource"]["service_name"] == service)
    };
    outcome.assert_sampled(Stacks::received(of("process_cpu", "split")).under("main;*;spin"), 0.05);
    let sleeps = of("off_cpu", "sleeper").filter(|sample| sample["attributes"]["reason"][0] == "sleep");
    assert_near("the sleeps", Stacks::received(sleeps).under("napper;nap"), outcome.figure("blocked_ns"), 0.03);
    assert!(
        of("process_cpu", "split")
            .all(|sample| sample["tenant"] == "team" && sample["resource"]["process_pid"].is_null())
    );
}

#[test]
fn both_backends_get_inlined_calls_and_every_sample_of_a_program_whose_names_are_not_utf_8() {
    needs!("root", "objcopy", prepared("backends"));
    for (backend, kind) in [("collector", "samples"), ("pyroscope", "cpu")] {
        let scene = Scene::new();
        scene.build(
            "cc",
            "inlined.c",
            "inlined",
            &format!(r"-g -fdebug-prefix-map='{}'=$'/\xfd'", workload("").display()),
        );
        scene.run(r"objcopy --redefine-sym $'outer=out\xffer' inlined $'na\xfeme'").ok();
        let (outcome, received) = deliver_load(&scene, r"exec $'na\xfeme'", backend);
        let samples = || received.iter().filter(|line| line["type"] == kind);
        outcome.assert_sampled(Stacks::received(samples()).under(r"main;out\xffer;middle;innermost"), 0.05);
        let leaf = samples().map(|sample| &sample["stack"][0]).find(|frame| frame["name"] == "innermost").unwrap();
        assert!(leaf["source"].as_str().unwrap().starts_with(r"/\xfd") && leaf["line"].as_u64() > Some(0), "{leaf}");
    }
}

#[test]
fn wakeups_and_events_reach_both_backends_in_their_own_units() {
    needs!("root", prepared("backends"));
    for backend in ["collector", "pyroscope"] {
        let scene = Scene::with(&["faults", "pool"]);
        let (outcome, received) = deliver_load(&scene, "faults; pool 1; true", backend);
        let of = |kind: &'static str, unit: &'static str| {
            received.iter().filter(move |line| line["type"] == kind && line["unit"] == unit)
        };
        assert_near(
            backend,
            Stacks::received(of("page_faults", "count")).under("main;*;touch"),
            outcome.figure("faults"),
            0.02,
        );
        assert_near(
            backend,
            Stacks::received(of("wakeups", "nanoseconds")).under("look_up;*;rebuild_table"),
            0.9 * SECOND,
            0.3,
        );
        assert!(of("off_cpu", "nanoseconds").any(|sample| sample["attributes"]["idle"].to_string().contains("true")));
        assert!(of("ledger", "nanoseconds").chain(of("tail", "nanoseconds")).next().is_none());
    }
}

#[test]
fn tasks_and_memory_reach_both_backends_in_their_own_units() {
    needs!("root", prepared("backends"), newest_go());
    let scene = Scene::new();
    scene.build_go("newest", "parked.go", "");
    for (backend, tasks) in [("collector", "tasks"), ("pyroscope", "delay")] {
        let (_, received) = deliver_load(&scene, "./parked 3 heap 10; true", backend);
        let of = |kind: &str, unit: &str| {
            Stacks::received(received.iter().filter(|line| line["type"] == kind && line["unit"] == unit))
        };
        let mib = f64::from(1 << 20);
        assert_near(backend, of(tasks, "nanoseconds").under("main.park"), 30.0 * SECOND, 0.5);
        assert_near(backend, of("alloc_space", "bytes").under("main.makeGarbage"), 400.0 * mib, 0.15);
        assert_near(backend, of("growth", "bytes").under("main.fillCache"), 100.0 * mib, 0.3);
        assert!(of("inuse_space", "bytes").under("main.fillCache") > 70.0 * mib, "{backend}");
    }
}
