//! The metrics, kept once and rendered for Prometheus and for OTLP.

mod agent;
mod exemplars;
mod prometheus;
mod readings;
mod scrapers;
mod workloads;

pub use agent::{AGENT_METRICS, Vitals};
pub use prometheus::{Format, to_text};
pub use scrapers::Scraper;

use scrapers::Scrapers;
use sojourn_model::{Counts, Exemplar, Health, Labels, Overhead, Window};
use std::{collections::BTreeMap, time::Duration};
use workloads::Workloads;

/// The classic bounds as powers of two in seconds: each from 1 ms to 16 s, which puts a quantile within a factor of two,
/// and fewer beyond, as each is a series. Each is also a fine bucket's, so counts are exact.
const BOUNDS: [i32; 19] = [-17, -14, -12, -10, -9, -8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Counter,
    Gauge,
    Histogram,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Metric {
    /// The same in Prometheus and in OTLP.
    pub name: &'static str,
    pub kind: Kind,
    pub help: &'static str,
}

impl Metric {
    const fn new(kind: Kind, name: &'static str, help: &'static str) -> Self {
        Self { name, kind, help }
    }

    /// As OpenTelemetry writes it.
    pub fn unit(&self) -> &'static str {
        [("_seconds", "s"), ("_bytes", "By")]
            .into_iter()
            .find(|(word, _)| self.name.contains(word))
            .unwrap_or_default()
            .1
    }
}

/// A histogram of seconds, with the buckets of `sojourn_model::Histogram`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Buckets {
    pub scale: u8,
    pub counts: Counts,
    pub sum: f64,
    /// At most one for each classic bucket.
    pub exemplars: Vec<Exemplar>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reading {
    Number(f64),
    Buckets(Buckets),
}

/// When a series began to count.
#[derive(Clone, Copy, Debug, Default)]
pub struct Start {
    pub unix_nanos: u64,
    /// The number of its first window from 1, or 0 for one that starts with the agent.
    window: u64,
}

#[derive(Clone, Debug)]
pub struct Series {
    pub labels: Labels,
    pub since: Start,
    pub reading: Reading,
}

/// Every series, by its metric.
pub type Families = BTreeMap<&'static Metric, Vec<Series>>;

/// Running totals over all windows so far.
pub struct Metrics {
    workloads: Workloads,
    health: Health,
    /// Of the last window, and of all.
    pub overhead: Overhead,
    total_overhead: Overhead,
    discarded_stacks: u64,
    windows: u64,
    /// The last window's end, in Unix nanoseconds. Windows can queue behind one that takes long to name.
    counted_until: u64,
    since: Start,
    scrapers: Scrapers,
    /// The time without capture between the agent before this one and the last window.
    pub gap: Duration,
}

impl Metrics {
    /// `max_series` counts each classic bucket. A series outlasts its workload by `expiry`. `since` is the agent's start.
    pub fn new(max_series: usize, expiry: Duration, since: u64) -> Self {
        let (health, overhead, total_overhead) = Default::default();
        Self {
            workloads: Workloads::new(max_series, expiry),
            health,
            overhead,
            total_overhead,
            discarded_stacks: 0,
            windows: 0,
            counted_until: since,
            since: Start { unix_nanos: since, window: 0 },
            scrapers: Scrapers::default(),
            gap: Duration::ZERO,
        }
    }

    /// They hold from the next window on.
    pub fn set_limits(&mut self, max_series: usize, expiry: Duration) {
        self.workloads.set_limits(max_series, expiry);
    }

    pub fn add(&mut self, window: &Window) {
        (self.windows, self.counted_until) = (self.windows + 1, window.span.end);
        if window.late.is_empty() {
            self.workloads.add(window, self.windows);
        } else {
            // A counter can't go back, so what is late counts now.
            let mut all = window.emptied();
            for (workload, usage) in window.parts().flat_map(|part| &part.usage) {
                all.usage.entry(workload.clone()).or_default().merge(usage);
            }
            for (workload, usage) in &mut all.usage {
                usage.resident = window.usage.get(workload).and_then(|current| current.resident);
            }
            self.workloads.add(&all, self.windows);
        }
        self.health.merge(&window.health);
        self.overhead = window.overhead.clone();
        self.total_overhead.merge(&window.overhead);
        self.discarded_stacks += window.rules.discarded_stacks;
    }

    /// When the last window ended, if there has been one.
    pub fn last_end(&self) -> Option<u64> {
        (self.windows > 0).then_some(self.counted_until)
    }

    pub fn health(&self) -> &Health {
        &self.health
    }

    pub fn of_workloads(&self) -> Families {
        let mut families = Families::new();
        self.workloads.list(&mut families);
        families
    }

    pub fn of_agent(&self, vitals: &Vitals) -> Families {
        let mut families = Families::new();
        agent::list(self, vitals, &mut families);
        families
    }

    pub fn families(&self, vitals: &Vitals) -> Families {
        self.of_workloads().into_iter().chain(self.of_agent(vitals)).collect()
    }

    /// The same, but a series that is new to `scraper` is still 0. `now` is in Unix nanoseconds.
    pub fn scrape(&mut self, vitals: &Vitals, scraper: Scraper, now: u64) -> Families {
        let mut families = self.families(vitals);
        let young_since = now.saturating_sub(self.workloads.expiry.as_nanos() as u64);
        self.scrapers.zero_new_series(&mut families, scraper, self.windows, young_since);
        families
    }
}

/// Sets `labels` on every series.
pub fn labelled(mut families: Families, labels: &Labels) -> Families {
    for series in families.values_mut().flatten().filter(|_| *labels != Labels::default()) {
        series.labels = series.labels.and(labels);
    }
    families
}

#[cfg(test)]
mod tests;
