//! Opens the very file that a process has mapped, and no other.

use crate::root::{HANDLE, inside, regular_file, reopen};
use crate::{Binary, Content, Elf, Pending, Pool, QUICK, Resource, unpack::Scratch};
use foldhash::HashMap;
use parking_lot::{Mutex, MutexGuard};
use rustix::fs::{CWD, FileType, Mode, ResolveFlags, fstat, major, minor, open, openat2, stat};
use rustix::process::getrlimit;
use sha2::{Digest, Sha256};
use sojourn_model::{Health, Inode, Loss, Region};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::{fs::File, hash::Hash, path::PathBuf};

const MAX_OPEN: u64 = 16 << 10;

/// An open file pins the mount that it was reached through, and its debug file lies in one root. So processes share
/// it only within a mount namespace, and at one path.
type Key = (Inode, u64, Vec<u8>);

/// The binaries that are open. Each closes when the last mapping and the last frame that hold it are gone.
#[derive(Clone, Default)]
pub struct Files {
    pub pool: Pool,
    pub(crate) scratch: Scratch,
    /// Debug files of another build.
    pub(crate) refused: Arc<AtomicU64>,
    /// Files that weren't opened, as too many are.
    excess: Arc<AtomicU64>,
    /// The first two different ones of 32-bit processes.
    pub(crate) vdsos: Arc<Mutex<Vec<Arc<Binary>>>>,
    open: Arc<Mutex<HashMap<Key, Weak<Binary>>>>,
}

impl Files {
    /// Compressed sections are unpacked in the first of `scratch` that has room.
    pub fn new(scratch: Vec<PathBuf>) -> Self {
        Self { scratch: Scratch::new(scratch), ..Self::default() }
    }

    /// Moves bytes that are seldom read out of memory, where a scratch folder has room.
    pub fn offload(&self, bytes: Vec<u8>) -> Content {
        self.scratch.store(&bytes).unwrap_or_else(|| Content::of_bytes(bytes))
    }

    fn table(&self) -> MutexGuard<'_, HashMap<Key, Weak<Binary>>> {
        self.open.lock()
    }

    /// Starts to open the file behind a region of process `pid`.
    pub fn open(&self, pid: u32, region: &Region) -> Pending<Option<Arc<Binary>>> {
        let (files, region) = (self.clone(), region.clone());
        self.pool.start(Resource::Device(region.inode.device), QUICK, move || files.open_now(pid, &region))
    }

    /// Starts to open a regular file that the user has named.
    pub fn open_own(&self, path: PathBuf) -> Pending<Option<(Inode, Arc<Binary>)>> {
        let files = self.clone();
        self.pool.start(Resource::Mounts(0), QUICK, move || {
            let handle = open(&path, HANDLE, Mode::empty()).ok()?;
            let facts =
                fstat(&handle).ok().filter(|it| FileType::from_raw_mode(it.st_mode) == FileType::RegularFile)?;
            let inode = Inode { device: (major(facts.st_dev), minor(facts.st_dev)), number: facts.st_ino };
            let key = (inode, 0, path.as_os_str().as_encoded_bytes().to_vec());
            let known = files.table().get(&key).and_then(Weak::upgrade).filter(|binary| binary.is_unchanged());
            let binary = known.or_else(|| {
                let binary = Arc::new(Binary::from_file(&files, inode, &key.2, reopen(&handle)?)?);
                files.start_search(&binary, std::process::id(), 0, &key.2);
                files.table().insert(key, Arc::downgrade(&binary));
                Some(binary)
            });
            Some((inode, binary?))
        })
    }

    fn open_now(&self, pid: u32, region: &Region) -> Option<Arc<Binary>> {
        let path = region.path.strip_suffix(b" (deleted)").unwrap_or(&region.path);
        let (pid, namespace) = living_thread(pid).map_or((pid, None), |(tid, namespace)| (tid, Some(namespace)));
        let key = (region.inode, namespace.unwrap_or(0), path.to_vec());
        let known = match namespace {
            Some(_) => self.table().get(&key).and_then(Weak::upgrade),
            // The process is gone, but another may have the file.
            None => self.table().iter().filter(|(key, _)| key.0 == region.inode).find_map(|(_, it)| it.upgrade()),
        };
        // `cp` puts a new program into the old inode.
        known.filter(|binary| binary.is_unchanged()).or_else(|| {
            let file = self.has_room().then(|| open_mapped(pid, region))??;
            let binary = Arc::new(Binary::from_file(self, region.inode, path, file)?);
            self.start_search(&binary, pid, key.1, path);
            // What isn't ELF holds no descriptor.
            if binary.layout().is_some() {
                self.table().insert(key, Arc::downgrade(&binary));
            }
            Some(binary)
        })
    }

    /// Leaves descriptors for debug files, and for all else that the agent does.
    fn has_room(&self) -> bool {
        let most = getrlimit(rustix::process::Resource::Nofile).current.map_or(MAX_OPEN, |all| MAX_OPEN.min(all / 4));
        let has_room = (self.table().len() as u64) < most;
        self.excess.fetch_add((!has_room).into(), Relaxed);
        has_room
    }

    pub fn forget_closed(&self) {
        self.table().retain(|_, binary| binary.strong_count() > 0);
    }

    /// Adds what fell short since the last call.
    pub fn count_losses(&self, health: &mut Health) {
        health.lose(Loss::FileRead, self.pool.take_failures() + self.excess.swap(0, Relaxed));
        health.lose(Loss::WrongDebugFile, self.refused.swap(0, Relaxed));
    }
}

/// A thread of the process, and its mount namespace. A leader that has ended shows nothing of its process.
fn living_thread(pid: u32) -> Option<(u32, u64)> {
    let with_namespace = |tid: u32| Some((tid, stat(format!("/proc/{tid}/ns/mnt")).ok()?.st_ino));
    with_namespace(pid).or_else(|| {
        let threads = std::fs::read_dir(format!("/proc/{pid}/task")).ok()?.take(16);
        threads.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).find_map(with_namespace)
    })
}

/// A regular file inside a process's root. Like the next, it must run on the pool.
pub fn open_in_root(pid: u32, path: &[u8]) -> Option<File> {
    Some(regular_file(&open(format!("/proc/{pid}/root"), HANDLE, Mode::empty()).ok()?, path)?.0)
}

/// The very file that a process has mapped.
pub fn open_mapped(pid: u32, region: &Region) -> Option<File> {
    let link = |name: String| open(format!("/proc/{pid}/{name}"), HANDLE, Mode::empty()).ok();
    // The process may have moved on since it mapped the file, so whatever we find must prove to be that inode. On
    // overlayfs and btrfs, `stat` gives another device than the mapping does.
    let verified = |handle: Option<OwnedFd>, same_device: bool| {
        let facts = fstat(handle.as_ref()?).ok()?;
        let is_it = facts.st_ino == region.inode.number
            && FileType::from_raw_mode(facts.st_mode) == FileType::RegularFile
            && (!same_device || (major(facts.st_dev), minor(facts.st_dev)) == region.inode.device);
        reopen(&handle.filter(|_| is_it)?)
    };
    let ours = || openat2(CWD, &region.path[..], HANDLE, Mode::empty(), ResolveFlags::NO_SYMLINKS).ok();
    // The first needs a capability, and reaches deleted files. The last serves once the process is gone.
    verified(link(format!("map_files/{:x}-{:x}", region.range.start.0, region.range.end.0)), false)
        .or_else(|| verified(link("root".into()).and_then(|root| inside(&root, &region.path)), false))
        .or_else(|| verified(link("exe".into()), true))
        .or_else(|| verified(ours(), true))
}

impl Binary {
    fn of(files: &Files, device: (u32, u32), path: &[u8], content: Content, origin: impl Hash) -> Self {
        let size = content.size();
        Self::new(&files.pool, device, path, Elf::new(content, &files.scratch).ok_or(size), origin)
    }

    /// Reads the file, so it must run on the pool.
    fn from_file(files: &Files, inode: Inode, path: &[u8], file: File) -> Option<Self> {
        Some(Self::of(files, inode.device, path, Content::of_file(file)?, inode.number))
    }

    pub fn from_bytes(files: &Files, name: &str, bytes: Vec<u8>) -> Self {
        let digest = Sha256::digest(&bytes).to_vec();
        Self::of(files, (0, 0), name.as_bytes(), Content::of_bytes(bytes), digest)
    }

    /// A file of which only the path is known.
    pub fn unreadable(files: &Files, path: &[u8]) -> Self {
        Self::new(&files.pool, (0, 0), path, Err(0), ())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{SLOW, Unavailable};
    use sojourn_model::{FileOffset, ProcessAddress};
    use std::{fs, os::unix::fs::MetadataExt, path::Path};

    fn region(path: &Path) -> Region {
        let facts = fs::metadata(path).unwrap();
        let inode = Inode { device: (major(facts.dev()), minor(facts.dev())), number: facts.ino() };
        let path = path.as_os_str().as_encoded_bytes().to_vec();
        Region { range: ProcessAddress(0)..ProcessAddress(1), offset: FileOffset(0), inode, path }
    }

    fn opened(files: &Files, region: &Region) -> Option<Arc<Binary>> {
        files.open(std::process::id(), region).wait().unwrap()
    }

    #[test]
    fn another_file_at_the_path_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("program");
        fs::copy("/bin/sh", &path).unwrap();
        let mapped = region(&path);
        assert!(opened(&Files::default(), &mapped).unwrap().layout().is_some());
        fs::rename(&path, folder.path().join("old")).unwrap();
        fs::copy("/bin/sh", &path).unwrap();
        assert!(opened(&Files::default(), &mapped).is_none());
    }

    #[test]
    fn a_file_rewritten_in_place_is_a_new_binary_and_the_old_one_falls_silent() {
        let (folder, files) = (tempfile::tempdir().unwrap(), Files::default());
        let path = folder.path().join("program");
        fs::copy("/bin/sh", &path).unwrap();
        let old = opened(&files, &region(&path)).unwrap();
        assert_eq!(old.read(SLOW, |elf| elf.content.read(0, 4)), Ok(Some(b"\x7fELF".to_vec())));
        fs::write(&path, fs::read("/bin/ls").unwrap()).unwrap();
        assert_ne!(opened(&files, &region(&path)).unwrap().id, old.id);
        assert_eq!(old.read(SLOW, |elf| elf.content.read(0, 4)), Err(Unavailable));
    }

    #[test]
    fn a_link_cannot_lead_out_of_the_root() {
        let root = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink("/bin/sh", root.path().join("absolute")).unwrap();
        std::os::unix::fs::symlink("../../../../../bin/sh", root.path().join("relative")).unwrap();
        fs::write(root.path().join("plain"), "").unwrap();
        let found = ["/absolute", "/relative", "/plain"]
            .map(|path| inside(&open(root.path(), HANDLE, Mode::empty()).unwrap(), path.as_bytes()).is_some());
        assert_eq!(found, [false, false, true]);
    }

    #[test]
    fn a_fifo_is_never_opened() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("fifo");
        rustix::fs::mkfifoat(CWD, &path, Mode::RWXU).unwrap();
        assert!(opened(&Files::default(), &region(&path)).is_none());
    }

    #[test]
    fn the_content_hash_follows_opentelemetrys_definition() {
        let hash = crate::Content::of_bytes(b"abc".to_vec()).hash();
        // printf 'abcabc\0\0\0\0\0\0\0\3' | sha256sum
        assert_eq!(hash.as_deref(), Some("a7e79e8a85da69bad5c3fea209342ac9"));
    }
}
