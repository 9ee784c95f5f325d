//! What the agent makes of each kind of pod.

use super::{CPU, Release, metrics_at};
use crate::{doctor::Findings, support::*};
use std::collections::BTreeSet;

pub fn a_deployment_has_its_names(release: &Release<'_>) {
    let cluster = release.cluster;
    cluster.run("kubectl rollout status deployment/shop && kubectl rollout status deployment/next");
    let pod = cluster.first("pods -l app=shop");
    let text = |pointer| pod.pointer(pointer).unwrap().as_str().unwrap();
    let its = format!(
        "service.name=shop service.version=1 k8s.node.name=node host.name=node k8s.namespace.name=default
         k8s.deployment.name=shop k8s.pod.name={} k8s.pod.uid={} k8s.container.name=web container.id={}
         k8s.pod.label.example_com_team=checkout",
        text("/metadata/name"),
        text("/metadata/uid"),
        text("/status/containerStatuses/0/containerID").trim_start_matches("containerd://"),
    );
    let details =
        format!("container.image.name=localhost/work k8s.replicaset.name={}", text("/metadata/ownerReferences/0/name"));
    release.await_cpu(&format!("{its} {details}"));
    release.await_cpu("k8s.deployment.name=next service.name=shop service.version=2");
    release.await_window();
    release.cpu(&format!("{its} process.executable.name=split")).assert_share("_start;*;main;*;spin", 0.7..);
    let waits = release.received("off_cpu", &its);
    assert!(Stacks::received(waits.iter()).under("napper;nap;*;do_nanosleep") > SECOND);
    assert_eq!(waits[0]["resource"]["container.image.tags"][0], "1");
    let errors = release.received("sojourn_syscall_errors_total", &its);
    let is_ours = |point: &&serde_json::Value| point["attributes"]["syscall"] == "openat";
    assert!(errors.iter().filter(is_ours).any(|point| point["value"].as_f64() >= Some(300.0)));
    assert!(!release.received("sojourn_syscall_duration_seconds", &its).is_empty());
    assert!(release.cpu("service.name=kubelet k8s.pod.name= k8s.node.name=node").total() > 0.0);
}

pub fn each_kind_of_container_has_its_names(release: &Release<'_>) {
    let cluster = release.cluster;
    let shop = cluster.first("pods -l app=shop")["metadata"]["name"].to_string();
    cluster.run(&format!("kubectl debug {shop} --image localhost/work:1 -c probe -- split 4"));
    cluster.run("kubectl wait --for condition=Complete job/once --timeout 100s");
    release.await_cpu("k8s.deployment.name=shop k8s.container.name=prepare");
    release.await_cpu("k8s.deployment.name=shop k8s.container.name=probe");
    let uid = cluster.run("kubectl get pod fixed-node -o jsonpath={.metadata.uid}");
    release.await_cpu(&format!("service.name=fixed-node k8s.pod.uid={uid} k8s.container.name=main"));
    cluster.await_that("both runs of a container have its name", || {
        let samples = release.received("samples", "k8s.pod.name=crasher k8s.container.name=main");
        BTreeSet::from_iter(samples.iter().map(|sample| sample["resource"]["container.id"].as_str())).len() == 2
    });

    let (job, stdout) =
        ("service.name=once k8s.job.name=once k8s.container.name=second", cluster.run("kubectl logs job/once"));
    let used = Outcome::printed(stdout).figure("cpu_ns");
    cluster.await_that("the job's second has arrived", || {
        release.received(CPU, job).iter().any(|point| point["value"].as_f64().unwrap() * SECOND > 0.95 * used)
    });
    assert_near("the job's samples", release.cpu(job).under("main;*;spin"), used, 0.5);
    assert_eq!(release.cpu("k8s.container.name=").under("main;*;spin"), 0.0);
}

pub fn the_agent_has_what_it_needs_and_shows_no_profile_to_other_pods(release: &Release<'_>) {
    let findings = |line| Findings(serde_json::from_str(&release.cluster.run(line)).unwrap());
    let ours = findings("kubectl -n profiling exec daemonset/sojourn -- sojourn doctor --json");
    ["cpu", "offcpu", "syscalls", "capabilities", "host_pid"]
        .into_iter()
        .for_each(|name| ours.assert(name, "ok", "", ""));
    ours.assert("seccomp", "ok", "a filter is in force", "");
    findings("kubectl logs confined").assert("host_pid", "degraded", "only its own processes", "hostPID: true");
    for command in ["report", "top -n 1 -E 99", "diff --before-range -1h..now --after-range -1h..now"] {
        let line = format!(r#"sojourn {command} --selector 'service_name="shop"'"#);
        let text = release.cluster.run(&format!("kubectl -n profiling exec daemonset/sojourn -- {line}"));
        assert!(text.contains("[.] spin"), "{command}: {text}");
    }
    let sets =
        release.cluster.on_node(&format!("sh -c 'grep -h CapPrm /proc/{}/task/*/status | sort -u'", release.pid()));
    assert_eq!(sets, "CapPrm:\t000001c400080004\n", "the six, without CAP_SYS_ADMIN");
    assert_eq!(release.pod()["spec"]["priority"], 1000);
    let account = "--as system:serviceaccount:profiling:sojourn";
    let allowed = format!("for verb in watch list get; do kubectl auth can-i -A $verb pods {account} || true; done");
    assert_eq!(release.cluster.run(&allowed), "yes\nyes\nno\n");
    assert_eq!(release.proxy.lines()[0]["headers"]["Authorization"][0], "Bearer sesame");

    let url = release.url();
    let ask = |route: &str| {
        let wget = format!("wget -qO- --header 'Host: localhost' {url}/{route}");
        release.cluster.run(&format!("kubectl exec deployment/shop -c web -- {wget} 2>&1 || true"))
    };
    assert!(Metrics(ask("metrics")).sum(CPU, r#"k8s_deployment_name="shop",k8s_container_name="web""#) > 0.0);
    for route in ["api/v1/profile", "api/v1/syscalls", "api/v1/status", "debug/pprof/profile"] {
        assert!(ask(route).contains("403 Forbidden"), "{route}");
    }
}

pub fn an_opt_out_holds_and_can_be_taken_back(release: &Release<'_>) {
    let cluster = release.cluster;
    let uid = cluster.run("kubectl get pod vault -o jsonpath={.metadata.uid}");
    assert!(release.collector.lines_with(|line| line["resource"]["k8s.pod.uid"] == *uid).is_empty());
    assert!(release.private_windows().is_empty() && !metrics_at(cluster, &release.url()).0.contains(&uid));

    cluster.run("kubectl annotate pod vault sojourn/profile-");
    release.await_cpu("k8s.pod.name=vault process.executable.name=private");
    cluster.run("kubectl annotate pod vault sojourn/profile=false");
    let since = release.await_window();
    assert!(release.private_windows().iter().all(|&start| start < since));
}

pub fn a_deleted_pod_goes_at_once_and_takes_its_series(release: &Release<'_>) {
    let (cluster, url) = (release.cluster, release.url());
    let has_series = || metrics_at(cluster, &url).0.contains(r#"k8s_deployment_name="next""#);
    let pod = cluster.first("pods -l app=next");
    let id = pod["status"]["containerStatuses"][0]["containerID"].as_str().unwrap().replace("containerd://", "");
    // A frozen agent lets go of no file, so a deletion that waited for it would never end.
    assert!(has_series() && cluster.on_node("cat /proc/1/mountinfo").contains(&id));
    let agent = release.pid();
    cluster.on_node(&format!("kill -STOP {agent}"));
    cluster.run("kubectl delete deployment next && kubectl wait --for delete pod -l app=next --timeout 60s");
    assert!(!cluster.on_node("cat /proc/1/mountinfo").contains(&id));
    cluster.on_node(&format!("kill -CONT {agent}"));
    cluster.await_that("its series are gone", || !has_series());
    assert!(metrics_at(cluster, &url).sum(CPU, r#"k8s_deployment_name="shop""#) > 0.0);
}

pub fn the_agent_stayed_within_its_limit(release: &Release<'_>) {
    let metrics = metrics_at(release.cluster, &release.url());
    println!("resident: {} MiB", metrics.sum("sojourn_agent_resident_memory_bytes", "") / f64::from(1 << 20));
    assert_eq!(metrics.sum("sojourn_agent_memory_limit_bytes", ""), f64::from(128 << 20));
    assert_eq!(release.pod()["status"]["containerStatuses"][0]["restartCount"], 0);
    let log = release.cluster.run("kubectl -n profiling logs daemonset/sojourn");
    assert!(!log.contains("WARN"), "{log}");
}
