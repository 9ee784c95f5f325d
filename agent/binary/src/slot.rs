//! The result of a search that runs on another thread, such as a binary's debug file.

use crate::SLOW;
use parking_lot::{Condvar, Mutex};
use std::time::{Duration, Instant};

struct State<T> {
    found: Option<T>,
    /// When a search that hasn't ended began.
    searching: Option<Instant>,
}

/// Its value may arrive at any time.
pub(crate) struct Slot<T> {
    state: Mutex<State<T>>,
    search_ended: Condvar,
}

impl<T: Clone> Slot<T> {
    pub fn empty() -> Self {
        Self { state: State { found: None, searching: None }.into(), search_ended: Condvar::new() }
    }

    pub fn begin_search(&self) {
        self.state.lock().searching = Some(Instant::now());
    }

    pub fn end_search(&self) {
        self.state.lock().searching = None;
        self.search_ended.notify_all();
    }

    pub fn fill(&self, value: T) {
        self.state.lock().found = Some(value);
    }

    pub fn is_searched(&self) -> bool {
        self.state.lock().searching.is_some_and(|since| since.elapsed() < SLOW)
    }

    /// Waits for the search until it is `timeout` old.
    pub fn get(&self, timeout: Duration) -> Option<T> {
        let mut state = self.state.lock();
        if let Some(since) = state.searching {
            self.search_ended.wait_while_until(&mut state, |state| state.searching.is_some(), since + timeout);
        }
        state.found.clone()
    }
}
