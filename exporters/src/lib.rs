//! Windows to the outside. This is the only crate that knows a wire format or a file format.
//!
//! [`pprof`], [`otlp`], [`pyroscope`] and [`metrics`] encode. An [`Outbox`] delivers to one destination. The [`store`]
//! keeps a running agent's windows, and a [`recording`] holds the result of one `sojourn record`.

mod access;
mod code;
mod data_dir;
mod delivery;
mod files;
pub mod http;
mod locations;
pub mod metrics;
pub mod otlp;
pub mod pprof;
mod progress;
pub mod pyroscope;
pub mod recording;
mod split;
pub mod store;
pub mod syscalls;
mod version;

pub use data_dir::DataDir;
pub use delivery::{Outbox, Protocol, Schedule, Transport};
pub use files::Error as FileError;
pub use progress::Progress;

use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use std::io::{Read, Write};

/// The name of a profile's measure as backends take it. Pyroscope refuses a `-`, and parts its type ids with `:`.
fn type_name(profile: &sojourn_model::Profile) -> String {
    sojourn_model::labels::plain(&profile.measure.name)
}

/// Go's names for the periods of its profiles of memory and of blocking. They are part of Pyroscope's type ids.
fn period_type(measure: &sojourn_model::Measure) -> Option<[&'static str; 2]> {
    match (&*measure.name, &*measure.unit) {
        (_, "bytes") => Some(["space", "bytes"]),
        ("delay", _) => Some(["contentions", "count"]),
        _ => None,
    }
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::new(2));
    encoder.write_all(bytes).and_then(|()| encoder.finish()).expect("writing to memory can't fail")
}

/// `None` if it is damaged, or holds more than `limit`.
fn gunzip(bytes: &[u8], limit: usize) -> Option<Vec<u8>> {
    let mut plain = Vec::new();
    GzDecoder::new(bytes).take(limit as u64 + 1).read_to_end(&mut plain).ok().filter(|&length| length <= limit)?;
    Some(plain)
}

/// A gzipped request of our own.
fn unpack(request: &[u8]) -> Option<Vec<u8>> {
    gunzip(request, pprof::MAX_BYTES)
}

#[cfg(test)]
mod testing;
