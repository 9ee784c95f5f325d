//! What a source of names says of an address.

use std::sync::Arc;

/// A function, and the place in it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Line {
    pub name: Option<Arc<str>>,
    pub file: Option<Arc<str>>,
    /// 0 if unknown.
    pub line: u32,
    /// Where the function is declared. 0 if unknown.
    pub start_line: u32,
    pub is_go: bool,
}
