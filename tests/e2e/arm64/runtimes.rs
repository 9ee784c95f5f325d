//! The language runtimes, each in a root of its own.

use super::{GCC, scene};
use crate::runtimes::assert_split;
use crate::support::*;

const ENTER: &str = r#"
cd /runtime; mkdir -p proc dev sys tmp; [ -e lib ] || ln -s usr/lib lib; cp /bin/busybox usr/bin/sleep
for folder in proc dev sys; do mount --bind /$folder $folder; done; cp /bin/busybox .; cd /tmp
profile() {
  name=$1; shift
  part $name.log; sojourn record -F 97 -- chroot /runtime /busybox sh -c "cd /app; PATH=/usr/bin exec $*"
  for kind in cpu offcpu tasks; do part $name.$kind; sojourn report --format folded --type $kind 2>/dev/null; done
  part $name.manifest; cat sojourn.data/manifest.json
}
"#;

fn run(scene: &Scene, release: &str, script: &str) -> Parts {
    let root = prepared(&format!("arm64/{release}"));
    scene
        .run(&format!("mkdir -p root/runtime && cp -a '{}'/. root/runtime && cp -r app root/runtime", root.display()))
        .ok();
    Guest::run_arm64(scene, "", &format!("{ENTER}{script}\n"))
}

fn with_workloads(folder: &str) -> Scene {
    let scene = scene(&[]);
    scene.run(&format!("cp -r '{}' app", workload(folder).display())).ok();
    scene
}

/// Those of a part's stacks that are cut, or pass through one of `frames`.
fn busy(guest: &Parts, part: &str, frames: &[&str]) -> Stacks {
    let is_busy = |stack: &str| frames.iter().chain(&["[truncated]"]).any(|frame| stack.contains(frame));
    Stacks(Stacks::parse(&guest.part(part)).0.into_iter().filter(|line| is_busy(&line.0)).collect())
}

#[test]
#[ignore = "make test-arm64"]
fn python_has_its_split_its_sleep_and_its_tasks() {
    needs!("qemu-system-aarch64", "cpio", prepared("arm64/python-3.14"));
    for release in ["3.9", "3.11", "3.14"] {
        let script = "profile split python3 -S split.py plain 15; profile awaits python3 awaits.py 4";
        let guest = run(&with_workloads("python"), &format!("python-{release}"), script);
        let stacks = busy(&guest, "split.cpu", &[";main;work", ";spin"]);
        assert_split(&stacks, "_start;*;<module>;main;work;heavy;spin", "_start;*;<module>;main;work;light;spin");
        assert!(Stacks::parse(&guest.part("split.offcpu")).under("<module>;main;rest;*;el0_svc_[k]") > 0.15 * SECOND);
        let waiting = Stacks::parse(&guest.part("awaits.tasks")).under("work;next_job;Queue.get");
        assert_eq!(waiting > 300.0 * SECOND, release != "3.9", "{release}: {}", guest.part("awaits.manifest"));
    }
}

#[test]
#[ignore = "make test-arm64"]
fn java_has_its_split_whether_compiled_interpreted_or_called_from_c() {
    needs!("qemu-system-aarch64", GCC, "cpio", "javac", prepared("arm64/openjdk-25"));
    for release in [17, 25] {
        let (scene, headers) = (with_workloads("java"), prepared("runtimes/openjdk-debian/include"));
        scene.run("javac --release 11 -d app app/Split.java app/Linger.java").ok();
        scene.build(
            GCC,
            "java/through.c",
            "app/libthrough.so",
            &format!("-shared -fPIC -I '{0}' -I '{0}/linux'", headers.display()),
        );
        let java = format!("/usr/lib/jvm/java-{release}-openjdk-arm64/bin/java");
        let modes = [("mixed", "direct jni"), ("int", "jni")];
        let script =
            modes.map(|(mode, threads)| format!("profile {mode} {java} -X{mode} -Dperiod=5000 Split 25000 {threads}"));
        let guest = run(&scene, &format!("openjdk-{release}"), &script.join("\n"));
        for (mode, threads) in modes {
            let cpu = Stacks::parse(&guest.part(&format!("{mode}.cpu")));
            for thread in threads.split(' ') {
                println!("Java {release}, {mode}, {thread}");
                let way = match thread {
                    "jni" => "Split.through;Java_Split_through;*;JavaCalls::call_helper;Split.work",
                    _ => "Split$$Lambda.run;Split.lambda$start$0;Split.work",
                };
                let chain =
                    |name| format!("JavaCalls::call_helper;java.lang.Thread.run;*;{way};Split.{name};Split.spin");
                assert_split(&cpu.of(thread), &chain("heavy"), &chain("light"));
            }
            let waits = Stacks::parse(&guest.part(&format!("{mode}.offcpu")));
            assert!(waits.under("Split.main;java.lang.Thread.join;*;el0_svc_[k]") > 20.0 * SECOND);
        }
    }
}

#[test]
#[ignore = "make test-arm64"]
fn node_has_its_split_and_its_waits_in_each_tier() {
    needs!("qemu-system-aarch64", "cpio", prepared("arm64/nodejs-20"));
    let tiers = [
        ("interpreted", "--no-opt --no-sparkplug", 1000),
        ("baseline", "--no-opt --always-sparkplug", 2000),
        ("optimized", "", 20_000),
    ];
    let script = tiers.map(|(tier, flags, steps)| format!("profile {tier} node {flags} split.js 20 {steps}"));
    let guest = run(&with_workloads("node"), "nodejs-20", &script.join("\n"));
    for (tier, ..) in tiers {
        println!("{tier}");
        let chain = |callee| format!("_start;*;node::Start;*;listOnTimeout;busy;round;{callee};spin");
        let stacks = busy(&guest, &format!("{tier}.cpu"), &[";node::Environment::RunTimers;"]);
        assert_split(&stacks, &chain("heavy"), &chain("Light"));
        let waits = Stacks::parse(&guest.part(&format!("{tier}.offcpu")));
        assert!(waits.under("_start;*;node::Start;*;nap;*;el0_svc_[k]") > 0.05 * SECOND, "{waits:#?}");
    }
}

#[test]
#[ignore = "make test-arm64"]
fn php_has_its_split_and_its_sleep_with_and_without_its_jit() {
    needs!("qemu-system-aarch64", "cpio", prepared("arm64/php-8.4"));
    for release in ["8.2", "8.4"] {
        let options = "-n -d zend_extension=opcache -d opcache.enable_cli=1 -d opcache.jit_buffer_size=16M \
                       -d opcache.file_update_protection=0";
        let tiers = ["off", "tracing"];
        let script =
            tiers.map(|jit| format!("profile {jit} php{release} {options} -d opcache.jit={jit} split.php plain 12"));
        let guest = run(&with_workloads("php"), &format!("php-{release}"), &script.join("\n"));
        for jit in tiers {
            println!("PHP {release}, {jit}");
            let chain = |method| format!(r"_start;*;{{main}};Shop\main;Shop\work;Shop\Order::{method};Shop\spin");
            assert_split(&busy(&guest, &format!("{jit}.cpu"), &[";zend_execute;"]), &chain("heavy"), &chain("light"));
            let waits = Stacks::parse(&guest.part(&format!("{jit}.offcpu")));
            assert!(waits.under(r"Shop\main;Shop\rest;usleep;*;el0_svc_[k]") > 0.15 * SECOND, "{waits:#?}");
        }
    }
}

#[test]
#[ignore = "make test-arm64"]
fn ruby_has_its_split_and_its_sleep_with_and_without_yjit() {
    needs!("qemu-system-aarch64", "cpio", prepared("arm64/ruby-3.3"));
    for (release, tiers) in [("3.1", &["disable-yjit"][..]), ("3.3", &["disable-yjit", "yjit"])] {
        let profile = |tier| format!("profile {tier} ruby{release} --disable-gems -W0 --{tier} split.rb plain 20\n");
        let guest =
            run(&with_workloads("ruby"), &format!("ruby-{release}"), &String::from_iter(tiers.iter().map(profile)));
        for tier in tiers {
            println!("Ruby {release}, {tier}");
            let chain = |method| format!("_start;*;<main>;Object#main;Object#work;Shop::Order{method};Object#spin");
            assert_split(
                &busy(&guest, &format!("{tier}.cpu"), &[";ruby_run_node;"]),
                &chain("#heavy"),
                &chain(".light"),
            );
            let waits = Stacks::parse(&guest.part(&format!("{tier}.offcpu")));
            let slept = ["rest", "Object#rest"].map(|rest| waits.under(&format!("Object#main;{rest};*;el0_svc_[k]")));
            assert!(slept[0] + slept[1] > 0.15 * SECOND, "{waits:#?}");
        }
    }
}
