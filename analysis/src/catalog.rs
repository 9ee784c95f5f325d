//! The labels that some data has, with their values: to list them, and to tell why a selector finds nothing.

use serde::{Deserialize, Serialize};
use sojourn_model::{Labels, labels};
use std::collections::{BTreeMap, BTreeSet};

/// Past so many values of one label, the others are only noted.
const MAX_VALUES: usize = 10_000;
const MAX_LABELS: usize = 1000;
/// How many of the nearest names are offered.
const NEAREST: usize = 5;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Catalog {
    pub labels: BTreeMap<String, BTreeSet<String>>,
    /// The labels that have more values than are listed.
    pub cut: BTreeSet<String>,
}

impl Catalog {
    pub fn add(&mut self, labels: &Labels) {
        for (name, value) in labels.iter() {
            if !self.labels.contains_key(name) && self.labels.len() < MAX_LABELS {
                self.labels.insert(name.into(), BTreeSet::new());
            }
            match self.labels.get_mut(name).filter(|values| !values.contains(value)) {
                Some(values) if values.len() < MAX_VALUES => _ = values.insert(value.into()),
                Some(_) => _ = self.cut.insert(name.into()),
                None => {}
            }
        }
    }

    pub fn values(&self, label: &str) -> impl Iterator<Item = &str> {
        self.labels.get(label).into_iter().flatten().map(|value| &**value)
    }

    /// Fails for a label that neither this data nor the agent has.
    pub fn check_label(&self, label: &str) -> Result<(), String> {
        // Without data, a label of the user's own can't be told from a mistake.
        if self.labels.is_empty() || self.labels.contains_key(label) || labels::is_built_in(label) {
            return Ok(());
        }
        let names = self.labels.keys().map(|name| &**name);
        Err(format!("there is no label {label:?}; the nearest are {}", nearest(label, names).join(", ")))
    }

    /// A line for each label. `most` limits the values of each, but for those of `service_name`, which comes first.
    pub fn lines(&self, most: usize) -> Vec<String> {
        let mut names: Vec<_> = self.labels.keys().collect();
        names.sort_by_key(|name| *name != labels::SERVICE_NAME);
        let width = names.iter().map(|name| name.len()).max().unwrap_or(0);
        let line = |name: &String| {
            let (all, most) = (self.labels[name].len(), if name == labels::SERVICE_NAME { usize::MAX } else { most });
            let rest = match all.saturating_sub(most) {
                _ if self.cut.contains(name) => ", and more".into(),
                0 => String::new(),
                more => format!(", and {more} more"),
            };
            format!("{name:width$}  {}{rest}", Vec::from_iter(self.values(name).take(most)).join(", "))
        };
        names.into_iter().map(line).collect()
    }
}

/// The few that are most like `text`, the nearest first.
pub(crate) fn nearest<'a>(text: &str, all: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let text = text.to_lowercase();
    let likeness = |other: &str| {
        let other = other.to_lowercase();
        strsim::normalized_damerau_levenshtein(&text, &other) + f64::from(other.contains(&text))
    };
    let mut ranked: Vec<_> = all.map(|other| (likeness(other), other)).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    ranked.into_iter().take(NEAREST).map(|(_, other)| other).collect()
}
