//! A report for programs.

use serde_json::{Map, Value, json};
use sojourn_analysis::{Column, Table, findings::Findings, warning};
use sojourn_model::Profile;

fn rows(table: &Table<'_>) -> Vec<Map<String, Value>> {
    let rows = table.rows().iter().map(|(key, weights)| {
        let cells = table.columns().iter().map(|&column| (column.key(), table.cell(key, column).into()));
        let is_kernel = table.columns().contains(&Column::Symbol).then(|| ("is_kernel", key.is_kernel.into()));
        let fields =
            cells.chain(is_kernel).chain([("children", weights.children.into()), ("self", weights.own.into())]);
        fields.map(|(name, value)| (name.into(), value)).collect()
    });
    rows.collect()
}

/// The tables are of the program's own functions, and of all frames.
pub fn document(profile: &Profile, [own, all]: [&Table<'_>; 2], findings: Findings, lost: Option<Value>) -> Value {
    let total = profile.total();
    json!({
        "measure": profile.measure.name,
        "unit": profile.measure.unit,
        "total": total.weight,
        "samples": (total.samples > 0).then_some(total.samples),
        "start_unix_nanos": (profile.span.start > 0).then_some(profile.span.start),
        "duration_nanos": profile.span.duration().as_nanos() as u64,
        "lost": lost,
        "warning": warning(total.samples),
        "notes": Vec::from_iter(profile.notes.iter().map(ToString::to_string).chain(findings.notes)),
        "findings": findings.findings,
        "healthy": findings.healthy,
        "functions": rows(own),
        "rows": rows(all),
    })
}
