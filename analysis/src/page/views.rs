//! One profile, and two that are compared: each a flame graph and a table of functions.

use super::pairs::{Pair, pairs};
use super::{MOST_ROWS, Rows, condense, frames::Frames, has_reasons};
use crate::diff::{Comparison, Per, Side};
use crate::{Column, Table, own, waits};
use foldhash::HashMap;
use serde::Serialize;
use sojourn_model::{Profile, TimeRange, labels};
use std::{cmp::Reverse, slice, sync::Arc, time::Duration};

#[derive(Debug, Serialize)]
struct Function {
    name: Box<str>,
    binary: Box<str>,
    is_kernel: bool,
    /// Of its waits. A function that waits for several reasons has a row for each.
    reason: Option<String>,
    /// For a function of the program's own: its Self, with the library and kernel code that it calls.
    with_libraries: u64,
    own: u64,
    children: u64,
}

/// The profile with reasons such as `idle: poll`, so that a table keeps idle waits apart. `None` if it has none.
fn with_idle_reasons(profile: &Profile) -> Option<Profile> {
    profile.stacks().any(|(stack, _)| waits::is_idle(&stack.labels)).then(|| {
        let mut marked = profile.emptied();
        marked.merge_with(profile, |its| {
            Some(if waits::is_idle(its) { its.with(labels::REASON, waits::state(its)) } else { its.clone() })
        });
        marked
    })
}

/// The first by each of the three weights, so that the page can sort by any.
fn functions(profile: &Profile) -> Rows<Function> {
    let marked = with_idle_reasons(profile);
    let profile = marked.as_ref().unwrap_or(profile);
    let columns = &[Column::Reason, Column::Binary, Column::Symbol][usize::from(!has_reasons(profile))..];
    let own = own::folded(profile);
    let (table, charged) = (Table::new(profile, columns, true), Table::new(&own, columns, false));
    let charged: HashMap<_, _> = charged.rows().map(|(key, weights)| (key, weights.own)).collect();
    let mut all: Vec<_> = table.rows().map(|(key, it)| (key, it, charged.get(&key).map_or(0, |it| *it))).collect();
    if let Some(rest) = all.get_mut(MOST_ROWS / 3..) {
        rest.sort_by_key(|&(.., charged)| Reverse(charged));
    }
    if let Some(rest) = all.get_mut(2 * MOST_ROWS / 3..) {
        rest.sort_by_key(|(_, weights, _)| Reverse(weights.own));
    }
    let rows = all.iter().take(MOST_ROWS).map(|&(key, weights, with_libraries)| Function {
        name: key.symbol.into(),
        binary: table.cell(&key, Column::Binary).into(),
        is_kernel: key.is_kernel,
        reason: has_reasons(profile).then(|| table.cell(&key, Column::Reason)),
        with_libraries,
        own: weights.own,
        children: weights.children,
    });
    Rows { rows: rows.collect(), more: all.len().saturating_sub(MOST_ROWS) }
}

#[derive(Debug, Serialize)]
pub struct ProfileView {
    unit: Arc<str>,
    samples: u64,
    /// The time of the idle waits that are left out.
    hidden_idle: u64,
    /// The time of each reason to wait, longest first.
    reasons: Vec<(String, u64)>,
    pairs: Option<Rows<Pair>>,
    functions: Rows<Function>,
    frames: Frames,
    notes: Vec<String>,
}

impl ProfileView {
    pub fn new(profile: &Profile, hidden_idle: u64) -> Self {
        let (functions, frames) = (functions(profile), Frames::new([profile]));
        let notes = condense(&profile.notes).into_iter().chain(frames.note.clone()).collect();
        let (unit, samples) = (profile.measure.unit.clone(), profile.total().samples);
        Self {
            unit,
            samples,
            hidden_idle,
            reasons: waits::by_state(profile),
            pairs: pairs(profile),
            functions,
            frames,
            notes,
        }
    }
}

#[derive(Debug, Serialize)]
pub struct ComparisonView {
    #[serde(flatten)]
    comparison: Comparison,
    /// How many rows are left out.
    more: usize,
    /// What each side's weights in `frames` must be divided by.
    seconds: [f64; 2],
    frames: Frames,
}

impl ComparisonView {
    /// Each side comes with the time that its windows cover, which is less than its span if that has a gap.
    pub fn new(sides: [(Profile, Duration); 2]) -> Result<Self, String> {
        let [before, after] = sides.map(|(mut profile, covered)| {
            (profile.span, profile.gap_nanos) = (TimeRange { start: 0, end: covered.as_nanos() as u64 }, 0);
            profile.notes = condense(&profile.notes).into_iter().map(Into::into).collect();
            profile
        });
        let side = |profile| Side { runs: slice::from_ref(profile), count: None };
        let mut comparison = Comparison::new(side(&before), side(&after), Per::Second, true)?;
        let more = comparison.rows.len().saturating_sub(MOST_ROWS);
        comparison.rows.truncate(MOST_ROWS);
        comparison.rows.shrink_to_fit();
        let frames = Frames::new([&before, &after]);
        comparison.notes.extend(frames.note.clone());
        let seconds = comparison.divisors.each_ref().map(|runs| runs[0] / before.measure.plain_unit().1 as f64);
        Ok(Self { comparison, more, seconds, frames })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::folded;

    #[test]
    fn a_hot_leaf_is_sent_however_many_callers_outrank_it() {
        let callers: String = (0..3000).map(|nth| format!("caller{nth};")).collect();
        let profile = folded::read(format!("{callers}hot 5\n{callers}warm 1").as_bytes()).unwrap();
        let Rows { rows, more } = functions(&profile);
        let leaves: Vec<_> = rows.iter().filter(|row| row.own > 0).map(|row| &*row.name).collect();
        assert_eq!((leaves, rows.len() + more), (vec!["hot", "warm"], 3002));
    }

    #[test]
    fn a_function_has_a_row_for_each_reason_to_wait() {
        let waits = [("reason=lock", "f", 3.0), ("reason=lock idle=true", "f", 2.0), ("reason=disk", "f", 1.0)];
        let rows = functions(&crate::testing::profile(sojourn_model::ProfileKind::OffCpu, &waits)).rows;
        assert_eq!(Vec::from_iter(rows.iter().flat_map(|row| row.reason.as_deref())), ["lock", "idle: lock", "disk"]);
    }

    #[test]
    fn ranges_are_compared_for_each_second_that_their_windows_cover() {
        let side = |stacks: &str, seconds| (folded::read(stacks.as_bytes()).unwrap(), Duration::from_secs(seconds));
        let total = ComparisonView::new([side("f 100", 10), side("f 400", 20)]).unwrap().comparison.total;
        assert_eq!([total.before, total.after], [10.0, 20.0]);
    }
}
