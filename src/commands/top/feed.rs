//! Where the last few seconds come from: a running agent, or a capture of our own.

use super::{Arguments, View};
use crate::commands::query::{Query, Subject, own_agent};
use crate::commands::{self, config};
use crate::exit;
use anyhow::{Context, ensure};
use sojourn_agent::Agent;
use sojourn_analysis::{Selector, top::Recent, waits};
use sojourn_config::Config;
use sojourn_exporters::store;
use sojourn_model::{Profile, ProfileKind, Span, Syscalls, Window};
use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, SystemTime};

const OWN_LAST: Duration = Duration::from_secs(10);
/// An agent samples less often, and in longer windows.
const AGENTS_LAST: Duration = Duration::from_secs(30);
/// We cut each window ourselves, so this holds only while the view is paused.
const LONGEST_WINDOW: Duration = Duration::from_secs(3600);

enum Origin {
    Agent { path: PathBuf, subject: Subject },
    Capture { agent: Agent, closed: Receiver<Window>, windows: VecDeque<Window>, pids: Vec<u32> },
}

pub struct Feed {
    pub title: String,
    origin: Origin,
    selector: Selector,
    last: Duration,
}

/// The data folder of an agent that was set up here, or that has just written to the usual one.
fn local_agent(settings: &Config) -> anyhow::Result<Option<PathBuf>> {
    let usual = config::data_dir(settings);
    let recently = Span { start: Span::nanos(SystemTime::now() - AGENTS_LAST), ..Span::ALWAYS };
    let is_fresh = || store::query(&usual, &ProfileKind::Cpu, recently, |_| false).is_ok_and(|it| it.span.end > 0);
    Ok(own_agent()?.or_else(|| is_fresh().then(|| usual.clone())))
}

/// A late part goes with the window that it is of. Alone it would stretch the time, and so lower every rate.
fn forget_until(windows: &mut VecDeque<Window>, start: u64) {
    windows.retain(|window| window.span.end > start);
    windows.iter_mut().for_each(|window| window.late.retain(|part| part.span.end > start));
}

impl Feed {
    pub fn open(arguments: &Arguments) -> anyhow::Result<Self> {
        let Arguments { pid, cgroup, subject, .. } = arguments;
        let selector = subject.selector.parse().map_err(|error| exit::usage(format!("--selector: {error}")))?;
        let settings = config::load_without_selection()?;
        let has_target = !pid.is_empty() || cgroup.is_some() || arguments.all_cpus;
        let path =
            if arguments.path.is_some() || has_target { arguments.path.clone() } else { local_agent(&settings)? };
        if let Some(path) = path {
            let (last, mut subject) = (arguments.last.unwrap_or(AGENTS_LAST), subject.clone());
            subject.from = Some(format!("-{}ms", last.as_millis()));
            let title = format!("the agent at {}", Query::new(Some(&path), &subject)?.title());
            return Ok(Self { title, origin: Origin::Agent { path, subject }, selector, last });
        }

        let config = Config {
            frequency: arguments.frequency,
            interval: LONGEST_WINDOW,
            events: Vec::new(),
            counters: Vec::new(),
            wakers: false,
            ..settings
        };
        let options = commands::capture_options(&config, commands::target(pid, cgroup.as_deref())?);
        commands::raise_descriptor_limit();
        let (sink, closed) = mpsc::channel();
        let agent =
            Agent::start(options, commands::agent_settings(&config, None), move |window| drop(sink.send(window)))?;
        let title = match cgroup {
            Some(path) => format!("cgroup {}", path.display()),
            None if pid.is_empty() => "every process".into(),
            None => format!("processes {}", pid.iter().map(u32::to_string).collect::<Vec<_>>().join(",")),
        };
        let origin = Origin::Capture { agent, closed, windows: VecDeque::new(), pids: pid.clone() };
        Ok(Self { title, origin, selector, last: arguments.last.unwrap_or(OWN_LAST) })
    }

    pub fn is_capturing(&self) -> bool {
        matches!(self.origin, Origin::Capture { .. })
    }

    pub fn has_ended(&self) -> bool {
        matches!(&self.origin, Origin::Capture { pids, .. } if !pids.is_empty() && !pids.iter().copied().any(sojourn_agent::is_alive))
    }

    /// Takes in all that has happened so far.
    pub fn refresh(&mut self) -> anyhow::Result<()> {
        let Origin::Capture { agent, closed, windows, .. } = &mut self.origin else { return Ok(()) };
        let newest = agent.remote().cut().context("capture has stopped")?;
        while windows.back().is_none_or(|window| window.sequence < newest) {
            windows.push_back(closed.recv().context("capture has stopped")?);
        }
        let start = windows.back().map_or(0, |window| window.span.end).saturating_sub(self.last.as_nanos() as u64);
        forget_until(windows, start);
        Ok(())
    }

    pub fn recent(&self, view: View, with_idle: bool) -> anyhow::Result<Recent> {
        let kind: ProfileKind = view.kind().parse().map_err(anyhow::Error::msg)?;
        let select = |labels: &_| self.selector.matches(labels);
        let profile = match &self.origin {
            Origin::Agent { path, subject } => {
                let query = Query::new(Some(path), subject)?.of_kind(kind);
                if view == View::Syscalls {
                    return query.syscalls().map(Recent::Syscalls);
                }
                query.profile()?
            }
            Origin::Capture { agent, windows, .. } => {
                let status = &agent.statuses()[view as usize];
                ensure!(status.works(), "{status}");
                let windows = windows.iter().flat_map(Window::parts);
                if view == View::Syscalls {
                    let mut all = Syscalls::default();
                    windows.filter_map(Window::syscalls).for_each(|calls| all.merge_with(&calls, select));
                    return Ok(Recent::Syscalls(all));
                }
                let mut all = Profile::new(kind.clone());
                for profile in windows.filter_map(|window| window.profile(&kind)) {
                    all.merge_with(profile, |labels| select(labels).then(|| labels.clone()));
                }
                all
            }
        };
        Ok(match view {
            View::Cpu => Recent::Cpu(profile),
            _ if with_idle => Recent::Waits(profile),
            _ => Recent::Waits(waits::for_people(profile, &self.selector)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_part_is_forgotten_with_its_own_window() {
        let window = |start: u64| Window { span: Span { start, end: start + 10 }, ..Window::default() };
        let third = Window { late: vec![window(0), window(10)], ..window(20) };
        let mut windows = VecDeque::from([window(0), window(10), third]);
        forget_until(&mut windows, 15);
        let starts: Vec<_> = windows.iter().flat_map(Window::parts).map(|part| part.span.start).collect();
        assert_eq!(starts, [10, 10, 20]);
    }
}
