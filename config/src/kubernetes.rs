//! The settings under `kubernetes`: which node this is, which of its pods are profiled, and what labels they get.

use crate::pod_selector::{PodSelector, check_key};
use crate::setting::{Row, Shape::*, put, row};
use crate::values::{self, Parsed, show_path};
use std::path::PathBuf;

/// Pyroscope takes 30 labels on a series, and a pod's process can have 20 of ours.
pub(crate) const MAX_ADDED_LABELS: usize = 10;

/// What a pod's annotation `sojourn/profile` does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Consent {
    OptOut,
    OptIn,
    Ignore,
}

const CONSENTS: [&str; 3] = ["opt_out", "opt_in", "ignore"];

#[derive(Clone, Debug, PartialEq)]
pub struct Kubernetes {
    /// Without it, the API server isn't asked.
    pub node_name: Option<String>,
    pub kubeconfig: Option<PathBuf>,
    pub namespaces: Vec<String>,
    pub exclude_namespaces: Vec<String>,
    pub pod_selector: PodSelector,
    pub consent: Consent,
    pub host_processes: bool,
    pub use_app_labels: bool,
    /// The keys of those that become our labels.
    pub pod_labels: Vec<String>,
    pub pod_annotations: Vec<String>,
}

impl Default for Kubernetes {
    fn default() -> Self {
        Self {
            node_name: None,
            kubeconfig: None,
            namespaces: Vec::new(),
            exclude_namespaces: Vec::new(),
            pod_selector: PodSelector::default(),
            consent: Consent::OptOut,
            host_processes: true,
            use_app_labels: false,
            pod_labels: Vec::new(),
            pod_annotations: Vec::new(),
        }
    }
}

impl Kubernetes {
    /// Whether a pod must be known before it may be profiled.
    pub fn selects(&self) -> bool {
        let by_namespace = !self.namespaces.is_empty() || !self.exclude_namespaces.is_empty();
        by_namespace || self.pod_selector.keys().next().is_some() || self.consent == Consent::OptIn
    }

    /// The same labels, for every process.
    pub fn without_selection(self) -> Self {
        let Self { node_name, kubeconfig, use_app_labels, pod_labels, pod_annotations, .. } = self;
        let consent = Consent::Ignore;
        Self { node_name, kubeconfig, use_app_labels, pod_labels, pod_annotations, consent, ..Self::default() }
    }
}

fn name(text: &str) -> Parsed<String> {
    let is_name = text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.')) && text.len() <= 253;
    is_name.then(|| text.into()).ok_or_else(|| format!("{text:?} is not a valid Kubernetes name"))
}

fn names(text: &str) -> Parsed<Vec<String>> {
    values::words(text).iter().map(|word| name(word)).collect()
}

fn keys(text: &str) -> Parsed<Vec<String>> {
    values::words(text).into_iter().map(|key| check_key(&key).map(|()| key)).collect()
}

fn consent(text: &str) -> Parsed<Consent> {
    let all = [Consent::OptOut, Consent::OptIn, Consent::Ignore];
    let found = all.into_iter().find(|&consent| CONSENTS[consent as usize] == text);
    found.ok_or_else(|| format!("{text:?} is not one of {}", CONSENTS.join(", ")))
}

macro_rules! list {
    ($field:ident, $read:ident) => {
        row(stringify!($field), List, |k, v| put(&mut k.$field, $read(v)), |k| k.$field.join(","))
    };
}

macro_rules! switch {
    ($field:ident) => {
        row(stringify!($field), Switch, |k, v| put(&mut k.$field, values::switch(v)), |k| k.$field.to_string())
    };
}

pub(crate) static ROWS: &[Row<Kubernetes>] = &[
    row(
        "node_name",
        Text,
        |k, v| put(&mut k.node_name, name(v).map(Some)),
        |k| k.node_name.clone().unwrap_or_default(),
    ),
    row("kubeconfig", File, |k, v| put(&mut k.kubeconfig, Ok(Some(v.into()))), |k| show_path(&k.kubeconfig)),
    list!(namespaces, names),
    list!(exclude_namespaces, names),
    row("pod_selector", Text, |k, v| put(&mut k.pod_selector, v.parse()), |k| k.pod_selector.to_string()),
    row("consent", Choice(&CONSENTS), |k, v| put(&mut k.consent, consent(v)), |k| CONSENTS[k.consent as usize].into()),
    switch!(host_processes),
    switch!(use_app_labels),
    list!(pod_labels, keys),
    list!(pod_annotations, keys),
];
