//! The means and spreads of some runs, in the shape of the JSON result.

use super::{ledger::Times, meter::Run};
use serde::{Serialize, Serializer, ser::SerializeStruct};
use sojourn_analysis::statistics::Spread;
use sojourn_counting::{Count, Outcome, Plan, ratio, topdown};
use sojourn_model::Reason;
use std::collections::BTreeMap;

#[derive(Clone, Copy)]
pub struct Figure(pub Spread);

impl Figure {
    fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        Some(Self(Spread::of(&values.collect::<Vec<_>>()))).filter(|figure| figure.0.count > 0)
    }

    /// One run has none.
    pub fn deviation(self) -> Option<f64> {
        (self.0.count > 1).then_some(self.0.deviation)
    }
}

impl Serialize for Figure {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_struct("Figure", 2)?;
        fields.serialize_field("value", &self.0.mean)?;
        fields.serialize_field("deviation", &self.deviation())?;
        fields.end()
    }
}

#[derive(Serialize)]
pub struct Metric {
    pub value: f64,
    pub unit: &'static str,
}

#[derive(Serialize)]
pub struct Row {
    pub event: String,
    /// `counted`, `not counted` or `not supported`.
    pub status: &'static str,
    #[serde(flatten)]
    pub figure: Option<Figure>,
    pub unit: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub running_share: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metric: Option<Metric>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub by_core: BTreeMap<String, f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

impl Row {
    fn of(event: &str, unit: &str, counts: &[&Count]) -> Self {
        let figure = Figure::of(counts.iter().filter_map(|count| count.value()));
        let counted = figure.map_or(0, |figure| figure.0.count);
        let share = |count: &&Count| match count.outcome {
            Outcome::Counted { running_share, .. } => Some(running_share),
            _ => None,
        };
        let mut by_core = BTreeMap::new();
        for (pmu, part) in counts.iter().flat_map(|count| &count.by_core) {
            *by_core.entry(pmu.clone()).or_default() += part / counted as f64;
        }
        let is_unsupported = counts.iter().all(|count| count.outcome == Outcome::NotSupported);
        Self {
            event: event.into(),
            status: if counted > 0 {
                "counted"
            } else if is_unsupported {
                "not supported"
            } else {
                "not counted"
            },
            figure,
            unit: unit.into(),
            running_share: Figure::of(counts.iter().filter_map(share)).map(|shares| shares.0.mean),
            metric: None,
            by_core,
            note: match (1..counts.len()).contains(&counted) {
                true => Some(format!("the event was counted in only {counted} of the runs")),
                false => counts.iter().find_map(|count| count.note.clone()),
            },
        }
    }
}

#[derive(Serialize)]
pub struct Slots {
    pub pmu: String,
    pub part: &'static str,
    pub level: u8,
    pub share: f64,
}

/// Seconds of all threads together.
#[derive(Serialize)]
#[serde(untagged)]
pub enum ThreadTimes {
    Kept {
        running: Figure,
        queued: Figure,
        blocked: Figure,
        stolen: Figure,
        /// The means of the queued and the blocked time, by reason.
        #[serde(serialize_with = "by_name")]
        waits: BTreeMap<Reason, f64>,
        lost: u64,
    },
    Missing {
        unavailable: String,
    },
}

fn by_name<S: Serializer>(waits: &BTreeMap<Reason, f64>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(waits.iter().map(|(reason, seconds)| (reason.name(), seconds)))
}

impl ThreadTimes {
    fn of(runs: &[Run]) -> Option<Self> {
        let all = || runs.iter().filter_map(|run| run.times.as_ref());
        let seconds = |nanos: fn(&Times) -> u64| Figure::of(all().map(|times| nanos(times) as f64 / 1e9));
        let mut sum = Times::default();
        all().for_each(|times| sum.add(times));
        Some(Self::Kept {
            running: seconds(|times| times.running)?,
            queued: seconds(|times| times.waited(Reason::is_queued))?,
            blocked: seconds(|times| times.waited(|reason| !reason.is_queued()))?,
            stolen: seconds(|times| times.stolen)?,
            waits: sum.waits.iter().map(|(&reason, &nanos)| (reason, nanos as f64 / 1e9 / runs.len() as f64)).collect(),
            lost: sum.lost,
        })
    }

    pub fn parts(&self) -> Vec<(&'static str, Figure)> {
        let &Self::Kept { running, queued, blocked, stolen, .. } = self else { return Vec::new() };
        let rare = Some(("stolen", stolen)).filter(|_| stolen.0.mean > running.0.mean / 1000.0);
        [("running", running), ("queued", queued), ("blocked", blocked)].into_iter().chain(rare).collect()
    }
}

#[derive(Serialize)]
pub struct Summary {
    pub target: String,
    /// The seconds from the start to the end of an interval.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<f64>,
    pub runs: usize,
    /// These three are seconds.
    pub elapsed: Figure,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<Figure>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub system: Option<Figure>,
    pub events: Vec<Row>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub topdown: Vec<Slots>,
    pub ledger: ThreadTimes,
}

impl Summary {
    /// `no_ledger` is why the runs have no times, if so.
    pub fn of(target: &str, plan: &Plan, runs: &[Run], no_ledger: &str) -> Self {
        let elapsed = Figure(Spread::of(&runs.iter().map(|run| run.elapsed.as_secs_f64()).collect::<Vec<_>>()));
        let counts = |nth| runs.iter().map(|run| &run.counts[nth]).collect::<Vec<&Count>>();
        let mut rows: Vec<_> =
            plan.events().enumerate().map(|(nth, (event, unit))| Row::of(&event.name, unit, &counts(nth))).collect();
        let events = || plan.events().map(|(event, _)| event);
        let means: Vec<_> = events().zip(&rows).filter_map(|(event, row)| Some((event, row.figure?.0.mean))).collect();
        // A rate of joules or bytes would need their unit.
        for (event, row) in events().zip(&mut rows).filter(|(_, row)| ["", "msec"].contains(&&*row.unit)) {
            let ratio = row.figure.and_then(|figure| ratio(event, figure.0.mean, &means, elapsed.0.mean));
            row.metric = ratio.map(|ratio| Metric { value: ratio.value, unit: ratio.unit });
        }
        let slots = |(pmu, parts): (String, Vec<topdown::Part>)| {
            parts.into_iter().map(move |it| Slots { pmu: pmu.clone(), part: it.name, level: it.level, share: it.share })
        };
        let usages = || runs.iter().filter_map(|run| run.usage);
        Self {
            target: target.into(),
            time: None,
            runs: runs.len(),
            elapsed,
            user: Figure::of(usages().map(|usage| usage.user_seconds)),
            system: Figure::of(usages().map(|usage| usage.system_seconds)),
            events: rows,
            topdown: topdown::breakdowns(&means).into_iter().flat_map(slots).collect(),
            ledger: ThreadTimes::of(runs).unwrap_or_else(|| ThreadTimes::Missing { unavailable: no_ledger.into() }),
        }
    }
}
