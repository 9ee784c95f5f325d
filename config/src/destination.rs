//! Where data is sent, and how.

use crate::setting::{Row, Setting, Shape::*, put, row};
use crate::values::{self, Parsed, show_path, show_time};
use crate::{Config, Error, Secret, Url};
use sojourn_model::Labels;
use std::{path::PathBuf, time};

const TIMEOUT: time::Duration = time::Duration::from_secs(10);
const SIGNALS: [&str; 2] = ["otlp.profiles.", "otlp.metrics."];

/// A key that is unset has its default, or for one of OTLP's signals the value that both share.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Destination {
    /// Without one, nothing is sent.
    pub url: Option<Url>,
    /// Whether the URL has the request's path already. Otherwise it is a base.
    pub is_whole_url: bool,
    enabled: Option<bool>,
    grpc: Option<bool>,
    gzip: Option<bool>,
    timeout: Option<time::Duration>,
    pub headers: Vec<(String, Secret)>,
    pub headers_file: Option<PathBuf>,
    pub tenant: Option<String>,
    pub login: Login,
    pub tls: Tls,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Login {
    pub username: Option<String>,
    pub password: Option<Secret>,
    pub password_file: Option<PathBuf>,
    pub bearer_token: Option<Secret>,
    pub bearer_token_file: Option<PathBuf>,
}

/// Files in PEM form.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tls {
    /// Trusted in place of the system's authorities.
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Otlp {
    shared: Destination,
    profiles: Destination,
    metrics: Destination,
    /// By OpenTelemetry's names.
    pub resource: Labels,
    pub sends_health: bool,
    pub health_interval: time::Duration,
}

impl Default for Otlp {
    fn default() -> Self {
        let own = Destination { enabled: Some(true), ..Destination::default() };
        Self {
            shared: Destination { grpc: Some(false), gzip: Some(true), ..Destination::unset() },
            profiles: own.clone(),
            metrics: own,
            resource: Labels::default(),
            sends_health: true,
            health_interval: time::Duration::from_secs(60),
        }
    }
}

impl Otlp {
    pub fn profiles(&self) -> Destination {
        self.profiles.or(&self.shared)
    }

    pub fn metrics(&self) -> Destination {
        self.metrics.or(&self.shared)
    }

    pub(crate) fn is_sent(&self) -> bool {
        self.profiles().url.is_some() || self.metrics().url.is_some()
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        for (own, section) in [(&self.profiles, "otlp.profiles"), (&self.metrics, "otlp.metrics")] {
            let is_shared = own.login == Login::default() && own.tls == Tls::default();
            own.or(&self.shared).check(if is_shared { "otlp" } else { section })?;
        }
        Ok(())
    }

    pub fn health(&self) -> Destination {
        let metrics = self.metrics();
        Destination { url: metrics.url.clone().filter(|_| self.sends_health), ..metrics }
    }
}

impl Destination {
    pub(crate) fn unset() -> Self {
        Self { timeout: Some(TIMEOUT), ..Self::default() }
    }

    pub fn is_grpc(&self) -> bool {
        self.grpc == Some(true)
    }

    pub fn is_gzipped(&self) -> bool {
        self.gzip == Some(true)
    }

    pub fn timeout(&self) -> time::Duration {
        self.timeout.unwrap_or(TIMEOUT)
    }

    fn or(&self, shared: &Self) -> Self {
        let (own, shared) = (self.clone(), shared.clone());
        Self {
            is_whole_url: own.url.is_some(),
            url: own.url.or(shared.url).filter(|_| own.enabled != Some(false)),
            enabled: own.enabled,
            grpc: own.grpc.or(shared.grpc),
            gzip: own.gzip.or(shared.gzip),
            timeout: own.timeout.or(shared.timeout),
            headers: if own.headers.is_empty() { shared.headers } else { own.headers },
            headers_file: own.headers_file.or(shared.headers_file),
            tenant: own.tenant.or(shared.tenant),
            login: if own.login == Login::default() { shared.login } else { own.login },
            tls: Tls {
                ca_file: own.tls.ca_file.or(shared.tls.ca_file),
                cert_file: own.tls.cert_file.or(shared.tls.cert_file),
                key_file: own.tls.key_file.or(shared.tls.key_file),
            },
        }
    }

    /// Refuses keys that contradict each other.
    pub(crate) fn check(&self, section: &str) -> Result<(), Error> {
        let Login { username, password, password_file, bearer_token, bearer_token_file } = &self.login;
        let has_password = password.is_some() || password_file.is_some();
        let has_token = bearer_token.is_some() || bearer_token_file.is_some();
        let faults = [
            (password.is_some() && password_file.is_some(), "password", "set this key or password_file, not both"),
            (
                bearer_token.is_some() && bearer_token_file.is_some(),
                "bearer_token",
                "set this key or bearer_token_file, not both",
            ),
            (has_password && username.is_none(), "username", "a password needs a username"),
            (has_token && username.is_some(), "username", "set this key or a bearer token, not both"),
            (
                self.tls.cert_file.is_some() && self.tls.key_file.is_none(),
                "tls.key_file",
                "this key is required with tls.cert_file",
            ),
            (
                self.tls.key_file.is_some() && self.tls.cert_file.is_none(),
                "tls.cert_file",
                "this key is required with tls.key_file",
            ),
        ];
        let fault = faults.into_iter().find(|fault| fault.0);
        fault.map_or(Ok(()), |(_, key, problem)| Err(Error::new(format!("{section}.{key}"), problem)))
    }
}

/// For a key of one of OTLP's signals, the shared key that it overrides.
pub(crate) fn overridden(key: &str) -> Option<String> {
    let name = SIGNALS.iter().find_map(|section| key.strip_prefix(section)).filter(|&name| name != ENABLED.0)?;
    Some(format!("otlp.{name}"))
}

fn some<T>(field: &mut Option<T>, value: Parsed<T>) -> Parsed<()> {
    put(field, value.map(Some))
}

/// Whether it is the second word.
fn second(text: &str, words: [&str; 2]) -> Parsed<bool> {
    let found = words.iter().position(|word| word.eq_ignore_ascii_case(text));
    found.map(|at| at == 1).ok_or_else(|| format!("{text:?} is neither {} nor {}", words[0], words[1]))
}

fn word(value: Option<bool>, words: [&str; 2]) -> String {
    value.map(|value| words[usize::from(value)].into()).unwrap_or_default()
}

fn hidden(secret: &Option<Secret>) -> String {
    secret.as_ref().map(|secret| format!("{secret:?}")).unwrap_or_default()
}

macro_rules! file {
    ($key:literal, $($field:ident).+) => {
        row($key, File, |d, v| some(&mut d.$($field).+, Ok(v.into())), |d| show_path(&d.$($field).+))
    };
}

const fn url(key: &'static str) -> Row<Destination> {
    row(key, Text, |d, v| some(&mut d.url, values::base_url(v)), |d| d.url.iter().map(values::show_url).collect())
}

const PROTOCOLS: [&str; 2] = ["http/protobuf", "grpc"];
const COMPRESSIONS: [&str; 2] = ["none", "gzip"];

static URL: Row<Destination> = url("url");
static ENABLED: Row<Destination> =
    row("enabled", Switch, |d, v| some(&mut d.enabled, values::switch(v)), |d| word(d.enabled, ["false", "true"]));

static OTLP: [Row<Destination>; 3] = [
    url("endpoint"),
    row("protocol", Choice(&PROTOCOLS), |d, v| some(&mut d.grpc, second(v, PROTOCOLS)), |d| word(d.grpc, PROTOCOLS)),
    row(
        "compression",
        Choice(&COMPRESSIONS),
        |d, v| some(&mut d.gzip, second(v, COMPRESSIONS)),
        |d| word(d.gzip, COMPRESSIONS),
    ),
];

static COMMON: [Row<Destination>; 12] = [
    row(
        "timeout",
        Duration,
        |d, v| {
            some(&mut d.timeout, values::duration(v, time::Duration::from_millis(1)..=time::Duration::from_secs(600)))
        },
        |d| d.timeout.map(show_time).unwrap_or_default(),
    ),
    row(
        "headers",
        Pairs,
        |d, v| put(&mut d.headers, crate::secret::headers(v)),
        |d| d.headers.iter().map(|(name, value)| format!("{name}={value:?}")).collect::<Vec<_>>().join(","),
    ),
    file!("headers_file", headers_file),
    row("tenant", Text, |d, v| some(&mut d.tenant, values::line(v)), |d| d.tenant.clone().unwrap_or_default()),
    row(
        "username",
        Text,
        |d, v| some(&mut d.login.username, values::line(v)),
        |d| d.login.username.clone().unwrap_or_default(),
    ),
    row("password", Text, |d, v| some(&mut d.login.password, v.parse()), |d| hidden(&d.login.password)),
    file!("password_file", login.password_file),
    row("bearer_token", Text, |d, v| some(&mut d.login.bearer_token, v.parse()), |d| hidden(&d.login.bearer_token)),
    file!("bearer_token_file", login.bearer_token_file),
    file!("tls.ca_file", tls.ca_file),
    file!("tls.cert_file", tls.cert_file),
    file!("tls.key_file", tls.key_file),
];

pub(crate) fn settings() -> impl Iterator<Item = Setting> {
    let shared = || OTLP.iter().chain(&COMMON);
    let own = || [&ENABLED].into_iter().chain(shared());
    let otlp = shared().map(|row| Setting::new("otlp", row, |c| &c.otlp.shared, |c| &mut c.otlp.shared));
    let profiles = own().map(|row| Setting::new("otlp.profiles", row, |c| &c.otlp.profiles, |c| &mut c.otlp.profiles));
    let metrics = own().map(|row| Setting::new("otlp.metrics", row, |c| &c.otlp.metrics, |c| &mut c.otlp.metrics));
    let push = |row| Setting::new("pyroscope", row, |c: &Config| &c.pyroscope, |c| &mut c.pyroscope);
    otlp.chain(profiles).chain(metrics).chain([&URL].into_iter().chain(&COMMON).map(push))
}
