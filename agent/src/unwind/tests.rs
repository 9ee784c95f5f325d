use super::*;
use parking_lot::Mutex;
use sojourn_binary::Files;
use sojourn_capture::{Snapshot, Thread};
use sojourn_model::{Registers, UserStack};
use sojourn_process::{Admission, Table};
use sojourn_runtimes::Runtime;

/// It hangs while the lock is held, as a read of a process's memory can.
struct Hanging(Arc<Mutex<()>>);

impl Runtime for Hanging {
    fn version(&self) -> String {
        "1".into()
    }

    fn claims(&self, _: u64, _: bool) -> bool {
        drop(self.0.lock());
        false
    }

    fn weight(&self) -> usize {
        0
    }

    fn age(&mut self) {}

    fn forget(&mut self) {}
}

fn request(process: &Process) -> Request {
    let mut user = UserStack::default();
    user.registers.0[Registers::PROGRAM_COUNTER] = request as *const () as u64;
    let thread = Thread { tid: process.pid, ..Thread::default() };
    let snapshot =
        Snapshot { time: 0, thread, kernel: Vec::new(), kernel_cut: false, user: Some(user), span: Ok(None) };
    Request { space: process.address_space(), snapshot, unread: None, class: None }
}

#[test]
fn a_process_that_hangs_its_worker_delays_no_other_and_still_gets_its_native_frames() {
    let (files, lock) = (Files::default(), Arc::new(Mutex::new(())));
    let (pool, catalog) = (files.pool.clone(), Some(Catalog::default()));
    let mut scheduler = Scheduler::new(Settings { pool, frame_pointers_only: false, catalog });
    let admission = Admission { launcher: None, admits: Box::new(|_| true), hears_changes: true, names_threads: false };
    let mut table = Table::new(files, admission);
    let [hung, other] = [std::process::id(), std::os::unix::process::parent_id()].map(|pid| table.find(pid, 0));
    let runtimes = scheduler.activate(&hung).runtimes.as_mut().unwrap();
    runtimes.attach(&Catalog::default(), "test", Box::new(Hanging(lock.clone())));
    let run_until = |scheduler: &mut Scheduler, is_done: &dyn Fn(&Scheduler) -> bool| {
        let start = Instant::now();
        while !is_done(scheduler) {
            assert!(start.elapsed() < Duration::from_secs(60), "it never finished");
            scheduler.run(&mut ProcessMaps::default(), CHECK_INTERVAL);
        }
    };

    let _held = lock.lock();
    let first = scheduler.submit(&hung, request(&hung));
    run_until(&mut scheduler, &Scheduler::is_stalled);
    let others = scheduler.submit(&other, request(&other));
    run_until(&mut scheduler, &|_| others.is_done());
    assert!(!first.is_done());

    let second = scheduler.submit(&hung, request(&hung));
    run_until(&mut scheduler, &|_| first.is_done() && second.is_done());
    assert!([first, second].iter().all(|slot| slot.take().unwrap().frames[0].binary().is_some()));
    assert_eq!(scheduler.pending_bytes(), 0);
}
