//! Services that handle two kinds of request at once, as a real Collector sees them.

use crate::support::*;
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const KINDS: [&str; 2] = ["search", "checkout"];
/// The sampled time of each handler, which is 150 samples.
const ENOUGH: f64 = 0.75 * SECOND;

/// Requests come until it is dropped.
struct Demand<'a>(&'a AtomicBool);

impl Drop for Demand<'_> {
    fn drop(&mut self) {
        self.0.store(false, Relaxed);
    }
}

/// Gives each request's ids, as the service told them, with its kind.
fn send_requests(address: &str, kind: &'static str, goes_on: &AtomicBool) -> Vec<(String, &'static str)> {
    let client = std::net::TcpStream::connect(address).unwrap();
    let mut answers = BufReader::new(&client).lines();
    let request = || {
        goes_on.load(Relaxed).then(|| (&client).write_all(format!("{kind}\n").as_bytes()).unwrap())?;
        Some((answers.next().unwrap().unwrap(), kind))
    };
    std::iter::from_fn(request).collect()
}

fn is_in(sample: &Value, function: &str) -> bool {
    sample["stack"].as_array().unwrap().iter().any(|frame| frame["name"].as_str().unwrap().starts_with(function))
}

fn weight<'a>(samples: impl Iterator<Item = &'a &'a Value>) -> u64 {
    samples.map(|sample| sample["values"][0].as_u64().unwrap()).sum()
}

/// `functions` are the two handlers, and the one in which a checkout blocks. Gives what the Collector received.
fn check(scene: &Scene, program: &str, functions: [&str; 3]) -> Vec<Value> {
    let collector = Server::collector(scene, "http");
    let mut service = scene.shell(program).start();
    let address = service.await_words("listening on ");
    scene.write("settings", "capture: {wakers: false, wait_stacks_per_second: 50}");
    let flags = format!("--config settings --interval 1s -F 199 --otlp-endpoint {}", collector.url());
    let agent = Agent::start(scene, &format!("{flags} -p {}", service.pid()));

    let goes_on = AtomicBool::new(true);
    let requests: BTreeMap<_, _> = std::thread::scope(|scope| {
        let (demand, address, goes_on) = (Demand(&goes_on), &address, &goes_on);
        let clients = [0, 1, 0, 1].map(|nth| scope.spawn(move || send_requests(address, KINDS[nth], goes_on)));
        let sampled = |selector: &str| {
            std::thread::sleep(std::time::Duration::from_millis(200));
            let stacks = agent.history(&format!("selector={selector}")).0;
            let under = |handler| stacks.iter().filter(|it| it.0.contains(handler)).map(|it| it.1).sum::<f64>();
            [under(functions[0]), under(functions[1])]
        };
        await_that("a sample has a link", || sampled("span_id!=%22%22") != [0.0; 2]);
        let before = sampled("");
        await_that("both handlers have samples", || {
            sampled("").iter().zip(before).all(|(now, then)| now - then >= ENOUGH)
        });
        drop(demand);
        clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
    });
    assert_eq!(agent.metrics().sum("sojourn_agent_lost_total", "span_source"), 0.0);
    agent.process.terminate().ok();

    let kind_of = |sample: &Value| sample["link"].as_str().and_then(|ids| requests.get(ids)).copied();
    let received = collector.lines();
    // The agent needs a moment to find a process's spans. So the count begins after the first window that has one.
    let first = received.iter().filter(|line| line["link"].is_string()).map(|it| it["start"].as_u64()).min().unwrap();
    let counted = |function| received.iter().filter(move |it| it["start"].as_u64() > first && is_in(it, function));
    let on_cpu = |handler| Vec::from_iter(counted(handler).filter(|it| it["type"] == "samples"));
    let blocked = Vec::from_iter(counted(functions[2]).filter(|it| it["attributes"]["reason"] == "sleep"));
    let groups = [on_cpu(functions[0]), on_cpu(functions[1]), blocked];
    for ((samples, kind), function) in groups.iter().zip([KINDS[0], KINDS[1], KINDS[1]]).zip(functions) {
        let (right, all) = (weight(samples.iter().filter(|it| kind_of(it) == Some(kind))), weight(samples.iter()));
        let spans = BTreeSet::from_iter(samples.iter().filter_map(|sample| sample["link"].as_str())).len();
        println!("{program}, {function}: {right} of {all} carry one of {spans} spans of that kind");
        assert!(right as f64 >= 0.99 * all as f64 && spans > 3, "{function}: {right} of {all}, in {spans} spans");
        assert!(samples.iter().all(|sample| sample["link"].is_null() || kind_of(sample) == Some(kind)), "{function}");
    }
    let idle =
        Vec::from_iter(received.iter().filter(|line| line["attributes"]["idle"] == "true" && line["kind"] == "sample"));
    assert!(!idle.is_empty() && idle.iter().all(|sample| sample["link"].is_null()));
    assert!(
        received.iter().all(|line| line["resource"]["span_id"].is_null() && line["attributes"]["span_id"].is_null())
    );

    let sleeps = received
        .iter()
        .filter(|line| line["attributes"]["syscall"].as_str().is_some_and(|it| it.ends_with("nanosleep")));
    let exemplars = Vec::from_iter(sleeps.filter_map(|point| point["exemplars"].as_array()).flatten());
    assert!(
        exemplars.iter().any(|it| kind_of(it) == Some("checkout") && it["value"].as_f64() >= Some(0.02)),
        "{exemplars:?}"
    );
    received
}

#[test]
fn a_stripped_tokio_service_has_each_requests_span_on_its_samples() {
    // `cargo test --workspace` builds it.
    let example = Path::new(env!("CARGO_BIN_EXE_sojourn")).with_file_name("examples/shop");
    needs!("root", "curl", "objcopy", prepared("backends"), &example);
    let scene = Scene::new();
    // Only the names come from the debug file.
    let names = format!("objcopy --strip-debug '{}' shop.debug", example.display());
    scene.run(&format!("{names} && objcopy --strip-all --add-gnu-debuglink shop.debug shop.debug shop")).ok();
    let received = check(&scene, "shop", ["shop::search", "shop::checkout", "shop::charge_card"]);
    for resource in received.iter().filter(|line| line["link"].is_string()).map(|sample| &sample["resource"]) {
        assert_eq!([&resource["service.name"], &resource["service.version"]], ["tokio-shop", "1.4"]);
    }
}

fn check_go(go: &Path, variables: &str, flags: &str) {
    let (scene, source) = (Scene::new(), workload("traced.go"));
    let build = format!("env -u GOROOT GOTOOLCHAIN=local {variables} '{}' build {flags} -o traced", go.display());
    scene.run(&format!("{build} '{}'", source.display())).ok();
    let received = check(&scene, "traced", ["main.search", "main.checkout", "main.chargeCard"]);
    // This wait never ends, and its goroutine tells of no trace.
    let last = received.iter().rfind(|line| {
        line["attributes"]["reason"] == "lock" && line["kind"] == "sample" && is_in(line, "main.awaitLock")
    });
    assert_eq!(last.unwrap()["link"], " 0303030303030303");
}

#[test]
fn a_service_of_the_oldest_go_has_each_requests_span_on_its_samples() {
    let go = prepared("go-oldest/bin/go");
    needs!("root", "curl", prepared("backends"), &go);
    check_go(&go, "CGO_ENABLED=0", "-ldflags='-s -w'");
}

#[test]
fn a_service_of_the_newest_go_has_each_requests_span_on_its_samples() {
    let go = newest_go();
    needs!("root", "curl", prepared("backends"), &go);
    check_go(&go, "CGO_ENABLED=0", "-ldflags='-s -w'");
}
