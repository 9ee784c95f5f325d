//! Checks the compiled programs for the two ways in which BPF can freeze a host.
#![allow(clippy::unwrap_used, reason = "a helper's panic fails its test, as it should")]

use object::{Object, ObjectSection, ObjectSymbol, RelocationTarget, SymbolKind};
use std::collections::BTreeSet;

const MAP_UPDATE: i32 = 2;
/// Of bytes, and of a string.
const USER_READS: [i32; 2] = [112, 114];
const TASK_STORAGE_GET: i32 = 156;
/// Map lookup, clock, a random number, the CPU, the thread's name, a counter's value, probe reads of the kernel, storage
/// lookup, a link's cookie, the current task's address, and jiffies. None allocates.
const HARMLESS: [i32; 12] = [1, 5, 7, 8, 16, 55, 113, 115, TASK_STORAGE_GET, 174, 35, 118];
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

#[test]
fn nothing_that_runs_under_the_run_queue_lock_allocates() {
    // `.text` holds the functions that they call.
    let under_the_lock =
        ["tp_btf/sched_switch", "tp_btf/sched_wakeup", "tp_btf/sched_wakeup_new", "kprobe/finish_task_switch", ".text"];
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
    }
    // The checks do find allocation where it belongs.
    assert!(may_create_storage("tp_btf/task_newtask") && helpers("tp_btf/sys_exit").contains(&MAP_UPDATE));
}

#[test]
fn only_the_programs_that_take_snapshots_read_user_memory() {
    let file = object::File::parse(sojourn_capture::BPF_OBJECT).unwrap();
    let programs = file.sections().filter(|section| section.kind() == object::SectionKind::Text);
    let readers: BTreeSet<_> = programs
        .map(|section| section.name().unwrap())
        .filter(|name| USER_READS.iter().any(|read| helpers(name).contains(read)))
        .collect();
    // These share one function, whose guard the end-to-end tests turn on. `.text` holds its helpers, and
    // all that the probes read with.
    let takers = BTreeSet::from([
        "perf_event",
        "tp_btf/sched_exit_tp",
        "kprobe/finish_task_switch",
        "tp_btf/sched_waking",
        "tp_btf/sys_exit",
    ]);
    assert_eq!(readers, &takers | &BTreeSet::from([".text"]));

    let text = instructions(".text");
    let calls_a_reader = |section: &object::Section<'_, '_>| {
        section.relocations().any(|(_, relocation)| {
            let RelocationTarget::Symbol(index) = relocation.target() else { return false };
            let callee = file.symbol_by_index(index).unwrap();
            let code = || &text[callee.address() as usize / 8..][..callee.size() as usize / 8];
            callee.kind() == SymbolKind::Text && code().iter().filter_map(helper).any(|it| USER_READS.contains(&it))
        })
    };
    let programs = file.sections().filter(|section| section.kind() == object::SectionKind::Text);
    let callers: BTreeSet<_> = programs.filter(calls_a_reader).map(|section| section.name().unwrap()).collect();
    // A thread that blocks in `poll` has its one descriptor read, behind the same guard. These find why one blocks.
    let classifiers = BTreeSet::from(["tp_btf/sched_switch", "tp_btf/sched_wakeup", "iter/task"]);
    assert_eq!(callers, &readers | &classifiers);
}
