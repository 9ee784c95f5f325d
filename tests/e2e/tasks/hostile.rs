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
    assert!(!status.to_string().contains("reading its tasks failed") && status["lost"]["inspection"] == 0, "{status}");
    let of_python = tasks.0.iter().filter(|(stack, _)| stack.starts_with("forged_tasks;"));
    for (stack, _) in of_python {
        let is_known = |name| ["[unsampled]", "[truncated]", "main", "descend"].contains(&name);
        assert!(stack.split(';').skip(1).all(is_known), "{stack}");
    }
}
