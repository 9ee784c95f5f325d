//! Applies the config's rules to processes. The kernel is told of exclusions to save its work, but this has the last word.

use crate::filter::{Decision, ProcessFacts, ProcessFilter, Undecided};
use foldhash::{HashMap, HashSet};
use sojourn_capture::{Image, ProcessMaps, Thread};
use sojourn_config::Verdict;
use sojourn_metadata::Data;
use sojourn_model::{Labels, RuleUse};
use sojourn_process::Process;
use std::sync::Arc;

pub struct Selection {
    pub filter: Arc<ProcessFilter>,
    /// Those of this window, by the process's id.
    verdicts: HashMap<u64, Verdict>,
    noticed: HashSet<u64>,
    undecided: Undecided,
    for_kernel: HashMap<(Image, u64), Verdict>,
    /// What the kernel was told may no longer hold.
    is_outdated: bool,
    pub used: RuleUse,
}

impl Selection {
    pub fn new(filter: Arc<ProcessFilter>) -> Self {
        let used = RuleUse { matched: vec![false; filter.rules.names().len()], discarded_stacks: 0 };
        let (verdicts, noticed, undecided, for_kernel) = Default::default();
        Self { filter, verdicts, noticed, undecided, for_kernel, is_outdated: false, used }
    }

    fn evaluate(&mut self, process: &Process) -> Verdict {
        let verdict = self.filter.verdict(&ProcessFacts::of(process), &mut self.used.matched);
        let verdict = verdict.map_or(Verdict::Included, |(verdict, _)| verdict);
        self.verdicts.insert(process.id, verdict);
        verdict
    }

    /// In this window.
    pub fn has_seen(&self, process: &Process) -> bool {
        self.verdicts.contains_key(&process.id) || self.noticed.contains(&process.id)
    }

    /// A process whose container isn't known yet counts as included.
    pub fn includes(&mut self, process: &Process) -> bool {
        !self.filter.selects()
            || self.verdicts.get(&process.id).copied().unwrap_or_else(|| self.evaluate(process)) == Verdict::Included
    }

    /// Whether to leave out what `thread` just did.
    pub fn excludes(&mut self, process: &Process, thread: &Thread) -> bool {
        if !self.filter.selects() {
            // Its container may be removed before the window closes.
            if self.noticed.insert(process.id) {
                self.filter.directory.ask(&process.placement(), Data::Fresh);
            }
            return false;
        }
        let mut verdict = self.verdicts.get(&process.id).copied().unwrap_or_else(|| self.evaluate(process));
        if let Some(cgroups) = thread.cgroups.filter(|_| verdict != Verdict::Included) {
            // The kernel may act only on what was read while the thread was in these cgroups.
            if process.check_cgroups(Some(cgroups)) {
                verdict = self.evaluate(process);
            }
            if verdict != Verdict::Included && process.is_well_known() {
                self.for_kernel.insert((thread.image, cgroups), verdict);
            }
        }
        verdict != Verdict::Included
    }

    /// The labels that a process's data gets, unless that is to be left out.
    pub fn labels(&mut self, process: &Process) -> Option<Labels> {
        let facts = ProcessFacts::of(process);
        match self.filter.decide(&facts, &mut self.used.matched) {
            Decision::Include(labels) => Some(labels),
            Decision::Exclude => None,
            Decision::Pending => Some(self.undecided.placeholder_labels(facts)),
        }
    }

    pub fn update_exclusions(&mut self, maps: &mut ProcessMaps) {
        if std::mem::take(&mut self.is_outdated) {
            self.for_kernel.clear();
            maps.revoke_exclusions();
        }
        for ((image, cgroups), verdict) in std::mem::take(&mut self.for_kernel) {
            maps.exclude(image, cgroups, verdict == Verdict::CgroupExcluded);
        }
    }

    pub fn end_window(&mut self) -> (RuleUse, Undecided) {
        (self.verdicts, self.noticed) = Default::default();
        self.is_outdated |= self.filter.directory.end_window();
        let discarded_stacks = std::mem::take(&mut self.used.discarded_stacks);
        (RuleUse { matched: self.used.matched.clone(), discarded_stacks }, std::mem::take(&mut self.undecided))
    }
}
