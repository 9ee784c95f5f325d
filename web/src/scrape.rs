//! `/metrics`. It is usually open to all, so what it may take of the CPU and of memory is bounded.

use crate::refusal::{Refusal, refuse};
use crate::{Backend, local_user::Connection, pace::Pace};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::{MethodRouter, get};
use axum::{Extension, body::Bytes};
use sojourn_exporters::metrics::{Format, Scraper};
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const MAX_UNDER_WAY: usize = 8;
/// A larger answer counts as several.
const BYTES_PER_SLOT: usize = 4 << 20;
/// Making answers may take one part in this many of the time.
const PARTS: u32 = 10;
const BURST: Duration = Duration::from_secs(3);

struct Scrapes {
    backend: Arc<dyn Backend>,
    slots: Arc<Semaphore>,
    pace: Pace,
}

/// It keeps its slots until the client has taken it.
struct ScrapeBody {
    bytes: Vec<u8>,
    _slots: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for ScrapeBody {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Prometheus and its like send that header. A person with `curl` wants the values as they are.
fn scraper(connection: &Connection, headers: &HeaderMap) -> Option<Scraper> {
    let timeout = headers.get("x-prometheus-scrape-timeout-seconds")?;
    Some(Scraper::new((connection.client.ip(), timeout, headers.get(header::USER_AGENT))))
}

async fn answer(
    scrapes: Arc<Scrapes>,
    connection: Arc<Connection>,
    headers: HeaderMap,
) -> Result<impl IntoResponse, Refusal> {
    let busy = |_| refuse(StatusCode::TOO_MANY_REQUESTS)("other scrapes are under way; try again");
    let mut slots = scrapes.slots.clone().try_acquire_owned().map_err(busy)?;
    scrapes.pace.admit(Duration::ZERO).await;
    let accept = headers.get(header::ACCEPT).and_then(|value| value.to_str().ok());
    let (format, began) = (Format::negotiate(accept.unwrap_or_default()), Instant::now());
    let bytes = format.encode(scrapes.backend.metrics(scraper(&connection, &headers)));
    let more = (bytes.len() / BYTES_PER_SLOT).min(scrapes.slots.available_permits());
    scrapes.slots.clone().try_acquire_many_owned(more as u32).into_iter().for_each(|more| slots.merge(more));
    scrapes.pace.charge(began.elapsed() * PARTS);
    let headers = [(header::CONTENT_TYPE, format.content_type()), (header::VARY, "accept")];
    Ok((headers, Bytes::from_owner(ScrapeBody { bytes, _slots: slots })))
}

pub(crate) fn route<S: Clone + Send + Sync + 'static>(backend: Arc<dyn Backend>) -> MethodRouter<S> {
    let slots = Semaphore::new(MAX_UNDER_WAY).into();
    let scrapes = Arc::new(Scrapes { backend, slots, pace: Pace::new(BURST * PARTS) });
    get(move |Extension(connection), headers| answer(scrapes, connection, headers))
}
