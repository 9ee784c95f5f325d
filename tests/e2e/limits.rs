//! Clients and files that ask for too much.

use crate::support::*;
use std::io::{Read, Write};
use std::net::TcpStream;

struct Served {
    agent: Agent,
    _target: Background,
    _scene: Scene,
}

impl Served {
    fn start() -> Self {
        let scene = Scene::new();
        let target = scene.shell("sleep 999").start();
        let agent = Agent::start(&scene, &format!("--signals cpu -p {}", target.pid()));
        Self { agent, _target: target, _scene: scene }
    }

    fn send(&self, request: &str) -> TcpStream {
        let mut stream = TcpStream::connect(self.agent.url.trim_start_matches("http://")).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        // It may be refused halfway.
        let _ = stream.write_all(request.as_bytes());
        stream
    }
}

fn request(path: &str, headers: &str) -> String {
    format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n")
}

/// All that comes until the agent closes the connection.
fn rest(mut stream: TcpStream) -> String {
    let mut answer = Vec::new();
    if let Err(error) = stream.read_to_end(&mut answer) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    String::from_utf8_lossy(&answer).into_owned()
}

const CLOSE: &str = "Connection: close\r\n";

#[test]
fn a_request_past_a_limit_is_refused_and_its_body_is_never_read() {
    needs!("root");
    let served = Served::start();
    let cookie = |kibibytes: usize| format!("{CLOSE}Cookie: {}\r\n", "a".repeat(kibibytes << 10));
    let bomb = "Content-Encoding: gzip\r\nContent-Length: 999999999999\r\n";
    for (request, expected) in [
        (request("/healthz", &cookie(47)), "200 OK"),
        (request("/healthz", &cookie(49)), "431 Request"),
        (request("/healthz", bomb), "200 OK"),
        (request("/healthz", bomb).replace("GET", "POST"), "405 Method"),
        (request(&format!("/api/v1/profile?selector={}", "a".repeat(4097)), CLOSE), "at most 4096 bytes"),
        (request(&format!("/page/profile?selector={}", "a=%27b%27,".repeat(33)), CLOSE), "at most 32 terms"),
    ] {
        let answer = rest(served.send(&request));
        assert!(answer.contains(expected), "{request:.99} got {answer:.999}");
    }
}

#[test]
fn clients_that_stall_are_few_and_then_closed() {
    needs!("root", "curl");
    let served = Served::start();
    let stalled: Vec<_> = (0..64).map(|_| served.send("GET /healthz HTTP/1.1\r\nHo")).collect();
    assert_eq!(rest(served.send(&request("/healthz", CLOSE))), "");
    let elsewhere = format!("curl -sS --noproxy '*' --interface 127.0.0.2 {}/healthz", served.agent.url);
    assert_eq!(Scene::new().run(&elsewhere).ok().stdout, "ok\n");
    stalled.into_iter().for_each(|stream| drop(rest(stream)));
    served.agent.body("/healthz");
}

#[test]
fn scrapes_that_nobody_reads_hold_only_a_few_answers_and_not_for_long() {
    needs!("root", "curl");
    let served = Served::start();
    // So many that the answers don't fit the kernel's buffers.
    let deaf: Vec<_> = (0..8).map(|_| served.send(&request("/metrics", "").repeat(2000))).collect();
    await_that("scrapes are refused", || served.agent.get("/metrics").0 == 429);
    served.agent.body("/healthz");
    drop(deaf);
    await_that("scrapes are answered", || served.agent.get("/metrics").0 == 200);
}

#[test]
fn a_flood_of_requests_is_paced() {
    needs!("root");
    let served = Served::start();
    let began = std::time::Instant::now();
    let flood = served.send(&(request("/readyz", "").repeat(1999) + &request("/readyz", CLOSE)));
    assert_eq!(rest(flood).matches("200 OK").count(), 2000);
    // A lower bound, which no slow machine can break.
    assert!(began.elapsed().as_secs() >= 2);
}

#[test]
fn a_query_ends_when_its_client_leaves() {
    needs!("root", "curl");
    let scene = Scene::new();
    let last = (std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() - FIRST_WINDOW) / 10 - 3;
    crowded_store(&scene, last);
    // So many that reading them all would outlast the test's timeout.
    (1..8000)
        .for_each(|ago| std::fs::hard_link(scene.path(&cpu_file(last)), scene.path(&cpu_file(last - ago))).unwrap());
    let target = scene.shell("sleep 999").start();
    scene.write("settings", "store: {max_size: 100GiB}");
    let agent = Agent::start(&scene, &format!("--config settings --signals cpu -p {}", target.pid()));
    let ask = format!("curl -s --noproxy '*' '{}/api/v1/profile?from=-24h'", agent.url);
    let clients = [(); 4].map(|()| scene.shell(&ask).start());
    let is_busy = || agent.get("/api/v1/profile?from=-1s").0 == 429;
    let mut more = Vec::new();
    await_that("all places are taken", || {
        // One may have been turned away for this very question.
        more.push(scene.shell(&ask).start());
        is_busy()
    });
    drop((clients, more));
    await_that("they are free again", || !is_busy());
}

#[test]
fn a_bomb_is_refused_in_little_memory() {
    needs!("gzip");
    let scene = Scene::new();
    scene.write("parts", [0x12, 0].repeat(1 << 19));
    let pack = "head -c 1M /dev/zero | gzip >zeros.1; gzip <parts >parts.1";
    scene
        .run(&format!("{pack}; cat $(yes zeros.1 | head -n 9999) >zeros; cat $(yes parts.1 | head -n 63) >parts"))
        .ok();
    scene.write("deep", format!("labels: {}", "[".repeat(99_999)));
    scene.write("aliases", "labels: &a {a: b}\nrelabel: [*a, *a]\n");
    for (command, code, cause) in [
        ("report zeros", 1, "more than 64 MiB"),
        ("report - </dev/zero", 1, "more than 64 MiB"),
        ("diff parts parts", 1, "more than 256 MiB of memory"),
        ("config check /dev/zero", 2, "more than 1 MiB"),
        ("config check deep", 2, "deep"),
        ("config check aliases", 2, "alias"),
    ] {
        scene.run(&format!("ulimit -d 500000; sojourn {command}")).fails(code, cause);
    }
}
