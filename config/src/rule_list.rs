//! Reads a list of rules, of any kind.

use crate::yaml::{Failure, Node};

pub(crate) const MAX_RULES: usize = 256;

/// Reads each item of a list of rules.
pub(crate) fn each<T>(key: &str, list: &Node, read: fn(&str, &Node) -> Result<T, Failure>) -> Result<Vec<T>, Failure> {
    if list.items().len() > MAX_RULES {
        return list.refuse(format!("{key}: there may be at most {MAX_RULES} rules"));
    }
    list.items().iter().enumerate().map(|(nth, node)| read(&format!("{key}[{nth}]"), node)).collect()
}
