//! The plain data that every other crate shares. Nothing here does I/O or knows a wire format.
//!
//! A [`Window`] is all that the agent learned in one interval: a [`Profile`] of stacks for each kind of time, the
//! exact [`Usage`] of each workload, and the [`Health`] counts that say what was lost on the way.

mod address;
mod change;
mod code;
pub mod errno;
mod estimate;
pub mod fold;
mod health;
mod histogram;
mod kind;
pub mod labels;
pub mod link;
mod losses;
pub mod notes;
mod origin;
mod overhead;
pub mod probe;
mod profile;
mod registers;
mod shed;
mod signal;
pub mod slowest;
mod snapshot;
pub mod text;
mod time_range;
mod usage;
mod wait;
mod window;

pub use address::{FileOffset, ProcessAddress};
pub use change::{Change, Inode, Region};
pub use code::{Architecture, Build, Code, FunctionCode};
pub use estimate::Estimate;
pub use health::{Count, Health, Loss, StackEnd};
pub use histogram::{Counts, Histogram};
pub use kind::{Growing, Measure, ProfileKind};
pub use labels::{Label, Labels};
pub use link::{Exemplar, Link};
pub use losses::Losses;
pub use origin::Origin;
pub use overhead::Overhead;
pub use profile::{BinaryInfo, Frame, FrameId, FrameKind, Profile, SharedFrame, Stack, Value};
pub use registers::{IS_ARM64, Registers};
pub use shed::{Memory, Shed};
pub use signal::{Signal, Signals, State, Status};
pub use snapshot::{Goroutine, Notes, StackCopy, UserStack};
pub use time_range::TimeRange;
pub use usage::{Resident, SyscallUsage, Syscalls, Usage};
pub use wait::{Awaited, HoldsUp, Reason, Wait};
pub use window::{RuleUse, Window};

/// A hash that is good enough to stand for its value in a table. Its seed is random, so a profiled process can't aim for a
/// collision, and it means nothing outside this process.
pub fn fingerprint(value: &impl std::hash::Hash) -> u64 {
    use {foldhash::quality::RandomState, std::hash::BuildHasher, std::sync::LazyLock};
    static SEED: LazyLock<RandomState> = LazyLock::new(RandomState::default);
    SEED.hash_one(value)
}
