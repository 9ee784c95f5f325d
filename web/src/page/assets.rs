//! The page's own files, which are part of the binary.

use axum::http::{HeaderName, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Router, routing::get};

/// It may load only these files and talk only to its own server, and no script can turn text into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! embed {
    ($($name:literal),+) => { [$(($name, include_str!(concat!("../../page/", $name)))),+] };
}

#[rustfmt::skip]
const FILES: &[(&str, &str)] = &embed![
    "age.js", "api.js", "choice.js", "comparison.js", "completion.js", "controls.js", "dom.js", "findings.js",
    "flame.js", "format.js", "icon.svg", "keys.js", "main.js", "notes.js", "page.css", "paint.js", "press.js",
    "profile.js", "range.js", "search.js", "selector.js", "services.js", "slowest.js", "state.js", "status.js",
    "syscalls.js", "table.js", "theme.js", "timeline.js", "times.js", "tree.js", "trust.js", "types.js", "views.js",
    "waits.js"
];

/// A newer agent may answer at the same address, so nothing is reused from a cache.
fn headers(content_type: &'static str) -> [(HeaderName, &'static str); 3] {
    [
        (header::CONTENT_TYPE, content_type),
        (header::CACHE_CONTROL, "no-cache"),
        (header::CONTENT_SECURITY_POLICY, POLICY),
    ]
}

pub(crate) async fn index() -> Response {
    (headers("text/html; charset=utf-8"), include_str!("../../page/index.html")).into_response()
}

/// A browser can't send a token when it opens an address. So the refusal is the page itself, which asks for it.
pub(crate) async fn index_if_unauthorized(response: Response) -> Response {
    match response.status() {
        StatusCode::UNAUTHORIZED => {
            (response.status(), [(header::WWW_AUTHENTICATE, "Bearer")], index().await).into_response()
        }
        _ => response,
    }
}

/// They are the same for everyone, and hold no data.
pub(crate) fn routes() -> Router {
    FILES.iter().fold(Router::new(), |routes, &(name, content)| {
        let content_type = match name.rsplit('.').next() {
            Some("css") => "text/css; charset=utf-8",
            Some("svg") => "image/svg+xml",
            _ => "text/javascript; charset=utf-8",
        };
        routes.route(&format!("/page/{name}"), get((headers(content_type), content)))
    })
}
