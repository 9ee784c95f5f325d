//! Labels, from real cgroups, real environments and a real container.

use crate::support::*;
use serde_json::json;

const ID: &str = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";
const POD: &str = "0a1b2c3d-1111-2222-3333-444455556666";

fn time_with(scene: &Scene, labels: &str) -> Stacks {
    scene.report(&format!("--selector '{{{labels}}}'"))
}

#[test]
fn a_process_in_a_runc_container_has_its_id_and_its_function_names() {
    needs!("root", "runc", "unshare");
    let (cgroups, scene) = (Cgroups::new(), Scene::with(&["split"]));
    // The program lies on an overlay, at a path that the host lacks.
    scene
        .run(&format!(
            "mkdir -p image/app upper work rootfs && {} && mv split image/app/",
            copy_libraries("./split", "image")
        ))
        .ok();
    let namespaces = ["pid", "mount", "ipc", "uts", "network", "cgroup"].map(|kind| json!({ "type": kind }));
    let config = json!({
        "ociVersion": "1.0.2",
        "root": { "path": "rootfs" },
        "process": { "args": ["/app/split", "10"], "cwd": "/", "user": { "uid": 1000, "gid": 1000 } },
        "mounts": [{ "destination": "/proc", "type": "proc", "source": "proc" }, { "destination": "/dev", "type": "tmpfs", "source": "tmpfs" }],
        "linux": { "namespaces": namespaces, "cgroupsPath": format!("kubepods/burstable/pod{POD}/{ID}") },
    });
    scene.write("config.json", config.to_string());
    let mount = "mount -t overlay overlay -o lowerdir=image,upperdir=upper,workdir=work rootfs";
    let runtime = scene.start_behind_gate(&format!("unshare --mount sh -c '{mount} && runc --root state run {ID}'"));
    cgroups.enter("runtime", &runtime.pid());
    let recorder = scene.start_recording(&format!("-p {}", runtime.pid()));
    scene.open_gate();
    let outcome = runtime.wait().ok();
    recorder.wait().ok();

    let labels = format!(r#"container_id="{ID}",k8s_pod_uid="{POD}",service_name="split""#);
    let contained = time_with(&scene, &labels);
    outcome.assert_sampled(contained.total(), 0.1);
    contained.assert_share("split;_start;__libc_start_main;*;main;heavy;spin", 0.6..0.8);
    assert!(scene.metrics().calls(&labels) > 0.0 && scene.metrics().sum("sojourn_cpu_seconds_total", &labels) > 0.9);
}

#[test]
fn a_service_is_named_by_its_variable_then_its_unit_then_its_executable() {
    needs!("root");
    let (cgroups, scene) = (Cgroups::new(), Scene::with(&["shapes"]));
    let variables = "OTEL_SERVICE_NAME=cart OTEL_RESOURCE_ATTRIBUTES=service.version=1.2 PASSWORD=sesame";
    for (cgroup, variables, labels) in [
        (
            "system.slice/shop.service",
            variables,
            r#"service_name="cart",service_version="1.2",systemd_unit="shop.service""#,
        ),
        (
            "system.slice/shop.service",
            "",
            r#"service_name="shop",process_executable_name="shapes",thread_name="shapes""#,
        ),
        ("user@0.service/terminal.scope", "", r#"service_name="shapes",systemd_unit="",host_name!="""#),
    ] {
        let target = scene.start_behind_gate(&format!("{variables} exec shapes plain"));
        cgroups.enter(cgroup, &target.pid());
        let recorder = scene.start_recording(&format!("-p {}", target.pid()));
        scene.open_gate();
        let labels = format!("{labels},process_pid=\"{}\"", target.pid());
        target.wait().ok();
        recorder.wait().ok();
        time_with(&scene, &labels).assert_share("plain;spin", 0.9..);
        assert_eq!(scene.run("zcat -f sojourn.data/* | grep -c sesame").stdout.trim(), "0");
    }
}

#[test]
fn a_program_whose_exec_is_slow_is_still_named_by_its_variable() {
    needs!("root", "taskset");
    let scene = Scene::with(&["split"]);
    let pinned = on_one_cpu();
    let _rival = scene.shell(&format!("{pinned} split 6000")).start();
    // The kernel announces the exec, and then lays out all these arguments before the environment.
    let slow = format!("{pinned} nice -n 12 env OTEL_SERVICE_NAME=shop sleep 0.5 $(yes 0 | head -150000)");
    scene.write("script", format!("{slow}; {slow}"));
    scene.run("sojourn record -- sh script").ok();
    assert_eq!(scene.metrics().calls(r#"service_name="shop",syscall="clock_nanosleep""#), 2.0);
}

#[test]
fn a_process_that_is_moved_takes_its_new_labels_from_any_one_hierarchy() {
    needs!("root", "curl");
    let (cgroups, scene) = (Cgroups::new(), Scene::with(&["shapes"]));
    let target = scene.shell("shapes plain 60000").start();
    let agent = Agent::start(&scene, &format!("--interval 1s -p {}", target.pid()));
    // The first is v1 on a hybrid host, and the last is v2.
    for (folder, digit) in [(cgroups.0.first(), "a"), (cgroups.0.last(), "b")] {
        let (folder, id) = (folder.unwrap(), digit.repeat(64));
        Cgroups::enter_one(&folder.join(format!("docker-{id}.scope")), &target.pid());
        agent.await_window();
        agent.history(&format!("selector=container_id=%22{id}%22")).assert_share("plain;spin", 0.9..);
        Cgroups::enter_one(&folder.join("elsewhere"), &target.pid());
    }
}

#[test]
fn a_podman_container_that_is_gone_has_its_name_and_its_image() {
    needs!("root", "podman", "buildah", "runc", "busybox", Isolation::CGROUP_V1);
    let scene = Scene::with(&["split"]);
    scene.build_image("split");
    let podman = "podman --storage-driver vfs --cgroup-manager cgroupfs --events-backend none --runtime runc";
    let run = format!("{podman} run --rm --network none --ulimit host --name cart localhost/work:1 split 10");
    // With podman's own waits an unoptimized agent would fall behind, and lose samples.
    let record = "sojourn record --signals cpu -a";
    scene.write("script", format!("{podman} load -i work.tar && {record} -- {run}; echo ended with $?"));
    let mut host = Isolation::start(&scene, "sh script");
    assert_eq!(host.process.await_words("ended with "), "0", "{}", host.process.stderr());
    let its =
        r#"service_name="cart",container_name="cart",container_image_name="localhost/work",container_image_tags="1""#;
    assert_near("its time", time_with(&scene, its).under("main;*;spin"), SECOND, 0.2);
}

#[test]
fn from_a_cgroup_namespace_of_its_own_the_agent_still_sees_whole_paths() {
    needs!("root", "unshare", Isolation::CGROUP_V1);
    let scene = Scene::with(&["split"]);
    scene.write("settings", format!("include: [cgroup: /kubepods/pod{POD}]"));
    // To the agent, its sibling's cgroup is `/../ID`.
    scene.write(
        "script",
        format!(
            "enter() {{ mkdir -p /sys/fs/cgroup/pids/$1 && echo 0 >/sys/fs/cgroup/pids/$1/cgroup.procs; }}
             (enter kubepods/pod{POD}/{ID}; exec split 999) &
             (enter system.slice/stranger.service; exec split 999) &
             (enter kubepods/pod{POD}/agent; exec unshare --cgroup sojourn run --config settings --data-dir data --interval 1s)"
        ),
    );
    let _host = Isolation::start(&scene, "bash script");
    await_that("windows close", || scene.stored_windows().len() > 2);
    let (all, siblings) =
        (scene.report("data"), format!(r#"data --selector 'k8s_pod_uid="{POD}",container_id="{ID}"'"#));
    assert!(all.under("main;*;spin") > 0.0 && scene.report(&siblings).under("main;*;spin") >= all.under("main;*;spin"));
}
