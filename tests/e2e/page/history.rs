//! The page of a running agent, and of its data folder.

use super::{TAG, await_download, browser::*, number, serve};
use crate::support::*;
use serde_json::Value;
use std::fs;

fn selected_times(browser: &Browser) -> Value {
    browser.settle();
    browser.value("[$('#from').value, $('#to').value, $('#range time').dateTime]")
}

#[test]
fn ranges_of_the_timeline_can_be_selected_compared_and_shared() {
    needs!("root", "chromium", "chromedriver", "curl");
    let scene = Scene::with(&["markup"]);
    let phases = "markup plain 1200; echo first; read -r <&3; markup tagged 1200; echo second; read -r <&3";
    let mut target = scene.start_behind_gate(phases);
    let arguments = format!("--interval 1s -F 199 -p {}", target.pid());
    // The first agent measures no waits, and a gap lies between the two.
    let agent = Agent::start(&scene, &format!("{arguments} --signals cpu"));
    scene.open_gate();
    target.await_words("first");
    agent.process.terminate().ok();
    let agent = Agent::start(&scene, &arguments);
    scene.open_gate();
    target.await_words("second");
    agent.await_window();

    let browser = Browser::start(&scene);
    browser.open(&agent.url);
    let whole = selected_times(&browser);
    assert!(browser.sees("#tables", TAG).contains("plain"));
    assert!(browser.copy_link().contains("#end=2"), "the link's time isn't fixed");
    assert_eq!(browser.value("document.querySelectorAll('#timeline .gap').length"), 1);
    let ([[left, top], [right, _]], [[gap_start, _], [gap_end, _]]) =
        (browser.corners("#timeline"), browser.corners(".gap"));
    let at = |x: f64| [x, top + 20.0];
    browser.point_at(at(left + 2.0));
    browser.sees("#pointed", "running, waits not measured");
    browser.point_at(at(gap_end + 2.0));
    browser.sees("#pointed", "queued");

    browser.drag(at(gap_start - 2.0), at(left + 2.0));
    assert!(!browser.sees("#tables", "plain").contains(TAG) && selected_times(&browser) != whole);
    browser.press(&["b", "2"]);
    browser.sees("#summary", "Now select the time to compare");
    let marked = browser.url();
    browser.with_shift(|| browser.drag(at(right - 2.0), at(gap_end + 2.0)));
    browser.sees("#summary", "Compared with");
    browser.back();
    browser.sees("#summary", "Now select the time to compare");
    assert_eq!(browser.url(), marked);
    browser.drag(at(gap_end + 2.0), at(right - 2.0));
    let changes = |browser: &Browser| [TAG, "[.] plain"].map(|name| browser.row(name)[5].clone());
    assert_eq!(changes(&browser), ["new *", "gone *"]);
    browser.sees("#summary", "A change with * exceeds sampling noise");

    // A link shows the same later, and on the data folder of an agent that has stopped.
    let (link, summary) = (browser.copy_link(), browser.sees("#summary", "Compared with"));
    browser.press(&["3"]);
    assert_eq!([&browser.row("offcpu")[1], &browser.row("pyroscope")[1]], ["ok", "off"]);
    browser.assert_kept_to(&agent.url);
    let (_proxy, url) = serve(&scene, &agent.url);
    assert!(
        ["timeline", "profile?type=wall"]
            .iter()
            .all(|path| get(&format!("{url}/page/{path}"), &[]).1.contains("markup"))
    );
    let Agent { process, url: stopped } = agent;
    process.terminate().ok();
    browser.press(&["r"]);
    browser.sees("#problems", "The server doesn't answer");
    let (_server, url) = serve(&scene, "data");
    browser.open(&link.replace(&stopped, &url));
    assert_eq!(changes(&browser), ["new *", "gone *"]);
    assert_eq!(browser.sees("#summary", "Compared with"), summary);

    // The keys select whole windows, and the page then shows what `report` gives for them.
    browser.press(&["1", "t", RIGHT]);
    browser.with_shift(|| browser.press(&[LEFT, HOME]));
    let range = browser.value("new URLSearchParams(location.hash.slice(1)).get('range')");
    let (from, to) = range.as_str().unwrap().split_once('/').unwrap();
    let samples = scene.report(&format!("data --from {from} --to {to}")).total() * 199.0 / SECOND;
    let shown = number(browser.sees("#summary", "samples").split_once(" in ").unwrap().1);
    assert_eq!(shown, samples.round());
    browser.row("[.] plain");
    let selected = selected_times(&browser);
    browser.press(&["z"]);
    browser.await_value("location.hash", "no selection", |it| !it.as_str().unwrap().contains("range="));
    assert_eq!(selected_times(&browser), selected);

    browser.open(&format!("{url}/#range=yesterday"));
    browser.sees("#link-notes", "range=yesterday was ignored");
    browser.assert_kept_to(&url);
}

#[test]
fn an_agent_with_tls_asks_for_its_token_once_and_shows_a_failing_exporter() {
    needs!("root", "chromium", "chromedriver", "curl", "openssl");
    let scene = Scene::with(&["markup"]);
    scene.certify("ca", "server");
    scene.write("token", "sesame\n");
    let http = "http: {token_file: token, token_on_loopback: true, tls: {cert_file: server.pem, key_file: server.key}}";
    // Nothing listens there.
    let backend = free_address();
    scene.write("settings", format!("{http}\npyroscope: {{url: 'http://{backend}'}}"));
    let (browser, target) = (Browser::start(&scene), scene.shell("markup plain 600000").start());
    let agent = Agent::start(&scene, &format!("--config settings --interval 1s --signals cpu -p {}", target.pid()));
    let status = |path: &str| {
        scene
            .run(&format!(
                "curl -s --noproxy '*' --cacert ca.pem -o /dev/null -w '%{{http_code}}' {}/{path}",
                agent.url
            ))
            .stdout
    };
    let views = ["source", "timeline", "findings", "profile", "slowest", "syscalls", "labels", "comparison", "pprof"];
    for path in views.map(|view| format!("page/{view}")).into_iter().chain([String::new()]) {
        assert_eq!(status(&path), "401", "{path}");
    }

    browser.open(&agent.url);
    let await_dialog = |words: &str| {
        let holds = |text: &Value| text.as_str().is_some_and(|text| text.contains(words));
        browser.await_value("$('#login').open && $('#login').innerText", words, holds);
    };
    await_dialog("needs its token");
    browser.press(&["barley", ENTER]);
    await_dialog("refused that token");
    browser.press(&["sesame", TAB, ENTER]);
    browser.sees("#range", "UTC");
    await_that("a window has samples", || {
        browser.open(&agent.url);
        browser.sees("#summary", "").contains("samples")
    });
    browser.row("[.] plain");
    drop(target);
    browser.sees("#legend", "Queued\nnot measured");
    browser.click("#download");
    await_download(&scene, "cpu.pb.gz");
    assert!(scene.report("cpu.pb.gz").under("plain") > 0.0 && !browser.url().contains("sesame"));

    await_that("the exporter has failed", || {
        browser.press(&["r"]);
        browser.sees("#tab-status", "").contains("1 problem")
    });
    browser.click("#tab-status");
    browser.sees("#summary", "The data can be trusted, but the pyroscope exporter has trouble sending it.");
    let exporter = browser.row("pyroscope");
    assert!(
        exporter[1] == "failed" && exporter[2].contains("refused") && exporter[2].contains("queued"),
        "{exporter:?}"
    );

    // A token that was rotated is asked for again, and the view stays.
    scene.replace("token", "barley\n");
    browser.press(&["r"]);
    await_dialog("refused that token");
    browser.press(&["barley", ENTER]);
    browser.row("pyroscope");
    browser.assert_kept_to(&agent.url);
}

#[test]
fn a_range_with_more_stacks_than_the_agent_may_hold_is_folded_and_a_shorter_one_is_not() {
    needs!("curl");
    let scene = Scene::new();
    crowded_store(&scene, 0);
    let (_server, url) = serve(&scene, "data");
    let is_folded = |query| {
        let (status, answer) = get(&format!("{url}/page/profile{query}"), &[]);
        (status, answer.contains("rare stacks are folded"))
    };
    assert_eq!(["", "?to=1700000010"].map(is_folded), [(200, true), (200, false)]);
}

#[test]
fn a_long_history_of_version_1_gets_a_thinned_timeline_and_a_refusal_in_place_of_a_costly_profile() {
    needs!("curl");
    let scene = Scene::new();
    empty_store(&scene);
    // A day of windows. They are damaged, so the notes count those that were read.
    (0..8640).for_each(|nth| fs::File::create(scene.path(&cpu_file(nth))).unwrap().set_len(1).unwrap());
    let (_server, url) = serve(&scene, "data");
    let (_, timeline) = get(&format!("{url}/page/timeline"), &[]);
    assert!(timeline.contains("(241 of 8640 were read)") && timeline.contains("left out (241)"), "{timeline}");
    assert!(timeline.starts_with(r#"{"columns":[],"all":null"#), "{timeline}");
    let (status, refusal) = get(&format!("{url}/page/profile"), &[]);
    assert!(status == 400 && refusal.contains("34 MiB of windows, and the page reads at most 32"), "{refusal}");
    assert!(get(&format!("{url}/page/profile?to=1700000030"), &[]).1.contains("damaged windows are left out (3)"));
}
