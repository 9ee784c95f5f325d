//! Where asyncio lists its tasks: from 3.14 in a list for each thread, and before that in a `WeakSet` of its module.

use super::objects::Objects;
use memchr::memmem::Finder;
use sojourn_binary::Elf;
use sojourn_process::Memory;

const MAX_TASKS: usize = 100_000;
const MAX_STATES: usize = 4096;
const MAX_BREAKS: usize = 1024;
const MOST_PASSES_PER_SEARCH: u32 = 12;
const MAX_OFFSET: u64 = 1 << 20;
const MAX_SEARCH: u64 = 32 << 20;

/// The offsets that `_asyncio` publishes for debuggers.
#[derive(Clone, Copy)]
pub struct Published {
    /// In a task.
    pub(super) coroutine: u64,
    node: u64,
    /// The heads of the lists.
    in_interpreter: u64,
    in_thread: u64,
}

impl Published {
    pub fn of(elf: &Elf) -> Option<Self> {
        let section = elf.layout.section(".AsyncioDebug")?;
        let words: [u64; 13] = bytemuck::pod_read_unaligned(&elf.content.read(section.offset, 13 * 8)?);
        let [.., coroutine, node, _, in_interpreter, _, _, _, in_thread] = words;
        words.iter().all(|&word| word < MAX_OFFSET).then_some(Self { coroutine, node, in_interpreter, in_thread })
    }
}

/// Whether `_asyncio` is part of this interpreter's own file, and no library.
pub fn is_built_in(elf: &Elf) -> bool {
    let (finder, data) =
        (Finder::new("_asyncio.Task"), elf.layout.section(".rodata").filter(|it| it.size <= MAX_SEARCH));
    data.is_some_and(|data| elf.content.scan(data.range(), 1, |_, bytes| finder.find(bytes)).is_some())
}

pub(super) enum Registry {
    Lists(Published),
    /// Until asyncio is imported there is none, and the modules are searched for it ever less often.
    WeakSet {
        set: Option<u64>,
        passes: u32,
    },
}

fn states(memory: &Memory, first: Option<u64>, next: u64) -> impl Iterator<Item = u64> {
    std::iter::successors(first, move |&state| memory.pointer(state, next)).take(MAX_STATES)
}

/// Adds the nodes of a circular list. Gives whether it came to the list's end.
fn follow(memory: &Memory, head: u64, nodes: &mut Vec<u64>) -> Option<bool> {
    let (first, mut breaks) = (nodes.len(), 0);
    while nodes.len() <= MAX_TASKS {
        match memory.pointer(*nodes[first..].last().unwrap_or(&head), 0) {
            Some(next) if next == head => return Some(true),
            Some(next) => nodes.push(next),
            // That task has just ended, and the one before it now leads past it.
            None if nodes.len() > first && breaks < MAX_BREAKS => (_, breaks) = (nodes.pop(), breaks + 1),
            None => return None,
        }
    }
    Some(false)
}

impl Registry {
    pub fn weak_set() -> Self {
        Self::WeakSet { set: None, passes: 0 }
    }

    /// `interpreters` is the address of the pointer to the first. Gives the tasks, and whether there are more.
    pub fn tasks(&mut self, memory: &Memory, objects: &mut Objects, interpreters: u64) -> Option<(Vec<u64>, bool)> {
        let of = objects.of;
        let mut interpreters = states(memory, Some(memory.pointer(interpreters, 0)?), of.interpreter_next);
        match self {
            Self::Lists(Published { node, in_interpreter, in_thread, .. }) => {
                let (mut nodes, mut is_cut) = (Vec::new(), false);
                for interpreter in interpreters {
                    let threads = states(memory, memory.pointer(interpreter, of.interpreter_threads), of.thread_next);
                    for head in
                        threads.map(|it| it.wrapping_add(*in_thread)).chain([interpreter.wrapping_add(*in_interpreter)])
                    {
                        is_cut |= !follow(memory, head, &mut nodes)?;
                    }
                }
                Some((nodes.into_iter().map(|link| link.wrapping_sub(*node)).collect(), is_cut))
            }
            Self::WeakSet { set, passes } => {
                *passes = passes.wrapping_add(1);
                if set.is_none() && (passes.is_power_of_two() || passes.is_multiple_of(MOST_PASSES_PER_SEARCH)) {
                    *set = interpreters.find_map(|interpreter| {
                        let module = objects.look_up(
                            memory,
                            memory.pointer(interpreter, of.interpreter_modules)?,
                            "asyncio.tasks",
                        )?;
                        let tasks = ["_scheduled_tasks", "_all_tasks"]
                            .iter()
                            .find_map(|name| objects.global(memory, module, name))?;
                        objects.data_of_weak_set(memory, tasks)
                    });
                }
                set.map_or(Some(Default::default()), |set| objects.referents(memory, set))
            }
        }
    }
}
