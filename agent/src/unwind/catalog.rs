//! What the runtimes of all processes share.

use super::builds::Builds;
use super::statuses::RuntimeStatuses;

#[derive(Default)]
pub struct Catalog {
    pub statuses: RuntimeStatuses,
    pub(super) builds: Builds,
}

impl Catalog {
    pub fn new(statuses: RuntimeStatuses) -> Self {
        Self { statuses, ..Self::default() }
    }
}
