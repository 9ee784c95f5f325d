//! The growth of resident memory, and its level.

use crate::support::*;

const MIB: f64 = (1 << 20) as f64;

#[test]
fn small_huge_shared_and_populated_pages_all_count_in_bytes_under_their_function() {
    needs!("root");
    let scene = Scene::with(&["growth"]);
    scene.record("", "growth");
    let growth = scene.report("--type growth");
    for (function, mib) in [("heavy", 70.0), ("light", 30.0), ("huge", 64.0), ("shared", 64.0), ("populated", 64.0)] {
        assert_near(function, growth.under(&format!("_start;*;main;{function}")), mib * MIB, 0.12);
    }
    assert_eq!(growth.under("untouched"), 0.0);
    assert_near("all", growth.total(), 292.0 * MIB, 0.03);
}

#[test]
fn levels_are_those_of_a_ranges_end_in_reports_comparisons_and_metrics() {
    needs!("root", "curl", newest_go());
    let scene = Scene::new();
    scene.build_go("newest", "parked.go", "");
    let mut target = scene.shell("./parked 999 heap").start();
    target.await_words("ready");
    let agent = Agent::start(&scene, &format!("--interval 1s -p {}", target.pid()));
    agent.await_windows(7);
    let [all, last] =
        ["-1h", "-2s"].map(|from| agent.history(&format!("type=heap&from={from}")).under("main.fillCache"));
    assert!(
        all == last
            && all
                == Stacks::parse(&agent.body("/debug/pprof/profile?type=heap&seconds=3&format=folded"))
                    .under("main.fillCache")
    );
    assert_near("live", all, 100.0 * MIB, 0.3);
    // It was all allocated before the agent came.
    assert_eq!(agent.history("type=alloc").under("main.makeGarbage"), 0.0);
    let diff = scene.run("sojourn diff data --type heap --before-range -9s..-3s --after-range -2s..now").ok().stdout;
    assert!(diff.contains("inuse_space per snapshot: ") && diff.contains(" MiB, +0.0%"), "{diff}");

    let pid = target.pid().parse().unwrap();
    let resident = procfs::process::Process::new(pid).unwrap().status().unwrap().vmrss.unwrap() as f64 * 1024.0;
    assert_near(
        "the metric",
        agent.metrics().sum("sojourn_memory_resident_bytes", r#"service_name="parked""#),
        resident,
        0.1,
    );
    assert_near("the profile", agent.history("type=resident").total(), resident, 0.1);
    drop(target);
    agent.await_windows(4);
    assert_eq!(
        (agent.history("type=heap").total(), agent.metrics().series("sojourn_memory_resident_bytes", "").count()),
        (0.0, 0)
    );
}
