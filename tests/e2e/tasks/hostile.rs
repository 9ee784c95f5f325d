//! Lists of tasks and of heap records that lie, under a default agent.

use crate::support::*;

#[test]
fn corrupt_lists_are_read_within_bounds_and_what_is_left_out_is_marked() {
    needs!("root", "curl", "/usr/bin/python3", prepared("go-oldest/bin/go"));
    let scene = Scene::new();
    scene.build_go("oldest", "corrupt.go", "-ldflags=-w");
    let python = format!("/usr/bin/python3 '{}'", workload("python/forged_tasks.py").display());
    let targets = ["./corrupt", &python].map(|line| {
        let mut target = scene.shell(line).start();
        target.await_words("ready");
        target
    });
    let pids = targets.each_ref().map(|target| target.pid().to_string()).join(",");
    let agent = Agent::from_line(&scene, &format!("sojourn run --listen 127.0.0.1:0 --data-dir data -p {pids}"));
    agent.await_windows(2);

    let (tasks, status) = (agent.history("type=tasks"), agent.status());
    assert!(tasks.under("[unsampled]") > 0.9 * tasks.total() && tasks.under("main.park") > 0.0, "{status}");
    assert!(status["features"].to_string().contains("its heap profile has over 150,000 records"), "{status}");
    assert!(!status.to_string().contains("reading its tasks failed"), "{status}");
    let mib = agent.process.anonymous_kib() / 1024;
    assert!(mib < 64, "the agent holds {mib} MiB");
    let of_python = tasks.0.iter().filter(|(stack, _)| stack.starts_with("forged_tasks;"));
    for (stack, _) in of_python {
        let is_known = |name| ["[unsampled]", "[truncated]", "main", "descend"].contains(&name);
        assert!(stack.split(';').skip(1).all(is_known), "{stack}");
    }
}

#[test]
fn more_asyncio_tasks_than_can_be_listed_or_read_in_time_are_marked() {
    needs!("root", "curl", "/usr/bin/python3", prepared("runtimes/python-3.14"));
    let (scene, newest) = (Scene::new(), prepared("runtimes/python-3.14/bin/python3"));
    let targets = ["/usr/bin/python3", newest.to_str().unwrap()].map(|python| {
        scene.shell(&format!("'{python}' '{}' 270000", workload("python/many_tasks.py").display())).start()
    });
    let targets = targets.map(|mut target| {
        target.await_words("ready");
        target
    });
    let pids = targets.each_ref().map(|target| target.pid()).join(",");
    let agent = Agent::start(&scene, &format!("--budget 2% --interval 2s -p {pids}"));
    let observed = || agent.metrics().sum("sojourn_agent_observed_ratio", r#"signal="tasks""#);
    agent.await_window();
    await_that("its time for reading is used up", || observed() < 1.0);
    agent.await_window();

    let status = agent.status();
    assert_eq!(status["features"].to_string().matches("its list of tasks is too long").count(), 2, "{status}");
    assert!(status["lost"]["inspection"].as_u64() >= Some(2), "{status}");
    for pid in pids.split(',') {
        let its = scene.report(&format!(r#"data --type tasks --selector 'process_pid="{pid}"'"#));
        assert!(its.under("park;Event.wait") > 0.0 && its.total() > 50_000.0 * SECOND, "{its:?}");
    }
    let table = scene.run("sojourn report data --type tasks").ok().stdout;
    assert!(["so the total is too low", "where they were last seen"].iter().all(|it| table.contains(it)), "{table}");
}
