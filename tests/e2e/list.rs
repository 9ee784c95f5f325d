//! `sojourn list` says of each event what `stat` then finds.

use crate::stat::on_hybrid_cpu;
use crate::support::*;
use serde_json::Value;

fn lines(scene: &Scene, line: &str) -> Vec<Value> {
    serde_json::from_str(&scene.run(line).ok().stdout).unwrap()
}

#[test]
fn an_event_is_listed_as_opening_if_stat_supports_it() {
    needs!("root", "setpriv");
    let scene = Scene::new();
    for user in users() {
        let mut listed = lines(&scene, &format!("{user} sojourn list --json sw hw cache msr/tsc/"));
        // stat has that from another source.
        listed.retain(|line| line["name"] != "context-switches");
        let names: Vec<_> = listed.iter().map(|line| line["name"].as_str().unwrap()).collect();
        let stat = scene.run(&format!("{user} sojourn stat --no-ledger --json -e {} true", names.join(","))).ok();
        let counts: Value = serde_json::from_str(&stat.stdout).unwrap();
        assert!(listed.len() > 50 && listed.iter().any(|line| line["name"] == "page-faults" && line["opens"] == true));
        for (line, row) in listed.iter().zip(counts["events"].as_array().unwrap()) {
            assert_eq!(line["opens"] == true, row["status"] != "not supported", "{line} {row}");
            assert!(line["opens"] == true || line["note"].is_string(), "{line}");
        }
    }
}

#[test]
fn tracepoints_are_the_kernels_and_a_few_are_each_opened() {
    needs!("root");
    let scene = Scene::new();
    let known = scene.run("mkdir t && unshare --mount sh -c 'mount -t tracefs none t && cat t/available_events'").ok();
    let all = lines(&scene, "sojourn list --json tracepoint");
    let names: std::collections::HashSet<_> = all.iter().map(|line| line["name"].as_str().unwrap()).collect();
    assert!(known.stdout.lines().filter(|name| name.starts_with("sched:")).all(|name| names.contains(name)));
    assert!(names.contains("sched:sched_switch") && all.iter().filter(|line| line["tried"] == true).count() == 1);

    let table = scene.run("sojourn list 'sched:sched_wakeup*' migrations").ok().stdout;
    let words: Vec<_> = table.lines().skip(1).flat_map(str::split_whitespace).collect();
    let expected = "cpu-migrations OR migrations software yes \
                    sched:sched_wakeup tracepoint yes sched:sched_wakeup_new tracepoint yes";
    assert_eq!(words.join(" "), expected);
    scene.run("sojourn list no-such-thing").fails(1, "no event matches no-such-thing");
}

#[test]
fn a_table_is_found_through_its_map_and_shows_each_kind_of_cores_code() {
    needs!("root");
    let scene = Scene::new();
    let Some(line) = on_hybrid_cpu(&scene, "env SOJOURN_EVENT_TABLE=x86 sojourn list --json model") else { return };
    scene.run("mkdir -p x86/ours && mv table.json x86/ours").ok();
    scene.write(
        "x86/mapfile.csv",
        "Family-model,Version,Filename,EventType\nNone-6-55,v1,none,core\n.*-[0-9]+-.*,v1,ours,core\n",
    );
    let [touched] = &lines(&scene, &line)[..] else { panic!("there isn't one event") };
    assert!(touched["name"] == "pages.touched" && touched["opens"] == true, "{touched}");
    assert_eq!(touched["encodings"], serde_json::json!(["cpu_atom/config=0x5/", "cpu_core/config=0x2/"]));
}
