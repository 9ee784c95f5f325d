//! Reads a profile from an agent, its data folder, a recording or a file.

mod file;
mod other_formats;

use crate::commands::{config, local_agent};
use crate::exit;
use anyhow::{Context, anyhow, bail};
use file::ProfileFile;
use serde::de::DeserializeOwned;
use serde_json::Value;
use sojourn_analysis::findings::{Evidence, Findings};
use sojourn_analysis::{Catalog, Selector, Watched, parse_span, parts_of, put_together};
use sojourn_config::{Destination, Url};
use sojourn_exporters::{http, pprof, recording, store, syscalls};
use sojourn_model::{Losses, Profile, ProfileKind, Syscalls, TimeRange, text};
use std::path::{Path, PathBuf};
use std::{sync::Arc, time::SystemTime};

pub const RECORDING: &str = "sojourn.data";
/// As an agent's routes do it.
const RECENT: &str = "-5m";

/// The flags that every reader of profiles has.
#[derive(Clone, clap::Args)]
pub struct ProfileFlags {
    /// The profile type: cpu, offcpu, wall, wakeups, tail, syscalls, tasks, heap, alloc, growth, resident, oom, a
    /// recorded event,
    /// or one of a file's sample types
    /// [default: cpu, or the file's own]
    #[arg(long = "type", value_name = "TYPE")]
    pub kind: Option<ProfileKind>,
    /// The unit of the numbers in a file of folded stacks: ns, us, ms, s, or any other word [default: samples]
    #[arg(long)]
    unit: Option<String>,
    /// Keep only stacks whose labels match, in Prometheus's syntax, such as 'service="nginx"'. `sojourn labels` lists
    /// them
    #[arg(long, default_value = "{}", hide_default_value = true)]
    pub selector: String,
    /// The start of the time range in an agent's history: -5m, Unix seconds, or 2026-01-31T12:00:00Z
    #[arg(long, value_name = "T", allow_hyphen_values = true)]
    pub from: Option<String>,
    /// The end of that time range
    #[arg(long, value_name = "T", allow_hyphen_values = true)]
    pub to: Option<String>,
    /// A file with the bearer token, for an agent that requires one
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// A PEM file of the CA certificates to trust for the agent's HTTPS [default: the system's]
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
    File(Arc<ProfileFile>),
}

#[derive(Clone)]
pub struct Query {
    subject: ProfileFlags,
    source: Source,
    pub kind: ProfileKind,
    pub selector: Selector,
    span: TimeRange,
}

/// As given, or for `HOST:PORT` where no file has that name.
fn url_in(path: &Path) -> Option<String> {
    let text = path.to_str()?;
    let is_address = |(host, port): (&str, &str)| !host.contains('/') && port.parse::<u16>().is_ok() && !path.exists();
    match text.rsplit_once(':') {
        _ if text.starts_with("http://") || text.starts_with("https://") => Some(text.into()),
        Some(("", port)) if is_address(("", port)) => Some(format!("http://127.0.0.1:{port}")),
        address => address.filter(|&address| is_address(address)).map(|_| format!("http://{text}")),
    }
}

/// Adds what there is to say of a selector, or fails if it names no label.
fn note_selector(watched: &Watched<'_>, notes: &mut Vec<Arc<str>>) -> anyhow::Result<()> {
    let found = watched.check().map_err(|error| exit::usage(format!("--selector: {error}")))?;
    notes.extend(found.into_iter().map(Into::into));
    Ok(())
}

impl Query {
    /// Without a path, it is of the recording in this folder, or else of the last minutes of the agent that runs
    /// here.
    pub fn new(path: Option<&Path>, subject: &ProfileFlags) -> anyhow::Result<Self> {
        let mut subject = subject.clone();
        let wants_times = subject.from.is_some() || subject.to.is_some();
        let wants_agent = path.is_none() && (wants_times || !Path::new(RECORDING).exists());
        let own = if wants_agent { local_agent::find()? } else { None };
        if wants_agent && own.is_none() && !wants_times {
            let address = local_agent::address(&config::load(None, Vec::new())?);
            bail!(
                "cannot read {RECORDING}: it doesn't exist, and no agent answers at {address}; run `sojourn record` \
                 first, or name a profile or an agent"
            );
        }
        if own.is_some() && !wants_times {
            subject.from = Some(RECENT.into());
        }
        let path = path.or(own.as_deref()).unwrap_or(Path::new(RECORDING));
        let selector = subject.selector.parse().map_err(|error| exit::usage(format!("--selector: {error}")))?;
        let span =
            parse_span(subject.from.as_deref(), subject.to.as_deref(), SystemTime::now()).map_err(exit::usage)?;
        let source = match url_in(path) {
            Some(url) => {
                Source::Agent(url.parse().map_err(|error| exit::usage(format!("the URL is not valid: {error}")))?)
            }
            None if store::is_store(path) => Source::Store(path.into()),
            None if wants_times => {
                return Err(exit::usage(
                    "time ranges need an agent's data folder or URL, as other profiles have no timeline",
                ));
            }
            None if path.is_dir() => Source::Recording(path.into()),
            None => Source::File(ProfileFile::open(path)?.into()),
        };
        if subject.unit.is_some() && !matches!(&source, Source::File(file) if file.is_folded()) {
            return Err(exit::usage(format!(
                "--unit is for folded stacks, and {} has a unit of its own",
                path.display()
            )));
        }
        Ok(Self { kind: subject.kind.clone().unwrap_or(ProfileKind::Cpu), subject, source, selector, span })
    }

    /// The same source, time and selector, for another type.
    pub fn of_kind(&self, kind: ProfileKind) -> Self {
        Self { subject: ProfileFlags { kind: Some(kind.clone()), ..self.subject.clone() }, kind, ..self.clone() }
    }

    /// Its path, or the agent's address.
    pub fn title(&self) -> String {
        match &self.source {
            Source::Agent(url) => url.origin().ascii_serialization(),
            Source::Store(path) | Source::Recording(path) => path.display().to_string(),
            Source::File(file) => file.path.display().to_string(),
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
            Source::File(file) => file.kinds().iter().map(|kind| kind.name().into()).collect(),
            _ => self.manifest().map(|manifest| recording::types(&manifest)).unwrap_or_default(),
        }
    }

    /// By cause: what a recording lost, or what an agent has lost since it started.
    pub fn losses(&self) -> Option<Losses> {
        let document: Option<Value> = match &self.source {
            Source::Agent(url) => {
                self.get(url, "api/v1/status", &[]).ok().and_then(|it| serde_json::from_slice(&it).ok())
            }
            _ => self.manifest(),
        };
        serde_json::from_value(document.filter(|it| it.get("lost").is_some())?).ok()
    }

    /// Of system calls, it is their time.
    pub fn profile(&self) -> anyhow::Result<Profile> {
        let is_other_file = matches!(&self.source, Source::File(file) if file.syscalls().is_err());
        if self.kind.name() == syscalls::TYPE && !is_other_file {
            return Ok(sojourn_analysis::syscalls::profile(&self.syscalls()?));
        }
        let watched = Watched::new(&self.selector);
        let (select, parts) = (|labels: &_| watched.matches(labels), parts_of(&self.kind));
        let mut found = Vec::new();
        match &self.source {
            Source::Agent(url) => {
                return self.fetch(url, "api/v1/profile", &[("type", self.kind.name())], |it| Ok(pprof::decode(it)?));
            }
            Source::Store(path) => {
                for part in &parts {
                    found.push(store::query(path, part, self.span, select)?);
                }
            }
            Source::Recording(path) => {
                for part in parts.iter().filter(|part| *part == &parts[0] || recording::has(path, part)) {
                    found.push(recording::read(path, part)?.into_selected(select));
                }
            }
            Source::File(file) => {
                found.push(
                    file.profile(self.subject.kind.as_ref(), self.subject.unit.as_deref())?.into_selected(select),
                );
            }
        }
        note_selector(&watched, &mut found[0].notes)?;
        Ok(put_together(&self.kind, found.remove(0), &found))
    }

    /// Of all that the source has, whatever the type.
    pub fn findings(&self) -> anyhow::Result<Findings> {
        match &self.source {
            Source::Agent(url) => self.fetch_json(url, "api/v1/findings", &[("format", "full")]),
            Source::Store(path) => sojourn_web::stored_findings(path, self.span, &self.selector).map_err(exit::usage),
            Source::Recording(_) | Source::File(..) => {
                let (query, kinds) = (Self { selector: self.selector.of_threads(), ..self.clone() }, self.kinds());
                let has = |name: &str| kinds.iter().any(|kind| kind == name);
                let mut evidence = Evidence::read(|kind| {
                    let is_there = has(kind.name()) || has(parts_of(kind)[0].name());
                    is_there.then(|| query.of_kind(kind.clone()).profile()).transpose()
                })?;
                evidence.syscalls = has(syscalls::TYPE).then(|| query.syscalls()).transpose()?;
                Ok(Findings::new(&evidence))
            }
        }
    }

    pub fn labels(&self) -> anyhow::Result<Catalog> {
        match &self.source {
            Source::Agent(url) => self.fetch_json(url, "api/v1/labels", &[]),
            Source::Store(path) => sojourn_web::stored_labels(path, self.span, &self.selector).map_err(exit::usage),
            Source::Recording(_) | Source::File(..) => {
                let mut catalog = Catalog::default();
                // The tail's labels are those of single events.
                for kind in self.kinds().iter().filter(|name| *name != ProfileKind::Tail.name()) {
                    let profile = self.of_kind(kind.parse().map_err(anyhow::Error::msg)?).profile()?;
                    profile.stacks().for_each(|(stack, _)| catalog.add(&stack.labels));
                }
                Ok(catalog)
            }
        }
    }

    pub fn syscalls(&self) -> anyhow::Result<Syscalls> {
        let watched = Watched::new(&self.selector);
        let (select, decode) =
            (|labels: &_| watched.matches(labels), |bytes: &[u8]| syscalls::decode(bytes).map_err(anyhow::Error::msg));
        let mut selected = Syscalls::default();
        match &self.source {
            Source::Agent(url) => return self.fetch(url, "api/v1/syscalls", &[], decode),
            Source::Store(path) => selected = store::query_syscalls(path, self.span, select)?,
            Source::Recording(path) => selected.merge_with(&recording::read_syscalls(path)?, select),
            Source::File(file) => selected.merge_with(file.syscalls()?, select),
        }
        note_selector(&watched, &mut selected.notes)?;
        Ok(selected)
    }

    fn get(&self, agent: &Url, route: &str, query: &[(&str, &str)]) -> anyhow::Result<Vec<u8>> {
        let mut access = Destination::default();
        access.login.bearer_token_file.clone_from(&self.subject.token_file);
        access.tls.ca_file.clone_from(&self.subject.ca_file);
        let answer = crate::commands::runtime()?.block_on(http::get(agent, &access, route, query, pprof::MAX_BYTES));
        answer.map_err(|error| anyhow!(error))
    }

    fn fetch<T>(
        &self,
        agent: &Url,
        route: &str,
        more: &[(&str, &str)],
        decode: impl Fn(&[u8]) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let times = [("from", &self.subject.from), ("to", &self.subject.to)]
            .into_iter()
            .filter_map(|(name, time)| Some((name, time.as_deref()?)));
        let query: Vec<_> = more.iter().copied().chain([("selector", &*self.subject.selector)]).chain(times).collect();
        let found = self.get(agent, route, &query).and_then(|bytes| decode(&bytes));
        found.with_context(|| format!("cannot get a profile from {}", self.title()))
    }

    fn fetch_json<T: DeserializeOwned>(&self, agent: &Url, route: &str, more: &[(&str, &str)]) -> anyhow::Result<T> {
        self.fetch(agent, route, more, |bytes| {
            // What a server sends is printed, so its text is cleaned as a profile's is.
            let mut document = serde_json::from_slice(bytes)?;
            clean(&mut document);
            Ok(serde_json::from_value(document)?)
        })
    }
}

fn clean(value: &mut Value) {
    let cleaned = |text: &str| text::clean(text.as_bytes(), text::MAX_NAME).to_string();
    match value {
        Value::String(text) => *text = cleaned(text),
        Value::Array(items) => items.iter_mut().for_each(clean),
        Value::Object(fields) => {
            *fields = std::mem::take(fields).into_iter().map(|(name, field)| (cleaned(&name), field)).collect();
            fields.values_mut().for_each(clean);
        }
        _ => {}
    }
}
