//! `sojourn annotate`: a function's samples, by source line and by instruction.

use super::query::{ProfileFlags, Query};
use super::source_text;
use crate::output;
use anyhow::{Context, bail, ensure};
use sojourn_analysis::annotation::{Annotation, resolve};
use sojourn_analysis::waits;
use sojourn_exporters::recording;
use sojourn_model::{BinaryInfo, Build, Code};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

const MAX_BINARY_BYTES: u64 = 1 << 30;

#[derive(clap::Args)]
#[command(allow_missing_positional = true)]
pub struct Arguments {
    /// A recording, an agent's data folder or URL, or a pprof file [default: sojourn.data]
    path: Option<PathBuf>,
    /// The function's name, or a substring that matches only one function
    symbol: String,
    /// The same as PATH
    #[arg(short, long, value_name = "PATH", conflicts_with = "path")]
    input: Option<PathBuf>,
    /// Read the machine code from this file, which must have the build id of the profiled binary
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    #[command(flatten)]
    subject: ProfileFlags,
    /// Write to standard output, as is always done
    #[arg(long, hide = true)]
    stdio: bool,
}

pub fn execute(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let query = Query::new(arguments.path.as_deref().or(arguments.input.as_deref()), &arguments.subject)?;
    let profile = waits::for_people(query.profile()?, &query.selector);
    let mut annotations = Annotation::all(&profile, resolve(&profile, &arguments.symbol).map_err(anyhow::Error::msg)?);
    let mut code = query.recording().map(recording::read_code).transpose()?.unwrap_or_default();
    if let Some(path) = &arguments.binary {
        let build = add_code(&mut code, path, &annotations)?;
        annotations.retain(|one| one.binary.is_some_and(|binary| binary.build_id == build));
    }
    let lacking = annotations.iter().flat_map(Annotation::frames);
    let lacking = lacking.filter(|frame| frame.file.as_ref().is_some_and(|file| !code.source.contains_key(file)));
    code.source.extend(source_text::read(lacking, profile.span.start));

    let has_no_code = |binary: &BinaryInfo| binary.build_id.is_some() && !code.functions.contains_key(&binary.into());
    for binary in annotations.iter().filter_map(|one| one.binary).filter(|binary| has_no_code(binary)) {
        output::say(format_args!("note: to see the instructions, pass a copy of {} with --binary", binary.path));
    }
    let texts: Vec<_> = annotations.iter().map(|one| one.with(&code).to_string()).collect();
    output::result(texts.join("\n"))?;
    Ok(ExitCode::SUCCESS)
}

/// Gives the file's build id, which is that of a binary that ran.
fn add_code(
    code: &mut Code,
    path: &Path,
    annotations: &[Annotation<'_>],
) -> anyhow::Result<Option<std::sync::Arc<str>>> {
    let read = || {
        let facts = path.metadata()?;
        ensure!(facts.is_file() && facts.len() <= MAX_BINARY_BYTES, "it is not a regular file of at most 1 GiB");
        Ok(std::fs::read(path)?)
    };
    let content = read().with_context(|| format!("cannot read {}", path.display()))?;
    let offsets: Vec<_> = annotations.iter().flat_map(Annotation::frames).map(|frame| frame.offset).collect();
    let (info, found) = sojourn_agent::code_of_file(&path.to_string_lossy(), content, &offsets);
    let Some(theirs) = &info.build_id else {
        bail!("{} has no build id, so it can't be matched to the profiled binary", path.display());
    };
    let ran = || annotations.iter().filter_map(|one| one.binary);
    if !ran().any(|binary| binary.build_id == info.build_id) {
        let ids: Vec<_> = ran().map(|binary| binary.build_id.as_deref().unwrap_or("none")).collect();
        bail!(
            "{} is another build: its build id is {theirs}, and the profiled binary has {}",
            path.display(),
            ids.join(", ")
        );
    }
    let functions = found.functions.into_values().next().unwrap_or_default();
    for binary in ran().filter(|binary| binary.build_id == info.build_id) {
        code.functions.insert(Build::from(binary), functions.clone());
    }
    Ok(info.build_id.clone())
}
