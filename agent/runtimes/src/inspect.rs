//! Finds what a process's runtime keeps that can be read from outside: its tasks, and its heap profile.

use crate::Cache;
use crate::cpython::{asyncio, layout::Layout};
use crate::go::{self, Heap};
use crate::tasks::Census;
use sojourn_binary::{BinaryId, Elf, Unavailable};
use sojourn_process::{AddressSpace, Loaded, Memory};
use std::{sync::Arc, time::Duration};

const CACHE_BYTES: usize = 256 << 10;
const BUILD_BYTES: usize = 1 << 10;
const MAX_LIBRARIES: usize = 256;
const UNREADABLE: &str = "its tasks can't be read";

/// What one file holds. An error names what isn't supported.
#[derive(Clone)]
enum Build {
    Go(Result<Arc<go::Build>, String>),
    Python { layout: Option<Arc<Layout>>, has_asyncio: bool, published: Option<asyncio::Published> },
}

fn inspect(elf: &Elf) -> Build {
    if elf.layout.is_go {
        return Build::Go(go::Build::of(elf).map(Arc::new));
    }
    let layout = Layout::of(elf).ok().map(Arc::new);
    Build::Python {
        has_asyncio: layout.is_some() && asyncio::is_built_in(elf),
        layout,
        published: asyncio::Published::of(elf),
    }
}

/// One process's runtime. Each error says why that part is missing.
pub struct Inspected {
    /// Such as `Go 1.24`.
    pub version: String,
    pub tasks: Result<Census, &'static str>,
    /// Only Go has one.
    pub heap: Option<Result<Heap, &'static str>>,
}

pub struct Finder {
    builds: Cache<BinaryId, Build>,
    /// A wait that has lasted this long is marked so.
    long_wait: Duration,
}

impl Finder {
    pub fn new(long_wait: Duration) -> Self {
        Self { builds: Cache::new(CACHE_BYTES), long_wait }
    }

    fn build(&mut self, Loaded { binary, .. }: &Loaded) -> Result<Build, Unavailable> {
        match self.builds.get(&binary.id) {
            Some(known) => Ok(known.clone()),
            None => Ok(self.builds.insert(binary.id, binary.prepare(inspect)?, BUILD_BYTES).clone()),
        }
    }

    fn of_go(&self, program: go::Program, memory: &Memory, is_new: bool) -> Inspected {
        let version = format!("Go 1.{}", program.build.release);
        let list = go::Goroutines::attach(program.clone(), memory).ok_or(UNREADABLE);
        let tasks = list.map(|list| Census::new(Box::new(list), self.long_wait));
        Inspected { version, tasks, heap: Some(Heap::attach(program, memory, is_new)) }
    }

    /// `is_new` says that the process began while we watched. It may hang.
    pub fn find(&mut self, space: &AddressSpace, is_new: bool) -> Result<Option<Inspected>, Unavailable> {
        let is_python =
            |name: &[u8]| [&b"python"[..], b"libpython", b"_asyncio."].iter().any(|it| name.starts_with(it));
        let (mut files, memory) = (space.loaded(is_python, 4), Memory::of(space.pid));
        let has_interpreter = |file: &Loaded| file.binary.layout().is_some_and(|it| it.section(".PyRuntime").is_some());
        let has_name = |file: &Loaded, start| file.binary.info.file_name().starts_with(start);
        // The interpreter may lie in a library of any name.
        if files.iter().any(|file| has_name(file, "_asyncio.")) && !files.iter().any(has_interpreter) {
            files.extend(space.loaded(|_| true, MAX_LIBRARIES).into_iter().find(has_interpreter));
        }
        files.retain(|file| file.binary.layout().is_some_and(|layout| !layout.is_32_bit));
        let may_be_python =
            files.iter().any(|file| has_interpreter(file) || is_python(file.binary.info.file_name().as_bytes()));
        let (mut python, mut uses_asyncio, mut offsets) = (None, false, None);
        for file in files.iter().filter(|file| may_be_python || file.binary.layout().is_some_and(|it| it.is_go)) {
            match self.build(file)? {
                Build::Go(Ok(build)) => {
                    let program = go::Program { build, binary: file.binary.clone(), bias: file.bias };
                    return Ok(Some(self.of_go(program, &memory, is_new)));
                }
                Build::Go(Err(version)) => return Ok(Some(Inspected { version, tasks: Err(UNREADABLE), heap: None })),
                Build::Python { layout, has_asyncio, published } => {
                    python = python.or(layout.map(|layout| (layout, file.bias)));
                    uses_asyncio |= has_asyncio || has_name(file, "_asyncio.");
                    offsets = offsets.or(published);
                }
            }
        }
        Ok(python.filter(|_| uses_asyncio).map(|(layout, bias)| {
            let version = format!("asyncio of CPython 3.{}", layout.minor);
            let list = asyncio::Tasks::attach(layout, bias, offsets).ok_or(UNREADABLE);
            Inspected { version, tasks: list.map(|list| Census::new(Box::new(list), self.long_wait)), heap: None }
        }))
    }
}
