//! The JSON schema of a config file. It describes each key with the example's comment.

use crate::{EXAMPLE, destination, probes, relabel, rules};
use crate::{setting::Shape, table::SETTINGS};
use serde_json::{Value, json};
use std::collections::HashMap;

/// For each key of the example, the comment above it, or above the nearest key before it in its section.
fn descriptions() -> HashMap<String, String> {
    let (mut found, mut path, mut comment, mut is_used) = (HashMap::new(), Vec::new(), Vec::new(), false);
    for line in EXAMPLE.lines() {
        let (text, depth) = (line.trim_start(), (line.len() - line.trim_start().len()) / 2);
        if let Some((name, _)) = text.split_once(':').filter(|_| !text.starts_with('#')) {
            if is_used && depth + 1 != path.len() {
                comment.clear();
            }
            path.truncate(depth);
            path.push(name);
            found.extend((!comment.is_empty()).then(|| (path.join("."), comment.join(" "))));
            is_used = true;
            continue;
        }
        if std::mem::take(&mut is_used) || text.is_empty() {
            comment.clear();
        }
        comment.extend(text.strip_prefix('#').map(str::trim));
    }
    found
}

fn section(properties: Value) -> Value {
    json!({"type": ["object", "null"], "properties": properties, "additionalProperties": false})
}

/// A null leaves the default, and a number or a switch may be quoted.
fn of_shape(shape: Shape) -> Value {
    let scalar = json!({"type": ["string", "number", "boolean", "null"]});
    let rules =
        |rule| json!({"type": ["array", "null"], "maxItems": crate::rule_list::MAX_RULES, "items": section(rule)});
    match shape {
        Shape::Text | Shape::File => scalar,
        Shape::Number(least, most) => {
            json!({"type": ["integer", "string", "null"], "minimum": least, "maximum": most, "pattern": "^[0-9]+$"})
        }
        Shape::Switch => json!({"enum": [true, false, "true", "false", null]}),
        Shape::Duration => json!({"type": ["string", "null"], "pattern": "^([0-9.]+ *[a-zA-Zµ]+ *)+$"}),
        Shape::Size => json!({"type": ["integer", "string", "null"], "pattern": "^[0-9.]+ *[a-zA-Z]*$"}),
        Shape::Choice(words) => json!({"enum": words.iter().map(Some).chain([None]).collect::<Vec<_>>()}),
        Shape::List => json!({"type": ["array", "string", "integer", "null"], "items": scalar}),
        Shape::Specs => {
            json!({"type": ["array", "string", "null"], "maxItems": probes::MAX_PROBES, "items": {"type": "string"}})
        }
        Shape::Pairs => {
            json!({"type": ["object", "array", "string", "null"], "items": scalar, "additionalProperties": scalar})
        }
        Shape::Rules => {
            let [executable, cgroup, labels] = rules::CONDITIONS;
            let map = json!({"type": "object", "additionalProperties": scalar});
            rules(json!({executable: {"type": "string"}, cgroup: {"type": "string"}, labels: map}))
        }
        Shape::Relabel => {
            let mut step: Value = relabel::KEYS.into_iter().map(|key| (key, scalar.clone())).collect();
            step["source_labels"] = of_shape(Shape::List);
            step["action"] = json!({"enum": relabel::ACTIONS.map(|(name, _)| name)});
            rules(step)
        }
    }
}

pub fn schema() -> String {
    let (mut root, descriptions) = (section(json!({})), descriptions());
    for setting in &*SETTINGS {
        let mut node = &mut root;
        for name in setting.key.split('.') {
            node = &mut node["properties"][name];
            if node.is_null() {
                *node = section(json!({}));
            }
        }
        *node = of_shape(setting.shape);
        let overrides = destination::overridden(&setting.key).map(|key| format!("Overrides {key} for this signal."));
        if let Some(text) = overrides.or(descriptions.get(&setting.key).cloned()) {
            node["description"] = text.into();
        }
    }
    root["$schema"] = "https://json-schema.org/draft/2020-12/schema".into();
    root["title"] = "Sojourn's settings".into();
    format!("{root:#}\n")
}
