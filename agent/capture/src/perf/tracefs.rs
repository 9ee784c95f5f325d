//! The kernel's tracepoints, whether or not tracefs is mounted.

use super::pmus::names_in;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::{fs, io};

pub struct Tracefs {
    pub(crate) events: PathBuf,
    _mount: Option<OwnedFd>,
}

impl Tracefs {
    pub(crate) const USUAL_MOUNT: &str = "/sys/kernel/tracing";

    pub fn open() -> Result<Self, String> {
        Self::find_or_mount(&[Self::USUAL_MOUNT, "/sys/kernel/debug/tracing"]).map_err(|error| {
            format!("tracepoints are found in tracefs, which this process can neither read nor mount: {error}")
        })
    }

    /// If it is at none of `mounts`, this makes a mount that is attached nowhere, which no other process sees.
    pub(crate) fn find_or_mount(mounts: &[&str]) -> rustix::io::Result<Self> {
        if let Some(events) = mounts.iter().map(|mount| Path::new(mount).join("events")).find(|events| events.exists())
        {
            return Ok(Self { events, _mount: None });
        }
        let filesystem = fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_create(&filesystem)?;
        let mount = fsmount(filesystem, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
        Ok(Self { events: format!("/proc/self/fd/{}/events", mount.as_raw_fd()).into(), _mount: Some(mount) })
    }

    pub fn id(&self, subsystem: &str, name: &str) -> Result<u64, String> {
        match fs::read_to_string(self.events.join(subsystem).join(name).join("id")) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                Err(format!("cannot read its id: {error}"))
            }
            id => id.ok().and_then(|id| id.trim().parse().ok()).ok_or("the kernel has no such tracepoint".into()),
        }
    }

    /// Subsystems and names, in order. The tracer's own records, below `ftrace`, are no tracepoints.
    pub fn tracepoints(&self) -> Vec<(String, String)> {
        let of_subsystem = |subsystem: String| {
            let folder = self.events.join(&subsystem);
            let names = names_in(&folder).into_iter().filter(move |name| folder.join(name).is_dir());
            names.map(move |name| (subsystem.clone(), name))
        };
        names_in(&self.events).into_iter().filter(|subsystem| subsystem != "ftrace").flat_map(of_subsystem).collect()
    }
}
