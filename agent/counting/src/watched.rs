//! Whom counters watch, and the places at which the kernel is asked for that.

use perf_event::{Builder, events::Software};
use sojourn_capture::Target;
use sojourn_capture::extra_events::Reach;
use std::{fs, fs::File, path::Path};

pub enum Watched {
    /// What this thread of ours starts, from its `exec`.
    FromExec(u32),
    /// These threads, and what they start.
    Threads(Vec<u32>),
    /// Whatever runs on these CPUs.
    Cpus(Vec<u32>),
    /// A cgroup's folder, and all CPUs.
    Cgroup(File, Vec<u32>),
}

fn threads_of(pid: u32) -> impl Iterator<Item = u32> {
    let entries = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

impl Watched {
    /// The threads that belong to `target` now.
    pub fn threads_of(target: &Target) -> Self {
        let mut tids = match target {
            Target::Threads(tids) => tids.clone(),
            _ => target.present_processes().into_iter().flat_map(threads_of).collect(),
        };
        tids.sort_unstable();
        tids.dedup();
        Self::Threads(tids)
    }

    /// `None` if the kernel won't count for it: it does so in one hierarchy alone, and for no ordinary user.
    pub fn cgroup(path: &Path, cpus: Vec<u32>) -> Option<Self> {
        let relative = path.strip_prefix("/").unwrap_or(path);
        let below = ["", "unified", "perf_event"].map(|mount| Path::new("/sys/fs/cgroup").join(mount).join(relative));
        let cpu = *cpus.first()? as usize;
        let counts = |folder: &File| Builder::new(Software::DUMMY).observe_cgroup(folder).one_cpu(cpu).build().is_ok();
        let folders = [path.to_owned()].into_iter().chain(below).filter(|folder| folder.is_dir());
        Some(Self::Cgroup(folders.filter_map(|folder| File::open(folder).ok()).find(counts)?, cpus))
    }

    pub fn is_threads(&self) -> bool {
        matches!(self, Self::FromExec(_) | Self::Threads(_))
    }

    /// The threads or the CPUs on which to open an event of a PMU with this reach, or why there are none.
    pub(crate) fn sites(&self, reach: &Reach) -> Result<Vec<u32>, &'static str> {
        let mut sites = match self {
            _ if matches!(reach, Reach::Shared(_)) && !matches!(self, Self::Cpus(_)) => {
                return Err("the event counts for a whole package or device, so it needs -a");
            }
            Self::FromExec(tid) => return Ok(vec![*tid]),
            Self::Threads(tids) => return Ok(tids.clone()),
            Self::Cpus(cpus) | Self::Cgroup(_, cpus) => cpus.clone(),
        };
        sites.retain(|&cpu| reach.includes(cpu));
        Ok(sites)
    }

    pub(crate) fn aim<'a>(&'a self, builder: &mut Builder<'a>, site: u32) {
        match self {
            Self::FromExec(_) => builder.observe_pid(site as i32).inherit(true).enable_on_exec(true),
            Self::Threads(_) => builder.observe_pid(site as i32).inherit(true),
            Self::Cpus(_) => builder.any_pid().one_cpu(site as usize),
            Self::Cgroup(folder, _) => builder.observe_cgroup(folder).one_cpu(site as usize),
        };
    }
}
