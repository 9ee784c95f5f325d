//! Settings from `SOJOURN_*` and OpenTelemetry's standard variables.

use crate::table::{self, SETTINGS};
use crate::{Config, Error, values};

/// What follows `OTEL_EXPORTER_OTLP_` and a signal's name, with its key and the unit of its value.
const EXPORTER: [(&str, &str, &str); 8] = [
    ("ENDPOINT", "endpoint", ""),
    ("PROTOCOL", "protocol", ""),
    ("HEADERS", "headers", ""),
    ("COMPRESSION", "compression", ""),
    ("TIMEOUT", "timeout", "ms"),
    ("CERTIFICATE", "tls.ca_file", ""),
    ("CLIENT_CERTIFICATE", "tls.cert_file", ""),
    ("CLIENT_KEY", "tls.key_file", ""),
];

/// Each standard variable that is set, with the key and the value that it stands for.
fn standard(variable: impl Fn(&str) -> Option<String>) -> Vec<(String, String, String)> {
    let is = |value: Option<String>, word: &str| value.is_some_and(|value| value.trim().eq_ignore_ascii_case(word));
    let mut found = Vec::new();
    for (signal, section) in [("", "otlp"), ("PROFILES_", "otlp.profiles"), ("METRICS_", "otlp.metrics")] {
        let name = |signal: &str, ending: &str| format!("OTEL_EXPORTER_OTLP_{signal}{ending}");
        let own_or_shared = |ending| variable(&name(signal, ending)).or_else(|| variable(&name("", ending)));
        for (ending, key, unit) in EXPORTER {
            let Some(value) = variable(&name(signal, ending)) else { continue };
            // Only gRPC's endpoint may lack its scheme.
            let scheme = match key == "endpoint" && !value.contains("://") && is(own_or_shared("PROTOCOL"), "grpc") {
                true if is(own_or_shared("INSECURE"), "true") => "http://",
                true => "https://",
                false => "",
            };
            found.push((name(signal, ending), format!("{section}.{key}"), [scheme, value.trim(), unit].concat()));
        }
    }
    let mut add = |name: &str, key: &str, value: Option<String>| {
        found.extend(value.map(|value| (name.into(), key.into(), value)))
    };
    let service = variable("OTEL_SERVICE_NAME").map(|name| format!("service.name={}", values::escaped(&name)));
    let given = variable("OTEL_RESOURCE_ATTRIBUTES").unwrap_or_default();
    // The specification allows an empty value here, and it is the same as none.
    let has_value =
        |pair: &&str| !pair.trim().is_empty() && pair.split_once('=').is_none_or(|it| !it.1.trim().is_empty());
    let attributes: Vec<_> = given.split(',').filter(has_value).map(String::from).chain(service).collect();
    add("OTEL_RESOURCE_ATTRIBUTES", "otlp.resource_attributes", (!attributes.is_empty()).then(|| attributes.join(",")));
    let interval = "OTEL_METRIC_EXPORT_INTERVAL";
    add(interval, "otlp.health.interval", variable(interval).map(|millis| millis + "ms"));
    for (name, word, key) in [
        ("OTEL_SDK_DISABLED", "true", "otlp.health.enabled"),
        ("OTEL_METRICS_EXPORTER", "none", "otlp.metrics.enabled"),
    ] {
        add(name, key, is(variable(name), word).then(|| "false".into()));
    }
    found
}

/// Gives the first fault in a standard variable. It may be meant for another program, so it counts only if OTLP is sent.
pub(crate) fn apply(config: &mut Config, variable: impl Fn(&str) -> Option<String>) -> Result<Option<Error>, Error> {
    // OpenTelemetry's specification treats an empty variable as unset.
    let variable = |name: &str| variable(name).filter(|value| !value.trim().is_empty());
    let mut fault = None;
    for (name, key, value) in standard(variable) {
        match table::set(config, &key, &value).map_err(|problem| Error::new(name, problem)) {
            Err(error) if key.ends_with("endpoint") => return Err(error),
            result => fault = fault.or(result.err()),
        }
    }
    for setting in &*SETTINGS {
        let name = format!("SOJOURN_{}", setting.key.replace('.', "_").to_uppercase());
        if let Some(value) = variable(&name) {
            table::set(config, &setting.key, &value).map_err(|problem| Error::new(name, problem))?;
        }
    }
    Ok(fault)
}
