//! `sojourn stat`: counts of events, and how the threads' time divides.

mod arguments;
mod comparison;
mod ledger;
mod meter;
mod summary;
mod text;

pub use arguments::Arguments;

use crate::{exit, output::say};
use anyhow::Context;
use arguments::Command;
use comparison::Comparison;
use meter::{Listener, Meter, Run};
use serde::Serialize;
use std::{fs::File, io, io::Write, path::Path, process::ExitCode, time::Duration};
use summary::Summary;

/// Where the result goes, and in which form.
struct Printer<'a> {
    file: Option<(File, &'a Path)>,
    json: bool,
}

impl<'a> Printer<'a> {
    fn open(arguments: &'a Arguments) -> anyhow::Result<Self> {
        let create = |path: &'a Path| {
            File::create(path).map(|file| (file, path)).with_context(|| format!("cannot write {}", path.display()))
        };
        Ok(Self { file: arguments.output.as_deref().map(create).transpose()?, json: arguments.json })
    }

    /// Gives false if its reader has gone, as after `| head`.
    fn print<T: Serialize>(&mut self, result: &T, for_people: impl FnOnce(&T) -> String) -> anyhow::Result<bool> {
        let text = if self.json { serde_json::to_string(result)? + "\n" } else { for_people(result) };
        let (written, place) = match &mut self.file {
            Some((file, path)) => (file.write_all(text.as_bytes()), *path),
            None => (io::stdout().write_all(text.as_bytes()), Path::new("the result")),
        };
        match written {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
            written => written.map(|()| true).with_context(|| format!("cannot write {}", place.display())),
        }
    }
}

pub fn execute(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let (chosen, subjects) = (&arguments.target, arguments.subjects()?);
    let (target, description) = chosen.running_target()?.unzip();
    // Each thread or CPU takes a descriptor for each event, but a measured command must inherit the user's own limits.
    if target.is_some() {
        super::raise_descriptor_limit();
    }
    let whole_cpus = meter::whole_cpus(chosen)?;
    let plan = arguments.plan(whole_cpus.is_none())?;
    let mut printer = Printer::open(&arguments)?;
    let mut meter = Meter::new(chosen, &plan, target, whole_cpus, !arguments.no_ledger)?;
    let no_ledger = meter.ledger.as_ref().err().cloned().unwrap_or_default();
    let summarize = |subject: &Command, runs: &[Run]| {
        Summary::of(description.as_ref().unwrap_or(&subject.name), &plan, runs, &no_ledger)
    };

    let (first, mut status) = (&subjects[0], 0);
    if arguments.runs() + arguments.warmups() > 1 {
        let runs = repeat(&mut meter, &subjects, &arguments, &mut status)?;
        match [0, subjects.len() - 1].map(|nth| summarize(&subjects[nth], &runs[nth])) {
            [a, b] if arguments.compare => printer.print(&Comparison::of(a, b), ToString::to_string)?,
            [only, _] => printer.print(&only, text::whole)?,
        };
    } else {
        let (mut heading, mut told) = (text::INTERVAL_HEADING, Vec::new());
        let listener: Listener<'_> = &mut |end: Duration, run| {
            let summary = Summary { time: Some(end.as_secs_f64()), ..summarize(first, &[run]) };
            printer.print(&summary, |summary| {
                let new: Vec<_> = text::notes(summary).into_iter().filter(|note| !told.contains(note)).collect();
                let comments: String = new.iter().map(|note| format!("# {note}\n")).collect();
                told.extend(new);
                comments + std::mem::take(&mut heading) + &text::interval(summary)
            })
        };
        let finish = meter.measure(&first.words, arguments.interval.map(|length| (length, listener)))?;
        if arguments.interval.is_none() || arguments.summary {
            printer.print(&summarize(first, &[finish.run]), text::whole)?;
        }
        status = finish.status;
    }
    meter.ledger.map_or(Ok(()), ledger::TimeRecorder::stop)?;
    Ok(status.into())
}

/// Runs the subjects in turn, and gives each one's runs. A signal ends that early, with the rounds that were whole.
fn repeat(
    meter: &mut Meter<'_>,
    subjects: &[Command],
    arguments: &Arguments,
    status: &mut u8,
) -> anyhow::Result<Vec<Vec<Run>>> {
    let mut all: Vec<Vec<Run>> = subjects.iter().map(|_| Vec::new()).collect();
    let rounds = |what, count| (1..=count).map(move |nth| (what, nth, count));
    for (what, nth, count) in rounds("warm-up", arguments.warmups()).chain(rounds("run", arguments.runs())) {
        let mut round = Vec::new();
        for subject in subjects {
            let finish = meter.measure(&subject.words, None)?;
            *status = finish.status;
            let which = format!("{what} {nth} of {count} of '{}'", subject.name);
            if finish.was_signalled && all[0].is_empty() {
                return Err(exit::with_status(
                    finish.status.max(1),
                    format!("stopped in {which}, so there is no result"),
                ));
            } else if finish.was_signalled {
                say(format_args!("warning: stopped in {which}, so only the earlier runs count"));
                return Ok(all);
            } else if finish.status != 0 {
                let problem = format!("{which} failed with status {}, so there is no result", finish.status);
                return Err(exit::with_status(finish.status, problem));
            }
            round.push(finish.run);
        }
        if what == "run" {
            all.iter_mut().zip(round).for_each(|(runs, run)| runs.push(run));
        }
    }
    Ok(all)
}
