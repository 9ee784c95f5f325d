//! Tells profilers which OpenTelemetry span each thread is in, and which service the process is.
//!
//! It publishes the process context of OTEP 4719 and the thread context of OTEP 4947. The program's build script must
//! export the symbol `otel_thread_ctx_v1`, as the README shows.

#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
mod linux;

use opentelemetry::{Key, Value};
use std::io;

/// Publishes `resource`, and from now on the span of every `Context` that becomes current on a thread.
///
/// Call it again when the resource changes, and in the child of a `fork`. It takes the place of `opentelemetry`'s one
/// context observer, so threads publish nothing if another was set before.
///
/// # Errors
///
/// If the kernel gives no memory that a profiler could find, and on any system but Linux on x86-64 or arm64. The program
/// can go on as before.
pub fn publish<'a>(resource: impl IntoIterator<Item = (&'a Key, &'a Value)>) -> io::Result<()> {
    std::cfg_select! {
        all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")) => { linux::publish(resource) }
        _ => {
            drop(resource);
            Err(io::ErrorKind::Unsupported.into())
        }
    }
}
