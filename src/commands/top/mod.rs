//! `sojourn top`: the last few seconds, live, by service and function.

mod feed;
mod screen;

use super::query::ProfileFlags;
use crate::{exit, output};
use feed::Feed;
use sojourn_analysis::{describe_span, top::Recent};
use std::io::{self, IsTerminal, Write};
use std::{path::PathBuf, process::ExitCode, time::Duration};

#[derive(Clone, Copy, PartialEq, Eq)]
enum View {
    Cpu,
    Waits,
    Syscalls,
    Tasks,
    Memory,
}

impl View {
    /// One for each signal, in their order.
    const ALL: [Self; 5] = [Self::Cpu, Self::Waits, Self::Syscalls, Self::Tasks, Self::Memory];

    fn title(self) -> &'static str {
        ["CPU", "Waits", "Syscalls", "Tasks", "Memory"][self as usize]
    }

    fn kind(self) -> &'static str {
        ["cpu", "offcpu", "syscalls", "tasks", "growth"][self as usize]
    }
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("source").args(["path", "pid", "cgroup", "all_cpus"]))]
#[command(mut_arg("kind", |it| it.help("The view: cpu, offcpu, syscalls, tasks or growth [default: cpu, or all as text]")))]
#[command(mut_arg("from", |it| it.hide(true)), mut_arg("to", |it| it.hide(true)))]
pub struct Arguments {
    /// An agent's URL, HOST:PORT or data folder [default: the local agent, or else -a]
    path: Option<PathBuf>,
    /// Profile these processes and their descendants
    #[arg(short, long, value_name = "PID,…", value_delimiter = ',')]
    pid: Vec<u32>,
    /// Profile this cgroup and those below it
    #[arg(long, value_name = "PATH")]
    cgroup: Option<PathBuf>,
    /// Profile every process directly, even if an agent is running
    #[arg(short, long)]
    all_cpus: bool,
    /// On-CPU samples per second. Ignored when reading from an agent
    #[arg(short = 'F', long = "freq", value_name = "HZ", default_value = "99", value_parser = sojourn_config::frequency)]
    frequency: u32,
    /// The time between two updates
    #[arg(short, long, value_name = "DURATION", default_value = "2s", value_parser = duration)]
    delay: Duration,
    /// How far back each update looks [default: 10s, or 30s when reading from an agent]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    last: Option<Duration>,
    #[command(flatten)]
    subject: ProfileFlags,
    /// Rank functions by their time including callees
    #[arg(long)]
    children: bool,
    /// List library, runtime and kernel functions too, and not only the program's own
    #[arg(long)]
    all_frames: bool,
    /// Include idle waits (waits for work to arrive)
    #[arg(long)]
    idle: bool,
    /// Print each update as text (the default without a terminal)
    #[arg(long)]
    stdio: bool,
    /// The number of rows in each list of the text output
    #[arg(short = 'E', long, value_name = "N", default_value = "15")]
    entries: usize,
    /// Print N updates as text, and exit
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    iterations: Option<u64>,
}

fn duration(text: &str) -> Result<Duration, String> {
    super::target::duration_in(text, "s", Duration::from_millis(200)..=Duration::from_secs(600))
}

pub fn execute(arguments: Arguments) -> anyhow::Result<ExitCode> {
    if arguments.subject.from.is_some() || arguments.subject.to.is_some() {
        return Err(exit::usage("top shows only recent data; use --last, or `report` for other times"));
    }
    let chosen = arguments.subject.kind.as_ref().map(|kind| {
        let found = View::ALL.into_iter().find(|view| view.kind() == kind.name());
        found.ok_or_else(|| exit::usage("--type: choose from cpu, offcpu, syscalls, tasks and growth"))
    });
    let (chosen, mut feed) = (chosen.transpose()?, Feed::open(&arguments)?);
    let is_interactive = io::stdout().is_terminal() && !arguments.stdio && arguments.iterations.is_none();
    if is_interactive {
        screen::run(feed, chosen.unwrap_or(View::Cpu), &arguments)?;
        return Ok(ExitCode::SUCCESS);
    }
    for nth in 0..arguments.iterations.unwrap_or(u64::MAX) {
        if nth > 0 || feed.is_capturing() {
            std::thread::sleep(arguments.delay);
        }
        feed.refresh()?;
        let views = View::ALL.into_iter().filter(|&view| chosen.is_none_or(|chosen| chosen == view));
        let mut shown: Vec<_> = views.map(|view| (view, feed.recent(view, arguments.idle))).collect();
        if shown.iter().all(|(_, recent)| recent.is_err()) {
            return shown.remove(0).1.map(|_| ExitCode::FAILURE);
        }
        let mut update = feed.findings().to_string();
        update.extend(shown.iter().map(|(view, recent)| text(*view, recent, &feed.title, &arguments)));
        match io::stdout().write_all(update.as_bytes()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
            written => written?,
        }
        if feed.has_ended() {
            output::say("the processes have ended");
            break;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn text(view: View, recent: &anyhow::Result<Recent>, source: &str, arguments: &Arguments) -> String {
    let recent = match recent {
        Ok(recent) => recent,
        Err(error) => return format!("# {}: {error:#}\n\n", view.title()),
    };
    let span = describe_span(recent.span()).map(|span| format!(", {span}")).unwrap_or_default();
    let mut text = format!("# {} of {source}{span}\n", view.title());
    text.extend(recent.notes().iter().map(|note| format!("# note: {note}\n")));
    for list in [recent.services(), recent.details(None, arguments.children, arguments.all_frames)] {
        let lines = list.lines().into_iter().take(arguments.entries.saturating_add(1)).enumerate();
        text.extend(lines.map(|(nth, line)| format!("{} {line}\n", if nth == 0 { '#' } else { ' ' })));
    }
    text + "\n"
}
