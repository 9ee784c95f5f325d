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
use serde::Deserialize;
use sojourn_analysis::page::{ComparisonView, ProfileView, SyscallsView};
use sojourn_analysis::{Selector, parse_span, waits};
use sojourn_exporters::pprof;
use sojourn_model::{ProfileKind, TimeRange};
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
    /// For the timeline's columns, while its list has all services.
    service: Option<String>,
}

struct Question {
    kind: ProfileKind,
    selector: Selector,
    span: TimeRange,
    baseline: TimeRange,
    service: Option<String>,
    cancel: CancellationToken,
}

impl Question {
    fn scope(&self) -> Scope<'_> {
        Scope { span: self.span, selector: &self.selector, cancel: &self.cancel }
    }
}

impl Parameters {
    fn parse(self) -> Result<Question, String> {
        let now = SystemTime::now();
        Ok(Question {
            kind: self.kind.as_deref().map_or(Ok(ProfileKind::Cpu), str::parse)?,
            selector: self.selector.parse()?,
            span: parse_span(self.from.as_deref(), self.to.as_deref(), now)?,
            baseline: parse_span(self.baseline_from.as_deref(), self.baseline_to.as_deref(), now)?,
            service: self.service.filter(|name| !name.is_empty()),
            cancel: CancellationToken::new(),
        })
    }
}

/// Answers off the server's thread, once it is this request's turn.
fn in_turn(answer: fn(&Source, &Question) -> Result<Response, Refusal>) -> MethodRouter<Arc<Page>> {
    get(move |State(page): State<Arc<Page>>, Query(parameters): Query<Parameters>| async move {
        let question = parameters.parse().map_err(bad)?;
        let busy = |_| refuse(StatusCode::TOO_MANY_REQUESTS)("too many views are being made; try again");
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
    Ok(Json(source.timeline(asked.scope(), asked.service.as_deref())?).into_response())
}

fn profile(source: &Source, asked: &Question) -> Result<Response, Refusal> {
    let (profile, _) = source.profile(asked.scope(), &asked.kind, MAX_MEMORY)?;
    // The profile goes before the text is made, which lowers the peak.
    let view = ProfileView::new(&waits::for_people(profile, &asked.selector));
    Ok(Json(view).into_response())
}

fn findings(source: &Source, asked: &Question) -> Result<Response, Refusal> {
    Ok(Json(source.findings(asked.scope())?).into_response())
}

fn syscalls(source: &Source, asked: &Question) -> Result<Response, Refusal> {
    Ok(Json(SyscallsView::new(&source.syscalls(asked.scope())?.0)).into_response())
}

fn comparison(source: &Source, asked: &Question) -> Result<Response, Refusal> {
    let side = |span| {
        let found = source.profile(Scope { span, ..asked.scope() }, &asked.kind, MAX_MEMORY / 2);
        found.map(|(profile, covered)| (waits::for_people(profile, &asked.selector), covered))
    };
    Ok(Json(ComparisonView::new([side(asked.baseline)?, side(asked.span)?]).map_err(bad)?).into_response())
}

fn download(source: &Source, asked: &Question) -> Result<Response, Refusal> {
    Ok(pprof::encode(&source.whole(asked.scope(), &asked.kind)?).into_response())
}

/// Those that give data, and so need a guard.
pub(crate) fn routes(of: Source) -> Router {
    Router::new()
        .route("/page/source", in_turn(source))
        .route("/page/timeline", in_turn(timeline))
        .route("/page/findings", in_turn(findings))
        .route("/page/profile", in_turn(profile))
        .route("/page/syscalls", in_turn(syscalls))
        .route("/page/comparison", in_turn(comparison))
        .route("/page/pprof", in_turn(download))
        .with_state(Arc::new(Page { source: of, turn: Semaphore::new(1).into(), queue: Semaphore::new(MAX_WAITING) }))
}
