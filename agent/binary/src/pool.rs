//! A few threads for work that may block for ever.
//!
//! A job names the resource that could hang it. Once a job is overdue, its resource takes no more until it returns.
//! So a hung mount holds only a few threads, which are replaced, and makes its callers wait only once.

use parking_lot::{Condvar, Mutex, MutexGuard};
use std::cell::Cell;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

/// The deadline for a few small reads, which unwinding waits for.
pub const QUICK: Duration = Duration::from_millis(500);
/// The deadline for reading a whole table, which only the symbolizer waits for.
pub const SLOW: Duration = Duration::from_secs(5);

/// Not counting those that are overdue.
const MAX_THREADS: usize = 16;
const MAX_OVERDUE: usize = 256;
const THREADS_PER_RESOURCE: usize = 2;
/// For each resource.
const MAX_QUEUE: usize = 1024;
/// So many threads stay. Others end once they have been idle for [`IDLE_TIMEOUT`].
const LASTING_THREADS: usize = 2;
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);

thread_local! {
    static MAY_HANG: Cell<bool> = const { Cell::new(false) };
}

/// Says whether something else takes over this thread's work if it hangs. [`Pool::run`] then spares it the round trip.
pub fn set_thread_may_hang(may_hang: bool) {
    MAY_HANG.set(may_hang);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    /// A filesystem, by its device's major and minor.
    Device((u32, u32)),
    /// The same, for jobs that read much.
    Bulk((u32, u32)),
    /// One file, whose tables may be slow to index.
    Binary(crate::BinaryId),
    /// All filesystems of a mount namespace, by its inode.
    Mounts(u64),
    /// A process's memory, whose lock a stuck page fault can hold.
    Process(u32),
    /// All comparisons of moved code with its file. They wait for other jobs, and so must hold few threads.
    MovedCode,
}

struct Job {
    resource: Resource,
    due: Instant,
    work: Box<dyn FnOnce() + Send>,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Job>,
    running: Vec<(Resource, Instant)>,
    /// Jobs that run on their callers' threads.
    inline: Vec<(Resource, Instant)>,
    threads: usize,
    /// Nothing can start a job any more, so the threads end.
    is_closed: bool,
}

impl State {
    fn next_runnable(&self) -> Option<usize> {
        let load = |resource| self.running.iter().filter(|running| running.0 == resource).count();
        self.queue.iter().position(|job| load(job.resource) < THREADS_PER_RESOURCE)
    }

    fn overdue(&self) -> impl Iterator<Item = Resource> {
        let now = Instant::now();
        self.running.iter().chain(&self.inline).filter(move |running| running.1 <= now).map(|running| running.0)
    }

    fn refuses(&self, resource: Resource) -> bool {
        self.overdue().count() >= MAX_OVERDUE
            || self.overdue().any(|overdue| overdue == resource)
            || self.queue.iter().filter(|job| job.resource == resource).count() >= MAX_QUEUE
    }
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    work_arrived: Condvar,
    failures: AtomicU64,
}

/// What the pool's users share, and its threads don't.
#[derive(Default)]
struct Handle(Arc<Shared>);

impl Drop for Handle {
    fn drop(&mut self) {
        self.0.state.lock().is_closed = true;
        self.0.work_arrived.notify_all();
    }
}

#[derive(Clone, Default)]
pub struct Pool(Arc<Handle>);

/// A job's result, which may never come.
pub struct Pending<T> {
    result: mpsc::Receiver<T>,
    due: Instant,
    pool: Pool,
}

impl<T> Pending<T> {
    /// Waits until the job's deadline at most. `None` if it was refused, is late, or panicked.
    pub fn wait(self) -> Option<T> {
        let result = self.result.recv_timeout(self.due.saturating_duration_since(Instant::now())).ok();
        if result.is_none() {
            self.pool.0.0.failures.fetch_add(1, Relaxed);
        }
        result
    }
}

impl Pool {
    pub fn start<T: Send + 'static>(
        &self,
        resource: Resource,
        deadline: Duration,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Pending<T> {
        let (sender, result) = mpsc::sync_channel(1);
        let due = Instant::now() + deadline;
        if !self.lock().refuses(resource) {
            // If nobody waits any more, the result is dropped here.
            self.enqueue(Job { resource, due, work: Box::new(move || drop(sender.send(work()))) });
        }
        Pending { result, due, pool: self.clone() }
    }

    /// Runs a [`QUICK`] job and waits for it. See [`set_thread_may_hang`].
    pub fn run<T: Send + 'static>(&self, resource: Resource, work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        if !MAY_HANG.get() {
            return self.start(resource, QUICK, work).wait();
        }
        let (entry, mut state, mut result) = ((resource, Instant::now() + QUICK), self.lock(), None);
        if !state.refuses(resource) {
            state.inline.push(entry);
            result = MutexGuard::unlocked(&mut state, || catch_unwind(AssertUnwindSafe(work)).ok());
            remove(&mut state.inline, entry);
        }
        self.0.0.failures.fetch_add(result.is_none().into(), Relaxed);
        result
    }

    /// Drops `value` on the pool, as even closing a file can hang.
    pub fn discard(&self, resource: Resource, value: impl Send + 'static) {
        self.enqueue(Job { resource, due: Instant::now() + SLOW, work: Box::new(move || drop(value)) });
    }

    /// How many results failed to come since the last call.
    pub fn take_failures(&self) -> u64 {
        self.0.0.failures.swap(0, Relaxed)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.0.state.lock()
    }

    fn enqueue(&self, job: Job) {
        let mut state = self.lock();
        state.queue.push_back(job);
        self.0.0.find_a_thread(&mut state);
    }
}

fn remove(jobs: &mut Vec<(Resource, Instant)>, job: (Resource, Instant)) {
    if let Some(at) = jobs.iter().position(|other| *other == job) {
        jobs.swap_remove(at);
    }
}

impl Shared {
    /// Sees to it that some thread will look at the queue, even if all that run now never return.
    fn find_a_thread(self: &Arc<Self>, state: &mut State) {
        if state.next_runnable().is_none() {
            return;
        }
        if state.threads > state.running.len() {
            self.work_arrived.notify_one();
        } else if state.threads < MAX_THREADS + state.overdue().count() {
            let shared = self.clone();
            match std::thread::Builder::new().name("sojourn-files".into()).spawn(move || shared.serve()) {
                Ok(_) => state.threads += 1,
                Err(error) => tracing::warn!("cannot start a thread to read files: {error}"),
            }
        }
    }

    fn serve(self: &Arc<Self>) {
        let (mut state, mut is_idle) = (self.state.lock(), false);
        loop {
            if let Some(job) = state.next_runnable().and_then(|at| state.queue.remove(at)) {
                // A job that only waited long in the queue says nothing bad of its resource.
                let entry = (job.resource, job.due.max(Instant::now() + QUICK / 2));
                state.running.push(entry);
                self.find_a_thread(&mut state);
                // A parser's panic costs that job its result and nothing more.
                let _ = MutexGuard::unlocked(&mut state, || catch_unwind(AssertUnwindSafe(job.work)));
                remove(&mut state.running, entry);
                is_idle = false;
            } else if state.threads <= LASTING_THREADS && !state.is_closed {
                self.work_arrived.wait(&mut state);
            } else if is_idle || state.is_closed {
                state.threads -= 1;
                return;
            } else {
                is_idle = self.work_arrived.wait_for(&mut state, IDLE_TIMEOUT).timed_out();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hung_resource_is_refused_while_others_are_served_and_recovers() {
        let (pool, hung, well) = (Pool::default(), Resource::Device((0, 1)), Resource::Device((0, 2)));
        let (release, blocked) = mpsc::channel::<()>();
        assert_eq!(pool.start(hung, QUICK, move || blocked.recv()).wait(), None);
        while !pool.lock().refuses(hung) {
            std::thread::yield_now();
        }
        assert_eq!(pool.start(hung, SLOW, || 1).wait(), None);
        assert_eq!(pool.start(well, SLOW, || 2).wait(), Some(2));
        assert_eq!(pool.take_failures(), 2);

        drop(release);
        while pool.lock().refuses(hung) {
            std::thread::yield_now();
        }
        assert_eq!(pool.start(hung, SLOW, || 3).wait(), Some(3));
    }

    #[test]
    fn more_hung_resources_than_threads_stall_no_other() {
        let pool = Pool::default();
        let hang = |pid| {
            let (release, blocked) = mpsc::channel::<()>();
            (release, pool.start(Resource::Process(pid), QUICK, move || blocked.recv()))
        };
        let (_releases, pending): (Vec<_>, Vec<_>) = (0..2 * MAX_THREADS as u32).map(hang).unzip();
        assert!(pending.into_iter().all(|pending| pending.wait().is_none()));
        while pool.lock().overdue().count() < 2 * MAX_THREADS {
            pool.start(Resource::Device((0, 1)), QUICK, || ()).wait();
        }
        assert_eq!(pool.start(Resource::Device((0, 1)), SLOW, || 1).wait(), Some(1));
    }

    #[test]
    fn a_panic_costs_only_its_own_job() {
        let (pool, resource) = (Pool::default(), Resource::Process(1));
        assert_eq!(pool.start(resource, SLOW, || panic!("a bad file")).wait(), None::<()>);
        assert_eq!(pool.start(resource, SLOW, || 1).wait(), Some(1));
    }
}
