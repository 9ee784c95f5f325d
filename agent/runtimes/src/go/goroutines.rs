//! Reads the stacks of parked goroutines while the program runs on.
//!
//! A goroutine may wake at any moment, and the collector may move its stack. So one call reads its `g`, its stack and
//! its `g` again, and the stack counts only if both are equal.

use super::{code::Program, types::Offsets};
use crate::stack::{RuntimeFrame, RuntimeStack};
use crate::tasks::{Listing, Print, Sighting, TaskList, TaskWait, Waiting};
use crate::word;
use foldhash::HashMap;
use sojourn_machine::go::CHAIN_BELOW_STACK;
use sojourn_model::{Frame, ProcessAddress, Registers, StackCopy, StackEnd, UserStack, fingerprint};
use sojourn_process::Memory;
use sojourn_unwind::{Call, Unwinder};
use std::{sync::Arc, time::Duration};

/// Values of `atomicstatus`. The collector adds a bit while it scans a stack.
const RUNNABLE: u32 = 1;
const RUNNING: u32 = 2;
const IN_SYSTEM_CALL: u32 = 3;
const WAITING: u32 = 4;
const MOVING_STACK: u32 = 8;
const PREEMPTED: u32 = 9;
const LEAKED: u32 = 10;
const SCANNED: u32 = 0x1000;

const MAX_GOROUTINES: u64 = 1 << 26;
/// A deeper stack is cut.
const MAX_STACK_BYTES: u64 = 64 << 10;
/// The fewer are read at once, the fewer wake before their turn.
const BATCH: usize = 16;
const ATTEMPTS: usize = 3;
const MAX_SELECT_CASES: usize = 16;
const MAX_CACHED: usize = 2048;

/// All of a `g` that stays as it is while the goroutine is parked.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Goroutine {
    id: u64,
    status: u32,
    runs: u8,
    stack: [u64; 2],
    stack_pointer: u64,
    program_counter: u64,
    frame_pointer: u64,
    link: u64,
    creator: u64,
    function: u64,
    labels: u64,
    channels: u64,
}

impl Goroutine {
    fn parse(of: &Offsets, g: &[u8]) -> Self {
        Self {
            id: word(g, of.id),
            status: word(g, of.status) as u32 & !SCANNED,
            runs: g[of.runs],
            stack: [word(g, of.stack), word(g, of.stack + 8)],
            stack_pointer: word(g, of.stack_pointer),
            program_counter: word(g, of.program_counter),
            frame_pointer: word(g, of.frame_pointer),
            link: word(g, of.link),
            creator: word(g, of.creator),
            function: word(g, of.function),
            labels: word(g, of.labels),
            channels: word(g, of.channels),
        }
    }

    /// One that runs or is in a system call has a thread, whose time is in the ledger.
    fn wait(&self) -> Option<TaskWait> {
        match self.status {
            RUNNABLE | PREEMPTED => Some(TaskWait::Runnable),
            WAITING | LEAKED => Some(TaskWait::Parked),
            _ => None,
        }
    }

    fn print(&self) -> Print {
        let lives = self.wait().is_some() || matches!(self.status, RUNNING | IN_SYSTEM_CALL | MOVING_STACK);
        Print::new(lives.then_some(self.id), fingerprint(self))
    }

    /// The used part of its stack.
    fn extent(&self) -> (u64, usize) {
        let [low, high] = self.stack;
        let start = self.stack_pointer.wrapping_sub(CHAIN_BELOW_STACK);
        (start, if (low..high).contains(&start) { (high - start).min(MAX_STACK_BYTES) as usize } else { 0 })
    }

    /// The chain of frame pointers, which stands for the whole stack if it is whole: how many frames it has, and its hash.
    fn chain(&self, stack: &[u8]) -> Option<(usize, u64)> {
        let (mut hash, mut frame, mut count) =
            (fingerprint(&(self.program_counter, self.creator, stack.len())), self.frame_pointer, 1);
        while frame != 0 {
            let at = usize::try_from(frame.checked_sub(self.extent().0)?).ok()?;
            let link = stack.get(at..at.checked_add(16)?)?;
            frame = Some(word(link, 0)).filter(|&next| next == 0 || next > frame)?;
            (hash, count) = (fingerprint(&(hash, at, word(link, 8))), count + 1);
        }
        Some((count, hash))
    }
}

/// One that has changed, and whose stack is yet to be read.
struct Pending {
    slot: usize,
    address: u64,
    goroutine: Goroutine,
    blocked_since: u64,
}

pub struct Goroutines {
    program: Program,
    offsets: Offsets,
    /// The address of the first slot.
    list: u64,
    unwinder: Unwinder,
    /// By the hash of their chain of frame pointers.
    stacks: HashMap<u64, (Arc<RuntimeStack>, TaskWait)>,
}

impl Goroutines {
    pub fn attach(program: Program, memory: &Memory) -> Option<Self> {
        let offsets = Offsets::read(memory, &program)?;
        Some(Self { program, offsets, list: 0, unwinder: Unwinder::default(), stacks: HashMap::default() })
    }

    /// With how many frames were walked.
    fn unwind(&mut self, goroutine: &Goroutine, bytes: &[u8]) -> (Arc<RuntimeStack>, usize) {
        let mut registers = Registers::default();
        // Unless it has yet to start, it stopped in a call.
        registers.0[Registers::PROGRAM_COUNTER] =
            goroutine.program_counter.wrapping_sub((goroutine.program_counter != goroutine.function).into());
        registers.0[Registers::STACK_POINTER] = goroutine.stack_pointer;
        registers.0[Registers::FRAME_POINTER] = goroutine.frame_pointer;
        Registers::LINK.into_iter().for_each(|link| registers.0[link] = goroutine.link);
        let copies = vec![StackCopy { base: ProcessAddress(goroutine.extent().0), bytes: bytes.into(), holes: 0 }];
        let unwound =
            self.unwinder.walk(&UserStack { registers, copies, ..UserStack::default() }, |at| self.program.locate(at));
        let (walked, mut frames) =
            (unwound.calls.len(), Vec::from_iter(unwound.calls.into_iter().map(RuntimeFrame::Call)));
        match unwound.end {
            // Go has a rule for each of its instructions, so this is no goroutine's stack.
            _ if walked < 2 => return (RuntimeStack::marked(Frame::LOST), 0),
            StackEnd::Recovered => return (RuntimeStack::marked(Frame::LOST), 0),
            StackEnd::Root => {
                // Its creator takes the place of `runtime.goexit`.
                if let Some(place) = self.program.locate(ProcessAddress(goroutine.creator.wrapping_sub(1))) {
                    frames[walked - 1] = RuntimeFrame::Marker(Frame::GOROUTINE);
                    frames.push(RuntimeFrame::Call(Call { place, function: None }));
                }
            }
            _ => frames.push(RuntimeFrame::Marker(Frame::TRUNCATED)),
        }
        (RuntimeStack::new(frames), walked)
    }

    /// Whether a channel that it is blocked on has senders. Then it is one of them, as it would else have taken a value.
    /// `None` if it has woken meanwhile.
    fn sends(&self, memory: &Memory, address: u64, goroutine: &Goroutine) -> Option<bool> {
        let of = &self.offsets;
        let Some(first) = Some(goroutine.channels).filter(|&link| link != 0) else { return Some(false) };
        let links = std::iter::successors(Some(first), |&link| memory.pointer(link, of.link_next));
        let mut channels = links.take(MAX_SELECT_CASES).filter_map(|link| memory.pointer(link, of.link_channel));
        let sends = channels.any(|channel| memory.pointer(channel, of.channel_senders).is_some());
        (Goroutine::parse(of, &memory.bytes(address, of.length)?) == *goroutine).then_some(sends)
    }

    fn waiting(&mut self, memory: &Memory, pending: &Pending, bytes: &[u8]) -> Option<Waiting> {
        let Pending { address, goroutine, .. } = pending;
        let (wait, release) = (goroutine.wait()?, self.program.build.release);
        let span =
            (goroutine.labels != 0).then(|| sojourn_spans::of_goroutine(memory, release, goroutine.labels)).flatten();
        let chain = goroutine.chain(bytes).filter(|_| wait == TaskWait::Parked);
        if let Some((stack, wait)) = chain.and_then(|(_, hash)| self.stacks.get(&hash)).cloned() {
            return Some(Waiting { stack, wait, span });
        }
        let sends = if wait == TaskWait::Parked { self.sends(memory, *address, goroutine) } else { None };
        let ((stack, walked), wait) =
            (self.unwind(goroutine, bytes), if sends == Some(true) { TaskWait::Sending } else { wait });
        // A function without a frame hides its caller from the chain.
        let whole = chain.filter(|&(count, _)| count == walked && sends.is_some() && self.stacks.len() < MAX_CACHED);
        self.stacks.extend(whole.map(|(_, hash)| (hash, (stack.clone(), wait))));
        Some(Waiting { stack, wait, span })
    }

    /// Gives those that woke or moved meanwhile, as they are now.
    fn read_stacks(&mut self, memory: &Memory, batch: Vec<Pending>, seen: &mut Vec<Sighting>) -> Vec<Pending> {
        let parts = |it: &Pending| {
            [(it.address, self.offsets.length), it.goroutine.extent(), (it.address, self.offsets.length)]
        };
        let mut read = vec![(None, None, None); batch.len()];
        memory.read_parts(&Vec::from_iter(batch.iter().flat_map(parts)), |nth, bytes| {
            match (&mut read[nth / 3], nth % 3) {
                ((before, ..), 0) => *before = Some(Goroutine::parse(&self.offsets, bytes)),
                ((_, stack, _), 1) => *stack = Some(bytes.to_vec()),
                ((.., after), _) => *after = Some(Goroutine::parse(&self.offsets, bytes)),
            }
        });
        let mut again = Vec::new();
        for (pending, (before, stack, after)) in batch.into_iter().zip(read) {
            let Some(goroutine) = after else { continue };
            let is_read = before == after && goroutine.extent() == pending.goroutine.extent();
            let blocked_since = if goroutine == pending.goroutine { pending.blocked_since } else { 0 };
            let pending = Pending { goroutine, blocked_since, ..pending };
            match stack.filter(|_| is_read) {
                None if goroutine.wait().is_some() => again.push(pending),
                stack => seen.push(pending.sighting(stack.and_then(|bytes| self.waiting(memory, &pending, &bytes)))),
            }
        }
        again
    }
}

impl Pending {
    fn sighting(&self, waiting: Option<Waiting>) -> Sighting {
        let waited = if self.blocked_since == 0 { 0 } else { sojourn_abi::now().saturating_sub(self.blocked_since) };
        Sighting { slot: self.slot, print: self.goroutine.print(), waiting, waited: Duration::from_nanos(waited) }
    }
}

impl TaskList for Goroutines {
    fn refresh(&mut self, memory: &Memory) -> Option<Listing> {
        // The runtime sets the address first, so in this order the list is at least that long.
        let [length, list] = self.program.build.goroutines.map(|at| memory.read::<u64>(self.program.address(at)));
        self.list = list?;
        Some(Listing { length: length.filter(|&length| length <= MAX_GOROUTINES)? as usize, is_cut: false })
    }

    fn look(&mut self, memory: &Memory, slots: &[(usize, Print)]) -> Vec<Sighting> {
        let (mut addresses, mut changed, mut seen) = (vec![0; slots.len()], Vec::new(), Vec::new());
        let places = Vec::from_iter(slots.iter().map(|&(slot, _)| self.list.wrapping_add(8 * slot as u64)));
        memory.read_objects(&places, 8, |nth, bytes| addresses[nth] = word(bytes, 0));
        memory.read_objects(&addresses, self.offsets.length, |nth, g| {
            let ((slot, known), goroutine) = (slots[nth], Goroutine::parse(&self.offsets, g));
            let pending = || Pending {
                slot,
                address: addresses[nth],
                goroutine,
                blocked_since: word(g, self.offsets.blocked_since),
            };
            match goroutine.wait() {
                _ if goroutine.print() == known => {}
                Some(_) => changed.push(pending()),
                None => seen.push(pending().sighting(None)),
            }
        });
        while !changed.is_empty() {
            let mut batch = changed.split_off(changed.len().saturating_sub(BATCH));
            for _ in 0..ATTEMPTS {
                batch = self.read_stacks(memory, batch, &mut seen);
            }
            let lost = |wait| Waiting { stack: RuntimeStack::marked(Frame::LOST), wait, span: None };
            seen.extend(batch.iter().map(|pending| pending.sighting(pending.goroutine.wait().map(lost))));
        }
        seen
    }

    fn forget(&mut self) {
        self.stacks = HashMap::default();
    }

    fn weight(&self) -> usize {
        self.stacks.values().map(|(stack, _)| stack.weight()).sum::<usize>() + self.unwinder.weight()
    }
}
