//! .NET's CoreCLR. Its frames lie in the copy of the stack; their code and their methods are read from the process afterward.
//!
//! The runtime's own documents of these structures are in `docs/design/datacontracts` of `dotnet/runtime`.

mod bounds;
mod bytes;
mod code;
mod collector;
mod compiled;
mod entry_points;
mod image;
mod layout;
mod leases;
mod library;
mod metadata;
mod methods;
mod names;
mod pdb;
mod ready_to_run;
mod sites;
mod walk;

use crate::{Build, Cursor, Family, Refusal, Run, Runtime, Sample, Splice, Spot};
use collector::Collector;
use foldhash::HashMap;
use layout::{CodeMapAddress, DESCRIPTOR, Descriptor, Layout};
use library::Library;
use sites::Sites;
use sojourn_binary::Elf;
use sojourn_model::{Frame, FrameKind, SharedFrame, UserStack};
use sojourn_process::Memory;
use sojourn_symbols::exported;
use std::{ops::Range, sync::Arc};

pub const FAMILY: Family = Family { name: "dotnet", libraries: &["libcoreclr"], marker: DAC_TABLE, inspect };

const DAC_TABLE: &str = "g_dacTable";
/// It stands outward of the collector's frames, also those that allocate or wait for a collection.
const COLLECTOR: &str = "[gc]";
const SECOND: u64 = 1_000_000_000;
const MAX_RETURN_ADDRESSES: usize = 256;

/// Its addresses are the file's own.
struct CoreClr {
    layout: Layout,
    code_map: CodeMapAddress,
    dac_table: u64,
    code: Range<u64>,
    condition_wait: Option<(Range<u64>, u64)>,
    entry_points: HashMap<u64, SharedFrame>,
}

fn inspect(elf: &Elf) -> Result<Arc<dyn Build>, String> {
    let (symbols, library) = (exported::starting_with(elf, &[DAC_TABLE, DESCRIPTOR]), Library::new(elf));
    let descriptor = symbols.get(DESCRIPTOR).map(|symbol| Descriptor::read(&library, symbol.address));
    let descriptor =
        descriptor.unwrap_or(Some(Descriptor::default())).ok_or("A .NET whose descriptor can't be read")?;
    let release = library.release().unwrap_or(descriptor.oldest_release());
    let without =
        |what: &str| format!(".NET {release}{}", if release < 8 { "".into() } else { format!(" without {what}") });
    let layout = Layout::new(release, &descriptor).map_err(without)?;
    let dac_table = symbols.get(DAC_TABLE).ok_or_else(|| without(DAC_TABLE))?.address;
    let code_map = match descriptor.address(&library, "ExecutionManagerCodeRangeMapAddress") {
        Some(address) => CodeMapAddress::At(address),
        None if release < 10 => CodeMapAddress::Behind(dac_table),
        None => return Err(without("a map of its code")),
    };
    let section = |name| elf.layout.section(name).map(|it| it.address..it.address.saturating_add(it.size));
    let code = section(".text").ok_or_else(|| without("section headers"))?;
    let (condition_wait, entry_points) =
        (section(".plt").zip(library.import("pthread_cond_wait")), entry_points::read(&library));
    Ok(Arc::new(CoreClr { layout, code_map, dac_table, code, condition_wait, entry_points }))
}

fn moved(range: &Range<u64>, bias: u64) -> Range<u64> {
    range.start.wrapping_add(bias)..range.end.wrapping_add(bias)
}

impl Build for CoreClr {
    /// It reads nothing yet, so a process whose memory is closed to us still gets its line in the status.
    fn attach(self: Arc<Self>, _: &Memory, bias: u64) -> Result<Box<dyn Runtime>, Refusal> {
        Ok(Box::new(DotNet {
            code: moved(&self.code, bias),
            build: self,
            bias,
            sites: Sites::new(),
            collector: Err(0),
            follows_call: HashMap::default(),
        }))
    }
}

struct DotNet {
    build: Arc<CoreClr>,
    bias: u64,
    /// The runtime's own.
    code: Range<u64>,
    sites: Sites,
    /// Or when to search for it again.
    collector: Result<Collector, u64>,
    /// For the addresses in the runtime's code that managed code has returned to.
    follows_call: HashMap<u64, bool>,
}

impl DotNet {
    fn collector(&mut self, sample: &Sample<'_>) -> Option<&Collector> {
        if self.collector.as_ref().is_err_and(|&due| sample.now >= due) {
            let Self { build, bias, code, .. } = self;
            let condition_wait =
                build.condition_wait.as_ref().map(|(stubs, slot)| (moved(stubs, *bias), slot.wrapping_add(*bias)));
            let addresses = collector::Addresses {
                dac_table: build.dac_table.wrapping_add(*bias),
                code: code.clone(),
                condition_wait,
            };
            // It starts before any managed code runs.
            let delay = if self.sites.weight() > 0 { 60 * SECOND } else { SECOND / 50 };
            self.collector = Collector::find(sample.memory, &addresses).ok_or(sample.now + delay);
        }
        self.collector.as_ref().ok()
    }

    fn is_hijack(&mut self, memory: &Memory, return_address: u64) -> bool {
        if self.follows_call.len() >= MAX_RETURN_ADDRESSES {
            self.follows_call.clear();
        }
        let read = || sites::follows_call(memory, return_address);
        self.code.contains(&return_address) && !*self.follows_call.entry(return_address).or_insert_with(read)
    }
}

impl Runtime for DotNet {
    fn version(&self) -> String {
        format!(".NET {}", self.build.layout.release)
    }

    fn claims(&self, _address: u64, is_in_elf: bool) -> bool {
        !is_in_elf
    }

    fn unwind(&mut self, sample: &Sample<'_>, from: Cursor) -> Option<Run> {
        if self.sites.code.address == 0 {
            self.sites.code.address = match self.build.code_map {
                CodeMapAddress::At(address) => address.wrapping_add(self.bias),
                CodeMapAddress::Behind(address) => sample.memory.read(address.wrapping_add(self.bias)).unwrap_or(0),
            };
        }
        walk::Walk::run(self, sample, from)
    }

    fn weaves(&self, _: &UserStack<'_>, spots: &[Spot]) -> bool {
        spots.iter().any(|spot| self.code.contains(&spot.address))
    }

    fn weave(&mut self, sample: &Sample<'_>, spots: &[Spot]) -> Vec<Splice> {
        // The collector's own threads rest on its events. They have no managed frames, whose spots have no address.
        let is_managed = spots.iter().any(|spot| spot.address == 0);
        let outermost = self.collector(sample).and_then(|Collector { methods, waits }| {
            let is_its = |start| methods.contains(&start) || (is_managed && waits.contains(&start));
            // The linker has merged small functions with the same code. They call nothing, so a leaf isn't judged.
            spots.iter().rposition(|spot| spot.function.is_some_and(is_its)).filter(|&at| at > 0)
        });
        let mut splices = Vec::new();
        for (at, spot) in spots.iter().enumerate() {
            if outermost == Some(at) {
                splices.push(Splice {
                    replaces: at + 1..at + 1,
                    frames: vec![Frame::named(COLLECTOR, FrameKind::DotNet).into()],
                });
            } else if let Some(frame) =
                spot.function.and_then(|it| self.build.entry_points.get(&it.wrapping_sub(self.bias)))
            {
                splices.push(Splice { replaces: at..at + 1, frames: vec![frame.clone()] });
            }
        }
        splices
    }

    fn weight(&self) -> usize {
        self.sites.weight()
    }

    fn age(&mut self) {
        self.sites.age();
    }

    fn forget(&mut self) {
        self.sites.forget();
    }
}

/// Reads `bytes` as each of the formats that an assembly or its compiled code has.
#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    let source = bytes.to_vec();
    let (image, metadata) = image::Image::at(&source, 0).unzip();
    let embedded = image.and_then(|image| image.pdb_link()?.unpack(&source)).unwrap_or_default();
    let roots = [&source, &embedded].map(|source| metadata::Metadata::at(source, 0));
    for metadata in roots.into_iter().chain([metadata]).flatten() {
        for method in 1..32 {
            pdb::points(&metadata, method);
            (1..8).for_each(|class| drop(names::of_method(&metadata, class, method)));
        }
    }
    for release in 9..=11 {
        bounds::skip_jit_header(&source, release, 0).and_then(|at| bounds::read(&source, release, at));
    }
    let offset = bytes.last().copied().unwrap_or(0).into();
    ready_to_run::debug_info(&source, 0, 0, offset);
    let ahead = &bytes[bytes.len().saturating_sub(32)..];
    sojourn_machine::dotnet::exit(bytes, sojourn_machine::dotnet::Position { offset, function_length: 200, ahead });
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn any_metadata_is_read_without_a_panic(present: u64, rows in 0..4u8, rest in prop::collection::vec(0..6u8, 0..3000)) {
            let streams = [&b"#~\0\0"[..], b"#Strings\0\0\0\0", b"#Blob\0\0\0"].map(|name| [&[68, 0, 0, 0, 0, 0, 1, 0], name].concat());
            let counts = [rows, 0, 0, 0].repeat(present.count_ones() as usize);
            let tables = [&[0; 8][..], &present.to_le_bytes(), &[0; 8], &counts, &rest].concat();
            let bytes = [&b"BSJB"[..], &[0; 14], &[3, 0], &streams.concat(), &tables].concat();
            prop_assert!(super::metadata::Metadata::at(&bytes, 0).is_some());
            super::fuzz(&bytes);
            super::fuzz(&rest);
        }
    }
}
