//! The listener as its clients meet it: a real Prometheus, TLS, and the token.

use crate::support::*;

const SLEEPS: &str = r#"{syscall="clock_nanosleep"}"#;

/// An agent that demands TLS and the token `sesame` of everyone.
fn guarded(scene: &Scene, pid: &str) -> Agent {
    scene.certify("ca", "server");
    scene.write("token", "sesame\n");
    let tokens = "token_file: token, token_on_loopback: true, token_for_metrics: true";
    scene.write("settings", format!("http: {{{tokens}, tls: {{cert_file: server.pem, key_file: server.key}}}}"));
    Agent::start(scene, &format!("--config settings --interval 1s -p {pid}"))
}

#[test]
fn a_real_prometheus_scrapes_native_histograms_and_finds_the_99th_percentile() {
    needs!("root", "prometheus", "curl");
    let scene = Scene::with(&["latencies"]);
    let target = scene.start_behind_gate("exec latencies");
    let agent = Agent::start(&scene, &format!("--interval 1s -p {}", target.pid()));
    scene.open_gate();
    let outcome = target.wait().ok();
    agent.await_window();

    let server = Prometheus::start(&scene, &agent.url, Prometheus::NATIVE, Prometheus::native_job());
    let sleeps = format!("sojourn_syscall_duration_seconds{SLEEPS}");
    await_that("it has scraped", || server.query(&format!("histogram_count({sleeps})")) == Some(1000.0));
    let p99 = server.query(&format!("histogram_quantile(0.99,{sleeps})")).unwrap();
    assert_near("p99", p99 * SECOND, outcome.figure("p99_ns"), 0.1);
    assert!(server.query(r#"sojourn_offcpu_seconds_total{reason="sleep"}"#) > Some(1.0));
}

/// Those of a page of the manual, for `nanosleep` and over the last minute.
fn documented_queries(page: &str) -> Vec<String> {
    let text = std::fs::read_to_string(in_checkout(page)).unwrap();
    let queries = text.split("```promql\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    queries.map(|query| query.replace("fsync", "clock_nanosleep").replace("[5m]", "[1m]")).collect()
}

#[test]
fn a_real_prometheus_sees_all_of_a_short_job_and_the_length_of_one_slow_call() {
    needs!("root", "prometheus", "curl");
    let scene = Scene::with(&["opens", "sleeper"]);
    let target = scene.start_behind_gate("env -u LD_LIBRARY_PATH opens; sleeper 1 5000000; read -r <&3");
    let agent = Agent::start(&scene, &format!("--interval 1s -p {}", target.pid()));
    // Each has an address of its own in a cluster.
    let jobs = ["scrape_timeout: 1s".into(), format!("scrape_timeout: 999ms, {}", Prometheus::native_job())];
    let servers = [("", &jobs[0]), (Prometheus::NATIVE, &jobs[1])]
        .map(|(flags, job)| Prometheus::start(&scene, &agent.url, flags, job));
    servers
        .iter()
        .for_each(|server| await_that("it scrapes", || server.query("sojourn_agent_windows_total") > Some(0.0)));
    scene.open_gate();
    let [p99] = &documented_queries("docs/outputs.md")[..] else { panic!() };
    for (server, tolerance) in servers.iter().zip([0.6, 0.1]) {
        await_that("the call has ended", || server.query(p99).is_some_and(f64::is_finite));
        assert_near("p99", server.query(p99).unwrap(), 5.0, tolerance);
        // Prometheus goes on with the slope for half a scrape interval at the end.
        let errors =
            server.query(r#"increase(sojourn_syscall_errors_total{service_name="opens",syscall="openat"}[1m])"#);
        assert!(errors.is_some_and(|errors| (300.0..370.0).contains(&errors)), "{errors:?}");
        assert!(server.query(r#"increase(sojourn_cpu_seconds_total{service_name="opens"}[1m])"#) > Some(0.0));
        assert_eq!(server.query(r#"max(resets({__name__="sojourn_syscall_errors_total"}[1m]))"#), Some(0.0));
        let others = ["docs/signals.md", "docs/guide.md"].map(documented_queries);
        assert!(others.iter().all(|queries| !queries.is_empty()));
        others.iter().flatten().for_each(|query| drop(server.values(query)));
    }
}

#[test]
fn profiles_are_only_for_root_whoever_started_it_its_group_and_the_token() {
    needs!("root", "curl", "setpriv");
    let scene = Scene::new();
    let target = scene.shell("sleep 999").start();
    let ask = |url: &str, flags: &str| {
        scene.run(&format!("{AS_NOBODY} curl -s --noproxy '*' -w '%{{http_code}}' {flags} {url}")).ok().stdout
    };
    scene.write("token", "sesame");
    for (variables, flags, status) in [
        ("", "", "403"),
        ("SUDO_UID=1234", "", "403"),
        ("SUDO_UID=65534", "", "200"),
        ("SOJOURN_HTTP_GROUP=$(id -gn 65534)", "", "200"),
        ("SOJOURN_HTTP_TOKEN_FILE=token", "", "401"),
        ("SOJOURN_HTTP_TOKEN_FILE=token", "--oauth2-bearer sesame", "200"),
    ] {
        let run = format!("sojourn run --listen 127.0.0.1:0 --data-dir data --signals cpu -p {}", target.pid());
        let agent = Agent::from_line(&scene, &format!("exec env -u SUDO_UID {variables} {run}"));
        for route in ["api/v1/profile?format=folded", "api/v1/status", "api/v1/labels", "page/source"] {
            let answer = ask(&format!("{}/{route}", agent.url), flags);
            assert!(answer.ends_with(status), "{variables} {route}: {answer}");
            assert_eq!(answer.contains("usermod -aG sojourn-readers"), status != "200", "{answer}");
            agent.body(&format!("/{route}"));
        }
        assert!(ask(&format!("{}/metrics", agent.url), "").ends_with("200"));
    }
    scene.write("stacks", "main 1");
    let mut page = scene.shell("exec env -u SUDO_UID sojourn report stacks --serve").start();
    let url = page.await_words("serving at ") + "/page/profile";
    assert!(ask(&url, "").ends_with("not for user 65534\n403") && get(&url, &[]).0 == 200);
}

#[test]
fn a_real_prometheus_scrapes_openmetrics_with_tls_and_the_token() {
    needs!("root", "prometheus", "curl", "openssl");
    let scene = Scene::with(&["sleeper"]);
    let target = scene.start_behind_gate(r#"OTEL_SERVICE_NAME='a"b\c' exec sleeper 50 20000"#);
    let agent = guarded(&scene, &target.pid());
    scene.open_gate();
    let server = Prometheus::start(
        &scene,
        &agent.url,
        "",
        "tls_config: {ca_file: ca.pem}, authorization: {credentials_file: token}",
    );
    let count = r#"sojourn_syscall_duration_seconds_count{syscall="clock_nanosleep",service_name=`a"b\c`}"#;
    await_that("it has scraped", || server.query(count) == Some(50.0));
    // The middle of the classic bucket that holds 20 ms.
    let median = server.query(&format!("histogram_quantile(0.5,sojourn_syscall_duration_seconds_bucket{SLEEPS})"));
    assert_near("the median", median.unwrap(), (0.015625 + 0.03125) / 2.0, 0.1);

    let curl =
        "curl -sS --noproxy '*' --cacert ca.pem --oauth2-bearer sesame -H 'Accept: application/openmetrics-text'";
    assert!(scene.run(&format!("{curl} {}/metrics", agent.url)).ok().stdout.ends_with("# EOF\n"));
}

#[test]
fn the_token_and_the_certificate_rotate_and_a_stalled_client_holds_up_nobody() {
    needs!("root", "curl", "openssl");
    let scene = Scene::with(&["sleeper"]);
    let target = scene.shell("sleeper 1 600000000").start();
    let agent = guarded(&scene, &target.pid());
    let _stalled = std::net::TcpStream::connect(agent.url.trim_start_matches("https://")).unwrap();
    let statuses = |authority: &str, token: &str| {
        let curl =
            format!("curl -s --noproxy '*' -w '%{{http_code}} ' --cacert {authority}.pem --oauth2-bearer {token}");
        let routes = ["healthz", "metrics", "api/v1/status"].map(|route| format!("-o /dev/null {}/{route}", agent.url));
        scene.run(&format!("{curl} {}", routes.join(" "))).stdout
    };
    assert_eq!([statuses("ca", "sesame"), statuses("ca", "wrong")], ["200 200 200 ", "200 401 401 "]);

    scene.write("token", "\u{feff}barley\r\n");
    scene.write("server.key", "half written");
    assert_eq!([statuses("ca", "barley"), statuses("ca", "sesame")], ["200 200 200 ", "200 401 401 "]);
    scene.certify("next", "server");
    assert_eq!([statuses("next", "barley"), statuses("ca", "barley")], ["200 200 200 ", "000 000 000 "]);

    let report = format!("{} --type offcpu --ca-file next.pem", agent.url);
    await_that("a window closes", || scene.report(&format!("{report} --token-file token")).under("nap") > 0.0);
    scene.run(&format!("sojourn report {report}")).fails(1, "401");
    scene.write("token", "");
    assert_eq!(statuses("next", "barley"), "200 503 503 ");
    scene.run(&format!("sojourn run --config settings -p {}", target.pid())).fails(2, "http.token_file");
}
