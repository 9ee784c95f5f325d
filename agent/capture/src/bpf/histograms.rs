//! Empties the kernel's syscall histograms without losing a call.
//!
//! Each key holds an epoch. The programs fill one epoch while we read and delete the other.

use super::{Error, batch, control::SharedControl};
use crate::syscalls;
use crate::{CallResult, Calls, Image};
use aya::maps::{Map, MapData, PerCpuArray, PerCpuValues};
use sojourn_abi::{
    Control, FIRST_OCTAVES, FirstOctave, OCTAVE_BIAS, OCTAVE_STEPS, SLICE_GROUPS, SyscallKey, SyscallOctave,
    UNKNOWN_RESULT, UNTIMED,
};
use sojourn_model::{Estimate, Histogram};
use std::{mem::offset_of, os::fd::AsFd, sync::Arc};

/// It must hold what the CPUs can add between two rounds.
pub fn capacity(cpus: usize) -> u32 {
    if cpus <= 2 { 16 << 10 } else { 32 << 10 }
}

const FIRST_WORDS: usize = FIRST_OCTAVES * size_of::<FirstOctave>() / size_of::<u64>();

pub struct Histograms {
    map: MapData,
    first_octaves: PerCpuArray<MapData, [u64; FIRST_WORDS]>,
    capacity: u32,
    filling: u16,
}

impl Histograms {
    pub fn new(map: Map, first_octaves: Map, cpus: usize) -> Result<Self, Error> {
        let Map::HashMap(map) = map else { return Err(Error::Missing("histograms")) };
        Ok(Self { map, first_octaves: first_octaves.try_into()?, capacity: capacity(cpus), filling: 0 })
    }

    pub fn are_filling(&self, control: &SharedControl) -> bool {
        control.get(offset_of!(Control, histograms_made)) > u64::from(self.capacity / 4)
    }

    /// The result does it, and may run on any thread.
    pub fn seal(&mut self, control: Arc<SharedControl>) -> impl FnOnce() + use<> {
        self.filling ^= 1;
        let epoch = self.filling.into();
        move || {
            control.set(offset_of!(Control, epoch), epoch);
            control.take(offset_of!(Control, histograms_made));
        }
    }

    fn take_first_octaves(&mut self) -> Result<Vec<FirstOctave>, Error> {
        let sealed = u32::from(self.filling ^ 1);
        let by_cpu = self.first_octaves.get(&sealed, 0)?;
        self.first_octaves.set(sealed, PerCpuValues::try_from(vec![[0; FIRST_WORDS]; by_cpu.len()])?, 0)?;
        let all = by_cpu.iter().flat_map(|words| bytemuck::cast_slice::<_, FirstOctave>(words));
        Ok(all.filter(|first| first.key.pid != 0).copied().collect())
    }

    /// A grace period must have passed since it was sealed. Calls that were seen in time slices come with their slices' group.
    #[allow(unsafe_code, reason = "the kernel copies entries by the map's own sizes")]
    pub fn collect(&mut self, mut deliver: impl FnMut(Calls, Option<usize>)) {
        let group = |key: &SyscallKey| Some(usize::from(key.group)).filter(|&group| group < SLICE_GROUPS);
        let mut deliver = |key, octave| deliver(calls(key, octave), group(&key));
        let first = self.take_first_octaves().map(|all| all.into_iter().for_each(|it| deliver(it.key, it.octave)));
        let is_sealed = |key: &SyscallKey| key.epoch != self.filling;
        // SAFETY: the map is declared with these two types, whose layout both sides assert.
        let taken = unsafe { batch::take(self.map.fd().as_fd(), is_sealed, deliver) };
        if let Err(error) = first.and(taken.map_err(Error::from)) {
            // What stays is counted when its epoch is next sealed.
            tracing::warn!("cannot read the syscall histograms: {error}");
        }
    }
}

fn calls(key: SyscallKey, octave: SyscallOctave) -> Calls {
    let mut durations = Histogram { sum_nanos: octave.sum_ns, ..Histogram::default() };
    // A bucket's index is that of its upper bound.
    let first = (i32::from(key.octave) - OCTAVE_BIAS as i32) * OCTAVE_STEPS as i32 + 1;
    let is_timed = key.octave != UNTIMED;
    for (index, count) in (first..).zip(octave.counts).filter(|_| is_timed) {
        durations.add(index, count.into());
    }
    Calls {
        image: Image { pid: key.pid, time: key.image_ns },
        name: syscalls::name(key.call.abi, key.call.number),
        result: match key.call.errno {
            UNKNOWN_RESULT => CallResult::Unknown,
            errno => syscalls::errno_name(errno).map_or(CallResult::Ok, CallResult::Failed),
        },
        estimate: Estimate::default(),
        durations,
        untimed: if is_timed { 0 } else { octave.counts[0].into() },
    }
}
