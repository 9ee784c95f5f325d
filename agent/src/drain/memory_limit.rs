//! Watches the memory limit of the agent's own cgroup, and decides what to shed.

use parking_lot::Mutex;
use sojourn_model::{Memory, Shed};
use std::time::{Duration, Instant};
use std::{collections::VecDeque, fs, path::PathBuf, sync::Arc};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// At this share of the limit, one more thing is shed every so often.
const HIGH: f64 = 0.85;
const SHED_EVERY: Duration = Duration::from_secs(3);
/// After this long below that share, one comes back.
const LOW: f64 = 0.7;
const CALM: Duration = Duration::from_secs(60);
/// Below this share a second capture fits beside the first, with what loading its programs takes.
const ROOM_TO_DOUBLE: f64 = 0.35;
/// Closing a window takes about this much for each process, within a second. Where that is a large share of the limit,
/// steps would come too late. So all goes at once if it would reach `FULL`.
const BURST_BYTES_PER_PROCESS: u64 = 3 << 10;
const LARGE_BURST: f64 = 0.1;
const FULL: f64 = 0.97;
/// That burst has passed within so many checks.
const BURST_CHECKS: usize = 4;
/// Our page tables, open files and threads' stacks.
const OWN_KERNEL_BYTES: u64 = 2 << 20;
/// cgroup v1 writes "none" as nearly 2^63.
const UNLIMITED: u64 = 1 << 60;
const STEPS: [Shed; 4] = [Shed::Nothing, Shed::Caches, Shed::Syscalls, Shed::WaitStacks];

struct Cgroup {
    folder: PathBuf,
    limit: &'static str,
    usage: &'static str,
    /// What precedes the names in `memory.stat` that count the cgroups below too.
    total: &'static str,
}

impl Cgroup {
    fn find() -> Option<Self> {
        let lines = fs::read_to_string("/proc/self/cgroup").ok()?;
        let path_in = |hierarchy: &str| lines.lines().find_map(|line| line.split_once(':')?.1.strip_prefix(hierarchy));
        let (mount, path, limit, usage, total) = match path_in("memory:") {
            Some(path) => ("/sys/fs/cgroup/memory", path, "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
            None => ("/sys/fs/cgroup", path_in(":")?, "memory.max", "memory.current", ""),
        };
        // A container may have only its own cgroup mounted.
        let mut folders = [format!("{mount}{path}"), mount.into()].map(PathBuf::from).into_iter();
        Some(Self { folder: folders.find(|folder| folder.join(limit).exists())?, limit, usage, total })
    }

    fn number(&self, file: &str) -> Option<u64> {
        fs::read_to_string(self.folder.join(file)).ok()?.trim().parse().ok()
    }

    /// The limit, and the share of it that the kernel can't reclaim. That has our BPF maps too, of about `kernel_bytes`.
    fn read(&self, kernel_bytes: u64) -> Option<(u64, f64)> {
        let limit = self.number(self.limit).filter(|&limit| (1..UNLIMITED).contains(&limit))?;
        let mut used = self.number(self.usage)?;
        if used as f64 >= ROOM_TO_DOUBLE * limit as f64 {
            let stat = fs::read_to_string(self.folder.join("memory.stat")).ok()?;
            let figures = stat.lines().filter_map(|line| line.strip_prefix(self.total)?.split_once(' '));
            let cache = figures.filter(|(name, _)| ["active_file", "inactive_file", "slab_reclaimable"].contains(name));
            used = used.saturating_sub(cache.filter_map(|(_, bytes)| bytes.parse::<u64>().ok()).sum());
            // cgroup v1 has only one figure for all of the kernel's memory. What isn't ours is cached dentries and inodes.
            let of_kernel = self.number("memory.kmem.usage_in_bytes").unwrap_or(0);
            used = used.saturating_sub(of_kernel.saturating_sub(kernel_bytes + OWN_KERNEL_BYTES));
        }
        Some((limit, used as f64 / limit as f64))
    }
}

#[derive(Default)]
struct Policy {
    shed: Shed,
    last_shed: Option<Instant>,
    calm_since: Option<Instant>,
    recent_shares: VecDeque<f64>,
}

impl Policy {
    /// `burst` is the share that the window's end will take besides.
    fn step(&mut self, share: f64, burst: f64, now: Instant) -> Shed {
        self.recent_shares.truncate(BURST_CHECKS - 1);
        self.recent_shares.push_front(share);
        // A check that meets a burst mustn't count it twice.
        let share = if burst < LARGE_BURST { share } else { self.recent_shares.iter().copied().fold(share, f64::min) };
        if burst >= LARGE_BURST && share + burst >= FULL {
            self.shed = Shed::WaitStacks;
        }
        self.calm_since = self.calm_since.or(Some(now)).filter(|_| share + burst < LOW);
        if share >= HIGH && self.last_shed.is_none_or(|last| now - last >= SHED_EVERY) {
            (self.shed, self.last_shed) = (STEPS.get(self.shed as usize + 1).copied().unwrap_or(self.shed), Some(now));
        } else if self.calm_since.take_if(|since| now - *since >= CALM).is_some() {
            self.shed = STEPS[(self.shed as usize).saturating_sub(1)];
        }
        self.shed
    }
}

pub struct MemoryWatch {
    /// Absent if nothing is to be shed.
    cgroup: Option<Cgroup>,
    policy: Policy,
    next_check: Instant,
    /// `None` while there is no limit.
    state: Arc<Mutex<Option<Memory>>>,
}

impl MemoryWatch {
    pub fn new(sheds: bool, state: Arc<Mutex<Option<Memory>>>) -> Self {
        Self {
            cgroup: sheds.then(Cgroup::find).flatten(),
            policy: Policy::default(),
            next_check: Instant::now(),
            state,
        }
    }

    /// What must be shed now.
    pub fn check(&mut self, kernel_bytes: u64, processes: u64) -> Shed {
        let (now, before) = (Instant::now(), self.state.lock().map_or(Shed::Nothing, |memory| memory.shed));
        let Some(cgroup) = self.cgroup.as_ref().filter(|_| now >= self.next_check) else { return before };
        let memory = cgroup.read(kernel_bytes).map(|(limit_bytes, share)| Memory {
            limit_bytes,
            shed: self.policy.step(share, (processes * BURST_BYTES_PER_PROCESS) as f64 / limit_bytes as f64, now),
            has_room_to_double: share < ROOM_TO_DOUBLE,
        });
        match memory {
            Some(memory) if memory.shed > before => tracing::warn!("{}", memory.status()),
            Some(memory) if memory.shed < before => tracing::info!("{}", memory.status()),
            _ => {}
        }
        *self.state.lock() = memory;
        self.next_check = now + CHECK_INTERVAL;
        memory.map_or(Shed::Nothing, |memory| memory.shed)
    }
}

#[cfg(test)]
mod tests {
    use super::{Shed::*, *};

    #[test]
    fn cached_files_dentries_and_inodes_are_not_held_in_either_version() {
        let folder = tempfile::tempdir().unwrap();
        let write = |name, content: String| fs::write(folder.path().join(name), content).unwrap();
        let share =
            |total| Cgroup { folder: folder.path().into(), limit: "limit", usage: "usage", total }.read(8 << 20);
        write("limit", (100 << 20).to_string());
        write("usage", (99 << 20).to_string());
        write("memory.stat", format!("inactive_file {}\nslab_reclaimable {}\nslab {}\n", 9 << 20, 60 << 20, 62 << 20));
        assert_eq!(share(""), Some((100 << 20, 0.3)));
        write("memory.stat", format!("total_inactive_file {}\n", 9 << 20));
        write("memory.kmem.usage_in_bytes", (70 << 20).to_string());
        assert_eq!(share("total_"), Some((100 << 20, 0.3)));
    }

    #[test]
    fn all_goes_at_once_if_the_windows_end_would_pass_the_limit() {
        let first_step = |(share, burst)| Policy::default().step(share, burst, Instant::now());
        assert_eq!([(0.6, 0.3), (0.7, 0.3), (0.86, 0.02)].map(first_step), [Nothing, WaitStacks, Caches]);
    }

    #[test]
    fn the_burst_of_a_windows_end_counts_once() {
        let mut policy = Policy::default();
        let mut step = |share| policy.step(share, 0.12, Instant::now());
        assert_eq!([0.8, 0.92, 0.9, 0.8].map(&mut step), [Nothing; 4]);
        assert_eq!([0.9; BURST_CHECKS].map(&mut step), [Nothing, Nothing, Nothing, WaitStacks]);
    }

    #[test]
    fn things_go_in_order_and_come_back_only_after_a_calm_minute() {
        let (mut policy, start) = (Policy::default(), Instant::now());
        for (second, share, expected) in [
            (0, 0.84, Nothing),
            (1, 0.9, Caches),
            (2, 0.9, Caches),
            (4, 0.9, Syscalls),
            (7, 0.9, WaitStacks),
            (10, 0.9, WaitStacks),
            (11, 0.5, WaitStacks),
            (40, 0.75, WaitStacks),
            (71, 0.5, WaitStacks),
            (131, 0.5, Syscalls),
            (132, 0.5, Syscalls),
            (192, 0.5, Caches),
        ] {
            assert_eq!(policy.step(share, 0.0, start + Duration::from_secs(second)), expected, "at {second}");
        }
    }
}
