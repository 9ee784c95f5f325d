//! The thread that keeps probes attached. It follows the files that come and go, and the budget.
//!
//! Reading a file's symbols, and attaching, can take seconds. So none of it is done where the rings are drained.

mod allowance;
mod files;
mod listing;
mod parameters;
mod plans;
mod probe;

pub use listing::{Listed, list};
pub use sojourn_capture::probes::{Argument, Location, Wanted};

use files::FileName;
use parking_lot::{Mutex, MutexGuard};
use probe::Probe;
use sojourn_binary::Files;
use sojourn_capture::probes::{Attacher, Started};
use sojourn_capture::{Options, Target};
use sojourn_model::{Region, probe::ProbeState};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, mem::take};

const ROUND: Duration = Duration::from_millis(250);
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);
const MAX_NEWS: usize = 1024;

#[derive(Default)]
struct Notices {
    states: Vec<ProbeState>,
    names: Vec<FileName>,
    /// Some mappings went untold, so all must be read again.
    is_behind: bool,
}

/// What the thread and the rest of the agent tell each other.
#[derive(Clone, Default)]
pub(crate) struct ProbeStatuses(Arc<Mutex<Notices>>);

impl ProbeStatuses {
    fn lock(&self) -> MutexGuard<'_, Notices> {
        self.0.lock()
    }

    pub fn states(&self) -> Vec<ProbeState> {
        self.lock().states.clone()
    }
}

/// Detaches every probe when it is dropped.
pub(crate) struct Prober {
    news: Option<SyncSender<(u32, Region)>>,
    statuses: ProbeStatuses,
    thread: Option<JoinHandle<()>>,
}

struct Supervisor {
    probes: Vec<Probe>,
    attacher: Attacher,
    files: Files,
    target: Target,
    /// What the targets run is known, so a file of that name which only others run is spared the breakpoints.
    is_narrow: bool,
    only_in: Vec<u32>,
    statuses: ProbeStatuses,
}

impl Prober {
    /// Returns once all that can be attached now is. `started` is capture's word, or why that has none.
    pub fn start(
        started: Result<Started, String>,
        options: &Options,
        files: &Files,
        statuses: ProbeStatuses,
    ) -> io::Result<Self> {
        let specs = options.probes.specs.iter().enumerate();
        let Started { attacher, outcomes } = match started {
            Ok(started) => started,
            Err(problem) => {
                let failed = |(nth, spec)| Probe::new(nth, spec, Err(problem.clone()), None).state(None);
                statuses.lock().states = specs.map(failed).collect();
                return Ok(Self { news: None, statuses, thread: None });
            }
        };
        let cpus = sojourn_capture::online_cpus()?.len() as f64;
        let rate = options.budget.map(|share| share * cpus / outcomes.len() as f64);
        let mut supervisor = Supervisor {
            probes: specs.zip(outcomes).map(|((nth, spec), outcome)| Probe::new(nth, spec, outcome, rate)).collect(),
            attacher,
            files: files.clone(),
            target: match &options.target {
                Target::LaunchedBy(_) => Target::Processes(vec![std::process::id()]),
                other => other.clone(),
            },
            is_narrow: matches!(options.target, Target::Processes(_) | Target::Threads(_) | Target::Cgroup(_)),
            only_in: options.probes.only_in.clone(),
            statuses: statuses.clone(),
        };
        supervisor.survey(false);
        supervisor.adopt_own_files();
        supervisor.publish();
        let (news, inbox) = mpsc::sync_channel(MAX_NEWS);
        let thread = thread::Builder::new().name("sojourn-probes".into()).spawn(move || supervisor.run(&inbox))?;
        Ok(Self { news: Some(news), statuses, thread: Some(thread) })
    }

    /// Tells it of code that any process has mapped.
    pub fn notice(&self, pid: u32, region: &Region) {
        let mut notices = self.statuses.lock();
        if let Some(news) = self.news.as_ref().filter(|_| notices.names.iter().any(|name| name.matches(&region.path))) {
            notices.is_behind |= news.try_send((pid, region.clone())).is_err();
        }
    }

    pub fn notice_gap(&self) {
        self.statuses.lock().is_behind = true;
    }
}

impl Drop for Prober {
    fn drop(&mut self) {
        self.news = None;
        if self.thread.take().is_some_and(|thread| thread.join().is_err()) {
            tracing::warn!("the thread that attaches probes has crashed");
        }
    }
}

impl Supervisor {
    fn run(mut self, inbox: &Receiver<(u32, Region)>) {
        let (mut last_round, mut last_sweep) = (Instant::now(), Instant::now());
        loop {
            match inbox.recv_timeout(ROUND.saturating_sub(last_round.elapsed())) {
                Ok((pid, region)) => self.offer(pid, &region, None, true),
                Err(RecvTimeoutError::Disconnected) => return self.publish(),
                Err(RecvTimeoutError::Timeout) => {}
            }
            if last_round.elapsed() < ROUND {
                continue;
            }
            let (passed, mut has_left_a_file) = (last_round.elapsed(), false);
            last_round += passed;
            for probe in &mut self.probes {
                has_left_a_file |= probe.leave_changed_files();
                probe.keep_budget(&mut self.attacher, passed, &self.only_in);
            }
            self.statuses.lock().is_behind |= has_left_a_file;
            if has_left_a_file || last_sweep.elapsed() >= SWEEP_INTERVAL {
                self.sweep();
                last_sweep = Instant::now();
            }
            self.publish();
        }
    }

    fn sweep(&mut self) {
        self.probes.iter_mut().for_each(Probe::look_up_name);
        self.adopt_own_files();
        let unused = self.probes.iter_mut().filter_map(|probe| probe.has_unused_file().then_some(())).count();
        // A child that a known process forked has mapped nothing, so only a survey finds it.
        let is_behind = take(&mut self.statuses.lock().is_behind);
        if is_behind || unused > 0 {
            self.survey(true);
        }
        self.probes.iter_mut().for_each(Probe::leave_unused_files);
    }

    fn targets(&self) -> Vec<u32> {
        let mut pids = if self.only_in.is_empty() { self.target.present_processes() } else { self.only_in.clone() };
        pids.retain(|&pid| pid != std::process::id());
        pids
    }

    fn survey(&mut self, is_late: bool) {
        let targets = if self.probes.iter().any(|probe| probe.file_name.is_some()) { self.targets() } else { return };
        for &pid in &targets {
            for region in files::mapped(&self.files, pid) {
                self.offer(pid, &region, Some(&targets), is_late);
            }
        }
    }

    fn offer(&mut self, pid: u32, region: &Region, targets: Option<&[u32]>, is_late: bool) {
        for nth in 0..self.probes.len() {
            let probe = &mut self.probes[nth];
            if !probe.file_name.as_ref().is_some_and(|it| it.matches(&region.path)) || probe.knows(region.inode, pid) {
                continue;
            }
            if targets.is_none() && !self.target.admits(pid) && !self.targets().contains(&pid) {
                return;
            }
            let Some(binary) = self.files.open(pid, region).wait().flatten() else { return };
            let probe = &mut self.probes[nth];
            if probe.adopt(&mut self.attacher, region.inode, binary, Some(pid), &self.only_in) && is_late {
                probe.note_late_file();
            }
        }
    }

    fn adopt_own_files(&mut self) {
        for probe in &mut self.probes {
            let own = probe.file_name.as_ref().and_then(|name| name.open_own(&self.files));
            if let Some((inode, binary)) = own.filter(|file| !self.is_narrow || !probe.has_only_other_files(file)) {
                probe.adopt(&mut self.attacher, inode, binary, None, &self.only_in);
            }
        }
    }

    fn publish(&self) {
        let states: Vec<_> = self.probes.iter().map(|probe| probe.state(Some(&self.attacher))).collect();
        let mut notices = self.statuses.lock();
        notices.names = self.probes.iter().filter_map(|probe| probe.file_name.clone()).collect();
        let before = std::mem::replace(&mut notices.states, states.clone());
        drop(notices);
        for (_, now) in before.iter().zip(&states).filter(|(before, now)| before.status.state != now.status.state) {
            tracing::info!("the probe {}: {}", now.name, now.status.reason);
        }
    }
}
