//! Makes costly answers off the server's thread, a few at a time, and only while their clients wait.

use crate::App;
use crate::refusal::{Refusal, failed, refuse, unreadable};
use axum::http::StatusCode;
use sojourn_exporters::FileError;
use std::sync::Arc;
use tokio::{sync::OwnedSemaphorePermit, task::spawn_blocking};
use tokio_util::sync::CancellationToken;

pub(crate) fn unless_cancelled(cancel: &CancellationToken) -> Result<(), Refusal> {
    if cancel.is_cancelled() { Err(unreadable(FileError::Cancelled)) } else { Ok(()) }
}

/// The server drops this future when its client leaves, which cancels the token.
pub(crate) async fn off_thread<T: Send + 'static>(
    work: impl FnOnce(&CancellationToken) -> Result<T, Refusal> + Send + 'static,
) -> Result<T, Refusal> {
    let cancel = CancellationToken::new();
    let _on_leaving = cancel.clone().drop_guard();
    spawn_blocking(move || work(&cancel)).await.map_err(failed)?
}

/// One of the few places for an answer that is under way.
pub(crate) struct Slot {
    app: Arc<App>,
    permit: OwnedSemaphorePermit,
}

impl Slot {
    pub fn take(app: &Arc<App>) -> Result<Self, Refusal> {
        let busy =
            |_| refuse(StatusCode::TOO_MANY_REQUESTS)("the agent is busy with other queries; try again in a moment");
        Ok(Self { app: app.clone(), permit: app.profile_slots.clone().try_acquire_owned().map_err(busy)? })
    }

    /// Under a memory limit, answers take turns. The slot is held until `work` has ended.
    pub async fn run<T: Send + 'static>(
        self,
        work: impl FnOnce(&App, &CancellationToken) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let Self { app, permit } = self;
        let turn = if app.backend.memory_limit().is_some() { Some(app.turn.clone().lock_owned().await) } else { None };
        off_thread(move |cancel| {
            let _held = (permit, turn);
            work(&app, cancel)
        })
        .await
    }
}
