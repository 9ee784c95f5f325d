//! `sojourn doctor`, and each signal starting on its own. Lockdown and `perf_event_paranoid` need a guest.

use crate::support::*;
use serde_json::Value;

pub struct Findings(pub Value);

impl Findings {
    fn of(scene: &Scene, wrapper: &str) -> Self {
        let outcome = scene.run(&format!("{wrapper} sojourn doctor --json"));
        let findings = Self(serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{outcome:?}")));
        assert_eq!(outcome.code, Some((findings.0["ok"] == false).into()));
        findings
    }

    #[track_caller]
    pub fn assert(&self, name: &str, state: &str, reason: &str, cure: &str) {
        let mut all = ["checks", "signals"].into_iter().flat_map(|part| self.0[part].as_array().unwrap());
        let found = all.find(|finding| finding["name"] == name).unwrap();
        let says = |field: &str, words| found[field].as_str().unwrap_or_default().contains(words);
        assert!(found["state"] == state && says("reason", reason) && says("cure", cure), "{found:#}");
    }
}

fn hiding(path: &str) -> String {
    format!("unshare --mount sh -c 'mount --bind /dev/null {path} && exec \"$@\"' -")
}

#[test]
fn as_root_every_signal_is_tried_and_no_setting_changes() {
    needs!("root");
    let scene = Scene::new();
    let host =
        || scene.run("cat /proc/self/mountinfo /proc/sys/kernel/{perf_event_paranoid,kptr_restrict}; ls -A").stdout;
    let before = host();
    let findings = Findings::of(&scene, "");
    ["cpu", "offcpu", "syscalls"]
        .into_iter()
        .for_each(|signal| findings.assert(signal, "ok", "captured a test thread's", ""));
    assert_eq!(host(), before);

    let has_counters =
        ["cpu", "cpu_core"].iter().any(|pmu| std::path::Path::new("/sys/bus/event_source/devices").join(pmu).exists());
    findings.assert("hardware_counters", if has_counters { "ok" } else { "degraded" }, "", "");
}

#[test]
fn missing_capabilities_are_named() {
    needs!("root");
    let scene = Scene::new();
    let findings = Findings::of(&scene, AS_NOBODY);
    findings.assert("capabilities", "failed", "lacks CAP_BPF and CAP_PERFMON", "run sojourn as root");
    findings.assert("syscalls", "failed", "lacks CAP_BPF and CAP_PERFMON", "run sojourn as root");
    Findings::of(&scene, "setpriv --bounding-set=-sys_admin,-bpf").assert(
        "offcpu",
        "failed",
        "lacks CAP_BPF",
        "grant it CAP_BPF",
    );
    Findings::of(&scene, "unshare --user --map-root-user").assert("offcpu", "failed", "user namespace", "rootless");
}

#[test]
fn a_seccomp_filter_is_named_and_costs_only_the_signals_that_it_hinders() {
    needs!("root");
    let scene = Scene::with(&["refuse"]);
    let findings = Findings::of(&scene, &format!("refuse {} {}", libc::SYS_bpf, libc::EPERM));
    findings.assert("offcpu", "failed", "seccomp", "allow bpf()");
    findings.assert("cpu", "degraded", "perf's ring", "allow bpf()");

    let findings = Findings::of(&scene, &format!("refuse {} {}", libc::SYS_perf_event_open, libc::EPERM));
    findings.assert("cpu", "failed", "seccomp", "allow perf_event_open()");
    findings.assert("syscalls", "degraded", "short-lived processes", "allow perf_event_open()");
}

#[test]
fn without_perf_events_waits_still_have_their_stacks() {
    needs!("root");
    let scene = Scene::with(&["refuse", "sleeper"]);
    let outcome =
        scene.run(&format!("refuse {} {} sojourn record -- sleeper 200", libc::SYS_perf_event_open, libc::EPERM)).ok();
    assert_near(
        "the sleeps",
        scene.off_cpu(r#"service_name="sleeper""#).under("napper;nap"),
        outcome.figure("off_cpu_ns"),
        0.05,
    );
}

#[test]
fn without_btf_the_cpu_is_still_sampled() {
    needs!("root", "unshare");
    let (scene, wrapper) = (Scene::with(&["shapes"]), hiding("/sys/kernel/btf/vmlinux"));
    let findings = Findings::of(&scene, &wrapper);
    findings.assert("btf", "failed", "no BTF", "CONFIG_DEBUG_INFO_BTF");
    findings.assert("offcpu", "failed", "no BTF", "CONFIG_DEBUG_INFO_BTF");
    scene.run(&format!("{wrapper} sojourn record -F 499 -- shapes kernel")).ok();
    scene.cpu().assert_share("_start;*;main;read_zeros;*;vfs_read_[k]", 0.9..);
}

#[test]
fn hidden_kernel_addresses_cost_the_kernels_names_and_nothing_else() {
    needs!("root");
    let (scene, wrapper) = (Scene::with(&["shapes"]), "setpriv --bounding-set=-syslog");
    let findings = Findings::of(&scene, wrapper);
    findings.assert("kernel_addresses", "degraded", "lacks CAP_SYSLOG", "grant it CAP_SYSLOG");
    findings.assert("cpu", "degraded", "kernel frames have no symbols", "CAP_SYSLOG");
    scene.run(&format!("{wrapper} sojourn record -F 499 -- shapes kernel")).ok();
    scene.cpu().assert_share("main;read_zeros;read;[unknown]_[k]", 0.9..);
}
