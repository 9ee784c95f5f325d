//! Keeps the agent's own memory small, and out of core dumps.
#![allow(unsafe_code, reason = "these calls have no safe wrapper")]

use rustix::process::{DumpableBehavior, geteuid, set_dumpable_behavior};
use rustix::thread::{CapabilitySet, capabilities};

/// Ours would hold other processes' stacks. Unlike a limit on its size, this also stops a dump to a pipe, and a command
/// that we start doesn't inherit it.
///
/// It gives `/proc/self` to root. So an ordinary user, who samples only their own processes, keeps their dumps.
pub fn forbid_core_dumps() -> std::io::Result<()> {
    if geteuid().is_root() || capabilities(None)?.effective.contains(CapabilitySet::DAC_READ_SEARCH) {
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    }
    Ok(())
}

/// After freeing one large block, glibc would keep up to twice its size in each thread for good. Setting the
/// threshold at all turns that off.
pub fn keep_heap_small() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and the allocator reads the setting under its own lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10);
    }
}

/// glibc keeps freed memory for itself unless it is asked.
pub fn return_free_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and any thread may call it.
    unsafe {
        libc::malloc_trim(0);
    }
}
