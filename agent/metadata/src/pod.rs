//! What we keep of a pod, and the labels and the verdict that follow from it.

use crate::image::Image;
use serde::{Deserialize, Serialize};
use sojourn_config::{Consent, Kubernetes};
use sojourn_model::{Labels, labels, text};
use std::collections::{BTreeMap, BTreeSet};

const CONSENT: &str = "sojourn/profile";
const NAME_ANNOTATION: &str = "resource.opentelemetry.io/service.name";
const VERSION_ANNOTATION: &str = "resource.opentelemetry.io/service.version";
const NAMESPACE_ANNOTATION: &str = "resource.opentelemetry.io/service.namespace";
const INSTANCE_ANNOTATION: &str = "resource.opentelemetry.io/service.instance.id";
const NAME_LABELS: [&str; 2] = ["app.kubernetes.io/instance", "app.kubernetes.io/name"];
const VERSION_LABEL: &str = "app.kubernetes.io/version";

/// The keys of the labels and annotations that matter under some settings. A pod can have megabytes of others.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Keys {
    pub labels: BTreeSet<String>,
    pub annotations: BTreeSet<String>,
}

impl Keys {
    pub fn of(settings: &Kubernetes) -> Self {
        let well_known = NAME_LABELS.into_iter().chain([VERSION_LABEL]).map(String::from);
        let ours =
            [CONSENT, NAME_ANNOTATION, VERSION_ANNOTATION, NAMESPACE_ANNOTATION, INSTANCE_ANNOTATION].map(String::from);
        Self {
            labels: settings.pod_labels.iter().chain(settings.pod_selector.keys()).cloned().chain(well_known).collect(),
            annotations: settings.pod_annotations.iter().cloned().chain(ours).collect(),
        }
    }

    /// But for two annotations that version 1 of `pods.json` needn't have, and that decide nothing.
    pub fn covers(&self, other: &Self) -> bool {
        let is_optional = |key: &String| [NAMESPACE_ANNOTATION, INSTANCE_ANNOTATION].contains(&&**key);
        self.labels.is_superset(&other.labels) && other.annotations.difference(&self.annotations).all(is_optional)
    }
}

/// One run of one of a pod's containers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Container {
    pub id: String,
    pub name: String,
    pub image: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pod {
    pub uid: String,
    /// Its resource version, or 0.
    pub version: u64,
    pub namespace: String,
    pub name: String,
    /// Each with the name of our label for its kind, outermost first.
    pub owners: Vec<(String, String)>,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    /// Newest first.
    pub containers: Vec<Container>,
}

impl Pod {
    /// Any value but `true` is a no, so that a typing error errs on the side of privacy.
    fn consents(&self) -> Option<bool> {
        self.annotations.get(CONSENT).map(|value| value.trim().eq_ignore_ascii_case("true"))
    }

    pub fn has_opted_out(&self) -> bool {
        self.consents() == Some(false)
    }

    pub fn is_wanted(&self, settings: &Kubernetes) -> bool {
        let consents = match settings.consent {
            Consent::OptOut => !self.has_opted_out(),
            Consent::OptIn => self.consents() == Some(true),
            Consent::Ignore => true,
        };
        consents
            && (settings.namespaces.is_empty() || settings.namespaces.contains(&self.namespace))
            && !settings.exclude_namespaces.contains(&self.namespace)
            && settings.pod_selector.matches(&self.labels)
    }

    pub fn container(&self, id: &str) -> Option<&Container> {
        self.containers.iter().find(|container| container.id == id)
    }

    /// The service's name and version follow OpenTelemetry's conventions for Kubernetes.
    pub fn our_labels(&self, container: Option<&Container>, settings: &Kubernetes) -> Labels {
        let annotation = |key| self.annotations.get(key).map(String::as_str).filter(|value| !value.is_empty());
        let label =
            |key| self.labels.get(key).map(String::as_str).filter(|it| settings.use_app_labels && !it.is_empty());
        let image = container.map(|container| Image::parse(&container.image)).unwrap_or_default();
        let workload = self.owners.first().map_or(&self.name, |(_, name)| name);
        let service = annotation(NAME_ANNOTATION).or(NAME_LABELS.into_iter().find_map(label)).unwrap_or(workload);
        let fixed = [
            (labels::SERVICE_NAME, service),
            (labels::SERVICE_VERSION, annotation(VERSION_ANNOTATION).or(label(VERSION_LABEL)).unwrap_or(image.version)),
            (labels::SERVICE_NAMESPACE, annotation(NAMESPACE_ANNOTATION).unwrap_or_default()),
            (labels::SERVICE_INSTANCE, annotation(INSTANCE_ANNOTATION).unwrap_or_default()),
            (labels::POD_UID, &self.uid),
            (labels::NAMESPACE, &self.namespace),
            (labels::POD, &self.name),
            (labels::POD_CONTAINER, container.map_or("", |container| &container.name)),
            (labels::IMAGE_NAME, image.name),
            (labels::IMAGE_TAGS, image.tag),
        ];
        let chosen = [
            (labels::OF_POD_LABEL, &settings.pod_labels, &self.labels),
            (labels::OF_POD_ANNOTATION, &settings.pod_annotations, &self.annotations),
        ];
        let chosen = chosen.into_iter().flat_map(|(prefix, keys, values)| {
            keys.iter().filter_map(move |key| Some((format!("{prefix}{}", labels::plain(key)), &**values.get(key)?)))
        });
        let owners = self.owners.iter().map(|(label, name)| (label.clone(), &**name));
        let all = fixed.into_iter().map(|(name, value)| (name.to_owned(), value)).chain(owners).chain(chosen);
        all.map(|(name, value)| (name, text::clean(value.as_bytes(), text::MAX_LABEL))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_is_named_by_annotation_then_label_then_owner_then_pod() {
        let mut pod = Pod { name: "web-1-x".into(), ..Pod::default() };
        let container = Container { id: "c".into(), name: "main".into(), image: "r:5000/web:1.2".into() };
        let service = |pod: &Pod, use_app_labels| {
            let all = pod.our_labels(Some(&container), &Kubernetes { use_app_labels, ..Default::default() });
            [labels::SERVICE_NAME, labels::SERVICE_VERSION].map(|name| all.get(name).unwrap()).join(" ")
        };
        assert_eq!(service(&pod, true), "web-1-x 1.2");
        pod.owners = vec![(labels::DEPLOYMENT.into(), "web".into()), (labels::REPLICA_SET.into(), "web-1".into())];
        pod.labels = [(NAME_LABELS[1].into(), "nginx".into()), (VERSION_LABEL.into(), "v7".into())].into();
        assert_eq!([service(&pod, false), service(&pod, true)], ["web 1.2", "nginx v7"]);
        pod.labels.insert(NAME_LABELS[0].into(), "front".into());
        assert_eq!(service(&pod, true), "front v7");
        pod.annotations = [(NAME_ANNOTATION.into(), "a\nb".into()), (VERSION_ANNOTATION.into(), "9".into())].into();
        assert_eq!(service(&pod, true), r"a\nb 9");
    }

    #[test]
    fn an_annotation_can_refuse_but_never_widen_the_selection() {
        let wanted = |namespace: &str, value: Option<&str>, consent| {
            let annotations = value.map(|value| (CONSENT.into(), value.into())).into_iter().collect();
            let settings = Kubernetes { consent, exclude_namespaces: vec!["vault".into()], ..Default::default() };
            Pod { namespace: namespace.into(), annotations, ..Pod::default() }.is_wanted(&settings)
        };
        let values = [None, Some("True"), Some("false"), Some("ture")];
        assert_eq!(values.map(|value| wanted("shop", value, Consent::OptOut)), [true, true, false, false]);
        assert_eq!(values.map(|value| wanted("shop", value, Consent::OptIn)), [false, true, false, false]);
        assert_eq!(values.map(|value| wanted("shop", value, Consent::Ignore)), [true; 4]);
        assert_eq!(values.map(|value| wanted("vault", value, Consent::OptIn)), [false; 4]);
    }
}
