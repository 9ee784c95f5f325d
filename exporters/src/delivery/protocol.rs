//! What delivery must know of one kind of request.

/// Gives the requests that stand for one, or none if it can't be parted.
type Parts = fn(&[u8]) -> Option<Vec<Vec<u8>>>;

pub struct Protocol {
    /// Of the exporter, and of its queue's folder.
    pub name: &'static str,
    /// Of the config.
    pub(crate) section: &'static str,
    pub(crate) path: &'static str,
    pub(crate) grpc_path: &'static str,
    pub(crate) content_type: &'static str,
    /// Whether the queue holds its requests gzipped.
    pub(crate) gzipped: bool,
    /// What a successful answer says was refused all the same, and whether that is more than a warning.
    pub(crate) rejected_part: fn(&[u8]) -> Option<(String, bool)>,
    /// The reason in the body of a refusal, unless that is plain text.
    pub(crate) reason: fn(&[u8]) -> Option<String>,
    pub(crate) halve: Parts,
    /// A request for each series, as Pyroscope may keep some of them and yet ask for all again.
    pub(crate) separate: Parts,
    pub(crate) when_not_found: &'static str,
}

/// Two copies of `whole`, each with half of a list in it. `None` if that has fewer than two items.
pub(crate) fn halves<T: Clone, Item>(whole: &T, list: impl Fn(&mut T) -> Option<&mut Vec<Item>>) -> Option<[T; 2]> {
    let (mut first, mut second) = (whole.clone(), whole.clone());
    let middle = list(&mut first).filter(|items| items.len() > 1)?.len() / 2;
    list(&mut first)?.truncate(middle);
    list(&mut second)?.drain(..middle);
    Some([first, second])
}
