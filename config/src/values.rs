//! Parsers for single values. An error says what was expected; the caller adds the key and its place.

use crate::UserMemory;
use bytesize::ByteSize;
use percent_encoding::percent_decode_str;
use sojourn_model::{Labels, Signals, labels, text};
use std::net::{IpAddr, SocketAddr};
use std::{fmt, ops::RangeInclusive, path::PathBuf, str::FromStr, time::Duration};
use url::Url;

pub(crate) type Parsed<T> = Result<T, String>;

/// Pyroscope takes 30 labels on a series, and outside Kubernetes ours can be 18.
pub(crate) const MAX_ADDED_LABELS: usize = 12;

pub(crate) fn number<T: FromStr + PartialOrd + fmt::Display>(text: &str, range: RangeInclusive<T>) -> Parsed<T> {
    let value = text.parse().ok().filter(|value| range.contains(value));
    value.ok_or_else(|| format!("{text:?} is not a whole number from {} to {}", range.start(), range.end()))
}

/// A sampling rate in hertz.
pub fn frequency(text: &str) -> Parsed<u32> {
    number(text, 1..=10_000)
}

/// A percentage with its sign, or `off`.
pub fn budget(text: &str) -> Parsed<Option<f64>> {
    let percent = text.strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    match percent.filter(|percent| (0.1..=100.0).contains(percent)) {
        Some(percent) => Ok(Some(percent / 100.0)),
        None if text == "off" => Ok(None),
        None => Err(format!("{text:?} is neither off nor a percentage from 0.1% to 100%")),
    }
}

pub(crate) fn switch(text: &str) -> Parsed<bool> {
    text.to_lowercase().parse().map_err(|_| format!("{text:?} is neither true nor false"))
}

pub(crate) fn words(text: &str) -> Vec<String> {
    text.split(',').map(str::trim).filter(|word| !word.is_empty()).map(Into::into).collect()
}

/// A duration with its unit, such as `10s` or `1h 30m`, within `range`.
pub fn duration(text: &str, range: RangeInclusive<Duration>) -> Parsed<Duration> {
    let value = humantime::parse_duration(text)
        .map_err(|_| format!("{text:?} is not a duration with a unit, such as 500ms, 10s or 2h"))?;
    let [least, most] = [*range.start(), *range.end()].map(humantime::format_duration);
    range.contains(&value).then_some(value).ok_or_else(|| format!("{text} is not between {least} and {most}"))
}

pub(crate) fn size(text: &str, least: u64) -> Parsed<u64> {
    let ByteSize(bytes) = text.parse().map_err(|_| format!("{text:?} is not a size, such as 256MiB or 2GB"))?;
    (bytes >= least).then_some(bytes).ok_or_else(|| format!("{text} is less than {}", ByteSize(least)))
}

pub(crate) fn address(text: &str) -> Parsed<SocketAddr> {
    let numeric = match text.split_once(':') {
        Some(("", port)) if !port.contains(':') => format!("0.0.0.0:{port}"),
        Some(("localhost", port)) => format!("127.0.0.1:{port}"),
        _ => text.into(),
    };
    numeric.parse().map_err(|_| format!("{text:?} is not an IP address and port, such as 127.0.0.1:9464"))
}

/// The text isn't quoted back, as a URL can hold a password.
pub(crate) fn base_url(text: &str) -> Parsed<Url> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| "expected a URL that starts with http:// or https://".into())
}

/// Whether a URL's host is this machine in any network. A proxy would get such a request's credentials, and can't pass it on.
pub fn is_this_host(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse().map(|address: IpAddr| address.to_canonical());
    let top_level = host.trim_end_matches('.').rsplit('.').next().unwrap_or_default();
    address.is_ok_and(|it| it.is_loopback() || it.is_unspecified()) || top_level.eq_ignore_ascii_case("localhost")
}

/// Parted by commas, or by spaces as in `DEBUGINFOD_URLS`.
pub(crate) fn base_urls(text: &str) -> Parsed<Vec<Url>> {
    text.split([',', ' ']).filter(|url| !url.is_empty()).map(base_url).collect()
}

pub(crate) fn pids(text: &str) -> Parsed<Vec<u32>> {
    words(text).iter().map(|pid| number(pid, 1..=i32::MAX as u32)).collect()
}

pub(crate) fn user_memory(text: &str) -> Parsed<UserMemory> {
    match text {
        "auto" => Ok(UserMemory::Auto),
        "always" => Ok(UserMemory::Always),
        "never" => Ok(UserMemory::Never),
        _ => Err(format!("{text:?} is not one of auto, always and never")),
    }
}

pub(crate) fn signals(text: &str) -> Parsed<Signals> {
    if text.is_empty() { Err("the value is empty".into()) } else { text.parse() }
}

/// Text that a header can hold. It isn't quoted back.
pub(crate) fn line(text: &str) -> Parsed<String> {
    (!text.contains(char::is_control)).then(|| text.into()).ok_or_else(|| "expected one line of text".into())
}

/// `name=value,name=value` with percent-encoded values, as in OpenTelemetry's variables.
pub(crate) fn pairs(text: &str) -> impl Iterator<Item = Parsed<(&str, String)>> {
    text.split(',').filter(|pair| !pair.trim().is_empty()).zip(1..).map(|(pair, nth)| {
        let decode =
            |(name, value)| Some((str::trim(name), percent_decode_str(str::trim(value)).decode_utf8().ok()?.into()));
        pair.split_once('=').and_then(decode).ok_or_else(|| format!("entry {nth} is not of the form name=value"))
    })
}

/// A value as [`pairs`] reads it back.
pub(crate) fn escaped(value: &str) -> String {
    value.replace('%', "%25").replace(',', "%2C")
}

pub(crate) fn attributes(text: &str) -> Parsed<Labels> {
    let clean = |text: &str| text::clean(text.as_bytes(), text::MAX_LABEL);
    let check = |pair: Parsed<(&str, String)>| match pair? {
        ("", _) => Err("a name is empty".into()),
        (name, value) if value.is_empty() => Err(format!("{} has no value; give it one, or remove it", clean(name))),
        (name, value) if name.len().max(value.len()) <= text::MAX_LABEL => Ok((clean(name), clean(&value))),
        (name, _) => Err(format!("{} has more than {} bytes", clean(name), text::MAX_LABEL)),
    };
    pairs(text).map(check).collect()
}

/// Whether a config may give a label this name.
pub(crate) fn check_label_name(name: &str) -> Parsed<()> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if !is_plain || !name.starts_with(|first: char| !first.is_ascii_digit()) || name.len() > text::MAX_LABEL {
        return Err(format!("{name:?} is not a valid label name; use letters, digits and _, and no digit first"));
    }
    (!labels::RESERVED.contains(&name)).then_some(()).ok_or_else(|| format!("the agent sets the label {name} itself"))
}

pub(crate) fn static_labels(text: &str) -> Parsed<Labels> {
    let all = attributes(text)?;
    for (name, _) in all.iter() {
        check_label_name(name)?;
        if name.starts_with("__") {
            return Err(format!("{name}: backends reserve names that start with __"));
        }
        if labels::WORKLOAD.contains(&name)
            || labels::is_looked_up(name)
            || (labels::DETAILS.contains(&name) && name != labels::HOST_NAME)
        {
            return Err(format!("each process has its own {name}; change it with relabel"));
        }
    }
    let fits = all.iter().count() <= MAX_ADDED_LABELS;
    fits.then_some(all).ok_or_else(|| format!("there may be at most {MAX_ADDED_LABELS}"))
}

pub(crate) fn show_labels(labels: &Labels) -> String {
    let pair = |(name, value): (&str, &str)| format!("{name}={}", escaped(value));
    labels.iter().map(pair).collect::<Vec<_>>().join(",")
}

pub(crate) fn show_list(items: &[impl ToString]) -> String {
    format!("[{}]", items.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "))
}

pub(crate) fn show_time(time: Duration) -> String {
    humantime::format_duration(time).to_string()
}

pub(crate) fn show_path(path: &Option<PathBuf>) -> String {
    path.iter().map(|path| path.display().to_string()).collect()
}

/// Without what can hold a secret: its password, a user's name that stands alone, and its query.
pub(crate) fn show_url(url: &Url) -> String {
    let mut shown = url.clone();
    // These fail only for a URL with no host, and ours have one.
    let _ = match (url.username(), url.password()) {
        (_, Some(_)) => shown.set_password(Some("hidden")),
        ("", None) => Ok(()),
        (_, None) => shown.set_username("hidden"),
    };
    shown.set_query(url.query().map(|_| "hidden"));
    shown.into()
}
