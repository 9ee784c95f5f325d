//! Finds the garbage collector's functions in a stripped runtime, so that a wait for a collection isn't taken for a lock.

use super::bytes::{Source, pointer};
use foldhash::HashSet;
use sojourn_machine::{Code, Flow, linking};
use sojourn_process::Memory;
use std::ops::Range;

/// Of `g_dacTable`, the part that lists variables.
const DAC_VARIABLES: usize = 100;
/// `IGCHeap` has about 90.
const METHODS: Range<usize> = 64..160;
/// How far each kind of function is read for its calls.
const METHOD_INSTRUCTIONS: usize = 48;
const THUNK_INSTRUCTIONS: usize = 8;
const WAIT_INSTRUCTIONS: usize = 160;
const MAX_CODE_KIB: usize = 512;

/// Where the runtime's parts lie in the process.
pub struct Addresses {
    pub dac_table: u64,
    pub code: Range<u64>,
    /// The linker's stubs, and the slot through which one of them calls `pthread_cond_wait`.
    pub condition_wait: Option<(Range<u64>, u64)>,
}

/// Functions, by their start.
pub struct Collector {
    /// Those through which the runtime calls it.
    pub methods: HashSet<u64>,
    /// Those that wait for one of its events. `WaitUntilGCComplete` jumps there, and so leaves no frame of its own.
    pub waits: HashSet<u64>,
}

/// `g_dacTable` lists the runtime's variables for debuggers, in an order that changes with each release. Three of the objects
/// that they point to have long vtables. The debugger's two are each listed twice, and the collector once.
fn methods(memory: &Memory, addresses: &Addresses) -> Option<Vec<u64>> {
    let vtable = |variable| pointer(memory, pointer(memory, variable, 0)?, 0);
    let variables = memory.read::<[u64; DAC_VARIABLES]>(addresses.dac_table)?;
    let vtables = Vec::from_iter(variables.into_iter().filter_map(vtable));
    let methods = |&vtable: &u64| {
        let slots = memory.read::<[u64; METHODS.end]>(vtable)?;
        let methods = Vec::from_iter(slots.into_iter().take_while(|slot| addresses.code.contains(slot)));
        METHODS.contains(&methods.len()).then_some(methods)
    };
    let is_listed_once = |vtable: &&u64| vtables.iter().filter(|other| other == vtable).count() == 1;
    let [only] = Vec::from_iter(vtables.iter().filter(is_listed_once).filter_map(methods)).try_into().ok()?;
    Some(only)
}

fn waits(memory: &Memory, addresses: &Addresses, methods: &[u64]) -> HashSet<u64> {
    let Some((stubs, slot)) = addresses.condition_wait.clone() else { return HashSet::default() };
    let read = |at, length| Some(memory.some(at, length));
    let (code, stubs) = (Code::new(addresses.code.clone(), MAX_CODE_KIB, read), Code::new(stubs, MAX_CODE_KIB, read));
    let targets = |start, instructions| {
        let flows = code.in_a_row(start).take(instructions).map(|it| it.flow()).take_while(|&flow| flow != Flow::Trap);
        flows.filter_map(
            |flow| if let Flow::Call(Some(target)) | Flow::Jump(target) = flow { Some(target) } else { None },
        )
    };
    let mut callees = HashSet::from_iter(methods.iter().flat_map(|&method| targets(method, METHOD_INSTRUCTIONS)));
    // `GCEvent::Wait` only jumps on to its implementation.
    callees.extend(Vec::from_iter(callees.iter().flat_map(|&callee| targets(callee, THUNK_INSTRUCTIONS))));
    let is_wait =
        |target| stubs.range.contains(&target) && linking::slot_of_stub(&stubs, ".plt", None, target) == Some(slot);
    callees.retain(|&callee| targets(callee, WAIT_INSTRUCTIONS).any(is_wait));
    callees
}

impl Collector {
    /// `None` until it has started, or if it is a library of its own.
    pub fn find(memory: &Memory, addresses: &Addresses) -> Option<Self> {
        let methods = methods(memory, addresses)?;
        Some(Self { waits: waits(memory, addresses, &methods), methods: methods.into_iter().collect() })
    }
}
