//! Finds the interpreter's state and its release in a file, with or without symbols.

use memchr::memmem;
use sojourn_binary::{Elf, Section};
use sojourn_symbols::exported::{self, Symbol};

const LOOP: &str = "_PyEval_EvalFrameDefault";
/// From 3.10 `_PyRuntime` has this section to itself, and from 3.13 it begins with this cookie.
const SECTION: &str = ".PyRuntime";
const COOKIE: [u8; 8] = *b"xdebugpy";
/// `sys.implementation.cache_tag` goes on with the minor version.
const TAG: &[u8] = b"cpython-3";
const MAX_SEARCHED_BYTES: u64 = 64 << 20;
const PIECE: u64 = 256 << 10;

pub struct Release {
    pub minor: u8,
    /// The address of `_PyRuntime`.
    pub runtime: Option<u64>,
    pub main_loop: Option<Symbol>,
    /// Whether that begins with `_Py_DebugOffsets`.
    pub has_table: bool,
    /// Before its first release candidate, a release still changes its structures.
    pub is_final: bool,
}

pub fn word(elf: &Elf, address: u64) -> Option<u64> {
    elf.all_pages().u64(elf.layout.offset_of(address)?.0)
}

/// The first result of `take` for the address of some `needle` in the section.
fn search<T>(elf: &Elf, section: Section, needle: &[u8], take: impl Fn(u64) -> Option<T>) -> Option<T> {
    let size = section.size.min(MAX_SEARCHED_BYTES);
    (0..size).step_by(PIECE as usize).find_map(|start| {
        let length = (size - start).min(PIECE + needle.len() as u64);
        let bytes = elf.content.read(section.offset.checked_add(start)?, length as usize)?;
        memmem::find_iter(&bytes, needle).take(64).find_map(|at| take(section.address.checked_add(start + at as u64)?))
    })
}

/// The version that follows the cookie at `runtime`.
fn published_version(elf: &Elf, runtime: u64) -> Option<u64> {
    let has_cookie = word(elf, runtime)?.to_le_bytes() == COOKIE;
    word(elf, runtime.checked_add(8)?).filter(|version| has_cookie && version >> 24 == 3)
}

/// Only a file that has lost its section headers too is searched for the cookie.
fn unexported_runtime(elf: &Elf) -> Option<u64> {
    if elf.layout.section(".text").is_some() {
        return Some(elf.layout.section(SECTION)?.address);
    }
    elf.layout.data().find_map(|data| search(elf, data, &COOKIE, |at| published_version(elf, at).map(|_| at)))
}

/// Whether the file holds an interpreter, as far as that shows without symbols.
pub fn is_unexported(elf: &Elf) -> bool {
    unexported_runtime(elf).is_some()
}

fn tagged_minor(elf: &Elf) -> Option<u8> {
    search(elf, elf.layout.section(".rodata")?, TAG, |at| {
        let rest = word(elf, at.checked_add(TAG.len() as u64)?)?.to_le_bytes();
        str::from_utf8(sojourn_model::text::until_nul(&rest)).ok()?.parse().ok()
    })
}

impl Release {
    pub fn of(elf: &Elf) -> Result<Self, String> {
        let symbols = exported::starting_with(elf, &["_PyRuntime", "Py_Version", "PyIter_Send", "PyCMethod_New", LOOP]);
        let runtime = symbols.get("_PyRuntime").map(|symbol| symbol.address).or_else(|| unexported_runtime(elf));
        let published = runtime.and_then(|runtime| published_version(elf, runtime));
        let version = published.or_else(|| word(elf, symbols.get("Py_Version")?.address));
        let minor = match version {
            Some(version) if (version >> 24) as u8 == 3 => (version >> 16) as u8,
            Some(version) => return Err(format!("CPython {}", (version >> 24) as u8)),
            None => match runtime.and_then(|_| tagged_minor(elf)) {
                Some(minor) => minor,
                None if symbols.contains_key("PyIter_Send") => 10,
                None if symbols.contains_key("PyCMethod_New") => 9,
                None => return Err("CPython before 3.9".into()),
            },
        };
        let (main_loop, is_final) = (symbols.get(LOOP).copied(), version.is_none_or(|it| it & 0xf0 >= 0xc0));
        Ok(Self { minor, runtime, main_loop, has_table: published.is_some(), is_final })
    }
}
