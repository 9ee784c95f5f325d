//! What a container or a unit can take from the agent: capabilities, the node's processes, and AppArmor's and SELinux's
//! consent.

use super::{Cause, Host, text};
use rustix::thread::CapabilitySet;
use sojourn_model::{State, Status};
use std::{fs, io::ErrorKind, os::unix::fs::MetadataExt};

/// Each capability beyond those that tracing needs, with what goes without it.
const FOR_NAMES: [(CapabilitySet, &str); 4] = [
    (CapabilitySet::SYS_PTRACE, "programs in other containers can't be symbolized"),
    (CapabilitySet::DAC_READ_SEARCH, "other users' environment variables and private files can't be read"),
    (CapabilitySet::SYSLOG, "kernel frames can't be symbolized"),
    (CapabilitySet::CHECKPOINT_RESTORE, "deleted libraries can't be symbolized"),
];
/// The types that container-selinux gives to containers that aren't privileged.
const CONTAINER_TYPES: [&str; 3] = ["container_t", "container_init_t", "svirt_lxc_net_t"];

#[derive(Clone, Debug, Default)]
pub struct Confinement {
    /// Our AppArmor profile with its mode, or our SELinux context.
    label: String,
    /// We may not look at the first process.
    is_kept_from_others: bool,
    /// We are in a pod, and its first process is the pod's own.
    lacks_host_pid: bool,
}

impl Confinement {
    pub(super) fn read() -> Self {
        let label = ["/proc/self/attr/apparmor/current", "/proc/self/attr/current"].map(text);
        let mounts = |pid| fs::metadata(format!("/proc/{pid}/ns/mnt")).map(|namespace| namespace.ino()).ok();
        Self {
            label: label
                .iter()
                .map(|it| it.trim_matches(['\n', '\0']))
                .find(|it| !it.is_empty())
                .unwrap_or_default()
                .into(),
            is_kept_from_others: fs::read_link("/proc/1/exe").is_err_and(|it| it.kind() == ErrorKind::PermissionDenied),
            lacks_host_pid: std::env::var_os("KUBERNETES_SERVICE_HOST").is_some()
                && (mounts("1") == mounts("self") || text("/proc/1/comm") == "pause\n"),
        }
    }

    pub(super) fn selinux_problem(&self) -> Option<Cause> {
        let kind = self.label.split(':').nth(2).filter(|kind| CONTAINER_TYPES.contains(kind))?;
        Some(Cause::new(
            format!(
                "SELinux runs this process as {kind}, which may not use BPF or perf events, nor read other containers"
            ),
            "run sojourn as spc_t; in the chart, that is security.seLinuxOptions.type",
        ))
    }

    fn apparmor_problem(&self) -> Option<Cause> {
        let profile = self.label.strip_suffix(" (enforce)").filter(|_| self.is_kept_from_others)?;
        Some(Cause::new(
            format!(
                "the AppArmor profile {profile} forbids reading other processes, so their stacks can't be symbolized"
            ),
            "run sojourn unconfined, or allow `ptrace (read)` for every peer; in the chart, see \
             security.appArmorProfile",
        ))
    }

    fn host_pid_problem(&self) -> Option<Cause> {
        self.lacks_host_pid
            .then(|| Cause::new("this pod sees only its own processes", "set hostPID: true in the pod's spec"))
    }
}

impl Host {
    fn capabilities_status(&self) -> Status {
        const NAME: &str = "capabilities";
        if let Some(cause) = self.privilege_problem(CapabilitySet::BPF | CapabilitySet::PERFMON) {
            return cause.check(NAME, State::Failed);
        }
        let lacking = FOR_NAMES.iter().filter(|(capability, _)| !self.lacks(*capability).is_empty());
        let (all, effects): (Vec<_>, Vec<_>) = lacking.copied().unzip();
        match self.privilege_problem(all.into_iter().collect()) {
            Some(cause) => cause.status(NAME, State::Degraded, &effects.join(", and ")),
            None => Status::new(
                NAME,
                State::Ok,
                "this process has the capabilities to trace and to read any process's files",
            ),
        }
    }

    /// One status for each thing that can be taken away.
    pub fn confinements(&self) -> [Status; 4] {
        let own = &self.confinement;
        // Without that capability, it isn't AppArmor that refuses.
        let apparmor = own.apparmor_problem().filter(|_| self.lacks(CapabilitySet::SYS_PTRACE).is_empty());
        let check = |name, problem: Option<Cause>, fine| {
            problem.map_or_else(|| Status::new(name, State::Ok, fine), |cause| cause.check(name, State::Degraded))
        };
        [
            self.capabilities_status(),
            check("host_pid", own.host_pid_problem(), "this process is not confined to a pod's PID namespace"),
            check("apparmor", apparmor, "no AppArmor profile restricts this process"),
            check("selinux", own.selinux_problem(), "SELinux does not confine this process as a container"),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_containers_selinux_type_is_blamed() {
        let problem = |label: &str| Confinement { label: label.into(), ..Default::default() }.selinux_problem();
        assert!(problem("system_u:system_r:container_t:s0:c1,c2").unwrap().cure.contains("spc_t"));
        assert_eq!(["system_u:system_r:spc_t:s0", "unconfined", "kernel", ""].map(problem), [const { None }; 4]);
    }
}
