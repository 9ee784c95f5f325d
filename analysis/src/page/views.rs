//! One profile, and two that are compared: each a flame graph and a table of functions.

use super::{MOST_ROWS, Rows, condense, frames::Frames};
use crate::diff::{Comparison, Per, Side};
use crate::{Column, Table, own};
use foldhash::HashMap;
use serde::Serialize;
use sojourn_model::{Profile, TimeRange};
use std::{cmp::Reverse, slice, sync::Arc, time::Duration};

#[derive(Debug, Serialize)]
struct Function {
    name: Box<str>,
    binary: Box<str>,
    is_kernel: bool,
    /// For a function of the program's own: its Self, with the library and kernel code that it calls.
    with_libraries: u64,
    own: u64,
    children: u64,
}

/// The first by each of the three weights, so that the page can sort by any.
fn functions(profile: &Profile) -> Rows<Function> {
    const COLUMNS: [Column; 2] = [Column::Binary, Column::Symbol];
    let own = own::folded(profile);
    let (table, charged) = (Table::new(profile, &COLUMNS, true), Table::new(&own, &COLUMNS, false));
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
    functions: Rows<Function>,
    frames: Frames,
    notes: Vec<String>,
}

impl ProfileView {
    pub fn new(profile: &Profile) -> Self {
        let (functions, frames) = (functions(profile), Frames::new([profile]));
        let notes = condense(&profile.notes).into_iter().chain(frames.note.clone()).collect();
        Self { unit: profile.measure.unit.clone(), samples: profile.total().samples, functions, frames, notes }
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
    fn ranges_are_compared_for_each_second_that_their_windows_cover() {
        let side = |stacks: &str, seconds| (folded::read(stacks.as_bytes()).unwrap(), Duration::from_secs(seconds));
        let total = ComparisonView::new([side("f 100", 10), side("f 400", 20)]).unwrap().comparison.total;
        assert_eq!([total.before, total.after], [10.0, 20.0]);
    }
}
