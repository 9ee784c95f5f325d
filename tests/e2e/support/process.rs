//! Commands that run to their end, and ones that run beside the test.

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use std::os::unix::{fs::FileExt, process::CommandExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fs::File, thread::sleep};

/// Only so that a broken test ends.
pub const TIMEOUT: Duration = Duration::from_secs(150);

pub fn await_that(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < TIMEOUT, "gave up waiting until {what}");
        sleep(Duration::from_millis(20));
    }
}

fn stolen_so_far() -> f64 {
    let ticks: f64 = std::fs::read_to_string("/proc/stat").unwrap().split_whitespace().nth(8).unwrap().parse().unwrap();
    ticks * super::SECOND / rustix::param::clock_ticks_per_second() as f64
}

#[derive(Debug, Default)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    /// Nanoseconds that a hypervisor took from this machine's CPUs meanwhile.
    pub stolen: f64,
}

impl Outcome {
    /// For the figures of a workload that still runs, or that ran elsewhere.
    pub fn printed(stdout: String) -> Self {
        Self { stdout, ..Self::default() }
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn fails(&self, code: i32, words: &str) {
        assert!(self.code == Some(code) && self.stderr.contains(words), "expected {code} and {words:?} in {self:#?}");
    }

    /// Compares sampled time with the workloads' own CPU clocks. Those stop while a hypervisor has the CPU, and the
    /// sampling clock doesn't, so samples may exceed them by the stolen time too.
    #[track_caller]
    pub fn assert_sampled(&self, sampled: f64, tolerance: f64) {
        let (used, stolen) = (self.figure("cpu_ns"), self.stolen);
        println!("sampled {sampled}, used {used}, stolen {stolen}");
        let allowed = used * (1.0 - tolerance)..=used * (1.0 + tolerance) + stolen;
        assert!(allowed.contains(&sampled), "{sampled} ns were sampled, not {allowed:?}");
    }

    /// The sum of what workloads printed under `name`.
    #[track_caller]
    pub fn figure(&self, name: &str) -> f64 {
        let figures = self.stdout.lines().filter_map(|line| line.strip_prefix(name)?.trim().parse::<f64>().ok());
        figures.reduce(|sum, figure| sum + figure).unwrap_or_else(|| panic!("no {name} in {self:#?}"))
    }
}

pub trait Run {
    fn start(&mut self) -> Background;

    fn run(&mut self) -> Outcome {
        self.start().wait()
    }
}

impl Run for Command {
    fn start(&mut self) -> Background {
        let [stdout, stderr] = [(); 2]
            .map(|()| File::options().read(true).append(true).open(tempfile::NamedTempFile::new().unwrap()).unwrap());
        self.stdin(Stdio::null())
            .stdout(stdout.try_clone().unwrap())
            .stderr(stderr.try_clone().unwrap())
            .process_group(0);
        let stolen_before = stolen_so_far();
        let child = self.spawn().unwrap_or_else(|error| panic!("cannot start {self:?}: {error}"));
        Background { child, stdout, stderr, stolen_before }
    }
}

/// Its process group ends when it is dropped.
pub struct Background {
    child: Child,
    stdout: File,
    stderr: File,
    stolen_before: f64,
}

fn content(file: &File) -> String {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

impl Background {
    pub fn pid(&self) -> String {
        self.child.id().to_string()
    }

    /// Its resident memory that no file backs.
    pub fn anonymous_kib(&self) -> u64 {
        let process = procfs::process::Process::new(Pid::from_child(&self.child).as_raw_nonzero().get()).unwrap();
        process.status().unwrap().rssanon.unwrap()
    }

    pub fn stdout(&self) -> String {
        content(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        content(&self.stderr)
    }

    /// Waits for `words` on either output, and gives the rest of their line.
    pub fn await_words(&mut self, words: &str) -> String {
        let mut rest = None;
        await_that(words, || {
            let ended = self.child.try_wait().unwrap().is_some();
            let output = content(&self.stdout) + &content(&self.stderr);
            rest = output.split_once(words).and_then(|(_, rest)| Some(rest.split_once('\n')?.0.to_owned()));
            assert!(rest.is_some() || !ended, "it ended without saying {words:?}:\n{output}");
            rest.is_some()
        });
        rest.unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn wait(mut self) -> Outcome {
        await_that("the command ends", || self.child.try_wait().unwrap().is_some());
        self.wait_without_limit()
    }

    pub fn wait_without_limit(mut self) -> Outcome {
        Outcome {
            code: self.child.wait().unwrap().code(),
            stdout: content(&self.stdout),
            stderr: content(&self.stderr),
            stolen: stolen_so_far() - self.stolen_before,
        }
    }

    pub fn wait_for_status(mut self) -> ExitStatus {
        await_that("the command ends", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }

    pub fn terminate(self) -> Outcome {
        self.signal(Signal::TERM);
        self.wait()
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        // Once it has been waited for, its id may be another's.
        if self.child.try_wait().unwrap().is_none() {
            kill_process_group(Pid::from_child(&self.child), Signal::KILL).unwrap();
            self.child.wait().unwrap();
        }
    }
}
