//! How many threads ran, were queued and were blocked: over time, and for each service.

use super::{Millis, condense};
use crate::waits;
use foldhash::{HashMap, HashSet};
use serde::Serialize;
use sojourn_model::{Frame, Labels, Profile, ProfileKind, Reason, TimeRange, labels};
use std::sync::Arc;

const COLUMNS: u64 = 240;
const LISTED_SERVICES: usize = 500;
const MARKED_KILLS: usize = 200;
/// A process chooses its service's name. Past this many, the others add up under one.
const COUNTED_SERVICES: usize = 20_000;

/// Averages over the time that windows cover.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Threads {
    pub running: f64,
    /// By interrupts and the hypervisor.
    pub stolen: f64,
    /// Absent if they weren't measured.
    pub waits: Option<Waits>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Waits {
    pub queued: f64,
    pub blocked: f64,
    pub idle: f64,
}

#[derive(Debug, Serialize)]
pub struct Column {
    #[serde(flatten)]
    pub time: Millis,
    pub threads: Threads,
}

#[derive(Debug, Serialize)]
pub struct Service {
    pub name: Box<str>,
    pub threads: Threads,
}

#[derive(Debug, Serialize)]
pub struct OomKill {
    /// In Unix milliseconds.
    pub time: u64,
    pub service: Box<str>,
}

#[derive(Debug, Default, Serialize)]
pub struct Timeline {
    /// Time without a window has none.
    pub columns: Vec<Column>,
    pub all: Option<Threads>,
    /// The busiest first.
    pub services: Vec<Service>,
    pub more_services: usize,
    pub oom_kills: Vec<OomKill>,
    pub notes: Vec<String>,
}

#[derive(Clone, Copy)]
enum State {
    Running,
    Stolen,
    Queued,
    Blocked,
    Idle,
}

fn state(labels: &Labels, leaf: Option<&str>) -> State {
    match labels.get(labels::REASON) {
        None if matches!(leaf, Some(Frame::STEAL | Frame::INTERRUPT)) => State::Stolen,
        None => State::Running,
        Some(reason) if reason == Reason::RunQueue.name() || reason == Reason::Throttled.name() => State::Queued,
        Some(_) if waits::is_idle(labels) => State::Idle,
        Some(_) => State::Blocked,
    }
}

/// Nanoseconds, by [`State`].
type Spent = [f64; 5];

/// The nanoseconds that windows cover, and those in which they measured waits.
#[derive(Clone, Copy, Default)]
struct Cover {
    all: f64,
    waits: f64,
}

impl Cover {
    fn add(&mut self, window: &Profile) {
        let nanos = window.covered().as_nanos() as f64;
        self.all += nanos;
        self.waits += if window.kind == ProfileKind::Cpu { 0.0 } else { nanos };
    }

    fn average(self, [running, stolen, queued, blocked, idle]: Spent) -> Option<Threads> {
        let [queued, blocked, idle] = [queued, blocked, idle].map(|nanos| nanos / self.waits);
        let waits = (self.waits > 0.0).then_some(Waits { queued, blocked, idle });
        (self.all > 0.0).then(|| Threads { running: running / self.all, stolen: stolen / self.all, waits })
    }
}

/// Takes each window's ledger or wall time, or its CPU profile where waits weren't measured.
#[derive(Default)]
pub struct TimelineBuilder {
    columns: Vec<(TimeRange, Cover, Spent)>,
    cover: Cover,
    all: Spent,
    services: HashMap<Box<str>, Spent>,
    /// The parts of a window that came late have its start, and cover no further time.
    starts: HashSet<u64>,
    oom_kills: Vec<OomKill>,
    pub notes: Vec<Arc<str>>,
}

impl TimelineBuilder {
    /// Gives each of these windows a column, or where they are many, each run of them.
    pub fn new(mut windows: Vec<TimeRange>) -> Self {
        windows.sort();
        let whole = windows.iter().copied().fold(TimeRange::default(), TimeRange::union);
        let is_crowded = windows.chunk_by(|a, b| a.start == b.start).count() as u64 > COLUMNS;
        let width = if is_crowded { (whole.end.saturating_sub(whole.start) / COLUMNS).max(1) } else { 1 };
        // A gap that is wide enough to see ends a column.
        let shares_column = |a: &TimeRange, b: &TimeRange| {
            a.start / width == b.start / width && b.start.saturating_sub(a.end) <= width / 2
        };
        let spans =
            windows.chunk_by(shares_column).map(|run| run.iter().copied().fold(TimeRange::default(), TimeRange::union));
        Self { columns: spans.map(|span| (span, Cover::default(), Spent::default())).collect(), ..Self::default() }
    }

    /// Whether this is the window to read, if only one of each column is.
    pub fn leads_a_column(&self, window: TimeRange) -> bool {
        self.columns.binary_search_by_key(&window.start, |(span, ..)| span.start).is_ok()
    }

    /// The list has all services that `select` accepts. The columns have only `service`, if one is given.
    pub fn add(&mut self, window: &Profile, select: impl Fn(&Labels) -> bool, service: Option<&str>) {
        let after = self.columns.partition_point(|(span, ..)| span.start <= window.span.start);
        let Some((_, cover, column)) = after.checked_sub(1).map(|at| &mut self.columns[at]) else { return };
        if self.starts.insert(window.span.start) {
            cover.add(window);
            self.cover.add(window);
        }
        self.notes.extend(window.notes.iter().cloned());
        for (stack, value) in window.stacks().filter(|(stack, _)| select(&stack.labels)) {
            let state = state(&stack.labels, stack.frames.first().map(|&id| &*window.frame(id).name)) as usize;
            let (name, nanos) = (stack.labels.get(labels::SERVICE_NAME), value.weight as f64);
            self.all[state] += nanos;
            if service.is_none() || name == service {
                column[state] += nanos;
            }
            if let Some(name) = name {
                let fits = self.services.len() < COUNTED_SERVICES || self.services.contains_key(name);
                self.services.entry(if fits { name } else { labels::OVERFLOW }.into()).or_default()[state] += nanos;
            }
        }
    }

    pub fn add_oom_kills(&mut self, kills: &Profile, select: impl Fn(&Labels) -> bool, service: Option<&str>) {
        let kill = |its: &Labels| {
            let (name, nanos) = (its.get(labels::SERVICE_NAME)?, its.get(labels::START_TIME)?.parse::<u64>().ok()?);
            let is_shown = select(its) && service.is_none_or(|service| service == name);
            is_shown.then(|| OomKill { time: nanos / 1_000_000, service: name.into() })
        };
        self.oom_kills.extend(kills.stacks().filter_map(|(stack, _)| kill(&stack.labels)));
        if self.oom_kills.len() > MARKED_KILLS {
            self.oom_kills.sort_unstable_by_key(|kill| std::cmp::Reverse(kill.time));
            self.oom_kills.truncate(MARKED_KILLS);
            self.notes.push(
                format!("only the last {MARKED_KILLS} OOM kills are marked; select a shorter time to see earlier ones")
                    .into(),
            );
        }
    }

    pub fn finish(self) -> Timeline {
        let column = |(span, cover, spent): (TimeRange, Cover, _)| {
            Some(Column { time: span.into(), threads: cover.average(spent)? })
        };
        let service = |(name, spent)| Some(Service { name, threads: self.cover.average(spent)? });
        let mut services: Vec<_> = self.services.into_iter().filter_map(service).collect();
        services.sort_by(|a, b| b.threads.running.total_cmp(&a.threads.running).then_with(|| a.name.cmp(&b.name)));
        let more_services = services.len().saturating_sub(LISTED_SERVICES);
        services.truncate(LISTED_SERVICES);
        Timeline {
            columns: self.columns.into_iter().filter_map(column).collect(),
            all: self.cover.average(self.all),
            services,
            more_services,
            oom_kills: self.oom_kills,
            notes: condense(&self.notes),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;

    fn seconds(start: u64, end: u64) -> TimeRange {
        TimeRange { start: start * SECOND, end: end * SECOND }
    }

    fn window(kind: ProfileKind, span: TimeRange, entries: &[(&str, &str, &str, u64)]) -> Profile {
        let mut window = Profile::new(kind);
        window.span = span;
        for &(service, wait, frame, seconds) in entries {
            let (reason, idle) = wait.strip_prefix("idle ").map_or((wait, ""), |reason| (reason, "true"));
            let pairs = [(labels::SERVICE_NAME, service), (labels::REASON, reason), (labels::IDLE, idle)];
            window.add_marked(Labels::from_iter(pairs), frame, seconds * SECOND);
        }
        window
    }

    fn build(windows: &[Profile], service: Option<&str>) -> Timeline {
        let mut builder = TimelineBuilder::new(windows.iter().map(|window| window.span).collect());
        windows.iter().for_each(|window| builder.add(window, |_| true, service));
        builder.finish()
    }

    #[test]
    fn time_divides_by_state_and_a_late_part_adds_to_its_window() {
        let entries = [
            ("shop", "", Frame::ON_CPU, 10),
            ("shop", "", Frame::STEAL, 1),
            ("shop", "runqueue", Frame::OFF_CPU, 2),
            ("shop", "throttled", Frame::OFF_CPU, 3),
            ("shop", "lock", Frame::OFF_CPU, 20),
            ("shop", "idle poll", Frame::OFF_CPU, 70),
        ];
        let late = TimeRange { end: 20 * SECOND - 1, ..seconds(10, 20) };
        let windows = [
            window(ProfileKind::Ledger, seconds(10, 20), &entries),
            window(ProfileKind::Ledger, late, &[("bank", "", Frame::ON_CPU, 30)]),
        ];
        let timeline = build(&windows, Some("shop"));
        let waits = Some(Waits { queued: 0.5, blocked: 2.0, idle: 7.0 });
        let columns: Vec<_> = timeline.columns.iter().map(|column| column.threads).collect();
        assert_eq!(columns, [Threads { running: 1.0, stolen: 0.1, waits }]);
        let services: Vec<_> = timeline.services.iter().map(|its| (&*its.name, its.threads.running)).collect();
        assert_eq!((services, timeline.all.unwrap().running), (vec![("bank", 3.0), ("shop", 1.0)], 4.0));
    }

    #[test]
    fn what_was_not_measured_is_absent_and_dilutes_no_average() {
        let windows = [
            window(ProfileKind::Cpu, seconds(10, 20), &[("shop", "", "f", 10)]),
            window(ProfileKind::Ledger, seconds(90, 100), &[("shop", "disk", Frame::OFF_CPU, 10)]),
        ];
        let timeline = build(&windows, None);
        let columns: Vec<_> = timeline.columns.iter().map(|it| (it.time.start, it.threads.waits.is_some())).collect();
        assert_eq!(columns, [(10_000, false), (90_000, true)]);
        let all = timeline.all.unwrap();
        assert_eq!((all.running, all.waits.unwrap().blocked), (0.5, 1.0));
    }

    #[test]
    fn a_day_of_windows_shares_columns_and_keeps_its_gap() {
        let gap = seconds(40_010, 40_400);
        let day = (1..=8640).map(|nth| seconds(nth * 10, nth * 10 + 10)).filter(|span| !span.overlaps(gap));
        let windows: Vec<_> = day.map(|span| window(ProfileKind::Cpu, span, &[("shop", "", "f", 5)])).collect();
        let columns = build(&windows, None).columns;
        assert!((239..=243).contains(&columns.len()) && columns.iter().all(|column| column.threads.running == 0.5));
        let edges = columns.windows(2).map(|pair| (pair[0].time.end, pair[1].time.start));
        assert_eq!(edges.filter(|(end, start)| end != start).collect::<Vec<_>>(), [(40_010_000, 40_400_000)]);
    }
}
