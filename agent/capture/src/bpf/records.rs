//! Reads the programs' records. A stack is copied out, so that its place in the ring is free at once.

use super::subject;
use crate::{
    Basis, Blocked, Cause, Image, OpenWait, Predecessor, ProcessMemory, RecentSites, SiteId, Slow, Snapshot, Thread,
    UnreadableSpan, Weight,
};
use crate::{arch, syscalls};
use sojourn_abi::{self as abi, Context, Report, Who};
use sojourn_model::{Goroutine, Link, Notes, ProcessAddress, Reason, Resident, StackCopy, UserStack, Wait};
use std::mem::offset_of;

const _: () = assert!(abi::STACK_PAGE == StackCopy::PAGE && abi::MAX_STACK_PAGES == StackCopy::MAX_PAGES);

pub enum Record<'a> {
    Stack(Box<(Cause, Snapshot)>),
    Totals(&'a Report),
    LongerCall(&'a abi::LongerCall),
}

pub fn bytes_of_pages(pages: u64) -> u64 {
    pages.saturating_mul(rustix::param::page_size() as u64)
}

pub fn memory(pages: &abi::MemoryPages) -> Option<ProcessMemory> {
    let [anonymous, files, shared, limit, peak] =
        [pages.anonymous, pages.files, pages.shared, pages.limit, pages.killed_at].map(bytes_of_pages);
    let limit = (limit > 0).then_some(limit);
    let resident = Resident { anonymous, files, shared, limit };
    match peak {
        0 => (resident != Resident::default()).then_some(ProcessMemory::Resident(resident)),
        _ => Some(ProcessMemory::OomKilled { peak, limit }),
    }
}

pub fn thread(who: &Who) -> Thread {
    Thread {
        image: Image { pid: who.pid, time: who.image_ns },
        tid: who.tid,
        name: Some(who.name),
        cgroups: Some(who.cgroups),
    }
}

/// `read` has what was read of user memory.
fn snapshot(who: &Who, time: u64, context: &Context, read: UserStack<'static>) -> Snapshot {
    let frames = (context.kernel_frames as usize).min(abi::MAX_KERNEL_FRAMES);
    let go = &context.stacks.goroutine;
    let user = (context.has_user != 0).then(|| UserStack {
        registers: arch::from_pt_regs(&context.registers),
        is_32_bit: arch::is_32_bit(&context.registers),
        tls: context.tls,
        top: (context.stack_top != 0).then_some(ProcessAddress(context.stack_top)),
        goroutine: (go.system_high != 0).then_some(Goroutine {
            stack: go.low..go.high,
            stack_pointer: go.sp,
            program_counter: go.pc,
            link: context.go_link,
            system_stack_pointer: go.system_sp,
        }),
        ..read
    });
    Snapshot {
        time,
        thread: thread(who),
        kernel: context.kernel[..frames].into(),
        kernel_cut: frames == abi::MAX_KERNEL_FRAMES,
        user,
        span: Ok(None),
    }
}

fn span(ids: &abi::spans::SpanIds) -> Result<Option<Link>, UnreadableSpan> {
    let (trace, span): ([[u8; 16]; 2], [[u8; 8]; 2]) = (bytemuck::cast(ids.trace), bytemuck::cast(ids.span));
    match ids.form {
        0 => Ok(None),
        abi::spans::SPAN_IN_BYTES => Ok(Link::new(trace[0], span[0])),
        // So an SDK prints the lack of a span.
        abi::spans::SPAN_IN_HEX if span == [[b'0'; 8]; 2] => Ok(None),
        abi::spans::SPAN_IN_HEX => {
            Link::from_hex(trace.as_flattened(), span.as_flattened()).map(Some).ok_or(UnreadableSpan)
        }
        _ => Err(UnreadableSpan),
    }
}

fn is_sampled(head: &abi::Snapshot) -> bool {
    head.span.form == abi::spans::SPAN_IN_BYTES && head.span.is_sampled != 0
}

fn pages_in(extent: &abi::Extent) -> usize {
    (extent.pages as usize).min(abi::MAX_STACK_PAGES)
}

fn copies(head: &abi::Snapshot, mut pages: &[u8]) -> Option<Vec<StackCopy<'static>>> {
    let mut holes = &head.holes[..];
    let copy = |extent: &abi::Extent| {
        let bytes = pages.split_off(..pages_in(extent) * abi::STACK_PAGE)?;
        let holes = holes.split_off(..pages_in(extent))?.iter().rfold(0, |bits, &it| bits << 1 | u64::from(it != 0));
        Some(StackCopy { base: ProcessAddress(extent.base), bytes: bytes.to_vec().into(), holes })
    };
    head.context.stacks.extents.iter().filter(|extent| extent.pages > 0).map(copy).collect()
}

fn notes(pages: &[u8]) -> Option<Notes<'static>> {
    let start = pages.len().checked_sub(size_of::<abi::runtimes::Notes>())?;
    let notes: &abi::runtimes::Notes = bytemuck::try_from_bytes(&pages[start..]).ok()?;
    let words = notes.words.get(..notes.count as usize)?.to_vec().into();
    Some(Notes { recipe: notes.recipe, is_cut: notes.is_cut != 0, words })
}

fn wait_cause(head: &abi::Snapshot) -> Cause {
    let pending = &head.pending;
    let (wait, awaited) = (syscalls::wait(pending.blocked_kind as usize), syscalls::awaited(head.awaits as u8));
    let woken = head.time_ns.saturating_sub(pending.queued_ns);
    let queued =
        Wait::new(if pending.throttled_ns > pending.queued_ns / 2 { Reason::Throttled } else { Reason::RunQueue });
    let is_sampled = is_sampled(head);
    let slow = |start, nanos, wait, subject| Slow {
        start,
        nanos,
        wait,
        awaited,
        call: None,
        open_since: None,
        errno: None,
        subject,
        is_sampled,
    };
    let slow_ones = [
        (pending.blocked_is_slow != 0).then(|| {
            slow(woken.saturating_sub(pending.blocked_ns), pending.blocked_ns, wait, subject::describe(&head.subject))
        }),
        (pending.queued_is_slow != 0).then(|| slow(woken, pending.queued_ns, queued, None)),
        (pending.call_ns != 0).then(|| Slow {
            call: Some(syscalls::name(head.call.abi, head.call.number)),
            open_since: Some(head.amount),
            ..slow(
                head.time_ns.saturating_sub(pending.call_ns),
                pending.call_ns,
                wait,
                subject::describe(&head.subject),
            )
        }),
    ];
    let basis = |exact: u8| if pending.exact & u32::from(exact) != 0 { Basis::Exact } else { Basis::Sampled };
    let weight = |nanos, exact| (nanos > 0).then_some(Weight { nanos, basis: basis(exact) });
    Cause::Wait {
        blocked: (pending.blocked_weight_ns | pending.waker_weight_ns != 0).then_some(Blocked {
            wait,
            awaited,
            recent_sites: RecentSites(head.recent_sites),
            since: pending.blocked_since_ns,
            start: woken.saturating_sub(pending.blocked_ns),
            nanos: pending.blocked_ns,
            weight: Weight {
                nanos: pending.blocked_weight_ns,
                basis: SiteId::new(head.site).map_or(basis(abi::EXACT_BLOCKED), Basis::Site),
            },
            waker_weight_nanos: pending.waker_weight_ns,
        }),
        woken_from: (pending.blocked_ns > 0).then_some((wait, awaited, pending.blocked_ns)),
        queued: weight(pending.queued_weight_ns, abi::EXACT_QUEUED),
        throttled: weight(pending.throttled_weight_ns, abi::EXACT_THROTTLED),
        predecessor: match pending.predecessor_pid {
            0 => Predecessor::None,
            abi::NO_TARGET => Predecessor::NotProfiled,
            pid => Predecessor::Target(Image { pid: pid as u32, time: pending.predecessor_image_ns }),
        },
        slow: slow_ones.into_iter().flatten().collect(),
    }
}

fn slow_call(head: &abi::Snapshot) -> Slow {
    Slow {
        start: head.time_ns.saturating_sub(head.amount),
        nanos: head.amount,
        wait: syscalls::wait(head.which as usize),
        awaited: syscalls::awaited(head.awaits as u8),
        call: Some(syscalls::name(head.call.abi, head.call.number)),
        open_since: None,
        errno: syscalls::errno_name(head.call.errno),
        subject: subject::describe(&head.subject),
        is_sampled: is_sampled(head),
    }
}

/// Every record but a bare wakeup has its time in its second word.
pub fn time(bytes: &[u8]) -> Option<u64> {
    const _: () = assert!(offset_of!(Report, time_ns) == 8 && offset_of!(abi::Snapshot, time_ns) == 8);
    const _: () = assert!(offset_of!(abi::LongerCall, time_ns) == 8);
    Some(u64::from_ne_bytes(*bytes.get(8..)?.first_chunk()?))
}

pub fn decode(bytes: &[u8]) -> Option<Record<'_>> {
    let kind = u32::from_ne_bytes(*bytes.first_chunk()?);
    if let abi::RECORD_PARTING_TOTALS | abi::RECORD_LAST_TOTALS = kind {
        let report: &Report = bytemuck::try_from_bytes(bytes).ok()?;
        return Some(Record::Totals(report));
    }
    if kind == abi::RECORD_LONGER_CALL {
        let call: &abi::LongerCall = bytemuck::try_from_bytes(bytes).ok()?;
        return Some(Record::LongerCall(call));
    }
    let (head, pages) = bytes.split_at_checked(size_of::<abi::Snapshot>())?;
    let head: &abi::Snapshot = bytemuck::try_from_bytes(head).ok()?;
    let cause = match kind {
        abi::RECORD_CPU => Cause::Cpu { samples: head.amount },
        abi::RECORD_EVENT => Cause::Event { nth: head.which as usize, count: head.amount, may_be_unprofiled: false },
        abi::RECORD_WAIT => wait_cause(head),
        abi::RECORD_WAKER => {
            Cause::Waker { woken_tid: head.which, time: head.time_ns, recent_sites: RecentSites(head.recent_sites) }
        }
        abi::RECORD_SLOW_CALL => Cause::SlowCall(slow_call(head)),
        abi::RECORD_PROBE => Cause::Probe { nth: head.which as usize, hits: head.amount },
        abi::RECORD_GROWTH => Cause::Growth { bytes: bytes_of_pages(head.amount) },
        _ => return None,
    };
    // The record of a task that is no target has nothing but its kernel stack.
    let copies = if head.context.has_user == 0 { Vec::new() } else { copies(head, pages)? };
    let links = head.links.get(..head.link_count as usize)?;
    let notes = notes(pages).filter(|_| head.has_notes != 0);
    let read = UserStack { copies, links: links.to_vec().into(), notes, ..UserStack::default() };
    let snapshot = Snapshot { span: span(&head.span), ..snapshot(&head.who, head.time_ns, &head.context, read) };
    Some(Record::Stack((cause, snapshot).into()))
}

pub fn open_wait(report: &Report, context: &Context) -> OpenWait {
    let mut snapshot = snapshot(&report.totals.who, report.time_ns, context, UserStack::default());
    snapshot.user.iter_mut().for_each(|user| user.goroutine = None);
    let extent = &context.stacks.extents[0];
    OpenWait {
        wait: syscalls::wait(report.open_kind.into()),
        awaited: syscalls::awaited(report.open_awaits),
        since: report.open_since_ns,
        until: report.open_until_ns,
        snapshot,
        stack: (extent.pages > 0).then(|| (ProcessAddress(extent.base), pages_in(extent) * abi::STACK_PAGE)),
    }
}
