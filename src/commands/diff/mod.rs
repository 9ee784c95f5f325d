//! `sojourn diff`: two recordings, ranges of time or selectors, side by side.

mod manifests;
mod sides;

use super::query::{ProfileFlags, percent};
use crate::{exit, output};
use sojourn_analysis::diff::{Comparison, Per, Side};
use sojourn_analysis::{differential_flame_graph, waits};
use std::{path::PathBuf, process::ExitCode};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Table,
    Svg,
    Json,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// The baseline: anything that `report` reads, or a folder of recordings of repeated runs [default:
    /// sojourn.data.old]
    before: Option<PathBuf>,
    /// The profile to compare with the baseline [default: sojourn.data; or BEFORE, with ranges or selectors]
    after: Option<PathBuf>,
    #[command(flatten)]
    subject: ProfileFlags,
    /// The baseline's time range in an agent's history, such as -20m..-10m
    #[arg(long, value_name = "FROM..TO", allow_hyphen_values = true, value_parser = sides::range, conflicts_with_all = ["from", "to"])]
    before_range: Option<(String, String)>,
    /// The time range to compare with it, such as -10m..now
    #[arg(long, value_name = "FROM..TO", allow_hyphen_values = true, value_parser = sides::range, conflicts_with_all = ["from", "to"])]
    after_range: Option<(String, String)>,
    /// A selector for the baseline only, such as '{service_version="1.4"}'
    #[arg(long, value_name = "SELECTOR")]
    before_selector: Option<String>,
    /// A selector for the other side only
    #[arg(long, value_name = "SELECTOR")]
    after_selector: Option<String>,
    /// Compare time per unit of work, given how many units (such as requests) each side did
    #[arg(long, value_name = "BEFORE,AFTER", value_parser = counts)]
    count: Option<[f64; 2]>,
    /// The output format
    #[arg(long, value_enum, default_value = "table")]
    format: Format,
    /// Compare only each function's self time, without its callees
    #[arg(long)]
    no_children: bool,
    /// Exit with 1 if the total or a function grew by more than this, and by more than noise
    #[arg(long, value_name = "PERCENT", value_parser = percent)]
    fail_above: Option<f64>,
    /// Leave out functions below this share, from the table and from --fail-above
    #[arg(long, value_name = "PERCENT", value_parser = percent, default_value = "0.5%")]
    percent_limit: f64,
}

fn counts(text: &str) -> Result<[f64; 2], String> {
    let count = |text: &str| text.trim().parse().ok().filter(|count| (1e-9..1e18).contains(count));
    let (before, after) = text.split_once(',').unwrap_or((text, text));
    count(before).zip(count(after)).map(Into::into).ok_or_else(|| "give numbers above 0, such as 1000,1200".into())
}

pub fn execute(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let queries = sides::queries(&arguments)?;
    let mut runs = [Vec::new(), Vec::new()];
    for (runs, queries) in runs.iter_mut().zip(&queries) {
        for query in queries {
            runs.push(waits::for_people(query.profile()?, &query.selector));
        }
    }
    let manifests = queries.each_ref().map(|side| side.iter().filter_map(|query| query.manifest()).collect::<Vec<_>>());
    let is_range = queries.iter().flatten().all(|query| query.store().is_some() || query.is_remote())
        || manifests.iter().all(|side| !side.is_empty() && !side.iter().any(manifests::is_of_command));
    let [before, after] =
        [0, 1].map(|side| Side { runs: &runs[side], count: arguments.count.map(|count| count[side]) });
    let per = if is_range { Per::Second } else { Per::Run };
    let mut comparison = Comparison::new(before, after, per, !arguments.no_children).map_err(anyhow::Error::msg)?;
    let warnings = manifests::warnings(&manifests);
    warnings.iter().for_each(|warning| output::say(format_args!("warning: {warning}")));
    comparison.narrow(arguments.percent_limit);

    output::result(match arguments.format {
        Format::Table => comparison.to_string().into_bytes(),
        Format::Svg => differential_flame_graph(&comparison, [&runs[0], &runs[1]])?,
        Format::Json => {
            let mut document = serde_json::to_value(&comparison)?;
            document["warnings"] = warnings.into();
            format!("{document:#}\n").into_bytes()
        }
    })?;
    let Some(threshold) = arguments.fail_above else { return Ok(ExitCode::SUCCESS) };
    let grown = comparison.regressions(threshold);
    if grown.is_empty() {
        return Ok(ExitCode::SUCCESS);
    }
    let some: String =
        grown.iter().take(10).map(|(name, change)| format!("\n  {:>8}  {name}", change.describe())).collect();
    Err(exit::with_status(
        1,
        format!("these grew by more than {:.1}% ({} in all):{some}", 100.0 * threshold, grown.len()),
    ))
}
