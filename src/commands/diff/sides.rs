//! What is before, and what is after.

use super::Arguments;
use crate::commands::query::{ProfileFlags, Query, RECORDING};
use crate::exit;
use anyhow::Context;
use sojourn_exporters::{recording::is_recording, store::is_store};
use std::path::{Path, PathBuf};

pub fn range(text: &str) -> Result<(String, String), String> {
    let (from, to) = text.split_once("..").ok_or("give two times, such as -10m..-5m")?;
    Ok((from.into(), if to.is_empty() { "now" } else { to }.into()))
}

/// Both selectors' terms, in one.
fn both(shared: &str, own: &str) -> String {
    let terms = [shared, own].map(|text| {
        let text = text.trim();
        text.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')).unwrap_or(text).trim().trim_end_matches(',')
    });
    format!("{{{}}}", terms.into_iter().filter(|terms| !terms.is_empty()).collect::<Vec<_>>().join(","))
}

/// The recordings in a folder that is nothing else itself. A `.old` one was replaced by its neighbour.
fn runs_in(path: &Path) -> anyhow::Result<Vec<PathBuf>> {
    if !path.is_dir() || is_recording(path) || is_store(path) {
        return Ok(Vec::new());
    }
    let entries = std::fs::read_dir(path).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut runs: Vec<PathBuf> = entries.with_context(|| format!("cannot read {}", path.display()))?;
    runs.retain(|run| is_recording(run) && run.extension().is_none_or(|extension| extension != "old"));
    runs.sort();
    Ok(runs)
}

/// For each side, one for each run.
pub fn queries(arguments: &Arguments) -> anyhow::Result<[Vec<Query>; 2]> {
    let ranges = [&arguments.before_range, &arguments.after_range];
    let selectors = [&arguments.before_selector, &arguments.after_selector];
    let is_divided = ranges.iter().any(|it| it.is_some()) || selectors.iter().any(|it| it.is_some());
    let old = PathBuf::from(format!("{RECORDING}.old"));
    let paths = match (arguments.before.as_deref(), arguments.after.as_deref()) {
        (one, None) if is_divided && ranges[0].is_some() == ranges[1].is_some() => [one, one],
        (_, None) if is_divided => return Err(exit::usage("give both --before-range and --after-range")),
        (None, None) if !old.exists() => {
            return Err(exit::usage(format!(
                "there is no {}; name two profiles, two ranges or two selectors",
                old.display()
            )));
        }
        (before, after) => [before.or(Some(&old)), after.or(Some(Path::new(RECORDING)))],
    };
    let side = |side: usize| -> anyhow::Result<Vec<Query>> {
        let mut subject: ProfileFlags = arguments.subject.clone();
        if let Some((from, to)) = ranges[side].clone() {
            (subject.from, subject.to) = (Some(from), Some(to));
        }
        if let Some(own) = selectors[side] {
            subject.selector = both(&subject.selector, own);
        }
        match &paths[side].map(runs_in).transpose()?.unwrap_or_default()[..] {
            [] => Ok(vec![Query::new(paths[side], &subject)?]),
            runs => runs.iter().map(|run| Query::new(Some(run), &subject)).collect(),
        }
    };
    Ok([side(0)?, side(1)?])
}
