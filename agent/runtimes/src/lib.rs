//! Names the frames of code that is interpreted, or compiled at run time.
//!
//! A [`Family`] recognises a [`Build`] by its file, and that attaches a [`Runtime`] to each process that has loaded it.
//! Their methods that read may hang, so they run on an unwinding worker. What they read is hostile and may be stale: a frame
//! gets a name only if that is proved, and no name otherwise.
//!
//! [`inspect`] finds what a runtime keeps besides its threads' frames: waiting tasks, and Go's heap profile.

mod cache;
mod cpython;
mod dotnet;
mod go;
mod hotspot;
pub mod inspect;
mod jit;
mod php;
mod returns;
mod ruby;
mod stack;
mod tasks;
mod v8;
mod weave;

pub use cache::Cache;
#[cfg(fuzzing)]
pub use dotnet::fuzz as fuzz_dotnet;
pub use go::{Heap, HeapGroup};
pub use jit::CodeFiles;
pub use sojourn_abi::runtimes::Recipe;
pub use sojourn_unwind::{Cursor, Found, Run, Spot};
pub use stack::{RuntimeFrame, RuntimeStack};
pub use tasks::{Census, TaskGroup, TaskState, TaskWait};
#[cfg(fuzzing)]
pub use v8::fuzz_wasm;

use sojourn_binary::{Elf, Place};
use sojourn_model::{Frame, ProcessAddress, SharedFrame, UserStack};
use sojourn_process::Memory;
use std::{cell::Cell, ops::Range, sync::Arc};

pub const FAMILIES: [Family; 6] =
    [cpython::FAMILY, hotspot::FAMILY, v8::FAMILY, php::FAMILY, ruby::FAMILY, dotnet::FAMILY];

pub struct Family {
    /// As the status names it.
    pub name: &'static str,
    /// Besides each program, a library is looked at if its file's name begins with one of these.
    pub libraries: &'static [&'static str],
    /// How the name of a symbol begins that only its files export.
    pub marker: &'static str,
    /// For a file that has the marker. An error says in a few words what isn't supported, such as `CPython 3.8`.
    pub inspect: fn(&Elf) -> Result<Arc<dyn Build>, String>,
}

impl Family {
    /// Whether its own sections or data show that a file holds it, whatever symbols that has.
    pub fn is_unexported_in(&self, elf: &Elf) -> bool {
        self.name == cpython::FAMILY.name && cpython::is_unexported(elf)
    }
}

/// What one file tells of its runtime.
pub trait Build: Send + Sync {
    /// `bias` leads from the file's own addresses to the process's.
    fn attach(self: Arc<Self>, memory: &Memory, bias: u64) -> Result<Box<dyn Runtime>, Refusal>;
}

pub enum Refusal {
    /// It is still starting, and will be asked again.
    NotYet,
    Unsupported(String),
}

/// One snapshot, and the process as it is now, some tens of milliseconds later.
pub struct Sample<'a> {
    /// Its notes are there only if this runtime's recipe made them.
    pub stack: &'a UserStack<'a>,
    pub memory: &'a Memory,
    pub locate: &'a dyn Fn(ProcessAddress) -> Option<Place>,
    pub is_main_thread: bool,
    /// Both on the events' clock.
    pub time: u64,
    pub now: u64,
    /// Set it if a frame of the runtime goes without its name, so that this is counted.
    pub fell_short: Cell<bool>,
}

/// Frames that take the place of some others. Leaf first.
pub struct Splice {
    pub replaces: Range<usize>,
    pub frames: Vec<SharedFrame>,
}

/// A field of an object that was copied whole.
fn word(bytes: &[u8], offset: usize) -> u64 {
    bytemuck::pod_read_unaligned(&bytes[offset..][..8])
}

/// About how many bytes a cache holds for it.
fn frame_weight(frame: &Frame) -> usize {
    size_of::<Frame>() + frame.name.len() + frame.file.as_ref().map_or(0, |file| file.len())
}

/// The runtime of one process. It implements `unwind` if its frames lie on the stack, and otherwise `weave`.
pub trait Runtime: Send {
    /// Such as `CPython 3.12`.
    fn version(&self) -> String;

    /// What BPF is to note at each snapshot.
    fn recipe(&self) -> Option<Recipe> {
        None
    }

    /// A recipe that its stacks have turned out to need. It names most frames without, so any other runtime's goes first.
    fn late_recipe(&self) -> Option<Recipe> {
        None
    }

    /// The same notes, for a thread that sleeps, and whether they are cut.
    fn note_sleeper(&mut self, _stack: &UserStack<'_>, _memory: &Memory) -> Option<(Vec<u64>, bool)> {
        None
    }

    /// Whether `unwind` is to be asked for the frame at this address. It is called for each frame, and reads nothing.
    fn claims(&self, _address: u64, _is_in_elf: bool) -> bool {
        false
    }

    /// Follows its frames outward, as far as it claims them. `None` leaves this one to the native unwinder.
    fn unwind(&mut self, _sample: &Sample<'_>, _from: Cursor) -> Option<Run> {
        None
    }

    /// Whether `weave` has anything to do.
    fn weaves(&self, _stack: &UserStack<'_>, _frames: &[Spot]) -> bool {
        false
    }

    /// Puts its frames among those of a finished walk. The splices are in order, and don't overlap.
    fn weave(&mut self, _sample: &Sample<'_>, _frames: &[Spot]) -> Vec<Splice> {
        Vec::new()
    }

    /// The name of the class at this address, of which an object was just allocated.
    fn class_name(&self, _memory: &Memory, _class: u64) -> Option<String> {
        None
    }

    /// About how many bytes its caches hold.
    fn weight(&self) -> usize;

    /// Drops from them what wasn't used since the last call.
    fn age(&mut self) {}

    /// Empties them.
    fn forget(&mut self);
}
