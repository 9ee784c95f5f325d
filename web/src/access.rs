//! Who may see profiles: the bearer of the token, or a trusted user of this host who connects to a loopback name.
//!
//! The `Host` check stops a web page that has pointed its own domain at 127.0.0.1.

use crate::local_user::{self, Connection};
use axum::extract::{Extension, Request, State};
use axum::http::{HeaderMap, StatusCode, header, uri::Authority};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sojourn_config::{Http, Secret};
use std::{net::IpAddr, sync::Arc};
use subtle::ConstantTimeEq;
use tokio::{sync::watch, task::spawn_blocking};

/// Read for each request that needs it, as it may rotate.
pub(crate) fn token(settings: &Http) -> Result<Option<Secret>, String> {
    let token = settings.token_file.as_deref().map(Secret::read).transpose();
    token.map_err(|problem| format!("http.token_file: {problem}"))
}

fn bears(headers: &HeaderMap, token: &Secret) -> bool {
    let offered = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    offered.is_some_and(|(scheme, offered)| {
        scheme.eq_ignore_ascii_case("bearer") && offered.as_bytes().ct_eq(token.expose().as_bytes()).into()
    })
}

fn is_loopback(address: IpAddr) -> bool {
    address.to_canonical().is_loopback()
}

fn is_local(client: IpAddr, headers: &HeaderMap) -> bool {
    let host = headers.get(header::HOST).and_then(|value| Authority::try_from(value.as_bytes()).ok());
    let names_loopback = |host: Authority| {
        host.host().eq_ignore_ascii_case("localhost")
            || host.host().trim_matches(['[', ']']).parse().is_ok_and(is_loopback)
    };
    is_loopback(client) && host.is_some_and(names_loopback)
}

const REMOTE: &str = "without a token, this route answers only over loopback, at localhost or 127.0.0.1";

/// Fails with why the client isn't let in, and how it can be.
async fn check_user(connection: &Connection, headers: &HeaderMap, group: Option<String>) -> Result<(), String> {
    if !is_local(connection.client.ip(), headers) {
        return Err(REMOTE.into());
    }
    let uid = connection.owner().await.map_err(|error| format!("cannot tell which user the client is: {error}"))?;
    match group {
        _ if local_user::is_ours(uid) => Ok(()),
        None => Err(format!("this page is only for the user who started it, and not for user {uid}")),
        Some(group) => {
            let refusal = format!(
                "user {uid} may not read profiles. Use sudo, or join the group {group}: \
                 sudo groupadd -f -r {group} && sudo usermod -aG {group} $USER"
            );
            spawn_blocking(move || local_user::is_member(uid, &group))
                .await
                .unwrap_or(false)
                .then_some(())
                .ok_or(refusal)
        }
    }
}

/// For a client without the token. `otherwise` says why it needs one.
fn refusal(token: &Result<Option<Secret>, String>, otherwise: &str) -> Response {
    match token {
        Ok(Some(_)) => {
            let words = format!("this route needs the bearer token\n{otherwise}");
            (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], words).into_response()
        }
        Ok(None) => (
            StatusCode::FORBIDDEN,
            format!("{otherwise}to allow other clients, set http.token_file and send its content as a bearer token\n"),
        )
            .into_response(),
        Err(_) => {
            (StatusCode::SERVICE_UNAVAILABLE, "the agent can't read a token from http.token_file\n").into_response()
        }
    }
}

fn has_token(request: &Request, token: &Result<Option<Secret>, String>) -> bool {
    matches!(token, Ok(Some(token)) if bears(request.headers(), token))
}

pub(crate) async fn guard(
    State(settings): State<watch::Receiver<Http>>,
    Extension(connection): Extension<Arc<Connection>>,
    request: Request,
    next: Next,
) -> Response {
    let settings = settings.borrow().clone();
    let token = token(&settings);
    if has_token(&request, &token) {
        return next.run(request).await;
    }
    if settings.token_on_loopback {
        return refusal(&token, "");
    }
    match check_user(&connection, request.headers(), Some(settings.group)).await {
        Ok(()) => next.run(request).await,
        Err(why) => refusal(&token, &format!("{why}\n")),
    }
}

/// For a server that has no token and no group.
pub(crate) async fn guard_own(
    Extension(connection): Extension<Arc<Connection>>,
    request: Request,
    next: Next,
) -> Response {
    match check_user(&connection, request.headers(), None).await {
        Ok(()) => next.run(request).await,
        Err(why) => (StatusCode::FORBIDDEN, why + "\n").into_response(),
    }
}

pub(crate) async fn guard_metrics(
    State(settings): State<watch::Receiver<Http>>,
    request: Request,
    next: Next,
) -> Response {
    let settings = settings.borrow().clone();
    match settings.token_for_metrics.then(|| token(&settings)).filter(|token| !has_token(&request, token)) {
        Some(token) => refusal(&token, ""),
        None => next.run(request).await,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_or_the_token_gets_in() {
        for (client, host, authorization, allowed) in [
            ("127.0.0.1", "127.0.0.1:9464", "", true),
            ("::1", "[::1]:9464", "", true),
            ("::ffff:127.0.0.1", "localhost", "", true),
            ("127.0.0.1", "rebound.example:9464", "", false),
            ("127.0.0.1", "localhost.example", "", false),
            ("127.0.0.1", "", "", false),
            ("192.0.2.1", "localhost", "", false),
            ("192.0.2.1", "node", "Bearer sesam", false),
            ("192.0.2.1", "node", "Basic sesame", false),
            ("192.0.2.1", "node", "Bearer sesame", true),
        ] {
            let headers = HeaderMap::from_iter(
                [(header::HOST, host), (header::AUTHORIZATION, authorization)]
                    .map(|(name, value)| (name, value.parse().unwrap())),
            );
            let token = "sesame".parse().unwrap();
            assert_eq!(
                is_local(client.parse().unwrap(), &headers) || bears(&headers, &token),
                allowed,
                "{client} {host} {authorization}"
            );
        }
    }
}
