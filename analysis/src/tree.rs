//! Call trees: from callers down to what they call, or from functions up to their callers.

use crate::{describe_symbol, header::Header};
use foldhash::HashMap;
use sojourn_model::{FrameId, FrameKind, Profile};
use std::{cmp::Reverse, fmt, ops::Range};

/// What a tree starts from, in perf's words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Caller,
    Callee,
}

/// Deeper branches aren't indented further, so that the text stays linear in the tree's size.
const MAX_INDENT: usize = 200;

/// Its name, and whether it is the kernel's.
type Function<'a> = (&'a str, bool);

/// A stack on its way through the tree.
struct Walk<'a> {
    /// Those that are still to come.
    frames: &'a [FrameId],
    weight: u64,
    /// The place of the branch that it takes next.
    branch: u32,
}

struct Node<'a> {
    function: Function<'a>,
    weight: u64,
    /// Those that pass through it.
    walks: Range<usize>,
}

/// It is made as it is written, a node at a time. So it takes memory for each stack, and none for a branch that is left out.
pub struct Tree<'a> {
    profile: &'a Profile,
    order: Order,
    min_share: f64,
    symbols: &'a [String],
}

impl<'a> Tree<'a> {
    /// With `symbols`, those are the roots. A stack counts once under each, and direct recursion is one frame.
    pub fn new(profile: &'a Profile, order: Order, min_share: f64, symbols: &'a [String]) -> Self {
        Self { profile, order, min_share, symbols }
    }

    fn next(&self, walk: &Walk<'a>) -> Option<Function<'a>> {
        let frame =
            self.profile.frame(*if self.order == Order::Caller { walk.frames.last() } else { walk.frames.first() }?);
        Some((&frame.name, frame.kind == FrameKind::Kernel))
    }

    fn skip_while(&self, walk: &mut Walk<'a>, skips: impl Fn(Function<'a>) -> bool) {
        while self.next(walk).is_some_and(&skips) {
            _ = if self.order == Order::Caller { walk.frames.split_off_last() } else { walk.frames.split_off_first() };
        }
    }

    fn walks(&self) -> Vec<Walk<'a>> {
        let all = || {
            self.profile.stacks().map(|(stack, value)| Walk { frames: &stack.frames, weight: value.weight, branch: 0 })
        };
        let from = |symbol: &'a String| {
            all().map(move |mut walk| {
                self.skip_while(&mut walk, |(name, _)| name != symbol);
                walk
            })
        };
        if self.symbols.is_empty() { all().collect() } else { self.symbols.iter().flat_map(from).collect() }
    }

    /// Those that weigh at least `least`, the heaviest first. It sorts the walks of `range` by them.
    fn branches(&self, walks: &mut [Walk<'a>], range: Range<usize>, least: f64) -> Vec<Node<'a>> {
        let (mut start, walks) = (range.start, &mut walks[range]);
        let mut sums = HashMap::<Function, (u64, usize)>::default();
        for (function, walk) in walks.iter().filter_map(|walk| Some((self.next(walk)?, walk))) {
            let (weight, count) = sums.entry(function).or_default();
            (*weight, *count) = (weight.saturating_add(walk.weight), *count + 1);
        }
        let mut kept: Vec<_> = sums.into_iter().filter(|(_, (weight, _))| *weight as f64 >= least).collect();
        kept.sort_by_key(|&(function, (weight, _))| (Reverse(weight), function));
        let places: HashMap<_, _> = kept.iter().map(|(function, _)| *function).zip(0..).collect();
        for walk in &mut *walks {
            walk.branch = self.next(walk).and_then(|function| places.get(&function).copied()).unwrap_or(u32::MAX);
        }
        walks.sort_unstable_by_key(|walk| walk.branch);
        let node = |(function, (weight, count))| {
            start += count;
            Node { function, weight, walks: start - count..start }
        };
        kept.into_iter().map(node).collect()
    }
}

impl fmt::Display for Tree<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        Header(self.profile).fmt(out)?;
        let (total, shows_own) = (self.profile.total().weight as f64, self.order == Order::Caller);
        let share = |weight: u64| format!("{:8.2}%", 100.0 * weight as f64 / total);
        let heading = if shows_own {
            " Children     Self  Function, and what it calls"
        } else {
            "    Share  Function, and its callers"
        };
        writeln!(out, "# Branches below {}% are left out\n#\n#{heading}", 100.0 * self.min_share)?;
        let (mut walks, least) = (self.walks(), self.min_share * total);
        let all = 0..walks.len();
        // Each is a node, with its own prefix and that of its branches.
        let roots = self.branches(&mut walks, all, least).into_iter().rev();
        let mut pending: Vec<_> = roots.map(|root| (root, String::new(), "   ".to_owned())).collect();
        while let Some((Node { function, weight, walks: range }, prefix, indent)) = pending.pop() {
            walks[range.clone()].iter_mut().for_each(|walk| self.skip_while(walk, |next| next == function));
            let ended = walks[range.clone()].iter().filter(|walk| walk.frames.is_empty());
            let own = if shows_own {
                share(ended.fold(0, |sum, walk| walk.weight.saturating_add(sum)))
            } else {
                String::new()
            };
            writeln!(out, " {}{own}  {prefix}{}", share(weight), describe_symbol(function.0, function.1))?;
            let branches = self.branches(&mut walks, range, least);
            let is_chain = branches.len() == 1 || indent.chars().count() > MAX_INDENT;
            for (nth, branch) in branches.into_iter().rev().enumerate() {
                // As in perf, a chain without a fork stays in one column.
                let (own, below) = match nth {
                    _ if is_chain => ("", ""),
                    0 => ("└─ ", "   "),
                    _ => ("├─ ", "│  "),
                };
                pending.push((branch, format!("{indent}{own}"), format!("{indent}{below}")));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree(order: Order, min_share: f64, symbols: &[&str]) -> String {
        let profile =
            crate::folded::read(b"main 10\nmain;handle;parse;parse 60\nmain;handle;write_[k] 29\nmain;parse 1")
                .unwrap();
        let symbols: Vec<_> = symbols.iter().map(ToString::to_string).collect();
        let text = Tree::new(&profile, order, min_share, &symbols).to_string();
        text.lines().filter(|line| !line.starts_with('#')).flat_map(|line| ["\n", line]).collect()
    }

    #[test]
    fn callers_lead_down_and_small_branches_are_left_out() {
        let expected = "
   100.00%   10.00%  [.] main
    89.00%    0.00%     [.] handle
    60.00%   60.00%     ├─ [.] parse
    29.00%   29.00%     └─ [k] write";
        assert_eq!(tree(Order::Caller, 0.02, &[]), expected);
    }

    #[test]
    fn a_function_leads_up_to_its_callers_and_counts_once() {
        let expected = "
    61.00%  [.] parse
    60.00%     ├─ [.] handle
    60.00%     │  [.] main
     1.00%     └─ [.] main";
        assert_eq!(tree(Order::Callee, 0.0, &["parse"]), expected);
    }
}
