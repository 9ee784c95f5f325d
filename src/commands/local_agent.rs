//! Finds the agent that runs on this host.

use super::config;
use sojourn_config::{Config, Destination};
use sojourn_exporters::{http, store};
use sojourn_model::{ProfileKind, TimeRange};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// An agent that runs has written a window since.
const FRESH: Duration = Duration::from_secs(30);

/// Where an agent with these settings is reached from this host.
pub fn address(settings: &Config) -> SocketAddr {
    let ip = match settings.listen.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        ip => ip,
    };
    SocketAddr::new(ip, settings.listen.port())
}

/// OpenTelemetry's Prometheus exporter has the same default port, so the answer is checked.
fn answers_at(url: &str) -> anyhow::Result<bool> {
    let (url, access) = (url.parse()?, Destination::default());
    let ask = async { tokio::time::timeout(ANSWER_TIMEOUT, http::get(&url, &access, "healthz", &[], 16)).await };
    Ok(matches!(super::runtime()?.block_on(ask), Ok(Ok(body)) if body == b"ok\n"))
}

/// Its data folder or its URL. Where the environment sets the agent up, as in its pod, the folder comes first: reading
/// that needs no token and no certificate.
pub fn find() -> anyhow::Result<Option<PathBuf>> {
    let settings = config::load(None, Vec::new())?;
    let (folder, url) = (config::data_dir(&settings), format!("http://{}", address(&settings)));
    let is_set_up = ["SOJOURN_CONFIG", "SOJOURN_DATA_DIR"].into_iter().any(|name| config::variable(name).is_some());
    let recently = TimeRange { start: TimeRange::nanos(SystemTime::now() - FRESH), ..TimeRange::ALWAYS };
    let is_fresh = || store::query(&folder, &ProfileKind::Cpu, recently, |_| false).is_ok_and(|it| it.span.end > 0);
    Ok(match is_set_up && store::is_store(&folder) {
        true => Some(folder),
        false if answers_at(&url)? => Some(url.into()),
        false => is_fresh().then(|| folder.clone()),
    })
}
