//! `sojourn labels`: the services and labels that a selector can name.

use super::query::{ProfileFlags, Query};
use crate::{exit, output};
use sojourn_analysis::label_named;
use std::path::PathBuf;

/// Of each label but the service's name.
const MOST_VALUES: usize = 8;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Table,
    Json,
}

#[derive(clap::Args)]
#[command(mut_arg("kind", |it| it.hide(true)))]
pub struct Arguments {
    /// A recording, an agent's data folder, URL or HOST:PORT, or a pprof file [default: as for report]
    path: Option<PathBuf>,
    /// List all values of this label, one on each line
    #[arg(short, long, value_name = "NAME")]
    label: Option<String>,
    #[command(flatten)]
    subject: ProfileFlags,
    /// The output format
    #[arg(long, value_enum, default_value = "table", conflicts_with = "label")]
    format: Format,
}

pub fn execute(arguments: &Arguments) -> anyhow::Result<()> {
    let query = Query::new(arguments.path.as_deref(), &arguments.subject)?;
    let catalog = query.labels()?;
    if catalog.labels.is_empty() {
        output::say(format_args!("note: {} has no labels for this time and selector", query.title()));
    }
    let lines = match (arguments.label.as_deref().map(label_named), arguments.format) {
        (Some(label), _) => {
            catalog.check_label(&label).map_err(exit::usage)?;
            catalog.values(&label).map(String::from).collect()
        }
        (None, Format::Table) => catalog.lines(MOST_VALUES),
        (None, Format::Json) => vec![serde_json::to_string_pretty(&catalog)?],
    };
    output::result(lines.into_iter().map(|line| line + "\n").collect::<String>())
}
