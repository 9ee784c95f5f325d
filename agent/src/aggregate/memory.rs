//! Follows each process's resident memory from window to window, for its workload's total, leaks and kills.

use super::keys::{Owner, StackId, StackKind, Threads};
use super::sums::Sums;
use crate::inspect::{Rise, Trend};
use foldhash::HashMap;
use sojourn_capture::ProcessMemory;
use sojourn_model::{Growing, Resident, Value};
use sojourn_process::Process;
use std::{mem::take, rc::Rc};

/// A process's anonymous memory is followed from this size, and leaks once it has steadily grown by that, in so many
/// seconds.
const FOLLOWED_BYTES: u64 = 4 << 20;
const LEAKED_BYTES: f64 = (16 << 20) as f64;
const LEAK_SECONDS: f64 = 15.0;
/// A stack of the heap is behind that if it has grown by this part of it. Go's profile lags by two collections.
const HEAP_SHARE: f64 = 0.1;
/// A killed process's threads have all reported by then.
const KILL_NANOS: u64 = 120_000_000_000;

struct Kill {
    process: Rc<Process>,
    time: u64,
    peak: u64,
    limit: Option<u64>,
}

/// All by the process's id.
#[derive(Default)]
pub struct MemoryLevels {
    levels: HashMap<u64, (Rc<Process>, Resident)>,
    trends: HashMap<u64, (Rc<Process>, Trend)>,
    /// In this window: the stack whose live heap has grown most, and by how much.
    suspects: HashMap<u64, (StackId, f64)>,
    kills: Vec<Kill>,
    killed: HashMap<u64, u64>,
}

impl MemoryLevels {
    pub fn note(&mut self, process: &Rc<Process>, memory: ProcessMemory) {
        match memory {
            ProcessMemory::Resident(resident) => drop(self.levels.insert(process.id, (process.clone(), resident))),
            ProcessMemory::OomKilled { peak, limit } => {
                let time = sojourn_abi::now();
                if self.killed.insert(process.id, time).is_none() {
                    self.kills.push(Kill { process: process.clone(), time, peak, limit });
                }
                // Only its last thread knows the peak, and the kernel may have reaped its pages before that.
                let last = self.trends.get(&process.id).map_or(0, |(_, trend)| trend.last() as u64);
                let its = self.kills.iter_mut().filter(|kill| kill.process.id == process.id);
                its.for_each(|kill| kill.peak = kill.peak.max(peak).max(last));
            }
        }
    }

    pub fn note_heap(&mut self, process: &Process, stack: StackId, risen: f64) {
        let known = self.suspects.entry(process.id).or_insert((stack, risen));
        *known = if risen > known.1 { (stack, risen) } else { *known };
    }

    pub fn close_window(&mut self, sums: &mut Sums) {
        let (now, levels, suspects) = (sojourn_abi::now(), take(&mut self.levels), take(&mut self.suspects));
        for (&id, (process, resident)) in &levels {
            sums.usage(process, 0).resident = Some(*resident);
            if resident.anonymous >= FOLLOWED_BYTES {
                let (_, trend) = self.trends.entry(id).or_insert_with(|| (process.clone(), Trend::default()));
                trend.add(now as f64 / 1e9, resident.anonymous as f64);
            }
        }
        let add = |sums: &mut Sums, process: &Rc<Process>, kind, grown: f64, weight: u64| {
            let suspect = suspects.get(&process.id).filter(|(_, risen)| *risen >= HEAP_SHARE * grown);
            let owner = Owner { threads: Threads { process: process.id, name: None }, kind };
            sums.add(process, owner, suspect.map_or(StackId::UNSAMPLED, |it| it.0), None, Value { samples: 0, weight });
        };
        // One that has ended in this window has its last verdict in it.
        for (process, trend) in self.trends.values().filter(|(process, _)| !self.killed.contains_key(&process.id)) {
            if let Some(Rise { amount, per_hour }) = trend.rise(LEAKED_BYTES, LEAK_SECONDS) {
                // The heap's growth is that of about the last ten minutes.
                add(sums, process, StackKind::Leak(Growing::Memory), amount.min(per_hour / 6.0), per_hour as u64);
            }
        }
        for Kill { process, time, peak, limit } in take(&mut self.kills) {
            sums.usage(&process, 0).oom_kills += 1;
            let lately = self.trends.get(&process.id).and_then(|(_, trend)| trend.rise(LEAKED_BYTES, LEAK_SECONDS));
            let grown = lately.map_or(peak as f64, |rise| rise.amount.min(rise.per_hour / 6.0));
            add(sums, &process, StackKind::OomKill { time, limit }, grown, peak);
        }
        self.trends.retain(|id, _| levels.get(id).is_some_and(|(_, resident)| resident.anonymous >= FOLLOWED_BYTES));
        self.killed.retain(|_, time| now - *time < KILL_NANOS);
    }
}
