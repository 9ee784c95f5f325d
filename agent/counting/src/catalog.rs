//! Every event that this machine names, and whether it opens.

use sojourn_capture::Host;
use sojourn_capture::extra_events::{Machine, Modes, Reach, explain, happens_in_user_mode};
use sojourn_config::PerfEvent;
use sojourn_config::events::{self, Table};
use std::collections::BTreeMap;

pub(crate) const KERNEL_ONLY: &str = "the event happens in the kernel, where this user may not count";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Software,
    Hardware,
    Cache,
    Pmu,
    /// From a CPU model's table.
    Model,
    Tracepoint,
}

impl Kind {
    pub const ALL: [Self; 6] = [Self::Software, Self::Hardware, Self::Cache, Self::Pmu, Self::Model, Self::Tracepoint];

    pub fn name(self) -> &'static str {
        match self {
            Self::Software => "software",
            Self::Hardware => "hardware",
            Self::Cache => "cache",
            Self::Pmu => "pmu",
            Self::Model => "model",
            Self::Tracepoint => "tracepoint",
        }
    }
}

pub struct Entry {
    pub name: String,
    pub aliases: &'static [&'static str],
    pub kind: Kind,
    pub description: String,
}

/// What came of trying an event.
#[derive(Clone, Debug, Default)]
pub struct Trial {
    pub opens: bool,
    /// Why not, or with which limit.
    pub note: Option<String>,
    /// As `pmu/config=…/`, where it has a PMU's name.
    pub encodings: Vec<String>,
}

/// Whether all of `name` fits a pattern with `*` and `?`, in either case.
pub fn matches(pattern: &str, name: &str) -> bool {
    // For each length of the name's start, whether the pattern so far fits that.
    let mut fits: Vec<bool> = (0..=name.len()).map(|length| length == 0).collect();
    for sign in pattern.bytes() {
        if sign == b'*' {
            (1..fits.len()).for_each(|length| fits[length] |= fits[length - 1]);
        } else {
            for (at, letter) in name.bytes().enumerate().rev() {
                fits[at + 1] = fits[at] && (sign == b'?' || sign.eq_ignore_ascii_case(&letter));
            }
            fits[0] = false;
        }
    }
    fits[name.len()]
}

/// The error says why there are no tracepoints.
pub fn entries(machine: &Machine, table: &Table, kind: Kind) -> Result<Vec<Entry>, String> {
    let entry = |name| Entry { name, aliases: &[], kind, description: String::new() };
    let common = |wanted| {
        let names = events::common_names().filter(|(its, ..)| *its == wanted);
        names.map(|(_, name, aliases)| Entry { aliases, ..entry(name) }).collect()
    };
    Ok(match kind {
        Kind::Software => common(events::SOFTWARE),
        Kind::Hardware => common(events::HARDWARE),
        Kind::Cache => common(events::CACHE),
        Kind::Pmu => {
            let names = machine.pmus.iter().flat_map(|pmu| pmu.alias_names().into_iter().map(move |name| (pmu, name)));
            names.map(|(pmu, name)| entry(format!("{}/{name}/", pmu.name))).collect()
        }
        Kind::Model => {
            let described: BTreeMap<_, _> = table.0.iter().map(|it| (&it.name, &it.description)).collect();
            described
                .into_iter()
                .map(|(name, text)| Entry { description: text.clone(), ..entry(name.clone()) })
                .collect()
        }
        Kind::Tracepoint => {
            let all = machine.tracefs()?.tracepoints().into_iter();
            all.map(|(subsystem, name)| entry(format!("{subsystem}:{name}"))).collect()
        }
    })
}

/// Opens the event for counting, and closes it before it has counted.
pub fn attempt(machine: &Machine, table: &Table, host: &Host, name: &str) -> Trial {
    let resolved = name.parse().and_then(|mut event: PerfEvent| {
        table.define(&mut event);
        Ok((machine.resolve(&event).map_err(|why| why.to_string())?, event))
    });
    let (encodings, event) = match resolved {
        Ok(resolved) => resolved,
        Err(why) => return Trial { note: Some(why), ..Trial::default() },
    };
    let (mut trial, mut refusal, mut on) = (Trial::default(), None, Vec::new());
    for encoding in &encodings {
        let is_shared = matches!(encoding.reach, Reach::Shared(_));
        trial.encodings.extend((!encoding.pmu.is_empty()).then(|| encoding.to_string()));
        match encoding.attempt(&event, None) {
            Ok(Modes::UserOnly) if !happens_in_user_mode(&event) => refusal = Some(KERNEL_ONLY.into()),
            Ok(modes) => {
                let limit = if modes == Modes::UserOnly { Some("in user mode only") } else { None };
                trial.note = limit.or(is_shared.then_some("with -a only")).map(Into::into);
                on.push(&*encoding.pmu);
            }
            Err(error) if name.contains("topdown-") && needs_slots(machine, &error) => {
                refusal = Some("only in a group led by the event `slots`, as with `stat --topdown`".into());
            }
            Err(error) if error.raw_os_error() == Some(libc::EACCES) && !is_shared && !encoding.pmu.is_empty() => {
                refusal = Some("this user may count only in user mode, which this event doesn't support".into());
            }
            Err(error) => refusal = Some(explain(host, &error, is_shared).reason),
        }
    }
    trial.opens = !on.is_empty();
    if let Some(why) = refusal {
        trial.note = Some(if trial.opens { format!("on {} only", on.join(", ")) } else { why });
    }
    trial
}

fn needs_slots(machine: &Machine, error: &std::io::Error) -> bool {
    error.raw_os_error() == Some(libc::EINVAL) && crate::topdown::is_free(machine)
}
