//! What the agent does when a backend is down, slow or unwilling.

use crate::support::*;
use rustix::process::Signal;
use serde_json::Value;
use std::time::{Duration, Instant};

const EXPORTERS: [&str; 3] = ["otlp_profiles", "otlp_metrics", "pyroscope"];

/// A thread that waits has a stack in every window, and costs nothing.
pub fn sleeping() -> (Scene, Background) {
    let scene = Scene::with(&["sleeper"]);
    let target = scene.shell("sleeper 1 900000000").start();
    (scene, target)
}

pub fn start(scene: &Scene, target: &Background) -> Agent {
    Agent::start(scene, &format!("--config settings --interval 1s --signals offcpu -p {}", target.pid()))
}

/// For [`EXPORTERS`]: OTLP over HTTP, OTLP over gRPC, and the push API.
fn backends(scene: &Scene) -> [Server; 3] {
    [Server::collector(scene, "http"), Server::collector(scene, "grpc"), Server::pyroscope(scene, &free_address())]
}

fn fronts(scene: &Scene, backends: &[Server; 3], settings: &str) -> [Server; 3] {
    let fronts = backends.each_ref().map(|server| server.faulty(scene));
    let ([http, grpc, push], each) = (fronts.each_ref().map(Server::url), "timeout: 1s, bearer_token: sesame");
    let otlp =
        format!("endpoint: '{http}', metrics: {{endpoint: '{grpc}', protocol: grpc}}, health: {{enabled: false}}");
    scene.write("settings", format!("otlp: {{{otlp}, {each}}}\npyroscope: {{url: '{push}', {each}}}\n{settings}"));
    fronts
}

fn await_empty_queues(agent: &Agent) {
    await_that("the queues are empty", || agent.metrics().sum("sojourn_agent_export_queue_bytes", "") == 0.0);
}

#[test]
fn only_a_request_that_is_refused_for_its_content_is_given_up() {
    needs!("root", "curl", prepared("backends"));
    let (scene, target) = sleeping();
    let backends = backends(&scene);
    for (fault, results) in [
        ("hang", ["retried"; 3]),
        ("reset", ["retried"; 3]),
        ("400", ["rejected"; 3]),
        ("413 0", ["rejected"; 3]),
        ("429 2", ["retried"; 3]),
        ("500", ["retried"; 3]),
        ("limit", ["retried"; 3]),
        ("503", ["retried"; 3]),
        // The push API has no such answer.
        ("partial", ["rejected", "rejected", "succeeded"]),
    ] {
        let fronts = fronts(&scene, &backends, "delivery: {stagger: false, catch_up: 100}");
        scene.replace("fault", fault);
        let agent = start(&scene, &target);
        let count = |exporter, result: &str| agent.exporter(exporter)[result].as_u64().unwrap();
        await_that(fault, || EXPORTERS.iter().zip(results).all(|(exporter, result)| count(exporter, result) >= 2));
        scene.replace("fault", "");
        await_that("all work again", || EXPORTERS.iter().all(|exporter| agent.exporter(exporter)["state"] == "ok"));
        await_empty_queues(&agent);

        for ((exporter, result), front) in EXPORTERS.into_iter().zip(results).zip(&fronts) {
            let requests = front.lines();
            let failed: Vec<_> = requests.iter().enumerate().filter(|(_, request)| request["fault"] != "").collect();
            let time = |request: &Value| request["seconds"].as_f64().unwrap();
            for &(nth, request) in &failed {
                let is_sent_again = requests[nth + 1..].iter().any(|later| later["digest"] == request["digest"]);
                assert_eq!(is_sent_again, result == "retried", "{fault} {exporter}: {requests:#?}");
                assert!(
                    fault != "429 2" || time(&requests[nth + 1]) - time(request) >= 2.0,
                    "{exporter}: {requests:#?}"
                );
            }
            let counted = ["retried", "rejected", "split"].map(|result| count(exporter, result));
            let expected = if result == "succeeded" { 0 } else { failed.len() as u64 };
            assert!(counted.iter().sum::<u64>() >= expected, "{fault} {exporter}: {counted:?}");
            assert_eq!(counted[1] > 0, result == "rejected", "{fault} {exporter}: {counted:?}");
        }
        let log = agent.process.terminate().ok().stderr;
        let words = match fault.split(' ').next().unwrap() {
            "hang" | "reset" => "cannot reach".into(),
            "413" => "larger than max".into(),
            "limit" => "push rate limit".into(),
            fault => format!("injected fault {fault}"),
        };
        for (exporter, _) in EXPORTERS.into_iter().zip(results).filter(|(_, result)| *result != "succeeded") {
            assert!(log.lines().any(|line| line.contains(exporter) && line.contains(&words)), "{exporter}: {log}");
        }
        assert!(!log.contains("sesame"), "{log}");
    }
}

#[test]
fn refused_credentials_and_a_missing_route_cost_neither_fresh_data_nor_the_backlog() {
    needs!("root", "curl", prepared("backends"));
    let (scene, target) = sleeping();
    let backends = backends(&scene);
    let fronts = fronts(&scene, &backends, "delivery: {catch_up: 100}");
    scene.replace("fault", "401");
    let agent = start(&scene, &target);
    for (fault, cure) in [("401", "credentials"), ("404", "URL must be"), ("403", "credentials")] {
        scene.replace("fault", fault);
        await_that(fault, || {
            agent.exporter("pyroscope")["reason"].as_str().unwrap().contains(&format!("fault {fault}"))
        });
        assert!(agent.exporter("pyroscope")["cure"].as_str().unwrap().contains(cure));
    }
    let missed = scene.stored_windows();
    assert!(fronts.iter().all(|front| front.lines().len() < missed.len() / 2), "it doesn't probe slowly");
    scene.replace("fault", "");
    await_empty_queues(&agent);
    assert!(EXPORTERS.iter().all(|exporter| agent.exporter(exporter)["rejected"] == 0));
    assert!([0, 2].iter().all(|&nth| backends[nth].windows().is_superset(&missed)));
}

#[test]
fn memory_stays_flat_through_every_fault_and_a_full_queue_drops_its_oldest() {
    needs!("root", "curl", prepared("backends"));
    let scene = Scene::with(&["sleeper"]);
    let target = scene.shell("for n in {1..100}; do OTEL_SERVICE_NAME=s$n sleeper 1 900000000 & done; wait").start();
    // These make each push some 400 KB, so that one that stayed in memory would show.
    let labels: Vec<_> = (0..12).map(|nth| format!("filler{nth}: {}", "x".repeat(250))).collect();
    let settings = format!("labels: {{{}}}\ndelivery: {{max_size: 4MiB, stagger: false}}", labels.join(", "));
    let backends = backends(&scene);
    let _fronts = fronts(&scene, &backends, &settings);
    let agent = start(&scene, &target);
    let mebibytes_after = |faults: &[&str]| {
        let mut least = f64::MAX;
        for fault in faults {
            scene.replace("fault", fault);
            for _ in 0..4 {
                std::thread::sleep(Duration::from_secs(1));
                least = least.min(agent.process.anonymous_kib() as f64 / 1024.0);
            }
        }
        least
    };
    mebibytes_after(&["400", "hang"]);
    let before = mebibytes_after(&["503"]);
    mebibytes_after(&["400", "partial", "413 200000", "429 1", "reset", "hang", "hang", "hang"]);
    let (after, push) = (mebibytes_after(&["503"]), agent.exporter("pyroscope"));
    println!("{before} MiB, then {after} MiB; {push}");
    assert!(after < before + 2.0);
    assert!(
        push["dropped"].as_u64() > Some(5) && (3 << 20..=4 << 20).contains(&push["queued_bytes"].as_u64().unwrap())
    );
    assert!(scene.run("echo size $(du -sk data/queue/pyroscope | cut -f1)").figure("size") <= 4096.0 + 700.0);
    assert!(agent.process.stderr().contains("the queue is full"));
}

#[test]
fn after_sixty_windows_of_outage_and_two_kills_every_window_arrives_and_fresh_ones_first() {
    needs!("root", "curl", prepared("backends"));
    let (scene, target) = sleeping();
    let (otlp, push) = (free_address(), free_address());
    let destinations =
        format!("otlp: {{endpoint: 'http://{otlp}', protocol: grpc}}\npyroscope: {{url: 'http://{push}'}}");
    scene.write("settings", format!("{destinations}\ndelivery: {{catch_up: 10}}"));
    let mut agent = start(&scene, &target);
    for windows in [29, 29] {
        agent.await_windows(windows);
        agent.process.signal(Signal::KILL);
        agent.process.wait();
        agent = start(&scene, &target);
    }
    agent.await_windows(2);
    let (missed, back) = (scene.stored_windows(), Instant::now());
    assert!(missed.len() >= 60);

    let servers = [Server::collector_with(&scene, &otlp, "grpc", ""), Server::pyroscope(&scene, &push)];
    await_that("they have all", || {
        std::thread::sleep(Duration::from_millis(500));
        servers.iter().all(|server| server.windows().is_superset(&missed))
    });
    assert!(back.elapsed() > Duration::from_secs(5), "the backlog came faster than ten windows a second");
    agent.process.terminate().ok();
    let stored = scene.report("data --type offcpu");
    for server in servers {
        let lines = server.lines();
        let samples = || lines.iter().filter(|line| line["type"] == "off_cpu");
        assert!(samples().next().unwrap()["start"].as_u64().as_ref() >= missed.last());
        // A kill between the queue and the store leaves a window in the queue alone.
        let total = Stacks::received(
            samples().filter(|line| scene.stored_windows().contains(&line["start"].as_u64().unwrap())),
        );
        assert_eq!(total.under("napper;nap"), stored.under("napper;nap"));
    }
}

#[test]
fn a_hung_destination_delays_no_other_and_credentials_rotate() {
    needs!("root", "curl", prepared("backends"));
    let (scene, target) = sleeping();
    let hung = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let backend = Server::pyroscope(&scene, &free_address());
    let front = backend.faulty(&scene);
    scene.write("password", "\u{feff}sesame\r\n");
    scene.write("headers", "X-Key: barley\r\n\r\n");
    let login = "tenant: team, username: 1234, password_file: password, headers_file: headers";
    let otlp = format!("otlp: {{endpoint: 'http://{}', timeout: 10m}}", hung.local_addr().unwrap());
    scene.write("settings", format!("{otlp}\npyroscope: {{url: '{}', {login}}}", front.url()));
    let agent = start(&scene, &target);
    let await_headers = |expected: [&str; 3]| {
        let has = |request: &Value| {
            ["Authorization", "X-Key", "X-Scope-Orgid"].map(|name| &request["headers"][name][0]) == expected
        };
        await_that(expected[0], || front.lines().iter().any(has));
    };
    await_headers(["Basic MTIzNDpzZXNhbWU=", "barley", "team"]);
    scene.replace("password", "millet");
    scene.replace("headers", "X-Key: oats");
    await_headers(["Basic MTIzNDptaWxsZXQ=", "oats", "team"]);
    await_that("more windows arrive", || backend.windows().len() >= 4);
    assert!(agent.exporter("otlp_profiles")["queued_bytes"].as_u64() > Some(0));
    assert!(agent.process.terminate().ok().stderr.contains("bytes wait on disk"));
}

#[test]
fn a_server_that_isnt_trusted_gets_nothing_until_its_authority_is() {
    needs!("root", "curl", "openssl", prepared("backends"));
    let (scene, target) = sleeping();
    scene.certify("ca", "server");
    scene.certify("trusted", "other");
    let server =
        Server::collector_with(&scene, &free_address(), "grpc", "tls: {cert_file: server.pem, key_file: server.key}");
    let otlp = format!("endpoint: 'https://{}', protocol: grpc, tls: {{ca_file: trusted.pem}}", server.address);
    scene.write("settings", format!("otlp: {{{otlp}}}"));
    let mut agent = start(&scene, &target);
    agent.process.await_words("invalid peer certificate");
    let waiting = scene.stored_windows();
    assert!(server.lines().is_empty());
    scene.replace("trusted.pem", &scene.read("ca.pem"));
    await_that("it arrives", || !server.windows().is_empty() && server.windows().is_superset(&waiting));
}
