//! The chart's container on Debian's kernel, with its default `perf_event_paranoid` and pure cgroup v2.

use super::chart::render;
use crate::support::*;
use serde_json::{Value, json};

/// That of CRI-O and podman.
const SECCOMP: &str = "/usr/share/containers/seccomp.json";

const INIT: &str = r#"
await() { until grep -q "$1" log; do sleep 0.2; done; }
get() { wget -q -O - "http://127.0.0.1:9464/$1"; }
windows() { get metrics | sed -n 's/^sojourn_agent_windows_total \([0-9]*\).*/\1/p'; }
await_windows() { last=$(($(windows) + $1)); until [ "$(windows)" -ge $last ]; do sleep 1; done; }
serve() { mkdir /sys/fs/cgroup/$1.service; sh -c "echo 0 >/sys/fs/cgroup/$1.service/cgroup.procs; exec $2" >/dev/null & }
ip link set lo up
part host; cat /proc/sys/kernel/perf_event_paranoid; grep cgroup /proc/mounts
runc --root /state run --no-pivot --bundle / --pid-file /pid agent >log 2>&1 </dev/null & runtime=$!
await 'listening on\|rror'
agent=$(cat /pid) cgroup=/sys/fs/cgroup/kubepods/agent
part threads; grep -h '^Cap[IPEA]\|^NoNewPrivs\|^Seccomp:' /proc/$agent/task/*/status
await_windows 2
serve shop 'sh -c "split 10; sleeper 20 30000; opens"'
serve cache 'parked 999 heap 50'
await_windows 3
for kind in cpu offcpu tasks heap growth; do part $kind; get "api/v1/profile?format=folded&type=$kind"; done
part metrics; get metrics
part status; get api/v1/status

echo 'labels: {stage: reloaded}' >>/settings; kill -HUP $agent; await 'was reloaded'
stat() { sed -n "s/^$1 //p" $cgroup/memory.stat; }
used=$(($(cat $cgroup/memory.current) - $(stat active_file) - $(stat inactive_file) - $(stat slab_reclaimable)))
sh -c "echo 0 >$cgroup/cgroup.procs; head -c $(($(cat $cgroup/memory.max) * 90 / 100 - used)) /dev/zero >/ballast"
await 'and off-CPU stacks'
part shed; get metrics; cat $cgroup/memory.events
rm /ballast

echo 'frequency: 29' >>/settings; kill -HUP $agent; wait $runtime; status=$?
part log; cat log; echo "status $status"
"#;

/// What CRI-O makes of its profile for a container with these capabilities.
fn seccomp_for(capabilities: &[Value]) -> Value {
    let profile: Value = serde_json::from_str(&std::fs::read_to_string(SECCOMP).unwrap()).unwrap();
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let applies = |rule: &&Value| {
        let machines = list(&rule["includes"]["arches"]);
        list(&rule["includes"]["caps"]).iter().all(|it| capabilities.contains(it))
            && !list(&rule["excludes"]["caps"]).iter().any(|it| capabilities.contains(it))
            && (machines.is_empty() || machines.contains(&"amd64".into()))
    };
    let rules = Vec::from_iter(profile["syscalls"].as_array().unwrap().iter().filter(applies));
    json!({"defaultAction": profile["defaultAction"], "defaultErrnoRet": libc::ENOSYS, "syscalls": rules})
}

/// The pod's container as runc takes it, but on the node's network.
fn runtime_spec(pod: &Value) -> Value {
    let (container, context) = (&pod["containers"][0], &pod["containers"][0]["securityContext"]);
    let limit: u64 =
        container["resources"]["limits"]["memory"].as_str().unwrap().trim_end_matches("Mi").parse().unwrap();
    assert!(pod["hostPID"] == true && context["privileged"] == false && context["capabilities"]["drop"][0] == "ALL");
    assert_eq!(context["seccompProfile"]["type"], "RuntimeDefault");
    let added = context["capabilities"]["add"].as_array().unwrap().iter();
    let capabilities = Vec::from_iter(added.map(|name| Value::from(format!("CAP_{}", name.as_str().unwrap()))));
    let mount = |at, kind, source, options: &[&str]| json!({"destination": at, "type": kind, "source": source, "options": options});
    json!({
        "ociVersion": "1.0.2",
        "root": {"path": "image", "readonly": context["readOnlyRootFilesystem"]},
        "process": {
            "args": ["/bin/sojourn", "run"],
            "env": ["SOJOURN_CONFIG=/etc/sojourn.yaml"],
            "cwd": "/",
            "user": {"uid": context["runAsUser"], "gid": 0},
            "noNewPrivileges": context["allowPrivilegeEscalation"] == false,
            "capabilities": {"bounding": capabilities, "effective": capabilities, "permitted": capabilities},
        },
        "mounts": [
            mount("/proc", "proc", "proc", &[]),
            mount("/dev", "tmpfs", "tmpfs", &[]),
            mount("/sys", "sysfs", "sysfs", &["ro"]),
            mount("/sys/fs/cgroup", "cgroup", "cgroup", &["ro"]),
            mount("/bin", "bind", "/bin", &["bind", "ro"]),
            // For a build that isn't static.
            mount("/lib", "bind", "/lib", &["bind", "ro"]),
            mount("/lib64", "bind", "/lib64", &["bind", "ro"]),
            mount("/etc/sojourn.yaml", "bind", "/settings", &["bind", "ro"]),
            mount("/var/lib/sojourn", "bind", "/data", &["bind"]),
        ],
        "linux": {
            "namespaces": [{"type": "mount"}, {"type": "ipc"}, {"type": "uts"}, {"type": "cgroup"}],
            "cgroupsPath": "/kubepods/agent",
            "resources": {"memory": {"limit": limit << 20}},
            "maskedPaths": ["/proc/kcore", "/proc/keys", "/proc/timer_list", "/sys/firmware"],
            "readonlyPaths": ["/proc/sys"],
            "seccomp": seccomp_for(&capabilities),
        },
    })
}

#[test]
fn the_default_container_has_all_signals_gives_up_sys_admin_and_keeps_its_memory_limit() {
    needs!("qemu-system-x86_64", "busybox", "cpio", "runc", "helm", "kubectl", SECCOMP, Guest::kernel(), newest_go());
    let scene = Scene::with(&["split", "sleeper", "opens"]);
    scene.build_go("newest", "parked.go", "");
    let rendered = |template: &str| -> Value {
        // Under emulation the budget would leave few samples.
        let flags = format!("-s templates/{template}.yaml --set config.interval=3s,config.budget=off");
        scene.write("rendered", render(&scene, &flags).ok().stdout);
        serde_json::from_str(&scene.run("kubectl patch --local -f rendered --type merge -p {} -o json").ok().stdout)
            .unwrap()
    };
    scene.run("mkdir -p root/{image,data}").ok();
    scene.write("root/config.json", runtime_spec(&rendered("daemonset")["spec"]["template"]["spec"]).to_string());
    scene.write("root/settings", rendered("configmap")["data"]["sojourn.yaml"].as_str().unwrap());
    let guest = Guest::run(&scene, 1, INIT, "./split ./sleeper ./opens ./parked $(command -v runc)");
    let log = guest.part("log");

    let host = guest.part("host");
    assert!(
        host.trim().starts_with('3') && host.matches("cgroup2").count() == host.trim().lines().count() - 1,
        "{host}"
    );
    let threads = guest.part("threads");
    let values = |name| {
        Vec::from_iter(threads.lines().filter_map(|line| Some(line.strip_prefix(name)?.split_once(':')?.1.trim())))
    };
    let has_admin = |set: &&str| u64::from_str_radix(set, 16).unwrap() & 1 << 21 != 0;
    assert!(values("CapPrm").len() > 3 && !values("Cap").iter().any(has_admin), "{threads}");
    assert!(values("NoNewPrivs").iter().all(|it| *it == "1") && values("Seccomp").iter().all(|it| *it == "2"));

    let status: Value = serde_json::from_str(&guest.part("status")).unwrap();
    assert!(status["signals"].as_array().unwrap().iter().all(|signal| signal["state"] == "ok"), "{status:#}");
    for (kind, chain) in [
        ("cpu", "split;_start;*;main;heavy;spin"),
        ("offcpu", "napper;nap;*;do_nanosleep_[k]"),
        ("tasks", "main.park"),
        ("heap", "main.fillCache"),
        ("growth", "main.fillCache"),
    ] {
        assert!(Stacks::parse(&guest.part(kind)).under(chain) > 0.0, "{kind}: {:.3000}\n{log}", guest.part(kind));
    }
    assert!(Metrics(guest.part("metrics")).calls(r#"service_name="shop",syscall="openat""#) > 0.0);

    assert_eq!(Metrics(guest.part("shed")).sum("sojourn_agent_shed_level", ""), 3.0);
    assert!(guest.part("shed").contains("oom_kill 0"));
    assert!(log.contains("the capture settings have changed") && log.contains("status 1"), "{log}");
}
