//! Which files a spec's `FILE` means: the one that it names here, and any of that name that a target has mapped.

use procfs::FromBufRead;
use procfs::process::{MMPermissions, MemoryMaps};
use rustix::fs::{major, minor};
use sojourn_binary::{Binary, Elf, Files, QUICK, Resource, SLOW};
use sojourn_model::{FileOffset, Inode, ProcessAddress, Region, text};
use std::io::{BufRead, BufReader};
use std::os::unix::{ffi::OsStrExt, fs::MetadataExt};
use std::path::{Path, PathBuf};
use std::{fs, sync::Arc, time::Duration};

const LIBRARY_FOLDERS: [&str; 5] = ["/usr/lib/x86_64-linux-gnu", "/usr/lib64", "/usr/lib", "/usr/local/lib", "/lib"];
pub const DEBUG_FILE_TIMEOUT: Duration = Duration::from_secs(2);
/// A search gives up after this long, before it would count as hung.
pub const JOB_TIME: Duration = Duration::from_secs(4);

#[derive(Clone)]
pub struct FileName {
    written: String,
    /// What it names in our own root, after links.
    own: Option<PathBuf>,
}

/// Whether a file's name is `wanted`, or that with a library's ending, as `libc.so.6` is for `libc`.
fn is_named(name: &[u8], wanted: &str) -> bool {
    let rest = name.strip_prefix(wanted.as_bytes());
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(b".so.") || rest == b".so" || is_version(wanted, rest))
}

fn is_version(wanted: &str, rest: &[u8]) -> bool {
    wanted.contains(".so") && rest.starts_with(b".")
}

fn is_elf(path: &Path) -> bool {
    path.is_file() && fs::File::open(path).ok().and_then(sojourn_binary::Layout::of_file).is_some()
}

impl FileName {
    pub fn new(written: &str) -> Self {
        let on_path = std::env::var_os("PATH").unwrap_or_default();
        let programs = std::env::split_paths(&on_path).map(|folder| folder.join(written));
        let entries =
            LIBRARY_FOLDERS.into_iter().flat_map(|folder| fs::read_dir(folder).into_iter().flatten().flatten());
        let libraries = entries.filter(|it| is_named(it.file_name().as_bytes(), written)).map(|it| it.path());
        let own = match written.contains('/') {
            true => Some(written.into()),
            false => programs.chain(libraries).find(|path| is_elf(path)),
        };
        // A path through /proc/PID/root leads to a file that has none in our root.
        let resolved = |path: PathBuf| match path.canonicalize() {
            Ok(plain) if inode_of(&plain) == inode_of(&path) => Some(plain),
            _ => path.exists().then_some(path),
        };
        Self { written: written.into(), own: own.and_then(resolved) }
    }

    /// Whether a process that has mapped a file at `path`, in its own root, has the one that is meant.
    pub fn matches(&self, path: &[u8]) -> bool {
        let path = path.strip_suffix(b" (deleted)").unwrap_or(path);
        path == self.written.as_bytes()
            || self.own.as_ref().is_some_and(|own| own.as_os_str().as_bytes() == path)
            || is_named(text::file_name(path), &self.written)
    }

    pub fn open_own(&self, files: &Files) -> Option<(Inode, Arc<Binary>)> {
        files.open_own(self.own.clone()?).wait().flatten()
    }

    pub fn why_missing(&self) -> String {
        match self.written.contains('/') {
            true => format!("{} is not a file, here or in the root of any target process", self.written),
            false => format!("no program or library is named {}, here or in any target process", self.written),
        }
    }
}

fn inode_of(path: &Path) -> Option<Inode> {
    fs::metadata(path).ok().map(|it| Inode { device: (major(it.dev()), minor(it.dev())), number: it.ino() })
}

/// By a line of `/proc/PID/maps`. `procfs` doesn't get the path: it refuses one that isn't UTF-8, and panics at `/SYSV`.
fn code_of_file(line: &[u8]) -> Option<Region> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let head = fields.by_ref().take(5).collect::<Vec<_>>().join(&b' ');
    let path = Some(fields.next()?.trim_ascii_start()).filter(|path| path.starts_with(b"/"))?;
    let map = MemoryMaps::from_buf_read(&[&head[..], b" \n"].concat()[..]).ok()?.into_iter().next()?;
    map.perms.contains(MMPermissions::EXECUTE).then(|| Region {
        range: ProcessAddress(map.address.0)..ProcessAddress(map.address.1),
        offset: FileOffset(map.offset),
        inode: Inode { device: (map.dev.0 as u32, map.dev.1 as u32), number: map.inode },
        path: path.into(),
    })
}

/// The code that a process has mapped from files.
pub fn mapped(files: &Files, pid: u32) -> Vec<Region> {
    let read = move || {
        let lines = BufReader::new(fs::File::open(format!("/proc/{pid}/maps")).ok()?).split(b'\n');
        Some(lines.map_while(Result::ok).filter_map(|line| code_of_file(&line)).collect())
    };
    files.pool.start(Resource::Process(pid), QUICK, read).wait().flatten().unwrap_or_default()
}

/// Runs `work` on the pool.
pub fn read<T: Send + 'static>(
    binary: &Arc<Binary>,
    work: impl FnOnce(&Elf) -> Result<T, String> + Send + 'static,
) -> Result<T, String> {
    binary.layout().filter(|layout| !layout.is_32_bit).ok_or("it is not a 64-bit ELF file for this machine")?;
    binary.read(SLOW, work).map_err(|_| "it changed, or couldn't be read in time")?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_matches_its_library_and_a_path_only_itself() {
        for (written, path, expected) in [
            ("libzz", "/lib/libzz.so.6", true),
            ("libzz.so.6", "/lib/libzz.so.6.0.30 (deleted)", true),
            ("libzz", "/lib/libzzap.so.2", false),
            ("zz", "/app/zz.old", false),
            ("/app/zz", "/app/zz", true),
            ("/app/zz", "/other/app/zz", false),
        ] {
            assert_eq!(FileName::new(written).matches(path.as_bytes()), expected, "{written} {path}");
        }
    }

    #[test]
    fn mapped_code_may_have_any_path() {
        let region = |access: &str, path: &[u8]| {
            code_of_file(&[format!("1000-3000 {access} 00002000 08:01 77     ").as_bytes(), path].concat())
        };
        for path in [&b"/app/caf\xe9 au lait"[..], b"/SYSV"] {
            let (range, inode) = (ProcessAddress(0x1000)..ProcessAddress(0x3000), Inode { device: (8, 1), number: 77 });
            assert_eq!(
                region("r-xp", path),
                Some(Region { range, offset: FileOffset(0x2000), inode, path: path.into() })
            );
        }
        assert_eq!([region("rw-p", b"/app/data"), region("r-xp", b"[vdso]"), region("r-xp", b"")], [None, None, None]);
    }
}
