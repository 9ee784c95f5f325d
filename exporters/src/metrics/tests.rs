use super::*;
use proptest::{collection::vec, prelude::*};
use sojourn_config::Config;
use sojourn_model::{Reason, TimeRange, Usage, Wait, labels::SERVICE_NAME};

const SECOND: u64 = 1_000_000_000;
const CALLS: &str = "sojourn_syscall_duration_seconds_count";

fn metrics(max_series: usize) -> Metrics {
    Metrics::new(max_series, Config::default().series_expiry, 0)
}

/// It ran for a second, and made each of so many system calls once more often than the one before.
fn usage(calls: u64) -> Usage {
    let mut usage = Usage { cpu_nanos: SECOND, ..Usage::default() };
    (1..=calls).for_each(|nth| usage.syscalls.entry(format!("call{nth}").into()).or_default().ok.add(0, nth));
    usage
}

fn window(second: u64, services: impl IntoIterator<Item = (impl ToString, Usage)>) -> Window {
    let usage = services.into_iter().map(|(name, its)| (Labels::from_iter([(SERVICE_NAME, name.to_string())]), its));
    Window {
        span: TimeRange { start: second * SECOND, end: (second + 1) * SECOND },
        usage: usage.collect(),
        has_syscalls: true,
        ..Window::default()
    }
}

fn lines(metrics: &Metrics, prefix: &str) -> BTreeMap<String, f64> {
    let text = to_text(metrics.families(&Vitals::default()));
    let split = |line: &str| line.rsplit_once(' ').map(|(series, value)| (series.to_owned(), value.parse().unwrap()));
    text.lines().filter(|line| line.starts_with(prefix)).filter_map(split).collect()
}

/// A busy service on a machine with hardware counters.
fn server() -> Usage {
    let mut usage = Usage { steal_nanos: 1, ..usage(40) };
    let reasons = [Reason::RunQueue, Reason::Throttled, Reason::Lock, Reason::Network, Reason::Sleep];
    let idle = [Reason::Lock, Reason::Poll].map(|reason| Wait { reason, idle: true });
    usage.wait_nanos.extend(reasons.map(Wait::new).into_iter().chain(idle).map(|wait| (wait, SECOND)));
    usage.events.extend((0..6).map(|nth| (nth.to_string().into(), 1)));
    usage.runqueue.add(0, 1);
    for calls in usage.syscalls.values_mut().step_by(4) {
        calls.failed.add(0, 1);
        calls.errors.insert("EAGAIN".into(), 1);
    }
    usage
}

#[test]
fn the_defaults_fit_a_node_of_110_pods_however_it_fills() {
    let pause = Usage { wait_nanos: [(Wait::new(Reason::Other), SECOND)].into(), events: server().events, ..usage(0) };
    let mut metrics = metrics(Config::default().max_series);
    for (second, pods) in (0..).zip([1, 5, 60, 110, 110]) {
        // With 30 services of the host, and a sidecar in every other pod.
        let servers = (0..30 + pods + pods / 2).map(|nth| (format!("server{nth}"), server()));
        metrics.add(&window(second, servers.chain((0..pods).map(|nth| (format!("pause{nth}"), pause.clone())))));
        assert!(lines(&metrics, "sojourn_").len() <= Config::default().max_series);
    }
    assert_eq!(metrics.workloads.overflowed, 0);
    // The first to come have given up their lesser calls, and what room is left goes to the first calls of each service.
    let calls = lines(&metrics, &format!(r#"{CALLS}{{result="ok""#));
    let count = |part: &str| calls.keys().filter(|series| series.contains(part)).count();
    assert_eq!([count(r#"syscall="[other]""#), count(r#""server0",syscall="call"#)], [195, 1]);
    assert!(count(r#"syscall="call"#) > 100);
}

#[test]
fn the_ledger_overflows_last() {
    let mut metrics = metrics(workloads::RESERVED + 100);
    metrics.add(&window(0, [("first", usage(10))]));
    metrics.add(&window(1, (0..99).map(|nth| (nth, usage(1)))));
    assert_eq!(lines(&metrics, "sojourn_cpu_seconds_total").len(), 100);
    let overflow = format!(r#"{CALLS}{{result="ok",service_name="[overflow]",syscall="[overflow]"}}"#);
    assert_eq!(lines(&metrics, CALLS), [(overflow, 99.0)].into());
}

#[test]
fn a_workloads_series_go_some_minutes_after_it_and_so_does_the_overflow() {
    let mut metrics = metrics(workloads::RESERVED + 50);
    metrics.add(&window(0, [("stays", usage(0))]));
    metrics.add(&window(1, (0..99).map(|nth| (nth, usage(0)))));
    metrics.add(&window(60, [("stays", usage(0))]));
    assert_eq!(lines(&metrics, "sojourn_cpu").len(), 51);
    metrics.add(&window(180, [("stays", usage(0))]));
    assert_eq!(
        lines(&metrics, "sojourn_cpu"),
        [(r#"sojourn_cpu_seconds_total{service_name="stays"}"#.into(), 3.0)].into()
    );
}

#[test]
fn a_name_cannot_break_out_of_its_label() {
    let mut metrics = metrics(1000);
    metrics.add(&window(0, [(r#"a\"} 9"#, usage(0))]));
    assert!(lines(&metrics, "sojourn_cpu").contains_key(r#"sojourn_cpu_seconds_total{service_name="a\\\"} 9"}"#));
}

#[test]
fn a_probes_groups_are_bounded_and_its_series_end_with_it() {
    use sojourn_model::probe::{Group, Hits};
    let probed = |second, values: std::ops::Range<u64>| {
        let mut usage = usage(0);
        for value in values {
            let mut hits = Hits { count: 1, ..Hits::default() };
            hits.durations.add(0, 1);
            usage
                .probes
                .entry("p".into())
                .or_default()
                .add(&Group(vec![("fd".into(), value.to_string().into())]), &hits);
        }
        Window { probes: vec!["p".into()], ..window(second, [("a", usage)]) }
    };
    let others = r#"sojourn_probe_hits_total{probe_group="fd=[other]",probe_name="p",service_name="a"}"#;
    let overflow = r#"sojourn_probe_hits_total{probe_group="[overflow]",probe_name="p",service_name="[overflow]"}"#;
    for (cap, series, (rest, count)) in [(1000, 21, (others, 170.0)), (200, 1, (overflow, 200.0))] {
        let mut metrics = metrics(cap);
        metrics.add(&probed(0, 0..10));
        metrics.add(&probed(1, 0..190));
        let hits = lines(&metrics, "sojourn_probe_hits_total");
        assert_eq!((hits.len(), hits[rest], hits.values().sum()), (series, count, 200.0));
        assert_eq!(lines(&metrics, "sojourn_probe_duration_seconds_count").values().sum::<f64>(), 200.0);
        metrics.add(&window(2, [("a", usage(0))]));
        assert!(lines(&metrics, "sojourn_probe").is_empty());
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn under_any_cap_no_counter_falls_and_no_call_is_lost(cap in 200..1500usize, windows in vec(vec((0..40, 0..9u64), 0..30), 1..6)) {
        let (mut metrics, mut before) = (metrics(cap), BTreeMap::new());
        for (second, services) in (0..).zip(windows) {
            let window = window(second, services.into_iter().map(|(name, calls)| (name, usage(calls))));
            metrics.add(&window);
            let after = lines(&metrics, CALLS);
            let growth: Vec<_> = after.iter().map(|(series, value)| value - before.get(series).unwrap_or(&0.0)).collect();
            let made: u64 = window.usage.values().flat_map(|usage| usage.syscalls.values()).map(|it| it.calls()).sum();
            prop_assert!(growth.iter().all(|&grown| grown >= 0.0) && lines(&metrics, "sojourn_").len() <= cap);
            prop_assert_eq!(growth.iter().sum::<f64>(), made as f64);
            before = after;
        }
    }

    #[test]
    fn a_classic_bucket_holds_exactly_the_fine_ones_below_its_bound(bucket in -130..0) {
        let (mut metrics, mut usage) = (metrics(1000), usage(0));
        usage.syscalls.entry("read".into()).or_default().ok.add(bucket, 1);
        metrics.add(&window(0, [("a", usage)]));
        let classic = lines(&metrics, "sojourn_syscall_duration_seconds_bucket");
        prop_assert_eq!(classic.len(), 20);
        for (series, count) in classic {
            let bound: f64 = series.split("le=\"").nth(1).unwrap().split('"').next().unwrap().parse().unwrap();
            prop_assert_eq!(count == 1.0, (f64::from(bucket) / 8.0).exp2() <= bound, "{}", series);
        }
    }
}
