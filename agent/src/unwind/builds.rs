//! Which files hold a runtime.

use parking_lot::Mutex;
use sojourn_binary::{Binary, BinaryId, Elf, Unavailable};
use sojourn_runtimes::{Build, Cache, FAMILIES};
use sojourn_symbols::exported;
use std::sync::Arc;

const CACHE_BYTES: usize = 1 << 20;
/// About what a build holds.
const BUILD_BYTES: usize = 8 << 10;

/// With its family's name. An error names what isn't supported.
pub type Found = (&'static str, Result<Arc<dyn Build>, String>);
type Inspected = Vec<Found>;

pub struct Builds(Mutex<Cache<BinaryId, Inspected>>);

impl Default for Builds {
    fn default() -> Self {
        Self(Cache::new(CACHE_BYTES).into())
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

fn inspect(elf: &Elf) -> Inspected {
    let found = exported::starting_with(elf, &FAMILIES.map(|family| family.marker));
    let present = FAMILIES.iter().filter(|family| found.keys().any(|name| name.starts_with(family.marker)));
    present
        .map(|family| (family.name, if elf.layout.is_32_bit { Err("32-bit".into()) } else { (family.inspect)(elf) }))
        .collect()
}

impl Builds {
    /// Forgets the files that no process has shown since the last call but one.
    pub fn age(&self) {
        self.0.lock().age();
    }

    pub fn of(&self, binary: &Arc<Binary>) -> Result<Inspected, Unavailable> {
        if binary.layout().is_none_or(|layout| layout.is_go) {
            return Ok(Vec::new());
        }
        if let Some(known) = self.0.lock().get(&binary.id) {
            return Ok(known.clone());
        }
        let inspected = binary.prepare(inspect)?;
        Ok(self.0.lock().insert(binary.id, inspected.clone(), inspected.len() * BUILD_BYTES).clone())
    }
}
