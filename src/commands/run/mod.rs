//! `sojourn run`: the agent.

mod hub;
mod outlets;
mod running;
mod source;

use running::Running;
use sojourn_config::{Config, Flag};
use sojourn_model::{State, Status};
use source::Source;
use std::{path::PathBuf, time::Duration};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::spawn_blocking;
use tokio::time::MissedTickBehavior;

/// How often the config file and the pipeline are looked at.
const WATCH: Duration = Duration::from_secs(3);
/// How long the last requests may take. Kubernetes allows 30 s in all.
const FLUSH_TIME: Duration = Duration::from_secs(5);

/// Each flag overrides the config key of the same meaning, which `sojourn config example` describes.
#[derive(clap::Args)]
pub struct Arguments {
    /// A YAML config file, which is reloaded when it changes and on SIGHUP
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The folder for the local history and the export queues [default: /var/lib/sojourn]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<String>,
    /// The address of the web page, /metrics and the API [default: 127.0.0.1:9464]
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// The length of a profiling window: how often profiles are stored and exported [default: 10s]
    #[arg(long, value_name = "DURATION")]
    interval: Option<String>,
    /// On-CPU samples per second [default: 19]
    #[arg(short = 'F', long = "freq", value_name = "HZ")]
    frequency: Option<String>,
    /// The signals to capture [default: cpu,offcpu,syscalls,tasks,memory]
    #[arg(long, value_name = "LIST")]
    signals: Option<String>,
    /// Extra perf events to sample, such as page-faults
    #[arg(short, long, value_name = "EVENT,…")]
    event: Vec<String>,
    /// The overhead limit, as a share of the host and of each CPU, or off [default: 1%]
    #[arg(long, value_name = "PERCENT")]
    budget: Option<String>,
    /// Send profiles and metrics to this base URL, as OTLP
    #[arg(long, value_name = "URL")]
    otlp_endpoint: Option<String>,
    /// Push profiles to the Pyroscope at this base URL
    #[arg(long, value_name = "URL")]
    pyroscope_url: Option<String>,
    /// Profile only these processes and their descendants
    #[arg(short, long, value_name = "PID,…", conflicts_with = "cgroup")]
    pid: Option<String>,
    /// Profile only this cgroup and those below it
    #[arg(long, value_name = "PATH")]
    cgroup: Option<String>,
}

impl Arguments {
    fn source(self) -> Source {
        let flags = [
            ("--data-dir", "data_dir", self.data_dir),
            ("--listen", "listen", self.listen),
            ("--interval", "interval", self.interval),
            ("-F", "frequency", self.frequency),
            ("--signals", "signals", self.signals),
            ("-e", "events", (!self.event.is_empty()).then(|| self.event.join(","))),
            ("--budget", "budget", self.budget),
            ("--otlp-endpoint", "otlp.endpoint", self.otlp_endpoint),
            ("--pyroscope-url", "pyroscope.url", self.pyroscope_url),
            ("-p", "target.pids", self.pid),
            ("--cgroup", "target.cgroup", self.cgroup),
        ];
        let given = flags.into_iter().filter_map(|(name, key, value)| Some(Flag { name, key, value: value? }));
        Source::new(self.config, given.collect())
    }
}

pub fn execute(arguments: Arguments) -> anyhow::Result<()> {
    let mut source = arguments.source();
    let config = source.load()?;
    let runtime = super::runtime()?;
    let result = runtime.block_on(run(source, config));
    // A query that is still being answered mustn't hold up the exit.
    runtime.shutdown_background();
    result
}

fn reload(running: &mut Running, source: &mut Source, insists: bool) {
    let status = match source.load_again(insists).and_then(|config| running.take_up(config)) {
        Ok(()) => Status::new("config", State::Ok, "the configuration was reloaded"),
        Err(error) => Status::new(
            "config",
            State::Failed,
            format!("the reload failed, so the previous configuration stays in force: {error:#}"),
        ),
    };
    // Whoever reads the log's line then finds the status changed too.
    running.hub.set_config_status(status.clone());
    if status.works() { tracing::info!("{status}") } else { tracing::warn!("{status}") }
}

async fn run(mut source: Source, config: Config) -> anyhow::Result<()> {
    let [mut terminate, mut interrupt, mut hangup] =
        [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?, signal(SignalKind::hangup())?];
    let mut running = Running::start(config)?;
    let mut watch = tokio::time::interval(WATCH);
    watch.set_missed_tick_behavior(MissedTickBehavior::Delay);
    while running.captures() {
        let insists = tokio::select! {
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            _ = hangup.recv() => true,
            _ = watch.tick() => false,
        };
        let (has_new_config, has_new_cpus) = (insists || source.has_changed(), running.hub.take_cpu_hotplug_flag());
        if has_new_config || has_new_cpus {
            // The routes answer meanwhile.
            let work = spawn_blocking(move || {
                if has_new_config {
                    reload(&mut running, &mut source, insists);
                } else {
                    running.take_in_new_cpus();
                }
                (running, source)
            });
            (running, source) = work.await?;
        }
    }
    tracing::info!("stopping; storing and exporting the last window");
    let (hub, restart_cause) = (running.hub.clone(), running.restart_cause);
    let stopped = spawn_blocking(|| running.stop()).await?;
    hub.outlets.flush(FLUSH_TIME).await;
    stopped?;
    match restart_cause {
        None => Ok(()),
        Some(cause) => anyhow::bail!(
            "{cause}, and new perf events need CAP_SYS_ADMIN here, which this agent has dropped, so it exits and \
             must be restarted"
        ),
    }
}
