//! What is added up for one window.

use crate::raw::{Entry, Ledger, Owner, RawFrame, Spent, Stacks, Threads, What};
use crate::{links::Mark, selection::Selection};
use foldhash::HashMap;
use sojourn_model::{Frame, Health, Labels, Loss, Usage, Value, labels};
use sojourn_process::Process;
use std::{collections::BTreeMap, mem::take, rc::Rc};

pub const LOST: &[RawFrame] = &[RawFrame::Marker(Frame::LOST)];
const KERNEL: &str = "kernel";
/// A build starts thousands of processes in one window, and their histograms take kilobytes each.
const MAX_UNFOLDED: usize = 1024;

pub struct Sums {
    pub selection: Selection,
    pub stacks: Stacks,
    pub health: Health,
    ledger: Ledger,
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
    ledger: Vec<((Threads, Spent), Entry)>,
}

/// A window's sums when it closes.
pub struct Totals {
    pub stacks: Stacks,
    pub health: Health,
    pub ledger: Ledger,
    pub labels: HashMap<u64, Labels>,
    pub by_workload: BTreeMap<Labels, Usage>,
}

impl Sums {
    pub fn new(selection: Selection) -> Self {
        let (stacks, health, ledger, owners, crowds, unfolded, by_workload) = Default::default();
        Self {
            selection,
            stacks,
            health,
            ledger,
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
        for (id, Unfolded { process, usage, ledger }) in self.unfolded.drain() {
            let Some(its) = self.selection.labels(&process) else { continue };
            self.by_workload.entry(its.workload()).or_default().merge(&usage);
            let next_id = Threads::NOBODY.process - 1 - self.crowds.len() as u64;
            let id = match self.owners.contains_key(&id) {
                true => id,
                false => *self.crowds.entry(its.filter(|name| name != labels::PROCESS_PID)).or_insert(next_id),
            };
            for ((threads, spent), more) in ledger {
                let entry = self.ledger.entry((Threads { process: id, ..threads }, spent)).or_default();
                entry.nanos += more.nanos;
                entry.sampled_nanos += more.sampled_nanos;
                entry.unobserved_nanos += more.unobserved_nanos;
            }
        }
        self.weight = 0;
    }

    pub fn has(&self, process: &Process) -> bool {
        self.unfolded.contains_key(&process.id)
    }

    fn unfolded(&mut self, process: &Rc<Process>) -> &mut Unfolded {
        if self.weight > MAX_UNFOLDED {
            self.fold();
        }
        self.unfolded.entry(process.id).or_insert_with(|| {
            self.weight += 1;
            Unfolded { process: process.clone(), usage: Usage::default(), ledger: Vec::new() }
        })
    }

    /// `histograms` is how many the caller adds to it.
    pub fn usage(&mut self, process: &Rc<Process>, histograms: usize) -> &mut Usage {
        self.weight += histograms;
        &mut self.unfolded(process).usage
    }

    pub fn enter(&mut self, process: &Rc<Process>, threads: &Threads, spent: Spent, entry: Entry) {
        if entry.nanos + entry.sampled_nanos + entry.unobserved_nanos > 0 {
            self.unfolded(process).ledger.push(((threads.clone(), spent), entry));
        }
    }

    pub fn keep_labels_of(&mut self, process: &Rc<Process>) {
        self.owners.entry(process.id).or_insert_with(|| process.clone());
    }

    pub fn add(
        &mut self,
        process: &Rc<Process>,
        mut owner: Owner,
        (frames, mark): (&[RawFrame], Option<Mark>),
        value: Value,
    ) {
        if value.weight == 0 {
            return;
        }
        self.keep_labels_of(process);
        self.unfolded(process);
        if !self.stacks.add_within(mark, owner.clone(), frames, value) {
            self.health.lose(Loss::WindowFull, 1);
            if let What::Wakeup { waker_frames, .. } = &mut owner.what {
                *waker_frames = 0;
            }
            let _always_fits = self.stacks.add(owner, LOST, value);
        }
    }

    /// For a stack of an idle CPU's, or for what stands in for lost ones.
    pub fn add_without_process(&mut self, owner: Owner, frames: &[RawFrame], value: Value) {
        if !self.stacks.add(owner.clone(), frames, value) {
            self.health.lose(Loss::WindowFull, 1);
            let _always_fits = self.stacks.add(owner, LOST, value);
        }
    }

    /// Leaves it empty for the next window.
    pub fn close(&mut self) -> Totals {
        self.owners.extend(self.unfolded.iter().map(|(&id, unfolded)| (id, unfolded.process.clone())));
        self.fold();
        self.unfolded = HashMap::default();
        let crowds = take(&mut self.crowds).into_iter().map(|(labels, id)| (id, labels));
        let owners = take(&mut self.owners).into_iter();
        let mut labels: HashMap<_, _> =
            owners.filter_map(|(id, process)| Some((id, self.selection.labels(&process)?))).chain(crowds).collect();
        let judge = &self.selection.judge;
        for (threads, service) in [(Threads::IDLE, KERNEL), (Threads::NOBODY, Frame::UNKNOWN)] {
            labels.insert(threads.process, judge.on_this_host(&Labels::from_iter([(labels::SERVICE_NAME, service)])));
        }
        if !self.idle.probes.is_empty() {
            self.by_workload.entry(labels[&Threads::IDLE.process].workload()).or_default().merge(&take(&mut self.idle));
        }
        self.health.lose(Loss::SpanLink, self.stacks.links.close());
        let (mut stacks, mut ledger) = (take(&mut self.stacks), take(&mut self.ledger));
        stacks.by_owner.retain(|owner, _| labels.contains_key(&owner.threads.process));
        ledger.retain(|(threads, _), _| labels.contains_key(&threads.process));
        Totals { stacks, health: take(&mut self.health), ledger, labels, by_workload: take(&mut self.by_workload) }
    }
}
