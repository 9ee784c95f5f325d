//! What a person should be shown of waits.

use crate::{Selector, describe_nanos, own::OwnCode};
use sojourn_model::{Frame, Labels, Profile, ProfileKind, Stack, labels, notes};
use std::{cmp::Reverse, collections::BTreeMap};

const PARKED_TASKS: &str =
    "this is thread time, and a waiting goroutine or asyncio task blocks no thread; the type `tasks` has their waits";
const UNSEEN_TASKS: &str = "this is thread time; the waits of Node.js promises, Tokio tasks and Java virtual threads block no \
     thread, and aren't sampled";
const NO_TASKS: &str =
    "only goroutines and Python's asyncio tasks are sampled, and not the async tasks of Java, Node.js or Rust";
const GO_ONLY: &str = "only Go programs that import runtime/pprof have this profile (and Java has `alloc` with \
     --java-allocations); for any other program, use the type `growth`";

/// What a profile of threads' waits leaves out of the async runtimes that it has frames of.
fn notes_on_tasks(profile: &Profile) -> Vec<&'static str> {
    let has_sampled =
        |frame: &Frame| frame.file.as_ref().is_some_and(|file| file.ends_with(".go") || file.contains("/asyncio/"));
    let has_unseen =
        |frame: &Frame| ["uv_run", "tokio::runtime", "VirtualThread"].iter().any(|name| frame.name.contains(name));
    let notes = [(PARKED_TASKS, profile.frames().any(has_sampled)), (UNSEEN_TASKS, profile.frames().any(has_unseen))];
    notes.into_iter().filter(|&(_, applies)| applies).map(|(note, _)| note).collect()
}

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
    // First, as an idle thread may be all that shows a runtime.
    let of_kind = match profile.kind {
        ProfileKind::OffCpu | ProfileKind::Wall => notes_on_tasks(&profile),
        ProfileKind::Tasks if profile.is_empty() => vec![NO_TASKS],
        ProfileKind::Heap | ProfileKind::Alloc if profile.is_empty() => vec![GO_ONLY],
        _ => Vec::new(),
    };
    if matches!(profile.kind, ProfileKind::OffCpu | ProfileKind::Wakeups | ProfileKind::Tasks)
        && !selector.names(labels::IDLE)
    {
        let all = profile.total().weight;
        profile = profile.select(|labels| !is_idle(labels));
        if let idle @ 1.. = all - profile.total().weight {
            let note = format!(
                "{} of idle waits are left out (waits for work to arrive); to see them, select {{idle=\"true\"}}",
                describe_nanos(idle)
            );
            profile.notes.push(note.into());
        }
    }
    profile.notes.extend(of_kind.into_iter().map(Into::into));
    profile.notes = notes::distinct(&profile.notes);
    profile
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_note_on_tasks_is_only_for_programs_that_have_them() {
        let notes = |stack| {
            let waits = crate::testing::profile(ProfileKind::Wall, &[("reason=poll idle=true", stack, 1.0)]);
            for_people(waits, &Selector::default()).notes
        };
        assert_eq!(notes("main epoll_wait"), []);
        assert_eq!(notes("run_forever@/lib/asyncio/base_events.py:1 epoll_wait"), [PARKED_TASKS.into()]);
        assert_eq!(notes("runtime.mstart@/go/src/runtime/proc.go:1 futex"), [PARKED_TASKS.into()]);
        assert_eq!(notes("main uv_run epoll_wait"), [UNSEEN_TASKS.into()]);
    }
}
