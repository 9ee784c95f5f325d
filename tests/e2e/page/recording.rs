//! `report --serve` on a recording.

use super::{TAG, await_download, browser::*, number, serve};
use crate::support::*;

const SERVICE: &str = r#"<b>"a\b"#;

#[test]
fn every_view_of_a_recording_shows_hostile_names_as_text() {
    needs!("root", "chromium", "chromedriver", "curl");
    let scene = Scene::with(&["markup"]);
    scene.write("both", format!("OTEL_SERVICE_NAME='{SERVICE}' markup tagged 600; markup plain 300"));
    scene.run("sojourn record -F 499 --budget off -- sh both").ok();
    let ((_server, url), browser) = (serve(&scene, ""), Browser::start(&scene));
    browser.open(&url);
    let services = browser.sees("#services", SERVICE);
    assert!(services.find(SERVICE) < services.find("markup"), "the busiest is not first: {services}");
    let stacks = scene.report("");
    assert_near("its share", number(&browser.row(TAG)[3]), 100.0 * stacks.under(TAG) / stacks.total(), 0.001);
    assert_eq!(browser.value("[$('#history'), $('#tab-compare')].some((it) => it.checkVisibility())"), false);

    browser.press(&["s", DOWN, ENTER]);
    browser.sees("#services [aria-pressed=true]", SERVICE);
    assert!(browser.painted().contains(&"<script>".into()) && !browser.painted().contains(&"plain".into()));
    browser.point_at(browser.frame(TAG));
    browser.sees("#tip", TAG);
    browser.click(&format!("#tables button[value='{TAG}']"));
    assert!(number(&browser.sees("#matched", "frame")) > 80.0);
    browser.open(&browser.url());
    browser.sees("#matched", "frame");
    browser.press(&["n"]);
    browser.sees("#frame", TAG);
    assert_eq!(browser.value("document.querySelectorAll('#layout :is(img, script, b), #tip img').length"), 0);

    browser.press(&["d"]);
    await_download(&scene);
    let downloaded = scene.report("cpu.pb.gz");
    assert_eq!([downloaded.under(TAG), downloaded.under("plain")], [stacks.under(TAG), 0.0]);

    browser.press(&[ESCAPE, "p"]);
    browser.sees("#types [aria-pressed=true]", "Off-CPU");
    browser.sees("#notes", "of idle waits are left out");
    // Only time in the run queue puts the idle function among the waits that hurt.
    let was_queued = scene.off_cpu(r#"reason="runqueue""#).under("await_work") > 0.0;
    assert!(was_queued || !browser.sees("#tables", "[.] rest").contains("await_work"));
    browser.click("#idle");
    browser.row("[.] await_work");
    for (kind, function) in
        [("wall", "[sleep]"), ("wakeups", "[woken by "), ("tail", "rest"), ("syscalls", "clock_nanosleep")]
    {
        browser.click(&format!("#types [value={kind}]"));
        browser.row(&format!("[.] {function}"));
    }

    browser.press(&["2"]);
    let (sleeps, opens) = (browser.row("clock_nanosleep"), browser.row("openat"));
    assert_eq!([&sleeps[0], &sleeps[2]], [SERVICE, "1"]);
    let table = scene.table(r#"--type syscalls --selector 'service_name=~"<b>.*"'"#);
    let line = table.lines().find(|line| line.contains("clock_nanosleep")).unwrap();
    assert!(sleeps.iter().all(|cell| line.contains(cell.trim())), "{sleeps:?} {line}");
    assert!(number(opens.last().unwrap().trim_start_matches("ENOENT")) >= 20.0, "{opens:?}");

    browser.press(&["4"]);
    assert_eq!(browser.row("Command")[1], "sh both");
    browser.click("#selector");
    browser.press(&["thread", ENTER]);
    browser.click("#tab-profile");
    browser.sees("#view-problem", "expected a label and one of");
    browser.assert_kept_to(&url);
}
