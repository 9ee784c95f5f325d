//! An hour of new processes, containers and binaries, with a backend that keeps failing, under a memory limit.

use crate::memory::limit;
use crate::support::*;
use procfs::process::Process;
use std::{collections::BTreeMap, thread::sleep, time::Duration};

/// Each lasts 20 s, and then the next.
const FAULTS: [&str; 12] = ["", "400", "", "hang", "reset", "429 1", "503", "503", "503", "", "401", ""];
const FREQUENCY: f64 = 99.0;

/// Each turn has a binary, a service and ten containers that there never were before.
const CHURN: &str = r#"
for ((turn = 0; ; turn++)); do
  [ ! -e enough ] || { echo "turns $turn"; exec sleep 9999; }
  { cat split; echo $turn; } >build$turn && chmod +x build$turn && ./build$turn 1 >/dev/null && rm build$turn
  tenants "$1" 10
  sleep 0.5
done
"#;

#[test]
#[ignore = "it takes an hour: make test-soak"]
fn an_hour_of_churn_and_faults_leaves_it_flat_and_accounts_for_every_sample() {
    needs!("root", "curl", Isolation::CGROUP_V1, prepared("backends"));
    let minutes = std::env::var("TEST_SOAK_MINUTES").map_or(60, |text| text.parse().unwrap());
    let (own, tenants, scene) = (Cgroups::new(), Cgroups::new(), Scene::on_disk());
    ["split", "tenants"].iter().for_each(|name| scene.build("cc", &format!("{name}.c"), name, ""));
    let collector = Server::collector_of_samples(&scene);
    let front = collector.faulty(&scene);
    let otlp = format!("otlp: {{endpoint: '{}', timeout: 5s}}", front.url());
    scene.write("settings", format!("{otlp}\ndelivery: {{max_size: 1MiB}}\nstore: {{max_age: 1d, max_size: 1GiB}}"));
    scene.write("churn", CHURN);
    let mut churn = scene.start_behind_gate(&format!("exec bash churn '{}'", tenants.0.last().unwrap().display()));
    // With less, samples could be thinned, and one would stand for several.
    let flags = format!("--config settings --listen 127.0.0.1:0 --data-dir data --budget 10% -F {FREQUENCY}");
    let agent = Agent::from_line(&scene, &format!("{} exec sojourn run {flags} -p {}", limit(&own).1, churn.pid()));
    let process = Process::new(agent.process.pid().parse().unwrap()).unwrap();
    scene.open_gate();

    let mut faults = FAULTS.iter().cycle();
    let mut least_in_a_minute = |minute| {
        let mut least = [f64::MAX; 3];
        for step in 0..12 {
            if step % 4 == 0 {
                scene.replace("fault", faults.next().unwrap());
            }
            sleep(Duration::from_secs(5));
            let (kibibytes, metrics) = (process.status().unwrap().rssanon.unwrap() as f64, agent.metrics());
            assert_eq!(metrics.sum("sojourn_agent_shed_level", ""), 0.0);
            let now = [kibibytes, process.fd_count().unwrap() as f64, metrics.sum("sojourn_agent_series", "")];
            least = [0, 1, 2].map(|at| least[at].min(now[at]));
        }
        println!("minute {minute}: {} KiB, {} descriptors, {} series", least[0], least[1], least[2]);
        least
    };
    let history: Vec<_> = (1..=minutes).map(&mut least_in_a_minute).collect();

    scene.replace("fault", "");
    scene.write("enough", "");
    println!("{} turns", churn.await_words("turns "));
    agent.await_window();
    await_that("the queue is empty", || agent.exporter("otlp_profiles")["queued_bytes"] == 0);
    let (metrics, export) = (agent.metrics(), agent.exporter("otlp_profiles"));
    agent.process.terminate().ok();

    let samples = |stacks: Stacks| (stacks.total() * FREQUENCY / SECOND).round();
    let mut received = BTreeMap::<_, f64>::new();
    for line in collector.lines() {
        *received.entry(line["start"].as_u64().unwrap()).or_default() += line["values"][0].as_f64().unwrap();
    }
    let missing = |span: [u64; 2]| samples(scene.report_window(span, "")) - received.get(&span[0]).unwrap_or(&0.0);
    let gaps: Vec<f64> = scene.spans_in("data").map(missing).filter(|&count| count != 0.0).collect();
    let taken = metrics.sum("sojourn_agent_samples_total", r#"signal="cpu""#);
    let lost = metrics.sum("sojourn_agent_lost_total", r#"cause="cpu_sample""#);
    let [delivered, given_up]: [f64; 2] = [received.values().sum(), gaps.iter().sum()];
    println!("{taken} taken, {lost} lost, {delivered} delivered, {given_up} in {} windows; {export}", gaps.len());
    assert_eq!(taken + lost, delivered + given_up);
    // What isn't delivered is counted in requests, of which a window has one or more.
    let [rejected, dropped] = ["rejected", "dropped"].map(|result| export[result].as_u64().unwrap() as usize);
    let is_refused =
        |request: &serde_json::Value| request["path"] == "/v1development/profiles" && request["fault"] == "400";
    assert_eq!(rejected, front.lines_with(is_refused).len());
    assert!((1..=rejected + dropped).contains(&gaps.len()) && gaps.iter().all(|&count| count > 0.0), "{gaps:?}");

    // The store's tables grow for five minutes and begin anew, so each figure is the least of so many.
    let memory_at =
        |minute: usize| history[minute.saturating_sub(5)..minute].iter().map(|it| it[0]).fold(f64::MAX, f64::min);
    let growth = memory_at(minutes) - memory_at(minutes / 3);
    println!("{growth} KiB more at minute {minutes} than at minute {}", minutes / 3);
    assert!(growth <= 512.0);
    let (middle, last) = history[minutes / 3..].split_at(minutes / 3);
    for (at, what) in ["memory", "descriptors", "series"].into_iter().enumerate() {
        let [before, after] = [middle, last].map(|part| part.iter().map(|it| it[at]).fold(0.0, f64::max));
        assert!(after <= 1.1 * before, "its {what} grew from {before} to {after}");
    }
}
