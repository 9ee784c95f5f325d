//! Attaches and detaches the busy programs, for the budget's time slices, and keeps count of the time.
//!
//! The budget's thread says when each set is wanted. The drain thread pauses the calls' while it reads the totals.

use super::programs::{Programs, Set};
use super::{Error, budget::Added, control::SharedControl};
use aya::maps::{MapData, PerCpuArray};
use sojourn_abi::{ALL_COUNTED, Control, METER_SWITCHES, METERS, Meter, SLICE_GROUPS};
use std::{mem::offset_of, sync::Arc};

#[derive(Clone, Copy, Debug, Default)]
pub struct Gate {
    /// The share of the time that it is meant to be open.
    pub share: f64,
    wanted: bool,
    closed_since: Option<u64>,
    closed_nanos: u64,
}

impl Gate {
    /// Since the start.
    pub fn closed_nanos(&self, now: u64) -> u64 {
        self.closed_nanos + self.closed_since.map_or(0, |since| now.saturating_sub(since))
    }

    pub fn is_open(&self) -> bool {
        self.closed_since.is_none()
    }

    pub fn is_sliced(&self) -> bool {
        self.share < 1.0
    }

    fn open(&mut self, now: u64) {
        (self.closed_nanos, self.closed_since) = (self.closed_nanos(now), None);
    }
}

pub struct Hooks {
    pub programs: Programs,
    control: Arc<SharedControl>,
    meters: PerCpuArray<MapData, [u64; size_of::<Meter>() / size_of::<u64>()]>,
    cpus: Vec<u32>,
    pub calls: Gate,
    pub waits: Gate,
    pub wakeups: Gate,
    /// Whether the calls that are seen are scaled, and how often their hooks have been detached.
    calls_are_sliced: bool,
    slices: u64,
    /// No time slice for calls may begin.
    paused: bool,
    /// The calls' share has changed so much that what was seen so far must be scaled by itself.
    pub wants_totals: bool,
    /// What a tally adds to each system call.
    pub added: Added,
    /// The share of the stacks of waits that the budget allows.
    pub stack_share: f64,
    /// The time that thinning has kept the samples from seeing.
    pub thinned_nanos: u64,
}

impl Hooks {
    /// `programs` are attached, and act from now on.
    pub fn new(mut programs: Programs, control: Arc<SharedControl>, cpus: &[u32]) -> Result<Self, Error> {
        let meters = PerCpuArray::try_from(programs.take_map("meters")?)?;
        control.set(offset_of!(Control, slice_group), ALL_COUNTED.into());
        control.set(offset_of!(Control, calls_since_ns), crate::now());
        control.set(offset_of!(Control, waits_open), 1);
        let open = Gate { share: 1.0, wanted: true, ..Gate::default() };
        Ok(Self {
            programs,
            control,
            meters,
            cpus: cpus.into(),
            calls: open,
            waits: open,
            wakeups: open,
            calls_are_sliced: false,
            slices: 0,
            paused: false,
            wants_totals: false,
            added: Added::default(),
            stack_share: 1.0,
            thinned_nanos: 0,
        })
    }

    /// For each meter, what it has cost each CPU since the start.
    pub fn read_meters(&self) -> Result<[Vec<u64>; METERS], Error> {
        let mut spent: [Vec<u64>; METERS] = Default::default();
        for (meter, spent) in (0..).zip(&mut spent) {
            spent.extend(self.meters.get(&meter, 0)?.iter().map(|words| bytemuck::cast::<_, Meter>(*words).spent_ns));
        }
        Ok(spent)
    }

    /// For each CPU, the switches that were seen since the start.
    pub fn switches(&self) -> Result<Vec<u64>, Error> {
        let meters = self.meters.get(&(METER_SWITCHES as u32), 0)?;
        Ok(meters.iter().map(|words| bytemuck::cast::<_, Meter>(*words).runs).collect())
    }

    /// The share of the time in which wakers are seen. Both slices open a round, so the shorter counts.
    pub fn wakers_share(&self) -> f64 {
        self.wakeups.share.min(self.waits.share)
    }

    pub fn are_all_attached(&self) -> bool {
        [self.calls, self.waits, self.wakeups].iter().all(Gate::is_open) && !self.wants_totals
    }

    fn attach(&mut self, set: Set) -> bool {
        // It then stays closed, which shows in what was observed.
        let failed =
            |error: &Error| tracing::warn!("cannot reattach the BPF programs that the overhead budget paused: {error}");
        self.programs.attach(set).inspect_err(failed).is_ok()
    }

    pub fn want_waits(&mut self, wanted: bool) {
        if !wanted && self.waits.is_open() {
            self.control.set(offset_of!(Control, waits_sliced), 1);
            self.control.set(offset_of!(Control, waits_open), 0);
            self.waits.closed_since = Some(crate::now());
            self.programs.detach(Set::Waits);
        } else if wanted && !self.waits.is_open() && self.attach(Set::Waits) {
            self.control.set(offset_of!(Control, waits_open), 1);
            self.waits.open(crate::now());
        }
    }

    pub fn want_wakeups(&mut self, wanted: bool) {
        if !wanted && self.wakeups.is_open() {
            self.wakeups.closed_since = Some(crate::now());
            self.programs.detach(Set::Wakeups);
        } else if wanted && !self.wakeups.is_open() && self.attach(Set::Wakeups) {
            self.wakeups.open(crate::now());
        }
    }

    pub fn want_calls(&mut self, wanted: bool) {
        self.calls.wanted = wanted;
        let wanted = wanted && !self.paused;
        if !wanted && self.calls.is_open() {
            self.control.set(offset_of!(Control, calls_since_ns), 0);
            self.calls.closed_since = Some(crate::now());
            self.programs.detach(Set::Calls);
            self.slices += 1;
            self.control.set(offset_of!(Control, slice_group), self.slices % SLICE_GROUPS as u64);
        } else if wanted && !self.calls.is_open() && self.attach(Set::Calls) {
            if !self.calls_are_sliced {
                self.control.set(offset_of!(Control, slice_group), ALL_COUNTED.into());
            }
            let now = crate::now();
            self.control.set(offset_of!(Control, calls_since_ns), now);
            self.calls.open(now);
        }
    }

    /// Gives whether it has begun. It can't while calls are timed.
    pub fn begin_tally(&mut self) -> bool {
        let can = !self.calls.is_open() && self.attach(Set::Tally);
        if can {
            self.control.set(offset_of!(Control, tally_since_ns), crate::now());
            self.control.set(offset_of!(Control, tally_until_ns), u64::MAX);
        }
        can
    }

    /// Its programs stay attached, as the kernel would wait a while before it attached the calls' in their place.
    pub fn end_tally(&mut self) {
        if self.control.get(offset_of!(Control, tally_until_ns)) == u64::MAX {
            self.control.set(offset_of!(Control, tally_until_ns), crate::now());
            for &cpu in &self.cpus {
                // It fails for a CPU that has gone offline, where nothing runs.
                let _ = self.programs.end_tally_on(cpu);
            }
        }
    }

    pub fn end_round(&mut self) {
        self.end_tally();
        self.want_calls(!self.calls.is_sliced());
        self.programs.detach(Set::Tally);
    }

    pub fn pause_calls(&mut self) {
        self.paused = true;
        self.want_calls(self.calls.wanted);
    }

    /// Gives whether the calls are seen in time slices from now on.
    pub fn resume_calls(&mut self) -> bool {
        let is_sliced = self.calls.is_sliced();
        (self.calls_are_sliced, self.paused, self.wants_totals) = (is_sliced, false, false);
        self.want_calls(self.calls.wanted || !is_sliced);
        is_sliced
    }
}
