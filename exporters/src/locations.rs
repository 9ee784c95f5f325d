//! Numbers the locations of a profile: the runs of frames that are one instruction.

use foldhash::HashMap;
use sojourn_model::{FrameId, Profile};

/// An innermost frame nearly always has the same callers inlined around it, so it is looked up by its index.
pub struct LocationCache<'a, T> {
    by_innermost: Vec<Option<(&'a [FrameId], T)>>,
    others: HashMap<&'a [FrameId], T>,
}

impl<'a, T: Copy> LocationCache<'a, T> {
    pub fn new(profile: &Profile) -> Self {
        Self { by_innermost: vec![None; profile.frames().len()], others: HashMap::default() }
    }

    /// `new` is called once for each distinct run.
    pub fn get(&mut self, run: &'a [FrameId], new: impl FnOnce() -> T) -> T {
        match &mut self.by_innermost[run[0].index()] {
            Some((known, id)) if known.len() == run.len() && known.iter().eq(run) => *id,
            Some(_) => *self.others.entry(run).or_insert_with(new),
            slot => slot.insert((run, new())).1,
        }
    }
}
