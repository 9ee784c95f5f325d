//! Cuts a profile into parts that a server accepts.

use sojourn_model::{Frame, Profile, TimeRange, labels};
use std::borrow::Cow;

/// Two ids in hex, and the labels that refer to them.
const LINK_BYTES: usize = 70;
/// Pyroscope takes 16,000 samples in a profile.
const MAX_STACKS: usize = 8000;

/// The time of the `nth` of so many parts of a profile. Pyroscope takes profiles with the same labels and start for
/// copies, and keeps only one. Parts that share out their time stay distinct however often they are halved.
pub fn time_of_part(whole: TimeRange, nth: usize, parts: usize) -> TimeRange {
    let at = |nth: usize| whole.start + (whole.duration().as_nanos() * nth as u128 / parts as u128) as u64;
    TimeRange { start: at(nth), end: at(nth + 1) }
}

/// Parts that encode to about `bytes` at most, and together hold every stack. An empty profile has none.
pub fn split(profile: &Profile, bytes: usize) -> Vec<Cow<'_, Profile>> {
    let mut stacks = profile.stacks().peekable();
    let mut parts = Vec::new();
    while stacks.peek().is_some() {
        let (mut size, mut seen) = (0, vec![false; profile.frames().len()]);
        let fitting = std::iter::from_fn(|| {
            let (stack, value) = stacks.next_if(|_| size < bytes)?;
            let new_frames = stack.frames.iter().filter(|id| !std::mem::replace(&mut seen[id.index()], true));
            let frame_size = |frame: &Frame| 60 + frame.name.len() + frame.file.as_deref().map_or(0, str::len);
            size += if stack.labels.get(labels::SPAN_ID).is_some() { LINK_BYTES } else { 0 };
            size += 100 + 3 * stack.frames.len() + new_frames.map(|&id| frame_size(profile.frame(id))).sum::<usize>();
            Some((stack.labels.clone(), &*stack.frames, value))
        });
        let fitting: Vec<_> = fitting.take(MAX_STACKS).collect();
        if fitting.len() == profile.stacks().len() {
            return vec![Cow::Borrowed(profile)];
        }
        let mut part = profile.emptied();
        part.copy_from(profile, fitting);
        parts.push(Cow::Owned(part));
    }
    parts
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn the_parts_add_up_to_the_whole(profile in testing::profile(), bytes in 1..2000usize) {
            let mut whole = profile.emptied();
            for part in split(&profile, bytes) {
                prop_assert!(part.stacks().len() <= 1 + bytes / 100);
                whole.merge(&part);
            }
            prop_assert_eq!(testing::content(&whole), testing::content(&profile));
        }
    }
}
