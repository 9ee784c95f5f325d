//! The table of settings: each key, how to read it, and how to show it. Destinations have their own.

use crate::setting::{Row, Setter::Tree, Shape::*, put, row};
use crate::values::{self, Parsed, show_path, show_time};
use crate::{Config, events, probes, relabel, rules};
use std::{path::PathBuf, time};

const TEN_YEARS: u64 = 315_576_000;
const LEAST_BYTES: u64 = 64 << 10;

fn seconds(text: &str, most: u64) -> Parsed<time::Duration> {
    values::duration(text, time::Duration::from_secs(1)..=time::Duration::from_secs(most))
}

fn path(field: &mut Option<PathBuf>, text: &str) -> Parsed<()> {
    put(field, Ok(Some(text.into())))
}

macro_rules! number {
    ($key:literal, $($field:ident).+, $least:literal..=$most:literal) => {
        row($key, Number($least, $most), |c, v| put(&mut c.$($field).+, values::number(v, $least..=$most)), |c| c.$($field).+.to_string())
    };
}

macro_rules! switch {
    ($key:literal, $($field:ident).+) => {
        row($key, Switch, |c, v| put(&mut c.$($field).+, values::switch(v)), |c| c.$($field).+.to_string())
    };
}

macro_rules! time {
    ($key:literal, $($field:ident).+, $most:expr) => {
        row($key, Duration, |c, v| put(&mut c.$($field).+, seconds(v, $most)), |c| show_time(c.$($field).+))
    };
}

macro_rules! size {
    ($key:literal, $($field:ident).+) => {
        row($key, Size, |c, v| put(&mut c.$($field).+, values::size(v, LEAST_BYTES)), |c| c.$($field).+.to_string())
    };
}

pub(crate) static ROWS: &[Row<Config>] = &[
    row("signals", List, |c, v| put(&mut c.signals, values::signals(v)), |c| c.signals.to_string()),
    number!("frequency", frequency, 1..=10_000),
    row(
        "events",
        List,
        |c, v| put(&mut c.events, if v.is_empty() { Ok(Vec::new()) } else { events::sampled_events(v) }),
        |c| events::show(&c.events),
    ),
    row(
        "counters",
        List,
        |c, v| put(&mut c.counters, events::groups(if v.is_empty() { "none" } else { v })),
        |c| events::show_groups(&c.counters),
    ),
    Row("probes", Specs, Tree(|c, node| probes::read(node).map(|specs| c.probes = specs)), |c| probes::show(&c.probes)),
    row(
        "budget",
        Text,
        |c, v| put(&mut c.budget, values::budget(v)),
        |c| c.budget.map_or("off".into(), |share| format!("{}%", (share * 1e6).round() / 1e4)),
    ),
    time!("interval", interval, 3600),
    row("data_dir", Text, |c, v| path(&mut c.data_dir, v), |c| show_path(&c.data_dir)),
    row("listen", Text, |c, v| put(&mut c.listen, values::address(v)), |c| c.listen.to_string()),
    row(
        "target.pids",
        List,
        |c, v| put(&mut c.pids, values::pids(v)),
        |c| c.pids.iter().map(u32::to_string).collect::<Vec<_>>().join(","),
    ),
    row("target.cgroup", Text, |c, v| path(&mut c.cgroup, v), |c| show_path(&c.cgroup)),
    Row("include", Rules, Tree(|c, node| rules::read("include", node).map(|rules| c.rules.include = rules)), |c| {
        values::show_list(&c.rules.include)
    }),
    Row("exclude", Rules, Tree(|c, node| rules::read("exclude", node).map(|rules| c.rules.exclude = rules)), |c| {
        values::show_list(&c.rules.exclude)
    }),
    Row("relabel", Relabel, Tree(|c, node| relabel::read(node).map(|steps| c.rules.relabel = steps)), |c| {
        values::show_list(&c.rules.relabel)
    }),
    row("labels", Pairs, |c, v| put(&mut c.labels, values::static_labels(v)), |c| values::show_labels(&c.labels)),
    row(
        "containers.state_dirs",
        List,
        |c, v| put(&mut c.container_dirs, Ok(values::words(v))),
        |c| c.container_dirs.join(","),
    ),
    row(
        "capture.user_memory",
        Choice(&["auto", "always", "never"]),
        |c, v| put(&mut c.user_memory, values::user_memory(v)),
        |c| format!("{:?}", c.user_memory).to_lowercase(),
    ),
    number!("capture.wait_stacks_per_second", wait_stacks_per_second, 1..=100_000),
    switch!("capture.wakers", wakers),
    switch!("capture.subjects", subjects),
    switch!("capture.java_allocations", java_allocations),
    switch!("capture.drop_sys_admin", drop_sys_admin),
    time!("idle.after", idle.after, TEN_YEARS),
    row(
        "idle.functions",
        List,
        |c, v| put(&mut c.idle.functions, Ok(values::words(v))),
        |c| c.idle.functions.join(","),
    ),
    row(
        "idle.never_functions",
        List,
        |c, v| put(&mut c.idle.never_functions, Ok(values::words(v))),
        |c| c.idle.never_functions.join(","),
    ),
    row(
        "symbols.debuginfod_urls",
        List,
        |c, v| put(&mut c.symbols.debuginfod_urls, values::base_urls(v)),
        |c| c.symbols.debuginfod_urls.iter().map(values::show_url).collect::<Vec<_>>().join(","),
    ),
    row("symbols.cache_dir", Text, |c, v| path(&mut c.symbols.cache_dir, v), |c| show_path(&c.symbols.cache_dir)),
    size!("symbols.cache_size", symbols.cache_bytes),
    switch!("symbols.runtimes", symbols.runtimes),
    size!("store.max_size", store.max_bytes),
    time!("store.max_age", store.max_age, TEN_YEARS),
    number!("metrics.max_series", max_series, 200..=10_000_000),
    time!("metrics.expiry", series_expiry, 86_400),
    row("http.group", Text, |c, v| put(&mut c.http.group, values::line(v)), |c| c.http.group.clone()),
    row("http.token_file", File, |c, v| path(&mut c.http.token_file, v), |c| show_path(&c.http.token_file)),
    switch!("http.token_on_loopback", http.token_on_loopback),
    switch!("http.token_for_metrics", http.token_for_metrics),
    row("http.tls.cert_file", File, |c, v| path(&mut c.http.cert_file, v), |c| show_path(&c.http.cert_file)),
    row("http.tls.key_file", File, |c, v| path(&mut c.http.key_file, v), |c| show_path(&c.http.key_file)),
    size!("delivery.max_size", delivery.max_bytes),
    number!("delivery.catch_up", delivery.catch_up, 1..=10_000),
    switch!("delivery.stagger", delivery.stagger),
    row(
        "otlp.resource_attributes",
        Pairs,
        |c, v| put(&mut c.otlp.resource, values::attributes(v)),
        |c| values::show_labels(&c.otlp.resource),
    ),
    switch!("otlp.health.enabled", otlp.sends_health),
    time!("otlp.health.interval", otlp.health_interval, 86_400),
];
