//! What lies on a profiled stack stays out of all that the agent writes.

use crate::support::*;
use rustix::process::Signal;
use std::{io::Read, os::unix::process::ExitStatusExt, path::Path};

const SECRET: &str = "open-sesame-4711";
/// It is meant to be written, and so shows that the search would find the secret.
const SERVICE: &str = "public-name-4711";

/// Also within any gzip stream that starts anywhere in it.
fn holds(bytes: &[u8], text: &str) -> bool {
    let unpacked = |rest: &[u8]| {
        let mut content = Vec::new();
        flate2::read::GzDecoder::new(rest).read_to_end(&mut content).is_ok() && holds(&content, text)
    };
    let mut rests = (0..bytes.len()).map(|at| &bytes[at..]);
    rests.any(|rest| rest.starts_with(text.as_bytes()) || (rest.starts_with(b"\x1f\x8b\x08") && unpacked(rest)))
}

fn is_found(path: &Path, text: &str) -> bool {
    match std::fs::read_dir(path) {
        Ok(mut entries) => entries.any(|entry| is_found(&entry.unwrap().path(), text)),
        Err(_) => holds(&std::fs::read(path).unwrap(), text),
    }
}

fn keeper() -> (Scene, Background) {
    let scene = Scene::with(&["secret"]);
    let keeper = scene.shell(&format!("SECRET={SECRET} OTEL_SERVICE_NAME={SERVICE} exec secret")).start();
    (scene, keeper)
}

#[test]
fn it_reaches_no_file_no_request_and_no_log() {
    needs!("root", "curl");
    let (scene, keeper) = keeper();
    // Nothing listens there, so each request stays in its queue.
    let backends = format!("--otlp-endpoint http://{0} --pyroscope-url http://{0}", free_address());
    let agent = Agent::start(&scene, &format!("-F 199 --interval 1s {backends} -p {}", keeper.pid()));
    let recorder = scene.start_recording(&format!("--subjects -p {}", keeper.pid()));
    await_that("both kinds of stack were copied", || {
        agent.await_windows(1);
        ["type=cpu", "type=offcpu"].iter().all(|kind| agent.history(kind).under("main;keep") > 0.0)
    });
    scene.write("answers", agent.body("/metrics") + &agent.body("/api/v1/status"));
    scene.write(
        "logs",
        [agent.process, recorder].map(|it| it.terminate().ok()).map(|it| it.stdout + &it.stderr).concat(),
    );

    let queues = ["otlp_profiles", "otlp_metrics", "pyroscope"].map(|name| format!("data/queue/{name}"));
    for place in ["sojourn.data", "data/history", "answers"].into_iter().chain(queues.iter().map(String::as_str)) {
        assert!(is_found(&scene.path(place), SERVICE), "the search is blind in {place}");
    }
    for place in ["sojourn.data", "data", "answers", "logs"] {
        assert!(!is_found(&scene.path(place), SECRET), "it is in {place}");
    }
}

#[test]
fn a_crash_leaves_no_core_dump() {
    needs!("root");
    let (scene, keeper) = keeper();
    let line = format!("sojourn run --listen 127.0.0.1:0 --data-dir data --interval 1s -p {}", keeper.pid());
    let mut shell = scene.shell(&format!("ulimit -c unlimited && exec {line}")).start();
    shell.await_words("listening on ");
    shell.signal(Signal::ABORT);
    let status = shell.wait_for_status();
    assert_eq!((status.signal(), status.core_dumped()), (Some(Signal::ABORT.as_raw()), false));
}
