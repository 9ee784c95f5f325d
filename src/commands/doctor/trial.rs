//! Runs the real pipeline on one thread of our own, and checks that each signal saw what that thread did.

use rustix::time::{ClockId, clock_gettime};
use sojourn_agent::{Agent, Error, Target};
use sojourn_config::Config;
use sojourn_model::{Frame, Profile, ProfileKind, Signal, Signals, State, Status, Window};
use std::{sync::mpsc, time::Duration};

const SPIN: Duration = Duration::from_millis(100);
const SLEEP: Duration = Duration::from_millis(30);
const CALLS: u64 = 100;
const TOUCHED_BYTES: usize = 8 << 20;

fn act() {
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or(Duration::MAX);
    let start = cpu_time();
    while cpu_time() < start.saturating_add(SPIN) {
        (0..100_000).for_each(|step| _ = std::hint::black_box(step));
    }
    std::thread::sleep(SLEEP);
    drop(std::hint::black_box(vec![1u8; TOUCHED_BYTES]));
    (0..CALLS).for_each(|_| _ = rustix::process::getppid());
}

pub fn run(config: &Config) -> anyhow::Result<Vec<Status>> {
    let ((announce, tid), (begin, begun)) = (mpsc::channel(), mpsc::channel());
    // A thread of its own, so that the agent's threads aren't its children.
    let actor = std::thread::Builder::new().name("sojourn-trial".into()).spawn(move || {
        let _ = announce.send(rustix::thread::gettid().as_raw_pid() as u32);
        begun.iter().take(1).for_each(|()| act());
    })?;
    let config = Config {
        signals: Signals::ALL,
        frequency: 199,
        user_memory: config.user_memory,
        budget: None,
        interval: Duration::from_secs(3600),
        ..Config::default()
    };
    let options = crate::commands::capture_options(&config, Target::Threads(vec![tid.recv()?]));
    let (sink, windows) = mpsc::channel();
    let settings = crate::commands::agent_settings(&config, None);
    let agent = match Agent::start(options, settings, move |window| drop(sink.send(window))) {
        Err(Error::NoSignal(statuses)) => return Ok(statuses),
        agent => agent?,
    };
    begin.send(())?;
    actor.join().map_err(|_| anyhow::anyhow!("the test thread crashed"))?;
    let statuses = agent.statuses().to_vec();
    agent.stop()?;
    let window = windows.recv()?;
    Ok(Signal::ALL.into_iter().zip(statuses).map(|(signal, status)| judge(signal, status, &window)).collect())
}

fn has_whole_stack(profile: &Profile) -> bool {
    let is_marker = |name: &str| [Frame::TRUNCATED, Frame::LOST].contains(&name);
    profile.stacks().any(|(stack, _)| stack.frames.last().is_some_and(|&id| !is_marker(&profile.frame(id).name)))
}

fn judge(signal: Signal, status: Status, window: &Window) -> Status {
    if !status.works() {
        return status;
    }
    let shows = |kind, least: Duration| {
        let enough = |profile: &&Profile| u128::from(profile.total().weight) >= least.as_nanos() / 2;
        // A degraded signal has already said what its stacks lack.
        window
            .profile(&kind)
            .filter(enough)
            .is_some_and(|profile| status.state != State::Ok || has_whole_stack(profile))
    };
    let (seen, deed) = match signal {
        Signal::Cpu => (shows(ProfileKind::Cpu, SPIN), "a test thread's CPU time"),
        Signal::OffCpu => (shows(ProfileKind::OffCpu, SLEEP), "a test thread's sleep"),
        Signal::Syscalls => {
            let calls = window.usage.values().filter_map(|usage| usage.syscalls.get("getppid"));
            (calls.map(|calls| calls.ok.count()).sum::<u64>() == CALLS, "a test thread's system calls")
        }
        // The trial has no runtime with tasks.
        Signal::Tasks => return status,
        Signal::Memory => {
            let grown = window.profile(&ProfileKind::Growth).map_or(0, |profile| profile.total().weight);
            (grown >= TOUCHED_BYTES as u64 / 2, "a test thread's new memory")
        }
    };
    match seen {
        true if status.state == State::Ok => Status { reason: format!("{}; captured {deed}", status.reason), ..status },
        true => status,
        false => Status::new(status.name, State::Failed, format!("the signal started, but did not capture {deed}"))
            .with_cure("report this as a bug, with the kernel's version; a sandbox such as gVisor can also cause it"),
    }
}
