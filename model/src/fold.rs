//! Bounds a profile by folding its rare stacks into their callers. No weight is lost, and none changes its labels.
//!
//! The stacks of each label set form a tree. A subtree that is too light goes to its parent, under a `[folded]` frame.
//! A function has a node of its own above its lines, so it keeps its time when only those are rare.

use crate::{Frame, FrameId, FrameKind, Labels, Profile, Value, labels};
use foldhash::HashMap;

pub const NOTE: &str = "there are too many distinct stacks, so rare stacks are folded into their callers and show as [folded]; \
     a shorter time range or a selector may keep more";

/// On a path: what follows is the line of a function's own time.
const SELF: u32 = u32::MAX;

/// One stack. Its path runs from the root, and has two steps for each frame: the function, and the line.
struct Leaf {
    labels: usize,
    path: Box<[u32]>,
    value: Value,
    /// How many steps it shares with the one before. `None` for the first of its labels.
    shared: Option<usize>,
}

struct Tree<'a> {
    /// Without offsets. Paths refer to these.
    frames: Profile,
    ids: Vec<FrameId>,
    /// Each with the weight that its threshold is a multiple of.
    labels: Vec<(&'a Labels, f64)>,
    /// In the order of their labels and paths.
    leaves: Vec<Leaf>,
}

impl<'a> Tree<'a> {
    fn of(profile: &'a Profile) -> Self {
        let (mut frames, mut ids) = (Profile::new(profile.kind.clone()), Vec::new());
        let mut intern = |frame: Frame| {
            let id = frames.intern(frame);
            ids.extend((id.index() == ids.len()).then_some(id));
            id.index() as u32
        };
        let steps = |frame: &Frame| [0, frame.line].map(|line| intern(Frame { offset: 0, line, ..frame.clone() }));
        let steps: Vec<_> = profile.frames().map(steps).collect();
        let (mut indices, mut leaves) =
            (HashMap::<&Labels, usize>::default(), Vec::with_capacity(profile.stacks().len()));
        for (stack, value) in profile.stacks() {
            let is_folded = stack.frames.first().is_some_and(|&id| &*profile.frame(id).name == Frame::FOLDED);
            let mut path = Vec::with_capacity(2 * stack.frames.len() + 1);
            stack.frames[is_folded.into()..].iter().rev().for_each(|id| path.extend(steps[id.index()]));
            if !is_folded && !path.is_empty() {
                path.insert(path.len() - 1, SELF);
            }
            let next = indices.len();
            leaves.push(Leaf {
                labels: *indices.entry(&stack.labels).or_insert(next),
                path: path.into(),
                value,
                shared: None,
            });
        }
        leaves.sort_unstable_by(|a, b| (a.labels, &a.path).cmp(&(b.labels, &b.path)));
        for nth in 1..leaves.len() {
            let (before, leaf) = (&leaves[nth - 1], &leaves[nth]);
            let common = || before.path.iter().zip(&leaf.path).take_while(|(a, b)| a == b).count();
            leaves[nth].shared = (before.labels == leaf.labels).then(common);
        }

        // Thresholds grow with the square root of a class's weight, so that a small service, or a short kind of wait,
        // keeps some stacks beside a large one.
        let mut sets = Vec::from_iter(indices);
        sets.sort_unstable_by_key(|&(_, index)| index);
        let class = |its: &'a Labels| [labels::SERVICE_NAME, labels::REASON, labels::IDLE].map(|name| its.get(name));
        let (classes, mut totals) =
            (Vec::from_iter(sets.iter().map(|(its, _)| class(its))), HashMap::<_, f64>::default());
        for run in leaves.chunk_by(|a, b| a.labels == b.labels) {
            *totals.entry(classes[run[0].labels]).or_default() +=
                run.iter().map(|it| it.value.weight as f64).sum::<f64>();
        }
        let labels = sets.into_iter().zip(&classes).map(|((its, _), class)| (its, totals[class].sqrt())).collect();
        Self { frames, ids, labels, leaves }
    }

    /// Calls `keep` for each node that stays: with a leaf below it, its depth, and what is left of its value.
    fn prune(&self, threshold: f64, mut keep: impl FnMut(&Leaf, usize, Value)) {
        let mut open = Vec::<(usize, Value)>::new();
        for (nth, leaf) in self.leaves.iter().enumerate() {
            match open.last_mut().filter(|(depth, _)| *depth == leaf.path.len()) {
                Some((_, value)) => *value += leaf.value,
                None => open.push((leaf.path.len(), leaf.value)),
            }
            let shared = self.leaves.get(nth + 1).and_then(|next| next.shared);
            while let Some((depth, value)) = open.pop_if(|(depth, _)| shared.is_none_or(|shared| *depth > shared)) {
                let parent = open.last().map_or(0, |(depth, _)| *depth).max(shared.unwrap_or(0));
                if depth == 0 || value.weight as f64 >= threshold * self.labels[leaf.labels].1 {
                    keep(leaf, depth, value);
                } else if let Some((_, sum)) = open.last_mut().filter(|(depth, _)| *depth == parent) {
                    *sum += value;
                } else {
                    open.push((parent, value));
                }
            }
        }
    }

    /// About the lowest at which no more than `most` nodes stay, besides the roots.
    fn threshold_for(&self, most: usize) -> f64 {
        let fits = |threshold| {
            let mut count = 0;
            self.prune(threshold, |_, depth, _| count += usize::from(depth > 0));
            count <= most
        };
        if fits(0.0) {
            return 0.0;
        }
        // As powers of two.
        let (mut low, mut high) = (-34.0, 34.0);
        for _ in 0..11 {
            let middle: f64 = (low + high) / 2.0;
            if fits(middle.exp2()) { high = middle } else { low = middle }
        }
        high.exp2()
    }
}

/// The same profile without its instructions' offsets, and with at most `most` stacks besides one for each label set.
pub fn to_at_most(profile: &Profile, most: usize) -> Profile {
    let (tree, mut folded) = (Tree::of(profile), profile.emptied());
    let (mut ids, mut marker) = (vec![None; tree.ids.len()], None);
    tree.prune(tree.threshold_for(most), |leaf, depth, value| {
        let (mut rest, mut stack, mut is_whole) = (&leaf.path[..depth], Vec::with_capacity(depth / 2 + 2), false);
        while let [function, tail @ ..] = rest {
            is_whole = tail.first() == Some(&SELF);
            let (&frame, tail) = tail[is_whole.into()..].split_first().unwrap_or((function, &[]));
            let shared = || folded.intern(tree.frames.shared_frame(tree.ids[frame as usize]).clone());
            stack.push(*ids[frame as usize].get_or_insert_with(shared));
            rest = tail;
        }
        if !is_whole {
            stack.push(*marker.get_or_insert_with(|| folded.intern(Frame::named(Frame::FOLDED, FrameKind::User))));
        }
        stack.reverse();
        folded.add(tree.labels[leaf.labels].0.clone(), stack, value);
    });
    if marker.is_some() && !folded.notes.iter().any(|note| **note == *NOTE) {
        folded.notes.push(NOTE.into());
    }
    folded
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ProfileKind;
    use proptest::{collection::vec, prelude::*};
    use std::collections::BTreeMap;

    /// Stacks are a service, and functions with their lines from the root.
    fn profile(stacks: impl IntoIterator<Item = (u8, Vec<(u8, u32)>, u64)>) -> Profile {
        let mut profile = Profile::new(ProfileKind::Cpu);
        for (service, calls, weight) in stacks {
            let frame = |&(name, line): &(u8, u32)| Frame { line, ..Frame::named(format!("f{name}"), FrameKind::User) };
            let frames: Vec<_> = calls.iter().rev().map(|call| profile.intern(frame(call))).collect();
            let labels = Labels::from_iter([(labels::SERVICE_NAME, format!("s{service}"))]);
            profile.add(labels, frames, Value { samples: 1, weight });
        }
        profile
    }

    /// The weight at and below each path of functions.
    fn inclusive(profile: &Profile) -> BTreeMap<String, u64> {
        let mut sums = BTreeMap::new();
        for (stack, value) in profile.stacks() {
            let mut path = String::new();
            for name in stack
                .labels
                .get(labels::SERVICE_NAME)
                .into_iter()
                .chain(stack.frames.iter().rev().map(|&id| &*profile.frame(id).name))
            {
                path.extend([name, ";"]);
                *sums.entry(path.clone()).or_default() += value.weight;
            }
        }
        sums
    }

    #[test]
    fn a_function_keeps_its_own_time_when_only_its_lines_are_rare_and_rare_callees_are_marked() {
        let lines = (1..=50).map(|line| (0, vec![(0, 1), (1, line)], 10));
        let callees = (10..60).map(|callee| (0, vec![(0, 1), (2, 7), (callee, 1)], 10));
        let folded = to_at_most(&profile(lines.chain(callees).chain([(1, vec![(3, 1)], 90)])), 5);
        let expected = [
            ("s0;", 1000),
            ("s0;f0;", 1000),
            ("s0;f0;f1;", 500),
            ("s0;f0;f2;", 500),
            ("s0;f0;f2;[folded];", 500),
            ("s1;", 90),
            ("s1;f3;", 90),
        ];
        assert_eq!(inclusive(&folded), expected.map(|(path, weight)| (path.into(), weight)).into());
        assert_eq!(folded.notes, [NOTE.into()]);
    }

    proptest! {
        #[test]
        fn no_weight_is_lost_or_given_to_a_path_that_lacked_it(
            stacks in vec((0..2u8, vec((0..3u8, 0..3u32), 1..5), 1..1u64 << 40), 0..60),
            most in 0..70usize,
        ) {
            let whole = profile(stacks);
            let folded = to_at_most(&to_at_most(&whole, 2 * most), most);
            let (before, after) = (inclusive(&whole), inclusive(&folded));
            prop_assert!(folded.stacks().len() <= most + 2);
            prop_assert_eq!((folded.total(), after.get("s0;")), (whole.total(), before.get("s0;")));
            for (path, weight) in after.iter().filter(|(path, _)| !path.ends_with("[folded];")) {
                prop_assert!(*weight <= before[path]);
            }
            prop_assert!(whole.stacks().len() > most || before == after);
        }
    }
}
