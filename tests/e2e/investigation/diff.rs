use super::*;
use serde_json::Value;
use std::time::SystemTime;

fn json(scene: &Scene, arguments: &str) -> Value {
    serde_json::from_str(&scene.run(&format!("sojourn diff --format json {arguments}")).ok().stdout).unwrap()
}

#[test]
fn a_planted_tenth_is_found_and_fails_a_job() {
    needs!("root", "taskset");
    let scene = with_source("handler", "");
    let pinned = on_one_cpu();
    let record =
        |name, percent| format!("sojourn record --signals cpu -F 3999 -o {name} -- {pinned} handler 3000 {percent}");
    let before = scene.shell(&record("before", 100)).start();
    scene.run(&record("after", 110)).ok();
    before.wait().ok();

    let outcome = scene.run("sojourn diff before after --fail-above 5% --percent-limit 5");
    println!("{}", outcome.stdout);
    outcome.fails(1, "%  parse\n");
    outcome.fails(1, "warning: the commands differ");
    assert!(row(&outcome.stdout, "parse").contains("%*") && !row(&outcome.stdout, "reply").contains('*'));
    scene.run("sojourn diff before after --fail-above 25% --percent-limit 5").ok();
    scene.run("sojourn diff after before --fail-above 5% --percent-limit 5").ok();

    let parse = |all: Value| {
        all["rows"].as_array().unwrap().iter().find(|row| row["function"] == "parse").unwrap()["children"].clone()
    };
    let growth = |change: Value| change["after"].as_f64().unwrap() / change["before"].as_f64().unwrap();
    let whole = growth(parse(json(&scene, "before after")));
    assert_near("parse's growth", whole, 1.1, 0.05);
    assert_near("per unit", growth(parse(json(&scene, "before after --count 100,110"))), whole / 1.1, 1e-9);
    let svg = scene.run("sojourn diff before after --format svg").ok().stdout;
    let frame = svg.split("<title>").find(|frame| frame.starts_with("parse (") && frame.contains("; +")).unwrap();
    assert!(frame.contains("fill=\"rgb(255,"), "{frame}");
}

#[test]
fn unchanged_code_shows_no_change_in_nineteen_of_twenty() {
    needs!("root", "taskset");
    let scene = with_source("handler", "");
    scene.write("runs", "for nth in $(seq 40); do OTEL_SERVICE_NAME=run$nth ./handler 200 & done; wait");
    scene.run(&format!("sojourn record --signals cpu -F 1999 -- {} sh runs", on_one_cpu())).ok();
    let is_calm = |nth: &u32| {
        let selector = |nth| format!(r#"'{{service_name="run{nth}"}}'"#);
        let sides = format!("--before-selector {} --after-selector {}", selector(*nth), selector(nth + 20));
        scene.run(&format!("sojourn diff {sides}")).ok().stdout.contains("# No change exceeds sampling noise")
    };
    let calm = (1..=20).filter(is_calm).count();
    println!("{calm} of 20 show no change");
    assert!(calm >= 19, "only {calm} of 20 show no change");
}

#[test]
fn two_ranges_of_an_agent_are_compared_for_each_second() {
    needs!("root", "curl");
    let scene = Scene::with(&["split", "handler"]);
    let mut target = scene.start_behind_gate("handler 600; echo first; read -r <&3; split 6; echo second; sleep 600");
    let agent = Agent::start(&scene, &format!("--signals cpu -F 499 --interval 1s -p {}", target.pid()));
    let mut times = Vec::new();
    for words in ["first", "second"] {
        times.push(SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64());
        scene.open_gate();
        target.await_words(words);
        agent.await_window();
    }
    // The window that was open at the second start belongs to both, so the first range ends before that one.
    let ranges = format!("--before-range {}..{} --after-range {}..now", times[0], times[1] - 1.1, times[1]);
    let by_url = json(&scene, &format!("{} {ranges}", agent.url));
    assert_eq!(by_url["per"], "second");
    // As in the agent's pod, where the environment tells where it is.
    let table = scene.run(&format!("SOJOURN_DATA_DIR=data sojourn diff {ranges}")).ok().stdout;
    assert!(row(&table, "heavy").contains("new*") && row(&table, "parse").contains("gone*"), "{table}");
    assert!(scene.run("SOJOURN_DATA_DIR=data sojourn report").ok().stdout.contains("[.] heavy"));
}

#[test]
fn bad_sides_are_refused_with_their_cause() {
    let scene = Scene::new();
    scene.run("echo 'a 1' >one; echo 'a 2' >two; touch none; mkdir empty").ok();
    for (arguments, code, words) in [
        ("", 2, "there is no sojourn.data.old"),
        ("one none", 1, "the \"after\" side has no samples"),
        ("one empty", 1, "neither a recording nor"),
        ("one two --count 0,5", 2, "numbers above 0"),
        ("one --before-range -5m..now", 2, "give both"),
        ("one two --before-range -5m..now", 2, "need an agent's data folder"),
        ("one two --fail-above 50", 1, "+100.0%  a"),
    ] {
        scene.run(&format!("sojourn diff {arguments}")).fails(code, words);
    }
}
