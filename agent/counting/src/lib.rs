//! This machine's perf events: which there are, and counting them for a target.
//!
//! A [`Plan`] holds events that the capture crate has resolved. [`Counters`] opens it, and gives [`Count`]s.

pub mod catalog;
mod choice;
mod counters;
mod plan;
mod ratios;
mod reading;
pub mod topdown;
mod usage;
mod watched;

pub use choice::{Refusal, Sampleable, choose, sampleable};
pub use counters::{Counters, Snapshot};
pub use plan::Plan;
pub use ratios::{Ratio, ratio};
pub use reading::{Count, Outcome};
pub use sojourn_capture::extra_events::Machine;
pub use usage::ChildUsage;
pub use watched::Watched;

#[cfg(test)]
mod tests;
