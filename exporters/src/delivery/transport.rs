//! Sends one request over HTTP or gRPC, and says what became of it.

use super::answer::{Class, Obstacle, Outcome, Reply};
use super::{Protocol, grpc};
use crate::access::{Credentials, Pems};
use crate::http;
use bytes::Bytes;
use parking_lot::Mutex;
use reqwest::header::{CONTENT_ENCODING, CONTENT_TYPE, RETRY_AFTER};
use reqwest::{Client, Response, StatusCode};
use sojourn_config::{Destination, Url};
use sojourn_model::{State, Status};
use std::time::{Duration, SystemTime};

const MAX_ANSWER_BYTES: usize = 64 << 10;

pub struct Transport {
    protocol: &'static Protocol,
    destination: Destination,
    url: Url,
    /// With the files that it was made from.
    client: Mutex<Option<(Pems, Client)>>,
}

/// Seconds, or a date.
fn retry_after(value: &str) -> Option<Duration> {
    let until = || Some(httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).unwrap_or_default());
    value.trim().parse().ok().map(Duration::from_secs).or_else(until)
}

impl Transport {
    /// `None` if the destination has no URL. Fails if one of its files can't be used.
    pub fn new(protocol: &'static Protocol, destination: &Destination) -> Result<Option<Self>, String> {
        let Some(base) = &destination.url else { return Ok(None) };
        let mut url = match destination.is_grpc() {
            true => http::join(&base.join("/").map_err(|error| error.to_string())?, protocol.grpc_path),
            false if destination.is_whole_url => base.clone(),
            false => http::join(base, protocol.path),
        };
        // They go in a header. This fails only for a URL with no host, and ours have one.
        let _ = url.set_username("").and(url.set_password(None));
        let transport = Self { protocol, destination: destination.clone(), url, client: Mutex::new(None) };
        let checked = transport.client().and_then(|_| Credentials::read(destination));
        checked.map(|_| Some(transport)).map_err(|problem| format!("{}.{problem}", protocol.section))
    }

    fn client(&self) -> Result<Client, String> {
        let pems = Pems::read(&self.destination.tls)?;
        let mut held = self.client.lock();
        if let Some((_, client)) = held.as_ref().filter(|(used, _)| *used == pems) {
            return Ok(client.clone());
        }
        let timeout = self.destination.timeout();
        let builder = pems.apply(http::builder(&self.url, timeout))?;
        let builder = if self.destination.is_grpc() { builder.http2_prior_knowledge() } else { builder.http1_only() };
        let client = builder.build().map_err(|error| format!("tls: {}", http::describe(error)))?;
        Ok(held.insert((pems, client)).1.clone())
    }

    async fn http_answer(&self, response: Response) -> Reply {
        let code = response.status();
        let after = response.headers().get(RETRY_AFTER).and_then(|value| retry_after(value.to_str().ok()?));
        // The status has told the outcome, so a body that breaks off changes nothing.
        let body = http::body(response, MAX_ANSWER_BYTES).await.unwrap_or_default();
        let class = Class::of_http(code.as_u16());
        let reason = (self.protocol.reason)(&body).filter(|_| class != Class::Success);
        let may_be_too_large = matches!(code.as_u16(), 400 | 429);
        Reply { class, code: code.to_string(), may_be_too_large, after, body: reason.map_or(body, Into::into) }
    }

    async fn exchange(&self, client: Client, credentials: &Credentials, body: Bytes) -> Result<Reply, String> {
        let is_gzipped = self.protocol.gzipped && self.destination.is_gzipped();
        let plain = (self.protocol.gzipped && !is_gzipped).then(|| crate::unpack(&body)).flatten();
        let body = plain.map_or(body, Into::into);
        let request = client.post(self.url.clone()).headers(credentials.headers.clone());
        let request = match self.destination.is_grpc() {
            true => grpc::request(request, &body, is_gzipped, self.destination.timeout()),
            false if is_gzipped => {
                request.header(CONTENT_TYPE, self.protocol.content_type).header(CONTENT_ENCODING, "gzip").body(body)
            }
            false => request.header(CONTENT_TYPE, self.protocol.content_type).body(body),
        };
        match request.send().await.map_err(http::describe)? {
            // A proxy on the way answers in plain HTTP.
            response if self.destination.is_grpc() && response.status() == StatusCode::OK => {
                grpc::answer(response, MAX_ANSWER_BYTES).await
            }
            response => Ok(self.http_answer(response).await),
        }
    }

    pub(super) async fn send(&self, body: Bytes) -> Outcome {
        let (name, server) = (self.protocol.name, self.url.origin().ascii_serialization());
        let later = |reason: String| Outcome::TryAgain {
            status: Status::new(name, State::Failed, reason),
            obstacle: Obstacle::Unavailable,
            after: None,
        };
        // A file may be missing for a moment while it is replaced.
        let (client, credentials) =
            match self.client().and_then(|client| Ok((client, Credentials::read(&self.destination)?))) {
                Ok(both) => both,
                Err(problem) => return later(problem),
            };
        let answer = match self.exchange(client, &credentials, body).await {
            Ok(answer) => answer,
            Err(problem) => {
                // The connection may be one whose peer has vanished, and a new client makes another.
                self.client.lock().take_if(|_| self.destination.is_grpc());
                return later(format!("cannot reach {server}: {}", http::quote(problem.as_bytes())));
            }
        };
        answer.outcome(self.protocol, &server, |words| http::quote(credentials.hide_in(words).as_bytes()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let soon = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(1000));
        assert!(retry_after(&soon).is_some_and(|wait| (900..=1000).contains(&wait.as_secs())));
        for (value, seconds) in
            [(" 7", Some(7)), ("Sun, 06 Nov 1994 08:49:37 GMT", Some(0)), ("-1", None), ("soon", None)]
        {
            assert_eq!(retry_after(value), seconds.map(Duration::from_secs), "{value}");
        }
    }
}
