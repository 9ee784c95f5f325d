//! A summary for people, in perf's columns.

use super::summary::{Figure, Metric, Row, Summary, ThreadTimes};

pub const INTERVAL_HEADING: &str = "#           time             counts unit events\n";

/// With commas between the thousands, and as many decimals as suit its unit.
pub fn number(value: f64, unit: &str) -> String {
    let decimals = match unit {
        "" if value >= 100.0 || value.fract() == 0.0 => 0,
        "seconds" => 6,
        _ => 2,
    };
    let mut text = format!("{value:.decimals$}");
    let whole = text.find('.').unwrap_or(text.len());
    (1..whole).rev().filter(|at| (whole - at) % 3 == 0).for_each(|at| text.insert(at, ','));
    text
}

/// The standard deviation, as a share of the mean.
pub fn spread(figure: Figure) -> String {
    let share = figure.deviation().map(|deviation| if deviation > 0.0 { deviation / figure.0.mean } else { 0.0 });
    share.map(|share| format!("± {:.2}%", 100.0 * share)).unwrap_or_default()
}

fn metric(&Metric { value, unit }: &Metric) -> String {
    if let Some(of) = unit.strip_prefix("% ") {
        return format!("#  {value:7.2}% {of}");
    }
    let steps = [(1e9, "G"), (1e6, "M"), (1e3, "K")];
    let (step, prefix) = steps.into_iter().find(|step| unit == "/sec" && value >= step.0).unwrap_or((1.0, ""));
    format!("# {:8.3} {prefix}{unit}", value / step)
}

/// Lines of a value, a unit, a name, a comment and what follows that.
struct Lines {
    prefix: String,
    name_width: usize,
    text: String,
}

impl Lines {
    fn add(&mut self, [value, unit, name, comment, rest]: [&str; 5]) {
        let (label, width) = (format!("{unit:<4} {name}"), self.name_width);
        let line = format!("{}{value:>18} {label:<width$}  {comment:<34} {rest}", self.prefix);
        self.text += line.trim_end();
        self.text.push('\n');
    }

    fn add_event(&mut self, row: &Row) {
        let Some(figure) = row.figure else { return self.add([&format!("<{}>", row.status), "", &row.event, "", ""]) };
        let share = row.running_share.filter(|&share| share < 0.99995).map(|share| format!("({:.2}%)", 100.0 * share));
        let rest = format!("{} {}", spread(figure), share.unwrap_or_default());
        let comment = row.metric.as_ref().map(metric).unwrap_or_default();
        self.add([&number(figure.0.mean, &row.unit), &row.unit, &row.event, &comment, rest.trim()]);
        for (pmu, part) in &row.by_core {
            self.add([&number(*part, &row.unit), &row.unit, &format!("  on {pmu}"), "", ""]);
        }
    }

    fn add_seconds(&mut self, figure: Figure, name: &str, comment: &str) {
        self.add([&number(figure.0.mean, "seconds"), "seconds", name, comment, &spread(figure)]);
    }

    fn add_topdown(&mut self, summary: &Summary) {
        for slots in &summary.topdown {
            let name = format!("{}{}", if slots.level > 1 { "  " } else { "" }, slots.part);
            self.add([&format!("{:.1}", 100.0 * slots.share), "%", &name, &format!("# of {}'s slots", slots.pmu), ""]);
        }
    }

    fn add_ledger(&mut self, ledger: &ThreadTimes) {
        let ThreadTimes::Kept { waits, .. } = ledger else { return };
        let all: f64 = ledger.parts().iter().map(|(_, figure)| figure.0.mean).sum();
        let share = |value: f64| metric(&Metric { value: 100.0 * value / all, unit: "% of the threads' time" });
        for (name, figure) in ledger.parts() {
            self.add_seconds(figure, name, &if all > 0.0 { share(figure.0.mean) } else { String::new() });
            let mut reasons: Vec<_> = waits.iter().filter(|(_, seconds)| **seconds > all / 1000.0).collect();
            reasons.retain(|(reason, _)| name == if reason.is_queued() { "queued" } else { "blocked" });
            reasons.sort_by(|a, b| b.1.total_cmp(a.1));
            // An interval has few lines, and the run queue goes without saying.
            if self.prefix.is_empty() && reasons.iter().any(|(reason, _)| reason.name() != "runqueue") {
                for (reason, &seconds) in reasons {
                    let value = number(seconds, "seconds");
                    self.add([&value, "seconds", &format!("  {}", reason.name()), &share(seconds), ""]);
                }
            }
        }
    }

    /// Ends a block, unless that is empty.
    fn gap(&mut self) {
        if !self.text.ends_with("\n\n") {
            self.text.push('\n');
        }
    }

    fn new(summary: &Summary, text: String) -> Self {
        let longest = summary.events.iter().map(|row| row.unit.len().max(4) + 1 + row.event.len()).max();
        let prefix = summary.time.map(|seconds| format!("{seconds:16.9} ")).unwrap_or_default();
        let mut lines = Self { prefix, name_width: longest.unwrap_or(0).max(26), text };
        summary.events.iter().for_each(|row| lines.add_event(row));
        lines
    }
}

/// Why something is missing or incomplete, once for all events with the same reason.
pub fn notes(summary: &Summary) -> Vec<String> {
    let mut reasons: Vec<(&str, Vec<&str>)> = Vec::new();
    for (note, event) in summary.events.iter().filter_map(|row| Some((row.note.as_deref()?, &*row.event))) {
        match reasons.iter_mut().find(|(its, _)| *its == note) {
            Some((_, events)) => events.push(event),
            None => reasons.push((note, vec![event])),
        }
    }
    let of_ledger = match &summary.ledger {
        ThreadTimes::Missing { unavailable } => {
            Some(format!("running, queued and blocked time is unavailable: {unavailable}"))
        }
        ThreadTimes::Kept { lost: 0, .. } => None,
        ThreadTimes::Kept { lost, .. } => Some(format!(
            "running, queued and blocked time is too low, as {lost} threads or their final reports were lost"
        )),
    };
    reasons.into_iter().map(|(note, events)| format!("{}: {note}", events.join(", "))).chain(of_ledger).collect()
}

pub fn interval(summary: &Summary) -> String {
    let mut lines = Lines::new(summary, String::new());
    lines.add_topdown(summary);
    lines.add_ledger(&summary.ledger);
    lines.text
}

pub fn whole(summary: &Summary) -> String {
    let runs = (summary.runs > 1).then(|| format!(" ({} runs; ± is their standard deviation)", summary.runs));
    let heading = format!("\n Performance counter stats for '{}'{}:\n\n", summary.target, runs.unwrap_or_default());
    let mut lines = Lines::new(summary, heading);
    lines.gap();
    lines.add_topdown(summary);
    lines.gap();
    lines.add_ledger(&summary.ledger);
    lines.gap();
    for (figure, name) in [(Some(summary.elapsed), "time elapsed"), (summary.user, "user"), (summary.system, "sys")] {
        figure.into_iter().for_each(|figure| lines.add_seconds(figure, name, ""));
    }
    lines.gap();
    notes(summary).iter().fold(lines.text, |text, note| text + " " + note + "\n")
}

#[cfg(test)]
mod tests {
    use super::*;
    use sojourn_analysis::statistics::Spread;

    #[test]
    fn a_scaled_count_shows_its_spread_its_running_share_and_each_kind_of_core() {
        let mut lines = Lines { prefix: String::new(), name_width: 0, text: String::new() };
        lines.add_event(&Row {
            event: "cycles".into(),
            status: "counted",
            figure: Some(Figure(Spread { mean: 8e6, deviation: 4e5, count: 3 })),
            unit: String::new(),
            running_share: Some(0.25),
            metric: Some(Metric { value: 1500.0, unit: "/sec" }),
            by_core: [("cpu_atom".into(), 800.0), ("cpu_core".into(), 7_999_200.0)].into(),
            note: None,
        });
        let words: Vec<_> = lines.text.split_whitespace().collect();
        let expected = "8,000,000 cycles # 1.500 K/sec ± 5.00% (25.00%) 800 on cpu_atom 7,999,200 on cpu_core";
        assert_eq!(words.join(" "), expected);
    }
}
