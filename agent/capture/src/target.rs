//! Whom to profile.

use procfs::{FromBufRead, process::MountInfos};
use rustix::fs::{StatxFlags, statx};
use std::{collections::HashMap, fs, io, path::Path, path::PathBuf};

#[derive(Clone, Debug)]
pub enum Target {
    /// Every process in the agent's PID namespace.
    Everything,
    /// These processes and their descendants.
    Processes(Vec<u32>),
    /// These threads, and whatever they start.
    Threads(Vec<u32>),
    /// Whatever this thread of ours starts from now on, from its `exec`.
    LaunchedBy(u32),
    Cgroup(Cgroup),
}

/// A target that doesn't exist.
#[derive(Debug, thiserror::Error)]
pub enum TargetError {
    #[error("there is no process or thread {0}")]
    NoTask(u32),
    #[error("{0} is a thread of process {1}, not a process")]
    NotAProcess(u32, u32),
    #[error("{0} is not a cgroup's folder, and /sys/fs/cgroup has no cgroup of that name")]
    NoCgroup(PathBuf),
}

/// The process that a thread belongs to.
pub fn process_of(tid: u32) -> Option<u32> {
    let status = fs::read(format!("/proc/{tid}/status")).ok()?;
    String::from_utf8_lossy(&status).lines().find_map(|line| line.strip_prefix("Tgid:")?.trim().parse().ok())
}

fn numbered_entries(folder: &str) -> impl Iterator<Item = u32> + use<> {
    fs::read_dir(folder).into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

fn parent_of(pid: u32) -> Option<u32> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The name before it may hold anything, parentheses included.
    let fields = stat.rsplit(|&byte| byte == b')').next()?;
    str::from_utf8(fields).ok()?.split_whitespace().nth(1)?.parse().ok()
}

impl Target {
    pub fn processes(pids: Vec<u32>) -> Result<Self, TargetError> {
        for &pid in &pids {
            match process_of(pid).ok_or(TargetError::NoTask(pid))? {
                process if process != pid => return Err(TargetError::NotAProcess(pid, process)),
                _ => {}
            }
        }
        Ok(Self::Processes(pids))
    }

    pub fn threads(tids: Vec<u32>) -> Result<Self, TargetError> {
        match tids.iter().find(|&&tid| process_of(tid).is_none()) {
            Some(&tid) => Err(TargetError::NoTask(tid)),
            None => Ok(Self::Threads(tids)),
        }
    }

    /// The processes that belong to it now.
    pub fn present_processes(&self) -> Vec<u32> {
        match self {
            Self::Everything => numbered_entries("/proc").collect(),
            Self::Cgroup(cgroup) => numbered_entries("/proc").filter(|&pid| cgroup.holds(pid)).collect(),
            Self::Threads(tids) => tids.iter().copied().filter_map(process_of).collect(),
            Self::LaunchedBy(_) => Vec::new(),
            Self::Processes(roots) => {
                let mut children = HashMap::<u32, Vec<u32>>::new();
                for pid in numbered_entries("/proc").filter(|pid| !roots.contains(pid)) {
                    children.entry(parent_of(pid).unwrap_or(0)).or_default().push(pid);
                }
                let (mut found, mut next) = (Vec::new(), roots.clone());
                while let Some(pid) = next.pop() {
                    next.extend(children.remove(&pid).unwrap_or_default());
                    found.push(pid);
                }
                found
            }
        }
    }

    /// Its threads, if it is a list of them that new ones inherit membership from.
    pub(crate) fn present_threads(&self) -> Option<Vec<u32>> {
        let threads = |pid| numbered_entries(&format!("/proc/{pid}/task"));
        let mut tids = match self {
            Self::Everything | Self::Cgroup(_) => return None,
            Self::Processes(_) => self.present_processes().into_iter().flat_map(threads).collect(),
            Self::Threads(tids) => tids.clone(),
            Self::LaunchedBy(tid) => vec![*tid],
        };
        tids.sort_unstable();
        tids.dedup();
        Some(tids)
    }

    /// Whether a process that no known one started belongs to it.
    pub fn admits(&self, pid: u32) -> bool {
        match self {
            Self::Everything => true,
            Self::Cgroup(cgroup) => cgroup.holds(pid),
            Self::Processes(_) | Self::Threads(_) | Self::LaunchedBy(_) => false,
        }
    }
}

/// A cgroup of any hierarchy, with those below it.
#[derive(Clone, Debug)]
pub struct Cgroup {
    /// As in `/proc/PID/cgroup`: 0 for v2.
    pub(crate) hierarchy: u32,
    pub(crate) id: u64,
    /// Its path within the hierarchy.
    path: PathBuf,
}

/// `procfs` refuses them all for one path that isn't UTF-8.
fn mounts_in(file: &[u8]) -> io::Result<MountInfos> {
    MountInfos::from_buf_read(String::from_utf8_lossy(file).as_bytes()).map_err(io::Error::other)
}

impl Cgroup {
    /// `path` is a cgroup's folder, or its path within the hierarchy that names workloads on this host.
    pub fn find(path: &Path) -> Result<Self, TargetError> {
        let relative = path.strip_prefix("/").unwrap_or(path);
        let below =
            ["", "unified", "systemd", "cpu"].map(|mount| Path::new("/sys/fs/cgroup").join(mount).join(relative));
        let mut folders = [path].into_iter().chain(below.iter().map(PathBuf::as_path));
        folders.find_map(|folder| Self::at(folder).ok()?).ok_or_else(|| TargetError::NoCgroup(path.into()))
    }

    fn at(folder: &Path) -> io::Result<Option<Self>> {
        let folder = folder.canonicalize()?;
        let found =
            statx(rustix::fs::CWD, &folder, rustix::fs::AtFlags::empty(), StatxFlags::INO | StatxFlags::MNT_ID)?;
        let myself = procfs::process::Process::myself().map_err(io::Error::other)?;
        let mounts = mounts_in(&fs::read("/proc/self/mountinfo")?)?;
        let Some(mount) = mounts.iter().find(|mount| mount.mnt_id as u64 == found.stx_mnt_id) else { return Ok(None) };
        let is_mounted = |controller: &String| match controller.split_once('=') {
            Some((key, name)) => mount.super_options.get(key).is_some_and(|value| value.as_deref() == Some(name)),
            None => mount.super_options.contains_key(controller),
        };
        let hierarchy = match &*mount.fs_type {
            "cgroup2" => Some(0),
            "cgroup" => {
                let mut groups = myself.cgroups().map_err(io::Error::other)?.into_iter();
                groups.find(|group| group.controllers.iter().any(is_mounted)).map(|group| group.hierarchy)
            }
            _ => None,
        };
        let path = Path::new(&mount.root).join(folder.strip_prefix(&mount.mount_point).map_err(io::Error::other)?);
        Ok(hierarchy.filter(|_| folder.is_dir()).map(|hierarchy| Self { hierarchy, id: found.stx_ino, path }))
    }

    fn holds(&self, pid: u32) -> bool {
        let lines = fs::read(format!("/proc/{pid}/cgroup")).unwrap_or_default();
        String::from_utf8_lossy(&lines).lines().any(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [hierarchy, _, path] => hierarchy.parse() == Ok(self.hierarchy) && Path::new(path).starts_with(&self.path),
            _ => false,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_at_a_strange_path_hides_no_other() {
        let file =
            b"30 1 8:1 / /media/caf\xe9 rw - vfat /dev/sda1 rw\n31 1 0:27 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n";
        assert_eq!(Vec::from_iter(mounts_in(file).unwrap().iter().map(|mount| &*mount.fs_type)), ["vfat", "cgroup2"]);
    }
}
