//! The chart and the image on a real kubelet, containerd and API server. One cluster serves all steps, as it is slow to start.

mod chart;
mod debian_guest;
mod grafana;
mod outage;
mod pods;

use crate::support::*;
use serde_json::Value;
use std::collections::BTreeSet;

const CPU: &str = "sojourn_cpu_seconds_total";
const VALUES: &str = "
rollout: {minReadySeconds: 0}
dashboard: {enabled: true}
networkPolicy: {enabled: true, from: [{podSelector: {}}]}
otlp: {bearerTokenSecret: {name: backend, key: token}}
config:
  interval: 2s
  frequency: 49
  budget: 10%
  metrics: {expiry: 4s}
  delivery: {catch_up: 100, stagger: false}
  kubernetes: {pod_labels: [example.com/team]}
";

/// The chart as it is installed, with a Collector.
struct Release<'a> {
    cluster: &'a Cluster<'a>,
    collector: Server,
    /// Before the Collector.
    proxy: Server,
}

impl Release<'_> {
    fn helm(&self, verb: &str, settings: &str) {
        let (chart, port) = (in_checkout("helm/sojourn"), self.proxy.address.rsplit(':').next().unwrap());
        let ours = format!("--set otlp.endpoint=http://{}:{port} --set hostFolder=$PWD/host", Cluster::ADDRESS);
        self.cluster
            .run(&format!("helm {verb} sojourn '{}' -n profiling -f values.yaml {ours} {settings}", chart.display()));
    }

    fn await_rollout(&self) {
        self.cluster.run("kubectl -n profiling rollout status daemonset/sojourn");
    }

    fn pod(&self) -> Value {
        self.cluster.first("-n profiling pods --field-selector spec.nodeName=node")
    }

    fn url(&self) -> String {
        format!("http://{}:9464", self.pod()["status"]["podIP"].as_str().unwrap())
    }

    /// On the node.
    fn pid(&self) -> String {
        self.cluster.on_node("pgrep -xf 'sojourn run'").trim().into()
    }

    /// The lines of this kind whose resource has all of the `key=value` pairs. An empty value is an absent one.
    fn received(&self, kind: &str, pairs: &str) -> Vec<Value> {
        let has = |line: &Value, (key, value)| line["resource"][key].as_str().unwrap_or_default() == value;
        let has_all = |line: &Value| pairs.split_whitespace().all(|pair| has(line, pair.split_once('=').unwrap()));
        self.collector.lines_with(|line| (line["type"] == kind || line["name"] == kind) && has_all(line))
    }

    fn cpu(&self, pairs: &str) -> Stacks {
        Stacks::received(self.received("samples", pairs).iter())
    }

    /// The starts of the windows in which the program `private` shows.
    fn private_windows(&self) -> Vec<u64> {
        let all = self.received("samples", "process.executable.name=private");
        all.iter().map(|sample| sample["start"].as_u64().unwrap()).collect()
    }

    fn await_cpu(&self, pairs: &str) {
        self.cluster.await_that(pairs, || self.cpu(pairs).under("main;*;spin") > 0.0);
    }

    /// Waits until a window that starts after this call has arrived, and gives the time of the call.
    fn await_window(&self) -> u64 {
        let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64;
        self.cluster.await_that("a new window arrives", || self.collector.windows().last() > Some(&now));
        now
    }
}

impl Drop for Release<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let resources = BTreeSet::from_iter(self.collector.lines().iter().map(|line| line["resource"].to_string()));
            let state = "kubectl get pods -A; kubectl -n profiling logs daemonset/sojourn 2>&1; tail -n 5 kubelet.log";
            println!("{}{}", self.cluster.run(state), Vec::from_iter(resources).join("\n"));
        }
    }
}

/// Empty while the agent is down.
fn metrics_at(cluster: &Cluster<'_>, url: &str) -> Metrics {
    Metrics(cluster.run(&format!("curl -s -m 5 {url}/metrics || true")))
}

fn start_static_pod(cluster: &Cluster<'_>, namespace: &str, name: &str) {
    let container = r#"{name: main, image: "localhost/work:1", command: [sh, -c, "split 5; sleeper 1 9999000000"]}"#;
    let about = format!("{{name: {name}, namespace: {namespace}}}");
    let pod = format!("apiVersion: v1\nkind: Pod\nmetadata: {about}\nspec: {{containers: [{container}]}}");
    cluster.scene.replace(&format!("static/{name}.yaml"), &pod);
}

#[test]
fn one_helm_install_gives_each_pods_profiles_through_upgrades_and_outages() {
    needs!("root", "kubelet", "kube-apiserver", "kubectl", "etcd", "helm", "containerd", "/usr/lib/cni/bridge");
    needs!("buildah", "busybox", "bpftool", "prometheus", Isolation::CGROUP_V1, in_checkout("target/dist/image.tar"));
    let scene = Scene::on_disk();
    for (source, name) in [("split", "split"), ("split", "private"), ("sleeper", "sleeper"), ("opens", "opens")] {
        scene.build("cc", &format!("{source}.c"), name, "");
    }
    scene.build_image("split private sleeper opens");
    scene.write("values.yaml", VALUES);
    Cluster::with(&scene, |cluster| {
        let collector = Server::collector_of_threads(&scene);
        let proxy = collector.faulty_at(&scene, &format!("{}:4318", Cluster::ADDRESS));
        let release = Release { cluster, collector, proxy };
        cluster.run("kubectl create namespace profiling");
        cluster.run("kubectl label namespace profiling pod-security.kubernetes.io/enforce=privileged");
        cluster.run("kubectl -n profiling create secret generic backend --from-literal token=sesame");
        release.helm("install", "");
        release.await_rollout();
        let flags = ["", "--enable-feature native-histograms"];
        let servers = flags.map(|flags| Prometheus::start(&scene, &release.url(), flags, ""));
        cluster.apply(&include_str!("workloads.yaml").replace("VERSION", env!("CARGO_PKG_VERSION")));
        start_static_pod(cluster, "default", "fixed");

        pods::a_deployment_has_its_names(&release);
        pods::each_kind_of_container_has_its_names(&release);
        pods::the_agent_has_what_it_needs_and_shows_no_profile_to_other_pods(&release);
        servers.into_iter().for_each(|server| grafana::every_query_runs(cluster, &server));
        pods::an_opt_out_holds_and_can_be_taken_back(&release);
        pods::a_deleted_pod_goes_at_once_and_takes_its_series(&release);
        pods::the_agent_stayed_within_its_limit(&release);
        outage::an_upgrade_passes_a_dead_node_and_keeps_what_was_queued(&release);
        outage::nothing_is_guessed_or_lost_while_the_api_server_is_down(&release);
        release.await_cpu("k8s.cronjob.name=report service.name=report");
        outage::uninstalling_leaves_no_program_and_every_window_has_arrived(&release);
    });
}
