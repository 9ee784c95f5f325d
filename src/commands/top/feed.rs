//! Where the last few seconds come from: a running agent, or a capture of our own.

use super::{Arguments, View};
use crate::commands::query::{ProfileFlags, Query};
use crate::commands::{self, config, local_agent};
use crate::exit;
use anyhow::{Context, ensure};
use sojourn_agent::Agent;
use sojourn_analysis::findings::{Evidence, Findings};
use sojourn_analysis::{Selector, Watched, parts_of, put_together, top::Recent, waits};
use sojourn_config::Config;
use sojourn_model::{Labels, Profile, ProfileKind, Syscalls, Window};
use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

const OWN_LAST: Duration = Duration::from_secs(10);
/// An agent samples less often, and in longer windows.
const AGENTS_LAST: Duration = Duration::from_secs(30);
/// We cut each window ourselves, so this holds only while the view is paused.
const LONGEST_WINDOW: Duration = Duration::from_secs(3600);

enum Origin {
    Agent { path: PathBuf, subject: ProfileFlags },
    Capture { agent: Agent, closed: Receiver<Window>, windows: VecDeque<Window>, pids: Vec<u32> },
}

pub struct Feed {
    pub title: String,
    origin: Origin,
    selector: Selector,
    last: Duration,
}

/// A late part goes with the window that it is of. Alone it would stretch the time, and so lower every rate.
fn forget_until(windows: &mut VecDeque<Window>, start: u64) {
    windows.retain(|window| window.span.end > start);
    windows.iter_mut().for_each(|window| window.late.retain(|part| part.span.end > start));
}

fn merged(windows: &VecDeque<Window>, kind: &ProfileKind, select: impl Fn(&Labels) -> bool) -> Option<Profile> {
    let mut all = None;
    for profile in windows.iter().flat_map(Window::parts).filter_map(|window| window.profile(kind)) {
        let all = all.get_or_insert_with(|| Profile::new(kind.clone()));
        all.merge_with(profile, |labels| select(labels).then(|| labels.clone()));
    }
    all
}

fn merged_calls(windows: &VecDeque<Window>, select: impl Fn(&Labels) -> bool) -> Option<Syscalls> {
    let mut all = None::<Syscalls>;
    for calls in windows.iter().flat_map(Window::parts).filter_map(Window::syscalls) {
        all.get_or_insert_default().merge_with(&calls, &select);
    }
    all
}

impl Feed {
    pub fn open(arguments: &Arguments) -> anyhow::Result<Self> {
        let Arguments { pid, cgroup, subject, .. } = arguments;
        let selector = subject.selector.parse().map_err(|error| exit::usage(format!("--selector: {error}")))?;
        let settings = config::load_without_selection()?;
        let has_target = !pid.is_empty() || cgroup.is_some() || arguments.all_cpus;
        let path = if arguments.path.is_some() || has_target { arguments.path.clone() } else { local_agent::find()? };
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

    pub fn findings(&self) -> Findings {
        let found = match &self.origin {
            Origin::Agent { path, subject } => Query::new(Some(path), subject).and_then(|query| query.findings()),
            Origin::Capture { windows, .. } => {
                let selector = self.selector.of_threads();
                let select = |labels: &_| selector.matches(labels);
                let evidence = Evidence::read(|kind| {
                    let mut parts = parts_of(kind).into_iter().map(|part| merged(windows, &part, select));
                    Ok(parts.next().flatten().map(|first| put_together(kind, first, &Vec::from_iter(parts.flatten()))))
                });
                evidence
                    .map(|evidence| Findings::new(&Evidence { syscalls: merged_calls(windows, select), ..evidence }))
            }
        };
        found.unwrap_or_else(|error| Findings::failed(format_args!("{error:#}")))
    }

    pub fn recent(&self, view: View, with_idle: bool) -> anyhow::Result<Recent> {
        let kind: ProfileKind = view.kind().parse().map_err(anyhow::Error::msg)?;
        let watched = Watched::new(&self.selector);
        let select = |labels: &_| watched.matches(labels);
        let notes = || watched.check().map(|notes| notes.into_iter().map(Into::into)).map_err(exit::usage);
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
                if view == View::Syscalls {
                    let mut all = merged_calls(windows, select).unwrap_or_default();
                    all.notes.extend(notes()?);
                    return Ok(Recent::Syscalls(all));
                }
                let mut all = merged(windows, &kind, select).unwrap_or_else(|| Profile::new(kind.clone()));
                all.notes.extend(notes()?);
                all
            }
        };
        Ok(match view {
            View::Cpu => Recent::Cpu(profile),
            View::Memory => Recent::Growth(profile),
            _ if with_idle => Recent::Waits(profile),
            _ => Recent::Waits(waits::for_people(profile, &self.selector)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use sojourn_model::TimeRange;

    #[test]
    fn a_late_part_is_forgotten_with_its_own_window() {
        let window = |start: u64| Window { span: TimeRange { start, end: start + 10 }, ..Window::default() };
        let third = Window { late: vec![window(0), window(10)], ..window(20) };
        let mut windows = VecDeque::from([window(0), window(10), third]);
        forget_until(&mut windows, 15);
        let starts: Vec<_> = windows.iter().flat_map(Window::parts).map(|part| part.span.start).collect();
        assert_eq!(starts, [10, 10, 20]);
    }
}
