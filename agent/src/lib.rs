//! The pipeline from the kernel to [`Window`](sojourn_model::Window)s. Every command that captures is this with another
//! target and sink.
//!
//! Each stage is a module, and uses only those before it: `drain`, `unwind`, `inspect`, `aggregate`, `symbolize`,
//! `assemble` and `pending`. `pipeline` puts them on their threads, and `agent` starts, stops and replaces that.

mod agent;
mod aggregate;
mod assemble;
mod drain;
mod filter;
mod heap;
mod inspect;
mod pending;
mod pipeline;
pub mod probes;
pub mod replay;
mod symbolize;
mod unwind;

pub use agent::{Agent, Error, Remote, Standby};
pub use pipeline::{Settings, SymbolOptions, host_name};
pub use sojourn_capture::{
    Cgroup, Host, Method, Options, Target, TargetError, host, method, online_cpus, try_hardware_counters,
};
pub use sojourn_debuginfod::Options as DebuginfodOptions;
pub use sojourn_metadata::Options as MetadataOptions;
pub use sojourn_process::is_alive;
pub use symbolize::{CodeCollector, code_of_file};
