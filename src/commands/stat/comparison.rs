//! Whether two commands' runs differ by more than their spread.

use super::summary::{Figure, Summary};
use super::text::{notes, number, spread};
use serde::Serialize;
use sojourn_analysis::statistics::{SIGNIFICANCE, welch};
use std::fmt;

const ELAPSED: &str = "time elapsed";

#[derive(Serialize)]
struct Change {
    name: String,
    unit: String,
    a: Figure,
    b: Figure,
    /// From A to B, as a share of A. There is none from zero.
    change: Option<f64>,
    /// The chance of such a difference between equal commands, corrected for the number of figures.
    p: f64,
    differs: bool,
}

#[derive(Serialize)]
pub struct Comparison {
    a: Summary,
    b: Summary,
    changes: Vec<Change>,
    /// In any figure.
    differs: bool,
}

fn figures(summary: &Summary) -> Vec<(&str, &str, Figure)> {
    let events = summary.events.iter().filter_map(|row| Some((&*row.event, &*row.unit, row.figure?)));
    let times = summary.ledger.parts().into_iter().map(|(name, figure)| (name, "seconds", figure));
    [(ELAPSED, "seconds", summary.elapsed)].into_iter().chain(events).chain(times).collect()
}

impl Comparison {
    pub fn of(a: Summary, b: Summary) -> Self {
        let others = figures(&b);
        let paired = |(name, unit, a)| Some((name, unit, a, others.iter().find(|other| other.0 == name)?.2));
        let pairs: Vec<(&str, &str, Figure, Figure)> = figures(&a).into_iter().filter_map(paired).collect();
        let compare = |&(name, unit, a, b): &(&str, &str, Figure, Figure)| {
            let p = (welch(&a.0, &b.0) * pairs.len() as f64).min(1.0);
            let change = (a.0.mean > 0.0).then(|| b.0.mean / a.0.mean - 1.0);
            Change { name: name.into(), unit: unit.into(), a, b, change, p, differs: p < SIGNIFICANCE }
        };
        let changes: Vec<_> = pairs.iter().map(compare).collect();
        Self { differs: changes.iter().any(|change| change.differs), changes, a, b }
    }

    fn verdict(&self) -> String {
        let differing = || self.changes.iter().filter(|change| change.differs);
        match differing().find(|change| change.name == ELAPSED).and_then(|elapsed| elapsed.change) {
            Some(change) => {
                let way = if change > 0.0 { "more" } else { "less" };
                format!("B takes {:.1}% {way} time than A, which is beyond noise.", 100.0 * change.abs())
            }
            None if self.differs => {
                let names: Vec<_> = differing().map(|change| &*change.name).collect();
                format!("The elapsed times are within noise, but A and B differ in {}.", names.join(", "))
            }
            None => "No difference is beyond noise. To detect a smaller difference, raise -r.".into(),
        }
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "\n A: {}\n B: {}", self.a.target, self.b.target)?;
        writeln!(out, " {} runs of each, alternately; ± is their standard deviation\n", self.a.runs)?;
        let label = |change: &Change| match &*change.unit {
            "" => change.name.clone(),
            unit => format!("{} ({unit})", change.name),
        };
        let width = self.changes.iter().map(|change| label(change).len()).max().unwrap_or(0);
        writeln!(out, " {:width$} {:>16} {:9} {:>16} {:9} {:>9} {:>7}", "", "A", "", "B", "", "change", "p")?;
        for change in &self.changes {
            let [a, b] = [change.a, change.b]
                .map(|figure| format!("{:>16} {:9}", number(figure.0.mean, &change.unit), spread(figure)));
            let share = change.change.map(|share| format!("{:+.1}%", 100.0 * share)).unwrap_or_default();
            let mark = if change.differs { "differs" } else { "noise" };
            writeln!(out, " {:width$} {a} {b} {share:>9} {:7.4}  {mark}", label(change), change.p)?;
        }
        writeln!(out, "\n {}", self.verdict())?;
        notes(&self.a).iter().try_for_each(|note| writeln!(out, " {note}"))
    }
}

#[cfg(test)]
mod tests {
    use super::super::summary::ThreadTimes;
    use super::*;
    use sojourn_analysis::statistics::Spread;

    fn taking(seconds: &[f64]) -> Summary {
        Summary {
            target: String::new(),
            time: None,
            runs: seconds.len(),
            elapsed: Figure(Spread::of(seconds)),
            user: None,
            system: None,
            events: Vec::new(),
            topdown: Vec::new(),
            ledger: ThreadTimes::Missing { unavailable: String::new() },
        }
    }

    #[test]
    fn the_same_change_counts_only_where_the_runs_are_steady() {
        let steady = Comparison::of(taking(&[0.99, 1.0, 1.01, 1.0]), taking(&[1.09, 1.1, 1.11, 1.1]));
        assert_eq!(steady.verdict(), "B takes 10.0% more time than A, which is beyond noise.");
        let noisy = Comparison::of(taking(&[0.9, 1.0, 1.1, 1.0]), taking(&[1.0, 1.1, 1.2, 1.1]));
        assert!(steady.differs && !noisy.differs && noisy.verdict().starts_with("No difference"));
    }
}
