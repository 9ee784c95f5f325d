//! asyncio's tasks, in each release that has them readable.

use crate::support::*;

fn record(release: &str) -> Scene {
    let (scene, python) = (Scene::new(), prepared(&format!("runtimes/python-{release}/bin/python3")));
    scene.record("", &format!("'{}' '{}' 3", python.display(), workload("python/awaits.py").display()));
    scene
}

#[test]
fn each_task_shows_its_chain_of_awaits_and_its_reason() {
    for release in ["debian", "3.11", "3.12", "3.13", "3.14", "3.15"] {
        needs!("root", prepared(&format!("runtimes/python-{release}")));
        let scene = record(release);
        let of = |selector: &str| scene.report(&format!("--type tasks --selector '{selector}'"));
        let all = of("");
        for (selector, chain, expected) in [
            (r#"reason="lock",idle="false""#, "reserve_stock;_ContextManagerMixin.__aenter__;Lock.acquire", 7.0),
            (r#"reason="channel",idle="true""#, "work;next_job;Queue.get", 300.0),
            (r#"reason="sleep",idle="false""#, "handle;fetch_rates;sleep", 3.0),
        ] {
            assert_near(&format!("{release}: {chain}"), of(selector).under(chain) / all.under("main"), expected, 0.15);
        }
        assert!(all.under("main") > SECOND && all.under("[unknown]") == 0.0, "{all:?}");
        assert!(scene.table("").contains("tasks wait for a lock in `reserve_stock` (awaits.py:10)"));
    }
}

#[test]
fn a_release_whose_tasks_cannot_be_read_is_named() {
    needs!("root", prepared("runtimes/python-3.10"));
    let features = record("3.10").manifest()["features"].to_string();
    assert!(features.contains("asyncio of CPython 3.10 in 1 process: its tasks can't be read"), "{features}");
}

#[test]
fn a_program_that_imports_asyncio_late_has_its_tasks() {
    needs!("root", "/usr/bin/python3");
    let scene = Scene::new();
    scene.write("late.py", "import time\ntime.sleep(1)\nimport asyncio\nasyncio.run(asyncio.sleep(3))\n");
    scene.record("", "/usr/bin/python3 late.py");
    assert!(scene.report("--type tasks").under("sleep") > SECOND);
}
