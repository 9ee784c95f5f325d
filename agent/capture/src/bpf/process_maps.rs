//! The BPF maps that say what to do for each process: leave it out, note its runtime's frames, or read its spans.

use super::{Error, Programs, control::SharedControl};
use crate::event::Image;
use aya::maps::{HashMap, MapData};
use sojourn_abi::{Control, Excluded, MAX_EXCLUSIONS, UNTIL_EXEC, UNTIL_MOVE, runtimes::Recipe, spans::SpanRecipe};
use std::{collections::VecDeque, mem::offset_of, sync::Arc};

const NEEDS_BPF: &str = "that takes BPF programs which may read user memory";
const FULL: &str = "the kernel has no room for more such processes";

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

struct Recipes {
    of_runtimes: HashMap<MapData, u32, [u8; size_of::<Recipe>()]>,
    of_spans: HashMap<MapData, u32, [u8; size_of::<SpanRecipe>()]>,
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
        let of_runtimes = programs.take_map("recipes")?.try_into()?;
        let of_spans = programs.take_map("span_recipes")?.try_into()?;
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
        let map = &mut self.recipes.as_mut().ok_or(NEEDS_BPF)?.of_runtimes;
        match recipe.and_then(|recipe| bytemuck::bytes_of(recipe).first_chunk()) {
            Some(recipe) => map.insert(pid, recipe, 0).map_err(|_| FULL),
            None => map.remove(&pid).or(Ok(())),
        }
    }

    /// The same for the span that each of its snapshots is in.
    pub fn set_span_recipe(&mut self, pid: u32, recipe: Option<&SpanRecipe>) -> Result<(), &'static str> {
        match (&mut self.recipes, recipe.and_then(|recipe| bytemuck::bytes_of(recipe).first_chunk())) {
            (Some(maps), Some(recipe)) => maps.of_spans.insert(pid, recipe, 0).map_err(|_| FULL),
            (Some(maps), None) => maps.of_spans.remove(&pid).or(Ok(())),
            (None, recipe) => recipe.map_or(Ok(()), |_| Err(NEEDS_BPF)),
        }
    }
}
