//! The web page's routes. They belong to the page, and change with it.

pub(crate) mod assets;
pub(crate) mod history;
mod source;

pub(crate) use source::Source;

use crate::refusal::{Refusal, bad, failed, refuse};
use crate::work::off_thread;
use axum::extract::{Query, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get};
use axum::{Json, Router};
use history::MAX_MEMORY;
use serde::{Deserialize, Serialize};
use sojourn_analysis::page::{
    ComparisonView, FindingsView, ProfileView, SlowestView, SyscallsView, choose_idle, fold_to_own_code,
};
use sojourn_analysis::{Selector, parse_span};
use sojourn_exporters::pprof;
use sojourn_model::{Profile, ProfileKind, TimeRange, labels};
use source::Scope;
use std::{sync::Arc, time::SystemTime};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

const MAX_WAITING: usize = 32;

struct Page {
    source: Source,
    /// One answer is made at a time, so that many open pages take no more CPU and memory than one.
    turn: Arc<Semaphore>,
    queue: Semaphore,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Parameters {
    #[serde(rename = "type")]
    kind: Option<String>,
    #[serde(default)]
    selector: String,
    from: Option<String>,
    to: Option<String>,
    baseline_from: Option<String>,
    baseline_to: Option<String>,
    /// It narrows the selector. The timeline applies it only to its columns, and lists all services.
    service: Option<String>,
    /// Whether to show idle waits.
    #[serde(default)]
    idle: bool,
    /// Whether to fold stacks into the user's own functions.
    #[serde(default)]
    own: bool,
}

struct Question {
    kind: ProfileKind,
    /// With the service.
    selector: Selector,
    of_all_services: Selector,
    span: TimeRange,
    baseline: TimeRange,
    service: Option<String>,
    shows_idle: bool,
    has_only_own_code: bool,
    cancel: CancellationToken,
}

impl Question {
    fn scope(&self) -> Scope<'_> {
        Scope { span: self.span, selector: &self.selector, cancel: &self.cancel }
    }

    /// The profile as it is to be drawn, and the idle time that is left out of it.
    fn thinned(&self, profile: Profile) -> (Profile, u64) {
        let (profile, hidden_idle) = choose_idle(profile, self.shows_idle);
        (if self.has_only_own_code { fold_to_own_code(&profile) } else { profile }, hidden_idle)
    }
}

/// A view of a time in which the source may have recorded nothing.
#[derive(Serialize)]
struct Covered<T> {
    has_data: bool,
    #[serde(flatten)]
    view: T,
}

fn covered(source: &Source, has_windows: bool, view: impl Serialize) -> Response {
    Json(Covered { has_data: has_windows || !source.has_times(), view }).into_response()
}

impl Parameters {
    fn parse(self) -> Result<Question, String> {
        let now = SystemTime::now();
        let (typed, service) = (self.selector.parse::<Selector>()?, self.service.filter(|name| !name.is_empty()));
        Ok(Question {
            kind: self.kind.as_deref().map_or(Ok(ProfileKind::Cpu), str::parse)?,
            selector: service.iter().fold(typed.clone(), |all, name| all.and(labels::SERVICE_NAME, name)),
            shows_idle: self.idle || typed.names(labels::IDLE),
            has_only_own_code: self.own,
            of_all_services: typed,
            span: parse_span(self.from.as_deref(), self.to.as_deref(), now)?,
            baseline: parse_span(self.baseline_from.as_deref(), self.baseline_to.as_deref(), now)?,
            service,
            cancel: CancellationToken::new(),
        })
    }
}

/// Answers off the server's thread, once it is this request's turn.
fn in_turn(answer: fn(&Source, &Question) -> Result<Response, Refusal>) -> MethodRouter<Arc<Page>> {
    get(move |State(page): State<Arc<Page>>, Query(parameters): Query<Parameters>| async move {
        let question = parameters.parse().map_err(bad)?;
        let busy =
            |_| refuse(StatusCode::TOO_MANY_REQUESTS)("the server is busy with other requests; try again in a moment");
        let place = page.queue.try_acquire().map_err(busy)?;
        let turn = page.turn.clone().acquire_owned().await.map_err(failed)?;
        drop(place);
        let work = off_thread(move |cancel| {
            let _turn = turn;
            answer(&page.source, &Question { cancel: cancel.clone(), ..question })
        });
        work.await.map(|response| ([(header::CACHE_CONTROL, "no-store")], response))
    })
}

fn source(source: &Source, _: &Question) -> Result<Response, Refusal> {
    Ok(Json(source.describe()).into_response())
}

fn timeline(source: &Source, asked: &Question) -> Result<Response, Refusal> {
    let scope = Scope { selector: &asked.of_all_services, ..asked.scope() };
    Ok(Json(source.timeline(scope, asked.service.as_deref())?).into_response())
}

fn profile(source: &Source, asked: &Question) -> Result<Response, Refusal> {
    let (profile, time) = source.profile(asked.scope(), &asked.kind, MAX_MEMORY)?;
    let (profile, hidden_idle) = asked.thinned(profile);
    let view = ProfileView::new(&profile, hidden_idle);
    // The profile goes before the text is made, which lowers the peak.
    drop(profile);
    Ok(covered(source, !time.is_zero(), view))
}

fn slowest(source: &Source, asked: &Question) -> Result<Response, Refusal> {
    let tail = source.whole(asked.scope(), &ProfileKind::Tail)?;
    Ok(covered(source, tail.span != TimeRange::default(), SlowestView::new(&tail, asked.has_only_own_code)))
}

fn label_values(source: &Source, asked: &Question) -> Result<Response, Refusal> {
    Ok(Json(source.labels(asked.scope())?).into_response())
}

fn findings(source: &Source, asked: &Question) -> Result<Response, Refusal> {
    Ok(Json(FindingsView::from(source.findings(asked.scope())?)).into_response())
}

fn syscalls(source: &Source, asked: &Question) -> Result<Response, Refusal> {
    let (calls, time) = source.syscalls(asked.scope())?;
    Ok(covered(source, !time.is_zero(), SyscallsView::new(&calls)))
}

fn comparison(source: &Source, asked: &Question) -> Result<Response, Refusal> {
    let side = |span, name| match source.profile(Scope { span, ..asked.scope() }, &asked.kind, MAX_MEMORY / 2)? {
        (_, time) if time.is_zero() => Err(bad(format!("no data was recorded during the {name}; choose another time"))),
        (profile, time) => Ok((asked.thinned(profile).0, time)),
    };
    let sides = [side(asked.baseline, "baseline")?, side(asked.span, "selection")?];
    Ok(Json(ComparisonView::new(sides).map_err(bad)?).into_response())
}

/// It has the page's total, with whole stacks.
fn download(source: &Source, asked: &Question) -> Result<Response, Refusal> {
    let (profile, _) = choose_idle(source.whole(asked.scope(), &asked.kind)?, asked.shows_idle);
    Ok(pprof::encode(&profile).into_response())
}

/// Those that give data, and so need a guard.
pub(crate) fn routes(of: Source) -> Router {
    Router::new()
        .route("/page/source", in_turn(source))
        .route("/page/timeline", in_turn(timeline))
        .route("/page/findings", in_turn(findings))
        .route("/page/profile", in_turn(profile))
        .route("/page/slowest", in_turn(slowest))
        .route("/page/labels", in_turn(label_values))
        .route("/page/syscalls", in_turn(syscalls))
        .route("/page/comparison", in_turn(comparison))
        .route("/page/pprof", in_turn(download))
        .with_state(Arc::new(Page { source: of, turn: Semaphore::new(1).into(), queue: Semaphore::new(MAX_WAITING) }))
}
