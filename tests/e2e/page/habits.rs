//! What people do to a running agent's page without thinking, and what it must then do.
//!
//! The steps share one agent and one browser, as starting those takes longer than any step.

use super::{TAG, await_download, browser::*, number, serve};
use crate::support::*;

struct Visit {
    browser: Browser,
    url: String,
    scene: Scene,
}

#[test]
fn the_page_stays_right_whatever_a_new_user_does() {
    needs!("root", "chromium", "chromedriver", "curl");
    let scene = Scene::with(&["markup"]);
    let work = "for run in 1 2; do markup plain 150; OTEL_SERVICE_NAME=cart markup tagged 150; done; echo over";
    let mut target = scene.start_behind_gate(&format!("{work}; read -r <&3"));
    let line = format!("sojourn run --data-dir data --budget off --interval 1s -F 199 -p {} --listen", target.pid());
    let agent = Agent::from_line(&scene, &format!("{line} {}", free_address()));
    scene.open_gate();
    let visit = Visit { browser: Browser::start(&scene), url: agent.url.clone(), scene };
    target.await_words("over");
    agent.await_window();
    visit.browser.open(&visit.url);

    a_download_has_the_total_of_the_page(&visit);
    a_click_also_applies_a_selector_that_was_only_typed(&visit);
    labels_and_values_are_offered_while_typing(&visit);
    old_data_shows_its_age_and_another_view_has_new_data(&visit, &agent);
    a_reload_shows_the_latest_after_copying_a_link_or_clearing_a_selection(&visit, &agent);
    a_broken_link_opens_the_default_view_with_a_note(&visit);
    a_selector_without_its_brace_is_told_so_once(&visit);
    system_calls_have_a_search_of_their_own(&visit);
    idle_waits_change_nothing_while_their_box_is_hidden(&visit);
    let _agent = the_page_recovers_when_the_agent_is_back(&visit, agent, &line);
    a_drag_inside_a_gap_selects_no_other_time(&visit);
    times_can_be_typed_and_zoomed_out_of(&visit);
    visit.browser.assert_kept_to(&visit.url);
    a_narrow_window_cuts_off_no_function_and_no_errno(&visit);
}

impl Visit {
    fn go(&self, fragment: &str) -> &Browser {
        self.browser.follow(fragment);
        &self.browser
    }
}

/// The end of the selected time, in Unix seconds.
fn shown_end(browser: &Browser) -> f64 {
    browser.settle();
    browser.value("Date.parse($('#range time').dateTime) / 1000").as_f64().unwrap()
}

fn a_download_has_the_total_of_the_page(visit: &Visit) {
    let browser = visit.go("type=offcpu");
    let totals = [false, true].map(|with_idle| {
        if with_idle {
            browser.click("#idle");
        }
        let shown = browser.sees("#summary", "s");
        browser.click("#download");
        await_download(&visit.scene, "offcpu.pb.gz");
        let downloaded = visit.scene.report("offcpu.pb.gz").total() / SECOND;
        std::fs::remove_file(visit.scene.path("offcpu.pb.gz")).unwrap();
        let seconds = number(&shown) / if shown.contains("ms") { 1e3 } else { 1.0 };
        assert!((seconds - downloaded).abs() <= 0.0051, "{downloaded} s for {shown}");
        downloaded
    });
    assert!(0.0 < totals[0] && totals[0] < totals[1], "{totals:?}");
}

fn a_click_also_applies_a_selector_that_was_only_typed(visit: &Visit) {
    for button in ["#services [value=cart]", "#types [value=wall]"] {
        let browser = visit.go("");
        browser.press(&["l", "{thread_name!='none'}"]);
        browser.click_slowly(button);
        browser.sees(&format!("{button}[aria-pressed=true]"), "");
        assert!(browser.url().contains("selector=%7Bthread_name"), "{}", browser.url());
    }
}

fn labels_and_values_are_offered_while_typing(visit: &Visit) {
    let browser = visit.go("");
    browser.press(&["l", "thr"]);
    browser.await_value("$('#offers').innerText", "one label", |offers| offers == "thread_name");
    browser.press(&[DOWN, ENTER, "scr"]);
    browser.await_value("$('#offers').innerText", "one value", |offers| offers == "<script>");
    browser.click("#offers li");
    assert!(!browser.sees("#tables", TAG).contains("plain"));
    assert_eq!(browser.value("$('#selector').value"), r#"{thread_name="<script>"}"#);
    browser.back();
    browser.sees("#tables", "plain");
    assert_eq!(browser.value("$('#selector').value"), "");
}

fn old_data_shows_its_age_and_another_view_has_new_data(visit: &Visit, agent: &Agent) {
    let browser = visit.go("");
    let leave = || {
        let end = shown_end(browser);
        browser.value("Date.now = ((now) => () => now() + 120_000)(Date.now), null");
        browser.sees("#range .stale", " min ago");
        await_that("there is newer data", || visit.scene.stored_until() as f64 / SECOND > end + 0.01);
        end
    };
    leave();
    let uptime = agent.status()["uptime_seconds"].as_f64().unwrap();
    browser.click("#tab-status");
    browser.sees("#summary time:not(.stale)", " s ago");
    assert!(number(&browser.row("Uptime")[1]) >= uptime || uptime >= 120.0);
    let end = leave();
    browser.sees("#summary .stale", " min ago");
    browser.choose("#last [value='60']");
    browser.sees("#range time:not(.stale)", " s ago");
    assert!(shown_end(browser) > end);
}

fn a_reload_shows_the_latest_after_copying_a_link_or_clearing_a_selection(visit: &Visit, agent: &Agent) {
    let browser = visit.go("");
    let (end, link) = (shown_end(browser), browser.copy_link());
    let [[left, top], _] = browser.corners("#timeline");
    browser.drag([left + 5.0, top + 9.0], [left + 30.0, top + 9.0]);
    assert!(shown_end(browser) < end);
    browser.click("#clear");
    browser.settle();
    assert_eq!(browser.value("location.hash"), "");
    await_that("there is newer data", || visit.scene.stored_until() as f64 / SECOND > end + 0.01);
    browser.open(&browser.url());
    assert!(shown_end(browser) > end);
    browser.open(&link);
    assert!(link.starts_with(&agent.url) && shown_end(browser) == end, "{link}");
}

fn a_broken_link_opens_the_default_view_with_a_note(visit: &Visit) {
    let browser = &visit.browser;
    browser.open(&format!("{}/#last=abc", visit.url));
    browser.sees("#link-notes", "last=abc was ignored");
    let time = "2026-01-31T12:00:00.000Z";
    let cut =
        [&format!("range={time}/2026-01"), "end=2026-01-31T12:0", "type=offc", "tab=sta", "selector=%7Bthr", "servi"];
    for part in cut {
        visit.go(&format!("service=cart&{part}"));
        browser.sees("#link-notes", part.split('=').next().unwrap());
        browser.sees("#tables", TAG);
        assert_eq!(browser.value("$('#problems').innerText + $('#link-notes').children.length"), "1", "{part}");
    }
    browser.click("#refresh");
    browser.await_value("$('#link-notes').innerText + location.hash", "no note", |left| left == "#service=cart");
}

fn a_selector_without_its_brace_is_told_so_once(visit: &Visit) {
    let browser = visit.go("service=cart");
    browser.press(&["l", r#"{thread_name="main""#, ENTER]);
    browser.sees("#problems", "lacks its closing }");
    let page = browser.sees("body", "");
    assert_eq!([page.matches("closing }").count(), page.matches("xpected").count()], [1, 0], "{page}");
    browser.press(&["}", ENTER]);
    browser.await_value("$('#problems').innerText", "no problem", |problems| problems == "");
}

fn system_calls_have_a_search_of_their_own(visit: &Visit) {
    let browser = visit.go("");
    browser.press(&["/", "plain"]);
    browser.click("#types [value=syscalls]");
    browser.row("clock_nanosleep");
    browser.press(&["/", "enoent"]);
    assert!(!browser.sees("#tables", "openat").contains("clock_nanosleep"));
    browser.press(&[ESCAPE, "cart"]);
    assert!(!browser.sees("#tables", "clock_nanosleep").contains("markup"));

    // A link from when they had a tab.
    visit.go("tab=syscalls&search=plain").sees("#types [aria-pressed=true]", "System calls");
    browser.sees("#tables", "matches plain");
    browser.click("#tables p button");
    browser.click("#tables [value=clock_nanosleep]");
    browser.sees("#types [aria-pressed=true]", "Slowest");
    browser.row("clock_nanosleep()");
}

fn idle_waits_change_nothing_while_their_box_is_hidden(visit: &Visit) {
    let browser = visit.go("type=offcpu");
    let draws_idle = || {
        browser.settle();
        browser.value("$('.blocked .lesser').getAttribute('d') != $('.blocked .own').getAttribute('d')") == true
    };
    assert!(!draws_idle());
    browser.click("#idle");
    assert!(draws_idle());
    for button in ["#types [value=cpu]", "#types [value=offcpu]", "#tab-status"] {
        browser.click(button);
        assert_eq!(draws_idle(), browser.value("$('#idle').checkVisibility() && $('#idle').checked"), "{button}");
        assert_eq!(draws_idle(), button.contains("offcpu"));
    }
}

fn the_page_recovers_when_the_agent_is_back(visit: &Visit, agent: Agent, line: &str) -> Agent {
    let browser = visit.go("");
    agent.process.terminate().ok();
    browser.click("#services [value=cart]");
    assert_eq!(browser.sees("#problems", "doesn't answer").lines().count(), 1);
    assert_eq!(browser.value("$('#tables').checkVisibility()"), false, "it still shows another service's profile");
    let stopped = visit.scene.stored_until();
    let agent = Agent::from_line(&visit.scene, &format!("{line} {}", visit.url.trim_start_matches("http://")));
    // Nobody touches the page.
    assert!(!browser.sees("#tables", TAG).contains("plain"));
    browser.sees("#services", "markup");
    assert_eq!(browser.value("$('#problems').innerText"), "");
    await_that("the new agent has data", || visit.scene.stored_until() > stopped);
    agent
}

fn a_drag_inside_a_gap_selects_no_other_time(visit: &Visit) {
    let spans: Vec<_> = visit.scene.spans_in("data").collect();
    let gap = spans.windows(2).map(|pair| [pair[0][1], pair[1][0]]).max_by_key(|[from, to]| to.saturating_sub(*from));
    let [from, to] = gap.unwrap().map(|nanos| nanos as f64 / SECOND);
    // The gap fills the middle third of the timeline.
    let browser = visit.go(&visit.browser.fragment_of([2.0 * from - to, 2.0 * to - from]));
    let [[left, top], [right, _]] = browser.corners("#timeline");
    let at = |share: f64| [left + share * (right - left), top + 9.0];
    browser.drag(at(0.45), at(0.55));
    browser.sees("#summary", "No data then");
    assert!((from..to).contains(&shown_end(browser)));
    for kind in ["tail", "syscalls"] {
        browser.click(&format!("#types [value={kind}]"));
        browser.sees("#summary", "No data then");
    }
}

fn times_can_be_typed_and_zoomed_out_of(visit: &Visit) {
    let browser = visit.go("");
    let second = shown_end(browser).floor() - 3.0;
    let [start, end] = [second - 2.0, second].map(|time| browser.rfc3339(time));
    browser.fill("#from", "yesterday");
    browser.press(&[ENTER]);
    browser.sees("#time-problem", r#""yesterday" is not a time"#);
    browser.fill("#from", &start[..19].replace('T', " "));
    browser.fill("#to", &format!("{second}"));
    browser.press(&[ENTER]);
    browser.sees("#range", "UTC: 2 s");
    assert_eq!(browser.value("location.hash"), format!("#last=2&end={end}"));
    assert_eq!(browser.value("$('#last').selectedOptions[0].text"), "Fixed time");
    browser.click("#widen");
    assert!(shown_end(browser) > second && browser.url().contains("last=60"));
    // The last seconds may lie in the gap, but a stored window can't.
    let [from, to] = visit.scene.spans_in("data").nth(1).unwrap().map(|nanos| nanos as f64 / SECOND);
    visit
        .go(&browser.fragment_of([from + 0.4 * (to - from), from + 0.6 * (to - from)]))
        .sees("#timeline-notes", "whole intervals");
    browser.fill("#from", "-3s");
    browser.fill("#to", "now");
    browser.press(&[ENTER]);
    browser.sees("#range", "UTC: 3 s");
    assert_eq!(browser.value("location.hash"), "#last=3");
}

fn a_narrow_window_cuts_off_no_function_and_no_errno(visit: &Visit) {
    let long = "com.example.shop.checkout.payment.AuthorizationServiceImplementation.reserveAndChargeCustomerCard";
    visit.scene.write("stacks", format!("main;{long} 5"));
    let ((_server, url), browser) = (serve(&visit.scene, "stacks"), &visit.browser);
    browser.resize([800, 800]);
    browser.open(&url);
    browser.assert_readable("#tables .function", long);
    browser.open(&visit.url);
    for (kind, cell, text) in
        [("syscalls", ".errno", "ENOENT"), ("wall", ".function", "await_work"), ("tail", "summary", "rest")]
    {
        visit.go(&format!("type={kind}")).assert_readable(&format!("#tables {cell}"), text);
    }
}
