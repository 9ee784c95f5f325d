//! The folder that `sojourn record` writes.

use crate::code;
use crate::files::{self, Error, failed, type_of};
use crate::metrics::{self, Metrics, Vitals};
use serde::{Deserialize, Serialize};
use sojourn_model::{Code, Losses, Profile, ProfileKind, Signal, Status, Syscalls, Window, text};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{ffi::OsString, fs, io, time::Duration};

const FORMAT_VERSION: u32 = 1;
const MANIFEST: &str = "manifest.json";
const METRICS: &str = "metrics.prom";
const GENERATOR: &str = "sojourn";

/// How a recording was made, for its manifest.
#[derive(Debug, Serialize)]
pub struct Circumstances {
    pub command: Vec<String>,
    pub target: String,
    pub events: Vec<String>,
    pub unwinding: &'static str,
    pub kernel: String,
    pub cpu: String,
    /// Of the host's busy time, by its hypervisor.
    pub stolen_share: Option<f64>,
    pub signals: Vec<Status>,
    pub features: Vec<Status>,
}

#[derive(Serialize)]
struct Manifest<'a> {
    format_version: u32,
    generator: &'static str,
    generator_version: &'static str,
    #[serde(flatten)]
    circumstances: &'a Circumstances,
    start_unix_nanos: u64,
    duration_nanos: u64,
    period_nanos: Option<u64>,
    #[serde(flatten)]
    losses: Losses,
    /// By signal, the share of the time that the budget let it see.
    observed: BTreeMap<&'static str, f64>,
    files: Vec<String>,
    build_ids: BTreeSet<BuildId<'a>>,
}

#[derive(Serialize, PartialEq, Eq, PartialOrd, Ord)]
struct BuildId<'a> {
    path: &'a str,
    build_id: Option<&'a str>,
    htlhash: Option<&'a str>,
}

pub fn is_recording(folder: &Path) -> bool {
    #[derive(Deserialize)]
    struct Origin {
        generator: String,
    }
    files::read_json::<Origin>(&folder.join(MANIFEST)).is_ok_and(|origin| origin.generator == GENERATOR)
}

pub fn read_manifest(folder: &Path) -> Result<serde_json::Value, Error> {
    let manifest = folder.join(MANIFEST);
    if !manifest.try_exists().map_err(failed("read", folder))? {
        return Err(Error::Unusable(folder.into(), "it is neither a recording nor an agent's data folder".into()));
    }
    files::check_version(&manifest, FORMAT_VERSION)?;
    files::read_json(&manifest)
}

/// The types that can be reported of the recording with this manifest.
pub fn types(manifest: &serde_json::Value) -> Vec<String> {
    let files = manifest["files"].as_array().into_iter().flatten().filter_map(serde_json::Value::as_str);
    let types =
        files.filter(|&file| file != code::FILE).map(type_of).map(|it| if it == "ledger" { "wall" } else { it });
    types.map(|name| text::clean(name.as_bytes(), text::MAX_LABEL).to_string()).collect()
}

/// The path of the file `name`, or why the recording lacks it. That is most often the state of `signal`.
fn find(folder: &Path, name: &str, signal: Option<Signal>) -> Result<PathBuf, Error> {
    let manifest = read_manifest(folder)?;
    if folder.join(name).exists() {
        return Ok(folder.join(name));
    }
    let list = |key: &str| manifest[key].as_array().cloned().unwrap_or_default();
    let is_cause = |its: &serde_json::Value| {
        signal.is_some_and(|signal| its["name"] == signal.name()) && its["state"] != "ok" && its["state"] != "degraded"
    };
    let reason = match list("signals").into_iter().find(is_cause) {
        Some(status) => status["reason"].as_str().unwrap_or_default().into(),
        None if list("files").contains(&name.into()) => "its file is missing".into(),
        None => format!("its types are {}", types(&manifest).join(", ")),
    };
    let reason = text::clean(reason.as_bytes(), text::MAX_NAME);
    Err(Error::Unusable(folder.into(), format!("it has no {} profile: {reason}", type_of(name))))
}

pub fn has(folder: &Path, kind: &ProfileKind) -> bool {
    folder.join(files::profile_name(kind)).exists()
}

pub fn read(folder: &Path, kind: &ProfileKind) -> Result<Profile, Error> {
    let mut profile = files::read_profile(&find(folder, &files::profile_name(kind), kind.signal())?)?;
    // An event's file doesn't say that it is ours.
    if profile.measure == kind.measure() {
        profile.kind = kind.clone();
    }
    Ok(profile)
}

pub fn read_syscalls(folder: &Path) -> Result<Syscalls, Error> {
    files::read_syscalls(&find(folder, &files::syscalls_name(), Some(Signal::Syscalls))?)
}

/// It is empty for a recording that kept none.
pub fn read_code(folder: &Path) -> Result<Code, Error> {
    let path = folder.join(code::FILE);
    if !path.exists() {
        return Ok(Code::default());
    }
    code::decode(&files::read(&path, crate::pprof::MAX_BYTES)?).map_err(|problem| Error::Unusable(path, problem))
}

/// A place where a recording can be written.
pub struct Destination {
    folder: PathBuf,
    old: PathBuf,
}

fn names_in(folder: &Path) -> Result<Vec<OsString>, Error> {
    match fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        names => names.map_err(failed("read", folder)),
    }
}

impl Destination {
    /// Checks now, so that a long recording isn't made in vain. Nothing changes until [`write`](Self::write).
    pub fn check(folder: &Path) -> Result<Self, Error> {
        let folder =
            fs::canonicalize(folder).or_else(|_| std::path::absolute(folder)).map_err(failed("use", folder))?;
        let folder: PathBuf = folder.components().collect();
        let mut old = folder.clone().into_os_string();
        old.push(".old");
        let destination = Self { folder, old: old.into() };

        let skip = usize::from(destination.holds_a_recording()?);
        let written =
            destination.folder.ancestors().skip(skip).find(|path| path.exists()).unwrap_or(&destination.folder);
        rustix::fs::access(written, rustix::fs::Access::WRITE_OK)
            .map_err(|cause| failed("write in", written)(cause.into()))?;
        Ok(destination)
    }

    /// Fails if writing would destroy anything but the recording before the last.
    fn holds_a_recording(&self) -> Result<bool, Error> {
        if names_in(&self.folder)?.is_empty() {
            return Ok(false);
        }
        if !is_recording(&self.folder) {
            return Err(Error::Unusable(
                self.folder.clone(),
                "it isn't empty, and is not a recording; choose another folder with -o".into(),
            ));
        }
        let listed: serde_json::Value = files::read_json(&self.old.join(MANIFEST)).unwrap_or_default();
        let listed = listed["files"].as_array().into_iter().flatten().filter_map(serde_json::Value::as_str);
        let ours: Vec<_> = [MANIFEST, METRICS].into_iter().chain(listed).map(OsString::from).collect();
        let was_ours = is_recording(&self.old) && !self.old.is_symlink();
        match names_in(&self.old)?.into_iter().find(|name| !was_ours || !ours.contains(name)) {
            Some(name) => Err(Error::Unusable(
                self.old.clone(),
                format!(
                    "the previous recording would be moved there, but it holds {name:?}; move that file away, or use -o"
                ),
            )),
            None => Ok(true),
        }
    }

    /// Moves an earlier recording to `DIR.old`, and writes this one.
    pub fn write(&self, window: &Window, code: &Code, circumstances: &Circumstances) -> Result<(), Error> {
        if self.holds_a_recording()? {
            if self.old.exists() {
                fs::remove_dir_all(&self.old).map_err(failed("remove", &self.old))?;
            }
            fs::rename(&self.folder, &self.old).map_err(failed("move", &self.folder))?;
        }
        files::create_folder(&self.folder)?;
        // First, so that a folder that a full disk cut short is still known as ours.
        let manifest = serde_json::to_vec_pretty(&manifest(window, circumstances));
        files::write(
            &self.folder.join(MANIFEST),
            &manifest.map_err(|error| failed("write", &self.folder)(error.into()))?,
        )?;
        files::parts(window).try_for_each(|(name, bytes)| files::write(&self.folder.join(name), &bytes))?;
        files::write(&self.folder.join(code::FILE), &code::encode(code))?;
        let mut totals = Metrics::new(usize::MAX / 2, Duration::MAX, window.span.start);
        totals.add(window);
        let vitals = Vitals { signals: circumstances.signals.clone(), ..Vitals::default() };
        files::write(&self.folder.join(METRICS), metrics::to_text(totals.families(&vitals)).as_bytes())
    }
}

fn manifest<'a>(window: &'a Window, circumstances: &'a Circumstances) -> Manifest<'a> {
    let binaries = window.profiles.iter().flat_map(Profile::frames).filter_map(|frame| frame.binary.as_deref());
    let build_id = |binary: &'a sojourn_model::BinaryInfo| BuildId {
        path: &binary.path,
        build_id: binary.build_id.as_deref(),
        htlhash: binary.content_hash.as_deref(),
    };
    let running =
        Signal::ALL.into_iter().zip(&circumstances.signals).filter(|(_, status)| status.works()).map(|it| it.0);
    let profiles = window.profiles.iter().map(|profile| files::profile_name(&profile.kind));
    Manifest {
        format_version: FORMAT_VERSION,
        generator: GENERATOR,
        generator_version: env!("CARGO_PKG_VERSION"),
        circumstances,
        start_unix_nanos: window.span.start,
        duration_nanos: window.span.duration().as_nanos() as u64,
        period_nanos: window.profile(&ProfileKind::Cpu).map(|profile| profile.period_nanos),
        losses: Losses::from(&window.health),
        observed: running.map(|signal| (signal.name(), window.overhead.observed(signal))).collect(),
        files: profiles.chain(window.has_syscalls.then(files::syscalls_name)).chain([code::FILE.into()]).collect(),
        build_ids: binaries.filter(|binary| binary.content_hash.is_some()).map(build_id).collect(),
    }
}
