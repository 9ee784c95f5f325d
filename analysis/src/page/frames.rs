//! A flame graph as flat lists, which are quick to send, to parse and to draw.

use super::has_reasons;
use crate::{folded, waits};
use foldhash::{HashMap, HashSet};
use serde::Serialize;
use sojourn_model::{Frame, FrameId, FrameKind, Profile, Stack, labels};
use std::ops::Range;

/// Stands for the calls that a graph has no room for.
const JOINED: &str = "[joined frames]";
const LIMITS: Limits = Limits { nodes: 500_000, name_bytes: 8 << 20, depth: 2048 };

#[derive(Clone, Copy)]
struct Limits {
    nodes: usize,
    name_bytes: usize,
    depth: u16,
}

/// What decides a frame's colour.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Kind {
    Program,
    Kernel,
    /// A service, a thread, or the root.
    Owner,
    Marker,
    /// Why the stacks below it wait.
    Reason,
}

type Name<'a> = (&'a str, Kind);
const ROOT: Name<'_> = ("all", Kind::Owner);

fn name_of(frame: &Frame) -> Name<'_> {
    let is_marker = frame.binary.is_none() && frame.name.starts_with('[') && frame.name.ends_with(']');
    match frame.kind {
        FrameKind::Kernel => (&frame.name, Kind::Kernel),
        _ => (&frame.name, if is_marker { Kind::Marker } else { Kind::Program }),
    }
}

/// Each node comes before its children, and those are sorted by name. The first node is the root.
#[derive(Debug, Default, Serialize)]
pub struct Frames {
    names: Vec<Box<str>>,
    /// For each name.
    kinds: Vec<u8>,
    /// For each node, an index of `names`.
    name: Vec<u32>,
    depth: Vec<u16>,
    /// For each profile, each node's weight with its children.
    weights: Vec<Vec<u64>>,
    /// What a reader must know if some frames were joined.
    #[serde(skip)]
    pub note: Option<String>,
}

/// One stack of one profile. Its names are ranks in the sorted list of all names.
struct Path<'a> {
    owners: [Option<u32>; 3],
    frames: &'a [FrameId],
    ranks: &'a [u32],
    side: usize,
    weight: u64,
}

impl Path<'_> {
    /// Outermost first.
    fn names(&self) -> impl Iterator<Item = u32> {
        self.owners.into_iter().flatten().chain(self.frames.iter().rev().map(|id| self.ranks[id.index()]))
    }

    fn name_at(&self, nth: usize) -> Option<u32> {
        let mut owners = self.owners.into_iter().flatten();
        match nth.checked_sub(owners.clone().count()) {
            None => owners.nth(nth),
            Some(nth) => self.frames.iter().nth_back(nth).map(|id| self.ranks[id.index()]),
        }
    }
}

/// A node that waits for its turn, with the paths that pass through it.
struct Pending<const N: usize> {
    rank: u32,
    depth: u16,
    paths: Range<usize>,
    weights: [u64; N],
}

fn add_up<const N: usize>(start: [u64; N], paths: &[Path<'_>]) -> [u64; N] {
    paths.iter().fold(start, |mut sums, path| {
        sums[path.side] = sums[path.side].saturating_add(path.weight);
        sums
    })
}

fn sum<const N: usize>(weights: [u64; N]) -> u64 {
    weights.into_iter().fold(0, u64::saturating_add)
}

impl Frames {
    /// Of one profile, or of two to compare. A stack begins with its service if services differ, then its thread, and then
    /// the reason of its wait.
    pub fn new<const N: usize>(profiles: [&Profile; N]) -> Self {
        Self::within(profiles, LIMITS)
    }

    fn within<const N: usize>(profiles: [&Profile; N], limits: Limits) -> Self {
        let stacks = || {
            let of_one = |side: usize| profiles[side].stacks().map(move |(stack, value)| (side, stack, value.weight));
            (0..N).flat_map(of_one).filter(|&(.., weight)| weight > 0)
        };
        let mut services = stacks().map(|(_, stack, _)| stack.labels.get(labels::SERVICE_NAME));
        let first = services.next();
        let shows_services = services.any(|service| Some(service) != first);
        let reason = |side: usize, stack: &Stack| {
            has_reasons(profiles[side]).then(|| format!("[{}]", waits::state_of_stack(profiles[side], stack)))
        };
        let reasons: HashSet<_> = stacks().filter_map(|(side, stack, _)| reason(side, stack)).collect();
        let owners = |its| {
            let thread = folded::command(its).filter(|_| !shows_services || its.get(labels::THREAD_NAME).is_some());
            let service = its.get(labels::SERVICE_NAME).filter(|_| shows_services);
            [service, thread].map(|name| name.map(|name| (name, Kind::Owner)))
        };

        let mut names = HashSet::from_iter([ROOT, (JOINED, Kind::Marker)]);
        names.extend(profiles.iter().flat_map(|profile| profile.frames().map(name_of)));
        names.extend(stacks().flat_map(|(_, stack, _)| owners(&stack.labels)).flatten());
        names.extend(reasons.iter().map(|name| (&**name, Kind::Reason)));
        let mut names: Vec<Name<'_>> = names.into_iter().collect();
        names.sort_unstable();
        let rank = |name: Name<'_>| names.partition_point(|&other| other < name) as u32;
        let ranks = profiles.map(|profile| profile.frames().map(name_of).map(rank).collect::<Vec<_>>());
        let paths = stacks().map(|(side, stack, weight)| {
            let [service, thread] = owners(&stack.labels).map(|name| name.map(rank));
            let owners = [service, thread, reason(side, stack).map(|name| rank((&name, Kind::Reason)))];
            Path { owners, frames: &stack.frames, ranks: &ranks[side], side, weight }
        });
        let mut paths: Vec<_> = paths.collect();
        paths.sort_unstable_by(|a, b| a.names().cmp(b.names()));

        let tree =
            Tree { names: &names, paths: &paths, root: rank(ROOT), joined: rank((JOINED, Kind::Marker)), limits };
        let total = sum(add_up([0; N], &paths));
        let mut least = 0;
        loop {
            if let Some(mut frames) = tree.lay_out::<N>(least) {
                let share = 100.0 * least as f64 / total as f64;
                let narrow = if least > 0 { format!("narrower than {share:.4}% or ") } else { String::new() };
                frames.note = frames.names.iter().any(|name| &**name == JOINED).then(|| {
                    format!(
                        "frames {narrow}deeper than {} are drawn as {JOINED}; the table still counts them by name",
                        limits.depth
                    )
                });
                return frames;
            }
            least = least.saturating_add(least / 2 + 1).max(total >> 20);
        }
    }
}

struct Tree<'a> {
    names: &'a [Name<'a>],
    /// Sorted.
    paths: &'a [Path<'a>],
    root: u32,
    joined: u32,
    limits: Limits,
}

impl Tree<'_> {
    /// Joins the children of a node that weigh `least` or less. `None` if the graph passes a limit even so.
    fn lay_out<const N: usize>(&self, least: u64) -> Option<Frames> {
        let mut frames = Frames { weights: vec![Vec::new(); N], ..Frames::default() };
        let (mut indices, mut name_bytes) = (HashMap::<u32, u32>::default(), 0);
        let weights = add_up([0; N], self.paths);
        let mut pending = vec![Pending { rank: self.root, depth: 0, paths: 0..self.paths.len(), weights }];
        while let Some(Pending { rank, depth, paths, weights }) = pending.pop() {
            frames.name.push(*indices.entry(rank).or_insert_with(|| {
                let (name, kind) = self.names[rank as usize];
                name_bytes += name.len();
                frames.names.push(name.into());
                frames.kinds.push(kind as u8);
                frames.names.len() as u32 - 1
            }));
            frames.depth.push(depth);
            frames.weights.iter_mut().zip(weights).for_each(|(list, weight)| list.push(weight));
            if frames.name.len() > self.limits.nodes || name_bytes > self.limits.name_bytes {
                return None;
            }

            let (first, mut start, mut joined) = (pending.len(), paths.start, [0; N]);
            let child = |path: &Path<'_>| path.name_at(depth.into());
            for group in self.paths[paths].chunk_by(|a, b| child(a) == child(b)) {
                let (paths, weights) = (start..start + group.len(), add_up([0; N], group));
                start = paths.end;
                match child(&group[0]) {
                    None => {}
                    Some(_) if sum(weights) <= least || depth >= self.limits.depth => joined = add_up(joined, group),
                    Some(rank) => pending.push(Pending { rank, depth: depth + 1, paths, weights }),
                }
            }
            if sum(joined) > 0 {
                pending.push(Pending { rank: self.joined, depth: depth + 1, paths: 0..0, weights: joined });
            }
            pending[first..].reverse();
        }
        Some(frames)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use sojourn_model::{Labels, ProfileKind};

    fn read(stacks: &str) -> Profile {
        folded::read(stacks.as_bytes()).unwrap()
    }

    /// Each node's own weight in one profile, as folded stacks.
    fn fold(frames: &Frames, side: usize) -> String {
        let (mut path, mut lines) = (Vec::<usize>::new(), Vec::<(String, u64)>::new());
        for (node, &weight) in frames.weights[side].iter().enumerate() {
            path.truncate(frames.depth[node].into());
            if let Some(&parent) = path.last() {
                lines[parent].1 -= weight;
            }
            path.push(node);
            let names: Vec<_> = path[1..].iter().map(|&node| &*frames.names[frames.name[node] as usize]).collect();
            lines.push((names.join(";"), weight));
        }
        lines.sort();
        lines.iter().filter(|(_, own)| *own > 0).map(|(stack, own)| format!("{stack} {own}\n")).collect()
    }

    #[test]
    fn services_head_the_stacks_only_where_they_differ() {
        let mut profile = Profile::new(ProfileKind::Cpu);
        let labels = |service| Labels::from_iter([(labels::SERVICE_NAME, service), (labels::THREAD_NAME, "worker")]);
        profile.add_marked(labels("shop"), "f", 1);
        assert_eq!(fold(&Frames::new([&profile]), 0), "worker;f 1\n");
        profile.add_marked(labels("bank"), "f", 2);
        assert_eq!(fold(&Frames::new([&profile]), 0), "bank;worker;f 2\nshop;worker;f 1\n");
    }

    #[test]
    fn a_wait_begins_with_its_reason() {
        let rows = [("thread_name=t reason=lock", "f", 1e-9), ("thread_name=t reason=poll idle=true", "f", 2e-9)];
        let waits = crate::testing::profile(ProfileKind::OffCpu, &rows);
        assert_eq!(fold(&Frames::new([&waits]), 0), "t;[idle: poll];f 2\nt;[lock];f 1\n");
    }

    #[test]
    fn past_a_limit_the_narrowest_and_deepest_frames_are_joined_and_that_is_said() {
        let profile = read("main;a 1\nmain;b 1\nmain;c 1\nmain;hot;inner 90");
        assert_eq!(Frames::new([&profile]).note, None);
        let few = Frames::within([&profile], Limits { nodes: 5, ..LIMITS });
        assert_eq!(fold(&few, 0), "main;[joined frames] 3\nmain;hot;inner 90\n");
        assert!(few.note.unwrap().contains("narrower than 1.0753%"));
        let shallow = Frames::within([&profile], Limits { depth: 1, ..LIMITS });
        assert_eq!(fold(&shallow, 0), "main;[joined frames] 93\n");
    }

    #[test]
    fn weights_that_overflow_still_give_a_graph() {
        let profile = read(&format!("a;b;c {0}\nd;e;f {0}", u64::MAX));
        assert_eq!(Frames::within([&profile], Limits { nodes: 2, ..LIMITS }).weights, [[u64::MAX; 2]]);
    }

    fn stacks() -> impl Strategy<Value = String> {
        let lines = proptest::collection::btree_map("([a-c];){0,5}[a-c]", 1..1000u64, 0..30);
        lines.prop_map(|lines| lines.iter().map(|(stack, weight)| format!("{stack} {weight}\n")).collect())
    }

    proptest! {
        #[test]
        fn both_profiles_read_back_from_their_graph(before in stacks(), after in stacks()) {
            let frames = Frames::new([&read(&before), &read(&after)]);
            prop_assert_eq!([fold(&frames, 0), fold(&frames, 1)], [before, after]);
        }

        #[test]
        fn a_limit_holds_and_loses_no_weight(stacks in stacks(), nodes in 2..20usize) {
            let profile = read(&stacks);
            let frames = Frames::within([&profile], Limits { nodes, ..LIMITS });
            prop_assert!(frames.name.len() <= nodes);
            prop_assert_eq!(read(&fold(&frames, 0)).total(), profile.total());
        }
    }
}
