//! A comparison as text.

use super::{Change, Comparison, Noise};
use crate::{describe_symbol, describe_weight};
use sojourn_model::Measure;
use std::fmt;

impl Change {
    /// Such as `+10.2%`.
    pub fn describe(&self) -> String {
        match self.relative() {
            f64::INFINITY => "new".into(),
            -1.0 => "gone".into(),
            relative => format!("{:+.1}%", 100.0 * relative),
        }
    }

    fn marked(&self) -> String {
        let mark = if self.exceeds_noise { '*' } else { ' ' };
        if self.before + self.after > 0.0 { format!("{}{mark}", self.describe()) } else { String::new() }
    }
}

impl Comparison {
    fn amount(&self, weight: f64) -> String {
        let measure = Measure { name: self.measure.clone(), unit: self.unit.clone() };
        match weight {
            1000.0.. if measure.is_time() => describe_weight(weight.round() as u64, &measure),
            1024.0.. if &*measure.unit == Measure::BYTES => describe_weight(weight.round() as u64, &measure),
            _ if measure.is_time() => format!("{weight:.1} ns"),
            _ => format!("{weight:.2}"),
        }
    }

    fn verdict(&self) -> String {
        let (tests, [before, after]) = (self.tests, self.runs);
        let noise = match self.noise {
            Noise::Sampling => "sampling noise".into(),
            Noise::Estimation => "the error of the estimates".into(),
            Noise::Spread => format!("the spread of {before} and {after} runs"),
            Noise::Unknown => {
                return "These profiles have no sample counts to test for noise. Compare folders of repeated \
                     runs to tell a change from noise"
                    .into();
            }
        };
        let is_any = self.rows.iter().flat_map(|row| row.changes()).chain([&self.total]).any(|it| it.exceeds_noise);
        let start = if is_any { "A change with * exceeds" } else { "No change exceeds" };
        format!("{start} {noise} (p < 0.01, corrected for {tests} comparison{})", if tests == 1 { "" } else { "s" })
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { measure, per, total, .. } = self;
        let [before, after] = [total.before, total.after].map(|weight| self.amount(weight));
        writeln!(out, "# {measure} per {per}: {before} -> {after}, {}", total.marked().trim_end())?;
        writeln!(out, "# {}", self.verdict())?;
        self.notes.iter().try_for_each(|note| writeln!(out, "# note: {note}"))?;
        let with_children = self.rows.iter().any(|row| row.children.is_some());
        let mut line = |mark: char, [before, after, change, shares, own, symbol]: [String; 6]| {
            let own = if with_children { format!(" {own:>11}") } else { String::new() };
            writeln!(out, "{mark}{before:>10} {after:>10} {change:>9} {shares:>18}{own}  {symbol}")
        };
        line('#', ["Before", "After", "Change ", "Share", "Self change", "Symbol"].map(String::from))?;
        self.rows.iter().try_for_each(|row| {
            let shown = row.children.unwrap_or(row.own);
            let shares = format!("{:.2}% -> {:6.2}%", 100.0 * shown.share_before, 100.0 * shown.share_after);
            let [before, after] = [shown.before, shown.after].map(|weight| self.amount(weight));
            line(
                ' ',
                [
                    before,
                    after,
                    shown.marked(),
                    shares,
                    row.own.marked(),
                    describe_symbol(&row.function, row.is_kernel),
                ],
            )
        })
    }
}
