//! The lists of a live view: services, and the functions or system calls of one or all of them.

use crate::{Column, Table, describe_bytes, describe_symbol, own, syscalls, waits};
use sojourn_model::{Labels, Profile, ProfileKind, SyscallUsage, Syscalls, labels};
use std::collections::BTreeMap;

/// The last few seconds of one signal.
pub enum Recent {
    Cpu(Profile),
    /// Of threads, or of tasks.
    Waits(Profile),
    /// The growth of resident memory.
    Growth(Profile),
    Syscalls(Syscalls),
}

/// Each row has a cell for each heading. The last is a name, and the others are short.
pub struct List {
    pub headings: Vec<&'static str>,
    pub rows: Vec<Vec<String>>,
}

fn service(labels: &Labels) -> &str {
    labels.get(labels::SERVICE_NAME).unwrap_or("-")
}

fn percent(part: u64, whole: u64) -> String {
    format!("{:.2}%", 100.0 * part as f64 / whole.max(1) as f64)
}

impl Recent {
    pub fn span(&self) -> sojourn_model::TimeRange {
        match self {
            Self::Cpu(profile) | Self::Waits(profile) | Self::Growth(profile) => profile.span,
            Self::Syscalls(calls) => calls.span,
        }
    }

    /// What a reader must know to trust it.
    pub fn notes(&self) -> Vec<String> {
        match self {
            Self::Cpu(profile) | Self::Waits(profile) | Self::Growth(profile) => {
                crate::warning(profile.total().samples)
                    .into_iter()
                    .chain(profile.notes.iter().map(ToString::to_string))
                    .collect()
            }
            Self::Syscalls(calls) => syscalls::notes(calls).collect(),
        }
    }

    fn each_second(&self, amount: u64) -> f64 {
        amount as f64 / self.span().duration().as_secs_f64().max(1e-9)
    }

    /// For each second. Of time, that is how many CPUs were busy, or threads or tasks were waiting, on average.
    fn load(&self, weight: u64) -> String {
        match self {
            Self::Growth(_) => describe_bytes(self.each_second(weight) as u64),
            _ => format!("{:.3}", self.each_second(weight) / 1e9),
        }
    }

    fn load_heading(&self) -> &'static str {
        match self {
            Self::Cpu(_) => "CPUs",
            Self::Waits(profile) if profile.kind == ProfileKind::Tasks => "Tasks",
            Self::Growth(_) => "Growth/s",
            _ => "Threads",
        }
    }

    pub fn services(&self) -> List {
        let rank = |profile: &Profile| {
            let ranked = waits::ranked(profile, |stack| service(&stack.labels));
            ranked.into_iter().map(|(name, nanos)| vec![self.load(nanos), name.into()]).collect()
        };
        let rows = match self {
            Self::Cpu(profile) | Self::Waits(profile) | Self::Growth(profile) => rank(profile),
            Self::Syscalls(calls) => rank(&syscalls::profile(calls)),
        };
        List { headings: vec![self.load_heading(), "Service"], rows }
    }

    /// The heaviest first: by their own time, or on a CPU also `with_children`. Without `all_frames` there, the rows are
    /// the program's own functions.
    pub fn details(&self, only: Option<&str>, with_children: bool, all_frames: bool) -> List {
        let is_shown = |labels: &Labels| only.is_none_or(|only| service(labels) == only);
        match self {
            Self::Cpu(profile) | Self::Growth(profile) => {
                let profile = profile.select(is_shown);
                let profile = if all_frames { profile } else { own::folded(&profile) };
                let (table, total) =
                    (Table::new(&profile, &[Column::Binary, Column::Symbol], with_children), profile.total().weight);
                let rows = table.rows().map(|(key, weights)| {
                    let (binary, symbol) =
                        (table.cell(&key, Column::Binary), describe_symbol(key.symbol, key.is_kernel));
                    vec![percent(weights.children, total), percent(weights.own, total), binary, symbol]
                });
                List { headings: vec!["Children", "Self", "Shared Object", "Symbol"], rows: rows.collect() }
            }
            Self::Waits(profile) => {
                let profile = profile.select(is_shown);
                let total = profile.total().weight;
                let rows = waits::by_function(&profile).into_iter();
                let rows = rows
                    .map(|((state, name), nanos)| vec![percent(nanos, total), self.load(nanos), state, name.into()]);
                List { headings: vec!["Share", self.load_heading(), "Reason", "Waits in"], rows: rows.collect() }
            }
            Self::Syscalls(all) => {
                let mut by_name = BTreeMap::<&str, SyscallUsage>::new();
                for ((_, name), calls) in all.rows.iter().filter(|((workload, _), _)| is_shown(workload)) {
                    by_name.entry(name).or_default().merge(calls);
                }
                let mut by_name: Vec<_> = by_name.into_iter().collect();
                by_name.sort_by_key(|(_, calls)| std::cmp::Reverse(calls.nanos()));
                let rows = by_name.into_iter().map(|(name, calls)| {
                    let [count, errors] =
                        [calls.calls(), syscalls::errors(&calls)].map(|it| format!("{:.1}", self.each_second(it)));
                    let [margin, _] = syscalls::margins(&calls);
                    let [p50, p99] = [0.5, 0.99].map(|share| syscalls::quantile(&calls.timed(), calls.untimed, share));
                    vec![syscalls::total(&calls), count + &margin, errors, p50, p99, name.into()]
                });
                List { headings: vec!["Total", "Calls/s", "Errors/s", "p50", "p99", "Syscall"], rows: rows.collect() }
            }
        }
    }
}

impl List {
    /// The headings and then each row, in aligned columns.
    pub fn lines(&self) -> Vec<String> {
        const WIDEST: usize = 20;
        let headings: Vec<String> = self.headings.iter().map(ToString::to_string).collect();
        let all = || [&headings].into_iter().chain(&self.rows);
        let width = |at: usize| all().map(|row| row[at].chars().count()).max().unwrap_or(0).min(WIDEST);
        let widths: Vec<_> = (0..headings.len() - 1).map(width).collect();
        let line = |row: &Vec<String>| {
            let short = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:>width$.width$}  "));
            short.chain(row.last().cloned()).collect()
        };
        all().map(line).collect()
    }
}
