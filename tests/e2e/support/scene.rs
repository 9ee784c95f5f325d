//! A folder with the binary and the workloads of one test.

use super::{Background, Metrics, Outcome, Run, Stacks};
use rustix::process::Signal;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, process::Command};

/// The flags for a C program without unwind tables.
pub const NO_TABLES: &str = "-fno-asynchronous-unwind-tables -fno-unwind-tables";

pub struct Scene(tempfile::TempDir);

impl Scene {
    /// Any user may use the folder, and finds `sojourn` in it.
    pub fn new() -> Self {
        Self::within(&std::env::temp_dir())
    }

    fn within(folder: &Path) -> Self {
        let scene = Self(tempfile::tempdir_in(folder).unwrap());
        fs::set_permissions(scene.0.path(), fs::Permissions::from_mode(0o777)).unwrap();
        let built = &std::env::var("TEST_PROGRAM").unwrap_or(env!("CARGO_BIN_EXE_sojourn").into());
        let ours = scene.path("sojourn");
        // `cp` and not `fs::copy`: a file that we have open for writing can't be run if another thread forks meanwhile.
        if fs::hard_link(built, &ours).is_err() {
            Command::new("cp").arg(built).arg(ours).run().ok();
        }
        scene
    }

    /// The same on the build's disk, since the temporary folder may be memory.
    pub fn on_disk() -> Self {
        Self::within(Path::new(env!("CARGO_TARGET_TMPDIR")))
    }

    /// With these C workloads, built without frame pointers.
    pub fn with(workloads: &[&str]) -> Self {
        let scene = Self::new();
        workloads.iter().for_each(|name| scene.build("cc", &format!("{name}.c"), name, ""));
        scene
    }

    pub fn build(&self, compiler: &str, source: &str, output: &str, flags: &str) {
        let usual = if compiler == "rustc" { "-O" } else { "-O2 -fomit-frame-pointer -Wall -Wextra -Werror -pthread" };
        let source = workload(source);
        let build = format!("{compiler} {usual} {flags} -o {output} '{}'", source.display());
        // Other builds may read or leave further files in the scene.
        if !flags.is_empty() {
            return drop(self.run(&build).ok());
        }
        let sources =
            fs::read_dir(workload("")).unwrap().map(|file| file.unwrap().metadata().unwrap().modified().unwrap());
        let key = BuildHasherDefault::<DefaultHasher>::new().hash_one((&build, sources.max()));
        let built = format!("'{}/workload-{key:x}'", env!("CARGO_TARGET_TMPDIR"));
        self.run(&format!(
            "cp {built} {output} 2>/dev/null || {{ {build} && cp {output} {built}.$$ && mv {built}.$$ {built}; }}"
        ))
        .ok();
    }

    /// `release` is `oldest` or `newest`. The program gets its source's name.
    pub fn build_go(&self, release: &str, source: &str, flags: &str) {
        let go = super::prepared(&format!("go-{release}/bin/go"));
        self.run(&format!(
            "env -u GOROOT CGO_ENABLED=0 '{}' build {flags} '{}'",
            go.display(),
            workload(source).display()
        ))
        .ok();
    }

    /// Copies a program and its libraries into the folder `image`, at `/app`. Returns a shell line that runs it with a
    /// copy of that as its root, which is gone when it ends.
    pub fn container(&self, image: &str, program: &str, arguments: &str) -> String {
        let libraries = copy_libraries(&format!("./{program}"), image);
        self.run(&format!("mkdir -p root && install -D {program} {image}/app/{program} && {libraries}")).ok();
        let enter = format!("mount -t tmpfs none root && cp -a {image}/. root && exec chroot root /app/{program}");
        format!("unshare --mount sh -c '{enter} {arguments}'")
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    /// Replaces a file in one step, as a reader may come at any time.
    pub fn replace(&self, name: &str, content: &str) {
        self.write("replacement", content);
        fs::rename(self.path("replacement"), self.path(name)).unwrap();
    }

    /// A shell line, with this folder first on its path. Where it is one command, that takes over the shell's pid.
    pub fn shell(&self, line: &str) -> Command {
        let mut command = Command::new("bash");
        command.args(["-c", line]).current_dir(self.0.path());
        for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("SOJOURN_") || name.starts_with("OTEL_"))
        {
            command.env_remove(name);
        }
        command.env("PATH", format!("{}:{}", self.0.path().display(), std::env::var("PATH").unwrap()));
        command
    }

    pub fn run(&self, line: &str) -> Outcome {
        self.shell(line).run()
    }

    #[track_caller]
    pub fn record(&self, options: &str, command: &str) -> Outcome {
        self.run(&format!("sojourn record {options} -- {command}")).ok()
    }

    /// Starts `sojourn record` on something that runs already, and returns once it captures.
    pub fn start_recording(&self, arguments: &str) -> Background {
        self.start_capturing(&format!("sojourn record {arguments}"))
    }

    /// The same for a whole shell line, which may also run `sojourn probe`.
    pub fn start_capturing(&self, line: &str) -> Background {
        let mut recorder = self.shell(line).start();
        recorder.await_words("stop with Ctrl-C");
        recorder
    }

    /// Starts a shell that runs `line` once [`open_gate`](Self::open_gate) is called.
    pub fn start_behind_gate(&self, line: &str) -> Background {
        self.run("[ -p gate ] || mkfifo gate").ok();
        let mut shell = self.shell(&format!("exec 3<>gate; echo waiting; read -r <&3; {line}")).start();
        shell.await_words("waiting");
        shell
    }

    /// Lets one shell go.
    pub fn open_gate(&self) {
        self.write("gate", "\n");
    }

    /// Lets `target` go, and run to its end while `recorder` is stopped. Then that catches up and ends.
    #[track_caller]
    pub fn run_past_stalled(&self, recorder: Background, target: Background) -> Outcome {
        recorder.signal(Signal::STOP);
        self.open_gate();
        let outcome = target.wait().ok();
        recorder.signal(Signal::CONT);
        recorder.wait().ok();
        outcome
    }

    pub fn report(&self, arguments: &str) -> Stacks {
        Stacks::parse(&self.run(&format!("sojourn report --format folded {arguments}")).ok().stdout)
    }

    /// Without the interrupts, which are no part of a workload.
    pub fn cpu(&self) -> Stacks {
        self.report(r#"--type cpu --selector 'service_name!="[interrupt]"'"#)
    }

    pub fn off_cpu(&self, selector: &str) -> Stacks {
        self.report(&format!("--type offcpu --selector '{{{selector}}}'"))
    }

    pub fn wall(&self, selector: &str) -> Stacks {
        self.report(&format!("--type wall --selector '{{{selector}}}'"))
    }

    pub fn table(&self, arguments: &str) -> String {
        self.run(&format!("sojourn report {arguments}")).ok().stdout
    }

    pub fn metrics(&self) -> Metrics {
        Metrics(self.read("sojourn.data/metrics.prom"))
    }

    pub fn manifest(&self) -> serde_json::Value {
        serde_json::from_str(&self.read("sojourn.data/manifest.json")).unwrap()
    }
}

pub fn workload(name: &str) -> PathBuf {
    super::in_checkout("tests/workloads").join(name)
}

/// A shell line that copies the libraries of `programs` into the root filesystem `root`.
pub fn copy_libraries(programs: &str, root: &str) -> String {
    format!("ldd {programs} | grep -o '/[^ ]*\\.so[^ ]*' | sort -u | xargs cp --parents -L -t {root}")
}
