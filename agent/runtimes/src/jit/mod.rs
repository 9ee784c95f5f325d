//! Code that any compiler has named in a perf map or a jitdump file.

mod formats;
mod log;
mod table;

use crate::{Runtime, Sample, Splice, Spot};
use formats::Format;
use log::Log;
use procfs::{FromBufRead, process::Status};
use sojourn_model::{Frame, FrameKind, Region, UserStack};
use std::{fs::File, os::unix::fs::MetadataExt};

const SECOND: u64 = 1_000_000_000;

/// The files are opened for each read, so that they hold no mount.
pub struct CodeFiles {
    pid: u32,
    dump: Option<Region>,
    log: Option<Log>,
    first_search: Option<u64>,
    next_search: u64,
}

/// `procfs` refuses a name that isn't UTF-8, as is one that the kernel has cut within a character.
fn status_of(pid: u32) -> Option<Status> {
    let bytes = std::fs::read(format!("/proc/{pid}/status")).ok()?;
    Status::from_buf_read(String::from_utf8_lossy(&bytes).as_bytes()).ok()
}

/// A container's first process always has the same pid, and may find the file of its forerunner, or of another user.
fn open_map(pid: u32) -> Option<File> {
    let process = procfs::process::Process::new(pid.try_into().ok()?).ok()?;
    let status = status_of(pid)?;
    let inner_pid = status.nspid.and_then(|pids| pids.last().copied()).unwrap_or(status.tgid);
    let file = sojourn_binary::open_in_root(pid, format!("/tmp/perf-{inner_pid}.map").as_bytes())?;
    let (facts, started) = (file.metadata().ok()?, process.stat().ok()?.starttime as f64);
    let uptime = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
    let age = uptime.tv_sec as f64 + uptime.tv_nsec as f64 / 1e9 - started / procfs::ticks_per_second() as f64;
    // A file's clock is coarse.
    let is_fresh = facts.modified().ok()?.elapsed().map_or(true, |elapsed| elapsed.as_secs_f64() <= age + 0.02);
    (is_fresh && [0, status.ruid, status.euid].contains(&facts.uid())).then_some(file)
}

impl CodeFiles {
    pub const FAMILY: &str = "jit";

    /// A compiler maps its jitdump file, so that profilers can find it.
    pub fn is_dump(name: &[u8]) -> bool {
        name.starts_with(b"jit-") && name.ends_with(b".dump")
    }

    pub fn new(pid: u32, dump: Option<Region>) -> Self {
        Self { pid, dump, log: None, first_search: None, next_search: 0 }
    }

    pub fn could_name(spot: &Spot) -> bool {
        spot.address != 0 && !spot.is_in_elf
    }

    fn catch_up(&mut self, now: u64) {
        let dump = self.dump.as_ref().and_then(|region| sojourn_binary::open_mapped(self.pid, region));
        let found = dump.map(|it| (it, Format::Jitdump)).or_else(|| Some((open_map(self.pid)?, Format::PerfMap)));
        // After the process's end, what was read still serves its last samples.
        let Some((file, format)) = found else {
            let searched = now.saturating_sub(*self.first_search.get_or_insert(now));
            self.next_search = now + (searched / 4).min(10 * SECOND);
            return;
        };
        self.log.take_if(|log| log.format != format);
        self.log.get_or_insert_with(|| Log::new(format)).catch_up(&file, now);
    }
}

impl Runtime for CodeFiles {
    /// Empty until a file is found.
    fn version(&self) -> String {
        self.log.as_ref().map_or("", |log| log.format.name()).into()
    }

    fn weaves(&self, _: &UserStack<'_>, spots: &[Spot]) -> bool {
        spots.iter().any(Self::could_name) && (self.log.is_some() || sojourn_abi::now() >= self.next_search)
    }

    fn weave(&mut self, sample: &Sample<'_>, spots: &[Spot]) -> Vec<Splice> {
        let is_behind = self.log.as_ref().is_none_or(|log| log.read_at < Some(sample.time));
        if is_behind && sample.now >= self.next_search {
            self.catch_up(sample.now);
        }
        let Some(log) = &self.log else { return Vec::new() };
        let splice = |(at, spot): (usize, &Spot)| {
            let name = log.name(spot.address, sample.time);
            sample.fell_short.update(|so_far| so_far || name.is_none());
            Some(Splice { replaces: at..at + 1, frames: vec![Frame::named(name?, FrameKind::User).into()] })
        };
        spots.iter().enumerate().filter(|(_, spot)| Self::could_name(spot)).filter_map(splice).collect()
    }

    fn weight(&self) -> usize {
        self.log.as_ref().map_or(0, |log| log.table.bytes)
    }

    fn forget(&mut self) {
        self.log = self.log.take().map(|log| Log::new(log.format));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_was_cut_within_a_character_hides_no_status() {
        let read = || {
            rustix::thread::set_name(c"caf\xc3").unwrap();
            status_of(rustix::thread::gettid().as_raw_nonzero().get() as u32).map(|status| status.tgid as u32)
        };
        assert_eq!(std::thread::spawn(read).join().unwrap(), Some(std::process::id()));
    }
}
