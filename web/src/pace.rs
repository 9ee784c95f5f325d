//! Spreads work out over time.

use parking_lot::Mutex;
use std::time::Duration;
use tokio::time::{Instant, sleep_until};

/// Each piece of work has a price in time. Up to `credit` may be owed, and then further work waits.
pub(crate) struct Pace {
    credit: Duration,
    paid_at: Mutex<Instant>,
}

impl Pace {
    pub fn new(credit: Duration) -> Self {
        Self { credit, paid_at: Mutex::new(Instant::now()) }
    }

    /// Gives the time at which all is paid.
    pub fn charge(&self, price: Duration) -> Instant {
        let mut paid_at = self.paid_at.lock();
        *paid_at = Instant::now().max(*paid_at) + price;
        *paid_at
    }

    /// Returns once work of that price may begin.
    pub async fn admit(&self, price: Duration) {
        let turn = self.charge(price).checked_sub(self.credit);
        if let Some(turn) = turn.filter(|&turn| turn > Instant::now()) {
            sleep_until(turn).await;
        }
    }
}
