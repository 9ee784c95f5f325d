//! The routes that answer with a profile.

use crate::refusal::{Refusal, bad, failed, refuse, unreadable};
use crate::work::{Slot, unless_cancelled};
use crate::{App, Shared};
use axum::extract::{Query, State};
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use sojourn_analysis::{Selector, Watched, flame_graph, folded, parse_span, parts_of, put_together, waits};
use sojourn_exporters::{pprof, store, syscalls};
use sojourn_model::{Profile, ProfileKind, Syscalls, TimeRange, Window, link};
use std::time::{Duration, SystemTime};
use std::{io, sync::Arc};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

const DEFAULT_HISTORY: &str = "-5m";
const DEFAULT_SECONDS: u64 = 30;
const MAX_SECONDS: u64 = 600;

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    #[default]
    Pprof,
    Folded,
    Svg,
}

pub fn render(profile: &Profile, format: Format) -> io::Result<Vec<u8>> {
    match format {
        Format::Pprof => Ok(pprof::encode(profile)),
        Format::Folded => Ok(folded::write(profile).into()),
        Format::Svg => flame_graph(profile),
    }
}

/// A misspelt parameter is refused, since ignoring it would answer another question.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Parameters {
    #[serde(rename = "type")]
    kind: Option<String>,
    selector: Option<String>,
    #[serde(default)]
    format: Format,
    from: Option<String>,
    to: Option<String>,
    seconds: Option<u64>,
}

impl Parameters {
    fn subject(&self) -> Result<(ProfileKind, Selector), Refusal> {
        let kind = self.kind.as_deref().unwrap_or("cpu").parse().map_err(bad)?;
        Ok((kind, self.selector.as_deref().unwrap_or_default().parse().map_err(bad)?))
    }

    fn span(&self) -> Result<TimeRange, Refusal> {
        if self.seconds.is_some() {
            return Err(bad("`seconds` belongs to /debug/pprof/profile; use `from` and `to` here"));
        }
        recent_span(self.from.as_deref(), self.to.as_deref())
    }
}

pub(crate) fn recent_span(from: Option<&str>, to: Option<&str>) -> Result<TimeRange, Refusal> {
    parse_span(from.or(to.is_none().then_some(DEFAULT_HISTORY)), to, SystemTime::now()).map_err(bad)
}

/// For a body that has no place for notes. A process chooses the names in them, so all but plain ASCII is escaped.
pub(crate) fn note_headers<T: AsRef<str>>(notes: &[T]) -> HeaderMap {
    const MOST: usize = 8;
    let escaped =
        |letter: char| if matches!(letter, ' '..='~') { letter.into() } else { letter.escape_unicode().to_string() };
    let value = |note: &T| HeaderValue::try_from(note.as_ref().chars().take(500).map(escaped).collect::<String>()).ok();
    notes.iter().take(MOST).filter_map(value).map(|value| (HeaderName::from_static("sojourn-note"), value)).collect()
}

/// Makes and renders a profile.
async fn answer(
    slot: Slot,
    format: Format,
    selector: Selector,
    make: impl FnOnce(&App, &Selector, &CancellationToken) -> Result<Profile, Refusal> + Send + 'static,
) -> Result<Response, Refusal> {
    let work = slot.run(move |app, cancel| {
        let profile = make(app, &selector, cancel)?;
        unless_cancelled(cancel)?;
        let profile = if let Format::Svg = format { waits::for_people(profile, &selector) } else { profile };
        Ok((note_headers(&profile.notes), render(&profile, format).map_err(failed)?))
    });
    let (notes, body) = work.await?;
    let content_type = match format {
        Format::Pprof => "application/octet-stream",
        Format::Folded => "text/plain; charset=utf-8",
        Format::Svg => "image/svg+xml",
    };
    Ok(([(header::CONTENT_TYPE, content_type)], notes, body).into_response())
}

/// For one of so many `parts` of an answer.
fn limits(app: &App, parts: usize, cancel: &CancellationToken) -> store::Limits {
    let room = app.backend.memory_limit().map_or(usize::MAX, |limit| limit as usize / 4 / parts);
    store::Limits { room, cancel: cancel.clone() }
}

fn stored_syscalls(
    app: &App,
    span: TimeRange,
    selector: &Selector,
    cancel: &CancellationToken,
) -> Result<Syscalls, Refusal> {
    let (watched, limits) = (Watched::new(selector), limits(app, 1, cancel));
    let found = store::query_syscalls_within(app.backend.store(), span, |labels| watched.matches(labels), &limits);
    let mut found = found.map_err(unreadable)?;
    found.notes.extend(watched.check().map_err(bad)?.into_iter().map(Into::into));
    let is_known = found.span != TimeRange::default() || app.backend.captures_syscalls();
    is_known.then_some(found).ok_or_else(|| not_running(syscalls::TYPE))
}

pub(crate) async fn history(State(app): Shared, Query(parameters): Query<Parameters>) -> Result<Response, Refusal> {
    let (span, (kind, selector)) = (parameters.span()?, parameters.subject()?);
    answer(Slot::take(&app)?, parameters.format, selector, move |app, selector, cancel| {
        if kind.name() == syscalls::TYPE {
            return Ok(sojourn_analysis::syscalls::profile(&stored_syscalls(app, span, selector, cancel)?));
        }
        // Wall time has two parts with stacks, which share the room.
        let limits = limits(app, parts_of(&kind).len().min(2), cancel);
        let watched = Watched::new(selector);
        let query =
            |part| store::query_within(app.backend.store(), &part, span, |labels| watched.matches(labels), &limits);
        let mut parts = parts_of(&kind).into_iter().map(query).collect::<Result<Vec<_>, _>>().map_err(unreadable)?;
        // Windows from before a restart may still have it. If none does, an empty answer would look like no time.
        if parts[0].span == TimeRange::default() && !app.backend.captures(&kind) {
            return Err(not_captured(&kind));
        }
        parts[0].notes.extend(watched.check().map_err(bad)?.into_iter().map(Into::into));
        Ok(put_together(&kind, parts.remove(0), &parts))
    })
    .await
}

pub(crate) async fn syscalls(State(app): Shared, Query(parameters): Query<Parameters>) -> Result<Response, Refusal> {
    let (span, (_, selector)) = (parameters.span()?, parameters.subject()?);
    let work = move |app: &App, cancel: &_| Ok(syscalls::to_json(&stored_syscalls(app, span, &selector, cancel)?));
    let body = Slot::take(&app)?.run(work).await?;
    Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
}

fn not_running(signal: &str) -> Refusal {
    refuse(StatusCode::CONFLICT)(format!("the {signal} signal isn't running; /api/v1/status says why"))
}

fn not_captured(kind: &ProfileKind) -> Refusal {
    match kind {
        ProfileKind::Event(name) if &**name == syscalls::TYPE => bad("system calls are at /api/v1/syscalls"),
        ProfileKind::Event(name) => bad(format!(
            "there is no profile type {name:?}; choose cpu, offcpu, wall, wakeups, tail, syscalls, tasks, heap, alloc, growth, resident, or an event that the agent samples"
        )),
        ProfileKind::Wakeups | ProfileKind::Tail => not_running(kind.name()),
        _ => not_running(kind.signal().map_or(kind.name(), |signal| signal.name())),
    }
}

fn stopping() -> Refusal {
    refuse(StatusCode::SERVICE_UNAVAILABLE)("the agent is stopping")
}

async fn cut(app: &Arc<App>) -> Result<u64, Refusal> {
    let backend = app.backend.clone();
    spawn_blocking(move || backend.cut()).await.ok().flatten().ok_or_else(stopping)
}

/// Adds a window, and the late parts that it brings of those from `start` on.
fn add_window(sums: &mut [Profile], window: &Window, start: u64, selector: &Watched<'_>) {
    for part in window.late.iter().filter(|late| late.span.start >= start).chain([window]) {
        for sum in &mut *sums {
            if let Some(profile) = part.profile(&sum.kind) {
                sum.merge_with(profile, |labels| selector.matches(labels).then(|| labels.clone()));
            }
        }
    }
    link::thin(sums, link::MAX_MERGED);
}

/// Cuts a window at each end, so that the answer covers the seconds that were asked for and no others.
pub(crate) async fn next_seconds(
    State(app): Shared,
    Query(parameters): Query<Parameters>,
) -> Result<Response, Refusal> {
    let (kind, selector) = parameters.subject()?;
    let seconds = parameters.seconds.unwrap_or(DEFAULT_SECONDS);
    if !(1..=MAX_SECONDS).contains(&seconds) || parameters.from.is_some() || parameters.to.is_some() {
        return Err(bad(format!("this route takes `seconds`, from 1 to {MAX_SECONDS}, and no `from` or `to`")));
    }
    if !app.backend.captures(&kind) {
        return Err(not_captured(&kind));
    }
    let slot = Slot::take(&app)?;
    let mut windows = app.backend.windows();
    let before = cut(&app).await?;
    let end = async {
        tokio::time::sleep(Duration::from_secs(seconds)).await;
        cut(&app).await
    };
    tokio::pin!(end);

    let mut parts: Vec<_> = parts_of(&kind).into_iter().map(Profile::new).collect();
    let watched = Watched::new(&selector);
    let (mut seen, mut start, mut last) = (before, None, None);
    // Once the time is up, no window is taken until we know which is the last.
    let due = tokio::time::Instant::now() + Duration::from_secs(seconds);
    while last.is_none_or(|last| seen < last) {
        tokio::select! {
            sequence = &mut end, if last.is_none() => last = Some(sequence?),
            window = windows.recv(), if last.is_some() || tokio::time::Instant::now() < due => {
                let window = window.map_err(|_| stopping())?;
                if window.sequence > before {
                    add_window(&mut parts, &window, *start.get_or_insert(window.span.start), &watched);
                }
                seen = window.sequence;
            }
        }
    }
    parts[0].notes.extend(watched.check().map_err(bad)?.into_iter().map(Into::into));
    answer(slot, parameters.format, selector.clone(), move |_, _, _| Ok(put_together(&kind, parts.remove(0), &parts)))
        .await
}

#[cfg(test)]
mod tests {
    use super::*;
    use sojourn_model::Labels;

    #[test]
    fn the_next_seconds_have_their_own_late_parts_and_no_earlier_ones() {
        let window = |start: u64, weight| {
            let mut profile = Profile::new(ProfileKind::Cpu);
            profile.add_marked(Labels::default(), "work", weight);
            Window { span: TimeRange { start, end: start + 10 }, profiles: vec![profile], ..Window::default() }
        };
        let third = Window { late: vec![window(0, 100), window(10, 20)], ..window(20, 3) };
        let mut sums = [Profile::new(ProfileKind::Cpu)];
        add_window(&mut sums, &third, 10, &Watched::new(&Selector::default()));
        assert_eq!(sums[0].total().weight, 23);
    }
}
