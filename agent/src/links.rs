//! The parts of a window's stacks that lie within spans.
//!
//! They are kept beside the stacks, which hold all of the time. So when spans are too many, only links are lost.

use crate::raw::{Owner, Waited, What};
use foldhash::HashMap;
use sojourn_model::{Awaited, Link, Value, link};

/// A window has room for so many linked stacks. A deeper one than `USUAL_DEPTH` counts as several.
const MAX_LINKED: usize = 8192;
const USUAL_DEPTH: usize = 128;

/// The span that a thread was in.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Mark {
    pub link: Link,
    /// For a wait in the run queue, the one that it was woken from. If that was idle, the span is a stale one.
    pub after: Option<Waited>,
}

impl From<Link> for Mark {
    fn from(link: Link) -> Self {
        Self { link, after: None }
    }
}

type Parts = HashMap<Mark, Value>;

#[derive(Default)]
pub struct Links {
    by_owner: HashMap<Owner, HashMap<Box<[u32]>, Parts>>,
    cost: usize,
    lost: u64,
}

fn cost(stack: &[u32]) -> usize {
    stack.len().div_ceil(USUAL_DEPTH).max(1)
}

/// Names have the last word on that, and come later.
fn seems_idle(what: &What, mark: &Mark) -> bool {
    let own = if let What::Wait(waited) | What::Wakeup { waited, .. } = what { Some(waited) } else { None };
    own.into_iter().chain(&mark.after).any(|waited| waited.wait.idle || waited.awaited == Awaited::Request)
}

impl Links {
    pub fn add(&mut self, owner: Owner, stack: &[u32], mark: Mark, value: Value) {
        let parts = self.by_owner.entry(owner).or_default().entry(stack.into()).or_default();
        *parts.entry(mark).or_insert_with(|| {
            self.cost += cost(stack);
            Value::default()
        }) += value;
        if self.cost > 2 * MAX_LINKED {
            self.keep_heaviest();
        }
    }

    /// Those with the most time are the slow ones that somebody will look for.
    fn keep_heaviest(&mut self) {
        let all = self.by_owner.iter().flat_map(|(owner, stacks)| stacks.iter().map(move |stack| (&owner.what, stack)));
        let parts = all.flat_map(|(what, (stack, parts))| {
            let counts = move |mark: &Mark| !seems_idle(what, mark) && !matches!(what, What::Wakeup { .. });
            parts.iter().map(move |(mark, value)| (mark.link, if counts(mark) { value.weight } else { 0 }, cost(stack)))
        });
        let kept = link::heaviest(parts, MAX_LINKED);
        self.by_owner.retain(|owner, stacks| {
            stacks.retain(|stack, parts| {
                for (mark, _) in parts.extract_if(|mark, _| !kept.contains(&mark.link)) {
                    self.cost -= cost(stack);
                    self.lost += u64::from(!seems_idle(&owner.what, &mark));
                }
                parts.shrink_to_fit();
                !parts.is_empty()
            });
            !stacks.is_empty()
        });
    }

    pub fn values_mut(&mut self, owner: &Owner) -> impl Iterator<Item = &mut Value> {
        self.by_owner.get_mut(owner).into_iter().flat_map(|stacks| stacks.values_mut()).flat_map(Parts::values_mut)
    }

    /// Gives how many stacks have lost their link.
    pub fn close(&mut self) -> u64 {
        if self.cost > MAX_LINKED {
            self.keep_heaviest();
        }
        self.lost
    }

    /// Divides a stack's value among its spans, and what lies outside them.
    pub fn divide(&self, owner: &Owner, stack: &[u32], mut rest: Value) -> impl Iterator<Item = (Option<Mark>, Value)> {
        let parts = self.by_owner.get(owner).and_then(|stacks| stacks.get(stack));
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
    use crate::raw::Threads;
    use sojourn_model::{Reason, Wait};

    #[test]
    fn too_many_spans_cost_the_lightest_their_links_and_no_time() {
        let owner = |what| Owner { threads: Threads::NOBODY, what };
        let mark = |span: u64| Mark::from(Link { trace_id: [1; 16], span_id: span.to_be_bytes() });
        let (mut links, mut all, spans) = (Links::default(), Value::default(), 5 * MAX_LINKED as u64);
        let idle = What::Wait(Wait { reason: Reason::Poll, idle: true }.into());
        for span in 1..=spans {
            let value = Value { samples: 1, weight: if span % 1000 == 0 { 50 } else { 1 } };
            links.add(owner(What::Cpu), &[1, 2], mark(span), value);
            links.add(owner(idle.clone()), &[3], mark(spans + span), Value { samples: 0, weight: 1000 });
            all += value;
            assert!(links.cost <= 2 * MAX_LINKED);
        }
        assert_eq!(links.close(), spans - MAX_LINKED as u64);
        let (cpu, mut sum) = (owner(What::Cpu), Value::default());
        let parts = Vec::from_iter(links.divide(&cpu, &[1, 2], all));
        parts.iter().for_each(|&(_, value)| sum += value);
        assert_eq!((sum, parts.len()), (all, MAX_LINKED + 1));
        assert_eq!(parts.iter().filter(|(_, value)| value.weight == 50).count() as u64, spans / 1000);
    }
}
