//! A window's sampled waits, in their order and with their threads, which its sums no longer tell.

use super::keys::{StackId, Waited};
use foldhash::HashMap;

/// Later waits only teach nothing. They are still counted and judged.
const MAX_WAITS: usize = 1 << 14;

/// A process's id in the table, and a thread's id.
pub type ThreadId = (u64, u32);

pub enum Ending {
    /// It lasts to the window's end.
    Open,
    Ended {
        nanos: u64,
        weight_nanos: u64,
    },
}

pub struct SampledWait {
    pub thread: ThreadId,
    pub waited: Waited,
    pub ending: Ending,
    pub stack: StackId,
    pub waker: Option<SampledWaker>,
}

#[derive(Clone, Copy)]
pub struct SampledWaker {
    /// Absent if it is no target.
    pub thread: Option<ThreadId>,
    pub stack: StackId,
    /// The kernel has lately seen it wait at the same place.
    pub waits_here_too: bool,
}

#[derive(Default)]
pub struct WaitLog {
    pub waits: Vec<SampledWait>,
    pub cpu_nanos: HashMap<ThreadId, u64>,
}

impl WaitLog {
    pub fn add(&mut self, wait: SampledWait) {
        if self.waits.len() < MAX_WAITS {
            self.waits.push(wait);
        }
    }

    pub fn add_cpu_time(&mut self, thread: ThreadId, nanos: u64) {
        if nanos > 0 && self.cpu_nanos.len() < MAX_WAITS {
            *self.cpu_nanos.entry(thread).or_default() += nanos;
        }
    }
}
