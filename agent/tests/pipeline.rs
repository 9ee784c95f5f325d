//! The pipeline from events to windows, without the kernel. The events are made up, of this very process.
#![allow(clippy::unwrap_used, reason = "a helper's panic fails its test, as it should")]

use sojourn_agent::method::{ProcessEvents, Totals, Wakers};
use sojourn_agent::replay::{
    Activity, Basis, Blocked, Cause, Event, Image, OpenWait, Predecessor, Replay, Snapshot, Thread, Weight,
};
use sojourn_agent::{Method, Options, Settings, Target};
use sojourn_config::Config;
use sojourn_model::{
    Awaited, Change, FileOffset, Inode, Link, ProcessAddress, ProfileKind, Reason, Region, Registers, Signal,
    UserStack, Wait, Window, labels,
};
use std::process::{Child, Command, Stdio};
use std::{collections::BTreeMap, hint::black_box, sync::mpsc, time::Duration};

const PERIOD: u64 = 10;
const KINDS: [ProfileKind; 4] = [ProfileKind::Cpu, ProfileKind::OffCpu, ProfileKind::Wakeups, ProfileKind::Ledger];
const LOCK: Wait = Wait { reason: Reason::Lock, idle: false };
/// The index of the BPF programs' kind of wait for the run queue.
const RUNQUEUE: usize = sojourn_abi::WAIT_RUNQUEUE as usize;

#[inline(never)]
fn outer() {
    black_box(1);
}

#[inline(never)]
fn inner() {
    black_box(2);
}

#[inline(never)]
fn other() {
    black_box(3);
}

struct Pipeline {
    replay: Replay,
    windows: mpsc::Receiver<Window>,
    /// Another process. It ends when its input closes.
    neighbour: Child,
}

impl Pipeline {
    /// With a queue that holds only a few events.
    fn start() -> Self {
        let (config, (sink, windows)) = (Config::default(), mpsc::channel());
        let options = Options {
            target: Target::Processes(vec![std::process::id()]),
            signals: [Signal::OffCpu].into_iter().collect(),
            period_nanos: PERIOD,
            frame_pointers_only: true,
            ..sojourn_agent::replay::options(&config)
        };
        let method = Method {
            totals: Totals::Exact,
            process_events: ProcessEvents::OfTargets,
            wakers: Wakers::Sampled,
            ..Method::default()
        };
        let (symbols, rules, metadata) = Default::default();
        let settings =
            Settings { symbols, idle: config.idle, rules, metadata, interval: Duration::from_secs(10), sheds: false };
        let replay =
            Replay::start(options, method, 1 << 20, settings, move |window| sink.send(window).unwrap()).unwrap();
        Self { replay, windows, neighbour: Command::new("cat").stdin(Stdio::piped()).spawn().unwrap() }
    }

    fn window(&mut self, events: impl IntoIterator<Item = Event>) -> Window {
        self.replay.round(events);
        self.replay.close_window(&KINDS);
        self.windows.recv().unwrap()
    }
}

fn thread(tid: u32, name: &str) -> Thread {
    let name = *format!("{name:\0<16}").as_bytes().first_chunk().unwrap();
    Thread { image: Image { pid: std::process::id(), time: 1 }, tid, name: Some(name), cgroups: Some(1) }
}

/// `functions` are leaf first.
fn snapshot(thread: Thread, functions: [fn(); 2]) -> Snapshot {
    let ([leaf, caller], mut registers) = (functions.map(|function| function as usize as u64), Registers::default());
    (registers.0[Registers::PROGRAM_COUNTER], registers.0[Registers::STACK_POINTER]) = (leaf, 0x1000);
    registers.0[Registers::FRAME_POINTER] = 0x1010;
    let user = UserStack { registers, links: vec![[0, caller + 1]].into(), ..UserStack::default() };
    Snapshot {
        time: sojourn_abi::now(),
        thread,
        kernel: Vec::new(),
        kernel_cut: false,
        user: Some(user),
        span: Ok(None),
    }
}

fn sample(thread: Thread, leaf: fn()) -> Event {
    Event::Stack((Cause::Cpu { samples: 1 }, snapshot(thread, [leaf, outer])).into())
}

fn wait_end(thread: Thread, since: u64, nanos: u64, has_waker: bool) -> Event {
    let blocked = Blocked {
        wait: LOCK,
        awaited: Awaited::Unknown,
        recent_sites: Default::default(),
        since,
        nanos,
        weight: Weight { nanos, basis: Basis::Exact },
        waker_weight_nanos: if has_waker { nanos } else { 0 },
        start: 0,
    };
    let (woken_from, queued, throttled, slow) = Default::default();
    let cause =
        Cause::Wait { blocked: Some(blocked), woken_from, queued, throttled, predecessor: Predecessor::None, slow };
    Event::Stack((cause, snapshot(thread, [inner, outer])).into())
}

/// Each stack's weight, by its thread's name and its functions from the root.
fn folded(window: &Window, kind: ProfileKind) -> BTreeMap<String, u64> {
    let (profile, mut sums) = (window.profile(&kind).unwrap(), BTreeMap::new());
    for (stack, value) in profile.stacks() {
        let names = stack.frames.iter().rev().map(|&id| profile.frame(id).name.trim_start_matches("pipeline::"));
        let line = Vec::from_iter(stack.labels.get(labels::THREAD_NAME).into_iter().chain(names)).join(";");
        *sums.entry(line).or_default() += value.weight;
    }
    sums
}

fn lines<const N: usize>(expected: [(&str, u64); N]) -> BTreeMap<String, u64> {
    expected.map(|(line, weight)| (line.into(), weight)).into()
}

#[test]
fn samples_get_their_names_and_lines_and_a_later_window_shares_their_frames() {
    let mut pipeline = Pipeline::start();
    let first = pipeline.window([inner, inner, other].map(|leaf| sample(thread(7, "main"), leaf)));
    assert_eq!(folded(&first, ProfileKind::Cpu), lines([("main;outer;inner", 20), ("main;outer;other", 10)]));
    let second = pipeline.window([sample(thread(7, "main"), inner)]);
    let frame = |window: &Window| {
        let found = window.profiles[0].frames().find(|frame| &*frame.name == "pipeline::inner").unwrap();
        assert!(found.file.as_ref().unwrap().ends_with("pipeline.rs") && found.line > 0);
        std::ptr::from_ref(found)
    };
    assert_eq!(frame(&first), frame(&second));
}

#[test]
fn more_samples_than_the_queue_holds_all_arrive_in_their_window() {
    let mut pipeline = Pipeline::start();
    let window = pipeline.window((0..30_000).map(|_| sample(thread(7, "main"), inner)));
    assert_eq!(folded(&window, ProfileKind::Cpu), lines([("main;outer;inner", 30_000 * PERIOD)]));
}

#[test]
fn a_window_waits_for_stacks_that_fill_most_of_the_queue() {
    let mut pipeline = Pipeline::start();
    // Each takes a worker long, as its frames go on for as far as a stack may.
    let mut deep = snapshot(thread(7, "main"), [inner, outer]);
    let links = (1..1500).map(|nth| [0x1010 + 16 * nth, outer as fn() as usize as u64 + 1]);
    deep.user.as_mut().unwrap().links = links.collect();
    pipeline.replay.round((0..70).map(|_| Event::Stack((Cause::Cpu { samples: 1 }, deep.clone()).into())));
    let window = pipeline.window([]);
    assert_eq!(window.profiles[0].total().samples, 70);
    assert!(window.profiles[0].stacks().all(|(stack, _)| stack.frames.len() > 1000));
}

#[test]
fn a_stack_sees_the_mappings_of_its_own_time() {
    let (mut pipeline, at) = (Pipeline::start(), inner as fn() as usize as u64);
    let region = Region {
        range: ProcessAddress(at)..ProcessAddress(at + 1),
        offset: FileOffset(0),
        inode: Inode::default(),
        // Anonymous memory with the same bytes would keep its names.
        path: b"[vdso]".into(),
    };
    let replaced = Event::Change { time: 2, change: Change::Map { pid: std::process::id(), region } };
    let window =
        pipeline.window([sample(thread(7, "before"), inner), replaced.clone(), sample(thread(7, "after"), inner)]);
    assert_eq!(folded(&window, ProfileKind::Cpu), lines([("before;outer;inner", 10), ("after;outer;[vdso]+0x0", 10)]));
    // After lost records, the process is read again.
    let window = pipeline.window([Event::Change { time: 3, change: Change::Gap }, sample(thread(7, "main"), inner)]);
    assert_eq!(folded(&window, ProfileKind::Cpu), lines([("main;outer;inner", 10)]));
}

#[test]
fn a_waker_is_joined_to_the_wait_that_it_ended_also_across_a_windows_end() {
    let mut pipeline = Pipeline::start();
    let cause =
        Cause::Waker { woken_tid: 7, time: sojourn_abi::now() + 60_000_000_000, recent_sites: Default::default() };
    pipeline.window([Event::Stack((cause, snapshot(thread(8, "holder"), [other, outer])).into())]);
    let window = pipeline.window([wait_end(thread(7, "main"), 1, 500, true), wait_end(thread(7, "main"), 2, 30, true)]);
    assert_eq!(folded(&window, ProfileKind::OffCpu), lines([("main;outer;inner", 530)]));
    let wakeups = folded(&window, ProfileKind::Wakeups);
    assert_eq!((wakeups["main;outer;inner;[woken by lost]"], wakeups.values().sum::<u64>()), (30, 530), "{wakeups:?}");
}

#[test]
fn a_wait_that_outlasts_windows_gives_each_its_part_once() {
    let mut pipeline = Pipeline::start();
    let open = |until, leaf| {
        let snapshot = snapshot(thread(7, "main"), [leaf, outer]);
        Event::OpenWait(
            OpenWait { wait: LOCK, awaited: Awaited::Unknown, since: 100, until, snapshot, stack: None }.into(),
        )
    };
    // Its stack is read for the first window only. In the last, the thread runs before the window closes.
    let windows = [
        vec![open(300, inner)],
        vec![open(700, other)],
        vec![open(800, inner), wait_end(thread(7, "main"), 100, 5, false)],
        vec![],
    ];
    let parts = windows.map(|events| folded(&pipeline.window(events), ProfileKind::OffCpu));
    let part = |nanos| lines([("main;outer;inner", nanos)]);
    assert_eq!(parts, [part(200), part(400), part(105), lines([])]);
}

#[test]
fn totals_are_exact_and_time_without_a_stack_is_marked() {
    let mut pipeline = Pipeline::start();
    let thread = Thread { image: Image { pid: pipeline.neighbour.id(), time: 1 }, ..thread(7, "main") };
    let mut activity = Activity { thread, lives_on: true, cpu_nanos: 1234, lost_samples: 3, ..Activity::default() };
    (activity.wait_times[RUNQUEUE].nanos, activity.wait_times[RUNQUEUE].sampled_nanos) = (77, 77);
    let window = pipeline.window([Event::Activity(activity.into())]);
    assert_eq!(folded(&window, ProfileKind::Ledger), lines([("main;[on-cpu]", 1234), ("main;[off-cpu]", 77)]));
    assert_eq!(folded(&window, ProfileKind::Cpu), lines([("main;[lost]", 3 * PERIOD)]));
    assert_eq!(folded(&window, ProfileKind::OffCpu), lines([("main;[unsampled]", 77)]));
    let usage = window.usage.iter().find(|(workload, _)| workload.get(labels::SERVICE_NAME) == Some("cat"));
    assert_eq!(usage.unwrap().1.cpu_nanos, 1234);
}

#[test]
fn a_crowd_of_thread_names_is_merged_with_a_note_and_loses_no_time() {
    let mut pipeline = Pipeline::start();
    let window = pipeline.window((0..20_000).map(|tid| sample(thread(tid, &format!("worker-{tid}")), inner)));
    let stacks = folded(&window, ProfileKind::Cpu);
    assert_eq!((stacks.len(), stacks["worker-*;outer;inner"]), (2049, (20_000 - 2048) * PERIOD));
    assert!(window.profiles[0].notes[0].contains("thread names"));
    assert!(pipeline.window([sample(thread(7, "main"), inner)]).profiles[0].notes.is_empty());
}

#[test]
fn a_sample_within_a_span_has_its_ids() {
    let (mut pipeline, link) = (Pipeline::start(), Link::new([1; 16], [2; 8]));
    let within = Snapshot { span: Ok(link), ..snapshot(thread(7, "main"), [inner, outer]) };
    let window =
        pipeline.window([Event::Stack((Cause::Cpu { samples: 2 }, within).into()), sample(thread(7, "main"), inner)]);
    let parts = window.profiles[0].stacks().map(|(stack, value)| (Link::of(&stack.labels), value.samples));
    assert_eq!(BTreeMap::from_iter(parts), [(None, 1), (link, 2)].into());
}
