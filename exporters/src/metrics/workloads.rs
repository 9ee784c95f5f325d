//! The series of workloads, within a cap.
//!
//! When they don't all fit, the room is given out anew, a group of series at a time. A group that loses its place ends,
//! and what it would have counted goes to a wider series. So no counter ever falls, and no sum loses a reading.

use super::prometheus::SERIES_PER_HISTOGRAM;
use super::readings::{self, Key};
use super::{Families, Kind, Reading, Series, Start, exemplars};
use sojourn_model::{
    Labels, Usage, Window,
    labels::{OVERFLOW, SERVICE_NAME},
};
use std::{collections::BTreeMap, sync::Arc, time::Duration};

const OTHER: &str = "[other]";
/// Room for the overflow's series and the agent's own.
pub(super) const RESERVED: usize = 150 + 4 * SERIES_PER_HISTOGRAM;
/// A histogram for each result, the errors, the untimed calls, and the estimated ones with their variance.
const OTHER_CALLS_COST: usize = 3 * SERIES_PER_HISTOGRAM + 4;
/// For each probe, its overflow's series and the agent's own.
const RESERVED_PER_PROBE: usize = SERIES_PER_HISTOGRAM + 6;
/// A call matters by its time, and each one as if it took this many seconds more; a failed one ten times that.
const SECONDS_PER_CALL: f64 = 1e-4;
/// What a window's calls still count for in the next.
const FADING: f64 = 0.9;
/// To take a call's place, another must matter this many times more.
const TENURE: f64 = 4.0;

/// In the order in which they get room.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Group {
    Ledger,
    Details,
    Probe(Arc<str>),
    /// The calls that have no series of their own.
    OtherCalls,
    Call(Arc<str>),
}

#[derive(Default)]
struct SeriesGroup {
    /// Each with its start. A group has few.
    series: Vec<(Key, Start, Reading)>,
    importance: f64,
}

impl SeriesGroup {
    fn keys(&self) -> impl Iterator<Item = &Key> {
        self.series.iter().map(|(key, _, _)| key)
    }

    fn add(&mut self, key: Key, since: Start, reading: Reading) {
        match (self.series.iter_mut().find(|series| series.0 == key), reading) {
            (Some((_, _, Reading::Number(sum))), Reading::Number(more)) => *sum += more,
            (Some((_, _, Reading::Buckets(sum))), Reading::Buckets(more)) => {
                sum.sum += more.sum;
                sum.counts.extend(more.counts.iter());
                sum.exemplars = exemplars::first_of_each_bucket(more.exemplars.iter().chain(&sum.exemplars));
            }
            (_, reading) => {
                self.series.reserve_exact(1);
                self.series.push((key, since, reading));
            }
        }
    }
}

#[derive(Default)]
struct Workload {
    /// The end of the last window that had it.
    seen: u64,
    groups: BTreeMap<Group, SeriesGroup>,
}

/// A group's claim for room.
struct Claim<'a> {
    workload: &'a Labels,
    group: Group,
    held: SeriesGroup,
    /// The workload's, in this window.
    usage: Option<&'a Usage>,
}

impl Claim<'_> {
    /// What this window adds to it.
    fn news(&self) -> Vec<(Key, Reading)> {
        let of = |usage: &Usage| match &self.group {
            Group::Ledger => Some(readings::of_ledger(usage)),
            Group::Details => Some(readings::of_details(usage)),
            Group::Probe(name) => Some(readings::of_probe(name, usage.probes.get(name)?, self.held.keys())),
            Group::OtherCalls => None,
            Group::Call(name) => Some(readings::of_call(name, usage.syscalls.get(name)?)),
        };
        self.usage.and_then(of).unwrap_or_default()
    }

    fn cost(&self) -> usize {
        let news = self.news();
        let new = news.iter().map(|(key, _)| key).filter(|&key| self.held.keys().all(|held| held != key));
        self.held.keys().chain(new).map(cost).sum()
    }

    fn weight(&self) -> f64 {
        self.held.importance * if self.held.series.is_empty() { 1.0 } else { TENURE }
    }
}

pub struct Workloads {
    known: BTreeMap<Labels, Workload>,
    overflow: Workload,
    room: usize,
    pub expiry: Duration,
    /// Readings that went to the overflow series.
    pub overflowed: u64,
}

fn cost(key: &Key) -> usize {
    if key.metric().kind == Kind::Histogram { SERIES_PER_HISTOGRAM } else { 1 }
}

/// A workload's claims, in the order in which they get room.
fn claims<'a>(
    workload: &'a Labels,
    mut groups: BTreeMap<Group, SeriesGroup>,
    usage: Option<&'a Usage>,
) -> Vec<Claim<'a>> {
    groups.values_mut().for_each(|held| held.importance *= FADING);
    if let Some(usage) = usage {
        groups.entry(Group::Ledger).or_default();
        groups.entry(Group::Details).or_default();
        usage.probes.keys().for_each(|name| _ = groups.entry(Group::Probe(name.clone())).or_default());
        for (name, calls) in &usage.syscalls {
            groups.entry(Group::OtherCalls).or_default();
            let counted = calls.calls() as f64 + 10.0 * calls.failed.count() as f64;
            groups.entry(Group::Call(name.clone())).or_default().importance +=
                calls.nanos() as f64 / 1e9 + counted * SECONDS_PER_CALL;
        }
    }
    let mut claims: Vec<_> = groups.into_iter().map(|(group, held)| Claim { workload, group, held, usage }).collect();
    let calls = claims.partition_point(|claim| claim.group <= Group::OtherCalls);
    claims[calls..].sort_by(|a, b| b.weight().total_cmp(&a.weight()));
    claims
}

impl Workloads {
    pub fn new(max_series: usize, expiry: Duration) -> Self {
        let (known, overflow) = Default::default();
        Self { known, overflow, room: max_series.saturating_sub(RESERVED), expiry, overflowed: 0 }
    }

    pub fn set_limits(&mut self, max_series: usize, expiry: Duration) {
        (self.room, self.expiry) = (max_series.saturating_sub(RESERVED), expiry);
    }

    pub fn series(&self) -> usize {
        let groups = self.known.values().chain([&self.overflow]).flat_map(|workload| workload.groups.values());
        groups.flat_map(SeriesGroup::keys).map(cost).sum()
    }

    /// `number` is the window's, from 1.
    pub fn add(&mut self, window: &Window, number: u64) {
        let start = Start { unix_nanos: window.span.start, window: number };
        let is_current = |it: &Workload| Duration::from_nanos(window.span.end.abs_diff(it.seen)) <= self.expiry;
        let mut before = std::mem::take(&mut self.known);
        window.usage.keys().for_each(|workload| before.entry(workload.clone()).or_default().seen = window.span.end);
        before.retain(|_, workload| is_current(workload));
        // Counters that stood still would say that no calls are made.
        if !window.has_syscalls {
            before.values_mut().for_each(|workload| workload.groups.retain(|group, _| *group < Group::OtherCalls));
        }
        let is_asked_for = |group: &Group| !matches!(group, Group::Probe(name) if !window.probes.contains(name));
        for workload in before.values_mut().chain([&mut self.overflow]) {
            workload.groups.retain(|group, _| is_asked_for(group));
            // A gauge is of this window alone.
            workload.groups.values_mut().for_each(|held| held.series.retain(|it| it.0.metric().kind != Kind::Gauge));
        }
        if !is_current(&self.overflow) {
            self.overflow = Workload::default();
        }

        // Every workload's first claim comes before any workload's second, and so on. Within a rank, holders go first.
        let mut ranked = Vec::new();
        for (labels, workload) in &mut before {
            let (seen, its) =
                (workload.seen, claims(labels, std::mem::take(&mut workload.groups), window.usage.get(labels)));
            ranked.extend(its.into_iter().enumerate().map(|(rank, claim)| (rank, seen, claim.cost(), claim)));
        }
        let mut room = self.room.saturating_sub(window.probes.len() * RESERVED_PER_PROBE);
        let all_fit = ranked.iter().map(|&(_, _, cost, _)| cost).sum::<usize>() <= room;
        ranked.sort_by_key(|(rank, _, _, claim)| (*rank, claim.held.series.is_empty()));

        for (_, seen, cost, claim) in ranked {
            let has = |group| self.known.get(claim.workload).is_some_and(|it| it.groups.contains_key(group));
            let (cost, may_have_room) = match claim.group {
                Group::Ledger => (cost, true),
                Group::OtherCalls if !all_fit => (OTHER_CALLS_COST, has(&Group::Ledger)),
                Group::Details | Group::Probe(_) | Group::OtherCalls => (cost, has(&Group::Ledger)),
                Group::Call(_) => (cost, has(&Group::OtherCalls)),
            };
            if may_have_room && cost <= room {
                room -= cost;
                self.grant(claim, seen, start);
            } else {
                self.refuse(claim, window.span.end, start);
            }
        }
    }

    fn grant(&mut self, claim: Claim<'_>, seen: u64, start: Start) {
        let (news, Claim { workload, group, mut held, .. }) = (claim.news(), claim);
        news.into_iter().for_each(|(key, reading)| held.add(key, start, reading));
        self.known
            .entry(workload.clone())
            .or_insert(Workload { seen, groups: BTreeMap::new() })
            .groups
            .insert(group, held);
    }

    fn refuse(&mut self, claim: Claim<'_>, now: u64, start: Start) {
        let news = claim.news();
        let workload = self.known.get_mut(claim.workload).filter(|_| matches!(claim.group, Group::Call(_)));
        let (wider, name) = match workload.and_then(|workload| workload.groups.get_mut(&Group::OtherCalls)) {
            Some(other_calls) => (other_calls, OTHER),
            None if news.is_empty() => return,
            None => {
                self.overflowed += news.len() as u64;
                self.overflow.seen = now;
                let group = if let Group::Probe(_) = claim.group { claim.group } else { Group::Ledger };
                (self.overflow.groups.entry(group).or_default(), OVERFLOW)
            }
        };
        let name = name.into();
        // A sum of limits would limit nothing.
        let news = news.into_iter().filter(|(key, _)| *key != Key::MemoryLimit);
        news.for_each(|(key, reading)| wider.add(key.folded(&name), start, reading));
    }

    pub fn list(&self, families: &mut Families) {
        let overflow = Labels::from_iter([(SERVICE_NAME, OVERFLOW)]);
        // A process may call itself anything, but two series must not be equal.
        let known = self.known.iter().map(|(labels, workload)| match *labels == overflow {
            true => (labels.with(SERVICE_NAME, r"\[overflow]"), workload),
            false => (labels.clone(), workload),
        });
        for (own, workload) in known.chain([(overflow.clone(), &self.overflow)]) {
            for (key, since, reading) in workload.groups.values().flat_map(|held| &held.series) {
                let series = Series { labels: key.labels(&own), since: *since, reading: reading.clone() };
                families.entry(key.metric()).or_default().push(series);
            }
        }
    }
}
