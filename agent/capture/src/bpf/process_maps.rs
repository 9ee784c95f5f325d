//! The BPF maps that say what to do for each process: leave it out, note its runtime's frames, or read its spans.

use super::{Error, Programs, control::SharedControl};
use crate::Image;
use aya::maps::{HashMap, Map, MapData, MapError};
use bytemuck::Pod;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use sojourn_abi::{Control, Excluded, MAX_EXCLUSIONS, UNTIL_EXEC, UNTIL_MOVE, runtimes::Recipe, spans::SpanRecipe};
use std::os::fd::{AsRawFd, RawFd};
use std::{collections::VecDeque, io::ErrorKind, mem::offset_of, sync::Arc};

const NEEDS_BPF: &str = "that takes BPF programs which may read user memory";
const NO_PIDFD: &str = "pidfd_open failed, as under an old seccomp profile or with no descriptor left";
const NO_MEMORY: &str = "the kernel has no memory for the process's BPF map entry";

type ExclusionKey = [u8; size_of::<Excluded>()];

/// Each thread looks its exclusion up at its next event, and its children inherit it.
struct Exclusions {
    map: HashMap<MapData, ExclusionKey, u8>,
    /// Oldest first. A thread that misses its entry goes on being reported, and so gets another.
    keys: VecDeque<ExclusionKey>,
    control: Arc<SharedControl>,
}

impl Exclusions {
    fn add(&mut self, key: ExclusionKey, until: u8) -> Result<(), Error> {
        if self.map.get(&key, 0).is_err() {
            if self.keys.len() >= MAX_EXCLUSIONS as usize {
                self.keys.pop_front().map(|oldest| self.map.remove(&oldest)).transpose()?;
            }
            self.map.insert(key, until, 0)?;
            self.keys.push_back(key);
        }
        // Also for an old entry, which a thread that has moved back must look up again.
        self.count_change();
        Ok(())
    }

    fn count_change(&self) -> u64 {
        let count = self.control.get(offset_of!(Control, exclusions)) + 1;
        self.control.set(offset_of!(Control, exclusions), count);
        count
    }

    fn clear(&mut self) {
        if let Err(error) = self.keys.drain(..).try_for_each(|key| self.map.remove(&key)) {
            tracing::warn!("cannot remove old exclusions from the kernel: {error}");
        }
    }
}

/// A map of task storage, with a value of `N` bytes for some processes. The kernel frees it with the process.
struct ByProcess<const N: usize>(HashMap<MapData, RawFd, [u8; N]>);

impl<const N: usize> ByProcess<N> {
    fn take(programs: &mut Programs, name: &'static str) -> Result<Self, Error> {
        // aya has no type for it. From user space it is used as a hash map whose key is a pidfd.
        let Map::Unsupported(map) = programs.take_map(name)? else { return Err(Error::Missing(name)) };
        Ok(Self(Map::HashMap(map).try_into()?))
    }

    fn set(&mut self, pid: u32, value: Option<&impl Pod>) -> Result<(), &'static str> {
        let process = Pid::from_raw(pid as i32).ok_or(Errno::SRCH).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()));
        match (process, value.and_then(|value| bytemuck::bytes_of(value).first_chunk())) {
            (Ok(process), Some(value)) => match self.0.insert(process.as_raw_fd(), value, 0) {
                Err(MapError::SyscallError(call)) if call.io_error.kind() == ErrorKind::NotFound => Ok(()),
                outcome => outcome.map_err(|_| NO_MEMORY),
            },
            (Ok(process), None) => self.0.remove(&process.as_raw_fd()).or(Ok(())),
            // It has ended. Its pid may be a thread's by now.
            (Err(Errno::SRCH | Errno::INVAL | Errno::NOENT), _) | (Err(_), None) => Ok(()),
            (Err(_), Some(_)) => Err(NO_PIDFD),
        }
    }
}

struct Recipes {
    of_runtimes: ByProcess<{ size_of::<Recipe>() }>,
    of_spans: ByProcess<{ size_of::<SpanRecipe>() }>,
}

/// It is apart from the rings, so another thread may hold it. The default has no maps, as when BPF isn't loaded.
#[derive(Default)]
pub struct ProcessMaps {
    exclusions: Option<Exclusions>,
    recipes: Option<Recipes>,
}

impl ProcessMaps {
    pub(super) fn new(programs: &mut Programs, control: Arc<SharedControl>) -> Result<Self, Error> {
        let map = programs.take_map("exclusions")?.try_into()?;
        let of_runtimes = ByProcess::take(programs, "recipes")?;
        let of_spans = ByProcess::take(programs, "span_recipes")?;
        let exclusions = Exclusions { map, keys: VecDeque::new(), control };
        Ok(Self { exclusions: Some(exclusions), recipes: Some(Recipes { of_runtimes, of_spans }) })
    }

    /// For when stacks come from perf's ring, which follows no recipe.
    pub(crate) fn without_recipes(self) -> Self {
        Self { recipes: None, ..self }
    }

    /// Stops capturing the threads of `image` that are in `cgroups`, and those that they start. Each is captured again
    /// once it moves to other cgroups, or unless `outlasts_exec`, once it runs another program.
    pub fn exclude(&mut self, image: Image, cgroups: u64, outlasts_exec: bool) {
        let key = bytemuck::cast(Excluded { image_ns: image.time, cgroups, pid: image.pid.into() });
        let until = if outlasts_exec { UNTIL_MOVE } else { UNTIL_EXEC };
        if let Some(Err(error)) = self.exclusions.as_mut().map(|exclusions| exclusions.add(key, until)) {
            tracing::warn!("cannot exclude process {} in the kernel: {error}", image.pid);
        }
    }

    /// Threads keep the exclusion that they have looked up. One that comes to the same cgroups later is reported again.
    pub fn expire_exclusions(&mut self) {
        self.exclusions.iter_mut().for_each(Exclusions::clear);
    }

    /// Has every excluded thread reported again, also those that inherited their exclusion.
    pub fn revoke_exclusions(&mut self) {
        if let Some(exclusions) = &mut self.exclusions {
            exclusions.clear();
            exclusions.control.set(offset_of!(Control, exclusions_revoked), exclusions.count_change());
        }
    }

    /// Has each snapshot of process `pid` come with notes, or with `None` no longer. Gives the cause if it can't.
    pub fn set_runtime_recipe(&mut self, pid: u32, recipe: Option<&Recipe>) -> Result<(), &'static str> {
        self.recipes.as_mut().ok_or(NEEDS_BPF)?.of_runtimes.set(pid, recipe)
    }

    /// The same for the span that each of its snapshots is in.
    pub fn set_span_recipe(&mut self, pid: u32, recipe: Option<&SpanRecipe>) -> Result<(), &'static str> {
        match &mut self.recipes {
            Some(maps) => maps.of_spans.set(pid, recipe),
            None => recipe.map_or(Ok(()), |_| Err(NEEDS_BPF)),
        }
    }
}
