//! What the chart renders, and why it asks for each capability.

use crate::support::*;

pub fn render(scene: &Scene, flags: &str) -> Outcome {
    scene.run(&format!("helm template sojourn '{}' {flags}", in_checkout("helm/sojourn").display()))
}

#[test]
fn its_values_become_a_config_that_the_agent_takes_and_a_bad_one_is_named() {
    needs!("helm");
    let scene = Scene::new();
    scene.write(
        "values.yaml",
        "pyroscope: {url: 'https://p.example', username: 1234567, passwordSecret: {name: cloud, key: token}}
otlp: {endpoint: 'https://c.example', protocol: grpc, certSecret: {name: a, key: crt}, keySecret: {name: a, key: key}}
http: {tokenSecret: {name: readers, key: token}}
image: {repository: 'registry.example/sojourn', tag: 20261225}
selection: {podSelector: 'tier in (web,db)', hostProcesses: false}
config: {metrics: {max_series: 2000000}, otlp: {tls: {ca_file: /ca}}, http: {token_for_metrics: true}}
podMonitor: {enabled: true, tlsConfig: {serverName: agents.example}}
affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [
  {matchExpressions: [{key: pool, operator: Exists}]}, {matchExpressions: [{key: zone, operator: Exists}]}]}}}
alerts: {enabled: true}",
    );
    let map = render(&scene, "-f values.yaml -s templates/configmap.yaml").ok().stdout;
    scene.write("settings", map.split_once("sojourn.yaml: |\n").unwrap().1);
    let shown = scene.run("SOJOURN_CONFIG=settings sojourn config show").ok().stdout;
    for line in [
        "username: '1234567'",
        "password_file: '/etc/sojourn/secrets/pyroscope.password_file'",
        "key_file: '/etc/sojourn/secrets/otlp.tls.key_file'",
        "ca_file: '/ca'",
        "pod_selector: 'tier in (web,db)'",
        "host_processes: false",
        "max_series: 2000000",
    ] {
        assert!(shown.contains(line), "{line}: {shown}");
    }
    let all = render(&scene, "-f values.yaml").ok().stdout;
    for words in
        ["registry.example/sojourn:20261225\"", "path: otlp.tls.key_file", "name: readers\n", "alert: SojournDown"]
    {
        assert!(all.contains(words), "{words}: {all}");
    }
    assert!(all.contains("serverName: agents.example") && all.contains("key: pool") && all.contains("key: zone"));
    assert_eq!(all.matches("- fargate").count(), 2, "{all}");
    let openshift = render(&scene, "--api-versions security.openshift.io/v1").ok().stdout;
    assert!(openshift.contains("securitycontextconstraints") && !all.contains("securitycontextconstraints"));
    for (flags, is_granted, is_dropped) in [
        ("", true, true),
        ("--set security.sysAdminAtStart=false", false, false),
        ("--set 'security.extraCapabilities={SYS_ADMIN}'", true, false),
    ] {
        let text = render(&scene, flags).ok().stdout;
        assert_eq!(
            (text.matches("- SYS_ADMIN").count(), text.contains("drop_sys_admin")),
            (is_granted.into(), is_dropped)
        );
    }
    let confined = render(&scene, "--set serviceAccount.existing=ours").ok().stdout;
    assert!(
        !confined.contains("riorityClass") && !confined.contains("ClusterRole") && all.contains("kind: PriorityClass")
    );
    let old = render(&scene, "--kube-version 1.29.0").ok().stdout;
    assert!(old.contains("beta.kubernetes.io/agent: unconfined") && !old.contains("appArmorProfile"));
    render(&scene, "--set pyroscope.uri=http://p").fails(1, "uri");
    render(&scene, "--set pyroscope.url=pyroscope:4040").fails(1, "url");
    render(&scene, "--set otlp.passwordSecret.name=a").fails(1, "key");
}

#[test]
fn without_any_one_capability_something_breaks_and_the_agent_names_it() {
    needs!("root", "helm", "setpriv");
    let scene = Scene::with(&["sleeper"]);
    let rendered = render(&scene, "-s templates/daemonset.yaml").ok().stdout;
    let granted: Vec<_> =
        rendered.lines().filter_map(|line| Some(line.trim().strip_prefix("- ")?.split_once(" # ")?.0)).collect();
    // A container, and two processes of another user: one with a variable, and one with a library that is gone.
    scene.run("cp sleeper orphan && mkdir own && cp $(ldd sleeper | grep -o '/.*libc.so.6') .").ok();
    let both = "OTEL_SERVICE_NAME=cart ./sleeper 9999 20000 & LD_LIBRARY_PATH=$PWD exec ./orphan 9999 20000";
    let container = "unshare --mount sh -c 'mount -t tmpfs none own && cp sleeper own/tenant && own/tenant 9999 20000'";
    let target = scene.shell(&format!("{container} & exec {AS_NOBODY} sh -c '{both}'")).start();
    let maps = format!("grep -q $PWD/libc /proc/{}/maps", target.pid());
    await_that("it has mapped it", || scene.run(&maps).code == Some(0));
    scene.run("rm libc.so.6").ok();

    let broken_without = |taken: &str| {
        let kept: Vec<_> =
            granted.iter().filter(|name| **name != taken).map(|name| format!("+{}", name.to_lowercase())).collect();
        let agent =
            format!("sojourn run --listen 127.0.0.1:0 --data-dir data{taken} --interval 1s -p {}", target.pid());
        let mut agent = scene.shell(&format!("setpriv --bounding-set=-all,{} {agent}", kept.join(","))).start();
        agent.await_words("syscalls: ");
        // The first is whole once the second begins to show.
        let has_window = || scene.windows_in(&format!("data{taken}")).len() > 1;
        await_that("it closes a window or gives up", || {
            has_window() || agent.stderr().contains("no signal could start")
        });
        let log = agent.stderr();
        assert!(
            if taken.is_empty() { !log.contains("WARN") } else { log.contains(&format!("lacks CAP_{taken}\n")) },
            "{log}"
        );
        let waits = |selector: String| {
            Stacks::parse(
                &scene
                    .run(&format!(
                        "sojourn report data{taken} --format folded --type offcpu --selector '{{{selector}}}'"
                    ))
                    .stdout,
            )
        };
        let of = |program| waits(format!("process_executable_name=\"{program}\""));
        let (all, tenants, orphans) = (waits(String::new()), of("tenant"), of("orphan"));
        let carts = waits("service_name=\"cart\"".into());
        let facts = [
            ("waits", all.total()),
            ("names in containers", tenants.under("nap")),
            ("variables", carts.total()),
            ("kernel names", all.under("do_nanosleep_[k]")),
            ("deleted libraries", orphans.under("nap;*;clock_nanosleep")),
        ];
        facts.into_iter().find(|&(_, weight)| weight == 0.0).map_or("nothing", |(fact, _)| fact)
    };
    assert_eq!(broken_without(""), "nothing");
    assert_eq!(
        Vec::from_iter(granted.iter().map(|name| (*name, broken_without(name)))),
        [
            ("BPF", "waits"),
            ("PERFMON", "waits"),
            ("SYS_PTRACE", "names in containers"),
            ("DAC_READ_SEARCH", "variables"),
            ("SYSLOG", "kernel names"),
            ("CHECKPOINT_RESTORE", "deleted libraries"),
        ]
    );
}
