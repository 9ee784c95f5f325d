//! What is wrong with each service, and which labels there are, in an agent's data folder.

use crate::Shared;
use crate::page::history::{History, MAX_MEMORY};
use crate::refusal::{Refusal, bad};
use crate::{profiles::recent_span, work::Slot};
use axum::extract::{Query, State};
use axum::response::{IntoResponse, Json, Response};
use serde::Deserialize;
use sojourn_analysis::{Catalog, Selector, Watched, findings::Findings};
use sojourn_model::TimeRange;
use std::{cell::RefCell, path::Path};
use tokio_util::sync::CancellationToken;

fn findings_in(
    folder: &Path,
    span: TimeRange,
    selector: &Selector,
    cancel: &CancellationToken,
) -> Result<Findings, Refusal> {
    let selector = selector.of_threads();
    let watched = Watched::new(&selector);
    let mut findings =
        History { folder, span, cancel, select: &|labels| watched.matches(labels) }.findings(MAX_MEMORY)?;
    findings.notes.extend(watched.check().map_err(bad)?);
    Ok(findings)
}

fn labels_in(
    folder: &Path,
    span: TimeRange,
    selector: &Selector,
    cancel: &CancellationToken,
) -> Result<Catalog, Refusal> {
    let catalog = RefCell::new(Catalog::default());
    let select = &|labels: &_| selector.matches(labels).then(|| catalog.borrow_mut().add(labels)).is_some();
    History { folder, span, cancel, select }.visit_labels()?;
    Ok(catalog.take())
}

pub fn stored_findings(folder: &Path, span: TimeRange, selector: &Selector) -> Result<Findings, String> {
    findings_in(folder, span, selector, &CancellationToken::new()).map_err(|(_, cause)| cause.trim_end().into())
}

pub fn stored_labels(folder: &Path, span: TimeRange, selector: &Selector) -> Result<Catalog, String> {
    labels_in(folder, span, selector, &CancellationToken::new()).map_err(|(_, cause)| cause.trim_end().into())
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Format {
    #[default]
    List,
    /// With the services that have no finding, and the notes.
    Full,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Parameters {
    #[serde(default)]
    selector: String,
    from: Option<String>,
    to: Option<String>,
    #[serde(default)]
    format: Format,
}

async fn answer<T: Send + 'static>(
    State(app): Shared,
    asked: &Parameters,
    read: fn(&Path, TimeRange, &Selector, &CancellationToken) -> Result<T, Refusal>,
) -> Result<T, Refusal> {
    let (span, selector) =
        (recent_span(asked.from.as_deref(), asked.to.as_deref())?, asked.selector.parse().map_err(bad)?);
    Slot::take(&app)?.run(move |app, cancel| read(app.backend.store(), span, &selector, cancel)).await
}

pub(crate) async fn findings(app: Shared, Query(asked): Query<Parameters>) -> Result<Response, Refusal> {
    let found = answer(app, &asked, findings_in).await?;
    Ok(match asked.format {
        Format::List => (crate::profiles::note_headers(&found.notes), Json(found.findings)).into_response(),
        Format::Full => Json(found).into_response(),
    })
}

pub(crate) async fn labels(app: Shared, Query(asked): Query<Parameters>) -> Result<Json<Catalog>, Refusal> {
    answer(app, &asked, labels_in).await.map(Json)
}
