//! Finds a binary's separate debug file, and proves that it comes from the same build.

use crate::root::{HANDLE, folder_of, regular_file};
use crate::{Binary, Content, Elf, Files, Layout, Resource, SLOW, SplitFiles};
use rustix::fs::{Mode, OFlags, major, minor, open};
use sojourn_model::text;
use std::os::fd::OwnedFd;
use std::sync::Arc;

const DEBUG_FOLDER: &[u8] = b"/usr/lib/debug";
/// A larger file isn't read whole for its CRC, so its build id must vouch for it.
const MAX_CHECKED_BYTES: u64 = 256 << 20;

/// Each takes a descriptor.
const MAX_PACKAGES: usize = 2;

/// Ends the search when it is dropped, also if the pool refused it.
struct Search(Arc<Binary>);

impl Drop for Search {
    fn drop(&mut self) {
        self.0.debug.end_search();
    }
}

#[derive(Clone, Copy)]
struct Location<'a> {
    root: &'a OwnedFd,
    path: &'a [u8],
}

impl Binary {
    fn is_at(&self, root: &OwnedFd, path: &[u8]) -> bool {
        let there = regular_file(root, path).and_then(|(file, _)| Content::of_file(file)?.stamp());
        there.is_some() && there == self.elf.as_ref().and_then(|elf| elf.content.stamp())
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

/// Split units take their addresses from this section, so a file without it has none.
fn may_have_split_units(layout: &Layout) -> bool {
    layout.section(".debug_addr").is_some()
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
        let is_whole = |it: &Layout| it.has_dwarf() && it.supplement_link.is_none() && !may_have_split_units(it);
        if binary.layout().is_none_or(is_whole) {
            return;
        }
        let root = |path: &str| open(path, HANDLE | OFlags::DIRECTORY, Mode::empty()).ok();
        binary.debug.begin_search();
        let (files, search, path) = (self.clone(), Search(binary.clone()), path.to_vec());
        // Any filesystem of that namespace could hang it, so the binary's own mustn't take the blame.
        self.pool.start(Resource::Mounts(namespace), SLOW, move || {
            if let (Some(ours), theirs) = (root("/"), root(&format!("/proc/{pid}/root"))) {
                // If the process is gone, our root stands in for its own only if it has the same file.
                let theirs = theirs.as_ref().or_else(|| search.0.is_at(&ours, &path).then_some(&ours));
                files.search(&search.0, theirs.map(|root| Location { root, path: &path }), &ours);
            }
            drop(search);
        });
    }

    fn open_inside(&self, root: &OwnedFd, path: &[u8]) -> Option<(Elf, (u32, u32))> {
        let (file, facts) = regular_file(root, path)?;
        let elf = Elf::new(Content::of_file(file)?, &self.scratch)?;
        Some((elf, (major(facts.st_dev), minor(facts.st_dev))))
    }

    /// `home` is where the binary lies.
    fn search(&self, binary: &Binary, home: Option<Location<'_>>, ours: &OwnedFd) {
        let Some(elf) = &binary.elf else { return };
        if elf.layout.has_dwarf() {
            home.inspect(|home| self.find_supplement(elf, home.root, home.path));
            return self.find_split_files(elf, home, None);
        }
        let by_link = elf.layout.debug_link.iter().zip(home).flat_map(|(link, home)| {
            let folder = folder_of(home.path);
            [[folder, b"/"], [folder, b"/.debug/"]]
                .map(|parts| parts.concat())
                .into_iter()
                .chain([[DEBUG_FOLDER, folder, b"/"].concat()])
                .map(move |folder| (home.root, [&folder[..], &link.name].concat()))
        });
        let by_id = |root| elf.layout.build_id.as_deref().and_then(by_build_id).map(|path| (root, path));
        let places = home.and_then(|home| by_id(home.root)).into_iter().chain(by_link).chain(by_id(ours));
        let mut others = places.filter(|place| home.is_none_or(|home| place.1 != home.path));
        others.any(|(root, path)| self.adopt(binary, home, Location { root, path: &path }));
    }

    /// `elf` has the DWARF: it is the binary, or its debug file. Packages are opened now, while all mounts are there.
    fn find_split_files(&self, elf: &Elf, home: Option<Location<'_>>, debug: Option<Location<'_>>) {
        if !may_have_split_units(&elf.layout) {
            return;
        }
        let by_binary = home.into_iter().flat_map(|Location { root, path }| {
            let stems =
                [path.into(), [DEBUG_FOLDER, path].concat(), [DEBUG_FOLDER, b"/", text::file_name(path)].concat()];
            stems.map(|stem| (root, stem))
        });
        let by_debug_file = debug.into_iter().flat_map(|Location { root, path }| {
            [Some(path), path.strip_suffix(b".debug")].into_iter().flatten().map(move |stem| (root, stem.into()))
        });
        let open = |(root, stem): (_, Vec<u8>)| Some(self.open_inside(root, &[&stem[..], b".dwp"].concat())?.0);
        let files = SplitFiles {
            root: home.and_then(|home| home.root.try_clone().ok()),
            folders: home.into_iter().chain(debug).map(|it| folder_of(it.path).into()).collect(),
            packages: by_binary.chain(by_debug_file).filter_map(open).take(MAX_PACKAGES).collect(),
        };
        elf.split_files.get_or_init(|| files.into());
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

    fn adopt(&self, binary: &Binary, home: Option<Location<'_>>, found: Location<'_>) -> bool {
        let Location { root, path } = found;
        let (Some(program), Some((elf, device))) = (binary.layout(), self.open_inside(root, path)) else {
            return false;
        };
        if !belong_together(program, &elf) {
            self.refused.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
            return false;
        }
        self.find_supplement(&elf, root, path);
        self.find_split_files(&elf, home, Some(found));
        binary.elf.iter().for_each(|own| own.link_debug_file(&elf));
        binary.debug.fill(Binary::new(&self.pool, device, path, Ok(elf), ()).into());
        true
    }

    /// Takes the file of that build id in `folder` as the binary's debug file, if it is. This reads it on the caller's
    /// thread.
    pub fn offer_debug_file(&self, binary: &Binary, folder: &std::path::Path, id: &str) -> bool {
        let root = open(folder, HANDLE | OFlags::DIRECTORY, Mode::empty());
        root.is_ok_and(|root| self.adopt(binary, None, Location { root: &root, path: debug_file_name(id).as_bytes() }))
    }
}
