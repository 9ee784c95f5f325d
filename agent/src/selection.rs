//! Applies the config's rules to processes. The kernel is told of exclusions to save its work, but this has the last word.

use crate::holding::Doubts;
use crate::judge::{Judge, Ruling, Subject};
use foldhash::{HashMap, HashSet};
use sojourn_capture::{Capture, Image, Thread};
use sojourn_config::Verdict;
use sojourn_metadata::Data;
use sojourn_model::{Labels, RuleUse};
use sojourn_process::Process;
use std::sync::Arc;

pub struct Selection {
    pub judge: Arc<Judge>,
    /// Those of this window, by the process's id.
    verdicts: HashMap<u64, Verdict>,
    noticed: HashSet<u64>,
    doubts: Doubts,
    for_kernel: HashMap<(Image, u64), Verdict>,
    /// What the kernel was told may no longer hold.
    is_outdated: bool,
    pub used: RuleUse,
}

impl Selection {
    pub fn new(judge: Arc<Judge>) -> Self {
        let used = RuleUse { matched: vec![false; judge.rules.names().len()], discarded_stacks: 0 };
        let (verdicts, noticed, doubts, for_kernel) = Default::default();
        Self { judge, verdicts, noticed, doubts, for_kernel, is_outdated: false, used }
    }

    fn judge(&mut self, process: &Process) -> Verdict {
        let verdict = self.judge.verdict(&Subject::of(process), &mut self.used.matched);
        let verdict = verdict.map_or(Verdict::Included, |(verdict, _)| verdict);
        self.verdicts.insert(process.id, verdict);
        verdict
    }

    pub fn has_judged(&self, process: &Process) -> bool {
        self.verdicts.contains_key(&process.id)
    }

    /// Whether to leave out what `thread` just did.
    pub fn excludes(&mut self, process: &Process, thread: &Thread) -> bool {
        if !self.judge.selects() {
            // Its container may be removed before the window closes.
            if self.noticed.insert(process.id) {
                self.judge.directory.ask(&process.placement(), Data::Fresh);
            }
            return false;
        }
        let mut verdict = self.verdicts.get(&process.id).copied().unwrap_or_else(|| self.judge(process));
        if let Some(cgroups) = thread.cgroups.filter(|_| verdict != Verdict::Included) {
            // The kernel may act only on what was read while the thread was in these cgroups.
            if process.check_cgroups(Some(cgroups)) {
                verdict = self.judge(process);
            }
            if verdict != Verdict::Included && process.is_well_known() {
                self.for_kernel.insert((thread.image, cgroups), verdict);
            }
        }
        verdict != Verdict::Included
    }

    /// The labels that a process's data gets, unless that is to be left out.
    pub fn labels(&mut self, process: &Process) -> Option<Labels> {
        let subject = Subject::of(process);
        match self.judge.rule(&subject, &mut self.used.matched) {
            Ruling::In(labels) => Some(labels),
            Ruling::Out => None,
            Ruling::Pending => Some(self.doubts.stand_in(subject)),
        }
    }

    pub fn tell(&mut self, capture: &mut Capture) {
        if std::mem::take(&mut self.is_outdated) {
            self.for_kernel.clear();
            capture.revoke_exclusions();
        }
        for ((image, cgroups), verdict) in std::mem::take(&mut self.for_kernel) {
            capture.exclude(image, cgroups, verdict == Verdict::CgroupExcluded);
        }
    }

    pub fn end_window(&mut self) -> (RuleUse, Doubts) {
        (self.verdicts, self.noticed) = Default::default();
        self.is_outdated |= self.judge.directory.end_window();
        let discarded_stacks = std::mem::take(&mut self.used.discarded_stacks);
        (RuleUse { matched: self.used.matched.clone(), discarded_stacks }, std::mem::take(&mut self.doubts))
    }
}
