//! Puts a plan's hooks in place. Each is held by a descriptor of ours and by nothing else, so the kernel removes it
//! however the agent ends, and no other tool's probes are touched.

use super::{Frame, Hook, Plan, Side, fields, tables::States};
use crate::bpf::{Error, Programs, perf_links};
use crate::host::Host;
use crate::perf::{PMU_FOLDER, TRACEPOINT};
use aya::maps::{Array, MapData};
use perf_event::{Builder, events::Software};
use rustix::thread::CapabilitySet;
use sojourn_abi::{self as abi, Site};
use sojourn_config::probes::Spec;
use sojourn_model::probe::ProbeLosses;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::{ffi::CString, fs, io};

/// In the `config` of the kprobe and uprobe PMUs.
const RETURN_BIT: u64 = 1;
const SEMAPHORE_SHIFT: u32 = 32;
/// Of one attachment. The kernel takes some tens of milliseconds to remove each.
const MAX_HOOKS: usize = 256;

/// The hooks of one plan, until it is dropped.
pub struct Attachment {
    /// A link keeps its perf event.
    links: Vec<OwnedFd>,
    /// Keeps its places in the table of sites.
    claim: Arc<()>,
}

impl Drop for Attachment {
    fn drop(&mut self) {
        // The beginnings go first. Each removal waits for a grace period, and some of those can overlap.
        std::thread::scope(|scope| {
            for link in self.links.drain(..).rev() {
                // If no thread can be had, the link closes here.
                let _ = std::thread::Builder::new().stack_size(64 << 10).spawn_scoped(scope, move || drop(link));
            }
        });
    }
}

pub struct Attacher {
    specs: Vec<Spec>,
    sites: Array<MapData, [u64; size_of::<Site>() / size_of::<u64>()]>,
    claims: Vec<Weak<()>>,
    states: States,
    for_tracepoints: Option<OwnedFd>,
    for_traps: Option<OwnedFd>,
    reads_user_memory: bool,
    /// A program on one CPU's event runs on all.
    cpu: usize,
    host: Host,
}

fn pmu(name: &str) -> io::Result<u32> {
    let kind = fs::read_to_string(format!("{PMU_FOLDER}/{name}/type")).ok();
    let lacks = || io::Error::other(format!("the kernel has no {name}s (CONFIG_{}_EVENTS)", name.to_uppercase()));
    kind.and_then(|kind| kind.trim().parse().ok()).ok_or_else(lacks)
}

impl Attacher {
    pub(super) fn new(
        programs: &mut Programs,
        specs: &[Spec],
        states: States,
        reads_user_memory: bool,
        cpu: u32,
    ) -> Result<Self, Error> {
        Ok(Self {
            specs: specs.into(),
            sites: Array::try_from(programs.take_map("probe_sites")?)?,
            claims: (0..abi::PROBE_SITES).map(|_| Weak::new()).collect(),
            states,
            for_tracepoints: None,
            for_traps: None,
            reads_user_memory,
            cpu: cpu as usize,
            host: Host::read(),
        })
    }

    /// Loads the program for tracepoints, or that for kprobes and uprobes.
    pub(super) fn prepare(&mut self, programs: &mut Programs, for_tracepoints: bool) -> Result<(), String> {
        let slot = if for_tracepoints { &mut self.for_tracepoints } else { &mut self.for_traps };
        if slot.is_none() {
            *slot = Some(programs.perf_probe(for_tracepoints).map_err(|error| self.host.explain_bpf(&error).reason)?);
        }
        Ok(())
    }

    pub fn reads_user_memory(&self) -> bool {
        self.reads_user_memory
    }

    /// About how often the `nth` probe's programs have run, for targets and for others.
    pub fn firings(&self, nth: usize) -> u64 {
        self.states.firings(nth)
    }

    pub fn losses(&self, nth: usize) -> ProbeLosses {
        self.states.losses(nth)
    }

    /// Attaches all of `plan` for the `nth` spec, or none of it. With `pids`, a file's code is changed only in those.
    pub fn attach(&mut self, nth: usize, plan: &Plan, pids: &[u32]) -> Result<Attachment, String> {
        let mut spec = self.specs[nth].clone();
        spec.wants_time &= !plan.ends.is_empty();
        if let Some(field) = spec.fields().find(|field| field.is_of_end && !spec.is_timed()) {
            return Err(format!("{field} is known only when the call returns, but {}", plan.notes.join("; ")));
        }
        // The ends come first, so that no call begins whose end can't be seen.
        let sides = plan.ends.iter().map(|side| (side, true)).chain(plan.begins.iter().map(|side| (side, false)));
        let compile =
            |(side, is_end): (&Side, bool)| fields::site(&spec, is_end, &side.arguments, self.reads_user_memory);
        let sites = sides.clone().map(compile).collect::<Result<Vec<_>, _>>()?;
        let hooks = sides.clone().map(|(side, _)| side.hooks.len()).sum::<usize>() * pids.len().max(1);
        if hooks > MAX_HOOKS {
            return Err(format!("the probe needs {hooks} attachment points, and the limit is {MAX_HOOKS}"));
        }

        // With a new seed, no call that an earlier attachment left open is found again.
        let (mut attachment, seed) = (Attachment { links: Vec::new(), claim: Arc::new(()) }, fastrand::u64(..));
        for ((side, _), site) in sides.zip(sites) {
            let place = self.claims.iter().position(|claim| claim.strong_count() == 0);
            let place = place.ok_or_else(|| format!("all {} probe slots are in use", abi::PROBE_SITES))?;
            self.claims[place] = Arc::downgrade(&attachment.claim);
            let site = Site { seed, probe: nth as u32, frame: side.frame.code(), ..site };
            self.sites.set(place as u32, bytemuck::cast::<_, [u64; _]>(site), 0).map_err(|error| error.to_string())?;
            for hook in &side.hooks {
                for pid in pids.iter().copied().map(Some).chain(pids.is_empty().then_some(None)) {
                    let link = self.link(hook, plan, pid, place as u64).map_err(|error| self.explain(hook, &error))?;
                    attachment.links.push(link);
                }
            }
        }
        Ok(attachment)
    }

    fn link(&self, hook: &Hook, plan: &Plan, pid: Option<u32>, cookie: u64) -> io::Result<OwnedFd> {
        let flag = |is_return| if is_return { RETURN_BIT } else { 0 };
        let (kind, config, name, offset) = match *hook {
            Hook::Trampoline { ref program, is_exit } => {
                return perf_links::link_function(program.as_fd(), is_exit, cookie);
            }
            Hook::Tracepoint(id) => (TRACEPOINT, id, None, 0),
            Hook::Kprobe { ref function, is_return } => (pmu("kprobe")?, flag(is_return), Some(function.clone()), 0),
            Hook::Uprobe { offset, semaphore, is_return } => {
                // By its descriptor, so that the kernel finds the very file that was read.
                let file = plan.file.as_ref().ok_or(io::ErrorKind::NotFound)?;
                let path = format!("/proc/self/fd/{}", file.as_raw_fd());
                (pmu("uprobe")?, u64::from(semaphore) << SEMAPHORE_SHIFT | flag(is_return), Some(path), offset)
            }
        };
        let name = name.map(CString::new).transpose()?;
        let mut builder = Builder::new(Software::DUMMY);
        match pid {
            Some(pid) => builder.observe_pid(pid as i32).any_cpu(),
            None => builder.any_pid().one_cpu(self.cpu),
        };
        let attributes = builder.exclude_kernel(false).exclude_hv(false).attrs_mut();
        (attributes.type_, attributes.config) = (kind, config);
        // These are also `config1` and `config2`.
        (attributes.bp_addr, attributes.bp_len) = (name.as_ref().map_or(0, |name| name.as_ptr() as u64), offset);
        let program = if kind == TRACEPOINT { &self.for_tracepoints } else { &self.for_traps };
        let program = program.as_ref().ok_or_else(|| io::Error::other("the probe's BPF program isn't loaded"))?;
        // The event stays disabled: a program runs all the same, and perf then has nothing to count.
        perf_links::link(program.as_fd(), &builder.build()?, cookie)
    }

    fn explain(&self, hook: &Hook, error: &io::Error) -> String {
        const KERNELS_ENOTSUPP: i32 = 524;
        let unprivileged = self.host.privilege_problem(CapabilitySet::SYS_ADMIN);
        match (hook, error.raw_os_error(), unprivileged) {
            (_, None, _) => error.to_string(),
            (_, Some(libc::EACCES | libc::EPERM), Some(cause)) => format!("{}; {}", cause.reason, cause.cure),
            (Hook::Trampoline { .. }, ..) => format!("the kernel can't attach fentry to this function: {error}"),
            (Hook::Kprobe { .. }, Some(libc::EINVAL | libc::EILSEQ), _) => "the kernel forbids a kprobe there".into(),
            (Hook::Uprobe { offset, .. }, Some(KERNELS_ENOTSUPP | libc::EOPNOTSUPP | libc::ENOEXEC), _) => {
                format!("the kernel can't step over the instruction at offset {offset:#x}")
            }
            _ => self.host.explain_perf(error, true).reason,
        }
    }
}

impl Frame {
    fn code(self) -> u32 {
        match self {
            Self::Depth => abi::FRAME_DEPTH,
            Self::Context => abi::FRAME_CONTEXT,
            Self::Stack => abi::FRAME_STACK,
            Self::Popped => abi::FRAME_POPPED,
            Self::Caller => abi::FRAME_CALLER,
            Self::Goroutine => abi::FRAME_GOROUTINE,
        }
    }
}
