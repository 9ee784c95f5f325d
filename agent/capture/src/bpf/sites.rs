//! The exact time of each place that waits, which the programs add up for each window.

use super::{Error, SharedWords};
use crate::event::SiteId;
use aya::maps::Map;
use sojourn_abi::{WAIT_SITES, WaitSite};
use std::{collections::HashMap, mem::offset_of};

pub struct Sites {
    table: SharedWords,
    /// The half that is being filled.
    half: usize,
}

impl Sites {
    pub fn new(map: Map) -> Result<Self, Error> {
        Ok(Self { table: SharedWords::map(map, 2 * WAIT_SITES * size_of::<WaitSite>())?, half: 0 })
    }

    /// A stack that was still in the ring as its window closed has a site of the other half.
    pub fn is_current(&self, site: SiteId) -> bool {
        (site.get() as usize - 1) / WAIT_SITES == self.half
    }

    fn places(half: usize) -> std::ops::Range<usize> {
        half * WAIT_SITES..(half + 1) * WAIT_SITES
    }

    /// `switch` must have the programs go on to the other half. Gives the time of each site in this one.
    pub fn next_window(&mut self, switch: impl FnOnce()) -> HashMap<SiteId, u64> {
        let word = |place: usize, field: usize| place * size_of::<WaitSite>() + field;
        let is_used = |&place: &usize| self.table.get(word(place, offset_of!(WaitSite, key))) != 0;
        for place in Self::places(1 - self.half).filter(is_used) {
            (0..size_of::<WaitSite>())
                .step_by(size_of::<u64>())
                .for_each(|field| self.table.set(word(place, field), 0));
        }
        switch();
        let total =
            |place| Some((SiteId::new(place as u32 + 1)?, self.table.get(word(place, offset_of!(WaitSite, total_ns)))));
        let totals = Self::places(self.half).filter(is_used).filter_map(total).collect();
        self.half = 1 - self.half;
        totals
    }
}
