//! Processes that leak, or are killed for lack of memory, under a default agent.

use super::site::*;
use crate::support::*;
use serde_json::Value;

const LIMIT: u64 = 60 << 20;

#[test]
fn a_process_that_is_killed_within_15_s_has_its_leaking_function_in_a_finding() {
    needs!("root", "curl", "/usr/bin/python3", newest_go(), Isolation::CGROUP_V1);
    let scene = Scene::new();
    scene.build_go("newest", "parked.go", "");
    let mut site = Site::new(scene);
    let mut agent = site.start_agent();
    let python = format!("/usr/bin/python3 '{}'", workload("python/hoard.py").display());
    // The Go program's garbage touches most of its memory first, so only its heap profile can tell.
    let victims = [("hoard", &*python, "load_rows"), ("cache", "./parked 0 leak", "main.newEntry")];
    for (service, command, _) in victims {
        let folder = site.cgroups.folders(service).find(|it| it.starts_with(Isolation::CGROUP_V1)).unwrap();
        for (file, value) in [("memory.limit_in_bytes", LIMIT), ("memory.swappiness", 0)] {
            std::fs::write(folder.join(file), value.to_string()).unwrap();
        }
        site.serve(service, command);
    }
    // The kernel kills this one too, but not for its memory.
    site.serve("other", "timeout -s KILL 2 sleep 9");
    for (service, ..) in victims {
        agent.process.await_words(&format!("of the service {service} was OOM-killed while using "));
    }
    agent.await_windows(1);

    let findings: Vec<Value> = serde_json::from_str(&agent.body("/api/v1/findings")).unwrap();
    let timeline: Value = serde_json::from_str(&agent.body("/page/timeline")).unwrap();
    for (service, _, function) in victims {
        let expected = Expected { service, reason: "oom", function, words: "under a limit of 60.0 MiB", average: None };
        assert_eq!(expected.mismatch(&findings, 0.0), None, "{:?}", agent.history("type=heap"));
        assert_eq!(agent.metrics().sum("sojourn_oom_kills_total", &format!(r#"service_name="{service}""#)), 1.0);
        assert!(timeline["oom_kills"].as_array().unwrap().iter().any(|kill| kill["service"] == service), "{timeline}");
    }
    assert_eq!(agent.metrics().sum("sojourn_oom_kills_total", ""), 2.0);
}

#[test]
fn a_jvm_that_keeps_native_memory_leaks_and_one_that_fills_its_heap_does_not() {
    needs!("root", "curl", "java", "javac");
    let mut site = Site::new(Scene::new());
    site.scene.run(&format!("javac -d . '{}'", workload("java/Hoard.java").display())).ok();
    for job in ["garbage", "buffers"] {
        site.serve(job, &format!("java -XX:+UseSerialGC -Xmn1g -Xmx2g Hoard {job}"));
    }
    let agent = site.start_agent();
    agent.await_windows(4);

    let leaks = agent.history("type=leaks");
    assert!(leaks.under("garbage") > 0.0 && leaks.under("buffers") > 0.0, "both grow: {leaks:?}");
    let findings: Vec<Value> = serde_json::from_str(&agent.body("/api/v1/findings?from=-25s")).unwrap();
    let (function, average) = ("Hoard.keepBuffer", Some(f64::from(2 << 20)));
    let expected = Expected { service: "buffers", reason: "leak", function, words: "only grows", average };
    assert_eq!(expected.mismatch(&findings, 0.3), None, "{:?}", agent.history("type=growth&from=-25s"));
    assert!(findings.iter().all(|it| it["service"] != "garbage" || it["reason"] != "leak"), "{findings:?}");
}
