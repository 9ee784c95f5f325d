//! One process whose runtime is read, and the CPU time that it may take.

use super::trend::{Rise, Trend};
use crate::unwind::RuntimeStatuses;
use foldhash::HashMap;
use sojourn_capture::thread_cpu_nanos;
use sojourn_model::{Signal, Signals, State};
use sojourn_process::Memory;
use sojourn_runtimes::{Census, Heap, HeapGroup, RuntimeStack, TaskGroup, inspect::Inspected};
use std::mem::take;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The most CPU time that it can save up, and what one pass may spend on tasks that it has yet to see.
const MAX_CREDIT: f64 = 0.01;
const FIRST_CENSUS_STEP: f64 = 0.02;
/// Between windows' ends the heap is read after so many passes, if that takes at most this part of its time. Under a
/// budget, the process must also be young or have grown by that factor. So one that ends or is killed has a recent reading.
const PASSES_PER_HEAP: u32 = 2;
const HEAP_GROWTH: f64 = 1.1;
const HEAP_SHARE: f64 = 0.25;
/// Readings of the heap are paid off with this part of the income, so that a large heap leaves time for the tasks.
const REPAID_SHARE: f64 = 0.5;
/// While a program starts, most of its heap's stacks are new. The allowance for first readings pays for those.
const YOUTH: Duration = Duration::from_secs(30);
/// The tasks at one stack are followed from this number, and are a leak once so many have been added.
const FOLLOWED_TASKS: u32 = 4;
const LEAKED_TASKS: f64 = 20.0;
/// The seconds that this must take: where tasks only arrive, and where they also leave and so may be many by chance.
const LEAK_SECONDS: [f64; 2] = [15.0, 55.0];

/// What a window gets of one process.
#[derive(Default)]
pub struct Report {
    pub tasks: Vec<TaskGroup>,
    pub task_leaks: Vec<(Arc<RuntimeStack>, Rise)>,
    pub heap: Vec<HeapGroup>,
    pub coverage: Coverage,
}

/// How much of what was to be read in a window was read.
#[derive(Clone, Copy, Default)]
pub struct Coverage {
    /// The time that lists of tasks have accounted for, and the part of it without a look.
    pub task_time: Duration,
    pub coasted: Duration,
    /// The same for the share of the tasks that a slow scan hadn't come by for long.
    pub overdue: Duration,
    /// How many heaps there are, and how many of them weren't read.
    pub heaps: u32,
    pub stale_heaps: u32,
    /// The processes that have exited, and so took along what they allocated since their last reading.
    pub ended_heaps: u64,
    /// The processes with tasks that are missing altogether.
    pub incomplete: u64,
}

impl Coverage {
    pub fn merge(&mut self, other: &Self) {
        self.task_time += other.task_time;
        self.coasted += other.coasted;
        self.overdue += other.overdue;
        self.ended_heaps += other.ended_heaps;
        self.heaps += other.heaps;
        self.stale_heaps += other.stale_heaps;
        self.incomplete += other.incomplete;
    }
}

/// What one round allows each subject.
pub struct Allowance {
    /// The CPU time of the last round's length, in seconds.
    pub income: f64,
    /// It ends a window, and may then run up this debt.
    pub debt: Option<f64>,
    /// What all subjects together may still spend on their first reading.
    pub burst: f64,
    pub is_budgeted: bool,
}

#[derive(Default)]
struct Passes {
    done: u32,
    failed: u32,
    time: Duration,
    coasted: Duration,
    overdue: Duration,
}

pub struct Subject {
    pid: u32,
    version: String,
    census: Option<Census>,
    heap: Option<Heap>,
    /// Seconds of CPU time.
    credit: f64,
    heap_debt: f64,
    last_pass: Instant,
    last_heap: Instant,
    /// What the last reading of the heap took, and the passes and the income since.
    heap_cost: Option<f64>,
    since_heap: (u32, f64),
    /// The most resident pages that it has had at a reading.
    peak_pages: u64,
    /// By the stack's fingerprint.
    trends: HashMap<u64, (Trend, Arc<RuntimeStack>, f64)>,
    began: Instant,
    /// Since the last report.
    passes: Passes,
    has_read_heap: bool,
    /// Whether a reading has found the process gone, and whether its end was reported.
    is_gone: bool,
    is_end_counted: bool,
    /// Whether the status says that its list is cut.
    is_reported: bool,
    statuses: RuntimeStatuses,
}

fn cpu_seconds() -> f64 {
    thread_cpu_nanos() as f64 / 1e9
}

impl Subject {
    /// Its first pass stands for the time from `since`. `None` if there is nothing to read, which the status then says.
    pub fn new(
        pid: u32,
        since: Instant,
        found: Inspected,
        signals: Signals,
        statuses: &RuntimeStatuses,
    ) -> Option<Self> {
        let Inspected { version, tasks, heap } = found;
        let tasks = signals.contains(Signal::Tasks).then_some(tasks);
        match &tasks {
            Some(Ok(_)) => statuses.add_remark("task_runtimes", State::Ok, &version, "its tasks are sampled"),
            Some(Err(why)) => statuses.add_remark("task_runtimes", State::Degraded, &version, why),
            None => {}
        }
        let heap = heap.filter(|_| signals.contains(Signal::Memory));
        if let Some(heap) = &heap {
            statuses.add_remark(
                "go_heap",
                State::Ok,
                &version,
                heap.as_ref().err().unwrap_or(&"its heap profile is read"),
            );
        }
        let (census, heap, now) = (tasks.and_then(Result::ok), heap.and_then(Result::ok), Instant::now());
        (census.is_some() || heap.is_some()).then(|| Self {
            pid,
            version,
            census,
            heap,
            credit: MAX_CREDIT,
            heap_debt: 0.0,
            last_pass: since,
            last_heap: now,
            heap_cost: None,
            since_heap: (0, 0.0),
            peak_pages: 0,
            trends: HashMap::default(),
            began: since,
            passes: Passes::default(),
            has_read_heap: false,
            is_gone: false,
            is_end_counted: false,
            is_reported: false,
            statuses: statuses.clone(),
        })
    }

    /// Whether it has tasks that were never seen.
    pub fn is_catching_up(&self) -> bool {
        self.census.as_ref().is_some_and(Census::has_unseen)
    }

    /// Takes its turn in a round. Gives the income that it has no use for.
    pub fn pass(&mut self, allowance: &mut Allowance) -> f64 {
        let unused = (self.credit + allowance.income - MAX_CREDIT).max(0.0);
        self.credit += allowance.income - unused;
        self.since_heap = (self.since_heap.0 + 1, self.since_heap.1 + allowance.income);
        let repaid = (allowance.income * REPAID_SHARE).min(self.heap_debt);
        (self.heap_debt, self.credit) = (self.heap_debt - repaid, self.credit - repaid);
        self.read_tasks(allowance);
        let is_cheap = |cost| self.since_heap.0 >= PASSES_PER_HEAP && cost <= HEAP_SHARE * self.since_heap.1;
        if allowance.debt.is_some_and(|debt| self.heap_debt < debt)
            || self.heap_cost.is_none_or(|cost| is_cheap(cost) && (!allowance.is_budgeted || self.may_soon_end()))
        {
            self.read_heap(allowance);
        }
        unused
    }

    fn resident_pages(&self) -> u64 {
        let text = std::fs::read_to_string(format!("/proc/{}/statm", self.pid)).unwrap_or_default();
        text.split(' ').nth(1).and_then(|pages| pages.parse().ok()).unwrap_or(0)
    }

    fn may_soon_end(&self) -> bool {
        let has_grown = || self.resident_pages() as f64 > HEAP_GROWTH * self.peak_pages as f64;
        self.heap.is_some() && (self.began.elapsed() < YOUTH || has_grown())
    }

    fn read_tasks(&mut self, allowance: &mut Allowance) {
        let bursts = allowance.burst > 0.0 && self.is_catching_up();
        let (Some(census), start, now) = (&mut self.census, cpu_seconds(), Instant::now()) else { return };
        let (step, mut is_read) = (now - self.last_pass, false);
        let may_read = bursts || self.credit > -allowance.debt.unwrap_or(0.0);
        if may_read {
            // A first reading gives the tasks at least as much time as their list took.
            let mut until = (!bursts).then_some(start + self.credit);
            let has_time = || {
                let now = cpu_seconds();
                now < *until.get_or_insert((start + FIRST_CENSUS_STEP).max(2.0 * now - start))
            };
            is_read = census.pass(&Memory::of(self.pid), step, has_time);
            *(if is_read { &mut self.passes.done } else { &mut self.passes.failed }) += 1;
            *(if bursts { &mut allowance.burst } else { &mut self.credit }) -= cpu_seconds() - start;
        }
        // Within a window, the next pass stands for this step too. A list that was readable until now is of a process
        // that is ending.
        let coasts = !is_read && allowance.debt.is_some() && (!may_read || self.passes.done == 0);
        if coasts {
            census.coast(step);
            self.passes.coasted += step;
        } else if is_read {
            self.passes.overdue += step.mul_f64(census.overdue_share());
        }
        if is_read || coasts {
            (self.last_pass, self.passes.time) = (now, self.passes.time + step);
        }
    }

    fn read_heap(&mut self, allowance: &mut Allowance) {
        let (Some(heap), start, now) = (&mut self.heap, cpu_seconds(), Instant::now()) else { return };
        let memory = Memory::of(self.pid);
        self.is_gone = heap.is_gone(&memory);
        if let Err(why) = heap.read(&memory, now - std::mem::replace(&mut self.last_heap, now)) {
            self.statuses.add_remark("go_heap", State::Degraded, &self.version, why);
            self.heap = None;
        }
        let cost = cpu_seconds() - start;
        if allowance.burst > 0.0 && (self.heap_cost.is_none() || now - self.began < YOUTH) {
            allowance.burst -= cost;
        } else {
            self.heap_debt += cost;
        }
        self.peak_pages = self.peak_pages.max(self.resident_pages());
        (self.heap_cost, self.since_heap, self.has_read_heap) = (Some(cost), (0, 0.0), true);
    }

    fn follow_trends(&mut self, tasks: &[TaskGroup]) {
        let mut counts = HashMap::<u64, (&Arc<RuntimeStack>, u32, u32)>::default();
        for group in tasks {
            let (_, count, departures) = counts.entry(group.stack.fingerprint).or_insert((&group.stack, 0, 0));
            (*count, *departures) = (*count + group.count, departures.saturating_add(group.departures));
        }
        counts.retain(|_, (_, count, _)| *count >= FOLLOWED_TASKS);
        self.trends.retain(|key, _| counts.contains_key(key));
        for (key, (stack, count, departures)) in counts {
            let (trend, _, seconds) = self.trends.entry(key).or_insert_with(|| (Trend::default(), stack.clone(), 0.0));
            trend.add((self.last_pass - self.began).as_secs_f64(), count.into());
            *seconds = seconds.max(LEAK_SECONDS[usize::from(departures > count / 10)]);
        }
    }

    /// All since the last call.
    pub fn take(&mut self, has_ended: bool) -> Report {
        let tasks = self.census.as_mut().map(Census::take).unwrap_or_default();
        if !has_ended && self.census.as_ref().is_some_and(Census::is_complete) {
            self.follow_trends(&tasks);
        }
        let leak = |(trend, stack, seconds): &(Trend, Arc<_>, f64)| {
            Some((Arc::clone(stack), trend.rise(LEAKED_TASKS, *seconds)?))
        };
        let task_leaks = self.trends.values().filter_map(leak).collect();
        let heap = self.heap.as_mut().map(Heap::take).unwrap_or_default();
        Report { tasks, task_leaks, heap, coverage: self.take_coverage(has_ended) }
    }

    fn take_coverage(&mut self, has_ended: bool) -> Coverage {
        let (Passes { done, failed, time, coasted, overdue }, has_read_heap) =
            (take(&mut self.passes), take(&mut self.has_read_heap));
        let is_cut = self.census.as_mut().is_some_and(Census::take_cut);
        if is_cut && !std::mem::replace(&mut self.is_reported, true) {
            let why = "its list of tasks is too long, so the tasks past the limit are missing";
            self.statuses.add_remark("task_runtimes", State::Degraded, &self.version, why);
        }
        let has_heap = self.heap.is_some() && !has_ended;
        let has_just_ended = (has_ended || self.is_gone) && !std::mem::replace(&mut self.is_end_counted, true);
        Coverage {
            task_time: time,
            coasted,
            overdue,
            ended_heaps: (self.heap.is_some() && has_just_ended).into(),
            heaps: has_heap.into(),
            stale_heaps: (has_heap && !has_read_heap).into(),
            // One failure may be that of a process that is just ending.
            incomplete: (is_cut || (!has_ended && done == 0 && failed > 1)).into(),
        }
    }

    /// About how many bytes it holds.
    pub fn weight(&self) -> usize {
        self.census.as_ref().map_or(0, Census::weight)
            + self.heap.as_ref().map_or(0, Heap::weight)
            + 320 * self.trends.len()
    }

    /// For good.
    pub fn give_up(&mut self, why: &'static str) {
        self.statuses.add_remark("task_runtimes", State::Degraded, &self.version, why);
        (self.census, self.heap, self.trends) = Default::default();
    }
}
