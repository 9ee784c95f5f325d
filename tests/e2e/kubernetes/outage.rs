//! Upgrades, a dead API server, and the end of a release.

use super::{Release, metrics_at, start_static_pod};
use std::collections::BTreeSet;

const FOLDER: &str = "host/profiling.sojourn";
/// No kubelet serves these.
const NODES: &str = "
{apiVersion: v1, kind: Node, metadata: {name: dead, labels: {kubernetes.io/os: linux, kubernetes.io/arch: amd64}}}
---
apiVersion: v1
kind: Node
metadata: {name: virtual, labels: {kubernetes.io/os: linux, kubernetes.io/arch: amd64, type: virtual-kubelet}}
";

pub fn an_upgrade_passes_a_dead_node_and_keeps_what_was_queued(release: &Release<'_>) {
    let (scene, before) = (release.cluster.scene, release.pod()["metadata"]["uid"].take());
    scene.replace("fault", "503");
    release.cluster.apply(NODES);
    let wanted = || release.cluster.first("-n profiling daemonsets")["status"]["desiredNumberScheduled"].take();
    release.cluster.await_that("the dead node is to have an agent, and the virtual one isn't", || wanted() == 2);
    release.cluster.run("kubectl delete node virtual");
    assert_eq!(wanted(), 2);
    let stored = scene.windows_in(FOLDER).len();
    release.cluster.await_that("windows wait in the queue", || scene.windows_in(FOLDER).len() > stored + 1);
    release.helm(
        "upgrade",
        "--set config.labels.stage=upgraded --set 'selection.namespaces={default}' --set selection.hostProcesses=false",
    );
    release.cluster.await_that("the live node has a new agent", || {
        let pod = release.pod();
        pod["metadata"]["uid"] != before && pod["status"]["containerStatuses"][0]["ready"] == true
    });
    release.cluster.run("kubectl delete node dead");
    release.await_rollout();
    assert!(!scene.windows_in(FOLDER).is_subset(&release.collector.windows()));
    scene.replace("fault", "");
    release.await_cpu("stage=upgraded k8s.deployment.name=shop");
}

pub fn nothing_is_guessed_or_lost_while_the_api_server_is_down(release: &Release<'_>) {
    let (cluster, url) = (release.cluster, release.url());
    let watches = || metrics_at(cluster, &url).series("sojourn_agent_kubernetes_up", "").next().map(|series| series.1);
    assert_eq!(watches(), Some(1.0));
    cluster.stop_api_server();
    cluster.await_that("the agent notices", || watches() == Some(0.0));
    // The kubelet restarts it, and all that it then knows is from its disk.
    let first = release.pid();
    cluster.on_node(&format!("sh -c 'kill {first}; while [ -e /proc/{first} ]; do sleep 0.1; done'"));
    cluster.await_that("the agent is back", || watches() == Some(0.0));
    start_static_pod(cluster, "default", "wanted");
    start_static_pod(cluster, "kube-public", "unwanted");
    cluster.await_that("both have done their work", || {
        cluster.on_node("pgrep -xfc 'sleeper 1 9999000000' || true").trim() == "3"
    });
    let restart = release.await_window();
    let is_new = |sample: &&serde_json::Value| sample["start"].as_u64() > Some(restart);
    cluster.await_that("a known pod has its names", || {
        release
            .received("off_cpu", "k8s.deployment.name=shop k8s.container.name=web")
            .iter()
            .any(|sample| is_new(&sample))
    });
    assert_eq!(release.cpu("k8s.pod.name=wanted-node").total(), 0.0);

    cluster.start_api_server();
    cluster.await_that("the watch recovers", || watches() == Some(1.0));
    // It spun only during the outage.
    release.await_cpu("k8s.pod.name=wanted-node k8s.container.name=main");
    release.await_window();
    let upgraded =
        release.collector.lines_with(|line| line["resource"]["stage"] == "upgraded" && line["kind"] == "sample");
    let of_workloads = upgraded.iter().map(|line| &line["resource"]).filter(|its| its["service.name"] != "[interrupt]");
    for resource in of_workloads {
        assert!(resource["k8s.namespace.name"] == "default" && resource["k8s.pod.name"] != "vault", "{resource}");
    }
}

pub fn uninstalling_leaves_no_program_and_every_window_has_arrived(release: &Release<'_>) {
    let cluster = release.cluster;
    let held = cluster.on_node(&format!("sh -c 'cat /proc/{}/fdinfo/* || true'", release.pid()));
    let programs: BTreeSet<_> = held.lines().filter_map(|line| line.strip_prefix("prog_id:\t")).collect();
    let loaded = || {
        programs.iter().filter(|id| cluster.scene.run(&format!("bpftool prog show id {id}")).code == Some(0)).count()
    };
    assert!(loaded() > 8, "{held}");
    cluster.run(
        "helm uninstall sojourn -n profiling --wait && kubectl -n profiling wait --for delete pod --all --timeout 60s",
    );
    cluster.await_that("its programs are gone", || loaded() == 0);
    assert!(!cluster.run("kubectl get clusterroles,clusterrolebindings,priorityclasses").contains("sojourn"));

    let (stored, arrived) = (cluster.scene.windows_in(FOLDER), release.collector.windows());
    println!("{} windows", stored.len());
    assert!(stored.len() > 20 && stored.is_subset(&arrived), "lost: {:?}", stored.difference(&arrived));
}
