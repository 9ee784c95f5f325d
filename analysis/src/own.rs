//! Charges each stack to a function of the user's own, with all the library, runtime and kernel code beneath it.

use sojourn_model::{Frame, FrameId, Origin, Profile, Stack, labels};

/// Python runs these as functions of their own, but people know them as lines of the function around them.
const COMPREHENSIONS: [&str; 4] = ["<genexpr>", "<listcomp>", "<dictcomp>", "<setcomp>"];
const PACKAGE_FOLDERS: [&str; 3] = ["/site-packages/", "/dist-packages/", "/node_modules/"];

/// What a person can do with a frame, the most first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Own,
    Dependency,
    OwnWithoutName,
    Runtime,
    Rest,
}

/// The frames of one profile, each judged once.
pub(crate) struct OwnCode<'a> {
    profile: &'a Profile,
    ranks: Vec<Rank>,
}

fn rank(frame: &Frame) -> Rank {
    match (frame.origin(), frame.has_name()) {
        _ if COMPREHENSIONS.iter().any(|name| frame.name.ends_with(name)) => Rank::Rest,
        (Origin::Own, true) => Rank::Own,
        (Origin::Dependency, true) => Rank::Dependency,
        (Origin::Own, false) => Rank::OwnWithoutName,
        (Origin::Runtime, true) => Rank::Runtime,
        _ => Rank::Rest,
    }
}

/// A program that was installed as a package lies among its dependencies.
fn is_in_package(frame: &Frame, name: &str) -> bool {
    let path = frame.file.as_deref().unwrap_or_default();
    let package = PACKAGE_FOLDERS.iter().find_map(|folder| Some(path.rsplit_once(folder)?.1.split_once('/')?.0));
    package == Some(name)
}

impl<'a> OwnCode<'a> {
    pub fn new(profile: &'a Profile) -> Self {
        Self { profile, ranks: profile.frames().map(rank).collect() }
    }

    fn rank(&self, id: FrameId, service: &str) -> Rank {
        match self.ranks[id.index()] {
            Rank::Dependency if is_in_package(self.profile.frame(id), service) => Rank::Own,
            rank => rank,
        }
    }

    /// The places in `frames` of the program's own functions, innermost first. A stack without any has those of its
    /// dependencies instead, as when the program is someone else's. One of the runtime alone has none.
    pub fn functions(&self, frames: &[FrameId], service: &str) -> Vec<usize> {
        let best = frames.iter().map(|&id| self.rank(id, service)).min().filter(|&best| best < Rank::Runtime);
        (0..frames.len()).filter(|&at| Some(self.rank(frames[at], service)) == best).collect()
    }

    /// Leaf first. A stack of the runtime alone keeps the one frame that says most.
    pub fn fold(&self, stack: &Stack) -> Vec<FrameId> {
        let (frames, service) = (&stack.frames, stack.labels.get(labels::SERVICE_NAME).unwrap_or_default());
        let mut own: Vec<_> = self.functions(frames, service).into_iter().map(|at| frames[at]).collect();
        if own.is_empty() {
            let is_waiting = stack.labels.get(labels::REASON).is_some();
            let named = frames.iter().find(|id| self.ranks[id.index()] == Rank::Runtime);
            // Every wait ends in the scheduler.
            let telling = || frames.iter().find(|&&id| !is_waiting || is_past_scheduler(self.profile.frame(id)));
            own.extend(named.or_else(telling).or(frames.last()));
        }
        own
    }
}

fn is_past_scheduler(frame: &Frame) -> bool {
    frame.has_name() && !frame.name.contains("schedule")
}

/// The profile with only the program's own functions in its stacks.
pub fn folded(profile: &Profile) -> Profile {
    let code = OwnCode::new(profile);
    let stacks: Vec<_> = profile.stacks().map(|(stack, value)| (&stack.labels, code.fold(stack), value)).collect();
    let mut folded = profile.emptied();
    folded.copy_from(profile, stacks.iter().map(|(labels, frames, value)| ((*labels).clone(), &frames[..], *value)));
    folded
}

/// Of the frames at one instruction, innermost first, those from the line that is to be charged: the innermost one
/// that isn't inlined library code.
pub(crate) fn from_own_line<'a, T>(location: &'a [T], frame: impl Fn(&'a T) -> &'a Frame) -> &'a [T] {
    let inlined = location.iter().map(frame).take_while(|it| it.is_inlined && it.origin() != Origin::Own).count();
    &location[inlined.min(location.len().saturating_sub(1))..]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::profile;
    use sojourn_model::ProfileKind;

    #[test]
    fn a_stack_keeps_the_best_kind_of_frame_that_it_has() {
        let packages = "/v/site-packages";
        let stacks = [
            "main@shop.py parse@shop.py parse.<locals>.<genexpr>@shop.py loads@/usr/lib/python3.11/json.py".into(),
            format!("run@{packages}/gunicorn/a.py view@{packages}/shop/a.py get@{packages}/django/a.py"),
            format!("run@{packages}/gunicorn/a.py wait@{packages}/gunicorn/a.py poll"),
            "start_thread std::thread::park syscall".into(),
        ];
        let rows = stacks.each_ref().map(|stack: &String| ("service_name=shop", &**stack, 1e-9));
        let text = crate::folded::write(&folded(&profile(ProfileKind::Cpu, &rows)));
        assert_eq!(text, "shop;main;parse 1\nshop;run;wait 1\nshop;syscall 1\nshop;view 1\n");
    }
}
