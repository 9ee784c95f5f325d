//! Probes on tracepoints, functions and markers. Their programs are loaded only if there is a spec.
//!
//! A [`Plan`] says which hooks serve a spec, and the [`Attacher`] puts them in place. The kernel's plans are made here.
//! Those for a process's files are the caller's to make, whenever it meets such a file.

mod attach;
mod btf;
mod fields;
mod kernel;
mod registers;
mod tables;
mod tracepoints;

pub use crate::btf::Types;
pub use attach::{Attacher, Attachment};
pub use btf::Signature;
pub use fields::{Argument, Location};
pub use kernel::{Functions, is_hazardous, unknown_signature};
pub use registers::{Convention, marker_arguments};
pub(crate) use tables::Tables;
pub use tracepoints::Tracepoints;

use crate::bpf::{Error, Programs};
use crate::{Host, Options, abi};
use sojourn_config::probes::{self, Spec};
use std::{fs::File, os::fd::OwnedFd};

const _: () = assert!(
    abi::MAX_PROBES == probes::MAX_PROBES
        && abi::MAX_CONDITIONS == probes::MAX_CONDITIONS
        && abi::MAX_GROUPINGS == probes::MAX_GROUPINGS
        && size_of::<abi::Value>() == probes::MAX_TEXT + 1
);

#[derive(Clone, Debug, Default)]
pub struct Wanted {
    pub specs: Vec<Spec>,
    pub takes_stacks: bool,
    /// If there are any, a file's code is changed only in these processes, and not in all that run it.
    pub only_in: Vec<u32>,
    /// So many of the first specs are HotSpot's allocations, and always take stacks.
    pub allocations: usize,
}

/// HotSpot calls these as a thread needs a new allocation buffer, or an object fits none. Each has the class as its first
/// argument, and the size of the buffer or the object as its third.
const ALLOCATIONS: [&str; 2] = [
    "java-buffers=uprobe:libjvm:AllocTracer::send_allocation_in_new_tlab untimed",
    "java-objects=uprobe:libjvm:AllocTracer::send_allocation_outside_tlab untimed",
];

impl Wanted {
    pub fn of_allocations(are_wanted: bool) -> Self {
        let parse = |spec: &&str| Spec::parse(spec, None).expect("these specs are valid");
        let specs = Vec::from_iter(ALLOCATIONS.iter().filter(|_| are_wanted).map(parse));
        Self { allocations: specs.len(), specs, ..Self::default() }
    }
}

pub enum Hook {
    /// By its id.
    Tracepoint(u64),
    /// An fentry or fexit program, which was loaded for its function.
    Trampoline {
        program: OwnedFd,
        is_exit: bool,
    },
    Kprobe {
        function: String,
        is_return: bool,
    },
    /// Both are offsets in the plan's file. The kernel raises the semaphore, unless that is 0.
    Uprobe {
        offset: u64,
        semaphore: u32,
        is_return: bool,
    },
}

/// What ties the end of a call to its beginning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame {
    /// How many beginnings of the thread have had no end.
    Depth,
    /// The place of the arguments that the kernel's trampoline saved.
    Context,
    /// The place of the return address.
    Stack,
    /// The same, once the return has taken that off the stack.
    Popped,
    /// That place and the address itself, for code that several functions end in.
    Caller,
    /// The goroutine, and the depth of that place in its stack.
    Goroutine,
}

/// Hooks at which the same fields lie in the same places.
pub struct Side {
    pub hooks: Vec<Hook>,
    pub arguments: Vec<Argument>,
    pub frame: Frame,
}

#[derive(Default)]
pub struct Plan {
    pub file: Option<File>,
    pub begins: Vec<Side>,
    /// Without any, it only counts.
    pub ends: Vec<Side>,
    /// What kind of hook it uses, in words.
    pub means: String,
    /// What a reader of its results must know.
    pub notes: Vec<String>,
}

/// What starting capture has done for the specs.
pub struct Started {
    pub attacher: Attacher,
    /// For each spec, its hooks if they are in the kernel, or why it can't be served.
    pub outcomes: Vec<Result<Option<(Plan, Attachment)>, String>>,
}

pub(crate) fn start(
    programs: &mut Programs,
    options: &Options,
    host: &Host,
    reads_user_memory: bool,
    cpu: u32,
) -> Result<(Tables, Started), Error> {
    let (tables, specs) = (Tables::new(programs, options, !host.in_pid_namespace)?, &options.probes.specs);
    let mut attacher = Attacher::new(programs, specs, tables.states.clone(), reads_user_memory, cpu)?;
    let functions = Functions::default();
    let start = |(nth, spec): (usize, &Spec)| {
        if spec.point.file().is_some() {
            return attacher.prepare(programs, false).map(|()| None);
        }
        let mut problems = Vec::new();
        for plan in kernel::plans(spec, &functions, programs, host) {
            let attached = plan.and_then(|plan| {
                match plan.begins.first().and_then(|side| side.hooks.first()) {
                    Some(Hook::Trampoline { .. }) => {}
                    hook => attacher.prepare(programs, matches!(hook, Some(Hook::Tracepoint(_))))?,
                }
                attacher.attach(nth, &plan, &[]).map(|attachment| (plan, attachment))
            });
            match attached {
                Ok(attached) => return Ok(Some(attached)),
                Err(problem) => problems.push(problem),
            }
        }
        problems.dedup();
        Err(problems.join("; and "))
    };
    let outcomes = specs.iter().enumerate().map(start).collect();
    Ok((tables, Started { attacher, outcomes }))
}
