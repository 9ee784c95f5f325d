//! The queries of the dashboard and of the alerts, on a real Prometheus.

use crate::support::*;
use serde_json::Value;

fn filled(query: &str) -> String {
    let variables = [
        ("$namespace", ".*"),
        ("$service", "shop"),
        ("$baseline", "1"),
        ("$candidate", "2"),
        ("$__rate_interval", "1m"),
    ];
    variables.into_iter().fold(query.into(), |query, (name, value)| query.replace(name, value))
}

pub fn every_query_runs(cluster: &Cluster<'_>, server: &Prometheus) {
    let installed = cluster.first("-n profiling configmaps -l grafana_dashboard=1");
    let dashboard: Value = serde_json::from_str(installed["data"]["sojourn.json"].as_str().unwrap()).unwrap();
    let targets =
        dashboard["panels"].as_array().unwrap().iter().filter_map(|panel| panel["targets"].as_array()).flatten();
    let of_panels = targets.filter_map(|target| Some(target["expr"].as_str()?.to_owned()));
    let of_variables = dashboard["templating"]["list"].as_array().unwrap().iter().filter_map(|variable| {
        let arguments = variable["query"].as_str()?.strip_prefix("label_values(")?.strip_suffix(')')?;
        let (series, label) = arguments.rsplit_once(", ")?;
        // Those of its series that have the label.
        Some(format!(r#"{series} and {{{label}!=""}}"#))
    });
    let queries: Vec<_> = of_panels.chain(of_variables).map(|query| filled(&query)).collect();
    assert!(queries.len() > 25);
    for query in queries {
        await_that(&query, || server.values(&query).iter().any(|value| value.is_finite()));
    }

    let rules = std::fs::read_to_string(in_checkout("helm/sojourn/files/alerts.yaml")).unwrap();
    // Those for workloads are tried on the shop of the findings' test.
    let rules = rules.split_once("  # Each expression").unwrap().0;
    let alerts: Vec<_> =
        rules.split("expr:").skip(1).map(|rest| rest.split("for:").next().unwrap().replace(">-", "")).collect();
    assert!(alerts.len() > 5);
    for alert in alerts {
        await_that(&alert, || server.values(&alert).is_empty());
        // It is silent for what it compares, and not for a wrong name.
        let compared = alert.split(" == ").flat_map(|part| part.split(" >")).next().unwrap();
        await_that(compared, || server.query(compared).is_some());
    }
}
