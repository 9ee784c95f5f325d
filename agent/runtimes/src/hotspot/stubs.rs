//! The names of the stubs that HotSpot generates. Its code cache knows only the few blobs that hold them all.

use sojourn_model::text;
use sojourn_process::Memory;
use std::{ops::Range, sync::Arc};

/// `StubCodeDesc::_list`, which isn't exported.
pub const SYMBOL: &str = "_ZN12StubCodeDesc5_listE";
const MAX_STUBS: usize = 2048;
const MAX_NAME: usize = 128;

#[derive(Default)]
pub struct StubNames {
    /// The address of the pointer to the newest stub. Each links to the one before it, and none is freed.
    list: Option<u64>,
    newest: u64,
    /// Each stub's code, and the address of its name.
    stubs: Vec<(Range<u64>, u64)>,
}

impl StubNames {
    pub fn new(list: Option<u64>) -> Self {
        Self { list, ..Self::default() }
    }

    pub fn at(&mut self, memory: &Memory, address: u64) -> Option<Arc<str>> {
        let newest = memory.pointer(self.list?, 0)?;
        if std::mem::replace(&mut self.newest, newest) != newest {
            let read = |node| memory.read::<[u64; 5]>(node);
            let nodes = std::iter::successors(read(newest), |&[next, ..]| read(next)).take(MAX_STUBS);
            self.stubs = nodes.map(|[_, _group, name, start, end]| (start..end, name)).collect();
            // A stub that is still being generated has no end yet.
            self.newest *= u64::from(self.stubs.iter().all(|(code, _)| code.end != 0));
        }
        let (_, name) = self.stubs.iter().find(|(code, _)| code.contains(&address))?;
        let name = text::clean(&memory.string(*name, MAX_NAME)?, MAX_NAME);
        // Java 26 and 27 each decorate it in their own way.
        Some(
            name.trim_start_matches("Stub Generator ").trim_end_matches(" (stub gen)").trim_end_matches("_stub").into(),
        )
    }

    pub fn weight(&self) -> usize {
        size_of_val(&*self.stubs)
    }
}
