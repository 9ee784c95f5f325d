//! The destinations that the config may name, each with its queue.

use crate::exit;
use sojourn_config::Config;
use sojourn_exporters::metrics::Families;
use sojourn_exporters::{DataDir, Outbox, Progress, Schedule, Transport, otlp, pyroscope};
use sojourn_model::{Profile, TimeRange, Window};
use std::time::{Duration, Instant};
use std::{borrow::Cow, sync::Arc};

/// Where each outlet leads under one config.
pub struct Routes([Option<(Transport, Schedule)>; 4]);

impl Routes {
    pub fn new(config: &Config, host: &str) -> anyhow::Result<Self> {
        let route = |protocol, destination, interval| {
            let transport = Transport::new(protocol, destination).map_err(exit::usage)?;
            anyhow::Ok(transport.map(|transport| (transport, Schedule::new(config.delivery, interval, host))))
        };
        let (profiles, metrics, health) = (config.otlp.profiles(), config.otlp.metrics(), config.otlp.health());
        Ok(Self([
            route(&otlp::PROFILES, &profiles, config.interval)?,
            route(&otlp::METRICS, &metrics, config.interval)?,
            route(&otlp::HEALTH, &health, config.otlp.health_interval)?,
            route(&pyroscope::PUSH, &config.pyroscope, config.interval)?,
        ]))
    }
}

pub struct Outlets {
    profiles: Outbox,
    metrics: Outbox,
    pub health: Arc<Outbox>,
    pushes: Outbox,
}

/// With the config's labels. A late part starts a millisecond after the one before, or Pyroscope would take it for a copy.
fn for_export<'a>(profile: &'a Profile, part: u64, config: &Config) -> Cow<'a, Profile> {
    if config.labels == Default::default() && part == 0 {
        return Cow::Borrowed(profile);
    }
    let (mut copy, shift) = (profile.emptied(), part * 1_000_000);
    copy.span = TimeRange { start: profile.span.start + shift, end: profile.span.end + shift };
    let stacks = profile.stacks().map(|(stack, value)| (stack.labels.and(&config.labels), &*stack.frames, value));
    copy.copy_from(profile, stacks);
    Cow::Owned(copy)
}

impl Outlets {
    pub fn open(data: &Arc<DataDir>) -> anyhow::Result<Self> {
        let open = |protocol| Outbox::open(protocol, data.clone());
        Ok(Self {
            profiles: open(&otlp::PROFILES)?,
            metrics: open(&otlp::METRICS)?,
            health: open(&otlp::HEALTH)?.into(),
            pushes: open(&pyroscope::PUSH)?,
        })
    }

    /// In the order of [`Routes`].
    fn all(&self) -> [&Outbox; 4] {
        [&self.profiles, &self.metrics, &self.health, &self.pushes]
    }

    pub fn route(&self, routes: Routes) {
        self.all().into_iter().zip(routes.0).for_each(|(outbox, route)| outbox.route(route));
    }

    pub fn queue_profiles<'a>(&self, parts: impl Iterator<Item = &'a Window>, config: &Config) {
        if !self.profiles.has_route() && !self.pushes.has_route() {
            return;
        }
        let all = parts.flat_map(|window| window.profiles.iter().map(|profile| (profile, window.part)));
        let exported = all.filter(|(profile, _)| profile.kind.is_exported() && !profile.is_empty());
        let exported: Vec<_> = exported.map(|(profile, part)| for_export(profile, part, config)).collect();
        self.profiles.push(otlp::encode_profiles(exported.iter().map(|profile| &**profile), &config.otlp.resource));
        if self.pushes.has_route() {
            self.pushes.push(pyroscope::encode(exported.iter().map(|profile| &**profile)));
        }
    }

    /// `now` is in Unix nanoseconds.
    pub fn queue_metrics(&self, families: impl FnOnce() -> Families, host: &str, config: &Config, now: u64) {
        if self.metrics.has_route() {
            self.metrics.push(otlp::encode_metrics(&families(), host, &config.otlp.resource, now));
        }
    }

    pub fn progress(&self) -> [Progress; 4] {
        self.all().map(Outbox::progress)
    }

    /// Gives what is fresh `time` to be sent.
    pub async fn flush(&self, time: Duration) {
        let deadline = Instant::now() + time;
        self.all().into_iter().for_each(Outbox::last_call);
        for outbox in self.all() {
            outbox.finish(deadline.saturating_duration_since(Instant::now())).await;
        }
    }
}
