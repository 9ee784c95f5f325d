//! What a person should be shown of waits.

use crate::{Selector, describe_nanos, own::OwnCode};
use sojourn_model::{Frame, Labels, Profile, ProfileKind, Stack, labels};
use std::{cmp::Reverse, collections::BTreeMap};

const PARKED_TASKS: &str =
    "this is the time of threads: a parked goroutine or async task blocks none, and is in the type `tasks`";

const UNSEEN_TASKS: &str = "only goroutines and asyncio's tasks are seen, and not those of Java, Node.js or Rust";
const GO_ONLY: &str = "only Go programs that link runtime/pprof keep this profile, and Java has `alloc` on request; the type `growth` serves all others";

pub(crate) fn is_idle(labels: &Labels) -> bool {
    labels.get(labels::IDLE) == Some("true")
}

/// Such as `lock`, or `idle: poll`.
pub(crate) fn state(labels: &Labels) -> String {
    let reason = labels.get(labels::REASON).unwrap_or("on CPU");
    if is_idle(labels) { format!("idle: {reason}") } else { reason.into() }
}

/// The time of each description that `describe` gives, longest first.
pub(crate) fn ranked<'a, T: Ord>(profile: &'a Profile, describe: impl Fn(&'a Stack) -> T) -> Vec<(T, u64)> {
    let mut sums = BTreeMap::<T, u64>::new();
    for (stack, value) in profile.stacks() {
        let sum = sums.entry(describe(stack)).or_default();
        *sum = sum.saturating_add(value.weight);
    }
    let mut sums: Vec<_> = sums.into_iter().collect();
    sums.sort_by_key(|&(_, nanos)| Reverse(nanos));
    sums
}

/// The time of each state, longest first. Empty for a profile without waits.
pub(crate) fn by_state(profile: &Profile) -> Vec<(String, u64)> {
    if !matches!(profile.kind, ProfileKind::OffCpu | ProfileKind::Wall | ProfileKind::Tasks) {
        return Vec::new();
    }
    ranked(profile, |stack| state_of_stack(profile, stack))
}

pub(crate) fn state_of_stack(profile: &Profile, stack: &Stack) -> String {
    match stack.frames.first().map(|&id| &*profile.frame(id).name) {
        Some(name @ (Frame::STEAL | Frame::INTERRUPT)) => name.trim_matches(['[', ']']).into(),
        _ => state(&stack.labels),
    }
}

/// The time of each state and the function of the program's own that waited, longest first.
pub(crate) fn by_function(profile: &Profile) -> Vec<((String, &str), u64)> {
    let code = OwnCode::new(profile);
    ranked(profile, |stack| {
        (state(&stack.labels), code.fold(stack).first().map_or(Frame::UNKNOWN, |&id| &*profile.frame(id).name))
    })
}

/// For a table or a flame graph. Idle waits would bury the others, so unless `selector` speaks of them they are left
/// out of all but wall time.
pub fn for_people(mut profile: Profile, selector: &Selector) -> Profile {
    if matches!(profile.kind, ProfileKind::OffCpu | ProfileKind::Wakeups | ProfileKind::Tasks)
        && !selector.names(labels::IDLE)
    {
        let all = profile.total().weight;
        profile = profile.select(|labels| !is_idle(labels));
        if let idle @ 1.. = all - profile.total().weight {
            let note =
                format!("{} of idle waits are left out; select them with {{idle=\"true\"}}", describe_nanos(idle));
            profile.notes.push(note.into());
        }
    }
    let note = match profile.kind {
        ProfileKind::OffCpu | ProfileKind::Wall => Some(PARKED_TASKS),
        ProfileKind::Tasks => Some(UNSEEN_TASKS),
        ProfileKind::Heap | ProfileKind::Alloc if profile.is_empty() => Some(GO_ONLY),
        _ => None,
    };
    profile.notes.extend(note.map(Into::into));
    profile
}
