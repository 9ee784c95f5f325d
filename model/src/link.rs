//! Links from samples to the spans of traces. In a profile, a link is two labels.

use crate::labels::{SPAN_ID, TRACE_ID};
use crate::{Labels, Profile, ProfileKind, text};
use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;

/// Of many windows together, so many stacks keep their links.
pub const MAX_MERGED: usize = 50_000;
const THINNED: &str = "there were too many spans, so only those with the most time kept their trace and span ids";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Link {
    /// All 0 if the program told only of its span.
    pub trace_id: [u8; 16],
    pub span_id: [u8; 8],
}

/// One system call within a span.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exemplar {
    pub link: Link,
    pub nanos: u64,
    /// In nanoseconds since the epoch.
    pub end: u64,
    /// Absent if its result is unknown.
    pub failed: Option<bool>,
    /// Whether its tracer says that it keeps the trace. If not, the link may lead nowhere.
    pub is_sampled: bool,
}

fn from_hex<const N: usize>(digits: &[u8]) -> Option<[u8; N]> {
    let (pairs, []) = digits.as_chunks() else { return None };
    let byte =
        |&[high, low]: &[u8; 2]| Some((char::from(high).to_digit(16)? << 4 | char::from(low).to_digit(16)?) as u8);
    pairs.iter().map(byte).collect::<Option<Vec<_>>>()?.try_into().ok()
}

impl Link {
    /// A span id of zeros means that there is no span.
    pub fn new(trace_id: [u8; 16], span_id: [u8; 8]) -> Option<Self> {
        (span_id != [0; 8]).then_some(Self { trace_id, span_id })
    }

    /// A span is of use without its trace, so `trace` may be anything.
    pub fn from_hex(trace: &[u8], span: &[u8]) -> Option<Self> {
        Self::new(from_hex(trace).unwrap_or_default(), from_hex(span)?)
    }

    pub fn of(labels: &Labels) -> Option<Self> {
        let span = labels.get(SPAN_ID)?;
        Self::from_hex(labels.get(TRACE_ID).unwrap_or_default().as_bytes(), span.as_bytes())
    }

    pub fn trace(&self) -> Option<&[u8; 16]> {
        (self.trace_id != [0; 16]).then_some(&self.trace_id)
    }

    pub fn labels(&self) -> Labels {
        let trace = self.trace().map(|id| text::hex(id)).unwrap_or_default();
        Labels::from_iter([(SPAN_ID, text::hex(&self.span_id)), (TRACE_ID, trace)])
    }
}

pub fn is_label(name: &str) -> bool {
    matches!(name, SPAN_ID | TRACE_ID)
}

pub fn with(labels: &Labels, link: Option<Link>) -> Labels {
    link.map_or_else(|| labels.clone(), |link| labels.and(&link.labels()))
}

pub fn without(labels: &Labels) -> Labels {
    if labels.get(SPAN_ID).is_some() { labels.filter(|name| !is_label(name)) } else { labels.clone() }
}

/// The spans with the most weight whose costs fit into `room`. Each part is a span, a weight and a cost.
pub fn heaviest(parts: impl Iterator<Item = (Link, u64, usize)>, mut room: usize) -> HashSet<Link> {
    let mut spans = HashMap::<Link, (u64, usize)>::default();
    for (link, weight, cost) in parts {
        let sums = spans.entry(link).or_default();
        *sums = (sums.0.saturating_add(weight), sums.1 + cost);
    }
    let mut spans = Vec::from_iter(spans);
    spans.sort_unstable_by_key(|&(link, (weight, _))| (Reverse(weight), link));
    spans.retain(|(_, (_, cost))| room.checked_sub(*cost).inspect(|&rest| room = rest).is_some());
    spans.into_iter().map(|(link, _)| link).collect()
}

/// If more than `most` stacks have links, takes them from all but about half as many, and notes that. No stack and no
/// weight is lost, and a span stays in all the profiles or in none. Gives how many stacks lost their link.
pub fn thin(profiles: &mut [Profile], most: usize) -> u64 {
    // The tail is small by itself.
    let may_grow = |profile: &Profile| profile.kind != ProfileKind::Tail;
    let stacks = || profiles.iter().filter(|it| may_grow(it)).flat_map(Profile::stacks);
    if stacks().count() <= most || stacks().filter(|(stack, _)| stack.labels.get(SPAN_ID).is_some()).count() <= most {
        return 0;
    }
    let linked = stacks().filter_map(|(stack, value)| Some((Link::of(&stack.labels)?, value.weight, 1)));
    let (kept, mut lost) = (heaviest(linked, most / 2), 0);
    for profile in profiles.iter_mut().filter(|it| may_grow(it)) {
        let (mut thinned, before) = (profile.emptied(), lost);
        thinned.merge_with(profile, |labels| {
            let loses = labels.get(SPAN_ID).is_some() && Link::of(labels).is_none_or(|link| !kept.contains(&link));
            lost += u64::from(loses);
            Some(if loses { without(labels) } else { labels.clone() })
        });
        if lost > before && !thinned.notes.contains(&THINNED.into()) {
            thinned.notes.push(THINNED.into());
        }
        *profile = thinned;
    }
    lost
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn labels_lead_back_to_their_link(trace_id: [u8; 16], span in 1..u64::MAX, has_trace: bool) {
            let link = Link::new(if has_trace { trace_id } else { [0; 16] }, span.to_be_bytes());
            let labels = with(&Labels::from_iter([("a", "b")]), link);
            prop_assert_eq!((Link::of(&labels), labels.get(TRACE_ID).is_some()), (link, has_trace));
            prop_assert_eq!(without(&labels), Labels::from_iter([("a", "b")]));
        }

        #[test]
        fn only_sixteen_hex_digits_are_a_span(text in "[0-9a-gA-F+é]{15,17}", trace: Vec<u8>) {
            let is_id = text.len() == 16 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
            let span = Link::from_hex(&trace, text.as_bytes()).map(|link| text::hex(&link.span_id));
            prop_assert_eq!(span, is_id.then(|| text.to_lowercase()));
        }

        #[test]
        fn thinning_keeps_all_weight_and_the_heaviest_span_whole(weights in proptest::collection::vec(1..100u64, 0..40), most in 4..60usize) {
            let mut profiles = [ProfileKind::Cpu, ProfileKind::Ledger].map(Profile::new);
            for (span, &weight) in (1u64..).zip([100].iter().chain(&weights)) {
                let labels = with(&Labels::default(), Link::new([0; 16], span.to_be_bytes()));
                profiles.iter_mut().for_each(|profile| profile.add_marked(labels.clone(), "f", weight));
            }
            let lost = thin(&mut profiles, most) as usize;
            let [spans, in_ledger] = profiles.each_ref().map(|it| Vec::from_iter(it.stacks().filter_map(|(stack, _)| Link::of(&stack.labels))));
            prop_assert!(spans == in_ledger && 2 * spans.len() <= most && spans[0].span_id == 1u64.to_be_bytes());
            prop_assert_eq!((lost, profiles[0].notes.len()), (2 * (1 + weights.len() - spans.len()), usize::from(lost > 0)));
            prop_assert_eq!(profiles[0].total().weight, 100 + weights.iter().sum::<u64>());
        }
    }
}
