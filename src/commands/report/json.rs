//! A report for programs.

use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};
use sojourn_analysis::{Column, Table, findings::Findings, warning};
use sojourn_model::{Losses, Measure, Profile};

fn number(weight: u64, measure: &Measure) -> Value {
    match measure.plain_unit().1 {
        1 => weight.into(),
        one => (weight as f64 / one as f64).into(),
    }
}

/// They are made as they are written.
struct Rows<'a>(&'a Table<'a>, &'a Measure);

impl Serialize for Rows<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(table, measure) = *self;
        serializer.collect_seq(table.rows().map(|(key, weights)| {
            let cells = table.columns().iter().map(|&column| (column.key(), table.cell(&key, column).into()));
            let is_kernel = table.columns().contains(&Column::Symbol).then(|| ("is_kernel", key.is_kernel.into()));
            let weights =
                [("children", weights.children), ("self", weights.own)].map(|(name, it)| (name, number(it, measure)));
            Map::from_iter(cells.chain(is_kernel).chain(weights).map(|(name, value)| (name.into(), value)))
        }))
    }
}

#[derive(Serialize)]
struct Document<'a> {
    #[serde(flatten)]
    summary: Value,
    functions: Rows<'a>,
    rows: Rows<'a>,
}

/// The tables are of the program's own functions, and of all frames.
pub fn document<'a>(
    profile: &'a Profile,
    [own, all]: [&'a Table<'a>; 2],
    findings: Findings,
    losses: Option<Losses>,
) -> impl Serialize + 'a {
    let (total, measure) = (profile.total(), &profile.measure);
    let summary = json!({
        "measure": measure.name,
        "unit": measure.plain_unit().0,
        "total": number(total.weight, measure),
        "samples": (total.samples > 0).then_some(total.samples),
        "start_unix_nanos": (profile.span.start > 0).then_some(profile.span.start),
        "duration_nanos": profile.span.duration().as_nanos() as u64,
        "lost": losses.map(|losses| losses.lost),
        "warning": warning(total.samples),
        "notes": Vec::from_iter(profile.notes.iter().map(ToString::to_string).chain(findings.notes)),
        "findings": findings.findings,
        "healthy": findings.healthy,
    });
    Document { summary, functions: Rows(own, measure), rows: Rows(all, measure) }
}
