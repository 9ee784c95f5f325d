//! A cgroup below our own in every hierarchy, removed with all below it when dropped.

use super::{Run, await_that};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{fs, path::Path, path::PathBuf, process::Command};

pub struct Cgroups(pub Vec<PathBuf>);

fn create(folder: &Path) {
    if !folder.exists() {
        create(folder.parent().unwrap());
        fs::create_dir(folder).unwrap();
        // A v1 cpuset takes no task until it has both.
        for file in ["cpuset.cpus", "cpuset.mems"].into_iter().filter(|_| folder.join("cpuset.effective_cpus").exists())
        {
            fs::write(folder.join(file), fs::read(folder.with_file_name(file)).unwrap()).unwrap();
        }
    }
}

impl Cgroups {
    pub fn new() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let name = format!("sojourn-test-{}-{}", std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed));
        let root = Path::new("/sys/fs/cgroup");
        let below_ours = |line: &str| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            let mount = match controllers.trim_start_matches("name=") {
                "" if root.join("cgroup.controllers").exists() => root.to_owned(),
                "" => root.join("unified"),
                controllers => root.join(controllers),
            };
            Some(mount.join(&path[1..])).filter(|ours| ours.exists()).map(|ours| ours.join(&name))
        };
        let cgroups = Self(fs::read_to_string("/proc/self/cgroup").unwrap().lines().filter_map(below_ours).collect());
        cgroups.0.iter().for_each(|folder| create(folder));
        cgroups
    }

    /// Moves a process to `path` below each of ours.
    pub fn enter(&self, path: &str, pid: &str) {
        self.0.iter().for_each(|folder| Self::enter_one(&folder.join(path), pid));
    }

    /// Makes `path` below each of ours.
    pub fn folders(&self, path: &str) -> impl Iterator<Item = PathBuf> {
        self.0.iter().map(move |folder| folder.join(path)).inspect(|folder| create(folder))
    }

    /// Gives false if none of the files is there, as when no CPU controller reaches them.
    fn set(&self, path: &str, settings: [(&str, f64); 2]) -> bool {
        let files = self.folders(path).flat_map(|folder| settings.map(|(file, value)| (folder.join(file), value)));
        files.filter(|(file, _)| file.exists()).any(|(file, value)| fs::write(file, value.round().to_string()).is_ok())
    }

    /// Limits them to a share of one CPU.
    pub fn limit_cpu(&self, share: f64) -> bool {
        self.limit_cpu_of("", share)
    }

    pub fn limit_cpu_of(&self, path: &str, share: f64) -> bool {
        self.set(path, ["cpu.cfs_quota_us", "cpu.max"].map(|file| (file, share * 100_000.0)))
    }

    /// Gives `path` this part of the usual weight.
    pub fn weigh_cpu_of(&self, path: &str, part: f64) -> bool {
        self.set(path, [("cpu.shares", part * 1024.0), ("cpu.weight", part * 100.0)])
    }

    pub fn enter_one(folder: &Path, pid: &str) {
        create(folder);
        fs::write(folder.join("cgroup.procs"), pid).unwrap();
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        for folder in &self.0 {
            let remove =
                || Command::new("find").arg(folder).args(["-depth", "-type", "d", "-delete"]).run().code == Some(0);
            await_that("the cgroups are empty", remove);
        }
    }
}
