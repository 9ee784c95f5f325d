//! What becomes of a process: joins what it says of itself with what is known of its container, and applies the rules.

use sojourn_config::{Candidate, Rules, Verdict};
use sojourn_metadata::{Answer, Data, Directory};
use sojourn_model::{Labels, labels};
use sojourn_process::{NamedBy, Placement, Process};
use std::sync::Arc;

/// All that is read from the process.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Subject {
    pub labels: Labels,
    executable: Option<Arc<str>>,
    cgroups: Arc<str>,
    placement: Placement,
    named_by: NamedBy,
    pub data: Data,
}

impl Subject {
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

pub enum Ruling {
    In(Labels),
    Out,
    Pending,
}

pub struct Judge {
    pub rules: Rules,
    pub directory: Directory,
    pub host: Arc<str>,
}

impl Judge {
    /// Whether any process can be excluded.
    pub fn selects(&self) -> bool {
        self.rules.selects() || self.directory.selects()
    }

    /// With its labels before relabelling. `None` while its container's answer is pending.
    pub fn verdict(&self, subject: &Subject, matched: &mut [bool]) -> Option<(Verdict, Labels)> {
        let labels = match self.directory.ask(&subject.placement, subject.data) {
            Answer::Labels(found) => subject.labels_with(&found),
            Answer::Unwanted => return Some((Verdict::CgroupExcluded, Labels::default())),
            Answer::Pending => return None,
        };
        let candidate = Candidate { labels, executable: subject.executable.clone(), cgroups: subject.cgroups.clone() };
        Some((self.rules.judge(&candidate, matched), candidate.labels))
    }

    pub fn rule(&self, subject: &Subject, matched: &mut [bool]) -> Ruling {
        match self.verdict(subject, matched) {
            Some((Verdict::Included, its)) => {
                self.rules.relabel(self.on_this_host(&its), matched).map_or(Ruling::Out, Ruling::In)
            }
            Some(_) => Ruling::Out,
            None => Ruling::Pending,
        }
    }

    pub fn on_this_host(&self, labels: &Labels) -> Labels {
        labels.with(labels::HOST_NAME, self.host.clone())
    }
}
