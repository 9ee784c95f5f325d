//! System calls, as rows of counts and latencies.

use super::{MOST_ROWS, Rows, condense};
use crate::{describe_workload, syscalls};
use serde::Serialize;
use sojourn_model::{Labels, SyscallUsage, Syscalls};
use std::cmp::Reverse;

#[derive(Debug, Serialize)]
struct Row {
    workload: String,
    name: Box<str>,
    calls: u64,
    errors: u64,
    no_result: u64,
    untimed: u64,
    nanos: u64,
    total: String,
    /// Of the count and of the time.
    margins: [String; 2],
    p50: String,
    p99: String,
    columns: [u64; syscalls::COLUMNS],
    errnos: String,
}

impl Row {
    fn new(workload: &Labels, name: &str, calls: &SyscallUsage) -> Self {
        let timed = calls.timed();
        Self {
            workload: describe_workload(workload),
            name: name.into(),
            calls: calls.calls(),
            errors: syscalls::errors(calls),
            no_result: calls.unknown.count(),
            total: syscalls::total(calls),
            margins: syscalls::margins(calls),
            untimed: calls.untimed,
            nanos: calls.nanos(),
            p50: syscalls::quantile(&timed, calls.untimed, 0.5),
            p99: syscalls::quantile(&timed, calls.untimed, 0.99),
            columns: syscalls::columns(&timed),
            errnos: syscalls::errnos(calls),
        }
    }
}

#[derive(Debug, Serialize)]
pub struct SyscallsView {
    calls: u64,
    nanos: u64,
    /// Those with the most time.
    #[serde(flatten)]
    rows: Rows<Row>,
    notes: Vec<String>,
}

impl SyscallsView {
    pub fn new(all: &Syscalls) -> Self {
        let mut ranked: Vec<_> = all.rows.iter().collect();
        ranked.sort_by_key(|(_, calls)| Reverse(calls.nanos()));
        let rows = ranked.iter().take(MOST_ROWS).map(|((workload, name), calls)| Row::new(workload, name, calls));
        let sum = |part: fn(&SyscallUsage) -> u64| all.rows.values().map(part).fold(0, u64::saturating_add);
        Self {
            calls: sum(SyscallUsage::calls),
            nanos: sum(SyscallUsage::nanos),
            rows: Rows { rows: rows.collect(), more: ranked.len().saturating_sub(MOST_ROWS) },
            notes: condense(syscalls::notes(all)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_has_the_figures_of_the_commands_table() {
        let mut all = Syscalls::default();
        let calls = all.rows.entry((Labels::default(), "read".into())).or_default();
        calls.ok.add(-80, 80);
        calls.failed.add(-40, 10);
        (calls.untimed, calls.errors) = (10, [("EIO".into(), 10)].into());
        let (view, table) = (SyscallsView::new(&all), syscalls::Table(&all).to_string());
        let row = &view.rows.rows[0];
        assert_eq!([&row.p50, &row.p99, &row.errnos], ["935.2 µs", ">29.9 ms", "EIO 10"]);
        assert!([&row.p50, &row.p99, &row.errnos, &view.notes[0]].iter().all(|text| table.contains(*text)), "{table}");
        assert_eq!((view.calls, row.columns[9], row.columns[14]), (100, 80, 10));
    }
}
