//! The HTTP client that all outgoing requests share.

use crate::access::{Credentials, Pems};
use reqwest::{Client, ClientBuilder, Response, redirect};
use sojourn_config::{Destination, Url, is_this_host};
use sojourn_model::text;
use std::{error::Error, time::Duration};

pub(crate) fn builder(url: &Url, timeout: Duration) -> ClientBuilder {
    // A redirect would carry our headers to a host that nobody configured.
    let builder = Client::builder().timeout(timeout).redirect(redirect::Policy::none());
    // Plain HTTP must work on a host that has no certificates.
    let builder = if url.scheme() == "http" { builder.tls_certs_only([]) } else { builder };
    let builder = if url.host_str().is_some_and(is_this_host) { builder.no_proxy() } else { builder };
    builder.user_agent(concat!("sojourn/", env!("CARGO_PKG_VERSION")))
}

/// `path` below `base`, whether or not that ends in a slash.
pub(crate) fn join(base: &Url, path: &str) -> Url {
    let mut url = base.clone();
    url.set_path(&format!("{}/{path}", base.path().trim_end_matches('/')));
    url
}

pub(crate) fn innermost(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().map(ToString::to_string).unwrap_or_default()
}

/// The innermost cause, which says most and never holds the URL.
pub(crate) fn describe(error: reqwest::Error) -> String {
    innermost(&error.without_url())
}

/// The body, of which no more than a chunk past `limit` is read.
pub(crate) async fn body(mut response: Response, limit: usize) -> Result<Vec<u8>, String> {
    let mut body = Vec::new();
    while body.len() <= limit
        && let Some(chunk) = response.chunk().await.map_err(describe)?
    {
        body.extend(chunk);
    }
    Ok(body)
}

/// A server's words, safe to print.
pub(crate) fn quote(body: &[u8]) -> String {
    text::clean(body.trim_ascii(), 300).to_string()
}

/// Gets `path` from a running agent. Of `access`, only its login and its TLS files count.
pub async fn get(
    base: &Url,
    access: &Destination,
    path: &str,
    query: &[(&str, &str)],
    limit: usize,
) -> Result<Vec<u8>, String> {
    let mut url = join(base, path);
    url.query_pairs_mut().extend_pairs(query);
    let client = Pems::read(&access.tls)?.apply(builder(base, Duration::from_secs(120)))?.build().map_err(describe)?;
    let response = client.get(url).headers(Credentials::read(access)?.headers).send().await.map_err(describe)?;
    let status = response.status();
    let body = body(response, limit).await?;
    if status.is_success() { Ok(body) } else { Err(format!("the server answered {status}: {}", quote(&body))) }
}
