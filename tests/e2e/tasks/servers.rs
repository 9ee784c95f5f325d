//! Real Go servers, against their own `/debug/pprof`.

use crate::support::*;
use std::collections::{BTreeMap, BTreeSet};

/// Go 1.19 keeps only so many of a stack's innermost frames.
const DEPTH: usize = 24;

/// By its innermost functions, without the arguments of generic ones, and without those that `keep` refuses.
fn by_stack(stacks: &Stacks, keep: impl Fn(&str) -> bool) -> BTreeMap<Vec<&str>, f64> {
    let mut sums = BTreeMap::new();
    for (stack, weight) in &stacks.0 {
        let own = stack.rsplit(";[goroutine];").next().unwrap().rsplit(';');
        let names =
            own.map(|name| name.split('[').next().unwrap()).filter(|name| keep(name) && !name.starts_with("runtime."));
        *sums.entry(names.take(DEPTH).collect()).or_default() += weight;
    }
    sums
}

fn compare(what: &str, ours: &Stacks, theirs: &Stacks, scale: f64) {
    let (total, theirs) = (theirs.total(), by_stack(theirs, |_| true));
    // Go leaves out the wrappers that its compiler made, and the runtime's own goroutines.
    let known = BTreeSet::from_iter(theirs.keys().flatten().copied());
    let (ours, mut largest) = (by_stack(ours, |name| known.contains(name)), Vec::from_iter(&theirs));
    largest.retain(|(stack, _)| !stack.is_empty());
    largest.sort_by(|a, b| b.1.total_cmp(a.1));
    let shares = Vec::from_iter(
        largest
            .iter()
            .take(10)
            .map(|(stack, weight)| [ours.get(*stack).unwrap_or(&0.0) * scale / total, **weight / total]),
    );
    let worst = shares.iter().map(|[ours, theirs]| (ours - theirs).abs()).fold(0.0, f64::max);
    println!("{what}: at worst {:.2}% of the total; {shares:.4?}", 100.0 * worst);
    // Small stacks would pass the first bound even if we lacked them.
    let close = shares.iter().filter(|[ours, theirs]| (ours / theirs - 1.0).abs() < 0.25).count();
    assert!(shares.len() >= 5 && worst <= 0.1 && close + 2 >= shares.len(), "{what}: {:?}", &largest[..shares.len()]);
}

/// `get` is a shell line that fetches the path after it from the server, once that is ready.
fn check(scene: &Scene, command: &str, get: &str, ready: &str) {
    let target = scene.start_behind_gate(&format!("exec {command} &>server.log"));
    let agent =
        Agent::from_line(scene, &format!("sojourn run --listen 127.0.0.1:0 --data-dir data -p {}", target.pid()));
    scene.open_gate();
    await_that("it is ready", || {
        std::thread::sleep(std::time::Duration::from_millis(500));
        scene.run(&format!("{get}{ready}")).code == Some(0)
    });
    (0..20).for_each(|_| drop(scene.run(&format!("{get}/metrics")).ok()));
    agent.await_windows(1);
    let tasks = Stacks::parse(&agent.body("/debug/pprof/profile?type=tasks&seconds=4&format=folded"));
    scene.run(&format!("{get}/debug/pprof/goroutine >goroutine && {get}/debug/pprof/heap?gc=1 >heap")).ok();
    let heap = Stacks::parse(&agent.body("/debug/pprof/profile?type=heap&seconds=1&format=folded"));
    compare("tasks", &tasks, &scene.report("goroutine"), 1.0 / (4.0 * SECOND));
    compare("heap", &heap, &scene.report("heap --type inuse_space"), 1.0);
    compare("alloc", &agent.history("type=alloc"), &scene.report("heap --type alloc_space"), 1.0);
}

#[test]
fn the_largest_stacks_agree_with_those_of_prometheus() {
    needs!("root", "curl", "prometheus");
    let (scene, address) = (Scene::new(), free_address());
    let job = |nth| format!("{{job_name: j{nth}, scrape_interval: 2s, static_configs: [{{targets: ['{address}']}}]}}");
    scene.write("config.yml", format!("scrape_configs: [{}]", Vec::from_iter((0..20).map(job)).join(", ")));
    let command =
        format!("prometheus --config.file config.yml --storage.tsdb.path tsdb --web.listen-address {address}");
    check(
        &scene,
        &command,
        &format!("curl -sf --noproxy '*' http://{address}"),
        "/api/v1/query?query=up | grep -q j19",
    );
}

#[test]
fn the_largest_stacks_agree_with_those_of_kube_apiserver() {
    needs!("root", "curl", "openssl", "etcd", "kube-apiserver");
    let (scene, [client, peer, address]) = (Scene::new(), [(); 3].map(|()| free_address()));
    let urls = format!(
        "--listen-client-urls http://{client} --advertise-client-urls http://{client} --listen-peer-urls http://{peer}"
    );
    let _etcd = scene.shell(&format!("etcd --data-dir etcd-data {urls}")).start();
    scene.run("openssl genrsa -out accounts.key 2048 && echo secret,admin,1,system:masters >tokens.csv").ok();
    let command = format!(
        "kube-apiserver --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --endpoint-reconciler-type none --secure-port {} \
         --service-cluster-ip-range 10.96.0.0/24 --cert-dir certificates --etcd-servers http://{client} \
         --token-auth-file tokens.csv --service-account-issuer test --service-account-key-file accounts.key \
         --service-account-signing-key-file accounts.key",
        address.split_once(':').unwrap().1
    );
    check(
        &scene,
        &command,
        &format!("curl -sfk --noproxy '*' -H 'Authorization: Bearer secret' https://{address}"),
        "/readyz",
    );
}
