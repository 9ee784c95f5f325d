//! Label names, and the sorted sets that samples and series carry.

use serde::{Deserialize, Serialize};
use std::sync::Arc;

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
pub const RESERVED: [&str; 26] = [
    THREAD_NAME, REASON, IDLE, SYSCALL, ERRNO, WAKER_SERVICE, INTERRUPTED_SERVICE, THREAD_ID, START_TIME, SUBJECT,
    HOLDS_UP, PREDECESSOR_SERVICE, TRACE_ID, SPAN_ID, PROBE_NAME, PROBE_GROUP,
    RESULT, "by", "event", "le", "signal", "end", "cause", "exporter", "scope", "rule",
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

/// A set of labels, sorted by name and cheap to clone. As in Prometheus, an empty value is an absent label.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Labels(Arc<[(Arc<str>, Arc<str>)]>);

impl Labels {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.iter().find(|(key, _)| *key == name).map(|(_, value)| value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (&**name, &**value))
    }

    /// These labels with `name` set, or replaced.
    pub fn with(&self, name: &str, value: impl Into<Arc<str>>) -> Self {
        let (before, rest) = self.0.split_at(self.0.partition_point(|(key, _)| &**key < name));
        let after = &rest[usize::from(rest.first().is_some_and(|(key, _)| &**key == name))..];
        let own = Some(value.into()).filter(|value| !value.is_empty()).map(|value| (name.into(), value));
        if own.is_none() && after.len() == rest.len() {
            return self.clone();
        }
        Self(before.iter().cloned().chain(own).chain(after.iter().cloned()).collect())
    }

    /// The labels whose names `keep` accepts.
    pub fn filter(&self, keep: impl Fn(&str) -> bool) -> Self {
        Self(self.0.iter().filter(|(name, _)| keep(name)).cloned().collect())
    }

    /// These labels with all of `others` set.
    pub fn and(&self, others: &Self) -> Self {
        self.0.iter().chain(&*others.0).cloned().collect()
    }

    /// Without those of [`SAMPLED`].
    pub fn as_in_ledger(&self) -> Self {
        let is_sampled = |name: &str| SAMPLED.contains(&name);
        if self.iter().any(|(name, _)| is_sampled(name)) { self.filter(|name| !is_sampled(name)) } else { self.clone() }
    }

    /// Only those that name its workload.
    pub fn workload(&self) -> Self {
        self.filter(|name| !DETAILS.contains(&name) && !RESERVED.contains(&name))
    }
}

/// Of two labels with one name, the later wins.
impl<K: Into<Arc<str>>, V: Into<Arc<str>>> FromIterator<(K, V)> for Labels {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        let mut pairs: Vec<(Arc<str>, Arc<str>)> = pairs.into_iter().map(|(k, v)| (k.into(), v.into())).collect();
        pairs.reverse();
        pairs.sort_by(|a, b| a.0.cmp(&b.0));
        pairs.dedup_by(|a, b| a.0 == b.0);
        pairs.retain(|(_, value)| !value.is_empty());
        Self(pairs.into())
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
    }
}
