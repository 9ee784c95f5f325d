//! One file of code, held open.

use crate::{BinaryId, Elf, Layout, Pool, QUICK, Resource, SLOW, slot::Slot};
use sojourn_model::{BinaryInfo, FileOffset, text};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::{sync::Arc, time::Duration};

/// A read that may succeed another time, so its failure must not be remembered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unavailable;

pub struct Binary {
    pub id: BinaryId,
    pub info: Arc<BinaryInfo>,
    /// Absent if the file couldn't be opened, or isn't ELF.
    pub(crate) elf: Option<Elf>,
    pub(crate) debug: Slot<Arc<Self>>,
    device: (u32, u32),
    pool: Pool,
}

impl Binary {
    /// A file that isn't ELF comes as its size.
    pub(crate) fn new(pool: &Pool, device: (u32, u32), path: &[u8], elf: Result<Elf, u64>, origin: impl Hash) -> Self {
        let mut info = BinaryInfo { path: text::clean(path, text::MAX_NAME), ..BinaryInfo::default() };
        match &elf {
            Ok(Elf { content, layout, .. }) => {
                (info.size, info.content_hash) = (content.size(), content.hash().map(Arc::from));
                info.build_id = layout.build_id.as_deref().map(Arc::from);
                info.go_build_id = layout.go_build_id.clone();
            }
            Err(size) => info.size = *size,
        }
        let (elf, mut hasher) = (elf.ok(), DefaultHasher::new());
        (&info, device, origin, elf.as_ref().map(|elf| elf.content.stamp())).hash(&mut hasher);
        let (id, pool) = (BinaryId(hasher.finish()), pool.clone());
        Self { id, info: info.into(), elf, debug: Slot::empty(), device, pool }
    }

    pub fn layout(&self) -> Option<&Layout> {
        self.elf.as_ref().map(|elf| &elf.layout)
    }

    /// Its separate debug file. A search for it that is under way is waited for, until it is `timeout` old.
    pub fn debug_file(&self, timeout: Duration) -> Option<Arc<Self>> {
        self.debug.get(timeout)
    }

    /// Whether the search for its debug file is still under way.
    pub fn is_searched(&self) -> bool {
        self.debug.is_searched()
    }

    /// Must run on the pool.
    pub(crate) fn is_unchanged(&self) -> bool {
        self.elf.as_ref().is_some_and(Elf::is_unchanged)
    }

    /// Runs `work` on the pool. Its result is discarded if the file was rewritten since it was opened.
    pub fn read<T: Send + 'static>(
        self: &Arc<Self>,
        deadline: Duration,
        work: impl FnOnce(&Elf) -> T + Send + 'static,
    ) -> Result<T, Unavailable> {
        // A long job that is late mustn't stop the quick ones that unwinding needs.
        let resource = if deadline > QUICK { Resource::Bulk(self.device) } else { Resource::Device(self.device) };
        self.run(resource, deadline, work)
    }

    /// The same for a job that reads DWARF. With split DWARF it opens further files, on any of the process's filesystems.
    /// If one of those hangs, no other binary pays for that.
    pub fn read_dwarf<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Elf) -> T + Send + 'static,
    ) -> Result<T, Unavailable> {
        if self.elf.as_ref().and_then(Elf::split_files).is_none() {
            return self.read(SLOW, work);
        }
        self.read(QUICK, |_| ())?;
        self.run(Resource::Binary(self.id), SLOW, work)
    }

    /// The same for work that may be slow the first time only. If it is late, no other binary pays for that.
    pub fn prepare<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Elf) -> T + Send + 'static,
    ) -> Result<T, Unavailable> {
        // Were the filesystem hung, each of its binaries would hold threads of its own.
        self.read(QUICK, |_| ())?;
        self.run(Resource::Binary(self.id), QUICK, work)
    }

    fn run<T: Send + 'static>(
        self: &Arc<Self>,
        resource: Resource,
        deadline: Duration,
        work: impl FnOnce(&Elf) -> T + Send + 'static,
    ) -> Result<T, Unavailable> {
        // The job holds the binary, not just its file, so that wherever the job is dropped the pool closes the file.
        let binary = self.clone();
        let job = move || Some(work(binary.elf.as_ref()?)).filter(|_| binary.is_unchanged());
        let result = match resource {
            Resource::Device(_) if self.elf.as_ref().is_none_or(|elf| elf.content.is_local) => {
                self.pool.run(resource, job)
            }
            _ => self.pool.start(resource, deadline, job).wait(),
        };
        result.flatten().ok_or(Unavailable)
    }
}

impl Drop for Binary {
    fn drop(&mut self) {
        if let Some(elf) = self.elf.take() {
            self.pool.discard(Resource::Device(self.device), elf);
        }
    }
}

/// An instruction, apart from any process.
#[derive(Clone)]
pub enum Place {
    InFile(Arc<Binary>, FileOffset),
    /// Executable memory with no file, such as a JIT compiler's.
    Anonymous,
}
