//! Times as people write and read them.

use sojourn_model::TimeRange;
use std::time::{Duration, SystemTime};

fn parse_time(text: &str, now: SystemTime) -> Result<u64, String> {
    let text = text.trim();
    let relative = text.strip_prefix("now").unwrap_or(text);
    let time = match (relative.strip_prefix('-'), text.parse::<f64>()) {
        _ if text == "now" => Some(now),
        (Some(ago), _) => {
            humantime::parse_duration(ago).ok().map(|ago| now.checked_sub(ago).unwrap_or(SystemTime::UNIX_EPOCH))
        }
        // Larger numbers are milliseconds or finer, which would silently select nothing.
        (_, Ok(seconds)) if (0.0..1e10).contains(&seconds) => {
            Some(SystemTime::UNIX_EPOCH + Duration::from_secs_f64(seconds))
        }
        _ => humantime::parse_rfc3339_weak(text).ok(),
    };
    time.map(TimeRange::nanos)
        .ok_or_else(|| format!("{text:?} is not a time: use now, -5m, Unix seconds, or UTC as in 2026-01-31T12:00:00Z"))
}

/// An end that isn't given is open.
pub fn parse_span(from: Option<&str>, to: Option<&str>, now: SystemTime) -> Result<TimeRange, String> {
    let parse = |text: Option<&str>, open| text.map_or(Ok(open), |text| parse_time(text, now));
    let span = TimeRange { start: parse(from, TimeRange::ALWAYS.start)?, end: parse(to, TimeRange::ALWAYS.end)? };
    if span.start < span.end { Ok(span) } else { Err("`from` must be earlier than `to`".into()) }
}

/// `None` for a profile that doesn't say when it was taken.
pub fn describe_span(span: TimeRange) -> Option<String> {
    let start = humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_nanos(span.start));
    (span.start != 0).then(|| format!("over {:.1} s from {start}", span.duration().as_secs_f64()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_relative_or_absolute() {
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(1000);
        let seconds = |text| parse_time(text, now).map(|nanos| nanos / 1_000_000_000).ok();
        let texts = ["now", "-5m", "now-10s", "123", "1970-01-01T00:01:00Z", "-5", "5m", "1700000000000", ""];
        assert_eq!(texts.map(seconds), [Some(1000), Some(700), Some(990), Some(123), Some(60), None, None, None, None]);
        assert!(parse_span(Some("now"), Some("-1m"), now).is_err());
    }
}
