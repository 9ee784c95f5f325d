//! Reads and deletes many entries of a hash map in one system call each.
#![allow(unsafe_code, reason = "aya has no batch operations")]

use bytemuck::Pod;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

const BPF_MAP_LOOKUP_BATCH: libc::c_int = 24;
const BPF_MAP_LOOKUP_AND_DELETE_BATCH: libc::c_int = 25;
const BPF_MAP_DELETE_BATCH: libc::c_int = 27;
const ENTRIES_PER_CALL: usize = 256;

/// The `batch` member of `union bpf_attr`.
#[repr(C)]
#[derive(Default)]
struct Request {
    position_in: u64,
    position_out: u64,
    keys: u64,
    values: u64,
    count: u32,
    map: u32,
    element_flags: u64,
    flags: u64,
}

/// # Safety
///
/// The request's pointers must lead to room for `count` of the map's keys and values.
unsafe fn call(command: libc::c_int, request: &mut Request) -> io::Result<()> {
    // SAFETY: the request is as large as we say, and the caller vouches for what it points to.
    match unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *request, size_of::<Request>()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Hands `each` the map's entries, some at a time, by one of the two commands that look up.
///
/// # Safety
///
/// `K` and `V` must have the sizes of the map's keys and values.
unsafe fn read<K: Pod, V: Pod>(
    command: libc::c_int,
    map: BorrowedFd<'_>,
    mut each: impl FnMut(&[K], &[V]) -> io::Result<()>,
) -> io::Result<()> {
    let (mut keys, mut values) = (vec![K::zeroed(); ENTRIES_PER_CALL], vec![V::zeroed(); ENTRIES_PER_CALL]);
    // For a hash map, the position is a bucket's number.
    let mut bucket = 0u32;
    loop {
        let position = (&raw mut bucket) as u64;
        let mut request = Request {
            position_in: position,
            position_out: position,
            keys: keys.as_mut_ptr() as u64,
            values: values.as_mut_ptr() as u64,
            count: ENTRIES_PER_CALL as u32,
            map: map.as_raw_fd() as u32,
            ..Request::default()
        };
        // SAFETY: both vectors have `count` elements of the right size, and `bucket` outlives the call.
        let is_last = match unsafe { call(command, &mut request) } {
            Err(error) if error.kind() == io::ErrorKind::NotFound => true,
            result => result.map(|()| false)?,
        };
        each(&keys[..request.count as usize], &values[..request.count as usize])?;
        if is_last {
            return Ok(());
        }
    }
}

/// Removes the entries whose key `wanted` accepts, and hands each over once it is gone. Others may change meanwhile.
///
/// # Safety
///
/// As for [`read`].
pub unsafe fn take<K: Pod, V: Pod>(
    map: BorrowedFd<'_>,
    wanted: impl Fn(&K) -> bool,
    mut deliver: impl FnMut(K, V),
) -> io::Result<()> {
    let remove = |keys: &[K], values: &[V]| {
        let entries = keys.iter().zip(values).filter(|(key, _)| wanted(key));
        let doomed: Vec<K> = entries.clone().map(|(key, _)| *key).collect();
        let (keys, count, map) = (doomed.as_ptr() as u64, doomed.len() as u32, map.as_raw_fd() as u32);
        let mut delete = Request { keys, count, map, ..Request::default() };
        // SAFETY: `doomed` has `count` keys, which the kernel only reads.
        let deleted = unsafe { call(BPF_MAP_DELETE_BATCH, &mut delete) };
        // The count now says how many it got through.
        entries.take(delete.count as usize).for_each(|(key, value)| deliver(*key, *value));
        deleted
    };
    // SAFETY: the caller vouches for the types.
    unsafe { read(BPF_MAP_LOOKUP_BATCH, map, remove) }
}

/// Moves all values to `taken`. Each is read and removed in one step, so the programs may replace any meanwhile.
///
/// # Safety
///
/// As for [`read`].
pub unsafe fn take_all<K: Pod, V: Pod>(map: BorrowedFd<'_>, taken: &mut impl Extend<V>) -> io::Result<()> {
    let keep = |_: &[K], values: &[V]| {
        taken.extend(values.iter().copied());
        Ok(())
    };
    // SAFETY: the caller vouches for the types.
    unsafe { read(BPF_MAP_LOOKUP_AND_DELETE_BATCH, map, keep) }
}
