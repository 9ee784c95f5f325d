//! The vDSO, which is an ELF file that lies only in memory.

use crate::{Binary, Files};
use std::{fs::File, os::unix::fs::FileExt, sync::Arc};

pub const VDSO: &str = "[vdso]";

impl Files {
    /// The kernel maps the same vDSO into every 64-bit process, so ours serves for all.
    pub fn vdso(&self) -> Option<Arc<Binary>> {
        let maps = std::fs::read("/proc/self/maps").ok()?;
        let maps = String::from_utf8_lossy(&maps);
        let (start, end) = maps.lines().find(|line| line.ends_with(" [vdso]"))?.split(' ').next()?.split_once('-')?;
        let (start, end) = (u64::from_str_radix(start, 16).ok()?, u64::from_str_radix(end, 16).ok()?);
        let mut bytes = vec![0; end.checked_sub(start)? as usize];
        File::open("/proc/self/mem").ok()?.read_exact_at(&mut bytes, start).ok()?;
        Some(Arc::new(Binary::from_bytes(self, VDSO, bytes)))
    }

    /// That of a 32-bit process, from the bytes in its memory. If the process was gone before those were read, it gets the
    /// vDSO of the others. A process can change its own, so that holds only while all others had the same.
    pub fn vdso_of_32_bit_process(&self, bytes: Option<Vec<u8>>) -> Option<Arc<Binary>> {
        let own = bytes.map(|bytes| Arc::new(Binary::from_bytes(self, VDSO, bytes)));
        let mut seen = self.vdsos.lock();
        let Some(own) = own else { return seen.first().filter(|_| seen.len() == 1).cloned() };
        let known = seen.iter().find(|known| known.id == own.id).cloned();
        if known.is_none() && seen.len() < 2 {
            seen.push(own.clone());
        }
        known.or(Some(own))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_that_is_gone_gets_the_others_vdso_only_while_they_agree() {
        let files = Files::default();
        let size = |bytes: Option<&str>| files.vdso_of_32_bit_process(bytes.map(Vec::from)).map(|it| it.info.size);
        let found = [None, Some("a"), Some("a"), None, Some("bb"), None].map(size);
        assert_eq!(found, [None, Some(1), Some(1), Some(1), Some(2), None]);
    }
}
