//! `report --serve` on a recording.

use super::{TAG, await_download, browser::*, number, serve};
use crate::support::*;

const SERVICE: &str = r#"<b>"a\b"#;

/// Losses can't be had to order, so the manifest is given some.
fn status_says_whether_a_loss_matters(scene: &Scene, browser: &Browser) {
    for (lost, verdict, weight) in
        [(3, "The data can be trusted", "negligible"), (250, "The data is incomplete", "matters")]
    {
        let mut manifest = scene.manifest();
        manifest["stacks"]["cpu"] = serde_json::json!({"root": 500 - lost});
        manifest["lost"] = serde_json::json!({"cpu_sample": lost});
        scene.write("sojourn.data/manifest.json", manifest.to_string());
        let (_server, url) = serve(scene, "");
        browser.open(&format!("{url}/#tab=status"));
        assert!(browser.sees("#summary", "").starts_with(verdict));
        let row = browser.row("cpu_sample");
        assert!(row[1] == weight && row[2].contains(&format!("{lost} of 500")), "{row:?}");
    }
}

/// Links were made before waits had a frame for their reason. A zoom in the CPU profile has the same form as theirs.
fn a_zoom_that_names_no_reason_still_finds_its_frame(browser: &Browser) {
    let waits = browser.url().split_once('#').unwrap().1.to_owned();
    browser.follow(&waits.replace("offcpu", "cpu"));
    let main = browser.frame("main");
    browser.drag(main, main);
    browser.sees("#unzoom", "");
    browser.follow(&format!("{waits}&zoom={}", browser.url().split_once("zoom=").unwrap().1));
    browser.sees("#frame", "· main");
    browser.follow(&waits);
}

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
    await_download(&scene, "cpu.pb.gz");
    let downloaded = scene.report("cpu.pb.gz");
    assert_eq!([downloaded.under(TAG), downloaded.under("plain")], [stacks.under(TAG), 0.0]);

    browser.press(&[ESCAPE, "p"]);
    browser.sees("#types [aria-pressed=true]", "Off-CPU");
    browser.sees("#idle-label", "s hidden)");
    // The reason stands above its stacks, has a share, and is in the table.
    assert!(browser.frame("[sleep]")[1] < browser.frame("rest")[1]);
    browser.click(".reasons [value='[sleep]']");
    assert_eq!(browser.row("[.] rest")[5], "sleep");
    assert_eq!(
        number(&browser.sees("#matched", "frame")),
        number(&browser.sees(".reasons [aria-pressed=true] span", "%"))
    );
    browser.click(".reasons [aria-pressed=true]");
    a_zoom_that_names_no_reason_still_finds_its_frame(&browser);
    // Only time in the run queue puts the idle function among the waits that hurt.
    let was_queued = scene.off_cpu(r#"reason="runqueue""#).under("await_work") > 0.0;
    assert!(was_queued || !browser.sees("#tables", "[.] rest").contains("await_work"));
    browser.click("#idle");
    browser.row("[.] await_work");
    browser.row("[k] schedule");
    browser.press(&["o"]);
    assert!(!browser.sees("#tables", "[.] rest").contains("nanosleep"));
    assert!(
        browser.painted().iter().all(|name| !name.contains("nanosleep")) && browser.painted().contains(&"rest".into())
    );
    browser.press(&["o", "p"]);
    browser.row("[.] [sleep]");
    browser.press(&["p"]);
    let pair = browser.row("in rest from main");
    assert!(pair[2] == "sleep" && pair[3].starts_with(SERVICE) && pair[4] == "interrupt", "{pair:?}");
    browser.row("[.] [woken by ");

    browser.press(&["p"]);
    let slowest = browser.row("clock_nanosleep()");
    let start = browser.value(&format!("Date.parse({:?}.split('\\n').reverse().join('T') + 'Z') * 1e6", slowest[1]));
    let since_start = start.as_f64().unwrap() - scene.manifest()["start_unix_nanos"].as_f64().unwrap();
    assert!((0.6 * SECOND..scene.manifest()["duration_nanos"].as_f64().unwrap()).contains(&since_start), "{slowest:?}");
    assert!(number(&slowest[0]) >= 99.0 && slowest[4].starts_with("rest"), "{slowest:?}");
    browser.press(&["/", "clock_nanosleep", TAB]);
    browser.click("#tables summary");
    browser.sees("#tables .stack", "[.] main");

    browser.click("#types [value=syscalls]");
    let (sleeps, opens) = (browser.row("clock_nanosleep"), browser.row("openat"));
    assert_eq!([&sleeps[0], &sleeps[2]], [SERVICE, "1"]);
    let table = scene.table(r#"--type syscalls --selector 'service_name=~"<b>.*"'"#);
    let line = table.lines().find(|line| line.contains("clock_nanosleep")).unwrap();
    assert!(sleeps.iter().all(|cell| line.contains(cell.trim())), "{sleeps:?} {line}");
    assert!(number(opens[4].trim_start_matches("ENOENT")) >= 20.0, "{opens:?}");

    browser.press(&["3"]);
    assert_eq!(browser.row("Command")[1], "sh both");
    browser.click("#selector");
    browser.press(&["thread", ENTER]);
    browser.click("#tab-profile");
    browser.sees("#problems", "a label and one of");
    browser.assert_kept_to(&url);
    status_says_whether_a_loss_matters(&scene, &browser);
}
