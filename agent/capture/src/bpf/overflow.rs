//! The reports of ending threads for which the ring had no room.

use super::{Error, batch, control::SharedControl};
use aya::maps::{Map, MapData};
use sojourn_abi::{Control, Report, ReportKey};
use std::{collections::VecDeque, mem::offset_of, os::fd::AsFd};

pub struct Overflow {
    map: MapData,
    /// In time order, until their turn among the ring's records.
    taken: VecDeque<Report>,
}

impl Overflow {
    pub fn new(map: Map) -> Result<Self, Error> {
        let Map::HashMap(map) = map else { return Err(Error::Missing("overflowed")) };
        Ok(Self { map, taken: VecDeque::new() })
    }

    #[allow(unsafe_code, reason = "the kernel copies entries by the map's own sizes")]
    pub fn fetch(&mut self, control: &SharedControl) {
        self.taken.shrink_to(4 * self.taken.len());
        if control.take(offset_of!(Control, overflowed_reports)) == 0 {
            return;
        }
        // SAFETY: the map is declared with these two types, whose layout both sides assert.
        if let Err(error) = unsafe { batch::take_all::<ReportKey, Report>(self.map.fd().as_fd(), &mut self.taken) } {
            tracing::warn!("cannot read the CPU and off-CPU totals of exited threads: {error}");
        }
        self.taken.make_contiguous().sort_unstable_by_key(|report| report.time_ns);
    }

    pub fn next_until(&mut self, time: u64) -> Option<Report> {
        self.taken.pop_front_if(|report| report.time_ns <= time)
    }
}
