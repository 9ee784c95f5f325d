//! Wall time: the ledger's exact totals, each shared out among the stacks that were sampled for it.

use crate::waits;
use foldhash::HashMap;
use sojourn_model::{Frame, FrameKind, Labels, Profile, ProfileKind, Stack, Value, labels};

/// The stored profiles that one of this kind is made from. Only the first must exist.
pub fn parts_of(kind: &ProfileKind) -> Vec<ProfileKind> {
    match kind {
        ProfileKind::Wall => vec![ProfileKind::Ledger, ProfileKind::OffCpu, ProfileKind::Cpu],
        stored => vec![stored.clone()],
    }
}

/// `rest` are the others of its [parts](parts_of), as far as they exist.
pub fn put_together(kind: &ProfileKind, first: Profile, rest: &[Profile]) -> Profile {
    if *kind == ProfileKind::Wall && first.kind == ProfileKind::Ledger { wall(&first, rest) } else { first }
}

/// What earned no stack in one window may have in another.
fn known_stacks(profile: &Profile) -> impl Iterator<Item = (&Stack, Value)> {
    profile
        .stacks()
        .filter(|(stack, _)| !matches!(*stack.frames, [only] if &*profile.frame(only).name == Frame::UNSAMPLED))
}

fn wall(ledger: &Profile, sampled: &[Profile]) -> Profile {
    let mut wall = Profile::new(ProfileKind::Wall);
    (wall.span, wall.gap_nanos) = (ledger.span, ledger.gap_nanos);
    for note in [ledger].into_iter().chain(sampled).flat_map(|profile| &profile.notes) {
        if !wall.notes.contains(note) {
            wall.notes.push(note.clone());
        }
    }
    // A wait's labels have its reason, so they tell the two profiles' stacks apart. A span may have kept its ids in
    // only one of the parts, so those don't count, nor do the other labels that only stacks have.
    let mut totals = HashMap::<Labels, (u64, u64)>::default();
    for (stack, value) in ledger.stacks() {
        match stack.frames.first().map(|&id| &*ledger.frame(id).name) {
            Some(name @ (Frame::STEAL | Frame::INTERRUPT)) => wall.add_marked(stack.labels.clone(), name, value.weight),
            _ => {
                let (exact, _) = totals.entry(stack.labels.as_in_ledger()).or_default();
                *exact = exact.saturating_add(value.weight);
            }
        }
    }
    for (stack, value) in sampled.iter().flat_map(known_stacks) {
        totals
            .entry(stack.labels.as_in_ledger())
            .and_modify(|(_, sampled)| *sampled = sampled.saturating_add(value.weight));
    }

    let leaf = |wall: &mut Profile, labels: &Labels| {
        let waits = labels.get(labels::REASON).is_some();
        waits.then(|| wall.intern(Frame::named(format!("[{}]", waits::state(labels)), FrameKind::User)))
    };
    for profile in sampled {
        let ids: Vec<_> = profile.frames().map(|frame| wall.intern(frame.clone())).collect();
        for (stack, value) in known_stacks(profile) {
            let Some(&(exact, sampled @ 1..)) = totals.get(&stack.labels.as_in_ledger()) else { continue };
            let weight = (u128::from(exact) * u128::from(value.weight) / u128::from(sampled)) as u64;
            let frames: Vec<_> = leaf(&mut wall, &stack.labels)
                .into_iter()
                .chain(stack.frames.iter().map(|id| ids[id.index()]))
                .collect();
            wall.add(stack.labels.clone(), frames, Value { samples: 0, weight });
        }
    }
    for (labels, (weight, _)) in totals.into_iter().filter(|&(_, (_, sampled))| sampled == 0) {
        let unsampled = wall.intern(Frame::named(Frame::UNSAMPLED, FrameKind::User));
        let frames: Vec<_> = leaf(&mut wall, &labels).into_iter().chain([unsampled]).collect();
        wall.add(labels, frames, Value { samples: 0, weight });
    }
    wall
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::folded;

    fn profile(kind: ProfileKind, stacks: &[(&str, &str, &str, u64)]) -> Profile {
        let mut profile = Profile::new(kind);
        for &(thread, reason, frame, weight) in stacks {
            profile.add_marked(
                Labels::from_iter([(labels::THREAD_NAME, thread), (labels::REASON, reason)]),
                frame,
                weight,
            );
        }
        profile
    }

    #[test]
    fn stacks_give_the_shares_and_the_ledger_gives_the_totals() {
        let entries = [
            ("a", "", Frame::ON_CPU, 90),
            ("a", "", Frame::STEAL, 4),
            ("a", "lock", Frame::OFF_CPU, 50),
            ("b", "disk", Frame::OFF_CPU, 7),
        ];
        let sampled = [
            profile(ProfileKind::OffCpu, &[("a", "lock", "take", 60)]),
            profile(ProfileKind::Cpu, &[("a", "", "f", 20), ("a", "", "g", 10), ("[interrupt]", "", "irq", 10)]),
        ];
        let wall = put_together(&ProfileKind::Wall, profile(ProfileKind::Ledger, &entries), &sampled);
        assert_eq!(folded::write(&wall), "a;[steal] 4\na;f 60\na;g 30\na;take;[lock] 50\nb;[unsampled];[disk] 7\n");
    }
}
