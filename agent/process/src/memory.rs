//! Reads another process's memory without stopping it.
#![allow(unsafe_code, reason = "this call has no safe wrapper")]

use bytemuck::Pod;
use std::cell::Cell;

/// What one job may read, so that no cycle of pointers holds it for long.
const MAX_READS: u32 = 200_000;
const MAX_BYTES: usize = 64 << 20;
const PAGE: u64 = 4096;

/// A read can hang, so use it only on the pool or on an unwinding worker. Make one for each job.
///
/// What it gives is hostile, and may change between two reads.
pub struct Memory {
    tid: Cell<u32>,
    other_tid: u32,
    reads: Cell<u32>,
    bytes: Cell<usize>,
}

impl Memory {
    /// Any living thread serves for its whole process.
    pub fn of(tid: u32) -> Self {
        Self { tid: tid.into(), other_tid: tid, reads: MAX_READS.into(), bytes: MAX_BYTES.into() }
    }

    /// With another of its threads, in case the first has ended.
    pub fn or(self, other_tid: u32) -> Self {
        Self { other_tid, ..self }
    }

    /// Gives how many bytes came before the first unreadable page.
    pub fn read_some(&self, address: u64, into: &mut [u8]) -> usize {
        let left = self.reads.get().checked_sub(1).zip(self.bytes.get().checked_sub(into.len()));
        let Some((reads, bytes)) = left else { return 0 };
        self.reads.set(reads);
        self.bytes.set(bytes);
        let local = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
        let remote = libc::iovec { iov_base: address as *mut _, iov_len: into.len() };
        // SAFETY: the kernel writes only within `local`, which is ours, and checks `remote` itself.
        let copied = unsafe { libc::process_vm_readv(self.tid.get() as libc::pid_t, &local, 1, &remote, 1, 0) };
        let has_ended = copied < 0 && std::io::Error::last_os_error().raw_os_error() == Some(libc::ESRCH);
        if has_ended && self.tid.replace(self.other_tid) != self.other_tid {
            return self.read_some(address, into);
        }
        copied.try_into().unwrap_or(0)
    }

    /// Exactly `length` bytes.
    pub fn bytes(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = (length <= self.bytes.get()).then(|| vec![0; length])?;
        (self.read_some(address, &mut bytes) == length).then_some(bytes)
    }

    /// An integer, or an array of them.
    pub fn read<T: Pod>(&self, address: u64) -> Option<T> {
        let mut value = T::zeroed();
        (self.read_some(address, bytemuck::bytes_of_mut(&mut value)) == size_of::<T>()).then_some(value)
    }

    /// The word at `offset` from `base`, unless that or `base` is null.
    pub fn pointer(&self, base: u64, offset: u64) -> Option<u64> {
        self.read((base != 0).then_some(base)?.checked_add(offset)?).filter(|&pointer| pointer != 0)
    }

    /// A C string of at most `most` bytes.
    pub fn string(&self, mut address: u64, most: usize) -> Option<Vec<u8>> {
        let mut string = Vec::new();
        while string.len() <= most {
            let part = self.bytes(address, (PAGE - address % PAGE).min(256) as usize)?;
            let end = part.iter().position(|&byte| byte == 0);
            string.extend(&part[..end.unwrap_or(part.len())]);
            if end.is_some() {
                return (string.len() <= most).then_some(string);
            }
            address = address.checked_add(part.len() as u64)?;
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_reads_what_is_there_and_ends_an_endless_chase() {
        let (memory, text) = (Memory::of(std::process::id()), [&[b'x'; 700][..], b"\0"].concat());
        let address = text.as_ptr() as u64;
        assert_eq!(memory.string(address, 700).as_deref(), Some(&text[..700]));
        assert_eq!((memory.string(address, 699), memory.read::<u64>(8)), (None, None));
        assert_eq!(memory.bytes(address, usize::MAX), None);
        let reads = std::iter::from_fn(|| memory.read::<u8>(address)).take(2 * MAX_READS as usize).count();
        assert!((1..MAX_READS as usize).contains(&reads));
    }
}
