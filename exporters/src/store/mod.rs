//! A running agent's history, bounded by size and age. `docs/formats.md` has its format.
//!
//! Windows are appended to segments, in which each frame, stack and label set stands once. A full segment gets a summary,
//! and runs of summaries get coarser ones. When room is short, fine data goes first. A query reads the finest that it
//! can in about a second.

mod block;
mod catalog;
mod codec;
mod query;
mod rollup;
mod source;
#[cfg(test)]
mod tests;
mod writer;

pub use catalog::{Detail, is_store};
pub use query::{Limits, query, query_syscalls, query_syscalls_within, query_within};
pub use source::{Extent, Files, extent, windows};
pub use writer::Store;

/// Reads `bytes` as a record's header, and as each kind of section.
#[cfg(fuzzing)]
pub fn fuzz(bytes: &[u8]) {
    drop(postcard::from_bytes::<block::Header>(bytes));
    let mut decoder = codec::Decoder::default();
    if let Ok(section) = decoder.profile(bytes) {
        drop(decoder.to_profile(&sojourn_model::ProfileKind::Cpu, section));
    }
    drop(codec::Decoder::default().syscalls(bytes));
}
