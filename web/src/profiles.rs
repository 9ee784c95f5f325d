//! The routes that answer with a profile.

use crate::refusal::{Refusal, bad, failed, refuse, unreadable};
use crate::{App, Shared};
use axum::extract::{Query, State};
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use sojourn_analysis::{Selector, Watched, flame_graph, folded, parse_span, parts_of, put_together, waits};
use sojourn_exporters::{pprof, store, syscalls};
use sojourn_model::{Profile, ProfileKind, Span, Syscalls, Window, link};
use std::time::{Duration, SystemTime};
use std::{io, sync::Arc};
use tokio::sync::{MutexGuard, OwnedSemaphorePermit};
use tokio::task::spawn_blocking;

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

    fn span(&self) -> Result<Span, Refusal> {
        if self.seconds.is_some() {
            return Err(bad("`seconds` belongs to /debug/pprof/profile; use `from` and `to` here"));
        }
        recent_span(self.from.as_deref(), self.to.as_deref())
    }
}

pub(crate) fn recent_span(from: Option<&str>, to: Option<&str>) -> Result<Span, Refusal> {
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

pub(crate) fn take_slot(app: &App) -> Result<OwnedSemaphorePermit, Refusal> {
    let busy = |_| refuse(StatusCode::TOO_MANY_REQUESTS)("other profiles are being made; try again");
    app.profile_slots.clone().try_acquire_owned().map_err(busy)
}

/// Under a memory limit, blocks until no other answer is being made.
pub(crate) fn take_turn(app: &App) -> Option<MutexGuard<'_, ()>> {
    app.backend.memory_limit().map(|_| app.turn.blocking_lock())
}

/// Makes and renders a profile off the server's thread. The slot is held until that ends, even if the client left.
async fn answer(
    (app, slot): (Arc<App>, OwnedSemaphorePermit),
    (format, selector): (Format, Selector),
    make: impl FnOnce(&Selector) -> Result<Profile, Refusal> + Send + 'static,
) -> Result<Response, Refusal> {
    let work = spawn_blocking(move || {
        let _held = (slot, take_turn(&app));
        let profile = make(&selector)?;
        let profile = if let Format::Svg = format { waits::for_people(profile, &selector) } else { profile };
        Ok::<_, Refusal>((note_headers(&profile.notes), render(&profile, format).map_err(failed)?))
    });
    let (notes, body) = work.await.map_err(failed)??;
    let content_type = match format {
        Format::Pprof => "application/octet-stream",
        Format::Folded => "text/plain; charset=utf-8",
        Format::Svg => "image/svg+xml",
    };
    Ok(([(header::CONTENT_TYPE, content_type)], notes, body).into_response())
}

/// The bytes that one answer may take.
fn room(app: &App) -> usize {
    app.backend.memory_limit().map_or(usize::MAX, |limit| limit as usize / 4)
}

fn stored_syscalls(app: &App, span: Span, selector: &Selector) -> Result<Syscalls, Refusal> {
    let watched = Watched::new(selector);
    let found = store::query_syscalls_within(app.backend.store(), span, |labels| watched.matches(labels), room(app));
    let mut found = found.map_err(unreadable)?;
    found.notes.extend(watched.check().map_err(bad)?.into_iter().map(Into::into));
    let is_known = found.span != Span::default() || app.backend.captures_syscalls();
    is_known.then_some(found).ok_or_else(|| not_running(syscalls::TYPE))
}

pub(crate) async fn history(State(app): Shared, Query(parameters): Query<Parameters>) -> Result<Response, Refusal> {
    let (span, (kind, selector)) = (parameters.span()?, parameters.subject()?);
    answer((app.clone(), take_slot(&app)?), (parameters.format, selector), move |selector| {
        if kind.name() == syscalls::TYPE {
            return Ok(sojourn_analysis::syscalls::profile(&stored_syscalls(&app, span, selector)?));
        }
        // Wall time has two parts with stacks, which share the room.
        let room = room(&app) / parts_of(&kind).len().min(2);
        let watched = Watched::new(selector);
        let query =
            |part| store::query_within(app.backend.store(), &part, span, |labels| watched.matches(labels), room);
        let mut parts = parts_of(&kind).into_iter().map(query).collect::<Result<Vec<_>, _>>().map_err(unreadable)?;
        // Windows from before a restart may still have it. If none does, an empty answer would look like no time.
        if parts[0].span == Span::default() && !app.backend.captures(&kind) {
            return Err(not_captured(&kind));
        }
        parts[0].notes.extend(watched.check().map_err(bad)?.into_iter().map(Into::into));
        Ok(put_together(&kind, parts.remove(0), &parts))
    })
    .await
}

pub(crate) async fn syscalls(State(app): Shared, Query(parameters): Query<Parameters>) -> Result<Response, Refusal> {
    let (span, (_, selector), slot) = (parameters.span()?, parameters.subject()?, take_slot(&app)?);
    let work = spawn_blocking(move || {
        let _held = (slot, take_turn(&app));
        stored_syscalls(&app, span, &selector).map(|found| syscalls::to_json(&found))
    });
    let body = work.await.map_err(failed)??;
    Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
}

fn not_running(signal: &str) -> Refusal {
    refuse(StatusCode::CONFLICT)(format!("the {signal} signal doesn't run; see /api/v1/status"))
}

fn not_captured(kind: &ProfileKind) -> Refusal {
    match kind {
        ProfileKind::Event(name) if &**name == syscalls::TYPE => bad("system calls are at /api/v1/syscalls"),
        ProfileKind::Event(name) => bad(format!(
            "{name:?} is neither cpu, offcpu, wall, wakeups, tail or syscalls, nor an event that is sampled"
        )),
        ProfileKind::Wall | ProfileKind::Ledger => not_running(ProfileKind::OffCpu.name()),
        _ => not_running(kind.name()),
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
    let slot = take_slot(&app)?;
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
    answer((app.clone(), slot), (parameters.format, selector.clone()), move |_| {
        Ok(put_together(&kind, parts.remove(0), &parts))
    })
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
            Window { span: Span { start, end: start + 10 }, profiles: vec![profile], ..Window::default() }
        };
        let third = Window { late: vec![window(0, 100), window(10, 20)], ..window(20, 3) };
        let mut sums = [Profile::new(ProfileKind::Cpu)];
        add_window(&mut sums, &third, 10, &Watched::new(&Selector::default()));
        assert_eq!(sums[0].total().weight, 23);
    }
}
