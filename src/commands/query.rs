//! Reads a profile from an agent, its data folder, a recording or a file.

use crate::{commands::config, exit};
use anyhow::{Context, anyhow, bail};
use serde_json::Value;
use sojourn_analysis::{Selector, folded, parse_span, parts_of, put_together};
use sojourn_config::{Destination, Url};
use sojourn_exporters::{http, pprof, recording, store, syscalls};
use sojourn_model::{Profile, ProfileKind, Span, Syscalls};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::{fs::File, sync::Arc, time::SystemTime};

pub const RECORDING: &str = "sojourn.data";
/// As an agent's routes do it.
const RECENT: &str = "-5m";

/// The flags that every reader of profiles has.
#[derive(Clone, clap::Args)]
pub struct Subject {
    /// What to show: cpu, offcpu, wall, wakeups, tail, syscalls, or a recorded event [default: cpu]
    #[arg(long = "type", value_name = "TYPE")]
    pub kind: Option<ProfileKind>,
    /// Only stacks with these labels, such as '{service_name="nginx"}'
    #[arg(long, default_value = "{}", hide_default_value = true)]
    pub selector: String,
    /// Only an agent's windows from this time: -5m, Unix seconds, or 2026-01-31T12:00:00Z
    #[arg(long, value_name = "T", allow_hyphen_values = true)]
    pub from: Option<String>,
    /// Only an agent's windows up to this time
    #[arg(long, value_name = "T", allow_hyphen_values = true)]
    pub to: Option<String>,
    /// A file with the bearer token of the agent at the URL
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// The authorities to trust for its certificate, in PEM form [default: the system's]
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
}

/// A flag's `5` or `5%`, as 0.05.
pub fn percent(text: &str) -> Result<f64, String> {
    let number = text.trim().trim_end_matches('%').parse::<f64>().ok().filter(|it| it.is_finite() && *it >= 0.0);
    number.map(|percent| percent / 100.0).ok_or_else(|| "it is not a percentage such as 5%".into())
}

#[derive(Clone)]
enum Source {
    Agent(Url),
    Store(PathBuf),
    Recording(PathBuf),
    /// Unpacked. It is read once, as it may be a pipe.
    File(PathBuf, Arc<[u8]>),
}

#[derive(Clone)]
pub struct Query {
    subject: Subject,
    source: Source,
    pub kind: ProfileKind,
    pub selector: Selector,
    span: Span,
}

/// The data folder of the agent that the environment sets up, as in its pod. Reading it needs no token and no
/// certificate.
pub fn own_agent() -> anyhow::Result<Option<PathBuf>> {
    if ["SOJOURN_CONFIG", "SOJOURN_DATA_DIR"].into_iter().all(|name| config::variable(name).is_none()) {
        return Ok(None);
    }
    let folder = config::data_dir(&config::load(None, Vec::new())?);
    Ok(store::is_store(&folder).then_some(folder))
}

impl Query {
    /// Without a path, it is of the recording in this folder, or else of the last minutes of [`own_agent`].
    pub fn new(path: Option<&Path>, subject: &Subject) -> anyhow::Result<Self> {
        let mut subject = subject.clone();
        let wants_times = subject.from.is_some() || subject.to.is_some();
        let own = if path.is_none() && (wants_times || !Path::new(RECORDING).exists()) { own_agent()? } else { None };
        if own.is_some() && !wants_times {
            subject.from = Some(RECENT.into());
        }
        let path = path.or(own.as_deref()).unwrap_or(Path::new(RECORDING));
        let selector = subject.selector.parse().map_err(|error| exit::usage(format!("--selector: {error}")))?;
        let span =
            parse_span(subject.from.as_deref(), subject.to.as_deref(), SystemTime::now()).map_err(exit::usage)?;
        let source = match path.to_str().filter(|text| text.starts_with("http://") || text.starts_with("https://")) {
            Some(url) => {
                Source::Agent(url.parse().map_err(|error| exit::usage(format!("the URL is not valid: {error}")))?)
            }
            None if store::is_store(path) => Source::Store(path.into()),
            None if wants_times => {
                return Err(exit::usage("times need an agent's data folder or URL, as other profiles keep none"));
            }
            None if path.is_dir() => Source::Recording(path.into()),
            None => Source::File(path.into(), read(path).with_context(|| cannot_read(path))?),
        };
        Ok(Self { kind: subject.kind.clone().unwrap_or(ProfileKind::Cpu), subject, source, selector, span })
    }

    /// The same source, time and selector, for another type.
    pub fn of_kind(&self, kind: ProfileKind) -> Self {
        Self { subject: Subject { kind: Some(kind.clone()), ..self.subject.clone() }, kind, ..self.clone() }
    }

    /// Its path, or the agent's address.
    pub fn title(&self) -> String {
        match &self.source {
            Source::Agent(url) => url.origin().ascii_serialization(),
            Source::Store(path) | Source::Recording(path) | Source::File(path, _) => path.display().to_string(),
        }
    }

    pub fn store(&self) -> Option<&Path> {
        if let Source::Store(path) = &self.source { Some(path) } else { None }
    }

    pub fn recording(&self) -> Option<&Path> {
        if let Source::Recording(path) = &self.source { Some(path) } else { None }
    }

    pub fn is_remote(&self) -> bool {
        matches!(self.source, Source::Agent(_))
    }

    pub fn manifest(&self) -> Option<Value> {
        recording::read_manifest(self.recording()?).ok()
    }

    /// The types of a recording or a file. An agent's may differ from window to window, and aren't listed.
    pub fn kinds(&self) -> Vec<String> {
        match &self.source {
            Source::File(_, bytes) => match decode_profile(bytes) {
                Ok(profile) => vec![profile.kind.name().into()],
                Err(_) => syscalls::decode(bytes).iter().map(|_| syscalls::TYPE.into()).collect(),
            },
            _ => self.manifest().map(|manifest| recording::types(&manifest)).unwrap_or_default(),
        }
    }

    /// By cause: what a recording lost, or what an agent has lost since it started.
    pub fn losses(&self) -> Option<Value> {
        let document = match &self.source {
            Source::Agent(url) => {
                self.get(url, "api/v1/status", &[]).ok().and_then(|it| serde_json::from_slice(&it).ok())
            }
            _ => self.manifest(),
        };
        document?.get("lost").cloned()
    }

    /// Of system calls, it is their time.
    pub fn profile(&self) -> anyhow::Result<Profile> {
        if self.kind.name() == syscalls::TYPE {
            return Ok(sojourn_analysis::syscalls::profile(&self.syscalls()?));
        }
        let (select, parts) = (|labels: &_| self.selector.matches(labels), parts_of(&self.kind));
        let mut found = Vec::new();
        match &self.source {
            Source::Agent(url) => return self.fetch(url, "api/v1/profile", |bytes| Ok(pprof::decode(bytes)?)),
            Source::Store(path) => {
                for part in &parts {
                    found.push(store::query(path, part, self.span, select)?);
                }
            }
            Source::Recording(path) => {
                for part in parts.iter().filter(|part| *part == &parts[0] || recording::has(path, part)) {
                    found.push(recording::read(path, part)?.select(select));
                }
            }
            Source::File(path, bytes) => {
                let whole = decode_profile(bytes).with_context(|| cannot_read(path))?;
                if whole.kind != ProfileKind::Foreign
                    && self.subject.kind.as_ref().is_some_and(|kind| *kind != whole.kind)
                {
                    bail!(
                        "{} is a profile of the type {}, not {}",
                        path.display(),
                        whole.kind.name(),
                        self.kind.name()
                    );
                }
                found.push(whole.select(select));
            }
        }
        Ok(put_together(&self.kind, found.remove(0), &found))
    }

    pub fn syscalls(&self) -> anyhow::Result<Syscalls> {
        let (select, decode) = (
            |labels: &_| self.selector.matches(labels),
            |bytes: &[u8]| syscalls::decode(bytes).map_err(anyhow::Error::msg),
        );
        let whole = match &self.source {
            Source::Agent(url) => return self.fetch(url, "api/v1/syscalls", decode),
            Source::Store(path) => return Ok(store::query_syscalls(path, self.span, select)?),
            Source::Recording(path) => recording::read_syscalls(path)?,
            Source::File(path, bytes) => decode(bytes).with_context(|| cannot_read(path))?,
        };
        let mut selected = Syscalls::default();
        selected.merge_with(&whole, select);
        Ok(selected)
    }

    fn get(&self, agent: &Url, route: &str, query: &[(&str, &str)]) -> anyhow::Result<Vec<u8>> {
        let mut access = Destination::default();
        access.login.bearer_token_file.clone_from(&self.subject.token_file);
        access.tls.ca_file.clone_from(&self.subject.ca_file);
        let answer = crate::commands::runtime()?.block_on(http::get(agent, &access, route, query, pprof::MAX_BYTES));
        answer.map_err(|error| anyhow!(error))
    }

    fn fetch<T>(&self, agent: &Url, route: &str, decode: impl Fn(&[u8]) -> anyhow::Result<T>) -> anyhow::Result<T> {
        let times = [("from", &self.subject.from), ("to", &self.subject.to)]
            .into_iter()
            .filter_map(|(name, time)| Some((name, time.as_deref()?)));
        let query: Vec<_> =
            [("type", self.kind.name()), ("selector", &*self.subject.selector)].into_iter().chain(times).collect();
        let found = self.get(agent, route, &query).and_then(|bytes| decode(&bytes));
        found.with_context(|| format!("cannot get a profile from {}", self.title()))
    }
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}

fn read(path: &Path) -> anyhow::Result<Arc<[u8]>> {
    let source: Box<dyn Read> =
        if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    source.take(pprof::MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(pprof::unpack(&bytes)?.into())
}

fn decode_profile(bytes: &[u8]) -> anyhow::Result<Profile> {
    if bytes.starts_with(b"PERFILE") {
        bail!("it is perf's own format; pass folded stacks, or pprof");
    }
    // Text has no control bytes but white space. UTF-16 has, behind its byte order mark.
    let is_text =
        matches!(bytes[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) || !bytes.iter().take(4096).any(|&byte| byte < b'\t');
    Ok(if is_text { folded::read(bytes)? } else { pprof::decode(bytes)? })
}
