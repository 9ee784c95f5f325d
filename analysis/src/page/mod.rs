//! What the web page draws, as plain data: a timeline, flame graphs and tables. Each is of bounded size.

mod calls;
mod findings;
mod frames;
mod losses;
mod merge;
mod pairs;
mod slowest;
mod stacks;
mod timeline;
mod views;

pub use calls::SyscallsView;
pub use findings::FindingsView;
pub use losses::{LossRow, loss_rows};
pub use merge::Merger;
pub use slowest::SlowestView;
pub use stacks::{choose_idle, fold_to_own_code};
pub use timeline::{Timeline, TimelineBuilder};
pub use views::{ComparisonView, ProfileView};

use serde::Serialize;
use sojourn_model::{Profile, ProfileKind, TimeRange};

const MOST_ROWS: usize = 1000;
const MOST_NOTES: usize = 20;
const UNITS: [&str; 8] = ["ns", "µs", "ms", "s", "B", "KiB", "MiB", "GiB"];

/// A span in Unix milliseconds, which a browser's numbers can hold. It is rounded inward, so that asking for it
/// touches no neighbouring window.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Millis {
    pub start: u64,
    pub end: u64,
}

impl From<TimeRange> for Millis {
    fn from(span: TimeRange) -> Self {
        let start = span.start.div_ceil(1_000_000);
        Self { start, end: (span.end / 1_000_000).max(start + 1) }
    }
}

/// The first rows of a table.
#[derive(Debug, Serialize)]
struct Rows<T> {
    rows: Vec<T>,
    /// How many are left out.
    more: usize,
}

/// Whether its graph and its table tell waits apart by their reason.
fn has_reasons(profile: &Profile) -> bool {
    matches!(profile.kind, ProfileKind::OffCpu | ProfileKind::Wall | ProfileKind::Wakeups | ProfileKind::Tasks)
}

/// Each window may say the same with other numbers. The first of such notes stands for all, and counts the others.
fn condense<T: AsRef<str>>(notes: impl IntoIterator<Item = T>) -> Vec<String> {
    let (mut kept, mut unshown) = (Vec::<(String, String, usize)>::new(), 0);
    for note in notes {
        let note = note.as_ref();
        let is_amount = |word: &&str| word.contains(|letter: char| letter.is_ascii_digit()) || UNITS.contains(word);
        let words: String = note.split([' ', ',', ';']).filter(|word| !is_amount(word)).collect();
        match kept.iter().position(|(its, ..)| *its == words) {
            Some(at) => kept[at].2 += usize::from(kept[at].1 != note),
            None if kept.len() < MOST_NOTES => kept.push((words, note.into(), 0)),
            None => unshown += 1,
        }
    }
    let write = |(_, note, others)| match others {
        0 => note,
        _ => format!("{note} (and {others} more like it, from other times)"),
    };
    kept.into_iter()
        .map(write)
        .chain((unshown > 0).then(|| format!("{unshown} more notes are not shown; select a shorter time to see them")))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn notes_that_differ_only_in_their_numbers_are_counted() {
        assert_eq!(
            condense(["3 were lost", "it is scaled", "12 were lost", "it is scaled"]),
            ["3 were lost (and 1 more like it, from other times)", "it is scaled"]
        );
        assert_eq!(condense(["under 819.2ms", "under 1.6384s", "under 2 s, or", "under 40 ms, or"]).len(), 2);
        let many = condense((1..=30).map(|length| "a".repeat(length)));
        assert_eq!(many[MOST_NOTES..], ["10 more notes are not shown; select a shorter time to see them"]);
    }
}
