//! What the tests share.

mod agent;
mod api_server;
mod cgroups;
mod cluster;
mod guest;
mod machine;
mod process;
mod prometheus;
mod results;
mod scene;
mod servers;
mod store;

pub use agent::{Agent, free_address, get};
pub use api_server::ApiServer;
pub use cgroups::Cgroups;
pub use cluster::{Cluster, Isolation};
pub use guest::Guest;
pub use machine::{AS_NOBODY, on_one_cpu, two_cpus, users, users_are_refused};
pub use process::{Background, Outcome, Run, TIMEOUT, await_that};
pub use prometheus::Prometheus;
pub use results::{Metrics, NEARLY_ALL, Parts, Stacks, assert_near};
pub use scene::{NO_TABLES, Scene, copy_libraries, workload};
pub use servers::Server;
pub use store::{FIRST_WINDOW, cpu_file, crowded_store, empty_store};

use std::io::Write;
use std::path::{Path, PathBuf};

pub const SECOND: f64 = 1e9;
/// What an agent logs if it can't count each `connect` on a busy host.
pub const NO_FENTRY: &str = "this kernel doesn't support fentry";

/// Ends the test early if something that it needs is missing: `"root"`, a tool on the path, or a file.
macro_rules! needs {
    ($($need:expr),+) => {
        if $($crate::support::lacks($need))||+ {
            return;
        }
    };
}

pub fn lacks(need: impl AsRef<Path>) -> bool {
    let need = need.as_ref();
    let present = match need.to_str() {
        // `make check` leaves these out on purpose.
        Some("root") if std::env::var_os("TEST_WITHOUT_ROOT").is_some() => return true,
        Some("root") => rustix::process::geteuid().is_root(),
        _ => std::env::split_paths(&std::env::var_os("PATH").unwrap()).any(|folder| folder.join(need).exists()),
    };
    !present && skip(&format!("it needs {}", need.display()))
}

/// Says aloud that the test can't run, which in CI is a failure.
pub fn skip(reason: &str) -> bool {
    assert!(std::env::var_os("CI").is_none(), "this test can't run: {reason}");
    say_skipped(reason);
    true
}

/// For hardware that most machines lack, such as a PMU, which is no failure in CI.
pub fn say_untested(what: &str) {
    say_skipped(&format!("this machine has no {what}"));
}

fn say_skipped(reason: &str) {
    // Not `eprintln!`, which the harness would swallow.
    let notice = format!("SKIPPED {}: {reason}\n", std::thread::current().name().unwrap_or_default());
    std::io::stderr().write_all(notice.as_bytes()).unwrap();
}

/// Something that `make test` puts beside the build.
pub fn prepared(name: &str) -> PathBuf {
    in_checkout("target/test-tools").join(name)
}

pub fn newest_go() -> PathBuf {
    std::env::var_os("TEST_GO").map_or(prepared("go-newest/bin/go"), Into::into)
}

pub fn in_checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}
