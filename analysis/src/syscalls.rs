//! System calls: a table of their counts and latencies, and their time as a profile.

use crate::{describe_nanos, describe_span, describe_workload};
use sojourn_model::{Histogram, Profile, ProfileKind, SyscallUsage, Syscalls};
use std::{cmp::Reverse, fmt};

/// The histogram has a column for each power of two from about 1 µs to about 8 s. The outer two hold all beyond.
const FIRST_POWER: i32 = -20;
pub(crate) const COLUMNS: usize = 24;
const AXIS: &str = "1µs       1ms       1s";
const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// The time in each call, with the service as its thread.
pub fn profile(syscalls: &Syscalls) -> Profile {
    let mut profile = Profile::new(ProfileKind::Foreign);
    (profile.span, profile.notes) = (syscalls.span, notes(syscalls).map(Into::into).collect());
    profile.measure.name = "syscalls".into();
    for ((workload, name), calls) in &syscalls.rows {
        profile.add_marked(workload.clone(), name, calls.nanos());
    }
    profile
}

pub(crate) fn notes(syscalls: &Syscalls) -> impl Iterator<Item = String> {
    let observed = 100.0 * (1.0 - syscalls.unobserved_nanos as f64 / syscalls.span.duration().as_nanos().max(1) as f64);
    let scaled =
        format!("to keep the budget, calls were seen for {:.1}% of the time, and are scaled", observed.max(0.0));
    let untimed =
        "an untimed call's entry wasn't seen, so it has no latency; where they are many, the true figures are higher";
    let has_untimed = syscalls.rows.values().any(|calls| calls.untimed > 0);
    let own = (syscalls.unobserved_nanos > 0).then_some(scaled).into_iter().chain(has_untimed.then(|| untimed.into()));
    syscalls.notes.iter().map(ToString::to_string).chain(own)
}

pub(crate) fn timed(calls: &SyscallUsage) -> Histogram<3> {
    let mut timed = calls.ok.clone();
    timed.merge(&calls.failed);
    timed
}

pub(crate) fn errors(calls: &SyscallUsage) -> u64 {
    calls.errors.values().copied().fold(0, u64::saturating_add)
}

/// Such as `EAGAIN 90, EIO 10`, the most frequent first.
pub(crate) fn errnos(calls: &SyscallUsage) -> String {
    let mut errors: Vec<_> = calls.errors.iter().collect();
    errors.sort_by_key(|&(_, &count)| Reverse(count));
    errors.iter().map(|(errno, count)| format!("{errno} {count}")).collect::<Vec<_>>().join(", ")
}

/// An untimed call may have been the slowest, so it ranks last. `>` marks a rank that falls among those.
pub(crate) fn quantile(timed: &Histogram<3>, untimed: u64, share: f64) -> String {
    let rank = ((timed.count().saturating_add(untimed) as f64 * share).ceil() as u64).max(1);
    let shown = |mark: &str, seconds: f64| format!("{mark}{}", describe_nanos((seconds * 1e9) as u64));
    let own_rank = ((timed.count() as f64 * share).ceil() as u64).max(1);
    let exact = timed.at_rank(rank).map(|seconds| shown("", seconds));
    exact.or_else(|| timed.at_rank(own_rank).map(|seconds| shown(">", seconds))).unwrap_or("-".into())
}

pub(crate) fn columns(timed: &Histogram<3>) -> [u64; COLUMNS] {
    let mut columns = [0u64; COLUMNS];
    for (index, count) in timed.buckets() {
        let column = &mut columns[((index - 1).div_euclid(8) - FIRST_POWER).clamp(0, COLUMNS as i32 - 1) as usize];
        *column = column.saturating_add(count);
    }
    columns
}

fn bars(timed: &Histogram<3>) -> String {
    let columns = columns(timed);
    let most = columns.into_iter().max().unwrap_or(0) as f64;
    let bar = |count: u64| if count == 0 { ' ' } else { BARS[(count as f64 / most * 7.0).round() as usize] };
    columns.map(bar).into_iter().collect()
}

pub struct Table<'a>(pub &'a Syscalls);

impl fmt::Display for Table<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rows: Vec<_> = self.0.rows.iter().collect();
        rows.sort_by_key(|(_, calls)| Reverse(calls.nanos()));
        let sum =
            |part: fn(&SyscallUsage) -> u64| rows.iter().fold(0u64, |sum, (_, calls)| sum.saturating_add(part(calls)));
        write!(out, "# syscalls: {} calls in {}", sum(SyscallUsage::calls), describe_nanos(sum(SyscallUsage::nanos)))?;
        describe_span(self.0.span).iter().try_for_each(|span| write!(out, ", {span}"))?;
        writeln!(out)?;
        notes(self.0).try_for_each(|note| writeln!(out, "# note: {note}"))?;

        let heading = ["Service", "Syscall", "Calls", "Errors", "Untimed", "Total", "p50", "p99", AXIS, "Errno"];
        let mut lines = vec![heading.map(String::from)];
        for ((workload, name), calls) in &rows {
            let timed = timed(calls);
            lines.push([
                describe_workload(workload),
                name.to_string(),
                calls.calls().to_string(),
                errors(calls).to_string(),
                calls.untimed.to_string(),
                describe_nanos(calls.nanos()),
                quantile(&timed, calls.untimed, 0.5),
                quantile(&timed, calls.untimed, 0.99),
                bars(&timed),
                errnos(calls),
            ]);
        }
        let shown = (0..heading.len()).filter(|&at| heading[at] != "Untimed" || sum(|calls| calls.untimed) > 0);
        let width = |at: usize| lines.iter().map(|line| line[at].chars().count()).max().unwrap_or(0).min(40);
        let columns: Vec<_> = shown.map(|at| (at, width(at))).collect();
        writeln!(out, "#")?;
        for (nth, line) in lines.iter().enumerate() {
            let cell = |&(at, width): &(usize, usize)| match at {
                2..8 => format!("{:>width$}", line[at]),
                _ => format!("{:width$}", line[at]),
            };
            let cells: Vec<_> = columns.iter().map(cell).collect();
            writeln!(out, "{} {}", if nth == 0 { '#' } else { ' ' }, cells.join("  ").trim_end())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantile_that_untimed_calls_could_hold_is_marked_as_a_bound() {
        let mut timed = Histogram::default();
        timed.add(-80, 90);
        assert_eq!([0.5, 0.99].map(|share| quantile(&timed, 10, share)), ["935.2 µs", ">935.2 µs"]);
        assert_eq!(quantile(&Histogram::default(), 10, 0.5), "-");
    }

    #[test]
    fn a_bar_stands_under_its_time() {
        for (seconds, label) in [(1e-6f64, "1µs"), (1e-3, "1ms"), (1.01, "1s")] {
            let mut timed = Histogram::default();
            timed.add((seconds.log2() * 8.0).ceil() as i32, 1);
            let column = AXIS[..AXIS.rfind(label).unwrap()].chars().count();
            assert_eq!(bars(&timed).chars().position(|bar| bar == '█'), Some(column));
        }
    }
}
