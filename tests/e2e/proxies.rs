//! The variables that name a proxy.

use crate::support::*;

#[test]
fn nothing_for_this_host_goes_to_a_proxy_and_the_pods_of_another_are_watched_through_it() {
    needs!("root", "curl", prepared("backends"));
    let scene = Scene::new();
    scene.build("cc", "sleeper.c", "sleeper", "-s");
    let target = scene.shell("sleeper 9999 20000").start();
    let ([proxy, api, debuginfod], backend) =
        ([(); 3].map(|()| ApiServer::start(Some(Vec::new()))), Server::pyroscope(&scene, &free_address()));
    let requests = |server: &ApiServer| std::mem::take(&mut server.state.lock().unwrap().requests);
    let url = format!("http://{}", proxy.address);
    let variables = format!(
        "exec env -u NO_PROXY -u no_proxy HTTP_PROXY={url} HTTPS_PROXY={url} http_proxy={url} https_proxy={url}"
    );
    let symbols = format!("symbols: {{cache_dir: cache, debuginfod_urls: ['http://{}']}}", debuginfod.address);
    let push =
        format!("pyroscope: {{url: '{}', bearer_token: sesame}}", backend.url().replace("127.0.0.1", "localhost"));
    scene.write("settings", format!("kubernetes: {{node_name: node, kubeconfig: kubeconfig}}\n{symbols}\n{push}"));
    for (server, is_here) in [(&*api.address, true), ("cluster.invalid:6443", false)] {
        scene.write("kubeconfig", ApiServer::kubeconfig(server));
        let flags = format!("--listen 127.0.0.1:0 --data-dir data --interval 1s --config settings -p {}", target.pid());
        let agent = Agent::from_line(&scene, &format!("{variables} sojourn run {flags}"));
        await_that("it watches", || agent.metrics().sum_or_zero("sojourn_agent_kubernetes_up", "") == 1.0);
        await_that("it pushes", || agent.exporter("pyroscope")["succeeded"].as_u64() > Some(0));
        await_that("it asks for debug files", || !requests(&debuginfod).is_empty());
        scene.run(&format!("{variables} sojourn report {}", agent.url)).ok();
        let seen = requests(&proxy);
        assert!(
            seen.iter().all(|line| line.starts_with("CONNECT cluster.invalid:6443") || line.contains(" /api/v1/pods")),
            "{seen:?}"
        );
        assert_eq!(seen.is_empty(), is_here, "{seen:?}");
    }
}
