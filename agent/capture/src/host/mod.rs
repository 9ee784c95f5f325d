//! Facts about this host and our privileges on it. Reading them changes nothing.

mod confinement;
mod explain;
mod privileges;
mod usercopy;

pub use explain::Cause;
pub use privileges::drop_sys_admin;

use rustix::thread::{CapabilitySet, capabilities};
use std::{fs, io::BufRead, io::BufReader, os::unix::fs::MetadataExt, path::Path};

pub(crate) const BTF_PATH: &str = "/sys/kernel/btf/vmlinux";
const FIRST_PID_NAMESPACE: u32 = 0xefff_fffc;
/// It has `bpf_task_pt_regs`, the newest helper that we use. A vendor's older kernel may have that too.
const OLDEST_BPF_KERNEL: (u32, u32) = (5, 15);

#[derive(Clone, Debug)]
pub struct Host {
    /// As `uname -r` prints it.
    pub release: String,
    /// The upstream version that the kernel is based on, which Debian and Ubuntu leave out of the release.
    pub version: (u32, u32, u32),
    pub capabilities: CapabilitySet,
    /// There, capabilities don't count for BPF and perf.
    pub in_user_namespace: bool,
    pub in_pid_namespace: bool,
    /// Absent if the kernel has no perf events.
    pub paranoid: Option<i32>,
    /// Whether a trial of the most harmless perf event was refused.
    pub refuses_perf: bool,
    pub kptr_restrict: Option<i32>,
    pub seccomp: bool,
    /// The mode, if securityfs is mounted to tell.
    pub lockdown: Option<String>,
    pub btf: bool,
    pub kernel_addresses: bool,
    /// Whether `/proc` shows our own PID namespace, as it doesn't after `unshare --pid` alone.
    pub own_proc: bool,
    confinement: confinement::Confinement,
}

/// The inode of our PID namespace.
pub(crate) fn pid_namespace() -> std::io::Result<u32> {
    Ok(fs::metadata("/proc/self/ns/pid")?.ino() as u32)
}

fn text(path: &str) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

impl Host {
    pub fn read() -> Self {
        let uname = rustix::system::uname();
        let release = uname.release().to_string_lossy().into_owned();
        let status = text("/proc/self/status");
        let field = |name: &str| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        let lockdown = text("/sys/kernel/security/lockdown");
        Self {
            version: usercopy::upstream_version(
                &release,
                &uname.version().to_string_lossy(),
                &text("/proc/version_signature"),
            ),
            release,
            capabilities: capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective),
            in_user_namespace: {
                let map = text("/proc/self/uid_map");
                !map.is_empty() && !map.split_whitespace().eq(["0", "0", "4294967295"])
            },
            in_pid_namespace: pid_namespace().is_ok_and(|inode| inode != FIRST_PID_NAMESPACE),
            paranoid: text("/proc/sys/kernel/perf_event_paranoid").trim().parse().ok(),
            refuses_perf: crate::perf::is_refused(),
            kptr_restrict: text("/proc/sys/kernel/kptr_restrict").trim().parse().ok(),
            seccomp: field("Seccomp:").is_some_and(|mode| mode != "0"),
            lockdown: lockdown.split(['[', ']']).nth(1).map(str::to_owned),
            btf: fs::metadata(BTF_PATH).is_ok_and(|file| file.size() > 0),
            kernel_addresses: kernel_addresses_show(),
            confinement: confinement::Confinement::read(),
            own_proc: field("NSpid:")
                .map_or(Path::new("/proc/self").exists(), |ids| ids.split_whitespace().count() == 1),
        }
    }

    /// Whether a BPF program that reads user memory could freeze this host.
    pub fn user_reads_can_deadlock(&self) -> bool {
        (usercopy::is_affected(self.version) || usercopy::may_be_backported(&self.release))
            && !usercopy::hardening_is_off()
    }
}

fn kernel_addresses_show() -> bool {
    let Ok(symbols) = fs::File::open("/proc/kallsyms") else { return false };
    // Per-CPU symbols come first on some kernels, and may truly be 0. Code never is.
    let mut lines = BufReader::new(symbols).lines().map_while(Result::ok);
    lines.find(|line| line.contains(" T ")).is_some_and(|line| !line.trim_start_matches('0').starts_with(' '))
}
