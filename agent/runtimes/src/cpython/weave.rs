//! Puts Python's frames in the place of the native frames of the interpreter's loop.

use crate::{Splice, Spot};
use sojourn_model::SharedFrame;

/// The frames that one run of the loop has, and the place of its native frame, if that is known.
#[derive(Default)]
pub struct Group {
    pub frames: Vec<SharedFrame>,
    pub place: Option<usize>,
}

/// The frame whose part of the stack holds `address`.
pub fn owner_of(address: u64, spots: &[Spot]) -> Option<usize> {
    spots.array_windows().position(|[frame, caller]| frame.sp != 0 && (frame.sp..caller.sp).contains(&address))
}

/// Frames that only lead from one Python function to the next go, if `is_interpreters` accepts all of them.
pub fn splices(groups: Vec<Group>, spots: &[Spot], is_interpreters: impl Fn(&Spot) -> bool) -> Vec<Splice> {
    let (mut splices, mut unplaced): (Vec<Splice>, Vec<_>) = Default::default();
    for Group { frames, place } in groups {
        unplaced.extend(frames);
        let free = splices.last().map(|last| last.replaces.end);
        let Some(place) = place.filter(|&place| (free.unwrap_or(0)..spots.len()).contains(&place)) else { continue };
        if !unplaced.is_empty() {
            let start = free.filter(|&free| spots[free..place].iter().all(&is_interpreters)).unwrap_or(place);
            splices.push(Splice { replaces: start..place + 1, frames: std::mem::take(&mut unplaced) });
        }
    }
    // Where the native walk has ended early, the rest lies outward of it.
    splices.extend((!unplaced.is_empty()).then_some(Splice { replaces: spots.len()..spots.len(), frames: unplaced }));
    splices
}

#[cfg(test)]
mod tests {
    use super::*;
    use sojourn_model::Frame;
    use sojourn_model::FrameKind;

    /// Each character is a native frame, and `i` is the interpreter's. Each group has one frame, named by a digit.
    fn woven(native: &str, places: &[Option<usize>]) -> String {
        let spots: Vec<_> = native.bytes().map(|it| Spot { address: it.into(), ..Spot::default() }).collect();
        let group = |(nth, &place): (usize, _)| Group {
            frames: vec![Frame::named(nth.to_string(), FrameKind::CPython).into()],
            place,
        };
        let all = splices(places.iter().enumerate().map(group).collect(), &spots, |it| it.address == u64::from(b'i'));
        all.into_iter().rfold(native.into(), |mut text: String, Splice { replaces, frames }| {
            text.replace_range(replaces, &frames.iter().map(|frame| &*frame.name).collect::<String>());
            text
        })
    }

    #[test]
    fn only_the_glue_between_two_python_frames_goes() {
        assert_eq!(woven("ciiiiicii", &[Some(2), Some(4), Some(7)]), "ci01ic2i");
    }

    #[test]
    fn frames_without_a_place_keep_their_order() {
        assert_eq!(woven("ici", &[None, Some(2), Some(0), None]), "ic0123");
    }
}
