//! Keeps the agent's own memory small, and out of core dumps.
#![allow(unsafe_code, reason = "these calls have no safe wrapper")]

use rustix::process::{DumpableBehavior, geteuid, set_dumpable_behavior};
use rustix::thread::{CapabilitySet, capabilities};
use std::ptr::null_mut;

#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

/// Each arena, thread's cache or huge page would keep memory that nothing uses.
// SAFETY: jemalloc declares this symbol as a pointer to a C string, and only reads it.
#[unsafe(export_name = "_rjem_malloc_conf")]
static ALLOCATOR_OPTIONS: &u8 =
    &c"narenas:1,tcache:false,thp:never,cache_oblivious:false,oversize_threshold:0".to_bytes()[0];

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

/// How long a free page is kept for reuse, in milliseconds.
fn keep_free_pages_for(mut millis: isize) {
    let (name, value) = (c"arena.0.dirty_decay_ms", (&raw mut millis).cast());
    // SAFETY: the name is a C string, and that setting is an `ssize_t`, which is read only during the call.
    unsafe { tikv_jemalloc_sys::mallctl(name.as_ptr(), null_mut(), null_mut(), value, size_of::<isize>()) };
}

/// For work that takes tens of megabytes in steps, and never needs them again. Kept pages would add half to its peak.
pub fn without_keeping_free_pages<T>(work: impl FnOnce() -> T) -> T {
    keep_free_pages_for(0);
    let result = work();
    keep_free_pages_for(3000);
    result
}

/// Gives the heap's unused pages back. jemalloc would do that only at some later allocation, which an idle agent doesn't make.
pub fn return_free_heap() {
    // SAFETY: the name is a C string, and this command has no input and no output.
    unsafe { tikv_jemalloc_sys::mallctl(c"arena.0.purge".as_ptr(), null_mut(), null_mut(), null_mut(), 0) };
}
