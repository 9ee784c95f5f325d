//! perf events: those that drive sampling, counters, and the records that follow processes.

mod encoding;
mod events;
mod machine;
mod pmus;
mod rings;
mod sampling;
mod side_band;
mod tracefs;

pub use encoding::{Encoding, Modes};
pub use events::count_on;
pub use machine::{Machine, TRACEPOINT, Unresolved};
pub use pmus::{FOLDER as PMU_FOLDER, Pmu, Reach};
pub use rings::{Rings, Scope};
pub use sampling::{BpfSampler, Sampled, sample_into_rings, sample_leaves};
pub use side_band::follow_processes;
pub use tracefs::Tracefs;

use perf_event::{Builder, events::Hardware, events::Software};

/// Whether the CPU's own counters can be opened.
pub fn try_hardware_counters() -> std::io::Result<()> {
    Builder::new(Hardware::INSTRUCTIONS).build().map(drop)
}

/// Whether this thread may not even watch its own user-mode code.
pub fn is_refused() -> bool {
    Builder::new(Software::DUMMY).build().is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied)
}
