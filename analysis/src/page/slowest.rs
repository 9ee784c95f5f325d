//! The slowest waits and system calls, as a list of single events.

use super::{MOST_ROWS, Rows, condense};
use crate::{own::OwnCode, table::file_name};
use foldhash::HashMap;
use serde::Serialize;
use sojourn_model::{Frame, FrameKind, Profile, Stack, Value, labels};
use std::{cmp::Reverse, sync::Arc};

/// A deeper stack loses its outer frames, and ends in `[truncated]`.
const MOST_FRAMES: usize = 128;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
struct Line {
    name: Arc<str>,
    /// Such as `cache.py:12`. Empty if it isn't known.
    place: String,
    is_kernel: bool,
}

impl From<&Frame> for Line {
    fn from(frame: &Frame) -> Self {
        let place = match (frame.file.as_deref().map(file_name), frame.line) {
            (None, _) => String::new(),
            (Some(file), 0) => file.into(),
            (Some(file), line) => format!("{file}:{line}"),
        };
        Self { name: frame.name.clone(), place, is_kernel: frame.kind == FrameKind::Kernel }
    }
}

#[derive(Debug, Serialize)]
struct Event {
    nanos: u64,
    /// In Unix milliseconds.
    start: Option<u64>,
    /// Those of its labels that say what it was and whose.
    labels: HashMap<&'static str, String>,
    /// Indices of `frames`, innermost first.
    stack: Vec<usize>,
    /// The innermost function of the user's own, as an index of `frames`.
    function: Option<usize>,
}

#[rustfmt::skip]
const SHOWN: [&str; 10] = [
    labels::SERVICE_NAME, labels::THREAD_NAME, labels::THREAD_ID, labels::REASON, labels::SYSCALL, labels::ERRNO,
    labels::RESULT, labels::SUBJECT, labels::TRACE_ID, labels::SPAN_ID,
];

#[derive(Debug, Serialize)]
pub struct SlowestView {
    /// The longest first.
    #[serde(flatten)]
    events: Rows<Event>,
    frames: Vec<Line>,
    notes: Vec<String>,
}

impl SlowestView {
    pub fn new(tail: &Profile, has_only_own_code: bool) -> Self {
        let (code, mut frames, mut indices) = (OwnCode::new(tail), Vec::new(), HashMap::default());
        let mut index = |frame: &Frame| {
            *indices.entry(Line::from(frame)).or_insert_with_key(|line: &Line| {
                frames.push(line.clone());
                frames.len() - 1
            })
        };
        let event = |(stack, value): &(&Stack, Value)| {
            let own = code.fold(stack);
            let shown = if has_only_own_code { &own[..] } else { &stack.frames[..] };
            let cut = (shown.len() > MOST_FRAMES).then(|| Frame::named(Frame::TRUNCATED, FrameKind::User));
            let start = stack.labels.get(labels::START_TIME).and_then(|nanos| nanos.parse::<u64>().ok());
            Event {
                nanos: value.weight,
                start: start.map(|nanos| nanos / 1_000_000),
                labels: SHOWN.into_iter().filter_map(|name| Some((name, stack.labels.get(name)?.into()))).collect(),
                stack: shown.iter().take(MOST_FRAMES).map(|&id| tail.frame(id)).chain(&cut).map(&mut index).collect(),
                function: own.first().map(|&id| index(tail.frame(id))),
            }
        };
        let mut all: Vec<_> = tail.stacks().collect();
        all.sort_by_key(|(_, value)| Reverse(value.weight));
        let rows = all.iter().take(MOST_ROWS).map(event).collect();
        Self { events: Rows { rows, more: all.len().saturating_sub(MOST_ROWS) }, frames, notes: condense(&tail.notes) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::profile;
    use sojourn_model::ProfileKind;

    #[test]
    fn events_come_longest_first_with_their_start_and_a_bounded_stack() {
        let deep = vec!["recurse@a.py:3"; 500].join(" ");
        let rows = [
            ("syscall=read start_unix_nanos=5000000", &*deep, 1.0),
            ("reason=lock start_unix_nanos=7000000", "take@/app/a.py:9 wait@/usr/lib/python3.11/threading.py:1", 2.0),
        ];
        let tail = profile(ProfileKind::Tail, &rows);
        let SlowestView { events: Rows { rows, .. }, frames, .. } = SlowestView::new(&tail, false);
        let figures = Vec::from_iter(rows.iter().map(|it| (it.nanos / 1_000_000_000, it.start, it.stack.len())));
        assert_eq!(figures, [(2, Some(7), 2), (1, Some(5), MOST_FRAMES + 1)]);
        assert_eq!(frames[rows[0].function.unwrap()].place, "a.py:9");
        assert_eq!(&*frames[rows[1].stack[MOST_FRAMES]].name, Frame::TRUNCATED);
        assert_eq!(SlowestView::new(&tail, true).events.rows[0].stack.len(), 1);
    }
}
