//! One module for each command, and what those that capture share.

pub mod annotate;
pub mod config;
pub mod diff;
pub mod doctor;
mod events;
pub mod labels;
pub mod list;
mod local_agent;
pub mod probe;
mod query;
pub mod record;
pub mod report;
pub mod run;
mod source_text;
pub mod stat;
mod target;
pub mod top;
mod whole;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sojourn_agent::{
    Cgroup, DebuginfodOptions, MetadataOptions, Options, Settings, SymbolOptions, Target, TargetError, probes::Wanted,
};
use sojourn_config::Config;
use sojourn_model::{Signal, Status};
use std::path::{Path, PathBuf};

const NANOS_PER_SECOND: u64 = 1_000_000_000;

fn capture_options(config: &Config, target: Target) -> Options {
    Options {
        target,
        signals: config.signals,
        period_nanos: NANOS_PER_SECOND / u64::from(config.frequency),
        cpus: None,
        user_memory: config.user_memory,
        wait_stacks_per_second: config.wait_stacks_per_second,
        wakers: config.wakers,
        subjects: config.subjects,
        events: config.events.clone(),
        counters: config.counters.clone(),
        budget: config.budget,
        may_exclude: false,
        frame_pointers_only: false,
        probes: Wanted::of_allocations(config.java_allocations && config.signals.contains(Signal::Memory)),
        replaces: None,
    }
}

/// Most virtual machines lack the counters that are asked for by default, which is no cause for a warning.
fn is_unexpected(status: &Status, config: &Config) -> bool {
    status.name != "counters" || config.counters != Config::default().counters
}

fn symbol_options(config: &Config, data_dir: Option<PathBuf>) -> SymbolOptions {
    // `/tmp` comes last, as it is often memory.
    let temporary = self::config::variable("TMPDIR").into_iter().chain(["/var/tmp".into(), "/tmp".into()]);
    SymbolOptions {
        scratch: data_dir.into_iter().chain(temporary.map(PathBuf::from)).collect(),
        debuginfod: DebuginfodOptions {
            servers: config.symbols.debuginfod_urls.clone(),
            folder: config.cache_dir(rustix::process::geteuid().is_root(), self::config::variable),
            max_bytes: config.symbols.cache_bytes,
        },
        code: None,
        runtimes: config.symbols.runtimes,
    }
}

/// `data_dir` is that of an agent that runs for good.
fn agent_settings(config: &Config, data_dir: Option<PathBuf>) -> Settings {
    Settings {
        symbols: symbol_options(config, data_dir.clone()),
        idle: config.idle.clone(),
        rules: config.rules.clone(),
        interval: config.interval,
        sheds: data_dir.is_some(),
        metadata: MetadataOptions {
            kubernetes: config.kubernetes.clone(),
            container_dirs: config.container_dirs.clone(),
            data_dir,
            needs_all: false,
        },
    }
}

fn target(pids: &[u32], cgroup: Option<&Path>) -> Result<Target, TargetError> {
    match cgroup {
        Some(path) => Cgroup::find(path).map(Target::Cgroup),
        None if pids.is_empty() => Ok(Target::Everything),
        None => Target::processes(pids.into()),
    }
}

/// Each binary in use holds a descriptor, and so does each CPU, which can pass the usual soft limit of 1,024.
fn raise_descriptor_limit() {
    let most = getrlimit(Resource::Nofile).maximum;
    // If it fails, whatever runs out of descriptors says so.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
}

/// Signals and sockets need only one thread.
fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().thread_name("sojourn-http").build()
}
