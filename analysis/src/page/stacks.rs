//! The page's two ways to thin a profile: without its idle waits, and with only the user's own functions.

use crate::{Selector, own::OwnCode, waits};
use sojourn_model::{Frame, FrameId, Profile, ProfileKind, Stack, labels};

/// As [`waits::for_people`], but the idle time that is left out comes as a number and not as a note on selectors, since
/// the page has a checkbox for it.
pub fn choose_idle(profile: Profile, shows_idle: bool) -> (Profile, u64) {
    let profile = waits::for_people(profile, &Selector::default().and(labels::IDLE, "true"));
    if shows_idle || !matches!(profile.kind, ProfileKind::OffCpu | ProfileKind::Wakeups | ProfileKind::Tasks) {
        return (profile, 0);
    }
    let all = profile.total().weight;
    let rest = profile.into_selected(|labels| !waits::is_idle(labels));
    let idle = all - rest.total().weight;
    (rest, idle)
}

/// The place of the frame that parts a waker's stack, which comes first, from the waiter's.
pub(super) fn waker_marker(profile: &Profile, stack: &Stack) -> Option<usize> {
    let is_marker = |frame: &Frame| frame.binary.is_none() && frame.name.starts_with(Frame::WOKEN_BY);
    stack.frames.iter().position(|&id| is_marker(profile.frame(id)))
}

/// The own functions among some of a stack's frames, innermost first. `service` is the label that names their service.
pub(super) fn own_frames(code: &OwnCode<'_>, stack: &Stack, frames: &[FrameId], service: &str) -> Vec<FrameId> {
    code.functions(frames, stack.labels.get(service).unwrap_or_default()).into_iter().map(|at| frames[at]).collect()
}

fn fold_stack(profile: &Profile, code: &OwnCode<'_>, stack: &Stack) -> Vec<FrameId> {
    let mut kept = match waker_marker(profile, stack) {
        Some(at) => [
            own_frames(code, stack, &stack.frames[..at], labels::WAKER_SERVICE),
            vec![stack.frames[at]],
            own_frames(code, stack, &stack.frames[at + 1..], labels::SERVICE_NAME),
        ]
        .concat(),
        None => code.fold(stack),
    };
    let cut = stack.frames.last().filter(|&&root| &*profile.frame(root).name == Frame::TRUNCATED);
    kept.extend(cut.filter(|&root| kept.last() != Some(root)));
    kept
}

/// Folds runtime, library and kernel frames into the user's functions. A cut stack stays marked, and a wakeup keeps
/// both of its sides.
pub fn fold_to_own_code(profile: &Profile) -> Profile {
    let code = OwnCode::new(profile);
    let fold = |(stack, value)| (stack, fold_stack(profile, &code, stack), value);
    let stacks: Vec<_> = profile.stacks().map(fold).collect();
    let mut folded = profile.emptied();
    folded.copy_from(profile, stacks.iter().map(|(stack, frames, value)| (stack.labels.clone(), &frames[..], *value)));
    folded
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{folded, testing::profile};

    #[test]
    fn folding_keeps_the_markers_of_a_cut_stack_and_of_a_wakeup() {
        let library = "wait@/usr/lib/python3.11/threading.py";
        let stacks = [
            format!("[truncated] take@a.py {library}"),
            format!("take@a.py {library} [woken_by_b] give@b.py {library}"),
        ];
        let rows = stacks.each_ref().map(|stack| ("service_name=a", &**stack, 1e-9));
        let text = folded::write(&fold_to_own_code(&profile(ProfileKind::Wakeups, &rows)));
        assert_eq!(text, "a;[truncated];take 1\na;take;[woken by b];give 1\n");
    }

    #[test]
    fn idle_time_is_left_out_of_waits_but_not_of_wall_time() {
        let rows = [("reason=poll idle=true", "rest", 3e-9), ("reason=lock", "take", 1e-9)];
        let totals = |kind, shows_idle| {
            let (shown, idle) = choose_idle(profile(kind, &rows), shows_idle);
            (shown.total().weight, idle, shown.notes.iter().any(|note| note.contains("idle=")))
        };
        assert_eq!(totals(ProfileKind::OffCpu, false), (1, 3, false));
        assert_eq!(totals(ProfileKind::OffCpu, true), (4, 0, false));
        assert_eq!(totals(ProfileKind::Wall, false), (4, 0, false));
    }
}
