//! The parts of a running agent, and how they take up a new config: all of it, or none.

use super::{hub::Hub, outlets::Routes};
use crate::commands::{self, config::data_dir};
use anyhow::{Context, anyhow, ensure};
use sojourn_agent::{Agent, Host, Target, host, host_name};
use sojourn_config::{Config, Http};
use sojourn_exporters::otlp::Health;
use sojourn_model::{Status, probe::ProbeState};
use sojourn_web::Backend;
use std::{convert::Infallible, net::SocketAddr, sync::Arc};
use tokio::{net::TcpListener, sync::watch, task::JoinHandle};

pub struct Running {
    pub hub: Arc<Hub>,
    config: Arc<Config>,
    /// `None` once capture has failed for good.
    agent: Option<Agent>,
    health: Option<Health>,
    http: watch::Sender<Http>,
    server: Option<JoinHandle<Infallible>>,
    /// It has given up the capability that this host wants for perf events, so only a new agent can start a capture.
    is_last_capture: bool,
    /// Why it has to exit for that, if so.
    pub restart_cause: Option<&'static str>,
}

fn target(config: &Config) -> anyhow::Result<Target> {
    Ok(commands::target(&config.pids, config.cgroup.as_deref())?)
}

fn bind(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let socket = std::net::TcpListener::bind(address).and_then(|socket| {
        socket.set_nonblocking(true)?;
        TcpListener::from_std(socket)
    });
    socket.with_context(|| format!("cannot listen on {address} (choose another with --listen)"))
}

/// Whether they differ only in what becomes of a closed window.
fn capture_alike(old: &Config, new: &Config) -> bool {
    let Config { labels, listen, http, store, max_series, series_expiry, delivery, otlp, pyroscope, data_dir, .. } =
        old.clone();
    *old == Config {
        labels,
        listen,
        http,
        store,
        max_series,
        series_expiry,
        delivery,
        otlp,
        pyroscope,
        data_dir,
        ..new.clone()
    }
}

impl Running {
    pub fn start(config: Config) -> anyhow::Result<Self> {
        let config = Arc::new(config);
        let (routes, target, socket) =
            (Routes::new(&config, &host_name(&config.kubernetes))?, target(&config)?, bind(config.listen)?);
        let hub = Hub::open(config.clone(), &data_dir(&config))
            .context("cannot open the data folder (choose another with --data-dir)")?;
        hub.configure(config.clone(), routes);
        commands::raise_descriptor_limit();
        let http = watch::Sender::new(config.http.clone());
        let mut running = Self {
            hub: hub.into(),
            config: config.clone(),
            agent: None,
            health: None,
            http,
            server: None,
            is_last_capture: false,
            restart_cause: None,
        };
        running.capture(&config, target)?;
        running.drop_privileges()?;
        running.report_health()?;
        tracing::info!("storing profiles in {}", running.hub.store().display());
        running.serve(socket)?;
        Ok(running)
    }

    /// Takes over from the capture that runs, if there is one. That runs on if this can't start.
    fn capture(&mut self, config: &Config, target: Target) -> anyhow::Result<()> {
        let mut options = commands::capture_options(config, target);
        options.probes.specs.extend_from_slice(&config.probes);
        let fits = options.probes.specs.len() <= sojourn_config::probes::MAX_PROBES;
        anyhow::ensure!(fits, "there are too many probes, as capture.java_allocations takes two of the 16");
        let (settings, mut earlier) = (commands::agent_settings(config, Some(self.hub.store().into())), 0);
        let mut sink = || {
            let sink = self.hub.sink(config);
            earlier = sink.earlier;
            move |window| sink.take(window)
        };
        let agent = match self.agent.take() {
            None => Agent::start(options, settings, sink())?,
            Some(old) => match old.start_successor(options, settings) {
                Ok(standby) => standby.take_over(old, sink)?,
                Err(error) => {
                    self.agent = Some(old);
                    return Err(error.into());
                }
            },
        };
        let hindrances = Host::read().confinements().into_iter().filter(Status::has_problem);
        let features: Vec<_> = agent.features().iter().cloned().chain(hindrances).collect();
        self.hub.connect(&agent, features.clone(), earlier);
        for status in agent.statuses().iter().chain(&features) {
            match status.has_problem() && commands::is_unexpected(status, config) {
                true => tracing::warn!("{status}"),
                false => tracing::info!("{status}"),
            }
        }
        for ProbeState { name, status, notes, .. } in agent.remote().probes() {
            match status.has_problem() {
                true => tracing::warn!("the probe {name}: {}", status.reason),
                false => tracing::info!("the probe {name}: {}", status.reason),
            }
            notes.iter().for_each(|note| tracing::info!("the probe {name}: {note}"));
        }
        self.agent = Some(agent);
        Ok(())
    }

    fn drop_privileges(&mut self) -> anyhow::Result<()> {
        if !self.config.drop_sys_admin {
            return Ok(());
        }
        let was_refused = Host::read().refuses_perf;
        if host::drop_sys_admin().context("cannot drop CAP_SYS_ADMIN")? {
            self.is_last_capture = !was_refused && Host::read().refuses_perf;
            tracing::info!("dropped CAP_SYS_ADMIN");
        }
        Ok(())
    }

    fn report_health(&mut self) -> anyhow::Result<()> {
        self.health = None;
        let (hub, otlp) = (self.hub.clone(), &self.config.otlp);
        if hub.outlets.health.has_route() {
            let (outbox, read) = (hub.outlets.health.clone(), move || hub.own_metrics());
            let health =
                Health::start(outbox, otlp.health_interval, &host_name(&self.config.kubernetes), &otlp.resource, read);
            self.health = Some(health.map_err(|problem| anyhow!("cannot export the agent's own metrics: {problem}"))?);
        }
        Ok(())
    }

    fn serve(&mut self, socket: TcpListener) -> anyhow::Result<()> {
        let scheme = if self.config.http.cert_file.is_some() { "https" } else { "http" };
        tracing::info!("listening on {scheme}://{}", socket.local_addr()?);
        let server = tokio::spawn(sojourn_web::serve(socket, self.hub.clone(), self.http.subscribe()));
        self.server.replace(server).inspect(JoinHandle::abort);
        Ok(())
    }

    /// If it fails, the present config runs on.
    fn capture_anew(&mut self, config: &Config) -> anyhow::Result<()> {
        let (old, next) = (self.config.clone(), target(config).context("target")?);
        if self.agent.as_ref().and_then(|agent| agent.remote().memory()).is_none_or(|it| it.has_room_to_double) {
            return self.capture(config, next);
        }
        tracing::warn!(
            "the memory limit is too low to restart capture without a gap, so a few seconds will be missing"
        );
        self.agent.take().map(Agent::stop).transpose()?;
        if let Err(refusal) = self.capture(config, next) {
            self.capture(&old, target(&old)?)
                .with_context(|| format!("{refusal:#}\nthe previous configuration can't be restarted either"))?;
            return Err(refusal);
        }
        Ok(())
    }

    /// Rings, counters and the budget are all made for the CPUs of the moment.
    pub fn take_in_new_cpus(&mut self) {
        if self.is_last_capture {
            self.restart_cause = Some("a CPU has come online");
            return;
        }
        match self.capture_anew(&self.config.clone()) {
            Ok(()) => tracing::info!("a CPU has come online, so capture was restarted to include it"),
            Err(error) => {
                tracing::warn!("a CPU has come online, but capture can't be restarted to include it: {error:#}")
            }
        }
    }

    /// If it fails, the old config runs on.
    pub fn take_up(&mut self, config: Config) -> anyhow::Result<()> {
        let (old, new) = (self.config.clone(), Arc::new(config));
        ensure!(data_dir(&new) == data_dir(&old), "data_dir: changing this key needs a restart");
        ensure!(new.drop_sys_admin == old.drop_sys_admin, "capture.drop_sys_admin: changing this key needs a restart");
        let routes = Routes::new(&new, &host_name(&new.kubernetes))?;
        let socket = (new.listen != old.listen).then(|| bind(new.listen)).transpose().context("listen")?;
        if !capture_alike(&old, &new) {
            if self.is_last_capture {
                target(&new).context("target")?;
                self.restart_cause = Some("the capture settings have changed");
                return Ok(());
            }
            self.capture_anew(&new)?;
        }
        self.hub.configure(new.clone(), routes);
        self.http.send_replace(new.http.clone());
        self.config = new.clone();
        socket.map(|socket| self.serve(socket)).transpose()?;
        if new.otlp != old.otlp || new.kubernetes != old.kubernetes { self.report_health() } else { Ok(()) }
    }

    pub fn captures(&self) -> bool {
        self.restart_cause.is_none() && self.agent.as_ref().is_some_and(|agent| !agent.has_crashed())
    }

    /// Returns once the last window and the agent's health are in the queues.
    pub fn stop(mut self) -> anyhow::Result<()> {
        self.hub.begin_to_stop();
        Ok(self.agent.take().context("capture has ended")?.stop()?)
    }
}
