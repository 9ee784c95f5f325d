//! Captures the events of its PID namespace, and replays them as a node with 256 busy CPUs would make them: through the
//! whole pipeline, into a store, and encoded for OTLP, Pyroscope and Prometheus. In between it waits for a line of input,
//! so that the load can be stopped. Its argument is a folder whose filesystem hangs. `bench/host` runs it.

use anyhow::{Context, Result, ensure};
use rustix::time::{ClockId, clock_gettime};
use sojourn_agent::replay::{self, Cause, Event, Replay};
use sojourn_agent::{Options, Settings, SymbolOptions};
use sojourn_config::Config;
use sojourn_exporters::{DataDir, metrics::Metrics, otlp, pyroscope, store::Store};
use sojourn_model::{Change, Frame, Inode, Labels, ProcessAddress, ProfileKind, Region, Window};
use std::hint::black_box;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

const CPUS: usize = 256;
const WINDOW: Duration = Duration::from_secs(10);
const SAMPLES_PER_WINDOW: usize = CPUS * 19 * 10;
const ROUNDS_PER_WINDOW: usize = 160;
/// What capture gives such a node.
const RING_BYTES: usize = 16 << 20;
const KINDS: [ProfileKind; 5] =
    [ProfileKind::Cpu, ProfileKind::OffCpu, ProfileKind::Ledger, ProfileKind::Wakeups, ProfileKind::Tail];

fn cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// A sink that does the exporters' work, and then tells how many of the window's samples have a stack.
fn exporters(config: &Config) -> Result<(impl FnMut(Window) + use<>, Receiver<u64>)> {
    let mut store = Store::open(DataDir::open("replayed-data".as_ref())?.into(), config.store)?;
    let (mut metrics, (sender, samples)) = (Metrics::new(config.max_series, config.series_expiry, 0), mpsc::channel());
    let sink = move |window: Window| {
        let (exported, resource) = (window.profiles.iter().filter(|it| it.kind.is_exported()), Labels::default());
        drop(black_box(otlp::encode_profiles(exported.clone(), &resource)));
        black_box(pyroscope::encode(exported));
        store.add(&window);
        metrics.add(&window);
        black_box(otlp::encode_metrics(&metrics.of_workloads(), "replay", &resource, window.span.end));
        let cpu = &window.profiles[0];
        let kept = cpu.stacks().filter(|(stack, _)| &*cpu.frame(stack.frames[0]).name != Frame::LOST);
        let _if_still_wanted = sender.send(kept.map(|(_, value)| value.samples).sum());
    };
    Ok((sink, samples))
}

fn main() -> Result<()> {
    let (config, hung) = (Config::default(), std::env::args().nth(1).context("name a folder that hangs")?);
    let settings = Settings {
        symbols: SymbolOptions { runtimes: true, scratch: vec![".".into()], ..Default::default() },
        idle: config.idle.clone(),
        rules: Default::default(),
        metadata: Default::default(),
        interval: WINDOW,
        sheds: false,
    };
    let (sink, windows) = exporters(&config)?;
    let (mut replay, saved) = Replay::capture(
        Options { period_nanos: 1_000_000_000 / 997, ..replay::options(&config) },
        WINDOW,
        RING_BYTES,
        settings,
        sink,
    )?;
    replay.close_window(&KINDS);
    windows.recv()?;
    let (mut samples, mut waits, mut totals) = (Vec::new(), Vec::new(), Vec::new());
    for event in saved {
        match event {
            Event::Stack(stack) if matches!(stack.0, Cause::Cpu { .. }) => samples.push(stack.1),
            Event::Stack(_) => waits.push(event),
            Event::Activity(_) | Event::Calls(_) => totals.push(event),
            _ => {}
        }
    }
    println!("captured {}", samples.len());
    std::io::stdin().read_line(&mut String::new())?;

    let victim = samples[samples.len() / 2].thread.image;
    let mut samples = samples.iter().cycle().map(|it| Event::Stack((Cause::Cpu { samples: 1 }, it.clone()).into()));
    // The kernel limits the rate of waits' stacks for the whole node. Threads and their totals grow with the CPUs.
    let (waits_per_round, copies) = (waits.len() / ROUNDS_PER_WINDOW, CPUS / sojourn_agent::online_cpus()?.len());
    let mut waits = waits.iter().cycle().cloned();
    for phase in ["warm", "well", "well", "well", "hung", "hung", "hung"] {
        let (start, before, mut lag) = (Instant::now(), cpu_seconds(), Duration::ZERO);
        if phase == "hung" {
            let (range, inode) =
                (ProcessAddress(4096)..ProcessAddress(1 << 47), Inode { device: (0, 9999), number: 1 });
            let region = Region { range, offset: Default::default(), inode, path: format!("{hung}/libhung.so").into() };
            replay.round([Event::Change { time: victim.time, change: Change::Map { pid: victim.pid, region } }]);
        }
        for round in 1..=ROUNDS_PER_WINDOW as u32 {
            let due = start + WINDOW * round / ROUNDS_PER_WINDOW as u32;
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            let samples = samples.by_ref().take(SAMPLES_PER_WINDOW / ROUNDS_PER_WINDOW);
            replay.round(samples.chain(waits.by_ref().take(waits_per_round)));
            lag = lag.max(due.elapsed());
        }
        replay.round(totals.iter().cycle().take(copies * totals.len()).cloned());
        replay.close_window(&KINDS);
        let delivered = windows.recv()?;
        ensure!(delivered == SAMPLES_PER_WINDOW as u64, "{delivered} of {SAMPLES_PER_WINDOW} samples came out");
        println!("{phase} cpu {}", 100.0 * (cpu_seconds() - before) / WINDOW.as_secs_f64());
        println!("{phase} lag {}", lag.as_secs_f64() * 1e3);
    }
    Ok(replay.finish()?)
}
