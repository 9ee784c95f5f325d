//! Who waited for whom, in a line for each pair.

use crate::{own::OwnCode, waits};
use sojourn_model::{Frame, FrameId, Profile, ProfileKind, Stack, labels};

const PAIRS: usize = 10;
const FUNCTIONS: usize = 3;

/// Such as ` in look_up < serve`.
fn place(profile: &Profile, code: &OwnCode<'_>, frames: &[FrameId], service: &str) -> String {
    let own = code.functions(frames, service).into_iter().take(FUNCTIONS);
    let names: Vec<_> = own.map(|at| &*profile.frame(frames[at]).name).collect();
    if names.is_empty() { String::new() } else { format!(" in {}", names.join(" < ")) }
}

fn describe(profile: &Profile, code: &OwnCode<'_>, stack: &Stack) -> Option<String> {
    let is_marker = |frame: &Frame| frame.binary.is_none() && frame.name.starts_with(Frame::WOKEN_BY);
    let at = stack.frames.iter().position(|&id| is_marker(profile.frame(id)))?;
    let (service, state) = (stack.labels.get(labels::SERVICE_NAME)?, waits::state(&stack.labels));
    let waker = profile.frame(stack.frames[at]).name.trim_matches(['[', ']']);
    let waited = place(profile, code, &stack.frames[at..], service);
    let woke = place(profile, code, &stack.frames[..at], stack.labels.get(labels::WAKER_SERVICE).unwrap_or_default());
    Some(format!("{state}: {service}{waited}, {waker}{woke}"))
}

/// The pairs with the most time, longest first. Empty for any other profile than one of wakeups.
pub(crate) fn pairs(profile: &Profile) -> Vec<(String, u64)> {
    if profile.kind != ProfileKind::Wakeups {
        return Vec::new();
    }
    let code = OwnCode::new(profile);
    let mut sums = waits::ranked(profile, |stack| describe(profile, &code, stack).unwrap_or(Frame::LOST.into()));
    sums.truncate(PAIRS);
    sums
}
