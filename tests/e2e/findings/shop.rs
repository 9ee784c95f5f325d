//! A shop of services with planted faults, each beside a twin under a light load.

use super::site::*;
use crate::{page::browser::Browser, support::*};
use std::collections::BTreeSet;

/// How many threads are at the fault, on average.
#[derive(Clone, Copy)]
enum Truth {
    /// It follows from the load.
    Threads(f64),
    /// By the kernel's count of the service's time on a CPU, or in a run queue.
    Running,
    Queued,
    /// By its cgroup's count.
    Throttled,
    /// So many are at work, and those that neither run nor queue are blocked.
    Blocked(f64),
    /// By the seconds that the service prints.
    Printed,
    NoThread,
    /// So many tasks, as follows from the load.
    Tasks(f64),
    /// By the sum of its tasks' seconds, or of its bytes, that the service prints.
    Leaked,
}

#[derive(Clone, Copy)]
enum Load {
    /// So many clients, the length of their job, and their pause, in milliseconds.
    Http(u32, u32, u32),
    /// `PORT` stands for the service's. The second is for the twin.
    Command(&'static str, &'static str),
}

use {Load::*, Truth::*};

struct Fault {
    service: &'static str,
    load: Load,
    /// Two CPUs can't serve all that need one, so those take turns: the shift, and the CPU.
    shift: Option<(usize, usize)>,
    reason: &'static str,
    function: &'static str,
    words: &'static str,
    truth: Truth,
}

const fn fault(
    service: &'static str,
    load: Load,
    reason: &'static str,
    place: [&'static str; 2],
    truth: Truth,
) -> Fault {
    Fault { service, load, shift: None, reason, function: place[0], words: place[1], truth }
}

const fn shift(nth: usize, cpu: usize, fault: Fault) -> Fault {
    Fault { shift: Some((nth, cpu)), ..fault }
}

const SHIFTS: usize = 3;
const FOR_EVER: u32 = 1_000_000;
const LOOP: &str = "block an event loop";
const PGBENCH: Load = Command(
    "pgbench -h 127.0.0.1 -p PORT -U shop -n -T 600 -c 5 -f row-lock.sql postgres",
    "pgbench -h 127.0.0.1 -p PORT -U shop -n -T 600 -c 5 -R 10 -f update.sql postgres",
);
const GETS: &str = "redis-cli -p PORT -r 6000 -i 0.1 get product:1";

/// A service is `PROGRAM-JOB`, and then anything.
#[rustfmt::skip]
const FAULTS: [Fault; 38] = [
    fault("c-mutex", Http(4, 100, 0), "lock", ["reserve_stock", "holder sleeps in `write_audit_log` (service.c:"], Threads(3.0)),
    fault("c-pool", Http(6, 200, 0), "lock", ["borrow_connection", "holder waits for a network peer in `fetch_rates`"], Threads(4.0)),
    fault("c-peer", Http(3, 300, 0), "network", ["fetch_rates", "The service `rates` ends the wait"], Threads(3.0)),
    fault("c-turns", Http(2, 300, 0), "network", ["fetch_rates", ""], Threads(2.0)),
    fault("c-peer-hung", Http(2, FOR_EVER, 0), "network", ["fetch_rates", ""], Threads(2.0)),
    fault("c-loop", Http(1, 200, 100), "sleep", ["write_audit_log", LOOP], Threads(0.67)),
    fault("c-refused", Http(1, 30, 100), "errors", ["dial", "`connect` fails with ECONNREFUSED"], NoThread),
    fault("c-hot-throttled", Http(1, 100, 0), "throttled", ["price_order", "CPU limit"], Throttled),
    fault("go-flock", Http(4, 100, 0), "lock", ["main.lockCatalog", "(service.go:"], Threads(3.0)),
    fault("java-lock", Http(5, 100, 0), "lock", ["Service.updateStock", "holder sleeps in the same function"], Threads(4.0)),
    fault("java-monitor", Http(3, 100, 0), "lock", ["Service.auditLog", "(Service.java:"], Threads(2.0)),
    fault("java-semaphore", Http(7, 200, 0), "lock", ["Service.chargeCard", "`Service.fetchRates`"], Threads(5.0)),
    fault("java-pool", Http(6, 200, 0), "lock", ["Service.borrowConnection", "`Service.fetchRates`"], Threads(4.0)),
    fault("java-peer", Http(3, 300, 0), "network", ["Service.fetchRates", "`rates`"], Threads(3.0)),
    fault("python-lock", Http(4, 100, 0), "lock", ["update_cache", "holder sleeps in the same function"], Threads(3.0)),
    fault("python-pool", Http(6, 200, 0), "lock", ["load_order", "holder waits for a network peer in `fetch_rates`"], Threads(4.0)),
    fault("python-peer-hung", Http(3, FOR_EVER, 0), "network", ["fetch_rates", "(service.py:"], Threads(3.0)),
    fault("python-loop", Http(1, 300, 100), "network", ["fetch_rates", LOOP], Threads(0.75)),
    fault("node-sync", Http(1, 400, 200), "child", ["makeThumb", LOOP], Threads(0.67)),
    fault("postgres-rows", PGBENCH, "lock", ["XactLockTableWait", "holder sleeps in `pg_sleep`"], Threads(4.0)),
    fault("redis-sleep", Command("redis-cli -p PORT -r 6000 -i 0.2 debug sleep 0.2", GETS), "sleep", ["debugCommand", LOOP], Threads(0.5)),
    fault("nginx-log", Http(2, 0, 0), "pipe", ["ngx_http_free_request", LOOP], Threads(1.0)),
    fault("go-mutex", Http(5, 100, 0), "lock", ["main.reserveStock", "goroutines wait for a lock"], Tasks(4.0)),
    fault("go-backlog", Http(5, 100, 0), "channel", ["main.enqueueOrder", "wait for a channel"], Tasks(5.0)),
    fault("go-peer", Http(3, 300, 0), "network", ["main.fetchRates", "which calls `net/http.Get`"], Tasks(3.0)),
    fault("go-strays", Http(1, 100, 200), "leak", ["main.awaitPayment", "Leaked goroutines"], Leaked),
    fault("python-await", Http(3, 300, 0), "network", ["fetch_quote", "tasks wait for a network peer"], Tasks(3.0)),
    fault("go-leak", Http(1, 128, 200), "leak", ["main.keepReceipt", "only grows"], Leaked),
    fault("c-leak", Http(1, 128, 200), "leak", ["keep_receipt", "only grows"], Leaked),
    fault("python-leak", Http(1, 128, 200), "leak", ["keep_receipt", "(service.py:"], Leaked),
    shift(0, 0, fault("c-hot", Http(1, 300, 0), "cpu", ["price_order", "(service.c:"], Running)),
    shift(0, 0, fault("c-hot-queued", Http(1, 100, 0), "runqueue", ["price_order", "The service `c-hot` had the CPU"], Queued)),
    shift(0, 1, fault("python-gil", Http(4, 200, 0), "gil", ["score_items", "holder runs in the same function"], Blocked(4.0))),
    shift(1, 0, fault("java-gc", Http(1, 500, 0), "gc", ["Service.fillCache", "stopped for the garbage collector"], Printed)),
    shift(1, 1, fault("go-hot", Http(1, 100, 0), "cpu", ["main.rankProducts", ""], Running)),
    shift(2, 0, fault("node-hot", Http(1, 100, 0), "cpu", ["renderPage", "(service.js:"], Running)),
    shift(2, 1, fault("redis-bits", Command("redis-cli -p PORT -r 60000 bitcount visitors", GETS), "cpu", ["redisPopcount", ""], Running)),
    shift(2, 0, fault("c-disk", Http(3, 500, 0), "disk", ["append_ledger", "`fsync`"], Blocked(3.0))),
];

const STORM: &str = "storm";

fn is_healthy(service: &str) -> bool {
    service != STORM && FAULTS.iter().all(|fault| fault.service != service)
}

fn port(nth: usize, is_twin: bool) -> usize {
    8001 + 2 * nth + usize::from(is_twin)
}

fn command(service: &str, port: usize, is_twin: bool) -> String {
    let (program, job) = service.split_once('-').map(|(it, rest)| (it, rest.split('-').next().unwrap())).unwrap();
    let java = prepared("runtimes/openjdk-debian/bin/java").display().to_string();
    match program {
        // The temporary folder may be memory.
        "c" if job == "disk" => format!("env -C '{}' $PWD/c-service {port} {job}", env!("CARGO_TARGET_TMPDIR")),
        "c" | "go" => format!("./{program}-service {port} {job}"),
        "java" => format!("{java} -XX:+UseSerialGC -Xmx48m Service {port} {job}"),
        "python" => format!("/usr/bin/python3 service.py {port} {job}"),
        "node" => format!("{} service.js {port} {job}", node()),
        _ => format!("./servers {program} {port} {}", if is_twin { "" } else { "fault" }),
    }
}

fn open() -> Option<Site> {
    let (scene, cpus) = (Scene::with(&["storm"]), two_cpus()?);
    scene.run(&format!("cp '{}'/* .", workload("shop").display())).ok();
    scene.build("cc", "shop/service.c", "c-service", "-g");
    let javac = prepared("runtimes/openjdk-debian/bin/javac");
    scene.run(&format!("go build -o go-service service.go && '{}' Service.java", javac.display())).ok();
    scene.write("update.sql", "update stock set n = n + 1 where id = 1;");
    scene.write("row-lock.sql", "begin; update stock set n = n + 1 where id = 1; select pg_sleep(0.2); commit;");
    let mut site = Site::new(scene);
    site.serve("rates", &format!("{} service.js 8000 timer", node()));
    for (nth, Fault { service, shift, .. }) in FAULTS.iter().enumerate() {
        // A cgroup's count of throttled time is the sum over its CPUs.
        let cpu = shift.map(|(_, cpu)| cpu).or(service.ends_with("throttled").then_some(1));
        let pinned = cpu.map(|cpu| format!("taskset -c {} ", cpus[cpu])).unwrap_or_default();
        site.serve(service, &(pinned + &command(service, port(nth, false), false)));
        site.serve(&format!("healthy-{service}"), &command(service, port(nth, true), true));
    }
    let is_shared_out =
        site.cgroups.limit_cpu_of("c-hot-throttled", 0.05) && site.cgroups.weigh_cpu_of("c-hot-queued", 0.2);
    // All the others ask it, so on a full host it would queue for real.
    site.cgroups.weigh_cpu_of("rates", 20.0);
    if !is_shared_out && skip("no CPU controller reaches our cgroup") {
        return None;
    }
    (8000..port(FAULTS.len(), false)).for_each(|port| site.await_port(port));
    Some(site)
}

/// Of the faults in one shift, or else of those that need none and of all twins.
fn start_loads(site: &Site, shift: Option<usize>) -> Vec<Background> {
    let (mut http, mut running) = (Vec::new(), Vec::new());
    for (nth, fault) in FAULTS.iter().enumerate() {
        let is_due = fault.shift.map(|(its, _)| its) == shift;
        for (is_twin, _) in [(false, is_due), (true, shift.is_none())].into_iter().filter(|it| it.1) {
            let port = port(nth, is_twin);
            match (fault.load, is_twin) {
                (Http(clients, length, pause), false) => http.push(format!("{port}/{length},{clients},{pause}")),
                (Http(..), true) => http.push(format!("{port}/2,2,700")),
                (Command(line, _), false) | (Command(_, line), true) => {
                    running.push(site.load(&line.replace("PORT", &port.to_string())));
                }
            }
        }
    }
    running.push(site.http_load(&http));
    running
}

/// The seconds that a fault's threads have spent there so far, from some start.
fn seconds(site: &Site, fault: &Fault) -> Option<f64> {
    let [running, queued] = [0, 1].map(|field| site.scheduler_seconds(fault.service, field));
    Some(match fault.truth {
        Threads(count) | Tasks(count) => count * unix_seconds(),
        Running => running,
        Queued => queued,
        Throttled => site.throttled_seconds(fault.service),
        Blocked(count) => count * unix_seconds() - running - queued,
        Printed | Leaked => site.scene.read(&format!("{}.log", fault.service)).lines().last()?.parse().unwrap(),
        NoThread => return None,
    })
}

/// Runs `wait`, which gives the times between which to look, and says what is wrong with the faults of that shift.
fn judge(site: &Site, agent: &Agent, shift: Option<usize>, wait: impl FnOnce() -> [f64; 2]) -> Vec<String> {
    let faults: Vec<_> = FAULTS.iter().filter(|fault| fault.shift.map(|(its, _)| its) == shift).collect();
    let measure = || (unix_seconds(), Vec::from_iter(faults.iter().map(|fault| seconds(site, fault))));
    let ((start, before), times, (end, after)) = (measure(), wait(), measure());
    let found = findings(agent, times);
    let mismatch = |(nth, &&Fault { service, reason, function, words, truth, .. }): (usize, &&Fault)| {
        let average = before[nth].zip(after[nth]).map(|(before, after)| (after - before) / (end - start));
        let tolerance = if matches!(truth, Tasks(_) | Leaked) { 0.15 } else { 0.2 };
        Expected { service, reason, function, words, average }.mismatch(&found, tolerance)
    };
    faults.iter().enumerate().filter_map(mismatch).chain(false_alarms(&found, is_healthy)).collect()
}

/// The chart's rules for workloads, with their minutes turned into seconds.
fn start_alerts(scene: &Scene, agent: &Agent) -> Prometheus {
    let rules = std::fs::read_to_string(in_checkout("helm/sojourn/files/alerts.yaml")).unwrap();
    let rules =
        rules.split_once("  - name: sojourn-workloads\n").unwrap().1.replace("[5m]", "[20s]").replace("10m", "5s");
    scene.write("rules.yml", format!("groups:\n  - name: workloads\n    interval: 1s\n{rules}"));
    Prometheus::with_rules(scene, &agent.url, "rules.yml")
}

fn wrong_alerts(prometheus: &Prometheus) -> Vec<String> {
    let fired = |alert: &str| {
        prometheus.labels(
            &format!(r#"max_over_time(ALERTS{{alertname=~"{alert}",alertstate="firing"}}[10m])"#),
            "service_name",
        )
    };
    let mut wrong = Vec::new();
    for (alert, reasons) in
        [("Contended", &["lock", "gil"][..]), ("Throttled", &["throttled"]), ("Queued", &["runqueue"])]
    {
        let faulty =
            FAULTS.iter().filter(|fault| reasons.contains(&fault.reason)).map(|fault| fault.service.to_owned());
        let silent = &BTreeSet::from_iter(faulty) - &fired(&format!("SojournWorkload{alert}.*"));
        wrong.extend(silent.into_iter().map(|service| format!("{service} is not called {alert}")));
    }
    let healthy = fired(".+").into_iter().filter(|service| is_healthy(service));
    wrong.into_iter().chain(healthy.map(|service| format!("{service} is healthy, but has an alert"))).collect()
}

/// Clicks the service, and then its finding. Gives what is wrong with what the page shows then.
fn click_through(browser: &Browser, &Fault { service, reason, function, .. }: &Fault) -> Option<String> {
    let is_in_sight = |css: &str| {
        browser.settle();
        let bottom = format!("$({css:?})?.checkVisibility() && $({css:?}).getBoundingClientRect().bottom");
        browser.value(&bottom).as_f64().is_some_and(|bottom| bottom <= 801.0)
    };
    browser.choose(&format!("#services [value={service}]"));
    let subject = if reason == "errors" { "ECONNREFUSED" } else { function };
    let finding = format!("#finding-list [href*='search=%22{subject}%22']");
    if !is_in_sight(&finding) {
        return Some(format!("{service} has no finding on the page"));
    }
    browser.choose(&finding);
    let (mark, caption) = if reason == "errors" { ("#tables .errno", "#tables") } else { ("#cursor", "#frame") };
    let is_shown = is_in_sight(mark) && browser.sees(caption, "").contains(subject);
    (!is_shown).then(|| format!("{service}'s finding doesn't lead to {subject}: {}", browser.sees("#view", "")))
}

/// The faults that the page doesn't show within two clicks. Those of a shift have ended, so they get a link to its time.
fn hidden_on_the_page(scene: &Scene, agent: &Agent, shifts: &[[f64; 2]]) -> Vec<String> {
    let browser = Browser::start(scene);
    browser.resize([1280, 800]);
    browser.open(&agent.url);
    let (start, mut hidden) = (unix_seconds(), Vec::new());
    for shift in [None].into_iter().chain((0..SHIFTS).map(Some)) {
        browser.follow(
            &shift.map_or(String::new(), |nth| browser.fragment_of([shifts[nth][0] + 2.0, shifts[nth][1] - 5.0])),
        );
        // The list stays on every screen, so going back to the first for each fault would only take longer.
        let listed = browser.sees("#services", "");
        for fault in FAULTS.iter().filter(|fault| fault.shift.map(|(its, _)| its) == shift) {
            assert!(listed.lines().any(|line| line == fault.service), "the first screen lacks {}", fault.service);
            hidden.extend(click_through(&browser, fault));
        }
    }
    println!("the page's clicks took {:.1} s", unix_seconds() - start);
    hidden
}

#[test]
#[ignore = "the next test asks the same of a harder host: make test-busy"]
fn each_fault_is_its_services_first_finding_and_the_healthy_have_none() {
    check_shop(false);
}

#[test]
fn the_findings_are_the_same_beside_a_storm_of_calls() {
    check_shop(true);
}

fn check_shop(has_storm: bool) {
    needs!("root", "go", "nginx", "redis-server", "pgbench", "/usr/lib/postgresql", "prometheus", &node());
    needs!("chromium", "chromedriver");
    let Some(mut site) = open() else { return };
    if has_storm {
        site.serve(STORM, "./storm calls 9999");
        // With an equal share of two CPUs, it would make the healthy queue for real.
        site.cgroups.weigh_cpu_of(STORM, 0.05);
    }
    // The peers hang before the agent comes.
    let _loads = start_loads(&site, None);
    std::thread::sleep(std::time::Duration::from_secs(2));
    let agent = site.start_agent();
    let prometheus = start_alerts(&site.scene, &agent);
    let (first, mut wrong) = (after_windows(&site, 1), Vec::new());
    let (mut last, mut shifts) = (first, Vec::new());
    let of_whole_time = judge(&site, &agent, None, || {
        for nth in 0..SHIFTS {
            let _loads = start_loads(&site, Some(nth));
            wrong.extend(judge(&site, &agent, Some(nth), || {
                shifts.push([std::mem::replace(&mut last, after_windows(&site, 2)), last]);
                shifts[nth]
            }));
        }
        [first, last]
    });
    println!("{}", site.scene.table(&format!("{} --percent-limit 2", agent.url)));
    wrong.extend(of_whole_time.into_iter().chain(wrong_alerts(&prometheus)));
    assert!(!has_storm || agent.metrics().sum("sojourn_agent_observed_ratio", r#"signal="syscalls""#) < 0.05);
    // By now they have hung for longer than `idle.after`.
    let hung = site
        .scene
        .report(&format!(r#"{} --from -5s --type offcpu --selector 'service=~"[cp].*hung",idle="false"'"#, agent.url));
    wrong.extend((hung.under("fetch_rates") <= 45.0 * SECOND).then(|| format!("hung waits count as idle: {hung:?}")));
    wrong.extend(hidden_on_the_page(&site.scene, &agent, &shifts));
    // Only time slices then see its short bursts, and can miss them all.
    if has_storm && agent.process.stderr().contains(NO_FENTRY) {
        say_untested("fentry, to count each refused connection");
        wrong.retain(|words| !words.starts_with("c-refused has no finding"));
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}
