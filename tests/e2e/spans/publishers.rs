//! Each way in which a C program can hold the thread context, and each place where its spans then show.

use crate::support::*;

/// A selector for the workload's span with this number, or for none.
pub fn span(number: u8) -> String {
    let [trace, span] = [(16 * number, 16), (number, 8)].map(|(byte, count)| format!("{byte:02x}").repeat(count));
    if number == 0 { r#"span_id="""#.into() } else { format!(r#"trace_id="{trace}",span_id="{span}""#) }
}

fn build_program(scene: &Scene, compiler: &str, output: &str, flags: &str) {
    let export = format!("-Wl,--export-dynamic-symbol=otel_thread_ctx_v1 '{}'", workload("span_library.c").display());
    scene.build(compiler, "spans.c", output, &format!("{export} {flags}"));
}

/// The pprof file `name` has the agent's next second.
fn take(scene: &Scene, agent: &Agent, kind: &str, name: &str) {
    scene
        .run(&format!("curl -sSf --noproxy '*' -o {name} '{}/debug/pprof/profile?seconds=1&type={kind}'", agent.url))
        .ok();
}

#[test]
fn every_model_of_thread_local_storage_is_read_with_glibc_and_with_musl() {
    needs!("root", "curl", "musl-gcc");
    let (scene, mut lines) = (Scene::new(), Vec::new());
    let models = [
        ("descriptor", "-mtls-dialect=gnu2"),
        ("dynamic", "-mtls-dialect=gnu"),
        ("initial", "-ftls-model=initial-exec"),
    ];
    for compiler in ["gcc", "musl-gcc"] {
        build_program(&scene, compiler, &format!("{compiler}-own"), "");
        lines.push((format!("{compiler}-program"), format!("{compiler}-own"), String::new()));
        scene.build(compiler, "spans.c", &format!("{compiler}-loader"), "");
        // musl loads no library with the last model after the start.
        for (model, flags) in &models[..if compiler == "gcc" { 3 } else { 2 }] {
            let name = format!("{compiler}-{model}");
            scene.build(compiler, "span_library.c", &format!("{name}.so"), &format!("-shared -fPIC -s {flags}"));
            lines.push((name.clone(), format!("{compiler}-loader"), format!("./{name}.so")));
        }
    }
    // glibc gives a descriptor a fixed place while it has room for that.
    let without_room = "env GLIBC_TUNABLES=glibc.rtld.optional_static_tls=0 gcc-loader";
    lines.push(("gcc-late-descriptor".into(), without_room.into(), "./gcc-descriptor.so".into()));
    let commands = lines.iter().map(|(name, program, library)| format!("{program} {name} tls_v1 {library} & "));
    let target = scene.start_behind_gate(&format!("{} wait", String::from_iter(commands)));
    let agent = Agent::start(&scene, &format!("--interval 1s -F 499 --signals cpu,offcpu -p {}", target.pid()));
    scene.open_gate();

    let report = |file: &str, name: &str, more: &str| {
        scene.report(&format!(r#"-i {file} --selector '{{service_name="{name}",{more}}}'"#))
    };
    await_that("each has its name, and the span of the wait that never ends", || {
        take(&scene, &agent, "offcpu", "waits");
        lines.iter().all(|(name, ..)| report("waits", name, &span(3)).total() > 0.0)
    });
    let mut left = Vec::from_iter(lines.iter().map(|(name, ..)| name));
    await_that("each has samples in all its functions", || {
        take(&scene, &agent, "cpu", "cpu");
        left.retain(|name| {
            let [all, first, second, outside] =
                [String::new(), span(1), span(2), span(0)].map(|it| report("cpu", name, &it));
            let expected =
                [("in_first", &first), ("in_second", &second), ("in_invalid", &outside), ("in_none", &outside)];
            for (function, part) in expected {
                assert_eq!(part.under(function), all.under(function), "{name}: {function}");
            }
            expected.iter().any(|(function, _)| all.under(function) == 0.0)
        });
        left.is_empty()
    });
    for (name, ..) in &lines {
        report("waits", name, &format!(r#"{},service_version="2.0",reason="lock""#, span(3)))
            .assert_share("await_lock", NEARLY_ALL);
    }
    assert_eq!(agent.metrics().sum("sojourn_agent_lost_total", "span_"), 0.0);
}

#[test]
fn a_span_has_its_own_profiles_its_exemplar_and_its_labels_in_pyroscope_but_no_idle_wait() {
    needs!("root", "curl", "prometheus", prepared("backends"));
    let scene = Scene::new();
    build_program(&scene, "cc", "spans", "");
    let pyroscope = Server::pyroscope(&scene, &free_address());
    let target = scene.shell("OTEL_SERVICE_NAME=shop spans outranked tlsdesc_v1_dev").start();
    let agent =
        Agent::start(&scene, &format!("--interval 1s -F 499 --pyroscope-url {} -p {}", pyroscope.url(), target.pid()));
    let scrapers = ["exemplar-storage", "exemplar-storage,native-histograms"]
        .map(|features| Prometheus::start(&scene, &agent.url, &format!("--enable-feature={features}"), ""));
    // The first is asked for OpenMetrics, and the second for protobuf.
    for scraper in &scrapers {
        let mut found = Vec::new();
        await_that("Prometheus has an exemplar", || {
            found = scraper
                .exemplars(r#"{__name__=~"sojourn_syscall_duration.*",syscall="clock_nanosleep",service_name="shop"}"#);
            !found.is_empty()
        });
        for exemplar in found {
            assert_eq!(exemplar["labels"], serde_json::json!({"span_id": "05".repeat(8), "trace_id": "50".repeat(16)}));
            assert!(exemplar["value"].as_str().unwrap().parse::<f64>().unwrap() >= 0.02, "{exemplar}");
        }
    }
    let served =
        |kind: &str, selector: &str| agent.history(&format!("type={kind}&selector={}", selector.replace('"', "%22")));
    let expected = [("cpu", 1), ("cpu", 2), ("offcpu", 3), ("offcpu", 5)];
    await_that("the spans have stacks", || {
        expected.iter().all(|&(kind, number)| served(kind, &span(number)).total() > 0.0)
    });
    served("offcpu", &span(5)).assert_share("nap", NEARLY_ALL);
    assert!(!agent.metrics().0.contains("span_id"));
    agent.process.terminate().ok();

    let stored =
        |kind: &str, selector: &str| scene.report(&format!("-i data --idle --type {kind} --selector '{{{selector}}}'"));
    let (first, waits) = (stored("cpu", &span(1)), stored("offcpu", ""));
    assert!(first.under("in_first") > 0.0 && first.under("in_second") + first.under("in_none") == 0.0, "{first:?}");
    assert!(waits.under("await_events") > 0.0 && waits.under("await_job") > 0.0);
    for kind in ["offcpu", "wakeups", "tail"] {
        let stale = stored(kind, &format!(r#"{},reason!~"runqueue|throttled""#, span(4)));
        assert_eq!(stale.under("await_job") + stale.under("await_events;*;do_epoll_wait"), 0.0, "{kind}: {stale:?}");
    }
    // Nor the time in the run queue after such a wait. Now and then the thread is queued without having blocked.
    let queued = |selector: &str| stored("offcpu", selector).under("await_events;*;do_epoll_wait");
    assert!(queued(&span(4)) <= 0.5 * queued(r#"reason="runqueue""#));
    assert!(stored("tail", &span(5)).under("nap") > 0.0);
    let parts = [0, 1, 2, 3, 4, 5].map(|number| stored("wall", &span(number)));
    assert_near("the parts of wall time", parts.iter().map(Stacks::total).sum(), stored("wall", "").total(), 1e-6);
    assert_near("wall time", stored("wall", "").total(), stored("ledger", "").total(), 1e-6);
    assert!(parts[1].under("in_first") > 0.0 && parts[1].under("in_second") == 0.0);
    parts[3].assert_share("await_lock", NEARLY_ALL);

    let pushed = pyroscope.lines_with(|line| line["kind"] == "sample");
    let in_span = |number: &str| {
        Stacks::received(
            pushed.iter().filter(|it| it["type"] == "cpu" && it["attributes"]["span_id"][0] == number.repeat(8)),
        )
    };
    assert_eq!(in_span("01").under("in_first"), first.under("in_first"));
    assert!(pushed.iter().any(|it| it["type"] == "off_cpu" && it["attributes"]["trace_id"][0] == "50".repeat(16)));
    assert!(pushed.iter().all(|it| it["resource"]["span_id"].is_null() && it["resource"]["trace_id"].is_null()));
}

#[test]
fn a_recording_has_spans_and_counts_a_process_whose_schema_is_unknown() {
    needs!("root");
    let scene = Scene::new();
    build_program(&scene, "cc", "spans", "");
    let target = scene.start_behind_gate("spans known tls_v1 & spans future tls_v9 & wait");
    let mut recorder = scene.start_recording(&format!("-F 199 -p {}", target.pid()));
    scene.open_gate();
    recorder.await_words("schema_version is not supported");
    recorder.terminate();
    let linked = |name: &str| scene.report(&format!(r#"--selector '{{service_name="{name}",{}}}'"#, span(2)));
    assert!(linked("known").under("in_second") > 0.0);
    assert_eq!(scene.manifest()["lost"]["span_source"], 1);
    assert!(scene.report(r#"--selector '{service_name="future",span_id=""}'"#).under("in_second") > 0.0);
}
