//! Finds the runtimes of one process, and says in the status why one can't be read.
//!
//! The program and the libraries with a runtime's usual name are looked at as soon as they are mapped. Any other file
//! is looked at only if it is large and shows in a stack, so a host without runtimes reads little more than it would
//! for their names.

use super::builds::{self, Depth};
use super::catalog::Catalog;
use super::frame::RawFrame;
use super::statuses::StatusKey;
use sojourn_binary::BinaryId;
use sojourn_process::{AddressSpace, Loaded, Memory};
use sojourn_runtimes::{Refusal, Runtime};
use std::panic::{AssertUnwindSafe, catch_unwind};

const SECOND: u64 = 1_000_000_000;
/// Of one process, the files that are looked at by their names, and those that are looked at for being in its stacks.
const MAX_FILES: usize = 8;
const MAX_EXAMINED: usize = 64;
/// The files of a process's stacks are looked at ever less often, down to one stack in so many.
const MOST_STACKS_PER_LOOK: u64 = 64;
/// Whole symbol tables are searched only for a process that has had so many stacks.
const STACKS_BEFORE_TABLES: u64 = 8;
/// No runtime has less machine code.
const LEAST_CODE_BYTES: u64 = 1 << 20;
/// A runtime that can't be read yet after this long gets a line in the status.
const LONGEST_START: u64 = 2 * SECOND;

const UNSUPPORTED: &str = "it is not supported";
const NOT_STARTED: &str = "it has not started, or its data is not laid out as expected";
const PANICKED: &str = "the agent failed while reading it, which is a bug in the agent";

/// A runtime that has answered that it is still starting.
struct Starting {
    file: BinaryId,
    since: u64,
    status: Option<StatusKey>,
}

#[derive(Default)]
pub struct Search {
    /// The process's count of mapped files at the last search, unless that left something to do.
    files_seen: Option<u64>,
    next_search: u64,
    /// The files whose runtimes are attached or refused.
    settled: Vec<BinaryId>,
    starting: Vec<Starting>,
    stacks: u64,
    /// The files of those stacks in which this much of a look has found nothing.
    examined: Vec<(BinaryId, Depth)>,
    /// The names of those in which it has.
    found_in_stacks: Vec<Box<str>>,
}

impl Search {
    /// One that finds the same runtimes again, but no sooner than this one would have looked.
    pub fn anew(&self) -> Self {
        Self { next_search: self.next_search, ..Self::default() }
    }

    /// Whether all of so many mapped files have been looked at.
    pub fn is_settled(&self, files_mapped: u64) -> bool {
        self.files_seen == Some(files_mapped)
    }

    /// Call it for each stack. If one of its files turns out to hold a runtime, the next [`run`](Self::run) has that.
    pub fn examine(&mut self, catalog: &Catalog, frames: &[RawFrame]) {
        self.stacks += 1;
        if !self.stacks.is_power_of_two() && !self.stacks.is_multiple_of(MOST_STACKS_PER_LOOK) {
            return;
        }
        let mut binaries = Vec::from_iter(frames.iter().filter_map(RawFrame::binary));
        binaries.dedup_by_key(|binary| binary.id);
        for binary in binaries {
            let depth = if self.stacks < STACKS_BEFORE_TABLES { Depth::Exports } else { Depth::deepest(binary) };
            let code = binary.layout().and_then(|layout| layout.code_within(0..u64::MAX));
            let is_known = self.settled.contains(&binary.id) || self.examined.contains(&(binary.id, depth));
            if is_known || code.is_none_or(|code| code.size < LEAST_CODE_BYTES) || self.examined.len() >= MAX_EXAMINED {
                continue;
            }
            let Ok(builds) = catalog.builds.of(binary, depth) else { continue };
            self.examined.push((binary.id, depth));
            if !builds.is_empty() {
                self.found_in_stacks.push(binary.info.file_name().into());
                (self.files_seen, self.next_search) = (None, 0);
            }
        }
    }

    /// The runtimes that the process has loaded since the last call, each with its family. `age` is how long the
    /// process has been known.
    pub fn run(
        &mut self,
        catalog: &Catalog,
        space: &AddressSpace,
        tid: u32,
        age: u64,
    ) -> Vec<(&'static str, Box<dyn Runtime>)> {
        let (now, mut attached) = (sojourn_abi::now(), Vec::new());
        if self.is_settled(space.files_mapped) || now < self.next_search {
            return attached;
        }
        // Often at first, when a runtime is about to start, and less as the process ages.
        self.next_search = now + (age / 8).min(5 * SECOND);
        self.files_seen = Some(space.files_mapped);
        let wants =
            |name: &[u8]| builds::is_library(name) || self.found_in_stacks.iter().any(|it| it.as_bytes() == name);
        for loaded in space.loaded(wants, MAX_FILES) {
            if !self.settled.contains(&loaded.binary.id) && self.settled.len() < 2 * MAX_FILES {
                match self.attach(catalog, &loaded, &Memory::of(space.pid).or(tid), now) {
                    Some(runtimes) => attached.extend(runtimes),
                    None => self.files_seen = None,
                }
            }
        }
        attached
    }

    /// `None` if the file must be tried again.
    fn attach(
        &mut self,
        catalog: &Catalog,
        Loaded { binary, bias }: &Loaded,
        memory: &Memory,
        now: u64,
    ) -> Option<Vec<(&'static str, Box<dyn Runtime>)>> {
        let (name, mut attached, mut refused) = (binary.info.file_name(), Vec::new(), Vec::new());
        for (family, build) in catalog.builds.of(binary, Depth::Exports).ok()? {
            match catch_unwind(AssertUnwindSafe(|| build.map_err(Refusal::Unsupported)?.attach(memory, *bias))) {
                Ok(Ok(runtime)) => attached.push((family, runtime)),
                Ok(Err(Refusal::Unsupported(version))) => refused.push((family, version, UNSUPPORTED)),
                Err(_) => refused.push((family, name.into(), PANICKED)),
                Ok(Err(Refusal::NotYet)) => {
                    let starting = self.starting(binary.id, now);
                    if now - starting.since >= LONGEST_START && starting.status.is_none() {
                        starting.status = Some(catalog.statuses.add_process(family, name, Some(NOT_STARTED)));
                    }
                    return None;
                }
            }
        }
        let started = self.starting.extract_if(.., |it| it.file == binary.id);
        started.filter_map(|it| it.status).for_each(|status| catalog.statuses.remove_process(&status));
        self.settled.extend((attached.len() + refused.len() > 0).then_some(binary.id));
        for (family, version, why) in refused {
            catalog.statuses.add_process(family, &version, Some(why));
        }
        Some(attached)
    }

    fn starting(&mut self, file: BinaryId, now: u64) -> &mut Starting {
        let at = self.starting.iter().position(|it| it.file == file).unwrap_or_else(|| {
            self.starting.truncate(MAX_FILES);
            self.starting.push(Starting { file, since: now, status: None });
            self.starting.len() - 1
        });
        &mut self.starting[at]
    }
}
