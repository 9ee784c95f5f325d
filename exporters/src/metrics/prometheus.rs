//! What a scraper gets: Prometheus's text format, OpenMetrics, or the protobuf format, which alone has native histograms.

use super::{BOUNDS, Buckets, Families, Kind, Reading, exemplars};
use prometheus_client::encoding::{DescriptorEncoder, NativeHistogram, NativeHistogramBuckets, NoLabelSet};
use prometheus_client::encoding::{prometheus_protobuf, prometheus_text, text as open_metrics};
use prometheus_client::{collector::Collector, metrics::MetricType, registry::Registry};
use prost::Message;
use std::fmt;

/// Of two that a scraper likes equally, it gets the later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Format {
    Text,
    OpenMetrics,
    Protobuf,
}

/// With `+Inf`, the sum and the count.
pub const SERIES_PER_HISTOGRAM: usize = BOUNDS.len() + 3;

/// The counts aren't cumulative yet.
fn classic(buckets: &Buckets) -> Vec<(f64, u64)> {
    let mut classic: Vec<_> =
        BOUNDS.map(|power| 2f64.powi(power)).into_iter().chain([f64::INFINITY]).map(|bound| (bound, 0)).collect();
    for (index, count) in buckets.counts.iter() {
        classic[BOUNDS.partition_point(|power| (power << buckets.scale) < index)].1 += count;
    }
    classic
}

/// Runs of buckets, each as its distance from the last and its length; and each count as its step from the last.
fn native(buckets: &Buckets) -> (Vec<(i32, u32)>, Vec<i64>) {
    let (mut spans, mut steps, mut next, mut last) = (Vec::<(i32, u32)>::new(), Vec::new(), 0, 0);
    for (index, count) in buckets.counts.iter() {
        match spans.last_mut() {
            Some((_, length)) if index == next => *length += 1,
            _ => spans.push((index - next, 1)),
        }
        steps.push(count as i64 - last);
        (next, last) = (index + 1, count as i64);
    }
    // Without any span, Prometheus would take an empty histogram for a classic one.
    spans.extend(spans.is_empty().then_some((0, 0)));
    (spans, steps)
}

#[derive(Debug)]
struct Snapshot(Families);

impl Collector for Snapshot {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for (metric, all_series) in &self.0 {
            let kind = match metric.kind {
                Kind::Counter => MetricType::Counter,
                Kind::Gauge => MetricType::Gauge,
                Kind::Histogram => MetricType::Histogram,
            };
            // The library adds a counter's suffix.
            let mut family =
                encoder.encode_descriptor(metric.name.trim_end_matches("_total"), metric.help, None, kind)?;
            for series in all_series {
                let labels: Vec<_> = series.labels.iter().collect();
                let mut encoder = family.encode_family(&labels)?;
                match &series.reading {
                    Reading::Number(value) if metric.kind == Kind::Counter => {
                        encoder.encode_counter::<NoLabelSet, _, f64>(value, None)
                    }
                    Reading::Number(value) => encoder.encode_gauge(value),
                    Reading::Buckets(buckets) => {
                        let (spans, deltas) = native(buckets);
                        let native = NativeHistogram {
                            schema: buckets.scale.into(),
                            zero_threshold: 0.0,
                            zero_count: 0,
                            negative: NativeHistogramBuckets { spans: &[], deltas: &[] },
                            positive: NativeHistogramBuckets { spans: &spans, deltas: &deltas },
                            created: None,
                        };
                        let count = buckets.counts.total();
                        encoder.encode_histogram_with_native::<NoLabelSet>(
                            buckets.sum,
                            count,
                            &classic(buckets),
                            None,
                            native,
                        )
                    }
                }?;
            }
        }
        Ok(())
    }
}

fn registry(families: Families) -> Registry {
    let mut registry = Registry::default();
    registry.register_collector(Box::new(Snapshot(families)));
    registry
}

pub fn to_text(families: Families) -> String {
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry(families)).expect("writing to memory can't fail");
    text
}

impl Format {
    /// The one that an `Accept` header likes best.
    pub fn negotiate(accept: &str) -> Self {
        let offers = accept.split(',').filter_map(|offer| {
            let parts: Vec<_> = offer.split(';').map(|part| part.trim().replace('"', "")).collect();
            let parameter = |name: &str| parts.iter().find_map(|part| part.strip_prefix(name)?.strip_prefix('='));
            let format = match (&*parts[0].to_ascii_lowercase(), parameter("version")) {
                ("application/openmetrics-text", None | Some("0.0.1" | "1.0.0")) => Self::OpenMetrics,
                ("text/plain" | "text/*" | "*/*", _) => Self::Text,
                _ if Self::Protobuf.content_type().split("; ").all(|ours| parts.iter().any(|part| part == ours)) => {
                    Self::Protobuf
                }
                _ => return None,
            };
            let thousandths = (parameter("q").map_or(Ok(1.0), str::parse::<f32>).ok()? * 1000.0) as u32;
            (thousandths > 0).then_some((thousandths, format))
        });
        offers.max().map_or(Self::Text, |(_, format)| format)
    }

    pub fn content_type(self) -> &'static str {
        match self {
            Self::Text => "text/plain; version=0.0.4; charset=utf-8",
            Self::OpenMetrics => "application/openmetrics-text; version=1.0.0; charset=utf-8",
            Self::Protobuf => {
                "application/vnd.google.protobuf; proto=io.prometheus.client.MetricFamily; encoding=delimited"
            }
        }
    }

    pub fn encode(self, families: Families) -> Vec<u8> {
        let (mut text, found) = (String::new(), exemplars::Found::in_order(&families));
        match self {
            Self::Text => Some(to_text(families).into()),
            Self::OpenMetrics => {
                open_metrics::encode(&mut text, &registry(families)).ok().map(|()| found.put_into_text(text).into())
            }
            Self::Protobuf => prometheus_protobuf::encode(&registry(families)).ok().map(|mut messages| {
                found.put_into_messages(&mut messages);
                messages.iter().flat_map(Message::encode_length_delimited_to_vec).collect()
            }),
        }
        .expect("writing to memory can't fail")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn a_scraper_gets_the_format_that_it_prefers() {
        let protobuf = Format::Protobuf.content_type().replace(' ', "");
        for (accept, format) in [
            (
                &*format!("{protobuf};q=0.6,application/openmetrics-text;version=1.0.0;q=0.5,*/*;q=0.1"),
                Format::Protobuf,
            ),
            (&format!("text/plain,{protobuf};q=0.6"), Format::Text),
            (
                "application/openmetrics-text;version=1.0.0;escaping=allow-utf-8;q=0.5,text/plain;q=0.4",
                Format::OpenMetrics,
            ),
            ("application/openmetrics-text;version=2.0.0,text/plain;q=0.1", Format::Text),
            ("application/openmetrics-text;q=0", Format::Text),
            ("", Format::Text),
        ] {
            assert_eq!(Format::negotiate(accept), format, "{accept}");
        }
    }

    #[test]
    fn both_text_formats_escape_a_label() {
        let labels = sojourn_model::Labels::from_iter([("service_name", r#"a"b\c"#)]);
        let series = super::super::Series { labels, since: Default::default(), reading: Reading::Number(1.0) };
        for format in [Format::Text, Format::OpenMetrics] {
            let text = format.encode(Families::from([(super::super::AGENT_METRICS[0], vec![series.clone()])]));
            let text = String::from_utf8(text).unwrap();
            assert!(text.contains(r#"{service_name="a\"b\\c"} 1"#), "{text}");
            assert_eq!(text.ends_with("# EOF\n"), format == Format::OpenMetrics);
        }
    }

    proptest! {
        #[test]
        fn spans_and_steps_lead_back_to_the_buckets(counts in proptest::collection::btree_map(-30..30, 1..99u64, 0..30)) {
            let mut buckets = Buckets::default();
            buckets.counts.extend(counts.clone());
            let (spans, steps) = native(&buckets);
            let (mut index, mut count, mut steps, mut read) = (0, 0, steps.into_iter(), Vec::new());
            for (distance, length) in spans {
                index += distance;
                for step in steps.by_ref().take(length as usize) {
                    count += step;
                    read.push((index, count as u64));
                    index += 1;
                }
            }
            prop_assert_eq!(read, Vec::from_iter(counts));
        }
    }
}
