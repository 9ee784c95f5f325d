//! What is added up for one window.

use super::keys::{Owner, SlowEvent, SpanLink, StackId, StackKind, ThreadTimes, Threads, TimeKind, TimeSum};
use super::{selection::Selection, stacks::Stacks};
use crate::unwind::RawFrame;
use foldhash::HashMap;
use sojourn_model::{Frame, Health, Labels, Loss, Usage, Value, labels};
use sojourn_process::Process;
use std::{collections::BTreeMap, mem::take, rc::Rc};

const KERNEL: &str = "kernel";
/// A build starts thousands of processes in one window, and their histograms take kilobytes each.
const MAX_UNFOLDED: usize = 1024;
const MAX_SLOW_EVENTS: usize = 1 << 15;

pub struct Sums {
    pub selection: Selection,
    pub stacks: Stacks,
    pub health: Health,
    times: ThreadTimes,
    /// The processes that keep their own labels: those with a stack, and those that live on. By their id.
    owners: HashMap<u64, Rc<Process>>,
    /// Ids that stand for all the other processes with these labels.
    crowds: HashMap<Labels, u64>,
    unfolded: HashMap<u64, Unfolded>,
    by_workload: BTreeMap<Labels, Usage>,
    /// The hits of probes that belong to no process: those on idle CPUs.
    pub idle: Usage,
    /// How many entries and histograms `unfolded` has had.
    weight: usize,
}

struct Unfolded {
    process: Rc<Process>,
    usage: Usage,
    times: Vec<((Threads, TimeKind), TimeSum)>,
}

/// A window's sums when it closes.
pub struct WindowSums {
    pub stacks: Stacks,
    pub health: Health,
    pub times: ThreadTimes,
    pub labels: HashMap<u64, Labels>,
    pub by_workload: BTreeMap<Labels, Usage>,
}

impl Sums {
    pub fn new(selection: Selection) -> Self {
        let (stacks, health, times, owners, crowds, unfolded, by_workload) = Default::default();
        Self {
            selection,
            stacks,
            health,
            times,
            owners,
            crowds,
            unfolded,
            by_workload,
            idle: Usage::default(),
            weight: 0,
        }
    }

    /// Moves the usage of processes to their workloads. That is best left until the window closes, when their labels
    /// are surest.
    fn fold(&mut self) {
        for (id, Unfolded { process, usage, times }) in self.unfolded.drain() {
            let Some(its) = self.selection.labels(&process) else { continue };
            self.by_workload.entry(its.workload()).or_default().merge(&usage);
            let next_id = Threads::NOBODY.process - 1 - self.crowds.len() as u64;
            let id = match self.owners.contains_key(&id) {
                true => id,
                false => *self.crowds.entry(its.filter(|name| name != labels::PROCESS_PID)).or_insert(next_id),
            };
            for ((threads, spent), more) in times {
                let entry = self.times.entry((Threads { process: id, ..threads }, spent)).or_default();
                entry.nanos += more.nanos;
                entry.sampled_nanos += more.sampled_nanos;
                entry.unobserved_nanos += more.unobserved_nanos;
            }
        }
        self.weight = 0;
    }

    fn unfolded(&mut self, process: &Rc<Process>) -> &mut Unfolded {
        if self.weight > MAX_UNFOLDED {
            self.fold();
        }
        self.unfolded.entry(process.id).or_insert_with(|| {
            self.weight += 1;
            Unfolded { process: process.clone(), usage: Usage::default(), times: Vec::new() }
        })
    }

    /// `histograms` is how many the caller adds to it.
    pub fn usage(&mut self, process: &Rc<Process>, histograms: usize) -> &mut Usage {
        self.weight += histograms;
        &mut self.unfolded(process).usage
    }

    pub fn add_time(&mut self, process: &Rc<Process>, threads: &Threads, spent: TimeKind, entry: TimeSum) {
        if entry.nanos + entry.sampled_nanos + entry.unobserved_nanos > 0 {
            self.unfolded(process).times.push(((threads.clone(), spent), entry));
        }
    }

    pub fn keep_labels_of(&mut self, process: &Rc<Process>) {
        self.owners.entry(process.id).or_insert_with(|| process.clone());
    }

    /// `[lost]` if the window has no room for it.
    pub fn intern(&mut self, frames: &[RawFrame]) -> StackId {
        self.stacks.intern(frames).unwrap_or_else(|| {
            self.health.lose(Loss::WindowFull, 1);
            StackId::LOST
        })
    }

    pub fn add(&mut self, process: &Rc<Process>, owner: Owner, stack: StackId, span: Option<SpanLink>, value: Value) {
        self.keep_labels_of(process);
        self.unfolded(process);
        self.add_without_process(owner, stack, span, value);
    }

    pub fn add_slow(&mut self, process: &Rc<Process>, event: SlowEvent) {
        if self.stacks.slow.len() >= MAX_SLOW_EVENTS {
            return self.health.lose(Loss::WindowFull, 1);
        }
        self.keep_labels_of(process);
        self.unfolded(process);
        self.stacks.slow.push(event);
    }

    /// For a stack of an idle CPU's, or for what stands in for lost ones.
    pub fn add_without_process(&mut self, mut owner: Owner, stack: StackId, span: Option<SpanLink>, value: Value) {
        if stack != StackId::LOST && self.stacks.add(owner.clone(), stack, span, value) {
            return;
        }
        self.health.lose(Loss::WindowFull, (stack != StackId::LOST).into());
        if let StackKind::Wakeup { waker, waker_stack, .. } = &mut owner.kind {
            (*waker, *waker_stack) = (None, StackId::EMPTY);
        }
        let _always_fits = self.stacks.add(owner, StackId::LOST, span, value);
    }

    /// Leaves it empty for the next window.
    pub fn close(&mut self) -> WindowSums {
        self.owners.extend(self.unfolded.iter().map(|(&id, unfolded)| (id, unfolded.process.clone())));
        self.fold();
        self.unfolded = HashMap::default();
        let crowds = take(&mut self.crowds).into_iter().map(|(labels, id)| (id, labels));
        let owners = take(&mut self.owners).into_iter();
        let mut labels: HashMap<_, _> =
            owners.filter_map(|(id, process)| Some((id, self.selection.labels(&process)?))).chain(crowds).collect();
        let filter = &self.selection.filter;
        for (threads, service) in [(Threads::IDLE, KERNEL), (Threads::NOBODY, Frame::UNKNOWN)] {
            labels.insert(threads.process, filter.on_this_host(&Labels::from_iter([(labels::SERVICE_NAME, service)])));
        }
        if !self.idle.probes.is_empty() {
            self.by_workload.entry(labels[&Threads::IDLE.process].workload()).or_default().merge(&take(&mut self.idle));
        }
        self.health.lose(Loss::SpanLink, self.stacks.links.close());
        let (mut stacks, mut times) = (take(&mut self.stacks), take(&mut self.times));
        stacks.sums.retain(|(owner, _), _| labels.contains_key(&owner.threads.process));
        stacks.slow.retain(|event| labels.contains_key(&event.threads.process));
        times.retain(|(threads, _), _| labels.contains_key(&threads.process));
        WindowSums { stacks, health: take(&mut self.health), times, labels, by_workload: take(&mut self.by_workload) }
    }
}
