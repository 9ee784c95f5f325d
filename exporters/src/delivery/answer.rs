//! What a server's answer means for a request. Only one that is refused for its own content is given up.
//!
//! OTLP's specification would also drop a request after a 401, a 404 or a 500. But a late token or a missing route is
//! the operator's to mend, and Pyroscope answers 500 when its storage fails.

use super::Protocol;
use sojourn_model::{State, Status};
use std::time::Duration;

/// In Pyroscope's refusals for its limits, which take or refuse each series of a request on its own. Over OTLP their
/// codes differ between its releases.
const PYROSCOPE_LIMITS: [&str; 2] = ["push rate limit (", "Maximum active series limit"];
/// Pyroscope before 1.20 says this of the sample that [OTLP profiles have for it](crate::otlp).
const OLD_PYROSCOPE: &str = "sample value is required";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Class {
    Success,
    /// The server is busy or away.
    Unavailable,
    TooLarge,
    /// It won't ever take this request.
    BadContent,
    NotFound,
    Denied,
    Redirected,
    /// Its own fault, or one that this request causes.
    ServerError,
    Other,
}

impl Class {
    pub fn of_http(status: u16) -> Self {
        match status {
            200..300 => Self::Success,
            300..400 => Self::Redirected,
            408 | 429 | 502..=504 => Self::Unavailable,
            413 => Self::TooLarge,
            400 | 409 | 422 => Self::BadContent,
            404 | 405 | 501 => Self::NotFound,
            401 | 403 | 407 => Self::Denied,
            500.. => Self::ServerError,
            _ => Self::Other,
        }
    }
}

pub struct Reply {
    pub class: Class,
    pub code: String,
    /// Servers also use this code for a request that is too large, and then only their words tell.
    pub may_be_too_large: bool,
    pub after: Option<Duration>,
    pub body: Vec<u8>,
}

/// Why a request must be sent again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Obstacle {
    Unavailable,
    /// The server may have kept some of the request's series.
    SeriesLimited,
    /// It lasts until someone changes a setting, here or at the server.
    Setup,
    /// The cause is the request's own if it lasts while others succeed.
    ServerError,
}

pub enum Outcome {
    Accepted(Status),
    Refused(Status),
    TooLarge(String),
    TryAgain { status: Status, obstacle: Obstacle, after: Option<Duration> },
}

impl Reply {
    /// `quote` makes the server's words safe to show.
    pub fn outcome(&self, protocol: &Protocol, server: &str, quote: impl Fn(&str) -> String) -> Outcome {
        let status = |state, reason: String| Status::new(protocol.name, state, reason);
        if self.class == Class::Success {
            return match (protocol.rejected_part)(&self.body).map(|(words, is_loss)| (quote(&words), is_loss)) {
                None => Outcome::Accepted(status(State::Ok, "the last request was accepted".into())),
                Some((words, false)) => Outcome::Accepted(status(State::Degraded, format!("{server} warns: {words}"))),
                Some((words, true)) => Outcome::Refused(status(
                    State::Degraded,
                    format!("{server} accepted only part of the request: {words}"),
                )),
            };
        }
        let words = String::from_utf8_lossy(&self.body);
        let says = |phrases: &[&str]| phrases.iter().any(|phrase| words.contains(phrase));
        let reason = format!("{server} answered {}: {}", self.code, quote(&words));
        let failed = status(State::Failed, reason.clone());
        let again = |status, obstacle| Outcome::TryAgain { status, obstacle, after: self.after };
        let until = |cure| again(failed.clone().with_cure(cure), Obstacle::Setup);
        match self.class {
            _ if says(&PYROSCOPE_LIMITS) => again(failed, Obstacle::SeriesLimited),
            _ if says(&[OLD_PYROSCOPE]) => {
                until("OTLP needs Pyroscope 1.20 or later; for an older one, use pyroscope.url")
            }
            Class::TooLarge => Outcome::TooLarge(reason),
            _ if self.may_be_too_large && says(&["too large", "larger than"]) => Outcome::TooLarge(reason),
            Class::BadContent if says(&["an HTTPS server", "to HTTPS port"]) => {
                until("the destination's URL must start with https://")
            }
            Class::BadContent => Outcome::Refused(failed),
            Class::Success | Class::Unavailable => again(failed, Obstacle::Unavailable),
            Class::ServerError => again(failed, Obstacle::ServerError),
            Class::NotFound => until(protocol.when_not_found),
            Class::Denied => until("check the destination's credentials and tenant"),
            Class::Redirected => until("redirects aren't followed, so configure the URL that the server redirects to"),
            Class::Other => again(failed, Obstacle::Setup),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_request_that_is_refused_for_its_content_is_given_up() {
        let limit = "push series with index 3 and id x failed: push rate limit (4.0 MiB) exceeded while adding 9 KiB";
        for (code, words, expected) in [
            (400, "profile is outside of ingestion window", None),
            (422, "", None),
            (400, "Client sent an HTTP request to an HTTPS server.", Some(Obstacle::Setup)),
            (308, "", Some(Obstacle::Setup)),
            (401, "", Some(Obstacle::Setup)),
            (403, "", Some(Obstacle::Setup)),
            (404, "", Some(Obstacle::Setup)),
            (415, "", Some(Obstacle::Setup)),
            (429, "", Some(Obstacle::Unavailable)),
            (429, limit, Some(Obstacle::SeriesLimited)),
            (500, limit, Some(Obstacle::SeriesLimited)),
            (500, "failed to convert otel profile: sample value is required", Some(Obstacle::Setup)),
            (500, "", Some(Obstacle::ServerError)),
        ] {
            let (class, body) = (Class::of_http(code), words.into());
            let answer = Reply { class, code: code.to_string(), may_be_too_large: false, after: None, body };
            let obstacle = match answer.outcome(&crate::otlp::PROFILES, "it", str::to_owned) {
                Outcome::TryAgain { obstacle, .. } => Some(obstacle),
                _ => None,
            };
            assert_eq!(obstacle, expected, "{code} {words}");
        }
    }
}
