//! HotSpot. Its frames lie in the copy of the stack; their code and their methods are read from the process afterward.

mod blobs;
mod continuations;
mod counters;
mod epoch;
mod interpreted;
mod interpreter;
mod intrinsics;
mod methods;
mod scopes;
mod sites;
mod streams;
mod stubs;
mod tables;
mod walk;

use crate::{Build, Cursor, Family, Recipe, Refusal, Run, Runtime, Sample};
use blobs::CodeCache;
use continuations::{Continuations, Variables};
use foldhash::HashMap;
use interpreter::Interpreter;
use methods::Methods;
use sites::Sites;
use sojourn_abi::runtimes::RUNTIME_HOTSPOT;
use sojourn_binary::Elf;
use sojourn_process::Memory;
use sojourn_symbols::exported::{self, Symbol};
use std::{ops::Range, sync::Arc};
use stubs::StubNames;
use tables::Tables;

pub const FAMILY: Family = Family { name: "hotspot", libraries: &["libjvm"], marker: "gHotSpotVMStructs", inspect };

/// Any later release is read if its tables have all that the walk needs, and agree with what it takes for granted.
const OLDEST_RELEASE: u32 = 11;
const PREFIX: &str = "gHotSpotVM";
const MAX_SYMBOLS: usize = 128;

struct Library {
    symbols: HashMap<String, Symbol>,
    code: Range<u64>,
}

fn inspect(elf: &Elf) -> Result<Arc<dyn Build>, String> {
    let mut symbols = exported::starting_with(elf, &[PREFIX]);
    let unexported = [&counters::SYMBOLS[..], &continuations::SYMBOLS, &[stubs::SYMBOL]].concat();
    symbols.extend(exported::unexported(elf, &unexported));
    let text = elf.layout.section(".text").filter(|_| symbols.len() <= MAX_SYMBOLS).ok_or("This build of HotSpot")?;
    Ok(Arc::new(Library { symbols, code: text.address..text.address.saturating_add(text.size) }))
}

impl Library {
    fn address(&self, name: &str, bias: u64) -> Option<u64> {
        self.symbols.get(name).map(|symbol| symbol.address.wrapping_add(bias))
    }
}

impl Build for Library {
    fn attach(self: Arc<Self>, memory: &Memory, bias: u64) -> Result<Box<dyn Runtime>, Refusal> {
        let tables = Tables::read(memory, |name| self.address(&format!("{PREFIX}{name}"), bias));
        let tables = &tables.ok_or(Refusal::NotYet)?;
        let release = tables.address("Abstract_VM_Version::_vm_major_version").and_then(|it| memory.read::<u32>(it));
        let release = release.filter(|&release| release != 0).ok_or(Refusal::NotYet)?;
        // Java 8 calls its HotSpot 25, and has a single heap of code.
        if tables.address("CodeCache::_heaps").is_none() {
            return Err(Refusal::Unsupported("HotSpot 8 or older".into()));
        }
        let layouts =
            (blobs::Layout::new(tables), scopes::Layout::new(tables, release), methods::Layout::new(tables, release));
        let is_usual = release >= OLDEST_RELEASE && interpreted::is_as_expected(tables);
        let (true, (Some(blobs), Some(scopes), Some(methods))) = (is_usual, layouts) else {
            return Err(Refusal::Unsupported(format!("HotSpot {release}")));
        };
        let started = || {
            let interpreter = Interpreter::read(tables, memory)?;
            let [of_classes, of_code] = counters::epochs(tables, memory, |name| self.address(name, bias))?;
            let (code, stubs) = (CodeCache::read(blobs, tables, memory)?, self.address(stubs::SYMBOL, bias));
            let symbols = self.symbols.iter().map(|(name, it)| (name.clone(), it.address.wrapping_add(bias)));
            Some(HotSpot {
                release,
                library: self.code.start.wrapping_add(bias)..self.code.end.wrapping_add(bias),
                call_stub_return: memory.pointer(tables.address("StubRoutines::_call_stub_return_address")?, 0)?,
                interpreter,
                sites: Sites::new(code, scopes, intrinsics::Layout::new(tables), StubNames::new(stubs), of_code),
                methods: Methods::new(methods, of_classes),
                variables: Variables::new(tables, release, symbols.collect()),
                continuations: None,
            })
        };
        Ok(Box::new(started().ok_or(Refusal::NotYet)?))
    }
}

struct HotSpot {
    release: u32,
    /// The code of `libjvm`.
    library: Range<u64>,
    call_stub_return: u64,
    interpreter: Interpreter,
    sites: Sites,
    methods: Methods,
    variables: Option<Variables>,
    continuations: Option<Continuations>,
}

impl HotSpot {
    fn continuations(&mut self, memory: &Memory) -> Option<&mut Continuations> {
        self.continuations = self.continuations.take().or_else(|| self.variables.as_ref()?.read(memory));
        self.continuations.as_mut()
    }
}

impl Runtime for HotSpot {
    fn version(&self) -> String {
        format!("HotSpot {}", self.release)
    }

    fn late_recipe(&self) -> Option<Recipe> {
        self.continuations.as_ref().filter(|it| it.is_used).map(|it| Recipe::new(RUNTIME_HOTSPOT, it.recipe))
    }

    fn claims(&self, address: u64, is_in_elf: bool) -> bool {
        !is_in_elf && self.sites.code.contains(address)
    }

    fn unwind(&mut self, sample: &Sample<'_>, from: Cursor) -> Option<Run> {
        Some(walk::Walk::run(self, sample, from))
    }

    fn class_name(&self, memory: &Memory, class: u64) -> Option<String> {
        self.methods.class_name(memory, class)
    }

    fn weight(&self) -> usize {
        self.sites.weight() + self.methods.weight()
    }

    fn age(&mut self) {
        self.sites.age();
        self.methods.age();
    }

    fn forget(&mut self) {
        self.sites.forget();
        self.methods.forget();
    }
}
