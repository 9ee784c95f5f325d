//! Label names, and the sorted sets that samples and series carry.

use crate::fingerprint;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::hash::{Hash, Hasher};
use std::{cmp::Ordering, fmt, sync::Arc};

pub const SERVICE_NAME: &str = "service_name";
pub const SERVICE_VERSION: &str = "service_version";
/// Only where a process or its pod names them itself.
pub const SERVICE_NAMESPACE: &str = "service_namespace";
pub const SERVICE_INSTANCE: &str = "service_instance_id";
pub const HOST_NAME: &str = "host_name";
pub const PROCESS_PID: &str = "process_pid";
pub const EXECUTABLE_NAME: &str = "process_executable_name";
pub const THREAD_NAME: &str = "thread_name";
pub const SYSTEMD_UNIT: &str = "systemd_unit";
pub const CONTAINER_ID: &str = "container_id";
pub const POD_UID: &str = "k8s_pod_uid";
pub const NODE: &str = "k8s_node_name";
pub const NAMESPACE: &str = "k8s_namespace_name";
pub const POD: &str = "k8s_pod_name";
pub const POD_CONTAINER: &str = "k8s_container_name";
pub const DEPLOYMENT: &str = "k8s_deployment_name";
pub const REPLICA_SET: &str = "k8s_replicaset_name";
pub const STATEFUL_SET: &str = "k8s_statefulset_name";
pub const DAEMON_SET: &str = "k8s_daemonset_name";
pub const CRON_JOB: &str = "k8s_cronjob_name";
pub const JOB: &str = "k8s_job_name";
/// What precedes the key of a pod's chosen label, and of its chosen annotation.
pub const OF_POD_LABEL: &str = "k8s_pod_label_";
pub const OF_POD_ANNOTATION: &str = "k8s_pod_annotation_";
/// Outside Kubernetes.
pub const CONTAINER_NAME: &str = "container_name";
pub const IMAGE_NAME: &str = "container_image_name";
pub const IMAGE_TAGS: &str = "container_image_tags";
pub const REASON: &str = "reason";
pub const IDLE: &str = "idle";
/// On the stack of a blocked wait that isn't idle.
pub const HOLDS_UP: &str = "holds_up";
/// On the stack of a wait in the run queue: the service that had the CPU meanwhile.
pub const PREDECESSOR_SERVICE: &str = "predecessor_service_name";
pub const SYSCALL: &str = "syscall";
pub const ERRNO: &str = "errno";
/// Of system calls. It is unknown for one that was timed from the scheduler's hook.
pub const RESULT: &str = "result";
pub const UNKNOWN_RESULT: &str = "unknown";
/// On a wakeup.
pub const WAKER_SERVICE: &str = "waker_service_name";
/// On an interrupt's samples.
pub const INTERRUPTED_SERVICE: &str = "interrupted_service_name";
/// In the tail: the thread, when it began to wait in Unix nanoseconds, and the file or peer that it waited for.
pub const THREAD_ID: &str = "thread_id";
pub const START_TIME: &str = "start_unix_nanos";
pub const SUBJECT: &str = "subject";
/// On a sample within a span, in hex.
pub const TRACE_ID: &str = "trace_id";
pub const SPAN_ID: &str = "span_id";
/// On what a probe has counted: its name, and the values of the fields that it is grouped by.
pub const PROBE_NAME: &str = "probe_name";
pub const PROBE_GROUP: &str = "probe_group";

/// On resident memory and on a kill for lack of it, in bytes.
pub const MEMORY_LIMIT: &str = "memory_limit_bytes";
/// The service that stands for all those past a bound.
pub const OVERFLOW: &str = "[overflow]";

/// Those that the API server or a container's runtime tells, beside a pod's chosen ones.
#[rustfmt::skip]
pub const LOOKED_UP: [&str; 12] = [
    NAMESPACE, POD, POD_CONTAINER, DEPLOYMENT, REPLICA_SET, STATEFUL_SET, DAEMON_SET, CRON_JOB, JOB, CONTAINER_NAME,
    IMAGE_NAME, IMAGE_TAGS,
];
/// Those that tell one workload from another.
pub const WORKLOAD: [&str; 4] = [SERVICE_NAME, SERVICE_VERSION, CONTAINER_ID, POD_UID];
/// The labels of a process that only profiles carry. Pids would multiply series without bound.
pub const DETAILS: [&str; 7] =
    [HOST_NAME, PROCESS_PID, EXECUTABLE_NAME, SYSTEMD_UNIT, REPLICA_SET, IMAGE_NAME, IMAGE_TAGS];
/// Those that tell a workload's samples and series apart, or the agent's own. No config can set them.
#[rustfmt::skip]
pub const RESERVED: [&str; 27] = [
    THREAD_NAME, REASON, IDLE, SYSCALL, ERRNO, WAKER_SERVICE, INTERRUPTED_SERVICE, THREAD_ID, START_TIME, SUBJECT,
    HOLDS_UP, PREDECESSOR_SERVICE, TRACE_ID, SPAN_ID, PROBE_NAME, PROBE_GROUP,
    RESULT, "by", "event", "le", "signal", "end", "cause", "exporter", "scope", "rule",
    MEMORY_LIMIT,
];

/// Those that only a sampled stack has, and not the ledger's entry whose time it explains.
pub const SAMPLED: [&str; 4] = [HOLDS_UP, PREDECESSOR_SERVICE, TRACE_ID, SPAN_ID];

pub fn is_looked_up(name: &str) -> bool {
    LOOKED_UP.contains(&name) || name.starts_with(OF_POD_LABEL) || name.starts_with(OF_POD_ANNOTATION)
}

/// Whether the agent itself can set it.
pub fn is_built_in(name: &str) -> bool {
    is_looked_up(name) || name == NODE || [&WORKLOAD[..], &DETAILS, &RESERVED].iter().any(|names| names.contains(&name))
}

/// `text` with `_` for each character that a label's name can't have.
pub fn plain(text: &str) -> String {
    text.replace(|character: char| !character.is_ascii_alphanumeric(), "_")
}

struct Pair {
    fingerprint: u64,
    /// The name, and then the value.
    text: Box<str>,
    name_length: usize,
}

/// One name with its value. Many sets share it, and its text is hashed once.
#[derive(Clone)]
pub struct Label(Arc<Pair>);

impl Label {
    pub fn new(name: &str, value: &str) -> Self {
        let text = [name, value].concat().into();
        Self(Arc::new(Pair { fingerprint: fingerprint(&(name, value)), text, name_length: name.len() }))
    }

    pub fn name(&self) -> &str {
        self.pair().0
    }

    pub fn pair(&self) -> (&str, &str) {
        self.0.text.split_at(self.0.name_length)
    }

    pub fn fingerprint(&self) -> u64 {
        self.0.fingerprint
    }

    fn is_absent(&self) -> bool {
        self.0.text.len() == self.0.name_length
    }

    fn compare(&self, other: &Self) -> Ordering {
        if self == other { Ordering::Equal } else { self.pair().cmp(&other.pair()) }
    }
}

impl Hash for Label {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.fingerprint());
    }
}

impl PartialEq for Label {
    fn eq(&self, other: &Self) -> bool {
        self.fingerprint() == other.fingerprint()
    }
}

impl Eq for Label {}

/// A set of labels, sorted by name, and cheap to clone and to hash. As in Prometheus, an empty value is an absent label.
#[derive(Clone, Default)]
pub struct Labels {
    fingerprint: u64,
    sorted: Arc<[Label]>,
}

impl Labels {
    fn of_sorted(sorted: Arc<[Label]>) -> Self {
        Self { fingerprint: sorted.iter().map(Label::fingerprint).fold(0, u64::wrapping_add), sorted }
    }

    /// See [`fingerprint`].
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        let is_it = |label: &&Label| label.0.name_length == name.len() && label.name() == name;
        self.sorted.iter().find(is_it).map(|label| label.pair().1)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.sorted.iter().map(Label::pair)
    }

    pub fn as_slice(&self) -> &[Label] {
        &self.sorted
    }

    /// These labels with `name` set, or replaced.
    pub fn with(&self, name: &str, value: impl AsRef<str>) -> Self {
        match value.as_ref() {
            "" => self.filter(|other| other != name),
            value => self.with_label(&Label::new(name, value)),
        }
    }

    /// The same for a label that exists already.
    pub fn with_label(&self, label: &Label) -> Self {
        let (before, rest) = self.sorted.split_at(self.sorted.partition_point(|it| it.name() < label.name()));
        let after = &rest[usize::from(rest.first().is_some_and(|it| it.name() == label.name()))..];
        let own = (!label.is_absent()).then_some(label);
        Self::of_sorted(before.iter().chain(own).chain(after).cloned().collect())
    }

    /// The labels whose names `keep` accepts.
    pub fn filter(&self, keep: impl Fn(&str) -> bool) -> Self {
        let Some(first) = self.sorted.iter().position(|label| !keep(label.name())) else { return self.clone() };
        let mut kept = Vec::with_capacity(self.sorted.len());
        kept.extend_from_slice(&self.sorted[..first]);
        kept.extend(self.sorted[first + 1..].iter().filter(|label| keep(label.name())).cloned());
        Self::of_sorted(kept.into())
    }

    /// These labels with all of `others` set.
    pub fn and(&self, others: &Self) -> Self {
        if others.sorted.is_empty() {
            self.clone()
        } else {
            self.sorted.iter().chain(&*others.sorted).cloned().collect()
        }
    }

    /// Without those of [`SAMPLED`].
    pub fn as_in_ledger(&self) -> Self {
        self.filter(|name| !SAMPLED.contains(&name))
    }

    /// Only those that name its workload.
    pub fn workload(&self) -> Self {
        self.filter(|name| !DETAILS.contains(&name) && !RESERVED.contains(&name))
    }
}

/// Of two labels with one name, the later wins.
impl FromIterator<Label> for Labels {
    fn from_iter<I: IntoIterator<Item = Label>>(labels: I) -> Self {
        let mut labels = Vec::from_iter(labels);
        if !labels.is_sorted_by(|a, b| a.name() < b.name()) {
            labels.reverse();
            labels.sort_by(|a, b| a.name().cmp(b.name()));
            labels.dedup_by(|a, b| a.name() == b.name());
        }
        labels.retain(|label| !label.is_absent());
        Self::of_sorted(labels.into())
    }
}

impl<K: AsRef<str>, V: AsRef<str>> FromIterator<(K, V)> for Labels {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        pairs.into_iter().map(|(name, value)| Label::new(name.as_ref(), value.as_ref())).collect()
    }
}

impl Hash for Labels {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.fingerprint);
    }
}

impl PartialEq for Labels {
    fn eq(&self, other: &Self) -> bool {
        self.fingerprint == other.fingerprint
    }
}

impl Eq for Labels {}

impl Ord for Labels {
    fn cmp(&self, other: &Self) -> Ordering {
        if self == other {
            return Ordering::Equal;
        }
        let mut orders = self.sorted.iter().zip(&*other.sorted).map(|(ours, theirs)| ours.compare(theirs));
        orders.find(|order| order.is_ne()).unwrap_or(self.sorted.len().cmp(&other.sorted.len()))
    }
}

impl PartialOrd for Labels {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Debug for Labels {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_map().entries(self.iter()).finish()
    }
}

impl Serialize for Labels {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

impl<'de> Deserialize<'de> for Labels {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Vec::<(String, String)>::deserialize(deserializer)?.into_iter().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn order_does_not_matter_and_the_last_value_wins() {
        let labels = Labels::from_iter([("b", "1"), ("a", "2"), ("b", "3"), ("c", "")]);
        assert_eq!(labels.iter().collect::<Vec<_>>(), [("a", "2"), ("b", "3")]);
        assert_eq!(labels.with("a", "9").get("a"), Some("9"));
        assert_eq!(labels.with("c", "4").with("a", ""), Labels::from_iter([("c", "4"), ("b", "3")]));
        assert_ne!(Labels::from_iter([("ab", "c")]), Labels::from_iter([("a", "bc")]));
    }
}
