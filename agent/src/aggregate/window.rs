//! A window as it leaves the aggregator: stacks of addresses, with no names yet.

use super::keys::ThreadTimes;
use super::stacks::Stacks;
use crate::filter::Undecided;
use crate::unwind::RawFrame;
use foldhash::HashMap;
use sojourn_model::{Labels, ProfileKind, Window};
use std::sync::Arc;

/// What turns the weights of an event's samples into its total.
#[derive(Clone, Copy)]
pub enum EventScale {
    Factor(f64),
    /// They share out their threads' exact count.
    ByThread,
}

pub struct RawWindow {
    /// Complete, but its profiles have no stacks yet.
    pub window: Window,
    pub stacks: Stacks,
    pub times: ThreadTimes,
    /// By the process's id.
    pub labels: HashMap<u64, Labels>,
    /// One for each sampled event.
    pub events: Vec<(ProfileKind, EventScale)>,
    /// From the events' clock to Unix time.
    pub clock_offset: u64,
    pub undecided: Undecided,
    pub is_last: bool,
    pub sheds_caches: bool,
}

/// What passes from the aggregator to the symbolizer.
pub enum Output {
    Window(Box<RawWindow>),
    /// Frames of the open window whose files nothing else needs. They are named now, so that those can be closed. The
    /// sender has a clone of the token, by which it can tell when that is done.
    Orphans {
        frames: Vec<RawFrame>,
        token: Arc<()>,
    },
}
