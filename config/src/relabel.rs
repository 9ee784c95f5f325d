//! Prometheus's relabelling, applied to the labels of each process.

use crate::values::{self, check_label_name};
use crate::yaml::{Failure, Node};
use md5::{Digest, Md5};
use regex_lite::Regex;
use sojourn_model::{Labels, labels, text};
use std::fmt;

const ANYTHING: &str = "^(?s:(.*))$";
pub(crate) const KEYS: [&str; 7] =
    ["source_labels", "separator", "regex", "modulus", "target_label", "replacement", "action"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Action {
    Replace,
    Keep,
    Drop,
    KeepEqual,
    DropEqual,
    HashMod,
    LabelMap,
    LabelDrop,
    LabelKeep,
    Lowercase,
    Uppercase,
}

pub(crate) const ACTIONS: [(&str, Action); 11] = [
    ("replace", Action::Replace),
    ("keep", Action::Keep),
    ("drop", Action::Drop),
    ("keepequal", Action::KeepEqual),
    ("dropequal", Action::DropEqual),
    ("hashmod", Action::HashMod),
    ("labelmap", Action::LabelMap),
    ("labeldrop", Action::LabelDrop),
    ("labelkeep", Action::LabelKeep),
    ("lowercase", Action::Lowercase),
    ("uppercase", Action::Uppercase),
];

#[derive(Clone, Debug)]
pub struct Relabel {
    sources: Vec<String>,
    separator: String,
    regex: Regex,
    modulus: u64,
    target: String,
    replacement: String,
    action: Action,
    written: String,
}

impl PartialEq for Relabel {
    fn eq(&self, other: &Self) -> bool {
        self.written == other.written
    }
}

impl fmt::Display for Relabel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.written)
    }
}

fn anchored(regex: &str) -> Result<Regex, String> {
    // Alone too, so that no stray bracket can undo the anchors.
    Regex::new(regex).and_then(|_| Regex::new(&format!("^(?s:{regex})$"))).map_err(|error| error.to_string())
}

fn read_one(key: &str, node: &Node) -> Result<Relabel, Failure> {
    let mut step = Relabel {
        sources: Vec::new(),
        separator: ";".into(),
        regex: Regex::new(ANYTHING).expect("the default is valid"),
        modulus: 0,
        target: String::new(),
        replacement: "$1".into(),
        action: Action::Replace,
        written: node.to_json().to_string(),
    };
    for (name, value) in node.pairs(key)? {
        let key = format!("{key}.{name}");
        if name == "source_labels" {
            step.sources =
                value.items().iter().map(|item| Ok(item.text(&key)?.replace('.', "_"))).collect::<Result<_, _>>()?;
            continue;
        }
        let text = value.text(&key)?;
        let action = || ACTIONS.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)).map(|&(_, action)| action);
        match &**name {
            "separator" => step.separator = text.into(),
            "replacement" => step.replacement = text.into(),
            "regex" => step.regex = anchored(text).or_else(|problem| value.refuse(format!("{key}: {problem}")))?,
            "modulus" => {
                step.modulus =
                    values::number(text, 1..=u64::MAX).or_else(|problem| value.refuse(format!("{key}: {problem}")))?;
            }
            "target_label" => match check_label_name(text) {
                Err(problem) if !text.contains('$') => return value.refuse(format!("{key}: {problem}")),
                _ => step.target = text.into(),
            },
            "action" => match action() {
                Some(action) => step.action = action,
                None => {
                    return value
                        .refuse(format!("{key}: {text:?} is not one of {}", ACTIONS.map(|it| it.0).join(", ")));
                }
            },
            _ => return value.refuse(format!("unknown key {key:?}; expected one of {}", KEYS.join(", "))),
        }
    }
    use Action::*;
    match step.action {
        Keep | Drop | LabelMap | LabelDrop | LabelKeep => Ok(step),
        _ if step.target.is_empty() => node.refuse(format!("{key}.target_label: this action needs a target label")),
        HashMod if step.modulus == 0 => node.refuse(format!("{key}.modulus: hashmod needs a modulus")),
        _ => Ok(step),
    }
}

pub(crate) fn read(list: &Node) -> Result<Vec<Relabel>, Failure> {
    crate::rule_list::each("relabel", list, read_one)
}

/// A name that a template made may be no label's, and then nothing is set.
fn with(labels: &Labels, name: &str, value: &str) -> Labels {
    match check_label_name(name) {
        Ok(()) => labels.with(name, text::clean(value.as_bytes(), text::MAX_LABEL)),
        Err(_) => labels.clone(),
    }
}

impl Relabel {
    pub(crate) fn can_drop(&self) -> bool {
        matches!(self.action, Action::Keep | Action::Drop | Action::KeepEqual | Action::DropEqual)
    }

    /// The label that it sets.
    pub(crate) fn target(&self) -> Option<&str> {
        let sets = matches!(self.action, Action::Replace | Action::HashMod | Action::Lowercase | Action::Uppercase);
        sets.then_some(&self.target)
    }

    fn expand(&self, text: &str, template: &str) -> Option<String> {
        let mut expanded = String::new();
        self.regex.captures(text)?.expand(template, &mut expanded);
        Some(expanded)
    }

    /// Gives whether it matched, and the labels unless it drops them.
    fn apply(&self, labels: Labels) -> (bool, Option<Labels>) {
        let sources: Vec<_> = self.sources.iter().map(|name| labels.get(name).unwrap_or_default()).collect();
        let value = sources.join(&self.separator);
        // The default regex also matches a label that isn't there, which is most often a misspelt one.
        let has_source =
            sources.is_empty() || sources.iter().any(|value| !value.is_empty()) || self.regex.as_str() != ANYTHING;
        let matches = match self.action {
            Action::Replace | Action::Keep | Action::Drop => self.regex.is_match(&value),
            Action::KeepEqual | Action::DropEqual => labels.get(&self.target).unwrap_or_default() == value,
            Action::LabelMap | Action::LabelDrop | Action::LabelKeep => {
                labels.iter().any(|(name, _)| self.regex.is_match(name))
            }
            Action::HashMod | Action::Lowercase | Action::Uppercase => true,
        };
        let result = match self.action {
            Action::Keep | Action::KeepEqual => return (matches, matches.then_some(labels)),
            Action::Drop | Action::DropEqual => return (matches, (!matches).then_some(labels)),
            Action::Replace => match self.expand(&value, &self.target).zip(self.expand(&value, &self.replacement)) {
                Some((name, value)) => with(&labels, &name, &value),
                None => labels,
            },
            Action::HashMod => {
                let hash = u128::from_be_bytes(Md5::digest(&value).into()) as u64;
                with(&labels, &self.target, &(hash % self.modulus).to_string())
            }
            Action::Lowercase => with(&labels, &self.target, &value.to_lowercase()),
            Action::Uppercase => with(&labels, &self.target, &value.to_uppercase()),
            Action::LabelMap => {
                let copies =
                    labels.iter().filter_map(|(name, value)| Some((self.expand(name, &self.replacement)?, value)));
                copies.fold(labels.clone(), |all, (name, value)| with(&all, &name, value))
            }
            Action::LabelDrop => labels.filter(|name| !self.regex.is_match(name)),
            Action::LabelKeep => labels.filter(|name| self.regex.is_match(name)),
        };
        (matches && has_source, Some(result))
    }
}

pub(crate) fn apply(steps: &[Relabel], original: Labels, matched: &mut [bool]) -> Option<Labels> {
    if steps.is_empty() {
        return Some(original);
    }
    let result = steps.iter().zip(matched).try_fold(original.clone(), |labels, (step, ever)| {
        let (matches, labels) = step.apply(labels);
        *ever |= matches;
        labels
    })?;
    // Every backend needs a service's name.
    let service = result.get(labels::SERVICE_NAME).or(original.get(labels::SERVICE_NAME)).unwrap_or_default();
    Some(result.filter(|name| !name.starts_with("__")).with(labels::SERVICE_NAME, service))
}

#[cfg(test)]
mod tests {
    use crate::tests::parse;
    use crate::values::{attributes, show_labels};

    #[test]
    fn each_action_does_what_it_does_in_prometheus() {
        for (steps, expected, matches) in [
            (
                "source_labels: [a, service_name], regex: 'F(.*);s(.)', target_label: b, replacement: '${1}-$2'",
                "a=Foo,b=oo-h",
                true,
            ),
            ("source_labels: [a], regex: oo, target_label: b", "a=Foo", false),
            ("source_labels: [typo], target_label: b", "a=Foo", false),
            ("source_labels: [a], target_label: 'is_$1', replacement: 'yes'", "a=Foo,is_Foo=yes", true),
            ("target_label: a, replacement: ''", "", true),
            ("source_labels: [a], regex: 'F.*', action: keep", "a=Foo", true),
            ("source_labels: [a], regex: 'x|oo', action: keep", "dropped", false),
            ("source_labels: [a], regex: Foo, action: drop", "dropped", true),
            ("source_labels: [a], target_label: service_name, action: keepequal", "dropped", false),
            ("source_labels: [a], target_label: a, action: dropequal", "dropped", true),
            // Prometheus takes the last eight bytes of the MD5 sum.
            ("source_labels: [a], target_label: b, modulus: '1000', action: hashmod", "a=Foo,b=229", true),
            ("regex: '(a)', replacement: 'old_$1', action: labelmap", "a=Foo,old_a=Foo", true),
            ("regex: a, replacement: reason, action: labelmap", "a=Foo", true),
            ("regex: 'a|service_name', action: labeldrop", "", true),
            ("regex: 's.*', action: labelkeep", "", true),
            ("source_labels: [a], target_label: a, action: lowercase", "a=foo", true),
            (
                "source_labels: [a], target_label: __t, action: uppercase}, {source_labels: [__t], target_label: b",
                "a=Foo,b=FOO",
                true,
            ),
        ] {
            let (rules, mut matched) = (parse(format!("relabel: [{{{steps}}}]")).unwrap().rules, [false; 2]);
            let labels = rules.relabel(attributes("a=Foo,service_name=sh").unwrap(), &mut matched);
            assert!(labels.as_ref().is_none_or(|labels| labels.get("service_name") == Some("sh")), "{steps}");
            let shown =
                labels.map_or("dropped".into(), |labels| show_labels(&labels.filter(|name| name != "service_name")));
            assert_eq!((&*shown, matched[0]), (expected, matches), "{steps}");
        }
    }
}
