//! What the names in a kernel stack tell. A stack is indices into `frames`, leaf first.

use sojourn_model::{Frame, FrameKind, SharedFrame};
use std::sync::Arc;

/// How the handlers of interrupts begin: on x86-64 through the descriptor table, with FRED and under Xen; and on arm64.
const INTERRUPT_ENTRIES: [&str; 7] = [
    "asm_sysvec_",
    "asm_common_interrupt",
    "asm_spurious_interrupt",
    "fred_extint",
    "xen_pv_evtchn_do_upcall",
    "el0t_64_irq",
    "el1h_64_irq",
];
/// Parts of the names on the way back from one.
const WAYS_BACK: [&str; 4] = ["irqentry_exit", "exit_to_user_mode", "do_notify_resume", "preempt_schedule_irq"];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    NotKernel,
    InterruptEntry,
    WayBack,
    Other,
}

/// The frames of one instruction: the calls that were inlined there, innermost first, and then their function.
#[derive(Clone)]
pub struct Location {
    /// Never empty.
    pub frames: Arc<[SharedFrame]>,
    role: Role,
    pub is_php_or_ruby: bool,
    /// A function of a stripped interpreter, mostly the handler of one of its instructions.
    pub is_nameless_in_runtime: bool,
}

impl Location {
    pub fn new(frames: Arc<[SharedFrame]>) -> Self {
        let role = match &*frames[0].name {
            _ if frames[0].kind != FrameKind::Kernel => Role::NotKernel,
            name if WAYS_BACK.iter().any(|part| name.contains(part)) => Role::WayBack,
            name if INTERRUPT_ENTRIES.iter().any(|entry| name.starts_with(entry)) => Role::InterruptEntry,
            _ => Role::Other,
        };
        let is_php_or_ruby = matches!(frames[0].kind, FrameKind::Php | FrameKind::Ruby);
        let is_nameless_in_runtime = !frames[0].has_name() && frames[0].is_in_php_or_ruby();
        Self { frames, role, is_php_or_ruby, is_nameless_in_runtime }
    }
}

impl From<Frame> for Location {
    fn from(frame: Frame) -> Self {
        Self::new([frame.into()].into())
    }
}

fn names<'a>(stack: &'a [u32], frames: &'a [Location]) -> impl Iterator<Item = &'a str> {
    let kernel = stack.iter().map(|&index| &frames[index as usize]).take_while(|it| it.role != Role::NotKernel);
    kernel.map(|location| &*location.frames[0].name)
}

/// A stack that is taken inside our own program has that program's frames up to `hooked`, the function that called it.
pub fn from<'a>(hooked: &str, stack: &'a [u32], frames: &[Location]) -> &'a [u32] {
    &stack[names(stack, frames).position(|name| name == hooked).unwrap_or(0)..]
}

/// The same for a wait. A new thread's first one ends in another function.
pub fn of_wait<'a>(stack: &'a [u32], frames: &[Location]) -> &'a [u32] {
    from("schedule_tail", from("__schedule", stack, frames), frames)
}

/// Without the frames of a probe's program, and of what called that.
pub fn without_probe<'a>(stack: &'a [u32], frames: &[Location]) -> &'a [u32] {
    let is_probe = |name: &&str| ["bpf_", "perf_trace_", "__traceiter_"].iter().any(|start| name.starts_with(start));
    &stack[names(stack, frames).take_while(is_probe).count()..]
}

/// The frames of the interrupt that runs, if one does. What a thread does on its way back from one is its own.
pub fn interrupt<'a>(stack: &'a [u32], frames: &[Location]) -> Option<&'a [u32]> {
    let entry = stack.iter().position(|&index| frames[index as usize].role != Role::Other)?;
    (frames[stack[entry] as usize].role == Role::InterruptEntry).then(|| &stack[..=entry])
}

pub fn calls_any(functions: &[&str], stack: &[u32], frames: &[Location]) -> bool {
    names(stack, frames).any(|name| functions.contains(&name))
}

/// Without names, an interrupt can't be told from the thread that it hit.
pub fn is_nameless(stack: &[u32], frames: &[Location]) -> bool {
    names(stack, frames).all(|name| name == Frame::UNKNOWN || name.starts_with("bpf_prog_"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_an_interrupt_itself_does_is_taken_from_the_thread() {
        for (stack, expected) in [
            ("net_rx_action irq_exit_rcu asm_common_interrupt copy_page do_syscall_64", Some(3)),
            ("net_rx_action do_softirq __local_bh_enable_ip tcp_sendmsg do_syscall_64", None),
            ("get_signal irqentry_exit asm_sysvec_reschedule_ipi", None),
            ("net_rx_action el1_interrupt el1h_64_irq copy_page el0t_64_sync", Some(3)),
            ("get_signal do_notify_resume el0_interrupt el0t_64_irq", None),
            ("handle_mm_fault asm_exc_page_fault", None),
        ] {
            let frames: Vec<_> = stack.split(' ').map(|name| Frame::named(name, FrameKind::Kernel).into()).collect();
            let indices: Vec<_> = (0..frames.len() as u32).collect();
            assert_eq!(interrupt(&indices, &frames).map(<[u32]>::len), expected, "{stack}");
        }
    }
}
