//! What the status says of each runtime that was seen.

use parking_lot::{Mutex, MutexGuard};
use sojourn_model::{State, Status, text};
use std::collections::BTreeMap;
use std::sync::Arc;

/// A process can claim any version.
const MAX_LINES: usize = 64;
/// A program's first and last few stacks usually fall short.
const FEW: u64 = 20;

/// A family, a version, and why its frames can't be had, if so.
pub type StatusKey = (&'static str, Arc<str>, Option<&'static str>);

#[derive(Default)]
struct Counts {
    processes: u64,
    stacks: u64,
    short: u64,
}

#[derive(Clone, Default)]
pub struct RuntimeStatuses {
    lines: Arc<Mutex<BTreeMap<StatusKey, Counts>>>,
    /// On tasks and heaps, each with its state and its count of processes.
    remarks: Arc<Mutex<BTreeMap<StatusKey, (State, u64)>>>,
}

fn seen_in(version: &str, processes: u64) -> String {
    format!("{version} in {processes} process{}", if processes == 1 { "" } else { "es" })
}

impl RuntimeStatuses {
    fn lines(&self) -> MutexGuard<'_, BTreeMap<StatusKey, Counts>> {
        self.lines.lock()
    }

    pub fn add_process(&self, family: &'static str, version: &str, obstacle: Option<&'static str>) -> StatusKey {
        let (mut key, mut lines) = ((family, text::clean(version.as_bytes(), text::MAX_LABEL), obstacle), self.lines());
        if lines.len() >= MAX_LINES && !lines.contains_key(&key) {
            key.1 = "another version".into();
        }
        lines.entry(key.clone()).or_default().processes += 1;
        key
    }

    pub fn remove_process(&self, key: &StatusKey) {
        self.lines().retain(|its, line| {
            line.processes -= u64::from(its == key);
            line.processes > 0
        });
    }

    /// Moves one process to a line with this obstacle.
    pub fn mark_degraded(&self, key: &StatusKey, obstacle: &'static str) -> StatusKey {
        self.remove_process(key);
        self.add_process(key.0, &key.1, Some(obstacle))
    }

    pub fn add_remark(&self, name: &'static str, state: State, version: &str, remark: &'static str) {
        let (mut key, mut remarks) = ((name, version.into(), Some(remark)), self.remarks.lock());
        if remarks.len() >= MAX_LINES && !remarks.contains_key(&key) {
            key.1 = "another version".into();
        }
        remarks.entry(key).or_insert((state, 0)).1 += 1;
    }

    pub fn add_stack(&self, key: &StatusKey, fell_short: bool) {
        if let Some(line) = self.lines().get_mut(key) {
            line.stacks += 1;
            line.short += u64::from(fell_short);
        }
    }

    pub fn statuses(&self) -> Vec<Status> {
        let status = |((family, version, obstacle), Counts { processes, stacks, short }): (&StatusKey, &Counts)| {
            let seen = seen_in(version, *processes);
            match obstacle {
                Some(why) => Status::new(family, State::Degraded, format!("{seen} shows only native frames: {why}")),
                None => {
                    let state = if *short > FEW.max(stacks / 20) { State::Degraded } else { State::Ok };
                    Status::new(family, state, format!("{seen}; {short} of {stacks} stacks lack some of its names"))
                }
            }
        };
        let remark = |((name, version, remark), &(state, processes)): (&StatusKey, &(State, u64))| {
            Status::new(name, state, format!("{}: {}", seen_in(version, processes), remark.unwrap_or_default()))
        };
        self.lines().iter().map(status).chain(self.remarks.lock().iter().map(remark)).collect()
    }
}
