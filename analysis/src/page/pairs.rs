//! Wakeups as pairs: who waited, and who ended the wait.

use super::stacks::{own_frames, waker_marker};
use super::{MOST_ROWS, Rows};
use crate::{own::OwnCode, waits};
use serde::Serialize;
use sojourn_model::{Frame, FrameId, Profile, ProfileKind, Stack, labels};

/// How many of each side's functions tell pairs apart.
const FUNCTIONS: usize = 2;

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Party {
    /// A service, for a waker with its thread; or else a cause, such as `interrupt`.
    name: String,
    /// Its own, innermost first.
    functions: Vec<String>,
}

#[derive(Debug, Serialize)]
pub(super) struct Pair {
    reason: String,
    waiter: Party,
    waker: Party,
    nanos: u64,
}

fn parties(profile: &Profile, code: &OwnCode<'_>, stack: &Stack) -> [Party; 2] {
    let party = |name: &str, frames: &[FrameId], service| {
        let own = own_frames(code, stack, frames, service).into_iter().take(FUNCTIONS);
        Party { name: name.into(), functions: own.map(|id| profile.frame(id).name.to_string()).collect() }
    };
    let marker = waker_marker(profile, stack);
    let (woke, waited) = stack.frames.split_at(marker.unwrap_or(0));
    let waker =
        marker.and_then(|at| profile.frame(stack.frames[at]).name.strip_prefix(Frame::WOKEN_BY)?.strip_suffix(']'));
    [
        party(stack.labels.get(labels::SERVICE_NAME).unwrap_or(Frame::UNKNOWN), waited, labels::SERVICE_NAME),
        party(waker.unwrap_or(Frame::UNKNOWN), woke, labels::WAKER_SERVICE),
    ]
}

/// Those with the most time. `None` for any other profile than one of wakeups.
pub(super) fn pairs(profile: &Profile) -> Option<Rows<Pair>> {
    let code = (profile.kind == ProfileKind::Wakeups).then(|| OwnCode::new(profile))?;
    let all = waits::ranked(profile, |stack| (waits::state(&stack.labels), parties(profile, &code, stack)));
    let more = all.len().saturating_sub(MOST_ROWS);
    let pair = |((reason, [waiter, waker]), nanos): ((_, [Party; 2]), _)| Pair { reason, waiter, waker, nanos };
    Some(Rows { rows: all.into_iter().take(MOST_ROWS).map(pair).collect(), more })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::profile;

    #[test]
    fn stacks_with_the_same_functions_add_up_and_a_lost_one_keeps_its_time() {
        let lock = "service_name=shop reason=lock";
        let rows = [
            (lock, "a@s.c serve@s.c take@s.c [woken_by_bank] give@b.c", 2e-9),
            (lock, "b@s.c serve@s.c take@s.c [woken_by_bank] give@b.c", 3e-9),
            (lock, "[lost]", 1e-9),
        ];
        let describe = |Pair { reason, waiter, waker, nanos }: Pair| {
            format!("{nanos} {reason} {} {:?} {} {:?}", waiter.name, waiter.functions, waker.name, waker.functions)
        };
        assert_eq!(
            Vec::from_iter(pairs(&profile(ProfileKind::Wakeups, &rows)).unwrap().rows.into_iter().map(describe)),
            [r#"5 lock shop ["take", "serve"] bank ["give"]"#, "1 lock shop [] [unknown] []"]
        );
    }
}
