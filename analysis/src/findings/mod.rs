//! What is wrong with each service, in ranked sentences that name the user's own functions.
//!
//! [`Evidence`] is read once from any source. [`threads`] finds where threads run or are held up, [`causes`] adds who
//! is behind that, and [`failures`] finds bursts of failing system calls. [`tasks`] finds where goroutines and async
//! tasks are held up or pile up, and [`memory`] finds leaks and kills for lack of memory.

mod causes;
mod failures;
mod memory;
mod samples;
mod tasks;
#[cfg(test)]
mod tests;
mod threads;

use samples::{Function, Sample};
use serde::{Deserialize, Serialize};
use sojourn_model::{Frame, Labels, Profile, ProfileKind, Reason, Syscalls, labels};
use std::collections::{BTreeMap, BTreeSet};
use std::{fmt, time::Duration};

/// How many services without a finding are named in text.
const MOST_NAMED: usize = 12;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub service: String,
    /// `cpu`, a wait's reason, `errors`, `leak` or `oom`.
    pub reason: String,
    /// The innermost function of the user's own code, or a caller where that work is spread over many.
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// How many threads or tasks were there, on average. For memory, bytes a second.
    pub average: f64,
    pub text: String,
    /// What it is ranked by: `average`, weighed by how much else it holds up.
    #[serde(skip)]
    importance: f64,
    /// Unknown for a finding that was read from JSON.
    #[serde(skip)]
    pub(crate) proof: Option<Proof>,
}

/// Where a reader can check a finding.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Proof {
    /// Under its function, in the profile of this kind.
    Stacks(ProfileKind),
    /// Among the system calls.
    Errno(String),
}

impl Finding {
    fn new(service: &str, reason: &str, function: Option<Function<'_>>, average: f64, text: String) -> Self {
        Self {
            service: service.into(),
            reason: reason.into(),
            function: function.map(|it| it.name.into()),
            file: function.and_then(|it| it.file).map(Into::into),
            line: function.map(|it| it.line).filter(|&line| line > 0),
            average,
            text,
            importance: average,
            proof: None,
        }
    }

    fn shown_in(self, kind: ProfileKind) -> Self {
        Self { proof: Some(Proof::Stacks(kind)), ..self }
    }

    /// For a finding about threads, which was made from the profile `time`.
    fn shown_in_part_of(self, time: &ProfileKind) -> Self {
        let kind = match Reason::ALL.into_iter().find(|reason| reason.name() == self.reason) {
            None => ProfileKind::Cpu,
            // These name the function that runs or allocates, which needn't be the one that waits.
            Some(Reason::RunQueue | Reason::Throttled | Reason::Gc) => time.clone(),
            Some(_) => ProfileKind::OffCpu,
        };
        self.shown_in(kind)
    }
}

/// All that was recorded of some time. A source may lack any part.
#[derive(Default)]
pub struct Evidence {
    /// Wall time, or else a profile of on-CPU or off-CPU time.
    pub time: Option<Profile>,
    pub wakeups: Option<Profile>,
    pub tail: Option<Profile>,
    pub tasks: Option<Profile>,
    pub leaks: Option<Profile>,
    pub oom_kills: Option<Profile>,
    /// These two only explain a leak or a kill, and aren't read without one.
    pub growth: Option<Profile>,
    pub resident: Option<Profile>,
    pub syscalls: Option<Syscalls>,
    /// What the windows cover, where that is less than the profile's span.
    pub covered: Option<Duration>,
}

impl Evidence {
    /// `read` gives the profile of a kind, if the source has one.
    pub fn read<E>(mut read: impl FnMut(&ProfileKind) -> Result<Option<Profile>, E>) -> Result<Self, E> {
        let mut time = None;
        for kind in [ProfileKind::Wall, ProfileKind::Cpu, ProfileKind::OffCpu] {
            time = read(&kind)?;
            if time.is_some() {
                break;
            }
        }
        let (leaks, oom_kills) = (read(&ProfileKind::Leaks)?, read(&ProfileKind::OomKills)?);
        let (growth, resident) = match leaks.iter().chain(&oom_kills).all(Profile::is_empty) {
            true => (None, None),
            false => (read(&ProfileKind::Growth)?, read(&ProfileKind::Resident)?),
        };
        let (wakeups, tail, tasks) =
            (read(&ProfileKind::Wakeups)?, read(&ProfileKind::Tail)?, read(&ProfileKind::Tasks)?);
        Ok(Self { time, wakeups, tail, tasks, leaks, oom_kills, growth, resident, ..Self::default() })
    }

    /// Whether such a stack is needed. Idle threads are most of a host's stacks, and tell nothing. But the ledger shows
    /// which services there are, and idle tasks may be leaked ones.
    pub fn needs(kind: &ProfileKind, labels: &Labels) -> bool {
        matches!(kind, ProfileKind::Ledger | ProfileKind::Tasks) || !crate::waits::is_idle(labels)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Findings {
    /// The most important first.
    pub findings: Vec<Finding>,
    /// The services that have none.
    pub healthy: Vec<String>,
    /// What could not be looked for.
    pub notes: Vec<String>,
}

/// What is known of one service.
#[derive(Default)]
struct Service<'a> {
    name: &'a str,
    samples: Vec<Sample<'a>>,
    wakeups: Vec<causes::Wakeup<'a>>,
}

fn service_of(labels: &Labels) -> &str {
    labels.get(labels::SERVICE_NAME).unwrap_or(Frame::UNKNOWN)
}

impl Findings {
    pub fn new(evidence: &Evidence) -> Self {
        let profiles = [&evidence.time, &evidence.tasks, &evidence.leaks].into_iter().flatten();
        let spans = profiles.map(|it| it.span).chain(evidence.syscalls.iter().map(|it| it.span));
        let seconds = evidence.covered.or(spans.map(|span| span.duration()).max()).unwrap_or_default().as_secs_f64();
        let mut found = Self::default();
        if seconds == 0.0 {
            found.notes.push(
                "findings need a duration, but this time range has no data or the profile doesn't record its length"
                    .into(),
            );
            return found;
        }
        found.notes.extend(match evidence.time.as_ref().map(|profile| &profile.kind) {
            Some(ProfileKind::Wall) => None,
            Some(ProfileKind::Cpu) => {
                Some("the offcpu signal wasn't recorded, so there are no findings about waits".into())
            }
            Some(_) => Some("on-CPU time wasn't recorded, so there are no findings about it".into()),
            None => Some(
                "neither the cpu nor the offcpu signal was recorded, so there are no findings about threads".into(),
            ),
        });

        let mut services = BTreeMap::<&str, Service>::new();
        for (name, sample) in evidence.time.iter().flat_map(|time| samples::of(time, seconds)) {
            services.entry(name).or_insert_with(|| Service { name, ..Service::default() }).samples.push(sample);
        }
        for (name, wakeup) in evidence.wakeups.iter().flat_map(causes::wakeups) {
            services.entry(name).and_modify(|service| service.wakeups.push(wakeup));
        }
        if let Some(time) = &evidence.time {
            found
                .findings
                .extend(services.values().flat_map(threads::findings).map(|it| it.shown_in_part_of(&time.kind)));
        }
        found.findings.extend(evidence.syscalls.iter().flat_map(|it| failures::findings(it, &evidence.tail, seconds)));
        found.findings.extend(tasks::findings(evidence, seconds).into_iter().map(|it| it.shown_in(ProfileKind::Tasks)));
        found.findings.extend(memory::findings(evidence, seconds));
        found.findings.sort_by(|a, b| b.importance.total_cmp(&a.importance));

        let callers = evidence.syscalls.iter().flat_map(|calls| calls.rows.keys()).map(|(its, _)| service_of(its));
        let mut healthy: BTreeSet<_> = services.keys().copied().chain(callers).collect();
        found.findings.iter().for_each(|finding| _ = healthy.remove(&*finding.service));
        found.healthy = healthy.into_iter().filter(|name| !name.starts_with('[')).map(Into::into).collect();
        found
    }

    pub fn failed(cause: impl fmt::Display) -> Self {
        Self { notes: vec![format!("cannot look for findings: {cause}")], ..Self::default() }
    }

    /// Only those of one service.
    pub fn of(&self, service: &str) -> Self {
        Self {
            findings: self.findings.iter().filter(|finding| finding.service == service).cloned().collect(),
            healthy: self.healthy.iter().filter(|name| *name == service).cloned().collect(),
            notes: self.notes.clone(),
        }
    }

    /// Each service's findings together, and the services by their most important.
    pub fn lines(&self) -> Vec<String> {
        let mut findings: Vec<_> = self.findings.iter().collect();
        findings.sort_by_key(|finding| self.findings.iter().position(|first| first.service == finding.service));
        let mut lines: Vec<_> = findings.iter().map(|it| format!("{}: {}", it.service, it.text)).collect();
        let named = self.healthy[..self.healthy.len().min(MOST_NAMED)].join(", ");
        lines.extend(match self.healthy.len() {
            0 if self.findings.is_empty() && self.notes.is_empty() => Some("No findings.".into()),
            0 => None,
            1..=MOST_NAMED => Some(format!("No findings in {named}.")),
            all => Some(format!("No findings in {named} and {} more.", all - MOST_NAMED)),
        });
        lines.extend(self.notes.iter().map(|note| format!("note: {note}")));
        lines
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let has_averages = self.findings.iter().any(|it| it.text.starts_with(|first: char| first.is_ascii_digit()));
        writeln!(out, "# Findings{}", if has_averages { " (numbers of threads and tasks are averages)" } else { "" })?;
        self.lines().iter().try_for_each(|line| writeln!(out, "#   {line}"))?;
        writeln!(out, "#")
    }
}
