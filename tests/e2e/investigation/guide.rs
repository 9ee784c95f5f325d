//! The cases of `docs/guide.md`.

use super::*;

fn with_cure() -> Scene {
    let scene = with_source("orders", "");
    scene.run("cc -O2 -g -pthread -DFIXED -o fixed orders.c").ok();
    scene
}

#[test]
fn hot_code_leads_to_its_line_and_the_cure_is_proved() {
    needs!("root");
    let scene = with_cure();
    scene.run("sojourn record -F 999 -- orders import 1000").ok();
    let report = scene.table("");
    assert!(report.contains("run in `normalize` (orders.c:") && row(&report, "%").contains("normalize"), "{report}");
    let (lines, hot) = (scene.table("--sort srcline,symbol"), line_of(&scene, "orders.c", "i < strlen(order)"));
    assert!(shares(&lines, &format!("{hot} "))[0] > 50.0, "{lines}");
    scene.run("sojourn record -F 999 -- fixed import 1000").ok();
    let table = scene.run("sojourn diff --count 1000").ok().stdout;
    assert!(
        row(&table, "normalize")
            .split_whitespace()
            .any(|word| word.starts_with('-') && word.ends_with("%*") || word == "gone*"),
        "{table}"
    );
}

#[test]
fn a_contended_lock_leads_to_its_holder() {
    needs!("root");
    let scene = with_cure();
    scene.run("sojourn record -o before -- orders serve 400 && sojourn record -o after -- fixed serve 400").ok();
    let report = scene.table("before");
    let first = report.lines().nth(1).unwrap();
    assert!(
        first.contains("for a lock in `reserve_stock`") && first.contains("sleeps in `write_audit_log`"),
        "{report}"
    );
    let locks = r#"--selector '{reason="lock"}'"#;
    scene
        .report(&format!("before --type wakeups {locks}"))
        .assert_share("[woken by orders];*;worker;reserve_stock", 0.8..);
    let [before, after] = ["before", "after"].map(|run| scene.report(&format!("{run} --type offcpu {locks}")).total());
    assert!(after < before / 4.0, "{before} and {after}");
}

#[test]
fn a_cpu_limit_is_named_and_is_gone_once_it_is_raised() {
    needs!("root");
    let (scene, cgroups) = (with_source("orders", ""), Cgroups::new());
    if !cgroups.limit_cpu(0.2) && skip("no CPU controller reaches our cgroup") {
        return;
    }
    let importer = scene.shell("orders import 9999999").start();
    cgroups.enter("below", &importer.pid());
    scene.run(&format!("sojourn record -d 1s -p {}", importer.pid())).ok();
    let report = scene.table("");
    assert!(report.lines().nth(1).unwrap().contains("CPU limit, mostly to run `normalize`"), "{report}");
    assert!(cgroups.limit_cpu(2.0));
    scene.run(&format!("sleep 0.2 && sojourn record -d 1s -p {}", importer.pid())).ok();
    let table = scene.run("sojourn diff --type wall").ok().stdout;
    assert!(row(&table, "[throttled]").contains(" gone "), "{table}");
}
