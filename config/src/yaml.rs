//! Reads YAML into a bounded tree of text, in which each value knows its line.

use saphyr_parser::{Event, Parser, ScalarStyle};
use sojourn_model::text;
use std::collections::HashMap;

const MAX_DEPTH: usize = 8;
const MAX_ITEMS: usize = 4096;

pub(crate) struct Node {
    /// In a map, that of its key.
    pub line: usize,
    pub value: Value,
}

pub(crate) enum Value {
    Null,
    Text(String),
    List(Vec<Node>),
    Map(Vec<(String, Node)>),
}

/// A line, and what is wrong there.
pub(crate) type Failure = (usize, String);

impl Node {
    pub fn refuse<T>(&self, problem: impl ToString) -> Result<T, Failure> {
        Err((self.line, problem.to_string()))
    }

    /// A null is empty text. `key` is for the error.
    pub fn text(&self, key: &str) -> Result<&str, Failure> {
        match &self.value {
            Value::Null => Ok(""),
            Value::Text(text) => Ok(text),
            Value::List(_) => self.refuse(format!("{key} takes one value, not a list")),
            Value::Map(pairs) => {
                let (name, first) = pairs.first().map_or(("", self), |(name, first)| (name, first));
                first.refuse(format!("{key} takes a value, not the key {name:?}"))
            }
        }
    }

    /// Any other value is a list of one.
    pub fn items(&self) -> &[Self] {
        match &self.value {
            Value::Null => &[],
            Value::List(items) => items,
            _ => std::slice::from_ref(self),
        }
    }

    pub fn pairs(&self, key: &str) -> Result<&[(String, Self)], Failure> {
        match &self.value {
            Value::Map(pairs) => Ok(pairs),
            _ => self.refuse(format!("{key}: expected keys with values, as in `key: value`")),
        }
    }

    /// On one line, and so also as YAML.
    pub fn to_json(&self) -> serde_json::Value {
        match &self.value {
            Value::Null => serde_json::Value::Null,
            Value::Text(text) => text.as_str().into(),
            Value::List(items) => items.iter().map(Self::to_json).collect(),
            Value::Map(pairs) => pairs.iter().map(|(key, node)| (key, node.to_json())).collect(),
        }
    }
}

struct Reader<I>(I);

pub(crate) fn read(bytes: &[u8]) -> Result<Node, Failure> {
    let source = text::decode_file(bytes);
    if let Some(line) =
        source.lines().position(|line| line.contains(['\0', char::REPLACEMENT_CHARACTER]) && !line.contains('#'))
    {
        return Err((line + 1, "this is not UTF-8 text".into()));
    }
    let mut reader = Reader(Parser::new_from_str(&source).map(|event| match event {
        Ok((event, span)) => Ok((event, span.start.line())),
        Err(error) => Err((error.marker().line(), format!("not valid YAML: {}", error.info()))),
    }));
    let mut root = Node { line: 1, value: Value::Null };
    loop {
        match reader.next()? {
            (Event::StreamEnd, _) => return Ok(root),
            (Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd, _) => {}
            (event, line) => match (reader.node(event, line, "", 0)?, &root.value) {
                (Node { value: Value::Null, .. }, _) => {}
                (node, Value::Null) => root = node,
                _ => {
                    return Err((
                        line,
                        "a second document begins here, but a config must be a single YAML document".into(),
                    ));
                }
            },
        }
    }
}

impl<'a, I: Iterator<Item = Result<(Event<'a>, usize), Failure>>> Reader<I> {
    fn next(&mut self) -> Result<(Event<'a>, usize), Failure> {
        self.0.next().unwrap_or(Ok((Event::StreamEnd, 0)))
    }

    /// The value of `key` that begins with `event`.
    fn node(&mut self, event: Event<'a>, line: usize, key: &str, depth: usize) -> Result<Node, Failure> {
        let value = match event {
            Event::Scalar(text, ScalarStyle::Plain, ..) if matches!(&*text, "" | "~" | "null" | "Null" | "NULL") => {
                Value::Null
            }
            Event::Scalar(text, ..) => Value::Text(text.into_owned()),
            _ if depth > MAX_DEPTH => return Err((line, format!("{key} is nested more than {MAX_DEPTH} deep"))),
            Event::SequenceStart(..) => Value::List(self.list(key, depth)?),
            Event::MappingStart(..) => Value::Map(self.map(key, depth)?),
            _ => return Err((line, format!("{key}: aliases are not supported; write the value out"))),
        };
        Ok(Node { line, value })
    }

    fn map(&mut self, parent: &str, depth: usize) -> Result<Vec<(String, Node)>, Failure> {
        let (mut pairs, mut seen) = (Vec::new(), HashMap::new());
        loop {
            let (name, line) = match self.next()? {
                (Event::MappingEnd, _) => return Ok(pairs),
                (Event::Scalar(name, ..), line) => (text::clean(name.as_bytes(), 80).to_string(), line),
                (_, line) => return Err((line, "expected a key".into())),
            };
            let key = below(parent, &name);
            if let Some(first) = seen.insert(name.clone(), line) {
                return Err((line, format!("{key} was already set on line {first}")));
            }
            let event = self.next()?.0;
            pairs.push((name, self.node(event, line, &key, depth + 1)?));
        }
    }

    fn list(&mut self, key: &str, depth: usize) -> Result<Vec<Node>, Failure> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd, _) => return Ok(items),
                (event, line) if items.len() < MAX_ITEMS => items.push(self.node(event, line, key, depth + 1)?),
                (_, line) => return Err((line, format!("{key}: a list may have at most {MAX_ITEMS} values"))),
            }
        }
    }
}

/// The path of a key.
pub(crate) fn below(parent: &str, name: &str) -> String {
    if parent.is_empty() { name.into() } else { format!("{parent}.{name}") }
}
