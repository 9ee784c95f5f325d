//! asyncio's tasks, each with its chain of awaits. A suspended coroutine has what it awaits on top of its frame's stack.

mod objects;
mod registry;

pub use registry::{Published, is_built_in};

use super::{code::Code, layout::Layout, notes, offsets};
use crate::stack::{MAX_DEPTH, RuntimeFrame, RuntimeStack};
use crate::tasks::{Listing, Print, Sighting, TaskList, TaskWait, Waiting};
use crate::{Cache, word};
use foldhash::{HashMap, HashSet};
use objects::{Objects, Type};
use registry::Registry;
use sojourn_model::{Frame, fingerprint};
use sojourn_process::Memory;
use std::{sync::Arc, time::Duration};

const CODE_BYTES: usize = 1 << 20;
/// A task's coroutine lies within so many words of its start.
const TASK_WORDS: usize = 20;
const ATTEMPTS: usize = 3;
const MAX_CACHED: usize = 2048;
/// So many of the tasks that may soon end are read as soon as they are listed.
const MAX_EARLY: usize = 256;

/// A coroutine's code object, and how far into that its instruction lies.
type Await = (u64, i32);

/// A task as it was read, which may be a mix of two moments.
#[derive(PartialEq, Eq, Hash)]
struct Task {
    /// The number in its name, as its address is soon reused.
    id: u64,
    /// The future that it waits for, or 0 if it is ready to run.
    future: u64,
    /// Outermost first. Empty while it runs.
    awaits: Vec<Await>,
}

/// A generator's state.
#[derive(PartialEq)]
enum State {
    /// It has yet to start, or has yielded a value.
    Paused,
    Awaiting,
    Running,
    Ended,
}

impl State {
    /// 3.15 has numbered them anew.
    fn of(minor: u8, number: i8) -> Self {
        match (minor, number) {
            (..15, ..-1) | (15.., 0..=1) => Self::Paused,
            (..15, -1) | (15.., 2..=3) => Self::Awaiting,
            (..15, 0) | (15.., 4) => Self::Running,
            _ => Self::Ended,
        }
    }
}

/// Offsets in a coroutine.
struct CoroutineOffsets {
    state: usize,
    code: usize,
    instruction: usize,
    locals: usize,
    top: usize,
}

pub struct Tasks {
    layout: Arc<Layout>,
    bias: u64,
    of: CoroutineOffsets,
    registry: Registry,
    objects: Objects,
    /// Where a task has its coroutine. Its future comes before that, and its name after.
    coroutine_in_task: Option<u64>,
    /// The task in each slot, or 0.
    slots: Vec<u64>,
    /// The slots that had another task at their last look than at the one before.
    changing: Vec<usize>,
    /// By their slot. They hold for one pass.
    early: HashMap<usize, Sighting>,
    codes: Cache<(u64, u32), Code>,
    /// The fingerprints of code objects. They hold for one pass.
    prints: HashMap<u64, Option<u32>>,
    stacks: HashMap<u64, Arc<RuntimeStack>>,
}

impl Tasks {
    /// `None` for a release or a build whose tasks can't be read.
    pub fn attach(layout: Arc<Layout>, bias: u64, published: Option<Published>) -> Option<Self> {
        let registry = match published {
            Some(published) => Registry::Lists(published),
            None if (11..=13).contains(&layout.minor) && !layout.is_free_threaded => Registry::weak_set(),
            None => return None,
        };
        // 3.13 doesn't publish these, and has them where 3.12 does.
        let (own, fixed) = (layout.offsets, if layout.minor == 13 { offsets::of(12)? } else { layout.offsets });
        let in_frame = |offset: u64| (fixed.generator_frame + offset) as usize;
        let [code, instruction, locals, top] =
            [own.frame_code, own.frame_instruction, fixed.frame_locals, fixed.frame_top].map(in_frame);
        let of = CoroutineOffsets { state: fixed.generator_state as usize, code, instruction, locals, top };
        let (slots, changing, early, prints, stacks) = Default::default();
        let (objects, codes) = (Objects::new(layout.offsets), Cache::new(CODE_BYTES));
        let coroutine_in_task = published.map(|published| published.coroutine);
        let is_sound = fixed.generator_frame != 0
            && of.locals < 4096
            && [of.state, code, instruction, top].iter().all(|at| at + 8 <= of.locals);
        is_sound.then_some(Self {
            layout,
            bias,
            of,
            registry,
            objects,
            coroutine_in_task,
            slots,
            changing,
            early,
            codes,
            prints,
            stacks,
        })
    }

    /// Older releases keep the layout of a task to themselves.
    fn find_coroutine(&mut self, memory: &Memory, task: u64) -> Option<u64> {
        let words: [u64; TASK_WORDS] = memory.read(task)?;
        let at = (2..TASK_WORDS).find(|&at| self.objects.type_of(memory, words[at]) == Type::Coroutine)?;
        Some(8 * at as u64)
    }

    /// `None` if it has ended, or is no task that we can read.
    fn read(&mut self, memory: &Memory, task: u64) -> Option<Task> {
        if self.coroutine_in_task.is_none() && self.objects.type_of(memory, task) == Type::Task {
            self.coroutine_in_task = self.find_coroutine(memory, task);
        }
        let [future, mut object, name] = memory.read(task.checked_add(self.coroutine_in_task?.checked_sub(8)?)?)?;
        let mut task = Task { id: self.objects.hash_of_name(memory, name)?, future, awaits: Vec::new() };
        for _ in 0..=MAX_DEPTH {
            match self.objects.type_of(memory, object) {
                Type::Coroutine => {}
                Type::Wrapper => {
                    object = memory.pointer(object, self.objects.header())?;
                    continue;
                }
                _ => break,
            }
            let bytes = memory.bytes(object, self.of.locals)?;
            let state = State::of(self.layout.minor, bytes[self.of.state].cast_signed());
            let code = word(&bytes, self.of.code) & notes::ADDRESS;
            match state {
                State::Running => return Some(Task { awaits: Vec::new(), ..task }),
                State::Ended => break,
                _ => task.awaits.push((code, word(&bytes, self.of.instruction).wrapping_sub(code) as i32)),
            }
            // From 3.14 the top is an address, and before that a count.
            let top = match word(&bytes, self.of.top) {
                _ if state != State::Awaiting => break,
                top if self.layout.minor >= 14 => top,
                count => object.wrapping_add(self.of.locals as u64 + 8 * u64::from(count as u32)),
            };
            // From 3.15 a word for an iterator's index lies above it.
            let depth = if self.layout.minor >= 15 { 16 } else { 8 };
            object = memory.read::<u64>(top.wrapping_sub(depth))? & notes::ADDRESS;
        }
        (!task.awaits.is_empty()).then_some(task)
    }

    fn stack_of(&mut self, memory: &Memory, awaits: &[Await]) -> Arc<RuntimeStack> {
        let python = self.layout.recipe(self.bias);
        let with_print = |&(code, instruction): &Await| {
            (code, *self.prints.entry(code).or_insert_with(|| notes::print_of(&python, memory, code)), instruction)
        };
        let awaits = Vec::from_iter(awaits.iter().rev().map(with_print));
        if let Some(known) = self.stacks.get(&fingerprint(&awaits)) {
            return known.clone();
        }
        let mut frame = |code: u64, print: u32, instruction: i32| {
            if self.codes.get(&(code, print)).is_none() {
                let read = Code::read(&self.layout, memory, code, print)?;
                let bytes = read.weight();
                self.codes.insert((code, print), read, bytes);
            }
            Some(RuntimeFrame::Named(self.codes.get(&(code, print))?.frame(&self.layout, instruction).into()))
        };
        let frames = awaits.iter().map(|&(code, print, at)| print.and_then(|print| frame(code, print, at)));
        let stack = RuntimeStack::new(frames.map(|it| it.unwrap_or(RuntimeFrame::Marker(Frame::UNKNOWN))).collect());
        self.stacks.extend((self.stacks.len() < MAX_CACHED).then(|| (fingerprint(&awaits), stack.clone())));
        stack
    }

    fn see(&mut self, memory: &Memory, slot: usize, known: Print) -> Option<Sighting> {
        let print_of = |task: &Option<Task>| Print::new(task.as_ref().map(|task| task.id), fingerprint(task));
        let address = self.slots[slot];
        let mut task = (address != 0).then(|| self.read(memory, address)).flatten();
        if print_of(&task) == known {
            return None;
        }
        let mut stack = None;
        for _ in 0..ATTEMPTS {
            let Some(first) = task.as_ref().filter(|task| !task.awaits.is_empty()) else { break };
            // Its code objects were alive if the task still is where it was.
            let (named, again) = (self.stack_of(memory, &first.awaits), self.read(memory, address));
            if std::mem::replace(&mut task, again) == task {
                stack = Some(named);
                break;
            }
        }
        let waiting = task.as_ref().filter(|task| !task.awaits.is_empty()).map(|task| Waiting {
            stack: stack.unwrap_or_else(|| RuntimeStack::marked(Frame::LOST)),
            wait: if task.future == 0 { TaskWait::Runnable } else { TaskWait::Parked },
            span: None,
        });
        Some(Sighting { slot, print: print_of(&task), waiting, waited: Duration::ZERO })
    }
}

impl TaskList for Tasks {
    fn refresh(&mut self, memory: &Memory) -> Option<Listing> {
        self.prints.clear();
        let interpreters = self.layout.recipe(self.bias).interpreters;
        let (listed, is_cut) = self.registry.tasks(memory, &mut self.objects, interpreters)?;
        let (mut new, mut brief) = (HashSet::from_iter(listed), std::mem::take(&mut self.changing));
        self.slots.iter_mut().filter(|task| !new.remove(task)).for_each(|task| *task = 0);
        let known = self.slots.len();
        let free = Vec::from_iter((0..known).filter(|&slot| self.slots[slot] == 0).chain(known..).take(new.len()));
        self.slots.resize(known.max(free.last().map_or(0, |last| last + 1)), 0);
        free.iter().zip(new).for_each(|(&slot, task)| self.slots[slot] = task);
        // A task that ends before its turn would be missed, as the one that takes its place isn't listed.
        brief.extend(free);
        brief.truncate(MAX_EARLY);
        brief.sort_unstable();
        brief.dedup();
        self.early =
            brief.into_iter().filter_map(|slot| Some((slot, self.see(memory, slot, Print::default())?))).collect();
        Some(Listing { length: self.slots.len(), is_cut })
    }

    fn look(&mut self, memory: &Memory, slots: &[(usize, Print)]) -> Vec<Sighting> {
        let look = |&(slot, known): &(usize, Print)| {
            let seen = self.early.remove(&slot).or_else(|| self.see(memory, slot, known))?;
            let is_replaced = known != Print::default() && !known.is_of_same_task(seen.print);
            self.changing.extend((is_replaced && self.changing.len() < MAX_EARLY).then_some(slot));
            (seen.print != known).then_some(seen)
        };
        slots.iter().filter_map(look).collect()
    }

    fn forget(&mut self) {
        self.stacks = HashMap::default();
        self.objects.forget();
    }

    fn weight(&self) -> usize {
        self.stacks.values().map(|stack| stack.weight()).sum::<usize>()
            + self.codes.weight()
            + size_of_val(&*self.slots)
    }
}
