//! Captures the samples of its PID namespace, and replays them: as fast as it can, and then as 256 busy CPUs would
//! make them. In between it waits for a line of input, so that the load can be stopped. `bench/host` runs it.

use anyhow::{Result, ensure};
use rustix::time::{ClockId, clock_gettime};
use sojourn_agent::{Options, Target, replay::Replay};
use sojourn_config::Config;
use sojourn_model::{Loss, Signal};
use std::sync::mpsc;
use std::time::{Duration, Instant};

const LARGE_NODE_RATE: usize = 256 * 19;
const WINDOW_SECONDS: usize = 10;
const ROUNDS_A_SECOND: usize = 8;

fn cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

fn main() -> Result<()> {
    let config = Config::default();
    let options = Options {
        target: Target::Everything,
        signals: [Signal::Cpu].into_iter().collect(),
        period_nanos: 1_000_000_000 / 997,
        cpus: None,
        user_memory: config.user_memory,
        wait_stacks_per_second: config.wait_stacks_per_second,
        wakers: false,
        subjects: false,
        events: Vec::new(),
        counters: Vec::new(),
        budget: None,
        may_exclude: false,
        replaces: None,
        frame_pointers_only: false,
        probes: Default::default(),
    };
    let (named, windows) = mpsc::channel();
    let sink = move |window: sojourn_model::Window| {
        let samples = window.profiles.iter().map(|profile| profile.total().samples).sum::<u64>();
        let _ = named.send((samples as usize, window.health.lost(Loss::RuntimeFrames)));
    };
    let mut replay = Replay::capture(&options, config.idle, Duration::from_secs(WINDOW_SECONDS as u64), sink)?;
    replay.close_window()?;
    windows.recv()?;
    println!("captured {}", replay.captured());
    std::io::stdin().read_line(&mut String::new())?;

    let count = LARGE_NODE_RATE * WINDOW_SECONDS;
    for _ in 0..7 {
        let before = cpu_seconds();
        replay.feed(count);
        println!("rate {}", count as f64 / (cpu_seconds() - before));
        replay.close_window()?;
        let (samples, short) = windows.recv()?;
        ensure!(samples == count, "{samples} of {count} samples came out");
        println!("short {}", 100.0 * short as f64 / count as f64);
    }

    for _ in 0..3 {
        let (start, before, mut latest) = (Instant::now(), cpu_seconds(), Duration::ZERO);
        for round in 1..=WINDOW_SECONDS * ROUNDS_A_SECOND {
            let due = start + Duration::from_secs(round as u64) / ROUNDS_A_SECOND as u32;
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            replay.feed(LARGE_NODE_RATE / ROUNDS_A_SECOND);
            latest = latest.max(due.elapsed());
        }
        replay.close_window()?;
        ensure!(windows.recv()?.0 == count, "samples went missing");
        println!(
            "cpu {}\nlag {}",
            100.0 * (cpu_seconds() - before) / WINDOW_SECONDS as f64,
            latest.as_secs_f64() * 1e3
        );
    }
    Ok(replay.finish()?)
}
