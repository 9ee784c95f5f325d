//! Checks the compiled programs for the two ways in which BPF can freeze a host.
#![allow(clippy::unwrap_used, reason = "a helper's panic fails its test, as it should")]

use object::{Object, ObjectSection, ObjectSymbol, RelocationTarget, SymbolKind};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

const MAP_UPDATE: i32 = 2;
/// Of bytes, and of a string.
const USER_READS: [i32; 2] = [112, 114];
const TASK_STORAGE_GET: i32 = 156;
/// Map lookup and update, clock, a random number, the CPU, the thread's name, a counter's value, probe reads of the
/// kernel, storage lookup, a link's cookie, the current task's address, and jiffies. None allocates.
const HARMLESS: [i32; 13] = [1, MAP_UPDATE, 5, 7, 8, 16, 55, 113, 115, TASK_STORAGE_GET, 174, 35, 118];
/// Kernel stack, user reads, ring output, reserve, submit and query, the current task and its registers.
const SNAPSHOT: [i32; 9] = [67, USER_READS[0], USER_READS[1], 130, 131, 132, 134, 158, 175];

struct Instruction {
    code: u8,
    destination: u8,
    source: u8,
    immediate: i32,
}

fn instructions(section: &str) -> Vec<Instruction> {
    let file = object::File::parse(sojourn_capture::BPF_OBJECT).unwrap();
    let decode = |&[code, registers, _, _, a, b, c, d]: &[u8; 8]| Instruction {
        code,
        destination: registers & 0xf,
        source: registers >> 4,
        immediate: i32::from_le_bytes([a, b, c, d]),
    };
    file.section_by_name(section).unwrap().data().unwrap().as_chunks().0.iter().map(decode).collect()
}

fn helper(instruction: &Instruction) -> Option<i32> {
    (instruction.code == 0x85 && instruction.source == 0).then_some(instruction.immediate)
}

fn helpers(section: &str) -> BTreeSet<i32> {
    instructions(section).iter().filter_map(helper).collect()
}

/// Whether any call of `bpf_task_storage_get` has flags, its fourth argument, other than a plain 0.
fn may_create_storage(section: &str) -> bool {
    let code = instructions(section);
    let mut calls = (0..code.len()).filter(|&at| helper(&code[at]) == Some(TASK_STORAGE_GET));
    calls.any(|at| {
        let flags = code[..at].iter().rfind(|earlier| earlier.destination == 4).unwrap();
        !(matches!(flags.code, 0xb4 | 0xb7) && flags.immediate == 0)
    })
}

fn refers_to(section: &str, map: &str) -> bool {
    let file = object::File::parse(sojourn_capture::BPF_OBJECT).unwrap();
    let symbol = RelocationTarget::Symbol(file.symbol_by_name(map).unwrap().index());
    file.section_by_name(section).unwrap().relocations().any(|(_, relocation)| relocation.target() == symbol)
}

#[test]
fn nothing_that_runs_under_the_run_queue_lock_allocates() {
    // `.text` holds the functions that they call.
    let under_the_lock = ["tp_btf/sched_switch", "tp_btf/sched_wakeup_new", "kprobe/finish_task_switch", ".text"];
    for section in under_the_lock.into_iter().chain([
        "tp_btf/sched_exit_tp",
        "tp_btf/sched_waking",
        "raw_tp/tally_end",
        "perf_event",
        // A probe may be put anywhere.
        "tracepoint/probe",
        "kprobe/probe",
        "fentry/probe",
        "fexit/probe",
    ]) {
        let mut unknown = helpers(section);
        unknown.retain(|helper| !HARMLESS.contains(helper) && !SNAPSHOT.contains(helper));
        assert_eq!((unknown, may_create_storage(section)), (BTreeSet::new(), false), "{section}");
        assert!(!refers_to(section, "overflowed"), "{section}");
    }
    // The check does find allocation where it belongs.
    assert!(may_create_storage("tp_btf/task_newtask") && refers_to("tp_btf/sched_process_exit", "overflowed"));
    // An update allocates only in a map with this flag.
    const NO_PREALLOC: u32 = 1;
    let maps = aya_obj::Object::parse(sojourn_capture::BPF_OBJECT).unwrap().maps;
    let allocating = maps.iter().filter(|(_, map)| map.map_flags() & NO_PREALLOC != 0).map(|(name, _)| name);
    assert_eq!(
        BTreeSet::from_iter(allocating.map(String::as_str)),
        ["overflowed", "recipes", "span_recipes", "threads"].into()
    );
}

/// Whether these instructions of a section, or any function that they call, read user memory.
fn reads_user_memory(file: &object::File<'_>, section: &str, range: Range<usize>) -> bool {
    let (code, relocations) = (instructions(section), file.section_by_name(section).unwrap().relocations());
    let relocated = |(offset, relocation): (u64, object::Relocation)| match relocation.target() {
        RelocationTarget::Symbol(index) => (offset / 8, file.symbol_by_index(index).unwrap().address() / 8),
        other => panic!("{other:?}"),
    };
    let bases: BTreeMap<_, _> = relocations.map(relocated).collect();
    let text = file.section_by_name(".text").unwrap().index();
    code.iter().zip(0u64..).take(range.end).skip(range.start).any(|(instruction, at)| {
        if (instruction.code, instruction.source) != (0x85, 1) {
            return helper(instruction).is_some_and(|helper| USER_READS.contains(&helper));
        }
        let start = bases.get(&at).unwrap_or(&at).strict_add_signed(i64::from(instruction.immediate) + 1);
        let mut functions =
            file.symbols().filter(|it| it.kind() == SymbolKind::Text && it.section_index() == Some(text));
        let length = functions.find(|function| function.address() / 8 == start).unwrap().size() / 8;
        reads_user_memory(file, ".text", start as usize..(start + length) as usize)
    })
}

/// Each such read needs the guard that the end-to-end tests turn on.
#[test]
fn only_the_programs_that_must_read_user_memory_do() {
    let file = object::File::parse(sojourn_capture::BPF_OBJECT).unwrap();
    let programs = file.sections().filter(|section| section.kind() == object::SectionKind::Text);
    let names = programs.map(|section| section.name().unwrap()).filter(|&name| name != ".text");
    let readers: BTreeSet<_> = names.filter(|name| reads_user_memory(&file, name, 0..usize::MAX)).collect();
    let for_snapshots = [
        "perf_event",
        "tp_btf/sched_exit_tp",
        "kprobe/finish_task_switch",
        "tp_btf/sched_waking",
        "tp_btf/sys_exit",
        "fexit/connect",
        "tp_btf/rss_stat",
    ];
    let for_probes = ["tracepoint/probe", "kprobe/probe", "fentry/probe", "fexit/probe"];
    // A thread that blocks in `poll` has its one descriptor read. These find why one blocks.
    let for_reasons = ["tp_btf/sched_switch", "iter/task"];
    assert_eq!(readers, [&for_snapshots[..], &for_probes, &for_reasons].concat().into_iter().collect());
}
