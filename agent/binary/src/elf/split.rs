//! Finds the files of split DWARF: a `.dwo` file for each compilation unit, or a `.dwp` package for all.
//!
//! Only a unit's id proves that a file belongs to it, and the reader of DWARF checks that.

use super::Elf;
use crate::Content;
use crate::root::{folder_of, regular_file};
use sojourn_model::text;
use std::os::fd::OwnedFd;

/// A build's folder may lie so many levels above its program.
const MAX_LEVELS: usize = 4;

pub struct SplitFiles {
    /// The process's root. A program has thousands of `.dwo` files, so each is opened only when it is needed.
    pub(crate) root: Option<OwnedFd>,
    /// In that root: the folder of the binary, and that of its debug file.
    pub(crate) folders: Vec<Vec<u8>>,
    pub(crate) packages: Vec<Elf>,
}

impl SplitFiles {
    pub fn packages(&self) -> &[Elf] {
        &self.packages
    }

    /// The paths at which the `.dwo` file `name` may be, the likeliest first. `built_in` is its unit's `DW_AT_comp_dir`.
    fn paths(&self, built_in: &[u8], name: &[u8]) -> Vec<Vec<u8>> {
        let join = |folder: &[u8], rest: &[u8]| [folder, b"/", rest].concat();
        let recorded = if name.starts_with(b"/") || built_in.is_empty() { name.into() } else { join(built_in, name) };
        let mut paths = Vec::from_iter(recorded.starts_with(b"/").then(|| recorded.clone()));
        // The build may have been moved, or its folder been recorded as `.` or `/proc/self/cwd`.
        for folder in &self.folders {
            let above = std::iter::successors(Some(&folder[..]), |it| (!it.is_empty()).then(|| folder_of(it)));
            let relative = [&recorded[..], name].into_iter().filter(|it| !it.starts_with(b"/"));
            paths.extend(above.take(1 + MAX_LEVELS).flat_map(|it| relative.clone().map(move |rest| join(it, rest))));
            paths.push(join(folder, text::file_name(name)));
        }
        paths
    }

    /// Opens the files that may hold a unit of `parent`, one at a time. Any filesystem of the process can hang it.
    pub fn objects(&self, parent: &Elf, built_in: &[u8], name: &[u8]) -> impl Iterator<Item = Elf> {
        let mut seen = Vec::new();
        self.paths(built_in, name).into_iter().filter_map(move |path| {
            let (file, facts) = regular_file(self.root.as_ref()?, &path)?;
            let inode = Some((facts.st_dev, facts.st_ino)).filter(|inode| !seen.contains(inode))?;
            seen.push(inode);
            Elf::new(Content::of_file(file)?, &parent.scratch)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_recorded_path_comes_first_and_then_those_from_the_binarys_folder() {
        let files = SplitFiles { root: None, folders: vec!["/app".into()], packages: Vec::new() };
        let paths = |built_in: &str, name: &str| {
            String::from_utf8(files.paths(built_in.as_bytes(), name.as_bytes()).join(&b' ')).unwrap()
        };
        assert_eq!(paths("/src", "o/a.dwo"), "/src/o/a.dwo /app/o/a.dwo /o/a.dwo /app/a.dwo");
        assert_eq!(paths("/src", "/o/a.dwo"), "/o/a.dwo /app/a.dwo");
        assert_eq!(paths("out", "a.dwo"), "/app/out/a.dwo /app/a.dwo /out/a.dwo /a.dwo /app/a.dwo");
    }
}
