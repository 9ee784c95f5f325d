//! Which process had a pid at a given time.

use crate::proc;
use crate::process::{Identity, Process, Shared};
use foldhash::{HashMap, HashSet};
use sojourn_binary::Files;
use sojourn_model::{Change, Health, Loss, text};
use std::rc::Rc;

const SECOND: u64 = 1_000_000_000;
/// By then the rings hold no more stacks of an ended process.
const KEEP_FILES: u64 = SECOND / 2;
/// By then the kernel has freed its threads, and sent their last totals.
const KEEP_LABELS: u64 = 15 * SECOND;

/// Which processes the table follows, besides the children of those that it knows.
pub struct Admission {
    /// The children of this thread of ours.
    pub launcher: Option<u32>,
    /// Those that this accepts when they run `exec`.
    pub admits: Box<dyn Fn(u32) -> bool>,
    /// Whether [`Table::apply`] is told of changes at all. If not, a process is read anew after each sweep.
    pub hears_changes: bool,
    /// Whether samples lack their thread's name, so that the table must follow those too.
    pub names_threads: bool,
}

enum Record {
    Full(Rc<Process>),
    /// Its id and its labels. A build ends thousands of processes a second, and most have the same.
    LabelsOnly(u64, Rc<Identity>),
}

struct Life {
    record: Record,
    start: u64,
    end: Option<u64>,
    /// The table's count of gaps when this was last known to be complete.
    gaps: u64,
    /// The start of its program, as the BPF programs gave it then. While they give the same, no `exec` was missed.
    image: Option<u64>,
}

impl Life {
    fn process(&self, pid: u32, shared: &Rc<Shared>) -> Rc<Process> {
        match &self.record {
            Record::Full(process) => process.clone(),
            Record::LabelsOnly(id, identity) => Process::new(*id, pid, shared.clone()).remembered(identity).into(),
        }
    }

    fn release(&mut self, identities: &mut HashSet<Rc<Identity>>) {
        if let Record::Full(process) = &self.record {
            let identity = Rc::new(process.release());
            let identity = identities.get(&identity).cloned().unwrap_or(identity);
            identities.insert(identity.clone());
            self.record = Record::LabelsOnly(process.id, identity);
        }
    }
}

pub struct Table {
    /// Each pid's holders, oldest first.
    lives: HashMap<u32, Vec<Life>>,
    /// Pids that the next sweep must look at.
    leaving: HashSet<u32>,
    /// Pids whose exit may have been lost, and that have shown no sign of life since.
    unconfirmed: HashSet<u32>,
    identities: HashSet<Rc<Identity>>,
    shared: Rc<Shared>,
    admission: Admission,
    gaps: u64,
    next_id: u64,
}

impl Table {
    pub fn new(files: Files, admission: Admission) -> Self {
        crate::viewpoint::prepare();
        let shared = Rc::new(Shared {
            vdso: files.vdso(),
            files: files.into(),
            unread: Default::default(),
            execs: Default::default(),
            labels: Default::default(),
        });
        let (lives, leaving, unconfirmed, identities) = Default::default();
        Self { lives, leaving, unconfirmed, identities, shared, admission, gaps: 0, next_id: 0 }
    }

    fn current_life(&self, pid: u32) -> Option<&Life> {
        self.lives.get(&pid)?.last().filter(|life| life.end.is_none())
    }

    pub fn living(&self, pid: u32) -> Option<Rc<Process>> {
        Some(self.current_life(pid)?.process(pid, &self.shared))
    }

    fn end(&mut self, pid: u32, time: u64) {
        if let Some(life) = self.lives.get_mut(&pid).and_then(|lives| lives.last_mut()) {
            life.end.get_or_insert(time);
            self.leaving.insert(pid);
        }
    }

    /// Starts a life as a copy of `parent`'s, which is as complete as that was.
    fn begin(&mut self, pid: u32, start: u64, parent: Option<u32>) -> Rc<Process> {
        self.next_id += 1;
        let process = Rc::new(Process::new(self.next_id, pid, self.shared.clone()));
        parent.and_then(|parent| self.living(parent)).inspect(|parent| process.inherit(parent));
        let parent = parent.filter(|&parent| parent != pid).and_then(|parent| self.current_life(parent));
        let life = Life {
            record: Record::Full(process.clone()),
            start,
            end: None,
            gaps: parent.map_or(self.gaps, |it| it.gaps),
            image: None,
        };
        self.end(pid, start);
        // Most pids have a life before `exec`, and one after.
        self.lives.entry(pid).or_insert_with(|| Vec::with_capacity(2)).push(life);
        process
    }

    /// A sweep finds a process gone while its last changes may still lie in the rings. The next sweep ends it again.
    fn reopen(&mut self, pid: u32, time: u64) {
        if let Some(life @ Life { record: Record::Full(_), .. }) = self.lives.get_mut(&pid).and_then(|it| it.last_mut())
        {
            life.end.take_if(|end| *end > time);
        }
    }

    pub fn apply(&mut self, time: u64, change: Change) {
        if let Change::Fork { parent: pid, .. } | Change::Exec { pid, .. } | Change::Map { pid, .. } = change {
            self.reopen(pid, time);
        }
        let thread_name = |name: &[u8]| text::clean(name, text::MAX_LABEL);
        let names_threads = self.admission.names_threads;
        match change {
            // A task outside our PID namespace.
            Change::Fork { pid: 0, .. } | Change::Exec { pid: 0, .. } => {}
            Change::Fork { pid, tid, parent, parent_tid } => {
                let creator = self.living(parent);
                if pid != parent {
                    if self.admission.launcher == Some(parent_tid) || creator.is_some() {
                        self.begin(pid, time, Some(parent));
                    } else {
                        self.end(pid, time);
                    }
                }
                if let (Some(creator), Some(process), true) = (creator, self.living(pid), names_threads) {
                    process.name_thread(tid, creator.thread_name(parent_tid));
                }
            }
            Change::Exec { pid, name } if self.living(pid).is_some() || (self.admission.admits)(pid) => {
                let process = self.begin(pid, time, Some(pid));
                process.exec(thread_name(&name));
                process.name_thread(pid, names_threads.then(|| thread_name(&name)));
            }
            Change::Rename { pid, tid, name } if names_threads => {
                self.living(pid).inspect(|process| process.name_thread(tid, Some(thread_name(&name))));
            }
            Change::Exec { .. } | Change::Rename { .. } => {}
            Change::Map { pid, region } => {
                if let Some(process) = self.living(pid) {
                    process.map(region);
                }
            }
            Change::Exit { pid, tid } => {
                if let Some(process) = self.living(pid) {
                    // The leader's name stays for the samples that follow its exit.
                    if tid != pid {
                        process.name_thread(tid, None);
                    }
                    // Any thread may be the last.
                    self.leaving.insert(pid);
                }
            }
            Change::Gap => self.distrust_all(),
            Change::GapEnd => self.distrust_changed(),
        }
    }

    fn distrust_all(&mut self) {
        self.gaps += 1;
        self.unconfirmed.extend(self.lives.keys());
    }

    /// The process has a living thread.
    pub fn confirm(&mut self, pid: u32) {
        self.unconfirmed.remove(&pid);
    }

    /// Has the next sweep look for the processes that weren't confirmed since records were lost.
    pub fn check_unconfirmed(&mut self) {
        self.leaving.extend(std::mem::take(&mut self.unconfirmed));
    }

    /// Whether a process may have ended that still holds its files.
    pub fn needs_sweep(&self) -> bool {
        let holds_files = |life: &Life| matches!(life.record, Record::Full(_));
        self.leaving.iter().filter_map(|pid| self.lives.get(pid)).flatten().any(holds_files)
    }

    /// What changed within a gap may have changed again, unheard. A survey made since has seen all of that.
    fn distrust_changed(&mut self) {
        let before = self.gaps;
        self.distrust_all();
        for life in self.lives.values_mut().filter_map(|lives| lives.last_mut()) {
            if life.gaps == before && matches!(&life.record, Record::Full(process) if process.is_as_surveyed()) {
                life.gaps = self.gaps;
            }
        }
    }

    /// Whether it is a process that we follow, and one of its threads has ended.
    pub fn is_leaving(&self, pid: u32) -> bool {
        self.leaving.contains(&pid)
    }

    /// Whether its last thread has ended, which a sweep may have yet to find.
    pub fn is_gone(&self, pid: u32) -> bool {
        self.current_life(pid).is_none() || (self.is_leaving(pid) && !proc::is_alive(pid))
    }

    /// The process that had `pid` at `time`. One that we don't know is read from `/proc`, and followed from then on.
    pub fn find(&mut self, pid: u32, time: u64) -> Rc<Process> {
        self.look_up(pid, time, true)
    }

    /// The same where only its labels matter. Lost records can have changed those only by an `exec`.
    pub fn find_for_labels(&mut self, pid: u32, time: u64) -> Rc<Process> {
        self.look_up(pid, time, !self.admission.hears_changes)
    }

    fn look_up(&mut self, pid: u32, time: u64, needs_mappings: bool) -> Rc<Process> {
        let lives = self.lives.get_mut(&pid).map_or(&mut [][..], Vec::as_mut_slice);
        let at = lives.iter().rposition(|life| life.start <= time).unwrap_or(0);
        let is_last = at + 1 >= lives.len();
        let start = match lives.get_mut(at) {
            // Unless we hear of each exec, only a later time tells of one.
            Some(life) if is_last && !self.admission.hears_changes && life.start < time => time,
            Some(Life { end: Some(end), .. }) if is_last && *end < time => *end,
            Some(life) => {
                let process = life.process(pid, &self.shared);
                let is_same_program = life.image.replace(time) == Some(time);
                if life.end.is_none() && life.gaps != self.gaps && (needs_mappings || !is_same_program) {
                    life.gaps = self.gaps;
                    process.survey();
                }
                return process;
            }
            None if self.admission.hears_changes => 0,
            None => time,
        };
        let process = self.begin(pid, start, None);
        process.survey();
        // Its exit may have passed before we knew it.
        self.leaving.insert(pid);
        process
    }

    /// Notes which processes have ended, and forgets those that ended a while ago. Call it about once a second.
    ///
    /// The table has been told of all that happened up to `horizon`.
    pub fn sweep(&mut self, now: u64, horizon: u64) {
        if !self.admission.hears_changes {
            self.distrust_all();
            self.check_unconfirmed();
        }
        self.leaving.retain(|&pid| {
            let Some(lives) = self.lives.get_mut(&pid) else { return false };
            if let Some(life) = lives.last_mut().filter(|life| life.end.is_none() && !proc::is_alive(pid)) {
                life.end = Some(now);
            }
            let ended_before = |life: &Life, ago: u64| life.end.is_some_and(|end| horizon.saturating_sub(end) > ago);
            lives
                .iter_mut()
                .filter(|life| ended_before(life, KEEP_FILES))
                .for_each(|life| life.release(&mut self.identities));
            lives.retain(|life| !ended_before(life, KEEP_LABELS));
            let has_ended_lives = lives.iter().any(|life| life.end.is_some());
            if lives.is_empty() {
                self.lives.remove(&pid);
            }
            has_ended_lives
        });
        self.identities.retain(|identity| Rc::strong_count(identity) > 1);
        // A burst of processes mustn't leave its mark for good.
        self.lives.shrink_to(4 * self.lives.len());
        self.leaving.shrink_to(4 * self.leaving.len());
        self.shared.labels.take();
        self.shared.files.forget_closed();
    }

    /// As of the last sweep.
    pub fn living_count(&self) -> usize {
        self.lives.len().saturating_sub(self.leaving.len())
    }

    /// How many pids it remembers.
    pub fn size(&self) -> usize {
        self.lives.len()
    }

    pub fn count_losses(&self, health: &mut Health) {
        health.lose(Loss::Labels, self.shared.unread.take());
        health.add(sojourn_model::Count::Execs, self.shared.execs.take());
        self.shared.files.count_losses(health);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use sojourn_binary::Place;
    use sojourn_model::{Inode, ProcessAddress, Region, labels};

    /// Past the largest pid, so that `/proc` has nothing to add.
    const PID: u32 = 5_000_000;
    const LAUNCHER: u32 = PID + 9;

    fn table() -> Table {
        let admission = Admission {
            launcher: Some(LAUNCHER),
            admits: Box::new(|_| false),
            hears_changes: true,
            names_threads: false,
        };
        Table::new(Files::default(), admission)
    }

    fn fork(table: &mut Table, time: u64, pid: u32, parent: u32) {
        table.apply(time, Change::Fork { pid, tid: pid, parent, parent_tid: parent });
    }

    fn exec(table: &mut Table, time: u64, pid: u32, path: &str) {
        table.apply(time, Change::Exec { pid, name: text::file_name(path.as_bytes()).to_vec() });
        let range = ProcessAddress(time)..ProcessAddress(time + 1);
        let inode = Inode { device: (0, 0), number: time };
        table.apply(
            time,
            Change::Map { pid, region: Region { range, offset: Default::default(), inode, path: path.into() } },
        );
    }

    fn service(table: &mut Table, pid: u32, time: u64) -> String {
        table.find(pid, time).labels().get(labels::SERVICE_NAME).unwrap().to_owned()
    }

    #[test]
    fn a_pid_means_the_program_that_it_ran_at_the_time() {
        let mut table = table();
        fork(&mut table, 10, PID, LAUNCHER);
        exec(&mut table, 20, PID, "/bin/first");
        fork(&mut table, 30, PID + 1, PID);
        exec(&mut table, 40, PID, "/bin/second");
        assert_eq!(
            [(PID, 35), (PID, 45), (PID + 1, 45)].map(|(pid, time)| service(&mut table, pid, time)),
            ["first", "second", "first"]
        );

        let mapped = |table: &mut Table, pid, address| {
            table.find(pid, 45).address_space().locate(ProcessAddress(address)).is_some()
        };
        assert_eq!(
            [(PID, 20), (PID, 40), (PID + 1, 20)].map(|(pid, at)| mapped(&mut table, pid, at)),
            [false, true, true]
        );
    }

    #[test]
    fn a_gaps_end_has_a_process_read_again_only_if_a_record_contradicted_its_survey() {
        let (mut table, pid) = (table(), std::process::id());
        let is_in_file =
            |table: &mut Table, at| matches!(table.find(pid, 5).address_space().locate(at), Some(Place::InFile(..)));
        let ours = table.find(pid, 1).address_space().region_named(|name| name.starts_with(b"sojourn")).unwrap();

        table.apply(2, Change::Gap);
        let process = table.find(pid, 2);
        table.apply(3, Change::Map { pid, region: ours.clone() });
        table.apply(4, Change::GapEnd);
        let mapped = process.files_mapped();
        assert_eq!(table.find(pid, 5).files_mapped(), mapped);

        table.apply(5, Change::Gap);
        assert!(table.find(pid, 5).files_mapped() > mapped);
        table.apply(5, Change::Map { pid, region: Region { inode: Inode::default(), ..ours.clone() } });
        assert!(!is_in_file(&mut table, ours.range.start));
        table.apply(5, Change::GapEnd);
        assert!(is_in_file(&mut table, ours.range.start));
    }

    #[test]
    fn after_lost_records_labels_are_read_again_only_of_a_program_that_may_be_new() {
        let (mut table, pid) = (table(), std::process::id());
        table.find(pid, 1);
        let mapped = table.find(pid, 1).files_mapped();
        table.apply(2, Change::Gap);
        assert_eq!(table.find_for_labels(pid, 1).files_mapped(), mapped);
        assert_eq!(table.find_for_labels(pid, 3).files_mapped(), 2 * mapped);
    }

    #[test]
    fn what_a_process_did_before_a_sweep_found_it_gone_still_counts() {
        let mut table = table();
        table.find(PID, 0);
        table.sweep(100, 100);
        exec(&mut table, 20, PID, "/bin/late");
        fork(&mut table, 30, PID + 1, PID);
        assert_eq!([PID, PID + 1].map(|pid| service(&mut table, pid, 35)), ["late"; 2]);
    }

    #[test]
    fn an_unprofiled_process_that_reuses_a_pid_is_not_followed() {
        let mut table = table();
        fork(&mut table, 10, PID, LAUNCHER);
        exec(&mut table, 20, PID, "/bin/ours");
        fork(&mut table, 30, PID, PID + 5);
        exec(&mut table, 40, PID, "/bin/other");
        assert!(table.living(PID).is_none());
        assert_eq!(service(&mut table, PID, 25), "ours");
    }

    #[test]
    fn an_ended_process_gives_up_its_files_and_later_its_entry() {
        let mut table = table();
        fork(&mut table, 10, PID, LAUNCHER);
        exec(&mut table, 20, PID, "/bin/brief");
        table.apply(30, Change::Exit { pid: PID, tid: PID });
        table.sweep(SECOND, SECOND);
        table.sweep(2 * SECOND, 2 * SECOND);
        assert!(table.find(PID, 25).address_space().locate(ProcessAddress(20)).is_none());
        assert_eq!(service(&mut table, PID, 25), "brief");
        table.sweep(20 * SECOND, 20 * SECOND);
        assert!(table.lives.is_empty() && table.leaving.is_empty());
    }
}
