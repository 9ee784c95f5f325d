//! What the page is of: a running agent, or something that `report` can read.

use super::history::{History, MAX_MEMORY};
use crate::refusal::{Refusal, bad};
use crate::{Backend, Fixed};
use serde::{Deserialize, Serialize};
use sojourn_analysis::findings::{Evidence, Findings};
use sojourn_analysis::page::{LossRow, Merger, Millis, Timeline, TimelineBuilder, loss_rows};
use sojourn_analysis::{Catalog, Selector, Watched, parts_of};
use sojourn_exporters::{store, syscalls};
use sojourn_model::{Labels, Losses, Profile, ProfileKind, Syscalls, TimeRange};
use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};
use std::{cell::RefCell, path::Path, sync::Arc};
use tokio_util::sync::CancellationToken;

/// What tells how the threads' time divides, the best first.
const TOTALS: [ProfileKind; 3] = [ProfileKind::Ledger, ProfileKind::Wall, ProfileKind::Cpu];

/// How many values of one label are offered while a selector is typed.
const OFFERED_VALUES: usize = 1000;

pub(crate) enum Source {
    Agent(Arc<dyn Backend>),
    Fixed(Arc<dyn Fixed>),
}

#[derive(Serialize)]
pub(super) struct Description {
    title: String,
    is_live: bool,
    /// The server's clock in Unix milliseconds, as the browser's may differ.
    now: u64,
    /// Whether it has windows, and so a timeline.
    has_times: bool,
    /// Of its windows.
    span: Option<Millis>,
    types: Vec<String>,
    usual_type: Option<String>,
    /// The agent's status, or the recording's manifest.
    status: Option<serde_json::Value>,
    /// Those that the status counts.
    losses: Vec<LossRow>,
    /// Why the windows can't be listed. The status may tell more, so it is still sent.
    problem: Option<String>,
}

/// In the page's order, with wall time for the ledger that it is made from.
fn for_choosing(types: impl IntoIterator<Item = String>) -> Vec<String> {
    let shown = |name: String| if name == ProfileKind::Ledger.name() { ProfileKind::Wall.name().into() } else { name };
    let is_for_findings = |name: &String| [ProfileKind::Leaks.name(), ProfileKind::OomKills.name()].contains(&&**name);
    let mut types: Vec<_> = types.into_iter().filter(|name| !is_for_findings(name)).map(shown).collect();
    let place = |name: &str| ProfileKind::NAMED.iter().position(|kind| kind.name() == name).unwrap_or(usize::MAX);
    types.sort_by_key(|name| (place(name), name.clone()));
    types.dedup();
    types
}

impl Source {
    fn store(&self) -> Option<&Path> {
        match self {
            Self::Agent(agent) => Some(agent.store()),
            Self::Fixed(fixed) => fixed.store(),
        }
    }

    pub(super) fn has_times(&self) -> bool {
        self.store().is_some()
    }

    pub(super) fn describe(&self) -> Description {
        let found = self.store().map(store::extent).transpose();
        let problem = found.as_ref().err().map(ToString::to_string);
        let extent = found.ok().flatten().unwrap_or_default();
        let (title, types, usual_type, status) = match self {
            Self::Agent(agent) => (String::new(), Vec::new(), None, serde_json::from_str(&agent.status()).ok()),
            Self::Fixed(fixed) => {
                (fixed.title(), fixed.kinds(), Some(fixed.usual_kind().name().into()), fixed.manifest())
            }
        };
        let losses = status.as_ref().and_then(|status| Losses::deserialize(status).ok()).unwrap_or_default();
        Description {
            title,
            is_live: matches!(self, Self::Agent(_)),
            now: TimeRange::nanos(SystemTime::now()) / 1_000_000,
            has_times: self.has_times(),
            span: extent.span.map(Into::into),
            types: for_choosing(extent.types.into_iter().chain(types)),
            usual_type,
            status,
            losses: loss_rows(&losses),
            problem,
        }
    }

    /// Answers from the store if there is one, and otherwise from the profiles as they are. With the answer come
    /// the notes on its selector.
    fn read<T>(
        &self,
        Scope { span, selector, cancel }: Scope<'_>,
        stored: impl FnOnce(History<'_>) -> Result<T, Refusal>,
        timeless: impl FnOnce(&dyn Fixed, &dyn Fn(&Labels) -> bool) -> Result<T, String>,
    ) -> Result<(T, Vec<String>), Refusal> {
        let watched = Watched::new(selector);
        let found = match self {
            Self::Agent(agent) => {
                stored(History { folder: agent.store(), span, cancel, select: &|its| watched.matches(its) })
            }
            Self::Fixed(fixed) => {
                let select = &|its: &Labels| watched.matches(its) && fixed.selects(its);
                match fixed.store() {
                    Some(folder) => stored(History { folder, span, cancel, select }),
                    None if span == TimeRange::ALWAYS => timeless(&**fixed, select).map_err(bad),
                    None => Err(bad("this profile has no timeline; selecting times needs an agent or its data folder")),
                }
            }
        };
        Ok((found?, watched.check().map_err(bad)?))
    }

    pub(super) fn findings(&self, scope: Scope<'_>) -> Result<Findings, Refusal> {
        let (mut findings, notes) = self.read(
            Scope { selector: &scope.selector.of_threads(), ..scope },
            |history| history.findings(MAX_MEMORY),
            |fixed, select| {
                let has = |name: &str| fixed.kinds().iter().any(|kind| kind == name);
                let read = |kind: &ProfileKind| {
                    let is_there = has(kind.name()) || has(parts_of(kind)[0].name());
                    is_there.then(|| fixed.profile(kind).map(|whole| whole.select(select))).transpose()
                };
                let mut evidence = Evidence::read(read)?;
                if has(syscalls::TYPE) {
                    evidence.syscalls.get_or_insert_default().merge_with(&fixed.syscalls()?, select);
                }
                Ok(Findings::new(&evidence))
            },
        )?;
        findings.notes.extend(notes);
        Ok(findings)
    }

    /// The labels of threads and processes, each with its first values.
    pub(super) fn labels(&self, scope: Scope<'_>) -> Result<BTreeMap<String, Vec<String>>, Refusal> {
        let catalog = RefCell::new(Catalog::default());
        let note = |select: &dyn Fn(&Labels) -> bool, its: &Labels| {
            select(its).then(|| catalog.borrow_mut().add(its)).is_some()
        };
        self.read(
            scope,
            |history| History { select: &|its| note(history.select, its), ..history }.visit_labels(),
            |fixed, select| {
                let found = fixed.profile(&ProfileKind::Wall).or_else(|_| fixed.profile(&fixed.usual_kind()))?;
                found.stacks().for_each(|(stack, _)| _ = note(select, &stack.labels));
                Ok(())
            },
        )?;
        let all = catalog.take().labels.into_iter();
        Ok(all.map(|(name, values)| (name, values.into_iter().take(OFFERED_VALUES).collect())).collect())
    }

    pub(super) fn timeline(&self, scope: Scope<'_>, service: Option<&str>) -> Result<Timeline, Refusal> {
        self.read(
            scope,
            |history| history.timeline(service),
            |fixed, select| {
                let (kinds, totals) = (fixed.kinds(), TOTALS);
                if !kinds.iter().any(|name| totals.iter().any(|kind| kind.name() == name)) {
                    return Ok(Timeline::default());
                }
                let [ledger, wall, cpu] = totals.each_ref().map(|kind| move || fixed.profile(kind));
                let whole = ledger().or_else(|_| wall()).or_else(|_| cpu())?;
                let mut timeline = TimelineBuilder::new(vec![whole.span]);
                timeline.add(&whole, select, service);
                Ok(timeline.finish())
            },
        )
        .map(|(timeline, _)| timeline)
    }

    /// With the time that they cover.
    pub(super) fn syscalls(&self, scope: Scope<'_>) -> Result<(Syscalls, Duration), Refusal> {
        self.read(
            scope,
            |history| history.syscalls(),
            |fixed, select| {
                let mut selected = Syscalls::default();
                selected.merge_with(&fixed.syscalls()?, select);
                let covered = selected.span.duration();
                Ok((selected, covered))
            },
        )
        .map(|((mut calls, covered), notes)| {
            calls.notes.extend(notes.into_iter().map(Into::into));
            (calls, covered)
        })
    }

    /// By function, with the time that it covers. From a store, it takes about `room` bytes at most.
    pub(super) fn profile(
        &self,
        scope: Scope<'_>,
        kind: &ProfileKind,
        room: usize,
    ) -> Result<(Profile, Duration), Refusal> {
        if kind.name() == syscalls::TYPE {
            return self.syscalls(scope).map(|(calls, covered)| (sojourn_analysis::syscalls::profile(&calls), covered));
        }
        self.read(
            scope,
            |history| history.profile(kind, room),
            |fixed, select| {
                let whole = fixed.profile(kind)?;
                let mut merger = Merger::new(whole.kind.clone(), false);
                merger.add(&whole, select);
                Ok((merger.finish(), whole.span.duration()))
            },
        )
        .map(|((mut profile, covered), notes)| {
            profile.notes.extend(notes.into_iter().map(Into::into));
            (profile, covered)
        })
    }

    /// With every label and instruction.
    pub(super) fn whole(&self, scope: Scope<'_>, kind: &ProfileKind) -> Result<Profile, Refusal> {
        if kind.name() == syscalls::TYPE {
            return self.profile(scope, kind, 0).map(|(profile, _)| profile);
        }
        self.read(scope, |history| history.whole(kind), |fixed, select| Ok(fixed.profile(kind)?.select(select))).map(
            |(mut profile, notes)| {
                profile.notes.extend(notes.into_iter().map(Into::into));
                profile
            },
        )
    }
}

/// The time and the labels that are asked for.
#[derive(Clone, Copy)]
pub(super) struct Scope<'a> {
    pub span: TimeRange,
    pub selector: &'a Selector,
    pub cancel: &'a CancellationToken,
}
