//! All settings: how any source sets one, and how a file shows them.

use crate::setting::{Setting, Shape};
use crate::values::Parsed;
use crate::yaml::{self, Failure, Node, Value, below};
use crate::{Config, destination, kubernetes, settings};
use std::sync::LazyLock;

pub(crate) static SETTINGS: LazyLock<Vec<Setting>> = LazyLock::new(|| {
    settings::ROWS
        .iter()
        .map(|row| Setting::new("", row, |all| all, |all| all))
        .chain(
            kubernetes::ROWS
                .iter()
                .map(|row| Setting::new("kubernetes", row, |all| &all.kubernetes, |all| &mut all.kubernetes)),
        )
        .chain(destination::settings())
        .collect()
});

fn keys_below(section: &str) -> Vec<&'static str> {
    let mut names = Vec::new();
    for Setting { key, .. } in &*SETTINGS {
        let rest = if section.is_empty() { Some(&**key) } else { key.strip_prefix(&format!("{section}.")) };
        let name = rest.and_then(|rest| rest.split('.').next());
        names.extend(name.filter(|name| !names.contains(name)));
    }
    names
}

fn find(key: &str) -> Parsed<&'static Setting> {
    SETTINGS.iter().find(|setting| setting.key == key).ok_or_else(|| {
        // A line that lacks its colon makes a key of its value, which may be a secret.
        let key = key.split_once([' ', '\t', ':', '=']).map_or(key.into(), |(name, _)| format!("{name} …"));
        let (key, (parent, _)) = (&*key, key.rsplit_once('.').unwrap_or_default());
        match (keys_below(key), keys_below(parent)) {
            (own, _) if !own.is_empty() && !key.is_empty() => {
                format!("{key} is a section, not a value; its keys are {}", own.join(", "))
            }
            (_, siblings) if siblings.is_empty() => {
                format!("unknown key {key:?}; the top level has {}", keys_below("").join(", "))
            }
            (_, siblings) => format!("unknown key {key:?}; expected one of {}", siblings.join(", ")),
        }
    })
}

/// From a flag or a variable.
pub(crate) fn set(config: &mut Config, key: &str, value: &str) -> Parsed<()> {
    let setting = find(key)?;
    let node = match setting.shape {
        _ if value.trim().is_empty() => return Err(format!("{key}: the value is empty")),
        Shape::Rules | Shape::Relabel | Shape::Specs => {
            yaml::read(value.as_bytes()).map_err(|(_, problem)| format!("{key}: {problem}"))?
        }
        _ => Node { line: 1, value: Value::Text(value.into()) },
    };
    (setting.set)(config, key, &node).map_err(|(_, problem)| problem)
}

/// From a file, whose root has the empty key.
pub(crate) fn set_node(config: &mut Config, key: &str, node: &Node) -> Result<(), Failure> {
    match &node.value {
        _ if keys_below(key).is_empty() => {}
        // A section with every key commented out.
        Value::Null => return Ok(()),
        Value::Map(pairs) => {
            let set = |(name, node): &(String, Node)| match name.is_empty() {
                true => node.refuse("expected a key"),
                false => set_node(config, &below(key, name), node),
            };
            return pairs.iter().try_for_each(set);
        }
        _ if key.is_empty() => return node.refuse("expected settings of the form `key: value`"),
        _ => {}
    }
    (find(key).or_else(|problem| node.refuse(problem))?.set)(config, key, node)
}

/// The keys below `section` as YAML. Those that only override others are left out while unset.
pub(crate) fn show(config: &Config, section: &str) -> String {
    let indent = "  ".repeat(if section.is_empty() { 0 } else { section.split('.').count() });
    let line = |name: &str| {
        let key = below(section, name);
        let Ok(setting) = find(&key) else { return format!("{indent}{name}:\n{}", show(config, &key)) };
        match (setting.show)(config) {
            value if value.is_empty() && destination::overridden(&key).is_some() => String::new(),
            value if value.is_empty() => format!("{indent}{name}:\n"),
            value if setting.shape.is_shown_as_yaml() => format!("{indent}{name}: {value}\n"),
            value => format!("{indent}{name}: '{}'\n", value.replace('\'', "''")),
        }
    };
    keys_below(section).into_iter().map(line).collect()
}
