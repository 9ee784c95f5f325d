//! Compiles the BPF programs with clang, against a header written from `sojourn-abi`.

use std::{env, fs, path::PathBuf, process::Command, process::ExitCode};

const CURE: &str = "Sojourn's BPF programs need clang 14 or newer and libbpf's headers. \
    On Debian or Ubuntu, run: apt-get install clang libbpf-dev";

fn compile() -> Result<(), String> {
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is unset")?);
    fs::write(out.join("abi.h"), sojourn_abi::header()).map_err(|error| format!("cannot write abi.h: {error}"))?;
    let clang = env::var("CLANG").unwrap_or_else(|_| "clang".into());
    let machine = env::var("CARGO_CFG_TARGET_ARCH").map_err(|_| "CARGO_CFG_TARGET_ARCH is unset")?;
    let status = Command::new(&clang)
        .args(["-target", "bpf", "-mcpu=v3", "-O2", "-g", "-Wall", "-Wextra", "-fdebug-compilation-dir=.", "-I"])
        .arg(&out)
        .arg(format!("-fdebug-prefix-map={}=.", out.display()))
        .args((machine == "aarch64").then_some("-DARM64"))
        .args(["-c", "bpf/sojourn.bpf.c", "-o"])
        .arg(out.join("sojourn.bpf.o"))
        .status()
        .map_err(|error| format!("cannot run {clang}: {error}"))?;
    status.success().then_some(()).ok_or_else(|| format!("{clang} failed: {status}"))
}

fn main() -> ExitCode {
    println!("cargo::rerun-if-changed=bpf");
    println!("cargo::rerun-if-env-changed=CLANG");
    match compile() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}\n  {CURE}");
            ExitCode::FAILURE
        }
    }
}
