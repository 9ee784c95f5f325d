//! Joins windows into a profile that tells functions apart, but not their instructions, and so stays small.

use foldhash::HashSet;
use sojourn_model::{Frame, FrameId, FrameKind, Labels, Origin, Profile, ProfileKind, fold, labels, link};

/// All that a view looks at.
const SHOWN: [&str; 5] =
    [labels::SERVICE_NAME, labels::THREAD_NAME, labels::REASON, labels::IDLE, labels::WAKER_SERVICE];
/// About what each takes in memory. A function's includes its row in a table.
const STACK_BYTES: usize = 96;
const FUNCTION_BYTES: usize = 400;
/// Sets share most of their labels.
const LABEL_SET_BYTES: usize = 160;

fn label_bytes(labels: &Labels) -> usize {
    LABEL_SET_BYTES + size_of_val(labels.as_slice())
}

pub struct Merger {
    profile: Profile,
    keeps_all_labels: bool,
    is_for_findings: bool,
    labels: HashSet<Labels>,
    bytes: usize,
}

impl Merger {
    /// The parts of wall time must keep all the labels that the ledger has, as they are matched by those.
    pub fn new(kind: ProfileKind, keeps_all_labels: bool) -> Self {
        let profile = Profile::new(kind);
        Self { profile, keeps_all_labels, is_for_findings: false, labels: HashSet::default(), bytes: 0 }
    }

    /// One that keeps the program's lines and all labels but a span's, and of the kernel's frames only the outermost.
    pub fn for_findings(kind: ProfileKind) -> Self {
        Self { is_for_findings: true, ..Self::new(kind, true) }
    }

    /// About how much memory it holds.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn add(&mut self, window: &Profile, select: impl Fn(&Labels) -> bool) {
        self.profile.merge(&window.emptied());
        self.profile.measure = window.measure.clone();
        let mut ours = vec![None; window.frames().len()];
        for (stack, value) in window.stacks().filter(|(stack, _)| select(&stack.labels)) {
            let is_kernel = |id: &FrameId| window.frame(*id).kind == FrameKind::Kernel;
            let mut kept = stack.frames.to_vec();
            if self.is_for_findings {
                kept.reverse();
                kept.dedup_by(|inner, outer| is_kernel(inner) && is_kernel(outer));
                kept.reverse();
            }
            let function = |&id: &FrameId| *ours[id.index()].get_or_insert_with(|| self.function(window.frame(id)));
            let frames: Box<[FrameId]> = kept.iter().map(function).collect();
            let (labels, known) = (self.share(&stack.labels), self.profile.stacks().len());
            self.profile.add(labels, frames, value);
            self.bytes += (self.profile.stacks().len() - known) * (STACK_BYTES + size_of_val(&*stack.frames));
        }
    }

    /// Folds rare stacks into their callers if it holds more than `room`, so that about half of that is free again.
    pub fn fold_to_fit(&mut self, room: usize) {
        // The ledger's few frames are no stacks, and tell what its time is.
        if self.bytes <= room || self.profile.kind == ProfileKind::Ledger {
            return;
        }
        let most = (self.profile.stacks().len() as f64 * room as f64 / self.bytes as f64 / 2.0) as usize;
        self.profile = fold::to_at_most(&self.profile, most);
        let stacks = self.profile.stacks().map(|(stack, _)| STACK_BYTES + size_of_val(&*stack.frames));
        let functions = self.profile.frames().map(|frame| FUNCTION_BYTES + frame.name.len());
        self.bytes = stacks.chain(functions).chain(self.labels.iter().map(label_bytes)).sum();
    }

    fn function(&mut self, frame: &Frame) -> FrameId {
        let known = self.profile.frames().len();
        let line = if self.is_for_findings && frame.origin() <= Origin::Dependency { frame.line } else { 0 };
        let id = self.profile.intern(Frame { offset: 0, line, is_inlined: false, ..frame.clone() });
        self.bytes += (self.profile.frames().len() - known) * (FUNCTION_BYTES + frame.name.len());
        id
    }

    fn share(&mut self, all: &Labels) -> Labels {
        let kept = match (self.is_for_findings, self.keeps_all_labels) {
            (true, _) => link::without(all),
            (_, true) => all.as_in_ledger(),
            _ => all.filter(|name| SHOWN.contains(&name)),
        };
        self.labels.get(&kept).cloned().unwrap_or_else(|| {
            self.bytes += label_bytes(&kept);
            self.labels.insert(kept.clone());
            kept
        })
    }

    pub fn finish(self) -> Profile {
        self.profile
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::folded;
    use sojourn_model::Value;

    fn window(pid: u64, service: &str) -> Profile {
        let mut window = Profile::new(ProfileKind::Cpu);
        let frame = window.intern(Frame { offset: pid, ..Frame::named("parse", FrameKind::User) });
        let labels = Labels::from_iter([(labels::PROCESS_PID, &*pid.to_string()), (labels::SERVICE_NAME, service)]);
        window.add(labels, [frame], Value { samples: 1, weight: 10 });
        window
    }

    #[test]
    fn new_pids_and_instructions_take_no_more_room_and_can_still_be_selected() {
        let mut merger = Merger::new(ProfileKind::Cpu, false);
        merger.add(&window(1, "shop"), |_| true);
        let at_first = merger.bytes();
        (2..=10).for_each(|pid| merger.add(&window(pid, "shop"), |its| its.get(labels::PROCESS_PID) != Some("7")));
        assert_eq!(merger.bytes(), at_first);
        merger.add(&window(11, "bank"), |_| true);
        assert!(merger.bytes() > at_first);
        assert_eq!(folded::write(&merger.finish()), "bank;parse 10\nshop;parse 90\n");
    }
}
