//! Opens files inside a process's root, where any path may be a trap.

use rustix::fs::{FileType, Mode, OFlags, ResolveFlags, Stat, fstat, open, openat2};
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};

/// Such a handle opens nothing: no device's driver runs, and no FIFO blocks.
pub(crate) const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// Looks a path up as if `root` were `/`, so that no link leads out of it.
pub(crate) fn inside(root: &OwnedFd, path: &[u8]) -> Option<OwnedFd> {
    openat2(root, path, HANDLE, Mode::empty(), ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS).ok()
}

/// Opens a handle's file, once it is known to be a regular one.
pub(crate) fn reopen(handle: &OwnedFd) -> Option<File> {
    // Without NONBLOCK, a lease on the file would hold us for 45 s.
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
    open(format!("/proc/self/fd/{}", handle.as_raw_fd()), flags, Mode::empty()).ok().map(File::from)
}

/// `None` unless it is a regular file.
pub(crate) fn regular_file(root: &OwnedFd, path: &[u8]) -> Option<(File, Stat)> {
    let handle = inside(root, path)?;
    let facts = fstat(&handle).ok().filter(|it| FileType::from_raw_mode(it.st_mode) == FileType::RegularFile)?;
    Some((reopen(&handle)?, facts))
}

/// Without its last slash, so it is empty for a file at the top.
pub(crate) fn folder_of(path: &[u8]) -> &[u8] {
    &path[..path.iter().rposition(|&byte| byte == b'/').unwrap_or(0)]
}
