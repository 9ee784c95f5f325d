//! What is to be counted, resolved once however often it is opened.

use crate::choice::{Refusal, resolve};
use sojourn_capture::extra_events::{Encoding, Machine, Modes, Reach, happens_in_user_mode};
use sojourn_config::PerfEvent;
use std::ops::Range;

pub(crate) struct Planned {
    pub event: PerfEvent,
    /// None if this user may not count it.
    pub encodings: Vec<Encoding>,
}

pub struct Plan {
    pub(crate) planned: Vec<Planned>,
    groups: Vec<Range<usize>>,
    pub(crate) kinds_of_core: usize,
    /// Whether events were limited to user mode, as an ordinary user's must be.
    pub is_user_only: bool,
}

/// The members of a group that one PMU counts together, with their places in the plan.
pub(crate) struct Unit<'a> {
    pub pmu: &'a str,
    pub reach: &'a Reach,
    pub members: Vec<(usize, &'a Encoding)>,
}

pub(crate) fn is_clock(event: &PerfEvent) -> bool {
    event.is("task-clock") || event.is("cpu-clock")
}

fn may_count_the_kernel(machine: &Machine) -> bool {
    let attempt = |faults: PerfEvent| machine.resolve(&faults).ok()?.first()?.attempt(&faults, None).ok();
    "page-faults".parse().ok().and_then(attempt) != Some(Modes::UserOnly)
}

impl Planned {
    fn new(machine: &Machine, mut event: PerfEvent, is_user_only: bool) -> Result<Self, Refusal> {
        let mut encodings = resolve(machine, &event)?;
        if is_user_only && event.in_kernel {
            (event.in_kernel, event.in_hypervisor) = (false, false);
            if !happens_in_user_mode(&event) {
                encodings.clear();
            } else if !is_clock(&event) {
                // A clock runs in every mode, whatever is excluded.
                event.name += if event.name.ends_with('/') { "u" } else { ":u" };
            }
        }
        Ok(Self { event, encodings })
    }

    /// What one count is, and in which unit.
    pub fn measure(&self) -> (f64, &str) {
        let of_pmu = self.encodings.first().map_or((1.0, ""), |encoding| (encoding.scale, &encoding.unit));
        if is_clock(&self.event) { (1e-6, "msec") } else { of_pmu }
    }
}

impl Plan {
    pub fn new(machine: &Machine, groups: Vec<Vec<PerfEvent>>) -> Result<Self, Refusal> {
        let (is_user_only, kinds_of_core) = (!may_count_the_kernel(machine), machine.cores().count());
        let mut plan = Self { planned: Vec::new(), groups: Vec::new(), kinds_of_core, is_user_only };
        for group in groups {
            let start = plan.planned.len();
            for event in group {
                plan.planned.push(Planned::new(machine, event, is_user_only)?);
            }
            plan.groups.push(start..plan.planned.len());
        }
        Ok(plan)
    }

    /// Each with its unit, in the order of the counts.
    pub fn events(&self) -> impl Iterator<Item = (&PerfEvent, &str)> {
        self.planned.iter().map(|planned| (&planned.event, planned.measure().1))
    }

    /// The kernel's groups can't span PMUs, so a group is opened once for each. Software events join each kind of
    /// core, as a thread is on only one at a time.
    pub(crate) fn units(&self) -> Vec<Unit<'_>> {
        let mut all = Vec::new();
        for group in &self.groups {
            let members = || group.clone().flat_map(|nth| self.planned[nth].encodings.iter().map(move |it| (nth, it)));
            let mut units: Vec<Unit<'_>> = Vec::new();
            for (_, first) in members().filter(|(_, encoding)| encoding.reach != Reach::Anywhere) {
                if units.iter().all(|unit| unit.pmu != first.pmu) {
                    let takes_software = matches!(first.reach, Reach::Cores(_));
                    let joins = |it: &Encoding| it.pmu == first.pmu || takes_software && it.reach == Reach::Anywhere;
                    let members = members().filter(|(_, encoding)| joins(encoding)).collect();
                    units.push(Unit { pmu: &first.pmu, reach: &first.reach, members });
                }
            }
            if !units.iter().any(|unit| matches!(unit.reach, Reach::Cores(_))) {
                let members = members().filter(|(_, encoding)| encoding.reach == Reach::Anywhere).collect();
                units.push(Unit { pmu: "", reach: &Reach::Anywhere, members });
            }
            all.extend(units);
        }
        all
    }
}
