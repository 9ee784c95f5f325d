//! Has the kernel verify several programs at once. One after the other, they take a third of the agent's start.

use aya::programs::{Program, ProgramError};
use aya::{Btf, Ebpf};
use parking_lot::Mutex;
use std::{collections::HashMap, thread};

/// A program's name, and its tracepoint or what it iterates over.
pub type Hook = (&'static str, &'static str);

/// A few programs take most of the time, so more wouldn't help.
const MAX_THREADS: usize = 4;

/// Unless it is loaded.
pub fn load(program: &mut Program, point: &str, btf: &Btf) -> Result<(), ProgramError> {
    match program {
        _ if program.fd().is_ok() => Ok(()),
        Program::BtfTracePoint(program) => program.load(point, btf),
        Program::FEntry(program) => program.load(point, btf),
        Program::FExit(program) => program.load(point, btf),
        Program::Iter(program) => program.load(point, btf),
        Program::PerfEvent(program) => program.load(),
        _ => Err(ProgramError::UnexpectedProgramType),
    }
}

/// Starts them in this order. One that fails stays as it was. Whoever needs it tries again, and so learns why.
pub fn load_ahead(object: &mut Ebpf, hooks: &[Hook], btf: &Btf) {
    let mut programs: HashMap<_, _> = object.programs_mut().collect();
    let wanted = Mutex::new(hooks.iter().filter_map(|&(name, point)| Some((programs.remove(name)?, point))));
    let next = || wanted.lock().next();
    let work = || std::iter::from_fn(next).for_each(|(program, point)| drop(load(program, point, btf)));
    thread::scope(|scope| {
        for _ in 1..thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS) {
            // Without it, the others do its share.
            let _ = thread::Builder::new().spawn_scoped(scope, work);
        }
        work();
    });
}
