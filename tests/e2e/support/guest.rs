//! The distribution's own kernel in QEMU.

use super::{Parts, Run, Scene, copy_libraries, in_checkout, prepared};
use std::path::{Path, PathBuf};

/// In seconds.
const TIMEOUT: u32 = 500;

const PACK: &str = "(cd root && find . | cpio --quiet -o -H newc) >initramfs";

const PROLOGUE: &str = r#"#!/bin/busybox sh
/bin/busybox --install -s /bin
export PATH=/bin
mount -t proc proc /proc; mount -t sysfs sysfs /sys; mount -t devtmpfs dev /dev
mount -t securityfs none /sys/kernel/security; mount -t cgroup2 none /sys/fs/cgroup
exec >/dev/ttyS1 2>&1
stty -F /dev/ttyS1 raw
chmod 777 / /tmp; cd /tmp
part() { printf '\n=== %s\n' "$1"; }
"#;

pub struct Guest;

impl Guest {
    pub fn kernel() -> PathBuf {
        std::env::var_os("TEST_KERNEL").map_or(prepared("vmlinuz"), Into::into)
    }

    /// Runs a shell script as a bare guest's first process. It starts each part of its output with `part NAME`.
    pub fn run(scene: &Scene, cpus: u32, script: &str, programs: &str) -> Parts {
        Self::boot(scene, cpus, &format!("{PROLOGUE}{script}part end; sleep 1; poweroff -f\n"), programs)
    }

    /// Boots the scene's folder `root`, with `init`, and with the agent, busybox and `programs` in `/bin`.
    ///
    /// The guest writes to its second serial port, starts each part with `=== NAME`, and ends with the part `end`.
    pub fn boot(scene: &Scene, cpus: u32, init: &str, programs: &str) -> Parts {
        scene.write("init", init);
        let programs = format!("./sojourn $(command -v busybox) {programs}");
        let lay_out =
            format!("mkdir -p root/{{bin,dev,etc,proc,sys,tmp}} && cp {programs} root/bin && install init root");
        let replace = r#"cp "${TEST_GUEST_PROGRAM:-sojourn}" root/bin/sojourn"#;
        let pack = format!("strip -g root/bin/sojourn && {PACK}");
        scene.run(&format!("{lay_out} && {} && {replace} && {pack}", copy_libraries(&programs, "root"))).ok();
        // With a thread for each CPU, QEMU 7.2 can go on running a breakpoint that the kernel has patched away again.
        // Turning any busy tracepoint on and off then locks the guest up. On one thread, a second CPU is slow.
        let cpus = format!("-accel tcg,thread=single -cpu max -smp {cpus}");
        let machine = format!("{cpus} -m 1G -nic none -display none -no-reboot -serial stdio -serial file:output");
        let boot =
            format!("-kernel '{}' -initrd initramfs -append 'console=ttyS0 quiet panic=-1'", Self::kernel().display());
        Self::watch(scene, &format!("qemu-system-x86_64 {machine} {boot}"))
    }

    /// As [`run`](Self::run), with the build for arm64. The scene's folder `root` must hold the script's programs.
    pub fn run_arm64(scene: &Scene, qemu_flags: &str, script: &str) -> Parts {
        scene.write("init", format!("{}{script}part end; sleep 1; poweroff -f\n", PROLOGUE.replace("ttyS1", "ttyS0")));
        let (tools, agent) = (prepared("arm64"), in_checkout("target/aarch64-unknown-linux-musl/release/sojourn"));
        let (tools, agent) = (tools.display(), agent.display());
        scene
            .run(&format!(
                "mkdir -p root/{{dev,proc,sys,tmp}} && cp -a '{tools}'/root/. root && cp root/usr/bin/strace root/bin &&
                 install init root && aarch64-linux-gnu-strip -o root/bin/sojourn '{agent}' && {PACK}"
            ))
            .ok();
        // With signed return addresses, and a second serial port.
        let machine = "-M virt -cpu max,pauth-impdef=on -m 3G -nic none -display none -no-reboot -serial stdio \
                       -chardev file,id=second,path=output -device pci-serial,chardev=second";
        let boot = format!("-kernel '{tools}/vmlinuz' -initrd initramfs -append 'console=ttyAMA0 quiet panic=-1'");
        Self::watch(scene, &format!("qemu-system-aarch64 {machine} {qemu_flags} {boot}"))
    }

    fn watch(scene: &Scene, emulator: &str) -> Parts {
        let console = scene.shell(&format!("timeout --foreground {TIMEOUT} {emulator}")).start().wait_without_limit();
        let console = console.stdout + &console.stderr;

        let output = scene.read("output");
        println!("{console}{output:.4000}");
        if let Some(name) = std::thread::current().name() {
            let _only_for_reading = std::fs::write(Path::new(env!("CARGO_TARGET_TMPDIR")).join(name), &output);
        }
        let last = output.rsplit("=== ").next().unwrap();
        assert!(last.starts_with("end") && !console.to_lowercase().contains("call trace"), "it ended in {last:.4000}");
        Parts(output)
    }
}
