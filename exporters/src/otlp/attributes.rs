//! Labels as the attributes of OpenTelemetry's conventions.

use opentelemetry_proto::tonic::common::v1::{AnyValue, ArrayValue, KeyValue, any_value::Value};
use opentelemetry_proto::tonic::resource::v1::Resource;
use sojourn_model::{Labels, labels};
use std::borrow::Cow;

const SERVICE_NAMESPACE: &str = "service.namespace";
pub const SERVICE_INSTANCE: &str = "service.instance.id";

/// Pyroscope takes 30 labels on a series. It adds four itself, and a sample has up to four.
const MAX_FOR_PYROSCOPE: usize = 22;
/// The attributes that give way to that limit, in this order. The first follow from those that stay.
#[rustfmt::skip]
const EXPENDABLE: [&str; 11] = [
    SERVICE_INSTANCE, SERVICE_NAMESPACE, "k8s.replicaset.name", "container.image.tags", "k8s.node.name", "k8s.job.name",
    "container.image.name", "systemd.unit", "k8s.pod.uid", "process.executable.name", "container.id",
];
/// The chart's dashboard selects flame graphs by these. Pyroscope 2 keeps the dots of all but `service.name`.
const OF_DASHBOARD: [&str; 2] = [labels::SERVICE_VERSION, labels::NAMESPACE];

/// The key of a label whose name is fixed.
pub fn key(name: &str) -> &str {
    match name {
        labels::SERVICE_NAME => "service.name",
        labels::SERVICE_VERSION => "service.version",
        labels::SERVICE_NAMESPACE => SERVICE_NAMESPACE,
        labels::SERVICE_INSTANCE => SERVICE_INSTANCE,
        labels::HOST_NAME => "host.name",
        labels::PROCESS_PID => "process.pid",
        labels::EXECUTABLE_NAME => "process.executable.name",
        labels::THREAD_NAME => "thread.name",
        labels::SYSTEMD_UNIT => "systemd.unit",
        labels::CONTAINER_ID => "container.id",
        labels::POD_UID => "k8s.pod.uid",
        labels::NODE => "k8s.node.name",
        labels::NAMESPACE => "k8s.namespace.name",
        labels::POD => "k8s.pod.name",
        labels::POD_CONTAINER => "k8s.container.name",
        labels::DEPLOYMENT => "k8s.deployment.name",
        labels::REPLICA_SET => "k8s.replicaset.name",
        labels::STATEFUL_SET => "k8s.statefulset.name",
        labels::DAEMON_SET => "k8s.daemonset.name",
        labels::CRON_JOB => "k8s.cronjob.name",
        labels::JOB => "k8s.job.name",
        labels::CONTAINER_NAME => "container.name",
        labels::IMAGE_NAME => "container.image.name",
        labels::IMAGE_TAGS => "container.image.tags",
        labels::WAKER_SERVICE => "waker.service.name",
        labels::INTERRUPTED_SERVICE => "interrupted.service.name",
        other => other,
    }
}

pub fn value(key: &str, value: &str) -> AnyValue {
    let text = || Value::StringValue(value.into());
    let value = match key {
        "process.pid" => value.parse().map_or_else(|_| text(), Value::IntValue),
        "container.image.tags" => Value::ArrayValue(ArrayValue { values: vec![AnyValue { value: Some(text()) }] }),
        _ => text(),
    };
    AnyValue { value: Some(value) }
}

/// The key of any label.
fn dotted(name: &str) -> Cow<'_, str> {
    let prefix = [labels::OF_POD_LABEL, labels::OF_POD_ANNOTATION].into_iter().find(|it| name.starts_with(it));
    prefix.map_or(key(name).into(), |prefix| name.replacen(prefix, &prefix.replace('_', "."), 1).into())
}

fn key_value(key: &str, text: &str) -> KeyValue {
    KeyValue { key: key.into(), value: Some(value(key, text)), ..Default::default() }
}

/// Those of one data point.
pub fn key_values(labels: &Labels) -> Vec<KeyValue> {
    labels.iter().map(|(name, value)| key_value(&dotted(name), value)).collect()
}

/// Labels under their keys in OTLP.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Attributes(pub Labels);

impl Attributes {
    pub fn of(labels: &Labels) -> Self {
        Self(labels.iter().map(|(name, value)| (dotted(name), value)).collect())
    }

    /// Those of a workload or a process. `configured` ones win, but those of a service name only the agent.
    pub fn of_resource(labels: &Labels, configured: &Labels) -> Self {
        let names = [labels::NAMESPACE, labels::POD, labels::POD_CONTAINER].map(|name| labels.get(name));
        let instance = names.into_iter().collect::<Option<Vec<_>>>().unwrap_or_default().join(".");
        let by_convention = [(SERVICE_NAMESPACE, names[0].unwrap_or_default()), (SERVICE_INSTANCE, &instance)];
        let configured = configured.filter(|name| !name.starts_with("service."));
        Self(Labels::from_iter(by_convention).and(&Self::of(labels).0).and(&Self::of(&configured).0))
    }

    /// For a process's resource, which Pyroscope makes a series of, and for its profile, which takes what doesn't fit there.
    pub fn of_process(labels: &Labels, configured: &Labels) -> [Self; 2] {
        let all = Self::of_resource(labels, configured).0.and(&labels.filter(|name| OF_DASHBOARD.contains(&name)));
        let surplus = all.iter().count().saturating_sub(MAX_FOR_PYROSCOPE);
        let expendable = EXPENDABLE.into_iter().chain(configured.iter().map(|(name, _)| key(name)));
        let moved: Vec<_> = expendable.filter(|key| all.get(key).is_some()).take(surplus).collect();
        [false, true].map(|is_moved| Self(all.filter(|key| moved.contains(&key) == is_moved)))
    }

    pub fn key_values(&self) -> Vec<KeyValue> {
        self.0.iter().map(|(key, text)| key_value(key, text)).collect()
    }

    pub fn resource(&self) -> Option<Resource> {
        Some(Resource { attributes: self.key_values(), ..Default::default() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// All that a Deployment's process can have.
    fn process() -> Labels {
        let of_other_pods =
            [labels::STATEFUL_SET, labels::DAEMON_SET, labels::CRON_JOB, labels::JOB, labels::CONTAINER_NAME];
        let all = [&labels::WORKLOAD[..], &labels::LOOKED_UP, &labels::DETAILS, &[labels::NODE]].concat();
        all.into_iter().filter(|name| !of_other_pods.contains(name)).map(|name| (name, name)).collect()
    }

    #[test]
    fn a_service_has_its_pods_namespace_and_instance_unless_it_names_its_own() {
        let pair = |labels: &Labels| {
            let all = Attributes::of_resource(labels, &Labels::from_iter([(SERVICE_INSTANCE, "the agent's")])).0;
            [SERVICE_NAMESPACE, SERVICE_INSTANCE].map(|key| all.get(key).unwrap_or("-").to_owned())
        };
        let pod =
            Labels::from_iter([(labels::NAMESPACE, "shop"), (labels::POD, "web-0"), (labels::POD_CONTAINER, "main")]);
        assert_eq!(pair(&pod), ["shop", "shop.web-0.main"]);
        assert_eq!(pair(&pod.with(labels::SERVICE_NAMESPACE, "a").with(labels::SERVICE_INSTANCE, "b")), ["a", "b"]);
        assert_eq!(pair(&Labels::default()), ["-", "-"]);
    }

    #[test]
    fn ten_added_labels_fit_pyroscopes_limit_and_no_attribute_is_lost() {
        let added = |prefix: &str, count| Labels::from_iter((0..count).map(|nth| (format!("{prefix}{nth}"), "x")));
        for (labels, configured) in [(0, 0), (10, 0), (10, 40)] {
            let (labels, configured) = (process().and(&added("label", labels)), added("resource", configured));
            let [kept, moved] = Attributes::of_process(&labels, &configured).map(|attributes| attributes.0);
            assert!(kept.iter().count() <= MAX_FOR_PYROSCOPE);
            assert_eq!(
                kept.and(&moved).filter(|key| !OF_DASHBOARD.contains(&key)),
                Attributes::of_resource(&labels, &configured).0
            );
            let needed =
                ["service.name", "service_version", "k8s_namespace_name", "k8s.pod.name", "host.name", "process.pid"];
            assert!(needed.iter().all(|key| kept.get(key).is_some()), "{kept:?}");
            assert!(moved.iter().all(|(key, _)| !key.starts_with("label")));
        }
    }
}
