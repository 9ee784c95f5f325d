//! One file of code, held open.

use crate::{Content, Elf, Files, Layout, Pool, QUICK, Resource, debug_file::Slot};
use sha2::{Digest, Sha256};
use sojourn_model::{BinaryInfo, FileOffset, Inode, text};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::{fs::File, sync::Arc, time::Duration};

/// Equal for the same bytes in the same file. A build id alone won't do, as anyone can copy one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BinaryId(pub(crate) u64);

impl From<BinaryId> for u64 {
    fn from(BinaryId(hash): BinaryId) -> Self {
        hash
    }
}

/// A read that may succeed another time, so its failure must not be remembered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unavailable;

pub struct Binary {
    pub id: BinaryId,
    pub info: Arc<BinaryInfo>,
    /// Absent if the file couldn't be opened, or isn't ELF.
    pub(crate) elf: Option<Elf>,
    pub(crate) debug: Slot,
    device: (u32, u32),
    pool: Pool,
}

impl Binary {
    /// A file that isn't ELF comes as its size.
    pub(crate) fn new(
        files: &Files,
        device: (u32, u32),
        path: &[u8],
        elf: Result<Elf, u64>,
        origin: impl Hash,
    ) -> Self {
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
        let (id, pool) = (BinaryId(hasher.finish()), files.pool.clone());
        Self { id, info: info.into(), elf, debug: Slot::default(), device, pool }
    }

    fn of(files: &Files, device: (u32, u32), path: &[u8], content: Content, origin: impl Hash) -> Self {
        let size = content.size();
        Self::new(files, device, path, Elf::new(content, &files.scratch).ok_or(size), origin)
    }

    /// Reads the file, so it must run on the pool.
    pub(crate) fn from_file(files: &Files, inode: Inode, path: &[u8], file: File) -> Option<Self> {
        Some(Self::of(files, inode.device, path, Content::of_file(file)?, inode.number))
    }

    pub fn from_bytes(files: &Files, name: &str, bytes: Vec<u8>) -> Self {
        let digest = Sha256::digest(&bytes).to_vec();
        Self::of(files, (0, 0), name.as_bytes(), Content::of_bytes(bytes), digest)
    }

    /// A file of which only the path is known.
    pub fn unreadable(files: &Files, path: &[u8]) -> Self {
        Self::new(files, (0, 0), path, Err(0), ())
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
        self.elf.as_ref().is_some_and(|elf| elf.content.is_unchanged())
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
