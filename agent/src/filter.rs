//! Decides whether a process is profiled, and with which labels. It joins what it says of itself with what is
//! known of its container, and applies the rules.

use foldhash::fast::RandomState;
use indexmap::IndexSet;
use sojourn_config::{Candidate, Rules, Verdict};
use sojourn_metadata::{Data, Directory, Lookup};
use sojourn_model::{Labels, labels};
use sojourn_process::{NamedBy, Placement, Process};
use std::sync::Arc;

/// The label of data whose process is [`Undecided`]. Its value is that process's index there.
pub const UNDECIDED: &str = "__undecided";

/// All that is read from the process.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ProcessFacts {
    pub labels: Labels,
    executable: Option<Arc<str>>,
    cgroups: Arc<str>,
    placement: Placement,
    named_by: NamedBy,
    pub data: Data,
}

impl ProcessFacts {
    pub fn of(process: &Process) -> Self {
        Self {
            labels: process.labels(),
            executable: process.executable_path(),
            cgroups: process.cgroup_paths(),
            placement: process.placement(),
            named_by: process.named_by(),
            data: Data::Fresh,
        }
    }

    fn labels_with(&self, found: &Labels) -> Labels {
        // A pod's name for its service beats that of a unit inside it, and a container's doesn't.
        let keeps_name = match self.named_by {
            NamedBy::Variable => true,
            NamedBy::Unit => found.get(labels::POD).is_none(),
            NamedBy::Program => false,
        };
        let of_service = [labels::SERVICE_VERSION, labels::SERVICE_NAMESPACE, labels::SERVICE_INSTANCE];
        let kept = |name: &str| of_service.contains(&name) || (keeps_name && name == labels::SERVICE_NAME);
        if *found == Labels::default() {
            self.labels.clone()
        } else {
            self.labels.and(found).and(&self.labels.filter(kept))
        }
    }
}

pub enum Decision {
    /// With the labels that its data gets.
    Include(Labels),
    Exclude,
    /// Its pod or container is not known yet.
    Pending,
}

/// The processes of one window whose decision is pending. Those that differ only in their pid are one.
#[derive(Default)]
pub struct Undecided(pub IndexSet<ProcessFacts, RandomState>);

impl Undecided {
    /// The labels that its data has meanwhile.
    pub fn placeholder_labels(&mut self, mut facts: ProcessFacts) -> Labels {
        let pid = facts.labels.filter(|name| name == labels::PROCESS_PID);
        facts.labels = facts.labels.filter(|name| name != labels::PROCESS_PID);
        facts.data = Data::Held;
        let index = self.0.insert_full(facts).0.to_string();
        // As a service of its own, it has its own share of the tail.
        pid.with(labels::SERVICE_NAME, &index).with(UNDECIDED, &index)
    }
}

pub struct ProcessFilter {
    pub rules: Rules,
    pub directory: Directory,
    pub host: Arc<str>,
}

impl ProcessFilter {
    /// Whether any process can be excluded.
    pub fn selects(&self) -> bool {
        self.rules.selects() || self.directory.selects()
    }

    /// With its labels before relabelling. `None` while its container's answer is pending.
    pub fn verdict(&self, facts: &ProcessFacts, matched: &mut [bool]) -> Option<(Verdict, Labels)> {
        let labels = match self.directory.ask(&facts.placement, facts.data) {
            Lookup::Labels(found) => facts.labels_with(&found),
            Lookup::Unwanted => return Some((Verdict::CgroupExcluded, Labels::default())),
            Lookup::Pending => return None,
        };
        let candidate = Candidate { labels, executable: facts.executable.clone(), cgroups: facts.cgroups.clone() };
        Some((self.rules.judge(&candidate, matched), candidate.labels))
    }

    pub fn decide(&self, facts: &ProcessFacts, matched: &mut [bool]) -> Decision {
        match self.verdict(facts, matched) {
            Some((Verdict::Included, its)) => {
                self.rules.relabel(self.on_this_host(&its), matched).map_or(Decision::Exclude, Decision::Include)
            }
            Some(_) => Decision::Exclude,
            None => Decision::Pending,
        }
    }

    pub fn on_this_host(&self, labels: &Labels) -> Labels {
        labels.with(labels::HOST_NAME, &self.host)
    }
}
