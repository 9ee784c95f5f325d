//! Exemplars in a scrape. `prometheus-client` has them only for what it observed itself, so they are added to its output.

use super::{BOUNDS, Families, Kind, Reading};
use prometheus_client::encoding::prometheus_protobuf::prometheus_data_model as proto;
use sojourn_model::Exemplar;
use std::time::{Duration, UNIX_EPOCH};

fn seconds(call: &Exemplar) -> f64 {
    call.nanos as f64 / 1e9
}

fn bucket(call: &Exemplar) -> usize {
    BOUNDS.partition_point(|&power| 2f64.powi(power) < seconds(call))
}

/// Sampled ones count as first. They come in the order of their times, as Prometheus drops one that is
/// older than its series' last.
pub fn first_of_each_bucket<'a>(calls: impl Iterator<Item = &'a Exemplar>) -> Vec<Exemplar> {
    let mut kept = Vec::from_iter(calls.copied());
    kept.sort_by_key(|call| (bucket(call), !call.is_sampled));
    kept.dedup_by_key(|call| bucket(call));
    kept.sort_by_key(|call| call.end);
    kept.shrink_to_fit();
    kept
}

fn as_text(call: &Exemplar) -> String {
    let ids = Vec::from_iter(call.link.labels().iter().map(|(name, id)| format!("{name}=\"{id}\""))).join(",");
    let end = Duration::from_nanos(call.end);
    format!(" # {{{ids}}} {} {}.{:03}", seconds(call), end.as_secs(), end.subsec_millis())
}

fn as_message(call: &Exemplar) -> proto::Exemplar {
    let pair = |(name, id): (&str, &str)| proto::LabelPair { name: name.into(), value: id.into() };
    proto::Exemplar {
        label: call.link.labels().iter().map(pair).collect(),
        value: seconds(call),
        timestamp: Some((UNIX_EPOCH + Duration::from_nanos(call.end)).into()),
    }
}

/// Those of each histogram.
pub struct Found(Vec<Vec<Exemplar>>);

impl Found {
    /// In the order in which the histograms are encoded.
    pub fn in_order(families: &Families) -> Self {
        let all = families.iter().filter(|(metric, _)| metric.kind == Kind::Histogram).flat_map(|(_, all)| all);
        let of = |reading: &Reading| if let Reading::Buckets(it) = reading { it.exemplars.clone() } else { Vec::new() };
        Self(all.map(|series| of(&series.reading)).collect())
    }

    pub fn put_into_text(&self, text: String) -> String {
        if self.0.iter().all(Vec::is_empty) {
            return text;
        }
        let mut buckets =
            self.0.iter().flat_map(|its| (0..=BOUNDS.len()).map(|nth| its.iter().find(|call| bucket(call) == nth)));
        let mut with = String::with_capacity(text.len());
        for line in text.split_terminator('\n') {
            with += line;
            if !line.starts_with('#') && line.split_once('{').is_some_and(|(name, _)| name.ends_with("_bucket")) {
                with.extend(buckets.next().flatten().map(as_text));
            }
            with.push('\n');
        }
        with
    }

    pub fn put_into_messages(&self, families: &mut [proto::MetricFamily]) {
        let histograms = families.iter_mut().flat_map(|it| &mut it.metric).filter_map(|it| it.histogram.as_mut());
        for (histogram, calls) in histograms.zip(&self.0) {
            histogram.exemplars = calls.iter().map(as_message).collect();
            for (nth, classic) in histogram.bucket.iter_mut().enumerate() {
                classic.exemplar = calls.iter().find(|call| bucket(call) == nth).map(as_message);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metrics::{Format, Metrics};
    use prost::Message;
    use sojourn_model::{Labels, Link, Window};

    /// Two services read, and the second does so within spans. Each call is its span, its length and its end.
    /// Spans from 9 up are not sampled.
    fn window(calls: &[(u8, u64, u64)]) -> Window {
        let mut window = Window { has_syscalls: true, ..Window::default() };
        for (service, calls) in [("a_bucket{\n", &[][..]), ("b", calls)] {
            let usage = window.usage.entry(Labels::from_iter([("service_name", service)])).or_default();
            usage.runqueue.add(-10, 1);
            let reads = usage.syscalls.entry("read".into()).or_default();
            reads.ok.add(-40, 1);
            reads.failed.add(-40, 1);
            for &(span, nanos, end) in calls {
                let link = Link { trace_id: [span - 1; 16], span_id: [span; 8] };
                reads.add_exemplars(&[Exemplar { link, nanos, end, failed: Some(false), is_sampled: span < 9 }]);
            }
        }
        window
    }

    #[test]
    fn each_bucket_has_the_slowest_sampled_call_of_the_last_window_that_had_one() {
        let mut metrics = Metrics::new(10_000, Duration::MAX, 0);
        metrics.add(&window(&[(1, 100_000_000_000, 1_000_000_000), (2, 31_000_000, 2_000_000_000)]));
        metrics.add(&window(&[(3, 20_000_000, 3_000_000_000), (4, 30_000_000, 4_005_000_000)]));
        metrics.add(&window(&[(9, 31_000_000, 5_000_000_000)]));

        let text = String::from_utf8(Format::OpenMetrics.encode(metrics.of_workloads())).unwrap();
        let lines = Vec::from_iter(text.lines().filter(|line| line.contains(" # ")));
        assert_eq!(lines.len(), 2, "{text}");
        assert!(lines.iter().all(|line| line.contains(r#"result="ok",service_name="b""#)), "{text}");
        let ids = format!(r#"span_id="{}",trace_id="{}""#, "04".repeat(8), "03".repeat(16));
        assert!(
            lines[0].contains(r#"le="0.03125""#) && lines[0].ends_with(&format!(" # {{{ids}}} 0.03 4.005")),
            "{text}"
        );
        assert!(lines[1].contains("+Inf") && lines[1].ends_with(r#" # {span_id="0101010101010101"} 100 1.000"#));
        assert!(!String::from_utf8(Format::Text.encode(metrics.of_workloads())).unwrap().contains("span_id"));

        let mut bytes = &Format::Protobuf.encode(metrics.of_workloads())[..];
        let families = std::iter::from_fn(|| proto::MetricFamily::decode_length_delimited(&mut bytes).ok());
        let mut all = Vec::from_iter(families.flat_map(|family| family.metric));
        all.retain(|series| series.histogram.as_ref().is_some_and(|it| !it.exemplars.is_empty()));
        assert_eq!(Vec::from_iter(all.iter().flat_map(|it| &it.label).map(|it| &it.value)), ["ok", "b", "read"]);
        let proto::Histogram { exemplars, bucket, .. } = all.remove(0).histogram.unwrap();
        assert_eq!(Vec::from_iter(exemplars.iter().map(|it| it.value)), [100.0, 0.03]);
        let classic = bucket.into_iter().enumerate().filter_map(|(nth, it)| Some((nth, it.exemplar?.value)));
        assert_eq!(Vec::from_iter(classic), [(8, 0.03), (19, 100.0)]);
    }
}
