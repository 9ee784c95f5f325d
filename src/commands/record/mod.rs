//! `sojourn record`: one profile of one target, into a folder.

mod arguments;
mod progress;
mod sampling;
mod steal;
mod summary;

pub use arguments::Arguments;

use super::target::{Ending, Launcher};
use super::whole::Whole;
use crate::output::say;
use arguments::CallGraph;
use sojourn_agent::{Agent, CodeCollector, Host, Target};
use sojourn_config::Config;
use sojourn_exporters::recording::{Circumstances, Destination};
use sojourn_model::{Profile, Signal};
use std::process::ExitCode;

/// A recording is short and deliberate, so it buys more precision than the agent does.
const WAIT_STACKS_PER_SECOND: u32 = 2000;

pub fn execute(arguments: Arguments) -> anyhow::Result<ExitCode> {
    super::runtime()?.block_on(record(&arguments))
}

async fn record(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let (signals, cpus) = (arguments.signals()?, arguments.target.cpus()?);
    let ((events, clock_period), budget) = (arguments.sampling.events(signals)?, arguments.budget()?);
    // Of the agent's settings, only those on how to capture and name hold here.
    let settings = super::config::load_without_selection()?;
    let config = Config {
        signals,
        frequency: arguments.sampling.frequency,
        wait_stacks_per_second: WAIT_STACKS_PER_SECOND,
        events,
        budget,
        subjects: arguments.subjects || settings.subjects,
        java_allocations: arguments.java_allocations || settings.java_allocations,
        interval: Whole::INTERVAL,
        ..settings
    };
    let destination = Destination::check(&arguments.output)?;
    let launcher = Launcher::new()?;
    let (target, description) = arguments.target.target(&launcher)?;
    let is_own_command = matches!(target, Target::LaunchedBy(_));
    let mut options = super::capture_options(&config, target);
    (options.period_nanos, options.cpus) = (clock_period.unwrap_or(options.period_nanos), cpus);
    options.frame_pointers_only = arguments.call_graph == CallGraph::Fp;
    if arguments.call_graph == CallGraph::Lbr {
        say("warning: LBR call graphs are not supported; falling back to unwind tables, which give deeper stacks");
    }
    let (mut settings, keeper) = (super::agent_settings(&config, None), CodeCollector::default());
    settings.symbols.code = Some(keeper.clone());

    // A command must inherit the user's own limits.
    if arguments.target.command.is_empty() {
        super::raise_descriptor_limit();
    }
    let whole = Whole::default();
    let agent = Agent::start(options, settings, whole.sink())?;
    if let Some(failed) = agent.features().iter().find(|status| status.name == "events" && !status.works()).cloned() {
        agent.stop()?;
        anyhow::bail!("{failed}");
    }
    let problems = agent.statuses().iter().chain(agent.features()).filter(|status| status.has_problem());
    problems
        .filter(|status| super::is_unexpected(status, &config))
        .for_each(|status| say(format_args!("warning: {status}")));
    let mut circumstances = circumstances(arguments, &config, description, &agent);

    let command =
        arguments.target.command.split_first().map(|(program, rest)| launcher.launch(program, rest)).transpose();
    super::raise_descriptor_limit();
    let mut ending = Ending::new(&arguments.target)?;
    let run = async {
        if let Some(command) = command? {
            return ending.of_command(command).await;
        }
        say(format_args!("recording {}; stop with Ctrl-C", circumstances.target));
        ending.of_target().await;
        Ok(ExitCode::SUCCESS)
    };
    let ticks = steal::Ticks::read();
    let status = tokio::select! {
        status = run => status,
        never = progress::show(&whole, arguments.target.duration), if !arguments.quiet => match never {},
    };
    circumstances.stolen_share = ticks.zip(steal::Ticks::read()).and_then(|(start, end)| start.share_until(&end));
    let remote = agent.remote();
    agent.stop()?;
    let status = status?;
    for runtime in remote.runtimes() {
        if runtime.has_problem() {
            say(format_args!("warning: {runtime}"));
        }
        circumstances.features.push(runtime);
    }

    let window = whole.so_far();
    circumstances.signals.iter_mut().chain(&mut circumstances.features).for_each(|it| window.overhead.update(it));
    let mut code = keeper.take();
    // Another target's paths may be those of another root, and may name files that it couldn't read itself.
    if is_own_command {
        let profiles = window.profiles.iter();
        code.source = super::source_text::read(profiles.flat_map(Profile::frames), window.span.start);
    }
    destination.write(&window, &code, &circumstances)?;
    say(format_args!("wrote {}: {}", arguments.output.display(), summary::totals(&window)));
    summary::caveats(&window).iter().for_each(say);
    Ok(status)
}

fn circumstances(arguments: &Arguments, config: &Config, target: String, agent: &Agent) -> Circumstances {
    let cpuinfo = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':')).unwrap_or_default().1;
    let events: [&[&str]; Signal::COUNT] = [
        &["cpu-clock"],
        &["sched:sched_switch", "sched:sched_waking"],
        &["raw_syscalls:sys_enter", "raw_syscalls:sys_exit"],
        &[],
        &["kmem:rss_stat"],
    ];
    Circumstances {
        command: arguments.target.command.iter().map(|word| word.to_string_lossy().into_owned()).collect(),
        target,
        events: agent
            .statuses()
            .iter()
            .zip(events)
            .filter(|(status, _)| status.works())
            .flat_map(|(_, names)| names)
            .map(ToString::to_string)
            .chain(config.events.iter().map(ToString::to_string))
            .collect(),
        unwinding: if arguments.call_graph == CallGraph::Fp {
            "frame pointers alone"
        } else if agent.method().sampler != sojourn_agent::method::Sampler::Bpf {
            "unwind tables and machine code, on stacks from perf's ring"
        } else {
            "unwind tables and machine code, on stacks copied in BPF"
        },
        kernel: Host::read().release,
        cpu: model.trim().into(),
        stolen_share: None,
        signals: agent.statuses().to_vec(),
        features: agent.features().to_vec(),
    }
}
