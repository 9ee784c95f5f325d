//! Turns a refusal by the kernel into its cause and its cure.

use super::{BTF_PATH, Host, OLDEST_BPF_KERNEL};
use rustix::thread::CapabilitySet;
use sojourn_model::{State, Status};
use std::{error::Error, io};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cause {
    pub reason: String,
    pub cure: String,
}

impl Cause {
    pub(super) fn new(reason: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { reason: reason.into(), cure: cure.into() }
    }

    pub fn check(self, name: &'static str, state: State) -> Status {
        Status::new(name, state, self.reason).with_cure(self.cure)
    }

    /// A status that says `effect`, and then why.
    pub fn status(&self, name: &'static str, state: State, effect: &str) -> Status {
        Status::new(name, state, format!("{effect}: {}", self.reason)).with_cure(&self.cure)
    }
}

fn errno(error: &(dyn Error + 'static)) -> Option<i32> {
    let mut chain = std::iter::successors(Some(error), |&error| error.source());
    chain.find_map(|error| error.downcast_ref::<io::Error>()?.raw_os_error())
}

/// An error with its sources. Of a verifier's log, only the last lines say anything.
fn describe(error: &(dyn Error + 'static)) -> String {
    let mut parts: Vec<String> = Vec::new();
    for error in std::iter::successors(Some(error), |&error| error.source()) {
        let text = error.to_string();
        let lines: Vec<_> =
            text.lines().filter(|line| !line.trim().is_empty() && !line.starts_with("subprog ")).collect();
        let text = lines[lines.len().saturating_sub(5)..].join("; ");
        if !parts.iter().any(|part| part.contains(&text)) {
            parts.push(text);
        }
    }
    parts.join(": ")
}

fn seccomp(call: &str) -> Cause {
    Cause::new(
        format!("a seccomp filter is in force, and {call} was refused"),
        format!(
            "allow {call} in the seccomp profile or the unit's SystemCallFilter; in the chart, set security.seccompProfile.type to Unconfined"
        ),
    )
}

impl Host {
    /// Those of `wanted` that we lack. `CAP_SYS_ADMIN` stands in for the three that were split off it.
    pub fn lacks(&self, wanted: CapabilitySet) -> Vec<String> {
        let mut held = self.capabilities;
        if held.contains(CapabilitySet::SYS_ADMIN) {
            held |= CapabilitySet::BPF | CapabilitySet::PERFMON | CapabilitySet::CHECKPOINT_RESTORE;
        }
        let mut names: Vec<_> = wanted.difference(held).iter_names().map(|(name, _)| format!("CAP_{name}")).collect();
        names.sort();
        names
    }

    /// Why we lack the privilege that `wanted` stands for, if we do.
    pub fn privilege_problem(&self, wanted: CapabilitySet) -> Option<Cause> {
        let lacking = self.lacks(wanted).join(" and ");
        if self.in_user_namespace {
            let reason = "this process is in a user namespace, where capabilities don't count for BPF and perf";
            Some(Cause::new(reason, "run sojourn as the host's root, not in a rootless container"))
        } else if !lacking.is_empty() {
            Some(Cause::new(
                format!("this process lacks {lacking}"),
                format!("run sojourn as root, or grant it {lacking}"),
            ))
        } else {
            None
        }
    }

    pub fn btf_problem(&self) -> Option<Cause> {
        let cure = "boot a kernel built with CONFIG_DEBUG_INFO_BTF; in a container, mount the host's /sys read-only";
        (!self.btf).then(|| Cause::new(format!("the kernel has no BTF: {BTF_PATH} is missing"), cure))
    }

    pub fn lockdown_problem(&self) -> Option<Cause> {
        let reason = "kernel lockdown is in confidentiality mode, which forbids reading kernel memory";
        (self.lockdown.as_deref() == Some("confidentiality"))
            .then(|| Cause::new(reason, "boot with lockdown=integrity"))
    }

    pub fn proc_problem(&self) -> Option<Cause> {
        let cure = "mount /proc in this PID namespace, as `unshare --pid --fork --mount-proc` does";
        (!self.own_proc).then(|| Cause::new("/proc is missing, or belongs to another PID namespace", cure))
    }

    pub fn hidden_addresses_problem(&self) -> Option<Cause> {
        (!self.kernel_addresses).then(|| match self.kptr_restrict {
            Some(2..) => Cause::new(
                "kernel.kptr_restrict is 2, which hides kernel addresses from every user",
                "sudo sysctl kernel.kptr_restrict=1",
            ),
            _ => self.privilege_problem(CapabilitySet::SYSLOG).unwrap_or_else(|| {
                Cause::new("/proc/kallsyms is masked or shows no addresses", "let this process read /proc/kallsyms")
            }),
        })
    }

    pub fn user_read_hazard(&self) -> Cause {
        Cause::new(
            format!("reading user memory from BPF may deadlock kernel {}", self.release),
            "boot kernel 6.1.36, 6.3.10, 6.4, RHEL 9.6 or newer; if yours has the fix, set capture.user_memory to always",
        )
    }

    pub(crate) fn explain_bpf(&self, error: &(dyn Error + 'static)) -> Cause {
        let refused = matches!(errno(error), Some(libc::EPERM | libc::ENOSYS));
        (self.privilege_problem(CapabilitySet::BPF | CapabilitySet::PERFMON))
            .or_else(|| self.btf_problem())
            .or_else(|| self.lockdown_problem())
            .or_else(|| (refused && self.seccomp).then(|| seccomp("bpf()")))
            .or_else(|| self.confinement.selinux_problem().filter(|_| errno(error) == Some(libc::EACCES)))
            .unwrap_or_else(|| {
                let (major, minor) = OLDEST_BPF_KERNEL;
                let cure = if refused {
                    "check that the kernel has CONFIG_BPF_SYSCALL, and that SELinux or AppArmor allows bpf()"
                } else if self.version < (major, minor, 0) {
                    &format!("boot a kernel with the BPF features of Linux {major}.{minor}; this one is {}", self.release)
                } else {
                    "check that lockdown is not in confidentiality mode, and the kernel has CONFIG_BPF_EVENTS and CONFIG_FTRACE_SYSCALLS"
                };
                Cause::new(describe(error), cure)
            })
    }

    /// Why `kernel.perf_event_paranoid` would refuse an event on whole CPUs, or even one on our own processes.
    pub fn paranoid_problem(&self, whole_cpus: bool) -> Option<Cause> {
        let is_admin = self.capabilities.contains(CapabilitySet::SYS_ADMIN) && !self.in_user_namespace;
        match (self.paranoid?, self.privilege_problem(CapabilitySet::PERFMON)) {
            (level @ 1.., Some(cause)) if whole_cpus => Some(Cause::new(
                format!("{}, and kernel.perf_event_paranoid is {level}", cause.reason),
                format!("{}; or name your own processes, with -p or `record -- COMMAND`", cause.cure),
            )),
            // Debian's and Ubuntu's extra levels yield only to CAP_SYS_ADMIN. Other kernels take them as 2.
            _ if !self.refuses_perf => None,
            (level @ 3.., None) if !is_admin => Some(Cause::new(
                format!("kernel.perf_event_paranoid is {level}, and this process lacks CAP_SYS_ADMIN"),
                "set that sysctl to 2, or grant CAP_SYS_ADMIN; in the chart, set security.sysAdminAtStart to true",
            )),
            (level @ 3.., _) if !is_admin => Some(Cause::new(
                format!("kernel.perf_event_paranoid is {level}, which refuses perf events to all but root"),
                "run `sudo sysctl kernel.perf_event_paranoid=2`: until the next boot, users may then sample their own code and nothing else",
            )),
            _ => None,
        }
    }

    /// `whole_cpus` says whether the event was to watch all tasks, or only some.
    pub(crate) fn explain_perf(&self, error: &io::Error, whole_cpus: bool) -> Cause {
        let failed = format!("perf_event_open failed: {error}");
        let unprivileged = self.privilege_problem(CapabilitySet::PERFMON);
        match (error.raw_os_error().unwrap_or(0), self.paranoid_problem(whole_cpus), unprivileged) {
            (libc::ENOSYS, ..) if self.paranoid.is_none() => {
                Cause::new("the kernel has no perf events", "boot a kernel built with CONFIG_PERF_EVENTS")
            }
            (libc::EACCES, Some(cause), _) => cause,
            (libc::EPERM | libc::ENOSYS, ..) if self.seccomp => seccomp("perf_event_open()"),
            (libc::EACCES, _, Some(cause)) => {
                Cause::new(format!("the target belongs to another user, and {}", cause.reason), cause.cure)
            }
            (libc::EMFILE, ..) => Cause::new(
                failed,
                "raise the limit on open files (ulimit -n), or run sojourn as root, so that it can use BPF",
            ),
            (libc::ESRCH, ..) => Cause::new("the target has exited", "choose a running process"),
            (libc::ENOBUFS, ..) => Cause::new(
                "no memory could be locked for perf's ring buffers",
                "raise the limit (ulimit -l), or end this user's other perf sessions",
            ),
            _ => (self.confinement.selinux_problem())
                .unwrap_or_else(|| Cause::new(failed, "check that SELinux or AppArmor allows perf events")),
        }
    }
}
