//! The kernel's counters for a plan and a target.

use crate::choice::{Refusal, is_absent};
use crate::plan::{Plan, Unit};
use crate::reading::{Count, Outcome, Reading};
use crate::watched::Watched;
use perf_event::{Counter, ReadFormat};
use sojourn_capture::Host;
use sojourn_capture::extra_events::{Reach, explain};
use std::collections::BTreeMap;
use std::{io, thread, time::Duration};

/// Counters that are on the hardware together, for one thread or CPU.
struct Group<'a> {
    site: u32,
    pmu: &'a str,
    is_of_cores: bool,
    /// With their places in the plan. The first leads.
    members: Vec<(usize, Counter)>,
}

pub struct Counters<'a> {
    plan: &'a Plan,
    watched: &'a Watched,
    groups: Vec<Group<'a>>,
    /// For each event, why it is missing somewhere.
    gaps: Vec<Option<String>>,
}

/// What each member of each group had read at one time. The default is their start.
#[derive(Default)]
pub struct Snapshot(Vec<Vec<Reading>>);

impl Group<'_> {
    fn read(&mut self) -> io::Result<Vec<Reading>> {
        let mut retries = 200;
        let data = loop {
            match self.members[0].1.read_group() {
                // While a thread ends, its copy of the group lacks members for a moment.
                Err(error) if error.raw_os_error() == Some(libc::ECHILD) && retries > 0 => retries -= 1,
                data => break data?,
            }
            thread::sleep(Duration::from_millis(1));
        };
        let [enabled, running] = [data.time_enabled(), data.time_running()].map(|it| it.unwrap_or_default().as_nanos());
        let reading = |(_, member): &(usize, Counter)| {
            let count = data
                .get(member)
                .ok_or_else(|| io::Error::other("the kernel returned fewer counters than the group has"))?
                .value();
            Ok(Reading { count, enabled: enabled as u64, running: running as u64 })
        };
        self.members.iter().map(reading).collect()
    }
}

/// Whether the error is of this event, so that others may still open.
fn is_unsupported(error: &io::Error) -> bool {
    let unfit = matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EOPNOTSUPP | libc::ENOSPC | libc::EBUSY));
    unfit || is_absent(error) || error.kind() == io::ErrorKind::Unsupported && error.raw_os_error().is_none()
}

impl<'a> Counters<'a> {
    /// They count from the command's `exec`, or else from [`start`](Self::start). Each run needs new ones: the kernel
    /// may swap a thread's counters with its child's copies, and then they wait for no further `exec`.
    pub fn open(plan: &'a Plan, watched: &'a Watched, host: &Host) -> Result<Self, Refusal> {
        let gaps =
            plan.planned.iter().map(|it| it.encodings.is_empty().then(|| crate::catalog::KERNEL_ONLY.into())).collect();
        let mut counters = Self { plan, watched, groups: Vec::new(), gaps };
        for unit in plan.units() {
            match watched.sites(unit.reach) {
                Ok(sites) => sites.into_iter().try_for_each(|site| counters.open_group(&unit, site, host))?,
                Err(why) => unit.members.iter().for_each(|&(nth, _)| counters.gaps[nth] = Some(why.into())),
            }
        }
        Ok(counters)
    }

    fn open_group(&mut self, unit: &Unit<'a>, site: u32, host: &Host) -> Result<(), Refusal> {
        let mut members: Vec<(usize, Counter)> = Vec::new();
        for &(nth, encoding) in &unit.members {
            let event = &self.plan.planned[nth].event;
            let mut builder = encoding.builder(event);
            self.watched.aim(&mut builder, site);
            builder.read_format(ReadFormat::GROUP | ReadFormat::TOTAL_TIME_ENABLED | ReadFormat::TOTAL_TIME_RUNNING);
            let opened = match members.first_mut() {
                Some((_, leader)) => builder.clone().enabled(true).enable_on_exec(false).build_with_group(leader),
                None => builder.build(),
            };
            match opened {
                Ok(counter) => members.push((nth, counter)),
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => return Ok(()),
                Err(error) if is_unsupported(&error) => {
                    self.gaps[nth].get_or_insert_with(|| {
                        let why = match !members.is_empty() && builder.build().is_ok() {
                            true => "the event doesn't fit on the PMU with the rest of its group".into(),
                            false if self.plan.is_user_only && error.raw_os_error() == Some(libc::EINVAL) => {
                                "this user may count only in user mode, which this event doesn't support".into()
                            }
                            false => explain(host, &error, false).reason,
                        };
                        if unit.pmu.is_empty() { why } else { format!("on {}, {why}", unit.pmu) }
                    });
                }
                Err(error) => {
                    let cause = explain(host, &error, !self.watched.is_threads());
                    let (name, reason, cure) = (&event.name, cause.reason, cause.cure);
                    return Err(Refusal::Unavailable(format!("cannot count {name}: {reason}; {cure}")));
                }
            }
        }
        if !members.is_empty() {
            let is_of_cores = matches!(unit.reach, Reach::Cores(_));
            self.groups.push(Group { site, pmu: unit.pmu, is_of_cores, members });
        }
        Ok(())
    }

    pub fn start(&mut self) -> io::Result<()> {
        match self.watched {
            Watched::FromExec(_) => Ok(()),
            _ => self.groups.iter_mut().try_for_each(|group| group.members[0].1.enable()),
        }
    }

    pub fn read(&mut self) -> io::Result<Snapshot> {
        self.groups.iter_mut().map(Group::read).collect::<io::Result<_>>().map(Snapshot)
    }

    /// One for each of the plan's events.
    pub fn counts(&self, earlier: &Snapshot, later: &Snapshot) -> Vec<Count> {
        let mut parts: Vec<Vec<(&Group<'_>, Reading)>> = self.gaps.iter().map(|_| Vec::new()).collect();
        for (at, (group, readings)) in self.groups.iter().zip(&later.0).enumerate() {
            for (place, ((nth, _), reading)) in group.members.iter().zip(readings).enumerate() {
                let before = earlier.0.get(at).map_or_else(Reading::default, |readings| readings[place]);
                parts[*nth].push((group, reading.since(before)));
            }
        }
        parts.iter().enumerate().map(|(nth, parts)| self.count(nth, parts)).collect()
    }

    fn count(&self, nth: usize, parts: &[(&Group<'_>, Reading)]) -> Count {
        match (parts, self.gaps[nth].as_deref()) {
            ([], gap @ Some(_)) => return Count::new(Outcome::NotSupported, gap),
            ([], _) if self.watched.is_threads() => {
                return Count::new(Outcome::NotCounted, Some("the target has exited"));
            }
            ([], _) => return Count::new(Outcome::NotSupported, Some("none of the chosen CPUs has this event")),
            _ => {}
        }
        let (mut sites, mut by_core) = (BTreeMap::<_, Reading>::new(), BTreeMap::<&str, f64>::new());
        for &(group, reading) in parts {
            let site = sites.entry((group.site, if group.is_of_cores { "" } else { group.pmu })).or_default();
            *site = site.beside(reading);
            if group.is_of_cores {
                *by_core.entry(group.pmu).or_default() += reading.count as f64;
            }
        }
        // Such a counter's idle time may as well have passed on another kind of core.
        let is_partial = self.watched.is_threads() && (1..self.plan.kinds_of_core).contains(&by_core.len());
        let mut count = Count::of(&sites.into_values().collect::<Vec<_>>(), !is_partial);
        if let Outcome::Counted { value, .. } = &mut count.outcome {
            *value *= self.plan.planned[nth].measure().0;
            let all = by_core.values().sum::<f64>().max(1.0);
            if by_core.len() > 1 {
                count.by_core = by_core.into_iter().map(|(pmu, part)| (pmu.into(), *value * part / all)).collect();
            }
            let partial =
                || is_partial.then(|| "the event is counted on one kind of core only, and is not scaled".into());
            count.note = self.gaps[nth].as_ref().map(|gap| format!("the count is incomplete: {gap}")).or_else(partial);
        }
        count
    }
}
