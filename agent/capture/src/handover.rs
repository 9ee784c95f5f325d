//! Lets one capture end at the very moment from which another counts, so that a reload neither loses nor repeats a call.
//!
//! Both run for a while. Each then closes a window on its own thread, and they meet at each step that reads the kernel.

use parking_lot::{Condvar, Mutex};
use std::time::Duration;

/// After this long the other side is taken to have failed.
const TIMEOUT: Duration = Duration::from_secs(5);

type Action = Box<dyn FnOnce() + Send>;

/// What a running capture tells the one that is to replace it, whose own measurements it would disturb.
#[derive(Clone, Copy, Debug, Default)]
pub struct Calibration {
    pub(crate) dispatch_nanos: Option<f64>,
}

#[derive(Default)]
struct Meetings {
    /// That of the side which has come first.
    waiting: Option<Action>,
    held: u64,
    /// Of the last.
    time: u64,
    has_failed: bool,
}

#[derive(Default)]
pub struct Handover {
    meetings: Mutex<Meetings>,
    has_met: Condvar,
}

impl Handover {
    /// Waits for the other side, runs both sides' actions in a row, and gives both the same time.
    fn meet(&self, action: Action) -> u64 {
        let mut meetings = self.meetings.lock();
        let number = meetings.held;
        if meetings.waiting.is_none() && !meetings.has_failed {
            meetings.waiting = Some(action);
            self.has_met.wait_while_for(&mut meetings, |meetings| meetings.held == number, TIMEOUT);
            if meetings.held != number {
                return meetings.time;
            }
            meetings.has_failed = true;
        } else {
            action();
        }
        meetings.waiting.take().into_iter().for_each(|action| action());
        (meetings.held, meetings.time) = (number + 1, crate::now());
        self.has_met.notify_all();
        meetings.time
    }
}

/// Runs `action`, in step with the other side if there is one, and gives the time.
pub(crate) fn in_step(handover: Option<&Handover>, action: impl FnOnce() + Send + 'static) -> u64 {
    match handover {
        Some(handover) => handover.meet(Box::new(action)),
        None => {
            action();
            crate::now()
        }
    }
}
