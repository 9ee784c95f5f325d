//! Turns one snapshot into its user-mode frames. This is the part that runs on a worker.

use super::catalog::Catalog;
use super::frame::UserFrames;
use super::runtimes::ProcessRuntimes;
use sojourn_binary::{Pool, Resource};
use sojourn_capture::Snapshot;
use sojourn_model::{ProcessAddress, StackCopy, StackEnd, UserStack};
use sojourn_process::{AddressSpace, Memory};
use sojourn_unwind::{Guest, Unwinder, walk_chain};
use std::sync::Arc;

/// A sleeping thread's frames may lie on more stacks than the first, or on more of it than BPF could tell.
const MAX_FURTHER_READS: usize = 3;

pub struct Settings {
    pub pool: Pool,
    pub frame_pointers_only: bool,
    /// Without one, runtimes name no frames.
    pub catalog: Option<Catalog>,
}

pub struct Request {
    pub space: Arc<AddressSpace>,
    pub snapshot: Snapshot,
    /// For a thread that still sleeps, whose snapshot has no bytes yet: where they begin, and how many they are.
    pub unread: Option<(ProcessAddress, usize)>,
    /// For an allocation: the address of its class.
    pub class: Option<u64>,
}

pub struct Walker<'a> {
    pub settings: &'a Settings,
    pub unwinder: &'a mut Unwinder,
    pub runtimes: Option<&'a mut ProcessRuntimes>,
}

/// Copies pages of another process's stack without stopping it.
fn read_stack(tid: u32, base: ProcessAddress, length: usize) -> StackCopy<'static> {
    let memory = Memory::of(tid);
    let (mut bytes, mut holes, mut done) = (vec![0u8; length], 0, 0);
    while done < length {
        let copied = memory.read_some(base.0.wrapping_add(done as u64), &mut bytes[done..]);
        if copied > 0 {
            done += copied;
        } else {
            holes |= 1u64.checked_shl((done / StackCopy::PAGE) as u32).unwrap_or(0);
            done = (done / StackCopy::PAGE + 1) * StackCopy::PAGE;
        }
    }
    StackCopy { base, bytes: bytes.into(), holes }
}

impl Walker<'_> {
    pub fn search_runtimes(&mut self, space: &AddressSpace, tid: u32) {
        if let Some((runtimes, catalog)) = self.runtimes.as_mut().zip(self.settings.catalog.as_ref()) {
            runtimes.search(catalog, space, tid);
        }
    }

    pub fn serve(&mut self, request: &Request) -> Option<UserFrames> {
        let (stack, tid) = (request.snapshot.user.as_ref()?, request.snapshot.thread.tid);
        self.search_runtimes(&request.space, tid);
        let Some((mut base, mut length)) = request.unread else {
            let mut user = self.walk(request, stack).0;
            if let Some((class, runtimes)) = request.class.zip(self.runtimes.as_mut()) {
                let memory = Memory::of(request.space.pid).or(tid);
                user.end_in_class(runtimes.each().find_map(|runtime| runtime.class_name(&memory, class)));
            }
            return Some(user);
        };
        let (mut stack, pid, mut reads) = (stack.borrowed(), request.space.pid, 0);
        loop {
            stack.copies.extend(self.settings.pool.run(Resource::Process(pid), move || read_stack(tid, base, length)));
            self.runtimes.iter_mut().for_each(|it| it.note_sleeper(&Memory::of(pid).or(tid), &mut stack));
            let (user, missing) = self.walk(request, &stack);
            let missing = missing.filter(|_| user.end == StackEnd::CopyEnded && reads < MAX_FURTHER_READS);
            let next = missing.map(|at| ProcessAddress(at.0.saturating_sub(256) & !(StackCopy::PAGE as u64 - 1)));
            let Some(next) = next.filter(|&next| next != base) else { return Some(user) };
            (base, length, reads) = (next, StackCopy::MAX_PAGES / 2 * StackCopy::PAGE, reads + 1);
        }
    }

    /// With the last address that the walk wanted and the copy lacked.
    fn walk(&mut self, request: &Request, stack: &UserStack<'_>) -> (UserFrames, Option<ProcessAddress>) {
        let (locate, mut missing) = (|address| request.space.locate(address), None);
        let mut unwind = |guest: Guest<'_>| {
            let unwound = match self.settings.frame_pointers_only {
                true => walk_chain(stack, locate),
                false => self.unwinder.walk_with(stack, locate, guest),
            };
            missing = unwound.missing;
            unwound
        };
        let user = match self.runtimes.as_mut().zip(self.settings.catalog.as_ref()) {
            Some((runtimes, catalog)) => runtimes.walk(catalog, &request.space, &request.snapshot, stack, unwind),
            None => UserFrames::new(unwind(&mut |_, _| None)).0,
        };
        (user, missing)
    }
}
