//! Access to the files of profiled processes, which may be hostile, change, or sit on a filesystem that hangs.
//!
//! [`Files`] opens a mapped file as a [`Binary`], and looks for its debug file. Every read runs on a [`Pool`] under a
//! deadline, in a job that is lent the [`Elf`]. It is a bounded `pread`: nothing is mapped, so a truncated file can't
//! raise `SIGBUS`, and a large one costs no memory.

mod binary;
mod cache;
mod claim;
mod content;
mod debug_file;
mod elf;
mod go;
mod headers;
mod id;
mod layout;
mod open;
mod per_address;
mod pool;
mod root;
mod slot;
mod sorted;
mod unpack;
mod vdso;

pub use binary::{Binary, Place, Unavailable};
pub use cache::{PerBinary, Weigh};
pub use content::{Content, Pages};
pub use debug_file::debug_file_name;
pub use elf::{Elf, SplitFiles};
pub use go::{GoFunction, GoFunctions, GoLine};
pub use headers::Section;
pub use id::BinaryId;
pub use layout::{Layout, SymbolTable};
pub use open::{Files, open_in_root, open_mapped};
pub use per_address::PerAddress;
pub use pool::{Pending, Pool, QUICK, Resource, SLOW, set_thread_may_hang};
pub use sorted::SortedTable;
pub use vdso::VDSO;
