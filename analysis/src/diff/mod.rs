//! Two profiles side by side, and which of their differences are more than noise.

mod table;
#[cfg(test)]
mod tests;

use crate::own::OwnCode;
use crate::statistics::{SIGNIFICANCE, Spread, binomial, normal, welch};
use crate::syscalls;
use foldhash::HashMap;
use serde::Serialize;
use sojourn_model::{FrameKind, Measure, Profile, Value, labels};
use std::{cmp::Ordering, sync::Arc};

/// Before or after: one profile, or one for each of repeated runs.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub runs: &'a [Profile],
    /// The units of work in each run.
    pub count: Option<f64>,
}

/// What weights are divided by, unless a count is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Per {
    Run,
    /// For ranges of time, whose length says nothing about the program.
    Second,
    /// For levels, such as the live heap, which are of a range's end.
    Snapshot,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Noise {
    Sampling,
    /// The error of what is estimated of system calls.
    Estimation,
    /// The spread of repeated runs.
    Spread,
    /// The profiles don't count their samples, and there are no repeats.
    Unknown,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Change {
    /// In the comparison's unit, for each run, second or unit of work.
    pub before: f64,
    pub after: f64,
    /// Of each side's total, from 0 to 1.
    pub share_before: f64,
    pub share_after: f64,
    /// The chance of such a change by noise alone in any of the comparison's tests.
    pub chance: Option<f64>,
    pub exceeds_noise: bool,
}

impl Change {
    /// 0.1 for a tenth more. It is infinite for what is new.
    pub fn relative(&self) -> f64 {
        if self.before == self.after { 0.0 } else { self.after / self.before - 1.0 }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Row {
    pub function: Arc<str>,
    pub is_kernel: bool,
    /// It is the innermost function of the program's own in some stack.
    pub is_own: bool,
    /// With all that it calls. Absent if that wasn't asked for.
    pub children: Option<Change>,
    #[serde(rename = "self")]
    pub own: Change,
}

impl Row {
    pub fn changes(&self) -> impl Iterator<Item = &Change> {
        self.children.iter().chain([&self.own])
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Comparison {
    pub measure: Arc<str>,
    pub unit: Arc<str>,
    /// `run`, `second`, `snapshot` or `unit of work`.
    pub per: &'static str,
    pub noise: Noise,
    pub runs: [usize; 2],
    /// How many tests the chances are corrected for.
    pub tests: usize,
    pub total: Change,
    /// Those beyond noise first. Among them the program's own functions lead, and the largest changes.
    pub rows: Vec<Row>,
    pub notes: Vec<String>,
    /// What each run's weights were divided by.
    #[serde(skip)]
    pub(crate) divisors: [Vec<f64>; 2],
}

/// Of one side, in its units.
#[derive(Clone, Default)]
struct Sum {
    by_run: Vec<f64>,
    /// Of the squares of the samples' weights.
    squares: f64,
    /// The same without the weights that are exact.
    variance: f64,
    samples: u64,
}

impl Sum {
    fn add(&mut self, run: usize, value: Value, divisor: f64) {
        let weight = value.weight as f64 / divisor;
        self.by_run.resize(self.by_run.len().max(run + 1), 0.0);
        self.by_run[run] += weight;
        self.samples = self.samples.saturating_add(value.samples);
        self.squares += weight * weight / value.samples.max(1) as f64;
        self.variance += if value.samples > 0 { weight * weight / value.samples as f64 } else { 0.0 };
    }

    fn weight(&self) -> f64 {
        // `sum` would give -0 for none.
        self.by_run.iter().fold(0.0, |sum, weight| sum + weight)
    }

    fn spread(&self, runs: usize) -> Spread {
        Spread::of(&self.by_run.iter().copied().chain(std::iter::repeat(0.0)).take(runs).collect::<Vec<_>>())
    }

    /// What one sample stands for.
    fn grain(&self) -> Option<f64> {
        (self.squares > 0.0).then(|| self.squares / self.weight())
    }
}

type Function = (Arc<str>, bool);

/// The whole, and for each function the sums with its children and without. Each is of before and after.
#[derive(Default)]
struct Sums {
    total: [Sum; 2],
    functions: HashMap<Function, [[Sum; 2]; 2]>,
    /// For the program's own functions, their weight with the library code that they call.
    charged: HashMap<Arc<str>, [Sum; 2]>,
}

impl Sums {
    fn add(&mut self, side: usize, run: usize, profile: &Profile, divisor: f64) {
        let (mut counted, code) = (Vec::new(), OwnCode::new(profile));
        for (stack, value) in profile.stacks() {
            let service = stack.labels.get(labels::SERVICE_NAME).unwrap_or_default();
            if let Some(&at) = code.functions(&stack.frames, service).first() {
                self.charged.entry(profile.frame(stack.frames[at]).name.clone()).or_default()[side]
                    .add(run, value, divisor);
            }
            self.total[side].add(run, value, divisor);
            let frames = stack.frames.iter().map(|&id| profile.frame(id));
            counted.clear();
            counted.extend(frames.map(|frame| (&frame.name, frame.kind == FrameKind::Kernel)));
            let leaf = counted.first().copied();
            // A recursive function counts once for each stack.
            counted.sort_unstable();
            counted.dedup();
            for &(name, is_kernel) in &counted {
                let [children, own] = self.functions.entry((name.clone(), is_kernel)).or_default();
                children[side].add(run, value, divisor);
                if leaf == Some((name, is_kernel)) {
                    own[side].add(run, value, divisor);
                }
            }
        }
    }
}

/// Fewer samples can't reach 1% however they fall, so they aren't tested and cost the other tests nothing.
fn is_testable(sums: &[Sum; 2], counts_samples: bool) -> bool {
    const FEWEST: u64 = 8;
    sums.iter().any(|sum| sum.weight() > 0.0)
        && (!counts_samples || sums[0].samples.saturating_add(sums[1].samples) >= FEWEST)
}

struct SignificanceTest<'a> {
    total: &'a [Sum; 2],
    runs: [usize; 2],
    counts_samples: bool,
    has_estimates: bool,
    noise: Noise,
    tests: usize,
}

impl SignificanceTest<'_> {
    /// Samples come at random, so if nothing changed they fall to each side as often as that side samples.
    fn by_sampling(&self, sums: &[Sum; 2]) -> f64 {
        let grain = |side: usize| sums[side].grain().or(self.total[side].grain());
        let (Some(before), Some(after)) = (grain(0).or(grain(1)), grain(1).or(grain(0))) else { return 1.0 };
        let rates = [self.runs[0] as f64 / before, self.runs[1] as f64 / after];
        binomial(sums[0].weight() / before, sums[1].weight() / after, rates[1] / (rates[0] + rates[1]))
    }

    /// What one side didn't see at all may still be as large as the other's error.
    fn by_estimation(&self, sums: &[Sum; 2]) -> f64 {
        let [before, after] = [0, 1].map(|side| sums[side].weight() / self.runs[side] as f64);
        let [first, second] = [0, 1].map(|side| sums[side].variance / (self.runs[side] as f64).powi(2));
        let is_unseen = |side: usize| sums[side].variance == 0.0 && self.total[side].variance > 0.0;
        let of_unseen = |side: usize, others: f64| match self.total[side].variance / self.total[side].weight() {
            grain if is_unseen(side) && sums[side].weight() == 0.0 => others.max(grain * (before + after)),
            _ if is_unseen(side) => others,
            _ => 0.0,
        };
        normal(after - before, first + second + of_unseen(0, second) + of_unseen(1, first))
    }

    fn change(&self, sums: &[Sum; 2]) -> Change {
        let [before, after] = [0, 1].map(|side| sums[side].spread(self.runs[side]));
        let share = |side: usize| sums[side].weight() / self.total[side].weight().max(f64::MIN_POSITIVE);
        // A few runs can agree by chance, so their spread never counts for less than sampling's.
        let by_sampling = self.counts_samples.then(|| self.by_sampling(sums));
        let by_spread = (self.noise == Noise::Spread).then(|| welch(&before, &after));
        let by_estimation = self.has_estimates.then(|| self.by_estimation(sums));
        let chance = [by_sampling, by_spread, by_estimation].into_iter().flatten().reduce(f64::max);
        let is_tested = is_testable(sums, self.counts_samples);
        let chance = chance.map(|chance| if is_tested { (chance * self.tests as f64).min(1.0) } else { 1.0 });
        Change {
            before: before.mean,
            after: after.mean,
            share_before: share(0),
            share_after: share(1),
            chance,
            exceeds_noise: chance.is_some_and(|chance| chance < SIGNIFICANCE),
        }
    }
}

fn divisors(side: Side<'_>, per: Per) -> Result<Vec<f64>, String> {
    let divisor = |run: &Profile| match (side.count, per) {
        (Some(count), _) => Ok(count),
        (None, Per::Run | Per::Snapshot) => Ok(1.0),
        (None, Per::Second) if run.covered().is_zero() => {
            Err("a profile has no duration, so its time per second is unknown; pass --count".into())
        }
        (None, Per::Second) => Ok(run.covered().as_secs_f64()),
    };
    side.runs.iter().map(|run| divisor(run).map(|it| it * run.measure.plain_unit().1 as f64)).collect()
}

const NAMES: [&str; 2] = ["before", "after"];

/// Each of the profiles' notes once, with the side that has it.
fn notes_of(sides: [Side<'_>; 2]) -> Vec<String> {
    let all = |side: Side<'_>| Vec::from_iter(side.runs.iter().flat_map(|run| run.notes.iter().cloned()));
    let [before, after] = sides.map(|side| sojourn_model::notes::distinct(&all(side)));
    let of_before = before.iter().map(|note| (if after.contains(note) { "both sides" } else { NAMES[0] }, note));
    let of_after = after.iter().filter(|note| !before.contains(note)).map(|note| (NAMES[1], note));
    of_before.chain(of_after).map(|(side, note)| format!("{side}: {note}")).collect()
}

fn common_measure(sides: [Side<'_>; 2]) -> Result<Measure, String> {
    // An empty side is more often a wrong range or selector than a program that takes no time.
    if let Some(empty) = sides.iter().position(|side| side.runs.iter().all(Profile::is_empty)) {
        return Err(format!("the \"{}\" side has no samples", NAMES[empty]));
    }
    let plain = |run: &Profile| Measure { name: run.measure.name.clone(), unit: run.measure.plain_unit().0.into() };
    let first = plain(&sides[0].runs[0]);
    match sides.iter().flat_map(|side| side.runs).map(plain).find(|measure| *measure != first) {
        Some(other) => Err(format!(
            "one profile measures {} in {}, and another {} in {}",
            first.name, first.unit, other.name, other.unit
        )),
        None => Ok(first),
    }
}

impl Comparison {
    pub fn new(before: Side<'_>, after: Side<'_>, per: Per, with_children: bool) -> Result<Self, String> {
        let sides = [before, after];
        let per = if before.runs.iter().any(|run| run.kind.is_level()) { Per::Snapshot } else { per };
        let (measure, divisors) = (common_measure(sides)?, [divisors(before, per)?, divisors(after, per)?]);
        let mut sums = Sums::default();
        for (nth, side) in sides.iter().enumerate() {
            for (run, profile) in side.runs.iter().enumerate() {
                sums.add(nth, run, profile, divisors[nth][run]);
            }
        }
        let mut notes = notes_of(sides);
        let runs = sides.map(|side| side.runs.len());
        let has_estimates = &*measure.name == syscalls::MEASURE && sums.total.iter().any(|sum| sum.samples > 0);
        let counts_samples = !has_estimates
            && sides.iter().flat_map(|side| side.runs).all(|run| run.is_empty() || run.total().samples > 0);
        let noise = match runs {
            [(2..), (2..)] => Noise::Spread,
            _ if has_estimates => Noise::Estimation,
            _ if counts_samples => Noise::Sampling,
            _ => Noise::Unknown,
        };
        if noise != Noise::Spread && runs != [1, 1] {
            notes.push("run-to-run variance is tested only if each side has two or more runs".into());
        }

        let has_weight = |sums: &[Sum; 2]| sums.iter().any(|sum| sum.weight() > 0.0);
        sums.functions.retain(|_, [children, own]| has_weight(if with_children { children } else { own }));
        let tested = sums.functions.values().flat_map(|sums| &sums[usize::from(!with_children)..]);
        let tests = 1 + tested.filter(|sums| is_testable(sums, counts_samples)).count();
        let judge = SignificanceTest { total: &sums.total, runs, counts_samples, has_estimates, noise, tests };
        let row = |((function, is_kernel), [children, own]): (Function, [[Sum; 2]; 2])| Row {
            is_own: !is_kernel && sums.charged.contains_key(&function),
            function,
            is_kernel,
            children: with_children.then(|| judge.change(&children)),
            own: judge.change(&own),
        };
        let rows = sums.functions.into_iter().map(row);
        let size = |change: &Change| (change.after - change.before).abs();
        let rank = |row: &Row| {
            (
                row.changes().any(|change| change.exceeds_noise),
                sums.charged.get(&row.function).filter(|_| row.is_own).map(|charged| size(&judge.change(charged))),
                row.changes().map(size).fold(0.0, f64::max),
                size(&row.own),
            )
        };
        let mut ranked: Vec<_> = rows.map(|row| (rank(&row), row)).collect();
        ranked.sort_by(|a, b| {
            b.0.partial_cmp(&a.0).unwrap_or(Ordering::Equal).then_with(|| a.1.function.cmp(&b.1.function))
        });
        let rows = ranked.into_iter().map(|(_, row)| row).collect();
        let per = match per {
            _ if before.count.is_some() => "unit of work",
            Per::Run => "run",
            Per::Second => "second",
            Per::Snapshot => "snapshot",
        };
        let (total, unit) = (judge.change(&sums.total), measure.unit.clone());
        Ok(Self { measure: measure.name.clone(), unit, per, noise, runs, tests, total, rows, notes, divisors })
    }

    /// Drops the rows of functions that have less than this share on both sides.
    pub fn narrow(&mut self, share: f64) {
        let all = self.rows.len();
        self.rows.retain(|row| row.changes().any(|change| change.share_before.max(change.share_after) >= share));
        if self.rows.len() < all {
            self.notes.push(format!(
                "{} of {all} functions are below {:.2}% and are left out",
                all - self.rows.len(),
                100.0 * share
            ));
        }
    }

    /// What grew by more than `threshold` of itself. Where the noise is known, the growth must exceed it.
    pub fn regressions(&self, threshold: f64) -> Vec<(&str, &Change)> {
        let fails =
            |change: &&Change| change.relative() > threshold && (change.exceeds_noise || self.noise == Noise::Unknown);
        let functions = self.rows.iter().filter_map(|row| Some((&*row.function, row.changes().find(fails)?)));
        Some(&self.total).filter(fails).map(|total| ("the total", total)).into_iter().chain(functions).collect()
    }
}
