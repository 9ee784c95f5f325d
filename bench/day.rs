//! day FOLDER HOURS: fills a store, under the default bounds, with the windows of a node whose 64 CPUs are all busy.
//! `bench/history` runs it, and docs/performance.md describes the node.

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use sojourn_config::Config;
use sojourn_exporters::{DataDir, store::Store};
use sojourn_model::{
    BinaryInfo, Frame, FrameId, FrameKind, Labels, Profile, ProfileKind, Reason, SharedFrame, TimeRange, Value, Wait,
    Window, labels,
};
use std::sync::Arc;
use std::time::SystemTime;

const SECOND: u64 = 1_000_000_000;
const PERIOD: u64 = SECOND / 19;
const SAMPLES_PER_WINDOW: usize = 64 * 19 * 10;
const WAITS_PER_WINDOW: usize = 1000;
const SERVICES: usize = 40;
const PODS: usize = 110;
const THREAD_NAMES: usize = 4;
const FUNCTIONS: usize = 600;
const CALL_SITES: usize = 6;
const WAITS: [Reason; 3] = [Reason::RunQueue, Reason::Lock, Reason::Network];

/// Below `count`, and mostly small. A greater `skew` favours those more.
fn skewed(random: &mut Rng, count: usize, skew: u32) -> usize {
    (random.f64().powi(skew as i32) * count as f64) as usize
}

/// For each function and call site, its frame and the function that it calls.
type Program = Vec<(SharedFrame, usize)>;

fn program(service: usize, random: &mut Rng) -> Program {
    let binary =
        Arc::new(BinaryInfo { path: format!("/app/service{service}").into(), size: 1 << 26, ..Default::default() });
    let site = |nth: usize| {
        let function = nth / CALL_SITES;
        let name = format!("service{service}::module{}::Type{}::method_{function:x}", function / 100, function / 10);
        let frame = Frame {
            binary: Some(binary.clone()),
            offset: 37 * nth as u64,
            file: Some(format!("/src/service{service}/module{}/file{}.rs", function / 100, function / 20).into()),
            line: 5 * nth as u32 % 900,
            ..Frame::named(name, FrameKind::User)
        };
        (frame.into(), skewed(random, FUNCTIONS, 2))
    };
    (0..FUNCTIONS * CALL_SITES).map(site).collect()
}

/// A random walk of 12 to 40 calls. The outer ones are nearly always the same, and the inner ones less and less.
fn stack(program: &Program, profile: &mut Profile, random: &mut Rng) -> Vec<FrameId> {
    let (mut function, depth) = (0, 12 + skewed(random, 28, 2));
    let mut frames = Vec::from_iter((0..depth).map(|level| {
        let takes_usual_path = random.usize(..100) >= if level < 6 { 2 } else { 12 };
        let (frame, callee) =
            &program[function * CALL_SITES + if takes_usual_path { 0 } else { random.usize(..CALL_SITES) }];
        function = *callee;
        profile.intern(frame.clone())
    }));
    frames.reverse();
    frames
}

/// The labels of its threads. A pod is replaced every four hours.
fn pod(nth: usize, window: u64) -> [Labels; THREAD_NAMES] {
    let (service, id) =
        (format!("service{}", nth % SERVICES), (window + 13 * nth as u64) / 1440 * PODS as u64 + nth as u64);
    let process = Labels::from_iter([
        (labels::SERVICE_NAME, service.clone()),
        (labels::DEPLOYMENT, service.clone()),
        (labels::POD, format!("{service}-{id:x}")),
        (labels::EXECUTABLE_NAME, service),
        (labels::NAMESPACE, "shop".into()),
        (labels::HOST_NAME, "node-1".into()),
        (labels::PROCESS_PID, (1000 + id).to_string()),
        (labels::CONTAINER_ID, format!("{:064x}", u128::from(id).wrapping_mul(u128::MAX / 977))),
        (labels::POD_UID, format!("{:032x}", u128::from(id).wrapping_mul(u128::MAX / 991))),
    ]);
    std::array::from_fn(|thread| process.with(labels::THREAD_NAME, format!("worker-{thread}")))
}

fn window(nth: u64, span: TimeRange, programs: &[Program], random: &mut Rng) -> Window {
    let kinds = [ProfileKind::Cpu, ProfileKind::OffCpu, ProfileKind::Wakeups, ProfileKind::Tail, ProfileKind::Ledger];
    let [mut cpu, mut off_cpu, mut wakeups, mut tail, mut ledger] = kinds.map(Profile::new);
    let pods = Vec::from_iter((0..PODS).map(|it| pod(it, nth)));
    let pick = |random: &mut Rng| {
        let pod = skewed(random, PODS, 2);
        (&pods[pod][random.usize(..THREAD_NAMES)], &programs[pod % SERVICES])
    };
    cpu.period_nanos = PERIOD;
    for _ in 0..SAMPLES_PER_WINDOW {
        let (thread, program) = pick(random);
        let frames = stack(program, &mut cpu, random);
        cpu.add(thread.clone(), frames, Value { samples: 1, weight: PERIOD });
    }
    for nth in 0..WAITS_PER_WINDOW {
        let ((thread, program), wait) = (pick(random), Wait::new(WAITS[nth % WAITS.len()]));
        let (waiting, value) = (wait.label(thread), Value { samples: 0, weight: random.u64(1000..SECOND / 10) });
        let slow = (nth % 5 == 0).then(|| waiting.with(labels::START_TIME, (span.start + nth as u64).to_string()));
        let woken = (nth % 2 == 0).then(|| waiting.clone());
        for (profile, labels) in [(&mut off_cpu, Some(waiting)), (&mut wakeups, woken), (&mut tail, slow)] {
            let Some(labels) = labels else { continue };
            let frames = stack(program, profile, random);
            profile.add(labels, frames, value);
        }
    }
    let mut window = Window { span, has_syscalls: true, ..Window::default() };
    for threads in &pods {
        for thread in threads {
            ledger.add_marked(thread.clone(), Frame::ON_CPU, random.u64(..3 * SECOND));
            WAITS
                .iter()
                .for_each(|&it| ledger.add_marked(Wait::new(it).label(thread), Frame::OFF_CPU, random.u64(..SECOND)));
        }
        let usage = window.usage.entry(threads[0].workload()).or_default();
        for name in ["read", "write", "futex", "epoll_wait", "recvfrom", "sendto", "openat", "close", "mmap", "fsync"] {
            let calls = &mut usage.syscalls.entry(name.into()).or_default().ok;
            calls.counts.extend((-150..-130).map(|bucket| (bucket, random.u64(..2000))));
            calls.sum_nanos = random.u64(..SECOND);
        }
    }
    window.profiles = vec![cpu, off_cpu, wakeups, tail, ledger];
    window
}

fn main() -> Result<()> {
    let [folder, hours] = [1, 2].map(|nth| std::env::args().nth(nth).context("usage: day FOLDER HOURS"));
    let (windows, mut random) = (hours?.parse::<u64>()? * 360, Rng::with_seed(1));
    let mut store = Store::open(DataDir::open(folder?.as_ref())?.into(), Config::default().store)?;
    let programs = Vec::from_iter((0..SERVICES).map(|service| program(service, &mut random)));
    let (first, mut stacks) = (TimeRange::nanos(SystemTime::now()) - windows * 10 * SECOND, 0);
    for nth in 0..windows {
        let span = TimeRange { start: first + nth * 10 * SECOND, end: first + (nth + 1) * 10 * SECOND };
        let window = window(nth, span, &programs, &mut random);
        stacks += window.profiles[0].stacks().len() as u64;
        store.add(&window);
    }
    ensure!(store.progress().rejected == 0, "a window wasn't stored");
    let cpu_nanos = windows * SAMPLES_PER_WINDOW as u64 * PERIOD;
    println!("{} {} {cpu_nanos} {}", first / SECOND, first / SECOND + windows * 10, stacks / windows);
    Ok(())
}
