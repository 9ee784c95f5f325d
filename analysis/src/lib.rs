//! Profiles to answers. Everything here is pure, and serves the commands and the HTTP routes alike.

pub mod annotation;
mod catalog;
pub mod diff;
pub mod findings;
mod flame;
pub mod folded;
mod header;
pub mod own;
pub mod page;
pub mod perf_script;
pub mod pgo;
mod selector;
pub mod statistics;
pub mod syscalls;
mod table;
pub mod tail;
#[cfg(test)]
mod testing;
mod time;
pub mod top;
mod tree;
pub mod waits;
mod wakeups;
mod wall;

pub use catalog::Catalog;
pub use flame::{differential_flame_graph, flame_graph};
pub use header::warning;
pub use selector::{Selector, Watched, label_named};
pub use table::{Column, Table};
pub use time::{describe_span, parse_span};
pub use tree::{Order, Tree};
pub use wall::{parts_of, put_together};

/// A weight for people: `1.50 s` for time, `2.5 MiB` for memory, and the bare number with its unit otherwise.
pub fn describe_weight(weight: u64, measure: &sojourn_model::Measure) -> String {
    match weight {
        1024.. if &*measure.unit == sojourn_model::Measure::BYTES => describe_bytes(weight),
        _ if !measure.is_time() => format!("{} {}", measure.decimal(weight), measure.plain_unit().0),
        ..1000 => format!("{weight} ns"),
        1000..1_000_000 => format!("{:.1} µs", weight as f64 / 1e3),
        1_000_000..1_000_000_000 => format!("{:.1} ms", weight as f64 / 1e6),
        _ => format!("{:.2} s", weight as f64 / 1e9),
    }
}

/// As in perf: `[k] name` for the kernel, and `[.] name` otherwise.
fn describe_symbol(name: &str, is_kernel: bool) -> String {
    format!("[{}] {name}", if is_kernel { 'k' } else { '.' })
}

pub fn describe_bytes(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string()
}

fn describe_nanos(nanos: u64) -> String {
    describe_weight(nanos, &sojourn_model::ProfileKind::Wall.measure())
}

/// Its service, and the start of its container's id.
fn describe_workload(labels: &sojourn_model::Labels) -> String {
    let service = labels.get(sojourn_model::labels::SERVICE_NAME).unwrap_or("-");
    labels.get(sojourn_model::labels::CONTAINER_ID).map_or(service.into(), |id| format!("{service} ({id:.12})"))
}
