use super::*;
use crate::unwind::RawFrame;
use sojourn_model::{Awaited, BinaryInfo, FrameKind, HoldsUp::*, Reason, Reason::*};

const SECOND: u64 = 1_000_000_000;

/// `name`, `name@file.py`, `name@file.js`, `java.Class.method` or `name@/binary`. A kernel's function ends in `!`.
fn frame(text: &str) -> Frame {
    let (name, place) = text.split_once('@').unwrap_or((text, ""));
    let kind = match place {
        _ if name.ends_with('!') => FrameKind::Kernel,
        _ if place.ends_with(".py") => FrameKind::CPython,
        _ if place.ends_with(".js") => FrameKind::V8,
        _ if name.starts_with("runtime.") => FrameKind::Go,
        _ if name.contains('.') && place.is_empty() => FrameKind::Jvm,
        _ => FrameKind::User,
    };
    let binary = Some(BinaryInfo { path: place.into(), ..BinaryInfo::default() }.into());
    let frame = Frame::named(name.trim_end_matches('!'), kind);
    match kind {
        _ if place.is_empty() => frame,
        FrameKind::User => Frame { binary, ..frame },
        _ => Frame { file: Some(place.into()), ..frame },
    }
}

fn kernel(reason: Reason, idle: bool) -> Waited {
    Wait { reason, idle }.into()
}

/// One window of one process. Stacks are written from their root.
#[derive(Default)]
struct Scene {
    frames: Vec<Location>,
    stacks: Stacks,
}

impl Scene {
    fn stack(&mut self, text: &str) -> StackId {
        // The markers come first.
        self.frames.resize(self.stacks.frames.len(), frame("marker").into());
        let first = self.frames.len() as u64;
        self.frames.extend(text.split(' ').rev().map(|text| Location::from(frame(text))));
        self.stacks.intern(&Vec::from_iter((first..self.frames.len() as u64).map(RawFrame::Kernel))).unwrap()
    }

    /// A second's wait of a thread, and the thread and stack that ended it.
    fn wait(&mut self, tid: u32, waited: Waited, stack: &str, waker: Option<(u32, &str)>) {
        let (stack, waker) = (self.stack(stack), waker.map(|(tid, stack)| (tid, self.stack(stack))));
        let waker = waker.map(|(tid, stack)| SampledWaker { thread: Some((1, tid)), stack, waits_here_too: false });
        let ending = Ending::Ended { nanos: SECOND, weight_nanos: SECOND };
        self.stacks.log.add(SampledWait { thread: (1, tid), waited, ending, stack, waker });
    }

    fn judge(&mut self, waited: Waited, stack: &str) -> (Reason, HoldsUp) {
        let rules = IdleRules {
            after: Duration::ZERO,
            functions: vec!["next_job".into()],
            never_functions: vec!["Pool::get".into()],
        };
        let (stack, mut lasting) = (self.stack(stack), Classifier::new(rules));
        let mut classifier =
            lasting.start_window(&self.frames, &self.stacks, &HashMap::default(), Duration::from_secs(10));
        classifier.learn();
        let verdict = classifier.judge(1, waited, stack, false);
        (verdict.wait.reason, verdict.holds_up)
    }
}

#[test]
fn a_runtimes_frames_correct_the_kernels_guess_and_the_users_rules_correct_both() {
    let (parked, epoll) = (kernel(Lock, true), kernel(Poll, true));
    let (python, asyncio) = ("python3.11+0x1@/usr/bin/python3.11", "/usr/lib/python3.11/asyncio");
    let pool = "java.util.concurrent.ThreadPoolExecutor.runWorker";
    for (waited, stack, expected) in [
        (parked, "main syscall".into(), (Lock, Nothing)),
        (kernel(Lock, false), "main <std::sys::Condvar>::wait syscall".into(), (Lock, Nothing)),
        (parked, "main db::Pool::get pthread_cond_wait".into(), (Lock, Work)),
        (kernel(Pipe, false), "next_job read".into(), (Pipe, Nothing)),
        (kernel(Disk, false), "sem_wait read".into(), (Disk, Work)),
        (parked, format!("work@a.py {python} sem_wait"), (Lock, Work)),
        (parked, format!("work@a.py {python} pthread_cond_timedwait"), (Gil, Work)),
        (parked, format!("work@a.py wait@/usr/lib/python3.11/threading.py {python} sem_wait"), (Lock, Nothing)),
        (epoll, format!("main@a.py run@{asyncio}/runners.py _run_once@{asyncio}/base_events.py"), (Poll, Nothing)),
        (kernel(Sleep, false), format!("_run@{asyncio}/events.py tick@a.py {python}"), (Sleep, EventLoop)),
        (epoll, "thumb@a.js node::SyncProcessRunner::Run@/bin/node epoll_pwait".into(), (Child, EventLoop)),
        (parked, "Shop.buy java.util.concurrent.locks.ReentrantLock.lock pthread_cond_wait".into(), (Lock, Work)),
        (parked, "Shop.buy MemAllocator::allocate@/libjvm.so pthread_cond_wait".into(), (Gc, Work)),
        (parked, format!("{pool} java.util.concurrent.ThreadPoolExecutor.getTask pthread_mutex_lock"), (Lock, Nothing)),
        (kernel(Sleep, false), "runtime.mstart runtime.sysmon runtime.usleep".into(), (Sleep, Nothing)),
        (kernel(Child, false), "main@/bin/java JLI_Launch@/libjli.so pthread_join".into(), (Child, Nothing)),
        (epoll, "PortalRun@/postgres heap_update@/postgres ProcSleep@/postgres epoll_wait".into(), (Lock, Work)),
        (kernel(Sleep, false), "[truncated] nanosleep".into(), (Sleep, Unknown)),
    ] {
        assert_eq!(Scene::default().judge(waited, &stack), expected, "{stack}");
    }
}

#[test]
fn a_hung_peer_holds_work_up_however_long_and_an_idle_client_never_does() {
    for (awaited, expected) in [(Awaited::Reply, Work), (Awaited::Unknown, Unknown), (Awaited::Request, Nothing)] {
        let waited = Waited { awaited, is_long: true, ..kernel(Network, false) };
        assert_eq!(Scene::default().judge(waited, "main talk read"), (Network, expected));
    }
}

#[test]
fn a_condition_variable_is_a_pool_if_those_who_wait_also_wake() {
    const TAKE: &str = "worker order take pthread_cond_wait";
    for (wakers, expected) in [
        ([(2, "worker order give pthread_cond_signal"), (1, "worker order give pthread_cond_signal")], Work),
        ([(9, "main give pthread_cond_signal"); 2], Nothing),
        // One waiter passes a wakeup on to the next from within the wait.
        ([(9, "main give pthread_cond_signal"), (1, TAKE)], Nothing),
    ] {
        let mut scene = Scene::default();
        (1..).zip(wakers).for_each(|(tid, waker)| scene.wait(tid, kernel(Lock, true), TAKE, Some(waker)));
        assert_eq!(scene.judge(kernel(Lock, true), TAKE), (Lock, expected), "{wakers:?}");
    }
}

#[test]
fn a_sleep_is_a_timer_alone_and_is_work_between_two_waits_for_work() {
    const SLEEP: &str = "main handle back_off nanosleep";
    let (sleep, accept, epoll) = (kernel(Sleep, false), kernel(Network, true), kernel(Poll, true));
    for (waits, expected) in [
        (vec![(sleep, SLEEP)], Unknown),
        (vec![(sleep, SLEEP); 3], Nothing),
        (vec![(accept, "main accept"), (sleep, SLEEP), (accept, "main accept")], Work),
        (vec![(epoll, "main epoll_wait"), (sleep, SLEEP), (epoll, "main epoll_wait")], EventLoop),
        // It waited for something once, as it started.
        (vec![(accept, "main accept"), (sleep, SLEEP), (sleep, SLEEP)], Unknown),
    ] {
        let mut scene = Scene::default();
        waits.iter().for_each(|&(waited, stack)| scene.wait(1, waited, stack, None));
        assert_eq!(scene.judge(sleep, SLEEP), (Sleep, expected), "{}", waits.len());
    }
    let mut busy = Scene::default();
    (0..3).for_each(|_| busy.wait(1, sleep, SLEEP, None));
    busy.stacks.log.cpu_nanos.insert((1, 1), 7 * SECOND);
    assert_eq!(busy.judge(sleep, SLEEP), (Sleep, Unknown));
}

#[test]
fn a_worker_that_awaits_a_request_on_each_connection_is_still_idle_at_its_queue() {
    let (mut scene, queue) = (Scene::default(), "work next_client pop pthread_cond_wait");
    for _ in 0..3 {
        scene.wait(1, kernel(Lock, true), queue, Some((9, "main pthread_cond_signal")));
        scene.wait(1, Waited { awaited: Awaited::Request, ..kernel(Network, false) }, "work serve read", None);
    }
    assert_eq!(scene.judge(kernel(Lock, true), queue), (Lock, Nothing));
}
