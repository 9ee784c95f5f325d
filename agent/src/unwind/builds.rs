//! Which files hold a runtime.

use parking_lot::Mutex;
use sojourn_binary::{Binary, BinaryId, Elf, Unavailable};
use sojourn_runtimes::{Build, Cache, FAMILIES, Family};
use sojourn_symbols::exported;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{sync::Arc, time::Duration};

const CACHE_BYTES: usize = 1 << 20;
/// About what a build holds.
const BUILD_BYTES: usize = 8 << 10;

/// With its family's name. An error names what isn't supported.
type Found = (&'static str, Result<Arc<dyn Build>, String>);
type Inspected = Vec<Found>;

/// How much of a file is searched.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    Exports,
    SymbolTable,
    DebugFile,
}

impl Depth {
    pub fn deepest(binary: &Binary) -> Self {
        if binary.debug_file(Duration::ZERO).is_some() { Self::DebugFile } else { Self::SymbolTable }
    }
}

pub struct Builds(Arc<Mutex<Cache<BinaryId, (Depth, Inspected)>>>);

impl Default for Builds {
    fn default() -> Self {
        Self(Arc::new(Cache::new(CACHE_BYTES).into()))
    }
}

pub fn is_library(name: &[u8]) -> bool {
    FAMILIES.iter().flat_map(|family| family.libraries).any(|start| name.starts_with(start.as_bytes()))
}

/// Whether a file's name suggests a runtime, as a library or as a program.
pub fn is_likely(name: &[u8]) -> bool {
    let programs = FAMILIES.iter().flat_map(|family| family.libraries).filter_map(|start| start.strip_prefix("lib"));
    is_library(name) || programs.map(str::as_bytes).any(|start| name.starts_with(start))
}

fn inspect(elf: &Elf, depth: Depth) -> Inspected {
    let search = if depth == Depth::Exports { exported::dynamic } else { exported::starting_with };
    let found = search(elf, &FAMILIES.map(|family| family.marker));
    let is_present =
        |family: &&Family| found.keys().any(|name| name.starts_with(family.marker)) || family.is_unexported_in(elf);
    let build = |family: &Family| {
        if elf.layout.is_32_bit {
            return Err("32-bit".into());
        }
        catch_unwind(AssertUnwindSafe(|| (family.inspect)(elf))).unwrap_or(Err("a build that can't be read".into()))
    };
    FAMILIES.iter().filter(is_present).map(|family| (family.name, build(family))).collect()
}

impl Builds {
    /// Forgets the files that no process has shown since the last call but one.
    pub fn age(&self) {
        self.0.lock().age();
    }

    /// What a search of at least this depth finds.
    pub fn of(&self, binary: &Arc<Binary>, depth: Depth) -> Result<Inspected, Unavailable> {
        if binary.layout().is_none_or(|layout| layout.is_go) {
            return Ok(Vec::new());
        }
        if let Some((_, known)) = self.0.lock().get(&binary.id).filter(|known| known.0 >= depth || !known.1.is_empty())
        {
            return Ok(known.clone());
        }
        let (cache, id) = (self.0.clone(), binary.id);
        // The job keeps its own result, so that one which misses its deadline serves the next call.
        binary.prepare(move |elf| {
            let inspected = inspect(elf, depth);
            cache.lock().insert(id, (depth, inspected.clone()), inspected.len() * BUILD_BYTES);
            inspected
        })
    }
}
