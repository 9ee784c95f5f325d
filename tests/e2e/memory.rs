//! The agent near the memory limit of its cgroup.

use crate::support::*;

const LIMIT: u64 = 128 << 20;
const LEVEL: &str = "sojourn_agent_shed_level";

/// Gives the limited cgroup, and the start of a shell line that runs there.
pub fn limit(cgroups: &Cgroups) -> (&std::path::Path, String) {
    let folder = cgroups.0.iter().find(|folder| folder.starts_with(Isolation::CGROUP_V1)).unwrap();
    std::fs::write(folder.join("memory.limit_in_bytes"), LIMIT.to_string()).unwrap();
    (folder, format!("echo $$ >'{}/cgroup.procs' &&", folder.display()))
}

#[test]
fn an_answer_that_could_pass_the_limit_is_folded_and_answers_take_turns() {
    needs!("root", "curl", Isolation::CGROUP_V1);
    let (cgroups, scene) = (Cgroups::new(), Scene::on_disk());
    let first = (std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() - FIRST_WINDOW) / 10 - 3;
    crowded_store(&scene, first);
    let (target, (_, inside)) = (scene.shell("sleep 999").start(), limit(&cgroups));
    let flags = format!("--listen 127.0.0.1:0 --data-dir data --interval 1s --signals cpu -p {}", target.pid());
    let agent = Agent::from_line(&scene, &format!("{inside} exec sojourn run {flags}"));
    agent.await_window();
    let all = agent.history(&format!("to={}", FIRST_WINDOW + 10 * first + 20));
    assert!(all.total() == 52_000.0 && all.under("[folded]") > 0.0, "{}", all.total());
    let half = format!("to={}", FIRST_WINDOW + 10 * first + 10);
    std::thread::scope(|threads| {
        for _ in 0..4 {
            threads.spawn(|| assert_eq!(agent.history(&half).total(), 26_000.0));
        }
    });
    agent.process.terminate().ok();
}

#[test]
fn near_its_limit_it_sheds_caches_and_then_signals_and_says_so() {
    needs!("root", "curl", "perl", "unshare", Isolation::CGROUP_V1);
    let (cgroups, scene) = (Cgroups::new(), Scene::on_disk());
    scene.build("cc", "sleeper.c", "sleeper", "");
    let (folder, inside) = limit(&cgroups);
    let target = scene.shell("sleeper 9999 20000").start();
    let flags = format!("--listen 127.0.0.1:0 --data-dir data --interval 1s -p {}", target.pid());
    let mut agent = Agent::from_line(&scene, &format!("{inside} exec sojourn run {flags}"));

    // The kernel can take its cache of files back.
    scene.run(&format!("{inside} truncate -s 300M sparse && md5sum sparse")).ok();
    // And the dentries of files that aren't there.
    scene.run(&format!(r#"{inside} perl -e '-e "absent$_" for 1..3000000'"#)).ok();
    let of_kernel = std::fs::read_to_string(folder.join("memory.kmem.usage_in_bytes")).unwrap();
    assert!(of_kernel.trim().parse::<u64>().unwrap() > LIMIT * 2 / 3, "{of_kernel}");
    agent.await_window();
    let metrics = agent.metrics();
    assert_eq!([metrics.sum(LEVEL, ""), metrics.sum("sojourn_agent_memory_limit_bytes", "")], [0.0, LIMIT as f64]);
    assert!(metrics.calls("") > 0.0);

    std::fs::write(folder.join("memory.force_empty"), "1").unwrap();
    let figure = |file: &str, name: &str| -> u64 {
        let text = std::fs::read_to_string(folder.join(file)).unwrap();
        text.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().parse().unwrap()
    };
    let cache = figure("memory.stat", "active_file") + figure("memory.stat", "inactive_file");
    let ballast = LIMIT * 94 / 100 - (figure("memory.usage_in_bytes", "") - cache);
    let fill = format!("mount -t tmpfs none full && head -c {ballast} /dev/zero >full/ballast && exec sleep 999");
    let _holder = scene.shell(&format!("{inside} mkdir full && exec unshare --mount sh -c '{fill}'")).start();
    agent.process.await_words("and off-CPU stacks");
    let log = agent.process.stderr();
    let steps: Vec<_> = log
        .lines()
        .filter_map(|line| Some(line.split_once("near its memory limit of 128 MiB, so it has turned off ")?.1))
        .collect();
    assert_eq!(
        steps,
        ["its caches", "its caches and system call tracing", "its caches, system call tracing and off-CPU stacks"]
    );

    agent.await_window();
    let (before, start) = (agent.metrics(), humantime::format_rfc3339_nanos(std::time::SystemTime::now()));
    agent.await_window();
    let after = agent.metrics();
    assert_eq!(
        [
            after.sum(LEVEL, ""),
            after.sum("sojourn_agent_signal_up", "syscalls"),
            after.sum_or_zero("sojourn_syscall_", "")
        ],
        [3.0, 0.0, 0.0]
    );
    assert!(
        after.sum("sojourn_offcpu_seconds_total", "sleep") > before.sum("sojourn_offcpu_seconds_total", "sleep") + 1.0
    );
    assert_eq!(agent.history(&format!("type=offcpu&from={start}")).total(), 0.0);
    assert_eq!(agent.status()["signals"][1]["state"], "degraded");
    agent.process.terminate().ok();
}
