//! The parts of a window's stacks that lie within spans.
//!
//! They are kept beside the stacks, which hold all of the time. So when spans are too many, only links are lost.

use super::keys::{Owner, SpanLink, StackId, StackKind};
use foldhash::HashMap;
use sojourn_model::{Awaited, Value, link};

/// A window has room for so many linked stacks. A deeper one than `USUAL_DEPTH` counts as several.
const MAX_LINKED: usize = 8192;
const USUAL_DEPTH: usize = 128;

type Key = (Owner, StackId);
type Parts = HashMap<SpanLink, Value>;

#[derive(Default)]
pub struct Links {
    /// With what each part costs.
    by_stack: HashMap<Key, (usize, Parts)>,
    cost: usize,
    lost: u64,
}

/// Names have the last word on that, and come later.
fn seems_idle(kind: &StackKind, mark: &SpanLink) -> bool {
    let own = if let StackKind::Wait(waited) | StackKind::Wakeup { waited, .. } = kind { Some(waited) } else { None };
    own.into_iter().chain(&mark.after).any(|waited| waited.wait.idle || waited.awaited == Awaited::Request)
}

impl Links {
    pub fn add(&mut self, key: Key, depth: usize, mark: SpanLink, value: Value) {
        let (cost, parts) = self.by_stack.entry(key).or_insert((depth.div_ceil(USUAL_DEPTH).max(1), Parts::default()));
        *parts.entry(mark).or_insert_with(|| {
            self.cost += *cost;
            Value::default()
        }) += value;
        if self.cost > 2 * MAX_LINKED {
            self.keep_heaviest();
        }
    }

    /// Those with the most time are the slow ones that somebody will look for.
    fn keep_heaviest(&mut self) {
        let parts = self.by_stack.iter().flat_map(|((Owner { kind, .. }, _), (cost, parts))| {
            let counts = move |mark: &SpanLink| !seems_idle(kind, mark) && !matches!(kind, StackKind::Wakeup { .. });
            parts.iter().map(move |(mark, value)| (mark.link, if counts(mark) { value.weight } else { 0 }, *cost))
        });
        let kept = link::heaviest(parts, MAX_LINKED);
        self.by_stack.retain(|(owner, _), (cost, parts)| {
            for (mark, _) in parts.extract_if(|mark, _| !kept.contains(&mark.link)) {
                self.cost -= *cost;
                self.lost += u64::from(!seems_idle(&owner.kind, &mark));
            }
            parts.shrink_to_fit();
            !parts.is_empty()
        });
    }

    pub fn values_mut(&mut self, key: &Key) -> impl Iterator<Item = &mut Value> {
        self.by_stack.get_mut(key).into_iter().flat_map(|(_, parts)| parts.values_mut())
    }

    /// Gives how many stacks have lost their link.
    pub fn close(&mut self) -> u64 {
        if self.cost > MAX_LINKED {
            self.keep_heaviest();
        }
        self.lost
    }

    /// Divides a stack's value among its spans, and what lies outside them.
    pub fn divide(&self, key: &Key, mut rest: Value) -> impl Iterator<Item = (Option<SpanLink>, Value)> {
        let parts = self.by_stack.get(key).map(|(_, parts)| parts);
        for part in parts.into_iter().flat_map(Parts::values) {
            rest.samples = rest.samples.saturating_sub(part.samples);
            rest.weight = rest.weight.saturating_sub(part.weight);
        }
        let linked = parts.into_iter().flatten().map(|(&mark, &value)| (Some(mark), value));
        linked.chain((parts.is_none() || rest != Value::default()).then_some((None, rest)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::aggregate::Threads;
    use sojourn_model::{Link, Reason, Wait};

    #[test]
    fn too_many_spans_cost_the_lightest_their_links_and_no_time() {
        let owner = |kind| (Owner { threads: Threads::NOBODY, kind }, StackId::LOST);
        let mark = |span: u64| SpanLink::from(Link { trace_id: [1; 16], span_id: span.to_be_bytes() });
        let (mut links, mut all, spans) = (Links::default(), Value::default(), 5 * MAX_LINKED as u64);
        let idle = StackKind::Wait(Wait { reason: Reason::Poll, idle: true }.into());
        for span in 1..=spans {
            let value = Value { samples: 1, weight: if span % 1000 == 0 { 50 } else { 1 } };
            links.add(owner(StackKind::Cpu), 2, mark(span), value);
            links.add(owner(idle.clone()), 1, mark(spans + span), Value { samples: 0, weight: 1000 });
            all += value;
            assert!(links.cost <= 2 * MAX_LINKED);
        }
        assert_eq!(links.close(), spans - MAX_LINKED as u64);
        let (cpu, mut sum) = (owner(StackKind::Cpu), Value::default());
        let parts = Vec::from_iter(links.divide(&cpu, all));
        parts.iter().for_each(|&(_, value)| sum += value);
        assert_eq!((sum, parts.len()), (all, MAX_LINKED + 1));
        assert_eq!(parts.iter().filter(|(_, value)| value.weight == 50).count() as u64, spans / 1000);
    }
}
