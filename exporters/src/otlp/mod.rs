//! OTLP's messages. Profiles follow opentelemetry-proto 1.10, which Collector 0.148 and later read.

mod attributes;
mod halve;
mod health;
mod metrics;
mod profiles;
mod version_guard;

use crate::Protocol;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceResponse;
use opentelemetry_proto::tonic::common::v1::InstrumentationScope;
use prost::Message;

pub use health::Health;
pub use metrics::encode_metrics;
pub use profiles::encode_profiles;

pub static PROFILES: Protocol = Protocol {
    name: "otlp_profiles",
    section: "otlp",
    path: "v1development/profiles",
    grpc_path: "opentelemetry.proto.collector.profiles.v1development.ProfilesService/Export",
    content_type: "application/x-protobuf",
    gzipped: true,
    rejected_part,
    reason: |answer| Some(tonic_types::Status::decode(answer).ok()?.message).filter(|message| !message.is_empty()),
    halve: halve::profiles,
    separate: halve::profiles_by_process,
    when_not_found: "the Collector needs a profiles pipeline, and --feature-gates=service.profilesSupport",
};

pub static METRICS: Protocol = Protocol {
    name: "otlp_metrics",
    path: "v1/metrics",
    grpc_path: "opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
    halve: halve::metrics,
    separate: |_| None,
    when_not_found: "the Collector needs a metrics pipeline; for a backend that takes no metrics, set otlp.metrics.enabled to false",
    ..PROFILES
};

pub static HEALTH: Protocol = Protocol { name: "otlp_health", ..METRICS };

/// The answers for profiles and for metrics have the same layout.
fn rejected_part(answer: &[u8]) -> Option<(String, bool)> {
    let partial = ExportMetricsServiceResponse::decode(answer).ok()?.partial_success?;
    match partial.rejected_data_points {
        0 => (!partial.error_message.is_empty()).then_some((partial.error_message, false)),
        count => Some((format!("{count} profiles or data points were rejected: {}", partial.error_message), true)),
    }
}

fn scope() -> Option<InstrumentationScope> {
    Some(InstrumentationScope {
        name: "sojourn".into(),
        version: env!("CARGO_PKG_VERSION").into(),
        ..Default::default()
    })
}
