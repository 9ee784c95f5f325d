//! What happens when there is more than the agent can hold.

use crate::support::*;
use rustix::process::Signal;

#[test]
#[ignore = "it is long, and needs the machine to itself: make test-soak"]
fn five_thousand_short_lived_containers_leave_neither_series_nor_memory_behind() {
    needs!("root", "curl");
    let (scene, cgroups) = (Scene::with(&["tenants"]), Cgroups::new());
    // The last hierarchy is the unified one, where that is mounted.
    let folder = cgroups.0.last().unwrap().display();
    let batches = format!("for count in 200 5000; do tenants {folder} $count && echo done $count; read -r <&3; done");
    let mut target = scene.start_behind_gate(&batches);
    scene.write("settings", "metrics:\n  expiry: 16s\n  max_series: 5000\n");
    let agent = Agent::start(&scene, &format!("--config settings --interval 1s -p {}", target.pid()));
    let mut run_batch = |count: u32| {
        scene.open_gate();
        target.await_words(&format!("done {count}"));
        agent.await_window();
        let at_peak = agent.metrics();
        await_that("their series expire", || {
            std::thread::sleep(std::time::Duration::from_secs(1));
            !["container_id", "tenants", "\"[overflow]\""].iter().any(|word| agent.metrics().0.contains(word))
        });
        agent.await_window();
        (at_peak, agent.metrics().sum("sojourn_agent_series", ""), agent.process.anonymous_kib() as f64 / 1024.0)
    };
    // The first few fill the caches that any process would.
    let (_, series_before, mib_before) = run_batch(200);
    let (peak, series_after, mib_after) = run_batch(5000);
    let at_peak = peak.0.lines().filter(|line| !line.starts_with('#')).count();
    println!("series: {series_before}, {at_peak}, {series_after}; MiB: {mib_before}, {mib_after}");
    assert!((4000..=5000).contains(&at_peak) && peak.sum("sojourn_agent_series_overflows_total", "") > 0.0);
    let unread = peak.sum("sojourn_agent_lost_total", r#"cause="labels""#);
    println!("{unread} ended before their labels were read");
    assert!(unread < 1000.0, "too few were seen as containers");
    assert!(series_after <= series_before + 20.0 && mib_after < mib_before + 3.0);
}

#[test]
fn when_the_ring_and_the_map_are_full_the_time_goes_to_lost() {
    needs!("root");
    let scene = Scene::with(&["sleeper"]);
    // The subshells fill the map in which the totals of ended threads wait.
    let load = "sleeper 3000 1000; for _ in {1..1500}; do /bin/mkdir /; done 2>/dev/null; \
        for ((n = 0; n < 32000; n++)); do (:); done; echo done; read -r <&3";
    let mut target = scene.start_behind_gate(load);
    let recorder = scene.start_recording(&format!("-p {}", target.pid()));
    recorder.signal(Signal::STOP);
    scene.open_gate();
    target.await_words("done");
    recorder.signal(Signal::CONT);
    recorder.terminate().ok();

    let lost = &scene.manifest()["lost"];
    assert!(["wait_stack", "thread_totals", "syscall"].iter().all(|cause| lost[cause].as_u64() > Some(0)), "{lost}");
    let shell = scene.off_cpu(&format!(r#"process_pid="{}""#, target.pid()));
    shell.assert_share("[lost]", 0.3..);
    let whole = scene.wall(&format!(r#"process_pid="{}""#, target.pid())).total();
    assert_near("the shell's ledger", whole, scene.manifest()["duration_nanos"].as_f64().unwrap(), 0.01);
    assert!(scene.metrics().sum("sojourn_syscall_untimed_total", r#"syscall="[lost]""#) > 0.0);
}

#[test]
fn growth_whose_stacks_find_the_ring_full_goes_to_lost() {
    needs!("root");
    let scene = Scene::with(&["sleeper", "growth"]);
    let mut target = scene.start_behind_gate("sleeper 3000 1000; growth; echo done; read -r <&3");
    let recorder = scene.start_recording(&format!("-p {}", target.pid()));
    recorder.signal(Signal::STOP);
    scene.open_gate();
    target.await_words("done");
    recorder.signal(Signal::CONT);
    recorder.terminate().ok();

    assert!(scene.manifest()["lost"]["growth_sample"].as_u64() > Some(0));
    let growth = scene.report("--type growth");
    growth.assert_share("[lost]", 0.3..);
    assert_near("all", growth.total(), f64::from(292 << 20), 0.05);
}
