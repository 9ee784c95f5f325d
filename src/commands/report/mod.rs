//! `sojourn report`: a profile from anywhere, as a table, a tree, JSON, folded stacks, a flame graph or pprof.

mod json;
mod serve;

use super::query::{ProfileFlags, Query};
use crate::{exit, output};
use sojourn_analysis::{Column, Order, Table, Tree, findings::Findings, pgo, tail, waits};
use sojourn_exporters::syscalls;
use sojourn_model::{Loss, Losses, Profile, ProfileKind};
use std::io::{self, IsTerminal};
use std::{fmt::Display, net::SocketAddr, path::PathBuf};

const TREE_LIMIT: f64 = 0.005;
const PERFS_COLUMNS: [Column; 3] = [Column::Command, Column::Binary, Column::Symbol];

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Table,
    Tree,
    Json,
    Folded,
    Svg,
    Pprof,
    /// pprof for `go build -pgo`
    Pgo,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum CallGraph {
    /// From the outermost callers down
    Caller,
    /// From the functions that ran, up through their callers
    Callee,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// What to read: a recording, an agent's data folder, URL or HOST:PORT, a pprof file, folded stacks, the text of
    /// `perf script`, or - for standard input
    /// [default: sojourn.data, or else the local agent]
    path: Option<PathBuf>,
    /// The same as PATH
    #[arg(short, long, value_name = "PATH", conflicts_with = "path")]
    input: Option<PathBuf>,
    #[command(flatten)]
    subject: ProfileFlags,
    /// The output format [default: table, or tree with -g]
    #[arg(long, value_enum)]
    format: Option<Format>,
    /// Show all frames as perf does, grouped by any of service, pid, comm, reason, dso, symbol, srcfile or srcline
    /// [default: the program's own functions]
    #[arg(short, long, value_name = "KEYS", value_delimiter = ',')]
    sort: Vec<Column>,
    /// Show all frames, with self time only
    #[arg(long, overrides_with = "children")]
    no_children: bool,
    /// Show all frames, with self time and the time of their callees
    #[arg(long)]
    children: bool,
    /// Show a call tree in this order [default: caller, or callee with --no-children]
    #[arg(short = 'g', long, value_name = "ORDER", value_enum, num_args = 0..=1, default_missing_value = "caller")]
    call_graph: Option<CallGraph>,
    /// Show only this function's rows, or a tree that starts from it. May be repeated
    #[arg(short = 'S', long, value_name = "NAME")]
    symbols: Vec<String>,
    /// Leave out rows and branches below this share [default: 0, or 0.5 in a tree]
    #[arg(long, value_name = "PERCENT", value_parser = super::query::percent)]
    percent_limit: Option<f64>,
    /// Include idle waits (waits for work to arrive) in a table or a flame graph of offcpu, wakeups or tasks
    #[arg(long)]
    idle: bool,
    /// Write to standard output, as is always done
    #[arg(long, hide = true)]
    stdio: bool,
    /// Serve the web page for this profile, on a free loopback port or at ADDR
    #[arg(long, value_name = "ADDR", num_args = 0..=1, require_equals = true, default_missing_value = "127.0.0.1:0", conflicts_with_all = ["format", "from", "to"])]
    serve: Option<SocketAddr>,
}

pub fn execute(arguments: &Arguments) -> anyhow::Result<()> {
    let format = arguments.format.unwrap_or(if arguments.call_graph.is_some() { Format::Tree } else { Format::Table });
    if matches!(format, Format::Pprof | Format::Pgo) && io::stdout().is_terminal() {
        return Err(exit::usage("pprof is binary; redirect the output to a file"));
    }
    let query = Query::new(arguments.path.as_deref().or(arguments.input.as_deref()), &arguments.subject)?;
    if let Some(address) = arguments.serve {
        return serve::serve(query, address);
    }
    let shows_findings = match format {
        Format::Table => query.kind != ProfileKind::Tail && query.kind.name() != syscalls::TYPE,
        Format::Tree | Format::Json => true,
        Format::Folded | Format::Svg | Format::Pprof | Format::Pgo => false,
    };
    // First, so that their profiles are gone before this one is read.
    let findings = if shows_findings { findings(&query) } else { Findings::default() };
    let mut profile = match (query.kind.name(), format) {
        (syscalls::TYPE, Format::Table) => {
            let losses = describe_losses(&query, query.losses().as_ref(), &ProfileKind::Foreign);
            return output::result(format!("{losses}{}", sojourn_analysis::syscalls::Table(&query.syscalls()?)));
        }
        (syscalls::TYPE, Format::Json) => {
            let mut document: serde_json::Value =
                serde_json::from_slice(syscalls::to_json(&query.syscalls()?).as_ref())?;
            document["findings"] = serde_json::to_value(findings.findings)?;
            return output::result(format!("{document}\n"));
        }
        _ => query.profile()?,
    };
    if !matches!(format, Format::Folded | Format::Pprof | Format::Pgo) {
        let all = r#"idle=~".*""#.parse().map_err(anyhow::Error::msg)?;
        profile = waits::for_people(profile, if arguments.idle { &all } else { &query.selector });
    }
    let format = match format {
        Format::Table if profile.kind == ProfileKind::Tail => {
            let losses = describe_losses(&query, query.losses().as_ref(), &profile.kind);
            return output::result(format!("{losses}{}", tail::List(&profile)));
        }
        Format::Table | Format::Tree | Format::Json => {
            return write_text(arguments, format, &query, &profile, findings);
        }
        _ if !arguments.symbols.is_empty() => return Err(exit::usage("-S needs a table, a tree or JSON")),
        Format::Folded => sojourn_web::Format::Folded,
        Format::Svg => sojourn_web::Format::Svg,
        Format::Pprof => sojourn_web::Format::Pprof,
        Format::Pgo => {
            profile = pgo::for_go(&profile).map_err(anyhow::Error::msg)?;
            sojourn_web::Format::Pprof
        }
    };
    profile.notes.iter().for_each(|note| output::say(format_args!("note: {note}")));
    if profile.is_empty() {
        output::say("note: there are no samples");
    }
    output::result(sojourn_web::render(&profile, format)?)
}

/// A profile is still worth showing without them.
fn findings(query: &Query) -> Findings {
    query.findings().unwrap_or_else(|error| Findings::failed(format_args!("{error:#}")))
}

fn write_text(
    arguments: &Arguments,
    format: Format,
    query: &Query,
    profile: &Profile,
    mut findings: Findings,
) -> anyhow::Result<()> {
    let Arguments { sort, symbols, percent_limit, no_children, children, .. } = arguments;
    let is_as_in_perf = !sort.is_empty() || !symbols.is_empty() || *no_children || *children;
    let sort = if sort.is_empty() { &PERFS_COLUMNS[..] } else { sort };
    if let Some(absent) = symbols.iter().find(|&symbol| !profile.frames().any(|frame| *frame.name == **symbol)) {
        anyhow::bail!("no stack passes through a function named {absent:?}");
    }
    if !symbols.is_empty() && format != Format::Tree && !sort.contains(&Column::Symbol) {
        return Err(exit::usage("-S needs `symbol` among the keys of --sort"));
    }
    let losses = query.losses();
    // The profile's own notes say the same of the selector.
    findings.notes.retain(|note| !profile.notes.iter().any(|its| **its == **note));
    let limit = percent_limit.unwrap_or(0.0);
    let table = || Table::new(profile, sort, !no_children).narrowed(limit, symbols);
    let functions = || Table::of_own_functions(profile).narrowed(limit, symbols);
    let body: Box<dyn Display> = match format {
        Format::Json => {
            let (functions, table) = (functions(), table());
            let document = json::document(profile, [&functions, &table], findings, losses);
            return output::stream(|out| {
                serde_json::to_writer_pretty(&mut *out, &document).map_err(Into::into).and_then(|()| writeln!(out))
            });
        }
        Format::Tree => {
            let order = match (arguments.call_graph, no_children) {
                (Some(CallGraph::Callee), _) | (None, true) => Order::Callee,
                _ => Order::Caller,
            };
            Box::new(Tree::new(profile, order, percent_limit.unwrap_or(TREE_LIMIT), symbols))
        }
        _ if is_as_in_perf => Box::new(table()),
        _ => Box::new(functions()),
    };
    let kind = if query.kind.name() == syscalls::TYPE { &profile.kind } else { &query.kind };
    let losses = describe_losses(query, losses.as_ref(), kind);
    output::stream(|out| write!(out, "{findings}{losses}{body}"))
}

/// A line for each loss that can change a profile of this kind.
fn describe_losses(query: &Query, losses: Option<&Losses>, kind: &ProfileKind) -> String {
    let Some(losses) = losses else { return String::new() };
    let title = if query.is_remote() { "Lost since the agent started" } else { "Lost" };
    // As perf does, a CPU profile always says how many samples were lost.
    let none_lost =
        losses.total(Loss::CpuSample).filter(|_| *kind == ProfileKind::Cpu && losses.count(Loss::CpuSample) == 0);
    let mut lines = Vec::from_iter(none_lost.map(|total| format!("0 of {total} samples")));
    lines.extend(Loss::ALL.into_iter().filter(|loss| loss.affects(kind)).filter_map(|loss| losses.explain(loss)));
    lines.iter().map(|line| format!("# {title}: {line}\n")).collect()
}
