//! Finds a binary's separate debug file, and proves that it comes from the same build.

use crate::open::{HANDLE, inside, reopen};
use crate::{Binary, Content, Elf, Files, Layout, Resource, SLOW};
use rustix::fs::{FileType, Mode, OFlags, fstat, major, minor, open};
use std::os::fd::OwnedFd;
use std::sync::Arc;

const DEBUG_FOLDER: &[u8] = b"/usr/lib/debug";
/// A larger file isn't read whole for its CRC, so its build id must vouch for it.
const MAX_CHECKED_BYTES: u64 = 256 << 20;

/// Ends the search when it is dropped, also if the pool refused it.
struct Search(Arc<Binary>);

impl Drop for Search {
    fn drop(&mut self) {
        self.0.debug.end_search();
    }
}

/// In a folder that is given to [`Files::offer_debug_file`].
pub fn debug_file_name(id: &str) -> String {
    format!("{id}.debug")
}

fn by_build_id(id: &str) -> Option<Vec<u8>> {
    let (folder, rest) = id.split_at_checked(2)?;
    Some([DEBUG_FOLDER, format!("/.build-id/{folder}/{rest}.debug").as_bytes()].concat())
}

fn folder_of(path: &[u8]) -> &[u8] {
    &path[..path.iter().rposition(|&byte| byte == b'/').unwrap_or(0)]
}

fn crc(content: &Content) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    content.scan(0..content.size(), 1, |_, bytes| {
        hasher.update(bytes);
        None::<()>
    });
    hasher.finalize()
}

/// Anyone can give two builds one id, so all else that can be compared must agree too.
fn belong_together(program: &Layout, debug: &Elf) -> bool {
    let same_place = |name: &str| {
        let [ours, theirs] = [program, &debug.layout].map(|layout| layout.header(name).map(|header| header.bytes));
        ours.zip(theirs).is_none_or(|(ours, theirs)| (ours.address, ours.size) == (theirs.address, theirs.size))
    };
    let is_alike = program.build_id == debug.layout.build_id && [".text", ".rodata"].into_iter().all(same_place);
    is_alike
        && match &program.debug_link {
            Some(link) if debug.content.size() <= MAX_CHECKED_BYTES => crc(&debug.content) == link.proof,
            _ => program.build_id.is_some(),
        }
}

impl Files {
    /// Looks inside the root of process `pid`, where the binary lies at `path`, and by build id in our own root. It
    /// starts at once, as a container may be gone by the time that names are wanted.
    pub(crate) fn start_search(&self, binary: &Arc<Binary>, pid: u32, namespace: u64, path: &[u8]) {
        if binary.layout().is_none_or(|layout| layout.has_dwarf() && layout.supplement_link.is_none()) {
            return;
        }
        let root = |path: &str| open(path, HANDLE | OFlags::DIRECTORY, Mode::empty()).ok();
        binary.debug.begin_search();
        let (files, search, path) = (self.clone(), Search(binary.clone()), path.to_vec());
        // Any filesystem of that namespace could hang it, so the binary's own mustn't take the blame.
        self.pool.start(Resource::Mounts(namespace), SLOW, move || {
            if let (Some(ours), theirs) = (root("/"), root(&format!("/proc/{pid}/root"))) {
                files.search(&search.0, [theirs.as_ref().unwrap_or(&ours), &ours], &path);
            }
            drop(search);
        });
    }

    fn open_inside(&self, root: &OwnedFd, path: &[u8]) -> Option<(Elf, (u32, u32))> {
        let handle = inside(root, path)?;
        let facts = fstat(&handle).ok().filter(|it| FileType::from_raw_mode(it.st_mode) == FileType::RegularFile)?;
        let elf = Elf::new(Content::of_file(reopen(&handle)?)?, &self.scratch)?;
        Some((elf, (major(facts.st_dev), minor(facts.st_dev))))
    }

    fn search(&self, binary: &Binary, [theirs, ours]: [&OwnedFd; 2], path: &[u8]) {
        let Some(elf) = &binary.elf else { return };
        if elf.layout.has_dwarf() {
            return self.find_supplement(elf, theirs, path);
        }
        let folder = folder_of(path);
        let by_link = elf.layout.debug_link.iter().flat_map(|link| {
            [[folder, b"/"], [folder, b"/.debug/"]]
                .map(|parts| parts.concat())
                .into_iter()
                .chain([[DEBUG_FOLDER, folder, b"/"].concat()])
                .map(|folder| (theirs, [&folder[..], &link.name].concat()))
        });
        let by_id = |root| elf.layout.build_id.as_deref().and_then(by_build_id).map(|path| (root, path));
        let mut places = by_id(theirs).into_iter().chain(by_link).chain(by_id(ours)).filter(|place| place.1 != path);
        places.any(|(root, path)| self.adopt(binary, root, &path));
    }

    fn find_supplement(&self, elf: &Elf, root: &OwnedFd, path: &[u8]) {
        let Some(link) = &elf.layout.supplement_link else { return };
        let named =
            if link.name.starts_with(b"/") { link.name.clone() } else { [folder_of(path), b"/", &link.name].concat() };
        let is_it = |other: &Elf| other.layout.build_id.as_ref() == Some(&link.proof);
        let mut places = [named, debug_file_name(&link.proof).into()].into_iter().chain(by_build_id(&link.proof));
        if let Some(found) = places.find_map(|path| self.open_inside(root, &path).map(|it| it.0).filter(is_it)) {
            elf.supplement.get_or_init(|| found.into());
        }
    }

    fn adopt(&self, binary: &Binary, root: &OwnedFd, path: &[u8]) -> bool {
        let (Some(program), Some((elf, device))) = (binary.layout(), self.open_inside(root, path)) else {
            return false;
        };
        if !belong_together(program, &elf) {
            self.refused.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
            return false;
        }
        self.find_supplement(&elf, root, path);
        binary.debug.fill(Binary::new(&self.pool, device, path, Ok(elf), ()).into());
        true
    }

    /// Takes the file of that build id in `folder` as the binary's debug file, if it is. This reads it on the caller's
    /// thread.
    pub fn offer_debug_file(&self, binary: &Binary, folder: &std::path::Path, id: &str) -> bool {
        let root = open(folder, HANDLE | OFlags::DIRECTORY, Mode::empty());
        root.is_ok_and(|root| self.adopt(binary, &root, debug_file_name(id).as_bytes()))
    }
}
