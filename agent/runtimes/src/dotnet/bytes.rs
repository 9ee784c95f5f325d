//! Reading from a process, a file or a buffer alike.

use sojourn_process::Memory;

/// Gives up to so many bytes from an address or an offset. The caller has bounded the length.
pub trait Source {
    fn some(&self, at: u64, length: usize) -> Vec<u8>;

    fn exactly(&self, at: u64, length: usize) -> Option<Vec<u8>> {
        Some(self.some(at, length)).filter(|bytes| bytes.len() == length)
    }

    /// A little-endian number of up to four bytes.
    fn number(&self, at: u64, length: usize) -> Option<u32> {
        self.exactly(at, length).map(|bytes| little_endian(&bytes))
    }
}

pub fn little_endian(bytes: &[u8]) -> u32 {
    bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | u32::from(byte))
}

/// How many of `0..count` come before the first that `is_before` refuses.
pub fn partition_point(count: u32, mut is_before: impl FnMut(u32) -> Option<bool>) -> Option<u32> {
    let (mut low, mut high) = (0, count);
    while low < high {
        let middle = low.midpoint(high);
        (low, high) = if is_before(middle)? { (middle + 1, high) } else { (low, middle) };
    }
    Some(low)
}

impl Source for Memory {
    fn some(&self, at: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        let read = self.read_some(at, &mut bytes);
        bytes.truncate(read);
        bytes
    }
}

impl Source for std::fs::File {
    fn some(&self, at: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        let read = std::os::unix::fs::FileExt::read_at(self, &mut bytes, at).unwrap_or(0);
        bytes.truncate(read);
        bytes
    }
}

impl Source for Vec<u8> {
    fn some(&self, at: u64, length: usize) -> Vec<u8> {
        let rest = self.get(at as usize..).unwrap_or_default();
        rest[..length.min(rest.len())].to_vec()
    }
}

/// A pointer that was read from the process. It is small enough that no offset makes it overflow.
pub fn pointer(memory: &Memory, base: u64, offset: u64) -> Option<u64> {
    memory.pointer(base, offset).filter(|&pointer| pointer < 1 << 57)
}
