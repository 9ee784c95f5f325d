//! One probe, and the places that it is attached to: the kernel, or each file of its name.

use super::allowance::{self, Allowance};
use super::{files::FileName, plans};
use sojourn_binary::{Binary, QUICK};
use sojourn_capture::probes::{Attacher, Attachment, Plan};
use sojourn_config::probes::Spec;
use sojourn_model::probe::ProbeState;
use sojourn_model::{Inode, State, Status};
use std::time::{Duration, Instant};
use std::{collections::BTreeSet, sync::Arc};

const MAX_FILES: usize = 32;
/// Of the processes that run a file, so many are remembered.
const MAX_USERS: usize = 64;
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

struct File {
    inode: Inode,
    binary: Arc<Binary>,
    /// It is the one in our own root, which is probed whether or not anybody runs it.
    is_own: bool,
    users: BTreeSet<u32>,
}

struct Place {
    /// Before the file, so that it is detached first.
    attachment: Option<Attachment>,
    plan: Result<Plan, String>,
    /// Why the last attempt to attach it failed, and when that was. The cause may pass, as a lack of descriptors does.
    failure: Option<(String, Instant)>,
    file: Option<File>,
}

impl Place {
    fn working_plan(&self) -> Result<&Plan, &String> {
        self.failure.as_ref().map_or(self.plan.as_ref(), |(problem, _)| Err(problem))
    }
}

pub struct Probe {
    nth: usize,
    spec: Spec,
    pub file_name: Option<FileName>,
    places: Vec<Place>,
    /// Why it can be attached nowhere.
    problem: Option<String>,
    /// What has happened that leaves hits out.
    remarks: BTreeSet<String>,
    allowance: Option<Allowance>,
    firings: u64,
    is_paused: bool,
    paused: Duration,
}

impl Probe {
    /// `rate` is the number of CPUs that it may take.
    pub fn new(
        nth: usize,
        spec: &Spec,
        outcome: Result<Option<(Plan, Attachment)>, String>,
        rate: Option<f64>,
    ) -> Self {
        let problem = outcome.as_ref().err().cloned();
        let in_kernel =
            |(plan, attachment)| Place { attachment: Some(attachment), plan: Ok(plan), failure: None, file: None };
        Self {
            nth,
            spec: spec.clone(),
            file_name: spec.point.file().filter(|_| problem.is_none()).map(FileName::new),
            places: outcome.ok().flatten().map(in_kernel).into_iter().collect(),
            problem,
            remarks: BTreeSet::new(),
            allowance: rate.map(Allowance::new),
            firings: 0,
            is_paused: false,
            paused: Duration::ZERO,
        }
    }

    fn files(&mut self) -> impl Iterator<Item = &mut File> {
        self.places.iter_mut().filter_map(|place| place.file.as_mut())
    }

    pub fn has_only_other_files(&mut self, (inode, binary): &(Inode, Arc<Binary>)) -> bool {
        !self.places.is_empty() && !self.files().any(|file| file.is(*inode, binary))
    }

    /// Looks anew for what its name means in our own root, where a deployment may have changed a link.
    pub fn look_up_name(&mut self) {
        self.file_name = self.file_name.as_ref().and(self.spec.point.file()).map(FileName::new);
        self.files().for_each(|file| file.is_own = false);
    }

    /// Notes that `pid` runs that file, and gives whether it is a known one.
    pub fn knows(&mut self, inode: Inode, pid: u32) -> bool {
        self.files().find(|file| file.inode == inode).map(|file| file.add_user(Some(pid))).is_some()
    }

    /// Attaches to a file that `user` has mapped, or to our own. Gives whether it is a new one.
    pub fn adopt(
        &mut self,
        attacher: &mut Attacher,
        inode: Inode,
        binary: Arc<Binary>,
        user: Option<u32>,
        only_in: &[u32],
    ) -> bool {
        if self.files().find(|file| file.is(inode, &binary)).map(|file| file.add_user(user)).is_some() {
            return false;
        }
        if self.places.len() >= MAX_FILES {
            self.remarks
                .insert(format!("more than {MAX_FILES} files match the probe's file name, and the rest aren't probed"));
            return false;
        }
        let plan = plans::plan(&binary, &self.spec, attacher.reads_user_memory());
        let mut file = File { inode, binary, is_own: false, users: BTreeSet::new() };
        file.add_user(user);
        self.places.push(Place { attachment: None, plan, failure: None, file: Some(file) });
        self.attach(attacher, only_in);
        true
    }

    pub fn note_late_file(&mut self) {
        self.remarks
            .insert("a file was probed only after a process mapped it, so its first hits may be missing".into());
    }

    fn attach(&mut self, attacher: &mut Attacher, only_in: &[u32]) {
        let is_due = |place: &Place| place.failure.as_ref().is_none_or(|(_, time)| time.elapsed() >= RETRY_INTERVAL);
        for place in self.places.iter_mut().filter(|it| it.attachment.is_none() && !self.is_paused && is_due(it)) {
            let pids = if place.file.is_some() { only_in } else { &[] };
            match place.plan.as_ref().map(|plan| attacher.attach(self.nth, plan, pids)) {
                Ok(Ok(attachment)) => (place.attachment, place.failure) = (Some(attachment), None),
                Ok(Err(problem)) => place.failure = Some((problem, Instant::now())),
                Err(_) => {}
            }
        }
    }

    /// Leaves files that were written over, as its breakpoints would lie amid the new code. Gives whether there were any.
    pub fn leave_changed_files(&mut self) -> bool {
        let has_changed = |file: &File| file.binary.layout().is_some() && file.binary.read(QUICK, |_| ()).is_err();
        let has_left = self.places.extract_if(.., |place| place.file.as_ref().is_some_and(has_changed)).count() > 0;
        self.remarks.extend(
            has_left.then(|| "a probed file changed, so hits are missing from then until it was probed again".into()),
        );
        has_left
    }

    /// Gives whether there is a file that no known process runs. It keeps its mount busy for as long as we hold it.
    pub fn has_unused_file(&mut self) -> bool {
        self.files().for_each(|file| file.users.retain(|&pid| sojourn_process::is_alive(pid)));
        self.files().any(|file| file.is_unused())
    }

    pub fn leave_unused_files(&mut self) {
        self.places.retain(|place| !place.file.as_ref().is_some_and(File::is_unused));
    }

    /// Takes it out, or puts it back, as the budget demands.
    pub fn keep_budget(&mut self, attacher: &mut Attacher, passed: Duration, only_in: &[u32]) {
        let firings = attacher.firings(self.nth);
        let new = firings - std::mem::replace(&mut self.firings, firings);
        let price = if self.spec.point.file().is_some() { allowance::TRAP } else { allowance::KERNEL_HOOK };
        // A pause lasts until it is attached again.
        let is_out = !self.paused.is_zero()
            && self.places.iter().any(|place| place.failure.is_some())
            && self.places.iter().all(|place| place.attachment.is_none());
        self.paused += if self.is_paused || is_out { passed } else { Duration::ZERO };
        self.is_paused = self.allowance.as_mut().is_some_and(|it| it.spend(price.mul_f64(new as f64), passed));
        self.places.iter_mut().filter(|_| self.is_paused).for_each(|place| place.attachment = None);
        self.attach(attacher, only_in);
    }

    pub fn state(&self, attacher: Option<&Attacher>) -> ProbeState {
        let plans = || self.places.iter().filter_map(|place| place.working_plan().ok());
        let within =
            |place: &Place| place.file.as_ref().map_or(String::new(), |it| format!("{}: ", it.binary.info.path));
        let fault = |place: &Place| place.working_plan().err().map(|problem| format!("{}{problem}", within(place)));
        let mut faults = self.problem.iter().cloned().chain(self.places.iter().filter_map(fault));
        let (state, reason) = match (plans().next(), faults.next(), &self.file_name) {
            (None, Some(fault), _) => (State::Failed, fault),
            (None, None, name) => (State::Failed, name.as_ref().map(FileName::why_missing).unwrap_or_default()),
            _ if self.is_paused => (State::Degraded, "the probe fires too often for the budget, and is paused".into()),
            (Some(_), Some(fault), _) => (State::Degraded, format!("the probe is not attached to {fault}")),
            (Some(plan), None, None) => (State::Ok, plan.means.clone()),
            (Some(plan), None, Some(_)) => {
                let files = self.places.iter().filter_map(|place| Some(&*place.file.as_ref()?.binary.info.path));
                (State::Ok, format!("{} in {}", plan.means, files.collect::<Vec<_>>().join(", ")))
            }
        };
        let notes: BTreeSet<_> = plans().flat_map(|plan| &plan.notes).chain(&self.remarks).cloned().collect();
        ProbeState {
            name: self.spec.name.clone(),
            status: Status::new("probes", state, reason),
            is_attached: self.places.iter().any(|place| place.attachment.is_some()),
            is_timed: plans().any(|plan| !plan.ends.is_empty()),
            notes: notes.into_iter().collect(),
            lost: attacher.map(|attacher| attacher.losses(self.nth)).unwrap_or_default(),
            paused_nanos: self.paused.as_nanos() as u64,
        }
    }
}

impl File {
    /// Containers of one image reach one file through an overlay each, and two probes in it would count twice. An
    /// overlay keeps the low half of the file's number.
    fn is(&self, inode: Inode, binary: &Binary) -> bool {
        self.inode.number as u32 == inode.number as u32 && self.binary.info.content_hash == binary.info.content_hash
    }

    fn add_user(&mut self, user: Option<u32>) {
        self.is_own |= user.is_none();
        self.users.extend(user.filter(|_| self.users.len() < MAX_USERS));
    }

    fn is_unused(&self) -> bool {
        !self.is_own && self.users.is_empty()
    }
}
