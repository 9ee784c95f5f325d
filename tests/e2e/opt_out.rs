//! Pods that the agent first meets while the API server is down.

use crate::support::*;
use rustix::process::Signal;
use serde_json::json;

#[test]
fn their_data_waits_on_the_node_through_a_reload_and_only_that_of_a_willing_pod_is_ever_sent() {
    needs!("root", "curl", prepared("backends"));
    let (cgroups, scene) = (Cgroups::new(), Scene::with(&["sleeper"]));
    let ids = |nth: u8| (format!("0a1b2c3d-1111-2222-3333-44445555666{nth}"), nth.to_string().repeat(64));
    // The first has more stacks than stay in memory. The third is deleted before the server is back.
    let lines =
        ["for n in {1..400}; do sleeper 9999 300000 & done; wait", "sleeper 9999 300000", "sleeper 9999 300000"];
    let mut targets = Vec::from_iter((0..).zip(lines).map(|(nth, line)| {
        let (target, (uid, id)) = (scene.start_behind_gate(line), ids(nth));
        cgroups.enter(&format!("kubepods/pod{uid}/{id}"), &target.pid());
        scene.open_gate();
        target
    }));
    let (api, collector) = (ApiServer::start(None), Server::collector(&scene, "http"));
    scene.write("kubeconfig", ApiServer::kubeconfig(&api.address));
    let settings =
        format!("kubernetes: {{node_name: node, kubeconfig: kubeconfig}}\notlp: {{endpoint: '{}'}}", collector.url());
    scene.write("settings", &settings);
    let pids = Vec::from_iter(targets.iter().map(Background::pid)).join(",");
    let mut agent = Agent::start(&scene, &format!("--config settings --signals offcpu --interval 1s -p {pids}"));
    agent.await_windows(3);
    scene.write("settings", format!("{settings}\nfrequency: 20"));
    agent.process.signal(Signal::HUP);
    agent.process.await_words("the configuration was reloaded");
    drop(targets.pop());
    agent.await_window();
    let unnamed = format!("ls -l /proc/{}/fd | grep -c '/data/.*deleted'", agent.process.pid());
    let files = || scene.run(&unnamed).stdout.trim().parse::<u32>().unwrap();
    // Indexes of symbols lie in such files too, and a few may still come.
    let of_symbols = files() + 4;
    await_that("some is on disk", || files() >= of_symbols + 2);
    await_that("a nameless pod would have gone", || agent.status()["uptime_seconds"].as_u64() > Some(20));
    let of_pods = || collector.lines_with(|line| line["resource"]["k8s.pod.uid"].is_string());
    assert!(of_pods().is_empty());
    let during_outage = agent.metrics().sum("sojourn_agent_windows_total", "");

    let pod = |nth, name: &str, consent: &str| {
        let ((uid, id), annotations) = (ids(nth), json!({"sojourn/profile": consent}));
        let status = json!({"containerStatuses": [{"name": "main", "containerID": format!("containerd://{id}")}]});
        json!({"metadata": {"uid": uid, "name": name, "namespace": "shop", "annotations": annotations}, "status": status})
    };
    api.state.lock().unwrap().pods = Some(vec![pod(0, "web", "true"), pod(1, "vault", "false")]);
    await_that("all is back from the disk", || files() <= of_symbols);
    // Each of its processes has two threads.
    let waited = || agent.metrics().sum_or_zero("sojourn_offcpu_seconds_total", "web");
    let windows = || agent.metrics().sum("sojourn_agent_windows_total", "");
    assert!(windows() > during_outage);
    await_that("all is counted", || waited() > 800.0 * (windows() - 2.0));
    assert_eq!(agent.metrics().sum("sojourn_agent_lost_total", "unknown_pod"), 0.0);
    let first = *scene.stored_windows().first().unwrap();
    // A late part starts some milliseconds after its window.
    await_that("the first is sent", || collector.windows().range(first..first + 9_000_000).next().is_some());
    for line in of_pods() {
        let names = ["service.namespace", "service.instance.id", "k8s.pod.name"].map(|key| &line["resource"][key]);
        assert_eq!(names, ["shop", "shop.web.main", "web"], "{line}");
    }
}
