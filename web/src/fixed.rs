//! The page without an agent behind it.

use crate::{access, harden, page, server};
use axum::{middleware, routing::get};
use sojourn_model::{Labels, Profile, ProfileKind, Syscalls};
use std::{convert::Infallible, path::Path, sync::Arc};
use tokio::net::TcpListener;

/// A recording, a file, or an agent's data folder. Its methods may block.
pub trait Fixed: Send + Sync + 'static {
    fn title(&self) -> String;
    /// The names of its types. A store's are found in the store.
    fn kinds(&self) -> Vec<String>;
    /// The type that the page opens on.
    fn usual_kind(&self) -> ProfileKind;
    /// Whether the page may show what has these labels.
    fn selects(&self, labels: &Labels) -> bool;
    fn profile(&self, kind: &ProfileKind) -> Result<Arc<Profile>, String>;
    fn syscalls(&self) -> Result<Syscalls, String>;
    fn manifest(&self) -> Option<serde_json::Value>;
    /// An agent's data folder, which has times. If there is one, profiles and system calls are read from it.
    fn store(&self) -> Option<&Path>;
}

/// It answers only to root and to the user who started it, over loopback.
pub async fn serve_fixed(socket: TcpListener, source: Arc<dyn Fixed>) -> Infallible {
    let routes = page::routes(page::Source::Fixed(source))
        .route("/", get(page::assets::index))
        .merge(page::assets::routes())
        .layer(middleware::from_fn(access::guard_own))
        .layer(middleware::map_response(harden));
    server::serve(socket, routes, None).await
}
