//! Names for the kernel's code, from `/proc/kallsyms`.

use crate::{demangle::demangle, kallsyms::Table};
use sojourn_binary::Files;
use sojourn_model::text;
use std::collections::BTreeMap;
use std::{fs, io::BufReader, sync::Arc};

/// How many pieces of code made at run time, such as BPF programs, are kept from perf's records of them.
const MAX_DYNAMIC: usize = 16 << 10;

/// Its name, and at most where its code lies.
type Module = (String, std::ops::Range<u64>);

/// If these change, the table may hold wrong names.
fn modules() -> Vec<Module> {
    let module = |line: &str| {
        let [name, size, _, _, _, start, ..] = line.split(' ').collect::<Vec<_>>()[..] else { return None };
        let start = u64::from_str_radix(start.strip_prefix("0x")?, 16).ok()?;
        Some((name.to_owned(), start..start.saturating_add(size.parse().ok()?)))
    };
    fs::read_to_string("/proc/modules").unwrap_or_default().lines().filter_map(module).collect()
}

fn read_table(files: &Files) -> (Table, Vec<Module>) {
    let modules = modules();
    let table = match fs::File::open("/proc/kallsyms") {
        Ok(file) => Table::parse(BufReader::with_capacity(64 << 10, file), files),
        Err(_) => Table::parse(std::io::empty(), files),
    };
    (table, modules)
}

/// Code that the kernel made at run time, such as BPF programs. It may lie where other code was a moment before, so
/// it is named as each stack is taken.
#[derive(Default)]
pub struct RuntimeCode(BTreeMap<u64, (u64, Arc<str>)>);

impl RuntimeCode {
    pub fn add(&mut self, address: u64, length: u32, name: &[u8]) {
        if self.0.len() < MAX_DYNAMIC {
            self.0.insert(address, (address.saturating_add(length.into()), text::clean(name, text::MAX_NAME)));
        }
    }

    pub fn remove(&mut self, address: u64) {
        self.0.remove(&address);
    }

    pub fn name(&self, address: u64) -> Option<Arc<str>> {
        self.0.range(..=address).next_back().filter(|(_, code)| address < code.0).map(|(_, code)| code.1.clone())
    }
}

#[derive(Default)]
pub struct KernelSymbolizer {
    files: Files,
    /// Read when the first name is wanted, at the latest.
    table: Option<(Table, Vec<Module>)>,
    modules_are_checked: bool,
    /// The table from before modules came or went in this window, and those that went.
    earlier: Option<(Table, Vec<Module>)>,
}

impl KernelSymbolizer {
    /// The names lie in a scratch file of `files`.
    pub fn new(files: Files) -> Self {
        Self { files, ..Self::default() }
    }

    /// Reads the names now, so that the first window needn't wait for them.
    pub fn read_ahead(&mut self) {
        self.table.get_or_insert_with(|| read_table(&self.files));
    }

    /// Modules may have come or gone since the last names were given.
    pub fn start_window(&mut self) {
        (self.modules_are_checked, self.earlier) = (false, None);
    }

    /// The function at `address`, and the address's offset in the kernel's own code, or 0 outside it.
    pub fn name(&mut self, address: u64) -> Option<(Arc<str>, u64)> {
        if self.table.as_ref().is_some_and(|(table, _)| !table.core.contains(&address))
            && !std::mem::replace(&mut self.modules_are_checked, true)
        {
            let present = modules();
            if let Some((table, mut known)) = self.table.take_if(|(_, known)| *known != present) {
                known.retain(|module| !present.contains(module));
                self.earlier = (!known.is_empty()).then_some((table, known));
            }
        }
        let (table, present) = self.table.get_or_insert_with(|| read_table(&self.files));
        let offset = if table.core.contains(&address) { address - table.core.start } else { 0 };
        let holds = |modules: &[Module]| modules.iter().any(|(_, code)| code.contains(&address));
        let name = match self.earlier.as_ref().filter(|(_, gone)| holds(gone)) {
            // Two modules had the address in turn, and nothing tells which of them ran.
            Some(_) if holds(present) => None,
            Some((earlier, _)) => earlier.name(address),
            None => table.name(address),
        };
        Some((demangle(&name?), offset))
    }
}
