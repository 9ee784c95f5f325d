//! All the windows of one run of `record` or `probe`, as one.

use parking_lot::{Mutex, MutexGuard};
use sojourn_model::Window;
use std::sync::Arc;
use std::time::Duration;

#[derive(Clone, Default)]
pub struct Whole(Arc<Mutex<Window>>);

impl Whole {
    /// Windows are merged as they close. Closing them is what frees the files of ended processes.
    pub const INTERVAL: Duration = Duration::from_secs(10);

    pub fn sink(&self) -> impl Fn(Window) + use<> {
        let whole = self.clone();
        move |window| whole.so_far().merge(&window)
    }

    pub fn so_far(&self) -> MutexGuard<'_, Window> {
        self.0.lock()
    }
}
