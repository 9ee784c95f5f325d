//! How threads behave at each place that waits, over many windows.
//!
//! One condition variable serves a worker that awaits a job and a request that awaits a connection. Three things tell
//! them apart: where else the thread waits, who wakes it, and how little it does in between.

use super::clues::{Clues, Form, Path, Reading};
use crate::aggregate::ThreadId;
use foldhash::{HashMap, HashSet};
use sojourn_model::{HoldsUp, Reason};
use std::time::Duration;

/// Past either bound, the half that was seen longest ago is forgotten.
const MAX_SITES: usize = 4096;
const MAX_THREADS: usize = 4096;
const SITES_PER_THREAD: usize = 6;
/// What was last seen so long ago is forgotten too.
const RETENTION: Duration = Duration::from_secs(600);
/// Older evidence counts for half after each such time.
const HALF_LIFE: Duration = Duration::from_secs(120);
/// Of two waits of one form, the one that is so many calls deeper is part of the work.
const DEEPER: usize = 3;
/// A timer sleeps at least this long, and for this share of its thread's time.
const SHORTEST_TIMER: Duration = Duration::from_millis(90);
const TIMER_SHARE: f32 = 0.9;
/// A pool's job that sleeps this long each time is a loop of its own, unless its thread has gone back to the pool.
const SHORTEST_TIMER_IN_JOB: Duration = Duration::from_millis(900);

/// A site in one program.
pub type SiteId = u64;

pub enum Waker {
    Timeout,
    Disk,
    /// An interrupt, or a thread of another program.
    Outside,
    /// Another waiter at the same call, which passes a wakeup on.
    Relay,
    /// A thread of the same program, and whether it is known to wait there too, or was in that function.
    Sibling(ThreadId, bool),
}

#[derive(Clone, Copy, Default)]
struct Wakeups {
    /// By threads that wait here too.
    peers: f32,
    others: f32,
    timeouts: f32,
    disk: f32,
}

struct Site {
    program: u64,
    reading: Reading,
    path: Path,
    seen: Duration,
    /// How many sampled waits have ended here, and the length of the last.
    ended: u32,
    length: Duration,
    wakeups: Wakeups,
    /// The time that threads spent here, and the time that has passed.
    seconds: [f32; 2],
    /// Where its threads go back to await work, and whether they were seen to do so again after this wait.
    rests_at: Option<(SiteId, bool)>,
    /// The last thread that woke here did little else.
    is_sole_activity: bool,
}

impl Site {
    fn is_handed_on(&self) -> bool {
        self.wakeups.peers > self.wakeups.others
    }

    fn only_times_out(&self) -> bool {
        self.wakeups.timeouts > 0.0 && self.wakeups.peers + self.wakeups.others < 0.5
    }

    /// The form in which work may arrive here. A certain rest comes before all forms.
    fn as_rest(&self) -> Option<Option<Form>> {
        match self.reading {
            Reading::Certain(HoldsUp::Nothing) => Some(None),
            Reading::Open(Form::EventLoop) => Some(Some(Form::EventLoop)),
            Reading::Open(form @ (Form::Condition | Form::Input | Form::Socket)) => {
                (!self.is_handed_on() && !self.only_times_out()).then_some(Some(form))
            }
            _ => None,
        }
    }

    /// Whether a thread that waits both here and at `other` is at work in the latter.
    fn is_rest_for(&self, other: &Self) -> bool {
        let Some(form) = self.as_rest() else { return false };
        // A wait in the loop's own function only paces the loop.
        let is_called = other.path.branches_from(&self.path);
        let is_deeper = other.path.depth >= self.path.depth + DEEPER;
        let awaits_work = |form: Form| form <= Form::Socket;
        match (form, other.reading) {
            (_, Reading::Certain(holds_up)) => holds_up != HoldsUp::Nothing,
            (Some(Form::EventLoop), Reading::Open(its)) => is_called && (its != Form::EventLoop || is_deeper),
            // A worker awaits a connection from its queue, and then a request from that.
            (_, Reading::Open(its)) => is_called && (!awaits_work(its) || is_deeper),
        }
    }
}

#[derive(Default)]
struct Thread {
    seen: Duration,
    /// The latest last, each with its number of waits and their time.
    visits: Vec<(SiteId, u32, f32)>,
    /// Its time on a CPU since it was first seen, and when that was.
    cpu_seconds: f32,
    first_seen: Duration,
}

#[derive(Default)]
pub struct History {
    now: Duration,
    sites: HashMap<SiteId, Site>,
    threads: HashMap<ThreadId, Thread>,
}

fn forget_oldest<K, V>(table: &mut HashMap<K, V>, most: usize, seen: impl Fn(&V) -> Duration) {
    if table.len() >= most {
        let mut times: Vec<_> = table.values().map(&seen).collect();
        let median = *times.select_nth_unstable(most / 2).1;
        table.retain(|_, value| seen(value) > median);
    }
}

impl History {
    /// `programs` has the program of each process in this window. What is known of any other is dropped.
    pub fn start_window(&mut self, length: Duration, programs: &HashMap<u64, u64>) {
        let running: HashSet<_> = programs.values().collect();
        self.now += length;
        let (now, fading) = (self.now, 0.5f32.powf(length.div_duration_f32(HALF_LIFE)));
        self.threads.retain(|id, thread| now - thread.seen < RETENTION && programs.contains_key(&id.0));
        self.sites.retain(|_, site| now - site.seen < RETENTION && running.contains(&site.program));
        for site in self.sites.values_mut() {
            site.seconds = [site.seconds[0] * fading, site.seconds[1] * fading + length.as_secs_f32()];
        }
        self.threads.shrink_to(2 * self.threads.len());
        self.sites.shrink_to(2 * self.sites.len());
    }

    /// Threads have spent `seconds` at this site in this window.
    pub fn note_site(&mut self, id: SiteId, program: u64, clues: &Clues, seconds: f32, window: Duration) {
        if !self.sites.contains_key(&id) {
            forget_oldest(&mut self.sites, MAX_SITES, |site| site.seen);
        }
        let site = self.sites.entry(id).or_insert_with(|| Site {
            program,
            reading: clues.reading,
            path: clues.path.clone(),
            seen: Duration::ZERO,
            ended: 0,
            length: Duration::ZERO,
            wakeups: Wakeups::default(),
            seconds: [0.0, window.as_secs_f32()],
            rests_at: None,
            is_sole_activity: false,
        });
        (site.seen, site.reading) = (self.now, clues.reading);
        site.seconds[0] += seconds;
    }

    pub fn note_cpu_time(&mut self, thread: ThreadId, seconds: f32) {
        self.threads.entry(thread).and_modify(|thread| thread.cpu_seconds += seconds);
    }

    fn relate(&mut self, rest: SiteId, other: SiteId, has_returned: bool) {
        let holds = self.sites.get(&rest).zip(self.sites.get(&other)).is_some_and(|(a, b)| a.is_rest_for(b));
        if let Some(site) = self.sites.get_mut(&other).filter(|_| holds) {
            site.rests_at = site.rests_at.filter(|_| !has_returned).or(Some((rest, has_returned)));
        }
    }

    /// A wait that has lasted to the window's end. Its thread may be stuck on its way back from a job.
    pub fn note_open_wait(&mut self, thread: ThreadId, id: SiteId) {
        let visits = self.threads.get(&thread).map(|thread| thread.visits.clone()).unwrap_or_default();
        for (earlier, ..) in visits.into_iter().filter(|&(earlier, waits, _)| earlier != id && waits >= 2) {
            self.relate(earlier, id, false);
        }
    }

    /// Call it in the order in which the waits ended. `weight` is the time that this one stands for, and `cpu_share` how
    /// much of this window its thread ran.
    pub fn note_wait(&mut self, thread: ThreadId, id: SiteId, length: Duration, weight: Duration, cpu_share: f32) {
        if !self.threads.contains_key(&thread) {
            forget_oldest(&mut self.threads, MAX_THREADS, |thread| thread.seen);
        }
        let thread = self.threads.entry(thread).or_insert(Thread { first_seen: self.now, ..Thread::default() });
        let visits = &mut thread.visits;
        let last = visits.iter().position(|visit| visit.0 == id);
        let (_, waits, seconds) = last.map_or((id, 0, 0.0), |at| visits.remove(at));
        // A wait at the start or at the end of a thread's life is visited once, and is no part of its loop.
        let in_loop: Vec<_> = visits[last.unwrap_or(visits.len())..].iter().map(|visit| visit.0).collect();
        visits.drain(..visits.len().saturating_sub(SITES_PER_THREAD - 1));
        let seconds = seconds + weight.as_secs_f32();
        visits.push((id, waits + 1, seconds));
        // Its first window may hold the program's start, and so counts only until there is another.
        let age = (self.now - thread.first_seen).as_secs_f32();
        let is_light = (if age > 0.0 { thread.cpu_seconds / age } else { cpu_share }) <= 1.0 - TIMER_SHARE;
        let all = visits.iter().map(|visit| visit.2).sum::<f32>();
        thread.seen = self.now;
        if let Some(site) = self.sites.get_mut(&id) {
            (site.ended, site.length) = (site.ended.saturating_add(1), length);
            site.is_sole_activity =
                if waits > 0 { is_light && seconds >= TIMER_SHARE * all } else { site.is_sole_activity };
        }
        for other in in_loop {
            self.relate(id, other, true);
            self.relate(other, id, true);
        }
    }

    /// Call it after all of the window's waits.
    pub fn note_wakeup(&mut self, id: SiteId, waker: &Waker) {
        const MOST: f32 = 32.0;
        let Some(Site { wakeups, .. }) = self.sites.get_mut(&id) else { return };
        match *waker {
            Waker::Timeout => wakeups.timeouts += 1.0,
            Waker::Disk => wakeups.disk += 1.0,
            Waker::Outside => wakeups.others += 1.0,
            Waker::Relay => {}
            Waker::Sibling(_, true) => wakeups.peers += 1.0,
            Waker::Sibling(thread, false) => match self.threads.get(&thread).map(|thread| &thread.visits) {
                Some(visits) if visits.iter().any(|visit| visit.0 == id) => wakeups.peers += 1.0,
                Some(visits) if visits.iter().map(|visit| visit.1).sum::<u32>() > 2 => wakeups.others += 1.0,
                // It may wait here too, with no sample to show for it yet.
                _ => wakeups.others += 0.2,
            },
        }
        let Wakeups { peers, others, timeouts, disk } = *wakeups;
        if peers + others + timeouts + disk > MOST {
            *wakeups = Wakeups { peers: peers / 2.0, others: others / 2.0, timeouts: timeouts / 2.0, disk: disk / 2.0 };
        }
    }

    /// Some pools take turns to await work: one thread does, under a lock for which the others wait.
    fn guards_a_rest(&self, mutex: &Site) -> bool {
        let is_guarded = |site: &Site| {
            let function = |site: &Site| site.path.own.map(|own| own.0);
            (site.program, function(site)) == (mutex.program, function(mutex))
                && site.as_rest().is_some()
                && (0.85..1.15).contains(&(site.seconds[0] / site.seconds[1]))
        };
        // A lock that is really contended keeps its threads from the rest.
        mutex.path.own.is_some() && mutex.seconds[0] > 0.5 * mutex.seconds[1] && self.sites.values().any(is_guarded)
    }

    /// `is_long` says that this wait has lasted `idle.after`.
    pub fn judge(&self, id: SiteId, clues: &Clues, is_long: bool, is_in_span: bool) -> (Reason, HoldsUp) {
        let site = self.sites.get(&id);
        let rest = site.and_then(|site| {
            let (rest, has_returned) = site.rests_at?;
            Some((self.sites.get(&rest).filter(|rest| rest.is_rest_for(site))?, has_returned))
        });
        let is_on_loop = rest.is_some_and(|(rest, _)| rest.reading == Reading::Open(Form::EventLoop));
        let work = if is_on_loop && !clues.is_in_handler { HoldsUp::EventLoop } else { HoldsUp::Work };
        let form = match clues.reading {
            Reading::Certain(HoldsUp::Work) => return (clues.reason, work),
            Reading::Certain(holds_up) => return (clues.reason, holds_up),
            Reading::Open(form) => form,
        };
        let Wakeups { peers, others, timeouts, disk } = site.map(|site| site.wakeups).unwrap_or_default();
        if clues.reason == Reason::Poll && disk > peers + others + timeouts {
            return (Reason::Disk, work);
        }
        let (ended, length) = site.map_or((0, Duration::ZERO), |site| (site.ended, site.length));
        let is_stuck = |rest: &Site| ended == 0 && form < Form::Timer && clues.path.depth > rest.path.depth;
        let is_timer = |shortest| !is_in_span && site.is_some_and(|it| it.is_sole_activity) && length >= shortest;
        let holds_up = match form {
            Form::Mutex if site.is_some_and(|site| self.guards_a_rest(site)) => HoldsUp::Nothing,
            Form::Mutex => work,
            Form::Condition | Form::Semaphore if peers > others => work,
            _ if rest.is_some_and(|(rest, has_returned)| has_returned || is_stuck(rest)) => work,
            Form::EventLoop => HoldsUp::Nothing,
            Form::Condition if ended > 2 && peers + others + timeouts == 0.0 => HoldsUp::Unknown,
            Form::Condition => HoldsUp::Nothing,
            Form::Semaphore if others >= 1.0 && !clues.is_in_job => HoldsUp::Nothing,
            Form::Semaphore => work,
            Form::Future if clues.is_in_job || (ended >= 2 && timeouts <= peers + others) => work,
            Form::Socket if clues.is_in_job => work,
            Form::Socket => HoldsUp::Unknown,
            Form::Timer if clues.is_in_job && !is_long && !is_timer(SHORTEST_TIMER_IN_JOB) => {
                if ended == 0 {
                    HoldsUp::Unknown
                } else {
                    work
                }
            }
            Form::Timer if is_timer(SHORTEST_TIMER) => HoldsUp::Nothing,
            Form::Input if is_timer(Duration::ZERO) => HoldsUp::Nothing,
            _ if is_long => HoldsUp::Nothing,
            Form::Input | Form::Future | Form::Timer => HoldsUp::Unknown,
        };
        (clues.reason, holds_up)
    }
}
