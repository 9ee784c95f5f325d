//! Keeps many holders of bytes within one budget.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A share of a budget, which returns when this is dropped.
#[derive(Debug)]
pub(crate) struct Claim(Arc<AtomicU64>, u64);

impl Claim {
    pub fn take(used: &Arc<AtomicU64>, bytes: u64, budget: u64) -> Option<Self> {
        used.fetch_update(Relaxed, Relaxed, |used| used.checked_add(bytes).filter(|&sum| sum <= budget)).ok()?;
        Some(Self(used.clone(), bytes))
    }

    /// It never grows.
    pub fn shrink_to(&mut self, bytes: u64) {
        let bytes = bytes.min(self.1);
        self.0.fetch_sub(self.1 - bytes, Relaxed);
        self.1 = bytes;
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}
