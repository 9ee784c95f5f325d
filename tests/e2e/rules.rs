//! Include and exclude rules, and relabelling.

use crate::support::*;

const CPU: &str = "sojourn_cpu_seconds_total";

fn observe(scene: &Scene, settings: &str, mut target: Background) -> (Agent, Background) {
    scene.write("settings", settings);
    let agent = Agent::start(scene, &format!("--config settings --interval 1s -F 499 -p {}", target.pid()));
    scene.open_gate();
    target.await_words("done");
    agent.await_window();
    (agent, target)
}

#[test]
fn an_excluded_program_is_left_alone_by_the_kernel_and_its_children_are_not() {
    needs!("root", "curl");
    let scene = Scene::with(&["split", "storm", "sleeper"]);
    let target = scene.start_behind_gate("storm calls 3 >&2; split 10; sleeper 10 10000; echo done; read -r <&3");
    let (agent, target) =
        observe(&scene, "exclude: [executable: 'st?rm', executable: bash, executable: absent]", target);
    let (metrics, outcome) = (agent.metrics(), Outcome::printed(target.stdout()));
    assert_near("an included child", agent.history("").under("split;*;spin"), outcome.figure("cpu_ns"), 0.15);
    assert_eq!(metrics.calls(r#"service_name="sleeper",syscall="clock_nanosleep""#), 10.0);
    let all =
        [metrics.0.clone(), agent.body("/api/v1/profile?type=wall&format=folded"), agent.body("/api/v1/syscalls")];
    assert!(all.iter().all(|text| !text.contains("storm") && !text.contains("bash")), "{all:?}");

    // Of 1,500 samples, only the first few left the kernel.
    let discarded = metrics.sum("sojourn_agent_excluded_samples_total", "");
    println!("{discarded} samples were discarded");
    assert!((1.0..300.0).contains(&discarded));
    let matched = [0, 1, 2].map(|nth| metrics.sum("sojourn_agent_rule_matched", &format!("exclude[{nth}]")));
    assert_eq!(matched, [1.0, 1.0, 0.0]);
    assert!(
        agent
            .process
            .stderr()
            .contains(r#"the rule exclude[2] has matched no process so far: {"executable":"absent"}"#)
    );
}

#[test]
fn a_cgroups_rule_follows_a_process_that_moves() {
    needs!("root", "curl");
    let (cgroups, scene) = (Cgroups::new(), Scene::with(&["split"]));
    let target = scene.shell("split 6000").start();
    cgroups.enter("backup.service", &target.pid());
    scene.write("settings", "include: [cgroup: shop.service, labels: {service_name: cart}]");
    let agent = Agent::start(&scene, &format!("--config settings --interval 1s -F 199 -p {}", target.pid()));
    for (unit, is_included) in [("backup", false), ("shop", true), ("backup", false), ("cart", true)] {
        cgroups.enter(&format!("{unit}.service"), &target.pid());
        agent.await_window();
        let taken = || {
            agent.metrics().sum_or_zero("sojourn_agent_samples_total", "")
                + agent.metrics().sum("sojourn_agent_excluded_samples_total", "")
        };
        let before = taken();
        agent.await_window();
        assert_eq!(taken() > before + 20.0, is_included, "{unit}");
        assert_eq!(agent.metrics().sum_or_zero(CPU, &format!(r#"service_name="{unit}""#)) > 0.0, is_included, "{unit}");
    }
}

#[test]
fn relabelling_renames_adds_and_drops() {
    needs!("root", "curl");
    let scene = Scene::with(&["split"]);
    let target = scene.start_behind_gate(
        "for name in shop-1 shop-2 shop-02 cron; do OTEL_SERVICE_NAME=$name split 3; done; echo done; read -r <&3",
    );
    let settings = "labels: {cluster: prod}
relabel:
  - {source_labels: [service_name], regex: 'cron|bash', action: drop}
  - {source_labels: [service_name], regex: '.*-0*([0-9]+)', target_label: shard}
  - {source_labels: [service_name], regex: '(.*)-[0-9]+', target_label: service_name}";
    let (agent, _target) = observe(&scene, settings, target);
    let metrics = agent.metrics();
    let series: Vec<_> = metrics.series(CPU, "shard").map(|(labels, _)| labels).collect();
    assert_eq!(series, [1, 2].map(|shard| format!(r#"{{cluster="prod",service_name="shop",shard="{shard}"}}"#)));
    assert_near("two that became one", metrics.sum(CPU, r#"shard="2""#), 2.0 * metrics.sum(CPU, r#"shard="1""#), 0.15);
    assert!(
        !metrics.0.contains("cron") && metrics.0.lines().all(|line| line.starts_with('#') || line.contains("prod"))
    );
    agent.history("selector={shard=%222%22}").assert_share("main;*;spin", 0.9..);
}
