//! The thread that keeps the agent within its budget. It does nothing else, so that a time slice ends on time.

mod plan;
mod probe;

pub use probe::{Added, time_call};

use super::{Error, control::SharedControl, hooks::Hooks, programs::Set};
use crate::EventFd;
use aya::maps::{MapData, RingBuf};
use parking_lot::Mutex;
use plan::{PARTS, Planner, Round};
use probe::Probe;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::time::ClockId;
use sojourn_abi::{
    Control, METER_BETWEEN_SLICES, METER_GROWTH, METER_RESUMES, METER_SAMPLES, METER_STACKS, METER_SWITCHES,
    METER_SYSCALLS, METER_WAKEUPS, METERS,
};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::{io, mem::offset_of, ops::ControlFlow, time::Duration};

const SECOND: f64 = 1e9;
/// Many slices estimate a count best, but each takes this thread's time to attach.
const USUAL_ROUND: f64 = 0.6 * SECOND;
/// Attaching takes longer with many threads and CPUs. Rounds grow, up to the longest, to keep that to this part of
/// the budget.
const FOR_ATTACHING: f64 = 0.4;
const LONGEST_ROUND: f64 = 5.0 * SECOND;
/// While a round costs under this part of the budget, the next has no timer. It ends when a program has spent this part of a burst.
const NEGLIGIBLE: f64 = 0.1;
/// What a tally adds to a call is measured in each of so many first tallies, and then in one of every few.
const FIRST_PROBES: u64 = 8;
const TALLIES_PER_PROBE: u64 = 4;

/// What the thread works with.
pub struct Setting {
    pub limit: f64,
    pub cpus: usize,
    pub hooks: Arc<Mutex<Hooks>>,
    pub control: Arc<SharedControl>,
    pub alarms: RingBuf<MapData>,
    /// What samples and other stacks have cost in user space.
    pub unwinding_nanos: Arc<[AtomicU64; 2]>,
    pub drain_wakeup: EventFd,
}

pub struct Budget {
    /// The programs must know the thread before it starts its work.
    pub tid: u32,
    setting: Option<mpsc::Sender<Setting>>,
    stop: EventFd,
    thread: Option<JoinHandle<()>>,
}

impl Budget {
    pub fn spawn() -> io::Result<Self> {
        let ((announce, tid), (setting, begin), stop) = (mpsc::channel(), mpsc::channel(), EventFd::new()?);
        let stopped = stop.clone();
        let thread = thread::Builder::new().name("sojourn-budget".into()).spawn(move || {
            let _ = announce.send(rustix::thread::gettid().as_raw_pid() as u32);
            if let Some(Err(error)) = begin.recv().ok().map(|setting| Controller::new(setting, stopped).run()) {
                tracing::error!("the agent can no longer limit its overhead to the budget; restart it: {error}");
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
        self.stop.signal();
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

struct Controller {
    setting: Setting,
    stop: EventFd,
    planner: Planner,
    alarms: [bool; PARTS],
    probe: Probe,
    tallies: u64,
    /// What this thread has lately taken for a round.
    attaching: f64,
    /// The calls' share when the drain thread was last asked to read the totals.
    share_at_totals: f64,
    /// Without the kernel's notes on each thread, the time between two slices couldn't be told apart.
    can_slice_waits: bool,
}

impl Controller {
    fn new(setting: Setting, stop: EventFd) -> Self {
        let planner = Planner::new(setting.limit, setting.cpus);
        let can_slice_waits = std::fs::exists("/proc/self/schedstat").unwrap_or(false);
        Self {
            setting,
            stop,
            planner,
            alarms: [false; PARTS],
            probe: Probe::default(),
            tallies: 0,
            attaching: 0.0,
            share_at_totals: 1.0,
            can_slice_waits,
        }
    }

    fn totals(&self) -> Result<Totals, Error> {
        let (hooks, time) = (self.setting.hooks.lock(), crate::now());
        Ok(Totals {
            time,
            meters: hooks.read_meters()?,
            switches: hooks.switches()?,
            closed: [hooks.waits, hooks.calls, hooks.wakeups].map(|gate| gate.closed_nanos(time)),
            unwinding: self.setting.unwinding_nanos.each_ref().map(|nanos| nanos.load(Relaxed)),
            threads: crate::read_clock(ClockId::ProcessCPUTime),
            own_thread: crate::read_clock(ClockId::ThreadCPUTime),
        })
    }

    fn run(mut self) -> Result<(), Error> {
        let (mut before, mut is_negligible) = (self.totals()?, false);
        for round in 1.. {
            self.setting.control.set(offset_of!(Control, round), round);
            let end = if is_negligible { self.sleep_until_costly() } else { self.run_round() };
            if end == ControlFlow::Break(End::Stop) {
                break;
            }
            self.setting.hooks.lock().end_round();
            let after = self.totals()?;
            let round = self.round_between(&before, &after);
            self.attaching += ((after.own_thread - before.own_thread) as f64 - self.attaching) / 4.0;
            let by_cpu = round.kernel[METER_SYSCALLS].iter().enumerate().filter(|(_, cost)| **cost > 0.0);
            self.probe.cpu = by_cpu.max_by(|a, b| a.1.total_cmp(b.1)).map_or(self.probe.cpu, |(cpu, _)| cpu);
            self.planner.plan(&round);
            self.apply(&round);
            let spent = round.kernel.iter().map(|by_cpu| by_cpu.iter().copied().fold(0.0, f64::max)).sum::<f64>();
            is_negligible = !is_negligible
                && self.planner.shares == [1.0; PARTS]
                && spent + round.unwinding.iter().sum::<f64>() < NEGLIGIBLE * self.setting.limit * round.nanos
                && self.setting.hooks.lock().are_all_attached();
            before = after;
        }
        Ok(())
    }

    /// The alarm that ends it is no sign of a burst, so a usual round follows to tell.
    fn sleep_until_costly(&mut self) -> ControlFlow<End> {
        let burst = self.setting.limit * plan::BURST;
        self.setting.control.set(offset_of!(Control, alarm_ns), (NEGLIGIBLE * burst) as u64);
        let end = self.sleep_until(u64::MAX);
        self.setting.control.set(offset_of!(Control, alarm_ns), burst as u64);
        self.alarms = [false; PARTS];
        end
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
        for (meter, counts_as) in [(METER_RESUMES, METER_SWITCHES), (METER_GROWTH, METER_BETWEEN_SLICES)] {
            let costs = std::mem::take(&mut round.kernel[meter]);
            round.kernel[counts_as].iter_mut().zip(costs).for_each(|(cost, more)| *cost += more);
        }
        round
    }

    fn apply(&mut self, round: &Round) {
        let mut hooks = self.setting.hooks.lock();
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
        if (share < 1.0) != (self.share_at_totals < 1.0) || !(0.33..3.0).contains(&(share / self.share_at_totals)) {
            (self.share_at_totals, hooks.wants_totals) = (share, true);
            hooks.pause_calls();
            self.setting.drain_wakeup.signal();
        }
    }

    /// The slices of waits and of wakeups open a round. A tally and the calls' slice end it, so that none slows what another sees.
    fn run_round(&mut self) -> ControlFlow<End> {
        let [waits, calls] = [METER_SWITCHES, METER_SYSCALLS].map(|part| self.planner.shares[part]);
        let wakeups = self.planner.shares[METER_WAKEUPS].min(waits);
        let length = (self.attaching / (FOR_ATTACHING * self.setting.limit)).clamp(USUAL_ROUND, LONGEST_ROUND);
        // Of no fixed length, so that it can't fall in step with a workload's timer.
        let length = length * (0.5 + fastrand::f64());

        self.setting.hooks.lock().want_calls(calls == 1.0);
        self.setting.hooks.lock().want_waits(true);
        self.setting.hooks.lock().want_wakeups(true);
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
                self.tallies += 1;
                let is_due = self.tallies <= FIRST_PROBES || self.tallies.is_multiple_of(TALLIES_PER_PROBE);
                bare = is_due.then(|| self.probe.time_call());
            }
            let hooks = || self.setting.hooks.lock();
            // Going to that CPU at both ends of the tally also brings its clocks up to date.
            let mut probe = |bare: Option<f64>| {
                let times = bare.map(|bare| (bare, self.probe.time_call()));
                times.into_iter().for_each(|(bare, tallied)| hooks().added.note(bare, tallied));
            };
            match step {
                Step::CloseWaits => hooks().want_waits(false),
                Step::CloseWakeups => hooks().want_wakeups(false),
                Step::Tally => {
                    let has_begun = hooks().begin_tally();
                    bare = bare.filter(|_| has_begun);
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
