//! The store and the queues on a disk that fails.

use crate::delivery::{sleeping, start};
use crate::support::*;
use rustix::process::Signal;

#[test]
fn a_full_or_read_only_disk_is_named_and_costs_no_push_and_no_stored_window() {
    needs!("root", "curl", "unshare", "nsenter", prepared("backends"));
    let (scene, target) = sleeping();
    let server = Server::pyroscope(&scene, &free_address());
    let flags = format!("--interval 1s --signals offcpu --pyroscope-url {} -p {}", server.url(), target.pid());
    let run = format!(
        "mount -t tmpfs -o size=2m,ro none disk && exec sojourn run --listen 127.0.0.1:0 --data-dir disk/data {flags}"
    );
    let agent = Agent::from_line(&scene, &format!("mkdir disk && exec unshare --mount sh -c '{run}'"));
    let inside =
        |line: &str| scene.run(&format!("nsenter --mount --wd --target {} sh -c '{line}'", agent.process.pid()));
    let await_pushes = || {
        let before = server.windows().len();
        await_that("pushes go on", || server.windows().len() >= before + 2);
    };
    let await_store =
        |words: &str| await_that(words, || agent.exporter("store")["reason"].as_str().unwrap().contains(words));

    let mut kept = 0.0;
    for (harm, words, cure) in [
        // It starts on a read-only disk.
        ("true", "Read-only file system", "mount -o remount,rw disk"),
        (
            "(while sleep 0.05; do cat /dev/zero >>disk/filler; [ -e enough ] && break; done) &",
            "No space left",
            "touch enough; sleep 0.5; rm disk/filler",
        ),
        ("until mount -o remount,ro disk; do :; done", "Read-only file system", "mount -o remount,rw disk"),
    ] {
        inside(harm).ok();
        await_store(words);
        await_that("the queue notices", || agent.exporter("pyroscope")["disk_problem"].to_string().contains(words));
        await_pushes();
        inside(cure).ok();
        await_store("the last window was stored");
        let stored = agent.history("type=offcpu").under("napper;nap");
        assert!(stored > kept && agent.process.stderr().contains(words));
        kept = stored;
    }
    assert_eq!(inside("find disk/data -perm /077").stdout, "");
    let push = agent.exporter("pyroscope");
    assert_eq!([&push["dropped"], &push["corrupt"], &push["rejected"]], [0; 3]);
}

#[test]
fn damaged_and_half_written_files_cost_only_their_own_data() {
    needs!("root", "curl", prepared("backends"));
    let (scene, target) = sleeping();
    let address = free_address();
    scene.write("settings", format!("pyroscope: {{url: 'http://{address}'}}\ndelivery: {{catch_up: 100}}"));
    let agent = start(&scene, &target);
    agent.await_windows(5);
    agent.process.signal(Signal::KILL);
    agent.process.wait();
    assert_eq!(scene.run("find data -perm /077").ok().stdout, "");

    let mut windows = scene.stored_windows();
    let harm = "cd data; set -- queue/pyroscope/*; truncate -s -9 $1; set -- history/*; truncate -s -9 $1
        : >store.json; : >queue.json; for folder in . history queue/pyroscope; do echo half >$folder/.partial; done";
    scene.run(harm).ok();
    windows.pop_first();
    let (server, agent) = (Server::pyroscope(&scene, &address), start(&scene, &target));
    await_that("the rest arrives", || server.windows().is_superset(&windows));
    assert_eq!(server.windows().first(), windows.first());
    assert_eq!(agent.metrics().sum("sojourn_agent_exports_total", r#"result="corrupt""#), 1.0);
    assert!(agent.process.stderr().contains("the file is corrupt; the request that it held is lost"));
    agent.await_window();
    assert!(scene.table("data --type offcpu").contains("damaged windows are left out (1)"));
    assert!(agent.history("type=offcpu").under("napper;nap") > 3.9 * SECOND);
}
