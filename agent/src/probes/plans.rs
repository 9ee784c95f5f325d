//! Turns a spec of a user function or of a marker into the hooks that serve it in one file.

use super::files::{DEBUG_FILE_TIMEOUT, JOB_TIME, read};
use super::parameters::{Parameters, is_changed};
use sojourn_binary::{Binary, Elf};
use sojourn_capture::probes::{Argument, Frame, Hook, Plan, Side, marker_arguments};
use sojourn_config::probes::{Field, Point, Spec};
use sojourn_symbols::points::{self, Exits, Marker, Symbol, SymbolKind};
use std::sync::Arc;
use std::time::Instant;

/// Of the functions that have one name, of one function's returns, and of one marker's places.
const MAX_PLACES: usize = 64;
/// A program that has one of these can throw an exception or change stacks, or load code that does.
const STACK_JUGGLERS: [&str; 5] =
    ["__gxx_personality_v0", "rust_eh_personality", "makecontext", "swapcontext", "dlopen"];

/// Those of the file and of its debug file. See [`points::symbols`].
pub fn symbols(
    binary: &Arc<Binary>,
    part: &str,
    accept: impl Fn(&str) -> bool + Clone + Send + 'static,
) -> Result<Vec<Symbol>, String> {
    let mut all = Vec::new();
    for file in [binary.clone()].into_iter().chain(binary.debug_file(DEBUG_FILE_TIMEOUT)) {
        let (part, accept) = (part.to_owned(), accept.clone());
        let search = move |elf: &Elf| points::symbols(elf, &part, &accept, Instant::now() + JOB_TIME);
        all.extend(read(&file, move |elf| search(elf).ok_or("it has too many symbols to search".into()))?);
    }
    all.sort_by(|a, b| (&a.name, a.address).cmp(&(&b.name, b.address)));
    all.dedup_by(|a, b| (&a.name, a.address) == (&b.name, b.address));
    Ok(all)
}

pub fn is_function(symbol: &Symbol) -> bool {
    matches!(symbol.kind, SymbolKind::Function | SymbolKind::Go)
}

/// Whether this ending of a name marks a whole copy of a function, which a compiler made for some of its callers.
fn is_copy(ending: &str) -> bool {
    let is_part = ending.contains(".cold") || ending.contains(".part.");
    !is_part && [".isra.", ".constprop.", ".lto_priv.", ".llvm."].iter().any(|it| ending.starts_with(it))
}

fn functions(binary: &Arc<Binary>, name: &str) -> Result<Vec<Symbol>, String> {
    // A word that even the mangled name should hold, which spares us demangling all others.
    let plain = name.split('<').next().unwrap_or_default().split("operator").next().unwrap_or_default();
    let word = plain.rsplit(|it: char| !it.is_ascii_alphanumeric() && it != '_').find(|word| !word.is_empty());
    let (wanted, word) = (Arc::<str>::from(name), word.unwrap_or_default());
    let is_it = move |name: &str| name.strip_prefix(&*wanted).is_some_and(|rest| rest.is_empty() || is_copy(rest));
    let mut found = symbols(binary, word, is_it.clone())?;
    if found.is_empty() && name.starts_with("std::") {
        found = symbols(binary, "", is_it)?;
    }
    let has = |kind| found.iter().any(|symbol| symbol.kind == kind);
    if has(SymbolKind::Indirect) {
        return Err(format!(
            "{name} is an IFUNC, which only picks an implementation for the CPU; probe one of the implementations"
        ));
    }
    let is_imported = has(SymbolKind::Imported);
    found.retain(is_function);
    found.sort_by_key(|symbol| symbol.address);
    found.dedup_by_key(|symbol| symbol.address);
    // A call through a wrapper would count twice.
    let all = found.clone();
    let proper =
        read(binary, |elf| Ok(Vec::from_iter(all.into_iter().filter(|it| !points::is_go_wrapper(elf, it.address)))))?;
    let found = if proper.is_empty() { found } else { proper };
    match found.len() {
        0 if is_imported => Err(format!("it imports {name} but doesn't define it; name the library that defines it")),
        0 => Err(format!("it has no function {name}, or has it only inlined or without a symbol")),
        1..=MAX_PLACES => Ok(found),
        count => Err(format!("{count} functions have the name {name}; use the mangled name of one")),
    }
}

fn trap(elf: &Elf, address: u64, is_return: bool) -> Result<Hook, String> {
    let offset = elf.layout.code_at(address).and_then(|segment| segment.offset_of(address));
    Ok(Hook::Uprobe { offset: offset.ok_or(format!("{address:#x} is not in its code"))?, semaphore: 0, is_return })
}

/// How a spec wants its function's end to be seen, and what the file allows.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ending {
    Unseen,
    ByInstructions,
    /// By the kernel's return probe where instructions don't do.
    ByEither,
    ByReturnProbe,
}

fn add_function(
    plan: &mut Plan,
    elf: &Elf,
    function: Symbol,
    fields: Parameters,
    ending: Ending,
    reads_memory: bool,
) -> Result<(), String> {
    let Symbol { address, size, kind, .. } = function;
    let (is_go, result) = (kind == SymbolKind::Go, Vec::from_iter(fields.result));
    let side = |hooks, arguments: Vec<Argument>, frame| Side { hooks, arguments, frame };
    let exits = if ending == Ending::Unseen { Exits::default() } else { points::exits(elf, address, size) };
    let is_beyond_us = exits.has_others || exits.returns.len() > MAX_PLACES;
    let mut frame = match () {
        () if is_go => Frame::Goroutine,
        () if exits.are_shared => Frame::Caller,
        () => Frame::Stack,
    };
    match ending {
        Ending::Unseen => {}
        Ending::ByReturnProbe | Ending::ByEither if is_beyond_us || ending == Ending::ByReturnProbe => {
            plan.ends.push(side(vec![trap(elf, address, true)?], result, Frame::Popped));
            plan.notes.push(
                "the function is timed by a uretprobe, which handles up to 64 nested calls and \
                     truncates the stacks that pass through them"
                    .into(),
            );
            (frame, plan.means) = (Frame::Stack, "a uprobe and a return probe".into());
        }
        _ if is_go && !reads_memory => plan
            .notes
            .push("the function isn't timed, as that needs BPF to read user memory; see capture.user_memory".into()),
        _ if exits.returns.len() > MAX_PLACES => {
            plan.notes.push("the function isn't timed, as it has too many return instructions".into())
        }
        _ => {
            let cure = if elf.layout.is_go {
                ""
            } else {
                "; uretprobe: times those too, but crashes a program that throws an exception through the function"
            };
            let others =
                format!("the function can exit by a tail call to unknown code, and such a call isn't timed{cure}");
            let never = exits.returns.is_empty().then(|| "the function never returns".into());
            plan.notes.extend(exits.has_others.then_some(others).or(never));
            let hooks =
                exits.returns.iter().map(|&address| trap(elf, address, false)).collect::<Result<Vec<_>, _>>()?;
            plan.ends.extend((!hooks.is_empty()).then(|| side(hooks, result, frame)));
        }
    }
    let entry = if is_go { points::go_entry(elf, address, size) } else { address };
    plan.begins.push(side(vec![trap(elf, entry, false)?], fields.arguments, frame));
    Ok(())
}

fn of_function(
    binary: &Arc<Binary>,
    spec: &Spec,
    name: &str,
    insists: bool,
    reads_memory: bool,
) -> Result<Plan, String> {
    let (found, layout) = (functions(binary, name)?, binary.layout().ok_or("it is not an ELF file")?);
    if insists && layout.is_go {
        return Err("a return probe would crash a Go program, as its stacks move; uprobe: times it without one".into());
    }
    // A library's function can run in any program, so only a program's own shows that a return probe is safe.
    let lacks = |name: &'static str| symbols(binary, name, move |it| it == name).is_ok_and(|it| it.is_empty());
    let keeps_its_stack = || STACK_JUGGLERS.into_iter().all(lacks);
    let ending = match () {
        () if !spec.is_timed() => Ending::Unseen,
        () if insists => Ending::ByReturnProbe,
        () if layout.is_program && !layout.is_go && keeps_its_stack() => Ending::ByEither,
        () => Ending::ByInstructions,
    };
    let fields = Parameters::of(binary, &found, spec.fields().next().is_some());
    let is_untyped = |field: &&Field| field.cast.is_none() && fields.iter().any(|it| it.untyped.contains(&field.name));
    let untyped = spec
        .fields()
        .find(is_untyped)
        .map(|it| format!("the type of {it} is unknown, and it is read as s64; for an int, write {it}:s32"));
    let several = (found.len() > 1).then(|| format!("{} functions have this name, and all are counted", found.len()));
    let changed = found.iter().find(|it| is_changed(it) && spec.fields().next().is_some());
    let changed = changed.map(|it| {
        format!("the compiler changed the parameters of {}, so its fields may show the wrong values", it.name)
    });
    let notes = untyped.into_iter().chain(several).chain(changed).collect();
    let mut plan = Plan { means: "uprobes".into(), notes, ..Plan::default() };
    read(binary, move |elf| {
        found
            .into_iter()
            .zip(fields)
            .try_for_each(|(function, fields)| add_function(&mut plan, elf, function, fields, ending, reads_memory))?;
        Ok(plan)
    })
}

pub fn markers(binary: &Arc<Binary>) -> Result<Vec<Marker>, String> {
    read(binary, |elf| points::markers(elf).ok_or("its USDT notes are corrupt".into()))
}

/// No symbol is looked up after `due`.
fn arguments_of(binary: &Arc<Binary>, marker: &Marker, due: Instant) -> Vec<Argument> {
    let distance_to = |name: &str| {
        let wanted = (Instant::now() < due).then(|| Arc::<str>::from(name))?;
        let mut found = symbols(binary, name, move |name| name == &*wanted).ok()?;
        found.retain(|symbol| symbol.kind == SymbolKind::Data);
        (found.len() == 1).then(|| found[0].address.wrapping_sub(marker.address) as i64)
    };
    marker_arguments(&marker.operands, &distance_to)
}

/// A note may say anything. A breakpoint must replace the marker's `nop`, and a semaphore must be the file's data.
fn marker_trap(elf: &Elf, Marker { name, address, semaphore, .. }: &Marker) -> Result<Hook, String> {
    let offset = elf.layout.code_at(*address).and_then(|segment| segment.offset_of(*address));
    let is_nop =
        |offset: &u64| elf.content.read(*offset, 4).is_some_and(|code| sojourn_machine::linking::is_marker(&code));
    let place = |address| {
        elf.layout.data_at(address)?.offset_of(address)?.try_into().ok().filter(|it: &u32| it.is_multiple_of(2))
    };
    let found = offset.filter(is_nop).zip(semaphore.map_or(Some(0), place));
    let (offset, semaphore) = found.ok_or_else(|| format!("the USDT note of {name} points outside the file"))?;
    Ok(Hook::Uprobe { offset, semaphore, is_return: false })
}

/// One for each place of the marker, since each has its arguments elsewhere.
fn marker_sides(binary: &Arc<Binary>, all: &[Marker], name: &str, has_fields: bool) -> Result<Vec<Side>, String> {
    let is_it = |it: &&Marker| name.split_once(':').map_or(name == &*it.name, |both| both == (&it.provider, &it.name));
    let mut found: Vec<_> = all.iter().filter(is_it).cloned().collect();
    found.sort_by_key(|marker| marker.address);
    found.dedup_by_key(|marker| marker.address);
    let first = found.first().ok_or_else(|| format!("it has no marker {name}"))?;
    if let Some(other) = found.iter().find(|marker| marker.provider != first.provider) {
        return Err(format!(
            "both {} and {} have a marker {name}; write PROVIDER:{name}",
            first.provider, other.provider
        ));
    }
    if found.len() > MAX_PLACES {
        return Err(format!("the marker {name} has {} sites, and the limit is {MAX_PLACES}", found.len()));
    }
    let due = Instant::now() + JOB_TIME;
    let side = |marker: Marker| {
        let arguments = if has_fields { arguments_of(binary, &marker, due) } else { Vec::new() };
        Ok(Side { hooks: vec![read(binary, move |elf| marker_trap(elf, &marker))?], arguments, frame: Frame::Depth })
    };
    found.into_iter().map(side).collect()
}

pub fn plan(binary: &Arc<Binary>, spec: &Spec, reads_memory: bool) -> Result<Plan, String> {
    let mut plan = match &spec.point {
        Point::User { function, insists_on_return_probe, .. } => {
            of_function(binary, spec, function, *insists_on_return_probe, reads_memory)?
        }
        Point::Marker { begin, end, .. } => {
            let all = markers(binary)?;
            let sides = |name: &String| marker_sides(binary, &all, name, spec.fields().next().is_some());
            let ends = end.iter().filter(|_| spec.is_timed()).map(sides).next().transpose()?.unwrap_or_default();
            Plan { begins: sides(begin)?, ends, means: "a USDT marker".into(), ..Plan::default() }
        }
        Point::Tracepoint { .. } | Point::Kernel { .. } => {
            return Err("this is a kernel probe, which has no file".into());
        }
    };
    plan.notes.dedup();
    plan.file =
        Some(read(binary, |elf| elf.content.duplicate().ok_or("no file descriptor is left to open it".into()))?);
    Ok(plan)
}
