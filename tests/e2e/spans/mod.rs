//! Samples that are linked to spans.

mod publishers;
mod services;

pub use publishers::span;
