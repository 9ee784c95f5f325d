//! Turns an event into the numbers that this machine's kernel knows it by.

use super::encoding::Encoding;
use super::pmus::{self, Alias, Pmu, Reach};
use super::tracefs::Tracefs;
use sojourn_config::events::{CACHE, Definition, HARDWARE, RAW, Term};
use sojourn_config::{EventSource, PerfEvent};
use std::{cell::OnceCell, path::Path};

pub const TRACEPOINT: u32 = 2;
const BREAKPOINT: u32 = 5;
/// A hardware or cache event names its PMU in the upper half of `config`.
const PMU_TYPE_SHIFT: u32 = 32;

/// Why an event has no numbers here.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unresolved {
    #[error(
        "no PMU or event table has that name; write a name such as page-faults or cycles, or another from \
         `sojourn list`"
    )]
    UnknownName,
    #[error("{0}")]
    Absent(String),
}

impl From<String> for Unresolved {
    fn from(what: String) -> Self {
        Self::Absent(what)
    }
}

pub struct Machine {
    pub pmus: Vec<Pmu>,
    tracefs: OnceCell<Result<Tracefs, String>>,
}

fn is_for(definition: &Definition, pmu: &Pmu) -> bool {
    definition.pmu.as_ref().map_or(pmu.is_core, |name| pmu.answers_to(name))
}

/// What `name` means on `pmu`: by the event's table, or else by sysfs.
fn alias(event: &PerfEvent, pmu: &Pmu, name: &str) -> Option<Result<Alias, String>> {
    let defined = event.definitions.iter().find(|it| it.name.eq_ignore_ascii_case(name) && is_for(it, pmu));
    let Some(definition) = defined else { return pmu.alias(name) };
    let text = definition.scale.as_deref().unwrap_or_default();
    let split = |at| text.split_at_checked(at).and_then(|(scale, unit)| Some((scale.parse().ok()?, unit.trim())));
    let (scale, unit) = (1..=text.len()).rev().find_map(split).unwrap_or((1.0, ""));
    Some(definition.terms.clone().map(|terms| Alias { terms, open: Vec::new(), scale, unit: unit.into() }))
}

impl Machine {
    pub fn read() -> Self {
        Self::described_in(Path::new(pmus::FOLDER))
    }

    /// `folder` has one for each PMU, as sysfs has.
    pub fn described_in(folder: &Path) -> Self {
        Self { pmus: Pmu::all_in(folder), tracefs: OnceCell::new() }
    }

    pub fn tracefs(&self) -> Result<&Tracefs, String> {
        self.tracefs.get_or_init(Tracefs::open).as_ref().map_err(Clone::clone)
    }

    pub fn cores(&self) -> impl Iterator<Item = &Pmu> {
        self.pmus.iter().filter(|pmu| pmu.is_core)
    }

    fn blank(&self, pmu: &Pmu) -> Encoding {
        let is_the_only_core = pmu.is_core && self.cores().count() == 1;
        let reach = if is_the_only_core { Reach::Anywhere } else { pmu.reach.clone() };
        Encoding { pmu: pmu.name.clone(), reach, ..Encoding::new(pmu.kind, 0) }
    }

    /// An event of the CPU's own, on one kind of core.
    fn numbered_on(&self, pmu: &Pmu, kind: u32, config: u64) -> Option<Encoding> {
        let blank = self.blank(pmu);
        let (kind, config) = match kind {
            RAW => (pmu.kind, config),
            HARDWARE | CACHE if blank.reach == Reach::Anywhere => (kind, config),
            HARDWARE | CACHE => (kind, u64::from(pmu.kind) << PMU_TYPE_SHIFT | config),
            _ => return None,
        };
        Some(Encoding { kind, config: [config, 0, 0, 0], ..blank })
    }

    /// `pmu/cycles/` and `pmu/r1a8/`.
    fn common_on(&self, pmu: &Pmu, name: &str) -> Option<Encoding> {
        match name.parse::<PerfEvent>().ok()?.source {
            EventSource::Numbered { kind, config } if pmu.is_core || kind == RAW => self.numbered_on(pmu, kind, config),
            _ => None,
        }
    }

    /// Terms that were written out overrule those of a name, wherever they stand.
    fn with_terms(&self, event: &PerfEvent, pmu: &Pmu, terms: &[Term]) -> Result<Encoding, String> {
        let (mut encoding, mut written) = (self.blank(pmu), Vec::new());
        for (name, value) in terms {
            if value.is_some() {
                written.push((name, *value));
            } else if let Some(alias) = alias(event, pmu, name).transpose()? {
                if let Some(open) = alias.open.iter().find(|open| terms.iter().all(|term| term.0 != **open)) {
                    return Err(format!("{name} needs a value for {open}"));
                }
                for (term, value) in &alias.terms {
                    pmu.set(&mut encoding.config, term, value.unwrap_or(1))?;
                }
                (encoding.scale, encoding.unit) = (alias.scale, alias.unit);
            } else if let Some(common) = self.common_on(pmu, name) {
                encoding = common;
            } else {
                written.push((name, None));
            }
        }
        written.into_iter().try_for_each(|(term, value)| pmu.set(&mut encoding.config, term, value.unwrap_or(1)))?;
        Ok(encoding)
    }

    /// One encoding for each PMU that has the event, such as each kind of core. Their counts add up.
    pub fn resolve(&self, event: &PerfEvent) -> Result<Vec<Encoding>, Unresolved> {
        let on_each = |pmus: Vec<&Pmu>, terms: &[Term]| {
            pmus.into_iter().map(|pmu| Ok(self.with_terms(event, pmu, terms)?)).collect()
        };
        match &event.source {
            &EventSource::Numbered { kind, config } => {
                let by_core: Vec<_> = self.cores().filter_map(|pmu| self.numbered_on(pmu, kind, config)).collect();
                Ok(if by_core.len() > 1 { by_core } else { vec![Encoding::new(kind, config)] })
            }
            EventSource::Tracepoint { subsystem, name } => {
                Ok(vec![Encoding::new(TRACEPOINT, self.tracefs()?.id(subsystem, name)?)])
            }
            &EventSource::Breakpoint { address, length, access } => {
                Ok(vec![Encoding { config: [0, address, length, 0], access, ..Encoding::new(BREAKPOINT, 0) }])
            }
            EventSource::Pmu { name, terms } => {
                match self.pmus.iter().filter(|it| it.answers_to(name)).collect::<Vec<_>>() {
                    pmus if pmus.is_empty() => Err(format!("this machine has no PMU named {name}").into()),
                    pmus => on_each(pmus, terms),
                }
            }
            EventSource::Named { name, terms } => {
                match self.pmus.iter().filter(|pmu| alias(event, pmu, name).is_some()).collect::<Vec<_>>() {
                    pmus if !pmus.is_empty() => on_each(pmus, &[&[(name.clone(), None)], &terms[..]].concat()),
                    _ => Err(event.definitions.first().map_or(Unresolved::UnknownName, |definition| {
                        format!("this machine has no PMU named {}", definition.pmu.as_deref().unwrap_or("cpu")).into()
                    })),
                }
            }
        }
    }
}
