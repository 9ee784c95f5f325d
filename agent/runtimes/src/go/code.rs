//! Finds the runtime's variables and types, by the functions that refer to them.

use sojourn_binary::{Binary, Elf, GoFunction, Place};
use sojourn_model::ProcessAddress;
use std::sync::Arc;

const OLDEST_RELEASE: u32 = 19;
/// The runtime's code comes early.
const MAX_FUNCTIONS: usize = 6000;
const MAX_FUNCTION_BYTES: u64 = 8 << 10;
const MAX_REFERENCES: usize = 32;
const DEFAULT_RATE: u64 = 512 << 10;
#[rustfmt::skip]
const FUNCTIONS: [&[u8]; 6] = [
    b"runtime.forEachGRace", b"runtime.malg", b"runtime.makechan", b"runtime.stkbucket", b"runtime.profilealloc",
    // It is apart from the last only in a build without inlining.
    b"runtime.nextSample",
];

/// Addresses are the file's own. Where there are several, the process's memory tells which is the one.
pub struct Build {
    /// The `N` of `go1.N`.
    pub release: u32,
    /// `allglen` and `allgptr`.
    pub(super) goroutines: [u64; 2],
    /// The descriptors of `g` and of `hchan`.
    pub(super) goroutine_types: Vec<u64>,
    pub(super) channel_types: Vec<u64>,
    /// `mbuckets`.
    pub(super) bucket_lists: Vec<u64>,
    /// `MemProfileRate`.
    pub(super) sampling_rate: Option<u64>,
}

/// The data that its instructions address, in their order.
fn references(elf: &Elf, function: &GoFunction<'_>) -> Option<Vec<u64>> {
    let length = (function.end - function.start).min(MAX_FUNCTION_BYTES) as usize;
    let code = elf.content.read(elf.layout.offset_of(function.start)?.0, length)?;
    Some(sojourn_machine::go::references(&code, function.start).into_iter().take(MAX_REFERENCES).collect())
}

impl Build {
    /// An error names what isn't supported.
    pub fn of(elf: &Elf) -> Result<Self, String> {
        let release = sojourn_spans::go_release(elf).filter(|&release| release >= OLDEST_RELEASE);
        let release = release.ok_or(format!("Go before 1.{OLDEST_RELEASE}, or without its build information"))?;
        Self::read(elf, release).ok_or(format!("an unusual build of Go 1.{release}"))
    }

    fn read(elf: &Elf, release: u32) -> Option<Self> {
        let (table, mut found) = (elf.go_functions()?, FUNCTIONS.map(|_| Vec::new()));
        for function in table.all().take(MAX_FUNCTIONS) {
            let name = function.name().unwrap_or_default();
            // A wrapper may have the same name, and comes later.
            if let Some(nth) = FUNCTIONS.iter().position(|wanted| **wanted == name).filter(|&nth| found[nth].is_empty())
            {
                found[nth] = references(elf, &function)?;
            }
        }
        let [list, goroutine_types, channel_types, bucket_lists, allocation, next_sample] = found;
        let pages = elf.all_pages();
        let is_rate =
            |&address: &u64| elf.layout.offset_of(address).and_then(|at| pages.u64(at.0)) == Some(DEFAULT_RATE);
        // The oldest releases set it as they start, so their file doesn't have its value.
        let is_set_at_start = |&address: &u64| release <= 20 && elf.layout.offset_of(address).is_none();
        let candidates = || allocation.iter().chain(&next_sample).copied();
        let sampling_rate = candidates().find(is_rate).or_else(|| candidates().rfind(is_set_at_start));
        Some(Self {
            release,
            goroutines: *list.first_chunk()?,
            goroutine_types,
            channel_types,
            bucket_lists,
            sampling_rate,
        })
    }
}

/// A build in one process.
#[derive(Clone)]
pub struct Program {
    pub build: Arc<Build>,
    pub binary: Arc<Binary>,
    pub bias: u64,
}

impl Program {
    /// From the file's own address to the process's.
    pub(super) fn address(&self, in_file: u64) -> u64 {
        in_file.wrapping_add(self.bias)
    }

    pub(super) fn locate(&self, ProcessAddress(address): ProcessAddress) -> Option<Place> {
        let (layout, address) = (self.binary.layout()?, address.wrapping_sub(self.bias));
        layout.code_at(address)?;
        Some(Place::InFile(self.binary.clone(), layout.offset_of(address)?))
    }
}
