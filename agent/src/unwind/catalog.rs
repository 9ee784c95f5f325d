//! What the runtimes of all processes share.

use super::builds::Builds;
use super::statuses::RuntimeStatuses;
use sojourn_runtimes::Recipe;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Default)]
pub struct Catalog {
    pub statuses: RuntimeStatuses,
    pub(super) builds: Builds,
    last_serial: AtomicU64,
}

impl Catalog {
    pub fn new(statuses: RuntimeStatuses) -> Self {
        Self { statuses, ..Self::default() }
    }

    /// Gives it the next serial number.
    pub(super) fn number(&self, recipe: Recipe) -> Recipe {
        Recipe { serial: self.last_serial.fetch_add(1, Relaxed) + 1, ..recipe }
    }
}
