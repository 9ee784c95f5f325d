//! The file behind a mapping, which is opened ahead or on first use.

use crate::Memory;
use parking_lot::Mutex;
use sojourn_binary::{Binary, Files, Pending, QUICK, Resource, VDSO};
use sojourn_model::Region;
use std::sync::{Arc, OnceLock};

const MAX_VDSO_BYTES: u64 = 256 << 10;

enum Opening {
    NotYet,
    /// With the process through which it is being opened.
    Started(Box<Pending<Option<Arc<Binary>>>>, u32),
    /// Another process that shares the mapping may still lead to the file.
    Failed(Arc<Binary>, u32),
}

/// The file behind a mapping, shared by the parts that it is split into and by forked children.
pub(crate) struct MappedFile {
    pub region: Region,
    open: OnceLock<Arc<Binary>>,
    opening: Mutex<Opening>,
}

impl MappedFile {
    pub fn new(region: Region) -> Self {
        Self { region, open: OnceLock::new(), opening: Opening::NotYet.into() }
    }

    pub fn of(region: Region, binary: Arc<Binary>) -> Self {
        Self { open: binary.into(), ..Self::new(region) }
    }

    pub fn path(&self) -> &[u8] {
        self.region.path.strip_suffix(b" (deleted)").unwrap_or(&self.region.path)
    }

    pub fn start_opening(&self, files: &Files, pid: u32) {
        *self.opening.lock() = self.begin(files, pid);
    }

    fn begin(&self, files: &Files, pid: u32) -> Opening {
        if self.region.path != VDSO.as_bytes() {
            return Opening::Started(files.open(pid, &self.region).into(), pid);
        }
        let (start, end, shared) = (self.region.range.start.0, self.region.range.end.0, files.clone());
        let read = move || {
            let bytes = Memory::of(pid).bytes(start, end.saturating_sub(start).min(MAX_VDSO_BYTES) as usize);
            shared.vdso_of_32_bit_process(bytes)
        };
        Opening::Started(files.pool.start(Resource::Process(pid), QUICK, read).into(), pid)
    }

    pub fn binary(&self, files: &Files, pid: u32) -> Arc<Binary> {
        self.open.get().cloned().unwrap_or_else(|| self.finish_opening(files, pid))
    }

    fn finish_opening(&self, files: &Files, pid: u32) -> Arc<Binary> {
        let (unreadable, mut opening) =
            (|| Arc::new(Binary::unreadable(files, &self.region.path)), self.opening.lock());
        loop {
            match (self.open.get(), &*opening) {
                (Some(binary), _) => return binary.clone(),
                (_, Opening::Failed(binary, tried)) if *tried == pid => return binary.clone(),
                _ => {}
            }
            match std::mem::replace(&mut *opening, Opening::NotYet) {
                Opening::Started(pending, tried) => match pending.wait() {
                    Some(Some(binary)) => drop(self.open.set(binary)),
                    Some(None) => *opening = Opening::Failed(unreadable(), tried),
                    // Its filesystem is slow or hung. The next stack tries again.
                    None => return unreadable(),
                },
                _ => *opening = self.begin(files, pid),
            }
        }
    }
}
