//! Chromium, driven over WebDriver as a person would drive it.

use crate::support::{Background, Run, Scene};
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Read, Write};
use std::time::{Duration, Instant};
use std::{net::TcpStream, process::Command};

pub const ENTER: &str = "\u{e007}";
pub const ESCAPE: &str = "\u{e00c}";
pub const TAB: &str = "\u{e004}";
pub const LEFT: &str = "\u{e012}";
pub const UP: &str = "\u{e013}";
pub const RIGHT: &str = "\u{e014}";
pub const DOWN: &str = "\u{e015}";
pub const HOME: &str = "\u{e011}";
const CONTROL: &str = "\u{e009}";
const SHIFT: &str = "\u{e008}";

/// Only so that a broken test ends.
const TIMEOUT: Duration = Duration::from_secs(90);
/// Keeps the labels of the canvas's last painting, as nothing else can read them.
const WATCH_CANVAS: &str = "const pen = CanvasRenderingContext2D.prototype, { scale, fillText } = pen;
    pen.scale = function (...all) { window.painted = []; scale.apply(this, all); };
    pen.fillText = function (text, x, y, ...rest) {
        painted.push({ text, x, y: y + this.getTransform().f });
        fillText.call(this, text, x, y, ...rest);
    };";

pub type Point = [f64; 2];

pub struct Browser {
    session: String,
    /// The browser is in its process group, and ends with it.
    _driver: Background,
}

/// A test sends thousands of these, and starting `curl` for each would take most of its time.
fn post(url: &str, body: &Value) -> Value {
    let ((address, path), text) = (url.trim_start_matches("http://").split_once('/').unwrap(), body.to_string());
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(crate::support::TIMEOUT)).unwrap();
    let request = format!("POST /{path} HTTP/1.1\r\nHost: {address}\r\nContent-Length: {}\r\n\r\n{text}", text.len());
    stream.write_all(request.as_bytes()).unwrap();
    let mut reader = BufReader::new(stream);
    reader.by_ref().lines().map(Result::unwrap).find(String::is_empty).expect("the end of the headers");
    // The driver keeps the connection open, so the document's own end is the body's.
    let mut documents = serde_json::Deserializer::from_reader(reader).into_iter::<Value>();
    let answer = documents.next().unwrap().unwrap()["value"].take();
    assert!(answer.get("error").is_none(), "{url} {body}: {}", answer["message"]);
    answer
}

impl Browser {
    /// It keeps its files and its downloads in the scene.
    pub fn start(scene: &Scene) -> Self {
        // Its choice of a free port is the same for IPv4 and IPv6, which can fail where only one has it free.
        let line = "export HOME=$PWD TMPDIR=$PWD; for try in 1 2 3; do chromedriver --port=0; done";
        let mut driver = scene.shell(line).start();
        let port = driver.await_words("started successfully on port ");
        let url = format!("http://127.0.0.1:{}/session", port.trim_end_matches('.'));
        let mut arguments = vec![
            "--headless",
            "--window-size=1280,1000",
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--disable-smooth-scrolling",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-quic",
            "--disable-sync",
            "--no-first-run",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ];
        arguments.extend(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        let wishes = json!({
            "acceptInsecureCerts": true,
            "unhandledPromptBehavior": "dismiss and notify",
            "goog:loggingPrefs": {"browser": "ALL", "performance": "ALL"},
            "goog:chromeOptions": {"args": arguments},
        });
        let session = post(&url, &json!({"capabilities": {"alwaysMatch": wishes}}));
        let browser = Self { session: format!("{url}/{}", session["sessionId"].as_str().unwrap()), _driver: driver };
        browser.devtools("Page.addScriptToEvaluateOnNewDocument", json!({"source": WATCH_CANVAS}));
        browser.devtools("Browser.setDownloadBehavior", json!({"behavior": "allow", "downloadPath": scene.path("")}));
        browser
    }

    fn post(&self, path: &str, body: Value) -> Value {
        post(&format!("{}/{path}", self.session), &body)
    }

    fn devtools(&self, command: &str, parameters: Value) {
        self.post("goog/cdp/execute", json!({"cmd": command, "params": parameters}));
    }

    /// Loads it anew, as in another person's browser, even if only its fragment differs.
    pub fn open(&self, url: &str) {
        self.post("url", json!({"url": "about:blank"}));
        self.post("url", json!({"url": url}));
    }

    /// Follows a link within the open page, which is much quicker than loading that.
    pub fn follow(&self, fragment: &str) {
        let go = format!("history.pushState(null, '', {})", json!(format!("#{fragment}")));
        self.value(&format!(
            "document.activeElement.blur(), scrollTo(0, 0), {go}, dispatchEvent(new Event('hashchange'))"
        ));
        self.settle();
    }

    pub fn back(&self) {
        self.post("back", json!({}));
    }

    pub fn prefer(&self, scheme: &str) {
        self.devtools(
            "Emulation.setEmulatedMedia",
            json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]}),
        );
    }

    pub fn resize(&self, [width, height]: [u32; 2]) {
        let metrics = json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.devtools("Emulation.setDeviceMetricsOverride", metrics);
    }

    pub fn rfc3339(&self, unix_seconds: f64) -> String {
        self.value(&format!("new Date({unix_seconds} * 1000).toISOString()")).as_str().unwrap().into()
    }

    /// Of a link whose timeline lies between two times, in Unix seconds.
    pub fn fragment_of(&self, [from, to]: [f64; 2]) -> String {
        format!("last={}&end={}", to - from, self.rfc3339(to))
    }

    /// Presses Copy link, and gives what the page puts on the clipboard.
    pub fn copy_link(&self) -> String {
        self.value("navigator.clipboard.writeText = async (text) => { window.copied = text; }, null");
        self.click("#share");
        self.await_value("window.copied", "a link", Value::is_string).as_str().unwrap().into()
    }

    /// The value of an expression, in which `$` finds an element.
    pub fn value(&self, expression: &str) -> Value {
        let script = format!("const $ = (css) => document.querySelector(css); return {expression}");
        self.post("execute/sync", json!({"script": script, "args": []}))
    }

    pub fn url(&self) -> String {
        self.value("location.href").as_str().unwrap().into()
    }

    #[track_caller]
    pub fn await_value(&self, expression: &str, wanted: &str, holds: impl Fn(&Value) -> bool) -> Value {
        let start = Instant::now();
        loop {
            let value = self.value(expression);
            if holds(&value) {
                return value;
            }
            let page = || self.value("document.body.innerText");
            assert!(start.elapsed() < TIMEOUT, "expected {wanted}, not {value}, on {}\n{}", page(), self.errors());
            std::thread::sleep(Duration::from_millis(30));
        }
    }

    /// Waits until the page has its answers and an element shows these words. Gives all that it shows.
    #[track_caller]
    pub fn sees(&self, css: &str, words: &str) -> String {
        let css = Value::from(css);
        let text = format!("document.body.ariaBusy == 'false' && $({css})?.checkVisibility() && $({css}).innerText");
        let found = self.await_value(&text, words, |text| text.as_str().is_some_and(|text| text.contains(words)));
        found.as_str().unwrap().into()
    }

    /// Waits until the page has its answers.
    pub fn settle(&self) {
        self.await_value("document.body.ariaBusy", "the answers", |is_busy| is_busy == "false");
    }

    /// One of these elements has these words, and no box and no edge of the window hides a part of them.
    #[track_caller]
    pub fn assert_readable(&self, css: &str, words: &str) {
        self.sees("#tables", words);
        let (css, words) = (json!(css), json!(words));
        let overhang = self.value(&format!(
            "((element, text) => {{
                text.selectNodeContents(element);
                const edges = [document.documentElement, $('#tables'), element.closest('td'), element];
                const nearest = Math.min(...edges.map((it) => it.getBoundingClientRect().right));
                return text.getBoundingClientRect().right - nearest;
            }})([...document.querySelectorAll({css})].find((it) => it.innerText.includes({words})), new Range())"
        ));
        assert!(overhang.as_f64().unwrap() < 1.0, "{overhang} pixels of {words} are cut off");
    }

    /// The cells of the first row of a table that has these words.
    #[track_caller]
    pub fn row(&self, words: &str) -> Vec<String> {
        self.sees("#content", words);
        let row =
            format!("[...document.querySelectorAll('tbody tr')].find((it) => it.innerText.includes({}))", json!(words));
        serde_json::from_value(self.value(&format!("[...{row}.cells].map((cell) => cell.innerText)"))).unwrap()
    }

    /// The names that the flame graph shows.
    pub fn painted(&self) -> Vec<String> {
        self.sees("#flame", "");
        serde_json::from_value(self.value("painted.map((label) => label.text)")).unwrap()
    }

    /// Where a name stands in the flame graph.
    #[track_caller]
    pub fn frame(&self, name: &str) -> Point {
        let painted = self.painted();
        let at = painted.iter().position(|text| text == name).unwrap_or_else(|| panic!("no {name} in {painted:?}"));
        let ([[left, top], _], label) = (self.corners("#canvas"), self.value(&format!("painted[{at}]")));
        [left + label["x"].as_f64().unwrap() + 2.0, top + label["y"].as_f64().unwrap()]
    }

    /// Its top left and bottom right.
    pub fn corners(&self, css: &str) -> [Point; 2] {
        let corners =
            format!("((it) => [[it.left, it.top], [it.right, it.bottom]])($({}).getBoundingClientRect())", json!(css));
        serde_json::from_value(self.value(&corners)).unwrap()
    }

    pub fn click(&self, css: &str) {
        self.sees(css, "");
        self.choose(css);
    }

    /// Clicks without waiting for it to show, which the option of a menu never does.
    pub fn choose(&self, css: &str) {
        let element = self.post("element", json!({"using": "css selector", "value": css}));
        let id = element.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        self.post(&format!("element/{id}/click"), json!({}));
    }

    fn act(&self, device: &str, actions: Vec<Value>) {
        self.post("actions", json!({"actions": [{"type": device, "id": device, "actions": actions}]}));
    }

    pub fn point_at(&self, [x, y]: Point) {
        self.act("pointer", vec![json!({"type": "pointerMove", "x": x.round() as i64, "y": y.round() as i64})]);
    }

    pub fn drag(&self, from: Point, to: Point) {
        let go = |[x, y]: Point| json!({"type": "pointerMove", "x": x.round() as i64, "y": y.round() as i64});
        let button = |action| json!({"type": action, "button": 0});
        self.act("pointer", vec![go(from), button("pointerDown"), go(to), button("pointerUp")]);
    }

    /// Holds the button down for as long as a person may, in which time the server can answer.
    pub fn click_slowly(&self, css: &str) {
        let [[left, top], _] = self.corners(css);
        self.point_at([left + 9.0, top + 9.0]);
        let button = |action| json!({"type": action, "button": 0});
        self.act(
            "pointer",
            vec![button("pointerDown"), json!({"type": "pause", "duration": 400}), button("pointerUp")],
        );
    }

    /// Types over what a box holds.
    pub fn fill(&self, css: &str, text: &str) {
        self.click(css);
        self.holding(CONTROL, || self.press(&["a"]));
        self.press(&[text]);
    }

    pub fn press(&self, keys: &[&str]) {
        let stroke = |key: char| ["keyDown", "keyUp"].map(|action| json!({"type": action, "value": key}));
        self.act("key", keys.concat().chars().flat_map(stroke).collect());
    }

    pub fn with_shift(&self, action: impl FnOnce()) {
        self.holding(SHIFT, action);
    }

    fn holding(&self, key: &str, action: impl FnOnce()) {
        self.act("key", vec![json!({"type": "keyDown", "value": key})]);
        action();
        self.act("key", vec![json!({"type": "keyUp", "value": key})]);
    }

    fn log(&self, name: &str) -> Vec<Value> {
        serde_json::from_value(self.post("se/log", json!({"type": name}))).unwrap()
    }

    /// What the console has shown since the last call, without the refusals of requests.
    pub fn errors(&self) -> String {
        let entries = self.log("browser").into_iter().filter(|it| it["level"] == "SEVERE" && it["source"] != "network");
        entries.map(|entry| entry["message"].to_string() + "\n").collect()
    }

    /// So far no script has failed, the policy has refused nothing, and each request went to this server.
    #[track_caller]
    pub fn assert_kept_to(&self, server: &str) {
        let events = self.log("performance");
        let events =
            events.iter().map(|entry| serde_json::from_str::<Value>(entry["message"].as_str().unwrap()).unwrap());
        let requests =
            events.map(|mut it| it["message"].take()).filter(|it| it["method"] == "Network.requestWillBeSent");
        // The browser's own start page loads files from within itself.
        let of_page =
            requests.filter(|it| it["params"]["documentURL"].as_str().is_some_and(|url| url.starts_with(server)));
        let urls: Vec<_> = of_page.map(|it| it["params"]["request"]["url"].as_str().unwrap().to_owned()).collect();
        assert!(urls.iter().any(|url| url.contains("/page/profile?")), "{urls:#?}");
        assert!(urls.iter().all(|url| url.starts_with(&format!("{server}/"))), "{urls:#?}");
        assert_eq!(self.errors(), "");
    }
}

impl Drop for Browser {
    /// A browser that is asked to end leaves no files behind.
    fn drop(&mut self) {
        let _ = Command::new("curl").args(["-s", "--noproxy", "*", "-m", "20", "-X", "DELETE", &self.session]).output();
    }
}
