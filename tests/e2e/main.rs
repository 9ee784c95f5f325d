//! Runs the real binary on the real kernel, against programs whose answers are known.
//!
//! Most tests need root and some tools; `make test` sees to both. Each profiles only processes that it started.
#![allow(clippy::unwrap_used, reason = "a helper's panic fails its test, as it should")]

#[macro_use]
mod support;

mod agent;
mod arm64;
mod backends;
mod bounds;
mod budget;
mod busy;
mod commands;
mod corpus;
mod cpu;
mod delivery;
mod disk;
mod doctor;
mod events;
mod findings;
mod guest;
mod investigation;
mod kubernetes;
mod labels;
mod ledger;
mod limits;
mod list;
mod listener;
mod memory;
mod old_kernel;
mod opt_out;
mod page;
mod probes;
mod proxies;
mod pyroscope;
mod reload;
mod rules;
mod runtimes;
mod secrets;
mod service;
mod soak;
mod spans;
mod stat;
mod syscalls;
mod tail;
mod targets;
mod tasks;
mod upsets;
mod waits;
mod wakers;
