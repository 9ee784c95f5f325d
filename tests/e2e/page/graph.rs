//! The flame graph, on stacks whose shares are exact.

use super::{browser::*, serve};
use crate::support::*;
use std::{io::ErrorKind, net::TcpListener};

/// 50,000 distinct stacks of 1 ms. Five more of 10 s each are wide enough to read.
fn many_stacks(scene: &Scene) {
    let stack =
        |nth: u32| format!("main;serve;route{};step{};leaf{} 1000000\n", nth / 10_000, nth / 10 % 1000, nth % 10);
    let wide = ["parse;walk;walk", "parse;walk;lex", "parse", "write_[k]", "write_[k];copy_[k]"];
    let wide = wide.map(|calls| format!("main;{calls} 10000000000\n"));
    scene.write("stacks", (0..50_000).map(stack).chain(wide).collect::<String>());
}

/// The red, green and blue of the canvas, in a row and at a share of its width.
fn pixel(browser: &Browser, row: u32, share: f64) -> [i64; 3] {
    let pixel =
        format!("$('#canvas').getContext('2d').getImageData({share} * $('#canvas').width, {row} * 19 + 1, 1, 1)");
    serde_json::from_value(browser.value(&format!("[...{pixel}.data].slice(0, 3)"))).unwrap()
}

#[test]
fn fifty_thousand_stacks_can_be_searched_zoomed_and_shared_by_mouse_and_by_keys() {
    needs!("chromium", "chromedriver", "curl");
    let scene = Scene::new();
    many_stacks(&scene);
    let ((_server, url), browser) = (serve(&scene, "stacks --unit ns"), Browser::start(&scene));
    browser.open(&url);
    browser.sees("#summary", "100.00 s");
    assert_eq!(
        browser.painted().join(" "),
        "all main parse walk lex walk serve route0 route1 route2 route3 route4 write copy"
    );
    // The leaves are far narrower than a pixel, and still fill their part of the row and no other.
    assert_eq!(
        [0.29, 0.31, 0.55, 0.79, 0.81].map(|x| pixel(&browser, 5, x) != [0; 3]),
        [false, true, true, true, false]
    );
    assert_eq!(browser.row("[.] walk")[..5], ["10.00%", "10.00%", "10.00 s", "20.00%", "20.00 s"]);
    assert_eq!(browser.row("[k] write")[..5], ["", "10.00%", "10.00 s", "20.00%", "20.00 s"]);
    browser.click("th button[value=children]");
    browser.sees("tbody tr", "main");

    browser.point_at(browser.frame("parse"));
    browser.sees("#tip", "30.00 s (30.00%), self 10.00 s (10.00%)");
    let (plain, parse) = (pixel(&browser, 3, 0.1), browser.frame("parse"));
    browser.press(&["/", "WALK"]);
    browser.sees("#matched", "20.00% in 1 frame");
    assert_ne!(pixel(&browser, 3, 0.1), plain);
    assert_eq!(browser.value("document.querySelectorAll('tbody tr').length"), 1);
    browser.drag(parse, parse);
    browser.sees("#unzoom", "");
    assert_eq!(browser.painted().join(" "), "main all parse walk lex walk");
    browser.back();
    browser.await_value("painted.length", "the whole graph", |count| *count == 14);

    browser.press(&["/", ESCAPE, "leaf7"]);
    browser.sees("#matched", "5.00% in 5,000 frames");
    browser.press(&[ENTER, "nn", UP]);
    browser.sees("#frame", "10.0 ms (0.01%), self 0 ns (0.00%) · step10");
    browser.press(&[RIGHT, ENTER]);
    let leaves = "route0 serve main all step100 leaf0 leaf1 leaf2 leaf3 leaf4 leaf5 leaf6 leaf7 leaf8 leaf9";
    assert_eq!(browser.painted().join(" "), leaves);

    browser.open(&browser.url());
    assert_eq!(browser.painted().join(" "), leaves);
    browser.sees("#matched", "5.00% in 5,000 frames");
    browser.press(&["f", ESCAPE]);
    browser.await_value("painted.length", "the whole graph", |count| *count == 14);
    browser.press(&[HOME, DOWN, DOWN, LEFT]);
    browser.sees("#frame", "· parse");
    browser.press(&["?"]);
    browser.sees("#keys", "Zoom in on the frame");
    browser.assert_kept_to(&url);
}

#[test]
fn it_is_dark_when_asked_and_can_reach_no_other_server() {
    needs!("chromium", "chromedriver", "curl");
    let scene = Scene::new();
    let deep: String = (0..300).map(|nth| format!("call{nth};")).collect();
    scene.write("stacks", format!("{deep}innermost 5"));
    let ((_server, url), browser) = (serve(&scene, "stacks"), Browser::start(&scene));
    let is_dark = |wanted: bool| {
        browser.sees("#theme", if wanted { "Light" } else { "Dark" });
        let green = |css| browser.value(&format!("Number({css}.match(/\\d+/g)[1])")).as_i64().unwrap();
        let [ground, text] =
            ["getComputedStyle($('#view')).backgroundColor", "getComputedStyle($('#view')).color"].map(green);
        assert_eq!([ground < 60, text > 200, pixel(&browser, 1, 0.5)[1] < 128], [wanted; 3]);
    };
    browser.prefer("light");
    browser.open(&url);
    is_dark(false);
    browser.prefer("dark");
    is_dark(true);
    browser.click("#theme");
    browser.open(&url);
    is_dark(false);

    assert!(!browser.painted().contains(&"innermost".into()));
    browser.press(&["/", "inner", ENTER]);
    browser.await_value("painted.at(-1).text", "the graph to scroll", |name| name == "innermost");
    browser.assert_kept_to(&url);

    let other = TcpListener::bind("127.0.0.1:0").unwrap();
    other.set_nonblocking(true).unwrap();
    let fetch =
        format!("fetch('http://{}', {{mode: 'no-cors'}}).catch((error) => error.name)", other.local_addr().unwrap());
    assert_eq!(browser.value(&fetch), "TypeError");
    assert_eq!(other.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    assert!(browser.errors().contains("Content Security Policy"));
}

#[test]
fn a_served_file_is_for_loopback_only_and_bad_input_is_named() {
    needs!("curl");
    let scene = Scene::new();
    scene.write("stacks", "main;parse 5");
    scene.write("prose", "no stacks here");
    let (server, url) = serve(&scene, "stacks");
    for path in ["/", "/page/main.js", "/page/source", "/page/profile", "/page/pprof"] {
        assert_eq!(
            ["Host: localhost", "Host: rebound.example"].map(|host| get(&format!("{url}{path}"), &[host]).0),
            [200, 403]
        );
    }
    for (query, cause) in [("from=-5m", "has no timeline"), ("selector=x", "expected"), ("tpye=cpu", "tpye")] {
        let (status, body) = get(&format!("{url}/page/profile?{query}"), &[]);
        assert!(status == 400 && body.contains(cause), "{query}: {status} {body}");
    }
    scene
        .run(&format!("sojourn report stacks --serve={}", url.trim_start_matches("http://")))
        .fails(1, "cannot listen on");
    scene.run("sojourn report stacks --serve=0.0.0.0:0").fails(2, "loopback");
    scene.run("sojourn report prose --serve=127.0.0.1:0").fails(1, "line 1");
    server.terminate().ok();
}
