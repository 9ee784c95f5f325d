//! Reads another process's memory without stopping it.
#![allow(unsafe_code, reason = "this call has no safe wrapper")]

use bytemuck::Pod;
use std::cell::Cell;

/// What one job may read, so that no cycle of pointers holds it for long.
const MAX_READS: u32 = 200_000;
const MAX_BYTES: usize = 64 << 20;
const PAGE: u64 = 4096;
/// The kernel's limit for one call.
const MAX_PARTS: usize = 1024;
/// Objects that lie closer are read as one run. It is under a page, so a run has no page that none of them lies on.
const MAX_GAP: u64 = 1024;
const MAX_RUN: u64 = 32 << 10;
const BATCH_BYTES: usize = 64 << 10;

/// A read can hang, so use it only on the pool or on an unwinding worker. Make one for each job.
///
/// What it gives is hostile, and may change between two reads.
pub struct Memory {
    tid: Cell<u32>,
    other_tid: u32,
    reads: Cell<u32>,
    bytes: Cell<usize>,
    /// For [`read_parts`](Self::read_parts). Fresh pages would cost more than the reads.
    buffer: Cell<Vec<u8>>,
}

impl Memory {
    /// Any living thread serves for its whole process.
    pub fn of(tid: u32) -> Self {
        Self {
            tid: tid.into(),
            other_tid: tid,
            reads: MAX_READS.into(),
            bytes: MAX_BYTES.into(),
            buffer: Cell::default(),
        }
    }

    /// With another of its threads, in case the first has ended.
    pub fn or(self, other_tid: u32) -> Self {
        Self { other_tid, ..self }
    }

    /// The thread through which it reads.
    pub fn tid(&self) -> u32 {
        self.tid.get()
    }

    /// Whether most of what the job may read is used up. Past all, every page seems unreadable.
    pub fn is_nearly_spent(&self) -> bool {
        self.reads.get() < MAX_READS / 4 || self.bytes.get() < MAX_BYTES / 4
    }

    /// Gives how many bytes came before the first unreadable page.
    pub fn read_some(&self, address: u64, into: &mut [u8]) -> usize {
        self.read_in_turn(&[(address, into.len())], into)
    }

    /// Reads each address and length in turn, until a page is unreadable.
    fn read_in_turn(&self, parts: &[(u64, usize)], into: &mut [u8]) -> usize {
        let left = self.reads.get().checked_sub(parts.len() as u32).zip(self.bytes.get().checked_sub(into.len()));
        let Some((reads, bytes)) = left else { return 0 };
        self.reads.set(reads);
        self.bytes.set(bytes);
        let local = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
        let vector = |&(address, iov_len): &(u64, usize)| libc::iovec { iov_base: address as *mut _, iov_len };
        let remote: &[_] = if let [only] = parts { &[vector(only)] } else { &Vec::from_iter(parts.iter().map(vector)) };
        let tid = self.tid.get() as libc::pid_t;
        // SAFETY: the kernel writes only within `local`, which is ours, and checks the addresses in `remote` itself.
        let copied = unsafe { libc::process_vm_readv(tid, &local, 1, remote.as_ptr(), remote.len() as _, 0) };
        let has_ended = copied < 0 && std::io::Error::last_os_error().raw_os_error() == Some(libc::ESRCH);
        if has_ended && self.tid.replace(self.other_tid) != self.other_tid {
            return self.read_in_turn(parts, into);
        }
        copied.try_into().unwrap_or(0)
    }

    /// Reads each address and length in their order, in few calls. `visit` gets the index and the bytes of each that is
    /// readable. The caller has bounded the lengths.
    pub fn read_parts(&self, parts: &[(u64, usize)], mut visit: impl FnMut(usize, &[u8])) {
        let (mut buffer, mut done) = (self.buffer.take(), 0);
        while done < parts.len() && self.reads.get() > 0 {
            let mut bytes = 0;
            let fits = |part: &&(u64, usize)| {
                let has_room = bytes < BATCH_BYTES;
                bytes += if has_room { part.1 } else { 0 };
                has_room
            };
            let count = parts[done..].iter().take(MAX_PARTS.min(self.reads.get() as usize)).take_while(fits).count();
            buffer.resize(bytes.max(buffer.len()), 0);
            let copied = self.read_in_turn(&parts[done..done + count], &mut buffer[..bytes]);
            let mut rest = &buffer[..copied];
            for &(_, length) in &parts[done..done + count] {
                done += 1;
                let Some(part) = rest.split_off(..length) else { break };
                visit(done - 1, part);
            }
        }
        self.buffer.set(buffer);
    }

    /// The same for objects of one length, in the order of their addresses. A part costs as much as a page's bytes do,
    /// so neighbours are read together.
    pub fn read_objects(&self, addresses: &[u64], length: usize, mut visit: impl FnMut(usize, &[u8])) {
        let mut sorted =
            Vec::from_iter(addresses.iter().copied().zip(0..).filter(|it| (PAGE..1 << 56).contains(&it.0)));
        sorted.sort_unstable();
        let is_near =
            |a: &(u64, usize), b: &(u64, usize)| b.0 - a.0 <= length as u64 + MAX_GAP && a.0 / MAX_RUN == b.0 / MAX_RUN;
        let runs = Vec::from_iter(sorted.chunk_by(is_near));
        let parts =
            Vec::from_iter(runs.iter().map(|run| (run[0].0, (run[run.len() - 1].0 - run[0].0) as usize + length)));
        self.read_parts(&parts, |nth, bytes| {
            runs[nth]
                .iter()
                .for_each(|&(address, index)| visit(index, &bytes[(address - parts[nth].0) as usize..][..length]));
        });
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

    proptest::proptest! {
        #[test]
        fn each_readable_object_comes_once_whatever_lies_between(places in proptest::collection::vec(0..60_000usize, 0..1500)) {
            let words = Vec::from_iter(0..50_000u64);
            let address = |&at: &usize| words.get(at).map_or(PAGE * (at as u64 % 3), |word| std::ptr::from_ref(word) as u64);
            let mut read = vec![None; places.len()];
            Memory::of(std::process::id()).read_objects(&Vec::from_iter(places.iter().map(address)), 8, |nth, bytes| {
                assert!(read[nth].replace(bytemuck::pod_read_unaligned::<u64>(bytes)).is_none());
            });
            assert_eq!(read, Vec::from_iter(places.iter().map(|&at| words.get(at).copied())));
        }
    }
}
