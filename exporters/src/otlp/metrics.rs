//! Metrics as an OTLP request: cumulative sums, gauges and exponential histograms.

use super::attributes::{self, Attributes, SERVICE_INSTANCE};
use crate::metrics::{Buckets, Families, Kind, Metric, Reading, Series};
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::metrics::v1 as proto;
use prost::Message;
use sojourn_model::{Exemplar, Labels, labels};
use std::collections::BTreeMap;

const CUMULATIVE: i32 = proto::AggregationTemporality::Cumulative as i32;

/// Keeps a request well within the 4 MiB that gRPC servers take.
const WORKLOADS_PER_REQUEST: usize = 64;

/// Gzipped requests with one resource for each workload. `now` is in Unix nanoseconds.
pub fn encode_metrics(families: &Families, host: &str, configured: &Labels, now: u64) -> Vec<Vec<u8>> {
    let mut by_workload = BTreeMap::<Labels, BTreeMap<&Metric, Vec<&Series>>>::new();
    for (metric, series) in families.iter().flat_map(|(metric, all)| all.iter().map(move |series| (*metric, series))) {
        by_workload.entry(series.labels.workload()).or_default().entry(metric).or_default().push(series);
    }
    let mut resources = by_workload.into_iter().map(|(workload, metrics)| {
        let on_host = Labels::from_iter([(labels::HOST_NAME, host)]).and(&workload);
        // Prometheus tells one node's series from another's by the instance id alone, so outside a pod that is the host.
        let resource =
            Labels::from_iter([(SERVICE_INSTANCE, host)]).and(&Attributes::of_resource(&on_host, configured).0);
        let metrics = metrics.into_iter().map(|(metric, series)| message(metric, &series, now)).collect();
        proto::ResourceMetrics {
            resource: Attributes(resource).resource(),
            scope_metrics: vec![proto::ScopeMetrics { scope: super::scope(), metrics, ..Default::default() }],
            ..Default::default()
        }
    });
    let batches = std::iter::from_fn(|| Some(Vec::from_iter(resources.by_ref().take(WORKLOADS_PER_REQUEST))));
    let encode = |resource_metrics| crate::gzip(&ExportMetricsServiceRequest { resource_metrics }.encode_to_vec());
    batches.take_while(|batch| !batch.is_empty()).map(encode).collect()
}

fn message(metric: &Metric, all: &[&Series], now: u64) -> proto::Metric {
    let (mut numbers, mut histograms) = (Vec::new(), Vec::new());
    for series in all {
        // The workload's labels are repeated here, as most backends drop those of the resource.
        let (attributes, start_time_unix_nano) = (attributes::key_values(&series.labels), series.since.unix_nanos);
        match &series.reading {
            Reading::Number(value) => numbers.push(proto::NumberDataPoint {
                attributes,
                start_time_unix_nano,
                time_unix_nano: now,
                value: Some(proto::number_data_point::Value::AsDouble(*value)),
                ..Default::default()
            }),
            Reading::Buckets(buckets) => histograms.push(proto::ExponentialHistogramDataPoint {
                attributes,
                start_time_unix_nano,
                time_unix_nano: now,
                count: buckets.counts.total(),
                sum: Some(buckets.sum),
                scale: buckets.scale.into(),
                positive: dense(buckets),
                exemplars: buckets.exemplars.iter().map(exemplar).collect(),
                ..Default::default()
            }),
        }
    }
    let data = match metric.kind {
        Kind::Counter => proto::metric::Data::Sum(proto::Sum {
            data_points: numbers,
            aggregation_temporality: CUMULATIVE,
            is_monotonic: true,
        }),
        Kind::Gauge => proto::metric::Data::Gauge(proto::Gauge { data_points: numbers }),
        Kind::Histogram => proto::metric::Data::ExponentialHistogram(proto::ExponentialHistogram {
            data_points: histograms,
            aggregation_temporality: CUMULATIVE,
        }),
    };
    proto::Metric {
        name: metric.name.into(),
        description: metric.help.into(),
        unit: metric.unit().into(),
        data: Some(data),
        ..Default::default()
    }
}

fn exemplar(call: &Exemplar) -> proto::Exemplar {
    proto::Exemplar {
        time_unix_nano: call.end,
        trace_id: call.link.trace().map(Vec::from).unwrap_or_default(),
        span_id: call.link.span_id.into(),
        value: Some(proto::exemplar::Value::AsDouble(call.nanos as f64 / 1e9)),
        filtered_attributes: Vec::new(),
    }
}

fn dense(buckets: &Buckets) -> Option<proto::exponential_histogram_data_point::Buckets> {
    let (first, last) = (buckets.counts.iter().next()?.0, buckets.counts.iter().next_back()?.0);
    let mut bucket_counts = vec![0; last.abs_diff(first) as usize + 1];
    buckets.counts.iter().for_each(|(index, count)| bucket_counts[index.abs_diff(first) as usize] = count);
    // OTLP numbers a bucket by its lower bound, and we by its upper one.
    Some(proto::exponential_histogram_data_point::Buckets { offset: first - 1, bucket_counts })
}
