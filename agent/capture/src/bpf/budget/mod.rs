//! The thread that keeps the agent within its budget. It does nothing else, so that a time slice ends on time.

mod plan;
mod probe;

pub use probe::{Added, time_call};

use super::{Error, control::SharedControl, hooks::Hooks, lock, programs::Set};
use crate::abi::{
    Control, METER_RESUMES, METER_SAMPLES, METER_STACKS, METER_SWITCHES, METER_SYSCALLS, METER_WAKEUPS, METERS,
};
use aya::maps::{MapData, RingBuf};
use plan::{PARTS, Planner, Round};
use probe::Probe;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::time::ClockId;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::{io, mem::offset_of, ops::ControlFlow, os::fd::OwnedFd, time::Duration};

const SECOND: f64 = 1e9;
/// Many slices estimate a count best, but each takes this thread's time to attach.
const USUAL_ROUND: f64 = 0.6 * SECOND;
/// Attaching takes longer with many threads and CPUs. Rounds grow, up to the longest, to keep that to this part of
/// the budget.
const FOR_ATTACHING: f64 = 0.4;
const LONGEST_ROUND: f64 = 5.0 * SECOND;

/// What the thread works with.
pub struct Setting {
    pub limit: f64,
    pub cpus: usize,
    pub hooks: Arc<Mutex<Hooks>>,
    pub control: Arc<SharedControl>,
    pub alarms: RingBuf<MapData>,
    /// Wakes the capturing thread.
    pub bell: Arc<OwnedFd>,
}

pub struct Budget {
    /// The programs must know the thread before it starts its work.
    pub tid: u32,
    setting: Option<mpsc::Sender<Setting>>,
    stop: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

pub fn new_bell() -> io::Result<Arc<OwnedFd>> {
    Ok(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?.into())
}

fn ring(bell: &OwnedFd) {
    // This fails only if the bell was rung 2^64 times and never heard.
    let _ = rustix::io::write(bell, &1u64.to_ne_bytes());
}

impl Budget {
    pub fn spawn() -> io::Result<Self> {
        let ((announce, tid), (setting, begin), stop) = (mpsc::channel(), mpsc::channel(), new_bell()?);
        let stopped = stop.clone();
        let thread = thread::Builder::new().name("sojourn-budget".into()).spawn(move || {
            let _ = announce.send(rustix::thread::gettid().as_raw_pid() as u32);
            if let Some(Err(error)) = begin.recv().ok().map(|setting| Keeper::new(setting, stopped).run()) {
                tracing::error!("the budget is no longer kept: {error}");
            }
        })?;
        Ok(Self { tid: tid.recv().map_err(io::Error::other)?, setting: Some(setting), stop, thread: Some(thread) })
    }

    pub fn begin(&mut self, setting: Setting) {
        setting.control.set(offset_of!(Control, alarm_ns), (setting.limit * plan::BURST) as u64);
        self.setting.take().map(|thread| thread.send(setting).is_ok());
    }
}

impl Drop for Budget {
    fn drop(&mut self) {
        self.setting = None;
        ring(&self.stop);
        self.thread.take().map(JoinHandle::join);
    }
}

/// Running totals, whose growth is a [`Round`].
struct Totals {
    time: u64,
    meters: [Vec<u64>; METERS],
    switches: Vec<u64>,
    closed: [u64; 3],
    unwinding: [u64; 2],
    threads: u64,
    own_thread: u64,
}

struct Keeper {
    setting: Setting,
    stop: Arc<OwnedFd>,
    planner: Planner,
    alarms: [bool; PARTS],
    probe: Probe,
    /// What this thread has lately taken for a round.
    attaching: f64,
    /// The calls' share when the capturing thread was last asked to take stock.
    share_at_stock: f64,
    /// Without the kernel's notes on each thread, the time between two slices couldn't be told apart.
    can_slice_waits: bool,
}

impl Keeper {
    fn new(setting: Setting, stop: Arc<OwnedFd>) -> Self {
        let planner = Planner::new(setting.limit, setting.cpus);
        let can_slice_waits = std::fs::exists("/proc/self/schedstat").unwrap_or(false);
        Self {
            setting,
            stop,
            planner,
            alarms: [false; PARTS],
            probe: Probe::default(),
            attaching: 0.0,
            share_at_stock: 1.0,
            can_slice_waits,
        }
    }

    fn totals(&self) -> Result<Totals, Error> {
        let (hooks, time) = (lock(&self.setting.hooks), crate::now());
        Ok(Totals {
            time,
            meters: hooks.read_meters()?,
            switches: hooks.switches()?,
            closed: [hooks.waits, hooks.calls, hooks.wakeups].map(|gate| gate.closed_nanos(time)),
            unwinding: hooks.unwinding_nanos,
            threads: crate::read_clock(ClockId::ProcessCPUTime),
            own_thread: crate::read_clock(ClockId::ThreadCPUTime),
        })
    }

    fn run(mut self) -> Result<(), Error> {
        let mut before = self.totals()?;
        for round in 1.. {
            self.setting.control.set(offset_of!(Control, round), round);
            if self.run_round() == ControlFlow::Break(End::Stop) {
                break;
            }
            lock(&self.setting.hooks).end_round();
            let after = self.totals()?;
            let round = self.round_between(&before, &after);
            self.attaching += ((after.own_thread - before.own_thread) as f64 - self.attaching) / 4.0;
            let by_cpu = round.kernel[METER_SYSCALLS].iter().enumerate().filter(|(_, cost)| **cost > 0.0);
            self.probe.cpu = by_cpu.max_by(|a, b| a.1.total_cmp(b.1)).map_or(self.probe.cpu, |(cpu, _)| cpu);
            self.planner.plan(&round);
            self.apply(&round);
            before = after;
        }
        Ok(())
    }

    fn thinning(&self) -> f64 {
        self.planner.shares[METER_SAMPLES].recip().ceil()
    }

    fn round_between(&mut self, before: &Totals, after: &Totals) -> Round {
        let grown = |before: u64, after: u64| after.saturating_sub(before) as f64;
        let nanos = grown(before.time, after.time).max(1.0);
        let by_cpu = |meter: usize| {
            before.meters[meter].iter().zip(&after.meters[meter]).map(|(&old, &new)| grown(old, new)).collect()
        };
        let mut round = Round {
            nanos,
            kernel: std::array::from_fn(by_cpu),
            threads: grown(before.threads, after.threads),
            alarms: std::mem::take(&mut self.alarms),
            ..Round::default()
        };
        round.active[METER_SAMPLES] = nanos / self.thinning();
        round.active[METER_STACKS] = nanos * self.planner.shares[METER_STACKS];
        for (at, sliced) in [METER_SWITCHES, METER_SYSCALLS, METER_WAKEUPS].into_iter().enumerate() {
            round.active[sliced] = nanos - grown(before.closed[at], after.closed[at]);
        }
        for (at, unwound) in [METER_SAMPLES, METER_STACKS].into_iter().enumerate() {
            round.unwinding[unwound] = grown(before.unwinding[at], after.unwinding[at]);
        }
        let runs = before.switches.iter().zip(&after.switches).map(|(&old, &new)| grown(old, new));
        round.most_switches = runs.fold(0.0, f64::max);
        let resumes = std::mem::take(&mut round.kernel[METER_RESUMES]);
        round.kernel[METER_SWITCHES].iter_mut().zip(resumes).for_each(|(cost, more)| *cost += more);
        round
    }

    fn apply(&mut self, round: &Round) {
        let mut hooks = lock(&self.setting.hooks);
        hooks.thinned_nanos += (round.nanos - round.active[METER_SAMPLES]) as u64;
        self.setting.control.set(offset_of!(Control, thinning), self.thinning() as u64);
        let shares = &mut self.planner.shares;
        if !self.can_slice_waits || !hooks.programs.has(Set::Waits) {
            shares[METER_SWITCHES] = 1.0;
            shares[METER_WAKEUPS] = 1.0;
        }
        hooks.wakeups.share = shares[METER_WAKEUPS];
        if !hooks.programs.has(Set::Tally) {
            shares[METER_SYSCALLS] = 1.0;
        }
        let share = shares[METER_SYSCALLS];
        (hooks.stack_share, hooks.waits.share, hooks.calls.share) =
            (shares[METER_STACKS], shares[METER_SWITCHES], share);
        if (share < 1.0) != (self.share_at_stock < 1.0) || !(0.33..3.0).contains(&(share / self.share_at_stock)) {
            (self.share_at_stock, hooks.wants_stock) = (share, true);
            hooks.pause_calls();
            ring(&self.setting.bell);
        }
    }

    /// The slices of waits and of wakeups open a round. A tally and the calls' slice end it, so that none slows what another sees.
    fn run_round(&mut self) -> ControlFlow<End> {
        let [waits, calls] = [METER_SWITCHES, METER_SYSCALLS].map(|part| self.planner.shares[part]);
        let wakeups = self.planner.shares[METER_WAKEUPS].min(waits);
        let length = (self.attaching / (FOR_ATTACHING * self.setting.limit)).clamp(USUAL_ROUND, LONGEST_ROUND);
        // Of no fixed length, so that it can't fall in step with a workload's timer.
        let length = length * (0.5 + fastrand::f64());

        lock(&self.setting.hooks).want_calls(calls == 1.0);
        lock(&self.setting.hooks).want_waits(true);
        lock(&self.setting.hooks).want_wakeups(true);
        let mut steps = vec![(1.0, Step::End)];
        steps.extend((waits < 1.0).then_some((waits, Step::CloseWaits)));
        steps.extend((wakeups < 1.0).then_some((wakeups, Step::CloseWakeups)));
        if calls < 1.0 {
            steps.extend([((1.0 - 2.0 * calls).max(0.0), Step::Tally), (1.0 - calls, Step::OpenCalls)]);
        }
        steps.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (mut last, mut bare) = (0.0, None);
        for (at, step) in steps {
            // From now, as a step can take longer than a slice.
            self.sleep_until(crate::now() + ((at - std::mem::replace(&mut last, at)) * length) as u64)?;
            if let Step::Tally = step {
                bare = Some(self.probe.time_call());
            }
            let hooks = || lock(&self.setting.hooks);
            // Going to that CPU at both ends of the tally also brings its clocks up to date.
            let mut probe = |bare: Option<f64>| {
                let times = bare.map(|bare| (bare, self.probe.time_call()));
                times.into_iter().for_each(|(bare, tallied)| hooks().added.note(bare, tallied));
            };
            match step {
                Step::CloseWaits => hooks().want_waits(false),
                Step::CloseWakeups => hooks().want_wakeups(false),
                Step::Tally => {
                    bare = bare.filter(|_| hooks().begin_tally());
                    probe(bare);
                }
                Step::OpenCalls => {
                    probe(bare);
                    hooks().end_tally();
                    hooks().want_calls(true);
                }
                Step::End => {}
            }
        }
        ControlFlow::Continue(())
    }

    fn sleep_until(&mut self, time: u64) -> ControlFlow<End> {
        loop {
            let left = Duration::from_nanos(time.saturating_sub(crate::now()));
            let mut sources =
                [PollFd::new(&self.stop, PollFlags::IN), PollFd::new(&self.setting.alarms, PollFlags::IN)];
            // After an interruption we look again.
            let _ = poll(&mut sources, Some(&Timespec::try_from(left).unwrap_or_default()));
            if !sources[0].revents().is_empty() {
                return ControlFlow::Break(End::Stop);
            }
            while let Some(alarm) = self.setting.alarms.next() {
                let meter = alarm.first_chunk().map(|&meter| u32::from_ne_bytes(meter) as usize);
                meter.and_then(|meter| self.alarms.get_mut(meter)).into_iter().for_each(|alarm| *alarm = true);
            }
            if self.alarms.contains(&true) {
                return ControlFlow::Break(End::Alarm);
            }
            if crate::now() >= time {
                return ControlFlow::Continue(());
            }
        }
    }
}

enum Step {
    CloseWaits,
    CloseWakeups,
    Tally,
    OpenCalls,
    End,
}

/// Why a round ends early.
#[derive(PartialEq, Eq)]
enum End {
    Alarm,
    Stop,
}
