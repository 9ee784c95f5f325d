//! What is known of one process, and when to look at it again.

use crate::context::{self, Published, Schema};
use crate::{MILLISECOND, SECOND, Shared, tls};
use sojourn_abi::spans::SpanRecipe;
use sojourn_binary::{QUICK, Resource};
use sojourn_process::{Memory, Process};
use std::rc::{Rc, Weak};

const MAX_FILES: usize = 512;
/// A look passes over all mappings of code, and a process may make tens of thousands in one burst.
const PAUSE_PER_MAPPING: u64 = MILLISECOND / 2;
/// No record tells of the process context's mapping. So a process that gives no sign of one is searched only at these
/// ages, and when it loads more code.
const SEARCH_AGES: [u64; 2] = [2 * SECOND, 60 * SECOND];
const MAX_SEARCHES: u32 = 16;
const REREAD_AFTER: u64 = 5 * SECOND;
/// A process may publish its parts in any order.
const GRACE: u64 = 2 * SECOND;
const NEVER: u64 = u64::MAX;

pub struct Watch {
    pub id: u64,
    pub recipe: Option<SpanRecipe>,
    process: Weak<Process>,
    first_seen: u64,
    /// Its count of mapped files at the last look that left nothing to do.
    files_seen: Option<u64>,
    next_look: u64,
    /// Whether one of its files has the thread-local symbol, and whether one is of a Go that we can't read.
    has_symbol: bool,
    has_strange_go: bool,
    /// The address of its process context, and what was last read there.
    context: Option<u64>,
    published: Published,
    /// When to search for that, or to read it again.
    next_read: u64,
    searches: u32,
    /// Since when it has published something that we can't read. `NEVER` once that was told.
    hindered_since: Option<u64>,
}

impl Watch {
    pub fn new(process: &Rc<Process>) -> Self {
        let (survey, now) = (process.survey_of_context(), sojourn_abi::now());
        Self {
            id: process.id,
            recipe: None,
            process: Rc::downgrade(process),
            first_seen: now,
            files_seen: None,
            next_look: 0,
            has_symbol: false,
            has_strange_go: false,
            context: survey.flatten(),
            published: Published::default(),
            next_read: match survey {
                Some(Some(_)) => 0,
                Some(None) => now + SEARCH_AGES[1],
                None => now + SEARCH_AGES[0],
            },
            searches: 0,
            hindered_since: None,
        }
    }

    pub fn has_ended(&self) -> bool {
        self.process.upgrade().is_none_or(|process| process.has_ended())
    }

    pub fn is_settled(&self, process: &Process) -> bool {
        self.files_seen == Some(process.files_mapped())
    }

    /// Whether to tell that the kernel took no recipe. Many Go programs can set labels, and never do.
    pub fn minds_refusal(&mut self) -> bool {
        let surely_publishes = self.has_symbol || self.published.schema != Schema::None;
        surely_publishes && self.hindered_since.replace(NEVER) != Some(NEVER)
    }

    /// Gives, once, why its spans can't be read.
    pub fn update(&mut self, shared: &mut Shared, process: &Process, tid: u32) -> Option<&'static str> {
        let now = sojourn_abi::now();
        if now >= self.next_read {
            self.read_context(shared, process, tid, now);
        }
        if !self.is_settled(process) && now >= self.next_look {
            self.look(shared, process, tid, now);
            self.recipe.iter_mut().for_each(|recipe| recipe.made_ns = now);
        }
        let reads_tls = self.recipe.is_some_and(|recipe| recipe.tls_form != 0);
        let obstacle = match self.published.schema {
            Schema::Unknown => Some("its threadlocal.schema_version is not supported"),
            Schema::Go if self.has_strange_go => Some("reading pprof labels is not supported for its Go version"),
            _ if self.has_symbol && !reads_tls => {
                Some("the thread-local offset of its otel_thread_ctx_v1 can't be determined")
            }
            Schema::Tls if !reads_tls => Some("none of its files exports otel_thread_ctx_v1"),
            _ => None,
        };
        match (obstacle, self.hindered_since) {
            (_, Some(NEVER)) => {}
            (None, _) => self.hindered_since = None,
            (Some(_), Some(since)) if now - since >= GRACE => {
                self.hindered_since = Some(NEVER);
                return obstacle;
            }
            (Some(_), since) => self.hindered_since = since.or(Some(now)),
        }
        None
    }

    fn read_context(&mut self, shared: &mut Shared, process: &Process, tid: u32, now: u64) {
        if self.context.is_none() {
            let Some(left) = shared.searches_left.checked_sub(1) else { return };
            (shared.searches_left, self.searches) = (left, self.searches + 1);
        }
        let (pid, known, time) = (process.pid, self.context, self.published.time);
        let job = move || {
            let address = known.or_else(|| sojourn_process::find_context(tid))?;
            Some((address, context::read(&Memory::of(pid).or(tid), address, time)))
        };
        let (address, reading) = shared.pool.start(Resource::Process(pid), QUICK, job).wait().flatten().unzip();
        self.context = address.filter(|_| !matches!(reading, Some(Err(context::Absent))));
        if let Some(Ok(Some(published))) = reading {
            process.name_service(published.name.clone(), published.version.clone());
            if published.schema != self.published.schema {
                (self.files_seen, self.next_look) = (None, 0);
            }
            self.published = published;
        }
        let age = now.saturating_sub(self.first_seen);
        // Soon at first, as a service publishes when it starts.
        let soon = now + age.max(50 * MILLISECOND);
        self.next_read = match self.context {
            Some(_) => soon.min(now + REREAD_AFTER),
            None if self.searches >= MAX_SEARCHES => NEVER,
            None if self.has_symbol || known.is_some() => soon,
            None => SEARCH_AGES.into_iter().find(|&it| it > age).map_or(NEVER, |it| self.first_seen + it),
        };
    }

    fn look(&mut self, shared: &mut Shared, process: &Process, tid: u32, now: u64) {
        let (age, is_first) = (now.saturating_sub(self.first_seen), self.next_look == 0);
        self.next_look = now + (age / 8).max(process.files_mapped().saturating_mul(PAUSE_PER_MAPPING)).min(5 * SECOND);
        let mut files_seen = Some(process.files_mapped());
        // The libraries of a process that is older than the agent aren't open, and opening all of a host's would cost much.
        let with_libraries = self.context.is_some() || self.has_symbol || !process.is_surveyed();
        let (mut places, mut go, had_symbol) = (Vec::new(), None, std::mem::take(&mut self.has_symbol));
        for loaded in process.address_space().loaded(|_| with_libraries, MAX_FILES) {
            let Ok(found) = shared.inspector.of(&loaded.binary) else {
                files_seen = None;
                continue;
            };
            self.has_symbol |= found.tls.is_some();
            self.has_strange_go |= matches!(found.go, Some(None));
            places.extend(found.tls.flatten().map(|access| (access, loaded.bias)));
            go = go.or(found.go.flatten());
        }
        let mut recipe = SpanRecipe::default();
        (recipe.go_form, recipe.go_labels) = go.map_or((0, 0), |labels| (labels.form, labels.offset));
        // A program's definition takes the place of any library's.
        let first = places.into_iter().min_by_key(|(access, _)| !matches!(access, tls::Access::Fixed(_)));
        if let Some((access, bias)) = first.filter(|_| matches!(self.published.schema, Schema::None | Schema::Tls)) {
            let (pid, is_glibc) = (process.pid, process.has_file(tls::is_glibcs_loader));
            let resolve = move || access.resolve(&Memory::of(pid).or(tid), bias, is_glibc);
            match shared.pool.start(Resource::Process(pid), QUICK, resolve).wait().flatten() {
                Some(place) => (recipe.tls_form, recipe.tls_module, recipe.tls_offset) = place,
                None => files_seen = None,
            }
        }
        (self.files_seen, self.recipe) = (files_seen, Some(recipe).filter(|it| *it != SpanRecipe::default()));

        if self.context.is_none() && self.searches < MAX_SEARCHES {
            if self.has_symbol && !had_symbol {
                self.next_read = now;
            } else if !is_first && age > SEARCH_AGES[0] {
                self.next_read = self.next_read.min(now + (SEARCH_AGES[0] << self.searches));
            }
        }
    }
}
