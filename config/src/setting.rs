//! What a setting is: its key, what a file may hold for it, and how it is set and shown.

use crate::Config;
use crate::values::Parsed;
use crate::yaml::{Failure, Node, Value, below};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

/// What a file may hold for a key.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Shape {
    Text,
    /// The path of a file that must be there.
    File,
    Number(u64, u64),
    Switch,
    Duration,
    Size,
    Choice(&'static [&'static str]),
    /// A sequence, which reads like its items joined by commas.
    List,
    /// A list of `name=value`, or a map.
    Pairs,
    /// These two are lists of maps, which a variable holds as YAML.
    Rules,
    Relabel,
    /// A list of texts that may hold commas, which a variable also holds as YAML.
    Specs,
}

impl Shape {
    pub fn is_shown_as_yaml(self) -> bool {
        matches!(self, Self::Rules | Self::Relabel | Self::Specs | Self::Number(..) | Self::Switch)
    }
}

pub(crate) enum Setter<T> {
    Text(fn(&mut T, &str) -> Parsed<()>),
    Tree(fn(&mut T, &Node) -> Result<(), Failure>),
}

/// A setting of a `T`. What it shows is empty if it is unset.
pub(crate) struct Row<T>(pub &'static str, pub Shape, pub Setter<T>, pub fn(&T) -> String);

pub(crate) const fn row<T>(
    key: &'static str,
    shape: Shape,
    set: fn(&mut T, &str) -> Parsed<()>,
    show: fn(&T) -> String,
) -> Row<T> {
    Row(key, shape, Setter::Text(set), show)
}

pub(crate) fn put<T>(field: &mut T, value: Parsed<T>) -> Parsed<()> {
    value.map(|value| *field = value)
}

type Set = Box<dyn Fn(&mut Config, &str, &Node) -> Result<(), Failure> + Send + Sync>;

pub(crate) struct Setting {
    /// Its path in the file, with a dot after each section.
    pub key: String,
    pub shape: Shape,
    pub set: Set,
    pub show: Box<dyn Fn(&Config) -> String + Send + Sync>,
}

impl Setting {
    /// `row`, for the part of the config that lies in `section`.
    pub fn new<T>(
        section: &str,
        row: &'static Row<T>,
        part: fn(&Config) -> &T,
        part_mut: fn(&mut Config) -> &mut T,
    ) -> Self {
        let Row(name, shape, setter, show) = row;
        let set = move |config: &mut Config, key: &str, node: &Node| match setter {
            Setter::Tree(set) => set(part_mut(config), node),
            Setter::Text(set) => match flatten(key, *shape, node)? {
                Some(text) => set(part_mut(config), &text).or_else(|problem| node.refuse(format!("{key}: {problem}"))),
                None => Ok(()),
            },
        };
        Self {
            key: below(section, name),
            shape: *shape,
            set: Box::new(set),
            show: Box::new(move |config| show(part(config))),
        }
    }
}

/// The text that a variable would hold. A blank leaves the default, but an empty list is a value.
fn flatten(key: &str, shape: Shape, node: &Node) -> Result<Option<String>, Failure> {
    let parts: Result<Vec<String>, _> = match (&node.value, shape) {
        (Value::List(items), Shape::List | Shape::Pairs) => {
            items.iter().map(|item| item.text(key).map(Into::into)).collect()
        }
        (Value::Map(pairs), Shape::Pairs) => {
            let pair = |name, text| format!("{name}={}", utf8_percent_encode(text, NON_ALPHANUMERIC));
            pairs.iter().map(|(name, value)| Ok(pair(name, value.text(&below(key, name))?))).collect()
        }
        _ => return Ok(Some(node.text(key)?.trim().to_owned()).filter(|text| !text.is_empty())),
    };
    Ok(Some(parts?.join(",")))
}
