//! Puts a script's frames in the place of the native frames of its interpreter's loop.

use crate::{Splice, Spot};
use sojourn_binary::Elf;
use sojourn_machine::{Flow, instructions};
use sojourn_model::{Frame, FrameKind, SharedFrame, UserStack};
use sojourn_symbols::exported::Symbol;
use std::ops::Range;

const MAX_FUNCTION_BYTES: u64 = 1 << 20;

pub fn marker(name: &str) -> SharedFrame {
    Frame::named(name, FrameKind::User).into()
}

pub fn has_notes(stack: &UserStack<'_>) -> bool {
    stack.notes.as_ref().is_some_and(|notes| !notes.words.is_empty())
}

pub fn code_of(elf: &Elf, function: Symbol) -> Option<Vec<u8>> {
    elf.content.read(elf.layout.offset_of(function.address)?.0, function.size.min(MAX_FUNCTION_BYTES) as usize)
}

/// The part of a loop that the compiler has moved away as cold. Only the loop's own jumps tell where that is, as a
/// stripped file has no symbol for it.
pub fn cold_part(elf: &Elf, hot: Symbol) -> Option<Range<u64>> {
    let bytes = code_of(elf, hot)?;
    let branches = instructions(&bytes, hot.address).map(|it| it.flow());
    let targets = branches.filter_map(|flow| if let Flow::Branch(target) = flow { Some(target) } else { None });
    let outside: Vec<_> = targets.filter(|target| target.wrapping_sub(hot.address) >= hot.size).collect();
    Some(*outside.iter().min()?..outside.iter().max()?.saturating_add(1))
}

/// Whether a frame is in either part of a loop, whose addresses are its file's own.
pub fn is_in_loop(spot: &Spot, bias: u64, hot: &Range<u64>, cold: &Range<u64>) -> bool {
    let [address, function] = [spot.address, spot.function.unwrap_or(spot.address)].map(|it| it.wrapping_sub(bias));
    hot.contains(&address) || (function < cold.end && cold.start <= address)
}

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

/// For frames that don't tell where their loop is: gives each run of them one of `loops`, in order. `frames` are leaf
/// first, each with whether it is the outermost of its run.
pub fn in_order(frames: impl IntoIterator<Item = (Option<SharedFrame>, bool)>, loops: &[usize]) -> Vec<Group> {
    let mut groups = vec![Group::default()];
    for (frame, ends_run) in frames {
        groups.last_mut().into_iter().for_each(|open| open.frames.extend(frame.clone()));
        groups.extend(ends_run.then(Group::default));
    }
    groups.pop_if(|last| last.frames.is_empty());
    // A run may have no loop yet, or have it on another stack, as the one that resumed a fiber does.
    let without_loop = Vec::from_iter(groups.drain(loops.len().max(1).min(groups.len())..).flat_map(|it| it.frames));
    groups.last_mut().into_iter().for_each(|last| last.frames.extend_from_slice(&without_loop));
    place_in_order(&mut groups, loops);
    groups
}

/// The innermost loop may have no frame yet, or none any more.
pub fn place_in_order(groups: &mut [Group], loops: &[usize]) {
    let is_cut = groups.last().and_then(|it| it.frames.last()).is_some_and(|it| &*it.name == Frame::TRUNCATED);
    let idle = usize::from(loops.len() == groups.len() + 1 && !is_cut);
    groups.iter_mut().zip(&loops[idle..]).for_each(|(group, &place)| group.place = Some(place));
}

/// Frames that only lead from one of the script's functions to the next go, if `is_interpreters` accepts all of them.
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
    fn only_the_glue_between_two_script_frames_goes() {
        assert_eq!(woven("ciiiiicii", &[Some(2), Some(4), Some(7)]), "ci01ic2i");
    }

    #[test]
    fn runs_without_a_loop_join_the_outermost_that_has_one() {
        let placed = |loops: &[usize]| {
            let frames =
                [("a", false), ("b", true), ("c", true), ("d", true)].map(|(it, ends)| (Some(marker(it)), ends));
            let text =
                |it: Group| format!("{}@{:?}", String::from_iter(it.frames.iter().map(|it| &*it.name)), it.place);
            Vec::from_iter(in_order(frames, loops).into_iter().map(text)).join(" ")
        };
        assert_eq!(placed(&[1, 3, 5]), "ab@Some(1) c@Some(3) d@Some(5)");
        assert_eq!(placed(&[1, 3, 5, 7]), "ab@Some(3) c@Some(5) d@Some(7)");
        assert_eq!(placed(&[1, 3]), "ab@Some(1) cd@Some(3)");
        assert_eq!(placed(&[]), "abcd@None");
    }

    #[test]
    fn frames_without_a_place_keep_their_order() {
        assert_eq!(woven("ici", &[None, Some(2), Some(0), None]), "ic0123");
    }
}
