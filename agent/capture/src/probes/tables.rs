//! Empties the probes' tallies without losing a hit: the programs fill one half of the table while we read the other.

use super::fields;
use crate::bpf::{Error, Programs, SharedWords};
use crate::{Image, ProbeHits};
use crate::{Options, Target};
use bytemuck::Zeroable;
use sojourn_abi::{self as abi, OCTAVE_BIAS, OCTAVE_STEPS, Probe, TALLIES, Tally, UNTIMED};
use sojourn_config::probes::Spec;
use sojourn_model::probe::{Group, Hits, ProbeLosses};
use std::{mem::offset_of, sync::Arc};

/// Of each probe's hits in a second, so many all have a stack.
const WHOLE_STACKS: u64 = 256;
/// The same for allocations within a budget.
const FEW_WHOLE_STACKS: u64 = 8;
const WORD: usize = size_of::<u64>();

/// The settings and the counts of each probe. Their fields are named by `offset_of!`.
#[derive(Clone)]
pub struct States(Arc<SharedWords>);

impl States {
    fn get(&self, nth: usize, field: usize) -> u64 {
        self.0.get(nth * size_of::<Probe>() + field)
    }

    fn set(&self, nth: usize, field: usize, value: u64) {
        self.0.set(nth * size_of::<Probe>() + field, value);
    }

    /// About how often its programs have run, for any task.
    pub fn firings(&self, nth: usize) -> u64 {
        self.get(nth, offset_of!(Probe, firings))
    }

    pub fn losses(&self, nth: usize) -> ProbeLosses {
        ProbeLosses {
            no_room: self.get(nth, offset_of!(Probe, no_room)),
            unreadable: self.get(nth, offset_of!(Probe, unreadable)),
            forgotten: self.get(nth, offset_of!(Probe, forgotten)),
        }
    }
}

pub struct Tables {
    pub states: States,
    tallies: SharedWords,
    /// For each probe, the names of the fields that it is grouped by.
    groupings: Vec<Vec<Arc<str>>>,
    most_tallies: u64,
    filling: usize,
}

impl Tables {
    /// `sees_all` says that the agent's PID namespace is the host's.
    pub fn new(programs: &mut Programs, options: &Options, sees_all: bool) -> Result<Self, Error> {
        let specs = &options.probes.specs;
        let states =
            States(SharedWords::map(programs.take_map("probe_states")?, specs.len() * size_of::<Probe>())?.into());
        let tallies = SharedWords::map(programs.take_map("probe_tallies")?, 2 * TALLIES * size_of::<Tally>())?;
        // The other half is for the groups of what finds no room, and keeps the searches short.
        let most_tallies = (TALLIES / 2 / specs.len()) as u64;
        let counts_idle_cpus = sees_all && matches!(options.target, Target::Everything) && !options.may_exclude;
        let mut ignored_cpus = [if options.cpus.is_some() { u64::MAX } else { 0 }; abi::CPU_WORDS];
        for &cpu in options.cpus.iter().flatten() {
            ignored_cpus[cpu as usize / 64 % abi::CPU_WORDS] &= !(1 << (cpu % 64));
        }
        for nth in 0..specs.len() {
            let whole_stacks = match nth < options.probes.allocations {
                true if options.budget.is_some() => FEW_WHOLE_STACKS,
                false if !options.probes.takes_stacks => 0,
                _ => WHOLE_STACKS,
            };
            let (seed, counts_idle_cpus) = (fastrand::u64(..), counts_idle_cpus.into());
            let probe = Probe { seed, most_tallies, whole_stacks, counts_idle_cpus, ignored_cpus, ..Probe::zeroed() };
            let words: &[u64] = bytemuck::cast_slice(std::slice::from_ref(&probe));
            words.iter().enumerate().for_each(|(at, &word)| states.set(nth, at * WORD, word));
        }
        let names = |spec: &Spec| spec.groupings.iter().map(|field| field.to_string().into()).collect();
        Ok(Self { states, tallies, groupings: specs.iter().map(names).collect(), most_tallies, filling: 0 })
    }

    pub fn open(&self) {
        (0..self.groupings.len()).for_each(|nth| self.states.set(nth, offset_of!(Probe, is_open), 1));
    }

    pub fn are_filling(&self) -> bool {
        (0..self.groupings.len()).any(|nth| self.states.get(nth, offset_of!(Probe, tallies)) > self.most_tallies / 2)
    }

    /// The result does it, on any thread. The programs that still add to the sealed half must be waited for before it is collected.
    pub fn seal(&mut self) -> impl FnOnce() + use<> {
        self.filling ^= 1;
        let (states, probes, epoch) = (self.states.clone(), self.groupings.len(), self.filling as u64);
        move || {
            for nth in 0..probes {
                states.set(nth, offset_of!(Probe, epoch), epoch);
                states.set(nth, offset_of!(Probe, tallies), 0);
            }
        }
    }

    pub fn collect(&mut self, mut deliver: impl FnMut(ProbeHits)) {
        let sealed = (self.filling ^ 1) * TALLIES;
        for start in (sealed..sealed + TALLIES).map(|place| place * size_of::<Tally>()) {
            if self.tallies.get(start + offset_of!(Tally, tag)) != 0 {
                let words: [u64; size_of::<Tally>() / WORD] =
                    std::array::from_fn(|at| self.tallies.take(start + at * WORD));
                self.hits(&bytemuck::cast(words)).into_iter().for_each(&mut deliver);
            }
        }
    }

    /// For each probe, the hits that the stacks lost since the last call stood for.
    pub fn take_lost_stacks(&self) -> impl Iterator<Item = (usize, u64)> {
        let field = |nth| nth * size_of::<Probe>() + offset_of!(Probe, lost_stacks);
        (0..self.groupings.len()).map(move |nth| (nth, self.states.0.take(field(nth)))).filter(|&(_, hits)| hits > 0)
    }

    fn hits(&self, Tally { key, hits: count, sum_ns, counts, .. }: &Tally) -> Option<ProbeHits> {
        let names = self.groupings.get(usize::from(key.probe))?;
        let group = Group(names.iter().cloned().zip((0..).map(|nth| fields::describe(&key.groups, nth))).collect());
        let mut hits = Hits { count: *count, ..Hits::default() };
        if key.octave != u16::from(UNTIMED) {
            // A bucket's index is that of its upper bound.
            let first = (i32::from(key.octave) - OCTAVE_BIAS as i32) * OCTAVE_STEPS as i32 + 1;
            hits.durations.counts.extend((first..).zip(*counts));
            hits.durations.sum_nanos = *sum_ns;
        }
        Some(ProbeHits {
            image: Image { pid: key.pid, time: key.image_ns },
            nth: key.probe.into(),
            group: if key.groups.is_other != 0 { group.other() } else { group },
            hits,
        })
    }
}
