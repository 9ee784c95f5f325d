//! A census of made-up tasks, whose true time is known.

use super::*;
use crate::stack::{RuntimeFrame, RuntimeStack};
use std::sync::{Arc, Mutex};

/// Each slot's task, its count of moves, and its stack's only frame. With how many were looked at.
#[derive(Default)]
struct World {
    tasks: Vec<(u64, u64, &'static str)>,
    looks: usize,
}

#[derive(Clone, Default)]
struct Fake(Arc<Mutex<World>>);

impl TaskList for Fake {
    fn refresh(&mut self, _: &Memory) -> Option<Listing> {
        Some(Listing { length: self.0.lock().unwrap().tasks.len(), is_cut: false })
    }

    fn look(&mut self, _: &Memory, slots: &[(usize, Print)]) -> Vec<Sighting> {
        let world = &mut *self.0.lock().unwrap();
        world.looks += slots.len();
        let see = |&(slot, known): &(usize, Print)| {
            let (task, moves, name) = world.tasks[slot];
            let print = Print::new(Some(task), moves << 1);
            let waiting = || Some(Waiting { stack: RuntimeStack::marked(name), wait: TaskWait::Parked, span: None });
            (print != known).then(|| Sighting { slot, print, waiting: waiting(), waited: Duration::ZERO })
        };
        slots.iter().filter_map(see).collect()
    }

    fn forget(&mut self) {}

    fn weight(&self) -> usize {
        0
    }
}

fn census_of(parked: u64) -> (Fake, Census) {
    let fake = Fake::default();
    fake.0.lock().unwrap().tasks = (0..parked).map(|task| (task, 0, "parked")).collect();
    let mut census = Census::new(Box::new(fake.clone()), Duration::from_secs(60));
    assert!(census.pass(&Memory::of(0), Duration::ZERO, || true) && census.is_complete());
    (fake, census)
}

/// A pass each second, with time for `blocks` more blocks, after `change`. Gives the groups at the end.
fn run(
    fake: &Fake,
    census: &mut Census,
    seconds: u64,
    blocks: usize,
    mut change: impl FnMut(u64, &mut World),
) -> Vec<TaskGroup> {
    for second in 0..seconds {
        change(second, &mut fake.0.lock().unwrap());
        let mut left = 0..blocks;
        census.pass(&Memory::of(0), Duration::from_secs(1), || left.next().is_some());
    }
    census.take()
}

fn at<'a>(groups: &'a [TaskGroup], name: &'a str) -> impl Iterator<Item = &'a TaskGroup> {
    groups.iter().filter(move |group| matches!(*group.stack.frames, [RuntimeFrame::Marker(its)] if its == name))
}

fn seconds_at(groups: &[TaskGroup], name: &str) -> f64 {
    at(groups, name).map(|group| group.nanos as f64 / 1e9).sum()
}

#[test]
fn a_few_busy_tasks_among_many_parked_ones_are_seen_in_every_pass() {
    let (fake, mut census) = census_of(100_000);
    let take_turns = |second: u64, world: &mut World| {
        for nth in 0..8 {
            world.tasks[nth as usize * 12_000] = (nth, second + 1, if nth == second % 8 { "holds" } else { "waits" });
        }
    };
    run(&fake, &mut census, 60, 15, take_turns);
    fake.0.lock().unwrap().looks = 0;
    let groups = run(&fake, &mut census, 10, 15, take_turns);
    assert_eq!(["waits", "holds", "parked"].map(|name| seconds_at(&groups, name)), [70.0, 10.0, 999_920.0]);
    assert!(fake.0.lock().unwrap().looks < 8000);
}

#[test]
fn short_waits_of_tasks_that_seldom_run_get_their_true_time() {
    let ((fake, mut census), mut busy) = (census_of(20_000), Vec::<usize>::new());
    let mut random = fastrand::Rng::with_seed(1);
    let groups = run(&fake, &mut census, 1000, 7, |second, world| {
        busy.drain(..).for_each(|slot| world.tasks[slot] = (slot as u64, 2 * second + 1, "parked"));
        busy.extend((0..20).map(|_| random.usize(..20_000)));
        busy.iter().for_each(|&slot| world.tasks[slot] = (slot as u64, 2 * second + 2, "waits"));
    });
    let [waits, parked] = ["waits", "parked"].map(|name| seconds_at(&groups, name));
    assert!((18_000.0..22_000.0).contains(&waits) && waits + parked == 20_000_000.0, "{waits} {parked}");
}

#[test]
fn a_wait_becomes_long_and_a_stack_whose_tasks_end_is_short_lived() {
    let (fake, mut census) = census_of(3);
    let groups = run(&fake, &mut census, 100, 0, |second, world| {
        (world.tasks[0], world.tasks[1]) = ((second, second + 1, "serves"), (1, second + 1, "loops"));
    });
    let states = |name| {
        Vec::from_iter(
            at(&groups, name).map(|it| (it.state.is_long, it.state.is_short_lived, it.nanos / 1_000_000_000)),
        )
    };
    assert_eq!((states("serves"), states("loops")), (vec![(false, true, 100)], vec![(false, false, 100)]));
    assert_eq!(states("parked"), [(false, false, 59), (true, false, 41)]);
}

#[test]
fn a_stack_stays_short_lived_through_windows_with_one_pass_or_none() {
    const WINDOW: Duration = Duration::from_secs(10);
    let (fake, mut census) = census_of(1);
    // The task that a window's only pass finds, if it has one.
    let windows = [Some(1), Some(2), Some(3), None, Some(4), None].into_iter().chain([Some(4); 5]);
    let is_short_lived = |task: Option<u64>| {
        match task {
            Some(task) => {
                fake.0.lock().unwrap().tasks[0] = (task, 0, "serves");
                census.pass(&Memory::of(0), WINDOW, || true);
            }
            None => census.coast(WINDOW),
        }
        char::from(b'0' + u8::from(at(&census.take(), "serves").all(|it| it.state.is_short_lived)))
    };
    assert_eq!(String::from_iter(windows.map(is_short_lived)), "00111111110");
}

#[test]
fn tasks_that_there_was_no_time_for_are_marked() {
    let (fake, mut census) = census_of(0);
    let groups = run(&fake, &mut census, 1, 0, |_, world| world.tasks = vec![(1, 0, "parked"); 1000]);
    assert_eq!(["parked", "[unsampled]"].map(|name| seconds_at(&groups, name)), [256.0, 744.0]);
}

#[test]
fn tasks_that_a_slow_scan_has_not_come_by_for_long_are_counted() {
    for (parked, expected) in [(1000, 0.0..0.01), (100_000, 0.7..0.9)] {
        let (fake, mut census) = census_of(parked);
        run(&fake, &mut census, 200, 100, |_, _| {});
        assert!(expected.contains(&census.overdue_share()), "{}", census.overdue_share());
    }
}
