//! A profile in a single file, ours or another tool's.

use super::other_formats;
use anyhow::{Context, bail, ensure};
use sojourn_analysis::{folded, perf_script};
use sojourn_exporters::pprof::{self, SampleType};
use sojourn_exporters::syscalls;
use sojourn_model::{Profile, ProfileKind, Syscalls, text};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::{borrow::Cow, fs::File};

enum Content {
    Pprof(Vec<u8>, Vec<SampleType>),
    Folded(String),
    PerfScript(String, Vec<ProfileKind>),
    Syscalls(Syscalls),
}

/// It is read once, as it may be a pipe.
pub struct ProfileFile {
    pub path: PathBuf,
    content: Content,
}

fn unpacked(path: &Path) -> anyhow::Result<Vec<u8>> {
    let source: Box<dyn Read> =
        if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    source.take(pprof::MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    // Its format is a better answer than its size.
    let too_large = |error| other_formats::refusal(&bytes).map_or(anyhow::Error::from(error), anyhow::Error::msg);
    let unpacked =
        if let Cow::Owned(unpacked) = pprof::unpack(&bytes).map_err(too_large)? { Some(unpacked) } else { None };
    Ok(unpacked.unwrap_or(bytes))
}

impl Content {
    fn of(bytes: Vec<u8>) -> anyhow::Result<Self> {
        // Text has no control bytes but white space. UTF-16 has, behind its byte order mark.
        let is_text = matches!(bytes[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..])
            || !bytes.iter().take(4096).any(|&byte| byte < b'\t');
        let text = is_text.then(|| text::decode_file(&bytes));
        let text = text.map(|text| if text.contains('\n') { text } else { text.replace('\r', "\n") });
        if text.as_ref().is_some_and(|text| text.trim_start().starts_with('{') && text.contains("\"format_version\"")) {
            return syscalls::decode(&bytes).map(Self::Syscalls).map_err(anyhow::Error::msg);
        }
        if let Some(refusal) = other_formats::refusal(text.as_ref().map_or(&bytes, |text| text.as_bytes())) {
            bail!(refusal);
        }
        Ok(match text {
            Some(text) if perf_script::is_one(&text) => {
                let kinds = perf_script::kinds(&text);
                ensure!(!kinds.is_empty(), "it has no samples");
                Self::PerfScript(text, kinds)
            }
            Some(text) => Self::Folded(text),
            None => {
                let types = pprof::sample_types(&bytes)?;
                Self::Pprof(bytes, types)
            }
        })
    }
}

fn kind_named(name: &str) -> ProfileKind {
    name.parse().unwrap_or(ProfileKind::Foreign)
}

impl ProfileFile {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let content =
            unpacked(path).and_then(Content::of).with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self { path: path.into(), content })
    }

    /// What `--type` can choose. The default comes first.
    pub fn kinds(&self) -> Vec<ProfileKind> {
        match &self.content {
            Content::Pprof(_, types) => {
                types.iter().map(|it| it.kind.clone().unwrap_or_else(|| kind_named(&it.name))).collect()
            }
            Content::Folded(text) if folded::is_comparison(text) => {
                folded::SIDES.into_iter().rev().map(kind_named).collect()
            }
            Content::Folded(_) => vec![ProfileKind::Foreign],
            Content::PerfScript(_, kinds) => kinds.clone(),
            Content::Syscalls(_) => vec![kind_named(syscalls::TYPE)],
        }
    }

    /// Its place among the [`kinds`](Self::kinds).
    fn place_of(&self, kind: Option<&ProfileKind>) -> anyhow::Result<usize> {
        let kinds = self.kinds();
        // Plain folded stacks don't say what they are of.
        let Some(kind) = kind.filter(|_| kinds != [ProfileKind::Foreign]) else { return Ok(0) };
        let by_own_name = || match &self.content {
            Content::Pprof(_, types) => types.iter().position(|it| kind_named(&it.name) == *kind),
            _ => None,
        };
        kinds.iter().position(|its| its == kind).or_else(by_own_name).with_context(|| {
            let names: Vec<_> = kinds.iter().map(ProfileKind::name).collect();
            format!(
                "{} has no profile of the type {}; choose from {}",
                self.path.display(),
                kind.name(),
                names.join(", ")
            )
        })
    }

    /// `unit` is that of folded stacks.
    pub fn profile(&self, kind: Option<&ProfileKind>, unit: Option<&str>) -> anyhow::Result<Profile> {
        let place = self.place_of(kind)?;
        let read = || match &self.content {
            Content::Pprof(bytes, types) => anyhow::Ok(pprof::decode_column(bytes, Some(types[place].column))?),
            Content::Folded(text) => Ok(folded::read_text(text, folded::Options { unit, before: place > 0 })?),
            Content::PerfScript(text, kinds) => Ok(perf_script::read(text, &kinds[place])?),
            Content::Syscalls(calls) => Ok(sojourn_analysis::syscalls::profile(calls)),
        };
        read().with_context(|| format!("cannot read {}", self.path.display()))
    }

    pub fn is_folded(&self) -> bool {
        matches!(self.content, Content::Folded(_))
    }

    pub fn syscalls(&self) -> anyhow::Result<&Syscalls> {
        let Content::Syscalls(calls) = &self.content else { bail!("{} has no system calls", self.path.display()) };
        Ok(calls)
    }
}
