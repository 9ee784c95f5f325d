//! The HTTP routes and the web page. They see a running agent only as a [`Backend`], and all else as [`Fixed`].

mod access;
mod findings;
mod fixed;
mod local_user;
mod pace;
mod page;
mod profiles;
mod refusal;
mod scrape;
mod server;
mod tls;
mod work;

pub use findings::{stored_findings, stored_labels};
pub use fixed::{Fixed, serve_fixed};
pub use profiles::{Format, render};

use axum::extract::State;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Router, middleware, routing::get};
use sojourn_config::Http;
use sojourn_exporters::metrics;
use sojourn_model::{ProfileKind, Window};
use std::{convert::Infallible, path::Path, sync::Arc};
use tokio::net::TcpListener;
use tokio::sync::{Mutex, Semaphore, broadcast, watch};

/// What the routes need of the running agent.
pub trait Backend: Send + Sync + 'static {
    /// A `scraper` that keeps time series gets those that are new to it at 0.
    fn metrics(&self, scraper: Option<metrics::Scraper>) -> metrics::Families;
    /// A JSON document.
    fn status(&self) -> String;
    /// Why it isn't ready, if it isn't.
    fn unready(&self) -> Option<&'static str>;
    /// Whether the signal behind this kind of profile runs.
    fn captures(&self, kind: &ProfileKind) -> bool;
    fn captures_syscalls(&self) -> bool;
    /// Its cgroup's, in bytes.
    fn memory_limit(&self) -> Option<u64>;
    /// The folder of its store.
    fn store(&self) -> &Path;
    /// Each window that closes from now on.
    fn windows(&self) -> broadcast::Receiver<Arc<Window>>;
    /// Closes the current window, and gives its sequence number. It may block.
    fn cut(&self) -> Option<u64>;
}

struct App {
    backend: Arc<dyn Backend>,
    /// Profiles are the only costly answers, so only a few are made at a time.
    profile_slots: Arc<Semaphore>,
    /// Under a memory limit, they take turns.
    turn: Arc<Mutex<()>>,
}

type Shared = State<Arc<App>>;

/// Whether the token and the certificate can be used.
pub fn check(settings: &Http) -> Result<(), String> {
    access::token(settings).and(tls::acceptor(settings)).map(drop)
}

/// A change of `settings` holds from the next request on, and for TLS from the next connection.
pub async fn serve(socket: TcpListener, backend: Arc<dyn Backend>, settings: watch::Receiver<Http>) -> Infallible {
    let guard = middleware::from_fn_with_state(settings.clone(), access::guard);
    let index = get(page::assets::index).layer(guard.clone());
    let scrape = scrape::route(backend.clone());
    let guarded = Router::new()
        .route("/api/v1/status", get(status))
        .route("/api/v1/profile", get(profiles::history))
        .route("/api/v1/findings", get(findings::findings))
        .route("/api/v1/labels", get(findings::labels))
        .route("/api/v1/syscalls", get(profiles::syscalls))
        .route("/debug/pprof/profile", get(profiles::next_seconds))
        .merge(page::routes(page::Source::Agent(backend.clone())).with_state(()))
        .route_layer(guard);
    let routes = guarded
        .route("/", index.layer(middleware::map_response(page::assets::index_if_unauthorized)))
        .merge(page::assets::routes().with_state(()))
        .route("/metrics", scrape.layer(middleware::from_fn_with_state(settings.clone(), access::guard_metrics)))
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(ready))
        .layer(middleware::map_response(harden))
        .with_state(Arc::new(App { backend, profile_slots: Semaphore::new(4).into(), turn: Arc::default() }));
    server::serve(socket, routes, Some(tls::Tls::new(settings))).await
}

/// Answers hold names that any process can choose. A flame graph may run its own script, but reach nothing.
/// The page brings a stricter policy.
async fn harden(mut response: Response) -> Response {
    const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'";
    response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response.headers_mut().entry(header::CONTENT_SECURITY_POLICY).or_insert(HeaderValue::from_static(POLICY));
    response
}

async fn status(State(app): Shared) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "application/json")], app.backend.status())
}

async fn ready(State(app): Shared) -> impl IntoResponse {
    match app.backend.unready() {
        None => (StatusCode::OK, "ok\n".to_owned()),
        Some(reason) => (StatusCode::SERVICE_UNAVAILABLE, format!("{reason}\n")),
    }
}
