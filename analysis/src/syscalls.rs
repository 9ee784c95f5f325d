//! System calls: a table of their counts and latencies, and their time as a profile.

use crate::{describe_nanos, describe_span, describe_workload};
use sojourn_model::{Frame, FrameKind, Histogram, Profile, ProfileKind, SyscallUsage, Syscalls, Value};
use std::{cmp::Reverse, fmt};

pub(crate) const MEASURE: &str = "syscalls";
/// The histogram has a column for each power of two from about 1 µs to about 8 s. The outer two hold all beyond.
const FIRST_POWER: i32 = -20;
pub(crate) const COLUMNS: usize = 24;
const AXIS: &str = "1µs       1ms       1s";
const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// The time in each call, with the service as its thread. An estimated time has as many samples as would give its
/// margin, and an exact one has none.
pub fn profile(syscalls: &Syscalls) -> Profile {
    let mut profile = Profile::new(ProfileKind::Foreign);
    (profile.span, profile.gap_nanos) = (syscalls.span, syscalls.gap_nanos);
    profile.notes = notes(syscalls).map(Into::into).collect();
    profile.measure.name = MEASURE.into();
    for ((workload, name), calls) in syscalls.rows.iter().filter(|(_, calls)| calls.nanos() > 0) {
        let (weight, frame) = (calls.nanos(), profile.intern(Frame::named(name.clone(), FrameKind::User)));
        let error = calls.estimate.nanos_margin(weight) as f64 / 2.0;
        let samples = if error > 0.0 { (weight as f64 / error).powi(2).max(1.0) as u64 } else { 0 };
        profile.add(workload.clone(), [frame], Value { samples, weight });
    }
    profile
}

fn note_on_slices(syscalls: &Syscalls) -> Option<String> {
    let covered = (syscalls.span.duration().as_nanos() as u64).saturating_sub(syscalls.gap_nanos).max(1);
    let observed = (1.0 - syscalls.unobserved_nanos as f64 / covered as f64).max(0.0);
    let slices = format!("traced for {:.1}% of the time and are scaled up", 100.0 * observed);
    // With a chance of 1 in 20.
    let rare = match 3.0 / observed {
        calls @ 30.0..1e6 => format!(", so a call that was made fewer than {calls:.0} times may be missing"),
        _ => String::new(),
    };
    match (syscalls.unobserved_nanos, syscalls.slow_unobserved_nanos) {
        (0, _) => None,
        (_, 0) => Some(format!(
            "calls that blocked for 1 ms or more are all counted; to stay within the overhead budget, faster ones \
             were {slices}{rare}; `sojourn record` traces all"
        )),
        _ => {
            Some(format!("to stay within the overhead budget, calls were {slices}{rare}; `sojourn record` traces all"))
        }
    }
}

pub(crate) fn notes(syscalls: &Syscalls) -> impl Iterator<Item = String> {
    type Count = fn(&SyscallUsage) -> u64;
    let of_rows: [(Count, &str); 3] = [
        (|calls| calls.estimate.calls, "± is an estimate's margin of error, at about 95% confidence"),
        (
            |calls| calls.unknown.count(),
            "calls under \"No result\" were timed from their context switches, so their return value is unknown and \
             they may have failed",
        ),
        (
            |calls| calls.untimed,
            "calls under \"Untimed\" have no latency, as only their return was seen; if they are many, the true \
             total and quantiles are higher",
        ),
    ];
    let of_rows = of_rows.into_iter().filter(|(count, _)| syscalls.rows.values().any(|calls| count(calls) > 0));
    syscalls.notes.iter().map(ToString::to_string).chain(note_on_slices(syscalls)).chain(of_rows.map(|it| it.1.into()))
}

/// Those of its count and of its time, such as `±12%`. They are empty if it is exact.
pub(crate) fn margins(calls: &SyscallUsage) -> [String; 2] {
    let (count, nanos) = (calls.calls(), calls.nanos());
    [(calls.estimate.calls_margin(), count), (calls.estimate.nanos_margin(nanos), nanos)].map(|(margin, of)| {
        if margin == 0 { String::new() } else { format!("±{:.0}%", (100.0 * margin as f64 / of.max(1) as f64).ceil()) }
    })
}

/// It is unknown if no call was timed, and too low if many weren't.
pub(crate) fn total(calls: &SyscallUsage) -> String {
    match calls.nanos() {
        0 if calls.untimed > 0 => "?".into(),
        nanos if calls.untimed > calls.calls() / 100 => format!(">{}", describe_nanos(nanos)),
        nanos => describe_nanos(nanos),
    }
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

        let heading = [
            "Service",
            "Syscall",
            "Calls",
            "±",
            "Errors",
            "No result",
            "Untimed",
            "Total",
            "±",
            "p50",
            "p99",
            AXIS,
            "Errno",
        ];
        let mut lines = vec![heading.map(String::from)];
        for ((workload, name), calls) in &rows {
            let (timed, [calls_margin, total_margin]) = (calls.timed(), margins(calls));
            lines.push([
                describe_workload(workload),
                name.to_string(),
                calls.calls().to_string(),
                calls_margin,
                errors(calls).to_string(),
                calls.unknown.count().to_string(),
                calls.untimed.to_string(),
                total(calls),
                total_margin,
                quantile(&timed, calls.untimed, 0.5),
                quantile(&timed, calls.untimed, 0.99),
                bars(&timed),
                errnos(calls),
            ]);
        }
        let shown = (0..heading.len()).filter(|&at| match heading[at] {
            "±" => sum(|calls| calls.estimate.calls) > 0,
            "No result" => sum(|calls| calls.unknown.count()) > 0,
            "Untimed" => sum(|calls| calls.untimed) > 0,
            _ => true,
        });
        let width = |at: usize| lines.iter().map(|line| line[at].chars().count()).max().unwrap_or(0).min(40);
        let columns: Vec<_> = shown.map(|at| (at, width(at))).collect();
        writeln!(out, "#")?;
        for (nth, line) in lines.iter().enumerate() {
            let cell = |&(at, width): &(usize, usize)| match at {
                2..11 => format!("{:>width$}", line[at]),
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
    use sojourn_model::{Estimate, Labels, TimeRange};

    #[test]
    fn a_quantile_that_untimed_calls_could_hold_is_marked_as_a_bound() {
        let mut timed = Histogram::default();
        timed.add(-80, 90);
        assert_eq!([0.5, 0.99].map(|share| quantile(&timed, 10, share)), ["935.2 µs", ">935.2 µs"]);
        assert_eq!(quantile(&Histogram::default(), 10, 0.5), "-");
    }

    #[test]
    fn an_estimate_shows_its_margin_and_an_unknown_time_is_no_zero() {
        let mut all =
            Syscalls { span: TimeRange { start: 0, end: 1000 }, unobserved_nanos: 990, ..Syscalls::default() };
        let mut row = |name: &str, calls| all.rows.insert((Labels::default(), name.into()), calls);
        let estimate = Estimate { calls: 100, calls_error: 4, nanos_error: 200, ..Estimate::default() };
        let mut timed = Histogram { sum_nanos: 1000, ..Histogram::default() };
        timed.add(-80, 100);
        row("read", SyscallUsage { ok: timed.clone(), estimate, ..SyscallUsage::default() });
        row("fsync", SyscallUsage { unknown: timed, ..SyscallUsage::default() });
        row("mmap", SyscallUsage { untimed: 100, ..SyscallUsage::default() });
        let table = Table(&all).to_string().split_whitespace().collect::<Vec<_>>().join(" ");
        for words in [
            "read 100 ±10% 0 0 0 1.0 µs ±50%",
            "fsync 100 0 100 0 1.0 µs 935",
            "mmap 100 0 0 100 ? - -",
            "fewer than 300",
        ] {
            assert!(table.contains(words), "{words}: {table}");
        }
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
