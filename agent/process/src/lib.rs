//! What is known of each profiled process: where its code lies, and what to call it.
//!
//! The [`Table`] follows the kernel's record of changes, and reads `/proc` only for what that lacks. A [`Process`] is
//! one program in one process: `exec` makes a new one, and so does the reuse of a pid.

mod cgroup;
mod command;
mod environment;
mod mapped_file;
mod mappings;
mod maps;
mod memory;
mod moved_code;
mod proc;
mod process;
mod table;
mod viewpoint;

pub use cgroup::Placement;
pub use mappings::{AddressSpace, Loaded};
pub use maps::find_context;
pub use memory::Memory;
pub use proc::is_alive;
pub use process::{NamedBy, Process};
pub use table::{Admission, Table};

/// Reads `bytes` as each file of `/proc` that this crate parses.
#[cfg(fuzzing)]
pub fn fuzz(bytes: &[u8]) {
    drop((cgroup::Placement::parse(bytes), environment::Service::parse(bytes)));
    drop(command::CommandLine { arguments: bytes, started_as: bytes, folder: bytes }.name());
    drop((maps::Maps::parse(bytes.split(|&byte| byte == b'\n').map(Vec::from)), proc::Stat::parse(bytes)));
}
