//! The static binary for arm64, in a guest of Debian's kernel for that machine. `make test-arm64` prepares and runs these.

mod counters;
mod go;
mod image;
mod native;
mod probes;
mod runtimes;
mod spans;

use crate::support::*;

const GCC: &str = "aarch64-linux-gnu-gcc";

/// With these C programs in the guest's `/bin`.
fn scene(programs: &[&str]) -> Scene {
    let scene = Scene::new();
    scene.run("mkdir -p root/bin").ok();
    programs.iter().for_each(|name| scene.build(GCC, &format!("{name}.c"), &format!("root/bin/{name}"), "-g"));
    scene
}

fn build_go(scene: &Scene, release: &str, source: &str, output: &str, flags: &str) {
    let (go, source) = (prepared(&format!("go-{release}/bin/go")), workload(source));
    let build = format!("'{}' build {flags} -o root/bin/{output} '{}'", go.display(), source.display());
    scene.run(&format!("env -u GOROOT CGO_ENABLED=0 GOARCH=arm64 {build}")).ok();
}
