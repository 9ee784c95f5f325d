//! The folder that holds the store and the queues, and that one agent has at a time.

use crate::files::{self, Error, failed};
use parking_lot::Mutex;
use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

pub struct DataDir {
    path: PathBuf,
    lock: Mutex<Option<File>>,
}

impl DataDir {
    /// Fails only if another agent has the folder. One that can't be made yet is tried again with each write.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let folder = Self { path: path.into(), lock: Mutex::new(None) };
        files::unless_io(folder.claim())?;
        Ok(folder)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The kernel releases the lock however the agent ends.
    fn claim(&self) -> Result<(), Error> {
        let mut held = self.lock.lock();
        if held.is_none() || !self.path.exists() {
            files::create_folder(&self.path)?;
            let lock = File::open(&self.path).map_err(failed("open", &self.path))?;
            lock.try_lock().map_err(|error| match error {
                TryLockError::WouldBlock => Error::Unusable(self.path.clone(), "another agent is using it".into()),
                TryLockError::Error(cause) => failed("lock", &self.path)(cause),
            })?;
            *held = Some(lock);
        }
        Ok(())
    }

    /// Makes the folder `inner`, whose format version stands in the file `marker`. Refuses a later version, and
    /// marks an earlier one as this.
    pub(crate) fn prepare(&self, marker: &str, version: u32, inner: &str) -> Result<(), Error> {
        self.claim()?;
        let marker = self.path.join(marker);
        let found = marker.exists().then(|| files::read_json(&marker));
        match found {
            Some(Ok(found @ crate::version::Versioned { format_version }))
                if !(1..version).contains(&format_version) =>
            {
                crate::version::is_version(&found, version).map_err(|problem| Error::Unusable(marker, problem))?
            }
            Some(Err(error @ Error::Io { .. })) => return Err(error),
            _ => {
                // Each file is checked as it is read, so one of another version can't be misread.
                found.and_then(Result::err).inspect(|damage| tracing::warn!("{damage}; rewriting the file"));
                files::write(&marker, format!("{{\"format_version\": {version}}}\n").as_bytes())?;
                File::open(&marker).and_then(|file| file.sync_all()).map_err(failed("write", &marker))?;
            }
        }
        files::create_folder(&self.path.join(inner))
    }
}
