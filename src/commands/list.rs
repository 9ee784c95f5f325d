//! `sojourn list`: this machine's events, and whether each can be opened.

use super::events::EventTable;
use crate::output::{self, say};
use serde::Serialize;
use sojourn_agent::Host;
use sojourn_counting::Machine;
use sojourn_counting::catalog::{self, Entry, Kind, Trial};
use std::process::ExitCode;

/// Closing a tracepoint waits for every CPU, which for all of them takes minutes.
const MOST_TRACEPOINTS_TRIED: usize = 20;

#[derive(clap::Args)]
pub struct Arguments {
    /// Kinds (sw, hw, cache, pmu, model, tracepoint), parts of names, or patterns such as 'sched:*'
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,
    #[command(flatten)]
    table: EventTable,
    /// Show each PMU event's raw encoding, which a config file accepts
    #[arg(long)]
    details: bool,
    /// Try to open every listed tracepoint, which can take minutes
    #[arg(long)]
    try_all: bool,
    /// Print a JSON array
    #[arg(short, long)]
    json: bool,
}

#[derive(Serialize)]
struct Line {
    name: String,
    aliases: &'static [&'static str],
    kind: &'static str,
    opens: bool,
    /// Otherwise `opens` is that of the first tracepoint, as one permission holds for all.
    tried: bool,
    note: Option<String>,
    description: String,
    encodings: Vec<String>,
}

fn kind_named(filter: &str) -> Option<Kind> {
    match filter {
        "sw" => Some(Kind::Software),
        "hw" => Some(Kind::Hardware),
        "hwcache" => Some(Kind::Cache),
        _ => Kind::ALL.into_iter().find(|kind| kind.name() == filter),
    }
}

impl Arguments {
    fn may_want(&self, kind: Kind) -> bool {
        self.filters.is_empty() || self.filters.iter().any(|filter| kind_named(filter).is_none_or(|its| its == kind))
    }

    fn wants(&self, entry: &Entry) -> bool {
        let fits = |filter: &String| {
            let pattern = if filter.contains(['*', '?']) { filter.clone() } else { format!("*{filter}*") };
            let by_name = || entry.aliases.iter().chain([&&*entry.name]).any(|name| catalog::matches(&pattern, name));
            kind_named(filter).map_or_else(by_name, |kind| kind == entry.kind)
        };
        self.filters.is_empty() || self.filters.iter().any(fits)
    }
}

pub fn execute(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let (machine, table, host) = (Machine::read(), arguments.table.load()?, Host::read());
    let mut lines = Vec::new();
    for kind in Kind::ALL.into_iter().filter(|&kind| arguments.may_want(kind)) {
        let mut entries = catalog::entries(&machine, &table, kind).unwrap_or_else(|why| {
            say(format_args!("warning: {why}"));
            Vec::new()
        });
        entries.retain(|entry| arguments.wants(entry));
        let tries_each = kind != Kind::Tracepoint || arguments.try_all || entries.len() <= MOST_TRACEPOINTS_TRIED;
        let mut trial = Trial::default();
        for (nth, Entry { name, aliases, description, .. }) in entries.into_iter().enumerate() {
            let tried = tries_each || nth == 0;
            if tried {
                trial = catalog::attempt(&machine, &table, &host, &name);
            }
            let Trial { opens, note, encodings } = trial.clone();
            lines.push(Line { name, aliases, kind: kind.name(), opens, tried, note, description, encodings });
        }
    }
    if lines.is_empty() {
        let wants_model = arguments.filters.iter().any(|filter| filter == "model" || filter.contains('.'));
        let hint = if wants_model && table.0.is_empty() { "; a CPU model's names need --event-table" } else { "" };
        anyhow::bail!("no event matches {}{hint}", arguments.filters.join(" or "));
    }
    output::result(if arguments.json {
        serde_json::to_string(&lines)? + "\n"
    } else {
        text(&lines, arguments.details)
    })?;
    Ok(ExitCode::SUCCESS)
}

fn text(lines: &[Line], details: bool) -> String {
    let mut text = format!("{:<52} {:<10} OPENS\n", "EVENT", "KIND");
    for line in lines {
        let names = [&[&*line.name], line.aliases].concat().join(" OR ");
        let answer = match (line.opens, line.tried) {
            (true, true) => "yes",
            (true, false) => "likely",
            (false, _) => "no",
        };
        let note = line.note.as_ref().map(|note| format!(": {note}")).unwrap_or_default();
        text += &format!("{names:<52} {:<10} {answer}{note}\n", line.kind);
        let more = [&line.description].into_iter().chain(line.encodings.iter().filter(|_| details));
        text.extend(more.filter(|more| !more.is_empty()).map(|more| format!("    {more}\n")));
    }
    if lines.iter().any(|line| !line.tried) {
        text += "\nOnly the first tracepoint was tried. To try each one, list fewer or pass --try-all.\n";
    }
    text
}
