//! The agent's own metrics, through the OpenTelemetry SDK. Its exporter hands each request to an [`Outbox`], so these
//! have the same transports, credentials and queue as all else.

use crate::Outbox;
use crate::metrics::{AGENT_METRICS, Families, Kind, Reading};
use bytes::Bytes;
use opentelemetry::KeyValue;
use opentelemetry::metrics::{AsyncInstrument, MeterProvider};
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_otlp::{Compression, MetricExporter, Protocol, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::metrics::{PeriodicReader, SdkMeterProvider, Temporality};
use sojourn_model::Labels;
use std::{fmt, sync::Arc, time::Duration};

struct ToOutbox(Arc<Outbox>);

impl fmt::Debug for ToOutbox {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("ToOutbox")
    }
}

#[async_trait::async_trait]
impl HttpClient for ToOutbox {
    async fn send_bytes(&self, request: http::Request<Bytes>) -> Result<http::Response<Bytes>, HttpError> {
        self.0.push([request.into_body().into()]);
        Ok(http::Response::default())
    }
}

/// Reports once more when it is dropped.
pub struct Health(SdkMeterProvider);

fn attributes(labels: &Labels) -> Vec<KeyValue> {
    labels
        .iter()
        .map(|(name, value)| KeyValue::new(super::attributes::key(name).to_owned(), value.to_owned()))
        .collect()
}

impl Health {
    /// `read` gives the present values of [`AGENT_METRICS`].
    pub fn start(
        outbox: Arc<Outbox>,
        interval: Duration,
        host: &str,
        configured: &Labels,
        read: impl Fn() -> Families + Send + Sync + Clone + 'static,
    ) -> Result<Self, String> {
        // All is stated, so that the library's own reading of the `OTEL_*` variables changes nothing.
        let exporter = MetricExporter::builder()
            .with_temporality(Temporality::Cumulative)
            .with_http()
            .with_protocol(Protocol::HttpBinary)
            .with_endpoint("http://outbox.invalid")
            .with_compression(Compression::Gzip)
            .with_http_client(ToOutbox(outbox))
            .build()
            .map_err(|error| error.to_string())?;
        let ours = [
            ("service.name", "sojourn"),
            ("service.version", env!("CARGO_PKG_VERSION")),
            ("service.instance.id", host),
            ("host.name", host),
        ];
        let resource = Resource::builder_empty()
            .with_detector(Box::new(opentelemetry_sdk::resource::TelemetryResourceDetector))
            .with_attributes(attributes(&Labels::from_iter(ours).and(configured)));
        let provider = SdkMeterProvider::builder()
            .with_reader(PeriodicReader::builder(exporter).with_interval(interval).build())
            .with_resource(resource.build())
            .build();

        let meter = provider.meter("sojourn");
        for metric in AGENT_METRICS {
            let read = read.clone();
            let observe = move |instrument: &dyn AsyncInstrument<f64>| {
                for series in read().remove(metric).unwrap_or_default() {
                    if let Reading::Number(value) = series.reading {
                        instrument.observe(value, &attributes(&series.labels));
                    }
                }
            };
            let (name, help, unit) = (metric.name, metric.help, metric.unit());
            match metric.kind {
                Kind::Counter => drop(
                    meter
                        .f64_observable_counter(name)
                        .with_description(help)
                        .with_unit(unit)
                        .with_callback(observe)
                        .build(),
                ),
                _ => drop(
                    meter
                        .f64_observable_gauge(name)
                        .with_description(help)
                        .with_unit(unit)
                        .with_callback(observe)
                        .build(),
                ),
            }
        }
        Ok(Self(provider))
    }
}

impl Drop for Health {
    fn drop(&mut self) {
        if let Err(error) = self.0.shutdown() {
            tracing::warn!("cannot export the agent's own metrics at shutdown: {error}");
        }
    }
}
