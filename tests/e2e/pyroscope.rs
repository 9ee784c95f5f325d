//! A whole Pyroscope, asked through its query API. `make test-pyroscope URL=…` runs this.

use crate::backends::{LOAD, deliver};
use crate::support::*;
use serde_json::{Value, json};
use std::time::{SystemTime, UNIX_EPOCH};

const CPU: &str = "process_cpu:cpu:nanoseconds:cpu:nanoseconds";
const OFF_CPU: &str = "off_cpu:off_cpu:nanoseconds::";

fn milliseconds() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as u64
}

/// The flame graph's stacks, each with its own time.
fn query(scene: &Scene, url: &str, kind: &str, selector: &str) -> Stacks {
    let (start, end) = (milliseconds() - 600_000, milliseconds());
    scene.write(
        "query",
        json!({"profileTypeID": kind, "labelSelector": selector, "start": start, "end": end}).to_string(),
    );
    let route = "querier.v1.QuerierService/SelectMergeStacktraces";
    let answer = scene
        .run(&format!("curl -sS --fail-with-body --noproxy '*' -H 'X-Scope-OrgID: team' --json @query {url}/{route}"));
    let graph = &serde_json::from_str::<Value>(&answer.ok().stdout).unwrap()["flamegraph"];
    // A bar is its distance from the one before, its width, its own time and its name.
    let (mut stacks, mut parents) = (Vec::new(), vec![(0, String::new())]);
    for level in graph["levels"].as_array().into_iter().flatten().skip(1) {
        let values: Vec<u64> =
            level["values"].as_array().unwrap().iter().map(|it| it.as_str().unwrap().parse().unwrap()).collect();
        let (mut bars, mut left) = (Vec::new(), 0);
        for bar in values.chunks(4) {
            left += bar[0];
            let (_, parent) = parents.iter().rfind(|(start, _)| *start <= left).unwrap();
            let stack = format!("{parent};{}", graph["names"][bar[3] as usize].as_str().unwrap());
            stacks.push((stack[1..].to_owned(), bar[2] as f64));
            bars.push((left, stack));
            left += bar[1];
        }
        parents = bars;
    }
    Stacks(stacks)
}

fn server_url() -> String {
    std::env::var("TEST_PYROSCOPE").expect("TEST_PYROSCOPE must be the server's URL")
}

/// The settings for each way to send to it.
fn protocols(url: &str) -> [String; 3] {
    let otlp = |protocol| {
        format!("otlp: {{endpoint: '{url}', tenant: team, protocol: {protocol}, metrics: {{enabled: false}}}}")
    };
    [format!("pyroscope: {{url: '{url}', tenant: team}}"), otlp("http/protobuf"), otlp("grpc")]
}

/// It compacts a tenant's segments as more arrive. The second job from now is of later ones than any so far.
fn await_compaction(scene: &Scene, url: &str) {
    let curl = "curl -sS --fail-with-body --noproxy '*' -H 'X-Scope-OrgID: team'";
    let jobs = || {
        let metrics = Metrics(scene.run(&format!("{curl} {url}/metrics")).ok().stdout);
        metrics.sum_or_zero("pyroscope_compaction_worker_jobs_completed_total", r#"level="0""#)
    };
    let before = jobs();
    await_that("it has compacted", || {
        scene.run(&format!("{curl} -d 'main 1' '{url}/ingest?name=filler'")).ok();
        jobs() >= before + 2.0
    });
}

#[test]
#[ignore = "it needs a Pyroscope server: make test-pyroscope URL=http://127.0.0.1:4040"]
fn a_real_pyroscope_has_all_of_a_large_profile_with_ten_added_labels_after_compaction() {
    needs!("root", "curl");
    let (url, mut trials) = (server_url(), Vec::new());
    for settings in protocols(&url) {
        let (scene, trial) = (Scene::with(&["maze"]), milliseconds());
        let others: String = (1..10).map(|nth| format!(", label{nth}: x")).collect();
        scene.write("settings", format!("{settings}\nlabels: {{trial: {trial}{others}}}"));
        let target = scene.start_behind_gate("OTEL_RESOURCE_ATTRIBUTES=service.version=7 exec maze 15000");
        let agent = Agent::start(&scene, &format!("--config settings --interval 20s -F 999 -p {}", target.pid()));
        scene.open_gate();
        target.wait().ok();
        agent.await_windows(1);
        let exporter = if settings.starts_with("otlp") { "otlp_profiles" } else { "pyroscope" };
        await_that("all is sent", || agent.exporter(exporter)["queued_bytes"] == 0);
        println!("{settings}\n{}", agent.exporter(exporter));
        agent.process.terminate().ok();
        trials.push((trial, scene.report(r#"data --selector 'service_name="maze"'"#).total()));
    }
    let scene = Scene::with(&[]);
    await_compaction(&scene, &url);
    let theirs = |trial, labels| query(&scene, &url, CPU, &format!(r#"{{trial="{trial}",{labels}}}"#)).total();
    // The dashboard selects by the version.
    let selectors = [r#"service_name="maze""#, r#"service_name="maze",service_version="7""#];
    let found = Vec::from_iter(trials.iter().map(|(trial, _)| selectors.map(|labels| theirs(trial, labels))));
    assert_eq!(found, Vec::from_iter(trials.iter().map(|&(_, stored)| [stored; 2])));
}

#[test]
#[ignore = "it needs a Pyroscope server: make test-pyroscope URL=http://127.0.0.1:4040"]
fn a_real_pyroscope_returns_the_flame_graphs_and_totals_over_push_and_otlp() {
    needs!("root", "curl");
    let url = server_url();
    for settings in protocols(&url) {
        println!("{settings}");
        let (scene, trial) = (Scene::with(&["split", "sleeper", "opens"]), milliseconds());
        let outcome = deliver(&scene, LOAD, "", &format!("{settings}\nlabels: {{trial: {trial}}}"));
        for (kind, ours, labels, chain) in [
            (CPU, "cpu", r#"service_name="split""#, "_start;*;main;heavy;spin"),
            (OFF_CPU, "offcpu", r#"service_name="sleeper",reason="sleep""#, "napper;nap"),
        ] {
            let stored = scene.report(&format!("data --type {ours} --selector '{labels}'"));
            let theirs = || query(&scene, &url, kind, &format!(r#"{{trial="{trial}",{labels}}}"#));
            await_that("it answers", || theirs().total() > 0.0);
            await_that("it has all", || theirs().total() >= stored.total());
            let theirs = theirs();
            assert_eq!([theirs.total(), theirs.under(chain)], [stored.total(), stored.under(chain)], "{theirs:?}");
            if kind == CPU {
                outcome.assert_sampled(theirs.total(), 0.05);
                theirs.assert_share(chain, 0.66..0.74);
            } else {
                assert_near("off-CPU time", theirs.under(chain), outcome.figure("off_cpu_ns"), 0.03);
            }
        }
    }
}
