//! Turns a spec of a tracepoint or of a kernel function into the hooks that serve it.

use super::btf::Signature;
use super::registers::Convention;
use super::tracepoints::Tracepoints;
use super::{Argument, Frame, Hook, Plan, Side};
use crate::bpf::{Error, Programs};
use crate::btf::Types;
use crate::host::Host;
use aya::programs::ProgramError;
use sojourn_config::probes::{KernelMeans, Point, Spec};
use std::cell::OnceCell;

/// Parts of the names of what runs while a BPF program holds its ring's lock, or on the way into one. A probe there
/// could wait for a lock that its own CPU holds, or call itself without end.
#[rustfmt::skip]
const HAZARDS: [&str; 20] = [
    "spin_lock", "spin_unlock", "spin_trylock", "bpf_", "htab_", "pcpu_freelist", "rcu_read_", "preempt_count",
    "migrate_disable", "migrate_enable", "irq_work", "pv_wait", "pv_kick", "kvm_wait", "kvm_kick_cpu", "_nofault",
    "ftrace_", "lock:contention_", "lock:lock_", "preemptirq:",
];

pub fn is_hazardous(name: &str) -> bool {
    HAZARDS.iter().any(|part| name.contains(part))
}

/// What the kernel says of its functions. Each part takes megabytes, and is read when it is first needed.
#[derive(Default)]
pub struct Functions {
    symbols: OnceCell<String>,
    types: OnceCell<Option<Types>>,
}

impl Functions {
    /// Those of its own and of its modules' that hold `part`. Several functions may share a name.
    pub fn names(&self, part: &str) -> impl Iterator<Item = &str> {
        let symbols = self.symbols.get_or_init(|| std::fs::read_to_string("/proc/kallsyms").unwrap_or_default());
        symbols.lines().filter(move |line| line.contains(part)).filter_map(|line| {
            let mut words = line.split_ascii_whitespace().skip(1);
            let name = words.next().filter(|kind| ["t", "T", "w", "W"].contains(kind)).and(words.next());
            name.filter(|name| !name.starts_with("__pfx_") && !name.contains(".cold"))
        })
    }

    pub fn types(&self) -> Option<&Types> {
        self.types.get_or_init(Types::read).as_ref()
    }
}

/// For a function that BTF doesn't describe, such as a module's.
pub fn unknown_signature() -> Signature {
    let in_kernel = |argument| Argument { points_to_user: false, ..argument };
    let arguments = Convention::C.arguments().into_iter().map(in_kernel).collect();
    Signature { arguments, result: Some(in_kernel(Convention::C.return_value())) }
}

fn refuse_hazard(name: &str) -> Result<(), String> {
    match is_hazardous(name) {
        true => Err(format!("BPF programs themselves call {name}, so a probe there could freeze the host")),
        false => Ok(()),
    }
}

fn tracepoints(begin: &str, end: Option<&str>) -> Result<Plan, String> {
    let all = Tracepoints::open()?;
    let side = |name: &str| {
        refuse_hazard(name)?;
        let found = all.find(name)?;
        Ok::<_, String>(vec![Side {
            hooks: vec![Hook::Tracepoint(found.id)],
            arguments: found.arguments,
            frame: Frame::Depth,
        }])
    };
    let ends = end.map(side).transpose()?.unwrap_or_default();
    Ok(Plan { begins: side(begin)?, ends, means: "a tracepoint".into(), ..Plan::default() })
}

fn of_function(signature: Signature, [begin, end]: [Option<(Hook, Frame)>; 2], means: &str) -> Plan {
    let side = |(hook, frame), arguments| Side { hooks: vec![hook], arguments, frame };
    Plan {
        begins: begin.map(|begin| side(begin, signature.arguments)).into_iter().collect(),
        ends: end.map(|end| side(end, signature.result.into_iter().collect())).into_iter().collect(),
        means: means.into(),
        ..Plan::default()
    }
}

/// The ways to serve `spec`, of which the first that attaches is taken.
pub(super) fn plans(
    spec: &Spec,
    functions: &Functions,
    programs: &mut Programs,
    host: &Host,
) -> Vec<Result<Plan, String>> {
    let (function, means) = match &spec.point {
        Point::Tracepoint { begin, end } => {
            return vec![tracepoints(begin, end.as_deref().filter(|_| spec.is_timed()))];
        }
        Point::Kernel { function, means } => (function, *means),
        Point::User { .. } | Point::Marker { .. } => return Vec::new(),
    };
    let namesakes = functions.names(function).filter(|name| name == function).count();
    let found = refuse_hazard(function).and_then(|()| match namesakes {
        0 => Err(format!("the kernel has no function {function}, or has it only inlined")),
        1 => Ok(()),
        _ => Err(format!("{namesakes} of the kernel's functions have the name {function}")),
    });
    if let Err(problem) = found {
        return vec![Err(problem)];
    }
    let described = functions.types().and_then(|types| Some((types, types.prototype_of(function)?)));
    let signature = |means| described.and_then(|(types, prototype)| types.signature(prototype, means));
    let mut fentry = || {
        let signature = signature(KernelMeans::Fentry).ok_or("fentry needs the function in the kernel's own BTF")?;
        let mut load = |is_exit| match programs.function_probe(function, is_exit) {
            Ok(program) => Ok((Hook::Trampoline { program, is_exit }, Frame::Context)),
            // We have the privilege, or the programs that this one needs wouldn't be loaded.
            Err(Error::Program(_, ProgramError::LoadError { io_error, .. }))
                if io_error.raw_os_error() == Some(libc::EPERM) =>
            {
                Err("the kernel's policy permits no fentry program".into())
            }
            Err(error) => Err(format!("fentry: {}", host.explain_bpf(&error).reason)),
        };
        let hooks = [Some(load(false)?), spec.is_timed().then(|| load(true)).transpose()?];
        Ok(of_function(signature, hooks, "fentry"))
    };
    let kprobe = || {
        let hook = |is_return| Hook::Kprobe { function: function.clone(), is_return };
        let hooks = [Some((hook(false), Frame::Stack)), spec.is_timed().then(|| (hook(true), Frame::Popped))];
        let plan = of_function(signature(KernelMeans::Kprobe).unwrap_or_else(unknown_signature), hooks, "a kprobe");
        let few = "a kretprobe times only about two concurrent calls per CPU (at least ten in all), so further \
             ones have no duration";
        Ok(Plan { notes: spec.is_timed().then(|| few.into()).into_iter().collect(), ..plan })
    };
    match means {
        Some(KernelMeans::Fentry) => vec![fentry()],
        Some(KernelMeans::Kprobe) => vec![kprobe()],
        None => vec![fentry(), kprobe()],
    }
}
