//! `sojourn probe`: counts and times tracepoints, functions and markers for one target.

mod findings;
mod listing;
mod table;

use super::target::{Chosen, Ending, Launcher};
use super::whole::Whole;
use crate::{exit, output, output::say};
use anyhow::Context;
use findings::Findings;
use sojourn_agent::{Agent, probes::Wanted};
use sojourn_config::Config;
use sojourn_config::probes::{self, Spec};
use sojourn_model::Signals;
use std::io::Write;
use std::{fs::File, path::PathBuf, process::ExitCode};

const SPECS: &str = "\
A spec is [NAME=]POINT [untimed] [if FIELD OP VALUE [and …]] [by FIELD[,FIELD]], and a point is one of:
  sched:sched_switch                  a tracepoint
  kernel:vfs_read                     a kernel function; write fentry: or kprobe: to choose the hook
  uprobe:libc:malloc                  a function in a program or a library
  usdt:python3:gc__start              a USDT marker
  usdt:python3:gc__start..gc__done    the time between two markers, or two tracepoints

For example:
  sojourn probe --list 'usdt:python3:*'
  sojourn probe 'kernel:vfs_read if count >= 4096 by retval' -p 1234";

#[derive(clap::Args)]
#[command(after_help = SPECS)]
#[command(mut_arg("command", |command| command.trailing_var_arg(false).last(true).required_unless_present("list")))]
pub struct Arguments {
    /// What to probe, as described below
    #[arg(value_name = "SPEC", required_unless_present = "list")]
    specs: Vec<String>,
    /// List the probe points that match each SPEC, with their fields. * is a wildcard
    #[arg(short, long)]
    list: bool,
    /// Look up bare function names in this program or library, instead of the kernel
    #[arg(short = 'x', long, value_name = "FILE")]
    exec: Option<String>,
    /// Write the result as JSON, with every group and stack
    #[arg(long)]
    json: bool,
    /// Write the result to this file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// How many groups and calling stacks of each probe the table shows
    #[arg(long, value_name = "N", default_value_t = 10)]
    top: usize,
    /// Capture calling stacks (the default)
    #[arg(short = 'g', conflicts_with = "no_stacks")]
    stacks: bool,
    /// Only count and time the hits, without stacks
    #[arg(long)]
    no_stacks: bool,
    /// Put uprobes only into the processes of -p, so that other processes running the same file aren't slowed
    #[arg(long, requires = "pid")]
    no_inherit: bool,
    #[command(flatten)]
    target: Chosen,
}

/// Where the result goes. It is opened first, so that no run is wasted.
struct Outlet(Option<File>);

impl Outlet {
    fn open(path: Option<&PathBuf>) -> anyhow::Result<Self> {
        let create = |path: &PathBuf| File::create(path).with_context(|| format!("cannot write {}", path.display()));
        path.map(create).transpose().map(Self)
    }

    fn write(self, text: &str) -> anyhow::Result<()> {
        match self.0 {
            Some(mut file) => file.write_all(text.as_bytes()).context("cannot write the result"),
            None => output::result(text),
        }
    }
}

pub fn execute(arguments: Arguments) -> anyhow::Result<ExitCode> {
    if arguments.list {
        let text = listing::list(&arguments)?;
        return Outlet::open(arguments.output.as_ref())?.write(&text).map(|()| ExitCode::SUCCESS);
    }
    let specs = arguments.specs.iter().map(|text| Spec::parse(text, arguments.exec.as_deref()));
    let specs = specs.collect::<Result<Vec<_>, _>>().map_err(exit::usage)?;
    probes::check_all(&specs).map_err(exit::usage)?;
    super::runtime()?.block_on(probe(&arguments, specs))
}

async fn probe(arguments: &Arguments, specs: Vec<Spec>) -> anyhow::Result<ExitCode> {
    let chosen = &arguments.target;
    // Of the agent's settings, only those on how to capture and name hold here.
    let settings = super::config::load_without_selection()?;
    let config = Config {
        signals: Signals::from_iter([]),
        events: Vec::new(),
        counters: Vec::new(),
        budget: None,
        interval: Whole::INTERVAL,
        ..settings
    };
    let launcher = Launcher::new()?;
    let (target, description) = chosen.target(&launcher)?;
    let mut options = super::capture_options(&config, target);
    let only_in = if arguments.no_inherit { chosen.pid.clone() } else { Vec::new() };
    (options.probes, options.cpus) =
        (Wanted { specs, takes_stacks: !arguments.no_stacks, only_in, allocations: 0 }, chosen.cpus()?);

    // A command must inherit the user's own limits.
    if chosen.command.is_empty() {
        super::raise_descriptor_limit();
    }
    let whole = Whole::default();
    let agent = Agent::start(options, super::agent_settings(&config, None), whole.sink())?;
    let remote = agent.remote();
    let outlet = match remote.probes().into_iter().find(|probe| !probe.status.works()) {
        Some(failed) => Err(anyhow::anyhow!("{}: {}", failed.name, failed.status.reason)),
        None => Outlet::open(arguments.output.as_ref()),
    };
    let status = if outlet.is_ok() { watch(chosen, &launcher, &description).await } else { Ok(ExitCode::FAILURE) };
    agent.stop()?;
    let (outlet, status) = (outlet?, status?);

    let findings = Findings::new(&whole.so_far(), remote.probes());
    let text =
        if arguments.json { format!("{:#}\n", findings.to_json()) } else { table::write(&findings, arguments.top) };
    outlet.write(&text).map(|()| status)
}

async fn watch(chosen: &Chosen, launcher: &Launcher, description: &str) -> anyhow::Result<ExitCode> {
    let command = chosen.command.split_first().map(|(program, rest)| launcher.launch(program, rest)).transpose()?;
    super::raise_descriptor_limit();
    let mut ending = Ending::new(chosen)?;
    let Some(command) = command else {
        say(format_args!("probing {description}; stop with Ctrl-C"));
        ending.of_target().await;
        return Ok(ExitCode::SUCCESS);
    };
    ending.of_command(command).await
}
