//! A profile's stacks, reduced to what findings are made of.

use super::service_of;
use crate::{own::OwnCode, table::file_name};
use sojourn_model::{Frame, FrameId, FrameKind, HoldsUp, Profile, Reason, Stack, Value, labels, text};
use std::{collections::BTreeMap, fmt};

/// A longer name is cut in a sentence.
const MAX_NAME: usize = 100;
/// The functions in which a collector works, by how their names begin: Go's, HotSpot's, V8's, CPython's, PHP's and Ruby's.
#[rustfmt::skip]
const COLLECTORS: [&str; 20] = [
    "runtime.gcBgMarkWorker", "runtime.gcAssistAlloc", "runtime.bgsweep", "runtime.gcStart",
    "VM_Operation::evaluate", "GangWorker::", "WorkerThread::run", "ConcurrentGCThread::run", "GCTaskThread::run",
    "v8::internal::Heap::CollectGarbage", "v8::internal::ScavengerCollector::", "v8::internal::ConcurrentMarking::",
    "v8::internal::IncrementalMarking::", "v8::internal::Sweeper::", "gc_collect_", "_PyGC_Collect",
    "zend_gc_collect_cycles", "gc_start", "gc_marks", "gc_sweep",
];

#[derive(Clone, Copy, Debug)]
pub struct Function<'a> {
    pub name: &'a str,
    pub file: Option<&'a str>,
    pub line: u32,
}

impl<'a> Function<'a> {
    pub fn of(frame: &'a Frame) -> Self {
        Self { name: &frame.name, file: frame.file.as_deref(), line: frame.line }
    }

    /// What is equal for all of its lines.
    pub fn key(self) -> (&'a str, Option<&'a str>) {
        (self.name, self.file)
    }
}

pub fn quoted(name: &str) -> String {
    format!("`{}`", text::clean(name.as_bytes(), MAX_NAME))
}

/// Such as `` `update_cache` (cache.py:12) ``.
impl fmt::Display for Function<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}", quoted(self.name))?;
        match (self.file.map(file_name), self.line) {
            (Some(file), 0) => write!(out, " ({file})"),
            (Some(file), line) => write!(out, " ({file}:{line})"),
            (None, _) => Ok(()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Running,
    /// Running the garbage collector.
    Collecting,
    Waiting(Reason, HoldsUp),
}

pub struct Sample<'a> {
    pub state: State,
    /// The program's own functions, innermost first.
    pub functions: Vec<Function<'a>>,
    /// The library function that the innermost of those called.
    pub callee: Option<&'a str>,
    /// Its stack was cut, lost or never taken.
    pub is_incomplete: bool,
    pub allocates: bool,
    pub is_goroutine: bool,
    pub predecessor: Option<&'a str>,
    /// How many were here, on average.
    pub threads: f64,
}

impl<'a> Sample<'a> {
    pub fn call_of(&self, function: Function<'_>) -> Option<Function<'a>> {
        self.functions.iter().copied().find(|its| its.key() == function.key())
    }
}

pub fn own_functions<'a>(profile: &'a Profile, places: &[usize], frames: &[FrameId]) -> Vec<Function<'a>> {
    places.iter().map(|&at| Function::of(profile.frame(frames[at]))).collect()
}

/// Each with its service. The profile covers `seconds`.
pub fn of<'a>(profile: &'a Profile, seconds: f64) -> Vec<(&'a str, Sample<'a>)> {
    let code = OwnCode::new(profile);
    let collects: Vec<_> =
        profile.frames().map(|it| COLLECTORS.iter().any(|start| it.name.starts_with(start))).collect();
    let sample = |(Stack { labels: its, frames }, value): (&'a Stack, Value)| {
        let (service, name) = (service_of(its), |&id: &FrameId| &*profile.frame(id).name);
        let is_taken = frames.first().map(name).is_some_and(|leaf| matches!(leaf, Frame::STEAL | Frame::INTERRUPT));
        let has_no_stack =
            frames.last().map(name).is_some_and(|root| matches!(root, Frame::UNSAMPLED | Frame::UNOBSERVED));
        let state = match Reason::of(its) {
            _ if is_taken || service == Frame::INTERRUPT => return None,
            // Only a stack tells a lock from a condition variable for sure.
            Some(Reason::Lock) if has_no_stack => State::Waiting(Reason::Lock, HoldsUp::of(its).min(HoldsUp::Unknown)),
            Some(reason) => State::Waiting(reason, HoldsUp::of(its)),
            None if frames.iter().any(|id| collects[id.index()]) => State::Collecting,
            None => State::Running,
        };
        let places = code.functions(frames, service);
        let callee = places.first().and_then(|at| Some(profile.frame(frames[at.checked_sub(1)?])));
        // An interpreter's own frames say nothing of what the script called.
        let is_script = |at: &usize| profile.frame(frames[*at]).binary.is_none();
        let is_telling = |it: &&Frame| {
            it.has_name()
                && it.kind != FrameKind::Kernel
                && places.first().is_some_and(is_script) == it.binary.is_none()
        };
        let sample = Sample {
            state,
            functions: own_functions(profile, &places, frames),
            callee: callee.filter(is_telling).map(|frame| &*frame.name).filter(|name| !name.ends_with('>')),
            is_incomplete: frames.last().map(name).is_some_and(|root| root.starts_with('[')),
            allocates: frames.iter().map(name).any(|name| name.starts_with("runtime.mallocgc")),
            is_goroutine: frames.first().is_some_and(|&id| crate::pgo::is_go(profile.frame(id))),
            predecessor: its.get(labels::PREDECESSOR_SERVICE),
            threads: value.weight as f64 / 1e9 / seconds,
        };
        Some((service, sample))
    };
    profile.stacks().filter_map(sample).collect()
}

/// The key with the most weight, and its share of all the weight. Items without a key count for the whole.
pub fn heaviest<K: Ord>(items: impl IntoIterator<Item = (Option<K>, f64)>) -> Option<(K, f64)> {
    let (mut sums, mut all) = (BTreeMap::<K, f64>::new(), 0.0);
    for (key, weight) in items {
        all += weight;
        key.into_iter().for_each(|key| *sums.entry(key).or_default() += weight);
    }
    sums.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).map(|(key, weight)| (key, weight / all))
}

/// The function with the most weight, at its heaviest line.
pub fn heaviest_function<'a>(items: impl Iterator<Item = (Option<Function<'a>>, f64)> + Clone) -> Option<Function<'a>> {
    let (key, _) = heaviest(items.clone().map(|(function, weight)| (function.map(Function::key), weight)))?;
    let lines = items.map(|(function, weight)| (function.filter(|it| it.key() == key).map(|it| it.line), weight));
    Some(Function { name: key.0, file: key.1, line: heaviest(lines)?.0 })
}

/// The samples of one finding.
pub struct Group<'s, 'a> {
    pub function: Option<Function<'a>>,
    pub samples: Vec<&'s Sample<'a>>,
}

pub fn threads(samples: &[&Sample<'_>]) -> f64 {
    samples.iter().map(|sample| sample.threads).sum()
}

/// The function in which most of these samples lie.
pub fn commonest<'a>(samples: &[&Sample<'a>]) -> Option<Function<'a>> {
    heaviest_function(samples.iter().map(|sample| (sample.functions.first().copied(), sample.threads)))
}
