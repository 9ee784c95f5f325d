//! How capture works on this host, as far as that changes what its events mean.

#[derive(Clone, Copy, Debug, Default)]
pub struct Method {
    pub sampler: Sampler,
    pub coverage: Coverage,
    pub totals: Totals,
    pub process_events: ProcessEvents,
    pub wakers: Wakers,
}

/// Where on-CPU stacks come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Sampler {
    /// Also if there are none.
    #[default]
    Bpf,
    /// perf's own ring, which has only targets' samples.
    PerfRing,
    /// The same, with samples of other tasks too.
    UnfilteredPerfRing,
}

/// Which of the host's tasks are targets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Coverage {
    #[default]
    SomeTasks,
    AllTasks,
}

/// What [`Activity`](crate::Activity) tells of each thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Totals {
    /// There is none, as BPF isn't loaded.
    #[default]
    Absent,
    /// Only some CPUs are sampled, and a thread's clock doesn't say where it ran. So samples must tell its CPU time.
    WithoutCpuTime,
    Exact,
}

/// Whose forks, execs and mappings are reported.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ProcessEvents {
    #[default]
    Absent,
    OfTargets,
    OfAllTasks,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Wakers {
    #[default]
    Absent,
    Sampled,
}
