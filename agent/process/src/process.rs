//! One program in one process.

use crate::mapped_file::MappedFile;
use crate::mappings::{AddressSpace, Loaded, Mappings};
use crate::maps::{self, MAX_MAPPINGS};
use crate::moved_code::{Anchor, MovedCode, RemapChecks};
use crate::proc::{self, Executable, Reading, Surroundings, Survey};
use crate::{Memory, Placement, environment::Service};
use foldhash::HashMap;
use sojourn_binary::{Binary, Files, Pending, QUICK, Resource, VDSO};
use sojourn_model::{Frame, Labels, Region, fingerprint, labels, text};
use sojourn_symbols::exported;
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::{Arc, Weak};

/// Past this many mappings, a file is opened only when a stack passes through it.
const MAX_OPENED_AHEAD: usize = 512;

/// Where the name of a process's service comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum NamedBy {
    /// Its variables, or its process context.
    Variable,
    Unit,
    Program,
}

/// The kernel names a process by the path that started it, cut to 15 bytes. That of `/proc/self/exe` says nothing.
fn is_whole_name(name: &str) -> bool {
    (1..15).contains(&name.len()) && name != "exe" && !name.bytes().all(|byte| byte.is_ascii_digit())
}

/// What all processes share.
pub(crate) struct Shared {
    pub files: Arc<Files>,
    pub vdso: Option<Arc<Binary>>,
    /// Processes that were gone before their own labels could be read.
    pub unread: Cell<u64>,
    /// Calls of `exec`, after each of which the labels are read.
    pub execs: Cell<u64>,
    /// Without the pid, by the fingerprint of their identity. Each sweep empties it.
    pub labels: RefCell<HashMap<u64, Labels>>,
}

/// All that its labels come from, but for its pid.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct Identity {
    executable: Option<Executable>,
    /// What its command line calls it.
    command: Option<Arc<str>>,
    /// The leader's name at the start, which stands in where that is unknown.
    name: Option<Arc<str>>,
    is_kernel: bool,
    surroundings: Surroundings,
    /// From its process context, which no child inherits.
    published: Service,
}

#[derive(Default)]
struct State {
    /// Shared with the parent until either changes.
    mappings: Arc<Mappings>,
    /// How many mappings of files it has made.
    files_mapped: u64,
    remap_checks: RemapChecks,
    /// Whether its mappings came from `/proc`, here or in a parent, and so were not opened ahead.
    is_surveyed: bool,
    /// Whether they are just those that its own survey found.
    is_as_surveyed: bool,
    /// What its own survey found of a process context.
    context: Option<Option<u64>>,
    identity: Identity,
    /// The kernel maps the executable first, so after an `exec` the next mapping names it.
    awaits_executable: bool,
    /// Its pid may be another's by now.
    has_ended: bool,
    /// With whether it follows an `exec`.
    reading: Option<(Pending<Reading>, bool)>,
    cgroups: Option<u64>,
    /// The last attempt to read its cgroups failed.
    is_stale: bool,
    /// A slow `exec` was still at work when we looked, as on a cold disk or under a CPU limit.
    awaits_environment: bool,
    /// A title had overwritten its environment. The copy on the heap is yet to be read, of these processes in turn.
    moved_environments: Vec<u32>,
    /// The name of the program that ran `exec`, until its own is known.
    former_command: Option<Arc<str>>,
    /// Kept only for samples that come without their thread's name.
    thread_names: HashMap<u32, Arc<str>>,
    /// The last one that was handed out.
    address_space: Weak<AddressSpace>,
    /// With the fingerprint of the identity that they were made from.
    labels: Option<(u64, Labels)>,
}

pub struct Process {
    /// Never reused.
    pub id: u64,
    pub pid: u32,
    shared: Rc<Shared>,
    state: RefCell<State>,
}

impl Process {
    pub(crate) fn new(id: u64, pid: u32, shared: Rc<Shared>) -> Self {
        Self { id, pid, shared, state: RefCell::default() }
    }

    pub(crate) fn inherit(&self, parent: &Self) {
        parent.catch_up();
        parent.finish_reading();
        parent.read_moved_environment();
        let parent = parent.state.borrow();
        self.state.replace(State {
            mappings: parent.mappings.clone(),
            is_surveyed: parent.is_surveyed,
            identity: Identity { published: Service::default(), ..parent.identity.clone() },
            cgroups: parent.cgroups,
            is_stale: parent.is_stale,
            ..State::default()
        });
    }

    pub(crate) fn exec(&self, name: Arc<str>) {
        let mut state = self.state.borrow_mut();
        (state.mappings, state.identity.executable, state.identity.is_kernel) = Default::default();
        (state.awaits_executable, state.is_surveyed) = (true, false);
        state.identity.name = Some(name);
        state.former_command = state.identity.command.take();
        self.shared.execs.update(|count| count + 1);
        drop(state);
        self.start_reading(true);
    }

    fn start_reading(&self, after_exec: bool) {
        self.finish_reading();
        self.state.borrow_mut().reading = Some((self.read(after_exec), after_exec));
    }

    fn read(&self, with_environment: bool) -> Pending<Reading> {
        let pid = self.pid;
        self.shared.files.pool.start(Resource::Process(pid), QUICK, move || Reading::take(pid, with_environment))
    }

    /// Reads its environment again if the last attempt was too early. Gives whether it does.
    fn catch_up(&self) -> bool {
        let is_due = std::mem::take(&mut self.state.borrow_mut().awaits_environment);
        if is_due {
            self.start_reading(true);
        }
        is_due
    }

    fn finish_reading(&self) {
        let Some((pending, after_exec)) = self.state.borrow_mut().reading.take() else { return };
        let mut reading = pending.wait().unwrap_or_default();
        // That may have been a while ago.
        if reading.is_early {
            reading = self.read(true).wait().filter(|again| again.placement.is_some()).unwrap_or(reading);
        }
        // By then it may have run yet another program.
        let ours = self.state.borrow().identity.name.clone();
        reading.command.take_if(|command| command.first_thread_name.is_some() && command.first_thread_name != ours);
        if after_exec && reading.placement.is_none() {
            self.shared.unread.update(|count| count + 1);
        }
        self.learn(reading);
    }

    fn learn(&self, reading: Reading) {
        let mut state = self.state.borrow_mut();
        state.awaits_environment = reading.is_early;
        state.is_stale = reading.placement.is_none();
        let is_overwritten = reading.command.as_ref().is_some_and(|command| command.is_overwritten);
        if let Some(command) = reading.command {
            // A name that was read before a title took its place is the better one.
            let known = state.identity.command.take().filter(|_| is_overwritten);
            let inherited = state.former_command.take().filter(|_| command.is_worker);
            state.identity.command = known.or(inherited).or(command.name);
            // A worker may have cleared its own, as nginx's do.
            state.moved_environments = is_overwritten.then_some(self.pid).into_iter().chain(command.server).collect();
        }
        let known = &mut state.identity.surroundings;
        if let Some(found) = reading.placement {
            (known.placement, known.cgroup_paths) = found;
        }
        if let Some(service) = reading.service.filter(|service| !is_overwritten || service.name.is_some()) {
            known.service = service;
        }
    }

    /// A program that sets its title first copies its environment, and points the C library's `environ` there.
    fn read_moved_environment(&self) {
        const IN_C_LIBRARY: [&[u8]; 3] = [b"libc.so", b"libc-", b"ld-musl"];
        let mut state = self.state.borrow_mut();
        if state.mappings.len() == 0 || state.moved_environments.is_empty() {
            return;
        }
        let pids = std::mem::take(&mut state.moved_environments);
        drop(state);
        // A program that uses the variable itself holds it, and then the library's is null.
        let files = self.address_space().loaded(|name| IN_C_LIBRARY.iter().any(|start| name.starts_with(start)), 2);
        let address = |Loaded { binary, bias }: Loaded| {
            binary.layout().filter(|layout| !layout.is_32_bit)?;
            let found = binary.read(QUICK, |elf| exported::dynamic(elf, &["environ", "__environ"])).ok()?;
            Some(found.get("__environ").or(found.get("environ"))?.address.wrapping_add(bias))
        };
        let addresses: Vec<_> = files.into_iter().filter_map(address).collect();
        let read = move || {
            let of = |pid| addresses.iter().find_map(|&address| Service::read(&Memory::of(pid), address));
            pids.into_iter().filter_map(of).find(|service| *service != Service::default())
        };
        if let Some(service) = self.shared.files.pool.start(Resource::Process(self.pid), QUICK, read).wait().flatten() {
            self.state.borrow_mut().identity.surroundings.service = service;
        }
    }

    /// Reads all from `/proc` anew. What is known stays if the process is gone.
    pub(crate) fn survey(&self) {
        let pid = self.pid;
        let survey = self.shared.files.pool.start(Resource::Process(pid), QUICK, move || Survey::take(pid));
        let Some(survey) = survey.wait().flatten() else { return };
        self.finish_reading();
        self.learn(survey.reading);
        let mut state = self.state.borrow_mut();
        (state.identity.name, state.identity.is_kernel, state.awaits_executable) =
            (Some(survey.name), survey.is_kernel, false);
        state.identity.executable = survey.executable.or(state.identity.executable.take());
        if !survey.maps.code.is_empty() {
            (state.mappings, state.is_surveyed, state.context) = (Arc::default(), true, Some(survey.maps.context));
            state.is_as_surveyed = true;
        }
        drop(state);
        survey.maps.code.into_iter().for_each(|(region, anchors)| drop(self.add_region(region, anchors)));
    }

    /// Opens the file at once, as the process may not live until its first sample is read.
    pub(crate) fn map(&self, region: Region) {
        let mut state = self.state.borrow_mut();
        if std::mem::take(&mut state.awaits_executable) && region.inode.number != 0 {
            state.identity.executable = Some(Executable::at(&region.path));
        }
        state.is_as_surveyed = state.is_as_surveyed && state.mappings.has(&region);
        // Unmapped ranges pile up, since nothing reports them.
        if state.mappings.len() >= 2 * MAX_MAPPINGS {
            state.mappings = Arc::default();
            drop(state);
            return self.survey();
        }
        if maps::is_nameless(&region) && !state.mappings.is_contradicted_by(&region) {
            state.remap_checks.expect_remap();
        }
        let is_among_first = state.mappings.len() < MAX_OPENED_AHEAD;
        drop(state);
        let (file, moved) = self.add_region(region, Vec::new());
        if is_among_first {
            file.inspect(|file| file.start_opening(&self.shared.files, self.pid));
            moved.inspect(|moved| moved.start_comparing(&self.shared.files, self.pid));
        }
    }

    /// Makes up for the records that `mremap` lacks.
    fn find_remapped_code(&self) {
        let pid = self.pid;
        let read = self.shared.files.pool.start(Resource::Process(pid), QUICK, move || maps::nameless_code(pid));
        let mut regions = read.wait().unwrap_or_default();
        regions.retain(|region| self.state.borrow().mappings.is_contradicted_by(region));
        regions.into_iter().for_each(|region| self.map(region));
    }

    /// Returns the region's file, if that is yet to be opened, and the region itself if it may hold moved code.
    fn add_region(&self, region: Region, anchors: Vec<Anchor>) -> (Option<Arc<MappedFile>>, Option<Arc<MovedCode>>) {
        // .NET maps the code that it compiles from a memfd, in many small pieces, so that no page is writable and executable.
        let on_disk = region.inode.number != 0 && !region.path.starts_with(b"/memfd:doublemapper");
        let (range, is_vdso) = (region.range.clone(), region.path == VDSO.as_bytes());
        let region = if is_vdso { Region { offset: Default::default(), ..region } } else { region };
        // A 32-bit process has another vDSO than ours.
        let ours = self.shared.vdso.clone().filter(|_| is_vdso && range.start.0 > u32::MAX.into());
        let is_open = ours.is_some();
        let file = match ours {
            Some(vdso) => Some(Arc::new(MappedFile::of(region, vdso))),
            None => (on_disk || is_vdso).then(|| Arc::new(MappedFile::new(region))),
        };
        let mut state = self.state.borrow_mut();
        let moved = Arc::make_mut(&mut state.mappings).insert(range, file.clone(), anchors).filter(|_| !is_vdso);
        state.files_mapped += u64::from(on_disk || moved.is_some());
        (file.filter(|_| !is_open), moved)
    }

    /// Lets go of its files, so that their mounts can be removed, and gives what must be kept of it.
    pub(crate) fn release(&self) -> Identity {
        self.finish_reading();
        let mut state = self.state.borrow_mut();
        self.shared.unread.update(|count| count + u64::from(std::mem::take(&mut state.awaits_environment)));
        (state.mappings, state.thread_names) = Default::default();
        state.has_ended = true;
        state.identity.clone()
    }

    /// For a late report of a process that was released.
    pub(crate) fn remembered(self, identity: &Identity) -> Self {
        self.state.replace(State { identity: identity.clone(), has_ended: true, ..State::default() });
        self
    }

    pub(crate) fn name_thread(&self, tid: u32, name: Option<Arc<str>>) {
        let names = &mut self.state.borrow_mut().thread_names;
        match name {
            Some(name) => names.insert(tid, name),
            None => names.remove(&tid),
        };
    }

    pub fn thread_name(&self, tid: u32) -> Option<Arc<str>> {
        let known = self.state.borrow().thread_names.get(&tid).cloned();
        known.or_else(|| proc::thread_name(self.pid, tid).inspect(|name| self.name_thread(tid, Some(name.clone()))))
    }

    /// Reads its cgroups again, unless `token` shows that they are those of the last time, and an environment that is
    /// still due. Gives whether it reads.
    pub fn check_cgroups(&self, token: Option<u64>) -> bool {
        let last = std::mem::replace(&mut self.state.borrow_mut().cgroups, token);
        let can_move = !self.state.borrow().identity.is_kernel && !self.state.borrow().has_ended;
        let reads = (token.is_none() || token != last) && can_move;
        if reads {
            self.finish_reading();
        }
        let catches_up = self.catch_up();
        if reads && !catches_up {
            self.start_reading(false);
        }
        reads || catches_up
    }

    /// Whether what we know of its program and its cgroups was read from the process itself, or from its parent.
    pub fn is_well_known(&self) -> bool {
        self.finish_reading();
        let State { identity, is_stale, awaits_environment, .. } = &*self.state.borrow();
        identity.is_kernel || (!is_stale && !awaits_environment && identity.executable.is_some())
    }

    pub fn executable_path(&self) -> Option<Arc<str>> {
        Some(self.state.borrow().identity.executable.as_ref()?.path.clone())
    }

    /// A line for each hierarchy that gives another path.
    pub fn cgroup_paths(&self) -> Arc<str> {
        self.finish_reading();
        let identity = &self.state.borrow().identity;
        if identity.is_kernel { "/".into() } else { identity.surroundings.cgroup_paths.clone() }
    }

    pub fn placement(&self) -> Placement {
        self.finish_reading();
        self.state.borrow().identity.surroundings.placement.clone()
    }

    pub fn named_by(&self) -> NamedBy {
        self.finish_reading();
        let identity = &self.state.borrow().identity;
        match &identity.surroundings {
            Surroundings { service, .. } if service.name.is_some() || identity.published.name.is_some() => {
                NamedBy::Variable
            }
            Surroundings { placement, .. } if placement.unit.is_some() => NamedBy::Unit,
            _ => NamedBy::Program,
        }
    }

    pub fn address_space(&self) -> Arc<AddressSpace> {
        if self.state.borrow_mut().remap_checks.take_due() && !self.has_ended() {
            self.find_remapped_code();
        }
        let mut state = self.state.borrow_mut();
        let program = state.identity.executable.as_ref().map(|executable| executable.path.clone());
        let is_current = |it: &Arc<AddressSpace>| Arc::ptr_eq(&it.mappings, &state.mappings) && it.program == program;
        state.address_space.upgrade().filter(is_current).unwrap_or_else(|| {
            let (mappings, files) = (state.mappings.clone(), self.shared.files.clone());
            let space =
                Arc::new(AddressSpace { pid: self.pid, files_mapped: state.files_mapped, mappings, program, files });
            state.address_space = Arc::downgrade(&space);
            space
        })
    }

    /// Changes whenever it maps a file of code.
    pub fn files_mapped(&self) -> u64 {
        self.state.borrow().files_mapped
    }

    pub fn is_surveyed(&self) -> bool {
        self.state.borrow().is_surveyed
    }

    pub(crate) fn is_as_surveyed(&self) -> bool {
        self.state.borrow().is_as_surveyed
    }

    /// If its mappings were read from `/proc`: where they had its process context.
    pub fn survey_of_context(&self) -> Option<Option<u64>> {
        self.state.borrow().context
    }

    /// As its process context has them. Only its variables rank higher.
    pub fn name_service(&self, name: Option<Arc<str>>, version: Option<Arc<str>>) {
        self.state.borrow_mut().identity.published = Service { name, version, ..Service::default() };
    }

    pub fn has_ended(&self) -> bool {
        self.state.borrow().has_ended
    }

    /// Whether `wants` accepts the name of any of its files of code.
    pub fn has_file(&self, wants: impl Fn(&[u8]) -> bool) -> bool {
        let (mappings, wants) = (&self.state.borrow().mappings, |path: &[u8]| wants(text::file_name(path)));
        mappings.regions().any(|region| wants(&region.path)) || mappings.copies_of(wants).next().is_some()
    }

    pub fn labels(&self) -> Labels {
        self.finish_reading();
        self.read_moved_environment();
        let identity = fingerprint(&self.state.borrow().identity);
        let known = self.state.borrow_mut().labels.take().filter(|(source, _)| *source == identity);
        let new = || {
            let mut shared = self.shared.labels.borrow_mut();
            shared.entry(identity).or_insert_with(|| self.make_labels()).with(labels::PROCESS_PID, self.pid.to_string())
        };
        let labels = known.map_or_else(new, |(_, labels)| labels);
        self.state.borrow_mut().labels = Some((identity, labels.clone()));
        labels
    }

    fn make_labels(&self) -> Labels {
        let state = self.state.borrow();
        let Surroundings { placement, service, .. } = &state.identity.surroundings;
        let executable = state.identity.executable.as_ref().map(|executable| &*executable.name);
        let unit = placement.unit.as_deref();
        let service_name = (state.identity.is_kernel.then_some("kernel"))
            .or(service.name.as_deref())
            .or(state.identity.published.name.as_deref())
            .or(unit.and_then(|unit| unit.strip_suffix(".service")).filter(|name| !name.is_empty()))
            .or(state.identity.command.as_deref())
            .or(state.identity.name.as_deref().filter(|name| is_whole_name(name)))
            .or(executable)
            .or(state.identity.name.as_deref().filter(|name| !name.is_empty()));
        let pairs = [
            (labels::SERVICE_NAME, service_name.or(Some(Frame::UNKNOWN))),
            (labels::SERVICE_VERSION, service.version.as_deref().or(state.identity.published.version.as_deref())),
            (labels::SERVICE_NAMESPACE, service.namespace.as_deref()),
            (labels::SERVICE_INSTANCE, service.instance.as_deref()),
            (labels::EXECUTABLE_NAME, executable),
            (labels::SYSTEMD_UNIT, unit),
            (labels::CONTAINER_ID, placement.container_id.as_deref()),
            (labels::POD_UID, placement.pod_uid.as_deref()),
        ];
        pairs.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }
}
