//! Resident memory, and kills for lack of it.

use super::{Assembly, Sum};
use sojourn_model::{Labels, ProfileKind, labels};

fn with_limit(labels: &Labels, limit: Option<u64>) -> Labels {
    labels.with(labels::MEMORY_LIMIT, limit.map(|bytes| bytes.to_string()).unwrap_or_default())
}

impl Assembly<'_> {
    pub(super) fn add_resident(&mut self) {
        let Some(profile) = self.window.profiles.iter_mut().find(|it| it.kind == ProfileKind::Resident) else { return };
        for (workload, resident) in self.window.usage.iter().filter_map(|(its, usage)| Some((its, usage.resident?))) {
            let labels = with_limit(workload, resident.limit);
            for (name, bytes) in
                [("[anonymous]", resident.anonymous), ("[files]", resident.files), ("[shared]", resident.shared)]
            {
                profile.add_marked(labels.clone(), name, bytes);
            }
        }
    }

    /// `time` is in Unix nanoseconds.
    pub(super) fn add_kill(&mut self, time: u64, limit: Option<u64>, sum: &Sum<'_>) {
        let labels = with_limit(sum.labels, limit).with(labels::START_TIME, time.min(self.window.span.end).to_string());
        self.add(&ProfileKind::OomKills, labels, sum.stack, sum.value);
    }
}
