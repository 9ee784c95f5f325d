//! What the store, the queues and recordings share: private, versioned folders.

use rustix::io::Errno;
use serde::Deserialize;
use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {path}: {cause}")]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("cannot use {0}: {1}")]
    Unusable(PathBuf, String),
    #[error("the answer has more than {0} stacks or rows; choose a shorter time range, or add a selector")]
    TooManyStacks(usize),
    #[error("the answer would take more than {} MiB of memory; choose a shorter time range, or add a selector", .0.div_ceil(1 << 20))]
    TooLarge(usize),
    #[error("the client has disconnected")]
    Cancelled,
}

pub(crate) fn failed<'a>(action: &'static str, path: &'a Path) -> impl FnOnce(io::Error) -> Error + 'a {
    move |cause| Error::Io { action, path: path.into(), cause }
}

impl Error {
    /// Descriptors or memory have run out, which says nothing about the file.
    pub(crate) fn is_shortage(&self) -> bool {
        let Self::Io { cause, .. } = self else { return false };
        matches!(Errno::from_io_error(cause), Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM))
    }

    /// Without the file's name, so that a full disk reads the same for each file.
    pub(crate) fn in_general(&self) -> String {
        match self {
            Self::Io { action, path, cause } => {
                format!("cannot {action} in {}: {cause}", path.parent().unwrap_or(path).display())
            }
            other => other.to_string(),
        }
    }
}

/// Parts a fault of the disk, which may pass, from one that stops the agent.
pub(crate) fn unless_io(result: Result<(), Error>) -> Result<Option<Error>, Error> {
    match result {
        Err(error @ Error::Io { .. }) => Ok(Some(error)),
        other => other.map(|()| None),
    }
}

/// One that is gone already is no fault.
pub(crate) fn remove(path: &Path) -> Result<(), Error> {
    fs::remove_file(path).or_else(|cause| {
        if cause.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(failed("remove", path)(cause)) }
    })
}

/// A file takes a multiple of this.
pub(crate) const BLOCK: u64 = 4096;

/// Profiles name every process of a host, so they are for the agent's user alone.
pub(crate) fn create_folder(path: &Path) -> Result<(), Error> {
    if let Some(parent) = path.parent() {
        fs::create_dir_all(parent).map_err(failed("create", path))?;
    }
    DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(failed("create", path))
}

pub(crate) const PARTIAL: &str = ".partial";

/// A reader sees all of the file or none.
pub(crate) fn write(path: &Path, bytes: &[u8]) -> Result<(), Error> {
    let partial = path.with_file_name(PARTIAL);
    // It is there only after a crash. Creating it anew follows no link.
    let _ = fs::remove_file(&partial);
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&partial);
    file.and_then(|mut file| file.write_all(bytes)).and_then(|()| fs::rename(&partial, path)).map_err(|cause| {
        let _ = fs::remove_file(&partial);
        failed("write", path)(cause)
    })
}

/// Up to one byte more than `limit`, so that the caller can tell that there was more.
pub(crate) fn read(path: &Path, limit: usize) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    fs::File::open(path)
        .and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut bytes))
        .map_err(failed("read", path))?;
    Ok(bytes)
}

pub(crate) fn read_profile(path: &Path) -> Result<sojourn_model::Profile, Error> {
    crate::pprof::decode(&read(path, crate::pprof::MAX_BYTES)?)
        .map_err(|error| Error::Unusable(path.into(), error.to_string()))
}

pub(crate) fn read_json<T: for<'a> Deserialize<'a>>(path: &Path) -> Result<T, Error> {
    let text = sojourn_model::text::decode_file(&read(path, 16 << 20)?);
    serde_json::from_str(&text).map_err(|error| Error::Unusable(path.into(), error.to_string()))
}

pub(crate) fn read_syscalls(path: &Path) -> Result<sojourn_model::Syscalls, Error> {
    crate::syscalls::decode(&read(path, crate::pprof::MAX_BYTES)?)
        .map_err(|problem| Error::Unusable(path.into(), problem))
}

pub(crate) fn check_version(path: &Path, ours: u32) -> Result<(), Error> {
    crate::version::is_version(&read_json(path)?, ours).map_err(|problem| Error::Unusable(path.into(), problem))
}

/// The name and the content of each file that holds a part of the window.
pub(crate) fn parts(window: &sojourn_model::Window) -> impl Iterator<Item = (String, Vec<u8>)> {
    let profiles = window.profiles.iter().map(|profile| (profile_name(&profile.kind), crate::pprof::encode(profile)));
    profiles.chain(
        std::iter::once_with(|| window.syscalls())
            .flatten()
            .map(|calls| (syscalls_name(), crate::syscalls::encode(&calls))),
    )
}

pub(crate) const PROFILE_ENDING: &str = ".pb.gz";

pub(crate) fn profile_name(kind: &sojourn_model::ProfileKind) -> String {
    [kind.name(), PROFILE_ENDING].concat()
}

pub(crate) fn syscalls_name() -> String {
    [crate::syscalls::TYPE, crate::syscalls::EXTENSION].join(".")
}

/// The type of profile that a file of this name holds.
pub(crate) fn type_of(file_name: &str) -> &str {
    file_name.split('.').next().unwrap_or(file_name)
}
