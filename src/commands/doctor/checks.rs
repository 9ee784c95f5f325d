//! The facts of the host that decide what can be captured.

use sojourn_agent::host::{Cause, Host};
use sojourn_model::{State, Status};

fn check(name: &'static str, problem: Option<Cause>, state: State, fine: &str) -> Status {
    match problem {
        Some(cause) => cause.check(name, state),
        None => Status::new(name, State::Ok, fine),
    }
}

pub fn all(host: &Host) -> Vec<Status> {
    let hazard = host.user_reads_can_deadlock().then(|| host.user_read_hazard());
    let lockdown =
        host.lockdown.as_ref().map_or("unknown, as securityfs isn't mounted".into(), |mode| format!("mode {mode}"));
    let [capabilities, host_pid, apparmor, selinux] = host.confinements();
    vec![
        // Vendors backport features, so only the signals' trials tell whether it is new enough.
        Status::new("kernel", State::Ok, &host.release),
        check("user_memory", hazard, State::Degraded, "BPF can safely read user memory on this kernel"),
        capabilities,
        paranoid(host),
        seccomp(host),
        apparmor,
        selinux,
        host_pid,
        check("lockdown", host.lockdown_problem(), State::Failed, &lockdown),
        check("btf", host.btf_problem(), State::Failed, "the kernel has BTF type information"),
        check("proc", host.proc_problem(), State::Failed, "/proc belongs to this PID namespace"),
        check(
            "kernel_addresses",
            host.hidden_addresses_problem(),
            State::Degraded,
            "kernel addresses are visible, so kernel frames can be symbolized",
        ),
        hardware_counters(),
    ]
}

fn paranoid(host: &Host) -> Status {
    const NAME: &str = "perf_event_paranoid";
    match (host.paranoid, host.paranoid_problem(false), host.paranoid_problem(true)) {
        (None, ..) => Status::new(NAME, State::Failed, "the kernel has no perf events")
            .with_cure("boot a kernel built with CONFIG_PERF_EVENTS"),
        (_, problem @ Some(_), _) => check(NAME, problem, State::Failed, ""),
        (_, None, Some(cause)) => cause.status(NAME, State::Degraded, "only your own processes can be sampled"),
        (Some(level), None, None) => {
            Status::new(NAME, State::Ok, format!("{level}, which doesn't restrict this process"))
        }
    }
}

/// A filter can't be read, so only the signals' trials show whether it is in the way.
fn seccomp(host: &Host) -> Status {
    Status::new(
        "seccomp",
        State::Ok,
        if host.seccomp {
            "a filter is in force; the signals below show whether it blocks profiling"
        } else {
            "no filter"
        },
    )
}

fn hardware_counters() -> Status {
    const NAME: &str = "hardware_counters";
    match sojourn_agent::try_hardware_counters() {
        Ok(()) => Status::new(NAME, State::Ok, "available"),
        Err(error) if matches!(error.kind(), std::io::ErrorKind::NotFound | std::io::ErrorKind::Unsupported) => {
            Status::new(
                NAME,
                State::Degraded,
                "this machine has no hardware counters (most virtual machines have none)",
            )
            .with_cure(
                "profiling works without them; to count cycles or cache misses, enable the virtual PMU \
                     in the hypervisor",
            )
        }
        Err(error) => Status::new(NAME, State::Off, format!("unknown, as perf events are refused: {error}")),
    }
}
