//! Measures one run, as a whole and in intervals.

use super::ledger::{TimeRecorder, Times};
use crate::commands::events::refused;
use crate::commands::target::{Chosen, Ending, Launcher};
use crate::output::say;
use anyhow::Context;
use sojourn_agent::{Error, Host, Remote, Target};
use sojourn_counting::{ChildUsage, Count, Counters, Outcome, Plan, Snapshot, Watched};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{ffi::OsString, thread};
use tokio::{runtime::Runtime, sync::oneshot};

/// What was measured in a run, or in one of its intervals.
pub struct Run {
    pub elapsed: Duration,
    /// Only where the command is the target.
    pub usage: Option<ChildUsage>,
    pub counts: Vec<Count>,
    pub times: Option<Times>,
}

pub struct Finish {
    pub run: Run,
    pub status: u8,
    /// We were told to stop.
    pub was_signalled: bool,
}

/// Gets each interval, and the time from the start to its end. It answers whether anyone still reads them.
pub type Listener<'a> = &'a mut (dyn FnMut(Duration, Run) -> anyhow::Result<bool> + Send);

/// The state of all counters at one time, and the ledger's cut.
#[derive(Default)]
struct Mark {
    at: Duration,
    snapshot: Snapshot,
    cut: u64,
}

fn cut(remote: Option<&Remote>) -> anyhow::Result<u64> {
    Ok(remote.map_or(Some(0), Remote::cut).ok_or(Error::Crashed)?)
}

impl Mark {
    fn take(at: Duration, counters: &mut Counters<'_>, remote: Option<&Remote>) -> anyhow::Result<Self> {
        Ok(Self { at, snapshot: counters.read().context("cannot read the counters")?, cut: cut(remote)? })
    }
}

/// Takes a mark after each interval and one when `end` tells the run's length, and gives that last one. `pass` gets
/// each with its predecessor.
fn keep_time(
    start: Instant,
    first: Mark,
    interval: Option<Duration>,
    end: &Receiver<Duration>,
    counters: &mut Counters<'_>,
    remote: Option<&Remote>,
    pass: impl Fn(&Mark, &Mark, Vec<Count>),
) -> anyhow::Result<Mark> {
    let mut earlier = first;
    loop {
        // The intervals keep to their grid, however long a reading takes.
        let rest = |length: Duration| {
            Duration::from_nanos_u128(length.as_nanos() - start.elapsed().as_nanos() % length.as_nanos())
        };
        let ended = end.recv_timeout(interval.map_or(Duration::MAX, rest));
        let later = Mark::take(ended.unwrap_or(start.elapsed()).max(earlier.at), counters, remote)?;
        pass(&earlier, &later, counters.counts(&earlier.snapshot, &later.snapshot));
        if ended != Err(RecvTimeoutError::Timeout) {
            return Ok(later);
        }
        earlier = later;
    }
}

pub struct Meter<'a> {
    chosen: &'a Chosen,
    pub plan: &'a Plan,
    target: Target,
    /// Those of `-a`, `-C` or a cgroup that the kernel counts for.
    whole_cpus: Option<Watched>,
    launcher: Launcher,
    host: Host,
    pub ledger: Result<TimeRecorder, String>,
    ending: Option<Ending<'a>>,
    runtime: Runtime,
}

/// `None` for a target that is watched thread by thread.
pub fn whole_cpus(chosen: &Chosen) -> anyhow::Result<Option<Watched>> {
    let cpus = chosen.cpus()?.map_or_else(sojourn_agent::online_cpus, Ok)?;
    let Some(path) = &chosen.cgroup else {
        return Ok((chosen.all_cpus || chosen.cpu.is_some()).then_some(Watched::Cpus(cpus)));
    };
    let watched = Watched::cgroup(path, cpus);
    if watched.is_none() {
        say("warning: the kernel can't count perf events for this cgroup, so its current threads and their children \
             are counted instead");
    }
    Ok(watched)
}

impl<'a> Meter<'a> {
    /// Without a `target`, it is the command.
    pub fn new(
        chosen: &'a Chosen,
        plan: &'a Plan,
        target: Option<Target>,
        whole_cpus: Option<Watched>,
        wants_ledger: bool,
    ) -> anyhow::Result<Self> {
        let launcher = Launcher::new()?;
        let target = target.unwrap_or(Target::LaunchedBy(launcher.tid));
        let ledger = match () {
            () if !wants_ledger => Err("--no-ledger leaves it out".into()),
            () if chosen.cpu.is_some() => Err("-C selects CPUs, and a waiting thread is on no CPU".into()),
            () => TimeRecorder::start(target.clone()),
        };
        let runtime = crate::commands::runtime()?;
        Ok(Self { chosen, plan, target, whole_cpus, launcher, host: Host::read(), ledger, ending: None, runtime })
    }

    pub fn measure(
        &mut self,
        command: &[OsString],
        mut every: Option<(Duration, Listener<'_>)>,
    ) -> anyhow::Result<Finish> {
        let is_command = matches!(self.target, Target::LaunchedBy(_));
        let threads;
        let watched = match &self.whole_cpus {
            Some(watched) => watched,
            None => {
                threads =
                    if is_command { Watched::FromExec(self.launcher.tid) } else { Watched::threads_of(&self.target) };
                &threads
            }
        };
        let mut counters = Counters::open(self.plan, watched, &self.host).map_err(refused)?;
        let remote = self.ledger.as_ref().ok().map(TimeRecorder::remote);
        // Nothing of a command is in the ledger before it runs.
        let first = Mark { cut: cut(remote.as_ref().filter(|_| !is_command))?, ..Mark::default() };
        let (usage, interval) = (ChildUsage::so_far(), every.as_ref().map(|every| every.0));
        counters.start().context("cannot start the counters")?;
        let start = Instant::now();
        let child = command.split_first().map(|(program, rest)| self.launcher.launch(program, rest)).transpose()?;
        let _entered = self.runtime.enter();
        let ending = match &mut self.ending {
            Some(ending) => ending,
            unmade => unmade.insert(Ending::new(self.chosen)?),
        };

        // Waiting for the ledger or for a reader delays neither the next reading nor the clock's stop.
        let ((finish, end), (pass, stretches)) = (mpsc::channel(), mpsc::channel());
        let (reading, remote, mut ledger) = (&mut counters, remote.as_ref(), self.ledger.as_mut().ok());
        let (status, last, times) = thread::scope(|scope| {
            let timing = scope.spawn(move || {
                keep_time(start, first, interval, &end, reading, remote, |earlier, later, counts| {
                    // The other thread tells why it has gone.
                    let _ = pass.send((earlier.at..later.at, earlier.cut..later.cut, counts));
                })
            });
            let (is_read, unread) = oneshot::channel::<()>();
            let listening = scope.spawn(move || {
                let mut is_read = Some(is_read);
                let mut whole = ledger.is_some().then(Times::default);
                for (time, cuts, counts) in stretches {
                    let times = ledger.as_mut().map(|ledger| ledger.between(cuts.start, cuts.end)).transpose()?;
                    whole.iter_mut().zip(&times).for_each(|(whole, part)| whole.add(part));
                    let run = Run { elapsed: time.end - time.start, usage: None, counts, times };
                    if let Some((_, listener)) = &mut every
                        && !listener(time.end, run)?
                    {
                        is_read.take();
                    }
                }
                anyhow::Ok(whole)
            });
            let status = match child {
                Some(child) => self.runtime.block_on(ending.status_of(child)),
                None => {
                    say("counting; stop with Ctrl-C");
                    self.runtime.block_on(async {
                        tokio::select! {
                            () = ending.of_target() => {}
                            _ = unread => {}
                        }
                    });
                    Ok(0)
                }
            };
            let _ = finish.send(start.elapsed());
            (status, timing.join(), listening.join())
        });
        let (status, last, times) = (status?, last.map_err(|_| Error::Crashed)??, times.map_err(|_| Error::Crashed)??);

        let usage = is_command.then(|| ChildUsage::so_far().since(usage));
        let mut counts = counters.counts(&Snapshot::default(), &last.snapshot);
        if let Some(usage) = usage.filter(|_| self.plan.is_user_only) {
            take_switches_from(usage, self.plan, &mut counts);
        }
        let was_signalled = self.runtime.block_on(ending.was_signalled());
        Ok(Finish { run: Run { elapsed: last.at, usage, counts, times }, status, was_signalled })
    }
}

/// An ordinary user may not count the switches, but is told them.
fn take_switches_from(usage: ChildUsage, plan: &Plan, counts: &mut [Count]) {
    for ((event, _), count) in plan.events().zip(counts) {
        if event.is("context-switches") && count.outcome == Outcome::NotSupported {
            count.outcome = Outcome::Counted { value: usage.switches as f64, running_share: 1.0 };
            count.note = Some("from getrusage, which leaves out children that nobody waited for".into());
        }
    }
}
